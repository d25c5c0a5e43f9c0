"""Finds and replaces the tensors among a call's arguments or results: in tuples, lists, dicts and dataclasses.

Unlike the functions of `trees.py`, these enter no other object, are fast enough for any operator, and can be compiled.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def mapped(tree: Any, replace: Callable[[Tensor], Any]) -> Any:
    """Replaces each tensor, and copies only the containers that change."""
    if isinstance(tree, Tensor):
        return replace(tree)
    if isinstance(tree, (tuple, list)):
        items = [mapped(item, replace) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    result = tree
    for key, old in _fields(tree):
        if (new := mapped(old, replace)) is not old:
            result = copy.copy(tree) if result is tree else result
            (result if isinstance(result, dict) else vars(result))[key] = new
    return result


def tensors_of(tree: Any) -> list[Tensor]:
    """Lists the tensors that `mapped` would replace, in its order."""
    if isinstance(tree, Tensor):
        return [tree]
    found = []
    for item in tree if isinstance(tree, (tuple, list)) else [value for _, value in _fields(tree)]:
        if isinstance(item, Tensor):
            found.append(item)
        elif item is not None and not isinstance(item, (int, float)):
            found += tensors_of(item)
    return found


def _fields(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, dict):
        return list(tree.items())
    if not (hasattr(type(tree), "__dataclass_fields__") and hasattr(tree, "__dict__")):
        return []
    own = vars(tree)  # `getattr` would run the class's own code, and a config's may raise
    return [(field.name, own.get(field.name)) for field in dataclasses.fields(tree)]
