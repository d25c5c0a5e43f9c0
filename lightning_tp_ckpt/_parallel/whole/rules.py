"""The calls that run on the shards, with no gather. Each rule returns `NotImplemented` for a call that it cannot take.

DTensor's own rules refuse plain operands, misread fused shards, and leave sums pending where `.item()` would read one
rank's part. These go by our layouts. Whether a rule takes a call never depends on the rank.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._parallel.styles.collectives import needs_grad
from lightning_tp_ckpt._parallel.whole import edits, moves, reductions
from lightning_tp_ckpt._parallel.whole.calls import TorchCall, ViewOrigin, is_alias
from lightning_tp_ckpt._parallel.whole.loss import cross_entropy
from lightning_tp_ckpt._parallel.whole.moves import THREAD, Form, is_sharded, share_of, wrapped
from lightning_tp_ckpt._sharding import layout
from lightning_tp_ckpt._sharding.boxes import Shape
from lightning_tp_ckpt._sharding.layout import local, sharded_dim, with_dims

Rule = Callable[[TorchCall], Any]

# Elementwise, although torch has no operator of that name with the tag for it.
_ELEMENTWISE = (
    *("to", "type", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda", "pin_memory"),
    *("copy", "fill", "zero", "constant", "zeros_like", "ones_like", "empty_like", "full_like"),
    *("truediv", "floordiv", "mod", "and", "or", "xor", "invert", "isclose"),
)
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel")
_VIEWS = ("getitem", "select", "narrow", "t", "T", "mT", "transpose", "swapaxes", "permute", "movedim")


# Elementwise calls


def _common_dims(own: Sequence[int], result: Shape) -> dict[int, int]:
    """Returns an operand's dims that are not broadcast, each with its dim in the result."""
    return {dim: dim + len(result) - len(own) for dim, size in enumerate(own) if size == result[dim - len(own)]}


def _result_form(operands: Sequence[Tensor], target: Tensor | None) -> Form | None:
    """Keeps the operands' cuts, the earlier one's where they conflict. `None` if the result is to be whole.

    So the product of a sharded column and a sharded row is sharded both ways.
    """
    if target is not None:
        return Form.of(target) if isinstance(target, DTensor) else None
    cut = [tensor for tensor in operands if is_sharded(tensor)]
    if not cut and THREAD.in_step:  # a replicated parameter's state is a DTensor too
        cut = [tensor for tensor in operands if isinstance(tensor, DTensor)]
    if not cut:
        return None
    form = Form.of(next((tensor for tensor in cut if type(tensor) is not DTensor), cut[0]))
    if all(tensor is cut[0] or form.fits(tensor) or not tensor.ndim for tensor in operands):
        return form
    if form.kind.stays_dtensor and not THREAD.in_step and any(t.ndim and not isinstance(t, DTensor) for t in operands):
        return None  # a plain tensor may come from the batch, which differs between replicas
    shape = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in operands)))
    placements: list[Placement] = [Replicate()] * form.mesh.ndim
    for tensor in (tensor for tensor in cut if isinstance(tensor, DTensor) and tensor.device_mesh == form.mesh):
        for own, dim in _common_dims(tensor.shape, shape).items():
            cuts = {a: p for a, p in enumerate(with_dims(tensor.placements, {own: dim})) if not p.is_replicate()}
            if dim not in map(sharded_dim, placements) and all(placements[axis].is_replicate() for axis in cuts):
                placements = [cuts.get(axis, placement) for axis, placement in enumerate(placements)]
    return form._replace(placements=tuple(placements), shape=shape)


def _share(operand: Tensor, form: Form | None, action: str) -> Tensor:
    """Returns the part of `operand` that this rank needs for a result of that form."""
    if form is not None and form.fits(operand):
        return share_of(operand)  # type: ignore[arg-type]
    if form is None or not operand.ndim:
        return moves.gathered(operand, action)
    dims = {dim: own for own, dim in _common_dims(operand.shape, form.shape).items()}
    needed = form._replace(placements=with_dims(form.placements, dims), shape=operand.shape)
    return needed.part_of(operand if needed.fits(operand) else moves.gathered(operand, action))


def elementwise(call: TorchCall) -> Any:
    target = call.written[0] if call.written else None
    if THREAD.in_step and target is not None:
        _follow(target, call.tensors[1:])
    form = _result_form(call.tensors, target)
    if form is None or (call.name == "where" and len(call.args) + len(call.kwargs) == 1):
        return NotImplemented
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
        is_shared = bool(moves.data_axes(form.mesh)) and form.kind.stays_dtensor
        if any(not form.fits(t) and (t.requires_grad or is_shared) for t in call.tensors):
            return NotImplemented
    shares = {id(tensor): _share(tensor, form, call.name) for tensor in call.tensors}
    result, first = call.on(lambda tensor: shares[id(tensor)]), call.tensors[0]
    if isinstance(target, DTensor):
        moves.note_write(target, shares[id(target)])
        return target
    if result is shares[id(first)] and "memory_format" not in call.kwargs:
        return first
    if not isinstance(result, Tensor):
        return type(result)([wrapped(part, form) for part in result]) if isinstance(result, tuple) else result
    if len(call.tensors) == 1 and not first.is_contiguous():  # a fused optimizer needs its parameter's strides
        order = call.kwargs.get("memory_format", torch.preserve_format)
        return wrapped(result, form, torch.empty_like(_outline(first), memory_format=order).stride())
    return wrapped(result.contiguous(), form)


def _follow(statistic: Any, values: Sequence[Tensor]) -> None:
    """Shards an optimizer's replicated statistic as the value that is added to it.

    Adafactor's for rows and columns start out so. Their product is then sharded as the parameter is.
    """
    if not isinstance(statistic, DTensor) or is_sharded(statistic) or isinstance(statistic, torch.nn.Parameter):
        return
    alike = [value for value in values if is_sharded(value) and value.shape == statistic.shape]
    if alike and not getattr(statistic, "has_views", True) and statistic.view_of is None:  # type: ignore[attr-defined]
        layout.rebind(statistic, moves.scattered(local(statistic), Form.of(alike[0])))


def for_each(call: TorchCall) -> Any:
    """Takes a `foreach` or `fused` function, whose lists may mix all kinds of tensors, in one call."""
    lists = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, list | tuple)]
    rows = list(zip(*filter(tensors_of, lists), strict=True))
    if any(map(needs_grad, call.tensors)):
        return NotImplemented
    forms, shares = [], dict[int, Any]()
    for row in rows:
        if THREAD.in_step and call.written:
            _follow(row[0], row[1:])
        forms.append(form := _result_form(row, row[0] if call.written else None))
        if call.written is call.tensors and any(is_sharded(t) and not (form and form.fits(t)) for t in row):
            return NotImplemented
        for tensor in row:
            shares.setdefault(id(tensor), []).append(_share(tensor, form, call.name))
    results = call.on(lambda t: shares[id(t)].pop(0) if shares.get(id(t)) else moves.gathered(t, call.name))
    if call.written:
        edits.Writes.count += 1
        for target in call.written if THREAD.counts_edits else ():
            edits.count_edit(target)
        torch.autograd.graph.increment_version(call.written)
        return results and call.args[0]
    return [wrapped(r.contiguous(), form) if form else r for r, form in zip(results, forms, strict=True)]


def outer_product(call: TorchCall) -> Any:
    first, second = call.args if len(call.args) == len(call.tensors) == 2 else (None, None)
    if first is None or second is None or min(first.ndim, second.ndim) < 2 or first.shape[-1] * second.shape[-2] != 1:
        return NotImplemented
    return first * second


def equal(call: TorchCall) -> Any:
    """Communicates only for two different tensors of one shape, since `BaseFinetuning` compares all pairs."""
    first, second = call.tensors
    return first is second or (first.shape == second.shape and bool((first == second).all()))


# Views


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), device="meta", dtype=tensor.dtype)


def view(call: TorchCall) -> Any:
    """Takes a view in which each cut dim survives, or is merged with or split into dims that follow it."""
    tensor, rest = call.tensors[0], call.args[1:]
    if not (call.args and call.args[0] is tensor and isinstance(tensor, DTensor) and is_sharded(tensor)):
        return NotImplemented
    index = rest[0] if call.name == "getitem" and isinstance(rest[0], tuple) else rest
    if len(call.tensors) > 1 or (call.name == "getitem" and any(isinstance(entry, list | bool) for entry in index)):
        return _pick_rows(call, tensor, index) if call.name == "getitem" else NotImplemented

    def replay(whole: Tensor) -> Tensor:
        return call.func(whole, *rest, **call.kwargs)

    func, kwargs = call.func, call.kwargs
    seen, form = replay(outline := _outline(tensor)), Form.of(tensor)
    if seen is outline:
        return tensor
    if not is_alias(seen, outline):
        return func(tensor.clone(memory_format=torch.contiguous_format), *rest, **kwargs)
    cuts = layout.layout_of(tensor).cuts
    dims = {dim: _new_dim(tensor, seen, dim, cuts) for dim in set(map(sharded_dim, form.placements)) if dim is not None}
    is_reshape = call.name in _RESHAPES
    if None in dims.values() or seen.dtype != tensor.dtype or (call.name == "narrow" and seen.shape == tensor.shape):
        return NotImplemented
    share, sizes = share_of(tensor), list(seen.shape)
    for dim, new in dims.items():
        if seen.shape[new] != tensor.shape[dim] and not is_reshape:
            return NotImplemented
        sizes[new] = share.shape[dim] * seen.shape[new] // tensor.shape[dim]
    form = form._replace(placements=with_dims(form.placements, dims), shape=seen.shape)
    result = wrapped(share.view(sizes) if is_reshape else replay(share), form, seen.stride())
    result.view_of = ViewOrigin.of(tensor, replay, is_copy=False)
    return result


def _new_dim(tensor: Tensor, seen: Tensor, dim: int, cuts: Sequence[layout.Cut]) -> Any:
    """Returns the dim of the view `seen` that, cut as the tensor's `dim` is, gives each rank the same elements."""
    size, step = tensor.shape[dim], tensor.stride(dim)
    ways = math.prod(cut.ways for cut in cuts if cut.dim == dim)
    is_even = size % ways == 0 and not any(cut.parts for cut in cuts if cut.dim == dim)
    for new, (count, stride) in enumerate(zip(seen.shape, seen.stride(), strict=True)):
        is_cut_alike = count == size or (is_even and count % ways == 0)
        if size > 1 and count > 1 and count * stride == size * step and is_cut_alike:
            return new
    return None


def _pick_rows(call: TorchCall, tensor: DTensor, index: Sequence[object]) -> Any:
    """Takes `logits[mask]`: an index of tensors or lists that leaves the last dim, which is the only one cut."""
    form, last = Form.of(tensor), tensor.ndim - 1
    if form.kind.stays_dtensor or any(sharded_dim(p) not in (None, last) for p in form.placements):
        return NotImplemented
    used = sum(i.ndim if isinstance(i, Tensor) and i.dtype == torch.bool else i is not None for i in index)
    is_open = isinstance(index[-1], slice) and index[-1] == slice(None)
    if not (is_open or (used <= last and not any(entry is ... for entry in index))):
        return NotImplemented
    share = call.on(lambda operand: share_of(tensor) if operand is tensor else moves.gathered(operand))
    if is_alias(share, local(tensor)):  # an index of one number
        return NotImplemented
    placements = with_dims(form.placements, {last: share.ndim - 1})
    return wrapped(share.contiguous(), form._replace(placements=placements, shape=(*share.shape[:-1], form.shape[-1])))


def _extreme(call: TorchCall) -> Any:
    return elementwise(call) if call.name in ("max", "min") and len(call.tensors) == 2 else reductions.extreme(call)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, elementwise),
    **dict.fromkeys(("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"), for_each),
    **dict.fromkeys((*_RESHAPES, *_VIEWS), view),
    **dict.fromkeys(("sum", "mean", "norm", "linalg_norm", "linalg_vector_norm"), reductions.reduction),
    **dict.fromkeys(("max", "min", "amax", "amin", "any", "all"), _extreme),
    **dict.fromkeys(("matmul", "mm"), outer_product),
    "equal": equal,
    "_foreach_norm": reductions.norms,
    "cross_entropy": cross_entropy,
}


@functools.cache
def rule_for(name: str) -> Rule | None:
    if name in RULES or name in ("rrelu", "_foreach_max", "_foreach_powsum", "_foreach_mm"):
        return RULES.get(name)
    if name.startswith("_foreach_"):
        return for_each
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = (getattr(packet, overload) for overload in getattr(packet, "overloads", tuple)())
    return elementwise if any(torch.Tag.pointwise in overload.tags for overload in overloads) else None
