"""Reads and sets the global random generators: torch's, Python's and NumPy's."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

State = dict[str, Any]


def torch_state(device: torch.device) -> Tensor:
    """Returns the state of the device's default generator. It is kept on the host, so this never waits."""
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def set_torch_state(state: Tensor, device: torch.device) -> None:
    torch.cuda.set_rng_state(state, device) if device.type == "cuda" else torch.set_rng_state(state)


def capture(device: torch.device) -> State:
    """Returns the states of all generators, as tensors and numbers that `weights_only=True` accepts."""
    version, words, gauss = random.getstate()
    _, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.from_numpy(np.fromiter(words, np.int64, len(words))), gauss),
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


def seed_all(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def borrowing(borrow: Callable[[], None], device: torch.device) -> Iterator[Callable[[], State]]:
    """Has the body draw from the state that `borrow` sets. Afterwards it puts back what the body cannot have seeded.

    Python's and NumPy's generators do not tell their seeds, so they stay as they are if the body has used them at all.
    It yields a function that returns the state as it would be afterwards.
    """

    def marks() -> dict[str, object]:
        seed, (_, keys, *rest) = torch.initial_seed(), np.random.get_state()
        return {"torch": seed, "cuda": seed, "python": random.getstate(), "numpy": (np.array(keys).tobytes(), rest)}

    def afterwards() -> State:
        changed = [name for name, mark in marks().items() if mark != before[name]]
        return own | {name: state for name, state in (capture(device) if changed else {}).items() if name in changed}

    own = capture(device)
    borrow()
    before = marks()
    try:
        yield afterwards
    finally:
        restore(afterwards(), device)
