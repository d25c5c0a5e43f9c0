"""A block's attributes: settings that choose which code runs, and results that it keeps, such as an auxiliary loss."""

import enum
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS, modules_in, prefixed_modules, unwrapped
from lightning_tp_ckpt._parallel.passes import Facts
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.sandbox import has_state

Attribute = tuple[str, str]  # a module's path in its block, and the attribute's name
Numbers = dict[Attribute, set[int]]

_SIMPLE = (int, float, str, enum.Enum)
_POSITION = re.compile(r"layer|idx|index|depth|(^|_)id$")


class Settings:
    """Describes what the attributes of some objects may switch on. It looks closely only after a change.

    Of a number it tells only whether that is zero, and of a text that is no identifier only whether it is empty. So
    counters, schedules and messages give few different descriptions.

    Attributes:
        held: Where the objects hold others that have settings, such as a config: a path, and an attribute's name.
    """

    def __init__(self) -> None:
        self._take({})

    def facts(self, owners: Mapping[str, object]) -> Facts:
        """Takes the objects by path."""
        tables = dict(zip(owners, map(vars, owners.values()), strict=True))
        if list(tables) != self._paths or self._glance(tables) != self._taken:
            self._take(tables)
        return self._facts

    def _glance(self, tables: dict[str, dict[str, object]]) -> list[object]:
        """Names and types come first, so that a comparison reaches the values only if they are still simple."""
        names, values = itertools.chain(*tables.values()), itertools.chain(*map(dict.values, tables.values()))
        return [*names, *map(type, values), *[tables[path].get(name) for path, name in self._simple]]

    def _take(self, tables: dict[str, dict[str, object]]) -> None:
        found = {
            (path, name): value
            for path, table in tables.items()
            for name, value in table.copy().items()  # another thread may write to it
            if not (name in MODULE_FIELDS or name.startswith("_tp_ckpt") or is_position(name, value))
        }
        self._simple = [place for place, value in found.items() if isinstance(value, _SIMPLE)]
        self.held = [place for place, value in found.items() if has_state(value)]
        self._facts: Facts = {place: f"={place} {word_for(value)}" for place, value in found.items()}
        self._paths, self._taken = list(tables), self._glance(tables)


def is_position(name: str, value: object) -> bool:
    """Whether an attribute only says which block of a kind this is."""
    return type(value) is int and _POSITION.search(name) is not None


def numbers_in(module: nn.Module) -> dict[Attribute, int]:
    """Returns the attributes inside a block that say which of its kind it is, such as `layer_idx`."""
    found = ((path, *item) for path, inner in module.named_modules() for item in vars(inner).items())
    return {(path, name): value for path, name, value in found if is_position(name, value)}


class HiddenNumber:
    """Stands for one of those, and raises if code does more than pass it on."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the block uses its number")

    __eq__ = __hash__ = __bool__ = __repr__ = _refuse


def is_setting(fact: str) -> bool:
    return fact.startswith("=")


def word_for(value: object) -> object:
    """Returns what a value may switch on: a name itself, and of anything else whether it is set."""
    if isinstance(value, enum.Enum) or (isinstance(value, str) and value.isidentifier()):
        return value
    is_set = value if isinstance(value, _SIMPLE) else value is not None
    return True if is_set else False  # noqa: SIM210  # the compiler would keep `bool` of a number symbolic


class KeptValues:
    """Notes the attributes and buffers of the blocks in `root`, before a call in a sandbox."""

    def __init__(self, root: nn.Module, blocks: Sequence[Block]) -> None:
        cut = [block for block in blocks if len(block.members) > 1]
        self._is_proposed = {module: block.is_proposed for block in cut for module in modules_in(block.module)}
        self._modules = [(prefix, module) for prefix, module in prefixed_modules(root) if module in self._is_proposed]
        self._before = {name: (value, _version(value)) for name, value, _ in self._values()}

    def written(self) -> Iterator[tuple[str, Tensor]]:
        """Yields what the call has left. The author of a plan may mean to keep shards, so there only losses count."""
        for name, value, module in self._values():
            old, version = self._before.get(name, (None, None))
            if _version(value) != version or value is not old:
                tensor = torch.as_tensor(value)
                if self._is_proposed[module] or (tensor.requires_grad and not tensor.ndim):
                    yield name, tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()

    def _values(self) -> Iterator[tuple[str, Any, nn.Module]]:
        for prefix, module in self._modules:
            own = {name: value for name, value in vars(module).items() if name not in MODULE_FIELDS}
            for name, value in (*own.items(), *module._buffers.items()):
                for number, item in enumerate([value] if type(value) is float else tensors_of(value)):
                    yield unwrapped(prefix + name) + f"[{number}]" * bool(number), item, module


def _version(value: Tensor | float) -> int:
    return version_of(value) if isinstance(value, Tensor) else 0
