"""The attributes that hooks set at the start or end of an epoch, such as a temperature or a dataset's epoch.

Lightning saves none of them, and a resume does not run those hooks again, since others among them change state that
is saved. So the attributes are found by comparing before and after the hooks, and are put into the checkpoint.
"""

import types
from collections.abc import Iterator, Mapping

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_tp_ckpt._base.trees import tensors_in
from lightning_tp_ckpt._lightning.data_source import Saved
from lightning_tp_ckpt._lightning.training_data import TrainingData

Path = tuple[str, ...]

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end")
_TRAINER_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch")
_LIBRARIES = {"builtins", "lightning", "logging", "pathlib", "threading", "torch", "torchdata", "tqdm", "transformers"}
_NOT_THE_USERS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule()), "trainer", *_HOOKS} - {"training"}
_SCALARS = (bool, int, float, str, type(None))
_MAX_DEPTH = 3  # objects within objects; submodules do not count
_MAX_ELEMENTS = 2**16


class HookSettings:
    def __init__(self, trainer: pl.Trainer, data: TrainingData) -> None:
        self._trainer, self._data = trainer, data
        self._before: dict[Path, object] | None = None
        self._set: dict[Path, object] = {}  # as the hooks left them

    def before_hooks(self) -> None:
        owners = [self._trainer.lightning_module, *self._callbacks()]
        if any(is_overridden(hook, owner) for owner in owners for hook in _HOOKS):
            self._before = dict(self._attributes())

    def after_hooks(self) -> None:
        self._compare()
        self._before = None

    def state(self) -> Saved:
        self._compare()
        values, lost = [], []
        for path, left in self._set.items():
            value = left if path[-1] == "training" else _members(self._owner(path)).get(path[-1], left)
            if path[0] in ("datamodule", "loaders") and not _unchanged(value, left):
                continue  # reading the data changes it too, and the data is brought to its place in its own way
            if _size(value) <= _MAX_ELEMENTS:
                on_device = any(not tensor.is_cpu for _, tensor in tensors_in(value))
                values.append((path, _moved(value, "cpu"), on_device))
            else:
                lost.append(".".join(path))
        return {"values": values, "lost": lost}

    def restore(self, saved: Saved) -> None:
        device = self._trainer.strategy.root_device
        self._set = {path: _moved(value, device if on_device else "cpu") for path, value, on_device in saved["values"]}
        self.apply(has_started=False)  # `train_dataloader` may read them

    def apply(self, has_started: bool = True) -> None:
        """The Trainer's own settings wait until training has started, since `on_train_start` may check them."""
        for path, value in self._set.items():
            if path[0] == "trainer" and not has_started:
                continue
            owner = self._owner(path)
            if isinstance(owner, dict):
                owner[path[-1]] = value
            elif isinstance(owner, Tensor):
                owner.requires_grad_(bool(value))
            elif owner is not None:
                vars(owner)[path[-1]] = value

    def _compare(self) -> None:
        if self._before is not None:
            known = {path[:-1] for path in self._before}  # an object that is new counts as one attribute
            for path, value in self._attributes():
                if not _unchanged(value, self._before[path]) if path in self._before else path[:-1] in known:
                    self._set[path] = value

    def _callbacks(self) -> list[pl.Callback]:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        return [
            callback for callback in callbacks if not isinstance(callback, Checkpoint | EarlyStopping | ProgressBar)
        ]

    def _roots(self) -> dict[str, object]:
        roots: dict[str, object] = {
            "module": self._trainer.lightning_module,
            "datamodule": self._trainer.datamodule,  # type: ignore[attr-defined]
            "loaders": {str(index): loader for index, loader in enumerate(self._data.loaders)},
            "trainer": self._trainer,
        }
        for callback in self._callbacks():
            name = callback.state_key
            while name in roots:
                name += "'"
            roots[name] = callback
        return roots

    def _owner(self, path: Path) -> object:
        owner = self._roots().get(path[0])
        for name in path[1:-1]:
            owner = _members(owner).get(name)
        return owner

    def _attributes(self) -> Iterator[tuple[Path, object]]:
        seen = set()
        pending: list[tuple[Path, object, int]] = [((name,), root, 0) for name, root in self._roots().items()]
        for path, owner, depth in pending:
            if id(owner) in seen:
                continue
            seen.add(id(owner))
            yield (*path, ""), None  # marks the owner as known
            for name, value in _members(owner).items():
                is_part = isinstance(value, nn.Module | nn.Parameter)
                if not is_part:
                    yield (*path, name), value
                if is_part or (depth < _MAX_DEPTH and not isinstance(value, _SCALARS)):
                    pending.append(((*path, name), value, depth + (not is_part)))


def _members(owner: object) -> Mapping[str, object]:
    """What a hook might set on an object, and the objects within it. Libraries' private attributes are left out."""
    if isinstance(owner, pl.Trainer):
        return {name: getattr(owner, name) for name in _TRAINER_SETTINGS}
    if isinstance(owner, nn.Parameter):
        return {"requires_grad": owner.requires_grad}
    if isinstance(owner, dict):
        return {k: v for k, v in owner.items() if isinstance(k, str)} if len(owner) <= 256 else {}
    is_foreign = type(owner).__module__.partition(".")[0] in _LIBRARIES
    if isinstance(owner, Metric | type | types.ModuleType | Tensor) or (
        is_foreign and not isinstance(owner, nn.Module | DataLoader | Dataset | Sampler)
    ):
        return {}
    attributes = getattr(owner, "__dict__", {})
    members = {k: v for k, v in attributes.items() if k not in _NOT_THE_USERS and not (is_foreign and k[0] == "_")}
    if "_hparams" in attributes:
        members["_hparams"] = attributes["_hparams"]
    return members | owner._modules | owner._parameters if isinstance(owner, nn.Module) else members


def _unchanged(value: object, before: object) -> bool:
    return value is before or (type(value) in _SCALARS and type(value) is type(before) and value == before)


def _size(value: object) -> float:
    """The number of elements, or infinity if it is not plain data."""
    if type(value) in _SCALARS:
        return 1
    if type(value) is Tensor and value.layout == torch.strided:
        return value.numel()
    if type(value) is dict:
        value = [*value, *value.values()]
    if isinstance(value, list | tuple) and type(value) in (list, tuple) and len(value) <= _MAX_ELEMENTS:
        return sum(map(_size, value))
    return float("inf")


def _moved(value: object, device: torch.device | str) -> object:
    """A copy of plain data, with its tensors on `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    return type(value)(_moved(item, device) for item in value) if isinstance(value, list | tuple) else value
