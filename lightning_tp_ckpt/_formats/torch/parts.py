"""A torch file's contents, spread over several files: its pickle in the first, and slices of its tensors in any.

Such a part is a header, some sections, and a CRC of all that. A section is a run of tensor bytes, a table that says
which slices lie where in them, and a pickle, which only the first part's sections have. So a writer can put its memory
on the disk as it lies, with no work for each tensor.
"""

import json
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from isal.isal_zlib import crc32

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import row_major
from lightning_tp_ckpt._deferred.sources import Blob, ChunkedTensor, FileTensor, TensorSource, View
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.torch.storages import FileTensors
from lightning_tp_ckpt._formats.torch.unpickling import unpickle
from lightning_tp_ckpt._sharding.boxes import Box, Shape
from lightning_tp_ckpt._storage.files import File

CRC = struct.Struct("<I")

_START, _MAGIC = struct.Struct("<8sI"), b"tppart01"
_STEP = 2 * 2**20


class Section(NamedTuple):
    """One section of a part, without its tensor bytes, which begin at `start`."""

    start: int
    table: bytes
    pickle: bytes


def header(name: str, sections: Sequence[tuple[int, int, int]]) -> bytes:
    """`name` says which part of which save this is. For each section, give the sizes of its three runs."""
    fields = json.dumps([name, sections]).encode()
    return _START.pack(_MAGIC, len(fields)) + fields


def table(slices: Iterable[tuple[int, Box, int]]) -> bytes:
    """For each slice, give the number of its tensor in the pickle, its box, and its offset in the section."""
    return json.dumps([(number, *box, offset) for number, box, offset in slices], separators=(",", ":")).encode()


def _layout(file: File) -> tuple[str, int, list[list[int]]]:
    magic, length = _START.unpack(file.read(0, _START.size))
    if magic != _MAGIC:
        raise CheckpointError(f"{file.name} is damaged, or comes from another release")
    name, sections = json.loads(file.read(_START.size, length))
    return name, _START.size + length, sections


def is_finished(file: File, name: str) -> bool:
    """Tells whether the file says that it is this part, and has the size that it should."""
    found, start, sections = _layout(file)
    return found == name and file.size == start + sum(map(sum, sections)) + CRC.size


def is_intact(file: File) -> bool:
    """Reads the whole file, and checks its CRC."""
    buffer, crc, end = memoryview(bytearray(_STEP)), 0, file.size - CRC.size
    for at in range(0, end, _STEP):
        file.read_into(at, [view := buffer[: end - at]])
        crc = crc32(view, crc)
    return CRC.pack(crc) == file.read(end, CRC.size)


def sections_of(file: File) -> list[Section]:
    _, at, sizes = _layout(file)
    found = []
    for data, rows, pickled in sizes:
        found.append(Section(at, bytes(file.read(at + data, rows)), bytes(file.read(at + data + rows, pickled))))
        at += data + rows + pickled
    return found


def index(reader: Reader, parts: Sequence[Section], first: int, wholes: int) -> object:
    """Returns what one section holds, given that section of every part.

    The parts are the reader's files from number `first` on. File `wholes` is the first part once more, and stands for
    it where a tensor lies there in one piece.
    """
    reader.budget.spend("pickle", len(parts[0].pickle))
    tensors = _SlicedTensors(reader, first, wholes)
    for file, part in enumerate(parts, first):
        for number, start, size, offset in json.loads(part.table):
            tensors.slices[str(number)].append((Box(tuple(start), tuple(size)), file, part.start + offset))
    return tensors.checked(unpickle(parts[0].pickle, tensors))


class _SlicedTensors(FileTensors):
    def __init__(self, reader: Reader, first: int, wholes: int) -> None:
        super().__init__(reader)
        self._first, self._wholes = first, wholes
        self.slices: dict[str, list[tuple[Box, int, int]]] = defaultdict(list)

    def _source(self, key: str, shape: Shape, stride: Shape, dtype: torch.dtype) -> TensorSource:
        slices, size = self.slices[key], self.sizes[key][0]
        if len(slices) == 1 or not size:
            _, file, start = slices[0] if size else (None, self._first, 0)
            return FileTensor(Blob(self._wholes if file == self._first else file, start, size), 0, shape, stride, dtype)
        whole = tuple(map(max, zip(*(map(operator.add, *box) for box, _, _ in slices), strict=True)))
        if not sum(box.numel for box, _, _ in slices) == math.prod(whole) == math.prod(shape):
            raise CheckpointError(f"its parts do not hold all of a tensor of shape {shape}")
        tiles = (
            (box, FileTensor(Blob(file, start, box.numel * dtype.itemsize), 0, box.size, row_major(box.size), dtype))
            for box, file, start in sorted(slices)
        )
        source = ChunkedTensor(tuple(tiles), whole, dtype)
        return source if whole == shape else View(source, shape, stride, 0, dtype)  # a few bytes are asked for flat
