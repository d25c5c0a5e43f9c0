"""Examines one module: which of its layers form a block, and how each rank runs its part of that."""

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import nn

from lightning_tp_ckpt._base.earlier_state import undoing
from lightning_tp_ckpt._parallel.adapters import base_of
from lightning_tp_ckpt._parallel.auto import sizes
from lightning_tp_ckpt._parallel.auto.analysis import BlockCuts, analyse, blocks_in, shared_heads
from lightning_tp_ckpt._parallel.auto.multihead import is_multihead
from lightning_tp_ckpt._parallel.auto.stand_ins import StandIn, join, members, noise, originals
from lightning_tp_ckpt._parallel.auto.tracing import Layers, Trace, good_traces, trace
from lightning_tp_ckpt._parallel.styles.layers import features, is_linear
from lightning_tp_ckpt._sharding.layout import chunk

_POSITION = re.compile(r"idx|index|(^|_)id$|layer_num")
_WIDTH = re.compile(r"(all_head|split|hidden|embed|inner|attn|model|_embd)_?(size|dim)?$|(^|\.)dim$")
_QUERY_KEY_OR_VALUE = re.compile(r"(^|[._]|w)(q|k|v|kv|qkv|query|key|value)s?($|[._])")


class Examiner:
    """Examines each kind of module once.

    Attributes:
        adapted: The name of the linear layer inside each hand-written adapter.
    """

    def __init__(self, degree: int) -> None:
        self.adapted: dict[nn.Module, str | None] = {}
        self._degree, self._findings = degree, dict[Hashable, list[BlockCuts]]()

    def findings(self, module: nn.Module, free: Sequence[str], declared: Mapping[str, str]) -> list[BlockCuts]:
        """Returns the blocks that the `free` layers form. `declared` styles serve if the module's stand-in fails."""
        if (key := (_kind_of(module), tuple(free), *declared.items())) not in self._findings:
            self._findings[key] = _examine(module, dict(self.layers_in(module)), free, declared, self._degree)
        return self._findings[key]

    def layer_in(self, module: nn.Module) -> nn.Module | None:
        """Returns the linear layer that `module` is, or that it adds an adapter to."""
        if is_linear(base_of(module)):
            return None if any(map(nn.parameter.is_lazy, module.parameters())) else module
        if module not in self.adapted:
            layers = {name: features(child) for name, child in module.named_children() if type(child) is nn.Linear}
            self.adapted[module] = _adapted_layer(module, layers) if layers else None
        return None if (name := self.adapted[module]) is None else module.get_submodule(name)

    def layers_in(self, module: nn.Module, path: str = "") -> Iterator[tuple[str, tuple[int, int]]]:
        if (layer := self.layer_in(module)) is not None:
            yield path, features(layer)
        elif not is_multihead(module):
            for name, child in module._modules.items():
                yield from () if child is None else self.layers_in(originals(child)[0], join(path, name))


def _kind_of(module: nn.Module) -> Hashable:
    """Returns what is equal for modules that need the same cuts."""
    kind: list[Hashable] = []
    for path, member in members(module):
        settings = {name: v for name, v in vars(member).items() if type(v) in (int, bool, str)}
        settings |= {name: bool(v) for name, v in vars(member).items() if type(v) is float}
        kind += [path, type(member), *(item for item in settings.items() if not _POSITION.search(item[0]))]
        kind += [p.shape for p in member._parameters.values() if p is not None and not nn.parameter.is_lazy(p)]
    return tuple(kind)


def _examine(
    module: nn.Module, layers: Layers, free: Sequence[str], declared: Mapping[str, str], degree: int
) -> list[BlockCuts]:
    attempts, has_run = list[list[BlockCuts]](), False
    with undoing(module), contextlib.suppress(Exception):  # it cannot be copied or differentiated
        for whole in itertools.islice(good_traces(module, layers, free), 3):
            attempts.append(findings := _blocks(module, layers, free, whole, degree))
            has_run |= bool(whole.results) and len(whole.connected()) > 1
            if not any(finding.reason for finding in findings):  # else the input's shape may have mixed its features
                break
    if has_run or any(attempts):
        is_better = attempts[-1] and not any(finding.reason for finding in attempts[-1])
        return attempts[-1 if is_better else 0]
    styles = {path: declared[path] for path in free if path in declared}
    if len({"rowwise" in style for style in styles.values()}) < 2:
        styles = _by_shapes(layers, free) if len(free) == len(layers) else {}
    guesses = [_from_styles(module, layers, styles, degree)] if styles else []
    has_more = any(p.ndim > 1 for _, member in _others(module, layers) for p in member.parameters(recurse=False))
    return [guess for guess in guesses if guess.head_count or declared or not has_more]


def _blocks(module: nn.Module, layers: Layers, free: Sequence[str], whole: Trace, degree: int) -> list[BlockCuts]:
    """Returns the blocks that can be cut, and the attention and MLPs that must gather. Other layers are left alone."""
    findings: list[BlockCuts] = []
    for columns, rows in blocks_in(whole, free):
        if not any(path in finding.styles for finding in findings for path in columns + rows):
            finding = _cut(module, layers, whole, columns, rows, degree)
            is_mlp = not finding.common and all(whole.stand_in.tensors[path].ndim < 2 for path in finding.tensors)
            if finding.wide and whole.results is None:  # it may be the start of a longer block
                continue
            if finding.reason is None:
                findings.append(finding)
            elif finding.head_count or (is_mlp and len(columns + rows) == len(free)):
                findings.append(_gathering(columns, rows, finding))
    return findings


def _gathering(columns: list[str], rows: list[str], why: BlockCuts) -> BlockCuts:
    styles = dict.fromkeys(columns, "colwise") | dict.fromkeys(rows, "rowwise")
    return BlockCuts(styles, head_count=why.head_count, reason=why.reason)


def _cut(
    module: nn.Module, layers: Layers, whole: Trace, columns: list[str], rows: list[str], degree: int
) -> BlockCuts:
    """Tries the block as it is, and then with its norms over all features taken out."""
    finding = _tried(module, layers, whole, analyse(whole, layers, columns, rows, degree), degree)
    widths = {(layers[path][1],) for path in columns} | {(layers[rows[0]][0],)}
    owners = {path.rpartition(".")[0] for path in finding.tensors if whole.stand_in.tensors[path].shape in widths}
    wide = [path for path, member in members(module) if path in owners and "norm" in type(member).__name__.lower()]
    if not (finding.reason or finding.is_guess) or not wide:
        return finding
    whole = trace(module, layers, whole.guess, skipped=wide)
    if whole.results is None:
        return finding
    second = analyse(whole, layers, columns, rows, degree)
    second.wide = wide
    return finding if second.heads or _tried(module, layers, whole, second, degree).reason else second


def _tried(module: nn.Module, layers: Layers, whole: Trace, finding: BlockCuts, degree: int) -> BlockCuts:
    if finding.reason is not None:
        return finding
    for narrows in (False, True):
        finding.narrows = narrows
        if (found := sizes.search(module, layers, whole, finding, degree)) is not None:
            finding.sizes = [found]
            finding.head_count = finding.head_count or sizes.head_count(whole.stand_in.settings, finding, layers)
            return finding
    finding.narrows = False
    if finding.head_count and not finding.wide:  # the stand-in's arguments may be to blame
        finding.sizes, finding.is_guess = _likely_sizes(module, layers, finding, degree), True
    else:
        finding.reason = "it does not run on a part of its features"
    return finding


def _by_shapes(layers: Layers, free: Sequence[str]) -> dict[str, str]:
    """Guesses that the last layer which restores the first one's width ends a block, and that the others begin it."""
    width = layers[free[0]][0]
    ends = [path for path in free[1:] if layers[path][1] == width and not _QUERY_KEY_OR_VALUE.search(path)]
    ends.sort(key=lambda path: "out" in path or "o_" in path)
    starts = [path for path in free if path not in ends[-1:]]
    starts = [path for path in starts if "." not in path] or starts  # a submodule beside them has another job
    if not ends or any(layers[path][0] != width for path in starts):
        return {}
    styles = {}
    for path in starts:
        parts, rest = divmod(layers[path][1], layers[ends[-1]][0])
        is_fused = (len(starts) == 1 or "kv" in path) and parts > 1 and not rest
        styles[path] = "packed_colwise:" + ",".join("1" * parts) if is_fused else "colwise"
    return styles | {ends[-1]: "rowwise"}


def _from_styles(module: nn.Module, layers: Layers, styles: Mapping[str, str], degree: int) -> BlockCuts:
    """Completes a block's styles from the names and shapes of its members, for the first batch's check to judge."""
    finding = BlockCuts(
        {path: "rowwise" if "rowwise" in style else style for path, style in styles.items()}, is_guess=True
    )
    own, settings = _others(module, layers), _integers(module, layers)
    width = layers[finding.rows[0]][0]
    values_first = sorted(settings.items(), key=lambda item: "v_head" not in item[0])
    head_widths = [v for path, v in values_first if sizes.HEAD_WIDTH.fullmatch(path) and v and width % v == 0]
    finding.head_count = width // head_widths[0] if head_widths else sizes.head_count(settings, finding, layers)
    if finding.head_count % degree:
        finding.reason = f"{degree} does not divide its {finding.head_count} heads"
    elif finding.head_count:
        head_width = width // finding.head_count
        for path, style in finding.styles.items():
            count, rest = divmod(layers[path][1], head_width)
            if style in ("colwise", "unit_colwise") and not rest and count % degree and count < finding.head_count:
                finding.heads[path] = count, shared_heads(count, degree)
        tensors = {join(path, name): p for path, member in own for name, p in member.named_parameters(recurse=False)}
        shared = {(head_width,), *((v,) for path, v in settings.items() if "rope_head_dim" in path)}
        finding.tensors = {path: None for path, t in tensors.items() if t.shape[-1:] in shared and "_a_" not in path}
        spans = [[chunk(finding.head_count, degree, rank)] for rank in range(degree)]
        for path, tensor in tensors.items():
            is_around = any(layer.startswith(path.rpartition(".")[0]) for layer in styles)
            if (
                is_around
                and "norm" not in path
                and tensor.shape in ((finding.head_count,), (finding.head_count, head_width))
            ):
                finding.tensors[path] = 0, spans
    finding.sizes = _likely_sizes(module, layers, finding, degree)
    return finding


def _likely_sizes(module: nn.Module, layers: Layers, finding: BlockCuts, degree: int) -> list[dict[str, object]]:
    """Returns the counts of heads alone, and then with the width of all heads."""
    settings, width = _integers(module, layers), layers[finding.rows[0]][0]
    named = sizes.by_name(settings, finding, degree)
    widths = {path: width // degree for path, value in settings.items() if value == width and _WIDTH.search(path)}
    return [named, named | widths] if widths else [named]


def _others(module: nn.Module, layers: Layers) -> list[tuple[str, nn.Module]]:
    inner = tuple(f"{path}." for path in layers)
    return [(path, member) for path, member in members(module) if not f"{path}.".startswith(inner)]


def _integers(module: nn.Module, layers: Layers) -> dict[str, int]:
    return {join(path, name): v for path, m in _others(module, layers) for name, v in vars(m).items() if type(v) is int}


def _adapted_layer(module: nn.Module, layers: Layers) -> str | None:
    """For a layer that adds a low-rank product to a linear layer inside it, as LoRA does, returns that one's name."""
    name = max(layers, key=lambda path: min(layers[path]))
    inputs, outputs = layers[name]
    others = [p for path, p in module.named_parameters() if not path.startswith(f"{name}.")]
    if "." in name or len(others) < 2 or any(p.ndim != 2 or min(p.shape) >= min(inputs, outputs) for p in others):
        return None
    with undoing(module), contextlib.suppress(Exception), torch.no_grad():
        x, y, seen = noise("x", 2, 3, inputs), noise("y", 2, 3, outputs), []
        stand_in = StandIn(module, {name: lambda x: seen.append(x) or y.clone()}, {}).module  # type: ignore[func-returns-value]
        once, twice = stand_in.forward(x) - y, stand_in.forward(-2 * x) - y
        if torch.equal(seen[0], x) and once.any() and torch.allclose(twice, -2 * once, atol=1e-4 * once.abs().max()):
            return name
    return None
