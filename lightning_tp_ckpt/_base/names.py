"""Lists a model's modules and tensors by name, and drops from those names the parts that wrappers add.

A resume walks the model dozens of times. With torch's generators that took an eighth of the time for small parameters.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T", bound=Tensor)

MODULE_FIELDS = frozenset(vars(nn.Module()))
"""The attributes that torch gives every module."""

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def unwrapped(key: str) -> str:
    """Drops what `torch.compile`, activation checkpointing and FSDP put into a key."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS) if "_mod" in key else key


def pattern_of(path: str) -> str:
    """Names a module and its like in messages, as in "layers.*.mlp"."""
    return re.sub(r"(^|(?<=\.))\d+\b", "*", path) or "the model"


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Returns what `model.modules()` yields, in a fifth of the time."""
    found: dict[int, nn.Module] = {}

    def visit(module: nn.Module) -> None:
        found[id(module)] = module
        for child in module._modules.values():
            if child is not None and id(child) not in found:
                visit(child)

    visit(model)
    return list(found.values())


def prefixed_modules(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Returns each module under each prefix that its keys have, such as "" and "layers.0.", in `state_dict`'s order."""
    found = [(prefix, model)]
    for name, child in model._modules.items():
        if child is not None:
            found += prefixed_modules(child, f"{prefix}{name}.")
    return found


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns every parameter under each of its names."""
    return _named(prefixed_modules(model), "_parameters")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns every parameter and then every buffer, under each of its names."""
    modules = prefixed_modules(model)
    return _named(modules, "_parameters") | _named(modules, "_buffers")


def own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the module's own parameters and buffers. A scripted module's tables can only be unpacked and indexed."""
    return {**module._parameters, **module._buffers}


def _named(modules: list[tuple[str, nn.Module]], table: str) -> dict[str, Any]:
    return {
        prefix + name: tensor
        for prefix, module in modules
        for name, tensor in getattr(module, table).items()
        if tensor is not None
    }


def first_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Keeps each tensor under its first name alone, as torch does with tied ones."""
    first: dict[int, str] = {}
    return {name: tensor for name, tensor in tensors.items() if first.setdefault(id(tensor), name) == name}


def is_scripted(module: nn.Module) -> bool:
    """Whether TorchScript runs the module, which then takes no hooks and no shards."""
    return isinstance(module, torch.jit.ScriptModule)


def has_forward(module: nn.Module) -> bool:
    """Whether it can be called, unlike a bare container."""
    return is_scripted(module) or type(module).forward is not nn.Module.forward


def has_module(model: nn.Module, kinds: type | tuple[type, ...]) -> bool:
    return any(issubclass(kind, kinds) for kind in set(map(type, modules_in(model))))


class PlainNames:
    """Turns a model's keys into those of the same model without wrappers.

    `module` is also an ordinary attribute name, so it goes only where the model has a data-parallel wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        kinds = (nn.DataParallel, nn.parallel.DistributedDataParallel)
        modules = prefixed_modules(model) if has_module(model, kinds) else []
        self._outer = [unwrapped(prefix) for prefix, module in reversed(modules) if isinstance(module, kinds)]

    def __call__(self, key: str) -> str:
        key = unwrapped(key)
        for outer in self._outer:
            if f"{key}.".startswith(f"{outer}module."):
                key = (outer + key[len(outer) + len("module.") :]).removesuffix(".")
        return key


def parameter_names(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns every parameter under each of its plain names."""
    plain = PlainNames(model)
    return {plain(name): parameter for name, parameter in named_parameters(model).items()}


def as_prefix(prefix: str) -> str:
    if not isinstance(prefix, str):
        raise ValueError(f"prefix must be a string, not {prefix!r}")
    return f"{prefix.removesuffix('.')}." if prefix else ""
