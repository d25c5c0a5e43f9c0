"""Keeps the global random generators equal within a replica, and different between replicas."""

import os
import random

import numpy as np
import torch
from isal.isal_zlib import crc32

from lightning_tp_ckpt._base.generators import capture, restore
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._parallel.dims import ParallelDims


def _torch_digest(device: torch.device) -> int:
    """Returns a checksum of torch's generators, which a script may have seeded without the others."""
    value = crc32(byte_view(torch.get_rng_state()))
    return crc32(byte_view(torch.cuda.get_rng_state(device)), value) if device.type == "cuda" else value


def branch(number: int, device: torch.device) -> None:
    """Moves to a stream of its own for each `number`. Number 0 stays on the one that a single device would use."""
    if number:
        seed = crc32(number.to_bytes(8, "little"), _torch_digest(device))
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)


class RandomStreams:
    """Moves each replica to a stream of its own, and keeps the ranks of a replica on one."""

    def __init__(self, dims: ParallelDims, device: torch.device) -> None:
        self._number, self._peers, self._device = dims.stream, dims.same_stream, device
        self._shared_seeds: set[int] = set()

    def note_shared_seed(self) -> None:
        """Notes that the other replicas may have the present seed too."""
        self._shared_seeds.add(torch.initial_seed())

    def branch_off(self) -> None:
        """Leaves a stream that a noted seed or `seed_everything` began. Any other is this replica's own already."""
        seed = torch.initial_seed()
        if seed in self._shared_seeds or str(seed) == os.environ.get("PL_GLOBAL_SEED"):
            branch(self._number, self._device)

    def align(self) -> None:
        """Gives the ranks of a replica the first one's generators, if theirs differ. All of them must call it."""
        if self._peers.size > 1 and self._peers.differ([self.checksum()])[0]:
            self.follow_first()

    def follow_first(self) -> None:
        restore(self._peers.broadcast(capture(self._device)), self._device)

    def checksum(self) -> int:
        _, words, gauss = random.getstate()
        _, keys, *rest = np.random.get_state()
        value = crc32(np.asarray(keys).data, _torch_digest(self._device))
        return crc32(repr((hash(words), gauss, rest)).encode(), value)
