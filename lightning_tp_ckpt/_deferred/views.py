"""Builds the sources that rearrange elements: strided views, tilings, and writes through a view."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from lightning_tp_ckpt._base.memory import row_major
from lightning_tp_ckpt._deferred import sources
from lightning_tp_ckpt._deferred.sources import Call, ChunkedTensor, FileTensor, InMemoryTensor, TensorSource, View
from lightning_tp_ckpt._sharding.boxes import Box, Shape, dot, is_dense, span

_MOST_TILES = 2048


def view(base: TensorSource, shape: Shape, stride: Shape, offset: int = 0) -> TensorSource:
    """`as_strided` on the row-major elements of `base`, in the simplest form that there is for it."""
    if shape == base.shape and not offset and is_dense(shape, stride):
        return base
    if 0 in shape:
        return InMemoryTensor(torch.empty(shape, dtype=base.dtype, device="cpu"))
    if isinstance(base, FileTensor | View):
        dense = is_dense(base.shape, base.stride)
        extents, inner = ((math.prod(base.shape),), (1,)) if dense else (base.shape, base.stride)
        first, steps, last = _indices(extents, shape, stride, offset)
        if all(map(int.__lt__, last, extents)):
            stride, offset = tuple(dot(step, inner) for step in steps), dot(first, inner)
            if isinstance(base, View):
                return view(base.base, shape, stride, base.offset + offset)
            return FileTensor(base.blob, base.offset + offset * base.dtype.itemsize, shape, stride, base.dtype)
    elif isinstance(base, ChunkedTensor):
        box, box_stride, box_offset = covering(base.shape, shape, stride, offset)
        if box.size != base.shape:
            return view(sliced(base, box), shape, box_stride, box_offset)
    return View(base, shape, stride, offset, base.dtype)


def sliced(base: TensorSource, box: Box) -> TensorSource:
    if box.size == base.shape:
        return base
    if not isinstance(base, ChunkedTensor):
        stride = row_major(base.shape)
        return view(base, box.size, stride, dot(box.start, stride))
    parts = [(shared, place, tile) for place, tile in base.tiles if (shared := place.overlap(box)) is not None]
    tiles = [(shared.rebased(box.start), sliced(tile, shared.rebased(place.start))) for shared, place, tile in parts]
    return tiled(tiles, box.size, base.dtype)


def reshaped(base: TensorSource, shape: Shape) -> TensorSource:
    return view(base, shape, row_major(shape))


def permuted(base: TensorSource, order: Shape | None) -> TensorSource:
    if order is None:
        return base
    stride = row_major(base.shape)
    return view(base, tuple(base.shape[dim] for dim in order), tuple(stride[dim] for dim in order))


def expanded(base: TensorSource, shape: Shape) -> TensorSource:
    """`base` broadcast to `shape`."""
    steps = (step if size > 1 else 0 for size, step in zip(base.shape, row_major(base.shape), strict=True))
    return base if shape == base.shape else view(base, shape, (0,) * (len(shape) - len(base.shape)) + tuple(steps))


def tiled(tiles: Sequence[tuple[Box, TensorSource]], shape: Shape, dtype: torch.dtype) -> TensorSource:
    tiles = [(box, tile) for box, tile in tiles if box.numel]
    return tiles[0][1] if len(tiles) == 1 else ChunkedTensor(tuple(tiles), shape, dtype)


def overlaid(base: TensorSource, box: Box, value: TensorSource) -> TensorSource:
    """`base` with `value` in the place of `box`."""
    tiles = [(box, value)]
    for place, tile in base.tiles if isinstance(base, ChunkedTensor) else [(Box.whole(base.shape), base)]:
        tiles += [(rest, sliced(tile, rest.rebased(place.start))) for rest in place.without(box)]
    return tiled(tiles, base.shape, base.dtype)


def written(base: TensorSource, stride: Shape, offset: int, value: TensorSource) -> TensorSource | None:
    """The elements of `base` after `value` is copied into a view of them, or `None` if no tiling says that."""
    count, total = math.prod(value.shape), math.prod(base.shape)
    if not count:
        return base
    order = outermost_first(stride)
    value = permuted(value, order)
    shape, stride = value.shape, tuple(stride[dim] for dim in order)
    if any(shape[d] > 1 and stride[d] < span(shape[d + 1 :], stride[d + 1 :]) for d in range(len(shape))):
        return None
    if count == total:
        return value
    if isinstance(base, ChunkedTensor) and len(base.tiles) > _MOST_TILES:
        return None
    # The view may be a box only once the base is reshaped, as `weight[::2]` is.
    edges = [total, *(step for size, step in zip(shape, stride, strict=True) if size > 1), 1]
    for extents in (base.shape, tuple(outer // inner for outer, inner in itertools.pairwise(edges)), (total,)):
        if math.prod(extents) == total and (box := covering(extents, shape, stride, offset)[0]).numel == count:
            return overlaid(reshaped(base, extents), box, reshaped(value, box.size))
    return None


def covering(extents: Shape, shape: Shape, stride: Shape, offset: int) -> tuple[Box, Shape, int]:
    """A small box of a row-major tensor that holds all of a view, and the view's stride and offset within that box."""
    # Where an index of the view would carry from one dim into the next, the two are treated as one.
    groups: list[Shape] = [(extent,) for extent in extents]
    while True:
        merged = tuple(map(math.prod, groups))
        first, steps, last = _indices(merged, shape, stride, offset)
        carry = next((g for g in range(len(groups) - 1, 0, -1) if last[g] >= merged[g]), None)
        if carry is None:
            break
        groups[carry - 1 : carry + 1] = [groups[carry - 1] + groups[carry]]
    start: list[int] = []
    size: list[int] = []
    counts, skipped = [], []
    for group, low, high in zip(groups, first, last, strict=True):
        lows, highs = _digits(low, group), _digits(high, group)
        split = next((d for d in range(len(group)) if lows[d] != highs[d]), len(group) - 1)
        own_start = lows[: split + 1] + (0,) * (len(group) - split - 1)
        own_size = (1,) * split + (highs[split] - lows[split] + 1, *group[split + 1 :])
        start += own_start
        size += own_size
        counts.append(math.prod(own_size))
        skipped.append(low - dot(own_start, row_major(group)))
    inner = row_major(counts)
    return Box(tuple(start), tuple(size)), tuple(dot(step, inner) for step in steps), dot(skipped, inner)


@functools.lru_cache(maxsize=1024)
def _indices(extents: Shape, shape: Shape, stride: Shape, offset: int) -> tuple[Shape, tuple[Shape, ...], Shape]:
    """A view in the indices of a tensor: its first element, a step along each dim, and its last without carrying."""
    first = _digits(offset, extents)
    steps = tuple(_digits(step if size > 1 else 0, extents) for size, step in zip(shape, stride, strict=True))
    counts = [size - 1 for size in shape]
    return first, steps, tuple(at + dot(counts, [step[d] for step in steps]) for d, at in enumerate(first))


def _digits(position: int, extents: Shape) -> Shape:
    """The index of the element at a row-major position."""
    index = []
    for step in row_major(extents):
        digit, position = divmod(position, step)
        index.append(digit)
    return tuple(index)


def outermost_first(stride: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(stride)), key=lambda dim: -stride[dim]))


def file_stride(source: TensorSource) -> Shape:
    """Roughly how far a step along each dim moves in the file that most of the source's values come from."""
    if isinstance(source, FileTensor):
        return source.stride
    if isinstance(source, View):
        inner = file_stride(source.base)
        return tuple(dot(_digits(step, source.base.shape), inner) for step in source.stride)
    if isinstance(source, ChunkedTensor) or (isinstance(source, Call) and source.pointwise):
        alike = [operand for operand in sources.operands(source) if len(operand.shape) == len(source.shape)]
        if alike and 1 not in (largest := max(alike, key=sources.nbytes)).shape:
            return file_stride(largest)
        if alike and isinstance(source, Call) and largest.shape[-1] == 1:  # each element gives several, as in unpacking
            return (*file_stride(largest)[:-1], 1)
        if alike and len(source.shape) > 1:  # such as a stack, whose new dim is outermost wherever it stands
            inner = file_stride(largest)
            return tuple(span(largest.shape, inner) if n == 1 else s for n, s in zip(largest.shape, inner, strict=True))
    return row_major(source.shape)


def file_order(source: TensorSource) -> Shape | None:
    """The dims from outermost to innermost in the file, if that is not their usual order."""
    return None if len(source.shape) < 2 else _unusual_order(source.shape, file_stride(source))


@functools.lru_cache(maxsize=1024)
def _unusual_order(shape: Shape, stride: Shape) -> Shape | None:
    steps = [step for step, size in zip(stride, shape, strict=True) if size > 1 and step]
    return None if steps == sorted(steps, reverse=True) else outermost_first(stride)


def blocks(source: TensorSource, box: Box, most_bytes: int) -> Iterator[Box]:
    """Cuts a box into parts of bounded size, each of which is as nearly contiguous in the file as can be."""
    most = max(1, most_bytes // source.dtype.itemsize)
    if box.numel <= most or (order := file_order(source)) is None:
        yield from box.split(most)
        return
    back = tuple(map(order.index, range(len(order))))
    yield from (part.permuted(back) for part in box.permuted(order).split(most))


def substituted(source: TensorSource, replace: Callable[[TensorSource], TensorSource]) -> TensorSource:
    """The same expression over other leaves."""
    if isinstance(source, View):
        return view(substituted(source.base, replace), source.shape, source.stride, source.offset)
    if isinstance(source, ChunkedTensor):
        return source._replace(tiles=tuple((box, substituted(tile, replace)) for box, tile in source.tiles))
    if isinstance(source, Call):
        both = (source.args, source.kwargs)
        args, kwargs = sources.map_arguments(both, TensorSource, lambda operand: substituted(operand, replace))
        return source._replace(args=args, kwargs=kwargs)
    return replace(source)
