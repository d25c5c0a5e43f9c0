"""Clips gradients that are a mix of sharded and plain tensors. The host never waits for the device."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_tp_ckpt._parallel.dims import Peers
from lightning_tp_ckpt._parallel.optimizer_state import follow_if_older
from lightning_tp_ckpt._parallel.successors import successor
from lightning_tp_ckpt._parallel.whole.meeting import meet
from lightning_tp_ckpt._sharding.dtensors import place_gradient
from lightning_tp_ckpt._sharding.layout import local, sharded_axes
from lightning_tp_ckpt._training.gradient_driver import driven_models, driver_of


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """Lists the optimizers' parameters. One that holds any from before the sharding first gets their successors."""
    for optimizer in optimizers:
        follow_if_older(optimizer)
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for a mix of sharded and plain parameters. Every rank must call it.

    Gradients that have not been averaged over the replicas yet are averaged first.

    Args:
        parameters: Those whose gradients are scaled, in place.
        max_norm: The largest norm that they may have together. `math.inf` only measures it.
        norm_type: A positive number, or `math.inf`.

    Returns:
        The norm of all stages' whole gradients before clipping, as a plain tensor that is the same on every rank.
    """
    parameters = list(map(successor, [parameters] if isinstance(parameters, Tensor) else parameters))
    # A stage may have nothing to train, and must still join the others. Some ranks may have freed the older models.
    driver = driver_of(parameters) if parameters else next((own.driver for own in driven_models()[::-1]), None)
    if driver is not None:
        everyone = (driver.dims.tensor, driver.dims.replicas, driver.dims.stages)
        meet("clip_grad_norm_ of the gradients", [peers.group for peers in everyone if peers.size > 1])
    for parameter in parameters:
        place_gradient(parameter)
    if driver is not None:
        driver.complete(parameters)
    gradients = Gradients(parameters)
    if driver is None:
        norm = gradients.norm(norm_type)
    else:
        norm = gradients.norm_over(driver.dims.stages, norm_type, driver.dims.mesh.device_type)
    gradients.clip_norm(max_norm, norm)
    return norm


class Gradients:
    """This rank's slices of gradients that are final, in lists that one kernel and one all-reduce can take."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        kinds: dict[Hashable, tuple[list[Tensor], list[dist.ProcessGroup]]] = {}
        for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
            mesh, axes = (grad.device_mesh, sharded_axes(grad.placements)) if isinstance(grad, DTensor) else (None, [])
            if (kind := (mesh, *axes, grad.dtype, grad.device)) not in kinds:
                is_outside = mesh is None or mesh.get_coordinate() is None
                kinds[kind] = [], [] if is_outside else [mesh.get_group(axis) for axis in axes]  # type: ignore[union-attr]
            kinds[kind][0].append(local(grad))
        # Slices, and the groups that hold the other slices. The ranks may list the parameters in different orders.
        self._kinds = [kinds[kind] for kind in sorted(kinds, key=_in_words)]

    @torch.no_grad()
    def norm_over(self, stages: Peers, order: float, device: torch.device | str) -> Tensor:
        """Returns the norm over these gradients and those of the other stages, whose group lies on `device`."""
        norm = self.norm(order)
        if stages.size == 1:
            return norm
        return joint_norm(norm.to(device, torch.float64), float(order), [stages.group]).to(norm.dtype)

    @torch.no_grad()
    def norm(self, order: float) -> Tensor:
        """Returns the norm over all slices, in at least 32 bits. Every rank that holds one must call it."""
        if not (order := float(order)) > 0:
            raise ValueError(f"norm_type must be positive or inf, not {order}")
        if not self._kinds:
            return torch.zeros(())
        first, parts = max((shares[0] for shares, _ in self._kinds), key=lambda t: (not t.is_cpu, t.itemsize)), []
        for shares, groups in self._kinds:
            values = [share.coalesce().values() if share.is_sparse else share for share in shares]
            values = [value for value in values if value.numel()] or [values[0].new_zeros(1)]
            norms = torch._foreach_norm(values, order, dtype=torch.promote_types(values[0].dtype, torch.float32))
            parts.append(joint_norm(torch.stack(norms).double(), order, groups).to(first.device))
        return joint_norm(torch.stack(parts), order).to(torch.promote_types(first.dtype.to_real(), torch.float32))

    @torch.no_grad()
    def clip_norm(self, max_norm: float, norm: Tensor) -> None:
        """Scales the gradients down if `norm`, which they have now, is above `max_norm`."""
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for shares, _ in self._kinds if max_norm != math.inf else ():
            dtype = torch.promote_types(shares[0].dtype.to_real(), torch.float32)
            torch._foreach_mul_(shares, factor.to(shares[0].device, dtype))

    @torch.no_grad()
    def clip_values(self, limit: float) -> None:
        for shares, _ in self._kinds:
            torch._foreach_clamp_min_(shares, -limit)
            torch._foreach_clamp_max_(shares, limit)


def _in_words(kind: Any) -> str:
    mesh, *rest, device = kind
    return repr((mesh and (mesh.mesh_dim_names, mesh.shape), *rest, device.type))


def joint_norm(norms: Tensor, order: float, groups: Iterable[dist.ProcessGroup] = ()) -> Tensor:
    """Returns the norm of a vector from the `norms` of its parts: those here, and those on the ranks of `groups`."""
    if order != math.inf:
        total = norms.pow(order).sum()
        for group in groups:
            dist.all_reduce(total, group=group)
        return total.pow(1 / order)
    largest = torch.stack([norms.max(), norms.isnan().any().to(norms.dtype)])  # a backend's maximum may drop a NaN
    for group in groups:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return torch.where(largest[1] > 0, torch.nan, largest[0])
