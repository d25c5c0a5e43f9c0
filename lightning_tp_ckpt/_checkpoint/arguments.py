"""Checks the arguments that the strategies and the public functions share."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.fabric import is_wrapped
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import Optimizer

from lightning_tp_ckpt._base.names import as_prefix
from lightning_tp_ckpt._checkpoint.load.file_weights import Preprocess
from lightning_tp_ckpt._parallel.optimizer_state import follow_if_older
from lightning_tp_ckpt._storage.files import Location, is_path

_Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
InitialWeights = _Paths | Mapping[str, _Paths] | None


@dataclass(frozen=True)
class WeightFiles:
    """The settings for files that hold weights alone. `initial` are those under all others, lowest first."""

    prefix: str = ""
    preprocess_fn: Preprocess | None = None
    initial: Sequence[Location] = ()
    submodules: Sequence[str] = ()
    """For each of `initial`, the path of the module that it is for."""
    excludes_frozen: bool = False

    def initial_for(self, names: Collection[str] | None) -> list[tuple[Location, str]]:
        """Returns the initial sources that may supply any of the names, or with `None` all, and their submodules."""
        pairs = zip(self.initial, self.submodules, strict=False)
        return [pair for pair in pairs if names is None or any(name.startswith(as_prefix(pair[1])) for name in names)]


def weight_files(
    prefix: str, preprocess_fn: Preprocess | None, initial_weights: Any = None, excludes_frozen: bool = False
) -> WeightFiles:
    if preprocess_fn is not None and not callable(preprocess_fn):
        raise ValueError(f"preprocess_fn must be callable, not {preprocess_fn!r}")
    given = {"": [] if initial_weights is None else initial_weights}
    pairs = [
        (item, path)
        for path, sources in (initial_weights if isinstance(initial_weights, Mapping) else given).items()
        for item in (sources if isinstance(sources, list | tuple) else [sources])
    ]
    if not all(isinstance(path, str) and (is_path(item) or hasattr(item, "read")) for item, path in pairs):
        raise ValueError(
            "initial_weights must be a path, a URL or a list of them, or a dict of those by the name of a submodule, "
            f"not {initial_weights!r}"
        )
    if excludes_frozen and not pairs:
        rank_zero_warn("exclude_frozen_parameters leaves nothing out, since there are no initial_weights to resume on")
    pairs.sort(key=lambda pair: as_prefix(pair[1]).count("."))  # a module's own sources override its parent's
    initial, paths = tuple(item for item, _ in pairs), tuple(path.removesuffix(".") for _, path in pairs)
    return WeightFiles(as_prefix(prefix), preprocess_fn, initial, paths, bool(excludes_frozen))


def unwrap(model: Any, optimizer: Any, lr_scheduler: object) -> tuple[nn.Module, Optimizer | None]:
    """Returns the model and the optimizer themselves, out of Fabric's and Lightning's wrappers."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise ValueError(f"optimizer must be one torch optimizer, not {type(optimizer).__name__}")
    if lr_scheduler is not None and not hasattr(lr_scheduler, "state_dict"):
        raise ValueError(f"lr_scheduler must be one scheduler, not {type(lr_scheduler).__name__}")
    if is_wrapped(model):
        while is_wrapped(model):  # its `module` is the one from before the strategy's `parallelize_fn`
            model = next(model.children())
        model = getattr(model, "_orig_mod", model)  # Fabric compiles it again
    if (optimizer := bare_optimizer(optimizer)) is not None:
        follow_if_older(optimizer)
    return model, optimizer


def bare_optimizer(optimizer: Any) -> Any:
    while is_wrapped(optimizer) or isinstance(optimizer, LightningOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
