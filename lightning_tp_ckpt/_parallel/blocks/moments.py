"""Notes what a block finds when it is called, so that a second run finds the same and leaves no trace."""

import contextlib
import functools
import itertools
import operator
import random
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_tp_ckpt._base.earlier_state import EarlierState, Maker, earlier_values
from lightning_tp_ckpt._base.names import MODULE_FIELDS, modules_in
from lightning_tp_ckpt._base.state import (
    CONTAINERS,
    MOST_ITEMS,
    SCALARS,
    Table,
    Variable,
    is_shared_with_threads,
    state_of,
)
from lightning_tp_ckpt._base.trees import class_of
from lightning_tp_ckpt._parallel.holders import is_under_fsdp
from lightning_tp_ckpt._parallel.plans.block import SWITCHED

_COPIED_ELEMENTS = 256  # of a tensor outside the modules. In a cache, each block finds the larger ones of all layers
_KEPT_STEPS = 2  # of any optimizer
_GLOBAL_HOOKS = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_forward_")]
_FORWARD_HOOKS = frozenset(name for name in MODULE_FIELDS if name.startswith("_forward_"))
_HOOK_TABLES = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")
_UNREAD = MODULE_FIELDS - _FORWARD_HOOKS - {"training", "_parameters", "_buffers", "_modules"}
_TAKEN_WHOLE = (Variable, *CONTAINERS)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")  # as `sdpa_kernel` sets them, for a CPU too

_MOMENTS: "weakref.WeakSet[Moment]" = weakref.WeakSet()  # of the forward passes whose backward pass is yet to come


def note_step() -> None:
    """Is called before each step of an optimizer."""
    for moment in list(_MOMENTS):
        moment.note_step()


class Moment:
    """What a block may read besides torch's global generators: its arguments, its modules' state, and the process's.

    Of a module outside the block that it holds, only that module's own state counts. What a hook holds does not count,
    so that a profiler's hook keeps what it has seen of both runs.

    Args:
        variables: Those that its code names. See `note_end`.
        inputs: Tensors among the arguments that are not noted, since autograd holds them and may move them elsewhere.
    """

    def __init__(
        self, block: nn.Module, variables: list[Variable], arguments: object, inputs: Sequence[Tensor]
    ) -> None:
        modules = modules_in(block)
        whole = [value for module in modules for value in vars(module).get(SWITCHED, {}).values()]  # such as a config
        self._roots, self._process, self._steps = [*modules, *_GLOBAL_HOOKS], _Process.now(), 0
        tables = itertools.chain(_GLOBAL_HOOKS, *(_HOOK_TABLES(vars(module)) for module in modules))
        hooks = {id(hook) for table in filter(None, tables) for hook in table.values()}
        self._read = functools.partial(_state_of, block, set(map(id, modules)), hooks)
        self._trainable = [(p, p.requires_grad) for m in modules for p in m._parameters.values() if p is not None]
        self._unfilled = [m._buffers for m in modules if isinstance(m, LazyModuleMixin)]  # until the first run
        self._roots += [value for value in whole if type(value) not in SCALARS]
        self._state: EarlierState | None = EarlierState(self._roots, self._read, most=MOST_ITEMS)
        self._variables, self._outer = variables, EarlierState(variables, self._read, _small_copy, MOST_ITEMS)
        given, numbers = list[Tensor](), {id(tensor): number for number, tensor in enumerate(inputs)}

        def keep(tensor: Tensor) -> Maker:
            number = numbers.get(id(tensor))
            return _small_copy(tensor) if number is None else lambda: given[number]

        self._given, self._arguments = given, EarlierState([arguments], self._read, keep)
        _MOMENTS.add(self)

    def note_end(self) -> None:
        """Is called after the first run. The variables that it has written to are logs, which see both runs."""
        self._outer.exempt_changed(self._variables)

    def note_step(self) -> None:
        """Lets go, in time, of hooks and other objects that the modules no longer have and that cannot be rebuilt.

        A hook that has collected outputs holds the graph that holds this, and only a backward pass would free them.
        """
        self._steps += 1
        if self._steps >= _KEPT_STEPS and self._state is not None:
            now = EarlierState([self._roots[0], *_GLOBAL_HOOKS], keep=None).held
            gone = (type(node) for number, node in self._state.held.items() if number not in now)
            if any(kind.__dictoffset__ or "__call__" in vars(kind) for kind in gone):
                self._state = None

    @contextlib.contextmanager
    def revisited(self, inputs: Sequence[Tensor]) -> Iterator[Any]:
        """Shows the body that state, and undoes what it does to it: BatchNorm must count a batch once.

        It yields the arguments, with these `inputs` in them.
        """
        if self._state is None:
            raise RuntimeError(
                f"a block cannot be recomputed: its hooks or objects have changed, and {_KEPT_STEPS} optimizer steps "
                "have passed, since its forward pass. Run the backward pass sooner, or do not recompute."
            )
        with self._outer.revisited(self._variables), self._state.revisited(self._roots), contextlib.ExitStack() as undo:
            if self._unfilled:
                undo.enter_context(EarlierState(self._unfilled).revisited(self._unfilled))
            self._given[:] = map(_apart, inputs)
            undo.callback(self._given.clear)
            undo.callback(_Process.now().restore)
            self._process.restore()
            for parameter, was_trainable in self._trainable:
                if parameter.requires_grad != was_trainable:
                    undo.callback(setattr, parameter, "requires_grad", not was_trainable)
                    parameter.requires_grad = was_trainable
            yield undo.enter_context(self._arguments.revisited())[0]


def _small_copy(tensor: Tensor) -> Maker:
    return earlier_values(tensor, _COPIED_ELEMENTS)


def _apart(tensor: Tensor) -> Tensor:
    """Detaches an input, or a hook that the block registers on it would see the gradient twice."""
    is_bare = type(tensor) is Tensor and not vars(tensor)
    return tensor.detach().requires_grad_() if is_bare and tensor.requires_grad else tensor


def _state_of(block: nn.Module, inside: set[int], hooks: set[int], node: Any, most: int) -> Table | None:
    """Leaves out what a second run does not read, and what FSDP2, a plan's check or another thread may set."""
    if id(node) in hooks:
        return None
    if not (table := state_of(node, most)) or issubclass(kind := class_of(node), _TAKEN_WHOLE):
        return table
    if not issubclass(kind, nn.Module):
        is_shared = is_shared_with_threads(table)
        return {name: value for name, value in table.items() if str(name)[:1] != "_"} if is_shared else table
    if issubclass(kind, LazyModuleMixin):
        return None
    unread = [*_UNREAD, *table.get(SWITCHED, ()), *["_parameters"] * is_under_fsdp(node)]
    unread += _FORWARD_HOOKS if node is block else () if id(node) in inside else ["_modules"]
    for name in [*unread, *[name for name in table if "_tp_ckpt" in name]]:
        table.pop(name, None)
    return table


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
