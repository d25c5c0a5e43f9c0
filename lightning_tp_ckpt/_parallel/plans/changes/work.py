"""Notices a branch that no setting announces, as one on a global, on a tensor's value or on a counter's threshold.

Autograd numbers its nodes, so it costs nothing to learn how many a call has made. A count that no checked call has had
shows other code, but only after that has run. The ranks hear of it as the next pass begins, and check the block.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from lightning_tp_ckpt._parallel.passes import Compared, Facts

_MOST_SURPRISES = 4  # for one kind. A loop over experts or chunks has a new count in each call

Counts = dict[int, bool]  # those that a kind's calls have had, and whether each came as a surprise


_uncounted = 0


def _nodes() -> int:
    return torch.autograd._get_sequence_nr() - _uncounted


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Surrounds code of ours that runs in some calls only."""
    global _uncounted
    before = _nodes()
    try:
        yield
    finally:
        _uncounted += _nodes() - before


class Work(Compared):
    """Counts the nodes that one block's calls make.

    Attributes:
        is_checked: Whether the check has seen the call that is under way.
        is_due: Whether some rank has been surprised. It is the same on all.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.is_checked = self.is_due = False
        self._start: int | None = None
        self._own = self._agreed = 0  # they grow with each surprise

    def begin(self) -> None:
        self._start, self.is_checked = _nodes() if torch.is_grad_enabled() else None, False

    def end(self, counts: Counts | None) -> None:
        """Takes `None` if the block has gathered, and so was right whatever it ran."""
        start, self._start = self._start, None
        if start is None or counts is None or (count := _nodes() - start) in counts:
            return
        if self.is_checked:
            counts[count] = False
        elif max(sum(counts.values()), self._agreed) < _MOST_SURPRISES:
            counts[count], self._own = True, self._agreed + 1

    def facts(self) -> Facts:
        return {None: str(self._own)}

    def adopt(self, uneven: Sequence[str]) -> None:
        latest = max([self._own, *map(int, uneven)])
        self.is_due, self._agreed = self.is_due or latest > self._agreed, latest
