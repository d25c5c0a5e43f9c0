"""Has the replicas draw alike in the code that acts on what they share: the dataset, its order and the weights.

Lightning counts on equal seeds for that, and our replicas draw different numbers.
"""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSamplerWrapper

from lightning_tp_ckpt._base import generators
from lightning_tp_ckpt._trainer.compat import patches
from lightning_tp_ckpt._trainer.compat.patches import is_overridden
from lightning_tp_ckpt._training.randomness import RandomStreams, as_first
from lightning_tp_ckpt._training.run import TrainingRun

_BATCH_HOOKS = ("on_train_batch_start", "on_after_backward", "on_train_batch_end")
_OTHER_HOOKS = """configure_optimizers on_fit_start on_train_start on_train_epoch_start on_before_optimizer_step
    configure_gradient_clipping on_validation_end on_train_epoch_end"""


def watch(trainer: pl.Trainer, run: TrainingRun, stack: contextlib.ExitStack) -> None:
    """Wraps the hooks that build loaders, and those around the training steps, until `stack` closes.

    The former draw the first replica's numbers, so that a `random_split` survives a change of the layout. The latter
    draw from a seed that follows from their place in the run, since the ranks may have other callbacks or batch counts.
    """
    streams, fit, module = run.streams, trainer.fit_loop, trainer.lightning_module

    def build(hook: Callable[[], object]) -> object:
        with as_first(run.dims.replicas, run.device) if streams.shared_seed is not None else contextlib.nullcontext():
            return hook()

    def call(name: str, owner: str, hook: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        batch = fit.batch_idx if name in _BATCH_HOOKS else None
        with streams.shared((name, owner, trainer.current_epoch, trainer.global_step, batch)):
            return hook(*args, **kwargs)

    if not streams.are_several:
        return
    for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        stack.enter_context(patches.wrapped(loop._data_source, "dataloader", build))
    seen = Counter[str]()
    for owner in (module, *trainer.callbacks):  # type: ignore[attr-defined]
        seen[kind := type(owner).__qualname__] += 1
        for name in () if isinstance(owner, Checkpoint | ProgressBar) else (*_BATCH_HOOKS, *_OTHER_HOOKS.split()):
            if is_overridden(name, owner):
                stack.enter_context(patches.wrapped(owner, name, functools.partial(call, name, f"{kind} {seen[kind]}")))


def seed_workers(loader: Any, rank: int) -> None:
    """Has `seed_everything(workers=True)` go by a `rank` that a replica's ranks share, and not by the global one."""
    if os.environ.get("PL_SEED_WORKERS") == "1" and hasattr(loader, "worker_init_fn"):
        own = loader.worker_init_fn
        if own is None or getattr(own, "func", None) is pl_worker_init_function:
            loader.worker_init_fn = functools.partial(pl_worker_init_function, rank=rank)


def sampler_lists(loader: object) -> list[Any]:
    """Returns the objects in which Lightning lists all that a sampler yields, to give each replica a part."""
    samplers = getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    wrappers = DistributedSamplerWrapper | UnrepeatedDistributedSamplerWrapper
    return [sampler.dataset for sampler in samplers if isinstance(sampler, wrappers)][:1]


def order_alike(loader: object, streams: RandomStreams) -> None:
    """Makes a sampler that Lightning shares out draw the same order on all ranks, and a new one for each pass.

    The seeds come from an attribute of its list, which a resume restores as it does any sampler's generator.
    """
    for listed in sampler_lists(loader) if streams.are_several else ():
        vars(listed)["_tp_ckpt_seeds"] = np.random.default_rng(streams.common_seed())
        patches.install(listed, "reset", functools.partial(_Order.begin, listed, streams.device))


class _Order:
    """One pass of a sampler. It is drawn at its first use, since a loader may begin several and read only the last."""

    def __init__(self, listed: Any, device: torch.device) -> None:
        self._listed, self._device = listed, device

    @classmethod
    def begin(cls, listed: Any, device: torch.device) -> None:
        patches.assign(listed, "_sampler_list", cls(listed, device))

    def __getitem__(self, index: int) -> object:
        with generators.set_aside(self._device):
            generators.seed_all(int(self._listed._tp_ckpt_seeds.integers(2**32)), self._device)
            type(self._listed).reset(self._listed)  # puts a plain list in this one's place
        return self._listed[index]
