"""`fsdp_size`: gives each repeated block to FSDP2 as a unit, and the rest of the model as one more.

FSDP2 sees only the replicas that share one copy. Between such groups, gradients are averaged as those of any replicas
are. So that is left out while they accumulate, and `.grad` always holds all that has accumulated.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import is_wrapper
from lightning_tp_ckpt._base.names import (
    first_names,
    has_forward,
    has_module,
    is_scripted,
    modules_in,
    named_parameters,
    prefixed_modules,
)
from lightning_tp_ckpt._parallel.blocks.fsdp_passes import FsdpPasses
from lightning_tp_ckpt._parallel.blocks.repeated import repeated_blocks
from lightning_tp_ckpt._parallel.dims import TENSOR_AXIS, ParallelDims
from lightning_tp_ckpt._parallel.holders import is_under_fsdp
from lightning_tp_ckpt._parallel.replicas import copy_from_first
from lightning_tp_ckpt._sharding.layout import axis_names, chunk, local, locate, sharded_dim


def shard_over_replicas(model: nn.Module, dims: ParallelDims) -> None:
    """Shards the first replica's weights over `dims.sharers`. Every rank must call it."""
    if has_module(model, FSDPModule):
        raise ValueError("this model's own code calls fully_shard; remove those calls, or leave fsdp_size at 1")
    if isinstance(model, nn.ModuleList | nn.ModuleDict) and not has_forward(model):
        raise ValueError(f"fsdp_size cannot shard a bare {type(model).__name__}: set up each of its members by itself")
    named, blocks = first_names(named_parameters(model)), repeated_blocks(model)
    on_meta = [nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in named.values()]
    if dims.replicas.differ([hash(tuple(on_meta)) % 2**32])[0]:
        raise ValueError("with fsdp_size, all ranks must build the same model, on the meta device or off it")
    units = _parameters_by_unit(model, blocks.values())
    left_out = _left_out(model, units)
    ignored = {parameter for parameter in named.values() if id(parameter) in left_out}
    for unit, parameters in units.items():
        _take_first_replica((p for p in parameters if id(p) not in left_out and not p.is_meta), dims)
        fully_shard(unit, mesh=dims.sharers_mesh, ignored_params=ignored)
    FsdpPasses(model, [unit for unit in units if unit is not model], dims)
    if dims.world.index == 0:
        notes = [f"{name} ({left_out[id(p)]})" for name, p in named.items() if id(p) in left_out]
        whole = f" Each replica keeps all of {format_list(notes)}." if notes else ""
        parts = f"{len(blocks)} blocks, and the rest as one," if blocks else "a model without blocks in one piece"
        log.info(f"fsdp_size shards {parts} over {dims.sharers.size} replicas.{whole}")


def _parameters_by_unit(model: nn.Module, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """Lists the blocks' parameters, and last those of the modules outside them."""
    units: dict[nn.Module, list[Tensor]] = {
        block: list(first_names(named_parameters(block)).values()) for block in blocks
    }
    rest: dict[int, Tensor] = {}

    def visit(module: nn.Module) -> None:
        rest.update((id(parameter), parameter) for parameter in module._parameters.values() if parameter is not None)
        for child in module.children():
            if child not in units:
                visit(child)

    visit(model)
    return units | {model: list(rest.values())}


def _left_out(model: nn.Module, units: Mapping[nn.Module, list[Tensor]]) -> dict[int, str]:
    """Says for the id of each parameter that FSDP2 cannot train why not. The answer is the same on all ranks."""
    uses = Counter(id(parameter) for parameters in units.values() for parameter in parameters)
    reasons = {key: "several blocks share it" for key, count in uses.items() if count > 1}
    for module in modules_in(model):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
            reasons[id(module.weight)] = "sparse, or with max_norm"
        elif is_scripted(module):
            reasons |= dict.fromkeys(map(id, module.parameters()), "scripted")
    for parameters in units.values():
        reasons |= {id(p): reason for p in parameters if (reason := _unfit(p))}
        sizes: Counter[torch.dtype] = Counter()
        for parameter in (trained := [p for p in parameters if p.requires_grad and id(p) not in reasons]):
            sizes[parameter.dtype] += parameter.numel()
        reasons |= {
            id(p): "its neighbours have another dtype" for p in trained if p.dtype != sizes.most_common(1)[0][0]
        }
    return reasons


def _unfit(parameter: Tensor) -> str | None:
    if nn.parameter.is_lazy(parameter):
        return "lazy"
    own = local(parameter)
    if is_wrapper(own) or own.layout != torch.strided or not own.is_floating_point():
        return "not a dense tensor of real numbers"
    if not (own.is_contiguous() and parameter.is_contiguous()):  # FSDP2 asks the whole, as of a channels-last weight
        return "not contiguous"
    return "too small to cut" if not parameter.ndim or _has_empty_shard(parameter) else None


def refuse_empty_shards(model: nn.Module) -> None:
    """Raises if the user's `fully_shard` has a trainable weight of which a tensor-parallel rank holds nothing."""
    wrapped = ((prefix, module) for prefix, module in prefixed_modules(model) if is_under_fsdp(module))
    named: dict[str, object] = {prefix + name: p for prefix, m in wrapped for name, p in m._parameters.items()}
    empty = [
        name
        for name, p in named.items()
        if isinstance(p, DTensor) and p.requires_grad and p.device_mesh.ndim > 1
        if axis_names(p.device_mesh)[-1] == TENSOR_AXIS and _has_empty_shard(p, p.device_mesh.ndim - 1)
    ]
    if empty:
        raise ValueError(
            f"{format_list(empty)}: a tensor-parallel rank holds none of these, and FSDP2 cannot train such a weight. "
            "Pass them to fully_shard as ignored_params, leave them out of the plan, or use fsdp_size."
        )


def _has_empty_shard(parameter: Tensor, skipped_axes: int = 0) -> bool:
    """Whether some rank holds none of it, leaving aside how the first axes of its mesh cut it."""
    shape = list(parameter.shape)
    for axis, placement in enumerate(parameter.placements if isinstance(parameter, DTensor) else ()):
        if axis >= skipped_axes and (dim := sharded_dim(placement)) is not None:
            ways = parameter.device_mesh.size(axis)  # type: ignore[attr-defined]
            shape[dim] = chunk(shape[dim], ways, ways - 1)[1]
    return 0 in shape


def _take_first_replica(parameters: Iterable[Tensor], dims: ParallelDims) -> None:
    """FSDP2 keeps a part of each replica's own values, and the replicas may have drawn different ones."""
    parameters = [parameter for parameter in parameters if locate(parameter) is not None]
    for parameter in parameters:
        if parameter.device.type != dims.mesh.device_type:
            parameter.data = parameter.data.to(dims.mesh.device_type)
    copy_from_first((parameter, dims.sharers.group) for parameter in parameters)
