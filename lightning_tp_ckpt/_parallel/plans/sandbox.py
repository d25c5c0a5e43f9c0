"""Runs the user's modules so that nothing remains of it, and so that a failure on one rank ends it on all."""

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import TensorWeakRef

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.earlier_state import undoing
from lightning_tp_ckpt._base.generators import set_aside
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._base.state import PACKAGE
from lightning_tp_ckpt._parallel.plans.calls import ModuleCall, frames
from lightning_tp_ckpt._parallel.styles.hooks import GLOBAL_TABLES, TABLES
from lightning_tp_ckpt._parallel.styles.local_style import style_of

# Hooks from these packages compute a module's result. All others, FSDP2's and the user's, are silenced.
_NEEDED_HOOKS: tuple[str, ...] = (
    "torch.distributed.tensor._api",
    "torch.distributed.tensor.parallel.",
    "torch.nn.utils.",
)
_NEEDED_HOOKS += (f"{PACKAGE}_parallel.styles.", f"{PACKAGE}_parallel.auto.")


class Stopped(Exception):
    """The ranks have stopped running a module together."""

    def __init__(self, cause: str = "the ranks make different collective calls, or with different shapes") -> None:
        super().__init__(cause)


class Unrepeatable(Stopped):
    """The module is about to do something that cannot be undone."""


@contextlib.contextmanager
def sandbox(call: ModuleCall, mesh: DeviceMesh, silenced: Collection[int]) -> Iterator["Guard"]:
    """Undoes what the body does to the call's module and arguments, and to the generators.

    Meanwhile the module is not compiled, and whatever surrounds the call, such as recomputation, sees nothing.

    Args:
        silenced: The numbers of hooks to silence although they compute.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not torch.is_inference_mode_enabled():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(set_aside(torch.device(mesh.device_type)))
        random.seed(0)
        np.random.seed(0)
        kept: list[Tensor] = []
        keep = functools.partial(_kept_apart, kept, set(map(id, tensors_of(call.arguments))))
        stack.enter_context(undoing(call.module, call.arguments, call.method, keep))
        stack.callback(_put_back_gradients, [(p, p.grad) for p in kept if isinstance(p, nn.Parameter)])
        _silence(call.module, silenced, stack)
        yield Guard(mesh, kept, stack)


def _kept_apart(kept: list[Tensor], arguments: set[int], tensor: Tensor) -> Callable[[], Tensor]:
    """Cuts a tensor off from the real graph, and lists it for the `Guard`, which copies it only before a write.

    The `arguments` stay as they are, since whether they need a gradient decides what is compared.
    """
    kept.append(tensor)
    if type(tensor) is Tensor and not tensor.is_inference() and id(tensor) not in arguments:
        return lambda: tensor.data  # with a count of edits of its own, too
    return lambda: tensor


def _put_back_gradients(saved: list[tuple[nn.Parameter, Tensor | None]]) -> None:
    for parameter, grad in saved:
        if parameter.grad is not grad:  # a method has called `zero_grad`
            parameter.grad = grad


def _silence(module: nn.Module, silenced: Collection[int], stack: contextlib.ExitStack) -> None:
    """Gives the modules other tables of hooks, until their attributes are put back."""
    for inner in modules_in(module):
        own = vars(inner)
        for name in TABLES:
            own[name] = collections.OrderedDict(
                (number, hook) for number, hook in own[name].items() if number not in silenced and _is_needed(hook)
            )
        if (style := style_of(inner)) is not None:  # dropout learns from a layer's first call
            stack.callback(setattr, style, "marker", style.marker)
            style.marker = None
    for table in GLOBAL_TABLES:
        stack.callback(table.update, table.copy())
        table.clear()


def _is_needed(hook: object) -> bool:
    return home_of(hook).startswith(_NEEDED_HOOKS)


class Guard(TorchDispatchMode):
    """Sees each operator: it saves what one overwrites, takes the chance out of draws, and meets before collectives.

    Attributes:
        forbids_backward: Set while a method runs that might go on to train.
        flag: Whether any rank has given one to `finish`.
    """

    supports_higher_order_operators = True

    def __init__(self, mesh: DeviceMesh, kept: list[Tensor], stack: contextlib.ExitStack) -> None:
        super().__init__()
        self._mesh, self._stack, self._kept = mesh, stack, set(map(_memory, kept))
        self._is_together = True
        self._numbers: list[TensorWeakRef] = []
        self.forbids_backward = self.flag = False

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if any(issubclass(kind, DTensor | AsyncCollectiveTensor) or _is_ours(kind) for kind in types):
            return NotImplemented  # it comes back as operators on plain tensors
        if self.forbids_backward and torch._C._current_graph_task_id() >= 0:
            raise Unrepeatable("it runs a backward pass")
        name, schema = func.overloadpacket.__name__, func._schema
        if "c10d" in func.namespace and not name.startswith(("wait", "_wrap")):
            if _is_called_by_user():
                raise Unrepeatable("it makes collective calls of its own")
            sizes = [] if "to_all" in name or "toall" in name else [tensor.numel() for tensor in tensors_of(args)]
            if not self._meet(crc32(repr((name, sizes)).encode()) + 1):
                raise Stopped
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if schema.is_mutable or is_random or "_norm" in name or "attn" in name or "attention" in name:
            args, kwargs = self._prepared(schema, name, list(args), dict(kwargs))
        result = self._draw(func, name, args, kwargs) if is_random else func(*args, **kwargs)
        if type(result) is Tensor and result.numel() == 1:
            self._numbers.append(TensorWeakRef(result))
        return result

    def losses(self) -> list[Tensor]:
        """Returns the single numbers with a gradient that were computed here and are still held, wherever that is."""
        return [number for held in self._numbers if (number := held()) is not None and number.requires_grad]

    def _prepared(self, schema: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        for number, argument in enumerate(schema.arguments):
            table: Any = args if number < len(args) else kwargs
            key = number if table is args else argument.name
            if table is kwargs and key not in kwargs:
                continue
            if argument.name == "dropout_p" or (argument.name == "p" and "dropout" in name):
                table[key] = 0.0
            elif argument.name == "generator":
                table[key] = None
            elif argument.is_write or argument.name.startswith("running_"):  # batch norm does not declare its writes
                for tensor in tensors_of(table[key]):
                    if _memory(tensor) in self._kept:
                        alias = tensor if tensor.is_inference() else tensor.data
                        self._stack.callback(alias.copy_, alias.clone())
        return args, kwargs

    def _draw(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """A draw for each element is made constant, since a shard's would not be a part of the whole tensor's."""
        torch.default_generator.manual_seed(0)
        if self._mesh.device_type == "cuda":
            torch.cuda.manual_seed(0)
        result = func(*args, **kwargs)
        if name.startswith("bernoulli"):
            return result.fill_(1)
        is_real = name.rstrip("_").removesuffix("_like") in ("rand", "randn", "uniform", "normal", "exponential")
        return result.fill_(0.75) if is_real else result

    def _meet(self, place: int) -> bool:
        """Returns whether all ranks are at the same place, and have always been. A rank that has failed is at -1."""
        if self._is_together:
            values = torch.tensor([place, -place, self.flag], device=self._mesh.device_type)
            dist.all_reduce(values, dist.ReduceOp.MAX, self._mesh.get_group())
            most, least, flag = values.tolist()
            self._is_together, self.flag = most == -least != -1, bool(flag)
        return self._is_together

    def finish(self, *, has_failed: bool, flag: bool) -> bool:
        """Returns whether the code has run to its end on all ranks. Each must call it, to meet those still in it."""
        self.flag = flag
        return self._meet(-1 if has_failed else 0)


def _memory(tensor: Tensor) -> object:
    own = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return own.untyped_storage()._cdata if type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided else 0


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(PACKAGE) and "__torch_dispatch__" in vars(kind)


def _is_called_by_user() -> bool:
    """Whether the collective call comes from code that knows of the ranks, and so has no meaning on one device."""
    for frame in frames():
        home = frame.f_globals.get("__name__", "")
        if home != __name__ and (not home.startswith("torch.") or home.startswith("torch.distributed.tensor")):
            return not home.startswith((PACKAGE, "torch."))
        if frame.f_code.co_name == "_call_impl":  # one of torch's own modules, such as SyncBatchNorm
            return True
    return False
