"""Turns a call of an ATen operator into a source, in a form that can be evaluated box by box wherever there is one."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch._ops import OpOverload

from lightning_tp_ckpt._deferred import views
from lightning_tp_ckpt._deferred.sources import Call, InMemoryTensor, TensorSource, map_arguments
from lightning_tp_ckpt._sharding.boxes import Box, Shape

CAST = "_to_copy.default"

_UNTAGGED_POINTWISE = frozenset({"masked_fill", "masked_fill_", "floor_divide", "floor_divide_", "complex", "polar"})
# The constant that each of these gives. A number says which of its arguments holds that.
_CONSTANTS: dict[str, bool | int] = {"full_like": 1, "new_full": 2, "fill": 1, "fill_": 1, "ones_like": True}
_CONSTANTS |= {"new_ones": True} | dict.fromkeys(("zeros_like", "new_zeros", "zero_", "empty_like", "new_empty"), False)


def express(
    operator: OpOverload,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    shape: Shape,
    dtype: torch.dtype,
    output: int = 0,
) -> TensorSource:
    """`args` and `kwargs` hold sources for tensors. `shape` and `dtype` are those of the wanted `output`."""
    name = operator.overloadpacket.__name__
    if name in _CONSTANTS:
        which = _CONSTANTS[name]
        return _filled(which if isinstance(which, bool) else args[which], shape, dtype)
    if name in _REARRANGING:
        return _REARRANGING[name](shape, dtype, *args, **kwargs)
    pointwise = torch.Tag.pointwise in operator.tags or name in _UNTAGGED_POINTWISE
    if pointwise:
        # The meta device accepts dtypes that have no kernel. This raises now what would be raised in mid-transfer.
        ones = map_arguments((args, dict(kwargs)), TensorSource, _one_element)
        operator(*ones[0], **ones[1])
    on_host = tuple((key, torch.device("cpu") if key == "device" else value) for key, value in kwargs.items())
    return Call(operator.__name__, args, on_host, shape, dtype, pointwise, output)


def _one_element(source: TensorSource) -> torch.Tensor:
    return torch.ones((1,) * len(source.shape), dtype=source.dtype, device="cpu")


def pointwise_call(operator: str, source: TensorSource, dtype: torch.dtype, *more: object) -> TensorSource:
    """A pointwise operator with one tensor argument."""
    return Call(operator, (source, *more), (), source.shape, dtype, pointwise=True)


def cast(source: TensorSource, dtype: torch.dtype) -> TensorSource:
    return source if source.dtype == dtype else Call(CAST, (source,), (("dtype", dtype),), source.shape, dtype, True)


def without_cast(source: TensorSource) -> TensorSource:
    """What a last cast is applied to, for a caller that will copy the values into that dtype anyway."""
    return source.args[0] if isinstance(source, Call) and source.operator == CAST else source  # type: ignore[return-value]


def _filled(value: object, shape: Shape, dtype: torch.dtype) -> TensorSource:
    if not isinstance(value, TensorSource):
        value = InMemoryTensor(torch.full((), value, dtype=dtype, device="cpu"))  # type: ignore[call-overload]
    return views.expanded(cast(value, dtype), shape)


def zeros(shape: Shape, dtype: torch.dtype) -> TensorSource:
    return _filled(InMemoryTensor(torch.zeros((), dtype=dtype, device="cpu")), shape, dtype)  # FP4 has no `full`


def _copy(shape: Shape, dtype: torch.dtype, source: TensorSource, /, **_: object) -> TensorSource:
    return cast(source, dtype)


def _copy_into(shape: Shape, dtype: torch.dtype, _: object, source: TensorSource, *__: object) -> TensorSource:
    return views.expanded(cast(source, dtype), shape)


def _cat(shape: Shape, dtype: torch.dtype, parts: Sequence[TensorSource], dim: int = 0) -> TensorSource:
    tiles, at, dim = [], 0, dim % len(shape)
    for part in parts:
        if len(part.shape) == len(shape):  # torch skips an empty vector, whatever the others' shapes
            tiles.append((Box.whole(shape).along(dim, at, part.shape[dim]), cast(part, dtype)))
            at += part.shape[dim]
    return views.tiled(tiles, shape, dtype)


def _stack(shape: Shape, dtype: torch.dtype, parts: Sequence[TensorSource], dim: int = 0) -> TensorSource:
    one = Box.whole(shape).along(dim % len(shape), 0, 1).size
    return _cat(shape, dtype, [views.reshaped(part, one) for part in parts], dim)


def _pad(shape: Shape, dtype: torch.dtype, source: TensorSource, pad: Shape, value: object = 0) -> TensorSource:
    before = (0,) * (len(shape) - len(pad) // 2) + pad[::2][::-1]
    padded = _filled(value, shape, dtype)
    if (kept := Box(before, source.shape).overlap(Box.whole(shape))) is None:
        return padded
    return views.overlaid(padded, kept, views.sliced(source, kept.rebased(before)))


_REARRANGING: dict[str, Callable[..., TensorSource]] = {
    "clone": _copy,
    "_to_copy": _copy,
    "copy_": _copy_into,
    "cat": _cat,
    "stack": _stack,
    "constant_pad_nd": _pad,
}
