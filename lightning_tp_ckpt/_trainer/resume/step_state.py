"""What a training step leaves behind besides weights: buffers, torchmetrics' states, and gradients."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.memory import gradient_state, is_plain
from lightning_tp_ckpt._base.names import first_names, parameter_names, prefixed_modules, unwrapped
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._sharding.layout import allocate_like, copy_share, local
from lightning_tp_ckpt._trainer.compat import loop_logs
from lightning_tp_ckpt._trainer.resume.attributes import mark
from lightning_tp_ckpt._trainer.resume.position import Position
from lightning_tp_ckpt._trainer.resume.values import MAX_ELEMENTS, Differ, checksum, is_data, unpacked
from lightning_tp_ckpt._training.clipping import parameters_of
from lightning_tp_ckpt._training.gradient_driver import driver_of
from lightning_tp_ckpt._training.metrics import named_metrics

_MERGES: dict[object, Callable[[Tensor, Tensor], Tensor]] = {
    dim_zero_sum: torch.add,
    dim_zero_max: torch.maximum,
    dim_zero_min: torch.minimum,
}


class StepState:
    """Copies buffers and metrics where a resume would start again: before an optimizer step's batches, or a validation.

    Copying never waits for the device. Of a large buffer it keeps only a mark, to tell whether it has changed.
    """

    def __init__(self, trainer: pl.Trainer, differ: Differ) -> None:
        self._trainer, self._differ = trainer, differ
        self._metrics: dict[str, Metric] = {}
        self._owners: list[tuple[str, torch.nn.Module]] = []
        self._before_validation: Saved | None = None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._searches_left = 2  # an epoch's hook may make metrics and buffers, and so may its first step

    def _find(self) -> None:
        self._metrics = named_metrics(self._trainer)
        modules = prefixed_modules(self._trainer.lightning_module)
        self._owners = [(unwrapped(prefix), module) for prefix, module in modules if module._buffers]

    def _buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in self._owners
            for name, buffer in module._buffers.items()
            if buffer is not None and not is_lazy(buffer) and name not in module._non_persistent_buffers_set
        }

    def _metric_states(self, without: Sequence[object] = ()) -> Saved:
        return {
            name: {"count": metric.update_count, "states": {k: _copied(getattr(metric, k)) for k in metric._defaults}}
            for name, metric in self._metrics.items()
            if metric.update_count and not any(metric is other for other in without)
        }

    def record(self, at: Position) -> Saved:
        """Returns copies, which `to_save` must sift before they go into a checkpoint."""
        if self._searches_left:
            self._searches_left -= at.phase == "before_batch"
            self._find()
        buffers = {}
        for name, buffer in self._buffers().items() if at.phase == "before_batch" else ():
            is_small = buffer.numel() <= MAX_ELEMENTS and is_plain(own := local(buffer))
            buffers[name] = own.detach().clone() if is_small else mark(buffer)
        if self._before_validation is None:
            metrics = self._metric_states()
        elif at.phase == "after_step":  # the whole validation runs again
            metrics = self._before_validation
        else:  # Lightning is about to reset those that the validation has logged
            metrics = self._metric_states(without=loop_logs.logged_in_validation(self._trainer))
        return {"metrics": metrics, "buffers": buffers}

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        self._before_validation = self._metric_states()
        try:
            yield
        finally:
            self._before_validation = None

    def to_save(self, record: Saved) -> Saved:
        """Keeps the buffers that the state dict does not give this rank, and names what cannot be kept."""
        metrics, earlier, live, buffers = record["metrics"], record["buffers"], self._buffers(), {}
        lost = [name for name, metric in metrics.items() if not is_data(metric["states"], math.inf)]
        for name in getattr(self._trainer.lightning_module, "_ddp_params_and_buffers_to_ignore", ()):
            if is_plain(live.get(name)):  # each replica has its own
                buffers[name] = live[name]
        for name in earlier.keys() & live.keys():
            if not isinstance(before := earlier[name], Tensor):
                lost += [name] * (before != mark(live[name]))
            elif before.shape != local(live[name]).shape or checksum(before) != checksum(live[name]):
                buffers[name] = before
        kept = {name: metric for name, metric in metrics.items() if name not in lost}
        return {"metrics": kept, "buffers": dict(sorted(buffers.items())), "lost": sorted(lost)}

    @torch.no_grad()
    def restore(self, saved: Saved) -> None:
        """Also adds in `more_metrics`, which are those of replicas that no longer exist."""
        self._find()
        live, lost, same_layout = self._buffers(), [*saved["lost"]], not saved.get("other_layout")
        for name, value in saved["buffers"].items():
            if name in live and local(live[name]).shape == value.shape and (same_layout or is_plain(live[name])):
                local(live[name]).data.copy_(value)
            elif name in live:
                lost.append(name)
        for persistent in (metric for metric in self._metrics.values() if any(metric._persistent.values())):
            persistent.reset()  # it has been given rank 0's state, which would count on every replica
        started: set[str] = set()
        for metrics in (saved["metrics"], *saved.get("more_metrics", ())):
            for name, entry in metrics.items():
                metric = self._metrics.get(name)
                if metric is None or metric._defaults.keys() != entry["states"].keys():
                    lost += [name] * same_layout  # on another layout it may be another stage's
                elif not _load_metric(metric, entry, adds=name in started):
                    lost.append(name)
                started.add(name)
        if lost:
            self._differ(f"the state of {format_list(lost)} could not be restored")


def _copied(state: object) -> object:
    """Copies one state of a metric. Metrics only append to their lists, so the items are not copied."""
    if isinstance(state, DTensor) and all(placement.is_replicate() for placement in state.placements):
        state = local(state)
    if isinstance(state, Tensor):
        return state.detach().clone()
    return [*state] if isinstance(state, list) else state


def _load_metric(metric: Metric, entry: Saved, adds: bool) -> bool:
    """Sets the metric's state, or adds to it. Returns False if its kind of state cannot be added."""
    states = unpacked(entry["states"], True, metric.device)
    for key, value in states.items() if adds else ():
        reduction, own = metric._reductions[key], getattr(metric, key)
        if isinstance(own, list) and reduction in (dim_zero_cat, None):
            states[key] = own + value
        elif reduction in _MERGES:
            states[key] = _MERGES[reduction](own, value)
        else:
            return False
    for key, value in states.items():
        setattr(metric, key, value)
    metric._update_count, metric._computed = int(entry["count"]) + metric.update_count * adds, None
    return True


class PendingGradients:
    """The gradients that manual optimization has accumulated for an optimizer that did not step in the last batch."""

    def __init__(self, trainer: pl.Trainer, stack: contextlib.ExitStack) -> None:
        self._trainer, self._stack = trainer, stack
        self._stepped: set[int] = set()
        self._restored: dict[Tensor, Tensor] = {}
        self._at_batch_start: dict[Tensor, object] = {}

    def begin(self) -> None:
        """Call it when training starts, since Lightning clears the gradients just before."""
        for parameter, gradient in self._restored.items():
            parameter.grad = gradient
        self._restored = {}
        self.before_batch()
        for optimizer in () if self._trainer.lightning_module.automatic_optimization else self._trainer.optimizers:
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has no hooks
                note = functools.partial(self._note_step, optimizer)
                self._stack.enter_context(optimizer.register_step_post_hook(note))

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(id(optimizer))

    def before_batch(self) -> None:
        self._at_batch_start = {parameter: gradient_state(parameter) for parameter in self._pending()}
        self._stepped.clear()

    def _pending(self) -> list[Tensor]:
        if self._trainer.lightning_module.automatic_optimization:
            return []
        return [parameter for parameter in parameters_of(*self._waiting()) if parameter.grad is not None]

    def _waiting(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._trainer.optimizers if id(optimizer) not in self._stepped]

    def by_name(self, control: ControlGroup, from_batch_start: bool) -> dict[str, Tensor] | None:
        """Returns them by parameter name, averaged over the replicas now and not before the step. All ranks call it.

        Returns None if they are wanted as they were when this batch began, and have changed since.
        """
        if self._trainer.lightning_module.automatic_optimization:
            return {}
        if from_batch_start:
            have_changed = any(gradient_state(p) != then for p, then in self._at_batch_start.items())
            if control.share(have_changed, any):
                return None
        parameters = [*self._at_batch_start] if from_batch_start else self._pending()
        if control.share(bool(parameters), any) and (driver := driver_of(waiting := parameters_of(*self._waiting()))):
            driver.complete(waiting)
            self._at_batch_start = {p: gradient_state(p) if from_batch_start else None for p in self._at_batch_start}
            parameters = parameters if from_batch_start else self._pending()
        gradients: Any = {parameter: parameter.grad for parameter in parameters} | self._restored
        named = first_names(parameter_names(self._trainer.lightning_module)) if gradients else {}
        return {name: gradients[p] for name, p in named.items() if p in gradients}

    def restore(self, saved: dict[str, Tensor]) -> None:
        parameters = parameter_names(self._trainer.lightning_module) if saved else {}
        for name, whole in saved.items():
            if (parameter := parameters.get(name)) is not None and parameter.shape == whole.shape:
                self._restored[parameter] = allocate_like(parameter.detach())
                copy_share(self._restored[parameter], whole if whole.layout == torch.strided else whole.to_dense())
