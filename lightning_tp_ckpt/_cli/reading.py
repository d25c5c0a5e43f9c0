"""Opens a checkpoint for a command, which reads its tensors a few megabytes at a time."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import ByteBuffer, describe_kind, is_wrapper
from lightning_tp_ckpt._base.names import unwrapped
from lightning_tp_ckpt._base.trees import dotted, tensors_in
from lightning_tp_ckpt._deferred.sources import InMemoryTensor, TensorSource
from lightning_tp_ckpt._deferred.subclasses import stored_tensors
from lightning_tp_ckpt._deferred.tensor import is_dense_tensor, source_of
from lightning_tp_ckpt._formats.contents import Opened
from lightning_tp_ckpt._formats.opening import open_checkpoint
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._integrations.transformers.from_config import require_all_shards
from lightning_tp_ckpt._sharding.boxes import Box

_STEP_ELEMENTS = 2**20


class OpenCheckpoint:
    def __init__(self, location: str, reader: Reader, training: bool) -> None:
        self.reader = reader
        self.opened = self.open(location, training)
        self.tree = self.opened.tree
        self._buffer = ByteBuffer(torch.empty(_STEP_ELEMENTS * torch.complex128.itemsize, dtype=torch.uint8))

    def open(self, location: str, training: bool = False) -> Opened:
        """Indexes a checkpoint. Its tensors can then be read through this object."""
        try:
            with torch.sparse.check_sparse_tensor_invariants():  # an export would follow an index that is out of range
                opened = open_checkpoint(location, self.reader, training)
            require_all_shards(opened)
            return opened
        except CheckpointError as error:
            raise CheckpointError(f"{location}: {error}".replace("pass weights_only=False", "pass --trust")) from error

    def stream(self, source: TensorSource) -> Iterator[Tensor]:
        """Yields the tensor in row-major order. Each part overwrites the last, as fresh ones fragment the heap."""
        for box in Box.whole(source.shape).split(_STEP_ELEMENTS):
            if box.numel:
                self.reader.read([(source, box, part := self._buffer.tensor(0, box.size, source.dtype))])
                yield part

    def source(self, tensor: Tensor, name: str) -> TensorSource:
        if is_dense_tensor(tensor) and not tensor.is_meta:
            return source_of(tensor) or InMemoryTensor(tensor)
        if is_wrapper(tensor) or tensor.is_nested or tensor.is_meta:
            raise CheckpointError(
                f"{name} is a {describe_kind(tensor)}, which has no dense values to compare or export"
            )
        self.reader.budget.spend("tensors", tensor.numel() * tensor.itemsize)
        return InMemoryTensor(tensor.dequantize() if tensor.is_quantized else tensor.to_dense())

    def tensors(self, tree: object) -> dict[str, TensorSource]:
        """Lists the tensors by name. A wrapper, sparse or nested one counts as those that torch stores for it."""
        found = {}
        for path, whole in stored_tensors(tree):
            is_composite = whole.is_nested or whole.layout is not torch.strided
            for inner, tensor in tensors_in(whole.__reduce_ex__(2)[1] if is_composite else whole, path):
                if not tensor.is_meta:
                    found[unwrapped(dotted(inner))] = self.source(tensor, dotted(inner))
        return found

    def check(self) -> None:
        """Raises if a CRC of what has been read is wrong."""
        self.reader.check([self.reader.take_sums()])


@contextlib.contextmanager
def opening(location: str, trust: bool, training: bool = False) -> Iterator[OpenCheckpoint]:
    with contextlib.closing(Reader(verify=True, weights_only=not trust)) as reader:
        yield OpenCheckpoint(location, reader, training)


def dtype_name(source: TensorSource) -> str:
    return str(source.dtype).removeprefix("torch.")
