"""Gives the ranks of one replica the same batch, and those of one stage the same generators."""

import contextlib
import io
import pickle
from collections.abc import Callable

import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import byte_view, flat_bytes
from lightning_tp_ckpt._parallel import randomness
from lightning_tp_ckpt._parallel.mesh import PIPELINE, TENSOR, HostGroups, first_object


class BatchSync:
    """The ranks compare checksums on the host, and send the first rank's batch or generators only if those differ.

    A checksum of a tensor that is on the device already would make the host wait for the device. Such a tensor is
    sent from the first rank without being compared.
    """

    def __init__(self, mesh: DeviceMesh, host: HostGroups, device: torch.device) -> None:
        self._mesh, self._host, self._device = mesh, host, device
        self._axes = [axis for axis in (TENSOR, PIPELINE) if axis in host.along]
        self._warned = False

    def __call__(self, batch: object) -> object:
        digest = None
        for axis in self._axes:
            digest = digest or _Digest(batch)
            generators = randomness.digest(self._device) if axis == TENSOR else 0
            other_batch, other_generators = self._host.differ([digest.value, generators], axis)
            if other_generators:
                randomness.follow_first(self._host.along[axis], self._device)
            if other_batch:
                self._warn(axis)
                on_host = _on_device_tensors(batch, Tensor.cpu) if digest.has_device_tensors else batch
                batch, digest = first_object(on_host, self._host.along[axis]), None
            elif digest.has_device_tensors:
                batch = self._from_first(batch, self._mesh.get_group(axis))
        return batch

    def _from_first(self, batch: object, group: dist.ProcessGroup) -> object:
        def broadcast(tensor: Tensor) -> Tensor:
            copy = tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)  # not into the dataset
            dist.broadcast(flat_bytes(copy.detach()), group=group, group_src=0)
            return copy

        return _on_device_tensors(batch, broadcast)

    def _warn(self, axis: str) -> None:
        if not self._warned and dist.get_rank() == 0:
            log.warning(
                f"The ranks along {axis!r} loaded different batches, so all will use the first one's. If a sampler "
                "splits the data by global rank, give it the strategy's distributed_sampler_kwargs instead."
            )
        self._warned = True


def _is_ordinary(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) and tensor.layout == torch.strided and not tensor.is_nested


def _on_device_tensors(batch: object, change: Callable[[Tensor], Tensor]) -> object:
    return apply_to_collection(
        batch, Tensor, lambda t: change(t) if _is_ordinary(t) and not t.is_cpu else t, allow_frozen=True
    )


class _Digest(pickle.Pickler):
    """A checksum of a batch. Pickling finds the tensors in any structure, and their memory is read in place."""

    def __init__(self, batch: object) -> None:
        rest = io.BytesIO()
        super().__init__(rest, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # equal values must give equal bytes, whichever of them are the same object
        self.value, self.has_device_tensors = 0, False
        with contextlib.suppress(Exception):  # what cannot be pickled is judged by the part that could
            self.dump(batch)
        self.value = crc32(rest.getbuffer(), self.value)

    def persistent_id(self, obj: object) -> object:
        if not isinstance(obj, Tensor):
            return None
        if not _is_ordinary(obj):
            return 0
        if obj.is_cpu:
            self.value = crc32(byte_view(obj.detach().contiguous()), self.value)
        else:
            self.has_device_tensors = True
        return tuple(obj.shape), str(obj.dtype), obj.is_cpu
