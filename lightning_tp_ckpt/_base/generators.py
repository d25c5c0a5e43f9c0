"""Reads and sets random generators, and above all the global ones: torch's, Python's and NumPy's."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

State = dict[str, Any]
Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


def generator_state(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state  # type: ignore[union-attr]
    return apply_to_collection(state, np.ndarray, np.ndarray.tolist)


def set_generator_state(generator: Generator, state: Any) -> None:
    """Sets the state, unless it is for another kind of generator."""
    if isinstance(generator, torch.Generator) and isinstance(state, torch.Tensor):
        generator.set_state(state)
    elif isinstance(generator, random.Random) and isinstance(state, list | tuple):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator) and isinstance(state, dict):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState) and isinstance(state, dict):
        generator.set_state(state)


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
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed)


def _seeds() -> dict[str, object]:
    """Tells each generator's seed apart. Python's and NumPy's do not keep theirs, and show it only until they draw."""

    def unless_drawn(first: int, second: int) -> object:  # as the Mersenne Twister's two ways to seed leave them
        is_new = first == 2**31 or second == (1812433253 * (first ^ first >> 30) + 1) % 2**32
        return (first, second) if is_new else None

    _, keys, *_ = np.random.get_state()
    python, numpy = unless_drawn(*random.getstate()[1][:2]), unless_drawn(int(keys[0]), int(keys[1]))
    return {"torch": torch.initial_seed(), "cuda": torch.initial_seed(), "python": python, "numpy": numpy}


@contextlib.contextmanager
def borrowing(borrow: Callable[[], None], device: torch.device) -> Iterator[Callable[[], State]]:
    """Has the body draw from the state that `borrow` sets, and then puts back each generator that it has not seeded.

    It yields a function that returns the state as it would be afterwards.
    """

    def afterwards() -> State:
        seeded = [name for name, seed in _seeds().items() if seed not in (None, before[name])]
        return own | {name: state for name, state in (capture(device) if seeded else {}).items() if name in seeded}

    own = capture(device)
    borrow()
    before = _seeds()
    try:
        yield afterwards
    finally:
        restore(afterwards(), device)
