"""The collective calls of the styles.

Each is paired with the call that its gradient needs, and that one with the first, so they can be differentiated any
number of times. `torch.compile` takes each as one node of its graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import allow_in_graph
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from lightning_tp_ckpt._sharding.dtensors import is_traced
from lightning_tp_ckpt._sharding.layout import chunk

Group = tuple[str, int, int]
"""A process group's name, its size and this rank's place in it. Unlike the group itself, a graph can hold these."""

Ratio = tuple[int, ...]
_Step = Callable[[Tensor], Tensor]
_OPS: Any = torch.ops._c10d_functional


GROUPS: dict[str, Group] = {}
"""By name. The compiler takes a global's numbers for constants, and may make symbols of an attribute's."""


def group_of(mesh: DeviceMesh) -> Group:
    name = mesh.get_group().group_name
    GROUPS[name] = group = name, mesh.size(), mesh.get_local_rank()
    return group


class _Paired(torch.autograd.Function):
    """Runs one linear function, and the other on the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: _Step, reverse: _Step) -> Tensor:
        ctx.steps = reverse, step
        ctx.set_materialize_grads(False)
        return step(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else paired(grad, *ctx.steps), None, None


def paired(tensor: Tensor, step: _Step, reverse: _Step) -> Tensor:
    """Returns `step(tensor)`, whose gradient goes through `reverse`.

    Neither may return a view, since autograd would forbid to edit it, as `output += residual` does.
    """
    return _Paired.apply(tensor, step, reverse) if needs_grad(tensor) else step(tensor)


def needs_grad(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


@allow_in_graph
def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Returns the sum of the ranks' terms."""
    return tensor if group[1] == 1 else paired(tensor, functools.partial(_sum, group), _same)


@allow_in_graph
def fan_out(tensor: Tensor, group: Group) -> Tensor:
    """Passes on a replicated tensor that each rank uses for its own part, and sums its gradient over the ranks."""
    return tensor if group[1] == 1 else paired(tensor, _same, functools.partial(_sum, group))


@allow_in_graph
def all_gather(
    tensor: Tensor, group: Group, size: int, dim: int = -1, ratio: Ratio = (), fan_out: bool = False
) -> Tensor:
    """Joins the ranks' slices of `dim`, which has `size` entries in all, and may have fused parts in some `ratio`.

    With `fan_out`, each rank uses the result for its own part, so the gradient is summed.
    """
    if group[1] == 1:
        return tensor
    reverse = functools.partial(_scatter if fan_out else _cut, group, dim, ratio)
    return paired(tensor, functools.partial(_gather, group, dim, ratio, size), reverse)


@allow_in_graph
def cut(tensor: Tensor, group: Group, dim: int = -1, ratio: Ratio = ()) -> Tensor:
    """Returns a copy of this rank's slice of a replicated tensor."""
    if group[1] == 1:
        return tensor
    reverse = functools.partial(_gather, group, dim, ratio, tensor.shape[dim])
    return paired(tensor, functools.partial(_cut, group, dim, ratio), reverse)


@allow_in_graph
def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    """Returns this rank's rows of the sum of the ranks' terms."""
    reverse = functools.partial(_gather, group, 0, (), tensor.shape[0])
    return paired(tensor, functools.partial(_scatter, group, 0, ()), reverse)


def _same(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _call(collective: Callable[..., Tensor], tensor: Tensor, *arguments: object) -> Tensor:
    """Runs a collective call on tensors that never become part of autograd's graph.

    The backend's own thread lets go of them some time after the call. It would keep the whole graph until then, with
    its activations, and then be the one to free it.
    """
    return _OPS.wait_tensor(collective(tensor.detach(), *arguments)).detach()


def _sum(group: Group, tensor: Tensor) -> Tensor:
    return _call(_OPS.all_reduce, tensor.contiguous(), "sum", group[0])


def _parts(tensor: Tensor, dim: int, ratio: Ratio) -> tuple[Tensor, ...]:
    return tensor.split([tensor.shape[dim] // sum(ratio) * share for share in ratio], dim) if ratio else (tensor,)


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Pads to `length`. A graph pads on every rank, or the compiler might merge two gathers on only some of them."""
    if not is_traced() and tensor.shape[dim] == length:
        return tensor.contiguous()
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim % tensor.ndim) + (0, length - tensor.shape[dim])).contiguous()


def _cut(group: Group, dim: int, ratio: Ratio, tensor: Tensor) -> Tensor:
    own = [part.narrow(dim, *chunk(part.shape[dim], *group[1:])) for part in _parts(tensor, dim, ratio)]
    return torch.cat(own, dim) if ratio else own[0].clone(memory_format=torch.contiguous_format)


def _gather(group: Group, dim: int, ratio: Ratio, size: int, tensor: Tensor) -> Tensor:
    name, degree, _ = group
    padded = _padded(tensor, dim, -(-size // degree))
    stacked = _call(_OPS.all_gather_into_tensor, padded, degree, name)
    if not ratio and dim % tensor.ndim == 0:
        return stacked[:size].detach()
    slices = stacked.view(degree, *padded.shape).unbind()
    if ratio:
        return torch.cat(
            [own for part in zip(*(_parts(s, dim, ratio) for s in slices), strict=True) for own in part], dim
        )
    return torch.cat([own.narrow(dim, 0, chunk(size, degree, rank)[1]) for rank, own in enumerate(slices)], dim)


def _scatter(group: Group, dim: int, ratio: Ratio, tensor: Tensor) -> Tensor:
    name, degree, rank = group
    if ratio:
        return _cut(group, dim, ratio, _sum(group, tensor))
    size = tensor.shape[dim]
    terms = _padded(tensor.movedim(dim, 0), 0, -(-size // degree) * degree)
    own = _call(_OPS.reduce_scatter_tensor, terms, "sum", degree, name)
    return own[: chunk(size, degree, rank)[1]].movedim(0, dim).detach()
