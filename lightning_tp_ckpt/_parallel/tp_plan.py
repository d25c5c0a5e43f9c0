"""Applies a plan of module pattern to style."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import is_scripted, modules_in, unwrapped
from lightning_tp_ckpt._parallel.adapters import SHARDING_ADAPTERS, base_of, copies_in, first_answer
from lightning_tp_ckpt._parallel.auto.propose import complete, propose
from lightning_tp_ckpt._parallel.choices import SUMMED, WHOLE_EXPERTS, WITHIN_EXPERTS, MatchedPlan
from lightning_tp_ckpt._parallel.dims import DATA_AXIS, PIPELINE_AXIS, TENSOR_AXIS
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.finding import find_blocks, lone_blocks
from lightning_tp_ckpt._parallel.plans.remedies import gathering_line
from lightning_tp_ckpt._parallel.plans.watch import Watcher, remember_sizes, start_watching
from lightning_tp_ckpt._parallel.recipe import Plan, Rules
from lightning_tp_ckpt._parallel.styles.by_name import apply_style, name_of, style_for
from lightning_tp_ckpt._parallel.styles.experts import expert_count
from lightning_tp_ckpt._parallel.styles.layers import LayerStyle, Vocabulary, is_linear
from lightning_tp_ckpt._parallel.styles.local_style import LocalStyle
from lightning_tp_ckpt._parallel.ties import TieKeeper

_Member = tuple[str, nn.Module, nn.Module | nn.Parameter | None]  # a path, its parent, and what lies there


def describe_unmatched(plan: Plan | None, unmatched: list[str]) -> str:
    if plan == "auto":
        return 'tp_plan="auto" has been given no model yet'
    return f"these tp_plan patterns match no module: {format_list(map(repr, unmatched))}"


def apply_plan(root: nn.Module, plan: Plan, ties: TieKeeper, *, lenient: bool, check: bool) -> list[str]:
    """Shards `root` over the mesh of `ties`. A plan that does not suit it is refused before anything is sharded.

    With `lenient`, a pattern that matches nothing is returned instead: another stage or another model may have it.
    """
    remember_sizes(root)
    mesh, members = ties.mesh, list(_members(root, ""))
    paths = {root: ""} | {member: path for path, _, member in members if isinstance(member, nn.Module)}
    parents = {member: parent for _, parent, member in members if isinstance(member, nn.Module)}
    matched = MatchedPlan(root, mesh, paths, parents)
    unmatched = _match(matched, members, {"": "auto"} if isinstance(plan, str) else plan)
    if unmatched and not lenient:
        raise ValueError(describe_unmatched(plan, unmatched))
    for adapter in SHARDING_ADAPTERS:
        adapter.revise(matched)
    complete(matched, find_blocks(matched))
    if matched.scopes:
        declared = MatchedPlan(root, mesh, paths, parents)
        _match(declared, members, first_answer(lambda adapter: adapter.plan(root)) or {})
        for scope in matched.scopes:
            propose(matched, scope, declared.choices, is_checked=check)
    _carry_out(matched, ties, check=check)
    return unmatched


def _carry_out(plan: MatchedPlan, ties: TieKeeper, *, check: bool) -> None:
    if (
        check
        and plan.mesh.size() > 1
        and (axis := (plan.mesh.mesh_dim_names or ("",))[0]) in (DATA_AXIS, PIPELINE_AXIS)
    ):
        raise ValueError(
            f"the plan is applied along the mesh's {axis!r} axis, whose ranks have different batches or layers. Pass "
            f"the whole mesh, or mesh[{TENSOR_AXIS!r}]."
        )
    styles = {}
    for module, choice in plan.choices.items():
        if any(isinstance(parameter, DTensor) for parameter in base_of(module).parameters(recurse=False)):
            raise ValueError(
                f"{choice.path} is sharded already; shard it in one place only, and before fully_shard. tp_plan comes "
                "after configure_model, so pass fsdp_size in the place of fully_shard. Or pass no tp_plan, and call "
                "apply_tp_plan(self, self.device_mesh, plan) before fully_shard."
            )
        if choice.name != "replicate":
            styles[module] = style_for(module, choice, plan.mesh.size())
    plan.blocks += lone_blocks(plan)
    for block in plan.blocks:
        _describe(block, plan, styles)
    watchers = [Watcher(block) for block in plan.blocks] if plan.mesh.size() > 1 else []
    owners = {member: block for block in plan.blocks for member in block.members}
    for module, style in styles.items():
        if isinstance(style, LocalStyle):
            apply_style(module, plan.mesh, style)
        else:
            owners[module].torch_hooks[module] = _apply_torch_style(module, plan.mesh, style)
    ties.tie_again()
    for finish in plan.afterwards:
        finish()
    start_watching(plan, watchers, checks=check)
    if dist.get_rank() == 0 and plan.mesh.size() > 1:
        remarks = [gathering_line(block) for block in plan.blocks if block.reason]
        log.info(" ".join([_summary(plan.root, plan.mesh.size()), *dict.fromkeys(remarks)]))


def _describe(block: Block, plan: MatchedPlan, styles: dict[nn.Module, ParallelStyle]) -> None:
    block.path = plan.paths.get(block.module, "")
    own = {member: styles[member] for member in block.members if member in styles}
    for member, style in own.items():
        name = "embedding_rowwise" if isinstance(style, Vocabulary) else plan.choices[member].name
        block.styles[member] = name or type(style).__name__
    # A layer's own `forward` may need its whole weight, as fake quantisation does. That is the last thing to try.
    unknown = [style for style in own.values() if isinstance(style, LayerStyle) and not style.is_exact]
    if slower := [(style, "on_whole_weights", True) for style in unknown if not style.on_whole_weights]:
        block.sizes = [*(alternatives := block.sizes or [[]]), [*alternatives[0], *slower]]


def _apply_torch_style(module: nn.Module, mesh: DeviceMesh, style: ParallelStyle) -> tuple[set[int], bool]:
    """Returns the numbers of the hooks that the style has added, and whether it has replaced parameters."""

    def hooks() -> set[int]:
        return {number for inner in modules_in(module) for number in (*inner._forward_pre_hooks, *inner._forward_hooks)}

    before, parameters = hooks(), list(map(id, module.parameters()))
    apply_style(module, mesh, style)
    return hooks() - before, parameters != list(map(id, module.parameters()))


def _match(plan: MatchedPlan, members: list[_Member], rules: Rules) -> list[str]:
    """Fills `plan.choices`, and returns the patterns that match nothing."""
    plain = first_answer(lambda adapter: adapter.plain_paths(plan)) or str
    by_depth: dict[int, list[tuple[list[str], _Member]]] = {}
    for entry in [("", plan.root, plan.root), *members] if rules.get("") == "auto" else members:
        names = plain(entry[0]).split(".")
        by_depth.setdefault(len(names), []).append((names, entry))
    unmatched, parameters = [], []
    for pattern, style in rules.items():
        wanted = plain(unwrapped(pattern)).split(".")
        found = [entry for names, entry in by_depth.get(len(wanted), ()) if all(map(fnmatchcase, names, wanted))]
        found = [entry for entry in found if entry[0] or not pattern]  # only "" names the root
        unmatched += [] if found else [pattern]
        for path, parent, member in found:
            if style == "auto" and not isinstance(member, nn.Parameter):
                plan.scopes += [] if member is None else [member]
            elif isinstance(member, nn.Parameter):
                parameters.append((path, parent, style))
            elif member is not None and not isinstance(member, nn.Identity):  # another pipeline stage has those
                plan.choose(member, _own_name(member, style) or style)
    for path, owner, style in parameters:
        _choose_for_parameter(plan, path, owner, style)
    for module, choice in list(plan.choices.items()):
        if choice.name in (WITHIN_EXPERTS, WHOLE_EXPERTS):  # these sum the gradients of their members
            for inner in module.modules():
                if inner in plan.choices and plan.choices[inner].name == SUMMED:
                    del plan.choices[inner]
    return unmatched


def _own_name(module: nn.Module, style: str | ParallelStyle) -> str | None:
    """Names a plain style of torch's, since ours gives the same result and is faster."""
    name = name_of(style)
    return name if is_linear(module) or (isinstance(module, nn.Embedding) and name != "rowwise") else None


def _choose_for_parameter(plan: MatchedPlan, path: str, owner: nn.Module, style: str | ParallelStyle) -> None:
    """Notes a parameter's style with its module's. A module that the plan does not name gets one that suits it."""
    if not isinstance(style, str):
        raise ValueError(f"{path} is a parameter, which takes a style's name and not {style!r}")
    if (is_linear(base_of(owner)) or isinstance(base_of(owner), nn.Embedding)) and "wise" in style:
        plan.choose(owner, style)  # a layer's weight and bias can only be cut together
    elif style != "replicate":
        implied = first_answer(lambda adapter: adapter.implied_style(owner)) or "local_params"
        if style == "grouped_gemm":
            implied = WHOLE_EXPERTS
            while not expert_count(owner) and owner in plan.parents:
                owner = plan.parents[owner]
        choice = plan.choices.get(owner) or plan.choose(owner, implied)
        choice.parameters[path.removeprefix(f"{choice.path}.")] = style


def _summary(root: nn.Module, degree: int) -> str:
    parameters = [parameter for parameter in root.parameters() if not nn.parameter.is_lazy(parameter)]
    total = sum(parameter.numel() for parameter in parameters)
    sharded = sum(p.numel() for p in parameters if isinstance(p, DTensor) and not p.placements[-1].is_replicate())
    return f"tp_plan shards {sharded / max(total, 1):.1%} of {total:,} parameters over {degree} ranks."


def _members(module: nn.Module, path: str) -> Iterator[_Member]:
    """Yields each submodule and parameter that a pattern can name.

    One of torch's wrappers gives way to what it wraps. A layer with adapters stands in for the layer inside it.
    """
    base = base_of(module)
    for name, member in (*base._parameters.items(), *base._modules.items()):
        inner = unwrapped(f"{path}.{name}".lstrip("."))
        if not isinstance(member, nn.Module):
            if member is not None or name in base._modules:
                yield inner, module, member
        elif is_scripted(member):
            continue
        elif copies := set(copies_in(member)):
            for suffix, copy in ((suffix, copy) for suffix, copy in member.named_modules() if copy in copies):
                yield f"{inner}.{suffix}", module, copy
                yield from _members(copy, f"{inner}.{suffix}")
        elif all(map(unwrapped, member._modules)):
            yield inner, module, member
            yield from _members(member, inner)
        else:
            for at, parent, wrapped in _members(member, inner):
                yield at, module if parent is member else parent, wrapped
