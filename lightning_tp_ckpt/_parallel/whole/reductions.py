"""The rules for sums, norms and extremes: each rank reduces its shard, and then all reduce the ranks' results."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._parallel.styles.collectives import needs_grad
from lightning_tp_ckpt._parallel.whole import moves
from lightning_tp_ckpt._parallel.whole.calls import TorchCall
from lightning_tp_ckpt._parallel.whole.moves import Form, is_sharded, share_of, wrapped
from lightning_tp_ckpt._sharding import layout
from lightning_tp_ckpt._sharding.layout import local, sharded_axes, sharded_dim, with_dims


def _across(part: Tensor, form: Form, axes: Sequence[int], action: str) -> Tensor:
    """Returns the parts of all ranks along `axes`, stacked."""
    form.meet(action, axes)
    coordinate, place, count = form.mesh.get_coordinate() or (), 0, 1
    for axis in axes:
        place, count = place * form.mesh.size(axis) + coordinate[axis], count * form.mesh.size(axis)
    padding = (0, 0) * part.ndim + (place, count - place - 1)
    return moves.summed(torch.nn.functional.pad(part.unsqueeze(0), padding), form, axes)


def _sum_options(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> tuple[Any, ...]:
    return None, dim, keepdim, dtype


def _norm_options(
    input: Tensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    p: Any = None,
    out: None = None,
    dtype: Any = None,
) -> tuple[Any, ...]:
    order = ord if p is None else p
    return 2 if order in (None, "fro") else order, dim, keepdim, dtype


def reduction(call: TorchCall) -> Any:
    """Takes a sum, a mean or a norm, in at least 32 bits: of each shard, and then of the ranks' results."""
    tensor, is_norm = call.tensors[0], call.name.endswith("norm")
    if len(call.tensors) > 1 or not (isinstance(tensor, DTensor) and is_sharded(tensor)):
        return NotImplemented
    try:
        order, dim, keepdim, dtype = (_norm_options if is_norm else _sum_options)(*call.args, **call.kwargs)
    except TypeError:  # numpy's names for the arguments
        return NotImplemented
    is_matrix_norm = call.name == "linalg_norm" and (len(call.args) > 1 or "ord" in call.kwargs)
    if is_matrix_norm or (is_norm and not _is_joinable(order, tensor)):
        return NotImplemented
    if not (tensor.is_floating_point() or (call.name == "sum" and not tensor.is_complex())):
        return NotImplemented
    listed = [dim] if isinstance(dim, int) else dim or range(tensor.ndim)
    if not all(-tensor.ndim <= d < tensor.ndim for d in listed):
        return NotImplemented
    dims, form = sorted({d % tensor.ndim for d in listed}), Form.of(tensor)
    reduce: Any = functools.partial(torch.linalg.vector_norm, ord=order) if is_norm else torch.sum
    dtype = dtype or (tensor.dtype if tensor.is_floating_point() else torch.int64)
    exact = torch.promote_types(torch.promote_types(tensor.dtype, dtype), torch.float32)
    part = reduce(share_of(tensor), dim=dims, keepdim=keepdim, dtype=exact if dtype.is_floating_point else dtype)
    if axes := [axis for axis, placement in enumerate(form.placements) if sharded_dim(placement) in dims]:
        part = reduce(_across(part, form, axes, call.name), dim=0)
    part = (part / math.prod(tensor.shape[d] for d in dims) if call.name == "mean" else part).to(dtype)
    kept = [d for d in range(tensor.ndim) if keepdim or d not in dims]
    placements = with_dims(form.placements, {d: place for place, d in enumerate(kept) if d not in dims})
    if not sharded_axes(placements):
        return call.result(part, form)
    shape = tuple(1 if d in dims else tensor.shape[d] for d in kept)
    return wrapped(part.contiguous(), form._replace(placements=placements, shape=shape))


def _is_joinable(order: object, tensor: DTensor) -> bool:
    """Returns whether the norm is that of the shards' norms. The largest value has none in an empty shard."""
    if not isinstance(order, int | float) or order <= 0:
        return False
    return order < math.inf or not (needs_grad(tensor) or _has_empty_shards(tensor))


def _has_empty_shards(tensor: DTensor) -> bool:
    cuts = layout.layout_of(tensor)
    return 0 in layout.local_shape(cuts, tuple(cut.ways - 1 for cut in cuts.cuts))


def extreme(call: TorchCall) -> Any:
    """Takes `max`, `min`, `any` or `all` of all elements."""
    tensor = call.tensors[0]
    if len(call.args) > 1 or call.kwargs:
        return NotImplemented
    if not isinstance(tensor, DTensor) or not is_sharded(tensor) or needs_grad(tensor) or _has_empty_shards(tensor):
        return NotImplemented
    part, form = call.func(local(tensor)), Form.of(tensor)
    parts = _across(
        part.to(torch.promote_types(part.dtype, torch.uint8)), form, sharded_axes(form.placements), call.name
    )
    return call.result(call.func(parts.to(part.dtype)), form)


def norms(call: TorchCall) -> Any:
    """Takes `_foreach_norm`, as torch's clipping calls it, with one all-reduce for each way of sharding."""
    order, *_ = (*call.args[1:], call.kwargs.get("ord", 2))
    cut = [tensor for tensor in call.tensors if isinstance(tensor, DTensor) and is_sharded(tensor)]
    if len(call.args) > 2 or "dtype" in call.kwargs or not all(_is_joinable(order, tensor) for tensor in cut):
        return NotImplemented
    kinds: dict[object, list[DTensor]] = {}
    for tensor in cut:
        kinds.setdefault((tensor.device_mesh, tensor.dtype, *sharded_axes(tensor.placements)), []).append(tensor)
    found = {}
    for alike in kinds.values():
        form, exact = Form.of(alike[0]), torch.promote_types(alike[0].dtype, torch.float32)
        parts = torch.stack(torch._foreach_norm([*map(share_of, alike)], order, dtype=exact))
        joint = torch.linalg.vector_norm(_across(parts, form, sharded_axes(form.placements), "norm"), order, 0)
        for tensor, norm in zip(alike, joint.to(alike[0].dtype.to_real()), strict=True):
            found[id(tensor)] = call.result(norm, form)
    return [found[id(t)] if id(t) in found else torch.linalg.vector_norm(t, order) for t in call.tensors]
