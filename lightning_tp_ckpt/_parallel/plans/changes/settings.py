"""A block's settings: all that its modules hold but the values of tensors. Any of it may choose which code runs."""

import collections
import enum
import functools
import itertools
import re
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn, get_args

import numpy as np
import torch
from isal.isal_zlib import crc32
from torch import Tensor, nn

from lightning_tp_ckpt._base.generators import Generator
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS
from lightning_tp_ckpt._base.state import PACKAGE, Reader, Table, reader_for
from lightning_tp_ckpt._base.trees import Path, class_of, dict_of
from lightning_tp_ckpt._parallel.passes import Facts
from lightning_tp_ckpt._parallel.plans.block import SWITCHED
from lightning_tp_ckpt._parallel.plans.calls import unless_cache

Attribute = tuple[str, str]  # a module's path in its block, and the attribute's name
Numbers = dict[Attribute, set[int]]

_MOST_STATES = 3  # that are told apart, of one number or one container. Beyond that it is a counter or a log
_MOST_MEMBERS = 1000  # that are read, of all the objects that one block holds
_AMOUNTS = (int, float, complex, str, bytes, np.number)
_SIMPLE = (*_AMOUNTS, np.bool_, enum.Enum, type, torch.dtype, torch.device, types.CodeType)
_SEQUENCES = (list, tuple, collections.deque)
_SKIPPED = MODULE_FIELDS - {"training", "_parameters", "_buffers"}
_POSITION = re.compile(r"layer|idx|index|depth|(^|_)id$")


class Settings:
    """Describes the attributes of some modules, and with `is_deep` all that is inside those too.

    It looks closely only after a change, and keeps none of the objects alive.

    Attributes:
        unread: The id of each object that it could not look into, under that object's fact.
    """

    def __init__(self, path: str = "", *, is_deep: bool) -> None:
        self._path, self._is_deep = path, is_deep
        self._states: dict[Hashable, list[Hashable]] = {}  # the first few of each number and container
        self._take({})

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_route": [], "_simple": [], "_taken": []}  # not every class can be pickled

    def facts(self, modules: Table) -> Facts:
        """Takes the modules by path, the outermost first."""
        if self._glance(modules) != self._taken:
            self._take(modules)
        return self._facts

    def _glance(self, modules: Table) -> list[object]:
        """Names and types come first, so that a comparison reaches the values only if they are still simple."""
        tables = [modules]
        for parent, key, kind, read in self._route:
            tables.append(read(node) if type(node := tables[parent].get(key)) is kind else {})
        names, values = itertools.chain(*tables), itertools.chain(*map(dict.values, tables))
        return [*names, *map(type, values), *[tables[number].get(key) for number, key in self._simple]]

    def _take(self, modules: Table) -> None:
        """Reads the nearest objects first, and notes the way to each for `_glance`."""
        self._route: list[tuple[int, Hashable, type, Reader]] = []
        self._simple: list[tuple[int, Hashable]] = []
        self._facts: Facts = {}
        self.unread: dict[str, int] = {}
        waiting: list[tuple[int, Path, Any]] = [(0, (path,), module) for path, module in modules.items()]
        seen, room = set(map(id, modules.values())), _MOST_MEMBERS
        for parent, path, node in waiting:
            if (read := _reader_for(node, room)) is None:
                self.unread[self._facts[path]] = id(node)
                continue
            table = read(node).copy()  # another thread may write to it
            if is_module := issubclass(class_of(node), nn.Module):
                table = {name: v for name, v in table.items() if not (name in _SKIPPED or name.startswith("_tp_ckpt"))}
                table["training"] = node.training == waiting[0][2].training  # the block's own is in a call's form
            words = {key: self._word_for((*path, key), value) for key, value in table.items()}
            if not is_module and self._is_log(path, node, words):
                continue
            self._route.append((parent, path[-1], type(node), read))
            room -= len(table) if parent else 0
            for key, value in table.items():
                place, kind = (*path, key), type(value)
                self._facts[place] = f"={place} {words[key]}"
                if issubclass(kind, _SIMPLE):
                    self._simple.append((len(self._route), key))
                elif self._is_deep and not (value is None or id(value) in seen or _is_left_out(kind)):
                    seen.add(id(value))
                    waiting.append((len(self._route), place, value))
        self._taken = self._glance(modules)

    def _word_for(self, place: Any, value: Any) -> Hashable:
        """Describes a value. A number or a text that has changed often goes by an earlier value of its sort."""
        if not issubclass(kind := type(value), _SIMPLE):
            return "Tensor" if issubclass(kind, Tensor) else kind.__name__
        if kind is types.CodeType:
            return value.co_qualname, value.co_firstlineno, crc32(value.co_code + value.co_linetable)
        if _is_name(value):
            return str(value)
        if len(place) == 2 and is_position(place[1], value) and self._states.setdefault(place, [value]) == [value]:
            return "the block's number"
        if len(place) > 2 and kind is str and f".{self._path}.{place[0]}".rstrip(".").endswith(f".{value}"):
            return "the module's path"  # which an adapter may note
        states = self._states.setdefault((place, "values"), [])
        if value not in states:
            alike = [state for state in states if word_for(state) == word_for(value)]
            if len(alike) >= _MOST_STATES or (alike and len(states) > _MOST_STATES):
                return repr(alike[-1])
            states.append(value)
        return repr(value)

    def _is_log(self, path: Path, node: object, words: Table) -> bool:
        """Whether a container has had many different keys, or a sequence many different contents."""
        if not issubclass(type(node), (dict, set, frozenset, *_SEQUENCES)):
            return False
        states = self._states.setdefault((path, "contents"), [])
        state = tuple(words.values()) if isinstance(node, _SEQUENCES) else frozenset(words)
        if state not in states and len(states) <= _MOST_STATES:
            states.append(state)
        return len(states) > _MOST_STATES


def describe_arguments(args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[str, ...]:
    """Describes all that is inside a call's arguments. A cache is left out, since each block finds it fuller."""
    holder = nn.Module()
    vars(holder)["given"] = {key: unless_cache(value) for key, value in (*enumerate(args), *kwargs.items())}
    return tuple(Settings(is_deep=True).facts({"": holder}).values())


def _is_left_out(kind: type) -> bool:
    return issubclass(kind, Tensor) or home_of(kind).startswith(PACKAGE)


def _reader_for(node: Any, room: int) -> Reader | None:
    """Returns what lists an object's members, unless they are hidden, or more than `room`, or change at each call."""
    if issubclass(class_of(node), nn.Module):
        return _of_module
    if room <= 0 or type(node) in get_args(Generator) or (read := reader_for(node, room)) is None:
        return None
    return functools.partial(_by_names, read) if issubclass(type(node), (dict, set, frozenset)) else read


def _of_module(module: nn.Module) -> Table:
    """Shows the sizes as they are on one device, whichever way the block runs now."""
    return own | own[SWITCHED] if SWITCHED in (own := dict_of(module)) else own


def _by_names(read: Reader, node: object) -> Table:
    """Gives the members of a dict or a set keys that are the same on all ranks."""
    if {str, int}.issuperset(map(type, table := read(node))):
        return table
    return {repr(key) if issubclass(type(key), _SIMPLE) else n: table[key] for n, key in enumerate(table)}


def _is_name(value: object) -> bool:
    is_amount = isinstance(value, _AMOUNTS) and not isinstance(value, (bool, enum.Enum))
    return not is_amount or (isinstance(value, str) and value.isidentifier())


def word_for(value: Any) -> object:
    """Returns what a simple value may switch on: a name itself, a rate's size, and else whether it is set.

    The size counts since a branch that fades in is at first too faint to fail the check.
    """
    if _is_name(value):
        return value
    if isinstance(value, (float, np.floating)):
        return len([size for size in (0.0, 0.003, 0.03, 0.3) if value > size or value < -size])
    return 1 if value else 0


def is_position(name: str, value: object) -> bool:
    """Whether an attribute only says which block of a kind this is."""
    return type(value) is int and _POSITION.search(name) is not None


def numbers_in(module: nn.Module) -> dict[Attribute, int]:
    """Returns the attributes inside a block that say which of its kind it is, such as `layer_idx`."""
    found = ((path, *item) for path, inner in module.named_modules() for item in vars(inner).items())
    return {(path, name): value for path, name, value in found if is_position(name, value)}


class HiddenNumber:
    """Stands for one of those, and raises if code does more than pass it on."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the block uses its number")

    __eq__ = __hash__ = __bool__ = __repr__ = _refuse


def is_setting(fact: str) -> bool:
    return fact.startswith("=")
