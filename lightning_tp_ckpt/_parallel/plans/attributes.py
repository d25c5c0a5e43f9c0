"""A block's attributes during the check. It may leave results in them, such as an auxiliary loss or a statistic."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.memory import version_of
from lightning_tp_ckpt._base.names import MODULE_FIELDS, modules_in, prefixed_modules, unwrapped
from lightning_tp_ckpt._parallel.plans.block import Block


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
