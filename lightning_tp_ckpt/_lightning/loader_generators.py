"""What a dataloader's next shuffle depends on: the global generators, its own, and counters such as an epoch."""

import random
from typing import Any, TypedDict

import torch
from lightning.fabric.utilities.types import _Stateful

from lightning_tp_ckpt._parallel import randomness

Attribute = tuple[int, str]  # the number of a part of the loader, and a name in it


class OwnState(TypedDict):
    generators: list[torch.Tensor | tuple[Any, ...]]
    counters: list[tuple[Attribute, int, int]]  # those that have moved: as when the loader was built, and now


class Generators(TypedDict):
    shared: randomness.State
    own: OwnState


class LoaderGenerators:
    """Looks at the attributes of the loader, its dataset and its samplers."""

    def __init__(self, loader: object, device: torch.device) -> None:
        self._device = device
        dataset, sampler, batches = (getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))
        wrapped_by_lightning = getattr(getattr(sampler, "dataset", None), "_sampler", None)
        self._parts = (loader, dataset, sampler, batches, getattr(batches, "sampler", None), wrapped_by_lightning)
        self._as_built = {} if isinstance(loader, _Stateful) else self._counters()

    def capture(self) -> Generators:
        return Generators(shared=randomness.capture(self._device), own=self.own_states())

    def restore(self, states: Generators | None) -> None:
        if states is not None:
            randomness.restore(states["shared"], self._device)
            self.set_own_states(states["own"])

    def own_states(self) -> OwnState:
        now = self._counters()
        return OwnState(
            generators=[g.getstate() if isinstance(g, random.Random) else g.get_state() for g in self._generators()],
            counters=[(key, built, now[key]) for key, built in self._as_built.items() if now.get(key, built) != built],
        )

    def set_own_states(self, states: OwnState) -> None:
        for generator, state in zip(self._generators(), states["generators"], strict=False):
            if isinstance(generator, random.Random) and isinstance(state, tuple):
                generator.setstate(state)
            elif isinstance(generator, torch.Generator) and isinstance(state, torch.Tensor):
                generator.set_state(state)
        for (part, name), built, value in states["counters"]:
            if self._as_built.get((part, name)) == built:  # or else the user's code has restored or changed it
                vars(self._parts[part])[name] = value

    def _generators(self) -> list[torch.Generator | random.Random]:
        values = (value for part in self._parts for value in getattr(part, "__dict__", {}).values())
        return list({id(v): v for v in values if type(v) in (torch.Generator, random.Random)}.values())

    def _counters(self) -> dict[Attribute, int]:
        return {
            (number, name): value
            for number, part in enumerate(self._parts)
            if type(part).__module__.partition(".")[0] not in ("torch", "torchdata", "lightning")
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) is int
        }
