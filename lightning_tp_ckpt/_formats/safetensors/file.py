"""The safetensors format: a length, a JSON header, then the tensors' bytes.

The library opens only a local file, by mapping it, and writes only from whole tensors. It cannot tell where a tensor's
bytes are, so the header is read and written here. The library says which dtype each code stands for.

A header of ours begins with CRCs, as a metadata entry: its own, and then each tensor's. A tool that rewrites the file
may keep that entry and change the tensors. But it will not keep the odd spacing before it, without which the CRCs do
not count.
"""

import contextlib
import functools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from isal.isal_zlib import crc32

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import row_major
from lightning_tp_ckpt._deferred.sources import MAX_DIMS, MAX_HEADER_BYTES, MAX_TENSORS, Blob, FileTensor
from lightning_tp_ckpt._deferred.tensor import DeferredTensor
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.writer import FileLayout, WriteItem

_TIES = "lightning_tp_ckpt.ties"
_OPENING = b'{"__metadata__"  :  {"lightning_tp_ckpt.crc32":"'
_DIGITS = 8  # of each CRC, in hexadecimal
_FIRST_CRC = len(_OPENING) + _DIGITS
_MOST_DAMAGED = 4  # an opening with more wrong bytes is another writer's
_ANY_JSON = 50_000  # objects, arrays and commas that even a small text may have


def parse_json(data: bytes | bytearray, what: str) -> dict[str, Any]:
    """Parses a JSON object within the limits, in any Unicode encoding and with or without a byte order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) != len(pairs) and any(result[key] != value for key, value in pairs):
            raise ValueError("one key has two values")
        return result

    # Counted before parsing: an empty object takes 25 times its text. A tensor's entry has 3 in at least 50 bytes.
    containers, commas = data.count(b"{") + data.count(b"["), data.count(b",")
    if containers > 3 * MAX_TENSORS or commas > 12 * MAX_TENSORS:
        raise CheckpointError(f"{what} is over the limit of {MAX_TENSORS} tensors")
    if containers > _ANY_JSON + len(data) // 16 or commas > _ANY_JSON + len(data) // 6:
        raise CheckpointError(f"{what} is over the limit of values and nested lists for its {len(data)} bytes")
    try:
        parsed = json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise CheckpointError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise CheckpointError(f"{what} is damaged: it is not valid JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{what} is damaged: it is not a JSON object")
    return parsed


@functools.lru_cache(maxsize=64)
def _dtype_of(code: str) -> torch.dtype | None:
    """Returns `None` for a code that is unknown, or whose elements are narrower than a byte."""
    if code == "F8_E8M0":  # the library writes this one, but maps it only when it opens a file
        return torch.float8_e8m0fnu
    for width in (1, 2, 4, 8):
        entry = json.dumps({"": {"dtype": code, "shape": [1], "data_offsets": [0, width]}}).encode()
        with contextlib.suppress(safetensors.SafetensorError, KeyError):
            return safetensors.torch.load(struct.pack("<Q", len(entry)) + entry + bytes(width))[""].dtype
    return None


@functools.lru_cache(maxsize=64)
def _code_of(dtype: torch.dtype) -> str | None:
    try:
        data = safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")})
    except (safetensors.SafetensorError, KeyError, ValueError):
        return None
    code = str(safetensors.deserialize(data)[0][1]["dtype"])
    return code if _dtype_of(code) == dtype else None


def is_safetensors(head: bytes) -> bool:
    return (head[8:9] == b"{" and not head[:8].isascii()) or head[7:9] == b"\0{"


def index_safetensors(reader: Reader, number: int) -> dict[str, DeferredTensor]:
    """Returns the tensors of the reader's file `number`."""
    entries, metadata = read_header(reader, number)
    tensors = {key: DeferredTensor(stored, reader.scope) for key, stored in entries.items()}
    if isinstance(metadata.get(_TIES), str):
        ties = parse_json(metadata[_TIES].encode(errors="replace"), "its list of tied weights")
        tensors |= {alias: tensors[key] for alias, key in ties.items() if str(key) in entries and alias not in entries}
    return tensors


def read_header(reader: Reader, number: int, base: int = 0) -> tuple[dict[str, FileTensor], dict[str, Any]]:
    """Returns the tensors, which must fill the file from `base` on without a gap, and the metadata."""
    file = reader.files[number]
    (length,) = struct.unpack("<Q", file.read(base, 8))
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"its safetensors header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}")
    text, at = file.read(base + 8, length), base + 8 + length
    crcs = _crcs_in(text) if reader.verify else iter(())
    header = parse_json(text, "its safetensors header")
    metadata = header.pop("__metadata__", None)
    entries = {key: _entry(key, entry, number, at, next(crcs, None)) for key, entry in header.items()}
    reader.names.update((stored.blob, key) for key, stored in entries.items())
    for key, stored in sorted(entries.items(), key=lambda item: item[1].blob[:3]):
        if stored.blob.start != at:
            raise CheckpointError(f"its safetensors header is damaged: {key} overlaps a tensor or leaves a gap")
        at += stored.blob.size
    if at != file.size:
        cause = "truncated" if at > file.size else "damaged"
        raise CheckpointError(f"the file is {cause}: it has {file.size} bytes and should have {at}\nCopy it again.")
    return entries, metadata if isinstance(metadata, dict) else {}


def _crcs_in(text: bytearray) -> Iterator[int]:
    """Checks a header of ours, and returns its tensors' CRCs in their order. Any other header has none."""
    if len(text) < _FIRST_CRC or sum(a != b for a, b in zip(text, _OPENING, strict=False)) > _MOST_DAMAGED:
        return iter(())
    if text[:_FIRST_CRC] != _sealed(text[_FIRST_CRC:]):
        raise CheckpointError(
            "the data is corrupt: the CRC does not match for its safetensors header\n"
            "Restore the file from a copy, or pass verify=False to load it as it is."
        )
    return (int(text[at : at + _DIGITS], 16) for at in range(_FIRST_CRC, text.index(b'"', _FIRST_CRC), _DIGITS))


def _sealed(rest: bytes | bytearray) -> bytes:
    """Returns how a header begins that goes on with `rest`."""
    return b"%s%08x" % (_OPENING, crc32(rest))


def _entry(key: str, entry: Any, number: int, base: int, crc: int | None) -> FileTensor:
    try:
        code, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        valid = len(shape) <= MAX_DIMS and all(type(n) is int and 0 <= n < 2**62 for n in (*shape, start, stop))
    except (TypeError, KeyError, ValueError):
        valid = False
    if not valid or math.prod(max(n, 1) for n in shape) >= 2**58:
        raise CheckpointError(f"its safetensors header is damaged: the entry for {key} is malformed")
    if (dtype := _dtype_of(code)) is None:
        raise CheckpointError(f"{key} has the dtype {code[:20]}, which is quantized or unknown")
    if math.prod(shape) * dtype.itemsize != stop - start:
        raise CheckpointError(f"its safetensors header is damaged: the size of {key} does not match its shape")
    return FileTensor(Blob(number, base + start, stop - start, crc), 0, shape, row_major(shape), dtype)


class SafetensorsLayout(FileLayout):
    """One file with these tensors. `ties` maps names that are not stored to the name that is."""

    has_crcs = crcs_come_first = True

    def __init__(self, tensors: Mapping[str, WriteItem], ties: Mapping[str, str]) -> None:
        entries: dict[str, Any] = {"__metadata__": {"format": "pt", **({_TIES: json.dumps(ties)} if ties else {})}}
        self.keys, at = list(tensors), 0
        for key, item in tensors.items():
            if len(item.shape) > MAX_DIMS:
                raise CheckpointError(f"{key} is over the limit of {MAX_DIMS} dims that a load accepts")
            if (code := _code_of(item.dtype)) is None:
                raise CheckpointError(f'safetensors cannot hold {key}, of dtype {item.dtype}\nUse format="torch".')
            entries[key] = {"dtype": code, "shape": item.shape, "data_offsets": (at, at := at + item.nbytes)}
        rest = b'",' + json.dumps(entries, separators=(",", ":")).encode().removeprefix(b'{"__metadata__":{')
        self._after_crcs = rest + b" " * (-(_FIRST_CRC + len(rest)) % 8)
        self._header_bytes = _FIRST_CRC + _DIGITS * len(tensors) + len(self._after_crcs)
        require_within_limits(self._header_bytes, len(tensors))
        super().__init__(list(tensors.values()), 8 + self._header_bytes)

    def framing(self, number: int, crcs: Mapping[int, int]) -> bytes:
        if number:
            return b""
        rest = b"".join(b"%08x" % crcs[n] for n in range(len(self.items))) + self._after_crcs
        return struct.pack("<Q", self._header_bytes) + _sealed(rest) + rest


def require_within_limits(size: int, count: int) -> None:
    """Refuses to write a header or an index of `size` bytes and `count` tensors that a load would refuse."""
    if size > MAX_HEADER_BYTES or count > MAX_TENSORS:
        raise CheckpointError(
            f"the index of state_dict has {count} tensors in {size} bytes, over the limit of "
            f"{MAX_TENSORS} tensors or {MAX_HEADER_BYTES} bytes that a load accepts"
        )
