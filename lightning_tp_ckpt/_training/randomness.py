"""Keeps the global random generators equal within a replica, and different between replicas.

Replicas draw apart so that each treats its own samples differently. Code that acts on what they share, the weights or
the dataset, must still draw alike, as it does under DDP.
"""

import contextlib
import os
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from isal.isal_zlib import crc32

from lightning_tp_ckpt._base.generators import State, borrowing, capture, restore, seed_all, set_aside
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._parallel.dims import ParallelDims, Peers


def _torch_digest(device: torch.device) -> int:
    """Returns a checksum of torch's generators, which a script may have seeded without the others."""
    value = crc32(byte_view(torch.get_rng_state()))
    return crc32(byte_view(torch.cuda.get_rng_state(device)), value) if device.type == "cuda" else value


def as_first(peers: Peers, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Has the body draw what the first of the peers draws. The others then go on with their own. All must call it."""
    first = peers.broadcast(capture(device)) if peers.size > 1 else {}
    return borrowing(lambda: restore(first, device), device) if peers.index else contextlib.nullcontext()


def branch(number: int, device: torch.device) -> None:
    """Moves to a stream of its own for each `number`. Number 0 stays on the one that a single device would use."""
    if number:
        seed_all(crc32(number.to_bytes(8, "little"), _torch_digest(device)), device)


class RandomStreams:
    """Moves each replica to a stream of its own, and keeps the ranks of a replica on one.

    Attributes:
        are_several: Whether there are replicas or stages.
        shared_seed: During a Trainer's run, the seed that all of those had before it, if they had the same.
    """

    def __init__(self, dims: ParallelDims, device: torch.device) -> None:
        self._number, self._peers, self.device = dims.stream, dims.same_stream, device
        self._world, self.are_several = dims.world, dims.world.size > dims.same_stream.size
        self._shared_seeds: set[int] = set()
        self.shared_seed: int | None = None
        self._aside: list[Callable[[], State]] = []  # each tells what was set aside, the outermost first

    def note_shared_seed(self) -> None:
        """Notes that the other replicas may have the present seed too."""
        self._shared_seeds.add(torch.initial_seed())

    def branch_off(self) -> None:
        """Leaves a stream that a noted seed or `seed_everything` began. Any other is this replica's own already."""
        seed = torch.initial_seed()
        if seed in self._shared_seeds or str(seed) == os.environ.get("PL_GLOBAL_SEED"):
            branch(self._number, self.device)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Surrounds a Trainer's run. Replicas that were seeded alike before it draw alike again after it."""
        if self.are_several and not self._world.differ([seed := torch.initial_seed() % 2**32])[0]:
            self.shared_seed = seed
        branch(self._number, self.device)
        try:
            yield
        finally:
            if self.shared_seed is not None:
                seed_all(crc32(b"after the run", self.shared_seed), self.device)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Surrounds a validation, so that training draws the same however often a validation is run."""
        with set_aside(self.device) as own, self._recording(lambda: own):
            yield

    @contextlib.contextmanager
    def shared(self, place: object) -> Iterator[None]:
        """Has the body draw what the other replicas draw in the same `place`, unless the user has seeded them apart."""
        if self.shared_seed is None:
            yield
            return
        seed = crc32(repr(place).encode(), self.shared_seed)
        with borrowing(lambda: seed_all(seed, self.device), self.device) as own, self._recording(own):
            yield

    @contextlib.contextmanager
    def _recording(self, own: Callable[[], State]) -> Iterator[None]:
        self._aside.append(own)
        try:
            yield
        finally:
            self._aside.pop()

    def record(self, at: object = None) -> State:
        """Returns the state of this rank's stream, for a checkpoint."""
        return (self._aside[0]() if self._aside else capture(self.device)) | {"shared_seed": self.shared_seed}

    def restore(self, saved: State) -> None:
        restore(saved, self.device)

    def common_seed(self) -> int:
        """Returns a new number that is the same on all ranks. All must call it."""
        return self._world.broadcast(int(torch.randint(2**62, (), device="cpu")))

    def align(self) -> None:
        """Gives the ranks of a replica the first one's generators, if theirs differ. All of them must call it."""
        if self._peers.size > 1 and self._peers.differ([self.checksum()])[0]:
            self.follow_first()

    def follow_first(self) -> None:
        restore(self._peers.broadcast(capture(self.device)), self.device)

    def checksum(self) -> int:
        _, words, gauss = random.getstate()
        _, keys, *rest = np.random.get_state()
        value = crc32(np.asarray(keys).data, _torch_digest(self.device))
        return crc32(repr((hash(words), gauss, rest)).encode(), value)
