"""The fit loop's dataloaders and its place in them."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops import _Loop

from lightning_tp_ckpt._lightning.patches import wrapped


def forget_restart(loop: _Loop, inner_loops: bool = False) -> None:
    loop.on_iteration_done()
    for inner in vars(loop).values() if inner_loops else ():
        if isinstance(inner, _Loop):
            forget_restart(inner, inner_loops)


class TrainingData:
    """The fit loop's dataloaders and its place in them."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._loop: Any = trainer.fit_loop

    @property
    def is_set_up(self) -> bool:
        return self._loop._combined_loader is not None

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def iterator(self) -> Any:
        return self._loop._combined_loader._iterator

    def states(self) -> list[Any]:
        return self._loop._combined_loader._state_dicts() if self.is_set_up else []

    def load_states(self, states: list[Any]) -> None:
        self._loop._combined_loader._load_state_dicts(states)

    def wrap_fetch(self, wrapper: Callable[..., None]) -> Any:
        return wrapped(self._loop.epoch_loop, "_on_before_fetch", wrapper)
