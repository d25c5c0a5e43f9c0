"""transformers models, against transformers itself."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models.plain import assert_same, fit, saved, trainer, weights
from support.models.tuner import AUTO, Tuner, small
from support.programs import published
from support.ranks import run
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_tp_ckpt import load_checkpoint, save_checkpoint

IDS = torch.tensor([[504, 3575, 282, 4649, 314, 42, 7]])


def on_meta(run, folder):
    with run.init_module(empty_init=True):
        return Tuner(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32))


@pytest.mark.parametrize(
    ("kind", "world"),
    [(kind, 2) for kind in ("llama", "qwen3", "phi3", "gemma2", "olmo2", "mistral", "gpt2")]
    + [("qwen3", 4)]
    + [
        pytest.param(kind, 4, marks=pytest.mark.slow)
        for kind in ("llama", "phi3", "gemma2", "olmo2", "mistral", "gpt2")
    ],
)
def test_fine_tuning_from_a_saved_folder_matches_one_process(kind, world):
    folder = os.path.abspath("model")
    AutoModelForCausalLM.from_config(small(kind)).save_pretrained(folder, max_shard_size="8KB")
    fit(truth := Tuner(AutoModelForCausalLM.from_pretrained(folder)), max_epochs=1, gradient_clip_val=1.0)

    def main(_):
        run = trainer(AUTO, max_epochs=1, gradient_clip_val=1.0)
        run.fit(module := on_meta(run, folder), ckpt_path="model")
        assert sum(isinstance(p, torch.distributed.tensor.DTensor) for p in module.parameters()) >= 9
        save_checkpoint("export", module, prefix="model")

    run(world, main)
    exported, report = AutoModelForCausalLM.from_pretrained("export", output_loading_info=True)
    assert not any(report.values())
    assert_same(weights(exported), weights(truth.model), 1e-5)


def test_a_model_built_whole_trains_and_one_built_on_meta_starts_as_transformers_would():
    small("gpt2", n_embd=64).save_pretrained(folder := os.path.abspath("config"))

    def whole(_):
        torch.manual_seed(0)
        return fit(Tuner(AutoModelForCausalLM.from_config(small("gpt2"))), AUTO, save="a.ckpt", max_epochs=1)

    def empty(_):
        run = trainer(AUTO, max_epochs=0)
        run.fit(module := on_meta(run, folder))
        save_checkpoint("block.pt", module.model.transformer.h[0])

    truth = weights(whole(None).lightning_module)
    run(2, whole)
    assert_same(saved("a.ckpt")["state_dict"], truth, 1e-5)
    run(2, empty)
    state = saved("block.pt")["state_dict"]
    assert [state[f"mlp.{name}.weight"].std() for name in ("c_fc", "c_proj")] == pytest.approx([0.02, 0.01], rel=0.1)
    assert state["ln_1.weight"].eq(1).all()


def test_stale_keys_are_ignored_and_old_names_followed():
    source = AutoModelForCausalLM.from_config(small("gpt2"))
    save_file(weights(source.transformer) | {"h.0.attn.bias": torch.ones(1)}, "gpt2.safetensors")
    report = load_checkpoint("gpt2.safetensors", module := Tuner(AutoModelForCausalLM.from_config(small("gpt2"))))
    assert_same(weights(module.model), weights(source))
    assert report.unexpected_keys == []

    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    state = {key: torch.randn_like(value) for key, value in weights(transformers.BertModel(config)).items()}
    save_file({key.replace("Norm.weight", "Norm.gamma"): value for key, value in state.items()}, "bert.safetensors")
    load_checkpoint("bert.safetensors", bert := transformers.BertModel(config))
    assert_same(weights(bert), state)


def test_an_export_replaces_the_weights_in_a_folder_and_keeps_the_rest():
    AutoModelForCausalLM.from_config(small("llama")).save_pretrained("folder")
    Path("folder/tokenizer.json").write_text("{}")
    for _ in range(2):
        save_checkpoint("folder", model := AutoModelForCausalLM.from_config(small("llama")))
        assert_same(weights(AutoModelForCausalLM.from_pretrained("folder")), weights(model))
    (shard,) = Path("folder").glob("*.safetensors")
    assert (
        json.loads(Path("folder/model.safetensors.index.json").read_text())["weight_map"].keys()
        == load_file(shard).keys()
    )
    assert Path("folder/tokenizer.json").exists()


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "degree", "by_url"),
    [
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", 3, False, marks=pytest.mark.slow),
        ("distilbert/distilgpt2", 2, True),
    ],
)
def test_a_published_model_gives_transformers_logits(name, degree, by_url):
    folder = published(name)
    with torch.no_grad():
        truth = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits

    def main(rank):
        run = trainer({"tp_plan": "auto"})
        location = "nowhere" if rank else f"hf://{name}" if by_url else folder
        return run.predict(on_meta(run, folder), torch.utils.data.DataLoader(IDS), ckpt_path=location)[0]

    for logits in run(degree, main, deadline=400):
        torch.testing.assert_close(logits, truth, atol=2e-4, rtol=1e-5)
