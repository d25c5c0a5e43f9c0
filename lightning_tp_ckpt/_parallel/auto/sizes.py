"""Finds the sizes that a block remembers, such as its number of heads, and their values on one rank."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._parallel.auto.analysis import BlockCuts
from lightning_tp_ckpt._parallel.auto.tracing import Layers, Trace, trace
from lightning_tp_ckpt._sharding.layout import chunk

_HEAD_COUNT = re.compile(r"(?!.*(dim|size|per_|channels|width)).*heads?(_\w+)?|nh|h")
_QUERIES_PER_KEY = re.compile(r".*(key_value_groups|kv_groups|n_rep|per_kv)")
HEAD_WIDTH = re.compile(r"(?!all_).*(head_?(dim|size)|dim_(per_)?head|d_head|d_kv?|key_value_proj_dim)")
_MOST_TRIALS = 200


def by_name(settings: Mapping[str, object], finding: BlockCuts, degree: int) -> dict[str, object]:
    """Returns one rank's values of the attributes around the block's layers that count heads, by name and value."""
    sizes: dict[str, object] = {}
    count = finding.head_count
    for path, value in settings.items():
        owner, _, name = path.rpartition(".")
        is_around = not owner or any(layer.startswith(f"{owner}.") for layer in finding.styles)
        if type(value) is int and value > 1 and count and count % value == 0 and is_around:
            if _QUERIES_PER_KEY.fullmatch(name):
                sizes[path] = math.gcd(value, count // degree)
            elif _HEAD_COUNT.fullmatch(name):
                sizes[path] = math.lcm(value, degree) // degree
    return {path: value for path, value in sizes.items() if value != settings[path]}


def head_count(settings: Mapping[str, Any], finding: BlockCuts, layers: Layers) -> int:
    """Returns the largest number of heads that the block remembers, or 0."""
    width = layers[finding.rows[0]][0]
    return max(
        (settings[path] for path in by_name(settings, BlockCuts(finding.styles, head_count=width), width)), default=0
    )


def search(
    module: nn.Module, layers: Layers, whole: Trace, finding: BlockCuts, degree: int
) -> dict[str, object] | None:
    """Returns the sizes with which one rank's part of the block gives its part of `whole`, if there are any.

    An attribute is changed only if its name says that it counts heads, or if the result depends on it.
    """
    rank, stand_in = degree - 1, whole.stand_in
    kept = finding.kept(layers, degree, rank)
    tensors: dict[str, object] = {
        path: torch.cat([stand_in.tensors[path].narrow(cut[0], *span) for span in cut[1][rank]], cut[0])
        for path, cut in finding.tensors.items()
        if cut is not None
    }
    expected = _results(whole, finding, lambda x: x.narrow(-1, *chunk(x.shape[-1], degree, rank)))

    def works(sizes: Mapping[str, object]) -> bool:
        width, changes = whole.guess.shape[-1] // degree if finding.narrows else None, {**tensors, **sizes}
        found = trace(module, layers, whole.guess, skipped=finding.wide, kept=kept, changes=changes, width=width)
        return _are_close(_results(found, finding), expected)

    def matters(path: str, value: object) -> bool:
        found = trace(module, layers, whole.guess, skipped=finding.wide, changes={path: value})
        return not _are_close(_results(found, finding), _results(whole, finding))

    own = {path: v for path, v in stand_in.settings.items() if not path.startswith(tuple(f"{p}." for p in layers))}
    named = by_name(own, finding, degree)
    if works(named):
        return named
    read = {f"{path}.{name}": value for path, config in stand_in.configs.items() for name, value in config.items()}
    shares = {(len(kept[path]), layers[path][1]) for path in finding.heads}
    options = {path: _local_values(value, degree, shares) for path, value in (own | read).items()}
    options = {path: values for path, values in options.items() if values and matters(path, values[0])}
    for path, values in options.items():
        values.insert(0 if HEAD_WIDTH.fullmatch(path) else 1, (own | read)[path])
    for choice in itertools.islice(_nearest_first(list(options.values())), _MOST_TRIALS):
        if works(sizes := named | dict(zip(options, choice, strict=True))):
            return {path: value for path, value in sizes.items() if value != (own | read)[path]}
    return None


def _local_values(value: object, degree: int, shares: set[tuple[int, int]]) -> list[object]:
    """Returns what a size, or a list of sizes, might become."""
    if type(value) in (list, tuple) and value and all(type(n) is int and n % degree == 0 for n in value):  # type: ignore[attr-defined]
        return [type(value)(n // degree for n in value)]  # type: ignore[attr-defined,call-arg]
    if type(value) is not int or value < 2:
        return []
    fractions = [(1, degree), *sorted(shares), *((1, n) for n in range(2, degree) if shares and degree % n == 0)]
    fractions += [(whole, part * degree) for part, whole in sorted(shares)]  # queries for each key
    return list(dict.fromkeys(value * a // b for a, b in fractions if value * a % b == 0 and a != b))


def _nearest_first(options: list[list[object]]) -> Iterator[list[object]]:
    """Yields one value of each list: the first of all, then with one exception, then with two."""
    for count in range(len(options) + 1):
        for odd in itertools.combinations(range(len(options)), count):
            yield from map(list, itertools.product(*(v[1:] if n in odd else v[:1] for n, v in enumerate(options))))


def _results(found: Trace, finding: BlockCuts, part: Callable[[Tensor], Tensor] = lambda x: x) -> list[Tensor]:
    return [part(x) for path in finding.rows for x in found.inputs.get(path, ())] + (found.results or [])[:1]


def _are_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    return len(actual) >= len(expected) and all(
        a.shape == b.shape and bool(((a - b).abs() <= b.abs().max() * 1e-4).all())
        for a, b in zip(actual, expected, strict=False)
    )
