"""Says what is wrong with a block that has failed the check, and how the plan is likely to be mended."""

import re

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.names import pattern_of, unwrapped
from lightning_tp_ckpt._parallel.adapters import base_of
from lightning_tp_ckpt._parallel.choices import GATHERED_COLUMNS, ROWS, SPLIT_ROWS, SUMMED
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.check import Finding, Outcome
from lightning_tp_ckpt._parallel.plans.kept import KEPT, LEFT
from lightning_tp_ckpt._parallel.plans.trial import GRADIENT, INPUT_GRADIENT
from lightning_tp_ckpt._parallel.styles.layers import features, is_linear

_WHOLE = f"{GATHERED_COLUMNS!r} and {SPLIT_ROWS!r}"


def _member_pattern(path: str) -> str:
    """Keeps a member's own number, since its neighbours in a `Sequential` are other kinds of module."""
    parent, dot, name = path.rpartition(".")
    return pattern_of(parent) + dot + name if parent else name or pattern_of(path)


def gathering_line(block: Block, reason: str | None = None) -> str:
    return f"{pattern_of(block.path)} gathers its activations, since {reason or block.reason}."


def trusting_line(block: Block, found: Finding) -> str:
    return f"tp_plan is taken on trust for {pattern_of(block.path)}, since {symptom(block, found)}."


def symptom(block: Block, found: Finding) -> str:
    """Returns a clause about the block."""
    if found.outcome is Outcome.UNKNOWN:
        return f"it could not be checked ({found.detail.splitlines()[0]})"
    if found.outcome is Outcome.GIVEN_PARTS:
        return "the tensor-parallel ranks give it different inputs"
    if found.outcome is Outcome.LEAVES:
        return "it returns only this rank's part of a tensor"
    if found.detail:
        return f"it runs on whole activations, and fails on this rank's part of them ({found.detail.splitlines()[0]})"
    if all(what in (KEPT, LEFT) for what, _ in found.wrong):
        name = min((str(name) for _, name in found.wrong), key=lambda name: " " in name)
        place = name if " " in name else _start(block, found) + name
        return f"what it keeps in {place} differs from one device's"
    if found.wrong[0][0] not in (GRADIENT, INPUT_GRADIENT):
        return "its output differs from one device's"
    start = _start(block, found)
    names = ["its input" if what == INPUT_GRADIENT else f"{start}{name}" for what, name in found.wrong]
    return f"its output is right, but the gradient of {format_list(dict.fromkeys(names), 4)} differs from one device's"


def _start(block: Block, found: Finding) -> str:
    """Returns the prefix, in the model, of the names in a finding."""
    return f"{block.path}.".lstrip(".").removesuffix(unwrapped(found.within))


def refusal(block: Block, found: Finding) -> str:
    where = f"{block.path or 'the model'} ({type(block.module).__name__})"
    if found.is_late:
        return (
            f"{where} has taken a branch that is wrong on a rank's part of the features: {symptom(block, found)}. Its "
            "results since the last forward pass are wrong too, since none of its attributes announced that branch.\n"
            f"Give its layers {_WHOLE} in tp_plan."
        )
    where += ", or for a module that it hands parts to" if found.within and block.torch_hooks else ""
    return (
        f"tp_plan is wrong for {where}: {symptom(block, found)}.\n{_remedy(block, found)}\n"
        "If the plan is right, pass check_plan=False."
    )


def _remedy(block: Block, found: Finding) -> str:
    start = f"{block.path}.".lstrip(".")
    paths = {module: (start + name).rstrip(".") for name, module in block.module.named_modules()}
    styles = {_member_pattern(paths[member]): style for member, style in block.styles.items() if member in paths}
    if found.outcome is Outcome.GIVEN_PARTS:
        return (
            "Those ranks must get the same batches and random numbers. Check that the plan is applied along the "
            "'tensor_parallel' axis of the mesh, and that the data is split along the others."
        )
    if names := [name for name, style in styles.items() if style in ("sequence_parallel", "SequenceParallel")]:
        return (
            f"The style of {format_list(names)} takes its input for this rank's part of the sequence. If it gets the "
            "whole sequence, leave it out of the plan; to cut the sequence, pass sequence_parallel=True."
        )
    if found.outcome is Outcome.LEAVES:
        return (
            f"A 'colwise' layer's output must reach a 'rowwise' one; any other needs {GATHERED_COLUMNS!r}. A module "
            "whose output is one term of a sum needs 'all_reduce'."
        )
    if found.wrong and found.wrong[0][0] in (GRADIENT, INPUT_GRADIENT):
        return _for_gradients(found, _start(block, found), styles)
    layers = {member: style for member, style in block.styles.items() if member in paths and is_linear(base_of(member))}
    widths = [features(layer)[0] for layer, style in layers.items() if style in ROWS]
    columns = [layer for layer, style in layers.items() if style == "colwise"]
    hints = []
    if fused := [_member_pattern(paths[layer]) for layer in columns if widths and features(layer)[1] > max(widths)]:
        hints.append(
            f"If {format_list(fused)} computes several things side by side, such as gate and up, cut each by itself: "
            "'packed_colwise', or with proportions as in 'packed_colwise:4,1,1'."
        )
    counts = [f"{name}={n}" for name, n in vars(block.module).items() if type(n) is int and re.search("heads?$", name)]
    if counts and not any(block.sizes):
        hints.append(
            f"It remembers {format_list(counts)}, and a rank has only its own heads: reshape with -1 for their number, "
            "or divide it by the degree after the plan is applied."
        )
    return " ".join(
        hints
        or [
            "Between a 'colwise' and a 'rowwise' layer a rank has only its own features, and all layers that meet "
            "there must be cut alike; a fused weight needs 'packed_colwise'. If something there needs all features, as "
            f"a norm does, use {_WHOLE}. This "
            f"block has {format_list(f'{name!r}: {style!r}' for name, style in styles.items())}."
        ]
    )


def _for_gradients(found: Finding, start: str, styles: dict[str, str]) -> str:
    if summed := [name for name, style in styles.items() if style == SUMMED and len(styles) == 1]:
        return f"Every rank has the whole gradient of {summed[0]}, so it must not be summed: leave it out of the plan."
    hints = []
    if any(what == INPUT_GRADIENT for what, _ in found.wrong):
        hints.append(
            "Where a rank computes its own part from a whole tensor, the gradient of that tensor must be summed over "
            "the ranks. 'colwise' does so, and 'local_params' does not: give the layer 'colwise', or the block 'auto'."
        )
    elif names := [_member_pattern(f"{start}{name}".rpartition(".")[0]) for _, name in found.wrong]:
        hints.append(
            "A module between a colwise and a rowwise layer sees only its rank's features. If it treats each feature "
            f"or head by itself, add {names[0]!r}: {SUMMED!r} to the plan. One that sees all must not have that style."
        )
    return " ".join(hints)
