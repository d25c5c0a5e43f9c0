"""Where tokens meet the parallel layers: a colwise layer gathers them, and a rowwise one scatters its sum."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import allow_in_graph
from torch.nn import functional as F

from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._parallel.sequence.shard import TokenShard, as_shard, rows_of, shape_of
from lightning_tp_ckpt._parallel.styles.collectives import Group, all_gather, all_reduce, needs_grad, reduce_scatter
from lightning_tp_ckpt._parallel.styles.sharing import computing_dtype
from lightning_tp_ckpt._sharding.layout import chunk


class _Again:
    """Gathers an input again in the backward pass, once for all layers that have taken it."""

    def __init__(self, group: Group, count: int) -> None:
        self._group, self._count, self.layers = group, count, 0
        self._kept: tuple[int, int, Tensor] | None = None  # the pass, how many layers are still to come, and the input

    def gather(self, rows: Tensor) -> Tensor:
        task = torch._C._current_graph_task_id()
        if self._kept is not None and self._kept[0] == task:
            _, left, whole = self._kept
        else:  # in another shape, or a compiler would take it for the forward pass's call, and keep that result
            left, whole = self.layers, all_gather(rows.unsqueeze(1), self._group, self._count, 0, (), True).squeeze(1)
        self._kept = (task, left - 1, whole) if left > 1 else None
        return whole


class _Gathered:
    """An input that has been gathered, until it is freed or the next rowwise layer runs."""

    def __init__(self, shard: TokenShard, dtype: torch.dtype) -> None:
        group, count, key = shard.values_.group, math.prod(shape_of(shard)[:-1]), id(shard)
        self.source, self.state = weakref.ref(shard, lambda _: _gathered.pop(key, None)), _state_of(shard, dtype)
        self.rows = rows_of(shard, group).to(dtype)
        self.whole = all_gather(self.rows, group, count, 0, (), True)
        self.again = _Again(group, count)


_gathered: dict[int, _Gathered] = {}


def _state_of(shard: Any, dtype: torch.dtype) -> object:
    return shard.values_, version_of(shard), needs_grad(shard), dtype, torch._C._current_graph_task_id()


class _Product(torch.autograd.Function):
    """A linear layer that keeps only this rank's rows of its input."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, again: _Again) -> Tensor:
        ctx.again = again
        again.layers += ctx.needs_input_grad[2]
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weight)
        return F.linear(whole, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        for_weight = grad.T @ ctx.again.gather(rows) if needs[2] else None
        return grad @ weight if needs[0] else None, None, for_weight, grad.sum(0) if needs[3] else None, None


@allow_in_graph
def on_all_tokens(shard: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear` of all tokens, with this rank's part of a layer's outputs."""
    dtype = computing_dtype(shard)
    if (known := _gathered.get(id(shard))) is None or known.state != _state_of(shard, dtype):
        known = _gathered[id(shard)] = _Gathered(shard, dtype)
    if torch.is_autocast_enabled(weight.device.type):
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if torch.is_grad_enabled():
        output = _Product.apply(known.whole, known.rows, weight, bias, known.again)
    else:
        output = F.linear(known.whole, weight, bias)
    return output.view(*shape_of(shard)[:-1], output.shape[-1])


@allow_in_graph
def on_own_tokens(shard: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear` with a replicated weight, which must have been fanned out."""
    rows = F.linear(rows_of(shard, group := shard.values_.group), weight, bias)
    return as_shard(rows, (*shape_of(shard)[:-1], rows.shape[-1]), group)


@allow_in_graph
def scatter_sum(term: Tensor, group: Group) -> Tensor:
    """Returns the sum of the ranks' terms: as a `TokenShard`, unless some rank would have no token."""
    _gathered.clear()
    count = math.prod(term.shape[:-1])
    if term.ndim < 2 or not term.numel() or not chunk(count, group[1], group[1] - 1)[1]:
        return all_reduce(term, group)
    return as_shard(reduce_scatter(term.reshape(count, term.shape[-1]), group), term.shape, group)
