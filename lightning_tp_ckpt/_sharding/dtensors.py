"""Turns DTensors into whole tensors and back, by our own layouts."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from lightning_tp_ckpt._base.memory import allocate, flat_bytes
from lightning_tp_ckpt._sharding import layout
from lightning_tp_ckpt._sharding.boxes import Box

T = TypeVar("T")


def gather_whole(value: T) -> T | Tensor:
    """Returns a DTensor's values as a plain tensor, outside autograd. Every rank of its mesh must call this.

    Unlike `full_tensor()`, it is right for fused and uneven shards too. A replicated tensor gives its own memory, and
    anything that is no DTensor is returned as it is.
    """
    if not isinstance(value, DTensor):
        return value
    with torch.no_grad():
        tensor = layout.settled(value)
    share, axes = layout.local(tensor), layout.sharded_axes(tensor.placements)
    if not axes:
        return share
    place = layout.locate(tensor)
    with torch.inference_mode(False):  # so that a write to it shows in its version
        whole = torch.zeros(tensor.shape, dtype=share.dtype, device=share.device)
    for box, start in layout.pieces(*place) if place else ():
        box.of(whole).copy_(Box(start, box.size).of(share))
    if is_traced():
        return all_reduce(whole, tensor.device_mesh, axes)
    all_reduce(flat_bytes(whole), tensor.device_mesh, axes)  # each byte has one holder
    return whole


def is_traced() -> bool:
    """Returns whether `torch.compile` is running this code on tensors without values."""
    return functional._are_we_tracing()


def is_below_compiler() -> bool:
    """Returns whether this runs inside a function that was given to `torch.compile`, in its graph or between two."""
    return torch.compiler.is_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def all_reduce(tensor: Tensor, mesh: DeviceMesh, axes: Sequence[int], op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Reduces a contiguous tensor along these axes, and returns it: in place, except in compiled code."""
    for axis in axes if tensor.numel() and not tensor.is_meta else ():
        if is_traced():
            tensor = functional.all_reduce(tensor, op.name.lower(), (mesh, axis))
        elif tensor.device.type == mesh.device_type:
            dist.all_reduce(tensor, op, mesh.get_group(axis))
        else:  # it is offloaded
            tensor.copy_(all_reduce(tensor.to(mesh.device_type), mesh, [axis], op))
    return tensor


def allocate_sharded(
    shape: Sequence[int], dtype: torch.dtype, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    """Returns an unfilled DTensor."""
    cuts, axes = layout.layout_for(tuple(shape), mesh.shape, placements, mesh.mesh_dim_names)
    coordinate = mesh.get_coordinate()
    size = (0,) if coordinate is None else layout.local_shape(cuts, tuple(coordinate[axis] for axis in axes))
    return layout.wrap(allocate(size, dtype, mesh.device_type), mesh, placements, shape)


def shard_whole(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Returns a copy of this rank's part of a tensor that every rank has whole."""
    sharded = allocate_sharded(whole.shape, whole.dtype, mesh, placements)
    layout.copy_share(sharded, whole)
    return sharded


def own_part(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """Returns a plain copy of this rank's part of a tensor that every rank has whole, on that tensor's device."""
    cuts, axes = layout.layout_for(tuple(whole.shape), mesh.shape, placements, mesh.mesh_dim_names)
    coordinate, whole = mesh.get_coordinate(), whole.detach()
    if coordinate is None:
        return whole.new_empty(0)
    positions = tuple(coordinate[axis] for axis in axes)
    part = whole.new_empty(layout.local_shape(cuts, positions))
    for box, start in layout.pieces(cuts, positions):
        Box(start, box.size).of(part).copy_(box.of(whole))
    return part


def place_gradient(parameter: Tensor) -> Tensor | None:
    """Returns the gradient, sharded as the parameter is. Under sequence parallelism, a norm's has a pending sum."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and isinstance(parameter, DTensor) and grad.placements != parameter.placements:
        parameter.grad = grad = grad.redistribute(placements=parameter.placements)
    return grad
