"""`tp_plan="auto"`: the plans that transformers models carry, their experts, and plans for some that have none."""

from torch import nn

from lightning_tp_ckpt._convert import huggingface
from lightning_tp_ckpt._parallel import experts
from lightning_tp_ckpt._parallel.styles import WHOLE_EXPERTS, WITHIN_EXPERTS


def _block(path: str, columns: str, rows: str) -> dict[str, str]:
    return {f"{path}.{name}": "colwise" for name in columns.split()} | {f"{path}.{rows}": "rowwise"}


def _t5_stack(stack: str) -> dict[str, str]:
    layer = f"{stack}.block.*.layer.*"
    attention = _block(f"{layer}.*Attention", "q k v relative_attention_bias", "o")
    return attention | _block(f"{layer}.DenseReluDense", "wi wi_0 wi_1", "wo")


# By model type, for the base model. They replace what transformers has for the same patterns.
PLANS: dict[str, dict[str, str]] = {
    "bert": {"embeddings.word_embeddings": "embedding_rowwise"}
    | _block("encoder.layer.*.*attention", "self.query self.key self.value", "output.dense")
    | _block("encoder.layer.*", "intermediate.dense", "output.dense"),
    "falcon": {"word_embeddings": "embedding_rowwise"}
    | _block("h.*.self_attention", "query_key_value", "dense")
    | _block("h.*.mlp", "dense_h_to_4h", "dense_4h_to_h"),
    "gpt2": {
        "wte": "embedding_rowwise",
        "h.*.attn.c_attn": "packed_colwise:1,1,1",
        "h.*.attn.c_proj": "rowwise",
        "h.*.crossattention.c_attn": "packed_colwise",
    }
    | _block("h.*.crossattention", "q_attn", "c_proj")
    | _block("h.*.mlp", "c_fc", "c_proj"),
    "gpt_oss": _block("layers.*.self_attn", "q_proj k_proj v_proj sinks", "o_proj"),
    "opt": {"decoder.embed_tokens": "embedding_rowwise"}
    | _block("decoder.layers.*.self_attn", "q_proj k_proj v_proj", "out_proj")
    | _block("decoder.layers.*", "fc1", "fc2"),
    "t5": {"shared": "embedding_rowwise", "lm_head": "colwise_gather_output"} | _t5_stack("*coder"),
    "vit": _block("layers.*.attention", "q_proj k_proj v_proj", "o_proj") | _block("layers.*.mlp", "fc1", "fc2"),
}


def auto_plan(root: nn.Module) -> tuple[dict[str, str], set[nn.Module]]:
    """The plan, and the modules for which it is ours. Some patterns match nothing: they are for optional modules."""
    plan: dict[str, str] = {}
    ours: set[nn.Module] = set()
    models = huggingface.models_in(root)
    for prefix, model in models.items():
        plan |= {prefix + pattern: style for pattern, style in (model._tp_plan or {}).items()}
        for path, inner in model.named_modules():
            if huggingface.is_model(inner) and inner.base_model is inner and inner.config.model_type in PLANS:
                start = prefix + f"{path}.".lstrip(".")
                plan |= {start + pattern: style for pattern, style in PLANS[inner.config.model_type].items()}
                ours.update(inner.modules())
    if not plan and not any(map(experts.declares_layout, root.modules())):
        found = ", ".join(type(model).__name__ for model in models.values())
        cause = f"{found} has no tensor-parallel plan" if found else "the module holds no transformers model"
        raise ValueError(f'tp_plan="auto" cannot be used: {cause}. Pass a dict of module pattern to style.')
    return plan, ours


def style_for_experts(module: nn.Module, degree: int) -> str:
    """Whole experts, as transformers has them, if every rank gets as many."""
    uneven = experts.expert_count(module) % degree and not getattr(module, "has_post_expert_norm", False)
    return WITHIN_EXPERTS if uneven else WHOLE_EXPERTS
