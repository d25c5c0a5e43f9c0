"""Lightning's private names, beyond those that a strategy inherits. tests/test_private_names.py lists them."""

import functools
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_tp_ckpt._lightning.checkpoint_search import finding_checkpoints
from lightning_tp_ckpt._lightning.patches import replaced, wrapped


class Launcher(_SubprocessScriptLauncher):
    """Also under torchrun and SLURM, since it is the only place where a strategy meets the Trainer before a run."""

    @property
    def is_interactive_compatible(self) -> bool:
        return self.cluster_environment.creates_processes_externally or self.num_processes * self.num_nodes == 1

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        trainer._checkpoint_connector.__class__ = Connector
        with trainer.strategy._running(trainer, args[0] if args else None):
            if self.cluster_environment.creates_processes_externally:
                return function(*args, **kwargs)
            return super().launch(function, *args, trainer=trainer, **kwargs)


class Connector(_CheckpointConnector):
    """Hands the Trainer's checkpoint steps to the strategy, which makes the ranks take them together."""

    @property
    def _strategy(self) -> Any:
        return self.trainer.strategy

    def _select_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        select = functools.partial(super()._select_ckpt_path, state_fn, ckpt_path, model_provided, model_connected)
        with finding_checkpoints(self.trainer):
            return self._strategy._restorer.select(
                self._ckpt_path if self._user_managed and not ckpt_path else ckpt_path, select
            )

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._strategy._before_restore()
        self._strategy._restorer.restore_model(self, weights_only)

    def restore_training_state(self) -> None:
        self._strategy._restorer.restore_training_state(self, super().restore_training_state)

    def resume_end(self) -> None:
        path, resumed = self._ckpt_path, bool(self._loaded_checkpoint)
        self._loaded_checkpoint = {}
        self._strategy._restorer.finish()
        self._ckpt_path = path if resumed else None  # or it would announce that all states were restored
        super().resume_end()
        self._ckpt_path = path

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        return self._strategy._saver.dump(functools.partial(super().dump_checkpoint, weights_only))

    @property
    def loaded(self) -> dict[str, Any]:
        return self._loaded_checkpoint

    def forget(self) -> None:
        self._loaded_checkpoint = {}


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
