"""Decides when gradients are averaged and checked, and lets clipping and the optimizer step work on shards."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from lightning_tp_ckpt._lightning import norms, patches
from lightning_tp_ckpt._parallel.averaging import GradientAverager
from lightning_tp_ckpt._parallel.gradient_check import GradientCheck
from lightning_tp_ckpt._parallel.gradients import clip_by_value, clip_over_stages, parameters_of
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.mesh import DATA, PIPELINE, TENSOR, HostGroups, gather_objects, sizes_of
from lightning_tp_ckpt._parallel.optimizer_steps import adapt_optimizer

T = TypeVar("T")


class GradSync:
    """The gradients' part of one `fit`. They are averaged as under DDP: by the end of a backward pass that is not
    accumulating. What comes from elsewhere, as from a pipeline schedule, is averaged before it is clipped or applied.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        mesh: DeviceMesh,
        holders: Holders,
        host: HostGroups,
        overlap_group: dist.ProcessGroup | None,
    ) -> None:
        self._trainer, self._mesh, self._host = trainer, mesh, host
        self._module = module = trainer.lightning_module
        self._stage_size = sizes_of(mesh)[DATA] * sizes_of(mesh)[TENSOR]
        self._averager = GradientAverager(module, holders, host, overlap_group)
        self._check = GradientCheck(module, holders, host, "16" in trainer.precision)
        self._problem: str | None = None
        self._blocked = self._in_step = False
        self._is_averaged = False

    def watch(self, stack: contextlib.ExitStack) -> None:
        for optimizer in self._trainer.optimizers:
            stack.enter_context(adapt_optimizer(optimizer, self._mesh))
        stack.callback(self._averager.close)
        self._averager.watch(self._parameters())
        for optimizer in self._trainer.optimizers if not self._module.automatic_optimization else ():
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has no hooks
                stack.enter_context(optimizer.register_step_pre_hook(self._before_raw_step))
        precision = self._trainer.precision_plugin
        stack.enter_context(patches.replaced(precision, "clip_grad_by_norm", self._clip_by_norm))
        stack.enter_context(patches.replaced(precision, "clip_grad_by_value", self._clip_by_value))
        if type(precision).clip_gradients is MixedPrecision.clip_gradients:
            # It refuses fused optimizers because they unscale gradients themselves, but bf16 has no scaler.
            clip = functools.partial(Precision.clip_gradients, precision)
            stack.enter_context(patches.replaced(precision, "clip_gradients", clip))
        hooked = [self._module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        if any(is_overridden("on_before_optimizer_step", owner) for owner in hooked):
            stack.enter_context(patches.wrapped(precision, "_after_closure", norms.with_whole_norms))

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """Surrounds the backward pass of `loss`."""

        def begin(_: Tensor) -> None:
            self._averager.begin(self._parameters())
            torch.autograd.Variable._execution_engine.queue_callback(finish)

        def finish() -> None:
            self._averager.finish()
            self._is_averaged = True

        self._is_averaged = False
        overlaps = self._averager.overlaps and not self._blocked and loss.requires_grad
        try:
            with loss.register_hook(begin) if overlaps else contextlib.nullcontext():
                yield
        finally:
            self._averager.abandon()
        if not self._blocked and not self._is_averaged:
            self._averager.complete(self._parameters())
            self._is_averaged = True

    @contextlib.contextmanager
    def without_averaging(self) -> Iterator[None]:
        blocked, self._blocked = self._blocked, True
        try:
            yield
        finally:
            self._blocked = blocked

    def step(self, optimizer: Optimizer, closure: Callable[[], object], step: Callable[[Callable[[], object]], T]) -> T:
        with contextlib.ExitStack() as stack:

            def then_complete() -> object:
                self._is_averaged = False
                loss = closure()
                self._complete_and_check(optimizer)
                stack.enter_context(implicit_replication())  # for hooks and optimizers that mix all gradients
                return loss

            stack.callback(setattr, self, "_in_step", self._in_step)
            self._in_step = True
            stack.callback(self._averager.forget, parameters_of(optimizer))
            stack.enter_context(adapt_optimizer(optimizer, self._mesh))
            return step(then_complete)

    def _before_raw_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """Manual optimization may step the optimizer itself, and not Lightning's wrapper, which would call `step`."""
        if not self._in_step:
            self._complete_and_check(optimizer)
            self._averager.forget(parameters_of(optimizer))

    def _complete_and_check(self, optimizer: Optimizer) -> None:
        problem = self._check.problem(self._completed(optimizer))
        self._problem = self._problem or problem
        if self._module.automatic_optimization or PIPELINE not in self._host.along:
            self.raise_problem()

    def raise_problem(self) -> None:
        """Raises on every rank what the check found on any stage.

        Under manual optimization the stages need not step equally often, so they call this after `training_step`.
        """
        problem, self._problem = self._problem, None
        if PIPELINE in self._host.along and self._host.maximum([problem is not None], PIPELINE)[0]:
            problem = next(filter(None, gather_objects(problem, self._host.along[PIPELINE])))
        if problem is not None:
            raise ValueError(problem)

    def _parameters(self) -> list[Tensor]:
        return parameters_of(*self._trainer.optimizers)

    def _completed(self, optimizer: Optimizer) -> list[Tensor]:
        """The optimizer's parameters, with their final gradients."""
        parameters = parameters_of(optimizer)
        # Under manual optimization anything may have added to the gradients since the last backward pass that we saw.
        if not (self._is_averaged and self._module.automatic_optimization):
            self._averager.complete(parameters)
        return parameters

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_over_stages(self._completed(optimizer), clip_val, self._stage_size, self._trainer.strategy.root_device)

    def _clip_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_by_value(self._completed(optimizer), clip_val)
