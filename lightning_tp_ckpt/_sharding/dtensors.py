"""DTensors from their whole shape, and whole tensors from DTensors, by our own layouts."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from lightning_tp_ckpt._base.memory import allocate, flat_bytes
from lightning_tp_ckpt._sharding.boxes import Box
from lightning_tp_ckpt._sharding.layout import copy_share, layout_for, local, local_shape, locate, pieces, settled, wrap


def gather_whole(tensor: Tensor) -> Tensor:
    """Like `full_tensor()`, and right for fused and uneven shards too. Every rank of the tensor's mesh must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    sharded = settled(tensor.detach())
    share, place = local(sharded), locate(sharded)
    whole = torch.zeros(tensor.shape, dtype=share.dtype, device=share.device)
    for box, start in pieces(*place) if place else ():
        box.of(whole).copy_(Box(start, box.size).of(share))
    for axis, placement in enumerate(tensor.placements):
        if not (placement.is_replicate() or placement.is_partial()) and whole.numel():
            dist.all_reduce(flat_bytes(whole), group=tensor.device_mesh.get_group(axis))  # each byte has one holder
    return whole


def allocate_sharded(
    shape: Sequence[int], dtype: torch.dtype, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    """An unfilled DTensor."""
    layout, axes = layout_for(tuple(shape), mesh.shape, placements, mesh.mesh_dim_names)
    coordinate = mesh.get_coordinate()
    size = (0,) if coordinate is None else local_shape(layout, tuple(coordinate[axis] for axis in axes))
    return wrap(allocate(size, dtype, mesh.device_type), mesh, placements, shape)


def shard_whole(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """A copy of this rank's part of a tensor that every rank has whole."""
    sharded = allocate_sharded(whole.shape, whole.dtype, mesh, placements)
    copy_share(sharded, whole)
    return sharded
