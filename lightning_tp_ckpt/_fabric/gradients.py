"""Averages, checks and clips the gradients of all the models that one Fabric has set up."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.wrappers import _unwrap_compiled
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_tp_ckpt._base.names import all_modules, prefixed_modules
from lightning_tp_ckpt._lightning.steps import Groups
from lightning_tp_ckpt._parallel import dropout
from lightning_tp_ckpt._parallel.averaging import GradientAverager
from lightning_tp_ckpt._parallel.gradient_check import GradientCheck
from lightning_tp_ckpt._parallel.gradients import clip_by_value, clip_grad_norm_, clip_with_norm, parameters_of
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.mesh import DATA, TENSOR
from lightning_tp_ckpt._parallel.replicas import BufferSync

_ATTRIBUTE = "_tp_ckpt_gradients"


class _ModelGradients:
    """One model's part. The model holds it, so that the strategy keeps no model alive.

    Attributes:
        changed: Whether a gradient has arrived since the last average.
        blocked: Whether the model is inside `no_backward_sync`.
        was_blocked: Whether it was there during the last `fabric.backward`.
    """

    def __init__(
        self, model: nn.Module, holders: Holders, groups: Groups, low_precision: bool, on_change: Callable[[], None]
    ) -> None:
        self.model, self._on_change = model, on_change
        self.changed = self.blocked = self.was_blocked = False
        self.averager = GradientAverager(model, holders, groups.host, groups.gradients, self._arrived)
        self.check = GradientCheck(model, holders, groups.host, low_precision)
        self.sync_buffers = BufferSync(model, holders, groups.host)
        self.hooks = contextlib.ExitStack()
        # Between a forward and a backward pass, FSDP2 shows other tensors in the places of its parameters.
        wrapped = (module for module in all_modules(model) if isinstance(module, FSDPModule))
        self._under_fsdp = {id(p): p for module in wrapped for p in module.parameters() if isinstance(p, DTensor)}
        self._places = [
            (module._parameters, name)
            for _, module in prefixed_modules(model)
            for name, parameter in module._parameters.items()
            if id(parameter) not in self._under_fsdp
        ]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model does not get it, since process groups cannot be copied."""
        return tuple, ()

    def parameters(self) -> list[Tensor]:
        """Those that FSDP2 does not average."""
        return [parameter for table, name in self._places if (parameter := table.get(name)) is not None]

    def among(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        own = set(map(id, self.parameters())).union(self._under_fsdp)
        return [parameter for parameter in parameters if id(parameter) in own]

    def require_reduced(self, parameters: Sequence[Tensor]) -> None:
        """FSDP2 hands over gradients only in a backward pass that may communicate. A step would skip its parameters."""
        wrapped = [p for p in parameters if id(p) in self._under_fsdp and p.requires_grad] if self.was_blocked else []
        if wrapped and all(parameter.grad is None for parameter in wrapped):
            raise RuntimeError(
                "FSDP2 has not reduced the gradients, since every backward pass ran inside no_backward_sync. "
                "Run the last one before the step outside it."
            )

    def _arrived(self) -> None:
        self.changed = True
        if not self.blocked:
            self._on_change()


class Gradients(_BackwardSyncControl):
    """Gradients are averaged by the end of each backward pass, as under DDP, unless `no_backward_sync` defers that.

    What is left by the time of clipping or of the step is averaged then, also for parameters outside the models.
    """

    def __init__(self, groups: Groups, device: torch.device, low_precision: bool) -> None:
        self._groups, self._device, self._low_precision = groups, device, low_precision
        self._models = weakref.WeakValueDictionary[int, _ModelGradients]()
        self._count = 0
        nothing = nn.Module()
        holders = Holders(nothing, groups.mesh, groups.host.world, groups.timeout)
        self._others = GradientAverager(nothing, holders, groups.host, None)
        self._largest, self._may_overlap = (0, 0), True  # a model's trainable size, and its number
        self._in_backward = self._is_queued = False

    def add(self, model: nn.Module, holders: Holders) -> None:
        own = _ModelGradients(model, holders, self._groups, self._low_precision, self._average_after_this_pass)
        vars(model)[_ATTRIBUTE] = self._models[self._count] = own
        own.averager.watch(own.parameters())
        if (group := self._groups.host.along.get(TENSOR)) is not None:
            own.hooks.enter_context(dropout.watching_local_shards(model, group, self._device))
        size = sum(p.numel() for p in own.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
        self._largest = max(self._largest, (size, self._count))
        self._may_overlap = self._may_overlap and self._groups.may_overlap(model, holders)
        self._count += 1

    def owners(self, optimizer: Optimizer) -> list[nn.Module]:
        """The models that have parameters in the optimizer."""
        return [own.model for own, _ in self._by_model(parameters_of(optimizer))[0]]

    # The backward pass

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Surrounds a backward pass. Only the largest model's buckets start during it, so that all keep one order."""
        models = dict(self._models)
        for own in models.values():
            own.was_blocked = own.blocked
        if DATA not in self._groups.host.along:
            yield
            return
        for own in models.values():
            own.averager.watch(own.parameters())  # some may have been unfrozen
        early = models.get(self._largest[1]) if self._may_overlap else None
        if early is not None and not early.blocked:
            early.averager.begin(early.parameters())
        self._in_backward = True
        try:
            yield
            self._average(models)
        finally:
            self._in_backward = False
            if early is not None:
                early.averager.abandon()

    def _average_after_this_pass(self) -> None:
        """For a backward pass that Fabric does not see: `loss.backward()`."""

        def average_once() -> None:
            if self._is_queued:
                self._is_queued = False
                self._average(dict(self._models))

        if not self._in_backward:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(average_once)

    def _average(self, models: dict[int, _ModelGradients]) -> None:
        """The replicas first agree on the models: one may have used fewer, or already freed one that is not needed."""
        if sum(own.blocked for own in models.values()) == self._count:
            return
        due = [float(n in models and models[n].changed and not models[n].blocked) for n in range(self._count)]
        due = self._groups.host.maximum(due, DATA)
        for number in sorted(models, key=lambda number: number != self._largest[1]):
            if due[number]:
                own = models[number]
                own.averager.finish() if own.averager.has_begun else own.averager.complete(own.parameters())
                own.changed = False

    @override
    @contextlib.contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Iterator[None]:
        own = vars(_unwrap_compiled(module)[0]).get(_ATTRIBUTE)
        if not enabled or not isinstance(own, _ModelGradients) or own.blocked:
            yield
            return
        wrapped = [inner for inner in all_modules(module) if isinstance(inner, FSDPModule)]

        def block(blocked: bool) -> None:
            own.blocked = blocked
            for inner in wrapped:
                inner.set_requires_gradient_sync(not blocked, recurse=False)

        block(True)
        try:
            yield
        finally:
            block(False)

    # The step

    def clip_norm(self, optimizer: Optimizer, max_norm: float, norm_type: float, error_if_nonfinite: bool) -> Tensor:
        self._complete(parameters := parameters_of(optimizer))
        norm = clip_grad_norm_(parameters, math.inf, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The gradients' norm of order {norm_type} is non-finite, so they cannot be clipped. "
                "To scale them by it anyway, pass error_if_nonfinite=False."
            )
        clip_with_norm(parameters, max_norm, norm)
        return norm

    def clip_value(self, optimizer: Optimizer, limit: float) -> None:
        self._complete(parameters := parameters_of(optimizer))
        clip_by_value(parameters, limit)

    def step(
        self, optimizer: Optimizer, step: Callable[..., object], closure: Callable[[], object] | None = None
    ) -> object:
        parameters = parameters_of(optimizer)

        def complete_and_check() -> None:
            for own, held in self._complete(parameters):
                if (problem := own.check.problem(held)) is not None:
                    raise ValueError(problem)
                own.averager.forget(held)
                own.sync_buffers()
            self._others.forget(parameters)

        if closure is None:
            complete_and_check()
            return step()

        def then_complete() -> object:
            loss = closure()
            complete_and_check()
            return loss

        return step(closure=then_complete)

    def _complete(self, parameters: list[Tensor]) -> list[tuple[_ModelGradients, list[Tensor]]]:
        """Gives the parameters their final gradients, and returns them by model."""
        by_model, others = self._by_model(parameters)
        for own, held in by_model:
            own.require_reduced(held)
            own.averager.complete(held)
        self._others.complete(others)
        return by_model

    def _by_model(self, parameters: list[Tensor]) -> tuple[list[tuple[_ModelGradients, list[Tensor]]], list[Tensor]]:
        found = []
        for own in self._models.values():
            if held := own.among(parameters):
                found.append((own, held))
                taken = set(map(id, held))
                parameters = [parameter for parameter in parameters if id(parameter) not in taken]
        return found, parameters
