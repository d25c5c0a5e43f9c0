"""What `torch.save` wrote before torch 1.6: five pickles, then each storage behind its length."""

import io
import struct
from typing import Any

import torch
from torch.serialization import MAGIC_NUMBER

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._deferred.sources import MAX_PICKLE_BYTES, Blob
from lightning_tp_ckpt._formats.candidate import Candidate, Opened
from lightning_tp_ckpt._formats.files import File
from lightning_tp_ckpt._formats.unpickling import FileTensors, unpickle


def recognises(candidate: Candidate) -> bool:
    return candidate.head.startswith(b"\x80") and MAGIC_NUMBER.to_bytes(10, "little") in candidate.head


def index(candidate: Candidate) -> Opened:
    file, weights_only = candidate.file, candidate.weights_only
    stream, tensors = io.BufferedReader(_Head(file), 2**16), FileTensors(candidate.reader)
    *_, system = (unpickle(stream, weights_only) for _ in range(3))
    if not isinstance(system, dict) or not system.get("little_endian"):
        raise CheckpointError("its header is damaged, or it was saved on a big-endian machine")
    tree = unpickle(stream, weights_only, tensors)
    order = unpickle(stream, weights_only)
    if not isinstance(order, list) or sorted(map(str, order)) != sorted(map(str, tensors.sizes)):
        raise CheckpointError("the file is damaged: its list of storages does not match its tensors")
    blobs, at = {}, stream.tell()
    for key in order:
        size, width = tensors.sizes[key]
        if at + 8 + size > file.size or struct.unpack("<q", file.read(at, 8))[0] * width != size:
            raise CheckpointError("the file is truncated or damaged: a storage is cut short")
        blobs[key] = Blob(candidate.number, at + 8, size)
        at += 8 + size
    tensors.locate(lambda key, _: blobs[key])
    torch._utils._validate_loaded_sparse_tensors()
    return Opened("torch (legacy)", tensors.checked(tree))


class _Head(io.RawIOBase):
    """The start of a file as a stream, no longer than a pickle may be."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._file.size - self._at]
        if self._at + len(view) > MAX_PICKLE_BYTES:
            raise CheckpointError(f"its pickle is over the limit of {MAX_PICKLE_BYTES} bytes")
        self._file.read_into(self._at, [view])
        self._at += len(view)
        return len(view)
