"""Makes an optimizer's own `step` do on sharded parameters what it does on one device."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from lightning_tp_ckpt._parallel.buckets import place_gradient
from lightning_tp_ckpt._parallel.gradients import parameters_of
from lightning_tp_ckpt._parallel.kernels import kernels_by_mesh
from lightning_tp_ckpt._parallel.local_style import Arguments, Keywords
from lightning_tp_ckpt._parallel.mesh import DATA, PIPELINE, group_of
from lightning_tp_ckpt._sharding.arithmetic import Sharding, is_sharded, replicated, whole
from lightning_tp_ckpt._sharding.dispatch import AsOnOneDevice
from lightning_tp_ckpt._sharding.layout import local

Closure = Callable[[], Any]

_ELEMENTWISE = frozenset(
    f"torch.optim.{name}" for name in ("adadelta", "adagrad", "adamax", "nadam", "radam", "rmsprop", "sgd")
)
_ADAPTED = "_tp_ckpt_adapted"
_REPLICAS = "_tp_ckpt_replicas"
_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, Tensor.mm, torch.matmul, torch.mm)


def adapt_optimizer(optimizer: Optimizer, mesh: DeviceMesh | None = None) -> contextlib.ExitStack:
    """Wraps this optimizer's `step`, unless that has been done. Closing the result unwraps it.

    It does not average gradients. `mesh` is the strategy's, whose replicas must agree on the loss of a line search.

    Raises:
        ValueError: for LBFGS on pipeline stages.
    """
    undo = contextlib.ExitStack()
    if mesh is not None and isinstance(optimizer, torch.optim.LBFGS):
        if group_of(mesh, PIPELINE) is not None:
            raise ValueError(
                "LBFGS searches over all parameters at once, and a pipeline stage has only some. "
                "Use pipeline_parallel_size=1, or another optimizer."
            )
        undo.callback(vars(optimizer).update, {_REPLICAS: vars(optimizer).get(_REPLICAS)})
        vars(optimizer)[_REPLICAS] = group_of(mesh, DATA)
    if getattr(optimizer.step, _ADAPTED, False):
        return undo
    before = vars(optimizer).get("step")  # a scheduler's wrapper, which counts the steps

    @functools.wraps(before or type(optimizer).step)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        own_step = before or functools.partial(type(optimizer).step, optimizer)
        with _ShardedStep(optimizer) as sharded:
            args, kwargs = sharded.prepare(args, kwargs)
            return own_step(*args, **kwargs)

    def unwrap() -> None:
        if vars(optimizer).get("step") is bound:  # else a scheduler has wrapped it in turn
            vars(optimizer).pop("step") if before is None else vars(optimizer).update(step=before)

    setattr(step, _ADAPTED, True)
    vars(optimizer)["step"] = bound = types.MethodType(step, optimizer)
    undo.callback(unwrap)
    return undo


def adapt_optimizers_of(model: nn.Module) -> None:
    """Adapts every optimizer of the model's parameters at its first step, for loops that never show it to us."""
    _WATCH.add(model)


class _Watch:
    """torch's step hook for all optimizers of the process. It is registered only while a watched model is alive."""

    def __init__(self) -> None:
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._handle: RemovableHandle | None = None

    def add(self, model: nn.Module) -> None:
        self._models.add(model)
        weakref.finalize(model, self._after_release)
        self._handle = self._handle or register_optimizer_step_pre_hook(self._before_step)

    def _after_release(self) -> None:
        if self._handle is not None and not list(self._models):
            self._handle.remove()
            self._handle = None

    def _before_step(
        self, optimizer: Optimizer, args: Arguments, kwargs: Keywords
    ) -> tuple[Arguments, Keywords] | None:
        if getattr(optimizer.step, _ADAPTED, False):
            return None
        own = {id(parameter) for parameter in parameters_of(optimizer) if isinstance(parameter, DTensor)}
        if not own or all(own.isdisjoint(map(id, model.parameters())) for model in list(self._models)):
            return None
        adapt_optimizer(optimizer)
        # This step is under way, so the wrapper is too late for it.
        sharded, ending = _ShardedStep(optimizer).__enter__(), contextlib.ExitStack()
        ending.callback(sharded.close)
        ending.enter_context(optimizer.register_step_post_hook(lambda *_: ending.close()))
        rest, kwargs = sharded.prepare(args[1:], kwargs)
        return (optimizer, *rest), kwargs


_WATCH = _Watch()


def _suits_dtensor(optimizer: Optimizer) -> bool:
    """Whether the step is elementwise, with operators that DTensor gets right, so that nothing need be intercepted."""
    home = type(optimizer).step.__module__
    is_fused = any(group.get("fused") for group in optimizer.param_groups)
    return home == "torch.optim.adam" or (home in _ELEMENTWISE and not is_fused)


class _ShardedStep(contextlib.ExitStack):
    """Surrounds one step. The optimizer's operators are intercepted, and those of its closure are not."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer, self._replicas = optimizer, vars(optimizer).get(_REPLICAS)
        self._modes: tuple[contextlib.AbstractContextManager[object], ...] = ()

    def __enter__(self) -> "_ShardedStep":
        optimizer = self._optimizer
        if any(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer)):
            if _suits_dtensor(optimizer):
                self.enter_context(kernels_by_mesh(optimizer))
            else:
                self._modes = AsOnOneDevice(), _KeepingShards(optimizer)
                self._intercept()
        return self

    def _intercept(self) -> None:
        for mode in self._modes:
            self.enter_context(mode)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        if self._modes:
            self.close()
        yield
        self._intercept()

    def prepare(self, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        """The step's arguments, with its closure wrapped."""
        if args and callable(args[0]):
            return (self._around(args[0]), *args[1:]), kwargs
        if kwargs.get("closure") is not None:
            return args, kwargs | {"closure": self._around(kwargs["closure"])}
        self._place_gradients()
        return args, kwargs

    def _place_gradients(self) -> None:
        with self._paused(), torch.no_grad():
            for parameter in parameters_of(self._optimizer) if self._modes else ():
                place_gradient(parameter)

    def _around(self, closure: Closure) -> Closure:
        def evaluate() -> object:
            with self._paused():
                loss = closure()
                if self._replicas is not None and loss is not None:
                    loss = _mean(loss, self._replicas, parameters_of(self._optimizer)[0].device)
            self._place_gradients()
            return loss

        return evaluate


def _mean(loss: Tensor | float, replicas: dist.ProcessGroup, device: torch.device) -> Tensor:
    total = (whole(loss.detach()) if isinstance(loss, Tensor) else torch.tensor(loss)).to(device) / replicas.size()
    dist.all_reduce(total, group=replicas)
    return total


class _KeepingShards(TorchFunctionMode):
    """Keeps factored statistics, such as Adafactor's for rows and columns, from growing into whole matrices.

    They start out replicated, and a checkpoint may give them so. Each becomes sharded like the first value that is
    added to it, so that their outer product is sharded as the parameter is.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if len(args) > 1:
            first, second = args[:2]
            if func in _PRODUCTS and not kwargs and min(first.ndim, second.ndim) > 1:
                if first.shape[-1] == second.shape[-2] == 1:
                    return first * second
            elif func is Tensor.to and isinstance(second, DTensor) and not isinstance(first, DTensor) and first.ndim:
                return replicated(first.to(local(second), *args[2:], **kwargs or {}), second.device_mesh)
            elif func in (Tensor.add_, Tensor.lerp_):
                self._follow(first, second)
            elif func in (torch._foreach_add_, torch._foreach_lerp_) and isinstance(second, list | tuple):
                for statistic, value in zip(first, second, strict=False):
                    self._follow(statistic, value)
            elif func == Tensor.data.__set__ and (isinstance(first, DTensor) or isinstance(second, DTensor)):  # type: ignore[attr-defined]
                return first.detach().copy_(second)  # the assignment would leave a DTensor's shard as it is
        return func(*args, **kwargs or {})

    def _follow(self, statistic: Tensor, value: object) -> None:
        is_replicated = isinstance(statistic, DTensor) and not is_sharded(statistic)
        if not (is_replicated and is_sharded(value) and statistic.shape == value.shape):
            return
        states = (state for state in self._optimizer.state.values() if isinstance(state, dict))
        if statistic._base is None and any(entry is statistic for state in states for entry in state.values()):
            sharding = Sharding.of(value)
            with contextlib.suppress(RuntimeError):  # it has views, so it stays whole
                torch.utils.swap_tensors(statistic, sharding.wrap(sharding.share_of(statistic)))
