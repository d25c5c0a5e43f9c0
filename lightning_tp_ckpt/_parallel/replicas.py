"""Makes the copies of what is replicated agree: weights at the start, and batches at every step."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import byte_view, flat_bytes
from lightning_tp_ckpt._parallel import randomness
from lightning_tp_ckpt._parallel.mesh import PIPELINE, TENSOR, Reach, group_of
from lightning_tp_ckpt._sharding.layout import local

_BUCKET_BYTES = 25 * 2**20


def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Runs an in-place collective over many tensors in few calls."""

    def run(bucket: list[Tensor]) -> None:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))

    buckets: dict[torch.dtype, list[Tensor]] = {}
    filled: dict[torch.dtype, int] = {}
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        if tensor.dtype in buckets and filled[tensor.dtype] + tensor.nbytes > _BUCKET_BYTES:
            run(buckets.pop(tensor.dtype))
            del filled[tensor.dtype]
        buckets.setdefault(tensor.dtype, []).append(tensor)
        filled[tensor.dtype] = filled.get(tensor.dtype, 0) + tensor.nbytes
    for bucket in buckets.values():
        run(bucket)


def copy_along_axis(tensors: dict[str, Tensor], mesh: DeviceMesh, axis: str) -> None:
    """The tensors whose own mesh does not cover `axis` take the values of its first rank."""
    if (group := group_of(mesh, axis)) is None:
        return
    covered = Reach(group)
    shares = {name: local(t) for name, t in tensors.items() if not covered(t) and t.layout == torch.strided}
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, {name: (share.shape, share.dtype) for name, share in shares.items()}, group)
    if odd := [n for theirs in everyone for n in (*theirs, *everyone[0]) if theirs.get(n) != everyone[0].get(n)]:
        raise ValueError(f"{odd[0]} is not a DTensor over {axis!r}, so it must have the same shape on all those ranks")
    _broadcast(shares.values(), group)


def copy_within_meshes(tensors: dict[str, Tensor]) -> None:
    """Makes true what the `Replicate` placements of DTensors claim."""
    by_axis: dict[tuple[DeviceMesh, int], list[Tensor]] = {}
    for tensor in tensors.values():
        if isinstance(tensor, DTensor):
            for axis, placement in enumerate(tensor.placements):
                if placement.is_replicate() and tensor.device_mesh.size(axis) > 1:
                    by_axis.setdefault((tensor.device_mesh, axis), []).append(local(tensor))
    for (mesh, axis), shares in by_axis.items():
        _broadcast(shares, mesh.get_group(axis))


def _broadcast(shares: Iterable[Tensor], group: dist.ProcessGroup) -> None:
    with torch.inference_mode():
        in_buckets(shares, lambda flat: dist.broadcast(flat_bytes(flat), group=group, group_src=0))


class _Digest(pickle.Pickler):
    def __init__(self) -> None:
        self._rest = io.BytesIO()
        super().__init__(self._rest, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # equal values must give equal bytes, whichever of them are the same object
        self._value = 0

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return None
        if not isinstance(obj, DTensor) and obj.layout == torch.strided and not obj.is_nested:
            self._value = crc32(byte_view(obj.detach().cpu().contiguous()), self._value)
            return tuple(obj.shape)
        return 0

    def of(self, batch: Any) -> int:
        with contextlib.suppress(Exception):  # what cannot be pickled is judged by the part that could
            self.dump(batch)
        return crc32(self._rest.getbuffer(), self._value)


class BatchSync:
    """Gives the ranks of one replica the same batch, and those of one stage the same generators.

    They compare checksums, and send the real thing only when those differ.
    """

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self._groups = [(axis, group) for axis in (TENSOR, PIPELINE) if (group := group_of(mesh, axis)) is not None]
        self._device = device
        self._told = False

    def __call__(self, batch: Any) -> Any:
        for axis, group in self._groups:
            mine = [_Digest().of(batch), randomness.digest(self._device) if axis == TENSOR else 0]
            extremes = torch.tensor([*mine, *(-value for value in mine)], device=self._device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
            data, generators, least_data, least_generators = extremes.tolist()
            if generators != -least_generators:
                randomness.follow_first(group, self._device)
            if data != -least_data:
                batch = self._first_batch(batch, axis, group)
        return batch

    def _first_batch(self, batch: Any, axis: str, group: dist.ProcessGroup) -> Any:
        if not self._told and dist.get_rank() == 0:
            log.warning(
                f"The ranks along {axis!r} loaded different batches, so all will use the first one's. If a sampler "
                "splits the data by global rank, give it trainer.distributed_sampler_kwargs instead."
            )
        self._told = True
        box = [batch]
        dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]
