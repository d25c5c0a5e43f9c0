"""Files that transformers' Trainer, accelerate, torchtitan, Megatron and compressed-tensors wrote themselves."""

import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.models.foreign import PLAN, SAVED_AT, STEPS, TOKENS, TRAINERS, Tagger, model_for, train
from support.models.plain import assert_same, saved, weights, world_mesh
from support.ranks import alone, failure, run
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_tp_ckpt import CheckpointError, apply_tp_plan, load_checkpoint


def test_a_run_of_accelerate_or_transformers_goes_on():
    def write():
        from accelerate import Accelerator
        from transformers import Trainer, TrainingArguments

        class Wrapped(Tagger):
            def forward(self, tokens):
                return {"loss": super().forward(tokens)}

        for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
            del os.environ[name]
        settings = {"max_steps": STEPS, "save_steps": SAVED_AT, "max_grad_norm": 0, "per_device_train_batch_size": 1}
        arguments = TrainingArguments(".", **settings, use_cpu=True, report_to=[], train_sampling_strategy="sequential")
        model = Wrapped()
        model.head.weight = nn.Parameter(model.head.weight.clone())  # safetensors refuses a tie
        data = [{"tokens": tokens} for tokens in TOKENS]
        Trainer(model, arguments, lambda rows: rows[0], data, optimizers=model.optimizer()).train()
        optimizer, scheduler = (other := Tagger()).optimizer()
        (accelerator := Accelerator(cpu=True)).prepare(other, optimizer, scheduler)
        train(other, optimizer, scheduler, range(SAVED_AT))
        accelerator.save_state("accelerate")
        train(other, optimizer, scheduler, range(SAVED_AT, STEPS))
        return {"checkpoint-3": weights(model), "accelerate": weights(other)}

    def main(_):
        for folder, final in expected.items():
            model = Tagger(seed=1)
            if folder == "checkpoint-3":
                model.head.weight = nn.Parameter(model.head.weight.clone())
            optimizer, scheduler = apply_tp_plan(model, world_mesh(), PLAN).optimizer()
            load_checkpoint(folder, model, optimizer=optimizer, lr_scheduler=scheduler)
            train(model, optimizer, scheduler, range(SAVED_AT, STEPS))
            assert_same(weights(model), final, atol=2e-5)

    expected = alone(write)
    run(2, main)
    Path("accelerate/optimizer.bin").write_text("The weights alone do not depend on this file.")
    load_checkpoint("accelerate", Tagger())


def test_a_run_of_accelerate_under_fsdp_goes_on():
    def write(rank):
        from accelerate import FullyShardedDataParallelPlugin, PartialState
        from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

        state = PartialState(cpu=True)
        optimizer, scheduler = fully_shard(model := Tagger(), mesh=world_mesh()).optimizer()
        train(model, optimizer, scheduler, range(SAVED_AT))
        for folder, kind in kinds.items():
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
            save_fsdp_model(plugin, state, model, folder, use_dcp=folder != per_rank)
            save_fsdp_optimizer(plugin, state, optimizer, model, folder, use_dcp=folder != per_rank)
            if rank == 0:
                torch.save(scheduler.state_dict(), f"{folder}/scheduler.bin")
        train(model, optimizer, scheduler, range(SAVED_AT, STEPS))
        return weights(model)

    def main(_):
        assert "is one rank's shard of a DTensor" in failure(load_checkpoint, per_rank, Tagger())
        for folder in (full, sharded):
            optimizer, scheduler = apply_tp_plan(model := Tagger(seed=1), world_mesh(), PLAN).optimizer()
            load_checkpoint(folder, model, optimizer=optimizer, lr_scheduler=scheduler)
            train(model, optimizer, scheduler, range(SAVED_AT, STEPS))
            assert_same(weights(model), final, atol=2e-5)

    full, sharded, per_rank = map(os.path.abspath, ("full", "sharded", "per_rank"))
    kinds = {full: "FULL_STATE_DICT", sharded: "SHARDED_STATE_DICT", per_rank: "SHARDED_STATE_DICT"}
    final = run(2, write)[0]
    run(2, main)


def test_stages_match_state_by_the_models_order_and_not_by_that_of_a_safetensors_file():
    from safetensors.torch import save_file

    def build():
        return nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("second", "first")})

    optimizer = torch.optim.SGD((whole := build()).parameters(), momentum=0.9)
    for number, parameter in enumerate(whole.parameters()):
        optimizer.state[parameter]["momentum_buffer"] = torch.full((2, 2), float(number))
    save_file(whole.state_dict(), "model.safetensors")
    torch.save(optimizer.state_dict(), "optimizer.pt")

    def main(rank):
        (stage := build())[["first", "second"][rank]] = None
        load_checkpoint(".", stage, optimizer=(own := torch.optim.SGD(stage.parameters(), momentum=0.9)))
        return [state["momentum_buffer"].unique().item() for state in own.state.values()]

    assert run(2, main) == [[0.0], [1.0]]


class Container(torch.optim.Optimizer):
    """Has the structure of torchtitan's `OptimizersContainer`, whose `load_state_dict` takes only flat state."""

    def __init__(self, model, patterns=("bias", "weight")):
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self.optimizers = [torch.optim.AdamW([p for name, p in named if pattern in name]) for pattern in patterns]
        super().__init__([p for each in self.optimizers for p in each.param_groups[0]["params"]], {})

    def load_state_dict(self, state):
        raise KeyError("state.embed.weight.step")

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Warmup:
    """Does what torchtitan's `LRSchedulersContainer` does in its first ten steps."""

    def __init__(self, container):
        self.optimizers, self.last_epoch = container.optimizers, 0

    def state_dict(self):
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state):
        self.last_epoch = state["last_epoch"]

    def step(self):
        self.last_epoch += 1
        for (group,) in (each.param_groups for each in self.optimizers):
            group["lr"] = group["initial_lr"] * (self.last_epoch + 1) / 10


def test_torchtitan_resumes_into_its_containers(command):
    command("export", str(TRAINERS / "torchtitan"), "whole.pt")

    def main(_):
        for path in (TRAINERS / "torchtitan", "whole.pt"):
            optimizer = Container(model := apply_tp_plan(Tagger(seed=1), world_mesh(), PLAN))
            load_checkpoint(path, model, optimizer=optimizer, lr_scheduler=(scheduler := Warmup(optimizer)))
            train(model, optimizer, scheduler, range(SAVED_AT, STEPS))
            final = saved(TRAINERS / "torchtitan.pt")["final"]
            assert_same({key: weights(model)[key] for key in final}, final, atol=2e-5)
        text = failure(load_checkpoint, path, model, optimizer=Container(model, ["weight"]))
        assert "also had down.bias, up.bias" in text and "nothing was loaded" in text

    run(2, main)


@pytest.mark.parametrize("name", ["megatron", "megatron_unstacked"])
def test_megatrons_layers_and_experts_get_the_numbers_of_its_per_rank_files(name, command):
    command("export", str(TRAINERS / "megatron_per_rank"), "per_rank.safetensors")
    expected = load_file("per_rank.safetensors")
    load_checkpoint(TRAINERS / name, model := model_for(expected))
    assert_same(found := weights(model), expected)
    with pytest.raises(CheckpointError, match="only weights are taken from Megatron"):
        load_checkpoint(TRAINERS / name, model, optimizer=torch.optim.SGD(model.parameters()))
    truth = saved(TRAINERS / f"{name}.pt")
    if name == "megatron":
        second = truth["decoder.layers.mlp.experts.experts.linear_fc2.weight"][1, 0]
    else:
        second = truth["decoder.layers.1.mlp.experts.experts.0.linear_fc2.weight"]
    assert torch.equal(found["decoder.layers.1.mlp.experts.local_experts.0.linear_fc2.weight"], second)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_compressed_tensors_are_undone_as_by_their_own_reader(name):
    for path in (TRAINERS / name, TRAINERS / name / "model.safetensors"):
        load_checkpoint(path, model := nn.ModuleDict({"up": nn.Linear(64, 6), "down": nn.Linear(96, 4)}).bfloat16())
        assert_same(weights(model), saved(TRAINERS / f"{name}.pt"))


def test_what_cannot_be_read_is_named_and_not_called_damaged():
    Path("model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(100))
    Path("plain.pkl").write_bytes(pickle.dumps({"weight": list(range(100))}))
    np.save("array.npy", np.ones(3))
    for mode, name in (("w", "model.nemo"), ("w:gz", "model.tgz")):
        with tarfile.open(name, mode) as archive:
            archive.add("array.npy")
    for name in ("pipeline/model_index.json", "run/checkpoint-5/config.json"):
        os.makedirs(os.path.dirname(name))
        Path(name).write_text("{}")
    shutil.copytree(TRAINERS / "megatron/iter_0000003", "zarr")
    Path("zarr/metadata.json").write_text('{"sharded_backend": "zarr"}')
    kinds = {"model.gguf": "a GGUF file", "plain.pkl": "a plain pickle", "array.npy": "a NumPy array"}
    kinds |= {"model.nemo": "a tar archive", "model.tgz": "a compressed archive", "pipeline": "a diffusers pipeline"}
    kinds |= {"run": "only checkpoint-5/", "zarr": "a Megatron checkpoint in the zarr format"}
    for path, kind in kinds.items():
        with pytest.raises(CheckpointError, match=kind) as caught:
            load_checkpoint(path, Tagger())
        assert "damaged" not in str(caught.value)
