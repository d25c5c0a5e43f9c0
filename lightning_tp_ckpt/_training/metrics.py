"""Makes torchmetrics count each sample once: the ranks of one replica all see the same samples."""

import functools
from collections import deque
from collections.abc import Hashable, Iterable

import lightning.pytorch as pl
import torch.distributed as dist
import torchmetrics
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, Dataset
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_tp_ckpt._base.names import MODULE_FIELDS, first_names
from lightning_tp_ckpt._base.state import SCALARS
from lightning_tp_ckpt._base.trees import dict_of, dotted, walk
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._sharding.dtensors import gather_whole

_DEPTH = 4  # of containers and plain objects below a module or a callback
_LONG = 1000  # a longer container is taken for data, unless it starts with a metric


def reduce_over_replicas(trainer: pl.Trainer, dims: ParallelDims) -> None:
    """Sets the `dist_sync_fn` of each metric that the module, the datamodule or a callback holds, if it has none."""
    for metric in named_metrics(trainer).values():
        if metric.dist_sync_fn is None:
            metric.dist_sync_fn = functools.partial(_gather_along, dims.mesh, dims.readers.axis)


def _gather_along(mesh: DeviceMesh, axis: str, result: Tensor, group: dist.ProcessGroup | None = None) -> list[Tensor]:
    """Takes the mesh, since a process group can be neither copied nor pickled, and metrics often are."""
    return gather_all_tensors(gather_whole(result), group or mesh.get_group(axis))


def named_metrics(trainer: pl.Trainer) -> dict[str, torchmetrics.Metric]:
    """Finds the metrics that the module, the datamodule and the callbacks hold, each under one dotted name."""
    roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}  # type: ignore[attr-defined]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        name = callback.state_key
        while name in roots:
            name += "'"
        roots[name] = callback
    found = walk(roots, torchmetrics.Metric, _members, max_depth=_DEPTH)  # type: ignore[type-abstract]
    return first_names({dotted(path): metric for path, metric in found})  # type: ignore[type-var]


def _members(value: object) -> Iterable[tuple[Hashable, object]]:
    if isinstance(value, nn.Module):
        own = vars(value)
        fields = sorted([name for name in own.keys() - MODULE_FIELDS if type(own[name]) not in SCALARS])
        return [*value._modules.items(), *[(name, own[name]) for name in fields]]
    if isinstance(value, pl.Trainer | DataLoader | Dataset):
        return ()
    if not isinstance(value, dict | list | tuple | set | deque):
        return dict_of(value).items()
    members = value.values() if isinstance(value, dict) else value
    if len(members) > _LONG and not isinstance(next(iter(members)), nn.Module):
        return ()
    return value.items() if isinstance(value, dict) else enumerate(value)
