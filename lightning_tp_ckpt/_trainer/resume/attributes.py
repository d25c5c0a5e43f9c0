"""Finds the attributes of the user's objects, and notices those that a run changes and no checkpoint holds."""

import collections
import io
import itertools
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, get_args

import lightning.pytorch as pl
import numpy as np
import torch
from isal.isal_zlib import crc32
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_tp_ckpt._base.generators import Generator, generator_state
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS
from lightning_tp_ckpt._base.state import SCALARS
from lightning_tp_ckpt._base.trees import attributes_of, class_of, dict_of, walk
from lightning_tp_ckpt._base.variables import variables_of
from lightning_tp_ckpt._trainer.compat.patches import is_overridden
from lightning_tp_ckpt._trainer.resume.data.loader_state import follows_from_epoch
from lightning_tp_ckpt._trainer.resume.data.training import TrainingData
from lightning_tp_ckpt._trainer.resume.values import checksum

Path = tuple[str, ...]

MAX_DEPTH = 3  # objects within objects, below a module or a callback
LAYERS = (nn.Module, nn.Parameter)  # they have attributes, and do not count as values
_TRAINER_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch")
_LIBRARIES = {"builtins", "lightning", "logging", "pathlib", "threading", "torch", "torchdata", "tqdm", "transformers"}
_LIBRARIES |= {"lightning_tp_ckpt"}
_NOT_THE_USERS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule()), "trainer"} - {"training"}
_OTHER_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_validation_epoch_end", "on_validation_end")
_OF_THE_DATA = ("loaders", "datamodule")  # which a resume brings to their places by reading
_SMALL = 4096  # elements of a tensor or array whose values are compared
_TABLE = 2**20  # and of an array that is itself an attribute, since NumPy keeps no count of edits
_FEW = 256  # items of an attribute that are all compared
_ENDS = 8  # items that are compared at each end of any other container
_OWNERS = (pl.LightningModule, pl.LightningDataModule, pl.Callback, DataLoader, Dataset, Sampler, Metric, Tensor, type)


def _is_library(owner: object) -> bool:
    return home_of(type(owner)).partition(".")[0] in _LIBRARIES


def _is_open(owner: object) -> bool:
    """Tells whether a hook's changes to this object's `__dict__` are followed."""
    if isinstance(owner, Metric | type | types.ModuleType | Tensor):
        return False
    return isinstance(owner, nn.Module | DataLoader | Dataset | Sampler) or not _is_library(owner)


def members(owner: object) -> Mapping[str, object]:
    """Lists what a hook might set on an object, and the objects within it, without libraries' private attributes."""
    if isinstance(owner, pl.Trainer):
        return {name: getattr(owner, name) for name in _TRAINER_SETTINGS}
    if isinstance(owner, nn.Parameter):
        return {"requires_grad": owner.requires_grad}
    if isinstance(owner, dict):
        return {k: v for k, v in owner.items() if isinstance(k, str)} if len(owner) <= _FEW else {}
    attributes, hides = dict_of(owner) if _is_open(owner) else {}, _is_library(owner)
    found = {k: v for k, v in attributes.items() if k not in _NOT_THE_USERS and not (hides and k[0] == "_")}
    return {**found, **owner._modules, **owner._parameters} if attributes and isinstance(owner, nn.Module) else found


def is_member_name(owner: object, name: str) -> bool:
    """Tells whether `members` would list this attribute, and it is not in the place of a method or a property."""
    if isinstance(owner, pl.Trainer | nn.Parameter):
        return name in members(owner)
    if isinstance(owner, dict):
        return True
    is_hidden = name in _NOT_THE_USERS or name.startswith("_" if _is_library(owner) else ("__", "_tp_ckpt"))
    return _is_open(owner) and not is_hidden and not hasattr(getattr(type(owner), name, None), "__get__")


class Attributes:
    """Walks the module, the datamodule, the training loaders, the callbacks and a few settings of the Trainer.

    Of the globals that `training_step` reaches it takes only random generators, since the others are mostly logs.
    """

    def __init__(self, trainer: pl.Trainer, data: TrainingData) -> None:
        self._trainer, self._data = trainer, data
        for owner in (trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
            getattr(owner, "hparams", None)  # Lightning makes them on first use, which might be a save in a hook
        module = trainer.lightning_module
        named = ((name, variable.value) for name, variable in variables_of(module, module.training_step).items())
        self._generators = {name: value for name, value in named if type(value) in get_args(Generator)}

    def callbacks(self) -> list[pl.Callback]:
        """Lists the callbacks that may change the run."""
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        return [c for c in callbacks if not isinstance(c, Checkpoint | EarlyStopping | ProgressBar)]

    def has_hook(self, *hooks: str) -> bool:
        owners = [self._trainer.lightning_module, *self.callbacks()]
        return any(is_overridden(hook, owner) for owner in owners for hook in hooks)

    def roots(self) -> dict[str, object]:
        roots: dict[str, object] = {
            "module": self._trainer.lightning_module,
            "datamodule": self._trainer.datamodule,  # type: ignore[attr-defined]
            "loaders": {str(index): loader for index, loader in enumerate(self._data.loaders)},
            "trainer": self._trainer,
            "globals": self._generators,
        }
        for callback in self.callbacks():
            name = callback.state_key
            while name in roots:
                name += "'"
            roots[name] = callback
        return roots

    def owner(self, path: Path) -> object:
        """Finds the object that has the attribute, or None."""
        owner = self.roots().get(path[0])
        for name in path[1:-1]:
            owner = members(owner).get(name)
        return owner

    def walk(self, listing: Callable[[Any], Mapping[str, object]] = members) -> Iterator[tuple[Any, object]]:
        """Yields each attribute with its path, and so also the roots and the objects on the way to it."""
        return walk(self.roots(), object, lambda owner: listing(owner).items(), max_depth=MAX_DEPTH)


class UnsavedChanges:
    """Records a checksum of each attribute that training has changed, and names those that a resume finds otherwise.

    Nothing is written to them: a list may be a log as well as state, and a number may describe a cache.
    """

    def __init__(self, attributes: Attributes, saved_elsewhere: Collection[Path]) -> None:
        self._attributes, self._saved_elsewhere = attributes, saved_elsewhere
        self._at_start: dict[Path, object] | None = None
        self._is_thorough = False
        self.unrestored: list[str] = []

    def begin(self) -> None:
        self._is_thorough = self._attributes.has_hook(*_OTHER_HOOKS)
        values = self._values().items()
        self._at_start = {path: mark(v) for path, v in values if path[0] in _OF_THE_DATA or not _has_iterator(v)}

    def _values(self) -> dict[Path, object]:
        found = [(p, v) for p, v in self._attributes.walk(self._listing) if not isinstance(v, LAYERS) and len(p) > 1]
        first = {id(value): path for path, value in reversed(found) if _is_config(value)}  # each layer may have it
        return {path: value for path, value in found if first.get(id(value), path) == path}

    def _listing(self, owner: Any) -> Mapping[str, object]:
        """Leaves out what has a state of its own, and the settings of libraries' layers unless a hook may set them."""
        if isinstance(owner, nn.Module):
            if self._is_thorough or not _is_library(owner):
                return {**members(owner), **_unsaved_numbers(owner)}
            return {**owner._modules, **({"config": owner.config} if "config" in vars(owner) else {})}
        has_state = isinstance(owner, DataLoader) and isinstance(owner, Stateful)
        return {} if has_state or follows_from_epoch(owner) else members(owner)

    def record(self, at: object) -> list[tuple[Path, int | None]]:
        if self._at_start is None:
            return []
        changed: dict[Path, int | None] = {}
        for path, value in self._values().items():
            if path[-1] == "training" or mark(value) == self._at_start.get(path, ...):
                continue
            prefixes = [path[:end] for end in range(len(path) + 1)]
            is_covered = any(prefix in changed or prefix in self._saved_elsewhere for prefix in prefixes)
            if not is_covered and is_member_name(self._attributes.owner(path), path[-1]):
                changed[path] = _checksum(value)
        return [(path, value) for path, value in changed.items() if path[:-1] != ("loaders",)]  # those are rebuilt

    def restore(self, saved: list[tuple[Path, int | None]]) -> None:
        """Only notes those that differ now. Where there is no checksum, an owner that loads a state is trusted."""
        roots = self._attributes.roots()
        for path, expected in saved:
            root, owner = roots.get(path[0]), self._attributes.owner(path)
            loads = isinstance(root, pl.Callback | pl.LightningModule | pl.LightningDataModule) and is_overridden(
                "on_load_checkpoint" if isinstance(root, pl.LightningModule) else "load_state_dict", root
            )
            now = {**self._listing(owner), **members(owner)}
            is_right = loads if expected is None else _checksum(now.get(path[-1], ...)) == expected
            if root is not None and not is_right:
                self.unrestored.append(".".join(path))


def _has_iterator(value: object) -> bool:
    """Such a value counts as changed: an iterator, as over a second loader, does not show how far it has been read."""
    others: list[object] = []
    _summary(value, others.append, 0)
    return any(isinstance(other, Iterator) and not (isinstance(other, io.IOBase) or members(other)) for other in others)


def _unsaved_numbers(module: nn.Module) -> dict[str, object]:
    """Returns the buffers of one number that are not persistent. Larger ones are mostly caches."""
    buffers = ((name, module._buffers.get(name)) for name in module._non_persistent_buffers_set)
    return {name: buffer for name, buffer in buffers if type(buffer) is Tensor and buffer.numel() == 1}


def mark(value: object) -> object:
    """Makes a small value that changes when `value` does, in place or not. It never waits for a device."""

    def by_identity(other: object) -> object:
        """Adds a weak reference where it can, since a new object may get the id of one that was freed."""
        reference = weakref.ref(other) if type(other).__weakrefoffset__ else None
        return id(other), reference, isinstance(other, Tensor) and version_of(other)

    return _summary(value, by_identity, 0)


def _checksum(value: object) -> int | None:
    """Returns None if the value has parts that cannot be compared between two processes."""
    others: list[object] = []
    text = repr(_summary(value, others.append, 0))
    return None if others else crc32(text.encode())


def _is_config(value: object) -> bool:
    return _is_library(value) and type(value).__name__.endswith("Config")


def _is_summarised(value: object, depth: int) -> bool:
    """Tells whether this is an object of the user's that `members` does not enter: one in a list, or with slots."""
    if isinstance(value, _OWNERS) or type(value) in get_args(Generator) or not _is_open(value):
        return False
    return bool(attributes_of(value)) and (depth > 0 or not members(value))


def _summary(value: Any, of_other: Callable[[object], object], depth: int) -> object:
    """Describes a value cheaply: a long container by its length and its ends, and anything large by `of_other`."""
    if class_of(value) in weakref.ProxyTypes:
        return "a dead proxy"
    if isinstance(value, int | float | str | np.generic | torch.dtype | None):
        return repr(value)
    if isinstance(value, list | tuple | dict | collections.deque):
        items: Any = value.items() if isinstance(value, dict) else value
        if len(value) > (2 * _ENDS if depth else _FEW):
            items = [*itertools.islice(items, _ENDS), *itertools.islice(reversed(items), _ENDS)]
        return len(value), [_summary(item, of_other, depth + 1) for item in items if depth < MAX_DEPTH]
    if isinstance(value, set | frozenset):
        return len(value), len(value) <= _FEW and sorted(repr(item) for item in value if type(item) in SCALARS)
    if _is_config(value):  # only its numbers, since a library may fill in a name at the first call
        return [repr(item) for item in attributes_of(value).items() if isinstance(item[1], int | float)]
    if depth < MAX_DEPTH and _is_summarised(value, depth):
        own = [item for item in attributes_of(value).items() if item[0] not in MODULE_FIELDS]
        parts = [(name, _summary(member, of_other, depth + 1)) for name, member in own]
        return parts, of_other(value) if isinstance(value, nn.Module) else type(value).__name__
    if type(value) in get_args(Generator):
        return checksum(generator_state(value))
    if type(value) is np.ndarray and value.size <= (_SMALL if depth or value.dtype.hasobject else _TABLE):
        return checksum(value)
    return checksum(value) if type(value) is Tensor and value.is_cpu and value.numel() <= _SMALL else of_other(value)
