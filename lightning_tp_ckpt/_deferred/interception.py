"""Makes the calls of torch that bypass every hook of a tensor subclass work on deferred tensors.

Assigning to an ordinary tensor's `data`, `_make_subclass` and `to_dlpack` take the address of a tensor's memory, which
a deferred one does not have yet. `swap_tensors` refuses a tensor that a scope tracks. Each is replaced while any load
is open. A sharded model's tensors have no such address either, so `data` and `to_dlpack` then stay replaced.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._deferred.tensor import DATA, DeferredTensor, real, torch_swap_tensors
from lightning_tp_ckpt._sharding.activations import PartialActivation

DATA_WAS_USED = "_tp_ckpt_data_was_used"

_torch_to_dlpack = torch.to_dlpack
_lock, _open_loads = threading.Lock(), 0
_undo: list[tuple[str, Callable[[], None]]] = []
_kept: set[str] = set()  # the names that stay replaced
_NAMES_OF = vars(ModuleType)["__dict__"].__get__  # `vars(module)` would make a lazy module import itself


def _with_memory(tensor: Tensor) -> Tensor:
    """Returns the whole values of a tensor that only stands for them, and any other tensor as it is."""
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach()).full_tensor()
    return tensor.plain_values("the memory") if isinstance(tensor, PartialActivation) else real(tensor)


def _to_dlpack(data: Tensor, **options: Any) -> Any:
    return _torch_to_dlpack(_with_memory(data), **options)


def _swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchanges what the two show. A deferred one stays deferred, since a load may still have to fill it."""
    deferred, other = (t1, t2) if isinstance(t1, DeferredTensor) else (t2, t1)
    if not isinstance(deferred, DeferredTensor):
        torch_swap_tensors(t1, t2)
        return
    was_deferred, was_other = deferred.detach(), other.detach()
    if isinstance(other, DeferredTensor):
        other.rebind(was_deferred)
    else:
        values = real(was_deferred)
        is_parameter = isinstance(deferred, nn.Parameter)
        torch_swap_tensors(other, nn.Parameter(values, deferred.requires_grad) if is_parameter else values)
    deferred.rebind(was_other)


def _make_subclass(cls: type, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch._C.TensorBase._make_subclass(cls, real(data), *args, **kwargs)


def note_use_of_data(tensor: Tensor) -> None:
    """Sets `DATA_WAS_USED` on a tensor that has that attribute. A write through `data` leaves no other trace."""
    if DATA_WAS_USED in tensor.__dict__:
        tensor.__dict__[DATA_WAS_USED] = True


def _get_data(tensor: Tensor) -> Tensor:
    note_use_of_data(tensor)
    return DATA.__get__(tensor)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    note_use_of_data(tensor)
    if not isinstance(tensor, DeferredTensor):  # one gets here only from its own `rebind`, by a `TorchFunctionMode`
        value = real(value) if isinstance(tensor, DTensor) else _with_memory(value)
    if not isinstance(tensor, PartialActivation):
        DATA.__set__(tensor, value)
    elif (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
        tensor.take_values(value.detach())
    else:
        raise RuntimeError(f"{tensor.description} can only be given `data` of its own shape, dtype and device")


_ATTRIBUTES = {"data": property(_get_data, _set_data), "_make_subclass": staticmethod(_make_subclass)}
_FUNCTIONS = {"to_dlpack": (_torch_to_dlpack, _to_dlpack), "swap_tensors": (torch_swap_tensors, _swap_tensors)}


@functools.lru_cache(maxsize=len(_FUNCTIONS))
def _importers(name: str, references: int, module_count: int) -> list[dict[str, Any]]:
    """Finds the modules that have this name. That takes milliseconds, so only if one of the two counts changes."""
    modules = (_NAMES_OF(module) for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    return [names for names in modules if name in names]


def _install(*names: str) -> None:
    """Replaces these attributes of `Tensor`, or these functions in torch and wherever they were imported by name."""
    for name in (name for name in names if name not in _kept):
        if name in _ATTRIBUTES:
            setattr(Tensor, name, _ATTRIBUTES[name])
            _undo.append((name, functools.partial(delattr, Tensor, name)))
            continue
        original, ours = _FUNCTIONS[name]
        for table in _importers(name, sys.getrefcount(original), len(sys.modules)):
            if table.get(name) is original:
                table[name] = ours
                _undo.append((name, functools.partial(table.__setitem__, name, original)))


def intercept_for_good() -> None:
    """Replaces `Tensor.data` and `to_dlpack` for the rest of the process, for the sake of a sharded model."""
    with _lock:
        _install("data", "to_dlpack")
        _kept.update(("data", "to_dlpack"))


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Surrounds the life of a load's deferred tensors. Loads may overlap in any order."""
    global _open_loads
    with _lock:
        if not _open_loads:
            _install(*_ATTRIBUTES, *_FUNCTIONS)
        _open_loads += 1
    try:
        yield
    finally:
        with _lock:
            _open_loads -= 1
            while _undo and not _open_loads:
                name, put_back = _undo.pop()
                if name not in _kept:
                    put_back()
