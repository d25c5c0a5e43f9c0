"""Tiny random transformers models, made by shrinking each family's default config."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import CONFIG_MAPPING, modeling_auto

WIDTH, HEADS, HEAD_DIM, VOCAB, LENGTH = 64, 4, 16, 128, 12

# The first pattern that matches a setting's whole name gives its greatest value.
_SIZES = {
    r"num_feat_extract_layers|encoder_hidden_dim|blocks_per_stage": 1024,
    r"num_conv_pos_embedding_groups": 2,
    r"num_conv_pos_embeddings": 8,
    r".*vocab_size.*|codebook_size|num_embeddings": VOCAB,
    r".*(qk_rope|qk_nope)_head_dim|rotary_dim": HEAD_DIM // 2,
    r".*head_dim|d_kv|dim_head|mamba_d_head|.*_lora_rank|hc_lowrank|.*state_size|mamba_d_state": HEAD_DIM,
    r"mamba_n_heads|mamba_num_heads": 2 * WIDTH // HEAD_DIM,
    r"mamba_d_ssm": 2 * WIDTH,
    r"linear_num_key_heads|.*n_groups|o_groups|n_group|num_expert_group": 2,
    r".*heads|n_head": HEADS,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|zero_expert_num": 2,
    r"topk_group": 1,
    r".*num_(local_)?experts|n_routed_experts": 4,
    r".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|d_ff|mlp_dim|share_expert_dim|n_inner": 96,
    r".*hidden_(size|dim).*|.*embed(ding)?_dim|d_model|n_embd|projection_dim|(projector_\w+|output|\w+_out)_dim": WIDTH,
    r"(base|latent|output|nemo_conv)_channels|hidden_sizes|conv_dim|codebook_dim|adapter_in(put_size|_dim)": WIDTH,
    r"num_filters|index_kpool": 4,
    r"(mamba_|)chunk_size|sliding_window(_size)?|index_topk": 8,
    r".*_layers|num_layers_per_stack|n_layer|depth|num_blocks": 2,
    r"first_k_dense_replace": 1,
    r"max_position_embeddings|n_positions|position_embedding_size": 256,
    r"dim|condition_dim|emb_dim|intra_bottleneck_size|d_latents|embed_dim_per_stage": WIDTH,
    r"backbone_channel_list|d_embed|hidden_features": WIDTH,
    r"mask_feature_size|.*_embed_size|embedding_size|.*model_dim": WIDTH,
    r"d_inner|dff|.*dim_feedforward|.*feed_?forward_(dim|size)|.*linear_units|.*_ff_dim|mlp_size": 96,
    r"d_head|head_size|attention_head_size|kv_channels": HEAD_DIM,
    r"depths|.*_depths?|block_sizes|layers_per_block|n_layers|.*num_.*layers?": 2,
    r"max_source_positions|num_(object_)?queries|num_detection_tokens|num_latents": 16,
    r"num_frames|frames_per_clip": 4,
}
_SHRUNK_LISTS = "intermediate_size|hidden_sizes|conv_dim|heads|token_id"
_SHRUNK_LISTS += "|depths|block_sizes|embed_dims?$|_dim_per_stage|backbone_channel"
_EQUAL = {"upsample_groups": "hidden_size", "true_hidden_size": "intra_bottleneck_size"}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16] * 4, "depths": [1] * 4}
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "depth")

# The defaults leave these unset, and the model cannot be built without them.
_REQUIRED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_DIM, "indexer_budget": 8}
_TOWER = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": HEAD_DIM}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}


def _mrope(*sections):
    return {"rope_parameters": {"mrope_section": list(sections)}}


# What shrinking gets wrong, and features that published models use and the defaults leave off. By model type.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "clip_vision_model": {"image_size": 64},
    "cohere": {"use_qk_norm": True},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": _EXPERTS,
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2),
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "falcon_h1": {"mamba_d_head": HEAD_DIM},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "apertus1p5": {
        "image_token_offset": 64,
        "audio_token_offset": 96,
        "vision_config": {"codebook_size": 32},
        "audio_config": {"codebook_size": 32},
    },
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "gemma4": {"vision_config": {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 1} | _TOWER},
    "gemma4_text": {"enable_moe_block": True} | _EXPERTS,
    "glm4_moe": {"use_qk_norm": True},
    "glm4v_moe_text": _mrope(2, 1, 1),
    "granite4_vision": {"deepstack_layer_map": [], "spatial_target_layers": [], "downsample_rate": "1/2"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_vl_text": {"head_dim": HEAD_DIM} | _mrope(2, 2, 2, 2),
    "hy_v4_vl_text": _mrope(2, 1, 1),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "index_layers": [1],
        "index_num_heads": 2,
        "kv_source_layers": [0, 1],
        "layer_types": ["sliding_attention", "indexed_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": {"image_size": 56, "vision_output_dim": WIDTH, "intermediate_size": 4 * WIDTH},
    "phi": {"qk_layernorm": True},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 8},
    "t5": {"feed_forward_proj": "gated-gelu", "is_gated_act": True},
    "vit": {"image_size": 32},
}
_SERIES = {"prediction_length": 4, "context_length": 8, "lags_sequence": [1], "num_time_features": 1, "feature_size": 4}
_SETTINGS |= dict.fromkeys(("autoformer", "informer", "time_series_transformer"), _SERIES)
_SETTINGS |= {family: {"window_size": 2} for family in ("swin", "donut-swin", "maskformer-swin")}
_SETTINGS |= {family: {"adapter_config": {"vision_feature_layer": [1, 0]}} for family in ("molmo2", "molmo3")}
# With a cache they would accept a mask of the wrong length, which they refuse once recomputation drops the cache.
_SETTINGS |= {family: {"use_cache": False} for family in ("speecht5", "voxtral_realtime_encoder")}
_SETTINGS |= {"voxtral_realtime": {"audio_config": {"use_cache": False}}}
_SETTINGS |= {
    "align_vision_model": {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320},
    "bridgetower_vision_model": {"hidden_size": 128},
    "bridgetower": {"hidden_size": 128, "text_config": {"hidden_size": 128}},
    "big_bird": {"attention_type": "original_full"},  # it switches to that on so few tokens
    "bigbird_pegasus": {"attention_type": "original_full"},
    "blip_2_qformer": {"num_attention_heads": HEADS},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 100, "IMGIMGBZ": 101}},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}},
    "decision_transformer": {"n_head": HEADS},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "efficientloftr": {"out_features": [16, 32, WIDTH]},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1, "mask_token_id": 2},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lilt": {"hidden_size": 96},
    "mgp-str": {"image_size": [32, 32]},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "perceiver": {"image_size": 8, "d_model": WIDTH},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": WIDTH},
    "reformer": {"axial_pos_embds": False, "is_decoder": False, "attn_layers": ["local", "local"]},
    "vits": {"upsample_initial_channel": 32, "flow_size": 16, "spectrogram_bins": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 2 * WIDTH,
    },
}
_SETTINGS |= {family: {"head_dim": HEAD_DIM} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")}
_SETTINGS |= {
    f"{family}_text": _mrope(2, 3, 3)
    for family in ("glm4v", "glm_image", "glm_ocr", "paddleocr_vl", "qwen2_5_omni", "qwen2_5_vl", "qwen2_vl")
}


# The families that are made of others, and have no defaults.
_MUSICGEN = {"text_encoder": "t5", "audio_encoder": "encodec"}
_PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "trocr"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
    "musicgen": _MUSICGEN | {"decoder": "musicgen_decoder"},
    "musicgen_melody": _MUSICGEN | {"decoder": "musicgen_melody_decoder"},
}


def model_class(family):
    """The class that people fine-tune, or `None` for a config that only describes a part of some model."""
    tasks = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "")
    others = sorted(name for name in vars(modeling_auto) if re.fullmatch("MODEL_FOR_.*_NAMES", name))
    for table in (*(f"MODEL_{task}MAPPING_NAMES" for task in tasks), *others):
        if name := getattr(modeling_auto, table).get(family):
            return name if isinstance(name, str) else name[0]
    return None


def families():
    """Every model type that has a model class."""
    return sorted(filter(model_class, CONFIG_MAPPING.keys()))


def _shrunk_value(name, value):
    if isinstance(value, float) and re.search("drop|jitter|mask_.*prob", name):
        return 0.0
    if isinstance(value, list) and value and re.search(_SHRUNK_LISTS, name):
        return [_shrunk_value(name, item) for item in value]
    if type(value) is not int:
        return _REQUIRED.get(name) if value is None else value
    if re.search(r"_(token_id|token_index)$", name):
        return value if value < 3 else VOCAB - 1 - sum(name.removesuffix("_id").removesuffix("_index").encode()) % 61
    if re.fullmatch(r"(?!.*(key_value|kv|index)).*heads", name) and 0 < value < HEADS and value % 2:
        return value + 1
    return next((min(value, most) for pattern, most in _SIZES.items() if re.fullmatch(pattern, name)), value)


def _shrunk(old):
    new = {name: _shrunk(v) if isinstance(v, dict) else _shrunk_value(str(name), v) for name, v in old.items()}
    for prefix in ("", "swa_"):
        heads, kv_heads = (old.get(f"{prefix}num_{kind}_heads") for kind in ("attention", "key_value"))
        if isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads < heads:
            new[f"{prefix}num_key_value_heads"] = min(kv_heads, HEADS // 2)
    if old.get("qk_rope_head_dim") and old.get("head_dim") == old["qk_rope_head_dim"]:
        new["head_dim"] = new["qk_rope_head_dim"]
    if depth := next((name for name in _DEPTHS if isinstance(old.get(name), int)), None):
        # One layer of each kind, and at least two.
        lists = [name for name, value in old.items() if isinstance(value, list) and len(value) == old[depth] > 3]
        kinds = [tuple(str(old[name][n]) for name in lists) for n in range(old[depth])]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, old[depth] - 1]
        new |= {depth: len(kept)} | {name: [new[name][n] for n in kept] for name in lists}
        if layers := new.get("per_layer_config"):
            new["per_layer_config"] = {kept.index(int(n)): layer for n, layer in layers.items() if int(n) in kept}
    for name in ("image_size", "img_size", "crop_size"):
        size, patch = old.get(name), old.get("patch_size")
        if type(size) is int:
            new[name] = min(size, 4 * patch if type(patch) is int and patch > 8 else 64)
    if old.get("stage_names") and "num_hidden_layers" in old:  # a backbone, with a layer for each of its outputs
        depth = max(2, count := len(old["out_indices"] or [1]))
        new |= {"num_hidden_layers": depth, "out_indices": list(range(depth - count + 1, depth + 1))}
        new = {name: value for name, value in new.items() if name not in ("stage_names", "out_features")}
    if old.get("model_type") == "timm_backbone":
        return _RESNET | {"out_indices": old.get("out_indices") or [4]}
    for name, other in _EQUAL.items():
        new |= {name: new[other]} if name in old and old[name] == old.get(other) else {}
    if sections := old.get("mrope_section"):
        pairs = int(HEAD_DIM * old.get("partial_rotary_factor", 1) / 2)
        new["mrope_section"] = [(pairs + n) // len(sections) for n in range(len(sections))][::-1]
    return _merged(new, _SETTINGS.get(old.get("model_type"), {}))


def _merged(settings, changes):
    inner = {k: _merged(settings[k], v) for k, v in changes.items() if v and isinstance(settings.get(k), dict)}
    return settings | changes | inner


def tiny_config(family, **changes):
    kind, parts = CONFIG_MAPPING[family], _PARTS.get(family, {})
    default = kind(**{name: CONFIG_MAPPING[part]().to_dict() for name, part in parts.items()})
    return kind.from_dict(_merged(_shrunk(default.to_dict()), changes))


def tiny_model(family, **changes):
    """Every parameter is disturbed, since biases of zero and norms of one would hide mistakes."""
    config, kind = tiny_config(family, **changes), getattr(transformers, model_class(family))
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in kind._from_config(config).parameters())
    assert count < 3e7, f"it still has {count} parameters"
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def _image(config, generator):
    """The arguments of `get_image_features`."""
    tower, family = config.vision_config, config.model_type
    if family in ("llama4", "llava"):
        return (torch.randn(1, 3, tower.image_size, tower.image_size, generator=generator),)
    frames = getattr(tower, "patch_temporal", 2 if family == "qwen3_vl_moe" else 1)
    patches = torch.rand(36, frames * 3 * tower.patch_size**2, generator=generator)
    if family == "gemma4":
        return patches[None], torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    return patches, torch.tensor([[1, 6, 6]])


def outputs_of(model):
    """The logits or last hidden state for fixed inputs, followed by any image features, as one vector."""
    generator = torch.Generator().manual_seed(1)
    accepted = inspect.signature(model.forward).parameters
    if model.config.model_type == "vit":
        return model(torch.randn(2, 3, 32, 32, generator=generator))[0].flatten()
    if "input_ids" not in accepted:
        raise TypeError("it takes no text")
    ids = torch.randint(3, VOCAB // 2, (2, LENGTH), generator=generator)
    extra = {"decoder_input_ids": ids.flip(1)} if "decoder_input_ids" in accepted else {}
    output = model(input_ids=ids, **extra)
    outputs = [output.logits if "logits" in output else output[0]]
    if model.config.model_type in (
        "ernie4_5_vl_moe",
        "gemma4",
        "llama4",
        "llava",
        "muse_glimmer",
        "muse_spark",
        "qwen3_vl_moe",
    ):
        features = model.get_image_features(*_image(model.config, generator))
        outputs += list(features.pooler_output if features.pooler_output is not None else features[0])
    return torch.cat([tensor.flatten() for tensor in outputs])
