"""Carries what hangs on a parameter over to the one that replaces it: its attributes, its hooks and its class.

Three things replace a parameter: a style, `fully_shard`, and `Module.to`, which swaps a DTensor for a new one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.hooks import wrap_method
from lightning_tp_ckpt._parallel.successors import NOTE, note_replacement

_CLASS = "_tp_ckpt_class"  # the attribute in which a DTensor names the subclass of `nn.Parameter` that it stands for
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _Attached(NamedTuple):
    kind: type
    attributes: dict[str, Any]
    hooks: dict[str, Any]  # the tables themselves, so that a hook's handle can still remove it

    @staticmethod
    def to(parameter: Tensor, tables: tuple[str, ...] = _HOOKS) -> "_Attached":
        hooks = {name: table for name in tables if (table := getattr(parameter, name))}
        return _Attached(type(parameter), dict(vars(parameter)), hooks)

    def put_on(self, parameter: Tensor) -> None:
        vars(parameter).update(self.attributes | vars(parameter))
        for name, table in self.hooks.items():
            setattr(parameter, name, table)


def inherit(old: Tensor, new: Tensor, tables: tuple[str, ...] = _HOOKS) -> None:
    """Gives a new parameter what was attached to the old one."""
    attached = _Attached.to(old, tables)
    attached.attributes.pop(NOTE, None)
    if not issubclass(attached.kind, nn.Parameter | DTensor):  # a wrapper's attributes are its contents
        attached.attributes.clear()
    elif issubclass(attached.kind, nn.Parameter) and attached.kind is not nn.Parameter:
        _let_others_stand_for(attached.kind)
        attached.attributes[_CLASS] = attached.kind
    attached.put_on(new)
    if type(new) is nn.Parameter:  # FSDP2 has gathered it
        new.__class__ = attached.attributes.get(_CLASS, nn.Parameter)


def overrides_operators(parameter: Tensor) -> bool:
    """Whether it is of a subclass of `nn.Parameter` that computes in its own way, as no DTensor could for it."""
    kind = type(parameter)
    return issubclass(kind, nn.Parameter) and kind.__torch_function__ is not nn.Parameter.__torch_function__


@functools.cache
def _let_others_stand_for(kind: type) -> None:
    """Makes a DTensor that names `kind` pass `isinstance`, and have that class's methods and properties."""
    DTensor.__getattr__ = _from_class  # type: ignore[attr-defined]
    for base in kind.__mro__:
        if issubclass(base, nn.Parameter) and base is not nn.Parameter:
            base.__class__ = _admitting(type(base))  # type: ignore[method-assign,arg-type]


@functools.cache
def _admitting(metaclass: Any) -> Any:
    class Admitting(metaclass):
        admits = True

        def __instancecheck__(cls, value: object) -> bool:
            named = vars(value).get(_CLASS) if isinstance(value, DTensor) else None
            return super().__instancecheck__(value) if named is None else issubclass(named, cls)

    return metaclass if hasattr(metaclass, "admits") else Admitting


def _from_class(tensor: DTensor, name: str) -> Any:
    if (found := inspect.getattr_static(kind := vars(tensor).get(_CLASS, object), name, _CLASS)) is _CLASS:
        raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")
    return found.__get__(tensor, kind) if hasattr(found, "__get__") else found


@functools.cache
def follow_replacements() -> None:
    """Wraps, for good, the methods of torch that replace a parameter and call no hook."""
    wrap_method(nn.Module, "_apply", _convert)
    wrap_method(FSDPParam, "_init_sharded_param", _shard)
    wrap_method(FSDPParam, "init_unsharded_param", _unshard)


def _convert(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    parameters = [p for p in module._parameters.values() if p is not None and not nn.parameter.is_lazy(p)]
    swapped = [(p, _Attached.to(p)) for p in parameters if isinstance(p, DTensor) or p.is_meta]
    result = method(module, *args, **kwargs)
    for parameter, attached in swapped:
        if type(parameter) is nn.Parameter and issubclass(attached.kind, nn.Parameter):
            parameter.__class__ = attached.kind
        attached.put_on(parameter)
    return result


def _shard(method: Callable[..., None], record: Any, parameter: Tensor, /, *args: Any, **kwargs: Any) -> None:
    method(record, parameter, *args, **kwargs)
    inherit(parameter, record.sharded_param)
    note_replacement(parameter, (record._module_info.module, record._module_info.param_name))


def _unshard(method: Callable[..., None], record: Any, /) -> None:
    """Autograd sees only the gathered parameter. FSDP2 itself calls the sharded one's post-accumulate hooks."""
    method(record)
    inherit(record.sharded_param, record.unsharded_param, ("_backward_hooks",))
