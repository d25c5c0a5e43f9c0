"""Turns the storages that a torch file's pickle refers to into deferred tensors, and checks each view of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import is_plain, row_major
from lightning_tp_ckpt._base.threads import note_progress
from lightning_tp_ckpt._base.trees import dotted
from lightning_tp_ckpt._deferred import operators
from lightning_tp_ckpt._deferred.sources import MAX_DIMS, MAX_TENSORS, Blob, FileTensor, TensorSource
from lightning_tp_ckpt._deferred.subclasses import stored_tensors
from lightning_tp_ckpt._deferred.tensor import DeferredStorage, DeferredTensor
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.boxes import Box, Shape, is_dense, span

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_GENERATOR_BYTES = 2**16  # a uint8 storage up to this size may be a generator's state


class FileTensors:
    """Makes the tensors of one pickle. `blob_for(key, size)` finds a storage's bytes.

    The legacy format tells where they are only after the pickle. It passes no `blob_for`, and calls `locate` then.
    """

    def __init__(self, reader: Reader, blob_for: Callable[[str, int], Blob] | None = None) -> None:
        self.reader, self._blob_for = reader, blob_for
        self._storages: dict[str, DeferredStorage] = {}
        self._count = 0
        self.sizes: dict[str, tuple[int, int]] = {}
        """The bytes in each storage, and in one of its elements as the file counts them."""
        self._raw: dict[str, torch.UntypedStorage] = {}
        self._keys: dict[int, str] = {}

    def tensor(self, key: str, size: int, dtype: torch.dtype, offset: int, shape: Shape, stride: Shape) -> Tensor:
        """Returns a deferred view of the storage `key`, which has `size` bytes, and pays for it from the budget."""
        extents, steps, is_whole = _storage_layout(size, dtype, offset, len(shape), *shape, *stride)
        if self.sizes.setdefault(key, (size, 1))[0] != size:
            raise _misfit(shape)
        self._count_one()
        storage = self._storages.get(key)
        # A tied tensor shares its memory, unless it is small enough to be sent to the ranks by value.
        stored = size if storage is None else min(size, _GENERATOR_BYTES) * is_whole
        self.reader.budget.spend("tensors", stored + (0 if is_whole else math.prod(shape) * dtype.itemsize))
        if storage is None:
            source = self._source(key, extents, steps, dtype)
            storage = self._storages[key] = DeferredStorage(source, self.reader.scope)
            if is_whole:
                return DeferredTensor.over(storage, extents, None, 0, dtype)
        return DeferredTensor.over(storage, shape, stride, offset, dtype)

    def from_reference(self, reference: Any, offset: int, shape: Shape, stride: Shape, trains: Any, _: Any) -> Tensor:
        """Takes the arguments of torch's `_rebuild_tensor_v2`, with a storage's reference in the storage's place."""
        _kind, dtype, key, _device, count = reference
        tensor = self.tensor(key, int.__mul__(count, dtype.itemsize), dtype, offset, shape, stride)
        return tensor.requires_grad_() if trains else tensor

    def persistent_load(self, reference: Any) -> torch.TypedStorage:
        """Gives torch's unpickler a storage on the meta device, which only stands for its key.

        Quantized tensors and generators take memory without going through torch's dispatcher, so theirs is real.
        """
        kind, storage_type, key, device, count, *view = reference
        if kind not in ("storage", b"storage") or not isinstance(device, str | bytes) or any(view):
            raise CheckpointError("the file is damaged, or comes from a version of torch before 0.4")
        dtype = torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype
        if key not in self._raw:
            self._count_one()
            size = count * dtype.itemsize
            self.sizes[key] = size, dtype.itemsize
            is_bytes = dtype == torch.uint8 and storage_type is not torch.UntypedStorage
            if dtype in _QUANTIZED or (is_bytes and size <= _GENERATOR_BYTES):
                self._raw[key] = self.tensor(key, size, torch.uint8, 0, (size,), (1,)).untyped_storage()
            else:
                self._raw[key] = torch.UntypedStorage(size, device="meta")
                self._keys[self._raw[key]._cdata] = key
        return torch.storage.TypedStorage(wrap_storage=self._raw[key], dtype=dtype, _internal=True)

    def unset(self, dtype: torch.dtype) -> Tensor:
        """Returns an empty tensor whose `set_` takes one of our meta storages."""
        tensor = DeferredTensor(operators.zeros((0,), dtype), self.reader.scope)

        def set_(raw: torch.UntypedStorage, offset: int, shape: Shape, stride: Shape) -> Tensor:
            del vars(tensor)["set_"]
            tensor.rebind(self.tensor(self._keys[raw._cdata], raw.nbytes(), dtype, offset, shape, stride))
            return tensor

        vars(tensor)["set_"] = set_
        return tensor

    def locate(self, blob_for: Callable[[str, int], Blob]) -> None:
        """Points the tensors of a legacy file at their bytes. Until now they were zeros."""
        self._blob_for = blob_for
        for key, storage in self._storages.items():
            shape = storage.source.shape
            source = self._source(key, shape, row_major(shape), storage.source.dtype)
            if storage.values is None:
                storage.source = source
            else:
                self.reader.read_checked(source, Box.whole(source.shape), storage.values)

    def checked(self, tree: object) -> object:
        """Refuses what is too large or is one rank's shard, and notes what to call each tensor in an error."""
        invariants = torch.sparse.check_sparse_tensor_invariants  # an index out of range would be followed later
        with invariants(self.reader.weights_only or invariants.is_enabled()):
            torch._utils._validate_loaded_sparse_tensors()
        for count, (path, tensor) in enumerate(stored_tensors(tree)):
            _require_room(count)
            if isinstance(tensor, DeferredTensor):
                if isinstance(source := tensor.deferred.source, FileTensor):
                    self.reader.names.setdefault(source.blob, path)
            elif isinstance(tensor, DTensor):
                raise CheckpointError(
                    f"{dotted(path)} is one rank's shard of a DTensor, not a whole tensor\n"
                    "Save with this package's save_checkpoint, which gathers the shards."
                )
            elif is_plain(tensor) or tensor.is_quantized:  # a pickle may call a constructor with any size
                self.reader.budget.spend("tensors", tensor.nbytes)
        return tree

    def _source(self, key: str, shape: Shape, stride: Shape, dtype: torch.dtype) -> TensorSource:
        if self._blob_for is None:
            return operators.zeros(shape, dtype)
        return FileTensor(self._blob_for(key, self.sizes[key][0]), 0, shape, stride, dtype)

    def _count_one(self) -> None:
        self._count += 1
        _require_room(self._count // 2)
        note_progress()


@functools.lru_cache(maxsize=1024, typed=True)
def _storage_layout(size: int, dtype: torch.dtype, offset: int, ndim: int, *numbers: int) -> tuple[Shape, Shape, bool]:
    """Checks a view of a storage of `size` bytes. Returns the storage's shape and stride, and whether the view is that.

    `numbers` are the view's shape and then its stride, spread out so that the cache tells 1 from 1.0.
    """
    shape, stride, itemsize = numbers[:ndim], numbers[ndim:], dtype.itemsize
    if not len(stride) == ndim <= MAX_DIMS or any(type(n) is not int or n < 0 for n in (size, offset, *numbers)):
        raise CheckpointError("the file is damaged: a tensor has an impossible shape")
    reach = span(shape, stride) * itemsize
    if reach and offset * itemsize + reach > size:
        raise _misfit(shape)
    extents = shape if reach == size and is_dense(shape, stride) else (size // itemsize,)
    return extents, row_major(extents), (extents, row_major(extents), 0) == (shape, stride, offset)


def _misfit(shape: Shape) -> CheckpointError:
    return CheckpointError(f"the file is damaged: a tensor of shape {tuple(shape)} does not fit its storage")


def _require_room(count: int) -> None:
    if count >= MAX_TENSORS:
        raise CheckpointError(f"it holds more than the limit of {MAX_TENSORS} tensors")
