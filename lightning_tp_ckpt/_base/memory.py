"""Allocating tensors, and seeing them as bytes."""

import contextlib
import ctypes
import gc
import math
import mmap
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

CPU = torch.device("cpu")

_HUGE_PAGE = 2 * 2**20
_BLOCK, _ALIGN = 16 * _HUGE_PAGE, 64
_MANY_OBJECTS = 20_000
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = ctypes.CDLL(None) if _MADV_HUGEPAGE is not None else None
_UnboundedBytes = ctypes.c_ubyte * sys.maxsize
_DENSE, _CONJUGATE, _NEGATIVE, _ZERO = (
    torch._C.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr()
    for name in ("Dense", "Conjugate", "Negative", "ZeroTensor")
)
_ON_READING = _CONJUGATE | _NEGATIVE | _ZERO


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """`torch.empty` for a tensor that is about to be written in full.

    Touching fresh host memory for the first time costs more than the transfer that fills it. Huge pages cut that
    cost, and Linux is commonly set up to hand them out only on request.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if _libc is not None and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


class Arena:
    """`allocate` for many tensors that live and die together: small ones share huge pages, but not a storage."""

    def __init__(self) -> None:
        self._block = torch.UntypedStorage(0, device="cpu")
        self._used = _BLOCK

    def __call__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not mmap.PAGESIZE <= nbytes < _HUGE_PAGE:
            return allocate(shape, dtype, device)
        if self._used + nbytes > _BLOCK:
            self._block, self._used = allocate((_BLOCK,), torch.uint8).untyped_storage(), 0
        storage = self._block[self._used : self._used + nbytes]
        self._used += -(-nbytes // _ALIGN) * _ALIGN
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload]


class ByteBuffer:
    """Memory that tensors of any dtype are cut from. Its size must be a multiple of their item sizes."""

    def __init__(self, memory: Tensor) -> None:
        self.nbytes = memory.nbytes
        self._as_dtype = {torch.uint8: memory}

    def bytes(self, offset: int, count: int) -> Tensor:
        return self._as_dtype[torch.uint8].as_strided((count,), (1,), offset)

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A contiguous view, from `offset` bytes on."""
        if dtype not in self._as_dtype:
            self._as_dtype[dtype] = self._as_dtype[torch.uint8].view(dtype)
        return self._as_dtype[dtype].as_strided(shape, row_major(shape), offset // dtype.itemsize)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a contiguous tensor."""
    stride = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        stride[dim - 1] = stride[dim] * max(shape[dim], 1)
    return tuple(stride)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For making many small objects that all stay alive, which would set off garbage collections in vain.

    If there were very many, they then join the oldest generation unexamined. That takes `gc.unfreeze`, so it is left
    out in a program that has frozen objects of its own.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def is_wrapper(tensor: Tensor) -> bool:
    """Tells whether the tensor's class computes its operators itself, from other tensors, as a DTensor does."""
    return tensor.__class__.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_parameter(tensor: Tensor) -> bool:
    """Does what `isinstance(tensor, nn.Parameter)` does, without the detour through its metaclass."""
    return issubclass(type(tensor), nn.Parameter) or "_is_param" in tensor.__dict__


def is_stored_as_read(tensor: Tensor) -> bool:
    """Tells whether the tensor is dense, and torch neither conjugates, negates nor zeroes what it reads of it.

    It asks the dispatcher once. `is_conj()` and its like would each hand the interpreter's lock to another thread.
    """
    return torch._C._dispatch_keys(tensor).raw_repr() & (_DENSE | _ON_READING) == _DENSE


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Tells whether this is a dense tensor whose memory holds its values. Only such a one may be seen as bytes.

    The address of a wrapper, or of a meta, lazy, zero or freed tensor, points at nothing. That of a quantized,
    nested, conjugated or negated one points at other numbers.
    """
    if not isinstance(value, Tensor) or is_wrapper(value) or not is_stored_as_read(value) or is_lazy(value):
        return False
    return bool(value.untyped_storage().data_ptr()) or not (value.numel() or value.is_meta)


def describe_kind(tensor: Tensor) -> str:
    """Says what a tensor is, for an error about one that is not plain."""
    flags = {"meta": tensor.is_meta, "quantized": tensor.is_quantized, "nested": tensor.is_nested}
    flags |= {"conjugated": tensor.is_conj(), "negated": tensor.is_neg(), "zero": tensor._is_zerotensor()}
    flags[str(tensor.layout).removeprefix("torch.")] = tensor.layout is not torch.strided
    return " ".join([*(name for name, is_set in flags.items() if is_set), type(tensor).__name__])


def flat_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory as a 1-D uint8 tensor."""
    # Not `view(-1)`: a tensor of one element is contiguous whatever its stride, and would keep that stride.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def byte_view(tensor: Tensor) -> memoryview:
    """A plain, contiguous host tensor's memory. The view keeps the tensor alive."""
    return byte_views([tensor])[0]


def byte_views(tensors: Sequence[Tensor]) -> list[memoryview]:
    """`byte_view` of each, in a fraction of the time. Each view keeps all the tensors alive."""
    # `Tensor.numpy()` would mark the storage as not resizable for good, and parameters are read in place.
    # All views are cut from one array, which starts at the lowest address. An empty tensor may have the address 0.
    for tensor in tensors:
        if not (is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()):
            raise TypeError(f"this {describe_kind(tensor)} on {tensor.device} is not one run of values in host memory")
    starts = [tensor.data_ptr() for tensor in tensors]
    array = _UnboundedBytes.from_address(first := min(filter(None, starts), default=1))
    array.owners = tuple(tensors)  # type: ignore[attr-defined]
    memory = memoryview(array).cast("B")
    return [memory[at - first :][: tensor.nbytes] for at, tensor in zip(starts, tensors, strict=True)]


def version_of(tensor: Tensor) -> int:
    """Returns how often torch has written to the tensor. It keeps no count for one made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_state(parameter: Tensor) -> Hashable:
    """Changes whenever the parameter's gradient is replaced or added to. It is `None` without a gradient."""
    return None if (gradient := parameter.grad) is None else (id(gradient), version_of(gradient))


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, empty and meta ones included."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
