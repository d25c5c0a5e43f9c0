"""The `LocalCheckpoint` callback, the choice between its checkpoints and the durable one, and a run's local saves."""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch.optim import Optimizer
from typing_extensions import override

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.options import require_count
from lightning_tp_ckpt._base.threads import Workers
from lightning_tp_ckpt._checkpoint.local import run_record
from lightning_tp_ckpt._checkpoint.local.folders import HostFolder, SaveName
from lightning_tp_ckpt._checkpoint.local.run_record import RunRecord
from lightning_tp_ckpt._checkpoint.local.snapshots import PartSnapshot
from lightning_tp_ckpt._checkpoint.local.source import LocalSource, checked_source, find_saves
from lightning_tp_ckpt._checkpoint.local.writing import WriteResult, write_parts
from lightning_tp_ckpt._comm.control.group import ControlGroup, collective_timeout
from lightning_tp_ckpt._trainer.checkpoint_search import Last, durable_folder, newest_last, warn_of_no_last
from lightning_tp_ckpt._trainer.common import CommonStrategy


class LocalCheckpoint(pl.Callback):
    """Saves every few steps to the hosts' own disks or memory, in the background, for `ckpt_path="last"` to resume.

    It adds to a `ModelCheckpoint(save_last=True)`, whose folder says which job the local checkpoints belong to.

    Args:
        dirpath: A folder on each host, such as one under `/dev/shm`. It holds at most two steps.
        every_n_train_steps: How many optimizer steps lie between two saves.
        copies: On how many hosts each byte is kept, as far as there are that many. All but one of them may be lost.
    """

    def __init__(self, dirpath: str | os.PathLike[str], *, every_n_train_steps: int, copies: int = 2) -> None:
        path = os.fspath(dirpath) if isinstance(dirpath, str | os.PathLike) else None
        if not isinstance(path, str) or not path or "://" in path:
            raise ValueError(f"dirpath must be a folder on each host's own disk, not {dirpath!r}")
        require_count("every_n_train_steps", every_n_train_steps)
        require_count("copies", copies)
        self.dirpath = os.path.abspath(os.path.expanduser(path))
        self.every_n_train_steps, self.copies = every_n_train_steps, copies

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not isinstance(trainer.strategy, CommonStrategy):
            raise ValueError(f"LocalCheckpoint needs TensorParallelStrategy, not {type(trainer.strategy).__name__}")
        if local_checkpoint_of(trainer) is not self:
            raise ValueError("a Trainer takes only one LocalCheckpoint")


def local_checkpoint_of(trainer: pl.Trainer) -> LocalCheckpoint | None:
    """Returns the Trainer's callback. It has none during the Tuner's trials, which set all callbacks aside."""
    return next((c for c in trainer.callbacks if isinstance(c, LocalCheckpoint)), None)  # type: ignore[attr-defined]


class LocalResume(NamedTuple):
    """What a run that resumes a local checkpoint carries on from."""

    save: SaveName
    last_number: int
    """The highest number that any of the run's saves is known to have, whole or not."""


@contextlib.contextmanager
def _together(
    trainer: pl.Trainer, action: str, name: str, outcome: str, io_timeout: timedelta
) -> Iterator[ControlGroup]:
    control = ControlGroup(action, name, io_timeout)
    control.outcome = outcome
    with control.together():
        control.assemble(None, collective_timeout() if control.size > 1 else None, trainer.node_rank)
        yield control


def choose_last(
    trainer: pl.Trainer, callback: LocalCheckpoint, io_timeout: timedelta
) -> tuple[LocalSource, LocalResume] | tuple[str | None, None]:
    """Returns the newest whole checkpoint, local or durable, and logs which it is. Every rank calls it."""

    def look() -> tuple[str, RunRecord | None, Last | None]:
        folder = durable_folder(trainer)
        return run_record.job_of(folder), run_record.read(folder), newest_last(trainer, with_fingerprint=True)

    with _together(trainer, "find", "the checkpoint 'last'", "nothing was loaded", io_timeout) as control:
        say = log.info if control.rank == 0 else log.debug
        job, record, last = control.from_root(lambda: control.run_io(look))
        saves = find_saves(control, HostFolder(callback.dirpath), job, record.run) if record else {}
        newer = [save for save in saves if record and record.is_newer(save.number, last.fingerprint if last else None)]
        for save in newer:
            if (source := checked_source(control, save, saves[save])) is not None:
                beside = f"which is newer than {last.location}" if last else "since there is no durable one"
                say(f"Resuming from the local checkpoint of step {save.step} in {callback.dirpath}, {beside}")
                return source, LocalResume(save, max(record.after if record else 0, *(each.number for each in saves)))
        reason = f"{callback.dirpath} has no newer local checkpoint of this run"
        if newer:
            reason = f"the hosts lack parts of the local checkpoint of step {newer[0].step}"
        if last is not None:
            say(f"Resuming from the durable checkpoint {last.location}: {reason}")
            return last.location, None
        say(f"Starting without a checkpoint: there is no durable one, and {reason}")
        warn_of_no_last()
        return None, None


class LocalSaves:
    """The local checkpoints of one `fit`, until `close`. Every rank makes one, when training starts.

    Unless the run was `resumed` from a local checkpoint, that makes the job's earlier ones void.
    """

    def __init__(
        self, trainer: pl.Trainer, callback: LocalCheckpoint, resumed: LocalResume | None, io_timeout: timedelta
    ) -> None:
        self._trainer, self._callback, self._io_timeout = trainer, callback, io_timeout
        self._whole: SaveName | None = resumed.save if resumed else None
        self.count = resumed.last_number if resumed else 0
        self._last: Last | None = None

        def begin() -> tuple[str, str]:
            self._folder, self._last = durable_folder(trainer), newest_last(trainer, with_fingerprint=True)
            if resumed is not None:
                return resumed.save.job, resumed.save.run
            record = RunRecord(secrets.token_hex(6), self._last.fingerprint if self._last else None, 0)
            run_record.write(self._folder, record)
            return run_record.job_of(self._folder), record.run

        name = f"LocalCheckpoint's {run_record.NAME} beside the durable checkpoints"
        with _together(trainer, "write", name, "training has not begun", io_timeout) as control:
            self._job, self._run = control.from_root(lambda: control.run_io(begin))
            if control.rank == 0 and (hosts := len(set(control.hosts))) < callback.copies:
                log.info(f"Local checkpoints have {hosts} of their {callback.copies} copies: a host keeps only one")
        self._snapshot, self._worker = PartSnapshot(), Workers(1)
        self._pending: Future[None] | None = None
        self._warned: tuple[bool, set[int]] = True, set()

    def is_due(self, step_before: int) -> bool:
        """Tells whether a batch has passed a multiple of the interval. With several optimizers it counts several."""
        every = self._callback.every_n_train_steps
        return self._trainer.global_step // every > step_before // every and bool(local_checkpoint_of(self._trainer))

    def take(self, control: ControlGroup, checkpoint: dict[str, Any], optimizers: Sequence[Optimizer]) -> None:
        """Takes the snapshot for the next save, inside `together`. It first waits for the one before."""
        self.wait()
        self.count += 1
        name = self._trainer.global_step, control.size, self._job, self._run, self.count
        save, keep = control.from_root(lambda: (SaveName(*name, secrets.token_hex(4)), self._whole))
        self._snapshot.take(control, checkpoint, self._trainer.lightning_module, optimizers)
        control.agree()
        self._taken = control.in_background("local"), save, keep

    def start_writing(self) -> None:
        """Call it once all ranks are known to have taken their snapshots."""
        self._pending = self._worker.submit(functools.partial(self._write, *self._taken))

    def _write(self, control: ControlGroup, save: SaveName, keep: SaveName | None) -> None:
        folder, copies = HostFolder(self._callback.dirpath), self._callback.copies
        with control.together():
            self._snapshot.copies.judge(control)
            outcome = write_parts(control, self._snapshot.sections, folder, save, keep=keep, copies=copies)
        if outcome.is_whole:
            self._whole = save
        if control.rank == 0:
            self._report(save, outcome)

    def _report(self, save: SaveName, outcome: WriteResult) -> None:
        """Warns when a disk fails, and not again until that changes."""
        if not outcome.problems:
            log.debug(f"Saved the local checkpoint of step {save.step}")
        elif self._warned != (outcome.is_whole, set(outcome.problems)):
            state = "has fewer copies than it should" if outcome.is_whole else "was not saved"
            ranks, cause = format_list(outcome.problems), next(iter(outcome.problems.values()))
            log.warning(
                f"The local checkpoint of step {save.step} {state}, since rank {ranks} could not write to "
                f"{self._callback.dirpath} ({cause}). Training goes on, and each later one is tried."
            )
        self._warned = outcome.is_whole, set(outcome.problems)

    def note_durable(self, count: int) -> None:
        """On rank 0, after a durable save that was taken after `count` local ones: records it, if it is "last" now."""
        if (last := newest_last(self._trainer, with_fingerprint=True)) != self._last:
            run_record.write(self._folder, RunRecord(self._run, last.fingerprint if last else None, count))
            self._last = last

    def wait(self) -> None:
        """Waits for the last write. It raises if a rank was lost or copies differed, and never for a disk."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self._worker.close(self._io_timeout.total_seconds())
