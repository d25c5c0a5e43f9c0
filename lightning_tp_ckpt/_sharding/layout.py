"""Works out which elements of a tensor a rank holds. It is the only user of DTensor's private names."""

import copy
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import Arena, allocate, row_major
from lightning_tp_ckpt._sharding.boxes import Box, Shape


class Cut(NamedTuple):
    """One dim shared among `ways` ranks. A fused dim lists the sizes of its `parts`, and each is cut by itself."""

    dim: int
    ways: int
    parts: Shape = ()


class Layout(NamedTuple):
    """How a tensor is cut, in the order that the cuts apply. It is the same on every rank that holds a share."""

    shape: Shape
    cuts: tuple[Cut, ...] = ()


class Piece(NamedTuple):
    """A box of the whole tensor, and where it starts in the local one."""

    box: Box
    local: Shape


_PARTS = " in parts "


def fused_placement(dim: int, ratio: Shape) -> Placement:
    """Returns the placement of a tensor whose `dim` has parts in these proportions, each cut by itself.

    torch's strided placement can only count equal parts, and every operation rebuilds it from that count. For parts
    that differ (query, key and value with fewer key heads) it counts their common unit; `fused_mesh` keeps the rest.
    """
    return _StridedShard(dim, split_factor=sum(ratio) // math.gcd(*ratio))


def fused_mesh(mesh: DeviceMesh, ratio: Shape) -> DeviceMesh:
    """Returns the one-axis `mesh`, or for parts that differ a copy with their proportions in its axis name.

    Copies, arithmetic and FSDP2 all pass that name on, so gradients, optimizer state and averaged weights are laid out
    right too.
    """
    ratio = tuple(share // math.gcd(*ratio) for share in ratio)
    if len(set(ratio)) > 1:
        (name,) = mesh.mesh_dim_names or ("",)
        mesh = copy.copy(mesh)
        mesh._mesh_dim_names = (name + _PARTS + ",".join(map(str, ratio)),)
        mesh._hash = None
    return mesh


def axis_names(mesh: DeviceMesh) -> tuple[str, ...]:
    """Returns the names of the mesh's axes, without the proportions that `fused_mesh` may have added."""
    return tuple(name.partition(_PARTS)[0] for name in mesh.mesh_dim_names or ())


def sharded_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | _StridedShard) else None


def sharded_axes(placements: Sequence[Placement]) -> list[int]:
    """Returns the mesh axes along which the ranks hold different values: slices, or terms of a pending sum."""
    return [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]


def slice_count(tensor: Tensor) -> int:
    """Returns into how many different slices the tensor is cut."""
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(map(tensor.device_mesh.size, sharded_axes(tensor.placements)))


def with_dims(placements: Sequence[Placement], dims: Mapping[int, int]) -> tuple[Placement, ...]:
    """Returns the placements of a tensor whose dim `dims[d]` is cut as these cut dim `d`. Its other dims are whole."""

    def moved(placement: Placement) -> Placement:
        if (dim := sharded_dim(placement)) is None or dim not in dims:
            return Replicate()
        if isinstance(placement, _StridedShard):
            return _StridedShard(dims[dim], split_factor=placement.split_factor)
        return Shard(dims[dim])

    return tuple(map(moved, placements))


def chunk(size: int, ways: int, position: int) -> tuple[int, int]:
    """Returns the start and length of one of `torch.chunk`'s results; the last ones may be short or empty."""
    step = -(-size // ways)
    start = min(step * position, size)
    return start, min(step, size - start)


def _runs(layout: Layout, positions: Shape) -> list[list[tuple[int, int]]]:
    """Returns for each dim the (start, length) runs of indices that the rank holds, in local order."""
    runs = [[(0, size)] for size in layout.shape]
    for cut, position in zip(layout.cuts, positions, strict=True):
        held, kept, base = runs[cut.dim], [], 0
        for part in cut.parts or (sum(length for _, length in held),):
            skip, take = chunk(part, cut.ways, position)
            skip += base
            base += part
            for start, length in held:
                count = min(length - skip, take)
                if count > 0:
                    kept.append((start + skip, count))
                    take -= count
                skip = max(0, skip - length)
        runs[cut.dim] = kept
    return runs


def pieces(layout: Layout, positions: Shape) -> list[Piece]:
    """Returns the share of the rank that has `positions` among the ranks of each cut."""
    placed = []  # for each dim, each run's start, length and local start
    for dim in _runs(layout, positions):
        local_starts = itertools.accumulate((length for _, length in dim), initial=0)
        placed.append([(start, length, at) for (start, length), at in zip(dim, local_starts, strict=False) if length])
    return [
        Piece(Box(tuple(run[0] for run in runs), tuple(run[1] for run in runs)), tuple(run[2] for run in runs))
        for runs in itertools.product(*placed)
    ]


def local_shape(layout: Layout, positions: Shape) -> Shape:
    return tuple(sum(length for _, length in dim) for dim in _runs(layout, positions))


def layout_for(
    shape: Shape, mesh_shape: Shape, placements: Sequence[Placement], names: Sequence[str] | None = None
) -> tuple[Layout, Shape]:
    """Returns the layout, and the mesh axis of each of its cuts. `names` are the mesh's `mesh_dim_names`."""
    names = names or [""] * len(mesh_shape)
    cuts: list[tuple[Cut, int]] = []
    for dim in range(len(shape)):
        axes = [a for a, p in enumerate(placements) if sharded_dim(p) in (dim, dim - len(shape))]
        # FSDP2 cuts what tensor parallelism has left, and marks that with a stride that is wrong for uneven sizes.
        late: list[int] = []
        while len(axes) > 1 and any(isinstance(placements[axis], _StridedShard) for axis in axes):
            late.insert(0, axes.pop(0))
        cuts += [(Cut(dim, mesh_shape[axis], _parts(shape[dim], placements[axis], names[axis])), axis) for axis in axes]
        cuts += [(Cut(dim, mesh_shape[axis]), axis) for axis in late]
    cuts = [(cut, axis) for cut, axis in cuts if cut.ways > 1]
    return Layout(shape, tuple(cut for cut, _ in cuts)), tuple(axis for _, axis in cuts)


def layout_of(tensor: DTensor) -> Layout:
    """Returns the tensor's layout, on any rank."""
    mesh = tensor.device_mesh
    return layout_for(tuple(tensor.shape), mesh.shape, tensor.placements, mesh.mesh_dim_names)[0]


def _parts(size: int, placement: Placement, axis_name: str) -> Shape:
    if not isinstance(placement, _StridedShard):
        return ()
    count = int(placement.split_factor)
    if ratio := axis_name.partition(_PARTS)[2]:
        return tuple(size // count * int(share) for share in ratio.split(","))
    return tuple(chunk(size, count, i)[1] for i in range(count))


def locate(tensor: Tensor) -> tuple[Layout, Shape] | None:
    """Returns the tensor's layout and this rank's position in each cut; `None` on a rank outside its mesh."""
    if not isinstance(tensor, DTensor):
        return Layout(tuple(tensor.shape)), ()
    spec = tensor._spec
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return None
    if any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in spec.shard_order or ()):
        raise CheckpointError(f"a DTensor with the shard order {spec.shard_order} is not supported")
    key = tuple(tensor.shape), spec.mesh.shape, spec.placements, spec.mesh.mesh_dim_names, tuple(coordinate)
    try:
        layout, positions, expected = _locate(*key)
    except TypeError:  # a size that `torch.compile` leaves open has no hash
        layout, positions, expected = _locate.__wrapped__(*key)
    actual = tensor._local_tensor.shape
    if actual != expected and (actual.numel() or math.prod(expected)):
        raise CheckpointError(
            f"a DTensor of shape {layout.shape} placed {spec.placements} should hold {expected} on this rank, "
            f"and holds {tuple(actual)}\nPass shape and stride to DTensor.from_local when shards are uneven."
        )
    return layout, positions


def place_key(tensor: Tensor) -> Hashable:
    """Returns all that `locate` goes by, for a caller that has thousands of tensors and few kinds of them."""
    if not isinstance(tensor, DTensor):
        return tensor.shape
    spec = tensor._spec
    return tensor.shape, tensor._local_tensor.shape, spec.mesh, spec.placements, spec.shard_order


@functools.lru_cache(maxsize=4096)
def _locate(
    shape: Shape, mesh: Shape, placements: tuple[Placement, ...], names: tuple[str, ...] | None, coordinate: Shape
) -> tuple[Layout, Shape, Shape]:
    layout, axes = layout_for(shape, mesh, placements, names)
    positions = tuple(coordinate[axis] for axis in axes)
    return layout, positions, local_shape(layout, positions)


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's own elements, outside autograd."""
    tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return tensor.detach() if tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor) else tensor


def current(tensor: DTensor) -> DTensor:
    """Returns the tensor. If it is a view whose own memory has fallen behind what it shows, gathers a new copy."""
    view = getattr(tensor, "view_of", None)
    return cast(DTensor, tensor.clone()) if view is not None and view.is_outdated() else tensor


def settled(tensor: DTensor) -> DTensor:
    """Returns a tensor whose own memory holds its values. A pending sum or an outdated view takes a collective call."""
    tensor = current(tensor)
    if any(placement.is_partial() for placement in tensor.placements):
        return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    return tensor


def wrap(share: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    return DTensor.from_local(share, mesh, placements, shape=torch.Size(shape), stride=row_major(shape))


def wrap_like(share: Tensor, tensor: Tensor) -> Tensor:
    """Returns a tensor that is sharded as `tensor` is, of which this rank holds `share`."""
    if not isinstance(tensor, DTensor):
        return share
    result = DTensor.__new__(tensor.__class__, share, tensor._spec, requires_grad=False)  # `__init__` only takes time
    if name := tensor.__dict__.get("whole_name"):
        result.__dict__["whole_name"] = name
    return result


def spec_of(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def wrap_as(
    kind: type[DTensor],
    share: Tensor,
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: Shape,
    stride: Shape | None,
    spec: Any = None,
) -> DTensor:
    """Returns a DTensor of this class, outside autograd, row-major by default. It shares a `spec` that fits."""
    described = TensorMeta(torch.Size(shape), stride or row_major(shape), share.dtype)
    if spec is None or spec.tensor_meta != described or spec.placements != placements:
        spec = DTensorSpec(mesh, placements, described)
    return DTensor.__new__(kind, share, spec, requires_grad=False)


def rebind(tensor: DTensor, other: DTensor) -> None:
    """Makes `tensor` an alias of `other`. torch's own assignment to `data` leaves a DTensor's shard as it is."""
    with torch._C.DisableTorchFunctionSubclass():
        torch._C.TensorBase.data.__set__(tensor, other)  # type: ignore[attr-defined]
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec


def allocate_like(tensor: Tensor, device: torch.device | None = None, arena: Arena | None = None) -> Tensor:
    """Returns an unfilled tensor that is sharded as `tensor` is."""
    own = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    device = device or own.device
    make = arena or allocate
    share = make(own.shape, own.dtype, device) if own.is_contiguous() else torch.empty_like(own, device=device)
    return wrap_like(share, tensor)


def copy_share(target: Tensor, whole: Tensor) -> None:
    """Fills this rank's part of `target` from the whole tensor."""
    if (place := locate(target)) is not None:
        for box, start in pieces(*place):
            Box(start, box.size).of(local(target)).copy_(box.of(whole.detach()))
