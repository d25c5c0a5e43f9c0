"""Lightning's private names, beyond those that a strategy inherits. tests/test_private_names.py lists them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loops import _Loop
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_tp_ckpt._formats.files import is_local

_ABSENT = object()


@contextlib.contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Routes one object's method through `wrapper(original, ...)` for a while."""
    with replaced(target, name, functools.partial(wrapper, getattr(target, name))):
        yield


@contextlib.contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(target).get(name, _ABSENT)
    vars(target)[name] = value
    try:
        yield
    finally:
        vars(target).pop(name) if before is _ABSENT else vars(target).update({name: before})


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
        with contextlib.ExitStack() as stack:
            for callback in model_checkpoints(self.trainer):
                stack.enter_context(
                    wrapped(callback, "_find_last_checkpoints", functools.partial(_find_last, callback))
                )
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


def _find_last(callback: Any, original: Callable[..., set[str]], trainer: pl.Trainer) -> set[str]:
    """Lightning drops a URL's scheme here, and then finds no last checkpoint."""
    filesystem = get_filesystem(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    filesystem.invalidate_cache()
    with replaced(callback, "_fs", filesystem):
        paths = original(trainer)
    return paths if is_local(filesystem) else {filesystem.unstrip_protocol(path) for path in paths}


def model_checkpoints(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def wrap_link(callback: ModelCheckpoint, wrapper: Callable[..., None]) -> Any:
    return wrapped(callback, "_link_checkpoint", wrapper)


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
