"""Finds what a block's call leaves besides its plain outputs, such as an auxiliary loss. That must be whole too."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS, modules_in, prefixed_modules, unwrapped
from lightning_tp_ckpt._base.state import members_of
from lightning_tp_ckpt._base.trees import dotted, walk
from lightning_tp_ckpt._base.variables import variables_of
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.calls import is_cache

# A kept value must be the same whether or not the block is cut. One that is only left may be this rank's part of a
# cache, and need be the same only if its shape is. In a call with gradients, nothing is a cache unless it is named so.
KEPT, LEFT = "kept", "left"
DEPTH = 6  # of the objects within objects that are searched

_KEYS_AND_VALUES = re.compile("cache|kv|key_value")
_Found = tuple[str, str, Any, bool]  # one of those, a name, the value, and whether "auto" has proposed its block


class KeptValues:
    """Notes what the blocks in `root` and its arguments hold, before a call in a sandbox."""

    def __init__(self, root: nn.Module, arguments: object, blocks: Sequence[Block], trains: bool) -> None:
        cut = [block for block in blocks if len(block.members) > 1]
        # By id, since a metric's hash changes with its state.
        proposed = {id(m): block.is_proposed for block in cut for m in modules_in(block.module)}
        self._root, self._arguments, self._trains = root, arguments, trains
        self._modules = [(prefix, m, proposed[id(m)]) for prefix, m in prefixed_modules(root) if id(m) in proposed]
        self._is_cut, self._is_proposed = id(root) in proposed, proposed.get(id(root), False)
        self._variables = variables_of(root) if self._is_cut else {}
        self._before = {(how, name): (value, _version(value)) for how, name, value, _ in self._held()}

    def written(self, result: object, losses: Sequence[Tensor]) -> Iterator[tuple[tuple[str, str], Tensor]]:
        """Yields what the call has left. The author of a plan may mean to keep shards, so there only losses count.

        Args:
            losses: All that the call has computed and that are still held, as by a global.
        """
        found = list(self._held())
        if self._is_cut:
            found += self._returned(result)
            known = set(map(id, (*tensors_of(result), *(value for _, _, value, _ in found))))
            for number, loss in enumerate(loss for loss in losses if id(loss) not in known):
                found.append((LEFT, f"a place outside it (loss {number})", loss, False))
        for how, name, value, is_proposed in found:
            old, version = self._before.get((how, name), (None, None))
            if _version(value) != version or value is not old:
                tensor = torch.as_tensor(value)
                if is_proposed or (tensor.requires_grad and tensor.numel() == 1):
                    yield (how, name), tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()

    def _held(self) -> Iterator[_Found]:
        for prefix, module, is_proposed in self._modules:
            own = {name: value for name, value in vars(module).items() if name not in MODULE_FIELDS}
            for name, value in (*own.items(), *module._buffers.items()):
                for number, item in enumerate([value] if type(value) is float else tensors_of(value)):
                    path = unwrapped(prefix + name) + f"[{number}]" * bool(number)
                    yield KEPT, path, item, is_proposed
        if self._is_cut:
            variables = {name: variable.value for name, variable in self._variables.items()}
            roots = {"its arguments": self._arguments, "its own": self._root, "the variable": variables}
            for place, tensor in walk(roots, Tensor, _unless_cache, max_depth=DEPTH):
                if _is_dense(tensor):
                    name = dotted(place)
                    if self._trains and not _KEYS_AND_VALUES.search(name):
                        yield KEPT, name, tensor, self._is_proposed
                    else:
                        yield LEFT, f"{name} {list(tensor.shape)}", tensor, self._is_proposed

    def _returned(self, result: object) -> Iterator[_Found]:
        """Yields the numbers in a result, and the tensors in objects that cannot be rebuilt with whole ones."""
        known = set(map(id, (*tensors_of(result), *(value for value, _ in self._before.values()))))
        given = {id(node) for _, node in walk([self._arguments], object, members_of, max_depth=DEPTH)}

        def members(node: object) -> Iterable[tuple[Hashable, object]]:
            return () if id(node) in given or isinstance(node, nn.Module) else _unless_cache(node)

        for place, value in walk({"its result": result}, object, members, max_depth=DEPTH):
            if type(value) is float or (_is_dense(value) and id(value) not in known):
                yield KEPT, dotted(place), value, self._is_proposed


def _unless_cache(node: object) -> Iterable[tuple[Hashable, object]]:
    return () if is_cache(node) else members_of(node)


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def _version(value: Tensor | float) -> int:
    return version_of(value) if isinstance(value, Tensor) else 0
