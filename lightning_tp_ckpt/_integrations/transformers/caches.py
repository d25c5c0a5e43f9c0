"""Keeps transformers' models from filling a cache of keys and values that a training step has not asked for."""

import inspect

import torch
from torch import nn

from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._integrations.transformers.models import is_model, models_in
from lightning_tp_ckpt._parallel.blocks.running import is_recomputed_or_compiled
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords


def skip_unasked_caches(root: nn.Module) -> None:
    """Hooks the models whose blocks are recomputed, which a cache would cost memory, or compiled, which it prevents.

    It takes only those that support transformers' own checkpointing, which drops the cache too. Another model may
    compute something else without one: FSMT then masks later tokens.
    """
    for model in (inner for outer in models_in(root).values() for inner in modules_in(outer) if is_model(inner)):
        may_hook = model.supports_gradient_checkpointing and _without_cache not in model._forward_pre_hooks.values()
        if may_hook and any(map(is_recomputed_or_compiled, modules_in(model))):
            model.register_forward_pre_hook(_without_cache, with_kwargs=True)


def _without_cache(model: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
    from transformers import Cache

    if not torch.is_grad_enabled() or kwargs.get("use_cache") is not None:
        return None
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    given = {name: value for name, value in (*zip(names, args, strict=False), *kwargs.items()) if value is not None}
    if "use_cache" not in names[len(args) :] or any(isinstance(value, Cache) for value in given.values()):
        return None
    if "position_ids" in given and "attention_mask" not in given:  # only without a cache do they part packed sequences
        return None
    return args, kwargs | {"use_cache": False}
