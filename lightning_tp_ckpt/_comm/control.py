"""Small messages between the ranks, and failing together.

They travel on a gloo group of their own, with a timeout for each message, so ranks can outwait a slow disk without
tripping the timeout of the group that carries tensors. They follow a binary tree, so no rank's share grows with the
number of ranks.
"""

import contextlib
import copy
import hashlib
import itertools
import os
import pickle
import socket
import struct
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.memory import byte_view

T = TypeVar("T")

_ENVELOPE = 2048  # bytes; a shorter message takes one trip, with its length
_LENGTH = struct.Struct("<Q")
_GRACE = timedelta(seconds=2)  # lets the rank that is stuck be the first to say so
_TAGS = 2**20

_sessions = itertools.count(1)
_side_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _final(text: str) -> CheckpointError:
    """An error that needs no more agreeing."""
    error = CheckpointError(text)
    error.__dict__["_agreed"] = True
    return error


class Lost(Exception):
    """A message could not be delivered, so nothing more can be agreed."""


def collective_timeout() -> timedelta:
    """The timeout of the default process group."""
    world: Any = dist.group.WORLD
    return min(world._get_backend(device).options._timeout for device in world._device_types)


@contextlib.contextmanager
def delivering() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Lost(str(error).splitlines()[0]) from error


class ControlGroup:
    """All ranks, for the length of one load or save. Without a process group it is one rank, and sends nothing."""

    def __init__(self, action: str, name: str, io_timeout: timedelta) -> None:
        self.action, self.name = action, name
        self.outcome = ""
        self.io_timeout = io_timeout
        self.patience = io_timeout + _GRACE
        active = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if active else (0, 1)
        self.hosts: list[Hashable] = [None]
        self.group: Any = None
        self._lane = "foreground"
        self._arrived = False
        self._tags = itertools.count(1)

    def assemble(self, setting: T, within: timedelta | None = None, node: Hashable = None) -> T:
        """The first call, inside `together`. Waits for every rank, and returns rank 0's `setting`."""
        if self.size == 1:
            return setting
        patience, self.patience = self.patience, within or self.patience
        self._connect()
        # Ranks in different containers may share a host name, and the launcher's node number tells them apart.
        if node is None:
            node = next(
                (os.environ[key] for key in ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID") if key in os.environ), 0
            )

        def combine(arrivals: list[tuple[str, Hashable]]) -> tuple[str, T, int, list[int]]:
            if strays := [rank for rank, (action, _) in enumerate(arrivals) if action != self.action]:
                raise CheckpointError(f"rank {strays[0]} came to {arrivals[strays[0]][0]} instead")
            numbers: dict[Hashable, int] = {}
            hosts = [numbers.setdefault(host, len(numbers)) for _, host in arrivals]
            return self.name, setting, next(_sessions), hosts

        self.name, setting, number, hosts = self.share((self.action, (socket.gethostname(), str(node))), combine)
        self.hosts, self._tags = list(hosts), itertools.count(number * 16 % _TAGS)
        self.patience, self._arrived = patience, True
        return setting

    def in_background(self) -> "ControlGroup":
        """The same ranks on another group, for a thread that runs beside training. Every rank must call it."""
        control = copy.copy(self)
        control._lane = "background"
        if self.size > 1:
            control._connect()
        return control

    def _connect(self) -> None:
        groups = _side_groups.setdefault(dist.group.WORLD, {})
        if self._lane not in groups:
            with delivering():
                groups[self._lane] = dist.new_group(backend="gloo", timeout=max(self.patience, _GRACE))
        self.group = groups[self._lane]

    def _disconnect(self) -> None:
        """Passes a loss on to the ranks that wait for this one: gloo drops all its connections when a wait expires."""
        if _side_groups.get(dist.group.WORLD, {}).pop(self._lane, None) is not None:
            parent, children = tree_neighbours(range(self.size), self.rank)
            for peer in {parent or 0, *children} - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    never = self.group.recv([torch.empty(1, device="cpu")], peer, 2 * _TAGS)
                    never.wait(timedelta(milliseconds=1))

    def new_tag(self) -> int:
        """A tag for one conversation, apart from any that an earlier failure left unfinished."""
        return 1 + next(self._tags)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the body raises on any rank, every rank raises the same `CheckpointError`.

        The body may call `share` and its kin freely: a rank that has failed answers whichever round its peers are in.
        Any other collective call must directly follow such a round.
        """
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, Lost) and not hasattr(error, "_agreed"):
                    self._round(None, lambda _: None, error)
                raise
            self.agree()
        except Lost as error:
            self._disconnect()
            cause = "another rank died, or made no progress within timeout or io_timeout"
            if not self._arrived:
                cause = f"not all ranks arrived in time, and every rank must call {self.action}_checkpoint"
            raise _final(self._sentence(f"{cause}\n{error}")) from error

    def agree(self) -> None:
        """Raises here if any rank has failed."""
        self.share(None, lambda _: None)

    def share(self, value: Any, combine: Callable[[list[Any]], T]) -> T:
        """Rank 0 combines all ranks' values, and every rank gets the result."""
        return self._round(value, combine, None)

    def from_root(self, make: Callable[[], T]) -> T:
        """Calls `make` on rank 0 alone, and gives every rank the result."""
        return self.share(None, lambda _: make())

    def distinct(self, value: T, each: Any = None) -> tuple[list[T], list[int], list[Any]]:
        """The different values among the ranks, which of them each rank has, and every rank's `each`.

        Two rounds whatever the number of ranks, and one copy of each different value travels.
        """
        if self.size == 1:
            return [value], [0], [each]
        digest = hashlib.sha1(pickle.dumps(value), usedforsecurity=False).digest()

        def number(rows: list[tuple[bytes, Any]]) -> tuple[list[int], list[Any]]:
            numbers: dict[bytes, int] = {}
            return [numbers.setdefault(key, len(numbers)) for key, _ in rows], [extra for _, extra in rows]

        which, extras = self.share((digest, each), number)
        if not any(which):
            return [value], which, extras
        first = which.index(which[self.rank]) == self.rank
        return self.share([value] if first else [], lambda rows: [v for row in rows for v in row]), which, extras

    def _round(self, value: Any, combine: Callable[[list[Any]], T], error: Exception | None) -> T:
        failures = {} if error is None else {self.rank: explain(error)}
        parent, children = tree_neighbours(range(self.size), self.rank)
        packed: dict[int, bytes] = {}
        for child in children:
            their_values, their_failures = self.receive(child)
            packed |= their_values
            failures |= their_failures
        if parent is not None:
            try:
                packed[self.rank] = pickle.dumps(value)
            except Exception as problem:
                error, failures[self.rank] = problem, explain(problem)
            self.send((packed, failures), parent)
            text, data = self.receive(parent)
        elif not failures:
            try:
                result = combine([value, *(pickle.loads(packed[rank]) for rank in range(1, self.size))])
                text, data = None, pickle.dumps(result) if children else b""
            except Exception as problem:
                error, failures[0] = problem, explain(problem)
        if parent is None and failures:
            rank = min(failures)
            where = f"on rank {rank}, " if rank else ""
            text, data = self._sentence(where + failures[rank]), b""
        for child in children:
            self.send((text, data), child)
        if text is not None:
            raise _final(text) from error
        return result if parent is None else pickle.loads(data)

    def _sentence(self, cause: str) -> str:
        first, *rest = cause.splitlines()
        return "\n".join([f"Cannot {self.action} {self.name}: {first.rstrip('.')}; {self.outcome}.", *rest])

    def send(self, value: Any, peer: int, tag: int = 0) -> None:
        data = pickle.dumps(value)
        data = _LENGTH.pack(len(data)) + data
        with delivering():
            for part in (data[:_ENVELOPE].ljust(_ENVELOPE, b"\0"), data[_ENVELOPE:]):
                if part:
                    tensor = torch.frombuffer(bytearray(part), dtype=torch.uint8)
                    self.group.send([tensor], peer, tag).wait(self.patience)

    def receive(self, peer: int, tag: int = 0) -> Any:
        data = self._receive(_ENVELOPE, peer, tag)
        if (more := _LENGTH.size + _LENGTH.unpack_from(data)[0] - _ENVELOPE) > 0:
            data += self._receive(more, peer, tag)
        return pickle.loads(data[_LENGTH.size :])

    def _receive(self, count: int, peer: int, tag: int) -> bytes:
        tensor = torch.empty(count, dtype=torch.uint8, device="cpu")
        with delivering():
            self.group.recv([tensor], peer, tag).wait(self.patience)
        return bytes(byte_view(tensor))


def tree_neighbours(members: Sequence[int], rank: int) -> tuple[int | None, Sequence[int]]:
    """A rank's parent and children in the binary tree whose root is the first member."""
    index = members.index(rank)
    return members[(index - 1) // 2] if index else None, members[2 * index + 1 : 2 * index + 3]
