"""What every named style can do: gather, be differentiated twice, take odd layers, and share its all-reduces."""

import copy
import functools
import gc
import weakref

import peft
import pytest
import torch
from steps.counting import Collectives
from support.models.plain import PLAN, Net, shard, tokens, world_mesh
from support.models.tiny import tiny_model
from support.models.twins import assert_as_unsharded, assert_close, results
from support.ranks import run
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt import apply_tp_plan
from lightning_tp_ckpt._parallel.choices import Choice
from lightning_tp_ckpt._parallel.styles.by_name import apply_style, style_for
from lightning_tp_ckpt._parallel.styles.local_style import style_of

INPUTS = torch.linspace(-1, 1, 72).view(2, 3, 12).sin()
IDS = torch.tensor([[3, 1, 4, 15, 9, 2, 6]])
MLP = {"0": "colwise", "2": "rowwise"}


class Squashed(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight / self.weight.abs().max(), self.bias).tanh()


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class LowRank(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.a, self.b = nn.Parameter(torch.randn(inputs, 2)), nn.Parameter(torch.randn(2, outputs))

    def forward(self, x):
        return super().forward(x) + x @ self.a @ self.b


def with_lora(layer):
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(layer))[0]


def test_a_style_that_gathers_computes_what_one_device_does():
    cases = [
        (nn.Linear(12, 7), "colwise", {}),
        (nn.Linear(12, 12), "packed_colwise:4,1,1", {}),
        (nn.Linear(12, 12), "colwise", {"heads": (3, (0, 1))}),
        (nn.Linear(12, 5), "rowwise", {}),
        (nn.Linear(12, 5), "packed_rowwise:2,1", {}),
        (with_lora(nn.Linear(12, 12)), "packed_colwise:2,1", {}),
        (with_lora(nn.Linear(12, 5)), "rowwise", {}),
        (Squashed(12, 7), "colwise", {}),
        (Squashed(12, 7), "rowwise", {}),
        (nn.LayerNorm(12), "replicated_with_grad_allreduce", {}),
        (nn.LayerNorm(12), "sequence_parallel", {}),
        (nn.LayerNorm(12), "all_reduce", {"parameters": {"weight": "packed_colwise", "bias": "colwise"}}),
    ]

    def compute(layer):
        output = layer(inputs := INPUTS.clone().requires_grad_())
        (grad,) = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        return torch.cat([output.flatten(), grad.flatten()])

    def main(_):
        for layer, name, details in cases:
            truth = results(layer, compute)
            apply_style(layer, world_mesh(), style_for(layer, Choice("layer", name, **details), 2))
            style_of(layer).gathers = True
            assert_close(results(layer, compute), truth, f"{type(layer).__name__} {name}")

    run(2, main)


def penalised(model):
    hidden = embedded = model.embed(tokens()[0])
    for block in model.blocks:
        hidden = block(hidden)
    (grad,) = torch.autograd.grad(model.head(hidden).tanh().sum(), embedded, create_graph=True)
    return grad.square().sum(-1)


def test_a_gradient_penalty_is_one_devices_under_our_styles_and_torchs():
    def main(_):
        assert_as_unsharded(Net(hidden=7), PLAN, penalised, "ours")
        assert_as_unsharded(Net(hidden=7), PLAN, penalised, "sequence", sequence_parallel=True)
        theirs = apply_tp_plan(shard(Net(vocab=14), world_mesh()), world_mesh(), {})
        assert_close(results(theirs, penalised), results(Net(vocab=14), penalised), "torch's")

    run(2, main)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_layers_that_compute_their_weight_or_have_their_own_forward():
    def mlp(kind=nn.Linear, change=lambda layer: layer):
        torch.manual_seed(0)
        return nn.Sequential(change(kind(12, 7)), nn.Tanh(), change(kind(7, 12)))

    def pruned(layer):
        return prune.l1_unstructured(layer, "weight", 0.4)

    builders = [functools.partial(mlp, kind) for kind in (Doubled, LowRank)]
    for change in (parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm, pruned):
        builders += [functools.partial(mlp, kind, change) for kind in (nn.Linear, Doubled)]

    def main(_):
        for build in builders:
            sharded = apply_tp_plan(build(), world_mesh(), MLP)
            assert_close(results(sharded, lambda m: m(INPUTS)), results(build(), lambda m: m(INPUTS)), build.args)
        embedding = nn.Sequential(parametrizations.weight_norm(nn.Embedding(16, 4)))
        assert_as_unsharded(embedding, {"0": "embedding_rowwise"}, lambda model: model(IDS))
        assert_as_unsharded(mlp(), MLP, lambda model: model[2].forward(model[0](input=INPUTS)), "by keyword")
        assert_as_unsharded(mlp(Squashed), MLP, lambda model: model(INPUTS), "not linear")
        for style in ("colwise_gather_output", "rowwise_split_input"):
            assert_as_unsharded(mlp(Squashed), {"0": style}, lambda model: model(INPUTS), style)
        for change in (parametrizations.weight_norm, pruned):
            late, model = apply_tp_plan(mlp(), world_mesh(), MLP), mlp()
            change(late[0]), change(model[0]), change(late[2]), change(model[2])
            assert_close(results(late, lambda m: m(INPUTS)), results(model, lambda m: m(INPUTS)), "late")
        late = apply_tp_plan(mlp(Doubled), world_mesh(), MLP, check_plan=False)
        nn.utils.parametrize.register_parametrization(late[0], "weight", nn.Identity())
        with pytest.raises(ValueError, match="Doubled.weight was parametrised or pruned after it was sharded"):
            late(INPUTS)

    run(2, main)


def llama_loss(model):
    return model(input_ids=IDS, labels=IDS, use_cache=False).loss


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=[pytest.mark.traced, pytest.mark.slow])])
def test_a_llama_makes_four_all_reduces_in_a_layer_and_two_more(mode):
    plain = tiny_model("llama", num_key_value_heads=2, tie_word_embeddings=True).train()
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(plain), config)

    def compile_blocks(model):
        for block in (module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")):
            block.compile(backend="aot_eager", fullgraph=True)

    def main(_):
        counts = []
        for model in (plain, adapted, tiny_model("qwen3", tie_word_embeddings=True).train()):
            prepare = compile_blocks if mode == "compiled" else None
            sharded = assert_as_unsharded(model, "auto", llama_loss, prepare=prepare, check_plan=False)
            with torch.profiler.profile() as profile:  # a dispatch mode would make compiled code run eagerly
                llama_loss(sharded).backward()
            counts.append(sum(event.name == "_c10d_functional::all_reduce" for event in profile.events()))
        return counts

    assert run(2, main, deadline=400)[0] == [4 * 2 + 2] * 3


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(12, 6), nn.Linear(12, 6), nn.Linear(6, 12)

    def forward(self, x, between=lambda x: x):
        return self.out(self.a(x) * self.b(between(x)))


def test_a_shared_all_reduce_is_never_stale():
    plan = {"a": "colwise", "b": "colwise", "out": "rowwise"}

    def twice(model, x):
        model(x).sum().backward(retain_graph=True)
        return model(x) + model(x)

    def without_grad_first(model, x):
        with torch.no_grad():
            model(x)
        return model(x)

    def new_values(model, x):
        model(x)
        x.data = x.data * 2
        return model(x)

    def frozen_first(model, x):
        model.a.requires_grad_(False)  # or autograd would refuse the edit
        return x.clone()

    programs = [twice, without_grad_first, new_values, lambda model, x: model(x.clone().requires_grad_(), torch.sin)]
    programs += [lambda model, x, r=r: checkpoint(model, x, use_reentrant=r) * model(x) for r in (False, True)]
    programs += [lambda model, x: model(frozen_first(model, x), lambda same: same.mul_(2))]

    def compute(program, model):
        model.register_parameter("x", nn.Parameter(INPUTS.clone()))
        return program(model, model.x)

    def main(_):
        for number, program in enumerate(programs):
            torch.manual_seed(0)
            assert_as_unsharded(Branches(), plan, functools.partial(compute, program), number, check_plan=False)
        model = apply_tp_plan(Branches(), world_mesh(), plan, check_plan=False).eval()
        with Collectives() as counted:
            model(INPUTS.clone().requires_grad_()).sum().backward()
        return counted.calls["allreduce"]

    assert run(2, main)[0] == 2


@pytest.mark.parametrize("out", ["rowwise", "colwise_gather_output"])
def test_activations_are_freed_with_the_output_however_long_the_backend_keeps_its_tensors(out):
    class Keeping(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            kept.extend([args, result] if "c10d" in func.namespace else [])
            return result

    def main(_):
        first = "colwise" if out == "rowwise" else out
        model = apply_tp_plan(Branches(), world_mesh(), {"a": first, "b": first, "out": out}, check_plan=False)
        gc.disable()
        with Keeping():
            output = model.eval()(hidden := INPUTS.clone().requires_grad_() * 2)
        freed = weakref.ref(hidden.untyped_storage())
        del hidden, output
        return bool(kept), freed() is None

    kept = []
    assert run(2, main) == [(True, True)] * 2


class Latent(nn.Module):
    """Latent attention in outline: the last two outputs of `compress` are a part of every head's key."""

    qk_rope_head_dim = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.compress, self.expand, self.out = nn.Linear(8, 6), nn.Linear(4, 8), nn.Linear(8, 8)

    def forward(self, x):
        latent, rotary = self.compress(x).split([4, 2], -1)
        return self.out((self.expand(latent).unflatten(-1, (-1, 2)) * rotary.unsqueeze(-2)).flatten(-2))


def test_the_rotary_key_that_all_heads_share_gets_its_whole_gradient():
    plan = {"compress": "mla_kv_a_proj", "expand": "colwise", "out": "rowwise"}
    run(2, lambda _: assert_as_unsharded(Latent(), plan, lambda model: model(torch.randn(2, 3, 8))) and None)
