"""Makes FSDP2 train as one device does when its passes do not come in neat pairs.

It leaves gathered copies in a root from the forward pass to the backward pass, keeps gradients on them while they
accumulate, and expects no pass to raise. None of this can be hooked, so methods of torch are wrapped for good.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.optim import Optimizer

from lightning_tp_ckpt._base.hooks import wrap_method
from lightning_tp_ckpt._parallel.whole import fsdp_copies as copies
from lightning_tp_ckpt._parallel.whole.meeting import meet
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor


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
    method(group, *args)


def _list_members(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Has `parameters()` give the parameters between two passes, since those are what has gradients and is trained."""
    for name, member in method(module, *args, **kwargs):
        is_left = not torch.compiler.is_compiling() and copies.is_left_over(member)
        yield name, copies.parameter_behind(member) if is_left else member


@torch.compiler.disable
def _zero_grad(method: Callable[..., None], owner: nn.Module | Optimizer, /, set_to_none: bool = True) -> None:
    method(owner, set_to_none)
    groups = [{"params": owner.parameters()}] if isinstance(owner, nn.Module) else owner.param_groups
    copies.clear_hidden_gradients((parameter for group in groups for parameter in group["params"]), set_to_none)


wrap_method(FSDPState, "_pre_forward", _begin_forward)  # at once, since a unit binds it when it is made
wrap_method(FSDPParamGroup, "pre_backward", _begin_backward)
