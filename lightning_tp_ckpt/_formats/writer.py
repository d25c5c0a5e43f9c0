"""What every format's writer does: take the tensors' bytes in order, and frame them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from lightning_tp_ckpt._formats.outputs import Output
from lightning_tp_ckpt._sharding.boxes import Shape


@dataclass(frozen=True, slots=True)
class WriteItem:
    """A tensor whose bytes will be supplied later. Slots of one name share their bytes."""

    name: Hashable
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Writer:
    """Call `start`, `write` for all the bytes, `finish` and `commit`; or `discard` at any point."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._outputs: list[Output] = []
        self._current = -1
        self._left = 0

    @property
    def bytes_written(self) -> int:
        return sum(output.written for output in self._outputs)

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
        while self._current < len(self._sizes):
            self._advance()
        self._end()
        self._outputs[-1].finish()

    def commit(self) -> None:
        for output in self._outputs:
            output.commit()

    def discard(self) -> None:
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
