"""The declared state of a dataloader's dataset and samplers. A resume writes to nothing else of theirs.

That is: `state_dict`, an epoch number, and attributes that are random generators.
"""

import copy
import math
import random
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader

from lightning_tp_ckpt._base import generators
from lightning_tp_ckpt._base.generators import Generator, generator_state, set_generator_state
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._trainer.compat.data import wrapped_sampler
from lightning_tp_ckpt._trainer.compat.shared_draws import sampler_lists
from lightning_tp_ckpt._trainer.resume.values import digest, is_data

EPOCH_NAMES = ("epoch", "_epoch", "current_epoch")


def follows_from_epoch(part: object) -> bool:
    """Whether its order follows from its epoch, and a state that it loaded would also cut every later epoch short."""
    return isinstance(part, Stateful) and type(part).__module__.partition(".")[0] in ("torchdata", "datasets")


def parts_of(loader: object) -> list[Any]:
    """Lists the loader, its dataset and its samplers. A checkpoint names them by their places here."""
    dataset, sampler, batches = (getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))
    parts = [loader, dataset, sampler, batches, getattr(batches, "sampler", None), wrapped_sampler(sampler)]
    once = [None if any(part is other for other in parts[:n]) else part for n, part in enumerate(parts)]
    return [*once, *_in(dataset), *sampler_lists(loader)]


def _in(dataset: Any) -> list[object]:
    """Lists the datasets inside torch's `Subset`, `ConcatDataset` and `ChainDataset`."""
    if not type(dataset).__module__.startswith("torch."):
        return []
    inner = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", None)
    return [part for child in inner for part in (child, *_in(child))] if isinstance(inner, list) else []


def generators_of(parts: list[Any]) -> list[Generator]:
    values = {id(value): value for part in parts for value in getattr(part, "__dict__", {}).values()}.values()
    kinds = ((torch.Generator, random.Random), (np.random.Generator, np.random.RandomState))
    return [value for group in kinds for value in values if type(value) in group]


def set_epoch(part: Any, name: str, epoch: int) -> None:
    """Sets an epoch number, through `set_epoch` where there is one, since that may do more than note it."""
    if getattr(part, name, None) != epoch and hasattr(part, "set_epoch"):
        part.set_epoch(epoch)
    if name in vars(part):
        vars(part)[name] = epoch


class LoaderState:
    """Saves and restores what one loader's next pass depends on, apart from the loader's own `state_dict`."""

    def __init__(self, loader: object, device: torch.device) -> None:
        self._device, self._parts = device, parts_of(loader)
        self._stateful = {
            number: part
            for number, part in enumerate(() if isinstance(loader, Stateful) else self._parts)
            if isinstance(part, Stateful) and not follows_from_epoch(part)
        }
        self._epochs = {  # with their values now
            (number, name): getattr(part, name)
            for number, part in enumerate(self._parts)
            for name in EPOCH_NAMES
            if type(getattr(part, name, None)) is int
            if hasattr(part, "set_epoch") or (name in getattr(part, "__dict__", ()) and not self._is_kept(part))
        }
        self._as_built = {number: digest(state) for number, state in self._ask().items()}

    def _is_kept(self, part: object) -> bool:
        """Tells whether a `state_dict`, the part's own or that of a loader of the user's, answers for the part."""
        loader = self._parts[0]
        return isinstance(part, Stateful) or (isinstance(loader, Stateful) and not isinstance(loader, DataLoader))

    def capture(self) -> Saved:
        """Returns all that a shuffle may draw from: the global generators, and `own_states`."""
        return {"shared": generators.capture(self._device), "own": self.own_states()}

    def restore(self, states: Saved | None) -> None:
        if states is not None:
            generators.restore(states["shared"], self._device)
            self.set_own_states(states["own"])

    def own_states(self) -> Saved:
        """Returns the parts' own generators and epoch numbers."""
        return {
            "generators": list(map(generator_state, generators_of(self._parts))),
            "counters": [(key, built, getattr(self._parts[key[0]], key[1])) for key, built in self._epochs.items()],
        }

    def set_own_states(self, states: Saved) -> None:
        for key, _, value in states["counters"]:
            if key in self._epochs and type(value) is int:
                set_epoch(self._parts[key[0]], key[1], value)
        for generator, state in zip(generators_of(self._parts), states["generators"], strict=False):
            set_generator_state(generator, state)

    def _ask(self) -> dict[int, object]:
        """Calls `state_dict`, and drops what a `weights_only` load might refuse. A resume then names the changes."""
        states = {number: part.state_dict() for number, part in self._stateful.items()}
        return {number: state for number, state in states.items() if is_data(state, math.inf)}

    def state_dicts(self) -> dict[int, tuple[int | None, object]]:
        """Returns each part's state dict, after a checksum of the one that it was built with."""
        return {number: (self._as_built.get(number), copy.deepcopy(state)) for number, state in self._ask().items()}

    def load_state_dicts(self, saved: dict[int, Any], may_be_restored: bool) -> bool:
        """Returns whether it loaded any. `may_be_restored`: leave a part that the user's own code has put elsewhere."""
        loaded = False
        for number, (as_built, state) in saved.items():
            is_theirs = may_be_restored and self._as_built.get(number) != as_built
            if number in self._stateful and not is_theirs:
                self._stateful[number].load_state_dict(copy.deepcopy(state))
                loaded = True
        return loaded
