"""Finds the state that a model's code reaches by name and not through `self`: globals, closures, class attributes."""

import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._base.state import Variable, is_of_the_run

_AROUND_A_FUNCTION = {
    types.MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
}


def variables_of(model: nn.Module, method: object = None) -> dict[str, Variable]:
    """Returns the attributes of the modules' classes, and the variables that a `forward` or `method` names.

    The functions, classes and Python modules that those name are followed in turn, as to the list to which a helper
    appends. So are the functions that the modules hold.
    """
    modules = modules_in(model)
    search = _Search(list(dict.fromkeys(base for module in modules for base in _spaces_of(type(module)))))
    for value in (method, *(value for module in modules for value in filter(callable, vars(module).values()))):
        search.follow(value)
    for kind in search.classes:
        for name, value in vars(kind).items():
            if name == "forward" or not (callable(value) or type(value) in _AROUND_A_FUNCTION):
                search.visit(name, Variable(kind, name), [])
    for function in search.functions:
        search.look_into(function)
    return search.found


class _Search:
    """Its list of `functions` grows while they are looked into."""

    def __init__(self, classes: list[type]) -> None:
        self.classes, self.functions, self.found = classes, list[types.FunctionType](), dict[str, Variable]()
        self._seen: set[object] = set()

    def follow(self, value: Any) -> bool:
        """Lists the value if it is a function, and tells whether it is."""
        function = getattr(value, _AROUND_A_FUNCTION[type(value)]) if type(value) in _AROUND_A_FUNCTION else value
        if (is_function := type(function) is types.FunctionType) and function not in self._seen:
            self._seen.add(function)
            self.functions.append(function)
        return is_function

    def look_into(self, function: types.FunctionType) -> None:
        """Looks up each of its names in its globals, in the model's classes, and in what it names."""
        if not _is_open(str(function.__globals__.get("__name__"))):  # a wrapper has the `__module__` of what it wraps
            self.follow(vars(function).get("__wrapped__"))
            return
        names, spaces = dict.fromkeys(_names_in(function.__code__)), [function.__globals__, *self.classes]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.visit(name, Variable(cell, "cell_contents"), spaces)
        for space in spaces:
            for name in filter((space if type(space) is dict else vars(space)).__contains__, names):
                self.visit(name, Variable(space, name), spaces)

    def visit(self, name: str, variable: Variable, spaces: list[Any]) -> None:
        if name.startswith("__") or self.follow(value := variable.value):
            return
        if issubclass(type(value), (type, types.ModuleType)):
            spaces += [space for space in _spaces_of(value) if id(space) not in map(id, spaces)]
            return
        # `type(self).count += 1` gives a subclass an attribute of its own.
        heirs = [kind for kind in self.classes if id(variable.owner) in map(id, kind.__mro__)]
        for owner in (variable.owner, *heirs):
            if (key := (id(owner), name)) not in self._seen:
                self._seen.add(key)
                self.found[f"{name} {len(self.found)}" if name in self.found else name] = Variable(owner, variable.name)


def _spaces_of(value: Any) -> list[Any]:
    """Returns where a class or a Python module has its attributes.

    It leaves out the modules of installed libraries: what `wandb.log` has sent, say, cannot be undone.
    """
    if isinstance(value, type):
        return [base for base in value.__mro__ if _is_open(home_of(base))]
    own = vars(value)
    return [own] if _is_open(str(own.get("__name__"))) and "-packages" not in str(own.get("__file__")) else []


def _is_open(home: str) -> bool:
    return not is_of_the_run(home) and home.partition(".")[0] not in sys.stdlib_module_names


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the globals and attributes that a function names, also in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)
