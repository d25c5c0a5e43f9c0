"""Reads boxes of the tensors in files, in few large requests."""

import functools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from isal.isal_zlib import crc32
from torch import Tensor

from lightning_tp_ckpt._base.memory import byte_view, byte_views
from lightning_tp_ckpt._base.threads import in_parallel
from lightning_tp_ckpt._deferred import views
from lightning_tp_ckpt._deferred.evaluator import Request
from lightning_tp_ckpt._deferred.sources import Blob, FileTensor
from lightning_tp_ckpt._formats.torch.zip_index import Inflater
from lightning_tp_ckpt._sharding.boxes import Box, Shape, dot, is_dense, span
from lightning_tp_ckpt._storage.checksums import ReadChecksums
from lightning_tp_ckpt._storage.files import File, LocalFile, RemoteFile

_LOCAL_STEP = 2 * 2**20  # small enough for the CRC to find the bytes still in the CPU's cache
_STEP = 8 * 2**20
_LEAST_RUN = 512
_WIDE_GAP = 256 * 2**10  # reading this much in vain takes longer than another request
_MOST_RANGES = 500  # preadv takes 1,024 views, and each gap is one

BlobRange = tuple[Blob, int, memoryview]
"""A blob, an offset in it, and the memory for its bytes from there on."""


class Batching(NamedTuple):
    """Ranges at most `gap` bytes apart share a request of up to `most_bytes`, and `threads` requests run at once."""

    gap: int
    most_bytes: int
    threads: int


_ON_DISK = Batching(512, _LOCAL_STEP, 1)  # the gap is wide enough for the zip headers between two tensors
_REMOTE = Batching(4096, 4 * _STEP, 4)  # and here for those between the small torch files of a sharded folder


class RangeReader:
    """Turns boxes into byte ranges and reads them, on any number of threads. With `verify` it notes their CRCs."""

    def __init__(self, files: list[File], verify: bool) -> None:
        self._files, self._verify = files, verify
        self._inflater: tuple[Blob, Inflater] | None = None
        self._lock, self._thread = threading.Lock(), threading.local()
        self.checksums = ReadChecksums(self._read_blob)

    def read(self, requests: Iterable[Request]) -> None:
        """Fills each request's tensor. Boxes that are one run of the file are read in place, and together."""
        runs: list[tuple[FileTensor, Box, Tensor]] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for source, box, out in requests:
            assert isinstance(source, FileTensor)
            _, is_run = _place(box, source.stride)
            if is_run and out.is_contiguous():
                runs.append((source, box, out))
            elif (order := views.file_order(source)) is not None:
                self.read([(views.permuted(source, order), box.permuted(order), out.permute(order))])
            elif is_run and out.nbytes <= _STEP and not self._files[source.blob.file].local:
                copies.append((out, dense := torch.empty(box.size, dtype=source.dtype, device="cpu")))
                runs.append((source, box, dense))  # so that it can share a request
            elif len(box.size) > 1 and is_dense(source.shape, source.stride) and _row_bytes(source) <= _STEP:
                self._read_columns(source, box, out)
            else:
                self._read_strided(source, box, out)
        memory = byte_views([out for _, _, out in runs])
        ranges = [_range(source, box, view) for (source, box, _), view in zip(runs, memory, strict=True)]
        ranges.sort(key=lambda item: (item[0].file, item[0].start, item[1]))  # deflated members would interleave
        kinds = {(self._files[blob.file], blob.deflated_size) for blob, _, _ in ranges}
        batching = _ON_DISK if all(file.local for file, _ in kinds) else _REMOTE
        in_any_order = all(isinstance(file, RemoteFile) and not deflated for file, deflated in kinds)
        self.read_ranges(ranges, batching if in_any_order else batching._replace(threads=1))
        for out, dense in copies:
            out.copy_(dense)

    def read_ranges(self, ranges: list[BlobRange], batching: Batching) -> None:
        """Reads ranges that are in file order, with one request for each group of neighbours."""
        junk = memoryview(bytearray(batching.gap))
        in_parallel(lambda group: self._read_group(group, junk), list(_neighbours(ranges, batching)), batching.threads)

    def _read_columns(self, source: FileTensor, box: Box, out: Tensor) -> None:
        """Reads straight from a local file if no CRC needs the other columns, or else reads whole rows and cuts."""
        file, blob, row = self._files[source.blob.file], source.blob, _row_bytes(source)
        run = out.nbytes // box.size[0]
        simple = out.is_contiguous() and is_dense(box.size[1:], source.stride[1:]) and blob.deflated_size is None
        if simple and run >= _LEAST_RUN and isinstance(file, LocalFile) and not self._checks(blob):
            _, at, view = _range(source, box, byte_view(out))
            file.read_runs(blob.start + at, row, run, view)
            return
        step = min(box.size[0], max(1, min(out.nbytes, _LOCAL_STEP if file.local else _STEP) // row))
        buffer = self._scratch((step, *source.shape[1:]), source.dtype)
        view, end = byte_view(buffer), box.start[0] + box.size[0]
        for at in range(box.start[0], end, step):
            rows = Box.whole(source.shape).along(0, at, min(step, end - at))
            self._read_range(*_range(source, rows, view[: rows.size[0] * row]))
            wanted = box.along(0, at, rows.size[0])
            wanted.rebased(box.start).of(out).copy_(wanted.rebased(rows.start).of(buffer))

    def _read_strided(self, source: FileTensor, box: Box, out: Tensor) -> None:
        """Reads from the box's first element to its last, unless that is long or passes over wide gaps."""
        count, itemsize = span(box.size, source.stride), source.dtype.itemsize
        dim = max((d for d, size in enumerate(box.size) if size > 1), key=source.stride.__getitem__, default=0)
        gap = source.stride[dim] - span(box.along(dim, 0, 1).size, source.stride)
        if box.numel == 1 or (count * itemsize <= _STEP and gap * itemsize <= _WIDE_GAP):
            covering = self._scratch((count,), source.dtype)
            self._read_range(*_range(source, box, byte_view(covering)))
            out.copy_(covering.as_strided(box.size, source.stride))
            return
        for half in box.halves(dim):
            self._read_strided(source, half, half.rebased(box.start).of(out))

    def _scratch(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Lends this thread's buffer until its next call. A new one for each read would fragment the heap."""
        nbytes = math.prod(shape) * dtype.itemsize
        if (memory := getattr(self._thread, "memory", None)) is None or memory.nbytes < nbytes:
            memory = self._thread.memory = torch.empty(max(nbytes, _LOCAL_STEP), dtype=torch.uint8, device="cpu")
        return memory[:nbytes].view(dtype).view(shape)

    def _read_group(self, group: list[BlobRange], junk: memoryview) -> None:
        if len(group) == 1:
            self._read_range(*group[0])
            return
        blob, at, _ = group[0]
        first = end = blob.start + at
        views: list[memoryview] = []
        for blob, at, view in group:
            views += (junk[: blob.start + at - end], view)
            end = blob.start + at + len(view)
        self._files[blob.file].read_into(first, views)
        self.checksums.note([(b, (at, at + len(view), crc32(view))) for b, at, view in group if self._checks(b)])

    def _read_range(self, blob: Blob, start: int, view: memoryview) -> None:
        checks, crc = self._checks(blob), 0
        step = _LOCAL_STEP if self._files[blob.file].local and checks else len(view)
        for at in range(0, len(view), step):
            self._read_blob(blob, start + at, part := view[at : at + step])
            if checks:
                crc = crc32(part, crc)
        if checks:
            self.checksums.note([(blob, (start, start + len(view), crc))])

    def _checks(self, blob: Blob) -> bool:
        return self._verify and blob.crc is not None

    def _read_blob(self, blob: Blob, at: int, view: memoryview) -> None:
        if blob.deflated_size is None:
            self._files[blob.file].read_into(blob.start + at, [view])
            return
        with self._lock:
            if self._inflater is None or self._inflater[0] != blob:
                self._inflater = blob, Inflater(self._files[blob.file], blob.start, blob.deflated_size)
            self._inflater[1].read_into(at, view)


def _neighbours(ranges: list[BlobRange], batching: Batching) -> Iterator[list[BlobRange]]:
    """Splits the ranges into groups, each of which one request can read."""
    group: list[BlobRange] = []
    file = end = limit = -1
    for item in ranges:
        blob, at, view = item
        start = blob.start + at
        is_near = blob.file == file and 0 <= start - end <= batching.gap and blob.deflated_size is None
        end = start + len(view)
        if not (is_near and end <= limit and len(group) < _MOST_RANGES):
            if group:
                yield group
            group, file = [], blob.file
            limit = start + batching.most_bytes if blob.deflated_size is None else -1
        group.append(item)
    if group:
        yield group


def _row_bytes(source: FileTensor) -> int:
    return math.prod(source.shape[1:]) * source.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def _place(box: Box, stride: Shape) -> tuple[int, bool]:
    """Returns the number of the box's first element, and whether all of them are one run."""
    return dot(box.start, stride), is_dense(box.size, stride)


def _range(source: FileTensor, box: Box, view: memoryview) -> BlobRange:
    first, _ = _place(box, source.stride)
    return source.blob, source.offset + first * source.dtype.itemsize, view
