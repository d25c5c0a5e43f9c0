"""Lets the strategy into a Trainer's run: around it, into its set-up, and into its saves."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import lightning.pytorch as pl
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._trainer.compat import patches

T = TypeVar("T")
Around = Callable[[pl.Trainer, pl.LightningModule | None], AbstractContextManager[None]]
Checkpoint = dict[str, Any]

TunerExit = _TunerExitException  # how the Tuner ends a run; Lightning calls no `on_exception` hook for it


def surround_runs(strategy: ModelParallelStrategy, around: Around) -> None:
    """Makes every `fit`, `validate`, `test` and `predict` run inside `around(trainer, module)`.

    The launcher is the only place where a strategy meets the Trainer before a run, so it gets one also under torchrun
    and SLURM, which start the ranks themselves.
    """
    patches.assign(strategy, "_launcher", _Launcher(strategy, around))


class _Launcher(_SubprocessScriptLauncher):
    def __init__(self, strategy: ModelParallelStrategy, around: Around) -> None:
        assert strategy.cluster_environment is not None
        super().__init__(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
        self._around = around

    @property
    def is_interactive_compatible(self) -> bool:
        return self.cluster_environment.creates_processes_externally or self.num_processes * self.num_nodes == 1

    def launch(self, function: Callable[..., T], *args: Any, trainer: Any = None, **kwargs: object) -> T:
        with self._around(trainer, args[0] if args else None):
            if self.cluster_environment.creates_processes_externally:
                return function(*args, **kwargs)
            return super().launch(function, *args, trainer=trainer, **kwargs)


def mesh_of(module: pl.LightningModule) -> DeviceMesh | None:
    return module._device_mesh


def give_mesh(owner: object, mesh: DeviceMesh) -> None:
    """Sets the `device_mesh` of a module or a strategy."""
    patches.assign(owner, "_device_mesh", mesh)


def has_trained(module: pl.LightningModule) -> bool:
    """Whether the Trainer that the module was last attached to has taken a step."""
    trainer = getattr(module, "_trainer", None)
    return trainer is not None and trainer.global_step > 0


def syncs_layers(trainer: pl.Trainer) -> bool:
    """Whether the Trainer was given `sync_batchnorm=True`."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def wrap_sampler_choice(trainer: pl.Trainer, wrapper: Callable[..., bool]) -> patches.Patch:
    """Lets us decide for each loader whether it gets Lightning's distributed sampler. The Trainer's flag is for all."""
    return patches.wrapped(trainer._data_connector, "_requires_distributed_sampler", wrapper)


def surround_dumps(trainer: pl.Trainer, around: Callable[[Callable[[], Checkpoint]], Checkpoint]) -> None:
    """Makes the Trainer build each checkpoint's dict by `around(build)`, until the next call of this function.

    The strategy hears of a save only after the hooks have run, and a hook that fails on one rank must fail on all.
    """
    connector = trainer._checkpoint_connector

    def dump_checkpoint(weights_only: bool | None = None) -> Checkpoint:
        return around(lambda: type(connector).dump_checkpoint(connector, weights_only))

    patches.install(connector, "dump_checkpoint", dump_checkpoint)
