"""What makes a resumed run the run that was never interrupted: random streams, and the place in the data."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._lightning import patches, training_data
from lightning_tp_ckpt._parallel import randomness
from lightning_tp_ckpt._parallel.mesh import DATA, PIPELINE, TENSOR, position, sizes_of


def stream_number(mesh: DeviceMesh) -> int:
    """Each replica of each pipeline stage has a random stream, which its tensor-parallel ranks share."""
    return position(mesh, PIPELINE) * sizes_of(mesh)[DATA] + position(mesh, DATA)


class ResumeState:
    def __init__(self, trainer: pl.Trainer, mesh: DeviceMesh) -> None:
        self._trainer, self._mesh = trainer, mesh
        self._device = trainer.strategy.root_device
        self._data = training_data.TrainingData(trainer)
        # Making an iterator draws from the global generator, and so does its first batch, to shuffle.
        self._at_iter: randomness.State | None = None
        self._at_first_batch: randomness.State | None = None
        self._before_validation: randomness.State | None = None
        self._before_prefetch: list[Any] | None = None
        self._looks_ahead = False
        self._resumed: dict[str, Any] | None = None
        self._at_end: dict[str, Any] | None = None

    def watch(self, stack: contextlib.ExitStack) -> None:
        loop = self._trainer.fit_loop
        stack.enter_context(patches.wrapped(loop, "setup_data", self._setup_data))
        stack.enter_context(patches.wrapped(loop.epoch_loop, "on_run_start", self._start_epoch))
        for name in ("run", "increment_progress_to_evaluation_end"):
            stack.enter_context(patches.wrapped(loop.epoch_loop.val_loop, name, self._validate))
        stack.enter_context(self._data.wrap_fetch(self._fetch))

    def record(self) -> dict[str, Any] | None:
        """This stream's state, from the first of the ranks that share it."""
        if position(self._mesh, TENSOR):
            return None
        if self._resumed is not None:  # no step has been taken since
            return self._resumed
        if self._at_end is not None:
            return self._at_end
        progress: Any = self._trainer.fit_loop.epoch_loop.batch_progress
        mid_epoch = 0 < progress.current.ready < self._trainer.num_training_batches and not progress.is_last_batch
        mid_epoch |= progress.current.processed < progress.current.ready  # saved as an exception ends a step
        return {
            "random": self._before_validation or randomness.capture(self._device),
            "epoch_random": (self._at_iter, self._at_first_batch) if mid_epoch else None,
            "loaders": self._before_prefetch if mid_epoch and self._before_prefetch else self._data.states(),
        }

    def resume(self, checkpoint: dict[str, Any], restore: Callable[[], None]) -> None:
        """Surrounds Lightning's `restore`, which would give every replica rank 0's place in the data."""
        ours, loop = metadata.metadata_of(checkpoint), checkpoint.get("loops", {}).get("fit_loop")
        if loop is None or not ours.get("streams"):
            if "global_step" not in checkpoint:
                self._say("The checkpoint has no loop state: its optimizer is restored, and training starts at step 0")
            restore()
            return
        self._resumed = self._own_stream(ours["streams"], ours["mesh"])
        loop["state_dict"].pop("combined_loader", None)
        starts_afresh = _straighten(loop, mid_epoch=self._resumed["epoch_random"] is not None)
        restore()
        if starts_afresh:
            training_data.forget_restart(self._trainer.fit_loop, inner_loops=True)

    def _own_stream(self, streams: list[dict[str, Any]], saved: dict[str, int]) -> dict[str, Any]:
        now, number = sizes_of(self._mesh), stream_number(self._mesh)
        same_replicas = saved[DATA] == now[DATA]
        if saved != now:
            lost = "the exact random draws" + ("" if same_replicas else " and the dataloaders' own state")
            self._say(f"The checkpoint was saved on the layout {saved}, not {now}: {lost} could not be restored")
        if same_replicas and saved.get(PIPELINE) == now.get(PIPELINE):
            return streams[number]
        stream = streams[position(self._mesh, DATA) if same_replicas else 0]

        def branched(state: randomness.State) -> randomness.State:
            with randomness.set_aside(self._device):
                randomness.restore(state, self._device)
                randomness.branch(number, self._device)
                return randomness.capture(self._device)

        return {
            "random": branched(stream["random"]),
            "epoch_random": stream["epoch_random"] and tuple(s and branched(s) for s in stream["epoch_random"]),
            "loaders": stream["loaders"] if same_replicas else [],
        }

    def on_train_start(self) -> None:
        if self._resumed is not None:
            self._return_to(self._resumed["random"])

    def on_train_end(self) -> None:
        """Teardown resets the loaders, and a checkpoint may be saved after it."""
        self._at_end = copy.deepcopy(self.record())

    def on_dataloader(self) -> None:
        if self._trainer.training:
            self._at_iter = randomness.capture(self._device)

    def _return_to(self, state: randomness.State | None) -> None:
        if state is not None:
            randomness.restore(state, self._device)

    def _say(self, line: str) -> None:
        if self._trainer.is_global_zero:
            log.info(line)

    def _setup_data(self, setup: Callable[[], None]) -> None:
        # Whether loaders are rebuilt after a resume depends on where it began, so rebuilding must draw nothing.
        with randomness.set_aside(self._device) if self._data.is_set_up else contextlib.nullcontext():
            setup()

    def _validate(self, run: Callable[[], Any]) -> Any:
        """Lightning skips a validation that was due when the checkpoint was saved, so its draws must not count."""
        try:
            with randomness.set_aside(self._device) as self._before_validation:
                return run()
        finally:
            self._before_validation = None

    def _fetch(self, before_fetch: Callable[[], None]) -> None:
        if self._looks_ahead:
            self._before_prefetch = copy.deepcopy(self._data.states())
        before_fetch()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        # Without a length, Lightning reads one batch ahead, and a loader's own state is that batch too far on.
        self._looks_ahead, self._before_prefetch = False, None
        before, iterator = randomness.capture(self._device), self._data.iterator
        resumed, self._resumed = self._resumed, None
        if resumed is not None and resumed["epoch_random"] is not None:
            self._continue_epoch(resumed, fetcher)
            start(fetcher)
            training_data.forget_restart(self._trainer.fit_loop)  # or plateau schedulers would miss this epoch
        else:
            if resumed is not None:
                self._load_finished(resumed["loaders"])
            start(fetcher)
            begins = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready == 0
            if resumed is not None and begins and self._data.iterator is iterator and self._trainer.global_step:
                iter(fetcher)  # Lightning made the last one before the generators and the sampler's epoch were set
            if self._data.iterator is not iterator:
                self._at_iter = before
            self._at_first_batch = randomness.capture(self._device)
        self._looks_ahead = fetcher.length is None and hasattr(fetcher, "batches")

    def _load_finished(self, states: list[Any]) -> None:
        with randomness.set_aside(self._device):
            self._data.load_states(states)
            for loader in self._data.loaders if states else ():
                if any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__):
                    iter(loader)  # its next iterator is the saved one, which has nothing left

    def _continue_epoch(self, resumed: dict[str, Any], fetcher: Any) -> None:
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._at_iter, self._at_first_batch = resumed["epoch_random"]
        with randomness.set_aside(self._device):
            self._data.load_states(resumed["loaders"])
            self._return_to(self._at_iter)
            iter(fetcher)
            self._return_to(self._at_first_batch)
            if not resumed["loaders"]:
                self._say(
                    f"Reading past the {done} batches that this epoch has done; a stateful dataloader avoids this"
                )
                for _ in range(done):
                    next(fetcher, None)
                fetcher.fetched = max(0, fetcher.fetched - done)  # Lightning adds them itself


def _straighten(loop: dict[str, Any], mid_epoch: bool) -> bool:
    """Sets the saved counters to what an unbroken run has at its next batch. Tells whether that begins an epoch.

    Lightning infers from them where the checkpoint was saved, and in some cases repeats a batch or skips a shuffle.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if mid_epoch:  # a run that max_steps has stopped counts its last epoch as done
        for counts in epochs.values():
            counts["processed"] = counts["completed"] = counts["started"] - 1
        return False
    at_batch_end = batches["total"]["completed"] < batches["total"]["processed"]
    if not at_batch_end and epochs["total"]["processed"] < epochs["total"]["started"]:
        return False  # the epoch's closing hooks have yet to run, or its first batch
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] += at_batch_end
    for counts in epochs.values():
        counts.update(dict.fromkeys(counts, counts["started"]))
    batches["total"].update(dict.fromkeys(batches["total"], batches["total"]["processed"]))
    return True
