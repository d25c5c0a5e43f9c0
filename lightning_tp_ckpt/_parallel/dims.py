"""The degrees of parallelism, the device mesh, and the groups of ranks on it, by what they do together."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_tp_ckpt._base.options import require_count

# The names of the mesh's axes. Users' code and checkpoints contain them.
PIPELINE_AXIS, DATA_AXIS, TENSOR_AXIS = "pipeline_parallel", "data_parallel", "tensor_parallel"
_GROUPS_AXIS, _SHARERS_AXIS = "fsdp_groups", "fsdp"  # the data axis in two, under HSDP

Size = int | Literal["auto"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Degrees:
    """The sizes that the user has asked for."""

    data: Size
    tensor: Size
    pipeline: int = 1
    fsdp: Size = 1

    def __post_init__(self) -> None:
        sizes = {"tensor_parallel_size": self.tensor, "data_parallel_size": self.data, "fsdp_size": self.fsdp}
        for name, size in sizes.items():
            if size != "auto":
                require_count(name, size)
        require_count("pipeline_parallel_size", self.pipeline)

    def resolve(self, world: int, per_node: int) -> dict[str, int]:
        """Returns the size of each of the mesh's axes, in order. There is a pipeline axis only if there are stages."""
        pipeline, data, tensor = self.pipeline, self.data, self.tensor
        stage = world // pipeline
        if tensor == "auto":
            room = stage // math.gcd(stage, 1 if self.fsdp == "auto" else self.fsdp)
            tensor = math.gcd(per_node, room) if data == "auto" else stage // data
        if data == "auto":
            data = stage // tensor
        if pipeline * data * tensor != world:
            asked = f"pipeline_parallel_size={pipeline}, " if pipeline > 1 else ""
            asked += f"data_parallel_size={self.data!r} and tensor_parallel_size={self.tensor!r}"
            raise ValueError(f"{asked} must multiply to the world size, which is {world} (devices x num_nodes)")
        if self.fsdp != "auto" and data % self.fsdp:
            raise ValueError(
                f"fsdp_size={self.fsdp} must divide the number of replicas, which is {data} with {world} ranks and "
                f"tensor_parallel_size={tensor}"
            )
        return ({PIPELINE_AXIS: pipeline} if pipeline > 1 else {}) | {DATA_AXIS: data, TENSOR_AXIS: tensor}

    def sharers(self, sizes: dict[str, int]) -> int:
        """Returns how many replicas share one copy of the weights, given the sizes from `resolve`."""
        return sizes[DATA_AXIS] if self.fsdp == "auto" else self.fsdp


def build_mesh(device_type: str, sizes: dict[str, int], timeout: timedelta) -> DeviceMesh:
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    assert dist.group.WORLD is not None
    for group in (dist.group.WORLD, *mesh.get_all_groups()):  # the axes' groups do not inherit it
        group.set_timeout(timeout)
    return mesh


def sizes_of(mesh: DeviceMesh) -> dict[str, int]:
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))


def from_all(mesh: DeviceMesh, value: T) -> list[T]:
    """Returns the value of each rank of a mesh with one axis, which may be the user's own."""
    everyone = [value] * mesh.size()
    dist.all_gather_object(everyone, value, mesh.get_group())
    return everyone


class Peers:
    """This rank and the others with which it does one thing. All of them must call each method.

    The methods run on the host, so they never wait for a device. A rank that is alone makes no call.

    Attributes:
        axis: The name of the mesh's axis along which these ranks lie.
        index: This rank's number among them.
        group: Their process group for tensors on the device. It is not set if the mesh lacks the axis.
        host: Their process group for tensors on the CPU. It is not set for a rank that is alone on its axis.
    """

    # They are left unset rather than `None`, which torch would take for the group of all ranks.
    group: dist.ProcessGroup
    host: dist.ProcessGroup

    def __init__(self, axis: str, size: int, index: int) -> None:
        self.axis, self.size, self.index = axis, size, index

    def maximum(self, values: list[float]) -> list[float]:
        """Returns the largest of each value among the ranks."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host)
        return tensor.tolist()

    def differ(self, checksums: list[int]) -> list[bool]:
        """Returns for each checksum whether the ranks have different ones."""
        extremes = self.maximum([*checksums, *(-value for value in checksums)])
        return [most != -least for most, least in zip(extremes, extremes[len(checksums) :], strict=False)]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value."""
        everyone = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, value, self.host)
        return everyone

    def broadcast(self, value: T, source: int = 0) -> T:
        """Returns the value of the rank whose index is `source`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.host, group_src=source)
        return box[0]


class ParallelDims:
    """A mesh of all ranks, and who does what together on it. Every rank must construct it, as that makes groups.

    Ask for ranks by purpose. Several purposes have the same ranks today, and another axis would part them: the ranks
    of a context-parallel axis read the same samples, and yet average their gradients.

    Args:
        mesh: A strategy's, or the user's own. A mesh with a single axis is tensor-parallel, whatever its name.
        overlaps: Whether gradients are to be averaged during the backward pass, which takes one more group.
        sharers: How many neighbouring replicas share one copy of the weights.

    Attributes:
        sizes: The size of each axis by its name, as checkpoints record the layout.
        world: All ranks.
        tensor: The ranks that share each layer.
        stages: One rank of each pipeline stage.
        replicas: The ranks that hold copies of this rank's weights, and average their gradients.
        sharers: Those of the replicas over which `fsdp_size` shards one copy of the weights.
        sharers_mesh: Their mesh, for FSDP2. It is not set for a rank that is alone.
        readers: The ranks that each read other samples.
        same_batch: The sets of two or more ranks that must see this rank's batch.
        same_stream: The ranks that must draw the same random numbers.
        stream: The number of this rank's random stream. Each replica of each stage has one.
        overlap_group: The replicas again, for averaging alone, so that its calls may fall anywhere between others.
        groups_by_ranks: The groups that the holders of a tensor have needed so far, so that each is made once.
    """

    def __init__(self, mesh: DeviceMesh, timeout: timedelta, *, overlaps: bool = True, sharers: int = 1) -> None:
        if mesh.ndim == 1:
            mesh = DeviceMesh.from_group(mesh.get_group(), mesh.device_type, mesh_dim_names=(TENSOR_AXIS,))
        self.mesh, self.timeout, self.sizes = mesh, timeout, sizes_of(mesh)
        self.groups_by_ranks: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self._is_on_host = dist.get_backend() == "gloo"
        assert dist.group.WORLD is not None
        self.world = Peers("", dist.get_world_size(), dist.get_rank())
        self.world.group = dist.group.WORLD
        self.world.host = dist.group.WORLD if self._is_on_host else dist.new_group(timeout=timeout, backend="gloo")
        self.stages = self._along(mesh, PIPELINE_AXIS)
        self.replicas = self.readers = self._along(mesh, DATA_AXIS)
        self.tensor = self.same_stream = self._along(mesh, TENSOR_AXIS)
        self.sharers = Peers(_SHARERS_AXIS, 1, 0)
        if 1 < sharers == self.replicas.size:
            self.sharers, self.sharers_mesh = self.replicas, mesh[DATA_AXIS]
        elif sharers > 1:
            number, sizes = list(self.sizes).index(DATA_AXIS), (self.replicas.size // sharers, sharers)
            split = mesh._unflatten(number, sizes, (_GROUPS_AXIS, _SHARERS_AXIS))
            self.sharers, self.sharers_mesh = self._along(split, _SHARERS_AXIS), split[_SHARERS_AXIS]
            self.sharers.group.set_timeout(timeout)
        self.same_batch = [peers for peers in (self.tensor, self.stages) if peers.size > 1]
        self.stream = 0
        for axis, size in self.sizes.items():
            if axis != TENSOR_AXIS:
                self.stream = self.stream * size + mesh.get_local_rank(axis)
        overlaps = overlaps and self.replicas.size > 1 == sharers  # not beside FSDP2's calls
        self.overlap_group = self._new_group(mesh, DATA_AXIS) if overlaps else None

    def _along(self, mesh: DeviceMesh, axis: str) -> Peers:
        if axis not in (sizes := sizes_of(mesh)):
            return Peers(axis, 1, 0)
        peers = Peers(axis, sizes[axis], mesh.get_local_rank(axis))
        peers.group = mesh.get_group(axis)
        if peers.size > 1:
            if self._is_on_host:
                peers.host = peers.group
            else:
                peers.host = self.world.host if peers.size == self.world.size else self._new_group(mesh, axis, "gloo")
        return peers

    def _new_group(self, mesh: DeviceMesh, axis: str, backend: str | None = None) -> dist.ProcessGroup:
        sizes = sizes_of(mesh)
        rows = mesh.mesh.movedim(list(sizes).index(axis), -1).reshape(-1, sizes[axis]).tolist()
        return dist.new_subgroups_by_enumeration(rows, self.timeout, backend)[0]
