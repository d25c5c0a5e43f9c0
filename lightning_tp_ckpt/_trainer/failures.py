"""Ends a run on all ranks when one fails, and lets them save only a state that training has passed through."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint, WeightAveraging

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._comm.control.lockstep import Lockstep
from lightning_tp_ckpt._trainer.compat import patches, runs, steps
from lightning_tp_ckpt._trainer.compat.patches import is_overridden

_UPDATING_HOOKS = ("optimizer_step", "lr_scheduler_step")
_TORN = "the run failed in the middle of an update of the weights"
_APART = "the ranks failed at different points of the run"
_SWAPPED = "the run failed in a validation, which may have swapped the weights"
_NOT_STARTED = "the run failed before its state was complete"


class Failures:
    """Follows one run on one rank, to know at an error whether its state may be saved."""

    def __init__(self, trainer: pl.Trainer, ranks: Lockstep) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._stack = contextlib.ExitStack()
        self._is_loaded = False
        self._updated_in: int | None = None  # the number of the last batch in which an optimizer began to step

    @property
    def _batches(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress.total

    @contextlib.contextmanager
    def ending_together(self) -> Iterator[None]:
        """If the body raises on any rank, all raise. Lightning's `on_exception` hooks come next."""
        trainer = self._trainer
        try:
            with self._stack, self._ranks.together():
                yield
        except BaseException as error:
            if trainer.received_sigterm:  # all ranks have stopped at one boundary
                raise
            rows = None
            try:
                rows = self._ranks.meet((self._position(), self._obstacle()), error)
            finally:  # also after a second Ctrl-C
                obstacle = _APART if rows is None or any(row[0] != rows[0][0] for row in rows) else None
                self._guard_saves(error, next((row[1] for row in rows or () if row[1]), obstacle))
            raise

    def after_load(self) -> None:
        """Notes that the Trainer now has a state worth saving, and starts to watch for updates of the weights."""
        self._is_loaded, trainer = True, self._trainer
        if trainer.state.fn != "fit":
            return
        # Under automatic optimization the training step runs inside `optimizer.step`, as its closure.
        self._stack.enter_context(steps.wrap_after_closure(trainer, self._after_closure))
        for optimizer in () if trainer.lightning_module.automatic_optimization else trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                self._stack.enter_context(optimizer.register_step_pre_hook(self._note_update))

    def _after_closure(self, run_hooks: Callable[..., None], *args: object) -> None:
        run_hooks(*args)
        self._note_update()

    def _note_update(self, *_: object) -> None:
        self._updated_in = self._batches.ready

    def _position(self) -> object:
        trainer = self._trainer
        return trainer.state.stage, trainer.global_step, self._batches, steps.current_hook(trainer.lightning_module)

    def _obstacle(self) -> str | None:
        """Returns why this rank's state must not be saved, if there is a reason."""
        trainer, batches, hook = self._trainer, self._batches, steps.current_hook(self._trainer.lightning_module)
        if not self._is_loaded:
            return _NOT_STARTED
        in_batch = self._updated_in == batches.ready and trainer.training and batches.completed < batches.ready
        if hook in _UPDATING_HOOKS or (in_batch and hook != "on_train_batch_end"):
            return _TORN
        return _SWAPPED if trainer.state.fn == "fit" and trainer.evaluating and may_swap_weights(trainer) else None

    def _guard_saves(self, error: BaseException, obstacle: str | None) -> None:
        """Keeps the `on_exception` hooks from saving past an obstacle, and a failed save from hiding `error`."""
        trainer = self._trainer
        if obstacle not in (None, _NOT_STARTED):  # until the next run
            runs.surround_dumps(trainer, functools.partial(_refuse, obstacle))
        if isinstance(error, runs.TunerExit):
            return
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            once = contextlib.ExitStack()
            skip = obstacle if isinstance(callback, Checkpoint) else None
            once.enter_context(patches.wrapped(callback, "on_exception", functools.partial(_on_exception, once, skip)))


def _refuse(obstacle: str, _: object) -> NoReturn:
    raise CheckpointError(
        f"Cannot save a checkpoint: {obstacle}; nothing was saved, and any earlier file is unchanged."
    )


def _on_exception(
    once: contextlib.ExitStack, obstacle: str | None, hook: Callable[..., None], trainer: pl.Trainer, *args: object
) -> None:
    once.close()
    try:
        if obstacle is None:
            hook(trainer, *args)
        elif trainer.is_global_zero:
            log.warning(f"No checkpoint is saved for this error: {obstacle}")
    except RuntimeError as error:
        log.warning(f"An on_exception hook failed too: {explain(error)}")


def may_swap_weights(trainer: pl.Trainer) -> bool:
    """Whether a checkpoint from the middle of a validation might hold other weights than training's."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    theirs = [c for c in callbacks if not type(c).__module__.startswith("lightning.")]
    return any(isinstance(callback, WeightAveraging) for callback in callbacks) or any(
        is_overridden(hook, owner)
        for owner in (trainer.lightning_module, *theirs)
        for hook in ("on_validation_start", "on_validation_epoch_start")
    )
