"""Turns `sequence_parallel` on for a sharded model, and keeps what the model returns whole."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import modules_in, pattern_of
from lightning_tp_ckpt._parallel.blocks.repeated import repeated_blocks
from lightning_tp_ckpt._parallel.sequence import tokenwise
from lightning_tp_ckpt._parallel.sequence.shard import TokenShard, whole
from lightning_tp_ckpt._parallel.styles.local_style import LocalStyle, style_of


def cut_sequences(model: nn.Module) -> None:
    tokenwise.register()
    new = {m: style for m in modules_in(model) if (style := style_of(m)) and not style.sequence_parallel}
    if not new and _styles_in(model):
        return
    for style in new.values():
        style.sequence_parallel = True
    blocks = repeated_blocks(model)
    kinds: dict[object, list[str]] = {}
    for path, block in blocks.items():
        kinds.setdefault((pattern_of(path), type(block), len(_styles_in(block))), []).append(path)
    for paths in kinds.values():
        pattern, block = pattern_of(paths[0]) if len(paths) > 1 else paths[0], blocks[paths[0]]
        if not any(style.sums_output for style in _styles_in(block)):
            _say(pattern, "the plan gives it no rowwise layer")
        else:
            _FirstOutput(pattern, block)
    if not blocks and not any(style.sums_output for style in _styles_in(model)):
        _say("the model", "the plan gives it no rowwise layer")
    inside = {module for block in blocks.values() for module in modules_in(block)}
    outputs = _WholeOutputs()
    for module in modules_in(model):
        if module is model or (
            module not in inside and module not in new and not new.keys().isdisjoint(modules_in(module))
        ):
            module.register_forward_pre_hook(outputs.enter)
            module.register_forward_hook(outputs.leave, always_call=True)


def _styles_in(module: nn.Module) -> list[LocalStyle]:
    return [style for inner in modules_in(module) if (style := style_of(inner)) is not None]


def _say(pattern: str, reason: str) -> None:
    if dist.get_rank() == 0:
        log.info(f"sequence_parallel does not apply to {pattern}, since {reason}. Each rank holds all its tokens.")


def _has_shards(output: object) -> bool:
    return any(isinstance(leaf, TokenShard) for leaf in tensors_of(output))


class _FirstOutput:
    """Says so if a block's first output in training is whole."""

    def __init__(self, pattern: str, block: nn.Module) -> None:
        self._pattern, self._is_due = pattern, True
        block.register_forward_hook(self._look)

    def _look(self, block: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling() and self._is_due and block.training:
            self._is_due = False
            if not _has_shards(output):
                _say(self._pattern, "its output is not computed token by token from a rowwise layer's")


class _WholeOutputs:
    """Gathers the output of the outermost module that is called. One inside it hands its shard on, as to a head."""

    def __init__(self) -> None:
        self._outermost: int | None = None

    def enter(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and self._outermost is None:
            self._outermost = id(module)

    def leave(self, module: nn.Module, args: object, output: Any) -> Any:
        if not torch.compiler.is_compiling():
            if self._outermost not in (None, id(module)):
                return None
            self._outermost = None
        return mapped(output, whole) if _has_shards(output) else None
