"""The check of a plan on the first batch: what it refuses, what it lets through, and that it leaves no trace."""

import copy
import functools
import itertools
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from support import fabrics
from support.devices import host_syncs
from support.models import plain
from support.models.blocks import (
    SUMMED,
    WIDTH,
    Attention,
    Branch,
    CountsHeads,
    Experts,
    Gated,
    Lora,
    Stack,
    batches,
    train,
)
from support.models.plain import assert_same, trainer, weights, world_mesh
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, SequenceParallel
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt import apply_tp_plan
from lightning_tp_ckpt._parallel.plans.kinds import blocks_of

INNER = "layers.0.inner"
UNFUSED = {f"{INNER}.gate_up": "colwise"}
SEQUENCE_PLAN = {
    "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "layers.*.norm": SequenceParallel(use_local_output=True),
    "layers.*.inner": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
    "layers.*.inner.up": ColwiseParallel(),
    "layers.*.inner.down": RowwiseParallel(output_layouts=Shard(1)),
    "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}
PlainBranch = functools.partial(Branch, nn.GELU)


def sharded(model, change=None, **options):
    """Applies the model's own plan with some changes, if there are ranks."""
    if dist.is_initialized():
        apply_tp_plan(model, world_mesh(), model.plan | (change or {}), **options)
    return model


def refusal(function, *args, **kwargs):
    return failure(function, *args, kind=ValueError, **kwargs)


def loader(count=2):
    return torch.utils.data.DataLoader(batches(count), batch_size=None)


def same_as_one_device(main, world=2, atol=1e-5):
    assert_same(run(world, main), [alone(lambda: main(0))] * world, atol)


def test_a_wrong_plan_is_refused_at_the_first_batch_with_its_block_and_its_remedy():
    norm_over_all = functools.partial(Branch, lambda: functools.partial(F.normalize, dim=-1))
    cases = [
        (Gated, UNFUSED, f"{INNER} (Gated): its output differs", "'packed_colwise'"),
        (Gated, {f"{INNER}.gate_up": ColwiseParallel()}, f"{INNER} (Gated)", "'packed_colwise'"),
        (CountsHeads, {}, f"{INNER} (CountsHeads)", "remembers heads=2"),
        (Branch, {f"{INNER}.act": "replicate"}, f"gradient of {INNER}.act.weight", f"'layers.*.inner.act': {SUMMED!r}"),
        (Lora, {}, "the gradient of its input", "'local_params' does not"),
        (Gated, {"layers.*.norm": "sequence_parallel"}, "layers.0.norm (LayerNorm)", "part of the sequence"),
        (Gated, {"layers.*.norm": SequenceParallel(use_local_output=True)}, "layers.0.norm", "part of the sequence"),
        (Gated, {"layers.*.norm": SUMMED}, "layers.0.norm", "must not be summed"),
        (Gated, {"head": "colwise"}, "head (Linear): it returns only this rank's part", "'colwise_gather_output'"),
        (Experts, {f"{INNER}.gate_up": "colwise"}, f"{INNER} (Experts)", "packed_colwise"),
        (norm_over_all, {}, f"{INNER} (Branch)", "needs all features"),
    ]

    def main(_):
        for kind, change, *parts in cases:
            model = Stack(kind)
            plan = {k: v for k, v in (model.plan | change).items() if kind is not norm_over_all or "act" not in k}
            before = weights(apply_tp_plan(model, world_mesh(), plan))
            text = refusal(train, model)
            assert all(part in text for part in parts), text
            assert refusal(train, model) == text
            assert_same(weights(model), before)
        train(sharded(Stack(Gated), UNFUSED, check_plan=False))

    run(2, main)


def test_the_gradients_of_keyword_arguments_are_compared_also_inside_tuples():
    class Scaled(Gated):
        def forward(self, *, x, scales):
            gate, up = self.gate_up(x).chunk(2, -1)
            return self.down(gate * up * scales[0])  # each rank has only a term of the scale's gradient

    def main(_):
        block, x = sharded(Scaled()), torch.ones(2, 3, WIDTH)
        block(x=x, scales=(torch.ones(1),))
        assert "gradient of its input" in refusal(block, x=x, scales=(torch.ones(1, requires_grad=True),))

    run(2, main)


def test_a_plan_on_ranks_with_different_batches_is_refused():
    def main(rank):
        model, named = (
            Stack(Gated),
            init_device_mesh("cpu", (2, 1), mesh_dim_names=("data_parallel", "tensor_parallel")),
        )
        assert "'data_parallel' axis" in refusal(apply_tp_plan, model, named["data_parallel"], model.plan)
        assert "different inputs" in refusal(sharded(model).training_step, batches()[rank])
        assert "different inputs" in refusal(sharded(Stack(Gated)).training_step, batches()[0][: 2 + rank])

    run(2, main)


def test_a_block_that_fails_on_one_rank_only_is_refused_on_all():
    class Uneven(Branch):
        def __init__(self):
            super().__init__(nn.GELU)
            self.up, self.down = nn.Linear(WIDTH, 15), nn.Linear(15, WIDTH)

        def forward(self, x):
            hidden = self.up(x)
            return self.down(hidden.unflatten(-1, (-1, 5 if hidden.shape[-1] == 15 else 4)).flatten(-2))

    def main(_):
        assert "fails on this rank's part of them (RuntimeError" in refusal(train, sharded(Stack(Uneven)))

    run(2, main)


def test_every_entry_point_checks():
    class Direct(Stack):
        """Its steps call the layers, so no module's call holds the block."""

        def __init__(self):
            super().__init__(Gated)
            self.gate_up, self.down = (inner := self.layers.pop(0).inner).gate_up, inner.down

        def training_step(self, batch, _=0):
            gate, up = self.gate_up(self.embed(batch)).chunk(2, -1)
            self.log("seen", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
            return self.down(gate * up).square().mean()

    def main(_):
        wrong = Stack(Gated).plan | UNFUSED
        for name in ("fit", "validate", "test", "predict"):
            assert INNER in refusal(getattr(trainer({"tp_plan": wrong}, max_epochs=1), name), Stack(Gated), loader())
        assert INNER in refusal(fabrics.launch(tp_plan=wrong).setup(Stack(Gated)), batches()[0])
        plan = {"gate_up": "colwise", "down": "rowwise"}
        assert "'packed_colwise'" in refusal(trainer({"tp_plan": plan}, max_epochs=1).fit, Direct(), loader())
        (right := trainer({"tp_plan": plan | {"gate_up": "packed_colwise"}}, max_epochs=1)).fit(Direct(), loader())
        assert right.callback_metrics["seen"] == 2

        # A gradient's mistake does not show in the sanity check, and a block may first run at a later step.
        model = Stack(Branch)
        fitting = trainer({"tp_plan": model.plan | {f"{INNER}.act": "replicate"}}, max_epochs=1)
        assert "act.weight" in refusal(fitting.fit, model, loader(), loader())
        model = sharded(Stack(Attention, CountsHeads))
        late = model.layers.pop(1)
        train(model).layers.append(late)
        assert "layers.1.inner" in refusal(train, model)

    run(2, main)


def test_right_plans_pass_in_any_precision():
    kinds = (Gated, Attention, Branch, Experts)

    def main(_):
        with logged() as lines:
            train(sharded(Stack(*kinds).bfloat16()), 1)
            train(sharded(Stack(*kinds).double()), 1)
            with torch.autocast("cpu", torch.bfloat16):
                sharded(Stack(*kinds)).training_step(batches()[0])
                assert "act.weight" in refusal(train, sharded(Stack(Branch), {f"{INNER}.act": "replicate"}))
        assert not [line for line in lines if "on trust" in line]
        assert "its input" in refusal(train, sharded(Stack(Lora).bfloat16()))

    run(2, main)


def test_right_plans_that_a_block_alone_would_not_show_to_be_right():
    class Sender(nn.Module):
        """It returns a shard, which a layer outside it takes."""

        def __init__(self):
            super().__init__()
            self.first, self.up = Gated(), nn.Linear(WIDTH, 8)

        def forward(self, x):
            return self.up(self.first(x))

    class Chain(nn.Sequential):
        plan = property(
            lambda _: {f"0.first.{k}": v for k, v in Gated.plan.items()} | {"0.up": "colwise", "1": "rowwise"}
        )

        def __init__(self):
            super().__init__(Sender(), nn.Linear(8, WIDTH))

    class Quantised(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight / self.weight.abs().amax(), self.bias)

    def quantised():
        (block := PlainBranch()).up = Quantised(WIDTH, 32)
        return block

    def main(_):
        with logged() as lines:
            divided, sequence, frozen = sharded(Stack(CountsHeads)), Stack(PlainBranch, PlainBranch), Stack(Branch)
            frozen.layers[0].inner.act.requires_grad_(False)
            if dist.is_initialized():
                divided.layers[0].inner.heads //= 2
                apply_tp_plan(sequence, world_mesh(), SEQUENCE_PLAN)
            models = [divided, sharded(Stack(Chain, quantised)), sharded(frozen, {f"{INNER}.act": "replicate"})]
            results = [weights(train(model)) for model in models]
            sequence(batches()[0]).square().mean().backward()
        assert not [line for line in lines if "on trust" in line]
        return results, sequence(batches()[0]).detach()

    same_as_one_device(main)


def test_a_block_with_collective_calls_of_its_own_is_taken_on_trust():
    def normalise(hidden):
        total = hidden.detach().square().sum(-1, keepdim=True)
        if dist.is_initialized():
            dist.all_reduce(total)
        return hidden / total.sqrt()

    def main(rank):
        model = Stack(functools.partial(Branch, lambda: normalise))
        with logged() as lines:
            if dist.is_initialized():
                apply_tp_plan(model, world_mesh(), {f"{INNER}.up": "colwise", f"{INNER}.down": "rowwise"})
            train(model)
        said = [line for line in lines if "on trust for layers.*.inner" in line and "collective calls" in line]
        assert len(said) == (dist.is_initialized() and not rank)
        return weights(model)

    same_as_one_device(main)


def test_the_check_leaves_no_trace():
    class Busy(Gated):
        def __init__(self):
            super().__init__(dropout=0.5)
            self.norm, self.calls, self.seen = nn.BatchNorm1d(7), 0, []
            self.generator = torch.Generator().manual_seed(1)
            self.register_buffer("mean", torch.zeros(WIDTH))
            self.register_buffer("last", torch.zeros(WIDTH))

        def forward(self, x):
            self.calls += 1
            self.seen.append(random.random() + np.random.rand() + torch.rand(1, generator=self.generator).item())
            self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
            self.last.data = x.detach()[0, 0] + self.last
            return super().forward(self.norm(x).mul_(2)) + self.seen[-1]

    def outcome(check_plan, hooks_all=False):
        L.seed_everything(0, verbose=False)
        model, calls = Stack(Busy, functools.partial(Attention, 0.5)), []
        block = model.layers[0].inner
        block.down.register_forward_hook(lambda *_: calls.append("forward"))
        block.register_full_backward_hook(lambda *_: calls.append("backward"))
        block.norm.weight.register_hook(lambda _: calls.append("gradient"))
        with nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append("any")) as everywhere:
            if not hooks_all:
                everywhere.remove()
            train(sharded(model, check_plan=check_plan))
        return block.calls, list(map(len, calls)), weights(model), block.seen, torch.rand(1), random.random()

    def main(_):
        assert_same(outcome(True), outcome(False))
        assert outcome(True, hooks_all=True)[:2] == outcome(False, hooks_all=True)[:2]  # it gathers, with other masks

    run(2, main)


def test_the_check_takes_less_work_than_a_step_and_no_more_memory():
    def measure(model):
        with torch.profiler.profile(profile_memory=True, with_flops=True) as profile:
            model.training_step(batches(1, (1, 256))[0]).backward()
            model.zero_grad()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        return sum(event.flops() for event in events), peak

    def main(_):
        # The profiler misses a tensor that gloo's thread happens to free, which can only raise a peak.
        models = [sharded(Stack(Attention, Gated)) for _ in range(5)]
        first_work, first_peak = min(map(measure, models))
        work, peak = min(map(measure, models))
        assert work < first_work < 2 * work and first_peak < 1.01 * peak

    run(2, main)


@pytest.mark.gpu
def test_on_cuda_the_check_keeps_the_generator_and_only_the_first_step_waits():
    def main(_):
        mesh, batch, states = init_device_mesh("cuda", (2,)), batches()[0].cuda(), []
        for check_plan in (False, True):
            model = Stack(functools.partial(Gated, 0.5), Branch).cuda()
            apply_tp_plan(model, mesh, model.plan, check_plan=check_plan).training_step(batch).backward()
            states.append(torch.cuda.get_rng_state())
        with host_syncs() as syncs:
            model.training_step(batch).backward()
        assert torch.equal(*states) and not syncs
        wrong = apply_tp_plan(Stack(Lora).cuda(), mesh, Stack(Lora).plan)
        assert "its input" in refusal(wrong.training_step, batch)

    run(2, main, backend="nccl")


@pytest.mark.slow
def test_blocks_are_checked_under_recomputation_and_fsdp():
    def recomputed(model, reentrant):
        for layer in model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        return model

    def fully_sharded(model, mesh, **options):
        for module in (model.layers[0].inner.down, model.layers[0].inner, *model.layers, model):
            fully_shard(module, mesh=mesh["data_parallel"], **options)
        return model

    def main(_):
        if not dist.is_initialized():
            return [weights(train(Stack(Branch, Attention)))] * 3
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
        results = []
        for wrap, option in ((recomputed, True), (recomputed, False), (fully_sharded, mesh)):
            right, wrong = Stack(Branch, Attention), Stack(Branch)
            results.append(weights(train(wrap(apply_tp_plan(right, mesh, right.plan), option))))
            apply_tp_plan(wrong, mesh, wrong.plan | {f"{INNER}.act": "replicate"})
            assert "act.weight" in refusal(train, wrap(wrong, option))
        sequence = apply_tp_plan(Stack(PlainBranch, PlainBranch), mesh, SEQUENCE_PLAN)
        with logged() as lines:
            fully_sharded(sequence, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))(batches()[0]).sum().backward()
        assert not lines
        return results

    same_as_one_device(main, 4)


@pytest.mark.traced
def test_a_compiled_model_is_checked_and_stays_one_graph():
    def count(graph, _):
        graphs.append(graph)
        return graph

    graphs, compiled = [], functools.partial(torch.compile, backend=count, fullgraph=True)

    def main(_):
        model = sharded(Stack(Branch, Branch))
        if not dist.is_initialized():
            return weights(train(model))
        model.training_step = compiled(model.training_step)
        train(model)
        assert len(graphs) == 1
        assert "'packed_colwise'" in refusal(compiled(sharded(Stack(Gated), UNFUSED)), batches()[0])
        options = {"compile": {"backend": count, "fullgraph": True}, "activation_checkpointing": True}
        trainer({"tp_plan": model.plan} | options, max_epochs=1).fit(Stack(Branch, Branch), loader())
        assert len(graphs) == 2
        wrong = trainer({"tp_plan": Stack(Gated).plan | UNFUSED} | options, max_epochs=1)
        assert "'packed_colwise'" in refusal(wrong.fit, Stack(Gated), loader())
        return weights(model)

    same_as_one_device(main)


def test_a_block_returns_all_its_heads_and_takes_them_back():
    class Averaging(Attention):
        def forward(self, x):
            output, each = super().forward(x, need_weights=True)
            return {"output": output, "mean": each.mean(1)}

    class Model(Stack):
        def forward(self, x, past=None):
            first, second = (layer.inner for layer in self.layers)
            x, weights = first(x, need_weights=True)
            x, cache = first(x, past, use_cache=True)
            return x, weights.square().sum(), cache, second(x)

    def main(rank):
        model = sharded(Model(Attention, Averaging))
        x = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0))
        results = model(x[:, 4:], model(x[:, :4])[2])
        (results[1] + results[2][0].square().sum() + results[3]["mean"].square().sum()).backward()
        assert type(results[2][0]) is type(results[3]["mean"]) is torch.Tensor
        direct = copy.deepcopy(model).layers[0].inner(x, need_weights=True)
        assert rank or (direct[1].shape == (2, 4, 5, 5) and direct[1].sum() > 0)
        grads = nn.ParameterList(p.grad for p in model.layers.parameters() if p.grad is not None)
        return results, direct, weights(grads)

    same_as_one_device(main, atol=1e-4)


def test_the_transforms_of_torch_func_and_forward_mode_are_refused():
    def main(_):
        layer = apply_tp_plan(nn.Sequential(nn.Linear(4, 4)), world_mesh(), {"0": "colwise_gather_output"})[0]
        gradient = torch.func.grad(lambda inputs: layer(inputs).sum())
        dual = torch.autograd.forward_ad.dual_level()(layer)
        return [failure(call, torch.ones(2, 4), kind=ValueError) for call in (gradient, torch.func.vmap(layer), dual)]

    assert all("0 is sharded, and cannot run inside torch.func" in text for own in run(2, main) for text in own)


def test_transformers_models_return_the_attention_of_all_heads():
    def main(_):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=24, num_hidden_layers=2, **sizes))
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
        ids = batches()[0]
        model(ids, labels=ids).loss.backward()
        model.eval().set_attn_implementation("eager")
        options = {"output_attentions": True, "return_dict_in_generate": True, "max_new_tokens": 2, "pad_token_id": 0}
        with torch.inference_mode():
            return model(ids, output_attentions=True).attentions, model.generate(ids, **options).attentions

    same_as_one_device(main)


def test_a_proposed_block_that_fails_gathers_on_all_ranks_and_says_so():
    class Switching(Gated):
        """Only its first batch shows that it needs all its features."""

        def forward(self, x, *, normalises=False):
            gate, up = self.gate_up(x).chunk(2, -1)
            return self.down(F.normalize(gate * up, dim=-1) if normalises else gate * up)

    class Model(Stack):
        def forward(self, tokens):
            first, second = self.layers
            x = second(first.inner(self.embed(tokens), normalises=True))
            return self.head(x) + second.inner.up(x)[..., -1:]  # a layer that is called from outside its block

    def main(rank):
        model = Model(Switching, PlainBranch)
        if not dist.is_initialized():
            return weights(train(model))
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
        with logged() as lines:
            train(apply_tp_plan(model, mesh, "auto"))
        said = "layers.*.inner gathers its activations, since its output differs from one device's."
        assert lines.count(said) == (not rank)
        model.layers[1](torch.zeros(1, 2, WIDTH))
        assert [block.is_cut for block in blocks_of(model.layers)] == [False, True]
        return weights(model)

    same_as_one_device(main, 4)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("plan", [{"blocks.*.0.up": "colwise", "blocks.*.0.down": "rowwise"}, "auto"])
def test_a_layer_gives_whole_values_outside_its_block(plan, recomputes):
    class Probing(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[0].up(x).sin().mean(-1, keepdim=True) + self[0](-x)

    class Probed(plain.Net):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(map(Probing, self.blocks))

        def loss(self, batch):
            def probe():
                return self.blocks[1][0].up(self.embed(batch)).sin().mean()

            return (probe() if self.global_step else 0) + super().loss(batch) + probe()

    def main(_):
        plain.fit(model := Probed(), {"tp_plan": plan, "activation_checkpointing": recomputes}, max_steps=3)
        if dist.is_initialized():
            model(plain.tokens()[0])
            assert [block.is_cut for block in blocks_of(model.blocks)] == [True, True]
        return weights(model)

    same_as_one_device(main)


def test_sequence_and_loss_parallelism_are_checked_too():
    def main(_):
        options = {"sequence_parallel": True, "loss_parallel": True}
        with logged() as lines:
            model = train(sharded(Stack(Gated, Attention, Experts), **options))
        assert not [line for line in lines if "on trust" in line]
        if dist.is_initialized():
            assert "its input" in refusal(train, sharded(Stack(Gated, Lora), **options))
        return weights(model)

    same_as_one_device(main)


STYLES = [
    *("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "packed_colwise", "packed_rowwise"),
    *("packed_colwise:2,1,1", "replicate", SUMMED, "sequence_parallel", "local_params", "all_reduce"),
    *("embedding_rowwise", "embedding_colwise", "moe_tp_experts"),
    *(ColwiseParallel(), RowwiseParallel(), SequenceParallel(use_local_output=True)),
    *(ColwiseParallel(output_layouts=Shard(0)), RowwiseParallel(output_layouts=Shard(0))),
]


@pytest.mark.parametrize(
    "seeds", [range(12), *(pytest.param(range(n, n + 47), marks=pytest.mark.slow) for n in range(12, 200, 47))]
)
def test_a_plan_with_one_style_changed_trains_as_one_device_or_is_refused(seeds):
    kinds = [(Gated,), (Attention,), (Branch, Branch), (Experts,)]

    def outcome(seed):
        chance = random.Random(seed)
        model = Stack(*kinds[seed % len(kinds)])
        while True:  # until the style suits its module, so that only the check can refuse the plan
            change = {chance.choice([*model.plan, "layers.0.norm"]): chance.choice(STYLES)}
            try:
                model = sharded(Stack(*kinds[seed % len(kinds)]), change)
                break
            except (ValueError, NotImplementedError):
                continue
        try:
            return change, weights(train(model))
        except ValueError as error:
            assert "tp_plan is wrong for" in str(error), change
            return change, None

    truths = alone(lambda: [weights(train(Stack(*own))) for own in kinds])
    outcomes = run(2, lambda _: [(repr(change), end) for change, end in map(outcome, seeds)], deadline=500)
    for seed, (change, first), (_, second) in zip(seeds, *outcomes, strict=True):
        assert (first is None) == (second is None), change
        if first is not None:
            truth = truths[seed % len(kinds)]
            torch.testing.assert_close([first, second], [truth] * 2, atol=1e-5, rtol=0, msg=f"{seed}: {change}")
    assert 0 < sum(end is None for _, end in outcomes[0]) < len(seeds)
