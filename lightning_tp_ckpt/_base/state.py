"""Says what an object holds itself, as a table, and sets that. This is the one definition of a model's state.

It covers attributes, slots, the items of containers and arrays, a function's defaults and closure, and a random
generator's place. The objects that belong to the run, such as a Trainer, a logger or a process group, hold nothing.
"""

import collections
import contextlib
import functools
import pickle
import threading
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast, get_args

import numpy as np
from torch import Tensor, nn

from lightning_tp_ckpt._base.generators import Generator, generator_state, set_generator_state
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.names import is_scripted
from lightning_tp_ckpt._base.trees import attributes_of, class_of, dict_of, slots_of

Table = dict[Any, Any]
Reader = Callable[[Any], Table]

PACKAGE = "lightning_tp_ckpt."
MOST_ITEMS = 1000  # a longer container is mostly a log or a dataset
SCALARS = frozenset({bool, int, float, str, type(None)})
CONTAINERS = (collections.OrderedDict, dict, list, collections.deque, set, tuple, frozenset)

_OF_THREADS = frozenset({"thread", "threading", "queue", "multiprocessing", "concurrent", "asyncio"})
_OF_THE_RUN = _OF_THREADS | {"torch", "lightning", "lightning_fabric", "logging", "lightning_tp_ckpt"}
_UNSET = object()
_ATTRIBUTES = "__dict__"  # the key under which a container's subclass has its table of attributes


class Variable:
    """A name in a dict of globals, in a class or in a closure's cell. Its value is `_UNSET` while it has none there."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    @property
    def value(self) -> Any:
        try:
            if type(owner := self.owner) is types.CellType:
                return owner.cell_contents
            return (owner if type(owner) is dict else vars(owner))[self.name]
        except (KeyError, ValueError):
            return _UNSET

    @value.setter
    def value(self, value: object) -> None:
        if type(self.owner) is dict:
            self.owner.pop(self.name) if value is _UNSET else self.owner.update({self.name: value})
        else:
            delattr(self.owner, self.name) if value is _UNSET else setattr(self.owner, self.name, value)


_FIELDS: dict[type, tuple[str, ...]] = {
    Variable: ("value",),
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__"),
    types.CellType: ("cell_contents",),
    types.BuiltinFunctionType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
}


def state_of(node: object, most: int = MOST_ITEMS) -> Table | None:
    """Returns a new table. It is `None` if the object cannot be read, or has over `most` items."""
    read = reader_for(node, most)
    return None if read is None else read(node)


def members_of(node: object) -> Iterable[tuple[Hashable, object]]:
    """Lists that table for a `walk`."""
    return (state_of(node) or {}).items()


def reader_for(node: Any, most: int) -> Reader | None:
    """Returns the function that `state_of` would call. It serves all objects of this type."""
    kind: Any = type(node)
    if (base := _container_base(kind)) is not None:
        return _items_of if base.__len__(node) <= most else None
    if kind is np.ndarray:
        return _of_array if node.size <= most and not node.dtype.hasobject else None
    return _READERS.get(kind) or _reader_for_class(class_of(node))


@functools.lru_cache(1024)
def _container_base(kind: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


@functools.lru_cache(1024)
def _reader_for_class(kind: type) -> Reader | None:
    if issubclass(kind, nn.Module):
        return _of_module
    if issubclass(kind, (Tensor, type, types.ModuleType, types.CodeType)) or is_of_the_run(home_of(kind)):
        return None
    return _of_object if kind.__dictoffset__ or slots_of(kind) else None


def is_of_the_run(home: str) -> bool:
    """Whether what is defined in the Python module of that name is no model's state."""
    return home.partition(".")[0] in _OF_THE_RUN and not home.startswith("torch.distributions.")


def is_shared_with_threads(table: Table) -> bool:
    """Whether an object's table has a lock, a thread or a queue."""
    return any(home_of(kind).lstrip("_").partition(".")[0] in _OF_THREADS for kind in set(map(type, table.values())))


def _is_closed(function: object) -> bool:
    """Goes by where a function was written, since a wrapper takes the `__module__` of what it wraps."""
    return type(function) is types.FunctionType and is_of_the_run(str(function.__globals__.get("__name__")))


def _items_of(node: Any) -> Table:
    base = _container_base(kind := cast(Any, type(node)))
    if issubclass(base, dict):
        table = dict(base.items(node))
    else:
        table = dict.fromkeys(node, True) if base in (set, frozenset) else dict(enumerate(base.__iter__(node)))
    return table if kind is base or not kind.__dictoffset__ else table | {_ATTRIBUTES: vars(node)}


def _of_module(module: Any) -> Table:
    """A scripted module's tables are no dicts, so its tensors count as attributes."""
    return vars(module) | {**module._parameters, **module._buffers} if is_scripted(module) else vars(module).copy()


def _of_object(node: object) -> Table:
    return attributes_of(node).copy()


def _of_array(array: np.ndarray) -> Table:
    return {"values": array.tobytes()}


def _of_generator(generator: Generator) -> Table:
    return {"state": pickle.dumps(generator_state(generator))}


def _fields_of(node: object) -> Table:
    table = {}
    for name in _FIELDS[type(node)][: 1 if _is_closed(node) else None]:
        with contextlib.suppress(ValueError):  # a closure's variable has no value yet
            table[name] = getattr(node, name)
    return table


_READERS: dict[type, Reader] = dict.fromkeys(_FIELDS, _fields_of) | dict.fromkeys(get_args(Generator), _of_generator)
_READERS |= {threading.local: _of_object, Variable: lambda variable: {"value": variable.value}}


def set_state(node: Any, table: Table, now: Table) -> None:
    """Makes the object hold `table` in the place of `now`. An attribute that `now` leaves out stays as it is.

    So does what cannot be written, such as a tuple's items or the function of a `partial`.
    """
    if (base := _container_base(cast(Any, type(node)))) is not None:
        _set_items(node, base, dict(table))
    elif type(node) is np.ndarray:
        if table != now and node.flags.writeable:
            node[...] = np.frombuffer(table["values"], node.dtype).reshape(node.shape)
    elif type(node) in get_args(Generator):
        set_generator_state(node, pickle.loads(table["state"]))
    else:
        _set_attributes(node, table, now)


def _set_attributes(node: Any, table: Table, now: Table) -> None:
    """Goes past the class's own `__setattr__`, which may refuse changes, or make more."""
    own, slots = dict_of(node), (*slots_of(type(node)), *_FIELDS.get(type(node), ()))
    for name in now.keys() - table.keys():
        own.pop(name) if name in own else object.__delattr__(node, name)
    for name, value in table.items():
        if now[name] is value if name in now else name in own:
            continue
        if name in slots:
            with contextlib.suppress(AttributeError):
                object.__setattr__(node, name, value)
        elif name in own or name not in now:
            own[name] = value
        else:  # a scripted module's tensor
            setattr(node, name, value)


def _set_items(node: Any, base: Any, items: Table) -> None:
    """Uses the methods of the built-in class, and not those of a subclass."""
    if type(node) is not base and type(node).__dictoffset__:
        vars(node).update(items.pop(_ATTRIBUTES))
    if base not in (tuple, frozenset):
        base.clear(node)
        if issubclass(base, dict):
            for key, value in items.items():
                base.__setitem__(node, key, value)
        else:
            set.update(node, items) if base is set else base.extend(node, items.values())
