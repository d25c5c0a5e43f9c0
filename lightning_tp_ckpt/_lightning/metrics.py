"""Makes logged values and torchmetrics count each sample once: the ranks of one replica all see the same samples."""

import contextlib
from typing import Any

import lightning.pytorch as pl
import torchmetrics
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_tp_ckpt._lightning import patches, private
from lightning_tp_ckpt._parallel.mesh import DATA


def whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


class _AcrossReplicas:
    """Holds the mesh, since a process group can be neither copied nor pickled, and metrics often are."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh

    def __call__(self, result: Tensor, group: Any = None) -> list[Tensor]:
        return gather_all_tensors(whole(result), group or self._mesh.get_group(DATA))


def watch(module: pl.LightningModule, mesh: DeviceMesh, stack: contextlib.ExitStack) -> None:
    """The module's own metrics stay right after the run. Any other is right while the run lasts."""
    gather = _AcrossReplicas(mesh)
    for metric in module.modules():
        if isinstance(metric, torchmetrics.Metric) and metric.dist_sync_fn is None:
            metric.dist_sync_fn = gather
    stack.enter_context(patches.replaced(torchmetrics.metric, "gather_all_tensors", gather))
    stack.enter_context(private.wrap_logged_values(module, whole))
