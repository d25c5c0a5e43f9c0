"""Where the values of a checkpoint's tensor are. These records are small, and mean the same on every rank."""

import math
from typing import NamedTuple

import torch

from lightning_tp_ckpt._sharding.boxes import Box, Shape

# Limits on what an index may ask of us. Real models stay orders of magnitude below them.
MAX_TENSORS = 1_000_000
MAX_HEADER_BYTES = 100 * 2**20
MAX_PICKLE_BYTES = 256 * 2**20
MAX_DIMS = 64


class Blob(NamedTuple):
    """A run of bytes in one of a checkpoint's files."""

    file: int
    start: int
    size: int
    crc: int | None = None
    deflated_size: int | None = None


class FileTensor(NamedTuple):
    """A strided view of a blob. `offset` counts bytes, `stride` elements."""

    blob: Blob
    offset: int
    shape: Shape
    stride: Shape
    dtype: torch.dtype


class ChunkedTensor(NamedTuple):
    """A tensor that was saved in pieces."""

    tiles: tuple[tuple[Box, FileTensor], ...]
    shape: Shape
    dtype: torch.dtype


class InMemoryTensor(NamedTuple):
    """A tensor in rank 0's memory, such as the result of a hook."""

    number: int
    shape: Shape
    dtype: torch.dtype


TensorSource = FileTensor | ChunkedTensor | InMemoryTensor


def nbytes(origin: TensorSource) -> int:
    return math.prod(origin.shape) * origin.dtype.itemsize


def stored_parts(origin: TensorSource) -> list[FileTensor]:
    if isinstance(origin, ChunkedTensor):
        return [stored for _, stored in origin.tiles]
    return [origin] if isinstance(origin, FileTensor) else []


def position(origin: TensorSource) -> tuple[int, int]:
    """A sort key that gives file order."""
    if isinstance(origin, InMemoryTensor):
        return -1, origin.number
    return min(((part.blob.file, part.blob.start + part.offset) for part in stored_parts(origin)), default=(0, 0))


def storage_order(origin: TensorSource) -> Shape | None:
    """The dims from outermost to innermost in the file, if that is not their usual order."""
    if not isinstance(origin, FileTensor) or len(origin.shape) < 2:
        return None
    steps = [step for step, size in zip(origin.stride, origin.shape, strict=True) if size > 1]
    if steps == sorted(steps, reverse=True):
        return None
    return tuple(sorted(range(len(origin.shape)), key=lambda dim: -origin.stride[dim]))


def permuted(origin: TensorSource, order: Shape | None) -> TensorSource:
    if order is None:
        return origin
    assert isinstance(origin, FileTensor)
    return origin._replace(shape=tuple(origin.shape[d] for d in order), stride=tuple(origin.stride[d] for d in order))
