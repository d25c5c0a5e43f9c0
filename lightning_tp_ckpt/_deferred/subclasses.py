"""Tensor subclasses, such as torchao's quantized weights, which are saved and loaded in torch's own way.

A wrapper keeps its values in inner tensors, and only its class knows how those relate to its own elements. So its
inner tensors are streamed like any others, but it can be neither cut into shards nor put together from them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import CPU, is_wrapper
from lightning_tp_ckpt._base.trees import Path, freeze, tensors_in, thaw
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, has_extras, is_dense_tensor
from lightning_tp_ckpt._sharding.dtensors import shard_whole
from lightning_tp_ckpt._sharding.layout import local, locate


def is_bare(value: Any) -> bool:
    """Tells whether this is a dense tensor, perhaps sharded or deferred, that its shape, dtype and values describe."""
    kind = type(value._local_tensor if isinstance(value, DTensor) else value)
    return kind is DeferredTensor or ((kind is Tensor or issubclass(kind, nn.Parameter)) and is_dense_tensor(value))


def is_only_values(tensor: Tensor) -> bool:
    """Tells whether a save may write a bare tensor in its place. Else torch's own way of pickling it keeps more."""
    return is_bare(tensor) and (isinstance(tensor, DTensor | DeferredTensor) or not has_extras(tensor))


def is_cut(tensor: Tensor) -> bool:
    """Tells whether this is a DTensor whose local tensor is not the whole."""
    if not isinstance(tensor, DTensor):
        return False
    place = locate(tensor)
    return place is None or bool(place[0].cuts) or _is_partial(tensor)


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def stored_tensors(tree: object, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Like `tensors_in`, but in the place of a wrapper it yields the tensors that hold its values."""
    for place, tensor in tensors_in(tree, path):
        if type(tensor) is DeferredTensor or is_dense_tensor(tensor) or is_cut(tensor):
            yield place, tensor
        elif is_wrapper(own := local(tensor)):
            yield from stored_tensors(vars(own), place)
        else:
            yield place, own


def with_inner_shards(value: Any, like: Tensor) -> Any:
    """Cuts a wrapper's inner tensors as those of `like` are, which is what quantizing a sharded layer gives."""
    inner = {path: t for path, t in stored_tensors(like) if path and isinstance(t, DTensor)}
    shards = {
        id(whole): shard_whole(whole, sharded.device_mesh, sharded.placements)
        for path, whole in (stored_tensors(value) if inner else ())
        if (sharded := inner.get(path)) is not None and sharded.shape == whole.shape and not _is_partial(sharded)
    }
    return thaw(*freeze(value, lambda t: shards.get(id(t), t) if is_bare(t) else None)) if shards else value


def reduce_whole(tensor: Tensor) -> Any:
    """Returns what `torch.save` pickles for a tensor that is not cut. A wrapper is put on the CPU, as its bytes are."""
    own = local(tensor) if isinstance(tensor, DTensor) else tensor
    reduced: Any = own.__reduce_ex__(2)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    rebuild, kind, arguments, state = reduced[1]
    if rebuild is torch._utils._rebuild_wrapper_subclass:
        arguments = tuple(CPU if isinstance(argument, torch.device) else argument for argument in arguments)
    return reduced[0], (rebuild, kind, arguments, state)
