"""Looks into a model that peft has wrapped, without importing peft."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.names import PlainNames, is_scripted, modules_in, unwrapped
from lightning_tp_ckpt._sharding.unsharded import unsharded_copy

if TYPE_CHECKING:
    from peft import PeftConfig

StandIn = Callable[[str, Tensor], Tensor]
"""Given a tensor's plain name and the tensor, what a copy of the model is to hold in its place."""

_MODELS = ("PeftModel", "PeftMixedModel")
_LAYERS = ("BaseTunerLayer", "AuxiliaryTrainingWrapper")


def is_peft(value: object, *names: str) -> bool:
    """Tells whether it is an instance of one of peft's classes with these names."""
    return any(kind.__name__ in names and kind.__module__.startswith("peft.") for kind in type(value).__mro__)


def is_lora(module: nn.Module) -> TypeGuard[Any]:
    return is_peft(module, "LoraLayer")


def has_adapters(root: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    one_of_each = {type(module): module for module in modules_in(root)}
    return any(is_peft(module, *_MODELS, *_LAYERS) for module in one_of_each.values())


def configs_of(module: nn.Module) -> dict[str, "PeftConfig"]:
    """Returns the adapters' configs by name, if peft has made this very module or injected adapters into it."""
    configs = module.peft_config if is_peft(module, *_MODELS) else vars(module).get("peft_config")
    return configs if isinstance(configs, dict) and all(is_peft(c, "PeftConfig") for c in configs.values()) else {}


def models_in(root: nn.Module) -> dict[str, nn.Module]:
    """Finds the outermost modules that have adapters' configs, by the prefix of their keys."""
    found: dict[str, nn.Module] = {}
    plain = PlainNames(root)
    for name, module in root.named_modules(remove_duplicate=False):
        prefix = f"{plain(name)}.".lstrip(".")
        if not prefix.startswith(tuple(found)) and configs_of(module):
            found[prefix] = module
    # A module may keep the base model under a name of its own, beside the PeftModel that holds it.
    held = {id(configs_of(module)) for module in found.values() if is_peft(module, *_MODELS)}
    return {p: m for p, m in found.items() if is_peft(m, *_MODELS) or id(configs_of(m)) not in held}


def inner_path(module: nn.Module, *, trained: bool = False) -> str | None:
    """Tells where a wrapper of peft keeps what it wraps. With `trained`, a copy in use goes before its original."""
    if is_peft(module, *_MODELS):
        return "base_model"
    if is_peft(module, "BaseTuner"):
        return "model"
    if trained and is_peft(module, "ModulesToSaveWrapper"):
        copies = module.get_submodule("modules_to_save")._modules
        if active := [name for name in module.active_adapters if name in copies]:  # type: ignore[union-attr]
            return f"modules_to_save.{active[0]}"
    names = ("base_layer", "original_module", "token_adapter") if is_peft(module, *_LAYERS) else ()
    return next((name for name in names if module._modules.get(name) is not None), None)


def base_modules(root: nn.Module, *, trained: bool = False) -> Iterator[tuple[str, str]]:
    """Yields, for each module that the model has without peft, the prefix of its keys now, and without peft."""
    plain = PlainNames(root)

    def visit(module: nn.Module, now: str, without: str) -> Iterator[tuple[str, str]]:
        if (inner := inner_path(module, trained=trained)) is not None:
            yield from visit(module.get_submodule(inner), f"{now}{inner}.", without)
            return
        yield plain(f"{now}_")[:-1], plain(f"{without}_")[:-1]
        for name, child in module._modules.items():
            if child is not None:
                yield from visit(child, f"{now}{name}.", f"{without}{name}.")

    return visit(root, "", "")


def structural_copy(module: nn.Module, stand_in: StandIn, *, bare: bool = False, prefix: str = "") -> nn.Module:
    """Makes a copy for peft's code to work on: without hooks, FSDP2 or torch's wrappers, and with stand-in tensors.

    If it is `bare`, it is also without peft's wrappers and adapters.
    """
    inner = next((name for name in module._modules if not unwrapped(name)), None)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = "module"
    if inner is not None:
        return structural_copy(module._modules[inner], stand_in, bare=bare, prefix=prefix)  # type: ignore[arg-type]
    if bare and (inner := inner_path(module)) is not None:
        return structural_copy(module._modules[inner], stand_in, bare=bare, prefix=f"{prefix}{inner}.")  # type: ignore[arg-type]
    if is_scripted(module):
        return module
    new = unsharded_copy(module)
    for name, value in vars(new).items():
        if type(value) in (dict, OrderedDict, list, set):
            vars(new)[name] = type(value)() if "_hooks" in name else value.copy()
    for table in (new._parameters, new._buffers):
        table.update({name: stand_in(prefix + name, own) for name, own in table.items() if own is not None})  # type: ignore[misc]
    for name, child in module._modules.items():
        if child is not None:
            new._modules[name] = structural_copy(child, stand_in, bare=bare, prefix=f"{prefix}{name}.")
    return new


def without_peft(module: nn.Module) -> nn.Module:
    """Copies the model as it was before peft wrapped it. The copy shares its tensors, and is only good to look at."""
    return structural_copy(module, lambda _, tensor: tensor, bare=True)


def on_meta(_: str, tensor: Tensor) -> Tensor:
    """Makes a stand-in with the whole shape and no values."""
    if nn.parameter.is_lazy(tensor):
        return tensor
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
