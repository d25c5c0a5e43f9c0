"""Lightning's private names, beyond those that a strategy inherits. tests/test_private_names.py lists them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._lightning.patches import replaced, wrapped

T = TypeVar("T")


class Launcher(_SubprocessScriptLauncher):
    """Also under torchrun and SLURM, since it is the only place where a strategy meets the Trainer before a run."""

    @property
    def is_interactive_compatible(self) -> bool:
        return self.cluster_environment.creates_processes_externally or self.num_processes * self.num_nodes == 1

    def launch(self, function: Callable[..., T], *args: Any, trainer: Any = None, **kwargs: object) -> T:
        with trainer.strategy._running(trainer, args[0] if args else None):
            if self.cluster_environment.creates_processes_externally:
                return function(*args, **kwargs)
            return super().launch(function, *args, trainer=trainer, **kwargs)


def averagers(trainer: pl.Trainer) -> list[WeightAveraging]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [c for c in callbacks if isinstance(c, WeightAveraging)] if trainer.state.fn == "fit" else []


def averaged_module(callback: WeightAveraging) -> nn.Module:
    assert callback._average_model is not None
    return callback._average_model.module


def wrap_sampler_choice(trainer: pl.Trainer, wrapper: Callable[..., bool]) -> AbstractContextManager[None]:
    return wrapped(trainer._data_connector, "_requires_distributed_sampler", wrapper)


def mesh_of(module: pl.LightningModule) -> DeviceMesh | None:
    return module._device_mesh


def give_mesh(module: pl.LightningModule, mesh: DeviceMesh) -> None:
    module._device_mesh = mesh


def steps_trained(module: pl.LightningModule) -> int:
    """By the Trainer that the module was last attached to."""
    trainer = getattr(module, "_trainer", None)
    return trainer.global_step if trainer is not None else 0


def wrap_logged_values(module: pl.LightningModule, convert: Callable[[object], object]) -> AbstractContextManager[None]:
    return replaced(module, "_LightningModule__to_tensor", functools.partial(_to_tensor, module, convert))


def _to_tensor(module: pl.LightningModule, convert: Callable[[object], object], value: object, name: str) -> object:
    return type(module)._LightningModule__to_tensor(module, convert(value), name)  # type: ignore[attr-defined]
