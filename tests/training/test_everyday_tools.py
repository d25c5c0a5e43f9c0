"""Norms, counting each sample once, and the errors that differ from the stock strategy's."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import grad_norm
from support import fabrics
from support.models.optimizer_zoo import Zoo
from support.models.plain import PLAN, WIDTH, Net, SelfSharding, assert_same, fit, saved, tokens, trainer, weights
from support.ranks import alone, logged, run
from torch import nn
from torch.utils.data import DataLoader

from lightning_tp_ckpt import CheckpointError, TensorParallelStrategy, clip_grad_norm_
from lightning_tp_ckpt._sharding.dtensors import gather_whole


class Clipping(Zoo):
    automatic_optimization = False

    def note_norms(self):
        self.norms.append({name: float(norm) for name, norm in grad_norm(self, 2).items()})

    def on_after_backward(self):
        if self.global_step == 0:
            self.note_norms()

    def clip_by_torch(self, index):
        if index:
            nn.utils.clip_grad_value_(self.parameters(), 0.01)
        else:
            self.norms.append(nn.utils.clip_grad_norm_(self.parameters(), 0.2))

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        if self.current_epoch == 2:
            self.clip_by_torch(index)
        elif self.current_epoch:
            clip = clip_grad_norm_ if dist.is_initialized() else nn.utils.clip_grad_norm_
            self.norms.append(clip(self.parameters(), 0.2, (2, 1)[index]))
        else:
            self.clip_gradients(self.optimizers(), *((0.2, "norm"), (0.01, "value"))[index])
        if self.global_step == 2:
            self.note_norms()
        self.optimizers().step()


def test_manual_clipping_and_grad_norm_on_every_kind_of_shard():
    def train(_):
        model = Clipping("SGD", fsdp=True)
        model.norms = []
        fit(model, {"data_parallel_size": 2}, max_epochs=3)
        return model.norms, {name: gather_whole(weight) for name, weight in model.state_dict().items()}

    torch.testing.assert_close(run(4, train), [train(None)] * 4, atol=1e-5, rtol=1e-5)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        mesh = module.device_mesh
        if mesh.get_local_rank("tensor_parallel") == 0:
            torch.save((batch_indices, predictions), f"{self.folder}/{mesh.get_local_rank('data_parallel')}.pt")


def test_all_gather_and_a_prediction_writer_can_see_each_sample_once():
    class Gathering(Net):
        def test_step(self, batch, _):
            once = self.all_gather(batch, group=self.device_mesh.get_group("data_parallel"))
            self.seen += once.flatten().tolist()
            self.repeated += self.all_gather(batch).flatten().tolist()

    def main(_):
        made = trainer({"tp_plan": PLAN, "data_parallel_size": 2}, callbacks=[writer], use_distributed_sampler=True)
        made.test(model, DataLoader(range(8), batch_size=2), verbose=False)
        made.predict(model, DataLoader(samples, batch_size=2))
        return sorted(model.seen), sorted(model.repeated)

    model, writer, samples = Gathering(), Writer("epoch"), tokens().flatten(0, 1)[:7]
    model.seen, model.repeated, writer.folder = [], [], os.getcwd()
    assert run(4, main) == [(list(range(8)), sorted([*range(8)] * 2))] * 4
    written = [saved(path) for path in Path().glob("*.pt")]
    order = [index for (batches,), _ in written for batch in batches for index in batch]
    assert sorted(order) == list(range(7))
    assert_same(torch.cat([rows for _, predictions in written for rows in predictions]), model(samples[order]), 1e-5)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch scripts no module")
def test_a_model_with_scripted_parts_trains_and_resumes():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.calls += float(self.training)
            return x

    class Scripted(Net):
        def __init__(self):
            super().__init__()
            self.embed = nn.Sequential(self.embed, torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())))
            self.blocks[0].norm = torch.jit.script(nn.Sequential(nn.LayerNorm(WIDTH), Counting()))

        def on_train_epoch_start(self):
            self.scale = 1.0

    def with_fabric(**strategy):
        fabric = fabrics.launch(**strategy)
        state = {"model": fabric.setup(Scripted())}
        state["optimizer"] = fabric.setup_optimizers(fabrics.adamw(state["model"]))
        fabrics.train(fabric, *state.values())
        fabric.save("fabric.ckpt", state)
        fabric.load("fabric.ckpt", state)
        return fabrics.weights(state["model"])

    def main(_):
        found, options = [], dict.fromkeys(("activation_checkpointing", "sequence_parallel", "loss_parallel"), True)
        for strategy in (
            {"tp_plan": "auto"},
            {"tp_plan": "auto"} | options,
            {"tensor_parallel_size": 1, "fsdp_size": 2},
        ):
            with logged() as lines:
                fit(Scripted(), strategy, max_steps=1, save="first.ckpt")
            assert not [line for line in lines if "gathers" in line]
            fit(model := Scripted(), strategy, "first.ckpt", max_steps=3)
            found.append((weights(model), with_fabric(**{"tp_plan": None} | strategy)))
        return found

    expected = alone(lambda: (weights(fit(Scripted(), max_steps=3).lightning_module), with_fabric()))
    assert_same(run(2, main), [[expected] * 3] * 2, 1e-4)


def test_where_the_stock_strategy_raises_or_warns_otherwise():
    class NoReset(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))

    def outcomes(kind):
        def outcome(function, *args, **kwargs):
            try:
                function(*args, **kwargs)
            except Exception as error:
                return type(error), str(error)
            return None, ""

        def on_meta():
            made = trainer(kind(), max_steps=1)
            with made.init_module(empty_init=True):
                (model := SelfSharding()).extra = NoReset()
            made.fit(model)

        whole, sharded = (fit(SelfSharding(), kind(save_distributed_checkpoint=s), max_steps=1) for s in (False, True))
        whole.save_checkpoint(file := f"{folder}/{kind.__name__}.ckpt")
        (larger := SelfSharding()).extra = NoReset()
        return [
            outcome(fit, Net(), kind(), max_steps=1),
            outcome(fit, SelfSharding(), kind(tensor_parallel_size=3), max_steps=1),
            outcome(whole.save_checkpoint, f"{folder}/notes"),
            outcome(fit, SelfSharding(), kind(), f"{folder}/absent.ckpt", max_steps=1),
            outcome(trainer(kind()).test, larger, ckpt_path=file),
            outcome(sharded.save_checkpoint, f"{folder}/notes"),
            outcome(on_meta),
        ]

    folder = os.getcwd()
    Path("notes").mkdir()
    Path("notes/notes.txt").touch()
    ours, stock = run(2, lambda _: (outcomes(TensorParallelStrategy), outcomes(ModelParallelStrategy)))[0]
    assert [kind for kind, _ in ours] == [ValueError] * 2 + [CheckpointError] * 5
    causes = "nothing shards", "world size", "notes", "absent.ckpt", "extra.weight", "notes", "extra"
    assert all(cause in text for cause, (_, text) in zip(causes, ours, strict=True)), ours
    kinds = [TypeError, RuntimeError, IsADirectoryError, ValueError, KeyError, None, None]
    assert [kind for kind, _ in stock] == kinds
    causes = "configure_model", "world size", "notes", "absent.ckpt", "extra.weight", "", ""
    assert all(cause in text for cause, (_, text) in zip(causes, stock, strict=True)), stock
