"""Checks on the arguments of the public functions."""

from typing import Any

from lightning.fabric.wrappers import _unwrap_objects
from torch import nn
from torch.optim import Optimizer


def unwrap(model: Any, optimizer: Any, lr_scheduler: Any) -> tuple[nn.Module, Optimizer | None]:
    """The model and the optimizer themselves, out of Fabric's and Lightning's wrappers."""
    model, optimizer = _unwrap_objects([model, optimizer])
    optimizer = getattr(optimizer, "_optimizer", optimizer)
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise ValueError(f"optimizer must be one torch optimizer, not {type(optimizer).__name__}")
    if lr_scheduler is not None and not hasattr(lr_scheduler, "state_dict"):
        raise ValueError(f"lr_scheduler must be one scheduler, not {type(lr_scheduler).__name__}")
    return model, optimizer


def check_preprocess(preprocess_fn: object) -> None:
    if preprocess_fn is not None and not callable(preprocess_fn):
        raise ValueError(f"preprocess_fn must be callable, not {preprocess_fn!r}")
