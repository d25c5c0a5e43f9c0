"""A call of a module that the check can repeat, and the calls that are under way around it."""

import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from lightning_tp_ckpt._base.names import modules_in

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__


class ModuleCall(NamedTuple):
    """A call of `module`, or of one of its methods."""

    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    method: Callable[..., object] | None = None

    def changing(self, change: Callable[[object], object]) -> "ModuleCall":
        """Returns the call with each argument changed."""
        args, kwargs = self.arguments
        return self._replace(arguments=(tuple(map(change, args)), {key: change(v) for key, v in kwargs.items()}))


def is_cache(value: object) -> bool:
    """Whether an argument is a cache of keys and values. Their classes have nothing in common but the word."""
    return "Cache" in type(value).__name__


def unless_cache(value: Any) -> Any:
    return None if is_cache(value) else value


def frames() -> Iterator[types.FrameType]:
    """Yields the caller's frame and those around it, from the inside out."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def owner_of_frame(frame: types.FrameType) -> Any:
    """Returns the object whose method runs in a frame, or `None`."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def called_modules() -> Iterator[nn.Module]:
    """Yields the modules whose calls are under way, from the inside out."""
    return (frame.f_locals["self"] for frame in frames() if frame.f_code is _MODULE_CALL)


def calls_around(module: nn.Module) -> list[ModuleCall]:
    """Returns the calls under way that hold all of `module`, from the inside out.

    They are read from the stack, so no step pays for them. A method counts if no call of a module is around it, as
    with a `training_step` that calls layers itself. Its variables may have new values by now, so it may fail to run.
    """
    calls: list[ModuleCall] = []
    methods: list[ModuleCall] = []
    for frame in frames():
        code, owner = frame.f_code, owner_of_frame(frame)
        is_wrapper = type(owner).__module__.startswith("lightning.fabric.")
        if not isinstance(owner, nn.Module) or is_wrapper or module not in set(modules_in(owner)):
            continue
        if code is _MODULE_CALL:
            calls.append(ModuleCall(owner, (frame.f_locals["args"], frame.f_locals["kwargs"])))
            methods.clear()
        elif not methods or code.co_name.endswith("_step"):
            methods += _method_call(owner, frame)
    return calls + methods


def _method_call(owner: nn.Module, frame: types.FrameType) -> list[ModuleCall]:
    code, (names, rest, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    defined = (inspect.unwrap(vars(kind).get(code.co_name, len)) for kind in type(owner).__mro__[:-1])
    function = next((function for function in defined if getattr(function, "__code__", None) is code), None)
    if function is None or function.__module__.startswith("torch.") or not values.keys() >= set(names):
        return []
    if code.co_name == "training_step" and not getattr(owner, "automatic_optimization", True):
        return []
    args = (*(values[name] for name in names[1 : code.co_argcount]), *values.get(rest or "", ()))
    kwargs = {name: values[name] for name in names[code.co_argcount :]} | values.get(keywords or "", {})
    return [ModuleCall(owner, (args, kwargs), function)]


def pipeline_steps() -> list[str]:
    """Names the functions of torch's pipeline schedules that are under way."""
    home = "torch.distributed.pipelining"
    return [frame.f_code.co_name for frame in frames() if frame.f_globals.get("__name__", "").startswith(home)]
