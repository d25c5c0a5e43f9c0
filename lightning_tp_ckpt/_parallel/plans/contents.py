"""Follows what is put into a block after it was sharded: hooks, which must see whole values, and other modules.

A hook on one of its layers has them gathered for it. For one on any other module in it, the whole block gathers. Both
take all ranks, so a hook that only some ranks have, as after `wandb.watch` on rank 0, sees this rank's part.
"""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator

from torch import nn

from lightning_tp_ckpt._parallel.adapters import first_answer
from lightning_tp_ckpt._parallel.choices import FOR_LAYERS
from lightning_tp_ckpt._parallel.passes import Compared, Facts
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.styles.hooks import TABLES, function_of, hooks_of, show_whole_values

_HOOK_TABLES = operator.itemgetter(*TABLES)


class Inventory:
    """Lists the modules inside one, and the user's hooks on them. It looks closely only after a change.

    Attributes:
        modules: By name.
        hooks: Each under its module's name, its table and its key there.
        classes: Under each inner module's name, its class, and any `forward` that it has in the place of its class's.
    """

    def __init__(self, root: nn.Module, *, with_own_hooks: bool) -> None:
        self._root, self._first = root, 0 if with_own_hooks else 1
        self._take()

    def facts(self) -> Facts:
        if self._glance() != self._taken:
            self._take()
        return self._facts

    def _glance(self) -> list[object]:
        members = [vars(module) for module in self.modules.values()]
        tables = filter(None, itertools.chain(*map(_HOOK_TABLES, members[self._first :])))
        children = (own["_modules"].values() for own in members)
        return [*itertools.chain(*tables, *children), *(own.get("forward") for own in members[1:])]

    def _take(self) -> None:
        self.modules = dict(self._root.named_modules())
        self.hooks: Facts = {
            (name, table, key): f"{name} {table} {_source_of(function)}"
            for name, table, key, function in _hooks_on(list(self.modules.items())[self._first :])
            if not _is_of_library(function)
        }
        self.classes: Facts = {
            name: f"{name} {type(module).__name__} {_source_of(function_of(vars(module).get('forward')))}"
            for name, module in list(self.modules.items())[1:]
        }
        self._facts, self._taken = self.hooks | self.classes, self._glance()


def library_records_heads() -> bool:
    return bool(first_answer(lambda adapter: adapter.records_heads()))


def hooked_by_library(block: Block) -> str | None:
    """Names a module between the block's layers on which a library of models has a hook."""
    modules = ((name, module) for name, module in block.module.named_modules() if _is_between(block, name, module))
    return next((name for name, *_, function in _hooks_on(modules) if _is_of_library(function)), None)


def _hooks_on(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, str, int, object]]:
    for name, module in modules:
        for table, key in hooks_of(module):
            yield name, table, key, function_of(vars(module)[table][key])


def _source_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return type(function).__name__ if code is None else f"{code.co_name} {code.co_firstlineno}"


def _is_of_library(function: object) -> bool:
    return bool(first_answer(lambda adapter: adapter.owns_hook(function)))


def _is_between(block: Block, name: str, module: nn.Module) -> bool:
    return bool(name) and len(block.members) > 1 and block.styles.get(module) not in FOR_LAYERS


class BlockContents(Compared):
    """The modules in one block, and the user's hooks on them.

    Attributes:
        between: Names a module between the block's layers on which all ranks have a hook.
        classes: Describes the modules that all ranks have in it.
    """

    def __init__(self, block: Block) -> None:
        super().__init__(block.path)
        self._block, self._inventory = block, Inventory(block.module, with_own_hooks=block.module in block.styles)
        self.between: str | None = None
        self.classes: tuple[str, ...] = ()

    def facts(self) -> Facts:
        return self._inventory.facts()

    def adopt(self, common: Collection[str]) -> None:
        block, inventory, self.between = self._block, self._inventory, None
        self.classes = tuple(fact for fact in inventory.classes.values() if fact in common)
        for (name, table, key), fact in inventory.hooks.items():
            if (module := inventory.modules[name]) in block.styles:
                show_whole_values(module, table, key, shows=fact in common)
            if fact in common and _is_between(block, name, module):
                self.between = self.between or name
