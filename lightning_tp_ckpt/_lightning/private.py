"""Lightning's private names, beyond those that a strategy inherits. tests/test_private_names.py lists them."""

import functools
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher

from lightning_tp_ckpt._lightning.patches import replaced, wrapped


class Launcher(_SubprocessScriptLauncher):
    """Also under torchrun and SLURM, since it is the only place where a strategy meets the Trainer before a run."""

    @property
    def is_interactive_compatible(self) -> bool:
        return self.cluster_environment.creates_processes_externally or self.num_processes * self.num_nodes == 1

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        strategy, connector = trainer.strategy, trainer._checkpoint_connector
        dump = functools.partial(type(connector).dump_checkpoint, connector)
        connector.dump_checkpoint = lambda weights_only=None: strategy._saver.dump(lambda: dump(weights_only))
        with strategy._running(trainer, args[0] if args else None):
            strategy._restorer.attach(trainer, strategy._run)
            if self.cluster_environment.creates_processes_externally:
                return function(*args, **kwargs)
            return super().launch(function, *args, trainer=trainer, **kwargs)


def averagers(trainer: pl.Trainer) -> list[WeightAveraging]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [c for c in callbacks if isinstance(c, WeightAveraging)] if trainer.state.fn == "fit" else []


def averaged_module(callback: WeightAveraging) -> Any:
    return callback._average_model and callback._average_model.module


def wrap_sampler_choice(trainer: pl.Trainer, wrapper: Callable[..., bool]) -> Any:
    return wrapped(trainer._data_connector, "_requires_distributed_sampler", wrapper)


def mesh_of(module: pl.LightningModule) -> Any:
    return module._device_mesh


def give_mesh(module: pl.LightningModule, mesh: Any) -> None:
    module._device_mesh = mesh


def steps_trained(module: Any) -> int:
    """By the Trainer that the module was last attached to."""
    trainer = getattr(module, "_trainer", None)
    return trainer.global_step if trainer is not None else 0


def wrap_logged_values(module: pl.LightningModule, wrapper: Callable[..., Any]) -> Any:
    return replaced(module, "_LightningModule__to_tensor", functools.partial(_to_tensor, module, wrapper))


def _to_tensor(module: Any, convert: Callable[[Any], Any], value: Any, name: str) -> Any:
    return type(module)._LightningModule__to_tensor(module, convert(value), name)
