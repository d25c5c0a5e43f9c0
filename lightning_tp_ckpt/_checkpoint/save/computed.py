"""Saves tensors that no rank holds, but that are expressions over some that the ranks do hold.

Such a tensor is written in blocks. The ranks send the boxes that a block needs to its writer, which evaluates it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor

from lightning_tp_ckpt._base.memory import allocate
from lightning_tp_ckpt._deferred import sources, views
from lightning_tp_ckpt._deferred.evaluator import Evaluator, Request
from lightning_tp_ckpt._deferred.sources import (
    Call,
    ChunkedTensor,
    InMemoryTensor,
    PublishedTensor,
    TensorSource,
    View,
    map_arguments,
)
from lightning_tp_ckpt._formats.writer import WriteItem
from lightning_tp_ckpt._sharding.boxes import Box, dot

BLOCK_BYTES = 2 * 2**20


@dataclass(frozen=True, eq=False)
class Computed:
    """The name of a `WriteItem` whose values `source` gives. Its `PublishedTensor` leaves number the `inputs`."""

    source: TensorSource
    inputs: Sequence[WriteItem] = ()


Fetch = tuple[WriteItem, Box]
"""A box of a tensor that the ranks hold, to be brought to a writer in the item's dtype."""


class FetchedBlock(NamedTuple):
    """A run of a tensor's elements: `source` over the `fetches`, or without one the only fetch as it comes."""

    fetches: list[Fetch]
    source: TensorSource | None = None

    def values(self, fetched: Sequence[Tensor]) -> Tensor:
        if self.source is None:
            return fetched[0]
        return self.fill(fetched, allocate(self.source.shape, self.source.dtype))

    def fill(self, fetched: Sequence[Tensor], values: Tensor) -> Tensor:
        """Evaluates `source` into `values`, on their device."""
        assert self.source is not None

        def read_inputs(requests: list[Request]) -> None:
            for leaf, box, out in requests:
                assert isinstance(leaf, PublishedTensor)
                out.copy_(box.of(fetched[leaf.number]))

        Evaluator(read_inputs, values.device).read([(self.source, Box.whole(self.source.shape), values)])
        return values


def simplified(item: WriteItem) -> WriteItem:
    """The item itself, or the one that the ranks hold if it is only another name for that."""
    if isinstance(item.name, Computed) and isinstance(item.name.source, PublishedTensor):
        return item.name.inputs[item.name.source.number]
    return item


def inputs(item: WriteItem) -> list[WriteItem]:
    """The tensors that the ranks must hold for an item."""
    if not item.nbytes or not isinstance(item.name, Computed):
        return [item] if item.nbytes else []
    leaves = sources.leaves(item.name.source)
    return [item.name.inputs[leaf.number] for leaf in leaves if isinstance(leaf, PublishedTensor)]


def block(name: Computed, box: Box) -> FetchedBlock:
    fetches: list[Fetch] = []
    return FetchedBlock(fetches, _restricted(name.source, box, name.inputs, fetches))


def _restricted(source: TensorSource, box: Box, inputs: Sequence[WriteItem], fetches: list[Fetch]) -> TensorSource:
    """An expression for one box of the source. Its leaves number the boxes of `inputs` that it adds to `fetches`."""
    part = functools.partial(_restricted, inputs=inputs, fetches=fetches)
    if not box.numel:
        return InMemoryTensor(allocate(box.size, source.dtype))
    if isinstance(source, PublishedTensor):
        fetches.append((inputs[source.number], box))
        return PublishedTensor(len(fetches) - 1, box.size, source.dtype)
    if isinstance(source, ChunkedTensor):
        shared = [(both, place, tile) for place, tile in source.tiles if (both := place.overlap(box)) is not None]
        tiles = [(both.rebased(box.start), part(tile, both.rebased(place.start))) for both, place, tile in shared]
        return views.tiled(tiles, box.size, source.dtype)
    if isinstance(source, View):
        start = source.offset + dot(box.start, source.stride)
        cover, stride, offset = views.covering(source.base.shape, box.size, source.stride, start)
        if cover.numel * source.dtype.itemsize <= 2 * BLOCK_BYTES:
            return views.view(part(source.base, cover), box.size, stride, offset)
        halves = box.halves(max((dim for dim, size in enumerate(box.size) if size > 1), key=source.stride.__getitem__))
        return views.tiled([(half.rebased(box.start), part(source, half)) for half in halves], box.size, source.dtype)
    if isinstance(source, Call) and source.operator in ("mm.default", "bmm.default"):  # only its rows and columns
        left, right = cast(tuple[TensorSource, TensorSource], source.args)
        last, inner = len(box.size) - 1, left.shape[-1]
        factors = part(left, box.along(last, 0, inner)), part(right, box.along(last - 1, 0, inner))
        return source._replace(args=factors, shape=box.size)
    if isinstance(source, Call):

        def operand_part(operand: TensorSource) -> TensorSource:
            needed, skip = Box.whole(operand.shape), len(box.size) - len(operand.shape)
            for dim, size in enumerate(operand.shape if source.pointwise else ()):
                if size > 1:  # any other dim is broadcast
                    needed = needed.along(dim, box.start[skip + dim], box.size[skip + dim])
            return part(operand, needed)

        args, kwargs = map_arguments((source.args, source.kwargs), TensorSource, operand_part)
        call = source._replace(args=args, kwargs=kwargs)
        return call._replace(shape=box.size) if source.pointwise else views.sliced(call, box)
    return views.sliced(source, box)
