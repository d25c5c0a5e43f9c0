"""Decides when gradients are averaged, and routes clipping and the optimizer step through `Gradients`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from lightning_tp_ckpt._lightning import patches
from lightning_tp_ckpt._parallel.gradients import Gradients, kernels_by_mesh, parameters_of


class GradSync:
    """Gradients are averaged once per step, before anything looks at them."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._complete: set[int] = set()
        self._blocked = False

    def watch(self, precision: Any, stack: contextlib.ExitStack) -> None:
        for name, clip in (("norm", self._gradients.clip_norm), ("value", self._gradients.clip_value)):
            stack.enter_context(patches.replaced(precision, f"clip_grad_by_{name}", self._clipping(clip)))

    def after_backward(self, manual_optimizers: list[Optimizer]) -> None:
        """Under manual optimization the user may read gradients at any time, so they are averaged as DDP would."""
        self._complete.clear()
        if not self._blocked:
            for optimizer in manual_optimizers:
                self._completed(optimizer)

    @contextlib.contextmanager
    def without_averaging(self) -> Iterator[None]:
        blocked, self._blocked = self._blocked, True
        try:
            yield
        finally:
            self._blocked = blocked

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[Callable[[], Any]], Any]) -> Any:
        with contextlib.ExitStack() as stack:

            def then_complete() -> Any:
                loss = closure()
                self._completed(optimizer)
                stack.enter_context(implicit_replication())  # for hooks and optimizers that mix all gradients
                return loss

            stack.callback(self._complete.discard, id(optimizer))
            stack.enter_context(kernels_by_mesh(optimizer))
            return step(then_complete)

    def _clipping(self, clip: Callable[[list[Tensor], float], None]) -> Callable[[Any, float], None]:
        return lambda optimizer, clip_val: clip(self._completed(getattr(optimizer, "optimizer", optimizer)), clip_val)

    def _completed(self, optimizer: Optimizer) -> list[Tensor]:
        parameters = parameters_of(optimizer)
        if id(optimizer) not in self._complete:
            self._gradients.complete(parameters)
            self._complete.add(id(optimizer))
        return parameters
