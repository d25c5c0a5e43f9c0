"""Records and restores the fit loop's dataloaders, its datamodule and its place in them."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from torch.distributed.checkpoint.stateful import Stateful

from lightning_tp_ckpt._base import generators
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._parallel.dims import Peers
from lightning_tp_ckpt._trainer.compat.data import FitLoaders
from lightning_tp_ckpt._trainer.compat.patches import is_overridden, replaced
from lightning_tp_ckpt._trainer.resume.data.source import DataSource, SourceContext
from lightning_tp_ckpt._trainer.resume.data.validation import ValidationData
from lightning_tp_ckpt._trainer.resume.position import Position
from lightning_tp_ckpt._trainer.resume.values import Differ, checksum, is_same


class TrainingData:
    """Has Lightning read each loader through a `DataSource`, while the user still sees the loaders themselves.

    A restore takes effect in two later steps: `set_up` builds the loaders as in the saved epoch, and `start_epoch`
    brings them to the saved batch.
    """

    def __init__(self, trainer: pl.Trainer, readers: Peers, differ: Differ) -> None:
        self._trainer: Any = trainer
        self._device, self.fit = trainer.strategy.root_device, FitLoaders(trainer)
        self.context = SourceContext(self._device, readers.index, readers.size, differ, self._reading)
        self.validation = ValidationData(trainer, self._device)
        self._sources: list[DataSource] = []
        self._at_setup: generators.State | None = None
        self._datamodule_at_start: object = None
        # When Lightning has read a batch ahead, the states from before that read are the ones to save.
        self._before_read: dict[DataSource, Saved] = {}
        self._changed_by_read: dict[DataSource, Saved] = {}
        self._to_build: Saved | None = None  # the restored record, until the loaders are built from it
        self._to_continue: Saved | None = None  # the same until the first batch, if it is from the middle of an epoch
        self._must_rebuild = self._has_other_length = False

    @property
    def is_set_up(self) -> bool:
        return bool(self._sources) and self.fit.are_built()

    @property
    def loaders(self) -> list[object]:
        return [source.loader for source in self._sources]

    def record(self, at: Position) -> Saved:
        if self._to_continue is not None and "sources" in self._to_continue:
            return self._to_continue
        ahead, place = len(self.fit.batches_ahead()) if at.mid_epoch else 0, self.fit.place()
        datamodule = self._datamodule_state()
        if ahead and isinstance(datamodule, dict):
            for changed in reversed(self._changed_by_read.values()):
                datamodule |= changed
        return place | {
            "mid_epoch": at.mid_epoch,
            "sources": [(ahead and self._before_read.get(s)) or s.record(at.mid_epoch) for s in self._sources],
            "fetched": place["fetched"] - ahead,
            "at_setup": self._at_setup,
            "validation": self.validation.states,
            "validation_workers_drew": self.validation.workers_have_drawn,
            "datamodule": datamodule,
            "datamodule_moved": datamodule is not None and not is_same(datamodule, self._datamodule_at_start),
        }

    def next_batch(self) -> int | None:
        """Returns a checksum of the batch that Lightning has read ahead. A resume checks that it reads the same."""
        return next(map(checksum, self.fit.batches_ahead()), None)

    def restore(self, saved: Saved) -> None:
        self._to_build, self._to_continue, self._must_rebuild = saved, saved if saved["mid_epoch"] else None, True
        self.validation.states, self.validation.are_due = saved["validation"], True
        if saved["validation_workers_drew"]:
            self.context.differ(
                "a validation loader's persistent workers draw other random numbers, so its results may differ"
            )

    def restore_datamodule(self, saved: Saved, checkpoint: Saved) -> None:
        """Gives the datamodule this replica's state, since Lightning gave it rank 0's. Notes who else has a state."""
        trainer = self._trainer
        restored = checkpoint.get(type(trainer.datamodule).__qualname__)
        if restored and saved["datamodule"] and not is_same(saved["datamodule"], restored):
            trainer.datamodule.load_state_dict(copy.deepcopy(saved["datamodule"]))
        callbacks = [c for c in trainer.callbacks if not type(c).__module__.startswith("lightning.")]
        self.context.datamodule_moved = bool(restored and saved["datamodule_moved"])
        self.context.others_have_state = (
            bool(restored)
            or is_overridden("on_load_checkpoint", trainer.lightning_module)
            or any(is_overridden("load_state_dict", callback) for callback in callbacks)
        )

    def set_up(self, setup: Callable[[], None]) -> None:
        """Surrounds Lightning's `setup_data`, which builds the loaders if that is due, and makes an iterator.

        `estimated_stepping_batches` calls it before the loop is restored. Those loaders are built again later.
        """
        trainer, saved, is_early = self._trainer, self._to_build, self.fit.is_restoring()
        if self._must_rebuild and not is_early and self.fit.are_built():
            self.fit.discard()
        if not self.fit.are_due():
            return
        with contextlib.ExitStack() as stack:
            if self.is_set_up or saved is not None:  # only a new run's first loaders leave a trace in the generators
                stack.enter_context(generators.set_aside(self._device))
            if saved is not None and saved["at_setup"]:
                generators.restore(saved["at_setup"], self._device)
                if trainer.reload_dataloaders_every_n_epochs and math.isfinite(epoch := saved["built_in_epoch"]):
                    stack.enter_context(replaced(trainer.fit_loop.epoch_progress.current, "completed", epoch))
            self._at_setup = generators.capture(self._device)
            self.context.is_first_setup = not trainer.current_epoch
            stack.callback(setattr, self.context, "is_first_setup", False)
            with self.fit.building(lambda loaders: self._make_sources(loaders, is_early or saved is not None)):
                setup()
            if saved is not None and self.is_set_up and not trainer.num_training_batches and saved["batches"]:
                self.fit.set_length(saved["batches"], just_built=True)  # it restores itself, and has no batch left
                self._has_other_length = True
        self._must_rebuild, self._to_build = is_early, saved if is_early else None

    def _make_sources(self, loaders: list[object], on_hold: bool) -> list[DataSource]:
        self._sources = [DataSource(loader, self.context) for loader in loaders]
        self._datamodule_at_start = self._datamodule_state()
        self._before_read, self._changed_by_read = {}, {}
        if self._to_build is not None:
            self._hand_out(self._to_build)
        for source in self._sources:
            source.on_hold = on_hold
        return self._sources

    def _hand_out(self, saved: Saved) -> None:
        if "sources" not in saved:
            if not saved["mid_epoch"] and saved["loaders"]:
                with generators.set_aside(self._device):
                    for source in self._load_state_dicts(saved["loaders"]):
                        source.drop_saved_iterator()
        elif len(saved["sources"]) != len(self._sources):
            counts = f"{len(saved['sources'])} training dataloaders were saved, not {len(self._sources)}"
            self.context.differ(f"{counts}, so all start afresh")
        else:
            for source, state in zip(self._sources, saved["sources"], strict=True):
                if saved["mid_epoch"]:
                    source.saved = state
                else:
                    source.restore_between_epochs(state)

    def start_epoch(self, start: Callable[[], None]) -> None:
        """Surrounds Lightning's start of an epoch, which makes a new iterator unless it takes the last one for new."""
        saved, was_on_hold = self._to_continue, any(source.on_hold for source in self._sources)
        for source in self._sources:
            source.on_hold, source.epoch_length = False, None
        iterate = functools.partial(self.fit.start_epoch, start, self._sources, must_iterate=was_on_hold)
        if saved is not None:
            with generators.set_aside(self._device):
                if "sources" in saved:
                    iterate()
                else:
                    self._replay(saved, iterate)
                self._continue_epoch(saved)
            return
        if self._trainer.current_epoch:
            self._datamodule_at_start = self._datamodule_state()
        iterate()
        for source in self._sources:
            source.current.cycled = False
        if self._has_other_length:
            self.fit.measure(self._sources)
            self._has_other_length = False

    def _continue_epoch(self, saved: Saved) -> None:
        self.fit.set_place(saved["fetched"], [source.current.cycled for source in self._sources])
        is_resized = any(source.current.resized for source in self._sources)
        if self.fit.batches_ahead() and not is_resized and saved.get("next_batch") not in (None, self.next_batch()):
            self.context.differ(
                "the training data goes on with another batch than before, as when a shuffle buffer shares a global "
                "random generator with the model: give it a generator of its own"
            )
        if self.context.datamodule_moved:
            self._datamodule_at_start = None
        if any(source.epoch_length not in (None, source.built_length) for source in self._sources):
            self.fit.measure(self._sources)
            self._has_other_length = True

    def _replay(self, saved: Saved, iterate: Callable[[], None]) -> None:
        """Continues from a record without `sources`, which describes all loaders together and cannot be split."""
        at_iter, at_first_batch = saved["epoch_random"]
        generators.restore(at_iter or generators.capture(self._device), self._device)
        self._load_state_dicts(saved["loaders"])
        iterate()
        if saved["loaders"]:
            for source in self._sources:
                source.current.order = None  # it has not counted the samples that are done
        else:
            generators.restore(at_first_batch or generators.capture(self._device), self._device)
            self.fit.skip(saved["fetched"])

    def _load_state_dicts(self, states: list[Saved]) -> list[DataSource]:
        stateful = [source for source in self._sources if states and isinstance(source.loader, Stateful)]
        for source, state in zip(stateful, states, strict=True):
            source.loader.load_state_dict(state)
        return stateful

    def before_batch(self) -> None:
        self._to_continue = None

    def _datamodule_state(self) -> object:
        datamodule = self._trainer.datamodule
        return copy.deepcopy(datamodule.state_dict()) or None if datamodule is not None else None

    @contextlib.contextmanager
    def _reading(self, source: DataSource) -> Iterator[None]:
        """Surrounds each read of a batch. If Lightning reads ahead, notes the states from before the read."""
        if not self.fit.reads_ahead():
            yield
            return
        self._before_read[source] = source.record() | {"next_random": generators.capture(self._device)}
        before = self._datamodule_state()
        yield
        if isinstance(before, dict) and isinstance(after := self._datamodule_state(), dict):
            self._changed_by_read[source] = {k: v for k, v in before.items() if not is_same(v, after.get(k))}
