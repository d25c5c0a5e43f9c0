"""Rectangular regions of a tensor."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Box(NamedTuple):
    start: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        size = tuple(min(a + m, b + n) - s for a, m, b, n, s in zip(*self, *other, start, strict=True))
        return Box(start, size) if all(n > 0 for n in size) else None

    def rebased(self, old: Shape, new: Shape | None = None) -> "Box":
        """Returns the same region in a frame where the point `old` lies at `new`, the origin by default."""
        new = new or (0,) * len(old)
        return Box(tuple(s - o + n for s, o, n in zip(self.start, old, new, strict=True)), self.size)

    def along(self, dim: int, start: int, size: int) -> "Box":
        return Box((*self.start[:dim], start, *self.start[dim + 1 :]), (*self.size[:dim], size, *self.size[dim + 1 :]))

    def permuted(self, order: Shape) -> "Box":
        return Box(tuple(self.start[d] for d in order), tuple(self.size[d] for d in order))

    def split(self, most: int, dim: int = 0) -> Iterator["Box"]:
        """Yields boxes of at most `most` elements that follow one another in row-major order."""
        if self.numel <= most:
            yield self
            return
        first, count = self.start[dim], self.size[dim]
        step = max(1, most // math.prod(self.size[dim + 1 :]))
        for at in range(0, count, step):
            yield from self.along(dim, first + at, min(step, count - at)).split(most, dim + 1)

    def halves(self, dim: int) -> tuple["Box", "Box"]:
        first, count = self.start[dim], self.size[dim]
        return self.along(dim, first, count // 2), self.along(dim, first + count // 2, count - count // 2)

    def without(self, other: "Box") -> list["Box"]:
        """Returns disjoint boxes that make up what `other` leaves of this one."""
        if (shared := self.overlap(other)) is None:
            return [self]
        parts, rest = [], self
        for dim, (first, count) in enumerate(zip(*shared, strict=True)):
            before, after = first - self.start[dim], self.start[dim] + self.size[dim] - first - count
            parts += [rest.along(dim, self.start[dim], before), rest.along(dim, first + count, after)]
            rest = rest.along(dim, first, count)
        return [part for part in parts if part.numel]

    def of(self, tensor: Tensor) -> Tensor:
        if self.size == tensor.shape:
            return tensor
        stride = tensor.stride()
        return tensor.as_strided(self.size, stride, int(tensor.storage_offset()) + dot(self.start, stride))


def dot(index: Sequence[int], stride: Sequence[int]) -> int:
    return sum(map(operator.mul, index, stride))


def span(size: Shape, stride: Shape) -> int:
    """Returns how many elements lie between the first and the last of a strided region, both included."""
    return 0 if 0 in size else dot(size, stride) - sum(stride) + 1


def is_dense(size: Shape, stride: Shape) -> bool:
    """Returns whether the region is one run of elements, in row-major order."""
    expected = 1
    for n, step in zip(reversed(size), reversed(stride), strict=True):
        if n != 1 and step != expected:
            return False
        expected *= n
    return True
