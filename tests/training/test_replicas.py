"""What should be equal on several ranks is equal, and what should differ differs."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from support.models.masks import TWO_BY_TWO, Masks, check_masks
from support.models.plain import PLAN, WIDTH, Net, Validating, assert_same, fit, saved, tokens, trainer, weights
from support.models.staged import STAGED, Staged
from support.ranks import failure, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_tp_ckpt._comm.control import alarm


@pytest.mark.parametrize("whole_mesh", [False, True], ids=["one axis", "both axes"])
def test_a_parameter_on_the_user_s_mesh_is_averaged_over_its_true_replicas(whole_mesh):
    class Model(L.LightningModule):
        def configure_model(self):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
            where = (mesh, [Replicate(), Shard(0)]) if whole_mesh else (mesh["shards"], [Shard(0)])
            self.weight = nn.Parameter(distribute_tensor(torch.arange(4.0), *where))

        def training_step(self, batch, _):
            self.before = self.weight.full_tensor().tolist()
            return self.weight.to_local().sum() * 10**self.global_rank

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

        def train_dataloader(self):
            return [0]

    def main(_):
        fit(model := Model(), {"tensor_parallel_size": 1}, max_steps=1)
        return model.before, model.weight.full_tensor().tolist()

    assert run(4, main) == [([0, 1, 2, 3], [-50.5, -49.5, -503, -502])] * 4


def test_fsdp_on_part_of_the_replicas_trains_as_one_device():
    class Model(Net):
        def configure_model(self):
            if dist.is_initialized():
                mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
                fully_shard(self.blocks[0], mesh=mesh["shards"])
                fully_shard(self.blocks[1], mesh=mesh)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    def main(_):
        fit(model := Model(), {"tensor_parallel_size": 1}, max_epochs=1, gradient_clip_val=0.3)
        return weights(model)

    assert_same(run(4, main), [main(None)] * 4, 1e-5)


def with_prelu(model, block=0):
    model.blocks[block].drop = nn.Identity()
    model.blocks[block].down = nn.Sequential(nn.PReLU(), model.blocks[block].down)
    return model


PRELU_PLAN = {"blocks.0.up": "colwise", "blocks.0.down.1": "rowwise"}


def test_a_replicated_parameter_that_sees_only_shards_is_named_with_its_cure():
    class Unfreezing(Net):
        def on_train_batch_start(self, _, index):
            self.blocks[0].down[0].requires_grad_(index == 3)

    class RawOptimizer(Net):
        automatic_optimization = False

        def training_step(self, batch, _):
            self.manual_backward(self.loss(batch))
            self.optimizers(use_pl_optimizer=False).step()

    def zero_at_first():
        model = with_prelu(Net())
        nn.init.zeros_(model.blocks[0].down[1].weight)
        return model

    def main(_):
        wrong = TWO_BY_TWO | {"tp_plan": PRELU_PLAN, "check_plan": False}
        if dist.is_initialized():
            for model, steps in (
                (with_prelu(Net()), 0),
                (with_prelu(RawOptimizer()), 0),
                (zero_at_first(), 1),
                (with_prelu(Unfreezing()), 3),
            ):
                text = failure(fit, model, wrong, max_epochs=1, kind=ValueError)
                assert "drift apart: blocks.0.down.0.weight\n" in text and model.global_step == steps
                assert "'blocks.0.down.0': 'replicated_with_grad_allreduce'" in text
        cured = wrong | {"tp_plan": PRELU_PLAN | {"blocks.0.down.0": "replicated_with_grad_allreduce"}}
        fit(model := with_prelu(Net()), cured, max_epochs=1)
        return weights(model)

    assert_same(run(4, main)[-1], main(None), 1e-5)


def test_a_wrong_plan_on_one_stage_raises_on_all():
    def main(_):
        settings = STAGED | {"tp_plan": PRELU_PLAN}
        return failure(fit, with_prelu(Staged()), settings, max_epochs=1, kind=ValueError)

    assert "blocks.0.down.0.weight" in run(4, main)[-1]


def test_rounding_noise_is_not_taken_for_a_wrong_plan():
    class Noisy(Net):
        """As nondeterministic kernels make it. The gradient of `shift` is zero in theory, and so is all noise."""

        def __init__(self, noise):
            super().__init__()
            self.shift, self.noise = nn.Parameter(torch.zeros(1)), noise
            self.generator = torch.Generator().manual_seed(dist.get_rank())

        def forward(self, tokens):
            return super().forward(tokens).float() + self.shift

        def on_after_backward(self):
            for parameter in (p for p in self.parameters() if not isinstance(p, DTensor)):
                parameter.grad *= 1 + self.noise * torch.randn(parameter.shape, generator=self.generator)
            self.shift.grad.normal_(0, 1e-9, generator=self.generator)

    def main(_):
        runs = (("32-true", 1e-4), ("bf16-mixed", 1e-2), ("bf16-true", 1e-2))
        return [fit(Noisy(noise), TWO_BY_TWO, max_epochs=2, precision=name).global_step for name, noise in runs]

    assert run(2, main) == [[8, 8, 8]] * 2


def test_buffers_follow_the_first_replica_as_under_ddp():
    class Model(Validating):
        def __init__(self):
            super().__init__()
            self.blocks[0].norm = nn.BatchNorm1d(5)
            self.register_buffer("ids", torch.arange(3).expand(2, 3), persistent=False)
            self.register_buffer("cache", torch.zeros(1), persistent=False)
            self.validated = []

        def training_step(self, batch, index):
            self.cache = torch.zeros(2 + self.global_rank)  # as a table that grows with the replica's sequences
            return super().training_step(batch, index)

        def on_validation_start(self):
            self.validated.append(weights(self))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def main(rank):
        fit(model := Model(), {"tensor_parallel_size": 1}, save="a.ckpt", max_epochs=1)
        assert len(model.cache) == 2 + rank
        del (reference := Model()).ids
        ddp, optimizer = DistributedDataParallel(reference), reference.configure_optimizers()
        for batch in tokens().chunk(2, dim=1)[rank]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
            optimizer.step()
        return model.validated[-1], weights(reference)

    (first, under_ddp), (second, _) = run(2, main)
    assert_same([first, second], [saved("a.ckpt")["state_dict"]] * 2)
    assert_same(first, under_ddp, 1e-6)


def test_shards_draw_different_masks_and_copies_the_same():
    def main(_):
        fit(model := Masks(), {"tensor_parallel_size": 2}, max_epochs=1)
        return model.masks

    check_masks(run(4, main))


def test_batches_are_compared_in_the_loops_alone_and_only_if_asked():
    class Model(Net):
        def on_predict_batch_start(self, *_):
            if self.global_rank == 0:
                self.losses.append(self.trainer.strategy.batch_to_device(7))

        def predict_step(self, batch, _):
            return batch

    def main(rank):
        model, seen = Model(), []
        for settings in ({}, {"sync_batches": False}):
            seen += trainer(TWO_BY_TWO | settings).predict(model, iter([torch.tensor([rank])]))
        return torch.cat(seen).tolist(), model.losses

    assert run(2, main) == [([0, 0], [7, 7]), ([0, 1], [])]


def test_only_the_run_s_own_metrics_are_reduced_over_replicas():
    outsider = torchmetrics.SumMetric()

    class Counting(L.Callback):
        def __init__(self):
            self.by_index = {}

        def on_test_start(self, *_):
            self.early = torchmetrics.SumMetric()
            self.early.update(1.0)

    class Model(Net):
        def test_step(self, batch, index):
            self.trainer.callbacks[0].by_index.setdefault(index, torchmetrics.SumMetric()).update(1.0)

        def on_test_epoch_end(self):
            outsider.update(1.0)
            held = self.trainer.callbacks[0]
            self.losses = [metric.compute().item() for metric in (outsider, held.early, *held.by_index.values())]

    def main(_):
        trainer(TWO_BY_TWO, callbacks=[Counting()], enable_checkpointing=False).test(model := Model(), verbose=False)
        return model.losses

    assert run(2, main) == [[2, 1, 1, 1, 1, 1]] * 2


def test_a_table_for_this_rank_s_heads_is_kept_and_a_common_one_is_copied():
    class Model(Net):
        def setup(self, stage):
            if stage == "fit":
                self.register_buffer("common", torch.full((2,), 1.0 + self.global_rank), persistent=False)

        def configure_model(self):
            self.register_buffer("own", torch.full((2,), 1.0 + self.global_rank), persistent=False)

    def main(_):
        fit(model := Model(), TWO_BY_TWO, max_steps=1, precision="bf16-true").test(model, verbose=False)
        return model.common.tolist(), model.own.tolist()

    assert run(2, main) == [([1, 1], [1, 1]), ([1, 1], [2, 2])]


def test_lazy_modules_agree_within_a_replica_and_are_refused_on_several():
    def lazy():
        (model := Net()).blocks[0].norm = nn.LazyLinear(WIDTH)
        return model

    def main(_):
        assert "blocks.0.norm.weight" in failure(fit, lazy(), {"tensor_parallel_size": 1}, kind=ValueError)
        fit(model := lazy(), TWO_BY_TWO, max_steps=2)
        return weights(model)

    assert_same(*run(2, main))


def test_any_error_in_configure_model_reaches_all_ranks(monkeypatch):
    monkeypatch.setattr(alarm, "PATIENCE_SECONDS", 3.0)

    class Model(Net):
        def configure_model(self):
            if self.global_rank == 1:
                raise KeyError("no such layer")

    class InACollective(Model):
        def configure_model(self):
            super().configure_model()
            dist.all_reduce(torch.ones(1), group=self.device_mesh.get_group("tensor_parallel"))

    def main(_):
        text = failure(fit, Model(), TWO_BY_TWO, kind=KeyError)
        with pytest.raises(KeyError, match="no such layer"):
            fit(InACollective(), TWO_BY_TWO)
        return text

    assert run(4, main, timeout=600) == ["'no such layer'"] * 4


def test_a_model_and_its_averaged_gradients_can_be_copied():
    class Copying(Net):
        def on_before_optimizer_step(self, _):
            block = copy.deepcopy(self.blocks[0])
            assert [parameter.grad for parameter in block.parameters()] == [None] * 6
            assert_same(weights(block), weights(self.blocks[0]))
            for parameter in self.blocks[0].parameters():
                assert torch.equal(copy.deepcopy(parameter.grad), parameter.grad)
                torch.save(parameter.grad, "grad.pt")
                assert torch.equal(torch.load("grad.pt", weights_only=False), parameter.grad)

    run(4, lambda _: fit(Copying(), {"tensor_parallel_size": 2, "tp_plan": PLAN}, max_steps=1))
