"""A tensor that records what is done to it, and has values only when something needs them.

As in torch, a tensor is a shape, strides and an offset over a storage, and views share the storage. Here the storage
holds an expression, which an edit in place replaces. So an edit reaches every alias, and reads nothing.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import CPU, allocate, is_parameter, is_wrapper
from lightning_tp_ckpt._deferred import operators, sources, views
from lightning_tp_ckpt._deferred.sources import FileTensor, InMemoryTensor, LiveTensor, PublishedTensor, TensorSource
from lightning_tp_ckpt._sharding.boxes import Box, Shape, is_dense

DATA: Any = vars(torch._C.TensorBase)["data"]
"""torch's own `data` attribute."""
torch_swap_tensors = torch.utils.swap_tensors  # torch's own, also while `intercepting`
_OWN_ATTRIBUTES = frozenset({"deferred", "_whole_shape", "_is_param"})
_KEEP_BYTES = 2**20  # a storage up to this size keeps its values once it was asked for some


class DeferredScope:
    """The deferred tensors of one open checkpoint. `read(source, box, out)` fills any tensor with a box's values."""

    def __init__(self, read: Callable[[TensorSource, Box, Tensor], None]) -> None:
        self.read, self.is_open = read, True
        # Not a `WeakValueDictionary`, which runs Python code whenever one of its values is added or dies.
        self._made: dict[int, weakref.ref[DeferredTensor]] = {}

    def add(self, tensor: "DeferredTensor") -> None:
        self._made.pop(key := id(tensor), None)  # that of a dead tensor, whose place in the order it must not take
        self._made[key] = weakref.ref(tensor)

    def remove(self, tensor: "DeferredTensor") -> None:
        self._made.pop(id(tensor), None)

    def living(self) -> list["DeferredTensor"]:
        """The tensors that something still refers to, oldest first."""
        return [tensor for reference in list(self._made.values()) if (tensor := reference()) is not None]

    def end(self) -> None:
        """Makes its tensors ordinary ones."""
        for tensor in reversed(self.living()):  # a view holds on to the tensor that it came from
            tensor.become(tensor.real_view())
        self.is_open = False

    def live(self, tensor: Tensor) -> Tensor:
        """Returns a deferred copy of a sharded tensor, which gathers only if it must. Others stay as they are."""
        if not isinstance(tensor, DTensor):
            return tensor
        return DeferredTensor(LiveTensor(tensor.detach().clone()), self, tensor.device)

    def evaluate(self, source: TensorSource, device: torch.device = CPU) -> Tensor:
        values = allocate(source.shape, source.dtype, device)
        self.read(source, Box.whole(source.shape), values)
        return values


class DeferredStorage:
    """The elements of `source` in row-major order, until something needs real memory. Then they are in `values`."""

    __slots__ = ("edited", "scope", "source", "values")

    def __init__(self, source: TensorSource, scope: DeferredScope) -> None:
        self.source, self.scope = source, scope
        self.values: Tensor | None = None
        self.edited = False


class Extras(NamedTuple):
    """What `torch.save` keeps of a tensor besides its values."""

    is_parameter: bool
    requires_grad: bool
    attributes: dict[str, Any]

    @staticmethod
    def of(tensor: Tensor) -> "Extras":
        attributes = {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}
        return Extras(is_parameter(tensor), tensor.requires_grad, attributes)

    def put_on(self, tensor: Tensor) -> Tensor:
        tensor = nn.Parameter(tensor, False) if self.is_parameter else tensor
        vars(tensor).update(self.attributes)
        return tensor.requires_grad_() if self.requires_grad else tensor


def has_extras(tensor: Tensor) -> bool:
    return tensor.requires_grad or is_parameter(tensor) or not vars(tensor).keys() <= _OWN_ATTRIBUTES


class DeferredTensor(Tensor):
    """Acts as an ordinary tensor. Most operators give another deferred one, and the rest evaluate their arguments."""

    deferred: DeferredStorage
    _whole_shape: Shape | None
    """The shape of its storage's source, if it was made as all of that. It spares `is_whole` several calls."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: TensorSource, scope: DeferredScope, device: torch.device = CPU) -> "DeferredTensor":
        return cls.over(DeferredStorage(source, scope), source.shape, None, 0, source.dtype, device)

    def __init__(self, *_: object) -> None:
        """Takes any arguments, since Python also calls it on the result of `Tensor(deferred)`."""

    @staticmethod
    def over(
        storage: DeferredStorage,
        shape: Sequence[int],
        stride: Sequence[int] | None,
        offset: int,
        dtype: torch.dtype,
        device: torch.device = CPU,
    ) -> "DeferredTensor":
        """A view of a storage. Without `stride` it is all of the storage's source, and has its dtype."""
        self = Tensor._make_wrapper_subclass(DeferredTensor, shape, stride, offset or None, dtype=dtype, device=device)
        self.deferred, self._whole_shape = storage, storage.source.shape if stride is None else None
        torch._C._set_throw_on_mutable_data_ptr(self)  # code that gets past our hooks raises, and reads no null pointer
        storage.scope.add(self)
        return self

    def source(self) -> TensorSource:
        """An expression for the values that the tensor has now."""
        base = self.deferred.source
        if self.deferred.values is not None:
            return InMemoryTensor(self.real_view().clone())
        if self.is_whole():
            return base
        (shape, stride, offset), dtype = self.geometry(), self.dtype
        if dtype == base.dtype:
            source = views.view(base, shape, stride, offset)
        elif isinstance(base, FileTensor) and is_dense(base.shape, base.stride):
            source = FileTensor(base.blob, base.offset + offset * dtype.itemsize, shape, stride, dtype)
        elif dtype.itemsize == base.dtype.itemsize:
            source = operators.pointwise_call("view.dtype", views.view(base, shape, stride, offset), dtype, dtype)
        else:
            return InMemoryTensor(self.real_view().clone())
        source = operators.pointwise_call("conj_physical.default", source, dtype) if self.is_conj() else source
        return operators.pointwise_call("neg.default", source, dtype) if self.is_neg() else source

    def geometry(self) -> tuple[Shape, Shape, int]:
        return tuple(self.shape), self.stride(), int(self.storage_offset())

    def is_plain_view(self) -> bool:
        """Whether the tensor shows its storage's elements as they are."""
        return self.dtype == self.deferred.source.dtype and not (self.is_conj() or self.is_neg())

    def is_whole(self) -> bool:
        """Whether the tensor is exactly its storage's source."""
        source = self.deferred.source
        if self._whole_shape == source.shape:
            return True
        shaped = self.shape == source.shape and self.is_contiguous() and not self.storage_offset()
        return shaped and self.is_plain_view()

    def real_view(self) -> Tensor:
        """An ordinary tensor that aliases this one. The whole storage is evaluated for it, once."""
        storage = self.deferred
        if storage.values is None:
            storage.values = storage.scope.evaluate(storage.source, self.device)
            storage.source = operators.zeros(storage.source.shape, storage.source.dtype)  # frees its operands
            storage.edited = True
        return self._on(storage.values.untyped_storage())

    def evaluated(self) -> Tensor:
        """An ordinary tensor with the same values, for reading only."""
        base = self.deferred.source
        keeps = sources.nbytes(base) <= _KEEP_BYTES and not sources.uses_model(base)
        if keeps or self.deferred.values is not None:
            return self.real_view()
        return self.deferred.scope.evaluate(self.source(), self.device)

    def become(self, ordinary: Tensor) -> None:
        """Turns this very object into `ordinary`, so that whoever has kept it keeps an ordinary tensor."""
        self.deferred.scope.remove(self)
        try:
            torch_swap_tensors(self, Extras.of(self).put_on(ordinary.detach()))
        except RuntimeError:  # refused while it is referred to weakly or from C++; it then goes on forwarding
            self.rebind(ordinary)

    def rebind(self, other: Tensor) -> None:
        """Makes this tensor an alias of `other`, as assigning to `.data` does."""
        if isinstance(other, DTensor):
            other = DeferredTensor(LiveTensor(other), self.deferred.scope, other.device)
        if isinstance(other, DeferredTensor):
            storage = other.deferred
        else:
            memory = other.untyped_storage()
            flat = torch.empty(0, dtype=other.dtype, device=other.device).set_(memory)
            storage = DeferredStorage(operators.zeros(tuple(flat.shape), flat.dtype), self.deferred.scope)
            storage.values, storage.edited = flat, True
        DATA.__set__(self, other.detach())
        self.deferred, self._whole_shape = storage, None

    def _on(self, memory: torch.UntypedStorage) -> Tensor:
        shape, stride, offset = self.geometry()
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device).set_(memory, offset, shape, stride)
        tensor = tensor.conj() if self.is_conj() else tensor
        return tensor._neg_view() if self.is_neg() else tensor

    def on_meta(self) -> Tensor:
        """A meta tensor with the same place in a storage of the same size."""
        return self._on(torch.UntypedStorage(sources.nbytes(self.deferred.source), device="meta"))

    def shaped_as(self, result: Tensor, storage: DeferredStorage, device: torch.device) -> "DeferredTensor":
        """A view of `storage` with the geometry, dtype and flags of `result`."""
        new = self.over(storage, result.shape, result.stride(), int(result.storage_offset()), result.dtype, device)
        torch._C._set_conj(new, result.is_conj())
        torch._C._set_neg(new, result.is_neg())
        return new

    def write(self, value: TensorSource) -> None:
        """Copies `value`, of this tensor's shape and dtype, into it."""
        storage, (_, stride, offset) = self.deferred, self.geometry()
        deferrable = storage.values is None and self.is_plain_view() and not sources.is_too_long(value)
        if deferrable and (source := views.written(storage.source, stride, offset, value)) is not None:
            storage.source, storage.edited = source, True
        else:
            self.real_view().copy_(storage.scope.evaluate(value))

    # `dispatch.py` sets `__torch_dispatch__`. What follows does not pass through torch's dispatcher.

    def copy_(self, other: Tensor, non_blocking: bool = False) -> "DeferredTensor":
        """A shortcut for the copy that `load_state_dict` makes of every tensor."""
        storage = self.deferred
        is_replaced = storage.values is None and self.is_whole() and not torch.is_grad_enabled()
        if is_replaced and isinstance(other, DeferredTensor) and other.shape == self.shape:
            source = other.source()
            if type(source) is PublishedTensor or not sources.is_too_long(source):
                storage.source, storage.edited = operators.cast(source, self.dtype), True
                return self
        return super().copy_(other, non_blocking)  # type: ignore[return-value]

    data = property(Tensor.detach, rebind)

    def as_subclass(self, cls: Any) -> Any:
        return self if cls is Tensor else self.real_view().as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Extras.of(self).put_on(self.evaluated()).__reduce_ex__(2)

    def __copy__(self) -> Tensor:
        return Extras.of(self).put_on(self.shaped_as(self, self.deferred, self.device))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if (storage := memo.get(id(self.deferred))) is None:
            storage = memo[id(self.deferred)] = copy.copy(self.deferred)
            storage.values = None if storage.values is None else storage.values.clone()
        return copy.deepcopy(Extras.of(self), memo).put_on(self.shaped_as(self, storage, self.device))

    def __format__(self, specification: str) -> str:
        return format(self.evaluated(), specification) if not self.ndim else super().__format__(specification)

    def __repr__(self) -> str:  # type: ignore[override]
        if self.deferred.values is not None:
            return repr(self.real_view())
        return f"<tensor in a checkpoint: {tuple(self.shape)}, {self.dtype}>"


def _forward(names: str, values: Callable[[DeferredTensor], Tensor]) -> None:
    """Defines methods that torch's dispatcher does not always see, as calls on an ordinary tensor."""

    def method(self: DeferredTensor, name: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(ordinary := values(self), name)(*map(real, args), **kwargs)
        return self if result is ordinary else result

    for name in filter(functools.partial(hasattr, Tensor), names.split()):  # older versions lack some
        setattr(DeferredTensor, name, functools.partialmethod(method, name))


_forward("numpy data_ptr const_data_ptr untyped_storage __dlpack__ apply_ map_ map2_", DeferredTensor.real_view)
_forward("tolist __float__ __int__ __index__ __complex__", DeferredTensor.evaluated)


def is_dense_tensor(value: object) -> bool:
    """Tells whether this is a tensor, perhaps sharded or deferred, that can be cut into boxes of plain values."""
    own = value._local_tensor if isinstance(value, DTensor) else value
    if type(own) is DeferredTensor:
        return True
    if not isinstance(own, Tensor) or is_wrapper(own) or nn.parameter.is_lazy(own):
        return False
    return own.layout is torch.strided and not (own.is_quantized or own.is_nested)


def is_ordinary(tensor: Tensor) -> bool:
    """Tells whether this is a dense tensor of torch's own class, with values."""
    return type(tensor) in (Tensor, nn.Parameter) and is_dense_tensor(tensor) and not tensor.is_meta


def source_of(value: object) -> TensorSource | None:
    """The expression behind a deferred tensor that has no values yet, and `None` for anything else."""
    return value.source() if isinstance(value, DeferredTensor) and value.deferred.values is None else None


def as_source(tensor: Tensor) -> TensorSource:
    """Returns an expression for any dense tensor. If the tensor has values, nothing may change them afterwards."""
    return source_of(tensor) or InMemoryTensor(real(tensor))


def real(tensor: Tensor) -> Tensor:
    return tensor.real_view() if isinstance(tensor, DeferredTensor) else tensor
