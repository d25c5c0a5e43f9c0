"""Notes what a block finds when it is called, so that a second run finds the same and leaves no trace."""

import contextlib
import copy
import functools
import itertools
import operator
import random
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_tp_ckpt._base.memory import is_parameter, version_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS, modules_in
from lightning_tp_ckpt._base.trees import Contents, refill, walk
from lightning_tp_ckpt._parallel.holders import is_under_fsdp
from lightning_tp_ckpt._parallel.plans.block import SWITCHED
from lightning_tp_ckpt._parallel.plans.sandbox import has_state, state_of, tables_of

_COPIED_ELEMENTS = 2**16  # a larger tensor is mostly a constant table
_COPIED_ITEMS = 1000  # a longer list is mostly a log
_KEPT_STEPS = 2  # of any optimizer
_DEPTH = 6  # of the containers and objects among a block's arguments
_NESTING = 4  # of the containers among a module's attributes
_CONTAINERS = frozenset({list, dict, OrderedDict, defaultdict, set, deque})
_HOOKS = operator.itemgetter(*(name for name in MODULE_FIELDS if name.startswith("_forward_")))
_GLOBAL_HOOKS = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_forward_")]
_TORCHS_OWN = MODULE_FIELDS - {"training"}
_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")  # as `sdpa_kernel` sets them, for a CPU too
_SCALARS = frozenset({bool, int, float, str, type(None)})

_MOMENTS: "weakref.WeakSet[Moment]" = weakref.WeakSet()  # of the forward passes whose backward pass is yet to come


def note_step() -> None:
    """Is called before each step of an optimizer."""
    for moment in list(_MOMENTS):
        moment.note_step()


def copied(value: Any, swaps: Mapping[int, object] = {}, *, clone: bool = False, depth: int = _DEPTH) -> Any:
    """Copies containers and objects, such as a cache of keys and values, but not their tensors unless `clone`."""
    if id(value) in swaps:
        return swaps[id(value)]
    if isinstance(value, Tensor):
        return value.clone() if clone else value
    if not depth or callable(value) or type(value).__reduce_ex__ is not object.__reduce_ex__:
        return value
    inner = functools.partial(copied, swaps=swaps, clone=clone, depth=depth - 1)
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(map(inner, value))
    if not (isinstance(value, list | dict) or (hasattr(value, "__dict__") and type(value).__module__ != "builtins")):
        return value
    result = copy.copy(value)
    if isinstance(value, list):
        result[:] = map(inner, value)
    for table in (result if isinstance(value, dict) else {}, getattr(result, "__dict__", {})):
        for key, member in list(table.items()):
            table[key] = inner(member)
    return result


class Moment:
    """What a block may read besides its arguments and torch's generators: its modules' state, and the process's.

    A module's state is its attributes, buffers, parameters, submodules and forward hooks, with the contents of plain
    containers, and the attributes of the objects that it holds, such as a config. Of public objects that lie deeper,
    the members are noted, but not the values of tensors.
    """

    def __init__(self, block: nn.Module) -> None:
        self._process = _Process.now()
        self._notes: dict[int, _Tensor | _Container] = {}  # by id, so that what two modules share stays one thing
        modules = [module for module in modules_in(block) if not isinstance(module, LazyModuleMixin)]
        present = [(module, _attributes_of(module)) for module in modules]
        self._attributes = self._note_attributes(present)
        held = {id(v): v for _, noted in self._attributes for v in noted.values() if type(v) not in _SCALARS}
        held = {key: v for key, v in held.items() if not callable(v) and has_state(v) and not isinstance(v, dict)}
        self._attributes += self._note_attributes((v, _attributes_of(v)) for v in held.values())
        own = [v for _, attributes in present for v in attributes.values() if type(v) not in _SCALARS]
        deeper = (node for _, node in walk(own, object, _public_members, max_depth=_NESTING) if id(node) not in held)
        tables = tables_of([node for node in deeper if not isinstance(node, nn.Module)])
        self._deeper = Contents(t for t in tables if id(t) not in self._notes and len(t) <= _COPIED_ITEMS)
        inner = (table for module in modules if module is not block for table in _HOOKS(vars(module)))
        tables = [*_GLOBAL_HOOKS, *inner, *(module._modules for module in modules)]
        tables += [m._parameters for m in modules if not is_under_fsdp(m)]  # FSDP2 fills that table for each run
        self._tables = [(table, table.copy() if table else {}) for table in tables if isinstance(table, dict)]
        self._buffers = [(m._buffers, self._note_all(m._buffers.items())) for m in modules if len(m._buffers)]
        self._trainable = [(p, p.requires_grad) for m in modules for p in m._parameters.values() if p is not None]
        self._steps, self._has_expired = 0, False
        _MOMENTS.add(self)

    def note_step(self) -> None:
        """Lets go, in time, of hooks and objects that the modules no longer have.

        A hook that has collected outputs holds the graph that holds this, and only a backward pass would free them.
        """
        self._steps += 1
        if self._steps < _KEPT_STEPS:
            return
        held = ((vars(module).get(name), note) for module, noted in self._attributes for name, note in noted.items())
        gone = (note for now, note in held if now is not note and not issubclass(type(note), Tensor))
        if self._changed_tables() or self._deeper.has_changed() or any(type(note).__dictoffset__ for note in gone):
            self._has_expired, self._tables, self._attributes, self._notes = True, [], [], {}
            self._deeper = Contents()

    def _changed_tables(self) -> list[tuple[Any, Mapping[Any, object]]]:
        return [(table, old) for table, old in self._tables if (table or old) and not _is_same(table, old)]

    def _note_attributes(self, owners: Iterable[tuple[Any, dict[str, Any]]]) -> list[tuple[Any, dict[str, Any]]]:
        return [(owner, self._note_all(attributes.items())) for owner, attributes in owners]

    def _note_all(self, items: Iterable[tuple[Any, Any]], depth: int = _NESTING) -> dict[Any, Any]:
        return {key: value if type(value) in _SCALARS else self._note(value, depth) for key, value in items}

    def _note(self, value: Any, depth: int) -> Any:
        if id(value) in self._notes:
            return self._notes[id(value)]
        if type(value) in _CONTAINERS and depth and len(value) <= _COPIED_ITEMS:
            items = self._note_all(value.items() if isinstance(value, dict) else enumerate(value), depth - 1)
            (empty := value.copy()).clear()
            return self._notes.setdefault(id(value), _Container(id(value), empty, items))
        if not issubclass(type(value), Tensor) or is_parameter(value):  # `isinstance` fails on a dead proxy
            return value
        if value.requires_grad:  # the second run needs no graph, and this record would keep that alive
            return value if value.is_leaf else value.detach().requires_grad_()
        kept = value.clone() if value.numel() <= _COPIED_ELEMENTS else value
        return self._notes.setdefault(id(value), _Tensor(kept, version_of(kept)))

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Shows the body that state, and undoes what it does to it: BatchNorm must count a batch once."""
        if self._has_expired:
            raise RuntimeError(
                f"a block cannot be recomputed: its hooks or objects have changed, and {_KEPT_STEPS} optimizer steps "
                "have passed, since its forward pass. Run the backward pass sooner, or do not recompute."
            )
        present = [(module, noted, _attributes_of(module)) for module, noted in self._attributes]
        containers = {id(each): each for *_, now in present for each in _containers_in(now.values(), _NESTING)}
        changed = self._changed_tables()
        shown: dict[int, Any] = {}

        def show(note: Any) -> Any:
            if type(note) not in (_Tensor, _Container):
                return note
            if id(note) not in shown:
                shown[id(note)] = note.restored() if type(note) is _Tensor else note.refilled(containers, show)
            return shown[id(note)]

        with contextlib.ExitStack() as undo:
            undo.callback(shown.clear)  # `show` refers to itself, and so outlives this call
            undo.callback(Contents([*containers.values(), *(table for table, _ in changed)]).put_back)
            undo.callback(_Process.now().restore)
            self._process.restore()
            undo.callback(self._deeper.now().put_back)
            self._deeper.put_back()
            for table, old in changed:
                refill(table, [*itertools.chain(*old.items())])
            for module, noted, now in present:
                undo.callback(_set_attributes, module, now)
                _set_attributes(module, {name: show(note) for name, note in noted.items()})
            for table, noted in self._buffers:  # one by one, which a scripted module's table takes too
                for name in (name for name in noted if name in table):
                    undo.callback(table.__setitem__, name, table[name])
                    table[name] = show(noted[name])
            for parameter, was_trainable in self._trainable:
                if parameter.requires_grad != was_trainable:
                    undo.callback(setattr, parameter, "requires_grad", not was_trainable)
                    parameter.requires_grad = was_trainable
            yield


class _Tensor(NamedTuple):
    """A tensor's earlier values: a copy if it is small, and else the tensor itself."""

    kept: Tensor
    version: int

    def restored(self) -> Tensor:
        is_constant = self.kept.numel() > _COPIED_ELEMENTS and version_of(self.kept) == self.version
        return self.kept if is_constant else self.kept.clone()


class _Container(NamedTuple):
    """A container's earlier contents. It is not held, since the block's outputs may go into it, and hold this."""

    key: int
    empty: Any
    items: dict[Any, Any]

    def refilled(self, containers: Mapping[int, Any], show: Callable[[Any], Any]) -> Any:
        """Fills the container itself if a module still has it, since other code may reach it in other ways."""
        target = containers.get(self.key)
        target = target if type(target) is type(self.empty) else self.empty.copy()
        items = {key: show(note) for key, note in self.items.items()}
        refill(target, [*itertools.chain(*items.items())] if isinstance(target, dict) else [*items.values()])
        return target


def _public_members(node: object) -> list[tuple[Any, object]]:
    """Leaves out private ones, among which a library's object may have what its threads are working on."""
    members = () if isinstance(node, nn.Module) else state_of(node)
    return [(key, v) for key, v in members if type(v) not in _SCALARS and not (type(key) is str and key[:1] == "_")]


def _attributes_of(module: object) -> dict[str, Any]:
    """Leaves out ours, and the sizes that a plan's check may set within the first run."""
    own = vars(module)
    names = own.keys() - _TORCHS_OWN - own.get(SWITCHED, {}).keys()
    return {name: own[name] for name in names if not name.startswith("_tp_ckpt")}


def _is_same(table: Mapping[Any, object], other: Mapping[Any, object]) -> bool:
    return list(table) == list(other) and all(map(operator.is_, table.values(), other.values()))


def _set_attributes(module: nn.Module, values: Mapping[str, Any]) -> None:
    own = vars(module)
    for name in _attributes_of(module).keys() - values.keys():
        del own[name]
    own.update({name: values[name] for name in values.keys() - own.get(SWITCHED, {}).keys()})


def _containers_in(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        if type(value) in _CONTAINERS and depth and len(value) <= _COPIED_ITEMS:
            yield value
            yield from _containers_in(value.values() if isinstance(value, dict) else value, depth - 1)


class _Process(NamedTuple):
    """What a block reads of the process, but for what torch's `checkpoint` repeats: its generators, and autocast."""

    python: Any
    numpy: Any
    attention_kernels: list[bool]

    @staticmethod
    def now() -> "_Process":
        kernels = [getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")() for kernel in _ATTENTION_KERNELS]
        return _Process(random.getstate(), np.random.get_state(), kernels)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for kernel, is_enabled in zip(_ATTENTION_KERNELS, self.attention_kernels, strict=True):
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_enabled)
