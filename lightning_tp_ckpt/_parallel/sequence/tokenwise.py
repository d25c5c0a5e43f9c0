"""The functions that treat each token by itself, and so run on a rank's own: those of norms, dropout and residuals.

A replicated operand, such as a norm's weight, has its gradient summed over the ranks. A rule that does not apply to
its arguments returns `NotImplemented`, and the tokens are gathered.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from lightning_tp_ckpt._parallel.sequence.shard import (
    RULES,
    TokenShard,
    as_shard,
    own_rows,
    rows_of,
    whole,
)
from lightning_tp_ckpt._parallel.styles.collectives import Group, fan_out
from lightning_tp_ckpt._parallel.whole.calls import is_in_place

_Arguments = Sequence[Any]
_Keywords = Mapping[str, Any]

_ELEMENTWISE = """
    add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv neg pow ipow square sqrt rsqrt
    reciprocal abs exp tanh sigmoid relu gelu silu clamp clip clamp_min clamp_max addcmul lerp where nan_to_num clone
    copy
"""
_CASTS = "to type type_as float half bfloat16 double"
_OVER_FEATURES = "mean sum var std amax"


def _elementwise(func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    shards = [tensor for tensor in tensors if isinstance(tensor, TokenShard)]
    if not shards or "out" in kwargs or (func.__name__ == "where" and len(args) + len(kwargs) == 1):
        return NotImplemented
    largest = max(shards, key=lambda shard: (math.prod(shard.shape[:-1]), shard.ndim, shard.shape[-1]))
    shape, group = largest.shape, largest.values_.group
    in_place = is_in_place(func, kwargs)
    if not all(_fits(tensor, shape, group) for tensor in tensors) or (in_place and not isinstance(args[0], TokenShard)):
        return NotImplemented

    def own(value: Any) -> Any:
        return _own(value, shape, group) if isinstance(value, Tensor) else value

    first, *others = map(own, args or [None])
    first = first.clone() if in_place else first  # an earlier function may have kept it for the backward pass
    rows = func(*(first, *others)[: len(args)], **{name: own(value) for name, value in kwargs.items()})
    if not isinstance(rows, Tensor):
        return NotImplemented
    result = as_shard(rows, (*shape[:-1], rows.shape[-1]), group)
    return args[0].copy_(result) if in_place else result


def _fits(tensor: Tensor, shape: torch.Size, group: Group) -> bool:
    if isinstance(tensor, DTensor) or (isinstance(tensor, TokenShard) and tensor.values_.group != group):
        return False
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(a in (1, b) for a, b in pairs)


def _own(tensor: Tensor, shape: torch.Size, group: Group) -> Tensor:
    """Returns what this rank's tokens need of an operand."""
    if tensor.shape[:-1] == shape[:-1]:
        return rows_of(tensor, group)
    tensor = whole(tensor)  # a shard with fewer tokens, such as positions that all samples share
    if math.prod(tensor.shape[:-1]) == 1:
        return fan_out(tensor.flatten() if tensor.ndim > 1 else tensor, group)
    return own_rows(fan_out(tensor, group).expand(*shape[:-1], -1), group).clone()


def _cast(func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    shard, *others = args
    if not isinstance(shard, TokenShard) or not (others or kwargs or func is not Tensor.type):
        return NotImplemented
    others = [other._local_tensor if isinstance(other, TokenShard) else other for other in others]
    rows = rows_of(shard, group := shard.values_.group)
    if (result := func(rows, *others, **kwargs)) is rows:
        return shard
    return as_shard(result, shard.shape, group) if result.device == rows.device else NotImplemented


def _over_features(func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    options = dict(kwargs)
    dim = args[1] if len(args) > 1 else options.pop("dim", None)
    keeps = options.get("keepdim") or (func.__name__ not in ("var", "std") and args[2:] == (True,))
    if not (args and keeps and _is_last(dim, args[0])):
        return NotImplemented
    return _elementwise(func, (args[0], -1, *args[2:]), options)


def _is_last(dim: object, tensor: Tensor) -> bool:
    return (dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim) in (-1, tensor.ndim - 1)


def _vector_norm(func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    if not (args and _is_last(kwargs.get("dim"), args[0]) and (kwargs.get("keepdim") or func is F.normalize)):
        return NotImplemented
    options = {name: value for name, value in kwargs.items() if name != "out" or value is not None}
    return _elementwise(func, args, options | {"dim": -1})


def _norm(func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    return _elementwise(func, args, kwargs) if len(args) > 1 and len(args[1]) == 1 else NotImplemented


def _dropout(func: Any, args: _Arguments, kwargs: _Keywords) -> Any:
    """Draws one device's mask, and keeps this rank's part. So the generators stay equal, and no two parts alike."""
    if func is not F.dropout or not (kwargs["training"] and 0 < (rate := kwargs["p"]) < 1):
        return args[0] if func is F.dropout and (not kwargs["training"] or kwargs["p"] == 0) else NotImplemented
    shard, group = args[0], args[0].values_.group
    kept = rows_of(F.dropout(shard._local_tensor.new_ones(shard.shape), rate), group) != 0
    result = as_shard(rows_of(shard, group) * kept * (1 / (1 - rate)), shard.shape, group)
    return shard.copy_(result) if kwargs["inplace"] else result


def register() -> None:
    RULES.update(dict.fromkeys(_ELEMENTWISE.split(), _elementwise) | dict.fromkeys(_CASTS.split(), _cast))
    RULES.update(dict.fromkeys(_OVER_FEATURES.split(), _over_features))
    RULES.update(dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "normalize"), _vector_norm))
    RULES.update(layer_norm=_norm, rms_norm=_norm, dropout=_dropout)
