"""Notes the state of some objects, to show it to code that runs later and to undo what that code does."""

import collections
import contextlib
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast, get_args

from torch import Tensor, nn

from lightning_tp_ckpt._base.generators import Generator
from lightning_tp_ckpt._base.memory import is_parameter, version_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS, modules_in
from lightning_tp_ckpt._base.state import MOST_ITEMS, SCALARS, Table, set_state, state_of
from lightning_tp_ckpt._base.variables import variables_of

Maker = Callable[[], Any]
_Present = dict[int, tuple[Any, Table]]  # by id, an object and what it holds

_COPIED_ELEMENTS = 2**16  # a larger tensor is mostly a constant table
_BUILT_IN = (dict, list, set, tuple, collections.OrderedDict, types.SimpleNamespace)


def earlier_values(tensor: Tensor, most: int = _COPIED_ELEMENTS) -> Maker:
    """Returns what makes a tensor with this one's present values, for code that may write to it.

    A parameter stands for itself. One of over `most` elements is not copied now, so it may have other values by then.
    """
    if is_parameter(tensor) or nn.parameter.is_lazy(tensor) or tensor.requires_grad:
        kept = tensor if tensor.is_leaf else tensor.detach().requires_grad_()  # its graph would be kept alive
        return lambda: kept
    if tensor.numel() <= most:
        return tensor.clone().clone
    version = version_of(tensor)
    return lambda: tensor if version_of(tensor) == version else tensor.clone()


class _Id(int):
    """Stands for an object in a noted table."""

    __slots__ = ()


class EarlierState:
    """Notes all that is inside `roots`, the nearest first.

    It keeps no container or plain object alive, and rebuilds those that are gone when it is shown. A graph may hold
    this, and then an object that later takes that graph's output would never be freed.

    Args:
        read: Is `state_of`, or leaves out some attributes or objects.
        keep: Is given each tensor, and returns what makes the one to show in its place. With `None`, it is itself.
        most: Longer containers and arrays are left out. Below the roots' members, it reads ten times as many items.
            The items of a container of over `MOST_ITEMS` are noted, and not looked into.

    Attributes:
        held: By id, the objects that it cannot read or rebuild, and so keeps alive, such as modules and functions.
    """

    def __init__(
        self,
        roots: Sequence[object],
        read: Callable[[Any, int], Table | None] = state_of,
        keep: Callable[[Tensor], Maker] | None = earlier_values,
        most: int = 100_000,
    ) -> None:
        self.held: dict[int, object] = {}
        self._read, self._roots = read, dict(enumerate(roots))
        self._tables: dict[int, tuple[type, Table]] = {}
        self._references: dict[int, Maker] = {}
        self._makers: dict[int, Maker] = {}  # of tensors, and of empty containers with settings of their own
        self._empty: list[Any] = []  # torch's unused tables, of which each module has a dozen
        self._exempt: set[int] = set()
        places: list[tuple[Table, Any, Any, int]] = [(self._roots, *item, 0) for item in self._roots.items()]
        room = 10 * most
        for table, key, value, depth in places:
            if key in MODULE_FIELDS and type(value) in _BUILT_IN and not value:
                self._empty.append(value)
                continue
            if (number := id(value)) not in self._tables and number not in self._makers:
                if keep and issubclass(type(value), Tensor):
                    self._makers[number] = keep(value)
                elif (depth < 2 or room > 0) and (inner := read(value, most)) is not None:
                    self._note(value, inner)
                    room -= len(inner) * (depth >= 2)
                    items = inner.items() if len(inner) <= MOST_ITEMS else ()
                    places += [(inner, name, v, depth + 1) for name, v in items if type(v) not in SCALARS]
                else:
                    self.held[number] = value
                    continue
            table[key] = _Id(number)

    def _note(self, node: Any, table: Table) -> None:
        number, kind = id(node), cast(Any, type(node))
        self._tables[number] = kind, table
        if kind in (collections.defaultdict, collections.deque):
            (empty := node.copy()).clear()
            self._makers[number] = empty.copy
        elif not _can_rebuild(kind):
            self.held[number] = node
        if kind.__weakrefoffset__:
            self._references[number] = weakref.ref(node)

    @contextlib.contextmanager
    def revisited(self, at_hand: Sequence[object] = ()) -> Iterator[list[Any]]:
        """Shows the body the noted state, and yields the roots. Afterwards all is as it was before the body.

        Args:
            at_hand: The roots, if the caller still has them. Lists and dicts have no weak references, so one is
                refilled only if it is found below these or below a live object. Otherwise the body gets a copy.
        """
        present = self._present(at_hand)
        filled = [(table, state_of(table, sys.maxsize) or {}) for table in filter(None, self._empty)]
        try:
            yield self._put_back(present)
        finally:
            self._clear()
            for node, table in (*(pair for number, pair in present.items() if number not in self._exempt), *filled):
                _put(node, table, self._read(node, sys.maxsize) or {})

    def put_back(self) -> None:
        """Restores the noted state for good."""
        self._put_back(self._present(()))

    def exempt_changed(self, at_hand: Sequence[object]) -> None:
        """From now on leaves alone each object that has changed since it was noted, but for random generators."""
        for number, (node, now) in self._present(at_hand).items():
            if type(node) not in get_args(Generator) and not _is_as_noted(now, self._tables[number][1]):
                self._exempt.add(number)

    def _clear(self) -> None:
        for table in filter(None, self._empty):
            table.clear()

    def _put_back(self, present: _Present) -> list[Any]:
        self._clear()
        show = functools.partial(self._show, present, {})
        for number, (kind, noted) in reversed(self._tables.items()):
            if not (issubclass(kind, tuple) or (number in self._exempt and number in present)):
                _put(show(number), _filled(noted, show), present[number][1] if number in present else {})
        return list(_filled(self._roots, show).values())

    def _present(self, at_hand: Sequence[object]) -> _Present:
        """Finds the noted objects that are still there, with what they hold now."""
        alive, present = self.held | {id(node): node for node in at_hand}, {}
        for number, (kind, _) in self._tables.items():
            node = self._references[number]() if number in self._references else alive.get(number)
            if type(node) is kind:
                present[number] = node, (now := self._read(node, sys.maxsize) or {})
                alive.update(zip(map(id, now.values()), now.values(), strict=True))
        return present

    def _show(self, present: _Present, shown: dict[int, Any], number: int) -> Any:
        """Returns the object that takes a noted one's place. One that is rebuilt is empty at first, unless a tuple."""
        if number in shown:
            return shown[number]
        kind, noted = self._tables.get(number, (object, {}))
        node, now = present.get(number, (None, {}))
        if issubclass(kind, tuple) and number not in self.held:
            table = _filled(noted, functools.partial(self._show, present, shown))
            node = node if node is not None and _is_same(table, now) else tuple.__new__(kind, table.values())
        elif node is None:
            node = self._makers[number]() if number in self._makers else kind.__new__(kind)  # type: ignore[call-overload]
        return shown.setdefault(number, node)


def undoing(
    module: nn.Module, arguments: object = None, method: object = None, keep: Callable[[Tensor], Maker] = earlier_values
) -> contextlib.AbstractContextManager[object]:
    """Undoes what the body does to a module, to a call's arguments, and to the variables that its code names."""
    roots = [arguments, *modules_in(module), *variables_of(module, method).values()]
    return EarlierState(roots, keep=keep).revisited(roots)


def _filled(noted: Table, show: Callable[[int], object]) -> Table:
    return {key: show(value) if type(value) is _Id else value for key, value in noted.items()} if noted else noted


def _is_as_noted(now: Table, noted: Table) -> bool:
    def is_same(value: object, old: object) -> bool:
        return id(value) == old if type(old) is _Id else value is old or (type(value) is bytes and value == old)

    return len(now) == len(noted) and all(map(is_same, now.values(), noted.values()))


def _put(node: object, table: Table, now: Table) -> None:
    if (table or now) and not _is_same(table, now):
        set_state(node, table, now)


def _is_same(table: Table, other: Table) -> bool:
    has_same_values = len(table) == len(other) and all(map(operator.is_, table.values(), other.values()))
    return has_same_values and all(map(operator.eq, map(hash, table), map(hash, other)))  # a key may be a tensor


@functools.lru_cache(1024)
def _can_rebuild(kind: type) -> bool:
    """Whether an object is no more than its table."""
    if kind in _BUILT_IN or (issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__):
        return True
    is_python = hasattr(kind, "__weakref__") or hasattr(kind, "__slots__")
    is_plain = kind.__new__ in (object.__new__, dict.__new__, list.__new__) and not hasattr(kind, "__del__")
    return is_python and is_plain and not issubclass(kind, nn.Module)
