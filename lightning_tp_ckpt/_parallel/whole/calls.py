"""Describes one call of a torch function, and runs it in the way that suits any call: on gathered copies."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._parallel.styles.collectives import needs_grad
from lightning_tp_ckpt._parallel.whole import moves
from lightning_tp_ckpt._parallel.whole.edits import Writes
from lightning_tp_ckpt._parallel.whole.moves import THREAD, Form, is_sharded

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


@functools.lru_cache(maxsize=4096)
def name_of(func: Any) -> tuple[str, bool]:
    """Returns the function's name without what marks its variants, and whether it changes its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", ""), False
    if not name.startswith("__"):
        return name.removesuffix("_"), name.endswith("_")
    name = name.strip("_")
    if name[0] in "ir" and name[1:] in _OPERATORS:
        return name[1:], name[0] == "i"
    return name, name == "setitem"


def is_in_place(func: Any, kwargs: Mapping[str, Any]) -> bool:
    return name_of(func)[1] or bool(kwargs.get("inplace"))


@dataclass(slots=True)
class TorchCall:
    """A function and its arguments.

    Attributes:
        tensors: All tensors among the arguments, in order.
        written: Those that the function is known to change.
    """

    func: Callable[..., Any]
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: list[Tensor]
    written: list[Tensor]

    @staticmethod
    def of(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "TorchCall":
        name, _ = name_of(func)
        tensors, written = tensors_of((*args, *kwargs.values()) if kwargs else args), []
        if name.startswith("_fused") or home_of(func) == dist.all_reduce.__module__:
            written = tensors
        elif is_in_place(func, kwargs):
            written = tensors_of(args[:1]) or tensors[:1]
        elif "batch_norm" in name or name == "instance_norm":  # their statistics change with no new version
            written = [tensor for tensor in tensors if tensor.ndim == 1 and not tensor.requires_grad]
        elif "out" in kwargs:
            written = tensors_of(kwargs["out"])
        return TorchCall(func, name, args, kwargs, tensors, written)

    def on(self, convert: Callable[[Tensor], object]) -> Any:
        """Calls the function with each tensor converted."""
        args = [mapped(value, convert) for value in self.args]
        return self.func(*args, **{key: mapped(value, convert) for key, value in self.kwargs.items()})

    def result(self, value: Tensor, form: Form) -> Tensor:
        """Returns a result that every rank has whole. It is a DTensor where code written for those would expect one."""
        if THREAD.in_step or not form.kind.stays_dtensor or value.layout != torch.strided:
            return value
        if not all(isinstance(tensor, DTensor) for tensor in self.tensors):
            return value
        return moves.wrapped(value, form.replicated(value.shape), value.stride())


is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


class ViewOrigin(NamedTuple):
    """How a tensor was taken as a view of `root`.

    Attributes:
        replay: Takes the same view of the whole root.
        is_copy: Whether it cuts across the shards, and so holds a gathered copy.
        seen: What `state` said of the root at the time.
    """

    root: Any
    replay: Callable[[Tensor], Tensor]
    is_copy: bool
    seen: tuple[object, object]

    @staticmethod
    def of(viewed: Any, replay: Callable[[Tensor], Tensor], is_copy: bool) -> "ViewOrigin":
        viewed.has_views, root = True, viewed
        if (earlier := viewed.view_of) is not None:
            root, is_copy, replay = earlier.root, is_copy or earlier.is_copy, _chained(earlier.replay, replay)
        root = root if needs_grad(viewed) or not root.requires_grad else root.detach()
        return ViewOrigin(root, replay, is_copy, ViewOrigin.state(root))

    @staticmethod
    def state(root: Tensor) -> tuple[object, object]:
        return (Writes.count, version_of(root)), root.grad_fn

    def is_outdated(self) -> bool:
        values, history = ViewOrigin.state(self.root)
        return (self.is_copy and values != self.seen[0]) or (history is not self.seen[1] and torch.is_grad_enabled())


def _chained(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda whole: second(first(whole))


def needs_root(tensor: Any, call: TorchCall) -> bool:
    """Returns whether the tensor is a view that the call must take again from its root, to read or to write it."""
    if (view := getattr(tensor, "view_of", None)) is None:
        return False
    is_written = any(tensor is written for written in call.written)
    return (is_written and (view.is_copy or any(map(needs_grad, call.tensors)))) or view.is_outdated()


def on_whole_tensors(call: TorchCall) -> object:
    """Runs the call on gathered copies. What it writes to one, or later to a view of one, reaches the shards."""
    copies: dict[int, tuple[DTensor, Tensor, int]] = {}
    wholes: dict[int, Tensor] = {}
    written = set(map(id, call.written))

    def gather(tensor: DTensor) -> Tensor:
        if id(tensor) not in copies:
            whole = moves.gathered(tensor, call.name)
            copies[id(tensor)] = tensor, whole, version_of(whole)
        return copies[id(tensor)][1]

    operands: list[Any] = [tensor for tensor in call.tensors if isinstance(tensor, DTensor)]
    for tensor in operands:
        if needs_root(tensor, call):
            wholes[id(tensor)] = tensor.view_of.replay(gather(tensor.view_of.root))
            written |= {id(tensor.view_of.root)} if id(tensor) in written else set()
        else:
            wholes[id(tensor)] = gather(tensor)
    result = call.on(lambda tensor: wholes.get(id(tensor), tensor))
    if isinstance(result, dist.Work):
        result.wait()
    for key, (tensor, whole, version) in copies.items():
        if key in written or version_of(whole) != version:
            moves.write_back(tensor, whole)
    form, outputs = Form.of(next(t for t in operands if type(t) is not DTensor)), tensors_of(result)

    def finish(output: Tensor) -> Tensor:
        for tensor in call.tensors:
            if output is wholes.get(id(tensor), tensor):
                return tensor
        for tensor in operands:
            if type(tensor) is not DTensor and is_alias(output, wholes[id(tensor)]):
                place = next(number for number, other in enumerate(outputs) if other is output)
                view = moves.wrapped(output, Form.of(tensor).replicated(output.shape), output.stride())
                is_copy = is_sharded(tensor) or needs_root(tensor, call)
                view.view_of = ViewOrigin.of(tensor, functools.partial(_again, call, wholes, tensor, place), is_copy)
                return view
        return call.result(output, form)

    return mapped(result, finish)


def _again(call: TorchCall, wholes: dict[int, Tensor], viewed: Tensor, place: int, whole: Tensor) -> Tensor:
    return tensors_of(call.on(lambda tensor: whole if tensor is viewed else wholes.get(id(tensor), tensor)))[place]
