"""The state machine that follows Lightning's fit loop, and leads a resumed loop back to where it was saved.

    before_epoch -> before_batch -> after_step -> after_validation -> before_batch ... -> epoch_end -> before_epoch

| phase            | lasts for                                      | a resume from it                               |
|------------------|------------------------------------------------|------------------------------------------------|
| before_epoch     | `on_train_epoch_start`                         | runs that hook for those that had not begun it |
| before_batch     | the moment between two batches                 | runs the next batch                            |
| after_step       | a batch, `on_train_batch_end` and a validation | finishes that hook, then validates if due      |
| after_validation | `on_validation_end` and the plateau schedulers | finishes that hook, then steps them            |
| epoch_end        | `on_train_epoch_end`                           | finishes that hook, then closes the epoch      |

A checkpoint from before a batch's optimizer step holds no gradients, so it gets the record of the last `before_batch`
that began a step. Lightning itself infers the place from its counters, and then skips or repeats batches, hooks and
scheduler steps. It has no hook between these phases, so the loops' methods are wrapped.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint

from lightning_tp_ckpt._base.errors import explain, format_list
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._trainer.compat import loops
from lightning_tp_ckpt._trainer.compat.decisions import is_accumulating
from lightning_tp_ckpt._trainer.compat.loops import HookOwner, call_hook, hook_owners, skipping
from lightning_tp_ckpt._trainer.compat.patches import is_overridden, wrapped
from lightning_tp_ckpt._trainer.resume.parts import RunParts
from lightning_tp_ckpt._trainer.resume.position import Phase, Position, without_bars
from lightning_tp_ckpt._trainer.resume.values import is_data, packed, unpacked

_EPOCH_START, _BATCH_END, _EPOCH_END = "on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"
_VALIDATION_EPOCH_END, _VALIDATION_END = "on_validation_epoch_end", "on_validation_end"
_TRACKED = (_EPOCH_START, _BATCH_END, _EPOCH_END, _VALIDATION_EPOCH_END, _VALIDATION_END)


class FitPhases:
    """Wraps the loop's stages until `stack` closes. An exception leaves the phase as it is, for a save that follows."""

    def __init__(self, trainer: pl.Trainer, parts: RunParts, stack: contextlib.ExitStack) -> None:
        self._trainer, self._loop, self.parts = trainer, trainer.fit_loop, parts
        self.has_run = False
        self._frozen: Saved | None = None  # what a save records while the live state is not the run's
        self._phase: Phase | None = None  # None until it is known
        self._hooks: list[str] = []
        self._target: Position | None = None  # until the resumed loop has got there
        self._step_start: Saved | None = None  # the record from before the first batch of this optimizer step
        self._global_step = 0  # before this batch
        self._batches_before: int | None = None  # `_batches_done` before this batch, while the loop works on it
        self._batch_end: tuple[object, object, int] | None = None  # that hook's arguments, until all have had it
        self._held_back: list[HookOwner] = []  # checkpoint callbacks, until the module has had that hook
        self._until_module = contextlib.ExitStack()
        epoch_loop = self._loop.epoch_loop
        stack.callback(self._freeze_after_exception)
        for owner, name, wrapper in (
            (self._loop, "run", self._run),
            (self._loop, "setup_data", parts.data.set_up),
            (self._loop, "on_run_start", self._start_training),
            (self._loop, "on_advance_start", self._open_epoch),
            (epoch_loop, "on_run_start", self._start_batches),
            (epoch_loop, "advance", self._run_batch),
            (epoch_loop.automatic_optimization, "run", self._run_step),
            (epoch_loop.manual_optimization, "run", self._run_step),
            (epoch_loop, "on_advance_end", self._finish_batch),
            (epoch_loop.val_loop, "setup_data", parts.data.validation.set_up),
            (epoch_loop.val_loop, "run", self._validate),
            (self._loop, "on_advance_end", self._close_epoch),
            (self._loop, "on_run_end", self._end_training),
            (trainer.profiler, "profile", self._note_hook),  # type: ignore[attr-defined]
        ):
            stack.enter_context(wrapped(owner, name, wrapper))

    # Saving and resuming

    def record(self) -> Saved:
        """Returns this rank's record of the latest moment from which a run can go on."""
        trainer, parts = self._trainer, self.parts
        if self._frozen is not None:
            return self._frozen
        at = self._target or (self._phase and Position.of(trainer, self._phase, self._hooks))
        if at is None or not parts.data.is_set_up:
            return {"random": parts.random.record(), "position": None}
        is_in_step = self._batches_before == self._batches_done
        accumulates = at.phase != "epoch_end" and is_accumulating(trainer)
        awaits_step = accumulates or (is_in_step and trainer.global_step == self._global_step)
        notes: Saved = {"cut_short": False, "batch_end": None, "missed": [], "should_stop": trainer.should_stop}
        if awaits_step and at.in_epoch and self._step_start is not None:
            notes["repeats"] = self._batches_done - self._step_start["position"]["total_batches"]
            return parts.completed(self._step_start) | notes
        notes["cut_short"] = is_in_step
        if self._batch_end is not None and (missed := at.missed_batch_end(trainer)):
            if is_data(self._batch_end):
                notes["batch_end"] = packed(self._batch_end)
            else:
                notes["missed"] = [type(owner).__name__ for owner in missed]
        record = parts.record(at)
        record["data"] = record["data"] | {"next_batch": parts.data.next_batch()}
        return parts.completed(record) | notes

    def resume(self, saved: Saved) -> None:
        """Makes the saved position the target. Call it after Lightning has restored the loops."""
        trainer, parts, target = self._trainer, self.parts, Position(**saved["position"])
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if target.phase == "epoch_end" and not has_plateau and not target.yet_to_run(trainer, _EPOCH_END):
            target = replace(target, phase="before_epoch", epoch=target.epoch + 1, hooks=[])
        target.set_counters(trainer)
        self._loop.epoch_loop.val_loop.restarting = True  # no second sanity check
        self._target, self._frozen, parts.loaded = target, saved, saved
        parts.restore("data", "logged", "settings")
        if saved["batch_end"]:
            self._batch_end = unpacked(saved["batch_end"][0], saved["batch_end"][1], trainer.strategy.root_device)
        elif saved["missed"] and (missed := target.missed_batch_end(trainer)):
            names = format_list(type(owner).__name__ for owner in missed)
            parts.differ(f"it was saved before {names} had its last batch's {_BATCH_END}, and does not hold that batch")

    def unfreeze(self) -> None:
        """Has saves record the live state again."""
        self._frozen = None
        self.parts.early_end.forget()

    def _freeze_after_exception(self) -> None:
        """A script that catches the exception may save, after teardown has reset the loaders."""
        with contextlib.suppress(Exception):  # a loader that has just failed must not hide its own error
            self._frozen = self.record()

    def _arrive(self) -> None:
        """Call it when a resumed run has all its state, and before any hook can change that."""
        self.unfreeze()
        self.parts.restore("changed")

    @property
    def _batches_done(self) -> int:
        """Counts the batches whose training step has ended, in all epochs."""
        return self._loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]

    def _enter(self, phase: Phase, resumed_at: Position | None = None) -> None:
        self._phase, self._hooks = phase, [*resumed_at.hooks] if resumed_at else []
        self._batches_before = None

    def _have_begun(self, target: Position | None, hook: str) -> list[HookOwner]:
        return [] if target is None else target.have_begun(self._trainer, hook)

    def _goes_on_in_epoch(self) -> bool:
        """Tells whether the target is in an epoch that the unbroken run went on to validate and to close."""
        return self._target is not None and self._target.in_epoch and not self.parts.loaded.get("ended_early")

    # The loop's stages, in the order in which they run. Each gets Lightning's own method.

    def _run(self, run: Callable[[], None]) -> None:
        loop, trainer = self._loop, self._trainer
        is_nested, outer = self.has_run, (self._phase, self._hooks)  # the Tuner runs the loop from inside a hook
        self.has_run = True
        if self._target is not None:
            loops.forget_restart(trainer)
        elif not is_nested and not loop.is_resuming and not trainer.global_step:
            self._enter("before_epoch")
        if self._goes_on_in_epoch() and trainer.global_step == trainer.max_steps:  # Lightning would stop at once
            for stage in (loop.setup_data, loop.reset, loop.on_run_start, loop.on_advance_start, loop.advance):
                stage()
            loop.on_advance_end()
            loop.on_run_end()
        else:
            run()
        if is_nested and outer[0] is not None:
            self._phase, self._hooks = outer

    def _start_training(self, start: Callable[[], None]) -> None:
        """Restores after `on_train_start`, whose draws and settings the unbroken run has long left behind."""
        start()
        parts = self.parts
        parts.gradients.begin()
        if self._target is not None:
            parts.restore("random")
            parts.settings.apply()
            parts.restore("step", "schedules")
            if not self._target.in_epoch:
                parts.logged.drop_epoch()
        parts.changes.begin()

    def _open_epoch(self, open_epoch: Callable[[], None]) -> None:
        target, trainer, parts = self._target, self._trainer, self.parts
        self._step_start = None
        parts.step.begin_epoch()
        if self._goes_on_in_epoch() and parts.loaded["should_stop"]:  # EarlyStopping may just have decided to stop
            trainer.should_stop |= any(0 < c.wait_count >= c.patience for c in trainer.early_stopping_callbacks)
        if target is not None and target.in_epoch:
            for counts in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
                counts.load_state_dict({"ready": target.epoch, "started": target.epoch})
            with skipping(_EPOCH_START, without_bars(hook_owners(trainer))):
                open_epoch()
            parts.settings.apply()  # Lightning has just set the samplers' epoch, which a hook may have set otherwise
            return
        if target is not None:
            self._arrive()
        self._target = None
        self.unfreeze()
        if not self._loop.restarting:
            self._enter("before_epoch", target)
        self._loop.setup_data()  # first, so that what it sets is not taken for the hooks' doing
        done = without_bars(self._have_begun(target, _EPOCH_START))
        with parts.settings.following(is_start=True), skipping(_EPOCH_START, done):
            open_epoch()

    def _start_batches(self, start: Callable[[Any], None], fetcher: Any) -> None:
        target, parts = self._target, self.parts
        if target is None:
            parts.data.start_epoch(lambda: start(fetcher))
            self._enter("before_batch")
            return
        target.set_counters(self._trainer)  # Lightning has just reset them, as for a new epoch
        parts.restore("counts")
        if not target.was_last_batch:
            parts.data.start_epoch(lambda: start(fetcher))
        self._arrive()
        if target.phase in ("after_step", "after_validation"):
            if self._batch_end is not None:
                self._finish_batch_end(target, self._batch_end)
            with parts.logged.tolerating_gaps():
                self._loop.epoch_loop.on_advance_end(fetcher)
        if target.phase != "epoch_end":
            self._target = None
            self._enter("before_batch")

    def _finish_batch_end(self, target: Position, arguments: tuple[object, object, int]) -> None:
        """Calls `on_train_batch_end` for those that came after a callback that saved from inside that hook."""
        self._hooks = target.hooks  # shared, so that a save from one of these calls knows who has begun
        with loops.in_batch(self._trainer, arguments[1]):
            for owner in target.missed_batch_end(self._trainer):
                try:
                    call_hook(self._trainer, [owner], _BATCH_END, *arguments)
                except (AttributeError, LookupError, TypeError) as error:  # it reads what an earlier hook left
                    name = f"{type(owner).__name__}.{_BATCH_END}"
                    self.parts.differ(f"{name} could not run for the last batch ({explain(error)})")
        self._batch_end = None

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, parts = self._trainer, self.parts
        self._enter("before_batch")
        self._batch_end, self._global_step = None, trainer.global_step
        parts.report()
        parts.gradients.before_batch()
        if self._step_start is None or loops.begins_step(trainer):
            self._step_start = parts.record(Position.of(trainer, "before_batch", []))
        parts.data.before_batch()
        self._phase, self._batches_before = "after_step", self._batches_done
        try:
            advance(fetcher)
        finally:
            self._release()
        self._batches_before = self._batch_end = None

    def _run_step(self, run: Callable[..., object], *args: object) -> object:
        """Holds the checkpoint callbacks back, so that what the module's `on_train_batch_end` does is saved too."""
        outputs = run(*args)
        self._batch_end = outputs, self.parts.data.fit.current_batch(), self._loop.batch_idx
        if is_overridden(_BATCH_END, self._trainer.lightning_module):
            self._held_back = [owner for owner in hook_owners(self._trainer) if isinstance(owner, Checkpoint)]
            self._until_module.enter_context(skipping(_BATCH_END, self._held_back))
        return outputs

    def _release(self) -> list[HookOwner]:
        """Gives the checkpoint callbacks their hook back, and returns them."""
        held_back, self._held_back = self._held_back, []
        self._until_module.close()
        return held_back

    def _note_hook(self, profile: Callable[[str], contextlib.AbstractContextManager[object]], action: str) -> object:
        """Notes who has begun which hook. Lightning tells only the profiler of each call on each callback."""
        hook = action.rpartition(".")[2]
        if hook == _VALIDATION_END and self._phase != "after_validation":
            self.parts.data.validation.note()
            self._phase = "after_validation" if self._phase == "after_step" else self._phase
        if hook in _TRACKED:
            self._hooks.append(action)
        if hook == _BATCH_END and self._held_back and action.startswith("[LightningModule]"):
            return self._then_checkpoints(profile(action))
        return profile(action)

    @contextlib.contextmanager
    def _then_checkpoints(self, profiling: contextlib.AbstractContextManager[object]) -> Iterator[None]:
        held_back = self._release()
        with profiling:
            yield
        call_hook(self._trainer, held_back, _BATCH_END, *self._batch_end or ())

    def _finish_batch(self, finish: Callable[[Any], None], fetcher: Any) -> None:
        finish(fetcher)
        self._target = None
        self._enter("before_batch")

    def _validate(self, run: Callable[[], object]) -> object:
        """Runs the whole validation, unless the checkpoint is from its `on_validation_end`."""
        trainer, parts = self._trainer, self.parts
        target, self._target = self._target, None
        if target is not None:
            self._enter(target.phase, target)
        with parts.random.set_aside(), parts.step.validating():
            if target is None or target.phase == "after_step":
                done = self._have_begun(target, _VALIDATION_EPOCH_END)
                with skipping(_VALIDATION_EPOCH_END, done), parts.data.validation.validating():
                    return run()
            done = self._have_begun(target, _VALIDATION_END)
            call_hook(trainer, [o for o in without_bars(hook_owners(trainer)) if o not in done], _VALIDATION_END)
            return []

    def _close_epoch(self, close: Callable[[], None]) -> None:
        target, self._target, parts = self._target, None, self.parts
        if not loops.had_last_batch(self._trainer) and not parts.data.fit.are_exhausted():
            # `max_steps` or `should_stop` ends the epoch early. A resume goes on from before its closing hooks.
            self._enter("before_batch")
            self._frozen = self.record() | {"ended_early": True}
            parts.early_end.note()
        self._enter("epoch_end", target)
        done = self._have_begun(target, _EPOCH_END)
        with parts.settings.following(is_start=False), parts.logged.ending_epoch(), skipping(_EPOCH_END, done):
            close()
        self._enter("before_epoch")

    def _end_training(self, end: Callable[[], None]) -> None:
        """Teardown resets the loaders, and a checkpoint may be saved after it."""
        end()
        self._frozen = self.record()
        self.parts.report()
