"""The safetensors format: a length, a JSON header, then the tensors' bytes.

The library reads a tensor into memory of its own and writes from whole tensors, so it cannot stream by range.
"""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import torch

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._deferred.sources import MAX_DIMS, MAX_HEADER_BYTES, MAX_TENSORS, Blob, FileTensor
from lightning_tp_ckpt._deferred.tensor import DeferredTensor
from lightning_tp_ckpt._formats.files import File
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.boxes import Shape, row_major

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_TIES = "lightning_tp_ckpt.ties"


def parse_json(data: bytes | bytearray, what: str) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding and with or without a byte order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) != len(pairs) and any(result[key] != value for key, value in pairs):
            raise ValueError("one key has two values")
        return result

    # Counted before parsing: each object or array costs a hundred times the bytes that spell it.
    if data.count(b"{") + data.count(b"[") > 3 * MAX_TENSORS or data.count(b",") > 12 * MAX_TENSORS:
        raise CheckpointError(f"{what} is over the limit of {MAX_TENSORS} tensors")
    try:
        parsed = json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise CheckpointError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise CheckpointError(f"{what} is damaged: it is not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{what} is damaged: it is not a JSON object")
    return parsed


def index(file: File, reader: Reader, number: int) -> dict[str, DeferredTensor]:
    (length,) = struct.unpack("<Q", file.read(0, 8))
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"its safetensors header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}")
    header = parse_json(file.read(8, length), "its safetensors header")
    metadata = header.pop("__metadata__", None)
    entries = {key: _entry(key, entry, number, 8 + length) for key, entry in header.items()}
    at = 8 + length
    for key, stored in sorted(entries.items(), key=lambda item: item[1].blob[:3]):
        if stored.blob.start != at:
            raise CheckpointError(f"its safetensors header is damaged: {key} overlaps a tensor or leaves a gap")
        at += stored.blob.size
    if at != file.size:
        cause = "truncated" if at > file.size else "damaged"
        raise CheckpointError(f"the file is {cause}: it has {file.size} bytes and should have {at}\nCopy it again.")
    tensors = {key: DeferredTensor(stored, reader.fetch) for key, stored in entries.items()}
    if isinstance(metadata, dict) and isinstance(metadata.get(_TIES), str):
        ties = parse_json(metadata[_TIES].encode(errors="replace"), "its list of tied weights")
        tensors |= {alias: tensors[key] for alias, key in ties.items() if str(key) in entries and alias not in entries}
    return tensors


def _entry(key: str, entry: Any, number: int, base: int) -> FileTensor:
    try:
        code, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        valid = len(shape) <= MAX_DIMS and all(type(n) is int and 0 <= n < 2**62 for n in (*shape, start, stop))
    except (TypeError, KeyError, ValueError):
        valid = False
    if not valid or math.prod(max(n, 1) for n in shape) >= 2**58:
        raise CheckpointError(f"its safetensors header is damaged: the entry for {key} is malformed")
    if code not in _DTYPES:
        raise CheckpointError(f"{key} has the dtype {code[:20]}, which is quantized or unknown")
    if math.prod(shape) * _DTYPES[code].itemsize != stop - start:
        raise CheckpointError(f"its safetensors header is damaged: the size of {key} does not match its shape")
    return FileTensor(Blob(number, base + start, stop - start), 0, shape, row_major(shape), _DTYPES[code])


def header(tensors: Mapping[str, tuple[Shape, torch.dtype]], ties: Mapping[str, str]) -> bytes:
    """What precedes the tensors' bytes. `ties` maps names that are not stored to the name that is."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **({_TIES: json.dumps(ties)} if ties else {})}}
    at = 0
    for key, (shape, dtype) in tensors.items():
        if dtype not in _CODES:
            raise CheckpointError(f'safetensors cannot hold {key}, of dtype {dtype}\nUse format="torch".')
        size = math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (at, at + size)}
        at += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
