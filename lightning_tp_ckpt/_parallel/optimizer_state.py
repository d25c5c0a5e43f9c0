"""Shards an optimizer's state as the parameters that it belongs to."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_tp_ckpt._base.memory import Arena
from lightning_tp_ckpt._base.trees import map_tensors, tensors_in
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
