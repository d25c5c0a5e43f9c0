"""Keeps a block's hooks seeing whole values, whenever they were registered.

A hook on one of its layers has them gathered for it. For one on any other module in it, the whole block gathers. Both
take all ranks, so a hook that only some ranks have, as after `wandb.watch` on rank 0, sees this rank's part.
"""

from collections.abc import Collection, Iterable, Iterator

from torch import nn

from lightning_tp_ckpt._parallel.adapters import first_answer
from lightning_tp_ckpt._parallel.choices import FOR_LAYERS
from lightning_tp_ckpt._parallel.passes import Compared, Facts
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.styles.hooks import function_of, hooks_of, show_whole_values

Modules = Iterable[tuple[str, nn.Module]]


def users_hooks(modules: Modules) -> Facts:
    """Describes the user's hooks on the named modules, each by the module's name, its table and its key there."""
    return {
        (name, table, key): f"{name} {table} {_source_of(function)}"
        for name, table, key, function in _hooks_on(modules)
        if not _is_of_library(function)
    }


def library_records_heads() -> bool:
    return bool(first_answer(lambda adapter: adapter.records_heads()))


def hooked_by_library(block: Block) -> str | None:
    """Names a module between the block's layers on which a library of models has a hook."""
    modules = ((name, module) for name, module in block.module.named_modules() if _is_between(block, name, module))
    return next((name for name, *_, function in _hooks_on(modules) if _is_of_library(function)), None)


def _hooks_on(modules: Modules) -> Iterator[tuple[str, str, int, object]]:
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


class BlockHooks(Compared):
    """The user's hooks in one block.

    Attributes:
        between: Names a module between the block's layers on which all ranks have one.
    """

    def __init__(self, block: Block) -> None:
        super().__init__(block.path)
        self._block = block
        modules = block.module.named_modules()
        self._modules = {name: m for name, m in modules if m in block.styles or _is_between(block, name, m)}
        self.between: str | None = None

    def facts(self) -> Facts:
        return users_hooks(self._modules.items())

    def adopt(self, common: Collection[str], are_equal: bool) -> None:
        self.between = None
        for (name, table, key), fact in self.facts().items():
            if (module := self._modules[name]) in self._block.styles:
                show_whole_values(module, table, key, shows=fact in common)
            if fact in common and _is_between(self._block, name, module):
                self.between = self.between or name
