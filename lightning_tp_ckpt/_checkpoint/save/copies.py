"""Refuses a save that would hold one rank's version of a parameter or buffer whose copies differ."""

from collections.abc import Iterable, Mapping

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import prefixed_modules
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._parallel.dims import DATA_AXIS, TENSOR_AXIS
from lightning_tp_ckpt._parallel.holders import is_under_fsdp
from lightning_tp_ckpt._parallel.whole.edits import edited_apart, edits_in
from lightning_tp_ckpt._sharding.layout import axis_names
from lightning_tp_ckpt._training.copies import CAUSES, EDITED_APART, Checksums, copies_in


class SavedCopies:
    """Takes checksums of the `models`, which are given by the prefixes of their names. Every rank makes one."""

    def __init__(self, control: ControlGroup, models: Mapping[str, nn.Module]) -> None:
        self._sums = None
        if control.size > 1:
            self._sums = Checksums((c for name, model in models.items() for c in copies_in(model, name)), control.size)
            self._edits = {key: n for name, model in models.items() for key, n in edits_in(model, name).items()}
            self._replica = _first_rank_of_replica(models.values())

    def judge(self, control: ControlGroup) -> None:
        """Raises on every rank if copies differed. It waits for the device, and may run later, on another thread.

        Replicas update their buffers by themselves, and by DDP's rule the first one's count. That gets a warning.
        """
        if self._sums is None:
            return
        if edited := control.share((dist.get_rank(), self._edits), edited_apart):
            raise CheckpointError(EDITED_APART.format(format_list(sorted(edited))))
        if not (found := self._sums.differing(control.share)):
            return
        if wrong := self._sums.differing(control.share, lambda label: self._replica if label[1] else None):
            names = format_list(sorted(name for name, _ in wrong))
            raise CheckpointError(f"the ranks hold copies of {names} with different values\n{CAUSES}")
        if control.rank == 0:
            names = format_list(sorted(name for name, _ in found))
            log.warning(f"These buffers differ between replicas, and {control.name} has the first one's: {names}")


def _first_rank_of_replica(models: Iterable[nn.Module]) -> int:
    """Goes by the mesh of a tensor-parallel weight, since a model may be saved without any strategy."""
    for module in (module for model in models for _, module in prefixed_modules(model)):
        parameters: Iterable[object] = module._parameters.values()
        for mesh in (p.device_mesh for p in parameters if isinstance(p, DTensor)):
            names = axis_names(mesh)
            is_the_only_axis = mesh.ndim == 1 and DATA_AXIS not in names and not is_under_fsdp(module)
            if (TENSOR_AXIS in names or is_the_only_axis) and mesh.get_coordinate() is not None:
                return dist.get_global_rank(mesh.get_group(0 if is_the_only_axis else names.index(TENSOR_AXIS)), 0)
    return dist.get_rank()
