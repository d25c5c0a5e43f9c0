"""Decides what becomes of a kind of block: it is cut, it gathers, or the plan is refused."""

import copy
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import modules_in, named_parameters, pattern_of, prefixed_modules, unwrapped
from lightning_tp_ckpt._parallel.choices import GATHERED_COLUMNS, ROWS, SPLIT_ROWS
from lightning_tp_ckpt._parallel.plans import remedies
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.calls import ModuleCall, calls_around, pipeline_steps
from lightning_tp_ckpt._parallel.plans.changes.settings import Numbers
from lightning_tp_ckpt._parallel.plans.changes.work import Counts
from lightning_tp_ckpt._parallel.plans.check import Finding, Outcome, compare, compare_inputs
from lightning_tp_ckpt._parallel.plans.outputs import Join
from lightning_tp_ckpt._parallel.plans.trial import GRADIENT, INPUT_GRADIENT
from lightning_tp_ckpt._parallel.styles.collectives import group_of
from lightning_tp_ckpt._parallel.styles.local_style import style_of

_CLOSED = (GATHERED_COLUMNS, SPLIT_ROWS, "embedding_rowwise", "embedding_colwise")
_NUMBERS = itertools.count()

Variant = tuple[tuple[str, ...], tuple[str, ...]]  # a block's modules and its settings, in words

KINDS = weakref.WeakValueDictionary[str, "Kind"]()  # by name


class Verdict(NamedTuple):
    """How to make one form of call: which arguments to cut, and how to join the outputs, if their number is known."""

    narrowing: tuple[Join | None, ...] = ()
    joins: tuple[Join | None, ...] | None = None
    error: str | None = None


def likeness(block: Block) -> tuple[object, ...]:
    """Returns what is equal for blocks that compute alike, besides their settings: classes, styles and shapes."""

    def shapes(module: nn.Module) -> Hashable:
        return tuple(
            (name, p.shape, p.dtype, (p.placements, p.device_mesh) if isinstance(p, DTensor) else None)
            for name, p in module._parameters.items()
            if p is not None and not nn.parameter.is_lazy(p)
        )

    parts = tuple(
        (prefix, type(module), block.styles.get(module), shapes(module))
        for prefix, module in prefixed_modules(block.module)
    )
    place = None if block.is_proposed else pattern_of(block.path)  # the user's may depend on what is around it
    sizes = tuple(tuple(name for _, name, _ in sizes) for sizes in block.sizes)
    return place, block.reason, sizes, parts


def blocks_of(model: nn.Module) -> list[Block]:
    """Returns the blocks in a sharded model, outer ones first."""
    return [watcher.block for watcher in watchers_in(model)]


def watchers_in(model: nn.Module) -> list[Any]:
    """Returns the `Watcher` of each block. A plan's check hides them while it runs."""
    owners = (getattr(hook, "__self__", None) for m in modules_in(model) for hook in m._forward_hooks.values())
    return [owner for owner in owners if isinstance(getattr(owner, "kind", None), Kind)]


class Kind:
    """Blocks that compute alike, of which one is checked for all. Copies of a model share it.

    Attributes:
        verdicts: By the form of a call, which says whether it trains and what kinds of arguments it has.
        joins: Those of all kinds in the model.
        is_called: Whether a block's own module has been called, and not only its layers.
        can_gather: Whether `Block.switch` alone makes one of the blocks compute as on one device.
        takes_whole: Whether it is known that all ranks must give a block the same input.
        numbers: The values that attributes such as `layer_idx` have in its blocks.
        uses_number: Whether those decide which code runs, so that each block must move to a kind of its own.
        counts: How much work its calls have done.
        relatives: The kinds between which blocks have moved when their modules or settings changed.
    """

    def __init__(self, first: Block, mesh: DeviceMesh, joins: dict[Join, None], *, checks: bool) -> None:
        self.mesh, self.group, self.joins, self.checks = mesh, group_of(mesh), joins, checks
        self.reason = first.reason
        # What "auto" has proposed gathers until it has passed, so a block that is never checked is right.
        self.mode = None if self.reason or (first.is_proposed and checks) else 0
        self.is_called = self._has_passed = self._has_warned = self._has_named_hook = False
        self.can_gather, self.takes_whole = first.is_proposed and not checks, first.is_proposed
        self._passed_within: set[bool] = set()  # as a part of a larger call, with or without gradients
        self.relatives: dict[Variant, Kind] = {}
        self.numbers: Numbers = {}
        self.counts: Counts = {}
        self._usual: tuple[str, ...] | None = None
        self.uses_number = False
        self.begin()

    def begin(self) -> None:
        """Gives it a name, and no blocks or verdicts yet."""
        self.blocks = weakref.WeakKeyDictionary[Block, None]()
        self.verdicts: dict[Hashable, Verdict] = {}
        self._passed_within = set(self._passed_within)
        self.name = f"kind {next(_NUMBERS)}"
        KINDS[self.name] = self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        vars(kind := object.__new__(type(self))).update(vars(self))
        return kind

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded module cannot be pickled. Write its weights with save_checkpoint, on all ranks.")

    def add(self, block: Block) -> None:
        self.blocks[block], block.reason = None, self.reason
        block.switch(self.mode_of(block))
        if block.mode != self.mode and not self._has_named_hook and dist.get_rank() == 0:
            self._has_named_hook = True
            log.info(remedies.gathering_line(block, block.hooked))

    def move(self, block: Block, old: Variant, new: Variant) -> "Kind":
        """Gives a block that was `old` to the kind of those that are `new`, and returns that.

        A new kind goes on as the first one with those modules does, but checks each form of call again.
        """
        self.blocks.pop(block, None)
        self.relatives.setdefault(old, self)
        if new not in self.relatives:
            first = next((kind for (modules, _), kind in self.relatives.items() if modules == new[0]), None)
            kind = copy.copy(first) if first else Kind(block, self.mesh, self.joins, checks=self.checks)
            kind.begin()
            self.relatives[new], kind.relatives, kind.numbers = kind, self.relatives, self.numbers
        self.relatives[new].add(block)
        return self.relatives[new]

    def unless_usual(self, arguments: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the description of a block's first arguments, or nothing if the first block's were the same."""
        self._usual = arguments if self._usual is None else self._usual
        return () if arguments == self._usual else ("given", *arguments)

    def mode_of(self, block: Block) -> int | None:
        return None if block.hooked is not None and self.can_gather else self.mode

    def examine(
        self, block: Block, call: ModuleCall | None, *, with_gradients: bool, is_traced: bool = False
    ) -> Finding:
        """Checks one block. `call` is `None` if its layers are called from outside its `forward`."""
        if call is None:
            own = Finding(Outcome.UNKNOWN, "its layers are not called from its forward")
        elif self._is_right_by_itself(block):
            own = compare_inputs(call, self.mesh)
        else:
            trained = self._trained(block) if with_gradients else None
            inner, numbers = blocks_of(block.module), self.numbers if self.checks and not self.uses_number else None
            own = compare(call, self.mesh, inner, [block], trained=trained, joins=self.joins, numbers=numbers)
            self.uses_number |= own.uses_number
        self.takes_whole |= own.outcome is Outcome.PASSED and not _takes_parts(block)
        if own.outcome is Outcome.PASSED or not self.checks:
            return own
        if with_gradients in self._passed_within and not block.is_proposed:
            return Finding(Outcome.PASSED)
        is_unclear = own.outcome in (Outcome.UNKNOWN, Outcome.GIVEN_PARTS)
        if is_unclear and self._has_passed and not (with_gradients and self._passed_within == {False}):
            return Finding(Outcome.UNKNOWN)
        if block.is_proposed:
            return self._examine_with_others(block, own, with_gradients=with_gradients) if is_unclear else own
        only_gradients = bool(own.wrong) and own.wrong[0][0] in (GRADIENT, INPUT_GRADIENT)
        is_apart = not (_takes_parts(block) or _users_blocks(block.module)[1:])
        if own.outcome is Outcome.FAILED and is_apart and not only_gradients:
            return own
        return self._examine_around(block, own, with_gradients=with_gradients, is_traced=is_traced)

    def _examine_with_others(self, block: Block, own: Finding, *, with_gradients: bool) -> Finding:
        """A proposed block may be given what another has cut, as when layers share their keys and values."""
        for call in [] if own.run.is_unrepeatable else calls_around(block.module):
            blocks = blocks_of(call.module)
            if call.method is None and any(other.is_cut and len(other.members) > 1 for other in blocks):
                subjects = [block, *(other for other in blocks if other.reason is None and other is not block)]
                found = compare(call, self.mesh, blocks, subjects, trained=() if with_gradients else None)
                if found.outcome is Outcome.PASSED and found.run.ran.intersection(block.members):
                    self._passed_within.add(with_gradients)
                    return Finding(Outcome.PASSED)
        if own.outcome is Outcome.GIVEN_PARTS and own.wrong[0][1]:
            return Finding(Outcome.UNKNOWN, "the ranks give it different inputs")
        return own

    def _examine_around(self, block: Block, own: Finding, *, with_gradients: bool, is_traced: bool) -> Finding:
        """A block of the user's may hand parts to another, so the calls around it have the last word."""
        findings, subjects = [own], [block]
        for call in calls_around(block.module):
            subjects, trained = _users_blocks(call.module), () if with_gradients else None
            if call.method is None and call.module is block.module and len(subjects) == 1:
                continue
            found = compare(call, self.mesh, blocks_of(call.module), subjects, trained=trained)
            if found.outcome is Outcome.PASSED and any(found.run.joins):
                found.outcome = Outcome.LEAVES
            if found.outcome is not Outcome.PASSED:
                found.within = next(path for path, inner in prefixed_modules(call.module) if inner is block.module)
                findings.append(found)
            elif found.run.ran.intersection(block.members) and (found.run.joins or not self.is_called):
                for watcher in watchers_in(call.module):
                    if not watcher.block.is_proposed and found.run.ran.intersection(watcher.block.members):
                        watcher.kind._passed_within.add(with_gradients)
                return Finding(Outcome.PASSED)
        last = findings[-1]
        if is_traced and last is own and (_takes_parts(block) or own.outcome is Outcome.LEAVES):
            return Finding(Outcome.UNKNOWN, "it is a part of a compiled function")
        if failed := [found for found in findings if found.outcome is Outcome.FAILED]:
            is_own = own.outcome is Outcome.FAILED or (own.outcome is Outcome.LEAVES and not block.torch_hooks)
            return own if is_own else failed[-1]
        if last.outcome is Outcome.GIVEN_PARTS and (last.wrong[0][1] or any(map(_takes_parts, subjects))):
            return Finding(Outcome.UNKNOWN, "the ranks give it different inputs")
        return last

    def conclude(self, block: Block, form: Hashable, found: Finding, outputs: Sequence[Tensor | None] = ()) -> Verdict:
        """Acts on a finding, for all blocks of the kind, and notes it for calls of that form.

        Args:
            outputs: What the call has returned, if it has been made. `None` stands for a tensor that it was given.
        """
        verdict = Verdict()
        if found.outcome is Outcome.PASSED:
            is_by_itself = bool(found.run.ran) and not (_takes_parts(block) or any(found.narrowing))
            self.can_gather |= is_by_itself and (block.is_proposed or not block.divided_sizes(self.mesh.size()))
            joins = tuple(found.run.joins) or (self._likely_joins(outputs) if block.is_proposed else None)
            verdict = Verdict(found.narrowing if any(found.narrowing) else (), joins)
            self.joins.update(dict.fromkeys(filter(None, found.run.joins)))
            self._has_passed = True
            self._switch(found.mode)
        elif not self.checks or (self._has_passed and found.outcome in (Outcome.UNKNOWN, Outcome.GIVEN_PARTS)):
            verdict = Verdict(
                joins=None if self._passed_within and not block.is_proposed else self._likely_joins(outputs)
            )
        elif block.is_proposed and not found.is_late and found.outcome is not Outcome.GIVEN_PARTS:
            self._gather(block, remedies.symptom(block, found))
        elif found.outcome is Outcome.UNKNOWN:
            if not self._has_warned and dist.get_rank() == 0:
                log.warning(remedies.trusting_line(block, found))
            self._has_warned = True
        elif pipeline_steps():
            self._refuse_at_step(block, found)
        else:
            verdict = Verdict(error=remedies.refusal(block, found))
        self.verdicts[form] = verdict
        return verdict

    def _gather(self, block: Block, reason: str) -> None:
        self.reason = reason
        self._switch(None)
        if dist.get_rank() == 0:
            log.info(remedies.gathering_line(block))

    def _likely_joins(self, outputs: Sequence[Tensor | None]) -> tuple[Join | None, ...]:
        """Joins the outputs of a call that has no reference, as in decoding, like those of their shape that had one."""
        joins = [join for join in self.joins if join.how == "cat"]
        return tuple(
            next((join for join in joins if number and own is not None and join.fits(own, self.group[1])), None)
            for number, own in enumerate(outputs)
        )

    def _refuse_at_step(self, block: Block, found: Finding) -> None:
        """Gathers until an optimizer steps, and raises then. In mid-schedule, other stages would be left waiting."""
        text, module = remedies.refusal(block, found), weakref.ref(block.module)

        def refuse(optimizer: Optimizer, *_: object) -> None:
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if held.intersection(map(id, named_parameters(module() or nn.Module()).values())):
                raise ValueError(text)

        weakref.finalize(block, register_optimizer_step_pre_hook(refuse).remove)
        self.reason = remedies.symptom(block, found)
        self._switch(None)
        if self.mesh.get_local_rank() == 0:
            log.warning(remedies.gathering_line(block))

    def _switch(self, mode: int | None) -> None:
        self.mode = mode
        for block in list(self.blocks):
            self.add(block)

    def _is_right_by_itself(self, block: Block) -> bool:
        """Whether it is one layer that takes and gives whole tensors, so that both its runs would be the same."""
        style = style_of(block.module)
        return len(block.members) == 1 and block.styles.get(block.module) in _CLOSED and bool(style and style.is_exact)

    def _trained(self, block: Block) -> set[str]:
        """Names the parameters that any block of the kind trains. "auto" must also be right for what may be thawed."""
        return {
            unwrapped(name)
            for kind in (self, *self.relatives.values())
            for other in kind.blocks
            for name, parameter in named_parameters(other.module).items()
            if parameter.requires_grad or (block.is_proposed and parameter.ndim < 2)
        }


def _users_blocks(module: nn.Module) -> list[Block]:
    return [block for block in blocks_of(module) if not block.is_proposed and block.is_cut]


def _takes_parts(block: Block) -> bool:
    """Whether its styles may expect each rank to give it another part of its input."""
    styles = set(block.styles.values())
    return bool(block.torch_hooks) or "sequence_parallel" in styles or styles <= set(ROWS)
