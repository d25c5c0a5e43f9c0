"""Counts how far one training dataloader has been read, and brings it there again.

In mid-epoch a loader with a `state_dict` gets its state, and any other begins the pass as before and is read past the
batches that are done. With other replicas or another batch size, the samples that are left are shared out again.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, IterableDataset

from lightning_tp_ckpt._base import generators
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._trainer.resume.data import sample_order
from lightning_tp_ckpt._trainer.resume.data.loader_state import LoaderState, follows_from_epoch
from lightning_tp_ckpt._trainer.resume.data.worker_state import LOST, WorkerStates
from lightning_tp_ckpt._trainer.resume.values import Differ, checksum, say


@dataclass
class SourceContext:
    """What the sources of one run share."""

    device: torch.device
    replica: int
    replicas: int
    differ: Differ
    reading: Callable[["DataSource"], contextlib.AbstractContextManager[None]]  # surrounds each read of a batch
    others_have_state: bool = False  # the module, a callback or the datamodule may restore a position itself
    datamodule_moved: bool = False  # its state changed while the saved epoch was read
    is_first_setup: bool = False  # workers that start now copy datasets that no epoch's hook has touched
    undoing_hooks: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


@dataclass
class Pass:
    """One iteration over a loader. A checkpoint holds exactly these fields, and release 0.2.0 refuses any other."""

    at_iter: Saved | None = None  # the generators. A shuffle draws from them at `iter`, or at the first batch
    at_first_batch: Saved | None = None
    reused_workers: bool = False
    order: sample_order.Order | None = None
    length: int | None = None  # when it began: some loaders count only the batches that they have left
    first_batch: int | None = None  # its checksum
    batches: int = 0
    samples: int = 0  # over all replicas
    exhausted: bool = False
    cycled: bool = False  # an earlier pass ended in this epoch
    resized: bool = False  # began with other replicas or another batch size


class DataSource:
    """Stands between Lightning's iterator and the user's loader, and counts what passes."""

    def __init__(self, loader: Any, context: SourceContext) -> None:
        self.loader, self._context = loader, context
        self.saved: Saved | None = None  # the next `iter` continues from here
        self.on_hold = False  # until the resumed epoch starts, `iter` leaves the loader alone
        self.epoch_length: int | None = None  # in a resumed epoch, where it is not the loader's
        self.built_length = sized_len(loader)
        self.current = Pass()
        self._samples_per_batch = (sample_order.batch_size_of(loader) or 0) * context.replicas
        self._is_stateful = isinstance(loader, Stateful)
        self._from_torchdata = any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)
        self._state = LoaderState(loader, context.device)
        self._bypassed = False  # a copy of the loader reads the rest of this epoch
        self._next_random: generators.State | None = None
        self._parts_at_iter: dict[int, tuple[int | None, object]] = {}
        self._restored: Saved | None = None  # between two epochs, until the next one begins
        self._may_be_spent = False  # the parts were given their states from the end of a pass
        self._workers: WorkerStates | None = None
        self._workers_are_early = False  # they were started before any epoch's hook
        carries_state = self._from_torchdata or getattr(loader, "persistent_workers", False)
        if isinstance(loader, DataLoader) and loader.num_workers and carries_state:
            self._workers = WorkerStates(loader, self._from_torchdata)

    def __len__(self) -> int:
        return len(self.loader) if self.epoch_length is None else self.epoch_length

    def __iter__(self) -> Iterator[object]:
        if self.on_hold:
            return iter(())
        if self.saved is not None:
            saved, self.saved = self.saved, None
            with generators.set_aside(self._context.device):
                return self._counted(self._continue(saved))
        if self._bypassed and self._from_torchdata:
            self.loader.load_state_dict({})  # drops the iterator that a save made
        self._bypassed, self._restored = False, None
        order = sample_order.order_of(self.loader, self._context.replicas)
        self.current = Pass(self._state.capture(), None, self._has_workers(), order, cycled=self.current.exhausted)
        self._parts_at_iter = self._state.state_dicts()
        self._workers_are_early = self._workers_are_early if self._has_workers() else self._context.is_first_setup
        with self._beginning():
            batches = iter(self.loader)
        self.current.length = sized_len(self.loader)
        if self._may_be_spent:
            batches, self._may_be_spent = self._unless_empty(batches), False
        return self._counted(batches)

    def _counted(self, batches: Iterator[object]) -> Iterator[object]:
        """Only the result holds the loader's iterator, so that its workers end when Lightning lets go of it."""
        return map(self._take, itertools.repeat(batches))

    def _unless_empty(self, batches: Iterator[object]) -> Iterator[object]:
        """Begins once more if a dataset or sampler took the state from the end of a pass to mean that pass."""
        yield from batches
        if not self.current.batches:
            yield from self._begin(None, self.current)

    @contextlib.contextmanager
    def _beginning(self, saved: Saved | None = None, idle: bool = False) -> Iterator[None]:
        """Surrounds a call that begins a pass. Workers that it starts are like those that `saved` had."""
        saved = saved if saved is not None and saved["replicas"] == self._context.replicas else {}
        with contextlib.ExitStack() as stack:
            if saved.get("workers_are_early") and getattr(self.loader, "num_workers", 0):
                self._workers_are_early = True
                stack.enter_context(self._context.undoing_hooks())
            if self._workers is not None:
                stack.enter_context(self._workers.beginning(workers := saved.get("workers"), idle))
                if workers and LOST in (*workers["at_start"], *workers["taken"]):
                    self._differs("has workers whose random draws could not be followed")
            yield

    def _take(self, batches: Iterator[object]) -> object:
        current = self.current
        if self._next_random is not None:
            generators.restore(self._next_random, self._context.device)
            self._next_random = None
        with self._context.reading(self):
            is_first = not current.batches and not current.resized
            if is_first:
                current.at_first_batch = self._state.capture()
            try:
                batch = next(batches)
            except StopIteration:
                current.exhausted = True
                raise
        if is_first and not self._is_stateful:
            current.first_batch = checksum(batch)
        if self._workers is not None and not self._bypassed:
            self._workers.took_batch()
        current.batches += 1
        current.samples += self._samples_per_batch
        return batch

    def record(self, mid_epoch: bool = True) -> Saved:
        if self._restored is not None:
            return self._restored | {"generators": self._state.own_states()}
        has_state, current = self._is_stateful and not self._bypassed, self.current
        is_over = current.exhausted or not mid_epoch
        is_complete = current.exhausted or (is_over and current.batches == current.length)
        workers_have_changed = self._workers is not None and self._workers.have_changed
        # Nobody can be asked for the state that a pass leaves behind if it is cut short, so it is read again.
        rereads = is_over and not is_complete and not has_state and (workers_have_changed or self._parts_at_iter)
        return {
            "loader": copy.deepcopy(self.loader.state_dict()) if has_state else None,
            "generators": self._state.own_states(),
            "parts": self._state.state_dicts() if is_complete else self._parts_at_iter,
            "has_workers": self._has_workers(),
            "workers": self._workers and self._workers.state(is_complete),
            "workers_are_early": self._workers_are_early,
            "rereads": bool(rereads) and not current.resized,
            "pass": dict(vars(current)),
            "dataset_length": sample_order.dataset_length_of(self.loader),
            "batch_size": sample_order.batch_size_of(self.loader),
            "replicas": self._context.replicas,
        }

    # Restoring

    def restore_between_epochs(self, saved: Saved) -> None:
        """Leaves the loader so that its next `iter` begins the epoch that the unbroken run began next."""
        same_replicas = saved["replicas"] == self._context.replicas
        has_state = self._is_stateful and saved["loader"] is not None
        with generators.set_aside(self._context.device):
            if has_state and same_replicas:
                self.loader.load_state_dict(saved["loader"])
                self.drop_saved_iterator(saved)
            elif saved["rereads"] and same_replicas and not self._context.datamodule_moved:
                self._read_past(saved, Pass(**saved["pass"]))
                self.epoch_length = None
            else:
                if saved["has_workers"]:
                    self._start_workers(saved)
                self._may_be_spent = self._load_parts(saved)
        if not same_replicas and (saved["parts"] or (has_state and saved["pass"]["order"] is None)):
            self._differs("does not get its saved state, which is for other replicas")
        dataset = getattr(self.loader, "dataset", None)
        if saved["has_workers"] and not has_state and isinstance(dataset, Stateful) and not follows_from_epoch(dataset):
            self._differs("cannot ask persistent workers for their dataset's state, as a StatefulDataLoader can")
        self._state.set_own_states(saved["generators"])
        self._restored = saved if same_replicas else None

    def drop_saved_iterator(self, saved: Saved | None = None) -> None:
        """Drops torchdata's first iterator after a load. It is the saved one, which has nothing left of its epoch."""
        if self._from_torchdata:
            with self._beginning(saved):
                self.loader.state_dict()  # makes that iterator, for the next `iter`
            vars(self.loader)["_initial_iter_for_state_dict"] = False

    def _start_workers(self, saved: Saved | None) -> None:
        """Starts persistent workers ahead of a pass, since starting them draws a seed and reusing them does not."""
        if not self._has_workers():
            with self._beginning(saved, idle=not self._from_torchdata):
                iter(self.loader)

    def _load_parts(self, saved: Saved) -> bool:
        """Loads the state dicts of the dataset and the samplers, if they still apply. Returns whether it loaded any."""
        context = self._context
        if saved["replicas"] != context.replicas or context.datamodule_moved:
            return False
        self._parts_at_iter = saved["parts"]
        return self._state.load_state_dicts(self._parts_at_iter, context.others_have_state)

    def _continue(self, saved: Saved) -> Iterator[object]:
        """Returns the rest of the saved pass: by the loader's own state, by sharing it out anew, or by reading."""
        self.current = past = Pass(**saved["pass"])
        same_replicas = saved["replicas"] == self._context.replicas
        resized = not same_replicas or saved["batch_size"] != sample_order.batch_size_of(self.loader) or past.resized
        has_state = self._is_stateful and saved["loader"] is not None and same_replicas
        if not getattr(self.loader, "in_order", True):
            self._differs("has in_order=False, so its batches come in another order")
        if past.exhausted:
            self.restore_between_epochs(saved)
            return iter(())
        if has_state and not (resized and past.order):
            self.loader.load_state_dict(saved["loader"])
            batches = self._begin(saved, past)
            if resized and self._samples_per_batch:
                past.resized = True
                self._set_batches_left(past.samples // self._samples_per_batch)
            elif not resized:
                self.epoch_length = self.built_length
        elif resized:
            batches = self._continue_resized(saved, past)
        else:
            batches = self._read_past(saved, past)
        if past.batches or has_state:
            self._state.set_own_states(saved["generators"])
        self._next_random = saved.get("next_random")
        return batches

    def _begin(self, saved: Saved | None, past: Pass) -> Iterator[object]:
        """Makes a new iterator that shuffles as the saved one did."""
        if past.reused_workers and not self._from_torchdata:
            self._start_workers(saved)
        self._state.restore(past.at_iter)
        with self._beginning(saved):
            batches = iter(self.loader)
        self._state.restore(past.at_first_batch)
        return batches

    def _read_past(self, saved: Saved, past: Pass) -> Iterator[object]:
        """Fast-forwards the loader past the batches that are done.

        If its first batch differs from the saved one, assumes that user code has restored the position, and skips
        nothing.
        """
        context, has_loaded = self._context, self._load_parts(saved)
        batches = self._begin(saved, past)
        if not past.batches:
            return self._unless_empty(batches) if has_loaded else batches
        head: list[object] = []
        if past.length == self.built_length:
            head = list(itertools.islice(batches, 1))
            if has_loaded and not (head and past.first_batch in (None, checksum(head[0]))):
                batches = self._begin(saved, past)  # a part took its state for the place to go on from, this once
                head = list(itertools.islice(batches, 1))
            is_same = bool(head) and past.first_batch in (None, checksum(head[0]))
            if is_same or past.reused_workers or (past.order is not None and not context.datamodule_moved):
                if not is_same:
                    self._differs("gives other values than before: its data or its workers' random draws differ")
                say(f"Reading past the {past.batches} batches that are done; a stateful dataloader avoids this")
                return _skipping(batches, past.batches - 1)
        if context.others_have_state:
            say("The training data does not begin as the epoch did, so it goes on from where your code has put it")
        else:
            self._differs("does not begin with the same batch as before, so no batches are skipped")
        self.epoch_length = past.length
        return itertools.chain(head, batches)

    def _continue_resized(self, saved: Saved, past: Pass) -> Iterator[object]:
        """Reads the samples that are left, if they are known. Otherwise skips as many samples as are done."""
        context, loader = self._context, self.loader
        past.resized = True
        self._load_parts(saved)
        if (indices := self._indices_left(saved, past)) is not None:
            rest = sample_order.limited_to(loader, indices)
            self._bypassed, self.epoch_length = True, past.batches + len(rest)
            return iter(rest)
        batches = self._begin(saved, past)
        if context.datamodule_moved:
            self._differs("is left where the datamodule puts it, with other replicas or another batch size")
            self._set_batches_left(0)
            return batches
        done, odd = past.batches, 1
        if past.samples and self._samples_per_batch:
            done, odd = divmod(past.samples, self._samples_per_batch)
        is_one_stream = isinstance(getattr(loader, "dataset", None), IterableDataset) and loader.num_workers < 2
        if past.batches and (odd or not is_one_stream or saved["replicas"] != context.replicas):
            self._differs(
                f"cannot be shared out for other replicas or another batch size: it skips {done} batches, and this "
                "epoch may repeat or miss samples"
            )
        self._set_batches_left(done)
        return _skipping(batches, done)

    def _indices_left(self, saved: Saved, past: Pass) -> list[int] | None:
        """Lists this replica's share of the samples that the epoch has yet to see, if the sampler allows that."""
        context, loader = self._context, self.loader
        sampler, length = sample_order.sampler_of(loader), sample_order.dataset_length_of(loader)
        if sampler is None or length is None or length != saved["dataset_length"] or saved["batch_size"] is None:
            return None
        self._state.restore(past.at_iter if loader.num_workers else past.at_first_batch or past.at_iter)
        if loader.num_workers and not past.reused_workers:  # the iterator seeds its workers, then starts the sampler
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        if past.order is not None and sample_order.order_of(loader, context.replicas) is not None:
            generator = getattr(sampler, "generator", None) or loader.generator
            left = sample_order.listed(past.order, length, generator)[past.samples :]
            return sample_order.share_of(left, context.replica, context.replicas, getattr(sampler, "drop_last", False))
        if saved["replicas"] == context.replicas and not context.datamodule_moved:
            return list(itertools.islice(sampler, past.samples // context.replicas, None))
        return None

    def _set_batches_left(self, skipped: int) -> None:
        if self.built_length is not None:
            self.epoch_length = self.current.batches + max(0, self.built_length - skipped)

    def _differs(self, how: str) -> None:
        self._context.differ(f"the training data's {type(self.loader).__name__} {how}")

    def _has_workers(self) -> bool:
        loader = self.loader
        return isinstance(loader, DataLoader) and loader.persistent_workers and loader._iterator is not None


def _skipping(batches: Iterator[object], count: int) -> Iterator[object]:
    next(itertools.islice(batches, count, count), None)
    return batches
