"""Whatever a user puts into a checkpoint, or asks of the strategy, is whole and can be loaded."""

import os

import lightning as L
import numpy as np
import pytest
import torch
from support.models.plain import PLAN, Net, SelfSharding, assert_same, fit, saved, shard, trainer, weights
from support.ranks import alone, run
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_tp_ckpt import CheckpointError, TensorParallelStrategy, load_checkpoint


class Keeping(L.LightningModule):
    def __init__(self, net, fsdp=False):
        super().__init__()
        self.save_hyperparameters("net", logger=False)
        self.net, self.fsdp = net, fsdp

    def configure_model(self):
        if self.fsdp:
            shard(self.net, self.device_mesh["tensor_parallel"])
            for block in self.net.blocks:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, _):
        return self.net.loss(batch)

    configure_optimizers, train_dataloader = Net.configure_optimizers, Net.train_dataloader


def test_a_sharded_submodule_among_the_hyperparameters_is_saved_unsharded():
    def main(_):
        plan = {f"net.{pattern}": style for pattern, style in PLAN.items()}
        fit(Keeping(Net()), {"tp_plan": plan}, save="plan.ckpt", max_epochs=1)
        fit(Keeping(Net(), fsdp=True), {"data_parallel_size": 2}, save="fsdp.ckpt", max_epochs=1)

    run(2, main)
    fit(truth := Keeping(Net()), max_epochs=2)
    for name in ("plan.ckpt", "fsdp.ckpt"):
        model = Keeping.load_from_checkpoint(name, weights_only=False)
        fit(model, ckpt_path=name, weights_only=False, max_epochs=2)
        assert_same(weights(model), weights(truth), 1e-5)


class Noting(Net):
    """Keeps tensors of its own in the checkpoint, and has parameters and buffers of unusual kinds."""

    def __init__(self, value):
        super().__init__()
        self.unused = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        self.sparse = nn.Parameter((torch.eye(2) * value).to_sparse())
        self.register_buffer("packed", torch.full((2,), value, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))

    def on_save_checkpoint(self, checkpoint):
        noted, parameter = torch.ones(2), nn.Parameter(torch.ones(2), requires_grad=False)
        noted.unit, parameter.scales = "metres", {"first": torch.full((1,), 3.0)}
        checkpoint["own"] = [torch.zeros(1, requires_grad=True), noted, parameter]

    def on_load_checkpoint(self, checkpoint):
        self.own = checkpoint["own"]


@pytest.mark.parametrize("options", [{}, {"save_distributed_checkpoint": True}, {"async_save": True}], ids=str)
def test_tensors_come_back_with_all_that_torch_keeps_of_them(options):
    def main(rank=None):
        name, strategy = f"{rank is None}.ckpt", {"tp_plan": PLAN} | options
        fit(Noting(2), strategy, save=name, max_steps=1)
        fit(model := Noting(0), strategy, ckpt_path=name, weights_only=False, max_steps=2)
        own = [(type(tensor), tensor.requires_grad, tensor.tolist(), repr(vars(tensor))) for tensor in model.own]
        return own, model.sparse.to_dense().tolist(), model.packed.view(torch.uint8).tolist(), repr(model.unused)

    assert run(2, main) == [alone(main)] * 2


def test_a_trainable_tensor_in_a_file_of_plain_data_stays_trainable():
    class Tempered(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["log_temperature"] = torch.zeros(1, requires_grad=True)

        def on_load_checkpoint(self, checkpoint):
            self.log_temperature = checkpoint["log_temperature"]

    def main(_):
        fit(model := Tempered(), {"tp_plan": PLAN}, ckpt_path="a.ckpt", max_steps=2)
        model.log_temperature.exp().backward()
        return model.log_temperature.grad.item()

    fit(Tempered(), save="a.ckpt", max_steps=1)
    assert run(2, main) == [1, 1]


def test_a_model_that_is_only_connected_is_saved():
    def main(_):
        (saving := trainer()).strategy.connect(Net())
        saving.save_checkpoint("a.ckpt")

    run(2, main)
    assert_same(saved("a.ckpt")["state_dict"], weights(Net()))


def test_the_strategy_gives_a_user_whole_tensors_on_rank_zero():
    def states(done):
        return done.strategy.lightning_module_state_dict(), done.strategy.optimizer_state(done.optimizers[0])

    (state, optimizer), others = run(2, lambda _: states(fit(SelfSharding(), max_steps=2)))
    true_state, true_optimizer = states(fit(Net(), max_steps=2))
    assert_same([state, optimizer["state"]], [true_state, true_optimizer["state"]], 1e-5)
    assert optimizer["param_groups"] == true_optimizer["param_groups"] and others == ({}, {})


@pytest.mark.slow
def test_a_large_array_is_saved_if_it_can_be_loaded_and_named_if_not():
    class Model(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["replay"] = {"note": "", "frames": np.full(self.mebibytes * 2**20, 200, np.uint8)}

    def main():
        saving = L.Trainer(strategy=TensorParallelStrategy(), accelerator="cpu", devices=1, logger=False)
        saving.strategy.connect(model := Model())
        model.mebibytes = 140  # protocol 2 spells each of these bytes as two
        saving.save_checkpoint("a.ckpt")
        model.mebibytes = 257
        with pytest.raises(CheckpointError, match=r"over the limit .* replay\.frames; nothing was saved"):
            saving.save_checkpoint("a.ckpt")
        load_checkpoint("a.ckpt", other := Net(seed=1), weights_only=False)
        assert_same(weights(other), weights(model))

    alone(main, deadline=400)
    frames = torch.load("a.ckpt", weights_only=False)["replay"]["frames"]
    assert frames.size == 140 * 2**20 and frames.min() == frames.max() == 200
    os.remove("a.ckpt")
