"""Each of the other programs' formats, with one weight so large that a rank's half of it would break the bound."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support.models.plain import world_mesh
from support.ranks import alone, peak_growth, run
from torch import nn
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]

ROWS, COLUMNS = 12289, 16384  # 768 MiB
MOST_MIB = 320
KEY = "layers.0.weight"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SETTINGS = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 0, "nesterov": False}


def codes(rows=range(ROWS)):
    """Random numbers below 16, which follow from the number of their row."""
    return torch.from_numpy(np.stack([np.random.default_rng(row).integers(0, 16, COLUMNS, np.uint8) for row in rows]))


def weight(rows=range(ROWS)):
    return E2M1[codes(rows).int()]


def sgd_state(momentum):
    return {"state": {0: {"momentum_buffer": momentum}}, "param_groups": [SETTINGS | {"params": [0]}]}


def write_zero(stage):
    model = {"module": {KEY: torch.empty(0)}, "param_shapes": [{KEY: (ROWS, COLUMNS)}]}
    torch.save(model, f"large/{'zero_pp_rank_0_' * (stage == 3)}mp_rank_00_model_states.pt")
    masters, inner = ("fp32_flat_groups", "optimizer_state_dict")
    if stage == 2:
        masters, inner = "single_partition_of_fp32_groups", "base_optimizer_state"
    for rank, piece in enumerate(weight().flatten().chunk(4)):
        state = {"partition_count": 4, masters: [piece.clone()], inner: sgd_state(-piece)}
        torch.save({"optimizer_state_dict": state}, f"large/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def write_trainer_folder():
    save_file({KEY: (whole := weight())}, "large/model.safetensors")
    torch.save(sgd_state(whole.neg_()), "large/optimizer.pt")


def write_torchtitan():
    flat = {f"param_groups.{KEY}.{name}": value for name, value in SETTINGS.items()}
    tree = {KEY: (whole := weight()), "optimizer": flat | {f"state.{KEY}.momentum_buffer": -whole}}
    dcp.save(tree, checkpoint_id="large")


def write_megatron():
    gate, up = weight()[None].chunk(2, 1)
    dcp.save({"layers.weight_w": gate.clone(), "layers.weight_v": up.clone()}, checkpoint_id="large")
    torch.save({}, "large/common.pt")


def write_dcp(**options):
    dcp.save({"model": {KEY: weight()}}, storage_writer=dcp.FileSystemWriter("large", **options))


def write_safetensors_shards():
    dcp.save({KEY: weight()}, storage_writer=dcp.HuggingFaceStorageWriter("large", save_distributed=True))


def write_diffusers():
    save_file({KEY: weight().half()}, "large/diffusion_pytorch_model.fp16.safetensors")
    Path("large/config.json").write_text(json.dumps({"_class_name": "Large", "_diffusers_version": "0.44.0"}))


def write_microscaled(bits):
    state = {f"{KEY}_scale": torch.full((ROWS, COLUMNS // 32), 127, dtype=torch.uint8)}
    if bits == 4:
        low, high = codes().view(ROWS, -1, 2).unbind(-1)
        state[f"{KEY}_packed"] = low | high << 4
    else:
        state[KEY] = weight().to(torch.float8_e4m3fn)
    save_file(state, "large/model.safetensors")


WITH_OPTIMIZER = {
    "ZeRO 2": lambda: write_zero(2),
    "ZeRO 3": lambda: write_zero(3),
    "transformers' Trainer": write_trainer_folder,
    "torchtitan": write_torchtitan,
}
WRITERS = WITH_OPTIMIZER | {
    "Megatron": write_megatron,
    "DCP as safetensors": lambda: write_dcp(serialization_format=SerializationFormat.SAFETENSORS),
    "DCP with Zstandard": lambda: write_dcp(_extensions=[ZStandard()]),
    "safetensors shards": write_safetensors_shards,
    "diffusers": write_diffusers,
    "MXFP4": lambda: write_microscaled(4),
    "MXFP8": lambda: write_microscaled(8),
}


@pytest.fixture
def large():
    os.mkdir(path := os.path.abspath("large"))
    yield path
    shutil.rmtree(path)


@pytest.mark.parametrize("name", WRITERS)
def test_a_load_stays_within_the_bound(name, large):
    alone(WRITERS[name])

    def main(rank):
        model = nn.ModuleDict({"layers": nn.Sequential(nn.Linear(COLUMNS, ROWS, bias=False, device="meta"))})
        apply_tp_plan(model, world_mesh(), {"layers.0": "rowwise_split_input"}).to_empty(device="cpu")
        own = (parameter := model.get_parameter(KEY)).detach().to_local().fill_(7)
        optimizer = torch.optim.SGD([parameter], momentum=0.5) if name in WITH_OPTIMIZER else None
        growth = peak_growth(lambda: load_checkpoint(large, model, optimizer=optimizer))
        momentum = optimizer.state[parameter]["momentum_buffer"].to_local() if optimizer else None
        for start in range(0, ROWS, 512):
            truth = weight(range(start, min(start + 512, ROWS))).chunk(2, 1)[rank]
            assert torch.equal(own[start : start + 512], truth)
            assert momentum is None or torch.equal(momentum[start : start + 512], -truth)
        return growth - (momentum.nbytes / 2**20 if optimizer else 0)

    assert max(run(2, main, deadline=300)) < MOST_MIB


def test_the_command_line_stays_within_the_bound(large, command):
    alone(WRITERS["ZeRO 3"])
    for arguments in (("export", large, "large/one.ckpt"), ("average", large, "large/one.ckpt", "--output", "mean.pt")):
        assert alone(lambda: peak_growth(lambda: command(*arguments))) < MOST_MIB  # noqa: B023
    os.replace("mean.pt", "large/mean.pt")
    one, mean = (torch.load(f"large/{name}", mmap=True) for name in ("one.ckpt", "mean.pt"))
    assert torch.equal(one["state_dict"][KEY], truth := weight()) and torch.equal(mean["state_dict"][KEY], truth)
    assert torch.equal(one["optimizer_states"][0]["state"][0]["momentum_buffer"], truth.neg_())
