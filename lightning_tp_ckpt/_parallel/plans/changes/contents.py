"""Follows what is put into a block after it was sharded: hooks, which must see whole values, modules and settings.

A hook that all ranks have on one of its layers has them gathered for it. For any other, the whole block gathers on all
ranks: for a hook on another module in it, for one on all modules at once, and for one that only some ranks have.
"""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence

from torch import nn

from lightning_tp_ckpt._parallel.adapters import first_answer
from lightning_tp_ckpt._parallel.choices import FOR_LAYERS
from lightning_tp_ckpt._parallel.passes import Compared, Facts
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.changes.settings import Settings, is_setting
from lightning_tp_ckpt._parallel.plans.kinds import Variant
from lightning_tp_ckpt._parallel.styles.hooks import (
    GLOBAL_TABLES,
    TABLES,
    function_of,
    global_hooks,
    hooks_of,
    show_whole_values,
)

_HOOK_TABLES = operator.itemgetter(*TABLES)


class Inventory:
    """Lists the modules inside one, and the user's hooks on them. It looks closely only after a change.

    Without `with_own_hooks`, the root's forward hooks are left out. Its backward hooks are not: they replace its input,
    which another module may share.

    Attributes:
        modules: By name.
        hooks: Each under its module's name, its table and its key there.
        everywhere: The user's hooks on all modules at once.
        classes: Under each inner module's name, its class, and any `forward` that it has in the place of its class's.
    """

    def __init__(self, root: nn.Module, *, with_own_hooks: bool) -> None:
        self._root, self._own_tables = root, TABLES if with_own_hooks else TABLES[2:]
        self._take()

    def facts(self) -> Facts:
        if self._glance() != self._taken:
            self._take()
        return self._facts

    def _glance(self) -> list[object]:
        members = [vars(module) for module in self.modules.values()]
        tables = filter(None, itertools.chain(map(members[0].get, self._own_tables), *map(_HOOK_TABLES, members[1:])))
        children = (own["_modules"].values() for own in members)
        return [*itertools.chain(*tables, *GLOBAL_TABLES, *children), *(own.get("forward") for own in members[1:])]

    def _take(self) -> None:
        self.modules = dict(self._root.named_modules())
        self.hooks: Facts = {
            (name, table, key): f"{name} {table} {_source_of(function)}"
            for name, table, key, function in _hooks_on(self.modules.items())
            if (name or table in self._own_tables) and not _is_of_library(function)
        }
        self.classes: Facts = {
            name: f"{name} {type(module).__name__} {_source_of(function_of(vars(module).get('forward')))}"
            for name, module in list(self.modules.items())[1:]
        }
        self.everywhere: Facts = {key: f" everywhere {_source_of(hook)}" for key, hook in global_hooks().items()}
        self._facts, self._taken = self.hooks | self.classes | self.everywhere, self._glance()


def library_records_heads() -> bool:
    return bool(first_answer(lambda adapter: adapter.records_heads()))


def hooked_by_library(block: Block) -> str | None:
    """Says on which module between the block's layers a library of models has a hook."""
    modules = ((name, module) for name, module in block.module.named_modules() if _is_between(block, name, module))
    return next((_has_hook(name) for name, *_, function in _hooks_on(modules) if _is_of_library(function)), None)


def _has_hook(name: str) -> str:
    return f"{name or 'it'} has a hook, which must see whole values"


def _cause(fact: str) -> str:
    name, kind = fact.split(" ")[:2]
    return _has_hook(name) if kind in (*TABLES, "everywhere") else f"the ranks have different modules as its {name}"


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
    """The modules in one block, their settings, and the user's hooks on them.

    What is inside their attributes, such as a config, is read only when a pass begins. Blocks share that, and one
    rank's block may write to it, which the next block would take for a change on one rank alone.

    Attributes:
        hooked: Says why the whole block must gather: a module in it has a hook, or differs between the ranks.
        variant: Describes the modules that all ranks have in it, and then the settings that all have.
    """

    def __init__(self, block: Block) -> None:
        super().__init__(block.path)
        self._block, self._inventory = block, Inventory(block.module, with_own_hooks=block.module in block.styles)
        self.hooked: str | None = None
        self.variant: Variant = (), ()
        self._own, self._deep = Settings(is_deep=False), Settings(block.path, is_deep=True)
        self._deep_facts: Facts | None = None
        self._sources: tuple[Facts, ...] = ()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_deep_facts": None}  # a copy's config may be changed before its first pass

    def facts(self) -> Facts:
        listed, modules = self._inventory.facts(), self._inventory.modules
        if self._deep_facts is None:
            self._deep_facts = self._deep.facts(modules)
        if (sources := (listed, self._deep_facts, own := self._own.facts(modules))) != self._sources:
            self._sources, self._facts = sources, listed | self._deep_facts | own
        return self._facts

    def latest_change(self) -> str | None:
        self._deep_facts = None
        return super().latest_change()

    def likeness(self) -> Hashable:
        """Returns what is equal for blocks with the same settings. What cannot be read must be one object."""
        return self.variant, tuple(key for fact, key in self._deep.unread.items() if fact in self.variant[1])

    def adopt(self, uneven: Sequence[str]) -> None:
        block, inventory = self._block, self._inventory
        classes, settings = inventory.classes.values(), filter(is_setting, self._facts.values())
        self.variant = tuple(f for f in classes if f not in uneven), tuple(sorted(set(settings).difference(uneven)))
        causes = [*itertools.filterfalse(is_setting, uneven), *inventory.everywhere.values()]
        for (name, table, key), fact in inventory.hooks.items():
            if (module := inventory.modules[name]) in block.styles:
                show_whole_values(module, table, key, shows=fact not in uneven)
            if _is_between(block, name, module):
                causes.append(fact)
        self.hooked = _cause(causes[0]) if causes else None
