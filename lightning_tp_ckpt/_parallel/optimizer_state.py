"""Keeps an optimizer in step with the sharding: it gets the sharded parameters, and state that is cut as they are."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_tp_ckpt._base.memory import Arena
from lightning_tp_ckpt._base.trees import map_tensors, tensors_in
from lightning_tp_ckpt._parallel.successors import is_replaced, note_on, successor
from lightning_tp_ckpt._parallel.whole.fsdp_copies import parameter_behind
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor, mark
from lightning_tp_ckpt._sharding.dtensors import allocate_sharded
from lightning_tp_ckpt._sharding.layout import allocate_like, copy_share, with_dims


def allocate_state(
    parameter: Tensor,
    shape: torch.Size,
    dtype: torch.dtype,
    dims: Mapping[int, int] | None = None,
    arena: Arena | None = None,
) -> Tensor:
    """Returns an unfilled tensor for state of `parameter`.

    State of the parameter's shape is sharded as the parameter is, and a scalar is plain. Any other, such as
    Adafactor's row statistics, is replicated, unless `dims` maps the parameter's sharded dims to its own.
    """
    if shape == parameter.shape and dtype == parameter.dtype:
        return allocate_like(parameter, arena=arena)
    if not isinstance(parameter, DTensor) or (not shape and dims is None):
        return torch.empty(shape, dtype=dtype, device=parameter.device)
    placements = parameter.placements if shape == parameter.shape else with_dims(parameter.placements, dims or {})
    state = allocate_sharded(shape, dtype, parameter.device_mesh, placements)
    return mark(state, f"the state for {parameter.whole_name}") if isinstance(parameter, WholeTensor) else state


@torch.no_grad()
def shard_state(optimizer: Optimizer) -> None:
    """Shards state that was made before its parameter was sharded, or that a script has loaded whole by itself.

    Such state has a whole tensor of the parameter's shape, and no sharded one. Any other may be plain on purpose.
    """
    for parameter, state in optimizer.state.items():
        if not (isinstance(parameter, DTensor) and isinstance(state, dict)):
            continue
        found = {path: tensor for path, tensor in tensors_in(state) if tensor.ndim and path != ("step",)}
        is_sharded = any(isinstance(tensor, DTensor) for tensor in found.values())
        if not is_sharded and any(tensor.shape == parameter.shape for tensor in found.values()):
            for key in {path[0] for path in found}:
                state[key] = map_tensors(state[key], functools.partial(_own_part, parameter))


def _own_part(parameter: Tensor, whole: Tensor) -> Tensor:
    copy_share(sharded := allocate_state(parameter, whole.shape, whole.dtype), whole)
    return sharded


@torch.compiler.disable
def follow_if_older(optimizer: Optimizer) -> None:
    """Calls `follow_parameters` if the optimizer holds any from before the sharding."""
    if any(is_replaced(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        follow_parameters(optimizer)


def follow_parameters(optimizer: Optimizer) -> None:
    """Replaces the optimizer's parameters by their successors, and shards their state likewise.

    Raises:
        ValueError: if a parameter has no successor, or the state is on the meta device.
    """
    if any(tensor.is_meta for _, tensor in tensors_in(list(optimizer.state.values()))):
        raise _too_early("has made its state on the meta device")
    listed: set[int] = set()
    for group in optimizer.param_groups:
        kept = []
        for index, new in enumerate(map(_in_model, group["params"])):
            if (old := group["params"][index]) is not new and old in optimizer.state:
                optimizer.state.setdefault(new, optimizer.state.pop(old))
            if id(new) not in listed:  # a tied weight may be there under both its forms
                listed.add(id(new))
                kept.append(index)
            group["params"][index] = new
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in kept]
    shard_state(optimizer)


def _in_model(parameter: Tensor) -> Tensor:
    """Returns what the model holds in a parameter's place, also for a replaced one that is no `Forwarder`."""
    if (note := note_on(parameter := successor(parameter))) is None or note.home is None:
        return parameter
    module, name = note.home
    if (new := module._parameters.get(name)) is None:
        raise _too_early("holds a parameter that the sharding has taken out of the model")
    return parameter_behind(new)


def _too_early(cause: str) -> ValueError:
    return ValueError(
        f"the optimizer {cause}. Build it after the model is sharded: in configure_optimizers, or after "
        "fabric.setup_module(model), to pass it to fabric.setup_optimizers."
    )
