"""Lets layers that take the same input, such as query, key and value, share one all-reduce of its gradient.

The first of them passes the input through a node of autograd's graph that sums the gradient. The others find that
node's output here and use it too, so autograd adds up their terms before the node runs. The gradients of their
adapters' replicated parameters travel in the same call.

Only the latest input is remembered, and only until it is freed or changed, or a backward pass gets to such a node.
`torch.compile` does not look inside: it calls `fan_out_input` on the tensors that it traces with.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import allow_in_graph

from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._parallel.sequence.shard import TokenShard
from lightning_tp_ckpt._parallel.styles.collectives import Group, all_reduce, needs_grad


class _SumGradients(torch.autograd.Function):
    """Passes tensors of one dtype on, and sums their gradients over the ranks in one collective call."""

    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.set_materialize_grads(False)  # a parameter that was not used has no gradient, as on one device
        return tuple(tensor.detach() for tensor in tensors)  # a view would keep its base alive

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _latest.clear()
        if len(given := [grad for grad in grads if grad is not None]) < 2:
            return None, *[None if grad is None else all_reduce(grad, ctx.group) for grad in grads]
        total = all_reduce(torch.cat([grad.flatten() for grad in given]), ctx.group)
        parts = iter(total.split([grad.numel() for grad in given]))
        # A copy for all but the first, which may be an activation's: a parameter's must not keep that alive.
        results = [None if grad is None else next(parts).view(grad.shape) for grad in grads]
        return None, results[0], *[None if result is None else result.clone() for result in results[1:]]


def _fan_out_all(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    results = list(tensors)
    by_dtype: dict[torch.dtype, list[int]] = {}
    for number, tensor in enumerate(tensors):
        if needs_grad(tensor):
            by_dtype.setdefault(tensor.dtype, []).append(number)
    for numbers in by_dtype.values():
        for number, result in zip(numbers, _SumGradients.apply(group, *[tensors[n] for n in numbers]), strict=True):
            results[number] = result
    return results


class _Shared:
    """An input and some parameters, fanned out together. Each parameter is handed out once."""

    def __init__(self, group: Group, source: Tensor, dtype: torch.dtype, parameters: Sequence[Tensor]) -> None:
        self.source, self.state = weakref.ref(source, _forget), _state_of(source, dtype)
        self.task = torch._C._current_graph_task_id()  # a recomputation must not take what the forward pass has left
        unique = list({id(parameter): parameter for parameter in parameters}.values())
        inputs = [source.to(dtype)] if needs_grad(source) and not isinstance(source, TokenShard) else []
        results = _fan_out_all(group, [*inputs, *unique])
        self.input = results.pop(0) if inputs else None
        self.parameters = {id(p): (p, result) for p, result in zip(unique, results, strict=True)}

    def has(self, parameters: Sequence[Tensor]) -> bool:
        return self.task == torch._C._current_graph_task_id() and all(id(p) in self.parameters for p in parameters)

    def take(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        results = [self.parameters[id(parameter)][1] for parameter in parameters]
        for parameter in parameters:
            self.parameters.pop(id(parameter), None)
        return results


_latest: dict[Group, _Shared] = {}


def _forget(source: object) -> None:
    for shared in list(_latest.values()):
        if shared.source is source:
            shared.input = None


def _state_of(tensor: Tensor, dtype: torch.dtype) -> Hashable:
    memory = tensor.data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) else None
    return version_of(tensor), tensor.requires_grad, memory, dtype


def computing_dtype(inputs: Tensor) -> torch.dtype:
    """Returns the dtype in which a linear layer takes its input, which autocast may lower."""
    device, dtype = inputs.device.type, inputs.dtype
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and dtype != torch.float64 else dtype


@allow_in_graph
def fan_out_input(
    group: Group, inputs: Tensor, parameters: list[Tensor], company: list[Tensor], casts: bool
) -> list[Tensor]:
    """Returns a layer's input and its replicated parameters, fanned out. A `TokenShard` is returned as it is.

    Args:
        company: The replicated parameters of the layer's neighbours.
        casts: Whether to do first what autocast would, so that the gradient is summed in half the bytes.
    """
    if group[1] == 1 or not any(map(needs_grad, (inputs, *parameters, *company))):
        return [inputs, *parameters]
    shared, dtype = _latest.get(group), computing_dtype(inputs) if casts else inputs.dtype
    is_same = shared is not None and shared.source() is inputs and shared.state == _state_of(inputs, dtype)
    if shared is None or not (is_same and shared.has(parameters)):
        shared = _latest[group] = _Shared(group, inputs, dtype, [*parameters, *company])
    return [inputs if shared.input is None else shared.input, *shared.take(parameters)]


@allow_in_graph
def fan_out_parameters(group: Group, parameters: list[Tensor], follows: bool) -> list[Tensor]:
    """Returns replicated parameters, fanned out.

    If their layer `follows` the one that took the latest input, they may be among that one's company.
    """
    if group[1] == 1 or not torch.is_grad_enabled():
        return parameters
    shared = _latest.get(group) if follows else None
    return shared.take(parameters) if shared and shared.has(parameters) else _fan_out_all(group, parameters)
