"""The parts of a rank's state that Lightning's checkpoint lacks. `phases.py` says when each is saved and restored."""

import contextlib
from typing import Any, Protocol

import lightning.pytorch as pl

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._trainer.resume.attributes import Attributes, UnsavedChanges
from lightning_tp_ckpt._trainer.resume.data.training import TrainingData
from lightning_tp_ckpt._trainer.resume.early_end import EarlyEnd
from lightning_tp_ckpt._trainer.resume.hook_settings import HookSettings
from lightning_tp_ckpt._trainer.resume.logged_values import LoggedValues
from lightning_tp_ckpt._trainer.resume.position import Position
from lightning_tp_ckpt._trainer.resume.step_state import PendingGradients, StepState
from lightning_tp_ckpt._training.run import TrainingRun

_REWINDING = ("random", "counts", "data", "logged", "step")  # recorded before each optimizer step, so they are cheap


class Part(Protocol):
    """A piece of a rank's state. It fills one field of the rank's record, and calls `differ` for what it loses."""

    def record(self, at: Position) -> Any:
        """Returns data that `weights_only=True` accepts, for a resume at this position."""

    def restore(self, saved: Any) -> None: ...


class RunParts:
    """Holds the parts, and collects the ways in which a resumed run differs from the unbroken one."""

    def __init__(self, trainer: pl.Trainer, run: TrainingRun, stack: contextlib.ExitStack) -> None:
        self._world = run.dims.world
        self.loaded: Saved = {}  # this rank's record, from the resume until its first batch
        self.must_report = False
        self._differences: list[str] = []
        self.differ = self._differences.append
        self.random = run.streams
        self.data = TrainingData(trainer, run.dims.readers, self.differ)
        self.attributes = Attributes(trainer, self.data)
        self.settings = HookSettings(trainer, self.attributes, self.differ)
        self.data.context.undoing_hooks = self.settings.undone
        self.changes = UnsavedChanges(self.attributes, self.settings.covered)
        self.logged, self.step = LoggedValues(trainer), StepState(trainer, self.differ)
        self.early_end, self.gradients = EarlyEnd(trainer, self.attributes), PendingGradients(trainer, stack)
        self._by_field: dict[str, Part] = {
            "random": self.random,
            "counts": _EpochCounts(trainer),
            "data": self.data,
            "logged": self.logged,
            "step": self.step,
            "settings": self.settings,
            "changed": self.changes,
            "schedules": self.early_end,
        }

    def record(self, at: Position) -> Saved:
        """Records the parts that a resume takes back to `at`. It never waits for the device."""
        return {"position": dict(vars(at))} | {field: self._by_field[field].record(at) for field in _REWINDING}

    def completed(self, record: Saved) -> Saved:
        """Adds to a `record` what is only worked out for a save."""
        at = Position(**record["position"])
        attributes = {field: self._by_field[field].record(at) for field in ("settings", "changed")}
        return record | attributes | {"step": self.step.to_save(record["step"])}

    def restore(self, *fields: str) -> None:
        for field in fields:
            if self.loaded.get(field) is not None:
                self._by_field[field].restore(self.loaded[field])

    def report(self) -> None:
        """Once after a resume, has rank 0 warn of what any rank could not restore. Every rank calls it."""
        if not self.must_report:
            return
        self.must_report, self.loaded = False, {}
        found = self._world.gather((self._differences, self.changes.unrestored))
        if self._world.index:
            return
        if lines := dict.fromkeys(line for own, _ in found for line in own):
            log.warning(f"This resume is not exactly the unbroken run: {'; '.join(lines)}.")
        if names := dict.fromkeys(name for _, own in found for name in own):
            log.warning(
                f"Training had changed {format_list(names, 16)}, which the checkpoint does not restore. If the run "
                "depends on such a value, keep it in a buffer, a state_dict or on_save_checkpoint."
            )


class _EpochCounts:
    """The counts of optimizer steps, scheduler steps and validation batches, which Lightning resets in each epoch."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._loop = trainer.fit_loop.epoch_loop

    def _live(self) -> list[dict[str, int]]:
        optimizer = self._loop.automatic_optimization.optim_progress.optimizer
        counts = (optimizer.step.current, optimizer.zero_grad.current, self._loop.scheduler_progress.current)
        return [vars(tracker) for tracker in (*counts, self._loop.val_loop.batch_progress.total)]

    def record(self, at: Position) -> list[dict[str, int]]:
        return [dict(counts) for counts in self._live()]

    def restore(self, saved: list[dict[str, int]]) -> None:
        for counts, values in zip(self._live(), saved, strict=False):
            counts.update({name: int(values[name]) for name in counts})
