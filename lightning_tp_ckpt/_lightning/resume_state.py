"""What a checkpoint needs beyond Lightning's entries, so that the resumed run is the one that never stopped."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace

import lightning.pytorch as pl
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.trees import map_tensors
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._lightning import loop_position
from lightning_tp_ckpt._lightning.data_source import Saved
from lightning_tp_ckpt._lightning.fit_progress import FitProgress
from lightning_tp_ckpt._lightning.loop_position import Position
from lightning_tp_ckpt._lightning.training_data import TrainingData, is_same
from lightning_tp_ckpt._parallel import randomness
from lightning_tp_ckpt._parallel.mesh import DATA, PIPELINE, TENSOR, position, sizes_of


def stream_number(mesh: DeviceMesh) -> int:
    """Each replica of each pipeline stage has a random stream, which its tensor-parallel ranks share."""
    return position(mesh, PIPELINE) * sizes_of(mesh)[DATA] + position(mesh, DATA)


class ResumeState:
    """Records and restores one stream's generators, position in the loop, data, logged values and hook settings."""

    def __init__(self, trainer: pl.Trainer, mesh: DeviceMesh) -> None:
        self._trainer, self._mesh = trainer, mesh
        self._device = trainer.strategy.root_device
        self._data = TrainingData(trainer, self._device, position(mesh, DATA), sizes_of(mesh)[DATA])
        self._progress = FitProgress(trainer, self._data, self)
        self._differences = self._data.context.differences
        self._resumed: Saved | None = None  # until the first epoch is entered
        self._fixed: Saved | None = None  # once the loop has stopped
        # A checkpoint holds no gradients, so one from inside an optimizer step's batches resumes at the first of them.
        self._step_start: Saved | None = None
        self._step_before_batch = 0
        self._schedules: Saved | None = None

    def watch(self, stack: contextlib.ExitStack) -> None:
        stack.callback(self._fix_after_exception)
        self._progress.watch(stack)

    def _fix_after_exception(self) -> None:
        """A script that catches the exception may save, after teardown has reset the loaders."""
        with contextlib.suppress(Exception):  # a loader that has just failed must not hide its own error
            self._fixed = self._resumed or self._fixed or self._now()

    def record(self) -> Saved | None:
        """This stream's state, from the first of the ranks that share it."""
        if position(self._mesh, TENSOR):
            return None
        state = self._resumed or self._fixed or self._now()
        state = state | {"counters": loop_position.counters(self._trainer)}
        if self._schedules is not None and not is_same(self._schedules, self._schedules_now()):
            state["schedules"] = self._schedules
        return map_tensors(state, lambda tensor: tensor.detach().cpu())

    def _now(self) -> Saved:
        trainer, progress = self._trainer, self._progress
        here = progress.position()
        if here is None or not self._data.is_set_up:
            return {"random": self._random(), "position": None}
        state = self._state(here)
        if self._step_start is not None and progress.target is None and here.in_epoch:
            stepped = trainer.global_step != self._step_before_batch
            unfinished = progress.is_in_step and not stepped
            if unfinished or (here.phase != "epoch_end" and trainer.fit_loop.epoch_loop._should_accumulate()):
                repeats = progress.batches_done - self._step_start["position"]["total_batches"]
                state = self._step_start | {"repeats": repeats}
            elif not trainer.lightning_module.automatic_optimization and not stepped:
                state["lacks_gradients"] = any(p.grad is not None for p in trainer.lightning_module.parameters())
        return state | {"settings": progress.settings.state(), "should_stop": trainer.should_stop}

    def _state(self, here: Position) -> Saved:
        # The first epoch's iterators are made before the epoch begins.
        mid_epoch = not here.was_last_batch if here.in_epoch else here.epoch == 0
        return {
            "random": self._random(),
            "position": dict(vars(here)),
            "data": self._data.state(mid_epoch),
            "logged": self._progress.logged.state(),
        }

    def _random(self) -> randomness.State:
        return self._progress.before_validation or randomness.capture(self._device)

    def _schedules_now(self) -> Saved:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        return {
            "groups": [{key: value for key, value in group.items() if type(value) is float} for group in groups],
            "schedulers": [copy.deepcopy(c.scheduler.state_dict()) for c in self._trainer.lr_scheduler_configs],
        }

    def resume(self, checkpoint: Saved, restore: Callable[[], None]) -> None:
        """Surrounds Lightning's `restore` of the loops, optimizers and schedulers."""
        ours, loop = metadata.metadata_of(checkpoint), checkpoint.get("loops", {}).get("fit_loop")
        if "global_step" not in checkpoint:
            self._say("The checkpoint has no loop state: its optimizer is restored, and training starts at step 0")
        if self._progress.has_run or loop is None or not ours.get("streams"):  # the first: the Tuner undoes a trial
            restore()
            self._fixed = self._schedules = None
            return
        saved, same_replicas = self._own_stream(ours["streams"], ours["mesh"]), ours["mesh"][DATA] == self._replicas
        if "position" not in saved:
            saved = _from_earlier_release(saved, loop, same_replicas)
        if saved["position"] is None or saved["counters"] != loop_position.saved_counters(loop):  # the user edited them
            restore()
            randomness.restore(saved["random"], self._device)
            return
        loop["state_dict"].pop("combined_loader", None)  # rank 0's, which Lightning would give to every replica
        restore()
        target = Position(**saved["position"])
        if target.has_closed_epoch(self._trainer):
            target = replace(target, phase="before_epoch", epoch=target.epoch + 1, hooks=[])
        target.set_counters(self._trainer)
        self._trainer.fit_loop.epoch_loop.val_loop.restarting = True  # no second sanity check
        self._resumed, self._progress.target = saved, target
        self._progress.finishes_last_step = target.in_epoch and not saved.get("ended_early")
        self._progress.lacks_logged_values = "logged" not in saved
        self._data.resume(saved["data"], checkpoint, same_replicas)
        if "logged" in saved:
            self._progress.logged.restore(saved["logged"], target.in_epoch)
            self._progress.settings.restore(saved["settings"])
        self._note_differences(saved)
        if missed := target.missed_batch_end(self._trainer):
            self._say(f"The checkpoint was saved before {', '.join(missed)} had its last batch's on_train_batch_end")

    @property
    def _replicas(self) -> int:
        return sizes_of(self._mesh)[DATA]

    def _own_stream(self, streams: list[Saved], saved: dict[str, int]) -> Saved:
        now, number = sizes_of(self._mesh), stream_number(self._mesh)
        same_replicas = saved[DATA] == now[DATA]
        if saved != now:
            self._say(f"The checkpoint was saved on the layout {saved}, not {now}: random draws could not be restored")
        if same_replicas and saved.get(PIPELINE) == now.get(PIPELINE):
            return streams[number]
        stream = dict(streams[position(self._mesh, DATA) if same_replicas else 0])
        with randomness.set_aside(self._device):
            randomness.restore(stream["random"], self._device)
            randomness.branch(number, self._device)
            stream["random"] = randomness.capture(self._device)
        if "settings" in stream and not same_replicas:  # one replica's list of samples is of no use to another
            values, lost = [], [*stream["settings"]["lost"]]
            for entry in stream["settings"]["values"]:
                is_data = entry[0][0] in ("datamodule", "loaders") and not isinstance(entry[1], int | float | str)
                lost.append(".".join(entry[0])) if is_data else values.append(entry)
            stream["settings"] = {"values": values, "lost": lost}
        return stream

    def _note_differences(self, saved: Saved) -> None:
        if saved.get("repeats"):
            self._differences.append(
                f"it was saved while gradients were accumulating, so the last {saved['repeats']} batches run again, "
                "and so does whatever they do besides, such as updating BatchNorm's statistics"
            )
        if saved.get("lacks_gradients"):
            self._differences.append(
                "it was saved between a backward pass and its optimizer step, without the gradients"
            )
        if lost := saved.get("settings", {}).get("lost"):
            self._differences.append(f"an epoch's hook had set {', '.join(lost)}, which could not be saved")

    def on_train_start(self) -> None:
        """After the user's `on_train_start`, whose draws and settings the unbroken run has long left behind."""
        if (saved := self._resumed) is None:
            return
        randomness.restore(saved["random"], self._device)
        self._progress.settings.apply()
        if "schedules" in saved:  # undoes the hooks that closed an unfinished epoch: they will run at its true end
            groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
            for group, values in zip(groups, saved["schedules"]["groups"], strict=False):
                group.update(values)
            for config, state in zip(
                self._trainer.lr_scheduler_configs, saved["schedules"]["schedulers"], strict=False
            ):
                config.scheduler.load_state_dict(state)

    def on_train_end(self) -> None:
        """Teardown resets the loaders, and a checkpoint may be saved after it."""
        self._fixed = self._resumed or self._fixed or self._now()
        self._warn()

    def before_epoch(self) -> None:
        if self._resumed is not None and self._resumed.get("should_stop") and self._progress.finishes_last_step:
            callbacks = self._trainer.early_stopping_callbacks  # one of them had just decided to stop
            self._trainer.should_stop |= any(0 < c.wait_count >= c.patience for c in callbacks)
        self._resumed = self._fixed = self._schedules = self._step_start = None

    def before_batch(self) -> None:
        self._warn()
        loop = self._trainer.fit_loop.epoch_loop
        self._step_before_batch = self._trainer.global_step
        if self._step_start is None or loop._accumulated_batches_reached():
            self._step_start = self._state(Position.of(self._trainer, "before_batch", []))

    def before_early_end(self) -> None:
        self._fixed, self._schedules = self._now() | {"ended_early": True}, self._schedules_now()

    def _warn(self) -> None:
        if self._differences and self._trainer.is_global_zero:
            log.warning(f"This resume is not exactly the unbroken run: {'; '.join(dict.fromkeys(self._differences))}.")
        self._differences.clear()

    def _say(self, line: str) -> None:
        if self._trainer.is_global_zero:
            log.info(line)


def _from_earlier_release(stream: Saved, loop: Saved, same_replicas: bool) -> Saved:
    """Those streams hold the generators now and at the epoch's start, and the stateful loaders' states."""
    here = loop_position.inferred(loop, mid_epoch=stream["epoch_random"] is not None)
    data = {
        "mid_epoch": stream["epoch_random"] is not None,
        "epoch_random": stream["epoch_random"],
        "loaders": stream["loaders"] if same_replicas else [],
        "fetched": here.batches,
    }
    counters = loop_position.saved_counters(loop)
    ended_early = here.phase == "before_batch" and not here.was_last_batch
    return stream | {"position": vars(here), "data": data, "counters": counters, "ended_early": ended_early}
