"""Recovers the order of an unsplit model's keys from its pipeline stages, where the stages determine it.

Optimizer state is numbered by position, so a wrong order would swap same-shaped moments without a word. These
functions return `None` rather than guess.
"""

import graphlib
import itertools
from collections.abc import Iterable, Sequence

from torch import nn

from lightning_tp_ckpt._base.names import PlainNames, own_tensors

Outline = list[str]
GroupNames = list[list[str]]
"""The names of the parameters in each group of an optimizer."""

_KNOWN_ORDER = "_tp_ckpt_key_order"


def remember(model: nn.Module, keys: Iterable[str]) -> None:
    """Records the order as it was seen whole: in the model before it was split, or in a checkpoint."""
    vars(model)[_KNOWN_ORDER] = list(keys)


def outline(model: nn.Module) -> Outline:
    """Lists all parameters, buffers and modules in order, with those set to `None` or to a placeholder."""
    plain = PlainNames(model)
    names: Outline = []

    def visit(prefix: str, module: nn.Module) -> None:
        names.extend(plain(prefix + name) for name in own_tensors(module))
        names.append(plain(f"{prefix}_extra_state"))
        for name, child in module._modules.items():
            names.append(plain(prefix + name))
            if child is not None:
                visit(f"{prefix}{name}.", child)

    visit("", model)
    return names


def unsplit_order(model: nn.Module, keys: Iterable[str], outlines: Sequence[Outline]) -> list[str] | None:
    """Sorts `keys` into the unsplit model's order."""
    keys = set(keys)
    if keys <= set(known := vars(model).get(_KNOWN_ORDER, ())):
        return [key for key in known if key in keys]
    needed: dict[tuple[str, ...], set[str]] = {}
    for parts in (key.split(".") for key in keys):
        for depth, part in enumerate(parts):
            needed.setdefault(tuple(parts[:depth]), set()).add(part)
    seen: dict[tuple[str, ...], list[list[str]]] = {}
    for names in outlines:
        siblings: dict[tuple[str, ...], dict[str, None]] = {}
        for *parent, name in (name.split(".") for name in names):
            siblings.setdefault(tuple(parent), {})[name] = None
        for path, children in siblings.items():
            seen.setdefault(path, []).append(list(children))
    places = {}
    for path, children_needed in needed.items():
        numbered = sorted((name for name in children_needed if name.isdecimal()), key=int)
        if (merged := _only_order(children_needed, [*seen.get(path, ()), numbered])) is None:
            return None
        places.update({(*path, name): place for place, name in enumerate(merged)})
    return sorted(keys, key=lambda key: [places[tuple(key.split(".")[: n + 1])] for n in range(key.count(".") + 1)])


def _only_order(names: set[str], sequences: list[list[str]]) -> list[str] | None:
    """Finds the order of `names`, if exactly one agrees with all the sequences."""
    before: dict[str, set[str]] = {name: set() for name in itertools.chain(names, *sequences)}
    for sequence in sequences:
        for first, second in itertools.pairwise(sequence):
            before[second].add(first)
    try:
        everything = list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError:
        return None
    for name in everything:
        before[name] = before[name].union(*(before[earlier] for earlier in before[name]))
    order = [name for name in everything if name in names]
    return order if all(first in before[second] for first, second in itertools.pairwise(order)) else None


def joined(stages: Sequence[GroupNames]) -> GroupNames:
    """Puts the stages' optimizer groups together, in no particular order."""
    return [list(dict.fromkeys(itertools.chain(*groups))) for groups in itertools.zip_longest(*stages, fillvalue=[])]


def unsplit_groups(stages: Sequence[GroupNames], order: Sequence[str] | None) -> GroupNames | None:
    """Finds the unsplit optimizer's groups, if every stage has each group and lists it in the model's order."""
    if len(stages) == 1:
        return stages[0]
    places = {name: place for place, name in enumerate(order or ())}
    groups = [group for stage in stages for group in stage]
    if len({len(stage) for stage in stages}) > 1 or any(name not in places for group in groups for name in group):
        return None
    if any(group != sorted(group, key=places.__getitem__) for group in groups):
        return None
    return [sorted(group, key=places.__getitem__) for group in joined(stages)]
