"""Applies a plan of module pattern to style."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.names import unwrapped
from lightning_tp_ckpt._parallel import styles
from lightning_tp_ckpt._parallel.auto_plan import auto_plan, count_local_heads
from lightning_tp_ckpt._parallel.mesh import TENSOR
from lightning_tp_ckpt._parallel.ties import keeping_ties

Plan = Mapping[str, str | ParallelStyle] | Literal["auto"]


def apply_tp_plan(module: nn.Module, mesh: DeviceMesh, plan: Plan) -> nn.Module:
    """Shards `module` in place, as the strategy's `tp_plan` does, and returns it. Tied weights stay tied.

    Call it in `configure_model` to put `fully_shard` after it. `mesh` is the tensor-parallel mesh, or one with a
    `"tensor_parallel"` axis. A pattern is a dotted module path in which `*` stands for one name.

    Raises:
        ValueError: if a pattern matches nothing, or a style is unknown or does not suit its module.
    """
    require_matched(apply_where_matched(module, mesh, plan))
    return module


def check_plan(plan: object) -> None:
    if isinstance(plan, Mapping) and all(isinstance(pattern, str) for pattern in plan):
        for style in plan.values():
            if not isinstance(style, ParallelStyle):
                styles.parse(style)
    elif plan != "auto":
        raise ValueError(f'tp_plan must be "auto" or a dict of module pattern to style, not {plan!r}')


def require_matched(unmatched: list[str]) -> None:
    if unmatched:
        raise ValueError(f"these tp_plan patterns match no module: {format_list(map(repr, unmatched))}")


def apply_where_matched(root: nn.Module, mesh: DeviceMesh, plan: Plan, lenient: bool = False) -> list[str]:
    """Returns the patterns that match nothing. Unless `lenient` (another stage may have them), it then does nothing."""
    check_plan(plan)
    if mesh.ndim > 1:
        if TENSOR not in (mesh.mesh_dim_names or ()):
            raise ValueError(f"mesh must have one axis, or one named {TENSOR!r}")
        mesh = mesh[TENSOR]
    rules = auto_plan(root, mesh.size()) if isinstance(plan, str) else plan
    members = list(_members(root, ""))
    chosen: dict[nn.Module, tuple[str, nn.Module, Any]] = {}
    unmatched = []
    for pattern, style in rules.items():
        found = [member for member in members if _matches(member[0], pattern)]
        if not found and not isinstance(plan, str):
            unmatched.append(pattern)
        for path, parent, member in found:
            if isinstance(member, nn.Parameter):
                raise ValueError(f"the style {style!r} on the parameter {path} is not supported; plans name modules")
            if member is None or isinstance(member, nn.Identity):  # another pipeline stage has it
                continue
            if chosen.setdefault(member, (path, parent, style))[2] != style:
                raise ValueError(f"tp_plan gives {path} two styles: {chosen[member][2]!r} and {style!r}")
    if unmatched and not lenient:
        return unmatched
    resolved = {}
    for module, (path, _, style) in chosen.items():
        if any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
            advice = "call apply_tp_plan before fully_shard" if _has_fsdp(root) else "shard it in one place only"
            raise ValueError(f"{path} is sharded already; {advice}")
        resolved[module] = styles.style_for(style, module, path, mesh.size()) if isinstance(style, str) else style
    with keeping_ties(root, mesh):
        for module, (_, parent, style) in chosen.items():
            count_local_heads(parent, module, style, mesh.size())
            parallelize_module(module, mesh, resolved[module])
    return unmatched


def _has_fsdp(root: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in root.modules())


def _members(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each submodule and parameter with its plain path and its parent. A wrapper gives way to what it wraps."""
    for name, member in (*module._parameters.items(), *module._modules.items()):
        inner = unwrapped(f"{path}.{name}".lstrip("."))
        is_wrapper = isinstance(member, nn.Module) and any(not unwrapped(child) for child in member._modules)
        if not is_wrapper and (member is not None or name in module._modules):
            yield inner, module, member
        if isinstance(member, nn.Module):
            yield from _members(member, inner)


def _matches(path: str, pattern: str) -> bool:
    names, wanted = path.split("."), unwrapped(pattern).split(".")
    return len(names) == len(wanted) and all(map(fnmatchcase, names, wanted))
