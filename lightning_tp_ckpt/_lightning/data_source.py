"""One training dataloader: how far it has been read, and how to get there again."""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from isal.isal_zlib import crc32
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, IterableDataset

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._base.trees import tensors_in
from lightning_tp_ckpt._lightning import sample_order
from lightning_tp_ckpt._lightning.loader_generators import Generators, LoaderGenerators
from lightning_tp_ckpt._parallel import randomness

Saved = dict[str, Any]
"""A part of a checkpoint: plain data that `weights_only=True` accepts, and the user's own state dicts."""


@dataclass
class Context:
    """What the sources of one run share."""

    device: torch.device
    replica: int
    replicas: int
    reading_ahead: Callable[["DataSource"], contextlib.AbstractContextManager[None]]
    differences: list[str] = field(default_factory=list)  # from the unbroken run, for one warning
    others_have_state: bool = False  # the module, a callback or the datamodule may restore a position itself
    datamodule_moved: bool = False  # its state changed while the saved epoch was read


@dataclass
class Pass:
    """One iteration over a loader. Shuffling draws from the generators at `iter`, or at the first batch."""

    at_iter: Generators | None = None
    at_first_batch: Generators | None = None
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
    """Stands between Lightning's iterator and the user's loader."""

    def __init__(self, loader: Iterable[object], context: Context) -> None:
        self.loader, self._context = loader, context
        self.saved: Saved | None = None  # the next `iter` continues from here
        self.on_hold = False  # until the resumed epoch starts, `iter` leaves the loader alone
        self.epoch_length: int | None = None  # in a resumed epoch, where it is not the loader's
        self.built_length = sized_len(loader)
        self.current = Pass()
        self._samples_per_batch = (sample_order.batch_size_of(loader) or 0) * context.replicas
        self._stateful = loader if isinstance(loader, _Stateful) else None
        self._from_torchdata = any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)
        self._generators = LoaderGenerators(loader, context.device)
        self._bypassed = False  # a copy of the loader reads the rest of this epoch
        self._next_random: randomness.State | None = None

    def __len__(self) -> int:
        return len(self.loader) if self.epoch_length is None else self.epoch_length  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[object]:
        if self.on_hold:
            return iter(())
        if self.saved is not None:
            saved, self.saved = self.saved, None
            with randomness.set_aside(self._context.device):
                return _Batches(self, self._continue(saved))
        if self._bypassed and self._from_torchdata:
            self.loader.load_state_dict({})  # type: ignore[attr-defined]  # drops the iterator that a save made
        self._bypassed = False
        order = sample_order.order_of(self.loader, self._context.replicas)
        self.current = Pass(self._generators.capture(), None, self._has_workers(), order, cycled=self.current.exhausted)
        batches = iter(self.loader)
        self.current.length = sized_len(self.loader)
        return _Batches(self, batches)

    def take(self, batches: Iterator[object]) -> object:
        """The next batch, counted."""
        current = self.current
        if self._next_random is not None:
            randomness.restore(self._next_random, self._context.device)
            self._next_random = None
        with self._context.reading_ahead(self):
            is_first = not current.batches and not current.resized
            if is_first:
                current.at_first_batch = self._generators.capture()
            try:
                batch = next(batches)
            except StopIteration:
                current.exhausted = True
                raise
        if is_first and self._stateful is None:
            current.first_batch = checksum(batch)
        current.batches += 1
        current.samples += self._samples_per_batch
        return batch

    def state(self) -> Saved:
        stateful = None if self._bypassed else self._stateful
        return {
            "loader": None if stateful is None else copy.deepcopy(stateful.state_dict()),
            "generators": self._generators.own_states(),
            "has_workers": self._has_workers(),
            "pass": dict(vars(self.current)),
            "dataset_length": sample_order.dataset_length_of(self.loader),
            "batch_size": sample_order.batch_size_of(self.loader),
            "replicas": self._context.replicas,
        }

    def restore_between_epochs(self, saved: Saved) -> None:
        """Leaves the loader so that its next `iter` begins the epoch that the unbroken run began next."""
        same_replicas = saved["replicas"] == self._context.replicas
        has_state = self._stateful is not None and saved["loader"] is not None
        with randomness.set_aside(self._context.device):
            if has_state and same_replicas:
                self.loader.load_state_dict(saved["loader"])  # type: ignore[attr-defined]
                self.drop_saved_iterator()
            elif saved["has_workers"]:
                iter(self.loader)
        if has_state and not same_replicas and saved["pass"]["order"] is None:
            self._differs("does not get its saved state, which is for other replicas")
        self._generators.set_own_states(saved["generators"])

    def drop_saved_iterator(self) -> None:
        """torchdata's first iterator after a load is the saved one, which at an epoch's end has nothing left."""
        if self._from_torchdata:
            self.loader.state_dict()  # type: ignore[attr-defined]  # makes that iterator, for the next `iter` to return
            vars(self.loader)["_initial_iter_for_state_dict"] = False

    def _continue(self, saved: Saved) -> Iterator[object]:
        self.current = past = Pass(**saved["pass"])
        same_replicas = saved["replicas"] == self._context.replicas
        resized = not same_replicas or saved["batch_size"] != sample_order.batch_size_of(self.loader) or past.resized
        has_state = self._stateful is not None and saved["loader"] is not None and same_replicas
        if past.exhausted:
            self.restore_between_epochs(saved)
            return iter(())
        if has_state and not (resized and past.order):
            self.loader.load_state_dict(saved["loader"])  # type: ignore[attr-defined]
            batches = self._begin(past)
            if resized and self._samples_per_batch:
                past.resized = True
                self._set_batches_left(past.samples // self._samples_per_batch)
            elif not resized:
                self.epoch_length = self.built_length
        elif resized:
            batches = self._continue_resized(saved, past)
        else:
            batches = self._read_past(past)
        if past.batches or has_state:
            self._generators.set_own_states(saved["generators"])
        self._next_random = saved.get("next_random")
        return batches

    def _begin(self, past: Pass) -> Iterator[object]:
        """A new iterator that shuffles as the saved one did."""
        if past.reused_workers and not self._has_workers() and not self._from_torchdata:
            iter(self.loader)  # starting the workers draws a seed, which reusing them does not
        self._generators.restore(past.at_iter)
        batches = iter(self.loader)
        self._generators.restore(past.at_first_batch)
        return batches

    def _read_past(self, past: Pass) -> Iterator[object]:
        """Skips the batches that are done, unless the loader no longer begins with them: then its owner has."""
        batches, context = self._begin(past), self._context
        if not past.batches:
            return batches
        head: list[object] = []
        if past.length == self.built_length:
            head = list(itertools.islice(batches, 1))
            is_same = bool(head) and past.first_batch in (None, checksum(head[0]))
            if is_same or past.reused_workers or (past.order is not None and not context.datamodule_moved):
                if not is_same:
                    self._differs("gives other values than before: its data or its workers' random draws differ")
                _say(f"Reading past the {past.batches} batches that are done; a stateful dataloader avoids this")
                return _skipping(batches, past.batches - 1)
        if context.others_have_state:
            _say("The training data does not begin as the epoch did, so it goes on from where your code has put it")
        else:
            self._differs("does not begin with the same batch as before, so no batches are skipped")
        self.epoch_length = past.length
        return itertools.chain(head, batches)

    def _continue_resized(self, saved: Saved, past: Pass) -> Iterator[object]:
        context, loader = self._context, self.loader
        past.resized = True
        if (indices := self._indices_left(saved, past)) is not None:
            assert isinstance(loader, DataLoader)
            rest = sample_order.limited_to(loader, indices)
            self._bypassed, self.epoch_length = True, past.batches + len(rest)
            return iter(rest)
        batches = self._begin(past)
        if context.datamodule_moved:
            self._differs("is left where the datamodule puts it, with other replicas or another batch size")
            self._set_batches_left(0)
            return batches
        done, odd = past.batches, 1
        if past.samples and self._samples_per_batch:
            done, odd = divmod(past.samples, self._samples_per_batch)
        is_one_stream = isinstance(getattr(loader, "dataset", None), IterableDataset) and loader.num_workers < 2  # type: ignore[attr-defined]
        if past.batches and (odd or not is_one_stream or saved["replicas"] != context.replicas):
            self._differs(
                f"cannot be shared out for other replicas or another batch size: it skips {done} batches, and this "
                "epoch may repeat or miss samples"
            )
        self._set_batches_left(done)
        return _skipping(batches, done)

    def _indices_left(self, saved: Saved, past: Pass) -> list[int] | None:
        """This replica's share of the samples that the epoch has yet to see, if the sampler lets that be known."""
        context, loader = self._context, self.loader
        sampler, length = sample_order.sampler_of(loader), sample_order.dataset_length_of(loader)
        if sampler is None or length is None or length != saved["dataset_length"] or saved["batch_size"] is None:
            return None
        assert isinstance(loader, DataLoader)
        self._generators.restore(past.at_iter if loader.num_workers else past.at_first_batch or past.at_iter)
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
        self._context.differences.append(f"the training data's {type(self.loader).__name__} {how}")

    def _has_workers(self) -> bool:
        loader = self.loader
        return isinstance(loader, DataLoader) and loader.persistent_workers and loader._iterator is not None


class _Batches:
    """Holds the loader's iterator in the source's place, so that its workers end when Lightning lets go of it."""

    def __init__(self, source: DataSource, batches: Iterator[object]) -> None:
        self._source, self._batches = source, batches

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> object:
        return self._source.take(self._batches)


def checksum(value: object) -> int | None:
    """Of the tensors in a batch, or of the whole if it has none. None if that cannot be had."""
    try:
        parts = [byte_view(tensor.detach().cpu().contiguous()) for _, tensor in tensors_in(value)]
        return crc32(b"".join(parts) if parts else pickle.dumps(value))
    except Exception:
        return None


@rank_zero_only
def _say(line: str) -> None:
    log.info(line)


def _skipping(batches: Iterator[object], count: int) -> Iterator[object]:
    for _ in range(count):
        next(batches, None)
    return batches
