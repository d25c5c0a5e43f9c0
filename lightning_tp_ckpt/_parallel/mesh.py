"""The strategy's device mesh."""

import math
from datetime import timedelta
from typing import Literal

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor

PIPELINE, DATA, TENSOR = "pipeline_parallel", "data_parallel", "tensor_parallel"

Size = int | Literal["auto"]


def axis_sizes(pipeline: int, data: Size, tensor: Size, world: int, per_node: int) -> dict[str, int]:
    """The mesh's axes in order. There is a pipeline axis only if there are stages."""
    asked = f"pipeline_parallel_size={pipeline}, data_parallel_size={data!r} and tensor_parallel_size={tensor!r}"
    stage = world // pipeline
    if tensor == "auto":
        tensor = math.gcd(per_node, stage) if data == "auto" else stage // data
    if data == "auto":
        data = stage // tensor
    if pipeline * data * tensor != world:
        raise ValueError(f"{asked} must multiply to the world size, which is {world} (devices x num_nodes)")
    return ({PIPELINE: pipeline} if pipeline > 1 else {}) | {DATA: data, TENSOR: tensor}


def sizes_of(mesh: DeviceMesh) -> dict[str, int]:
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))


def build_mesh(device_type: str, sizes: dict[str, int], timeout: timedelta) -> DeviceMesh:
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in (dist.group.WORLD, *mesh.get_all_groups()):  # the axes' groups do not inherit it
        _set_pg_timeout(timeout, group)
    return mesh


def position(mesh: DeviceMesh, axis: str) -> int:
    return mesh.get_local_rank(axis) if axis in sizes_of(mesh) else 0


def group_of(mesh: DeviceMesh, axis: str) -> dist.ProcessGroup | None:
    """The axis' process group, if it has more than one rank."""
    return mesh.get_group(axis) if sizes_of(mesh).get(axis, 1) > 1 else None


class Reach:
    """Tells whether a tensor's own mesh covers a group, in which case DTensor or FSDP2 looks after it there."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._ranks = set(dist.get_process_group_ranks(group))
        self._known: dict[DeviceMesh, bool] = {}

    def __call__(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, DTensor):
            return False
        mesh = tensor.device_mesh
        if mesh not in self._known:
            self._known[mesh] = self._ranks <= set(mesh.mesh.flatten().tolist())
        return self._known[mesh]
