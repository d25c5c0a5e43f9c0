"""Compares the blocks in one call with their unsharded computation. Every rank of the mesh gets the same finding."""

import enum
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._base.state import SCALARS, members_of
from lightning_tp_ckpt._base.trees import walk
from lightning_tp_ckpt._parallel.dims import from_all
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.calls import ModuleCall, unless_cache
from lightning_tp_ckpt._parallel.plans.changes.settings import Numbers
from lightning_tp_ckpt._parallel.plans.kept import DEPTH, KEPT, LEFT
from lightning_tp_ckpt._parallel.plans.outputs import Join, Unjoined
from lightning_tp_ckpt._parallel.plans.stand_ins import Values, is_gate, smaller
from lightning_tp_ckpt._parallel.plans.trial import GRADIENT, INPUT_GRADIENT, OUTPUT, Key, Run, Trial
from lightning_tp_ckpt._parallel.sequence.shard import TokenShard, whole

# By what share of their size outputs and gradients may differ. Both runs make the same matrix products, so they differ
# by less than their precision suggests. What exceeds the limits in 16 bits is tried again in 32, if the block can.
_LIMITS_32_BITS, _LIMITS_16_BITS, _LIMITS_ONLY_16_BITS = (1e-3, 2e-3), (4e-3, 2e-2), (5e-2, 1e-1)
_SAMPLE = 256


class Outcome(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    LEAVES = enum.auto()  # what it returns is not whole, which the code around it may be ready for
    GIVEN_PARTS = enum.auto()  # the ranks have different inputs
    UNKNOWN = enum.auto()  # there is no unsharded result


@dataclass
class Finding:
    """What a comparison has shown.

    Attributes:
        detail: The error that a run has raised.
        wrong: The values that differ.
        within: The prefix of the block in the names of those values.
        mode: The alternative of the sizes that was tried.
        narrowing: For each tensor among the arguments, how it was cut.
        uses_number: Whether the block's number, such as `layer_idx`, may have decided which code ran.
        is_late: Whether the block has run this code before, unchecked.
    """

    outcome: Outcome
    detail: str = ""
    wrong: list[Key] = field(default_factory=list)
    run: Run = field(default_factory=Run)
    within: str = ""
    mode: int = 0
    narrowing: tuple[Join | None, ...] = ()
    uses_number: bool = False
    is_late: bool = False


def compare(
    call: ModuleCall,
    mesh: DeviceMesh,
    blocks: Sequence[Block],
    subjects: Sequence[Block],
    *,
    trained: Collection[str] | None,
    joins: Collection[Join] = (),
    numbers: Numbers | None = None,
) -> Finding:
    """Cuts the `subjects` among the call's `blocks`, and compares that with a run in which all gather.

    Args:
        trained: See `Trial`.
        joins: How the model's blocks have made outputs whole. An argument that looks like one is cut again.
        numbers: Those of the blocks that are to pass with this one.
    """
    if (found := compare_inputs(call, mesh)).outcome is not Outcome.PASSED:
        return found
    # A tensor of which each rank has some tokens is gathered here, since to slice it would leave it gathered.
    in_tokens = [isinstance(tensor, TokenShard) for tensor in tensors_of(call.arguments)]
    shards = itertools.compress(tensors_of(call.arguments), in_tokens)
    gathered = {id(shard): whole(shard.detach()).requires_grad_(shard.requires_grad) for shard in shards}
    call = call._replace(arguments=mapped(call.arguments, lambda tensor: gathered.get(id(tensor), tensor)))
    call = _without_filled_caches(call, mesh)
    for arguments in smaller(call.arguments, mesh.size()):
        trial = Trial(call._replace(arguments=arguments), mesh, blocks, trained, Values(mesh), in_tokens)
        if (reference := trial.run({})).has_nan:
            trial.values = replace(trial.values, is_real=True)
            reference = trial.run({})
        if reference.error or reference.has_nan:
            found = Finding(
                Outcome.UNKNOWN, reference.error or "it gives NaN", run=Run(is_unrepeatable=reference.is_unrepeatable)
            )
            if reference.is_unrepeatable:
                break
            continue
        found = _first_that_passes(trial, reference, subjects, joins)
        if found.outcome is Outcome.PASSED and any(from_all(mesh, any(map(is_gate, call.module.buffers())))):
            found = _with_open_gates(trial, subjects, joins) or found
        if numbers and found.outcome is Outcome.PASSED:
            found.uses_number = _fails_without(numbers, trial)
        if not found.run.error or subjects[0].is_proposed:  # else the smaller batch may be to blame
            break
    return found


def _with_open_gates(trial: Trial, subjects: Sequence[Block], joins: Collection[Join]) -> Finding | None:
    """Compares again with other values in the buffers that a schedule may raise from zero, if the block runs so."""
    trial = replace(trial, values=replace(trial.values, opens_gates=True))
    reference = trial.run({})
    return None if reference.error or reference.has_nan else _first_that_passes(trial, reference, subjects, joins)


def _fails_without(numbers: Numbers, trial: Trial) -> bool:
    """Runs the forward pass with the numbers hidden in which blocks differ, and with no cache for them to index."""
    call, hidden = trial.call.changing(unless_cache), [name for name, values in numbers.items() if len(values) > 1]
    return replace(trial, call=call, trained=None, hidden=hidden).run({}).error is not None


def _first_that_passes(trial: Trial, reference: Run, subjects: Sequence[Block], joins: Collection[Join]) -> Finding:
    others = tensors_of(trial.call.arguments)[1:]
    narrowing = (None, *(next((join for join in joins if join.fits(tensor)), None) for tensor in others))
    findings = []
    for mode in range(max(1, len(subjects[0].sizes)) if len(subjects) == 1 else 1):
        for cuts in (narrowing, ()) if any(narrowing) else ((),):
            modes = {block: mode if len(subjects) == 1 else block.mode or 0 for block in subjects}
            findings.append(replace(_judge(trial, reference, modes, cuts), mode=mode, narrowing=cuts))
            if findings[-1].outcome is Outcome.PASSED:
                return findings[-1]
    return findings[0]


def _judge(trial: Trial, reference: Run, modes: dict[Block, int], narrowing: Sequence[Join | None]) -> Finding:
    if (run := trial.run(modes, reference, narrowing)).error:
        return Finding(Outcome.UNKNOWN if run.is_unrepeatable else Outcome.FAILED, run.error, run=run)
    differences = trial.differences(reference, run)
    wrong = _beyond(differences, _LIMITS_16_BITS if run.is_narrow else _LIMITS_32_BITS)
    if wrong and run.is_narrow:
        precise = replace(trial, values=replace(trial.values, is_precise=True))
        if not trial.values.is_precise and not ((truth := precise.run({})).error or truth.has_nan):
            return _judge(precise, truth, modes, narrowing)
        wrong = _beyond(differences, _LIMITS_ONLY_16_BITS)
    main, first = (OUTPUT, 0), next(iter(wrong), None)
    leaves = any(run.joins[:1]) or (first is not None and first[0] == OUTPUT and first != main)
    if first == main and not leaves:
        is_other_shape = differences[main] == torch.inf
        leaves = is_other_shape or getattr(trial.join(run.values[main], reference.values[main]), "how", "") == "sum"
    run.values.clear()
    if leaves:
        return Finding(Outcome.LEAVES, wrong=wrong, run=run)
    return Finding(Outcome.FAILED if wrong else Outcome.PASSED, wrong=wrong, run=run)


def _beyond(differences: dict[Key, float], limits: tuple[float, float]) -> list[Key]:
    """Returns the values that differ by more than their limit, outputs first."""
    wrong = [key for key, share in differences.items() if not share <= limits[key[0] in (GRADIENT, INPUT_GRADIENT)]]
    return sorted(wrong, key=lambda key: (key[0] != OUTPUT, key[0] in (KEPT, LEFT)))


def compare_inputs(call: ModuleCall, mesh: DeviceMesh) -> Finding:
    """Finds whether all ranks have the same arguments. `wrong` has the first tensor's number if they do not."""
    if (number := _first_difference(tensors_of(call.arguments), mesh)) is None:
        return Finding(Outcome.PASSED)
    return Finding(Outcome.GIVEN_PARTS, wrong=[("input", number)])


def _without_filled_caches(call: ModuleCall, mesh: DeviceMesh) -> ModuleCall:
    """Puts `None` in the place of an object that holds this rank's keys and values, as a reference has all."""

    def cleared(value: object) -> object:
        if type(value) in SCALARS or callable(value) or tensors_of(value):
            return value
        held = [tensor for _, tensor in walk([value], Tensor, members_of, max_depth=DEPTH) if tensor.numel()]
        return value if not held or _first_difference(held[:4] + held[-4:], mesh) is None else None

    return call.changing(cleared)


@torch.no_grad()
def _first_difference(tensors: Sequence[Tensor], mesh: DeviceMesh) -> int | None:
    """Compares a sample of each tensor between the ranks, with room for kernels that round differently."""

    def sample(tensor: Tensor) -> tuple[tuple[int, ...], Tensor]:
        if isinstance(tensor, DTensor | Unjoined | TokenShard) or tensor.layout != torch.strided or tensor.is_nested:
            return (), torch.zeros(0, device="cpu")
        step = (tensor.numel() // _SAMPLE) | 1
        values = tensor.flatten()[::step].cpu()
        return tuple(tensor.shape), (values.real if values.is_complex() else values).as_subclass(Tensor).clone()

    first, *others = from_all(mesh, [(shape, values.tolist()) for shape, values in map(sample, tensors)])
    for number, (shape, values) in enumerate(first):
        own = torch.tensor(values, dtype=torch.float64, device="cpu").nan_to_num(0).clamp(-1e9, 1e9)
        allowed = 0.05 * own.norm() if values and isinstance(values[0], float) else 0
        for theirs in others:
            if len(theirs) != len(first) or theirs[number][0] != shape:
                return number
            if (own.new_tensor(theirs[number][1]).nan_to_num(0).clamp(-1e9, 1e9) - own).norm() > allowed:
                return number
    return None
