"""A tensor whose values stay in the checkpoint until something uses them."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_tp_ckpt._deferred.sources import TensorSource

Fetch = Callable[[TensorSource], Tensor]

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "nbytes", "itemsize")
_FLAGS = ("is_meta", "is_cpu", "is_cuda", "is_sparse", "is_quantized", "is_nested", "is_leaf")
_METHODS = ("size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "__len__")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES + _FLAGS),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    torch.numel,
}
_SAME_VALUES = {Tensor.cpu, Tensor.contiguous}

_living: weakref.WeakValueDictionary[int, "DeferredTensor"] = weakref.WeakValueDictionary()


class DeferredTensor(Tensor):
    """Acts as a CPU tensor. The first operation that needs values fetches them, and all later ones act on those."""

    origin: TensorSource
    fetch: Fetch
    value: Tensor | None

    @staticmethod
    def __new__(cls, origin: TensorSource, fetch: Fetch) -> "DeferredTensor":
        self = Tensor._make_wrapper_subclass(cls, origin.shape, dtype=origin.dtype, device=torch.device("cpu"))
        self.origin, self.fetch, self.value = origin, fetch, None
        _living[id(self)] = self
        return self

    def __init__(self, origin: TensorSource, fetch: Fetch) -> None:
        pass

    def fetched(self) -> Tensor:
        if self.value is None:
            self.value = self.fetch(self.origin)
        return self.value

    def become_ordinary(self) -> None:
        value = self.fetched()
        _living.pop(id(self), None)
        with contextlib.suppress(RuntimeError):  # refused while referred to weakly; it then goes on forwarding
            torch.utils.swap_tensors(self, value.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        if self.value is not None:
            return repr(self.value)
        return f"<tensor in a checkpoint: {self.origin.shape}, {self.origin.dtype}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return DeferredTensor(self.origin, self.fetch) if self.value is None else self.value.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetched().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if isinstance(first, DeferredTensor) and func is Tensor.detach:
            return first
        if isinstance(first, DeferredTensor) and func is Tensor.requires_grad_:  # as `nn.Parameter(lazy)` calls it
            first.become_ordinary()
        elif isinstance(first, DeferredTensor) and first.value is None:
            if func in _NEEDS_NO_VALUES:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
            if func in _SAME_VALUES and len(args) == 1 and not kwargs:
                return first
            if func is Tensor.clone:
                return DeferredTensor(first.origin, first.fetch)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(DeferredTensor, DeferredTensor.fetched, (args, kwargs or {}))
        return func(*args, **kwargs)


def supply_survivors(*fetches: Fetch) -> None:
    """Turns the lazy tensors that someone has kept into ordinary ones, before their checkpoint is closed."""
    if any(lazy.fetch in fetches and lazy.value is None for lazy in _living.values()):
        gc.collect()
    for lazy in [lazy for lazy in _living.values() if lazy.fetch in fetches]:
        lazy.become_ordinary()


def source_of(value: object) -> TensorSource | None:
    """Where the value is, if it is a lazy tensor that nothing has touched."""
    return value.origin if isinstance(value, DeferredTensor) and value.value is None else None


def real(tensor: Tensor) -> Tensor:
    return tensor.fetched() if isinstance(tensor, DeferredTensor) else tensor
