"""`export --format torch` and `average`."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file, save_file
from support.jobs.released import llama
from support.models.foreign import Tagger
from support.models.plain import Net, SelfSharding, assert_same, fit, saved, weights, world_mesh
from support.ranks import alone, peak_growth, run

from lightning_tp_ckpt import apply_tp_plan


def test_stock_lightning_resumes_the_export_of_a_sharded_folder(command):
    home = os.getcwd()

    def main(_):
        ours = {"save_distributed_checkpoint": True}
        stock = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        for name, strategy in (("ours", ours), ("stock", stock)):
            fit(SelfSharding(), strategy, save=f"{home}/{name}", max_epochs=1)

    def resume():
        fit(unbroken := Net(), max_epochs=2)
        for name in ("ours", "stock"):
            trainer = fit(model := Net(seed=1), ckpt_path=f"{name}.ckpt", max_epochs=2)
            assert trainer.global_step == unbroken.global_step
            assert_same(weights(model), weights(unbroken), atol=1e-4)

    run(2, main)
    for name in ("ours", "stock"):
        command("export", name, f"{name}.ckpt")
    alone(resume)
    assert "optimizer state" in command("export", "ours", "cut.ckpt", "--prefix", "blocks", code=1)
    assert "pass --format" in command("export", "ours", "llama-3.1", code=1)


def test_average_takes_the_mean_of_any_formats(command):
    def state(value, **changes):
        tied = torch.full((3, 2), value)
        rest = {"half": torch.tensor([60000 + 64 * value]).half(), "count": torch.tensor(int(value))}
        return {"embed": tied, "head": tied, "ids": torch.arange(3), **rest, **changes}

    torch.save(state(1.0), "a.pt")
    save_file({key: value.clone() for key, value in state(2.0).items()}, "b.safetensors")
    torch.save({"state_dict": state(6.0), "hyper_parameters": {"size": 3}, "optimizer_states": [{}]}, "c.ckpt")
    expected = state(3.0, count=torch.tensor(6))
    command("average", "a.pt", "b.safetensors", "c.ckpt", "--output", "mean.ckpt")
    assert_same((mean := saved("mean.ckpt"))["state_dict"], expected)
    assert mean["hyper_parameters"] == {"size": 3} and "optimizer_states" not in mean
    command("average", "a.pt", "c.ckpt", "--output", "mean.safetensors", "--dtype", "float64")
    found = load_file("mean.safetensors")
    assert "head" not in found  # it is still tied
    assert_same(found["embed"], torch.full((3, 2), 3.5, dtype=torch.float64))
    faults = {"has extra": {"extra": torch.ones(1)}, "shapes (3, 2) and (1,)": {"head": torch.ones(1)}}
    for text, changes in (faults | {"int64 have no mean": {"ids": torch.arange(1, 4)}}).items():
        torch.save(state(1.0, **changes), "other.pt")
        assert text in command("average", "a.pt", "other.pt", "--output", "wrong.pt", code=1)
    assert not os.path.exists("wrong.pt")


def test_a_checkpoint_without_its_frozen_weights_is_not_converted(command):
    torch.save(Tagger().state_dict(), "base.pt")
    strategy = {"initial_weights": "base.pt", "exclude_frozen_parameters": True}
    run(1, lambda _: fit(Tagger(), strategy, save="tuned.ckpt", max_epochs=1))
    for arguments in (("export", "tuned.ckpt", "out.pt"), ("average", "tuned.ckpt", "base.pt", "--output", "out.pt")):
        assert "exclude_frozen_parameters, and lacks frozen." in command(*arguments, code=1)


@pytest.mark.parametrize("arguments", [("export", "0.pt", "out.pt"), ("average", "0.pt", "1.pt", "--output", "out.pt")])
def test_memory_is_constant(arguments, command):
    for number in range(2):
        torch.save({"weight": torch.full((2**12, 2**12), 1.0 + 2 * number)}, f"{number}.pt")
    assert alone(lambda: peak_growth(lambda: command(*arguments))) < (48 if "export" in arguments else 96)
    assert saved("out.pt")["state_dict"]["weight"].eq(1 if "export" in arguments else 2).all()


def test_shards_without_the_last_ranks_file_are_not_exported(command):
    home = os.getcwd()

    def main(_):
        state = apply_tp_plan(llama(), world_mesh(), "auto").state_dict()
        del state["lm_head.weight"]  # it is tied
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"{home}/shards", save_distributed=True))

    run(2, main)
    llama().config.save_pretrained("shards")
    command("export", "shards", "whole.safetensors")
    assert_same(load_file("whole.safetensors")["model.embed_tokens.weight"], llama().model.embed_tokens.weight.data)
    os.remove("shards/shard-00002-model-00001-of-00001.safetensors")
    assert "A rank's file is missing" in command("export", "shards", "cut.safetensors", code=1)
    assert not os.path.exists("cut.safetensors")
