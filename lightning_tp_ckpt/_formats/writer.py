"""What every format's writer does: take the tensors' bytes in order, and frame them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_tp_ckpt._formats.files import Location
from lightning_tp_ckpt._formats.outputs import Output
from lightning_tp_ckpt._sharding.boxes import Shape

SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True, slots=True)
class WriteItem:
    """A tensor whose bytes will be supplied later. Items of one name share their bytes."""

    name: Hashable
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


ItemFor = Callable[[Tensor], WriteItem]


@dataclass(frozen=True)
class FolderFiles:
    """The small files that go beside a folder's weights, by name. `defaults` replace no file that is there."""

    given: Mapping[str, bytes] = field(default_factory=dict)
    defaults: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class SaveRequest:
    """What to write. `checkpoint` has Lightning's keys, and `item_for` names a tensor in it without reading it."""

    location: Location
    checkpoint: Mapping[str, Any]
    item_for: ItemFor
    folder_files: FolderFiles = field(default_factory=FolderFiles)
    shard_bytes: int = SHARD_BYTES


class Writer:
    """The base of every format's writer. `items` are the tensors whose bytes it needs, in that order.

    Making one touches no storage. The save session then calls `start`, `write` for all the bytes, `finish` and
    `commit`; or `discard` at any point. A subclass opens its outputs in `start`, and frames the bytes in the hooks.
    """

    def __init__(self, items: Sequence[WriteItem]) -> None:
        self.items = items
        self._sizes = [item.nbytes for item in items]
        self._outputs: list[Output] = []
        self._current = -1
        self._left = 0

    @property
    def bytes_written(self) -> int:
        return sum(output.written for output in self._outputs)

    @property
    def writes_in_place(self) -> bool:
        """Whether the target changes with every write, as a caller's file object does."""
        return any(output.in_place for output in self._outputs)

    def start(self) -> None:
        raise NotImplementedError

    def write(self, data: memoryview) -> None:
        """Appends bytes that all belong to one tensor."""
        while data and not self._left:
            self._advance()
        self._left -= len(data)
        assert self._left >= 0
        self._data(data)

    def finish(self) -> None:
        """Makes all bytes durable, under names that no reader takes for the target's."""
        while self._current < len(self._sizes):
            self._advance()
        self._end()
        if self._outputs:
            self._outputs[-1].finish()

    def commit(self) -> None:
        """Replaces the target. It raises `NotReplaced` if it failed and knows the target to be as it was."""
        for output in self._outputs:
            output.commit()

    def discard(self) -> None:
        """Removes what was written, unless it has been committed."""
        for output in self._outputs:
            output.discard()

    def _advance(self) -> None:
        assert not self._left, "a tensor was not written in full"
        if self._current >= 0:
            self._close_tensor()
        self._current += 1
        if self._current < len(self._sizes):
            self._left = self._sizes[self._current]
            self._open_tensor(self._current)

    def _open_tensor(self, number: int) -> None:
        pass

    def _data(self, data: memoryview) -> None:
        self._outputs[-1].write(data)

    def _close_tensor(self) -> None:
        pass

    def _end(self) -> None:
        pass
