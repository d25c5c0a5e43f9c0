"""Makes a model's sharded parameters act as whole tensors, whoever has sharded them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _foreach_supported_types as optimizers_foreach_types
from torch.utils import _foreach_utils

from lightning_tp_ckpt._base.hooks import home_of, wrap_method
from lightning_tp_ckpt._base.names import modules_in, prefixed_modules, unwrapped
from lightning_tp_ckpt._deferred.interception import intercept_for_good
from lightning_tp_ckpt._parallel.successors import forwarding, is_replaced
from lightning_tp_ckpt._parallel.whole.fsdp_copies import before_showing, require_in_its_places
from lightning_tp_ckpt._parallel.whole.fsdp_patches import reach_parameters
from lightning_tp_ckpt._parallel.whole.meeting import watch
from lightning_tp_ckpt._parallel.whole.moves import FSDP_AXES, FSDP_PARAMETERS
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor, mark, whole_hook

_prefixes = weakref.WeakKeyDictionary[nn.Module, str]()  # of the modules that `fully_shard` may yet be called on
_sharding: list[nn.Module] = []  # the models that are being sharded now


@contextlib.contextmanager
def marking(model: nn.Module) -> Iterator[None]:
    """Surrounds code that shards a model, and may use a parameter at once. `mark_model` must follow, for the names."""
    watch()
    _sharding.append(model)
    try:
        with nn.modules.module.register_module_parameter_registration_hook(lambda _, name, new: mark(new, name)):
            yield
    finally:
        _sharding.pop()


def mark_model(model: nn.Module, *, expects_fsdp: bool = False) -> None:
    """Marks and names the parameters that are DTensors.

    Args:
        expects_fsdp: Whether to mark those too that a later `fully_shard` makes.
    """
    watch()
    intercept_for_good()
    for prefix, module in reversed(prefixed_modules(model)):  # so that a tied weight keeps its first name
        if expects_fsdp and module._parameters:
            _prefixes[module] = unwrapped(prefix)
        for name, parameter in module._parameters.items():
            if isinstance(parameter, DTensor):
                mark_parameter(parameter, unwrapped(prefix + name))


def mark_parameter(parameter: Any, name: str) -> None:
    if type(parameter) is WholeTensor:
        cast(Any, parameter).__class__ = DTensor  # its hooks are quicker to read then
    hooks = parameter._backward_hooks
    mark(parameter, name)
    for key, hook in hooks.items() if hooks else ():
        if home_of(hook) != home_of(whole_hook):
            hooks[key] = whole_hook(name, hook)


def _show_parameter(method: Callable[..., None], record: Any, parameter: nn.Parameter) -> None:
    """Wraps the method by which FSDP2 puts a sharded or a gathered parameter into its module, past all hooks."""
    if type(parameter) is DTensor:
        sharded, info = record.sharded_param, record._module_info
        if parameter is sharded:
            FSDP_AXES[sharded.device_mesh] = record.mesh_info.mesh.ndim
        if isinstance(sharded, WholeTensor):
            mark(parameter, sharded.whole_name)
        elif _sharding or info.module in _prefixes:
            mark(parameter, _prefixes.get(info.module, "") + info.param_name)
    if FSDP_PARAMETERS.get(id(parameter)) is not record:
        FSDP_PARAMETERS[id(parameter)] = record
    if isinstance(record.sharded_param, WholeTensor):
        reach_parameters()
        before_showing(record, parameter)
    method(record, parameter)


def _follow_parameter(method: Callable[..., None], record: Any) -> None:
    """Wraps the method by which FSDP2 takes up a new parameter, which it takes to be cut as the old one was."""
    old, new = record.sharded_param, record._module_info.module._parameters.get(record._module_info.param_name)
    is_alike = isinstance(new, DTensor) and (new.shape, new.placements) == (old.shape, old.placements)
    if isinstance(old, WholeTensor) and not is_alike:
        require_in_its_places(record)
    method(record)


def _shard_group(method: Callable[..., None], group: Any, params: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the method in which `fully_shard` replaces parameters, for a plain loop's call after `apply_tp_plan`."""
    is_ours = not _sharding and any(inner in _prefixes for module in modules for inner in modules_in(module))
    if is_ours and any(map(is_replaced, params)):
        raise ValueError("this would untie a sharded weight. Put its modules into one fully_shard call.")
    with forwarding() if is_ours else contextlib.nullcontext():
        method(group, params, modules, *args, **kwargs)


for kinds in (optimizers_foreach_types, _foreach_utils._foreach_supported_types):  # torch goes by the exact type
    kinds.append(WholeTensor)
wrap_method(FSDPParam, "_setattr_on_modules", _show_parameter)
wrap_method(FSDPParam, "reset_sharded_param", _follow_parameter)
wrap_method(FSDPParamGroup, "__init__", _shard_group)
