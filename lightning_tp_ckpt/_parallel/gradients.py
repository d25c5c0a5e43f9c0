"""Averages, clips and applies gradients that are a mix of sharded and plain tensors."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_tp_ckpt._parallel.mesh import DATA, TENSOR, Reach, group_of, sizes_of
from lightning_tp_ckpt._parallel.replicas import in_buckets
from lightning_tp_ckpt._sharding.layout import local


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


class Gradients:
    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self._device = device
        self._replicas = group_of(mesh, DATA)
        self._handled = Reach(mesh.get_group(DATA))
        self._stage_size = sizes_of(mesh)[DATA] * sizes_of(mesh)[TENSOR]

    @torch.no_grad()
    def complete(self, parameters: Iterable[Tensor]) -> None:
        """Makes each gradient that of the whole batch, placed as its parameter is. Doing it twice changes nothing."""
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in trainable:
            if isinstance(grad := parameter.grad, DTensor) and grad.placements != parameter.placements:  # type: ignore[attr-defined]
                parameter.grad = grad.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
        if self._replicas is not None and (ours := [p for p in trainable if not self._handled(p)]):
            self._average(ours, self._replicas)

    def _average(self, parameters: list[Tensor], group: dist.ProcessGroup) -> None:
        # A parameter that only some replicas used counts as zero on the others; one that none used keeps no gradient.
        kinds = [0 if p.grad is None else 1 + p.grad.is_sparse for p in parameters]
        used = torch.tensor(kinds, dtype=torch.uint8, device=self._device)
        dist.all_reduce(used, dist.ReduceOp.MAX, group)
        dense, sparse = [], []
        for parameter, kind in zip(parameters, used.tolist(), strict=True):
            if kind:
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = grad.to_dense() if grad.is_sparse else grad
                dense.append(local(parameter.grad))
                sparse += [parameter] * (kind == 2)
        in_buckets(dense, lambda flat: dist.all_reduce(flat.div_(group.size()), group=group))
        for parameter in sparse:
            parameter.grad = parameter.grad.to_sparse(1)  # type: ignore[union-attr]

    @torch.no_grad()
    def clip_norm(self, parameters: Iterable[Tensor], limit: float) -> None:
        """By the norm over all shards and pipeline stages, counting each element once."""
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        shares = [local(grad) for grad in grads]
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        if shares:
            norms = [torch.linalg.vector_norm(s, dtype=torch.promote_types(s.dtype, torch.float32)) for s in shares]
            weights = total.new_tensor([_slices(grad) / self._stage_size for grad in grads])
            total += (torch.stack(norms).to(total).square() * weights).sum()
        dist.all_reduce(total)
        if shares:
            torch._foreach_mul_(shares, (limit / (total.sqrt() + 1e-6)).clamp(max=1.0).float())

    @torch.no_grad()
    def clip_value(self, parameters: Iterable[Tensor], limit: float) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                local(parameter.grad).clamp_(-limit, limit)


def _slices(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(
        n for n, p in zip(tensor.device_mesh.shape, tensor.placements, strict=True) if not p.is_replicate()
    )


@contextlib.contextmanager
def kernels_by_mesh(optimizer: Optimizer) -> Iterator[None]:
    """Lets a `foreach` or `fused` step run on parameters of several meshes, and plain ones.

    Such a kernel takes a whole group at once and refuses a mix. So from the end of the closure to the end of the step,
    each mixed group is one group per mesh. Nothing else ever sees the split.
    """
    groups = optimizer.param_groups
    splits = [_by_mesh(group) for group in groups]
    if all(len(split) == 1 for split in splits):
        yield
        return
    copies: list[list[dict[str, Any]]] = []

    def split() -> None:
        copies[:] = [[{**group, "params": part} for part in parts] for group, parts in zip(groups, splits, strict=True)]
        optimizer.param_groups = [copy for of_group in copies for copy in of_group]

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = kwargs.get("closure")
        if closure is None:
            return split()

        def then_split() -> Any:
            loss = closure()
            split()
            return loss

        return args, {**kwargs, "closure": then_split}

    handle = optimizer.register_step_pre_hook(before_step)
    try:
        yield
    finally:
        handle.remove()
        optimizer.param_groups = groups
        for group, (first, *_) in zip(groups, copies, strict=False):
            group.update(first, params=group["params"])


def _by_mesh(group: dict[str, Any]) -> list[list[Tensor]]:
    parameters = group["params"]
    by_default = group.get("foreach", False) is None and parameters and not parameters[0].is_cpu
    if not (group.get("foreach") or group.get("fused") or by_default):
        return [parameters]
    parts: dict[DeviceMesh | None, list[Tensor]] = {}
    for parameter in parameters:
        parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(parts.values()) or [parameters]
