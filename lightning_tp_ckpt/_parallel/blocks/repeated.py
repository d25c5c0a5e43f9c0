"""Finds a model's repeated blocks: the units that are planned, checked, recomputed, compiled and given to FSDP2."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from lightning_tp_ckpt._base.names import has_forward, is_scripted
from lightning_tp_ckpt._parallel.adapters import base_of


def repeated_blocks(root: nn.Module) -> dict[str, nn.Module]:
    """Returns the outermost blocks by their paths, in the model's order. Sharding does not change the answer.

    A block is made of several layers, and is a member of a container. In a `ModuleList`, or a `ModuleDict` whose keys
    are numbers, all such members count: a hybrid model mixes kinds, and a pipeline stage may keep just one. In a
    `Sequential` or any other `ModuleDict`, only those count whose class occurs twice, unless the model has no others.
    A block that is used in several places is listed once.
    """
    found = list(_blocks_in(root, "", fewest=2)) or list(_blocks_in(root, "", fewest=1))
    paths = {block: path for path, block in reversed(found)}
    return {path: block for path, block in found if paths[block] == path}


def _blocks_in(module: nn.Module, prefix: str, fewest: int) -> Iterator[tuple[str, nn.Module]]:
    children = {name: child for name, child in module._modules.items() if child is not None and _has_layers(child)}
    members = {name: child for name, child in children.items() if has_forward(child) and not is_scripted(child)}
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        members = {}
    elif isinstance(module, nn.Sequential) or not all(map(str.isdigit, module._modules)):
        counts = Counter(map(type, members.values()))
        members = {name: member for name, member in members.items() if counts[type(member)] >= fewest}
    for name, child in children.items():
        if name in members:
            yield prefix + name, child
        else:
            yield from _blocks_in(child, f"{prefix}{name}.", fewest)


def _has_layers(module: nn.Module) -> bool:
    """Whether it is more than one layer. A layer's adapters and parametrizations belong to that layer."""
    module = base_of(module)
    inner = (child for name, child in module.named_children() if name != "parametrizations")
    if any(True for child in inner for _ in child.parameters()):
        return True
    return sum(not nn.parameter.is_lazy(p) and p.ndim > 1 for p in module.parameters(recurse=False)) > 1
