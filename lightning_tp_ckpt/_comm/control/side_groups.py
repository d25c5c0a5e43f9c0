"""The gloo groups that carry small messages, and the heartbeat that tells a busy rank from a dead one."""

import contextlib
import math
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from lightning_tp_ckpt._comm.control import gloo
from lightning_tp_ckpt._comm.control.alarm import Alarm

Lane = Literal["foreground", "background", "local", "meetings"]

TAGS = 2**30
"""Conversations take their tags from below this number."""

_LONGEST_PAUSE_SECONDS = 5.0


class Lost(Exception):
    """A message could not be delivered, so nothing more can be agreed."""


@contextlib.contextmanager
def delivering() -> Iterator[None]:
    """Turns the error of a failed send or receive into `Lost`."""
    try:
        yield
    except RuntimeError as error:
        raise Lost(str(error).splitlines()[0]) from error


class SideGroups:
    """The alarm of one set of ranks, and their gloo groups: one for each thread that talks.

    `new_group` cannot make these. Either all ranks of the world must call it, or it names the group by how many the
    caller belongs to, in which the members may differ.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.lanes: dict[Lane, Any] = {}
        self.alarm: Alarm | None = None
        self._ranks = ranks
        self._attempts = Counter[Lane]()
        self._connected: set[Lane] = set()

    @staticmethod
    def of(ranks: Sequence[int]) -> "SideGroups":
        """Returns the one object for these global ranks. It lives as long as the default process group."""
        assert dist.group.WORLD is not None
        known, key = _known.setdefault(dist.group.WORLD, {}), tuple(ranks)
        return known.setdefault(key, SideGroups(key))

    def connect(self, lane: Lane, timeout: timedelta) -> None:
        """Makes the lane's group, unless it has one that works. All the ranks must call it within `timeout`."""
        if self.alarm is not None and self.alarm.failure is not None:
            raise Lost("the job has failed")
        if lane in self._connected:
            return
        self._attempts[lane] += 1
        store, ranks = distributed_c10d._get_default_store(), self._ranks
        own_store = dist.PrefixStore(f"lightning_tp_ckpt/{hash(ranks)} {lane} {self._attempts[lane]}", store)
        with delivering():
            with gloo.connecting_on_use(len(ranks)):
                self.lanes[lane] = dist.ProcessGroupGloo(own_store, ranks.index(dist.get_rank()), len(ranks), timeout)
            key = _key_from_root(self.lanes[lane])  # a restarted job may find the same store
        self._connected.add(lane)
        self.alarm = self.alarm or Alarm(store, f"lightning_tp_ckpt/alarm {key}", _sever_all)

    def disconnect(self, lane: Lane) -> None:
        """Ends all waits on the lane's group, here and on the peers. The next `connect` replaces it."""
        self._connected.discard(lane)
        if lane in self.lanes:
            _sever(self.lanes[lane])


_known = weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], SideGroups]]()


def _all_side_groups() -> list[SideGroups]:
    return [each for known in list(_known.values()) for each in list(known.values())]


def has_job_failed() -> bool:
    """Whether an alarm has reached this rank. A wait that severed groups do not end must ask now and then."""
    return any(each.alarm is not None and each.alarm.failure is not None for each in _all_side_groups())


def tree_neighbours(members: Sequence[int], rank: int) -> tuple[int | None, Sequence[int]]:
    """Returns a rank's parent and children in the binary tree whose root is the first member."""
    index = members.index(rank)
    return members[(index - 1) // 2] if index else None, members[2 * index + 1 : 2 * index + 3]


def _neighbours(lane: Any) -> list[int]:
    parent, children = tree_neighbours(range(lane.size()), lane.rank())
    return [*children] if parent is None else [parent, *children]


def _key_from_root(lane: Any) -> int:
    """Connects the tree's edges, waits for every rank, and returns a random number that all of them get."""
    parent, children = tree_neighbours(range(lane.size()), lane.rank())
    key, parents = torch.zeros(1, dtype=torch.int64, device="cpu"), () if parent is None else (parent,)
    for tag in gloo.interfaces(lane):
        for sources, targets in ((children, parents), (parents, children)):
            key.fill_(secrets.randbits(63))
            for peer in sources:
                lane.recv([key], peer, tag).wait()
            for peer in targets:
                lane.send([key], peer, tag).wait()
    return int(key)


def _sever(lane: Any) -> None:
    gloo.sever(lane, _neighbours(lane))


def _sever_all() -> None:
    """Severs the side groups first. A rank that a severed group releases must not bring that error to a round."""
    for side_groups in _all_side_groups():
        for lane in list(side_groups.lanes.values()):
            _sever(lane)
    for group in gloo.torch_groups():
        gloo.sever(group)


class Heartbeat:
    """A thread that exchanges a byte with each neighbour in the tree every so often, until `stop`.

    While it runs, a rank can wait for the others without a limit of its own, however long they compute or download.
    If a peer dies, freezes or is cut off, its beat is missed after `silence`, and the group is severed.
    `first_silence` applies to the first beat, since the peers start their heartbeats when they get there.
    The group is also severed if this rank is still `waiting` for a message long after a peer has stopped.
    """

    def __init__(self, group: Any, tag: int, silence: timedelta, first_silence: timedelta) -> None:
        self._group, self._peers, self._tag, self._silence = group, _neighbours(group), tag, silence
        self._waiters: set[int] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(first_silence,), daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Surrounds a wait for a peer."""
        self._waiters.add(threading.get_ident())
        try:
            yield
        finally:
            self._waiters.discard(threading.get_ident())

    def stop(self) -> None:
        """Every rank calls it at the same point of the conversation."""
        self._stopping.set()
        self._thread.join()

    def _run(self, within: timedelta) -> None:
        pause = min(self._silence.total_seconds() / 4, _LONGEST_PAUSE_SECONDS)
        peers, left_behind_at = list(self._peers), math.inf
        with contextlib.suppress(RuntimeError):
            while not (self._waiters and time.monotonic() > left_behind_at):
                peers, within = self._exchange(peers, within), self._silence
                if self._stopping.is_set() and not peers:
                    return
                if len(peers) < len(self._peers):
                    left_behind_at = min(left_behind_at, time.monotonic() + self._silence.total_seconds())
                self._stopping.wait(pause)
        _sever(self._group)

    def _exchange(self, peers: list[int], within: timedelta) -> list[int]:
        """Returns the peers with which the exchange goes on: it ends when either side says that it is stopping."""
        stopping = self._stopping.is_set()
        own = torch.tensor([stopping], dtype=torch.uint8, device="cpu")
        theirs = {peer: torch.empty_like(own) for peer in peers}
        pending = [self._group.recv([flag], peer, self._tag) for peer, flag in theirs.items()]
        pending += [self._group.send([own], peer, self._tag) for peer in peers]
        for work in pending:
            work.wait(within)
        return [peer for peer, flag in theirs.items() if not (stopping or flag.item())]
