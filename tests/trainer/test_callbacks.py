"""Lightning's own callbacks on a sharded model, against one device."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks as c
from lightning.pytorch.loggers import CSVLogger
from support.models.plain import PLAN, Net, Validating, assert_same, fit, saved, tokens, trainer, weights
from support.ranks import alone, failure, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import TensorParallelStrategy, apply_tp_plan

TWO_BY_TWO = {"data_parallel_size": 2}


class Model(Validating):
    """With replicas it uses FSDP2, whose modules stay gathered after validation."""

    @property
    def backbone(self):
        return self.blocks

    def configure_model(self):
        if dist.is_initialized():
            apply_tp_plan(self, self.device_mesh, PLAN)
            for block in self.blocks if self.device_mesh["data_parallel"].size() > 1 else ():
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def settings(*callbacks, **more):
    short = {"limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0, "max_epochs": 4}
    return short | {"callbacks": list(callbacks), "enable_checkpointing": False} | more


class StopAfter(L.Callback):
    """Saves at the end of an epoch, and stops. `max_epochs` stays, since averaging plans by it."""

    def __init__(self, epochs, path):
        self.epochs, self.path = epochs, path

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch + 1 == self.epochs:
            trainer.save_checkpoint(self.path)
            trainer.should_stop = True


CALLBACKS = {
    "swa": lambda: c.StochasticWeightAveraging(0.02, swa_epoch_start=1, annealing_epochs=2),
    "finetuning": lambda: c.BackboneFinetuning(1, backbone_initial_lr=0.002),
    "averaging": lambda: c.WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)),
}


@pytest.mark.slow
def test_averaging_and_fine_tuning_resume_between_layouts_as_on_one_device():
    """Stock Lightning freezes a backbone again when it resumes, so the truth for our resume is the unbroken run."""

    def part(resume=None, stop=None, strategy=None):
        results = {}
        for name, make in CALLBACKS.items():
            made = trainer(strategy, **settings(make(), StopAfter(stop and 2, f"{stop} {name}.ckpt"), max_epochs=3))
            with made.init_module(empty_init=bool(resume) and dist.is_initialized()):
                model = Model(seed=int(bool(resume)))
            made.fit(model, ckpt_path=resume and f"{resume} {name}.ckpt")
            results[name] = weights(model), made.test(model, verbose=False)
        return results

    assert_same(run(4, lambda _: part(stop="ours", strategy=TWO_BY_TWO))[0], part(stop="stock"), 1e-5)
    assert_same(run(2, lambda _: part("ours"))[0], part(), 1e-5)
    assert_same(part("ours"), part("stock"), 1e-5)
    states = (saved(f"{writer} swa.ckpt")["callbacks"]["StochasticWeightAveraging"] for writer in ("ours", "stock"))
    assert_same(*(state["average_model_state"] for state in states), 1e-5)


def test_swa_holds_only_shards_and_recomputes_batch_norm():
    class Normed(Model):
        def __init__(self):
            super().__init__(tied=True)
            self.norm = nn.BatchNorm1d(13)

        def forward(self, batch):
            return self.norm(super().forward(batch).mT).mT

    def train(_):
        fit(model := Normed(), **settings(swa := CALLBACKS["swa"](), max_epochs=2))
        average = swa.state_dict()["average_model_state"]
        assert isinstance(average["blocks.0.up.weight"], DTensor) == dist.is_initialized()
        return weights(model)

    assert_same(run(2, train), [train(None)] * 2, 1e-5)


def test_the_other_callbacks_give_what_they_give_on_one_device():
    class WithExample(Model):
        def __init__(self):
            super().__init__()
            self.example_input_array = tokens()[0]

    class Summary(c.ModelSummary):
        def summarize(self, summary_data, total, trainable, *_, **__):
            self.seen = [column for column in summary_data if column[0] in ("Name", "Params")], total, trainable

    def train(rank):
        summary, throughput = Summary(max_depth=-1), c.ThroughputMonitor(batch_size_fn=len)
        monitor, stopping = c.LearningRateMonitor(log_weight_decay=True), c.EarlyStopping("val", 10.0, patience=1)
        others = c.DeviceStatsMonitor(False), c.SpikeDetection(rtol=100.0), c.Timer(), c.OnExceptionCheckpoint(".")
        options = settings(summary, throughput, monitor, stopping, c.GradientAccumulationScheduler({1: 2}), *others)
        options |= {"log_every_n_steps": 1, "enable_model_summary": True, "enable_checkpointing": True}
        done = fit(model := WithExample(), **options, logger=CSVLogger("."))
        return (None if rank else summary.seen, monitor.lrs, done.global_step), weights(model)

    (facts, ours), (true_facts, truth) = run(2, train)[0], train(0)
    assert facts == true_facts and facts[2] == 3
    assert_same(ours, truth, 1e-5)


def test_what_cannot_work_is_refused_at_start_up_with_the_alternative():
    class Late(Model):
        def configure_model(self):
            self.extra = nn.Linear(2, 2)
            super().configure_model()

    def refusal(model, callback, **strategy):
        text = failure(fit, model, strategy, **settings(callback), kind=ValueError)
        assert not model.losses
        return text

    def main(_):
        staged = {"pipeline_parallel_size": 2}
        return [
            refusal(Model(), c.ModelPruning("l1_unstructured")),
            refusal(Late(), CALLBACKS["swa"]()),
            refusal(Model(), CALLBACKS["swa"](), **staged),
            refusal(Model(), CALLBACKS["finetuning"](), **staged),
        ]

    pruning, late, swa, finetuning = run(2, main)[0]
    assert "TensorParallelStrategy does not support ModelPruning" in pruning and "initial_weights" in pruning
    assert "extra.weight" in late and "WeightAveraging" in late
    assert "pipeline stages. Use WeightAveraging" in swa and "requires_grad" in finetuning


@pytest.mark.parametrize("precision", ["16-mixed", "64-true", 16])
@pytest.mark.filterwarnings("ignore")
def test_an_unsupported_precision_is_refused(precision):
    with pytest.raises(ValueError, match="does not support .*precision=.*bf16-mixed"):
        L.Trainer(accelerator="cpu", devices=2, strategy=TensorParallelStrategy(), precision=precision)


@pytest.mark.gpu
def test_swa_keeps_its_shards_on_the_host_and_weight_averaging_on_the_device():
    def train(_):
        path = f"{dist.is_initialized()}.ckpt"
        fit(Model(), **settings(CALLBACKS["swa"](), StopAfter(2, path), accelerator="cuda", max_epochs=3))
        fit(resumed := Model(seed=1), None, path, **settings(CALLBACKS["swa"](), accelerator="cuda", max_epochs=3))
        averaging = c.WeightAveraging(torch.device("cuda", torch.cuda.current_device()))
        fit(averaged := Model(), **settings(averaging, accelerator="cuda", max_epochs=1))
        return [{name: tensor.cpu() for name, tensor in weights(model).items()} for model in (resumed, averaged)]

    assert_same(run(2, train, backend="nccl")[0], alone(lambda: train(0)), 1e-4)


def test_sync_batchnorm_is_refused_where_it_would_be_ignored():
    def normed():
        model = Net()
        model.norm = nn.BatchNorm1d(4)
        return model

    def main(_):
        options = {"sync_batchnorm": True, "max_steps": 1}
        assert fit(normed(), {"tp_plan": PLAN}, **options).global_step == 1  # one replica sees the whole batch
        with pytest.raises(ValueError, match=r"sync_batchnorm=True is not supported.*convert_sync_batchnorm"):
            fit(normed(), {"tensor_parallel_size": 1}, **options)

    run(2, main)


def test_a_run_that_prunes_its_replicas_at_random_resumes_with_the_pruned_weights():
    def main(_):
        replicas, saving = {"tensor_parallel_size": 1}, c.ModelCheckpoint(".", "a", save_on_train_epoch_end=True)
        pruning = c.ModelPruning("random_unstructured", parameter_names=["weight"], amount=0.5, verbose=0)
        fit(pruned := Net(), replicas, callbacks=[pruning, saving], max_epochs=1)
        pruning = c.ModelPruning("random_unstructured", parameter_names=["weight"], amount=0.5, verbose=0)
        fit(resumed := Net(seed=1), replicas, "a.ckpt", callbacks=[pruning], max_epochs=1, enable_checkpointing=False)
        assert_same(weights(resumed), weights(pruned))
        return pruned.head.weight.detach()

    first, second = run(2, main)
    assert torch.equal(first, second) and (first == 0).float().mean() > 0.3


def test_a_lambda_callback_takes_any_callable():
    def main(_):
        calls = []
        counting = type("Counting", (), {"__call__": lambda *given: calls.append(given)})()
        hooks = c.LambdaCallback(on_train_epoch_end=counting, on_train_batch_start=counting)
        fit(Net(), {"tensor_parallel_size": 1}, callbacks=[hooks], max_epochs=1, enable_checkpointing=False)
        return len(calls)

    assert run(2, main) == [5, 5]
