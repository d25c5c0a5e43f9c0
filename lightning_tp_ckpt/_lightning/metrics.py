"""Makes logged values and torchmetrics count each sample once: the ranks of one replica all see the same samples."""

import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import lightning.pytorch as pl
import torch.distributed as dist
import torchmetrics
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_tp_ckpt._parallel.mesh import DATA

_NO_METRICS = (str, int, float, types.NoneType, type, types.ModuleType, Tensor, pl.Trainer, DataLoader, Dataset)
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_DEPTH = 4  # of containers and plain objects below a module or a callback
_LONG = 1000  # a longer container is taken for data, unless it starts with a metric


def whole(value: object) -> object:
    return value.full_tensor() if isinstance(value, DTensor) else value


class _AcrossReplicas:
    """Holds the mesh, since a process group can be neither copied nor pickled, and metrics often are."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh

    def __call__(self, result: Tensor, group: dist.ProcessGroup | None = None) -> list[Tensor]:
        result = result.full_tensor() if isinstance(result, DTensor) else result
        return gather_all_tensors(result, group or self._mesh.get_group(DATA))


def reduce_over_replicas(trainer: pl.Trainer, mesh: DeviceMesh) -> None:
    """Sets the `dist_sync_fn` of each metric that the module, the datamodule or a callback holds, if it has none."""
    for metric in _metrics_in([trainer.lightning_module, trainer.datamodule, *trainer.callbacks]):  # type: ignore[attr-defined]
        if metric.dist_sync_fn is None:
            metric.dist_sync_fn = _AcrossReplicas(mesh)


def _metrics_in(owners: Iterable[object]) -> Iterator[torchmetrics.Metric]:
    seen: set[int] = set()
    waiting = deque((owner, 0) for owner in owners)
    while waiting:
        value, depth = waiting.popleft()
        if isinstance(value, _NO_METRICS) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torchmetrics.Metric):
            yield value
        if isinstance(value, nn.Module):
            if value._modules:
                waiting.extend((child, 0) for child in value._modules.values())
            for name, member in vars(value).items():
                if name not in _MODULE_FIELDS and not isinstance(member, _NO_METRICS):
                    waiting.append((member, 1))
        elif depth <= _DEPTH:
            waiting.extend((member, depth + 1) for member in _members(value))


def _members(value: object) -> Iterable[object]:
    if not isinstance(value, dict | list | tuple | set | deque):
        return getattr(value, "__dict__", {}).values()
    members = value.values() if isinstance(value, Mapping) else value
    is_data = len(members) > _LONG and not any(isinstance(m, nn.Module) for m in itertools.islice(members, 1))
    return () if is_data else members
