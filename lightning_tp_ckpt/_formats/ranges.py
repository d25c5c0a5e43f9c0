"""Reads boxes of the tensors in files, in few large requests."""

import math
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from isal.isal_zlib import crc32
from torch import Tensor

from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._base.workers import in_parallel
from lightning_tp_ckpt._deferred import views
from lightning_tp_ckpt._deferred.evaluator import Request
from lightning_tp_ckpt._deferred.sources import Blob, FileTensor
from lightning_tp_ckpt._formats.checksums import Checksums
from lightning_tp_ckpt._formats.files import File, LocalFile, RemoteFile
from lightning_tp_ckpt._formats.zip_index import Inflater
from lightning_tp_ckpt._sharding.boxes import Box, Shape, dot, is_dense, span

_LOCAL_STEP = 2 * 2**20  # small enough for the CRC to find the bytes still in the CPU's cache
_STEP = 8 * 2**20
_LEAST_RUN = 512
_GAP = 512  # wide enough for the zip headers between two tensors
_REMOTE_GAP = 4096  # and for those between the small torch files of a sharded folder
_REMOTE_REQUESTS = 4
_WIDE_GAP = 256 * 2**10  # reading this much in vain takes longer than another request
_MOST_VIEWS = 1000  # preadv takes 1,024


class _Range(NamedTuple):
    file: int
    start: int
    blob: Blob
    view: memoryview


class RangeReader:
    """Turns boxes into byte ranges and reads them, on any number of threads. With `verify` it notes their CRCs."""

    def __init__(self, files: list[File], verify: bool) -> None:
        self._files, self._verify = files, verify
        self._inflater: tuple[Blob, Inflater] | None = None
        self._lock, self._thread = threading.Lock(), threading.local()
        self.checksums = Checksums(self._read_blob)

    def read(self, requests: Iterable[Request]) -> None:
        ranges: list[_Range] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for source, box, out in requests:
            assert isinstance(source, FileTensor)
            if is_dense(box.size, source.stride) and out.is_contiguous():
                ranges.append(_range(source, box, byte_view(out)))
            elif (order := views.file_order(source)) is not None:
                self.read([(views.permuted(source, order), box.permuted(order), out.permute(order))])
            elif is_dense(box.size, source.stride) and out.nbytes <= _STEP and not self._files[source.blob.file].local:
                copies.append((out, dense := torch.empty(box.size, dtype=source.dtype, device="cpu")))
                ranges.append(_range(source, box, byte_view(dense)))  # so that it can share a request
            elif len(box.size) > 1 and is_dense(source.shape, source.stride) and _row_bytes(source) <= _STEP:
                self._read_columns(source, box, out)
            else:
                self._read_strided(source, box, out)
        ranges.sort(key=lambda item: (item.file, item.blob.start, item.start))  # deflated members would interleave
        groups = list(self._neighbours(ranges))
        files, is_deflated = {item.file for item in ranges}, any(item.blob.deflated_size for item in ranges)
        is_remote = all(isinstance(self._files[file], RemoteFile) for file in files) and not is_deflated
        in_parallel(self._read_group, groups, _REMOTE_REQUESTS if is_remote else 1)
        for out, dense in copies:
            out.copy_(dense)

    def _read_columns(self, source: FileTensor, box: Box, out: Tensor) -> None:
        """Straight from a local file if no CRC needs the other columns. Otherwise whole rows are read and cut."""
        file, blob, row = self._files[source.blob.file], source.blob, _row_bytes(source)
        run = out.nbytes // box.size[0]
        simple = out.is_contiguous() and is_dense(box.size[1:], source.stride[1:]) and blob.deflated_size is None
        if simple and run >= _LEAST_RUN and isinstance(file, LocalFile) and not self._checks(blob):
            _, start, _, view = _range(source, box, byte_view(out))
            file.read_runs(start, row, run, view)
            return
        step = min(box.size[0], max(1, min(out.nbytes, _LOCAL_STEP if file.local else _STEP) // row))
        buffer = self._scratch((step, *source.shape[1:]), source.dtype)
        view, end = byte_view(buffer), box.start[0] + box.size[0]
        for at in range(box.start[0], end, step):
            rows = Box.whole(source.shape).along(0, at, min(step, end - at))
            self._read_group([_range(source, rows, view[: rows.size[0] * row])])
            wanted = box.along(0, at, rows.size[0])
            wanted.rebased(box.start).of(out).copy_(wanted.rebased(rows.start).of(buffer))

    def _read_strided(self, source: FileTensor, box: Box, out: Tensor) -> None:
        """Reads from the box's first element to its last, unless that is long or passes over wide gaps."""
        count, itemsize = span(box.size, source.stride), source.dtype.itemsize
        dim = max((d for d, size in enumerate(box.size) if size > 1), key=source.stride.__getitem__, default=0)
        gap = source.stride[dim] - span(box.along(dim, 0, 1).size, source.stride)
        if box.numel == 1 or (count * itemsize <= _STEP and gap * itemsize <= _WIDE_GAP):
            covering = self._scratch((count,), source.dtype)
            self._read_group([_range(source, box, byte_view(covering))])
            out.copy_(covering.as_strided(box.size, source.stride))
            return
        for half in box.halves(dim):
            self._read_strided(source, half, half.rebased(box.start).of(out))

    def _scratch(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """This thread's buffer, until its next call. A new one for each read would fragment the heap."""
        nbytes = math.prod(shape) * dtype.itemsize
        if (memory := getattr(self._thread, "memory", None)) is None or memory.nbytes < nbytes:
            memory = self._thread.memory = torch.empty(max(nbytes, _LOCAL_STEP), dtype=torch.uint8, device="cpu")
        return memory[:nbytes].view(dtype).view(shape)

    def _neighbours(self, ranges: list[_Range]) -> Iterator[list[_Range]]:
        group: list[_Range] = []
        for item in ranges:
            if group:
                first, last = group[0], group[-1]
                most, gap = (_LOCAL_STEP, _GAP) if self._files[item.file].local else (4 * _STEP, _REMOTE_GAP)
                near = item.file == last.file and 0 <= item.start - last.start - len(last.view) <= gap
                room = item.start + len(item.view) - first.start <= most and 2 * len(group) < _MOST_VIEWS
                if not (near and room and item.blob.deflated_size is None and last.blob.deflated_size is None):
                    yield group
                    group = []
            group.append(item)
        if group:
            yield group

    def _read_group(self, group: list[_Range]) -> None:
        first = group[0]
        file = self._files[first.file]
        if len(group) == 1:
            step, crc = (_LOCAL_STEP if file.local and self._checks(first.blob) else len(first.view)), 0
            for at in range(0, len(first.view), step):
                view = first.view[at : at + step]
                self._read_blob(first.blob, first.start - first.blob.start + at, view)
                if self._checks(first.blob):
                    crc = crc32(view, crc)
            if self._checks(first.blob):
                start = first.start - first.blob.start
                self.checksums.note(first.blob, start, start + len(first.view), crc)
            return
        views: list[memoryview] = []
        at, junk = first.start, memoryview(bytearray(_REMOTE_GAP))
        for _, start, _, view in group:
            views += (junk[: start - at], view)
            at = start + len(view)
        file.read_into(first.start, views)
        for _, start, blob, view in group:
            if self._checks(blob):
                self.checksums.note(blob, start - blob.start, start - blob.start + len(view), crc32(view))

    def _checks(self, blob: Blob) -> bool:
        return self._verify and blob.crc is not None

    def _read_blob(self, blob: Blob, at: int, view: memoryview) -> None:
        if blob.deflated_size is None:
            self._files[blob.file].read_into(blob.start + at, [view])
            return
        with self._lock:
            if self._inflater is None or self._inflater[0] != blob:
                name = f"the member at offset {blob.start}"
                self._inflater = blob, Inflater(self._files[blob.file], blob.start, blob.deflated_size, name)
            self._inflater[1].read_into(at, view)


def _row_bytes(source: FileTensor) -> int:
    return math.prod(source.shape[1:]) * source.dtype.itemsize


def _range(source: FileTensor, box: Box, view: memoryview) -> _Range:
    start = source.blob.start + source.offset + dot(box.start, source.stride) * source.dtype.itemsize
    return _Range(source.blob.file, start, source.blob, view)
