"""Copies a module without what sharding has added to it: FSDP2's class and state, hooks, methods and the mesh.

These lead to process groups, which can be neither pickled nor copied. A copy keeps its tensors, sharded or not, so it
can hold weights or show a structure, but it cannot be run.
"""

import copy
import functools
from collections import OrderedDict
from typing import TypeVar, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from lightning_tp_ckpt._base.hooks import home_of

M = TypeVar("M", bound=nn.Module)

_SHARDING_PACKAGES = ("torch.distributed.", "lightning_tp_ckpt.")


def own_class(module: M) -> type[M]:
    """Returns the module's class before FSDP2 swapped in one of its own."""
    return cast(type[M], next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule)))


def is_marked_by_sharding(module: nn.Module) -> bool:
    """Whether `unsharded_copy` would leave anything out."""
    return isinstance(module, FSDPModule) or bool(_added_hooks(module) or _added_attributes(module))


def unsharded_copy(module: M) -> M:
    """Returns a shallow copy, which has its own tables of hooks and shares all else, its children included."""
    hooks, attributes = _added_hooks(module), _added_attributes(module)
    copied = object.__new__(own_class(module))
    for name, value in vars(module).items():
        if "_hooks" in name and isinstance(value, OrderedDict):
            vars(copied)[name] = OrderedDict(item for item in value.items() if item[0] not in hooks)
        elif name not in attributes:
            vars(copied)[name] = value
        elif isinstance(value, DeviceMesh):
            vars(copied)[name] = None
    return copied


def unsharded_deepcopy(module: M, memo: dict[int, object]) -> M:
    """Stands in for the `__deepcopy__` with which FSDP2 refuses to be copied."""
    memo[id(module)] = copied = object.__new__(own_class(module))
    vars(copied).update(copy.deepcopy(unsharded_copy(module).__getstate__(), memo))
    return copied


def _added_hooks(module: nn.Module) -> set[int]:
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks") and isinstance(table, dict)]
    return {number for table in tables for number, hook in table.items() if _is_from_sharding(hook)}


def _added_attributes(module: nn.Module) -> set[str]:
    return {
        name
        for name, value in vars(module).items()
        if name.startswith("__composable_api") or isinstance(value, DeviceMesh) or _is_from_sharding(value)
    }


def _is_from_sharding(function: object) -> bool:
    if isinstance(function, functools.partial):
        return _is_from_sharding(function.func)
    return callable(function) and home_of(function).startswith(_SHARDING_PACKAGES)
