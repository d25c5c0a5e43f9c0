"""Where the fit loop is, to the hook."""

from dataclasses import dataclass
from typing import Literal

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, WeightAveraging

from lightning_tp_ckpt._trainer.compat import loops
from lightning_tp_ckpt._trainer.compat.loops import HookOwner
from lightning_tp_ckpt._trainer.compat.patches import is_overridden

Phase = Literal["before_epoch", "before_batch", "after_step", "after_validation", "epoch_end"]


@dataclass
class Position:
    """A checkpoint holds exactly these fields, and release 0.2.0 refuses any other."""

    phase: Phase
    epoch: int
    batches: int  # begun in this epoch
    total_batches: int
    logger_step: int
    was_last_batch: bool
    hooks: list[str]  # begun in this phase, by their names in the profiler

    @classmethod
    def of(cls, trainer: pl.Trainer, phase: Phase, hooks: list[str]) -> "Position":
        batches, is_end = trainer.fit_loop.epoch_loop.batch_progress, phase == "epoch_end"
        epoch = trainer.fit_loop.epoch_progress.current.processed - is_end  # type: ignore[attr-defined]
        step, is_last = loops.logger_step(trainer), is_end or loops.had_last_batch(trainer)
        return cls(phase, epoch, batches.current.ready, batches.total.ready, step, is_last, [*hooks])

    @property
    def in_epoch(self) -> bool:
        return self.phase != "before_epoch"

    @property
    def mid_epoch(self) -> bool:
        """Whether the loaders' present iterators have more to give. The first epoch's are made before it begins."""
        return not self.was_last_batch if self.in_epoch else self.epoch == 0

    def set_counters(self, trainer: pl.Trainer) -> None:
        epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
        begun = self.epoch + self.in_epoch
        for counts in (epochs.total, epochs.current):
            counts.load_state_dict({"ready": begun, "started": begun, "processed": self.epoch, "completed": self.epoch})
        for counts, done in ((batches.total, self.total_batches), (batches.current, self.batches)):
            counts.load_state_dict(dict.fromkeys(vars(counts), done))
        batches.is_last_batch = self.was_last_batch
        loops.set_logger_step(trainer, self.logger_step)

    def have_begun(self, trainer: pl.Trainer, hook: str) -> list[HookOwner]:
        """Lists those that had begun this hook, including the one that saved the checkpoint from inside it."""
        begun, owners = [*self.hooks], []
        for owner in loops.hook_owners(trainer):
            is_callback = isinstance(owner, pl.Callback)
            name = f"[Callback]{owner.state_key}" if is_callback else f"[LightningModule]{type(owner).__name__}"
            if f"{name}.{hook}" in begun:
                begun.remove(f"{name}.{hook}")
                owners.append(owner)
        return owners

    def yet_to_run(self, trainer: pl.Trainer, hook: str) -> list[HookOwner]:
        """Lists those that define this hook and had not begun it. Progress bars do not count."""
        done = self.have_begun(trainer, hook)
        return [o for o in without_bars(loops.hook_owners(trainer)) if o not in done and is_overridden(hook, o)]

    def missed_batch_end(self, trainer: pl.Trainer) -> list[HookOwner]:
        """Lists those that have yet to get this batch's `on_train_batch_end`, and may change the run in it."""
        return [
            owner
            for owner in self.yet_to_run(trainer, "on_train_batch_end")
            if not isinstance(owner, Checkpoint)
            if isinstance(owner, WeightAveraging) or not type(owner).__module__.startswith("lightning.")
        ]


def without_bars(owners: list[HookOwner]) -> list[HookOwner]:
    """Leaves out progress bars. Their state is never saved, so they follow this process and not the unbroken run."""
    return [owner for owner in owners if not isinstance(owner, ProgressBar)]
