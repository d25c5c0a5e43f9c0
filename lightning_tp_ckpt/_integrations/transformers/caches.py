"""Keeps the blocks of transformers' models from filling a cache of keys and values that a training step never reads.

Such a cache costs recomputed blocks their saving of memory, and keeps compiled ones from sharing a graph. The model's
own code still runs as on one device: with `use_cache=False` some models mask differently, and all return other tuples.
"""

from typing import NoReturn

import torch
from torch import nn

from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._integrations.transformers.models import is_model, models_in
from lightning_tp_ckpt._parallel.blocks.running import is_recomputed_or_compiled
from lightning_tp_ckpt._parallel.plans.calls import is_cache, unless_cache
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords

_SKIPPER = "_tp_ckpt_cache_skipper"


def skip_unasked_caches(root: nn.Module) -> None:
    """Hooks the models that support transformers' own checkpointing, unless a layer says that it reads the cache."""
    for outer in models_in(root).values():
        modules = modules_in(outer)
        reads_cache = any(getattr(module, "_can_checkpoint_with_cache", False) for module in modules)
        if reads_cache or not any(map(is_recomputed_or_compiled, modules)):
            continue
        skipper = vars(outer).setdefault(_SKIPPER, _Skipper())
        for model in (inner for inner in modules if is_model(inner) and inner.supports_gradient_checkpointing):
            blocks = [module for module in modules_in(model) if is_recomputed_or_compiled(module)]
            for block in (block for block in blocks if skipper.skip not in block._forward_pre_hooks.values()):
                block.register_forward_pre_hook(skipper.skip, with_kwargs=True)
            if blocks and skipper.enter not in model._forward_pre_hooks.values():
                model.register_forward_pre_hook(skipper.enter, with_kwargs=True)
                model.register_forward_hook(skipper.leave, always_call=True)


class _Skipper:
    """The hooks of one model, and of the models and blocks in it."""

    def __init__(self) -> None:
        self._is_asked: list[bool] = []  # for each call of a model that is under way
        self._skipped: list[object] = []

    def enter(self, _: nn.Module, args: Arguments, kwargs: Keywords) -> None:
        """Heeds only the outermost call's `use_cache`: a model may pass its config's default on to those in it."""
        by_caller = self._is_asked[-1] if self._is_asked else bool(kwargs.get("use_cache"))
        self._is_asked.append(by_caller or any(map(is_cache, (*args, *kwargs.values()))))

    def skip(self, _: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
        if not self._is_asked or self._is_asked[-1] or not torch.is_grad_enabled():
            return None
        self._skipped += filter(is_cache, (*args, *kwargs.values()))
        return tuple(map(unless_cache, args)), {name: unless_cache(value) for name, value in kwargs.items()}

    def leave(self, *_: object) -> None:
        """Makes any later use of a skipped cache an error: a call that went on from an empty one would be wrong."""
        del self._is_asked[-1:]
        while self._skipped:
            cache = self._skipped.pop()
            for name in list(vars(cache)):
                setattr(cache, name, _Unfilled())


class _Unfilled:
    """Takes the place of all that a skipped cache holds."""

    def __getattr__(self, *_: object) -> NoReturn:
        raise AttributeError(
            "this cache was not filled: under activation_checkpointing or compile, a call with gradients fills one "
            "only if it passes use_cache=True"
        )

    __len__ = __iter__ = __getitem__ = __getattr__
