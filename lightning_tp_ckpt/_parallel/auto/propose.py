"""Proposes a plan for a module, from its structure. A block that is proposed wrongly fails its check, and gathers."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from lightning_tp_ckpt._base.names import has_forward
from lightning_tp_ckpt._parallel.adapters import base_of, first_answer
from lightning_tp_ckpt._parallel.auto import styles
from lightning_tp_ckpt._parallel.auto.examining import Examiner
from lightning_tp_ckpt._parallel.auto.multihead import MultiheadHeads, ZerosForPadding, is_multihead
from lightning_tp_ckpt._parallel.auto.records import fill, record
from lightning_tp_ckpt._parallel.auto.stand_ins import join, modules_at, originals
from lightning_tp_ckpt._parallel.auto.tracing import undisturbed
from lightning_tp_ckpt._parallel.blocks.repeated import repeated_blocks
from lightning_tp_ckpt._parallel.choices import (
    COLUMNS,
    GATHERED_COLUMNS,
    ROWS,
    WHOLE_EXPERTS,
    WITHIN_EXPERTS,
    Choice,
    MatchedPlan,
)
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.styles.by_name import apply_style
from lightning_tp_ckpt._parallel.styles.layers import features, is_linear, is_transposed
from lightning_tp_ckpt._parallel.styles.local_style import Split, style_of

_SMALL = 0.04  # the share of a model's or a block's weights that is not worth a collective call
_HINTS = (*COLUMNS, *ROWS, "mla_kv_a_proj")
_CONVOLUTIONS = [getattr(nn, f"Conv{kind}{n}d").forward for kind in ("", "Transpose") for n in (1, 2, 3)]


def propose(plan: MatchedPlan, scope: nn.Module, declared: Mapping[nn.Module, Choice], *, is_checked: bool) -> None:
    """Chooses styles for the modules in `scope` that have none.

    Args:
        declared: What a library's own plan says. It is followed for embeddings, heads and experts.
        is_checked: Whether the first batch will be checked. If not, a block that could only be guessed gathers.
    """
    earlier = set(plan.choices)
    with undisturbed():
        _Proposal(plan, scope, declared, is_checked).make()
    earlier.update(member for block in plan.blocks for member in block.members)
    lone = [module for module, choice in plan.choices.items() if module not in earlier and choice.name != "replicate"]
    plan.blocks += [Block(module, [module], is_proposed=True) for module in lone]


class _Proposal:
    def __init__(
        self, plan: MatchedPlan, scope: nn.Module, declared: Mapping[nn.Module, Choice], is_checked: bool
    ) -> None:
        self.is_checked = is_checked
        self.plan, self.scope, self.declared, self.degree = plan, scope, declared, plan.mesh.size()
        self.units = [inner for unit in repeated_blocks(scope).values() for inner in originals(unit)]
        self.repeated = {module for unit in self.units for module in unit.modules()}
        self.total = _weight_of(scope)
        self.examiner = Examiner(self.degree)
        ties = _ties_in(scope)
        self.tied, self.taken = set(ties), _tied_to_unknown(ties.values())  # `taken` are to be given no style
        self.taken.update(child for module in scope.modules() if is_multihead(module) for child in module.children())
        for module, choice in plan.choices.items():
            self.taken.update([module] if choice.name == "local_params" else module.modules())
        holders: dict[nn.Module, nn.Module] = {}  # a layer with two holders may be called by both
        self.shared = {c for m in scope.modules() for c in m.children() if holders.setdefault(c, m) is not m}

    def make(self) -> None:
        self._choose_experts()
        self._choose_vocabularies()
        self._visit(self.scope, set())
        for unit in self.units or [self.scope]:
            self._choose_lone_layers(unit)
        for module in self.scope.modules():
            if isinstance(module, nn.TransformerEncoder) and self._is_free(module) and style_of(module) is None:
                self.plan.afterwards.append(functools.partial(apply_style, module, self.plan.mesh, ZerosForPadding({})))

    def _is_free(self, module: nn.Module) -> bool:
        if module in self.taken or module in self.plan.choices or module not in self.plan.paths:
            return False
        own = base_of(module).parameters(recurse=False)  # neither lazy, nor quantised, nor sharded
        return all(not nn.parameter.is_lazy(p) and type(p.data) is Tensor and p.is_floating_point() for p in own)

    def _choose_experts(self) -> None:
        for module in self.scope.modules():
            choice = self.declared.get(module)
            if self._is_free(module):
                if choice is not None and choice.name in (WHOLE_EXPERTS, WITHIN_EXPERTS, "all_reduce", "replicate"):
                    self.plan.choices[module] = choice
                elif style := first_answer(lambda adapter, m=module: adapter.style_for_experts(m, self.degree)):  # type: ignore[misc]
                    self.plan.choose(module, style)
                self.taken.update(module.modules() if module in self.plan.choices else ())

    def _visit(self, module: nn.Module, seen: set[nn.Module]) -> list[str]:
        """Proposes the blocks in `module`, innermost first. Returns the layers that may still form one with others."""
        if module in seen:
            return []
        seen.add(module)
        if self.examiner.layer_in(module) is not None:
            return [""] if self._is_free(module) and module not in self.shared else []
        if is_multihead(module):
            self._choose_multihead(module)
            return []
        free, branches = [], 0
        for name, child in module._modules.items():
            if child is not None:
                paths, *_ = [self._visit(copy, seen) for copy in originals(child)]
                free += [join(name, path).rstrip(".") for path in paths]
                branches += min(len(paths), 1 if has_forward(originals(child)[0]) else 2)
        if module not in self.repeated and not self.repeated.isdisjoint(module.modules()):
            return []  # it is a stack of blocks, or a whole model
        is_worthwhile = module in self.repeated or _weight_of(module) > self.total * _SMALL / 4
        if branches < 2 or not (has_forward(module) and is_worthwhile and module in self.plan.paths):
            return free
        choices = {path: self.declared.get(modules_at(module, path)[0]) for path in free}
        declared = {path: str(c.style) for path, c in choices.items() if c and c.name in _HINTS}
        for finding in self.examiner.findings(module, free, declared):
            if finding.is_guess and not self.is_checked:
                finding.reason = finding.reason or "only check_plan could tell whether it can be cut"
            record(self.plan, module, finding, self.examiner.adapted)
            self.taken.update(m for path in finding.tensors for m in modules_at(module, path.rpartition(".")[0]))
        return [path for path in free if modules_at(module, path)[0] not in self.plan.choices]

    def _choose_multihead(self, module: Any) -> None:
        is_plain = all("parametrizations" not in inner._modules for inner in module.modules())
        if is_plain and base_of(module.out_proj) is module.out_proj and self._is_free(module):
            self.plan.choose(module, MultiheadHeads(module, self.degree))
            count = module.num_heads
            reason = f"{self.degree} does not divide its {count} heads" if count % self.degree else None
            self.plan.blocks.append(Block(module, [module], is_proposed=True, reason=reason))

    def _choose_vocabularies(self) -> None:
        """Cuts the embeddings that are large or have a head, and those heads."""
        outside = [module for module in self.scope.modules() if module not in self.repeated and self._is_free(module)]
        tables = {m: features(m) for m in outside if isinstance(base_of(m), nn.Embedding)}
        heads = {m for m in outside if is_linear(base_of(m)) and features(m)[::-1] in tables.values()}
        for module in outside:
            choice, table = self.declared.get(module), base_of(module)
            if choice is not None and (choice.name.startswith("embedding") or choice.name.endswith("put")):
                self.plan.choices[module] = choice
            elif module in heads and features(module)[1] >= self.degree:
                self.plan.choose(module, GATHERED_COLUMNS)
            elif isinstance(table, nn.Embedding) and type(table).forward is nn.Embedding.forward:
                has_head = any(features(head)[::-1] == tables[module] for head in heads)
                is_large = table.num_embeddings > table.embedding_dim and _weight_of(table) > self.total * _SMALL
                is_plain = table.max_norm is None and not (table.sparse or table.scale_grad_by_freq)
                if is_plain and (has_head or is_large) and table.num_embeddings >= self.degree:
                    self.plan.choose(module, "embedding_rowwise")

    def _choose_lone_layers(self, unit: nn.Module) -> None:
        """Cuts the largest layers that belong to no block, until little is left. They take and give whole tensors."""
        choices = self.plan.choices
        cut = [m for m in unit.modules() if m in choices and not isinstance(choices[m].style, styles.STAY_WHOLE)]
        whole = _weight_of(unit)
        left = whole - sum({id(p): p.numel() for module in cut for p in module.parameters()}.values())
        inside = {inner for module in cut for inner in module.modules()}
        free = [module for module in unit.modules() if module not in inside and self._is_free(module)]
        for layer in sorted((m for m in free if self._cuts_alone(base_of(m))), key=_weight_of, reverse=True):
            if left > whole * _SMALL and _weight_of(layer) > whole * _SMALL / 8:
                self.plan.choose(layer, GATHERED_COLUMNS if is_linear(base_of(layer)) else styles.Channels(layer))
                left -= _weight_of(layer)
        for module in free if self.units and left > whole * _SMALL * 2 else ():
            own = {name: p for name, p in module.named_parameters(recurse=False) if p.numel() > whole * _SMALL / 8}
            dims = {name: [d for d in range(p.ndim) if p.shape[d] % self.degree == 0] for name, p in own.items()}
            splits = {name: Split(dims[name][0]) for name, p in own.items() if dims[name] and p.ndim > 1}
            is_plain = has_forward(module) and not isinstance(module, ParametrizationList) and base_of(module) is module
            if splits and is_plain and module not in choices and self.tied.isdisjoint(map(id, own.values())):
                self.plan.choose(module, styles.GatheredWeights(splits))

    def _cuts_alone(self, layer: Any) -> bool:
        forward = vars(layer).get("forward", type(layer).forward)
        if "weight" not in layer._parameters:
            return False
        if forward in _CONVOLUTIONS:
            return (layer.out_channels if layer.groups == 1 else layer.groups) % self.degree == 0
        return (forward is nn.Linear.forward or is_transposed(layer)) and features(layer)[1] >= self.degree**2


def _ties_in(scope: nn.Module) -> dict[int, list[nn.Module]]:
    """Returns the holders of each parameter that has several, by its id."""
    holders: dict[int, list[nn.Module]] = {}
    for module in scope.modules():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(id(parameter), []).append(module)
    return {key: tie for key, tie in holders.items() if len(tie) > 1}


def _tied_to_unknown(ties: Iterable[list[nn.Module]]) -> set[nn.Module]:
    """Returns the modules that share a parameter with one that could not follow their cut."""
    unknown = [(tie, m) for tie in ties for m in tie if not (is_linear(m) or isinstance(m, nn.Embedding))]
    return {
        other for tie, m in unknown for other in tie if other not in set(m.children()) and type(other) is not type(m)
    }


def _weight_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def complete(plan: MatchedPlan, blocks: Sequence[Block]) -> None:
    """Gives members and sizes to those of the user's own blocks that need name only their layers.

    They are the blocks with a `unit_` style, and those of a library whose own plans are written so.
    """
    examiner = Examiner(plan.mesh.size())
    for block in blocks if plan.mesh.size() > 1 else ():
        chosen = {m: plan.choices[m] for m in block.members if is_linear(base_of(m))}
        chosen = {layer: choice for layer, choice in chosen.items() if choice.name in COLUMNS + ROWS}
        by_unit = any(choice.name.startswith("unit_") for choice in chosen.values())
        if not (by_unit or (chosen and first_answer(lambda adapter, m=block.module: adapter.completes(m)))):  # type: ignore[misc]
            continue
        with undisturbed():
            layers = {path: modules_at(block.module, path)[0] for path, _ in examiner.layers_in(block.module)}
            named = {path: str(chosen[layer].style) for path, layer in layers.items() if layer in chosen}
            others = {member for other in plan.blocks if other is not block for member in other.members}
            findings = examiner.findings(block.module, [p for p in layers if layers[p] not in others], named)
        for finding in findings:
            if finding.styles.keys() == named.keys():
                fill(plan, block, finding)
