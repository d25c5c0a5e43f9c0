"""diffusers' folders, against its own `from_pretrained`."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models.plain import assert_same, weights, world_mesh
from support.ranks import run
from torch import nn

from lightning_tp_ckpt import CheckpointError, apply_tp_plan, load_checkpoint, save_checkpoint

diffusers = pytest.importorskip("diffusers")


def transformer(seed):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=3)


def pretrained(folder, **options):
    return weights(diffusers.DiTTransformer2DModel.from_pretrained(folder, **options))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 5000}, {"safe_serialization": False}])
def test_the_plain_files_go_before_a_variants(options):
    transformer(1).save_pretrained("unet", **options)
    transformer(2).half().save_pretrained("unet", variant="fp16", max_shard_size=3000)
    load_checkpoint("unet", model := transformer(0))
    assert_same(weights(model), pretrained("unet"))
    load_checkpoint("unet/diffusion_pytorch_model.safetensors.index.fp16.json", model)
    assert_same(weights(model), pretrained("unet", variant="fp16"))


def test_of_variants_alone_one_loads_and_two_need_a_choice():
    transformer(1).save_pretrained("unet", variant="ema", max_shard_size=5000)
    load_checkpoint("unet", model := transformer(0))
    assert_same(weights(model), pretrained("unet", variant="ema"))
    transformer(2).save_pretrained("unet", variant="fp16", max_shard_size=5000)
    with pytest.raises(CheckpointError, match="several indexes(.|\n)*Give the path of one"):
        load_checkpoint("unet", model)


def test_a_vae_with_the_old_names_of_its_attention_loads():
    def vae():
        return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)

    (published := vae()).save_pretrained("vae")
    state = load_file(path := "vae/diffusion_pytorch_model.safetensors")
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {key.replace(new, old): value.clone() for key, value in state.items()}
    save_file(state, path)
    load_checkpoint("vae", model := vae())
    assert_same(weights(model), weights(published))


def test_exports_of_a_sharded_model_open_with_from_pretrained(command):
    transformer(1).save_pretrained("export")  # an earlier model, which must not hide the new one
    shutil.copytree("export", "own")

    def main(_):
        plan = {"transformer_blocks.*.ff.net.0.proj": "colwise", "transformer_blocks.*.ff.net.2": "rowwise"}
        module = nn.ModuleDict({"unet": apply_tp_plan(transformer(0), world_mesh(), plan), "other": nn.Linear(1, 1)})
        save_checkpoint("export", module, prefix="unet")
        save_checkpoint("run.ckpt", module)
        module.unet.save_pretrained("own")

    run(2, main)
    command("export", "run.ckpt", "from_file")
    for folder in ("export", "own", "from_file"):
        assert_same(pretrained(folder), weights(transformer(0)))
    assert "diffusion_pytorch_model.safetensors" not in os.listdir("export")


def test_an_export_in_16_bits_keeps_in_32_what_diffusers_keeps_so():
    (model := transformer(0))._keep_in_fp32_modules = ["proj_out_2"]
    save_checkpoint("export", model, dtype=torch.bfloat16)
    (file,) = [name for name in os.listdir("export") if name.endswith(".safetensors")]
    state = model.state_dict()
    assert_same(load_file(f"export/{file}"), {k: v if "proj_out_2" in k else v.bfloat16() for k, v in state.items()})
