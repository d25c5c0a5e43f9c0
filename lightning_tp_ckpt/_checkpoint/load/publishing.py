"""Gives every rank what rank 0 holds, with deferred tensors whose values stay behind until they are needed."""

import hashlib
import pickle
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.trees import freeze, thaw
from lightning_tp_ckpt._checkpoint.load.whole_tensors import LiveGathers
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._comm.transport.fetch_server import TensorFetchServer
from lightning_tp_ckpt._deferred import views
from lightning_tp_ckpt._deferred.evaluator import Evaluator, Request
from lightning_tp_ckpt._deferred.sources import FileTensor, InMemoryTensor, PublishedTensor, TensorSource
from lightning_tp_ckpt._deferred.tensor import (
    DeferredScope,
    DeferredStorage,
    DeferredTensor,
    Extras,
    as_source,
    has_extras,
    is_ordinary,
    source_of,
)
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.boxes import Box, Shape

SMALL_BYTES = 2**20
_GENERATOR_BYTES, _ALL_SMALL_BYTES = 2**16, 8 * 2**20

_Geometry = tuple[Shape, Shape, int]
_Row = tuple[InMemoryTensor | tuple[int, Shape, torch.dtype], _Geometry | None]
"""A tensor as it travels, in plain tuples, which pickle several times as fast as named ones.

First come its values, or else the fields of its storage's `PublishedTensor`, in one tuple that its aliases share. Then
its shape, strides and offset, unless it is all of that storage.
"""


class Publisher:
    """Every rank makes one. Its tensors live in `scope`, and read through rank 0 when they need values."""

    def __init__(self, control: ControlGroup, reader: Reader) -> None:
        self._control, self._reader = control, reader
        self.sources: list[TensorSource] = []
        """On rank 0: what the `PublishedTensor` of each number stands for."""
        self.server = TensorFetchServer(control, lambda s, box, out: reader.read_checked(self.resolved(s), box, out))
        self._evaluator = Evaluator(self._fetch)
        self.scope = DeferredScope(self._read)
        self.gathers = LiveGathers(control)

    def close(self) -> None:
        self.server.close()
        self.sources.clear()
        self._evaluator.forget()

    def publish(self, tree: object, bulk: Callable[[Any], Collection[int]]) -> Any:
        """Returns a copy of rank 0's `tree` on every rank, whose tensors are deferred.

        Small ones arrive as ordinary tensors, up to a few MiB in all, unless `bulk(tree)` lists their ids: those are
        left to a planned transfer.
        """
        frame, rows = self._control.from_root(lambda: self._pack(tree, bulk(tree)))
        storages: dict[int, DeferredStorage] = {}
        tensors = []
        for data, geometry in rows:
            if isinstance(data, InMemoryTensor):
                tensor = data.values
            else:
                if (storage := storages.get(id(data))) is None:
                    storage = storages[id(data)] = DeferredStorage(PublishedTensor(*data), self.scope)
                shape, stride, offset = geometry or (storage.source.shape, None, 0)
                tensor = DeferredTensor.over(storage, shape, stride, offset, storage.source.dtype)
            tensors.append(tensor)
        return thaw(frame, tensors)

    def publish_unless_equal(self, tree: object, bulk: Callable[[Any], Collection[int]]) -> Any:
        """Like `publish`, but makes no copy if every rank has an equal `tree` already, as when no hook edited it."""
        is_shared = self._control.share(_digest(tree), lambda digests: None not in digests and len(set(digests)) == 1)
        return tree if is_shared else self.publish(tree, bulk)

    def resolved(self, source: TensorSource) -> TensorSource:
        """On rank 0: returns the expression in terms of files and memory."""
        if type(source) is PublishedTensor:
            return self.sources[source.number]
        return views.substituted(source, lambda leaf: self.resolved(leaf) if type(leaf) is PublishedTensor else leaf)

    def same(self, a: object, b: object) -> bool:
        """On rank 0: tells whether two entries of a state dict are equal. Published tensors are read in their files."""

        def in_files(value: object) -> object:
            source = source_of(value)
            return value if source is None else DeferredTensor(self.resolved(source), self._reader.scope)

        return a is b or self._reader.same(in_files(a), in_files(b))

    def _pack(self, tree: object, bulk: Collection[int]) -> tuple[bytes, list[_Row]]:
        def picked(tensor: Tensor) -> Tensor | None:
            if isinstance(tensor, DTensor):
                raise CheckpointError("a DTensor was put where only whole tensors can be loaded")
            return tensor if _travels(tensor) and not has_extras(tensor) else None

        frame, tensors = freeze(tree, picked, _reduce)
        small = _small(tensors, bulk)
        values = self._reader.read_whole(self.resolved(as_source(tensor)) for tensor in small)
        inline = dict(zip(map(id, small), map(InMemoryTensor, values), strict=True))
        storages: dict[int, tuple[int, Shape, torch.dtype]] = {}
        rows: list[_Row] = []
        for tensor in tensors:
            if id(tensor) in inline:
                rows.append((inline[id(tensor)], None))
                continue
            key, source, geometry = _as_view(tensor)
            if key not in storages:
                storages[key] = self._number(source), source.shape, source.dtype
            rows.append((storages[key], geometry))
        return frame, rows

    def _number(self, source: TensorSource) -> int:
        if type(source) is PublishedTensor:
            return source.number
        self.sources.append(source if type(source) is FileTensor else self.resolved(source))
        return len(self.sources) - 1

    def _read(self, source: TensorSource, box: Box, out: Tensor) -> None:
        source = self.gathers.with_values(source)
        with torch.inference_mode():  # may write to every kind of tensor
            self._evaluator.read_in_steps(source, box, out)

    def _fetch(self, requests: list[Request]) -> None:
        for request in requests:
            self.server.fetch(*request)


def _digest(tree: object) -> bytes | None:
    """Returns a digest of the tree, or `None` unless each tensor in it is still a whole published one."""

    def token(tensor: Tensor) -> int | None:
        source = source_of(tensor)
        if type(source) is not PublishedTensor:
            raise LookupError
        return None if has_extras(tensor) else source.number

    try:
        return hashlib.sha256(pickle.dumps(freeze(tree, token, _reduce))).digest()
    except Exception:  # also if it cannot be pickled, which matters on rank 0 alone
        return None


def _travels(tensor: Tensor) -> bool:
    return type(tensor) is DeferredTensor or is_ordinary(tensor)


def _reduce(tensor: Tensor) -> Any:
    """Parts a tensor's values from its extras. One that is not dense is pickled in torch's own way."""
    return (Extras.put_on, (Extras.of(tensor), tensor.detach())) if _travels(tensor) else NotImplemented


def _small(tensors: list[Tensor], bulk: Collection[int]) -> list[Tensor]:
    """Chooses the tensors whose values travel with the tree, smallest first."""
    # `Generator.set_state` reads memory without going through torch's dispatcher, so it needs an ordinary tensor.
    states = {id(t): t for t in tensors if t.dtype == torch.uint8 and t.ndim == 1 and len(t) <= _GENERATOR_BYTES}
    others = (t for t in tensors if id(t) not in states and (id(t) not in bulk or type(t) is not DeferredTensor))
    chosen, room = list(states.values()), _ALL_SMALL_BYTES
    for tensor in sorted(others, key=lambda tensor: tensor.nbytes):
        if tensor.nbytes <= min(room, SMALL_BYTES):
            chosen.append(tensor)
            room -= tensor.nbytes
    return chosen


def _as_view(tensor: Tensor) -> tuple[int, TensorSource, _Geometry | None]:
    """Returns a key that aliases share, their storage's source, and the tensor's place there if it is a part."""
    whole = isinstance(tensor, DeferredTensor) and tensor.is_whole()
    if not isinstance(tensor, DeferredTensor) or not (whole or tensor.is_plain_view()):
        return id(tensor), as_source(tensor), None
    storage = tensor.deferred
    source = storage.source if storage.values is None else InMemoryTensor(storage.values)
    return id(storage), source, None if whole else tensor.geometry()
