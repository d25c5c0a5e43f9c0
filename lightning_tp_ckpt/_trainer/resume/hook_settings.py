"""The attributes that hooks set at the start or end of an epoch, such as a temperature or a dataset's epoch.

Lightning saves none of them, and a resume does not run those hooks again, since others among them change state that
is saved. So the attributes are found by comparing before and after the hooks, and are put into the checkpoint.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

import lightning.pytorch as pl
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.generators import Generator
from lightning_tp_ckpt._base.state import SCALARS
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._trainer.resume.attributes import (
    LAYERS,
    MAX_DEPTH,
    Attributes,
    Path,
    is_member_name,
    mark,
    members,
)
from lightning_tp_ckpt._trainer.resume.data.loader_state import EPOCH_NAMES, set_epoch
from lightning_tp_ckpt._trainer.resume.position import Position
from lightning_tp_ckpt._trainer.resume.values import Differ, is_data, packed, unpacked

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_ABSENT = object()


class HookSettings:
    def __init__(self, trainer: pl.Trainer, attributes: Attributes, differ: Differ) -> None:
        self._device, self._attributes, self._differ = trainer.strategy.root_device, attributes, differ
        self.covered: set[Path] = set()  # those that the last record restores or names
        self._assigned: dict[Path, object] = {}  # as the hooks left them
        self._at_epoch_start: set[Path] = set()
        self._times: set[Path] = set()  # readings of a clock
        self._layers: set[Path] = set()  # a hook may put a plain tensor there, as pruning does. A new model has a layer
        self._replaced: dict[Path, object] = {}  # what a resume found on datasets and samplers
        self._compare: Callable[[], None] = lambda: None  # notes what the hooks that are running have set so far

    @contextlib.contextmanager
    def following(self, is_start: bool) -> Iterator[None]:
        """Surrounds the hooks at the start or the end of an epoch."""
        if not self._attributes.has_hook(*_HOOKS):
            yield
            return
        before, clocks = dict(self._attributes.walk()), [clock() for clock in _CLOCKS]
        first_paths = {id(value): path for path, value in reversed(before.items()) if type(value) not in SCALARS}
        owners = {path: before[path] for path in first_paths.values()}
        self._layers.update(path for path, value in before.items() if isinstance(value, LAYERS))
        # The data's attributes also count if a hook changes them in place.
        marks = {path: mark(value) for path, value in before.items() if _feeds_data(path, before.get(path[:-1]))}

        def compare() -> None:
            for path, value in self._attributes.walk():
                if path[:-1] not in owners or isinstance(value, LAYERS) or path in self._layers:
                    continue  # a new object counts as one attribute
                if _unchanged(value, before.get(path, _ABSENT)) and (path not in marks or marks[path] == mark(value)):
                    continue
                if path in marks and isinstance(value, Generator) and type(before[path]) is type(value):
                    continue  # the loader's state has it
                if is_member_name(owners[path[:-1]], path[-1]):
                    self._assigned[path] = value
                    spans = zip(clocks, _CLOCKS, strict=True)
                    is_time = type(value) is float and any(then <= value <= clock() for then, clock in spans)
                    (self._times.add if is_time else self._times.discard)(path)
                    (self._at_epoch_start.add if is_start else self._at_epoch_start.discard)(path)

        self._compare = compare
        yield
        compare()
        self._compare = lambda: None

    def record(self, at: Position) -> Saved:
        """Lists the `values`, the names of those that are `lost`, and of those that may differ by rank at no harm."""
        self._compare()
        values, lost, spoilt = [], [], set()
        for path, left in self._assigned.items():
            owner = self._attributes.owner(path)
            value = left if path[-1] == "training" else members(owner).get(path[-1], left)  # a validation sets it too
            if _feeds_data(path, owner) and not _unchanged(value, left):
                continue  # reading the data changes it too, and the data is brought to its place in its own way
            if is_data(value):
                values.append((path, *packed(value)))
                continue
            if _feeds_data(path, owner) and not isinstance(owner, pl.LightningDataModule):
                spoilt.add(path[:-1])  # its other values may describe this one, as a shard's number does the shard
            epochs = [(*path[:-1], name) for name in EPOCH_NAMES]
            if not any(_is_epoch(epoch, owner) and epoch in self._assigned for epoch in epochs):  # which may remake it
                lost.append(path)
        values = [entry for entry in values if entry[0][:-1] not in spoilt or entry[0][-1] in EPOCH_NAMES]
        self.covered.clear()
        self.covered.update(lost, (path for path, *_ in values))
        harmless = self._times | (set() if at.mid_epoch else self._at_epoch_start)
        return {
            "values": values,
            "lost": [".".join(path) for path in lost],
            "harmless": sorted(".".join(path) for path in harmless),
            "times": sorted(self._times),
            "at_epoch_start": sorted(self._at_epoch_start),
        }

    def restore(self, saved: Saved) -> None:
        for path, value, _ in saved["values"]:
            if type(path) is not tuple or len(path) < 2 or not all(type(name) is str for name in path):
                raise _refusal(repr(path))
            if not is_data(value):
                raise _refusal(".".join(path))
            self._checked_owner(path)
        if self._attributes.has_hook(*_HOOKS):
            self._assigned = {path: unpacked(value, on_gpu, self._device) for path, value, on_gpu in saved["values"]}
            self._times, self._at_epoch_start = set(saved["times"]), set(saved["at_epoch_start"])
            self.apply(has_started=False)  # `train_dataloader` may read them
        elif names := [".".join(path) for path, *_ in saved["values"]]:
            self._differ(f"an epoch's hook had set {format_list(names)}, and this run has no such hook")
        if saved["lost"]:
            self._differ(f"an epoch's hook had set {format_list(saved['lost'])}, which could not be saved")

    def apply(self, has_started: bool = True) -> None:
        """Sets the attributes. The Trainer's own wait until training has started: `on_train_start` may check them."""
        for path, value in sorted(self._assigned.items(), key=lambda entry: entry[0][-1] not in EPOCH_NAMES):
            if (owner := self._checked_owner(path)) is not None and (has_started or path[0] != "trainer"):
                if _feeds_data(path, owner):
                    self._replaced.setdefault(path, members(owner).get(path[-1], _ABSENT))
                _assign(owner, path, value)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Takes the settings off the datasets for a while, to start workers like those that began before any hook."""
        owners = {path: self._attributes.owner(path) for path in self._replaced}
        owners = {path: owner for path, owner in owners.items() if owner is not None and not isinstance(owner, Sampler)}
        now = {path: members(owner).get(path[-1], _ABSENT) for path, owner in owners.items()}
        for path, owner in owners.items():
            _assign(owner, path, self._replaced[path])
        yield
        for path, owner in owners.items():
            _assign(owner, path, now[path])

    def _checked_owner(self, path: Path) -> object:
        """Finds the object that has the attribute, or None. Refuses a path that no hook could have had recorded."""
        owner, depth = self._attributes.roots().get(path[0]), 0
        for place, name in enumerate(path[1:], 2):
            if type(owner) in SCALARS:
                return None
            value = members(owner).get(name)
            if place == len(path):
                is_buffer = isinstance(owner, nn.Module) and name in owner._buffers
                is_allowed = is_member_name(owner, name) and not isinstance(value, LAYERS) and not is_buffer
            else:
                depth = 0 if isinstance(value, LAYERS) else depth + 1
                is_allowed = isinstance(value, LAYERS) or (is_member_name(owner, name) and depth <= MAX_DEPTH)
                owner = value
            if not is_allowed:
                raise _refusal(".".join(path))
        return owner


def _refusal(name: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint's settings would set {name}, which no epoch's hook could have recorded\n"
        "The file has been edited. To take only its weights, pass it to the strategy as initial_weights."
    )


def _feeds_data(path: Path, owner: object) -> bool:
    is_loader_part = isinstance(owner, Dataset | Sampler | DataLoader) or path[0] == "loaders"
    return is_loader_part or path[0] == "datamodule"


def _is_epoch(path: Path, owner: object) -> bool:
    return path[-1] in EPOCH_NAMES and hasattr(owner, "set_epoch")


def _assign(owner: object, path: Path, value: object) -> None:
    table = owner if isinstance(owner, dict) else vars(owner)
    old = table.get(path[-1])
    if isinstance(owner, Tensor):
        owner.requires_grad_(bool(value))
    elif value is _ABSENT:
        table.pop(path[-1], None)
    elif isinstance(old, Tensor) and old.is_cpu and old.is_shared() and isinstance(value, Tensor):
        old.copy_(value)  # workers read it too
    elif type(value) is int and _is_epoch(path, owner) and _feeds_data(path, owner):
        set_epoch(owner, path[-1], value)
        table[path[-1]] = value
    else:
        table[path[-1]] = value


def _unchanged(value: object, before: object) -> bool:
    return value is before or (type(value) in SCALARS and type(value) is type(before) and value == before)
