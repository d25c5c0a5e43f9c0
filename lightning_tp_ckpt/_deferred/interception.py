"""Makes the calls of torch that bypass every hook of a tensor subclass work on deferred tensors.

Assigning to an ordinary tensor's `data`, `_make_subclass` and `to_dlpack` take the address of a tensor's memory, which
a deferred one does not have yet. `swap_tensors` refuses a tensor that a scope tracks. Each is replaced while any load
is open.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._deferred.tensor import DATA, DeferredTensor, real, torch_swap_tensors

DATA_WAS_USED = "_tp_ckpt_data_was_used"

_torch_to_dlpack = torch.to_dlpack
_lock, _undo = threading.Lock(), contextlib.ExitStack()
_open_loads, _keeps_data = 0, False
_NAMES_OF = vars(ModuleType)["__dict__"].__get__  # `vars(module)` would make a lazy module import itself


def _to_dlpack(data: Tensor, **options: Any) -> Any:
    return _torch_to_dlpack(real(data), **options)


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
    if isinstance(value, DTensor) and not isinstance(tensor, DTensor | DeferredTensor):
        value = cast(DTensor, value.detach()).full_tensor()
    # A deferred tensor gets here only from its own `rebind`, by way of a `TorchFunctionMode`.
    DATA.__set__(tensor, value if isinstance(tensor, DeferredTensor) else real(value))


_DATA = property(_get_data, _set_data)
_FUNCTIONS = {"to_dlpack": (_torch_to_dlpack, _to_dlpack), "swap_tensors": (torch_swap_tensors, _swap_tensors)}


@functools.lru_cache(maxsize=len(_FUNCTIONS))
def _importers(name: str, references: int, module_count: int) -> list[dict[str, Any]]:
    """Finds the modules that have this name. That takes milliseconds, so only if one of the two counts changes."""
    modules = (_NAMES_OF(module) for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    return [names for names in modules if name in names]


def _install() -> None:
    """Replaces the attributes of `Tensor`, and the functions in torch and wherever they were imported by name."""
    for name, value in (("data", _DATA), ("_make_subclass", staticmethod(_make_subclass))):
        setattr(Tensor, name, value)
    _undo.callback(delattr, Tensor, "_make_subclass")
    _undo.callback(lambda: None if _keeps_data else delattr(Tensor, "data"))
    for name, (original, ours) in _FUNCTIONS.items():
        for names in _importers(name, sys.getrefcount(original), len(sys.modules)):
            if names.get(name) is original:
                names[name] = ours
                _undo.callback(names.__setitem__, name, original)


def intercept_data_for_good() -> None:
    """Keeps the replacement of `Tensor.data`, for the sake of DTensors, which have no memory of their own either."""
    global _keeps_data
    with _lock:
        Tensor.data, _keeps_data = _DATA, True  # type: ignore[assignment]


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Surrounds the life of a load's deferred tensors. Loads may overlap in any order."""
    global _open_loads
    with _lock:
        if not _open_loads:
            _install()
        _open_loads += 1
    try:
        yield
    finally:
        with _lock:
            _open_loads -= 1
            if not _open_loads:
                _undo.close()
