"""Reads boxes of stored tensors in few large requests, and checks CRCs on the way."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from isal.isal_zlib import crc32, crc32_combine
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.memory import allocate, byte_view
from lightning_tp_ckpt._deferred.sources import (
    Blob,
    ChunkedTensor,
    FileTensor,
    InMemoryTensor,
    TensorSource,
    permuted,
    storage_order,
    stored_parts,
)
from lightning_tp_ckpt._formats.files import File, LocalFile
from lightning_tp_ckpt._formats.zip_index import Inflater
from lightning_tp_ckpt._sharding.boxes import Box, dot, is_dense, span

_LOCAL_STEP = 2 * 2**20  # small enough for the CRC to find the bytes still in the CPU's cache
_STEP = 8 * 2**20
_PAGE = 4096
_GAP = 512  # wide enough for the zip headers between two tensors
_MOST_VIEWS = 1000  # preadv takes 1,024

Request = tuple[TensorSource, Box, Tensor]
Sums = dict[Blob, set[tuple[int, int, int]]]
"""For each blob, the start, stop and CRC of the ranges that were read."""


class _Range(NamedTuple):
    file: int
    start: int
    blob: Blob
    view: memoryview


class Reader:
    """The open files of one checkpoint. `read` may run on several threads at once."""

    def __init__(self, verify: bool) -> None:
        self.files: list[File] = []
        self.held: list[Tensor] = []
        self.names: dict[Blob, str] = {}
        self._verify = verify
        self._sums: Sums = {}
        self._verified: set[Blob] = set()
        self._inflater: tuple[Blob, Inflater] | None = None
        self._lock = threading.Lock()

    def add(self, file: File) -> int:
        self.files.append(file)
        return len(self.files) - 1

    def hold(self, tensor: Tensor) -> InMemoryTensor:
        self.held.append(tensor.detach())
        return InMemoryTensor(len(self.held) - 1, tuple(tensor.shape), tensor.dtype)

    @property
    def bytes_read(self) -> int:
        return sum(file.bytes_read for file in self.files)

    def close(self) -> None:
        self.held.clear()
        for file in self.files:
            file.close()

    def read(self, requests: Iterable[Request]) -> None:
        """Fills each host tensor, of the origin's dtype, with its box."""
        ranges: list[_Range] = []
        for origin, box, out in requests:
            self._start(origin, box, out, ranges)
        ranges.sort(key=lambda item: item[:2])
        for group in self._neighbours(ranges):
            self._read_group(group)

    def fetch_all(self, origins: Iterable[TensorSource]) -> list[Tensor]:
        """Whole tensors, verified."""
        pairs = [(origin, allocate(origin.shape, origin.dtype)) for origin in origins]
        large = [(origin, out) for origin, out in pairs if out.nbytes > _STEP]
        self.read((origin, Box.whole(origin.shape), out) for origin, out in pairs if 0 < out.nbytes <= _STEP)
        for origin, out in large:
            order = storage_order(origin)
            out = out.permute(order) if order else out
            for box in Box.whole(out.shape).split(4 * _STEP // origin.dtype.itemsize):
                self.read([(permuted(origin, order), box, box.of(out))])
        self.check([self.take_sums()])
        return [out for _, out in pairs]

    def fetch(self, origin: TensorSource) -> Tensor:
        return self.held[origin.number] if isinstance(origin, InMemoryTensor) else self.fetch_all([origin])[0]

    def stream(self, origin: TensorSource, step: int = _STEP // 8) -> Iterator[Tensor]:
        """The tensor in row-major order, `step` elements at most at a time."""
        for box in Box.whole(origin.shape).split(step):
            if box.numel:
                out = torch.empty(box.size, dtype=origin.dtype, device="cpu")
                self.read([(origin, box, out)])
                yield out

    def same(self, a: TensorSource, b: TensorSource) -> bool:
        if a == b:
            return True
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return all(byte_view(x) == byte_view(y) for x, y in zip(self.stream(a), self.stream(b), strict=True))

    def name(self, origin: TensorSource, name: str) -> None:
        """Records what to call the tensor if it proves damaged."""
        for part in stored_parts(origin):
            self.names.setdefault(part.blob, name)

    def take_sums(self) -> Sums:
        """What has been read since the last call, with neighbouring ranges joined."""
        with self._lock:
            sums, self._sums = self._sums, {}
        return {blob: _joined(ranges) for blob, ranges in sums.items()}

    def check(self, readers: Iterable[Mapping[Blob, set[tuple[int, int, int]]]]) -> None:
        """Compares the ranges that some readers saw with each blob's CRC, reading whatever they left out."""
        merged: Sums = {}
        for sums in readers:
            for blob, ranges in sums.items():
                merged.setdefault(blob, set()).update(ranges)
        if damaged := [blob for blob, ranges in merged.items() if not self._intact(blob, ranges)]:
            names = format_list(self.names.get(blob, f"the bytes at offset {blob.start}") for blob in damaged)
            files = format_list(dict.fromkeys(self.files[blob.file].name for blob in damaged))
            raise CheckpointError(
                f"the data is corrupt: the CRC does not match for {names} in {files}\n"
                "Restore the file from a copy, or pass verify=False to load it as it is."
            )

    def check_unchanged(self) -> None:
        if changed := [file.name for file in self.files if file.changed()]:
            raise CheckpointError(
                f"{format_list(changed)} changed while it was read\nLoad it again when it is complete."
            )

    def _intact(self, blob: Blob, ranges: set[tuple[int, int, int]]) -> bool:
        if blob in self._verified and (0, blob.size) not in {item[:2] for item in ranges}:
            return all(self._crc(blob, start, stop) == crc for start, stop, crc in ranges)
        total = at = 0
        for start, stop, crc in [*sorted(ranges), (blob.size, blob.size, 0)]:
            if start < at:  # read twice, perhaps from two copies of the file
                if self._crc(blob, start, stop) != crc:
                    return False
                continue
            if start > at:
                total = crc32_combine(total, self._crc(blob, at, start), start - at)
            if stop > start:
                total = crc32_combine(total, crc, stop - start) if start else crc
            at = stop
        if total == blob.crc:
            self._verified.add(blob)
        return total == blob.crc

    def _crc(self, blob: Blob, start: int, stop: int) -> int:
        buffer, crc = memoryview(bytearray(min(_STEP, stop - start))), 0
        for at in range(start, stop, _STEP):
            view = buffer[: stop - at]
            self._read_blob(blob, at, view)
            crc = crc32(view, crc)
        return crc

    def _start(self, origin: TensorSource, box: Box, out: Tensor, ranges: list[_Range]) -> None:
        """Serves a request at once, or adds to `ranges` what is left to read."""
        if isinstance(origin, InMemoryTensor):
            out.copy_(box.of(self.held[origin.number]))
        elif isinstance(origin, ChunkedTensor):
            for tile, stored in origin.tiles:
                if (shared := box.overlap(tile)) is not None:
                    self._start(stored, shared.rebased(tile.start), shared.rebased(box.start).of(out), ranges)
        elif is_dense(box.size, origin.stride) and out.is_contiguous():
            ranges.append(_range(origin, box, byte_view(out)))
        elif len(box.size) > 1 and is_dense(origin.shape, origin.stride) and _row_bytes(origin) <= _STEP:
            self._read_columns(origin, box, out)
        else:
            self._read_strided(origin, box, out)

    def _read_columns(self, origin: FileTensor, box: Box, out: Tensor) -> None:
        """Row by row where that spares whole pages. Otherwise, or if a CRC needs them, whole rows are read and cut."""
        file, blob, row = self.files[origin.blob.file], origin.blob, _row_bytes(origin)
        run = out.nbytes // box.size[0]
        simple = out.is_contiguous() and is_dense(box.size[1:], origin.stride[1:]) and blob.deflated_size is None
        if simple and run >= _PAGE and isinstance(file, LocalFile) and not self._checks(blob):
            _, start, _, view = _range(origin, box, byte_view(out))
            file.read_runs(start, row, run, view)
            return
        step = min(box.size[0], max(1, min(out.nbytes, _LOCAL_STEP if file.local else _STEP) // row))
        buffer = torch.empty((step, *origin.shape[1:]), dtype=origin.dtype, device="cpu")
        view, end = byte_view(buffer), box.start[0] + box.size[0]
        for at in range(box.start[0], end, step):
            rows = Box.whole(origin.shape).along(0, at, min(step, end - at))
            self._read_group([_range(origin, rows, view[: rows.size[0] * row])])
            wanted = box.along(0, at, rows.size[0])
            wanted.rebased(box.start).of(out).copy_(wanted.rebased(rows.start).of(buffer))

    def _read_strided(self, origin: FileTensor, box: Box, out: Tensor) -> None:
        count = span(box.size, origin.stride)
        if count * origin.dtype.itemsize <= min(_STEP, max(2 * out.nbytes, _GAP)):
            covering = torch.empty(count, dtype=origin.dtype, device="cpu")
            self._read_group([_range(origin, box, byte_view(covering))])
            out.copy_(covering.as_strided(box.size, origin.stride))
            return
        dim = max((d for d, size in enumerate(box.size) if size > 1), key=origin.stride.__getitem__)
        start, half = box.start[dim], box.size[dim] // 2
        for part in (box.along(dim, start, half), box.along(dim, start + half, box.size[dim] - half)):
            self._read_strided(origin, part, part.rebased(box.start).of(out))

    def _neighbours(self, ranges: list[_Range]) -> Iterator[list[_Range]]:
        group: list[_Range] = []
        for item in ranges:
            if group:
                first, last = group[0], group[-1]
                most = _LOCAL_STEP if self.files[item.file].local else 4 * _STEP
                near = item.file == last.file and 0 <= item.start - last.start - len(last.view) <= _GAP
                room = item.start + len(item.view) - first.start <= most and 2 * len(group) < _MOST_VIEWS
                if not (near and room and item.blob.deflated_size is None and last.blob.deflated_size is None):
                    yield group
                    group = []
            group.append(item)
        if group:
            yield group

    def _read_group(self, group: list[_Range]) -> None:
        first = group[0]
        file = self.files[first.file]
        if len(group) == 1:
            step, crc = (_LOCAL_STEP if file.local and self._checks(first.blob) else len(first.view)), 0
            for at in range(0, len(first.view), step):
                view = first.view[at : at + step]
                self._read_blob(first.blob, first.start - first.blob.start + at, view)
                if self._checks(first.blob):
                    crc = crc32(view, crc)
            crcs = [crc]
        else:
            views, at, junk = [], first.start, memoryview(bytearray(_GAP))
            for item in group:
                views += [junk[: item.start - at], item.view]
                at = item.start + len(item.view)
            file.read_into(first.start, views)
            crcs = [crc32(item.view) if self._checks(item.blob) else 0 for item in group]
        with self._lock:
            for item, crc in zip(group, crcs, strict=True):
                if self._checks(item.blob):
                    start = item.start - item.blob.start
                    self._sums.setdefault(item.blob, set()).add((start, start + len(item.view), crc))

    def _checks(self, blob: Blob) -> bool:
        return self._verify and blob.crc is not None

    def _read_blob(self, blob: Blob, at: int, view: memoryview) -> None:
        if blob.deflated_size is None:
            self.files[blob.file].read_into(blob.start + at, [view])
            return
        with self._lock:
            if self._inflater is None or self._inflater[0] != blob:
                name = self.names.get(blob, "a tensor")
                self._inflater = blob, Inflater(self.files[blob.file], blob.start, blob.deflated_size, name)
            self._inflater[1].read_into(at, view)


def _row_bytes(origin: FileTensor) -> int:
    return math.prod(origin.shape[1:]) * origin.dtype.itemsize


def _range(origin: FileTensor, box: Box, view: memoryview) -> _Range:
    start = origin.blob.start + origin.offset + dot(box.start, origin.stride) * origin.dtype.itemsize
    return _Range(origin.blob.file, start, origin.blob, view)


def _joined(ranges: set[tuple[int, int, int]]) -> set[tuple[int, int, int]]:
    if len(ranges) == 1:
        return ranges
    joined: list[tuple[int, int, int]] = []
    for start, stop, crc in sorted(ranges):
        if joined and joined[-1][1] == start:
            first, _, before = joined.pop()
            start, crc = first, crc32_combine(before, crc, stop - start)
        joined.append((start, stop, crc))
    return set(joined)
