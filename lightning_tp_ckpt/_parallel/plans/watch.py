"""Hooks a plan's blocks, so that each kind is checked at its first call, and returns whole tensors from then on.

A kind is checked again when it is called in another form: in training after an evaluation, with a cache, or with an
option such as `output_attentions`. A steady step only looks that form up.
"""

import enum
import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.hooks import run_first
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._parallel.choices import COLUMNS, MatchedPlan
from lightning_tp_ckpt._parallel.passes import Compared, Turn, is_in_forward_pass
from lightning_tp_ckpt._parallel.plans import outputs, tracing
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.calls import ModuleCall, called_modules, frames, owner_of_frame, pipeline_steps
from lightning_tp_ckpt._parallel.plans.changes.contents import BlockContents, hooked_by_library, library_records_heads
from lightning_tp_ckpt._parallel.plans.changes.settings import describe_arguments, numbers_in, word_for
from lightning_tp_ckpt._parallel.plans.changes.work import Work, uncounted
from lightning_tp_ckpt._parallel.plans.check import Finding, Outcome
from lightning_tp_ckpt._parallel.plans.kinds import KINDS, Kind, Variant, Verdict, likeness
from lightning_tp_ckpt._parallel.plans.outputs import Join
from lightning_tp_ckpt._parallel.styles.collectives import group_of
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords, style_of
from lightning_tp_ckpt._parallel.whole.meeting import meet_routinely
from lightning_tp_ckpt._sharding.dtensors import is_below_compiler

Form = tuple[bool, bool, Hashable, int]  # with gradients; in training; the arguments; the number of outputs
State = tuple[Kind, str | None, int | None]  # and why the block gathers for a hook; and its mode

_SWITCHES = (bool, float, str, enum.Enum)
_FIRST_SIZES = weakref.WeakKeyDictionary[nn.Module, dict[str, int]]()


def remember_sizes(model: nn.Module) -> None:
    """Notes the modules' integers before the user's code can divide a count of heads, which the reference needs."""
    for module in modules_in(model):
        if module._modules and (sizes := {name: n for name, n in vars(module).items() if type(n) is int}):
            _FIRST_SIZES.setdefault(module, sizes)


class Watcher:
    """The hooks of one block. They must be older than those of torch's styles, to see the call as it was made."""

    kind: Kind
    contents: BlockContents

    def __init__(self, block: Block) -> None:
        self.block, self.work = block, Work(block.path)
        self._unchecked: tuple[Form, Finding] | None = None
        block.module.register_forward_pre_hook(self._before, with_kwargs=True)
        self._is_running = self._is_alone = self._has_outside_calls = False
        self._turn = Turn()
        self._given: tuple[str, ...] | None = None  # its first arguments, if they set it apart from its kind
        columns = [member for member, style in block.styles.items() if style in (*COLUMNS, "ColwiseParallel")]
        for layer in columns:
            if layer is not block.module:
                layer.register_forward_pre_hook(self._before_layer)

    def start(self, kind: Kind) -> None:
        self.kind, module = kind, self.block.module
        kind.add(self.block)
        handle = module.register_forward_hook(self._after, with_kwargs=True)
        if module not in self.block.torch_hooks:
            run_first(handle)  # so that the user's hooks see whole outputs

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
        if not is_below_compiler():
            self._enter(args, kwargs)
        elif _has_library_hooks(self.kind.name) and self._is_behind_library():
            torch.compiler.disable(self._follow_library)()
        narrowing, _ = self._verdict(module, (args, kwargs))
        if not torch.compiler.is_compiling():
            self._is_running = torch._C._current_graph_task_id() < 0  # a recomputation may stop before `_after`
        return outputs.narrowed((args, kwargs), narrowing, self.kind.group) if narrowing else None

    def _enter(self, args: Arguments, kwargs: Keywords) -> None:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            raise ValueError(
                f"{self.block.path or 'the model'} is sharded, and cannot run inside torch.func's grad, vmap or jvp, "
                "or in forward mode. Use torch.autograd.grad and a loop, or leave that module out of the plan."
            )
        if is_in_forward_pass(args):
            given = if_whole((args, kwargs), [self])
            self._turn.enter(self.kind.group[0], given, (self.contents, self.work), training=self.block.module.training)
            self.follow_changes((args, kwargs))
            if self.kind.checks and len(self.block.members) > 1:
                self._count_work(args, kwargs)

    def _count_work(self, args: Arguments, kwargs: Keywords) -> None:
        """Starts to count this call's work. If the last one has done other work than expected, checks the block."""
        self.work.refresh(self.kind.group[0], self.kind.mesh)
        self.work.begin()
        if self.work.is_due and self.block.is_cut and torch.is_grad_enabled():
            self.work.is_due, self.work.is_checked = False, True
            form = True, self.block.module.training, _kinds_of(args, kwargs), 0
            found = _examine(self.kind, self.block, form, (args, kwargs), is_traced=False)
            if found.outcome in (Outcome.FAILED, Outcome.LEAVES):
                self.kind.conclude(self.block, form, replace(found, is_late=True))
            self._look_for_draws()

    def follow_changes(self, arguments: tuple[Arguments, Keywords] | None = None) -> None:
        """Sets the block up for its present hooks, modules and settings. All ranks call it before the block runs."""
        if self.kind.checks:  # else the user's hooks may complete the plan
            old = self._variant()
            self.contents.refresh(self.kind.group[0], self.kind.mesh)
            if self._given is None and arguments is not None:
                self._given = self.kind.unless_usual(describe_arguments(*arguments))
            self._is_alone |= self.kind.relatives.get(self._variant(), self.kind).uses_number
            if (new := self._variant()) != old:
                self.kind = self.kind.move(self.block, old, new)
                self._look_for_draws()
        self._follow_library()

    def _look_for_draws(self) -> None:
        """Has the next call's shards marked, since code that is new may draw random numbers."""
        for style in filter(None, map(style_of, self.block.members)):
            if style.marker is not None:
                style.marker.start_again()

    def _variant(self) -> Variant:
        modules, settings = self.contents.variant
        return modules, (*settings, *(self._given or ()), self.block.path * self._is_alone)

    def _is_behind_library(self) -> bool:
        return self.contents.hooked is None and library_records_heads() == (self.block.hooked is None)

    def _follow_library(self) -> None:
        self.gather_for(self.contents.hooked or (hooked_by_library(self.block) if library_records_heads() else None))

    def gather_for(self, hooked: str | None) -> None:
        self._join(self.kind, hooked)

    def state(self) -> State:
        """Returns what decides how the block runs, for `run_as`."""
        return self.kind, self.block.hooked, self.block.mode

    def run_as(self, state: State) -> None:
        kind, hooked, mode = state
        self._join(kind, hooked)
        if self._has_outside_calls and mode != self.block.mode:
            self.block.switch(mode)

    def _join(self, kind: Kind, hooked: str | None) -> None:
        if (kind, hooked) != (self.kind, self.block.hooked):
            self.kind.blocks.pop(self.block, None)
            self.kind, self.block.hooked = kind, hooked
            self.kind.add(self.block)

    def _before_layer(self, layer: nn.Module, args: Arguments) -> None:
        """Notices a layer that is called from outside the block's `forward`. The block gathers until its next call."""
        if torch.compiler.is_compiling():
            if not _is_called(self.kind.name):
                self._verdict(layer, None)
        elif torch._C._current_graph_task_id() >= 0:  # it is recomputed
            if self._has_outside_calls and not self._is_in_own_method():
                self.block.switch(None)
        elif not self._is_running:
            if not self.kind.is_called:
                self._verdict(layer, None)
            elif self.block.is_cut and self._is_from_outside():
                self._has_outside_calls = True
                self.block.switch(None)

    def _is_from_outside(self) -> bool:
        """Tells whether the caller must get whole values. Under the user's plan, a block's methods may want parts."""
        if self.block.is_proposed:
            return self.block.module not in set(called_modules())
        return self.kind.checks and self.kind.can_gather and not self._is_in_own_method()

    def _is_in_own_method(self) -> bool:
        return any(owner_of_frame(frame) is self.block.module for frame in frames())

    def _after(self, module: nn.Module, args: Arguments, kwargs: Keywords, output: object) -> object:
        if not torch.compiler.is_compiling():
            self._is_running = False
            self.work.end(self.kind.counts if self.block.is_cut else None)
            if self._unchecked is not None:
                self.kind.conclude(self.block, *self._unchecked)
                self._unchecked = None
        if isinstance(output, Tensor) or len(returned := tensors_of(output)) < 2:
            return None
        _, joins = self._verdict(module, (args, kwargs))
        if joins is not None and len(joins) != len(returned):  # a setting of the module has made it return more
            _, joins = self._verdict(module, (args, kwargs), returned)
        return outputs.joined(output, joins, self.kind.group) if joins and any(joins) else None

    def _verdict(self, module: nn.Module, arguments: Any, returned: Sequence[Tensor] = ()) -> tuple[Any, Any]:
        """Returns how to cut the call's arguments and how to join its outputs. It checks the block if it must."""
        kinds, count = None if arguments is None else _kinds_of(*arguments), len(returned)
        if torch.compiler.is_compiling():
            form = torch.is_grad_enabled(), module.training, kinds, count
            if _is_due(self.kind.name, form):
                tracing.note((arguments, _new(returned, arguments)))
                _check_while_tracing(self.kind.name, form)
            narrowing, joins = _as_constants(self.kind.name, form, self.block.hooked is not None)
            return _as_joins(narrowing), None if joins is None else _as_joins(joins)
        # The first pass of reentrant recomputation runs inside a function of autograd's, which turns both kinds off.
        trains = torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        form = trains, module.training, kinds, count
        if self.block.mode != self.kind.mode_of(self.block):  # it is a copy's, or has gathered for a while
            self.kind.add(self.block)
        if self.kind.reason is not None:
            return (), None
        if (verdict := self.kind.verdicts.get(form)) is None:
            verdict = self._check(form, arguments, returned)
        if verdict.error is not None:
            raise ValueError(verdict.error)
        return (verdict.narrowing, verdict.joins) if self.block.mode == self.kind.mode else ((), None)

    @torch.compiler.disable
    def _check(self, form: Form, arguments: Any, returned: Sequence[Tensor]) -> Verdict:
        kind, block = self.kind, self.block
        if torch._C._current_graph_task_id() >= 0:  # recomputed, with gradients that the first pass did not show
            same = [v for old, v in kind.verdicts.items() if _without_gradients(old) == _without_gradients(form)]
            return kind.verdicts.setdefault(form, same[-1]) if same else Verdict()
        kind.is_called |= arguments is not None
        is_unfilled = any("inference" in name for name in pipeline_steps())  # a stage learns its outputs' shapes
        if is_unfilled or any(t.is_meta or is_fake(t) for t in tensors_of(arguments)):
            return Verdict()
        kind.add(block)
        self.work.is_checked = True
        found = _examine(kind, block, form, arguments, is_traced=False)
        if found.outcome is Outcome.UNKNOWN and arguments is not None and not returned:
            self._unchecked = form, found  # it counts only if the call succeeds, since the batch may be at fault
            return Verdict()
        self._unchecked = None
        return kind.conclude(block, form, found, _new(returned, arguments))


def if_whole(arguments: object, watchers: Sequence[Watcher]) -> object:
    """Returns the arguments of a call around these blocks if all ranks must give the same, and else `None`."""
    return arguments if watchers and all(watcher.kind.takes_whole for watcher in watchers) else None


def _kinds_of(args: Arguments, kwargs: Keywords) -> Hashable:
    """Returns for each argument its key, its type, what it may switch on, and whether it needs a gradient.

    An integer is taken for a length or a position. Decoding must not be checked anew when that leaves zero.
    """
    return tuple(
        (key, "Tensor", False, value.requires_grad)
        if isinstance(value, Tensor)
        else (key, type(value).__name__, isinstance(value, _SWITCHES) and word_for(value), _needs_gradient(value))
        for key, value in (*enumerate(args), *kwargs.items())
    )


def _needs_gradient(values: object) -> bool:
    return isinstance(values, tuple) and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _new(returned: Sequence[Tensor], arguments: Any) -> list[Tensor | None]:
    return [None if any(tensor is given for given in tensors_of(arguments)) else tensor for tensor in returned]


def _without_gradients(form: Any) -> object:
    return [kind[:3] for kind in form[2] or ()], form[3]


def _examine(kind: Kind, block: Block, form: Form, arguments: Any, *, is_traced: bool) -> Finding:
    if not (kind.checks or kind.joins or form[3]):  # without the check, only outputs that may be cut are looked at
        return Finding(Outcome.UNKNOWN)
    what = f"the first call of {block.path or 'the model'} in this mode, with these flags and these frozen weights"
    meet_routinely(what, kind.group[0])
    call = None if arguments is None else ModuleCall(block.module, arguments)
    with uncounted():
        return kind.examine(block, call, with_gradients=form[0] and kind.checks, is_traced=is_traced)


# dynamo runs these while it traces, and puts only their results into the graph.


@torch.compiler.assume_constant_result
def _is_called(name: str) -> bool:
    return KINDS[name].is_called


@torch.compiler.assume_constant_result
def _has_library_hooks(name: str) -> bool:
    return any(map(hooked_by_library, itertools.islice(KINDS[name].blocks, 1)))


@torch.compiler.assume_constant_result
def _is_due(name: str, form: Form) -> bool:
    return KINDS[name].reason is None and form not in KINDS[name].verdicts


@torch.compiler.assume_constant_result
def _check_while_tracing(name: str, form: Form) -> bool:
    kind, (arguments, returned) = KINDS[name], tracing.take()
    kind.is_called |= arguments is not None
    block = next(iter(kind.blocks))
    with tracing.as_if_eager():
        kind.conclude(block, form, _examine(kind, block, form, arguments, is_traced=True), returned)
    return True


@torch.compiler.assume_constant_result
def _as_constants(name: str, form: Form, is_hooked: bool) -> Any:
    kind = KINDS[name]
    narrowing, joins, error = Verdict() if kind.reason or (is_hooked and kind.can_gather) else kind.verdicts[form]
    if error is not None:
        raise tracing.TracingError(error)
    return tuple(None if each is None else tuple(tuple(join or ()) for join in each) for each in (narrowing, joins))


def _as_joins(constants: Any) -> list[Join | None]:
    return [Join(*join) if join else None for join in constants]


def start_watching(plan: MatchedPlan, watchers: list[Watcher], *, checks: bool) -> None:
    """Sorts the blocks of a sharded model into kinds, and sets each to cut or to gather."""
    kinds: dict[Hashable, Kind] = {}
    joins: dict[Join, None] = {}
    models: dict[nn.Module, None] = {}
    for watcher in watchers:
        watcher.contents = BlockContents(watcher.block)
    if watchers:  # now, since a model that is compiled whole never compares them
        compared = [each for watcher in watchers for each in (watcher.contents, watcher.work)]
        Compared.refresh_all(compared, group_of(plan.mesh)[0], plan.mesh)
    for watcher in watchers:
        block, key = watcher.block, (likeness(watcher.block), watcher.contents.likeness())
        block.first_sizes = {m: _FIRST_SIZES[m] for m in modules_in(block.module) if m in _FIRST_SIZES}
        if key not in kinds:
            kinds[key] = Kind(block, plan.mesh, joins, checks=checks)
        watcher.start(kinds[key])
        for attribute, number in numbers_in(block.module).items():
            kinds[key].numbers.setdefault(attribute, set()).add(number)
        outer = block.module
        while block.module._modules and outer in plan.parents:
            if not any(map(str.isdigit, plan.paths[outer := plan.parents[outer]].split("."))):
                models[outer] = None
    for watcher in watchers:
        watcher.gather_for(watcher.contents.hooked)
    for model in models:
        if outputs.finish_joins not in model._forward_hooks.values():
            model.register_forward_hook(outputs.finish_joins)
