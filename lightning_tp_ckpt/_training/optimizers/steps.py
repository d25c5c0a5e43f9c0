"""Makes an optimizer's own `step` do on sharded parameters what it does on one device."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._parallel.dims import Peers
from lightning_tp_ckpt._parallel.optimizer_state import follow_if_older, shard_state
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords
from lightning_tp_ckpt._parallel.whole.edits import Writes
from lightning_tp_ckpt._parallel.whole.moves import THREAD
from lightning_tp_ckpt._parallel.whole.routing import is_marked
from lightning_tp_ckpt._parallel.whole.tensor import mark
from lightning_tp_ckpt._sharding.dtensors import gather_whole, is_below_compiler, place_gradient
from lightning_tp_ckpt._sharding.layout import local, wrap_like
from lightning_tp_ckpt._training.averaging import STEP
from lightning_tp_ckpt._training.clipping import parameters_of
from lightning_tp_ckpt._training.gradient_driver import GradientDriver, driver_of
from lightning_tp_ckpt._training.optimizers.order import KNOWN_HOMES, follow_first_order
from lightning_tp_ckpt._training.randomness import as_first

_ELEMENTWISE = frozenset(
    f"torch.optim.{name}"
    for name in ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")
)
_ADAPTED = "_tp_ckpt_adapted"
_DRIVER = "_tp_ckpt_driver"
_WATCHED: dict[object, weakref.ref[nn.Module]] = {}
_STEP_HOOK = contextlib.ExitStack()  # on all optimizers of the process, while any model is watched


def adapt_optimizer(optimizer: Optimizer, driver: GradientDriver | None = None) -> contextlib.ExitStack:
    """Wraps this optimizer's `step`, unless that has been done. Closing the result unwraps it.

    The step first has its gradients completed: by `driver`, or else by that of a model which has its parameters.

    Raises:
        ValueError: for LBFGS on pipeline stages.
    """
    undo = contextlib.ExitStack()
    if driver is not None:
        if isinstance(optimizer, torch.optim.LBFGS) and driver.dims.stages.size > 1:
            raise ValueError(
                "LBFGS searches over all parameters at once, and a pipeline stage has only some. "
                "Use pipeline_parallel_size=1, or another optimizer."
            )
        undo.callback(vars(optimizer).update, {_DRIVER: vars(optimizer).get(_DRIVER)})
        vars(optimizer)[_DRIVER] = driver
    follow_if_older(optimizer)
    if getattr(optimizer.step, _ADAPTED, False):
        return undo
    before = vars(optimizer).get("step")  # a scheduler's wrapper, which counts the steps

    @functools.wraps(before or type(optimizer).step)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        own_step = before or functools.partial(type(optimizer).step, optimizer)
        return _run_step(optimizer, own_step, args, kwargs)

    def unwrap() -> None:
        if vars(optimizer).get("step") is bound:  # else a scheduler has wrapped it in turn
            vars(optimizer).pop("step") if before is None else vars(optimizer).update(step=before)

    setattr(step, _ADAPTED, True)
    vars(optimizer)["step"] = bound = types.MethodType(step, optimizer)
    undo.callback(unwrap)
    return undo


def adapt_optimizers_of(model: nn.Module) -> Callable[[], object]:
    """Adapts every optimizer of the model's parameters at its first step, for code that never shows it to us.

    Returns:
        A function that ends this before the model is freed.
    """
    _WATCHED[key := object()] = weakref.ref(model)
    if len(_WATCHED) == 1:
        _STEP_HOOK.enter_context(register_optimizer_step_pre_hook(_adapt_if_watched))
    return weakref.finalize(model, _stop_watching, key)


def _stop_watching(key: object) -> None:
    del _WATCHED[key]
    if not _WATCHED:
        _STEP_HOOK.close()


@torch.compiler.disable
def _adapt_if_watched(optimizer: Optimizer, *_: object) -> None:
    if getattr(optimizer.step, _ADAPTED, False) or THREAD.in_step:
        return
    own = set(map(id, parameters_of(optimizer)))
    models = [model for ref in list(_WATCHED.values()) if (model := ref()) is not None]
    if not all(own.isdisjoint(map(id, m.parameters())) for m in models):
        adapt_optimizer(optimizer)
        _adapt_running_step(optimizer)


def _adapt_running_step(optimizer: Optimizer) -> None:
    """Adapts a step that is under way, for which a wrapper is too late, and whose post-hooks an error would skip.

    torch's own wrapper calls the pre-hooks and then reads the real `step` from its closure. That is replaced, once.
    """

    def is_torchs(step: Any) -> bool:
        return "profile_hook_step" in getattr(getattr(step, "__code__", None), "co_qualname", "")

    steps = (vars(kind)["step"] for kind in type(optimizer).__mro__ if "step" in vars(kind))
    wrapper = next(filter(is_torchs, (inspect.unwrap(step, stop=is_torchs) for step in steps)))
    cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]
    own_step = cell.cell_contents

    def step(stepped: Optimizer, *args: Any, **kwargs: Any) -> object:
        cell.cell_contents = own_step
        if stepped is not optimizer:  # a later pre-hook has raised
            return own_step(stepped, *args, **kwargs)
        return _run_step(optimizer, functools.partial(own_step, optimizer), args, kwargs)

    cell.cell_contents = step


def _run_step(optimizer: Optimizer, own_step: Callable[..., object], args: Arguments, kwargs: Keywords) -> object:
    """Runs a step on complete gradients. Its closure runs as any other code of the user's does."""
    parameters, is_inner = parameters_of(optimizer), THREAD.in_step
    driver = None if is_inner else vars(optimizer).get(_DRIVER) or driver_of(parameters)
    if driver is not None:
        follow_first_order(optimizer, driver)
    sharded = [parameter for parameter in parameters_of(optimizer) if isinstance(parameter, DTensor)]
    updating = contextlib.ExitStack()

    @torch.no_grad()
    def complete_gradients() -> None:
        if driver is not None:
            driver.before_step(parameters_of(optimizer))
        for parameter in sharded:
            place_gradient(parameter)

    def evaluate(closure: Callable[[], Any]) -> object:
        updating.close()
        try:
            loss = closure()
            if driver is not None and loss is not None and isinstance(optimizer, torch.optim.LBFGS):
                loss = _mean(loss, driver.dims.replicas, parameters[0].device)  # so that the replicas search alike
            complete_gradients()
        except BaseException:  # the optimizer may catch it and go on. The other replicas may not have it
            updating.enter_context(_updating(optimizer, sharded, None))
            raise
        updating.enter_context(_updating(optimizer, sharded, driver))
        return loss

    with updating:
        if args and callable(args[0]):
            args = functools.partial(evaluate, args[0]), *args[1:]
        elif kwargs.get("closure") is not None:
            kwargs = kwargs | {"closure": functools.partial(evaluate, kwargs["closure"])}
        else:
            complete_gradients()
        updating.enter_context(_updating(optimizer, sharded, driver))
        return own_step(*args, **kwargs)


@contextlib.contextmanager
def _updating(optimizer: Optimizer, sharded: Sequence[Tensor], driver: GradientDriver | None) -> Iterator[None]:
    """Surrounds the optimizer's own code. Its parameters and state are whole tensors, and replicas draw one noise."""
    home, before = type(optimizer).step.__module__, (THREAD.in_step, THREAD.meets, THREAD.counts_edits)
    has_hooks = any(vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
    is_known = home.startswith(KNOWN_HOMES)
    THREAD.in_step, THREAD.meets, THREAD.counts_edits = True, has_hooks or not is_known, not is_known
    is_elementwise = home in _ELEMENTWISE and not optimizer.defaults.get("differentiable")
    takes_shares = sharded and is_elementwise and not is_below_compiler()  # it would compile each step's shares anew
    if is_loaded := is_elementwise and _has_scripts_state(optimizer, sharded):
        shard_state(optimizer)
    if is_loaded or not takes_shares:
        _mark_state(optimizer, sharded)
    try:
        with contextlib.ExitStack() as stack:
            if driver is not None and not is_known:  # not for hooks, which one rank alone may have
                driver.meet(STEP)
                stack.enter_context(as_first(driver.dims.replicas, torch.device(driver.dims.mesh.device_type)))
            if takes_shares:
                stack.enter_context(_on_shares(optimizer, sharded))
            yield
    finally:
        THREAD.in_step, THREAD.meets, THREAD.counts_edits = before


def _has_scripts_state(optimizer: Optimizer, sharded: Sequence[Tensor]) -> bool:
    """Tells whether the script has loaded plain tensors or bare DTensors. A load replaces all, so one shows it."""
    first = next(filter(None, map(optimizer.state.get, filter(is_marked, sharded))), None)
    return first is not None and not any(map(is_marked, first.values()))


def _mark_state(optimizer: Optimizer, sharded: Sequence[Tensor]) -> None:
    """Marks the parameters of a model that we have not sharded, and state that a load has made."""
    for number, parameter in enumerate(sharded):
        name = mark(parameter, f"the optimizer's sharded parameter {number}").whole_name
        for tensor in tensors_of(optimizer.state.get(parameter)):
            mark(tensor, f"the optimizer's state for {name}")


@contextlib.contextmanager
def _on_shares(optimizer: Any, sharded: Sequence[Tensor]) -> Iterator[None]:
    """Has one of torch's elementwise optimizers work on this rank's plain tensors, as fast as on one device."""

    owners: dict[Tensor, Tensor] = {}

    def list_shares(group: object, parameters: list[Tensor], *others: object) -> object:
        result = type(optimizer)._init_group(optimizer, group, parameters, *others)
        shares = [local(parameter) if isinstance(parameter, DTensor) else parameter for parameter in parameters]
        owners.update((share, p) for share, p in zip(shares, parameters, strict=True) if share is not p)
        parameters[:] = shares
        for tensors in others:
            if isinstance(tensors, list):
                tensors[:] = [local(tensor) if isinstance(tensor, DTensor) else tensor for tensor in tensors]
        return result

    def finish(*_: object) -> None:
        """Comes before the user's post-hooks. SGD has stored its momentum under the shares that it was given."""
        for share in optimizer.state.keys() & owners.keys() if isinstance(optimizer, torch.optim.SGD) else ():
            for key, value in optimizer.state.pop(share).items():
                optimizer.state[owners[share]][key] = wrap_like(value, owners[share])
        if owners:
            owners.clear()
            Writes.count += 1
            torch.autograd.graph.increment_version(sharded)

    vars(optimizer)["_init_group"] = list_shares
    with optimizer.register_step_post_hook(finish) as handle:
        optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        try:
            yield
        finally:
            vars(optimizer).pop("_init_group", None)
            finish()  # the hook has not run after an error, nor in a step that was adapted while under way


def _mean(loss: Tensor | float, replicas: Peers, device: torch.device) -> Tensor | float:
    if replicas.size == 1:
        return loss
    total = torch.as_tensor(gather_whole(loss)).detach().to(device) / replicas.size
    dist.all_reduce(total, group=replicas.group)
    return total
