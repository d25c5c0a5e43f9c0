"""Gradients are averaged over the replicas during the backward pass, whatever each replica's graph looks like."""

import math

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import grad_norm
from support.models.plain import PLAN, Fsdp, Net, assert_same, fit, weights
from support.ranks import run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt._training import averaging
from lightning_tp_ckpt._training.clipping import clip_grad_norm_

REPLICAS = 3
DATA_PARALLEL = {"tensor_parallel_size": 1}


class Layers(L.LightningModule):
    """One device computes every replica's loss in turn, and takes their mean."""

    def __init__(self, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.width = width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(6))

    def forward(self, x, replica):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x

    def loss(self, step):
        replicas = [self.global_rank] if dist.is_initialized() else range(REPLICAS)
        generators = {replica: torch.Generator().manual_seed(10 * int(step) + replica) for replica in replicas}
        inputs = {
            replica: torch.randn(3, self.width, generator=g).requires_grad_() for replica, g in generators.items()
        }
        return torch.stack([self(x, replica).square().mean() for replica, x in inputs.items()]).mean()

    def training_step(self, batch, _):
        return self.loss(batch)

    def configure_optimizers(self):  # weight decay shows a zero gradient where there should be none
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(4), batch_size=None)


class Branching(Layers):
    """Replicas skip different layers, and run the others in different orders."""

    def forward(self, x, replica):
        for index in ([0, 1, 2, 3, 4], [4, 2, 0], [1, 0, 3])[(replica + self.global_step) % 3]:
            x = x + self.layers[index](x).tanh()
        return x


class Reentrant(Layers):
    """A layer's gradient arrives several times in one pass, and on one replica once more."""

    def forward(self, x, replica):
        for index in (5, 0, 1, 5, 2, 3, 4, 5)[replica == 1 :]:
            x = x + checkpoint(self.layers[index], x, use_reentrant=True).tanh()
        return x


class Sparse(Layers):
    def __init__(self):
        super().__init__()
        self.table, self.mixed = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.ones(5, 4))

    def forward(self, x, replica):
        if replica:
            x = x + self.table(torch.tensor([2, replica, 7][: replica + 1])).sum(0)
        return super().forward(x + nn.functional.embedding(torch.tensor(replica), self.mixed, sparse=replica != 1), 0)

    def on_before_optimizer_step(self, _):
        assert self.table.weight.grad.is_sparse and not self.mixed.grad.is_sparse

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Freezing(Layers):
    def __init__(self):
        super().__init__()
        self.layers[2].requires_grad_(False)

    def on_train_batch_start(self, batch, _):
        if batch == 1:
            self.layers[2].requires_grad_(True)
            self.optimizers().add_param_group({"params": list(self.layers[2].parameters())})
        self.layers[4].requires_grad_(batch != 2)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, weight_decay=0.1)


class ReadsGradients(Layers):
    """As under DDP, they are averaged when `backward` returns."""

    def backward(self, loss):
        loss.backward()
        self.layers[0].weight.grad.square_()

    def on_after_backward(self):
        self.layers[5].weight.grad.abs_()


class TwoOptimizers(Branching):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        first, second = self.optimizers()
        with first.toggle_model(sync_grad=False):
            self.manual_backward(self.loss(batch))
        with first.toggle_model():
            self.manual_backward(self.loss(batch + 4))
            first.step()
        self.zero_grad(set_to_none=False)
        self.manual_backward(self.loss(batch))
        self.loss(batch + 8).backward()  # behind Lightning's back
        self.clip_gradients(second, 0.5, "norm")
        second.step()
        self.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layers[start::2].parameters(), lr=0.05) for start in (0, 1)]


class PartlyFsdp(Layers):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(4, 4)

    def configure_model(self):
        for layer in self.layers[1:4] if dist.is_initialized() else ():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def forward(self, x, replica):
        return super().forward(x, replica) + (self.extra(x) if replica == 1 else 0)


class ChannelsLast(Layers):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, x, replica):
        return super().forward(x, replica) + self.conv(x.view(1, 3, 2, 2)).view(3, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, fused=True)


@pytest.mark.parametrize(
    "bucket_bytes", [pytest.param(1, marks=pytest.mark.slow), 150, pytest.param(2**20, marks=pytest.mark.slow)]
)
def test_replicas_with_different_graphs_train_as_one_device(bucket_bytes, monkeypatch):
    monkeypatch.setattr(averaging, "BUCKET_BYTES", bucket_bytes)
    monkeypatch.setattr(averaging, "_FIRST_BUCKET_BYTES", bucket_bytes)
    kinds = (Branching, Reentrant, Sparse, Freezing, ReadsGradients, TwoOptimizers, PartlyFsdp, ChannelsLast)

    def main(_):
        results = {}
        for kind, accumulate in (*((kind, 1) for kind in kinds), (Branching, 3), (Sparse, 2)):
            fit(model := kind(), DATA_PARALLEL, max_epochs=1, accumulate_grad_batches=accumulate)
            results[f"{kind.__name__} {accumulate}"] = weights(model)
        return results

    first, *others = run(REPLICAS, main)
    assert_same(first, main(None), 1e-5)
    assert_same(others, [first, first])


def test_buckets_start_before_the_backward_pass_ends_even_behind_an_unused_layer(monkeypatch):
    monkeypatch.setattr(averaging, "BUCKET_BYTES", 2**20)

    class Model(Layers):
        def forward(self, x, replica):
            x.register_hook(torch.sinc)  # marks the end of the pass in the profile
            for layer in self.layers[:5]:
                x = layer(x)
            return x

    def main(_):
        with torch.profiler.profile() as profile:
            fit(Model(width=512), DATA_PARALLEL, max_steps=1)
        names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
        return names[names.index("aten::square") : names.index("aten::sinc")]

    assert all(names.count("c10d::allreduce_") >= 5 for names in run(2, main))


def test_three_replicas_resume_bit_for_bit(monkeypatch):
    """With more than two, the rounding depends on how gradients fall into buckets."""
    monkeypatch.setattr(averaging, "BUCKET_BYTES", 150)
    monkeypatch.setattr(averaging, "_FIRST_BUCKET_BYTES", 150)

    def main(_):
        fit(unbroken := Branching(), DATA_PARALLEL, max_epochs=2)
        fit(Branching(), DATA_PARALLEL, save="a.ckpt", max_epochs=1)
        fit(resumed := Branching(), DATA_PARALLEL, "a.ckpt", max_epochs=2)
        return weights(resumed), weights(unbroken)

    assert_same(*run(REPLICAS, main)[-1])


@pytest.mark.parametrize("degree", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_replicated_weights_stay_bit_equal_beside_uneven_shards(degree):
    def main(_):
        fit(model := Net(hidden=7), {"tensor_parallel_size": degree, "tp_plan": PLAN}, max_steps=3)
        return {name: p.detach() for name, p in model.named_parameters() if not isinstance(p, DTensor)}

    first, *others = run(4 * degree, main)
    assert len(first) == 4
    assert_same(others, [first] * len(others))


@pytest.mark.parametrize("bucket_bytes", [1, 2**20])
def test_gradients_stay_in_a_flat_buffer_that_an_optimizer_steps_on(bucket_bytes, monkeypatch):
    class Model(Net):
        def configure_optimizers(self):
            self.flat = [nn.Parameter(nn.utils.parameters_to_vector(self.parameters()))]
            return torch.optim.SGD(self.flat, 0.1)

        def on_train_start(self):
            flat, sizes = self.flat[0], [p.numel() for p in self.parameters()]
            flat.grad = torch.zeros_like(flat)
            for p, values, grad in zip(self.parameters(), flat.data.split(sizes), flat.grad.split(sizes), strict=True):
                p.data, p.grad = values.view_as(p), grad.view_as(p)

        def optimizer_zero_grad(self, *_):
            self.flat[0].grad.zero_()

    def main(_=None):
        fit(model := Model(), DATA_PARALLEL, max_epochs=1)
        return weights(model)

    monkeypatch.setattr(averaging, "BUCKET_BYTES", bucket_bytes)
    monkeypatch.setattr(averaging, "_FIRST_BUCKET_BYTES", bucket_bytes)
    assert_same(run(2, main), [trained := main()] * 2, 1e-6)
    assert not torch.equal(trained["head.weight"], Net().head.weight)


def test_fused_adamw_is_clipped_under_bf16_mixed():
    class Model(Net):
        def configure_optimizers(self):  # with so large an eps, the step is in proportion to the gradient
            return torch.optim.AdamW(self.parameters(), 3.0, eps=1.0, weight_decay=0, fused=dist.is_initialized())

    def main(_):
        fit(model := Model(), {"tp_plan": PLAN}, max_epochs=1, precision="bf16-mixed", gradient_clip_val=0.05)
        return weights(model)

    assert_same(run(2, main)[0], main(None), 2e-3)


def test_clip_grad_norm_and_lightning_s_grad_norm_equal_torch_s_on_one_device():
    class Manual:
        automatic_optimization = False

        def training_step(self, batch, index):
            clip = clip_grad_norm_ if dist.is_initialized() else nn.utils.clip_grad_norm_
            self.zero_grad()
            self.manual_backward(self.loss(batch)) if index % 2 else self.loss(batch).backward()
            self.losses.append(clip(self.parameters(), 0.1, (2, 1, math.inf, 3)[index]))
            self.losses.append(clip(self.head.weight, math.inf))
            self.optimizers().step()

        def on_before_optimizer_step(self, _):
            for norm_type in (2, "inf"):
                self.losses.append({name: float(norm) for name, norm in grad_norm(self, norm_type).items()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    def main(_):
        results = []
        for kind, plan in ((Net, PLAN), (Fsdp, None)):
            model = type("Model", (Manual, kind), {})(hidden=8 if plan is None else 7)
            fit(model, {"tensor_parallel_size": 2, "tp_plan": plan}, max_epochs=1)
            results.append((model.losses, weights(model)))
        return results

    results = run(4, main)
    torch.testing.assert_close(results, [main(None)] * 4, atol=1e-5, rtol=1e-5)
