"""Dropout draws a mask of its own on each replica and each shard, and the same one on copies."""

import functools
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from support.fabrics import launch, whole
from support.models.plain import assert_same, fit, weights, world_mesh
from support.ranks import alone, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt import apply_tp_plan

PLAN = {"up": "colwise", "down": "rowwise", "qkv": "packed_colwise:1,1,1", "out": "rowwise"}
SHARDS = ("module", "functional", "attention", "by hand", "rrelu", "normal", "gumbel", "exponential")
COPIES = ("beside", "after", "summed by hand", "drop path")


class Block(L.LightningModule):
    def __init__(self, recompute=lambda function, *args: function(*args)):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)
        self.qkv, self.out = nn.Linear(8, 96), nn.Linear(32, 8)
        self.drop, self.recompute, self.masks = nn.Dropout(), recompute, []

    def forward(self, x):
        self.masks.append(masks := {})

        def note(name, dropped):
            masks.setdefault(name, tuple((dropped != 0).flatten().tolist()))
            return dropped

        def attend(q, k, v):
            ones = torch.eye(8, device=x.device).expand_as(v)  # the result is the dropped weights
            return note("attention", F.scaled_dot_product_attention(q, k, ones, dropout_p=0.5)) @ v

        hidden = F.gelu(self.up(x))
        beside = note("beside", self.drop(x.type_as(hidden)))
        dist.all_reduce(total := hidden.detach().clone(), group=self.up.weight.device_mesh.get_group())
        note("summed by hand", self.drop(total))
        note("drop path", hidden.new_empty(64).bernoulli_())
        note("functional", F.dropout(hidden, 0.5, self.training))
        note("by hand", torch.rand_like(hidden) < 0.5)
        note("rrelu", F.rrelu(-torch.ones_like(hidden), 0.0, 1.0, self.training) < -0.5)
        note("normal", torch.normal(0.0, torch.ones_like(hidden)) < 0)
        note("gumbel", F.gumbel_softmax(torch.zeros_like(hidden).view(-1, 2), hard=True) > 0.5)
        note("exponential", torch.empty_like(hidden).exponential_() < 0.7)
        x = x + self.recompute(lambda h: note("after", self.drop(self.down(note("module", self.drop(h))))), hidden)
        q, k, v = (part.view(8, -1, 8).transpose(0, 1) for part in self.qkv(x).chunk(3, -1))
        x = x + beside + self.out(self.recompute(attend, q, k, v).transpose(0, 1).flatten(1))
        masks |= {"python": random.random(), "numpy": np.random.rand()}
        assert type(x) is torch.Tensor
        return x.square().mean()

    def training_step(self, batch, _):
        return self(torch.linspace(1, 2, 64, device=self.device).view(8, 8))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return [0, 1]


def seeded(*args):
    L.seed_everything(0)
    return Block(*args)


def own_loop(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        model(torch.linspace(1, 2, 64, device=model.up.weight.device).view(8, 8)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def masks_of_all_loops(accelerator):
    strategy = {"tensor_parallel_size": 2, "tp_plan": PLAN}
    fit(model := seeded(), strategy, max_epochs=1, accelerator=accelerator)
    under_fabric, seeded_late = (launch(accelerator, **strategy).setup(seeded()) for _ in range(2))
    split = torch.randperm(9).tolist()  # as `random_split` draws it
    results = [model.masks, own_loop(under_fabric).masks]
    L.seed_everything(5)
    results.append(own_loop(seeded_late).masks)
    mesh = init_device_mesh(accelerator, (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
    return [*results, own_loop(apply_tp_plan(seeded().to(accelerator), mesh, PLAN)).masks], split


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_shards_and_replicas_draw_apart_and_copies_alike(accelerator):
    results = run(4, lambda _: masks_of_all_loops(accelerator), backend="nccl" if accelerator == "cuda" else "gloo")
    by_rank, splits = zip(*results, strict=True)
    assert splits == splits[:1] * 4
    for loop in zip(*by_rank, strict=True):
        for name in (*SHARDS, *COPIES, "python", "numpy"):
            masks = [[step[name] for step in steps] for steps in loop]
            assert len({mask for own in masks for mask in own}) == (8 if name in SHARDS else 4), name
            assert name in SHARDS or (masks[0] == masks[1] and masks[2] == masks[3]), name


@pytest.mark.parametrize("is_setting", [True, False], ids=["a setting", "a global"])
def test_noise_that_is_turned_on_later_differs_between_shards(is_setting):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

        def forward(self, x):
            hidden = self.up(x)
            Noisy.noise = torch.randn_like(hidden) * self.strength if self.strength else None
            return self.down(hidden if self.noise is None else hidden + self.noise)

    def main(_):
        model = apply_tp_plan(Noisy(), world_mesh(), {"up": "colwise", "down": "rowwise"})
        for strength in (0, 0, 0, 0.1) if is_setting else (0, 0, 0, 0.1, 0.1):  # a global shows only once it has run
            (model if is_setting else Noisy).strength = strength
            model(torch.ones(2, 8)).sum().backward()
        return model.noise.tolist()

    first, second = run(2, main)
    assert first != second


def test_recomputation_and_resumes_draw_the_same_masks():
    class Whole(Block):
        def training_step(self, batch, index):
            return checkpoint(super().training_step, batch, index, use_reentrant=False)

    def main(_):
        strategy, results = {"tp_plan": PLAN}, []
        fit(unbroken := seeded(), strategy, max_epochs=2)
        for reentrant in (False, True):
            fit(model := seeded(functools.partial(checkpoint, use_reentrant=reentrant)), strategy, max_epochs=2)
            results.append(weights(model))
        L.seed_everything(0)
        fit(model := Whole(), strategy, max_epochs=2)
        fit(seeded(), strategy, save="a.ckpt", max_epochs=1)
        fit(resumed := seeded(), strategy, "a.ckpt", max_epochs=2)
        assert_same([*results, weights(model)], [weights(unbroken)] * 3, 1e-6)
        assert_same(weights(resumed), weights(unbroken))

    run(2, main)


def test_a_loss_that_is_a_shard_recomputes_the_same_masks():
    def main(_):
        grads = []
        for recompute in (lambda function, x: function(x), functools.partial(checkpoint, use_reentrant=False)):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Dropout())
            apply_tp_plan(model, world_mesh(), {"0": "colwise"}, check_plan=False)
            recompute(model, torch.ones(4)).sum().backward()
            grads.append(model[0].weight.grad.to_local())
        assert_same(*grads)

    run(2, main)


def test_transformers_attention_drops_each_head_apart():
    def main(_):
        results = []
        for attention in ("eager", "sdpa"):
            for recomputes in (False, True):
                torch.manual_seed(0)
                sizes = {"vocab_size": 9, "n_embd": 8, "n_head": 2, "n_layer": 2, "attn_pdrop": 0.5}
                model = transformers.GPT2Model(transformers.GPT2Config(**sizes, attn_implementation=attention))
                if recomputes:
                    model.gradient_checkpointing_enable()
                apply_tp_plan(model, world_mesh(), "auto")
                output = model(torch.arange(9)[None], output_attentions=attention == "eager", use_cache=False)
                output.last_hidden_state[..., 0].sum().backward()
                results.append(model.wpe.weight.grad.full_tensor())
                if attention == "eager":
                    mask = (output.attentions[0] != 0).tolist()
        assert_same(results[::2], results[1::2], 1e-6)
        return results, mask

    (first, mask), (second, other_mask) = run(2, main)
    assert_same(first, second)
    assert mask == other_mask and mask[0][0] != mask[0][1]


def test_experts_with_different_loads_leave_the_generators_equal():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 4, 64))

        def forward(self, tokens, experts, weights):
            return F.dropout(torch.einsum("ti,tio->to", tokens, self.weight[experts[:, 0]])) * weights

    def main(_):
        model = apply_tp_plan(nn.Sequential(Experts()), world_mesh(), {"0": "ep_dispatch_experts"})
        torch.manual_seed(0)
        output = model[0](torch.ones(3, 4), torch.tensor([[0], [1], [1]]), torch.ones(3, 1))
        assert type(output) is torch.Tensor and not torch.equal(output[0], output[1])
        return F.dropout(output).detach()

    assert_same(*run(2, main))


@pytest.mark.traced
def test_other_code_takes_a_marked_shard_for_the_tensor_that_it_is():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {}) * 2

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    def attend(x):
        heads = x.detach().view(1, 4, -1, 16).transpose(1, 2)
        return x * flex_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape)

    def main(_=None):
        results = []
        compiled = torch.compile(lambda x: x.sin() * x, backend="aot_eager", fullgraph=True)
        for between in (lambda x: x * doubled, Square.apply, torch.vmap(torch.sin), compiled, attend):
            torch.manual_seed(0)
            model = nn.ModuleDict({"up": nn.Linear(4, 64), "down": nn.Linear(64, 4)})
            if dist.is_initialized():
                apply_tp_plan(model, world_mesh(), {"up": "colwise", "down": "rowwise"})
            model.down(between(model.up(torch.eye(4)))).square().sum().backward()
            results.append(whole(model.up.weight.grad))
        return results

    doubled = torch.ones(()).as_subclass(Doubled)
    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.traced
def test_shards_are_marked_only_while_they_may_be_dropped():
    def main(_):
        model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Dropout(0.0), nn.Linear(64, 4))
        apply_tp_plan(model, world_mesh(), {"0": "colwise", "3": "rowwise"}, check_plan=False)  # so hooks see shards
        compiled = torch.compile(lambda x: x.sin(), backend="eager", fullgraph=True)
        seen, before = [], torch.get_rng_state()
        model[2].register_forward_hook(lambda *args: seen.append(args[2]))
        model(torch.ones(4)), model(torch.ones(4))
        assert type(seen[1]) is torch.Tensor and (dist.get_rank() or torch.equal(before, torch.get_rng_state()))
        model[2].p = 0.5
        model[3].register_forward_pre_hook(lambda _, args: compiled(*args))
        model(torch.ones(4)).sum().backward()
        assert all(type(p.grad.to_local()) is torch.Tensor for p in model.parameters())
        torch.save(seen[2].detach(), "kept.pt")
        return (torch.load("kept.pt", weights_only=True) != 0).tolist()

    first, second = run(2, main)
    assert first != second
