"""`tp_plan="auto"`: the plans that transformers models carry, and one for GPT-2, which has none."""

import math
from typing import Any

from torch import nn

from lightning_tp_ckpt._convert import huggingface

_GPT2 = {
    "wte": "embedding_rowwise",
    "h.*.attn.c_attn": "packed_colwise:1,1,1",
    "h.*.attn.c_proj": "rowwise",
    "h.*.crossattention.q_attn": "colwise",
    "h.*.crossattention.c_attn": "packed_colwise",
    "h.*.crossattention.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}


def auto_plan(root: nn.Module, degree: int) -> dict[str, str]:
    """Some of its patterns may match nothing: a model's plan also covers its optional modules."""
    plan: dict[str, str] = {}
    models = huggingface.models_in(root)
    for prefix, model in models.items():
        own = dict(model._tp_plan or {})
        for path, inner in model.named_modules():
            if huggingface.is_model(inner) and inner.base_model is inner:
                is_gpt2 = inner.config.model_type == "gpt2"
                if is_gpt2 or inner.config.base_model_tp_plan:
                    _check_heads(inner.config, type(model).__name__, degree)
                if is_gpt2:
                    own = {k: v for k, v in own.items() if not k.startswith(f"{path}.".lstrip("."))}
                    own |= {f"{path}.{pattern}".lstrip("."): style for pattern, style in _GPT2.items()}
        plan |= {prefix + pattern: style for pattern, style in own.items()}
    if not plan:
        found = ", ".join(type(model).__name__ for model in models.values())
        cause = f"{found} has no tensor-parallel plan" if found else "the module holds no transformers model"
        raise ValueError(f'tp_plan="auto" cannot be used: {cause}. Pass a dict of module pattern to style.')
    return plan


def _check_heads(config: Any, name: str, degree: int) -> None:
    heads = getattr(config, "num_attention_heads", None)
    if isinstance(heads, int):
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        common = math.gcd(heads, kv_heads)
        if common % degree:
            degrees = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise ValueError(
                f"{name} has {heads} attention heads and {kv_heads} key-value heads, which "
                f"tensor_parallel_size={degree} does not divide. The degrees that work are {degrees}."
            )


def count_local_heads(parent: Any, child: nn.Module, style: object, degree: int) -> None:
    """GPT-2's attention splits the fused projection by a width that it remembers, which must become the local one."""
    if type(parent).__name__ == "GPT2Attention" and child is parent.c_attn and str(style).startswith("packed_colwise"):
        _check_heads(parent.config, "GPT-2", degree)
        parent.split_size //= degree
        parent.num_heads //= degree
