"""The random generators from which a dataloader may shuffle: the global ones, and any of its own."""

import random
from typing import Any, TypedDict

import torch

from lightning_tp_ckpt._parallel import randomness

OwnState = torch.Tensor | tuple[Any, ...]


class Generators(TypedDict):
    shared: randomness.State
    own: list[OwnState]


class LoaderGenerators:
    def __init__(self, loader: object, device: torch.device) -> None:
        self._loader, self._device = loader, device

    def capture(self) -> Generators:
        return Generators(shared=randomness.capture(self._device), own=self.own_states())

    def restore(self, states: Generators | None) -> None:
        if states is not None:
            randomness.restore(states["shared"], self._device)
            self.set_own_states(states["own"])

    def own_states(self) -> list[OwnState]:
        return [g.getstate() if isinstance(g, random.Random) else g.get_state() for g in self._own()]

    def set_own_states(self, states: list[OwnState]) -> None:
        for generator, state in zip(self._own(), states, strict=False):
            if isinstance(generator, random.Random) and isinstance(state, tuple):
                generator.setstate(state)
            elif isinstance(generator, torch.Generator) and isinstance(state, torch.Tensor):
                generator.set_state(state)

    def _own(self) -> list[torch.Generator | random.Random]:
        """Those that are attributes of the loader, its dataset or its samplers."""
        dataset, sampler, batches = (getattr(self._loader, n, None) for n in ("dataset", "sampler", "batch_sampler"))
        wrapped_by_lightning = getattr(getattr(sampler, "dataset", None), "_sampler", None)
        parts = (self._loader, dataset, sampler, batches, getattr(batches, "sampler", None), wrapped_by_lightning)
        values = (value for part in parts for value in getattr(part, "__dict__", {}).values())
        return list({id(v): v for v in values if type(v) in (torch.Generator, random.Random)}.values())
