"""Makes FSDP2 train as one device does when its passes do not come in neat pairs.

It leaves gathered copies in a root from the forward pass to the backward pass, keeps gradients on them while they
accumulate, and expects all replicas to call the same units and no pass to raise. None of this can be hooked, so methods
of torch are wrapped for good.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from torch import nn
from torch._dynamo import compiled_autograd
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.optim import Optimizer

from lightning_tp_ckpt._base.hooks import wrap_method
from lightning_tp_ckpt._parallel.whole import fsdp_copies as copies
from lightning_tp_ckpt._parallel.whole.meeting import meet, meet_routinely
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor

# By the name of the replicas' group:
_called = defaultdict[str, list[str]](list)  # the units, since the replicas last compared them
_backward_pass: dict[str, int] = {}  # the latest one that has reached a unit


def require_same_path(replicas: dist.ProcessGroup, step: str, *, now: bool = True) -> None:
    """Replicas that gather different units would mix their weights, or wait for each other.

    Without `now` they compare once a step comes again, in the next pass. That is enough where the host does not wait
    for a gather, as on a GPU.
    """
    (path := _called[replicas.group_name]).append(step)
    if not now and path.count(step) == 1:
        return
    del _called[replicas.group_name]
    if not meet_routinely("a call of a model under FSDP2", replicas, crc32(" ".join(path).encode()))[0]:
        raise ValueError(
            "under FSDP2, the replicas gather weights together, but they have called different modules. Make them all "
            "call the same ones: turn layerdrop off, make other random choices with a generator that they seed alike, "
            "and give a part that a batch skips a dummy input."
        )


def _replicas_of(group: Any) -> list[dist.ProcessGroup]:
    """Returns those that must run the unit too: to gather it, and then those of HSDP, to average its gradients."""
    if not isinstance(group.fsdp_params[0].sharded_param, WholeTensor):  # it is not of a model of ours
        return []
    names = "shard_process_group", "replicate_process_group"
    return [getattr(group.mesh_info, name) for name in names if hasattr(group.mesh_info, name)]


def _note_call(group: Any) -> None:
    """A replica may evaluate a unit that is gathered by itself, and HSDP's groups may evaluate different ones."""
    concerned = _replicas_of(group)
    if not torch.is_grad_enabled():
        concerned = [] if group.is_unsharded else concerned[:1]
    for replicas in concerned:
        require_same_path(replicas, group.fsdp_params[0].sharded_param.whole_name, now=group.device.type == "cpu")


@functools.cache
def reach_parameters() -> None:
    """Wraps the methods that all modules and optimizers have. That waits until FSDP2 has a parameter of ours."""
    wrap_method(nn.Module, "_named_members", _list_members)
    wrap_method(nn.Module, "zero_grad", _zero_grad)
    wrap_method(Optimizer, "zero_grad", _zero_grad)


@torch.compiler.disable
def _begin_forward(method: Callable[..., Any], state: Any, /, *args: Any) -> Any:
    if copies.has_failed_backward(state):
        copies.drop_failed_backward(state)
    for group in copies.groups_of(state):
        is_left = group.is_unsharded and group._training_state.name == "IDLE"
        if is_left and (stale := next(filter(copies.is_stale, group.fsdp_params), None)) is not None:
            name = stale.sharded_param.whole_name
            meet(f"gathering {name} anew, after a write to it,", [stale.mesh_info.shard_process_group])
            group.reshard()
        if torch._C._current_graph_task_id() < 0:  # else it is recomputed
            _note_call(group)
    result = method(state, *args)
    copies.note_forward(state)
    return result


def _begin_backward(method: Callable[..., None], group: Any, /, *args: Any) -> None:
    """Refuses `create_graph=True`, since the second pass would read the memory that FSDP2 frees after the first."""
    if torch.is_grad_enabled() and group.reshard_after_backward:
        for record in group.fsdp_params:
            if isinstance(record.sharded_param, WholeTensor):
                raise RuntimeError(
                    f"{record.sharded_param.whole_name} is under FSDP2, through which a loss cannot be differentiated "
                    "twice. Leave that part of the model out of FSDP2."
                )
    for replicas in _replicas_of(group):
        if compiled_autograd.in_compiled_autograd_region:
            raise ValueError("compiled autograd skips FSDP2's reduction of the gradients. Use only one of the two.")
        if _backward_pass.get(replicas.group_name) != (number := torch._C._current_graph_task_id()):
            _backward_pass[replicas.group_name] = number
            require_same_path(replicas, "backward")
    method(group, *args)


def _list_members(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Has `parameters()` give the parameters between two passes, since those are what has gradients and is trained."""
    for name, member in method(module, *args, **kwargs):
        is_left = not torch.compiler.is_compiling() and copies.is_left_over(member) and not copies.is_driven(member)
        yield name, copies.parameter_behind(member) if is_left else member


@torch.compiler.disable
def _zero_grad(method: Callable[..., None], owner: nn.Module | Optimizer, /, set_to_none: bool = True) -> None:
    method(owner, set_to_none)
    groups = [{"params": owner.parameters()}] if isinstance(owner, nn.Module) else owner.param_groups
    copies.clear_hidden_gradients((parameter for group in groups for parameter in group["params"]), set_to_none)


wrap_method(FSDPState, "_pre_forward", _begin_forward)  # at once, since a unit binds it when it is made
wrap_method(FSDPParamGroup, "pre_backward", _begin_backward)
