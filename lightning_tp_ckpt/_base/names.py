"""Walks over a model's modules and tensors, and their names without the parts that wrappers add.

torch's own walks pass every module up through a generator for each of its ancestors. A load and a Trainer's setup
walk a model dozens of times, so these build lists, in a quarter of the time.
"""

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

T = TypeVar("T", bound=Tensor)

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def unwrapped(key: str) -> str:
    """Drops what `torch.compile`, activation checkpointing and FSDP put into a key."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS) if "_mod" in key else key


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Each module once, in no promised order."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def prefixed_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module under each prefix that its keys have, such as "" and "layers.0.", in the order of `state_dict`."""
    found, waiting = [], [("", model)]
    while waiting:
        found.append(entry := waiting.pop())
        prefix, module = entry
        if children := module._modules:
            waiting += [(f"{prefix}{name}.", child) for name, child in children.items() if child is not None][::-1]
    return found


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter under each of its names, in torch's order."""
    modules = prefixed_modules(model)
    return {prefix + name: p for prefix, module in modules for name, p in module._parameters.items() if p is not None}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and then every buffer, under each of its names."""
    modules = prefixed_modules(model)
    tables: list[tuple[str, Mapping[str, Tensor | None]]] = [(prefix, module._parameters) for prefix, module in modules]
    tables += [(prefix, module._buffers) for prefix, module in modules if module._buffers]
    return {prefix + name: tensor for prefix, table in tables for name, tensor in table.items() if tensor is not None}


def first_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Each tensor under its first name alone, as `named_parameters()` gives tied ones."""
    first: dict[int, str] = {}
    return {name: tensor for name, tensor in tensors.items() if first.setdefault(id(tensor), name) == name}


def has_module(model: nn.Module, kinds: type | tuple[type, ...]) -> bool:
    return any(issubclass(kind, kinds) for kind in set(map(type, all_modules(model))))


class PlainNames:
    """Turns a model's keys into those of the same model without wrappers.

    `module` is also an ordinary attribute name, so it goes only where the model has a data-parallel wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        kinds = (nn.DataParallel, nn.parallel.DistributedDataParallel)
        # Most models have none, and a walk that builds no names finds that out sooner.
        named = model.named_modules() if has_module(model, kinds) else ()
        wrappers = [unwrapped(name) for name, module in named if isinstance(module, kinds)]
        self._outer = [f"{name}." if name else "" for name in reversed(wrappers)]

    def __call__(self, key: str) -> str:
        key = unwrapped(key)
        for outer in self._outer:
            if f"{key}.".startswith(f"{outer}module."):
                key = (outer + key[len(outer) + len("module.") :]).removesuffix(".")
        return key


def parameter_names(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter under each of its plain names."""
    plain = PlainNames(model)
    return {plain(name): parameter for name, parameter in named_parameters(model).items()}


def as_prefix(prefix: str) -> str:
    if not isinstance(prefix, str):
        raise ValueError(f"prefix must be a string, not {prefix!r}")
    return f"{prefix.removesuffix('.')}." if prefix else ""
