"""Gives every rank what rank 0 holds, with deferred tensors whose values stay behind until they are needed."""

import pickle
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._base.trees import freeze, thaw
from lightning_tp_ckpt._comm.control import ControlGroup
from lightning_tp_ckpt._comm.fetch_server import TensorFetchServer
from lightning_tp_ckpt._deferred import sources, views
from lightning_tp_ckpt._deferred.evaluator import Evaluator, Request
from lightning_tp_ckpt._deferred.sources import InMemoryTensor, LiveTensor, PublishedTensor, TensorSource
from lightning_tp_ckpt._deferred.tensor import DeferredScope, DeferredStorage, DeferredTensor, is_dense_tensor
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.boxes import Box, Shape
from lightning_tp_ckpt._sharding.dtensors import gather_whole

_GENERATOR_BYTES, _SMALL_BYTES, _ALL_SMALL_BYTES = 2**16, 2**20, 8 * 2**20


class _Token(NamedTuple):
    """A tensor as it travels: its values, or a view of a numbered storage."""

    source: TensorSource
    storage: int
    geometry: tuple[Shape, Shape, int] | None
    trainable: bool | None
    """`requires_grad` of a `Parameter`, and `None` for any other tensor."""


class Publisher:
    """Every rank makes one. Its tensors live in `scope`, and read through rank 0 when they need values."""

    def __init__(self, control: ControlGroup, reader: Reader) -> None:
        self._control, self._reader = control, reader
        self._published: list[TensorSource] = []
        self._server = TensorFetchServer(control, lambda s, box, out: reader.read_checked(self.resolved(s), box, out))
        self._evaluator = Evaluator(self._fetch)
        self.scope = DeferredScope(self._read)

    @property
    def bytes_sent(self) -> int:
        return self._server.bytes_sent

    def close(self) -> None:
        self._server.close()
        self._published.clear()
        self._evaluator.forget()

    @without_collection()
    def publish(self, tree: object, bulk: Callable[[Any], Collection[int]] = lambda _: ()) -> Any:
        """A copy of rank 0's `tree` on every rank. Small tensors arrive as ordinary ones, up to a few MiB in all.

        `bulk(tree)` gives the ids of tensors that a planned transfer will move, and that stay deferred however small.
        """
        frame, tokens = self._control.from_root(lambda: self._pack(tree, bulk(tree)))
        storages: dict[int, DeferredStorage] = {}
        tensors = []
        for source, number, geometry, trainable in tokens:
            if isinstance(source, InMemoryTensor):
                tensor = source.values
            else:
                storage = storages.get(number) or storages.setdefault(number, DeferredStorage(source, self.scope))
                shape, stride, offset = geometry or (source.shape, None, 0)
                tensor = DeferredTensor.over(storage, shape, stride, offset, source.dtype)
            tensors.append(tensor if trainable is None else nn.Parameter(tensor, trainable))
        return thaw(frame, tensors)

    def resolved(self, source: TensorSource) -> TensorSource:
        """On rank 0: the expression in terms of files and memory."""
        if type(source) is PublishedTensor:
            return self._published[source.number]
        return views.substituted(source, lambda leaf: self.resolved(leaf) if type(leaf) is PublishedTensor else leaf)

    def _pack(self, tree: object, bulk: Collection[int]) -> tuple[bytes, list[_Token]]:
        def picked(tensor: Tensor) -> Tensor | None:
            if type(tensor) is DeferredTensor:
                return tensor
            if isinstance(tensor, DTensor):
                raise CheckpointError("a DTensor was put where only whole tensors can be loaded")
            ordinary = type(tensor) in (Tensor, nn.Parameter) and is_dense_tensor(tensor) and not tensor.is_meta
            return tensor if ordinary else None

        frame, tensors = freeze(tree, picked)
        small = _small({number: tensor for number, tensor in enumerate(tensors) if _may_travel(tensor, bulk)})
        values = self._reader.read_whole(self.resolved(_source(tensors[number])) for number in small)
        inline = dict(zip(small, values, strict=True))
        numbered: dict[Hashable, tuple[TensorSource, int]] = {}
        tokens = []
        for number, tensor in enumerate(tensors):
            trainable = tensor.requires_grad if type(tensor) is nn.Parameter or "_is_param" in vars(tensor) else None
            if number in inline:
                tokens.append(_Token(InMemoryTensor(inline[number]), -1, None, trainable))
                continue
            key, source, geometry = _as_view(tensor)
            if key not in numbered:
                numbered[key] = self._numbered(source), len(numbered)
            tokens.append(_Token(*numbered[key], geometry, trainable))
        return frame, tokens

    def _numbered(self, source: TensorSource) -> PublishedTensor:
        if type(source) is PublishedTensor:
            return source
        self._published.append(source if type(source) is sources.FileTensor else self.resolved(source))
        return PublishedTensor(len(self._published) - 1, source.shape, source.dtype)

    def _read(self, source: TensorSource, box: Box, out: Tensor) -> None:
        source = with_live_values(source)
        with torch.inference_mode():  # may write to every kind of tensor
            self._evaluator.read_in_steps(source, box, out)

    def _fetch(self, requests: list[Request]) -> None:
        for request in requests:
            self._server.fetch(*request)


def _may_travel(tensor: Tensor, bulk: Collection[int]) -> bool:
    return id(tensor) not in bulk or not isinstance(tensor, DeferredTensor) or _may_be_generator(tensor)


def _may_be_generator(tensor: Tensor) -> bool:
    """`Generator.set_state` reads memory without going through torch's dispatcher, so it needs an ordinary tensor."""
    return tensor.dtype == torch.uint8 and tensor.ndim == 1 and len(tensor) <= _GENERATOR_BYTES


def _small(tensors: dict[int, Tensor]) -> list[int]:
    chosen, room = [], _ALL_SMALL_BYTES
    for number in sorted(tensors, key=lambda number: tensors[number].nbytes):
        if (size := tensors[number].nbytes) <= min(room, _SMALL_BYTES) or _may_be_generator(tensors[number]):
            chosen.append(number)
            room -= size
    return chosen


def _source(tensor: Tensor) -> TensorSource:
    return tensor.source() if isinstance(tensor, DeferredTensor) else InMemoryTensor(tensor)


def _as_view(tensor: Tensor) -> tuple[Hashable, TensorSource, tuple[Shape, Shape, int] | None]:
    """A key that aliases share, the source of their storage, and the tensor's place there unless it is all of it."""
    whole = isinstance(tensor, DeferredTensor) and tensor.is_whole()
    if not isinstance(tensor, DeferredTensor) or not (whole or tensor.is_plain_view()):
        return id(tensor), _source(tensor), None
    storage = tensor.deferred
    source = storage.source if storage.values is None else InMemoryTensor(storage.values)
    return id(storage), source, None if whole else tensor.geometry()


def uses_model(source: TensorSource) -> bool:
    """Whether the expression reads a tensor of the model, so that only its own rank can evaluate it."""
    return type(source) is not PublishedTensor and any(type(leaf) is LiveTensor for leaf in sources.leaves(source))


def with_live_values(source: TensorSource) -> TensorSource:
    """The expression with the model's tensors whole. For a DTensor that is a collective call over its mesh."""
    gathered: dict[int, InMemoryTensor] = {}

    def whole(leaf: TensorSource) -> TensorSource:
        if not isinstance(leaf, LiveTensor):
            return leaf
        if leaf.tensor.is_meta:
            raise CheckpointError("the model's load code reads a tensor that is on the meta device, without values")
        return gathered.get(id(leaf)) or gathered.setdefault(id(leaf), InMemoryTensor(gather_whole(leaf.tensor)))

    return views.substituted(source, whole) if uses_model(source) else source


def shared_key(source: TensorSource) -> int | bytes | None:
    """A name for the expression that is the same on every rank that has it, or `None` if it is best left on its own."""
    if type(source) is PublishedTensor:
        return source.number
    kinds = {type(leaf) for leaf in sources.leaves(source)}
    return pickle.dumps(source) if PublishedTensor in kinds and can_be_sent(source) else None


def can_be_sent(source: TensorSource) -> bool:
    """Whether another rank can evaluate the expression without being sent much."""
    held = {id(leaf): leaf for leaf in sources.leaves(source) if isinstance(leaf, InMemoryTensor | LiveTensor)}.values()
    return not any(isinstance(leaf, LiveTensor) for leaf in held) and sum(map(sources.nbytes, held)) <= _SMALL_BYTES
