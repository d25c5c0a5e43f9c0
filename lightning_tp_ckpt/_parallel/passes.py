"""Has the tensor-parallel ranks meet once in each forward pass, so that a pass on one rank alone is an error.

Code may call any part of a model, so no module marks the start of a pass. Instead the blocks are numbered as they are
first called, and a pass begins wherever a block is new, or does not come after the one before it.

That meeting also tells them whether one has changed something by which all must act, such as a block's hooks. It looks
at the next few dozen blocks only, and the ranks meet again after those. So it stays cheap where many passes seem to
begin: at the first calls, and among experts that were first called in another order.
"""

import abc
import itertools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from isal.isal_zlib import crc32
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._parallel.dims import from_all
from lightning_tp_ckpt._parallel.whole.meeting import meet_routinely, texts_of_all

Facts = dict[Any, str]
"""Each under a key of this rank's, and in words that are the same on all ranks."""

_WINDOW = 64

# By the name of the group:
_numbers: "defaultdict[str, Iterator[int]]" = defaultdict(itertools.count)
_turns: "defaultdict[str, weakref.WeakValueDictionary[int, Turn]]" = defaultdict(weakref.WeakValueDictionary)
_open: dict[str, range] = {}  # the numbers of the blocks that may be called without a meeting
_compared: "defaultdict[str, weakref.WeakSet[Compared]]" = defaultdict(weakref.WeakSet)
_lone_changes = Counter[str]()  # how many passes began after changes that only some ranks had made


def begin_pass(
    group: str, arguments: object, checksum: int = 0, *, training: bool = True, only: "set[Compared] | None" = None
) -> bool:
    """Meets the group's other ranks, and tells whether all have the same checksum.

    Args:
        arguments: Those of the call that begins it, or `None` if each rank may be given a part of its own.
        only: What to look at for changes, in the place of all.

    Raises:
        ValueError: if the ranks' activations would have different sizes, on which a backend crashes or hangs.
    """
    compared = set(_compared[group]) if only is None else only
    changes = _checksum(change for each in compared if (change := each.latest_change()))
    what = f"a call of a sharded model with{'out' * (not torch.is_grad_enabled())} gradients"
    what += " in eval mode" * (not training)
    given = _describe_input(arguments)
    agree, have_changed_alike = meet_routinely(what, group, checksum ^ _checksum([given]), changes)
    _lone_changes[group] += not have_changed_alike
    if not agree and len(set(everyone := texts_of_all(given, group))) > 1:
        raise ValueError(
            f"The tensor-parallel ranks give a sharded model different inputs: {'; '.join(everyone)}. "
            "They must all call it with the same batch, and in the same precision."
        )
    _open[group] = range(sys.maxsize)
    return agree


def _describe_input(arguments: object) -> str:
    first = next((f"{list(t.shape)} {t.dtype}" for t in tensors_of(arguments) if not t.is_nested), "a batch")
    casts = (torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return first + "".join(f" under autocast to {dtype}" for dtype in casts)


def is_in_forward_pass(args: Sequence[object]) -> bool:
    """Whether a block's call with these arguments has real values, and is not a recomputation."""
    is_real = not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta)
    return is_real and torch._C._current_graph_task_id() < 0


class Turn:
    """One block's place in the order of calls. A copy of the block gets another."""

    def __init__(self) -> None:
        self._number: int | None = None
        self.compared: Sequence[Compared] = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Turn, ()

    def enter(self, group: str, arguments: object, compared: Sequence["Compared"], *, training: bool) -> None:
        """Notes a call of the block, which is about to refresh `compared`."""
        self.compared = compared
        if self._number is None or self._number not in _open[group]:
            ahead = range(0) if self._number is None else range(self._number, self._number + _WINDOW)
            turns = (self, *filter(None, map(_turns[group].get, ahead)))
            begin_pass(group, arguments, training=training, only={each for turn in turns for each in turn.compared})
            _open[group] = ahead
        if self._number is None:
            self._number = next(_numbers[group])
            _turns[group][self._number] = self
        _open[group] = range(self._number + 1, _open[group].stop)


class Compared(abc.ABC):
    """Facts about a block that any one rank may change, such as its hooks, and by which all must act alike.

    The ranks compare them at the block's call, but only if they have changed. A rank that has changed nothing learns at
    the start of the pass that another has. So a change on one rank alone, in the middle of a pass, is an error.

    Attributes:
        are_equal: Whether no rank has other facts.
    """

    def __init__(self, path: str) -> None:
        self._path, self.are_equal = path or "the model", True
        self._seen: Facts = {}
        self._adopted: Facts = {}
        self._lone_changes = 0

    @abc.abstractmethod
    def facts(self) -> Facts:
        """Returns them as they are now. Every pass calls this twice."""

    def adopt(self, uneven: Sequence[str]) -> None:  # noqa: B027
        """Acts on the facts. The `uneven` ones, which all ranks are given, are those that some rank lacks."""

    def latest_change(self) -> str | None:
        """Describes the facts if they have changed since the last look."""
        before, self._seen = self._seen, self.facts()
        return None if before == self._seen else f"{self._path} {sorted(self._seen.values())}"

    def refresh(self, group: str, mesh: DeviceMesh) -> None:
        """Is called on all ranks before the block runs."""
        facts, is_in_step = self.facts(), self._lone_changes == _lone_changes[group] and self in _compared[group]
        if is_in_step and facts == self._adopted:
            return
        own, what = list(facts.values()), f"a call of {self._path} after a change to its hooks, modules or settings"
        is_known = is_in_step and self.are_equal and facts == self._seen  # all had made the change when the pass began
        are_equal = is_known or meet_routinely(what, group, _checksum(own))[0]
        self.settle(group, facts, [own] if are_equal else from_all(mesh, own))

    @staticmethod
    def refresh_all(all_compared: Sequence["Compared"], group: str, mesh: DeviceMesh) -> None:
        """Does so for many in one round."""
        facts = [each.facts() for each in all_compared]
        everyone = from_all(mesh, [list(own.values()) for own in facts])
        for each, own, *theirs in zip(all_compared, facts, *everyone, strict=True):
            each.settle(group, own, theirs)

    def settle(self, group: str, facts: Facts, everyone: Iterable[list[str]]) -> None:
        """Adopts this rank's `facts`, given each rank's in words."""
        first, *others = map(Counter, everyone)
        uneven = sorted({fact for other in others for fact in (first - other) + (other - first)})
        self.adopt(uneven)
        self.are_equal = not uneven
        self._seen, self._adopted, self._lone_changes = facts, facts, _lone_changes[group]
        _compared[group].add(self)


def _checksum(texts: Iterable[str]) -> int:
    return crc32("\n".join(sorted(texts)).encode())
