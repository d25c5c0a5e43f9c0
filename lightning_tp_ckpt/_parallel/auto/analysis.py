"""Reads from a trace which layers form a block, and what each rank needs of them.

A block ends in a layer whose inputs are cut evenly. A gradient from one rank's part of those inputs reaches just the
features that this rank needs. So it tells [q|k|v] from heads that alternate, and finds what several ranks share.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_tp_ckpt._parallel.auto.stand_ins import noise
from lightning_tp_ckpt._parallel.auto.tracing import Layers, Trace
from lightning_tp_ckpt._sharding.layout import chunk

Spans = list[tuple[int, int]]  # the start and the length of each


@dataclass
class BlockCuts:
    """How to cut an attention or an MLP. Paths are relative to its module, and lists have an entry for each rank.

    Attributes:
        styles: Of its layers.
        heads: For a layer with heads that several ranks need: how many it has, and which those are.
        common: For a layer that stays whole: the outputs that all ranks use in their own parts.
        tensors: The dim and the spans that the ranks use, or `None` if all use the whole tensor.
        wide: Norms that need all features.
        sizes: Alternatives, each with the values that attributes take on a rank.
        narrows: Whether it takes the width of its heads from its input's, and so must be shown a narrower one.
        head_count: Of its queries, or 0.
        reason: Why it must gather.
        is_guess: Whether it comes from names and shapes alone.
    """

    styles: dict[str, str] = field(default_factory=dict)
    heads: dict[str, tuple[int, list[tuple[int, ...]]]] = field(default_factory=dict)
    common: dict[str, Spans] = field(default_factory=dict)
    tensors: dict[str, tuple[int, list[Spans]] | None] = field(default_factory=dict)
    wide: list[str] = field(default_factory=list)
    sizes: list[dict[str, object]] = field(default_factory=list)
    narrows: bool = False
    head_count: int = 0
    reason: str | None = None
    is_guess: bool = False

    @property
    def rows(self) -> list[str]:
        return [path for path, style in self.styles.items() if style == "rowwise"]

    def kept(self, layers: Layers, degree: int, rank: int) -> dict[str, Tensor]:
        """Returns the outputs that a rank has of each layer that is cut by columns."""
        kept = {}
        for path, style in self.styles.items():
            features = torch.arange(layers[path][1])
            if path in self.heads:
                count, needed = self.heads[path]
                kept[path] = features.view(count, -1)[list(needed[rank])].flatten()
            elif style != "rowwise":
                ratio = [int(share) for share in (style.partition(":")[2] or "1").split(",")]
                parts = features.split([len(features) // sum(ratio) * share for share in ratio])
                kept[path] = torch.cat([part.narrow(0, *chunk(len(part), degree, rank)) for part in parts])
        return kept


def blocks_in(found: Trace, free: Collection[str]) -> list[tuple[list[str], list[str]]]:
    """Pairs the layers that feed others alone with those others. The last ones come first."""
    sources = {path: found.sources(inputs) for path, inputs in reversed(found.inputs.items()) if path in free}
    groups: dict[tuple[str, ...], list[str]] = {}
    for path, before in sources.items():
        if before and path not in before and all(source in free for source in before):
            groups.setdefault(tuple(before), []).append(path)
    return [(list(columns), rows) for columns, rows in groups.items()]


def analyse(found: Trace, layers: Layers, columns: list[str], rows: list[str], degree: int) -> BlockCuts:
    """Finds the cuts that follow from cutting the inputs of `rows`, or else the reason why there are none."""
    finding = BlockCuts(dict.fromkeys(columns, "colwise") | dict.fromkeys(rows, "rowwise"))
    inputs, scores = [tensor for path in rows for tensor in found.inputs[path]], found.scores[rows[0]]
    if scores is not None and scores != found.scores[columns[0]]:
        tokens = sum(math.prod(found.inputs[path][0].shape[:-1]) for path in rows)
        count, rest = divmod(math.prod(scores[:-1]), tokens)
        finding.head_count = 0 if rest or not count or layers[rows[0]][0] % count else count
    needs = _needs(found, inputs, columns, degree)
    others = set(found.sources(t for path, tensors in found.inputs.items() if path not in rows for t in tensors))
    for path in columns:
        need = needs.pop(path)[-1]
        if need.any() and (need == need[0]).all() and (path in others or not need.all() or need.shape[1] < degree):
            finding.common[path] = _spans(need[0])
            del finding.styles[path]
        elif path in others:
            finding.reason = f"another layer needs all outputs of {path}"
        elif (style := _style(need)) is not None:
            finding.styles[path] = style
        else:
            finding.heads[path] = _heads(need)
    for path, by_dim in needs.items():
        cuts = [(dim, list(map(_spans, need))) for dim, need in enumerate(by_dim) if (need != need[0]).any()]
        disjoint = [cut for cut in cuts if by_dim[cut[0]].sum(0).eq(1).all()]
        overlapping = [cut for cut in cuts if finding.heads and by_dim[cut[0]].any(0).all()]
        finding.tensors[path] = next(iter(disjoint or overlapping), None)
    if finding.head_count % degree:
        finding.reason = f"{degree} does not divide its {finding.head_count} heads"
    elif all(path in finding.common or finding.heads.get(path, (0,))[0] == 1 for path in columns):
        finding.reason = "it mixes the features of all ranks"
    elif any(len(set(map(len, needed))) > 1 for _, needed in finding.heads.values()):
        finding.reason = "the ranks need unequal parts of it"
    return finding


def shared_heads(count: int, degree: int) -> list[tuple[int, ...]]:
    """Returns the key-value heads of each rank. A head is repeated so that each serves equally many query heads."""
    each = math.lcm(count, degree) // degree
    return [tuple(n * count // (each * degree) for n in range(r * each, (r + 1) * each)) for r in range(degree)]


def _needs(found: Trace, inputs: list[Tensor], columns: list[str], degree: int) -> dict[str, list[Tensor]]:
    """Returns which positions each rank needs: in each dim of a tensor, and in the last of a layer's outputs."""
    leaves = [(path, output) for path in columns for output in found.outputs[path]]
    leaves += found.stand_in.tensors.items()
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    needs: dict[str, list[Tensor]] = {}
    for rank in range(degree):
        parts = [tensor.narrow(-1, *chunk(tensor.shape[-1], degree, rank)) for tensor in inputs]
        weights = [noise("weights", *part.shape) for part in parts]
        grads = torch.autograd.grad(parts, [t for _, t in leaves], weights, retain_graph=True, allow_unused=True)
        for (path, leaf), grad in zip(leaves, grads, strict=True):
            if grad is not None:
                dims = [-1] if path in columns else range(leaf.ndim)
                by_dim = needs.setdefault(path, [torch.zeros(degree, leaf.shape[d], dtype=torch.bool) for d in dims])
                for dim, need in zip(dims, by_dim, strict=True):
                    need[rank] |= (grad != 0).movedim(dim, 0).reshape(leaf.shape[dim], -1).any(1)
    return needs


def _spans(need: Tensor) -> Spans:
    edges = torch.nn.functional.pad(need.int(), (1, 1)).diff().nonzero().flatten().tolist()
    return [(start, stop - start) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _style(need: Tensor) -> str | None:
    """Returns the style that gives each rank what it needs and no other rank does."""
    degree, width = need.shape
    starts = [start for start, _ in _spans(need[0])]
    for sizes in ([width], [stop - start for start, stop in itertools.pairwise([0, *starts[1:], width])]):
        owners = torch.cat([torch.arange(size) // -(-size // degree) for size in sizes])
        if not (need & (owners != torch.arange(degree)[:, None])).any():
            if len(sizes) == 1:
                return "colwise"
            if (unit := math.gcd(*sizes)) % degree == 0:
                return "packed_colwise:" + ",".join(str(size // unit) for size in sizes)
    return None


def _heads(need: Tensor) -> tuple[int, list[tuple[int, ...]]]:
    degree, width = need.shape
    spans = list(map(_spans, need))
    unit = math.gcd(width, *(number for own in spans for span in own for number in span))
    needed = [tuple(own[::unit].nonzero().flatten().tolist()) for own in need]
    repeated = shared_heads(width // unit, degree)
    return width // unit, repeated if list(map(set, repeated)) == list(map(set, needed)) else needed
