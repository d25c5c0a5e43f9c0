"""Adds the ranks' records to a Trainer's checkpoint, and hands them out again on a resume."""

import contextlib
from collections.abc import Callable

import lightning
import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_only

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.trees import map_tensors, walk
from lightning_tp_ckpt._checkpoint.metadata import Saved, metadata_of
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._trainer.compat import data, loop_logs, loops
from lightning_tp_ckpt._trainer.resume import streams
from lightning_tp_ckpt._trainer.resume.early_end import check_schedulers
from lightning_tp_ckpt._trainer.resume.parts import RunParts
from lightning_tp_ckpt._trainer.resume.phases import FitPhases
from lightning_tp_ckpt._trainer.resume.values import is_data, say
from lightning_tp_ckpt._training.run import TrainingRun

_DIFFERENCES = {  # by the field of a record that reports them
    "repeats": "it was saved while gradients were accumulating, so the last {} batches run again, and so does whatever "
    "they do to other things than buffers and metrics",
    "lacks_gradients": "it was saved between a backward pass and its optimizer step, without the gradients",
    "cut_short": "it was saved inside a training step, after an optimizer's step, so the rest of that step is missing",
    "weights_changed": "its weights were changed after the last step, as by a hook that closed the unfinished epoch",
    "other_callbacks": "the state of {} differed between the ranks, and all get rank 0's",
}


class ResumeState:
    """Follows one `fit` until `stack` closes.

    On a Lightning that lacks one of the private names that this takes, it warns once, patches nothing, and leaves saves
    and resumes as Lightning does them.
    """

    def __init__(self, trainer: pl.Trainer, run: TrainingRun, stack: contextlib.ExitStack) -> None:
        self._trainer, self._dims = trainer, run.dims
        self._phases: FitPhases | None = None
        if absent := [name for module in (loops, loop_logs, data) for name in module.missing_names(trainer)]:
            rank_zero_only(log.warning)(
                f"Exact resumes are off, since Lightning {lightning.__version__} lacks {format_list(absent)}. "
                "Checkpoints are saved and resumed as Lightning does it, which may repeat or skip batches. Install a "
                "version of Lightning that this release supports."
            )
        else:
            self._phases = FitPhases(trainer, RunParts(trainer, run, stack), stack)

    def entry(self, control: ControlGroup, checkpoint: Saved) -> Saved:
        """Returns the fields that a resume needs in our entry of `checkpoint`. Every rank calls it."""
        if self._phases is None:
            return {}
        parts, loop = self._phases.parts, self._trainer.fit_loop
        record = self._phases.record() | parts.early_end.changes()
        record["counters"] = [loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress.state_dict()]
        keys, states = {c.state_key for c in parts.attributes.callbacks()}, checkpoint.get("callbacks", {})
        record["callbacks"] = {k: v for k, v in states.items() if k in keys and type(v) is dict and is_data(v)}
        gradients = parts.gradients.by_name(control, from_batch_start="repeats" in record)
        if gradients is None or (gradients and self._dims.stages.size > 1):  # only rank 0's stage would be saved
            gradients, record["lacks_gradients"] = {}, True
        fields = streams.gathered(control, self._dims, map_tensors(record, lambda tensor: tensor.detach().cpu()))
        return fields | ({"gradients": gradients} if gradients else {})

    def resume(self, checkpoint: Saved, restore: Callable[[], None]) -> None:
        """Surrounds Lightning's `restore` of the loops, optimizers and schedulers."""
        phases, entry, loop = self._phases, metadata_of(checkpoint), checkpoint.get("loops", {}).get("fit_loop")
        if "global_step" not in checkpoint:
            say("The checkpoint has no loop state: its optimizer is restored, and training starts at step 0")
        check_schedulers(self._trainer, checkpoint.get("lr_schedulers") or [])
        _check_counts(loop or {})
        if phases is not None and phases.has_run:  # the Tuner undoes a trial
            phases.unfreeze()
        if phases is None or phases.has_run or loop is None or not entry.get("streams"):
            restore()
            return
        parts, saved = phases.parts, streams.own_record(entry, self._dims, self._trainer.strategy.root_device)
        parts.must_report = True
        if parts.random.are_several and (seed := saved["random"].get("shared_seed")) is not None:
            parts.random.shared_seed = seed
        if entry["mesh"] != self._dims.sizes:
            layouts = f"{entry['mesh']}, not {self._dims.sizes}"
            say(f"The checkpoint was saved on the layout {layouts}: random draws could not be restored")
        for callback in parts.attributes.callbacks():
            own, first = (table.get("callbacks", {}).get(callback.state_key) for table in (saved, checkpoint))
            if own and first:  # Lightning gave every rank rank 0's
                callback.load_state_dict(first | own)
        counters = [loop.get("epoch_progress"), loop.get("epoch_loop.batch_progress")]  # rank 0's
        if saved["position"] is None or entry["streams"][0]["counters"] != counters:  # the user has edited them
            restore()
            parts.random.restore(saved["random"])
            return
        loop["state_dict"].pop("combined_loader", None)  # rank 0's, which Lightning would give to every replica
        restore()
        parts.data.restore_datamodule(saved["data"], checkpoint)
        parts.gradients.restore(entry.get("gradients", {}))
        phases.resume(saved)
        for field, reason in _DIFFERENCES.items():
            if detail := saved.get(field):
                parts.differ(reason.format(format_list(detail) if isinstance(detail, list) else detail))


def _check_counts(loop: Saved) -> None:
    """Refuses other names among the loops' counts, which Lightning would set on its trackers."""
    for path, _ in walk({key: value for key, value in loop.items() if key.endswith("progress")}, object):
        if path[-2:-1] in (("total",), ("current",)) and path[-1] not in ("ready", "started", "processed", "completed"):
            raise CheckpointError(f"the state of its loops would set {path[-1]}, which is not a count of theirs")
