"""The global random generators: equal within a tensor-parallel group, different between replicas."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from isal.isal_zlib import crc32

from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._parallel.mesh import first_object

State = dict[str, Any]


def capture(device: torch.device) -> State:
    """All generators, as tensors and numbers that `weights_only=True` accepts."""
    version, words, gauss = random.getstate()
    _, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def restore(state: State, device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    keys, at, has_normal, normal = state["numpy"]
    np.random.set_state(("MT19937", np.array(keys.tolist(), dtype=np.uint32), at, has_normal, normal))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def set_aside(device: torch.device) -> Iterator[State]:
    """Puts all generators back afterwards, so that what the body draws does not change later draws."""
    state = capture(device)
    try:
        yield state
    finally:
        restore(state, device)


def digest(device: torch.device) -> int:
    """A checksum of torch's generators, which are the ones that dropout uses."""
    value = crc32(byte_view(torch.get_rng_state()))
    return crc32(byte_view(torch.cuda.get_rng_state(device)), value) if device.type == "cuda" else value


def follow_first(group: dist.ProcessGroup, device: torch.device) -> None:
    """Every rank of the group takes the generators of its first."""
    restore(first_object(capture(device), group), device)


def branch(number: int, device: torch.device) -> None:
    """Moves to a stream of its own for each `number`. Number 0 stays on the one that a single device would use."""
    if number:
        seed = crc32(number.to_bytes(8, "little"), digest(device))
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
