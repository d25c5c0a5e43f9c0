"""Saves tensors that no rank holds, but that are expressions over some that the ranks do hold.

Rank 0 cuts each into blocks, in the file's order. The ranks send the boxes that a block needs, and rank 0 evaluates it
once they have come. A block that is just one such box goes straight to the writer.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_tp_ckpt._base.memory import allocate, byte_view
from lightning_tp_ckpt._comm.planner import ShardMap
from lightning_tp_ckpt._deferred import views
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
from lightning_tp_ckpt._sharding.boxes import Box, dot, is_dense
from lightning_tp_ckpt._sharding.layout import Piece

_BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True, eq=False)
class Computed:
    """The name of a `WriteItem` whose values `source` gives. Its `PublishedTensor` leaves number the `inputs`."""

    source: TensorSource
    inputs: Sequence[WriteItem] = ()


class Fetch(NamedTuple):
    """A box of a tensor that the ranks hold, or all of it, to be brought to rank 0 in the item's dtype."""

    item: WriteItem
    box: Box | None = None


class _Block(NamedTuple):
    """The next bytes of the file: `source` over the `fetches`, or without one the only fetch as it comes."""

    fetches: list[Fetch]
    source: TensorSource | None = None


def cropped(shard_map: ShardMap, box: Box) -> ShardMap:
    """Who holds which slices of a box of the tensor."""
    result = copy.copy(shard_map)
    result.shape = box.size
    result.slices = [
        (ranks, Piece(shared.rebased(box.start), shared.rebased(piece.box.start, piece.local).start))
        for ranks, piece in shard_map.slices
        if (shared := piece.box.overlap(box)) is not None
    ]
    return result


class Assembler:
    """On rank 0: takes the bytes of `fetches` in their order, and gives `write` the bytes of `items` in theirs."""

    def __init__(self, items: Sequence[WriteItem], write: Callable[[memoryview], None]) -> None:
        self._write = write
        self._blocks = deque(block for item in items if item.nbytes for block in _blocks(item))
        self.fetches = [fetch for block in self._blocks for fetch in block.fetches]
        self._block = _Block([])
        self._inputs: list[Tensor] = []
        self._room = memoryview(b"")
        self._left = 0

    def write(self, data: memoryview) -> None:
        """Appends bytes that all belong to one fetch."""
        if not self._left:
            self.advance()
        self._left -= len(data)
        if self._block.source is None:
            self._write(data)
        else:
            self._room[: len(data)] = data
            self._room = self._room[len(data) :]

    def advance(self) -> None:
        """Writes the blocks that are complete, and gets ready for the next fetch. Call it after the last one too."""
        while self._block.source is None or len(self._inputs) == len(self._block.fetches):
            if self._block.source is not None:
                self._write(byte_view(self._evaluated(self._block.source)))
            self._block, self._inputs = self._blocks.popleft() if self._blocks else _Block([]), []
            if self._block.source is None:
                self._left = sum(_nbytes(fetch) for fetch in self._block.fetches)
                return
        item, box = self._block.fetches[len(self._inputs)]
        self._inputs.append(allocate(item.shape if box is None else box.size, item.dtype))
        self._room = byte_view(self._inputs[-1])
        self._left = len(self._room)

    def _evaluated(self, source: TensorSource) -> Tensor:
        def read_inputs(requests: list[Request]) -> None:
            for leaf, box, out in requests:
                assert isinstance(leaf, PublishedTensor)
                out.copy_(box.of(self._inputs[leaf.number]))

        values = allocate(source.shape, source.dtype)
        Evaluator(read_inputs).read([(source, Box.whole(source.shape), values)])
        return values


def _nbytes(fetch: Fetch) -> int:
    return fetch.item.nbytes if fetch.box is None else fetch.box.numel * fetch.item.dtype.itemsize


def _blocks(item: WriteItem) -> Iterator[_Block]:
    if not isinstance(item.name, Computed):
        yield _Block([Fetch(item)])
        return
    source, inputs = item.name.source, item.name.inputs
    if isinstance(source, PublishedTensor):
        yield _Block([Fetch(inputs[source.number])])
        return
    if isinstance(source, View) and isinstance(source.base, PublishedTensor):
        cover, stride, _ = views.covering(source.base.shape, source.shape, source.stride, source.offset)
        if cover.numel == Box.whole(source.shape).numel and is_dense(source.shape, stride):
            yield _Block([Fetch(inputs[source.base.number], cover)])
            return
    for box in Box.whole(source.shape).split(_BLOCK_BYTES // source.dtype.itemsize):
        fetches: list[Fetch] = []
        yield _Block(fetches, _restricted(source, box, inputs, fetches))


def _restricted(source: TensorSource, box: Box, inputs: Sequence[WriteItem], fetches: list[Fetch]) -> TensorSource:
    """An expression for one box of the source. Its leaves number the boxes of `inputs` that it adds to `fetches`."""
    part = functools.partial(_restricted, inputs=inputs, fetches=fetches)
    if not box.numel:
        return InMemoryTensor(allocate(box.size, source.dtype))
    if isinstance(source, PublishedTensor):
        fetches.append(Fetch(inputs[source.number], box))
        return PublishedTensor(len(fetches) - 1, box.size, source.dtype)
    if isinstance(source, ChunkedTensor):
        shared = [(both, place, tile) for place, tile in source.tiles if (both := place.overlap(box)) is not None]
        tiles = [(both.rebased(box.start), part(tile, both.rebased(place.start))) for both, place, tile in shared]
        return views.tiled(tiles, box.size, source.dtype)
    if isinstance(source, View):
        start = source.offset + dot(box.start, source.stride)
        cover, stride, offset = views.covering(source.base.shape, box.size, source.stride, start)
        if cover.numel * source.dtype.itemsize <= 2 * _BLOCK_BYTES:
            return views.view(part(source.base, cover), box.size, stride, offset)
        halves = box.halves(max((dim for dim, size in enumerate(box.size) if size > 1), key=source.stride.__getitem__))
        return views.tiled([(half.rebased(box.start), part(source, half)) for half in halves], box.size, source.dtype)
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
