"""Mends torch's own styles where they differ from one device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._api import _FromTorchTensor, _ToTorchTensor
from torch.distributed.tensor._redistribute import Redistribute

from lightning_tp_ckpt._parallel.styles.collectives import paired


def allow_edits(module: nn.Module, args: object, output: object) -> object:
    """`DTensor.to_local` returns a view that must not be edited in place, as `output += residual` would."""
    if torch.compiler.is_compiling() or not isinstance(output, Tensor) or isinstance(output, DTensor):
        return output
    return paired(output, Tensor.detach, Tensor.detach) if output.requires_grad else output


@functools.cache
def allow_second_derivatives() -> None:
    """Changes, for good, the functions of DTensor whose backward pass may cut the gradient off from its graph."""
    for function, again in ((_FromTorchTensor, _as_local), (_ToTorchTensor, _as_dtensor), (Redistribute, _moved)):
        function.backward = staticmethod(functools.partial(_keeping_graph, function.backward, again))  # type: ignore[method-assign]


def _keeping_graph(backward: Callable[..., Any], again: Callable[..., Tensor], ctx: Any, grad: Tensor | None) -> Any:
    result, *others = backward(ctx, grad)
    if torch.is_grad_enabled() and grad is not None and grad.requires_grad:
        result = again(ctx, grad, result)
    return result, *others


def _as_local(ctx: Any, grad: DTensor, _: Tensor) -> Tensor:
    kept = [Replicate() if placement.is_partial() else placement for placement in ctx.forward_input_placements]
    return grad.redistribute(placements=getattr(ctx, "grad_placements", None) or kept).to_local()


def _as_dtensor(ctx: Any, grad: Tensor, cut_off: DTensor) -> Tensor:
    if cut_off.grad_fn is not None:  # torch 2.11 needs this, and the next
        return cut_off
    return DTensor.from_local(
        grad, cut_off.device_mesh, cut_off.placements, shape=cut_off.shape, stride=cut_off.stride()
    )


def _moved(ctx: Any, grad: DTensor, cut_off: DTensor) -> Tensor:
    return cut_off if cut_off.grad_fn is not None else grad.redistribute(placements=cut_off.placements)
