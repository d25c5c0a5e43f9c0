"""Makes the copies of a replicated tensor equal: all tensors at the start, and buffers after each training step."""

from collections.abc import Collection, Hashable, Iterable, Iterator

import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.memory import flat_bytes, is_plain
from lightning_tp_ckpt._base.names import first_names, named_tensors, prefixed_modules
from lightning_tp_ckpt._deferred.subclasses import stored_tensors
from lightning_tp_ckpt._deferred.tensor import is_dense_tensor
from lightning_tp_ckpt._parallel.dims import ParallelDims, Peers
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._sharding.layout import local

BUCKET_BYTES = 25 * 2**20


def make_copies_equal(
    model: nn.Module, dims: ParallelDims, *, loaded: Collection[int], all_loaded: bool, older_buffers: set[str]
) -> Holders:
    """Gives each tensor of a model that has just been sharded its first holder's values. Every rank must call it.

    Args:
        loaded: The ids of the tensors that a checkpoint has filled, which are equal already.
        all_loaded: Whether those are all.
        older_buffers: The names of the buffers that are older than the sharding. Any other that no checkpoint would
            hold may be a table for this rank's heads, so tensor-parallel ranks keep their own.

    Raises:
        ValueError: if replicas have lazy tensors, if copies differ in shape, or the tensors in their order.
    """
    refuse_other_order(model, dims)
    saved: set[int] = set()
    tensors: dict[str, Tensor] = {}
    if not all_loaded:
        # This also makes FSDP2 return to its shards. An override that saves only some weights may take no arguments.
        saved = set(map(id, nn.Module.state_dict(model, keep_vars=True).values()))
        tensors = {name: t for name, t in first_names(named_tensors(model)).items() if id(t) not in loaded}
    holders = Holders(model, dims)
    if dims.replicas.size > 1 and (lazy := [name for name, tensor in tensors.items() if is_lazy(tensor)]):
        raise ValueError(
            f"{format_list(lazy)}: each replica would give these lazy tensors values of its own. "
            "Run a dummy batch through the model before fitting it."
        )
    tensors = {name: t for name, t in tensors.items() if not is_lazy(t)}  # they will draw from equal generators
    common = older_buffers.intersection(*dims.tensor.gather(older_buffers))
    copies = {dims.replicas: tensors, dims.tensor: {n: t for n, t in tensors.items() if id(t) in saved or n in common}}
    unlike = [
        f"{name} is not a DTensor over {peers.axis!r}, so it must have the same shape on all those ranks"
        for peers, held in copies.items()
        for name in _unlike(held, holders, peers)[:1]
    ]
    for problems in filter(None, dims.world.gather(unlike)):
        raise ValueError(problems[0])
    copy_from_first((tensor, group) for tensor in tensors.values() for group in _replicating_groups(tensor))
    for peers, held in copies.items():
        copy_among(peers, held.values(), holders)
    return holders


def refuse_other_order(model: nn.Module, dims: ParallelDims) -> None:
    """Raises if the ranks of a stage list the same tensors in different orders. Their messages would mix them up."""
    names = list(named_tensors(model))
    for peers in (dims.replicas, dims.tensor):
        if peers.differ([crc32(repr(names).encode())])[0]:
            first, *others = peers.gather(names)
            for theirs in (theirs for theirs in others if theirs != first and sorted(theirs) == sorted(first)):
                one, other = next((one, other) for one, other in zip(first, theirs, strict=True) if one != other)
                raise ValueError(
                    f"the ranks have built the model in different orders: one lists {one} where another lists {other}. "
                    "If its modules come from a set, sort that."
                )


def _unlike(tensors: dict[str, Tensor], holders: Holders, peers: Peers) -> list[str]:
    """Returns the names of the tensors whose copies some of the `peers` lack, or have in another shape or dtype."""
    mine = {name: (tuple(t.shape), t.dtype) for name, t in tensors.items() if holders.group(t, peers) is not None}
    if not peers.differ([crc32(repr(mine).encode())])[0]:
        return []
    first, *others = peers.gather(mine)
    return sorted({name for theirs in others for name in (*theirs, *first) if theirs.get(name) != first.get(name)})


def _replicating_groups(tensor: Tensor) -> list[dist.ProcessGroup]:
    """Returns the groups over which a DTensor's placements claim that it is equal."""
    if not isinstance(tensor, DTensor) or (mesh := tensor.device_mesh).get_coordinate() is None:
        return []
    return [mesh.get_group(a) for a, p in enumerate(tensor.placements) if p.is_replicate() and mesh.size(a) > 1]


def copy_among(peers: Peers, tensors: Iterable[Tensor], holders: Holders) -> None:
    """Gives each tensor the values of its first holder among `peers`."""
    copy_from_first((t, group) for t in tensors if t.layout == torch.strided and (group := holders.group(t, peers)))


def copy_gradients(peers: Peers, parameters: Iterable[Tensor], holders: Holders) -> None:
    """Gives each parameter the dense gradient of its first holder among `peers`."""
    grads = ((p.grad, holders.group(p, peers)) for p in parameters)
    copy_from_first((grad, group) for grad, group in grads if group and grad is not None and not grad.is_sparse)


class BufferSync:
    """Gives all replicas the first one's buffers, such as BatchNorm's statistics, as DDP does.

    Like DDP, it leaves out the names in the model's `_ddp_params_and_buffers_to_ignore`. It also leaves out a buffer
    whose shape differs between the replicas, such as a table that grows with the longest sequence seen.
    """

    def __init__(self, model: nn.Module, holders: Holders) -> None:
        self._holders, self._replicas = holders, holders.dims.replicas
        self._ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        modules = prefixed_modules(model) if self._replicas.size > 1 else ()
        self._owners = [(prefix[:-1], module) for prefix, module in modules if module._buffers]

    def __call__(self) -> None:
        if not self._owners:
            return
        named = (pair for path, module in self._owners for pair in module.named_buffers(path, recurse=False))
        buffers = {name: buffer for name, buffer in named if name not in self._ignored}
        for name in _unlike(buffers, self._holders, self._replicas):
            buffers.pop(name, None)
        copy_among(self._replicas, buffers.values(), self._holders)


@torch.inference_mode()  # a buffer may have been made in that mode, during validation
def copy_from_first(pairs: Iterable[tuple[Tensor, dist.ProcessGroup]]) -> None:
    """Overwrites this rank's share of each tensor with that of its group's first rank. Small ones travel together."""
    buckets: dict[dist.ProcessGroup, list[list[Tensor]]] = {}
    filling: dict[Hashable, tuple[list[Tensor], int]] = {}  # a bucket, and its bytes
    for tensor, group in pairs:
        for part in _writable_parts(tensor):
            bucket, nbytes = filling.get(kind := (group, part.dtype, part.device), ([], 0))
            if not bucket or nbytes + part.nbytes > BUCKET_BYTES:
                bucket, nbytes = [], 0
                buckets.setdefault(group, []).append(bucket)
            bucket.append(part)
            filling[kind] = bucket, nbytes + part.nbytes
    for group, of_group in buckets.items():
        for bucket in of_group:
            in_place = len(bucket) == 1 and bucket[0].is_contiguous() and is_plain(bucket[0])
            flat = bucket[0] if in_place else torch.cat([part.reshape(-1) for part in bucket])
            dist.broadcast(flat_bytes(flat), group=group, group_src=0)
            if not in_place:
                for part, values in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                    part.data.copy_(values.view_as(part))  # `.data`, or a retained graph that holds it would refuse it


def _writable_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the plain tensors that store this rank's share. Of an expanded one, only the elements that it repeats."""
    for _, stored in stored_tensors(local(tensor)):
        if is_dense_tensor(stored) and (part := local(stored).as_subclass(Tensor)).numel():
            yield part[tuple(slice(None if step else 1) for step in part.stride())] if 0 in part.stride() else part
