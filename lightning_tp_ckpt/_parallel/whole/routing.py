"""Decides how a torch function runs on tensors that act as whole ones.

With a bare DTensor among its operands, it is code that was written for DTensors, and gets their rules. With a tensor
of a checkpoint, its result is deferred too. Else it runs on the shards if one of `rules.py` takes it, and on gathered
copies if none does.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._deferred.tensor import DeferredTensor
from lightning_tp_ckpt._parallel.styles.collectives import needs_grad
from lightning_tp_ckpt._parallel.whole import moves
from lightning_tp_ckpt._parallel.whole.calls import TorchCall, name_of, needs_root, on_whole_tensors
from lightning_tp_ckpt._parallel.whole.fsdp_copies import copy_of, follow_requires_grad, record_of
from lightning_tp_ckpt._parallel.whole.moves import THREAD, Form, gathered, is_sharded
from lightning_tp_ckpt._parallel.whole.rules import rule_for
from lightning_tp_ckpt._sharding import layout
from lightning_tp_ckpt._sharding.draws import own_stream

# The functions that read no values, beside most attributes and those whose names ask a question.
_DESCRIBE = (
    *("size", "dim", "ndimension", "numel", "nelement", "len", "stride", "dim_order", "element_size", "result_type"),
    *("get_device", "data_ptr", "storage_offset", "untyped_storage", "_typed_storage", "record_stream"),
    *("requires_grad", "retain_grad", "detach", "register_post_accumulate_grad_hook", "dir", "setstate"),
    *("sym_size", "sym_stride", "sym_numel", "sym_storage_offset"),  # the compiler asks these of dynamic shapes
)
ASK_ABOUT_VALUES = ("is_nonzero", "_is_all_true", "_is_any_true")
_RANDOM_FILLS = ("normal", "uniform", "kaiming_uniform")
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag")
_CHANGE_SHAPE = ("t", "transpose", "squeeze", "unsqueeze", "swapaxes", "swapdims")


def is_marked(value: object) -> bool:
    """Returns whether this is a `WholeTensor`, whose class is built on this module."""
    return isinstance(value, DTensor) and hasattr(type(value), "whole_name")


class as_dtensors:
    """Takes the marks off for a while. torch runs a bare DTensor's operators in C++, and a subclass's in Python."""

    def __init__(self, tensors: Iterable[object]) -> None:
        self._kinds = [(tensor, type(tensor)) for tensor in tensors if is_marked(tensor)]

    def __enter__(self) -> None:
        for tensor, _ in self._kinds:
            tensor.__class__ = DTensor

    def __exit__(self, *_: object) -> None:
        for tensor, kind in self._kinds:
            tensor.__class__ = kind


@functools.lru_cache(maxsize=4096)
def handler_of(func: Any) -> Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]:
    """Returns what takes the calls of `func`, given the function and its arguments."""
    name, in_place = name_of(func)
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")
    if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        return _differentiate
    if name in ("detach", "contiguous", "module_load") and not in_place:
        return lambda func, args, kwargs: _SIMPLE[name](*args, **kwargs)
    if name == "requires_grad" and in_place:
        return _set_requires_grad
    if is_attribute and name not in _VIEW_ATTRIBUTES:
        return _describe
    if name in _DESCRIBE or (name.lstrip("_").startswith(("is_", "has_")) and name not in ASK_ABOUT_VALUES):
        return _describe
    if name in ("linear", "embedding", "layer_norm", "rms_norm"):
        return _layer
    if name in ("numpy", "array"):
        return _to_numpy
    if name.startswith("new") or name in ("to", "type_as", "view_as", "reshape_as", "expand_as"):
        return _like_another
    return _change_shape if in_place and name in (*_CHANGE_SHAPE, "set", "resize", "resize_as") else _compute


def _contiguous(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    return tensor if tensor.is_contiguous(memory_format=memory_format) else tensor.clone(memory_format=memory_format)


_SIMPLE: dict[str, Callable[..., Tensor]] = {
    "detach": lambda input: input.detach(),
    "contiguous": _contiguous,
    "module_load": lambda tensor, other, assign=False: (other if assign else tensor.copy_(other)).detach(),
}


def _describe(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _set_requires_grad(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    after_requires_grad(tensor := _describe(func, args, kwargs))
    return tensor


def after_requires_grad(tensor: Any) -> None:
    """Has a view that becomes a leaf, as a new parameter does, stand on its own: its root would take its gradient."""
    follow_requires_grad(tensor)
    if tensor.view_of is not None and tensor.requires_grad and tensor.is_leaf:
        if tensor.view_of.is_copy:  # which may be a small part of a gathered whole
            layout.rebind(tensor, tensor.detach().clone())
        tensor.view_of = None


def _layer(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Takes the calls of the layers that torch's own styles have sharded, with the least delay."""
    if not args or type(args[0]) is not DTensor:
        return _compute(func, args, kwargs)
    with as_dtensors((*args, *kwargs.values())):
        return func(*args, **kwargs)


def _to_numpy(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Gives a read-only array for memory that others share, since no write to the array would reach the shards."""
    array, tensor = _compute(func, args, kwargs), args[0]
    is_shared = tensor.has_views or isinstance(tensor, nn.Parameter)
    if (tensor.view_of.is_copy or is_sharded(tensor)) if tensor.view_of else is_shared and is_sharded(tensor):
        array.flags.writeable = False
    return array


def _compute(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if kwargs.get("requires_grad"):
        return _compute(func, args, {**kwargs, "requires_grad": False}).requires_grad_()
    if home_of(func) == nn.init.__name__:
        with torch.no_grad():
            return run(TorchCall.of(func, args, kwargs))
    return run(TorchCall.of(func, args, kwargs))


def run(call: TorchCall) -> Any:
    targets = [tensor for tensor in call.written if is_marked(tensor)]
    for tensor in () if targets else call.tensors:
        if type(tensor) is DeferredTensor and (scope := tensor.deferred.scope).is_open:
            return call.on(scope.live)
    if not targets and _is_for_dtensors(call):
        return run_as_dtensors(call)
    for target in targets if torch.is_grad_enabled() and call.written is not call.tensors else ():
        root: Any = view.root if (view := getattr(target, "view_of", None)) else target
        if root.requires_grad and root.is_leaf:
            raise RuntimeError(f"{root.whole_name} is a leaf that requires grad; change it under torch.no_grad()")
    rule = _draw_slice if THREAD.draws_slices and call.name in _RANDOM_FILLS else rule_for(call.name)
    result = rule(call) if rule and all(_is_ready(tensor, call) for tensor in call.tensors) else NotImplemented
    return on_whole_tensors(call) if result is NotImplemented else result


def _draw_slice(call: TorchCall) -> Any:
    """Fills this rank's slice with numbers that follow from its position, so replicas agree and shards differ."""
    if len(call.tensors) > 1 or not call.written:
        return NotImplemented
    place = layout.locate(target := call.written[0])  # a rank outside its mesh has none, and still moves its generator
    with own_stream(list(place[1]) if place else [], target.device):
        result = run_as_dtensors(call)
    moves.note_write(cast(DTensor, target), layout.local(target))
    return result


def _is_for_dtensors(call: TorchCall) -> bool:
    """Returns whether a bare DTensor takes part, unless it is cut as the other operands are, as a loaded moment is."""
    if not any(type(tensor) is DTensor for tensor in call.tensors):
        return False
    form = Form.of(next(tensor for tensor in call.tensors if is_marked(tensor)))
    is_alike = rule_for(call.name) is not None and all(map(form.fits, call.tensors))
    return form.kind.stays_dtensor and not (is_alike and layout.sharded_axes(form.placements))


def _is_ready(tensor: Tensor, call: TorchCall) -> bool:
    """Returns whether the tensor's own memory holds its values on this rank."""
    if not isinstance(tensor, DTensor):
        return True
    return not (any(placement.is_partial() for placement in tensor.placements) or needs_root(tensor, call))


def run_as_dtensors(call: TorchCall) -> Any:
    with as_dtensors(call.tensors):
        return call.func(*call.args, **call.kwargs)


def _like_another(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Takes the functions that read only the shape, dtype or device of an operand."""
    name, (tensor, *rest) = name_of(func)[0], args
    if name in ("new_empty", "new_zeros", "new_ones") and not THREAD.in_step and is_marked(tensor):
        options = {"memory_format": torch.contiguous_format, **kwargs}
        size = options.pop("size", rest[0] if len(rest) == 1 and isinstance(rest[0], Sequence) else rest)
        if tensor.stays_dtensor and tuple(size) == tensor.shape:  # torch's `async_save` makes its copies so
            return getattr(torch, f"{name.removeprefix('new_')}_like")(tensor, **options)
    if name.startswith("new"):
        made = func(layout.local(tensor), *rest, **kwargs)
        if not THREAD.in_step or not made.ndim:
            return made
        form = Form.of(tensor)
        return moves.scattered(made, form if made.shape == tensor.shape else form.replicated(made.shape))
    if not isinstance(other := rest[0] if rest else kwargs.get("other"), Tensor):
        return _compute(func, args, kwargs)
    if name not in ("to", "type_as"):
        if other is tensor and tensor.is_leaf and needs_grad(tensor):
            return _view_before_accumulator(tensor)
        return getattr(tensor, name.removesuffix("_as"))(other.shape)
    result = tensor.to(other.device, other.dtype, *rest[1:], **{k: v for k, v in kwargs.items() if k != "other"})
    if THREAD.in_step and result.ndim and not isinstance(result, DTensor):  # state, which may then follow the shards
        return moves.scattered(result, Form.of(other).replicated(result.shape))
    return result


def _view_before_accumulator(leaf: Any) -> Tensor:
    """Takes `p.view_as(p)`, by which torch finds the node that accumulates a gradient: the one behind the view's."""
    if record_of(leaf) is not None:
        raise RuntimeError(
            f"{leaf.whole_name} is under FSDP2, which hides its layer from the parameter's node in autograd. Use "
            "register_post_accumulate_grad_hook. For a zero-bubble schedule, give the stage a module on which you "
            "have called fully_shard, with reshard_after_forward=False throughout."
        )
    with DisableTorchFunctionSubclass():  # torch 2.11 frees the node of an `autograd.Function` with the view
        return torch.ops.aten.alias.default(leaf)


def _change_shape(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, (tensor, *rest) = name_of(func)[0], args
    if not is_marked(tensor):
        return func(tensor, *(gathered(value) for value in rest), **kwargs)
    if name not in _CHANGE_SHAPE or tensor.requires_grad:
        raise RuntimeError(f"{tensor.whole_name} is sharded, and does not support {name}_. Use a function that copies.")
    result = getattr(tensor.detach(), name)(*rest, **kwargs)
    layout.rebind(tensor, result)
    tensor.view_of = result.view_of
    return tensor


def _differentiate(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Starts a backward pass from plain tensors, and names its inputs by their edges, so torch sees no subclass."""
    kwargs = dict(kwargs)
    plain: Callable[[Any], Any] = gathered
    for key in kwargs.keys() & {"gradient", "grad_tensors", "grad_outputs"}:
        plain = _own_share if _are_cut_alike(args[0], kwargs[key]) else gathered
        kwargs[key] = _each(plain, kwargs[key])
    if func is not torch.autograd.grad:
        if (inputs := kwargs.get("inputs")) is not None:
            inputs = [inputs] if isinstance(inputs, Tensor | GradientEdge) else inputs
            inputs = list(inputs.values() if isinstance(inputs, dict) else inputs)
            kwargs["inputs"] = _each(_edge, inputs + _gathered_copies(inputs))
            for tensor in tensors_of(inputs):
                tensor.retain_grad()
        return func(_each(plain, args[0]), *args[1:], **kwargs)
    (outputs, inputs), fills = args, kwargs.pop("materialize_grads", False)
    _refuse_under_fsdp(outputs, inputs)
    grads = list(func(_each(plain, outputs), _each(_edge, inputs), **kwargs))
    for number, (tensor, grad) in enumerate(zip(inputs, grads, strict=True)):
        if grad is None:
            grads[number] = torch.zeros_like(tensor, requires_grad=kwargs.get("create_graph", False)) if fills else None
        elif is_marked(tensor) and type(grad) is DTensor:
            grad.__class__, vars(grad)["whole_name"] = type(tensor), f"the gradient of {tensor.whole_name}"
    return tuple(grads)


def _are_cut_alike(outputs: Any, grads: Any) -> bool:
    """Whether each rank has the gradient of just its own part of each output, as when a compiled graph gives logits."""
    pairs = itertools.zip_longest(*(each if isinstance(each, list | tuple) else [each] for each in (outputs, grads)))
    return all(
        Form.of(output).fits(grad) and not any(placement.is_partial() for placement in output.placements)
        if isinstance(output, DTensor)
        else not isinstance(grad, DTensor)
        for output, grad in pairs
    )


def _own_share(value: Any) -> Any:
    return moves.share_of(value) if isinstance(value, DTensor) else value


def _gathered_copies(inputs: Sequence[Any]) -> list[Tensor]:
    return [copy for copy in map(copy_of, inputs) if copy is not None and copy.requires_grad]


def _refuse_under_fsdp(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Raises if an input's gradient would lack its layer's part, which FSDP2 computes for a gathered copy."""
    copies = {id(copy): Form.of(tensor).name for tensor in inputs for copy in _gathered_copies([tensor])}
    nodes = {output.grad_fn for output in outputs if isinstance(output, Tensor)} if copies else set()
    for node in (queue := list(nodes)):
        if (name := copies.get(id(getattr(node, "variable", None)))) is not None:
            raise RuntimeError(
                f"{name} is under FSDP2, which hides its layer from torch.autograd.grad. "
                "Use backward(), or leave that layer out of FSDP2."
            )
        following = {other for other, _ in getattr(node, "next_functions", ())} - nodes
        nodes |= following
        queue += following


def _each(convert: Callable[[Any], Any], values: Any) -> Any:
    return tuple(map(convert, values)) if isinstance(values, list | tuple) else convert(values)


def _edge(value: Any) -> Any:
    if not is_marked(value):
        return value
    with torch.enable_grad():
        share = moves.share_of(value)
    if share.grad_fn is None:
        return share
    return GradientEdge(*cast(Any, share.grad_fn.next_functions[0]))  # torch refuses an edge to the share's own node
