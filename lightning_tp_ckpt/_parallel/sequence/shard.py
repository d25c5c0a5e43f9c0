"""An activation of which each rank holds only some tokens, and which acts as the whole tensor.

It has the whole shape, so a model needs no change. All its dims but the last count tokens, and a rank holds a run of
them, so batches, images and sequences of any length are cut alike. A function that treats each token by itself runs on
this rank's (see `tokenwise.py`), and gives another `TokenShard`. Any other gathers them below autograd, which therefore
keeps only the shard for the backward pass.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.graph import get_gradient_edge
from torch.compiler import allow_in_graph

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._parallel.styles import collectives
from lightning_tp_ckpt._parallel.styles.collectives import Group, paired
from lightning_tp_ckpt._parallel.whole.calls import is_in_place
from lightning_tp_ckpt._parallel.whole.meeting import meet
from lightning_tp_ckpt._sharding.activations import PartialActivation
from lightning_tp_ckpt._sharding.layout import chunk

aten = torch.ops.aten
_SAME_TOKENS = (aten.detach.default, aten.alias.default, aten.view.default, aten._unsafe_view.default)
_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)

RULES: dict[str, Callable[..., Any]] = {}  # by a function's name, how it runs on this rank's tokens


@dataclass(eq=False)
class _Values:
    """What a `TokenShard` and its views share."""

    rows: Tensor
    group: Group
    is_compiled: bool = False  # whether it enters or leaves a compiled graph
    whole: Tensor | None = None  # it is kept once it may be edited, and then holds the values


class TokenShard(PartialActivation):
    description = "an activation that sequence_parallel has cut"
    values_: _Values

    @staticmethod
    def __new__(cls, values: _Values, shape: Sequence[int]) -> "TokenShard":
        shard: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=values.rows.dtype, device=values.rows.device)
        shard.values_ = values
        return shard

    @property
    def _local_tensor(self) -> Tensor:
        """This rank's tokens, one in each row, outside autograd."""
        whole, group = self.values_.whole, self.values_.group
        return self.values_.rows if whole is None else whole.narrow(0, *chunk(whole.shape[0], *group[1:]))

    def _gathered(self, action: str, *, keep: bool) -> Tensor:
        values, shape = self.values_, shape_of(self)
        whole = values.whole
        if whole is None:
            _meet(self, action)
            whole = collectives.all_gather(values.rows, values.group, math.prod(shape[:-1]), 0)
        if keep and not (values.is_compiled and _is_in_compiler()):  # a graph cannot change its input so
            values.whole = whole
        return whole.view(shape)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _PASSES:  # hooks and recomputation need their subclasses to be heeded
            kwargs = {"grad_tensors" if key == "gradient" else key: value for key, value in kwargs.items()}
            if "inputs" in kwargs:
                kwargs["inputs"] = mapped(kwargs["inputs"], _edge)
            return (torch.autograd.backward if func is Tensor.backward else func)(*mapped(args, _edge), **kwargs)
        if name == "__reduce_ex__" or not all(issubclass(cls, kind) for kind in types):
            if is_in_place(func, kwargs) and isinstance(args[0], TokenShard):
                return NotImplemented  # the other subclass goes first, and calls again with a plain tensor
            _meet(next(tensor for tensor in tensors_of((args, kwargs)) if isinstance(tensor, TokenShard)), name)
            return func(*mapped(args, whole), **mapped(kwargs, whole))
        with DisableTorchFunctionSubclass():
            rule = None if kwargs.get("memory_format") in _CHANNELS_LAST else RULES.get(name.strip("_"))
            if rule is not None and (result := rule(func, args, kwargs)) is not NotImplemented:
                return result
            result = func(*args, **kwargs)
            if isinstance(result, Tensor | tuple | list) and type(result) is not torch.Size:
                _expect_plain_gradients((args, kwargs), result)
            return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        cls.refuse_new_shape(func, args)
        if (result := _without_gathering(func, args, kwargs)) is not NotImplemented:
            return result
        aliased = [place for place in func._schema.arguments if place.alias_info is not None]
        named = dict(zip((place.name for place in func._schema.arguments), args, strict=False)) | dict(kwargs)
        kept = {id(leaf) for place in aliased for leaf in tensors_of(named.get(place.name))}

        def plain(tensor: Tensor) -> Tensor:
            return tensor._gathered(func._opname, keep=id(tensor) in kept) if isinstance(tensor, cls) else tensor

        result = func(*mapped(args, plain), **mapped(kwargs, plain))
        if aliased and aliased[0].alias_info.is_write and isinstance(target := named[aliased[0].name], TokenShard):
            if target.values_.whole is None:
                target._local_tensor.copy_(own_rows(result, target.values_.group))
            return target if isinstance(result, Tensor) else result
        return result

    def __tensor_flatten__(self) -> tuple[list[str], Group]:
        return ["_local_tensor"], self.values_.group

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], group: Group, shape: Sequence[int], _: object) -> Tensor:
        return TokenShard(_Values(inner["_local_tensor"], group, is_compiled=True), shape)

    def untyped_storage(self) -> torch.UntypedStorage:
        """Returns the memory that this rank holds. The compiler asks for the wrapper's own."""
        return super().untyped_storage() if _is_in_compiler() else self._local_tensor.untyped_storage()

    def data_ptr(self) -> int:
        """Returns the address of all tokens, for a kernel of the user's."""
        with DisableTorchFunctionSubclass():
            _expect_plain_gradients(self, None)
        return self._gathered("data_ptr", keep=True).data_ptr()

    def plain_values(self, action: str) -> Tensor:
        return self._gathered(action, keep=True)

    def take_values(self, values: Tensor) -> None:
        group = self.values_.group
        self.values_ = _Values(own_rows(values, group).clone(), group, self.values_.is_compiled)

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, so that one rank alone can print."""
        return f"TokenShard(shape={tuple(self.shape)}, own={self._local_tensor})"


def _meet(shard: TokenShard, action: str) -> None:
    """Comes before a gather that the user's code has caused, perhaps on one rank alone."""
    meet(f"{action} of {shard.description}", [shard.values_.group[0]])


def _is_in_compiler() -> bool:
    """In code that the compiler runs and does not trace, torch 2.11's `is_compiling` says no."""
    return torch._guards.TracingContext.try_get() is not None


def shape_of(shard: Tensor) -> torch.Size:
    with DisableTorchFunctionSubclass():
        return shard.shape


def _edge(tensor: Tensor) -> Any:
    with DisableTorchFunctionSubclass():
        return get_gradient_edge(tensor) if isinstance(tensor, TokenShard) else tensor


def own_rows(tensor: Tensor, group: Group) -> Tensor:
    if isinstance(tensor, TokenShard):
        return tensor._local_tensor
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows.narrow(0, *chunk(rows.shape[0], *group[1:]))


def _without_gathering(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs the operators with which autograd handles a tensor or its gradient, and those that read no values."""
    shard = args[1] if func is aten.add.Tensor and not isinstance(args[0], TokenShard) else args[0]
    if not isinstance(shard, TokenShard):
        return NotImplemented
    values, shape, name = shard.values_, shape_of(shard), func._opname
    if func in _SAME_TOKENS:
        sizes = args[1] if len(args) > 1 else shape
        sizes = [math.prod(shape) // -math.prod(sizes) if size == -1 else size for size in sizes]
        if len(sizes) > 1 and sizes[-1] == shape[-1] and math.prod(sizes) == math.prod(shape):
            return TokenShard(values, sizes)
    elif name.startswith("new_") or name.endswith("_like"):
        stand_in = values.rows.new_empty(()).expand(shape)
        return func(stand_in, *args[1:], **kwargs)
    elif func is aten.clone.default:
        return TokenShard(_Values(shard._local_tensor.clone(), values.group), shape)
    elif func in (aten.copy_.default, aten.add.Tensor) and getattr(args[1], "shape", None) == shape == args[0].shape:
        if func is aten.copy_.default and values.whole is None:
            values.rows.copy_(own_rows(args[1], values.group))
            return shard
        if func is aten.add.Tensor and torch._C._current_graph_task_id() >= 0:  # it adds up gradients
            total = func(*(own_rows(term, values.group) for term in args), **kwargs)
            return TokenShard(_Values(total, values.group), shape)
    return NotImplemented


def _expect_plain_gradients(operands: object, result: object) -> None:
    """A function that has gathered gives a plain gradient, and a compiled graph wants a shard for a shard.

    Outside a graph the result need have no gradient itself: it may be a step of the user's `autograd.Function`.
    """
    is_traced = _is_in_compiler()
    if is_traced and not any(tensor.grad_fn is not None for tensor in tensors_of(result)):
        return
    for shard in (tensor for tensor in tensors_of(operands) if isinstance(tensor, TokenShard)):
        if (is_traced or shard.values_.is_compiled) and shard.requires_grad and shard is not result:
            shard.register_hook(_cutting(shard.values_.group))


def _cutting(group: Group) -> Callable[[Tensor | None], Tensor | None]:
    return lambda grad: grad if grad is None else as_shard(rows_of(grad, group), grad.shape, group)


def as_shard(rows: Tensor, shape: Sequence[int], group: Group) -> Tensor:
    """Returns the tensor of that shape of which this rank has `rows`."""
    return paired(rows, *_steps(shape, group))


def rows_of(tensor: Tensor, group: Group) -> Tensor:
    """Returns this rank's tokens of a shard or of a replicated tensor, one in each row."""
    if isinstance(tensor, TokenShard):
        return paired(tensor, *reversed(_steps(shape_of(tensor), group)))
    return collectives.cut(tensor.reshape(-1, tensor.shape[-1]), group, 0)


def _steps(shape: Sequence[int], group: Group) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    def wrap(rows: Tensor) -> Tensor:
        return TokenShard(_Values(rows.detach().contiguous(), group), shape)

    return wrap, lambda tensor: own_rows(tensor, group).detach()


@allow_in_graph
def whole(tensor: Tensor, fan_out: bool = False) -> Tensor:
    """Returns a shard's values as a plain tensor, and any other as it is. See `all_gather` for `fan_out`."""
    if not isinstance(tensor, TokenShard):
        return tensor
    group, shape = tensor.values_.group, shape_of(tensor)
    return collectives.all_gather(rows_of(tensor, group), group, math.prod(shape[:-1]), 0, (), fan_out).view(shape)
