"""Remembers which weights the user has loaded, so that `initial_weights` never replace them.

A load leaves no trace in a module, and usually comes before any strategy exists. So importing this file wraps
`nn.Module.load_state_dict`, which `load_from_checkpoint` calls too. The note stays on the module that owns the weight,
where it survives copies, sharding and wrappers.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.hooks import wrap_method
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import PlainNames, parameter_names, prefixed_modules
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.tensor import DeferredTensor

_LOADED = "_tp_ckpt_loaded"


def note_load(model: nn.Module, missing: Collection[str]) -> None:
    """Notes that a load has filled the model's parameters, but for those that were `missing` from it."""
    missing, plain = set(missing), PlainNames(model) if missing else str
    vars(model).setdefault(_LOADED, ())
    for prefix, module in prefixed_modules(model):
        held = (name for name, parameter in module._parameters.items() if not getattr(parameter, "is_meta", True))
        if names := [name for name in held if missing.isdisjoint((prefix + name, plain(prefix + name)))]:
            vars(module)[_LOADED] = tuple(sorted({*names, *vars(module).get(_LOADED, ())}))


def _loaded_names(model: nn.Module) -> set[str]:
    """Returns the plain names of the parameters that the user has loaded, tied ones included."""
    noted = (module._parameters.get(name) for module in model.modules() for name in vars(module).get(_LOADED, ()))
    ids = set(map(id, noted))
    return {name for name, parameter in parameter_names(model).items() if id(parameter) in ids} if ids else set()


def keeps_weights(model: nn.Module, control: ControlGroup) -> bool:
    """Tells, and logs, whether the user has loaded this very module whole on all ranks. Every rank calls it."""
    is_loaded = control.share(_LOADED in vars(model) and _loaded_names(model) == set(parameter_names(model)), all)
    if is_loaded and control.rank == 0:
        log.warning(f"The model keeps the weights that were loaded into it, and {control.name} is not read")
    return is_loaded


def refuse_to_replace(model: nn.Module, control: ControlGroup, supplied: Iterable[str]) -> None:
    """Raises if the user has loaded any of rank 0's `supplied` names. Those are not looked at if nothing was loaded."""

    def check(ranks: list[set[str]]) -> None:
        if (loaded := set[str]().union(*ranks)) and (both := sorted(loaded.intersection(supplied))):
            raise CheckpointError(
                f"initial_weights would replace weights that were loaded before: {format_list(both)}\n"
                "Drop that load or initial_weights, or list both sources in initial_weights: the later one counts."
            )

    control.share(_loaded_names(model), check)


def _load_and_note(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = method(module, *args, **kwargs)
    if not isinstance(next(module.parameters(), None), DeferredTensor):  # else a load of ours is being recorded
        note_load(module, result.missing_keys)
    return result


wrap_method(nn.Module, "load_state_dict", _load_and_note)
