"""Enters what was found in a module into the plan: its members' styles, and the record of its block."""

import itertools
from collections.abc import Mapping

from torch import nn

from lightning_tp_ckpt._parallel.auto import styles
from lightning_tp_ckpt._parallel.auto.analysis import BlockCuts
from lightning_tp_ckpt._parallel.auto.stand_ins import Overridden, join, modules_at
from lightning_tp_ckpt._parallel.choices import MatchedPlan, parse
from lightning_tp_ckpt._parallel.plans.block import Block, Sizes


def record(plan: MatchedPlan, module: nn.Module, finding: BlockCuts, adapted: Mapping[nn.Module, str | None]) -> None:
    """Proposes a block. `adapted` names the layer inside each hand-written adapter."""
    block = Block(module, [], is_proposed=True)
    for path, style in finding.styles.items():
        for layer in modules_at(module, path):
            block.members.append(layer)
            if (name := adapted.get(layer)) is None:
                plan.choose(layer, style)
            elif style == "rowwise":
                plan.choose(layer, styles.AdaptedRows(layer, layer.get_submodule(name)))
            else:
                heads = _own_heads(plan, finding, path)
                plan.choose(layer, styles.AdaptedColumns(layer, layer.get_submodule(name), parse(style)[1], heads))
    plan.blocks.append(block)
    fill(plan, block, finding)


def fill(plan: MatchedPlan, block: Block, finding: BlockCuts) -> None:
    """Adds to a block, whose layers have their styles, all else that it needs. Members with a style keep that."""
    module, rank = block.module, plan.mesh.get_local_rank()
    block.reason, block.sizes = finding.reason, [_sizes(module, sizes) for sizes in finding.sizes]
    if finding.reason is not None:
        return
    for path in finding.heads:
        for layer in modules_at(module, path):
            plan.choices[layer].heads = _own_heads(plan, finding, path)
    for path in (*finding.common, *finding.wide):
        for member in modules_at(module, path):
            if member not in plan.choices:
                plan.choose(
                    member,
                    styles.AllFeatures({}) if path in finding.wide else styles.CommonOutputs(finding.common[path]),
                )
                block.members.append(member)
    paths = {member: path for path, member in module.named_modules()}
    planned = {inner for m in paths if m in plan.choices and m is not module for inner in m.modules()}
    named = plan.choices[module].parameters if module in plan.choices else {}
    tensors = {}
    for path, cut in finding.tensors.items():
        outer, _, name = path.rpartition(".")
        for owner in modules_at(module, outer):
            if owner not in planned and path not in named:
                tensors[join(paths[owner], name)] = cut and (cut[0], cut[1][rank])
    columns = [layer for path in finding.styles.keys() - finding.rows for layer in modules_at(module, path)]
    arguments = styles.per_head_arguments(module) if finding.head_count else {}
    if module not in plan.choices and (tensors or arguments or finding.narrows):
        style = styles.OwnParts(module, tensors, finding.head_count, columns if finding.narrows else ())
        plan.choose(module, style)
        names = tuple(filter(styles.TRAINED_POSITIONS.search, arguments))
        choices = dict.fromkeys([*((name,) for name in names), names]) if names else ()
        block.sizes += [[*sizes, (style, "summed", summed)] for sizes in block.sizes for summed in choices]
        block.members.append(module)
    elif tensors:  # a module has one style, so the children take theirs
        for name, own in itertools.groupby(sorted(tensors), lambda path: path.rpartition(".")[0]):
            if name and (owner := module.get_submodule(name)) in plan.paths:
                plan.choose(owner, styles.OwnParts(owner, {path[len(name) + 1 :]: tensors[path] for path in own}))
                block.members.append(owner)


def _own_heads(plan: MatchedPlan, finding: BlockCuts, path: str) -> tuple[int, tuple[int, ...]] | None:
    count, needed = finding.heads.get(path, (0, []))
    return (count, needed[plan.mesh.get_local_rank()]) if count else None


def _sizes(module: nn.Module, sizes: Mapping[str, object]) -> Sizes:
    """Finds the owner of each size. A config may be shared, so its holder gets a stand-in for it."""
    changes: list[tuple[object, str, object]] = []
    configs: dict[tuple[nn.Module, str], dict[str, object]] = {}
    for path, value in sizes.items():
        outer, _, name = path.rpartition(".")
        parent, _, last = outer.rpartition(".")
        for holder in modules_at(module, parent):
            if last and last not in holder._modules:
                configs.setdefault((holder, last), {})[name] = value
            else:
                changes += [(owner, name, value) for owner in modules_at(holder, last)]
    return changes + [(holder, name, Overridden(getattr(holder, name), new)) for (holder, name), new in configs.items()]
