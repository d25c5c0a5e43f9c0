"""Finds the attributes of the user's objects, and notices those that a run changes and no checkpoint holds."""

import collections
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, get_args

import lightning.pytorch as pl
import numpy as np
from isal.isal_zlib import crc32
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.weak import WeakIdRef
from torchmetrics import Metric

from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._base.trees import walk
from lightning_tp_ckpt._trainer.compat.patches import is_overridden
from lightning_tp_ckpt._trainer.resume.data.loader_state import Generator, follows_from_epoch, generator_state
from lightning_tp_ckpt._trainer.resume.data.training import TrainingData
from lightning_tp_ckpt._trainer.resume.values import SCALARS, checksum

Path = tuple[str, ...]

MAX_DEPTH = 3  # objects within objects, below a module or a callback
LAYERS = (nn.Module, nn.Parameter)  # they have attributes, and do not count as values
_TRAINER_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch")
_LIBRARIES = {"builtins", "lightning", "logging", "pathlib", "threading", "torch", "torchdata", "tqdm", "transformers"}
_LIBRARIES |= {"lightning_tp_ckpt"}
_NOT_THE_USERS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule()), "trainer"} - {"training"}
_OTHER_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_validation_epoch_end", "on_validation_end")
_SMALL = 4096  # elements of a tensor or array whose values are compared
_ENDS = 8  # items at each end of a container that are compared


def _is_library(owner: object) -> bool:
    return type(owner).__module__.partition(".")[0] in _LIBRARIES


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
        return {k: v for k, v in owner.items() if isinstance(k, str)} if len(owner) <= 256 else {}
    attributes, hides = getattr(owner, "__dict__", {}) if _is_open(owner) else {}, _is_library(owner)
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
    """Walks the module, the datamodule, the training loaders, the callbacks and a few settings of the Trainer."""

    def __init__(self, trainer: pl.Trainer, data: TrainingData) -> None:
        self._trainer, self._data = trainer, data
        for owner in (trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
            getattr(owner, "hparams", None)  # Lightning makes them on first use, which might be a save in a hook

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
        self._at_start = {path: mark(value) for path, value in self._values().items()}

    def _values(self) -> dict[Path, object]:
        found = self._attributes.walk(self._listing)
        return {path: value for path, value in found if not isinstance(value, LAYERS) and len(path) > 1}

    def _listing(self, owner: Any) -> Mapping[str, object]:
        """Leaves out what has a state of its own, and the settings of libraries' layers unless a hook may set them."""
        if isinstance(owner, nn.Module):
            return members(owner) if self._is_thorough or not _is_library(owner) else {**owner._modules}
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
            is_right = loads if expected is None else _checksum(members(owner).get(path[-1], ...)) == expected
            if root is not None and not is_right:
                self.unrestored.append(".".join(path))


def mark(value: object) -> object:
    """Makes a small value that changes when `value` does, in place or not. It never waits for a device."""

    def by_identity(other: object) -> object:
        if isinstance(other, Tensor):
            return WeakIdRef(other), version_of(other)
        return id(other)

    return _summary(value, by_identity, 0)


def _checksum(value: object) -> int | None:
    """Returns None if the value has parts that cannot be compared between two processes."""
    others: list[object] = []
    text = repr(_summary(value, others.append, 0))
    return None if others else crc32(text.encode())


def _summary(value: Any, of_other: Callable[[object], object], depth: int) -> object:
    """Describes a value cheaply: a container by its length and its ends, and anything large by `of_other`."""
    if isinstance(value, (*SCALARS, np.generic)):
        return repr(value)
    if isinstance(value, list | tuple | dict | collections.deque):
        items: Any = value.items() if isinstance(value, dict) else value
        ends = [*itertools.islice(items, _ENDS), *itertools.islice(reversed(items), _ENDS if len(value) > _ENDS else 0)]
        return len(value), [_summary(item, of_other, depth + 1) for item in ends if depth < MAX_DEPTH]
    if isinstance(value, set):
        return len(value)
    if type(value) in get_args(Generator):
        return checksum(generator_state(value))
    if (type(value) is Tensor and value.is_cpu and value.numel() <= _SMALL) or (
        type(value) is np.ndarray and value.size <= _SMALL
    ):
        return checksum(value)
    return of_other(value)
