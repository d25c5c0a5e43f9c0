"""Mixtures of experts, replicated key-value heads and named parameters, against one process."""

import copy
import os

import pytest
import torch
from support.jobs.families import Tuner
from support.models.plain import assert_same, fit, saved, weights, world_mesh
from support.models.tiny import outputs_of, tiny_model
from support.ranks import logged, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import apply_tp_plan, save_checkpoint

EXPERTS = "model.layers.*.mlp.experts"


def train(model, outputs=outputs_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        outputs(model).square().mean().backward()
        optimizer.step()
    return model


def check(degree, cases, outputs=outputs_of):
    """`cases` maps a name to a model and its plan. Returns the start-up line of each."""

    def main(_):
        with logged() as lines:
            for name, (model, plan) in cases.items():
                save_checkpoint(f"{name}.pt", train(apply_tp_plan(model, world_mesh(), plan), outputs))
        return [line for line in lines if line.startswith("tp_plan")]

    lines = run(degree, main, deadline=300)[0]
    for name, (model, _) in cases.items():
        truth = weights(train(model, outputs))
        torch.testing.assert_close(
            saved(f"{name}.pt")["state_dict"], truth, atol=2e-6, rtol=1e-5, msg=f"{name}: {{}}".format
        )
    return dict(zip(cases, lines, strict=True))


def test_both_cuts_train_as_one_process_with_every_experts_implementation():
    within, whole = {EXPERTS: "moe_tp_experts"}, {EXPERTS: "ep_dispatch_experts"}
    named = {f"{EXPERTS}.gate_up_proj": "packed_colwise", f"{EXPERTS}.down_proj": "rowwise"}
    cases = {}
    for way in ("eager", "grouped_mm", "batched_mm"):
        for cut, plan in {"within": within, "whole": whole}.items():
            cases[f"{way} {cut}"] = tiny_model("gpt_oss"), plan
            cases[f"{way} {cut}"][0].set_experts_implementation(way)
    cases["named"] = tiny_model("mixtral"), named
    cases["grouped_gemm"] = tiny_model("mixtral"), dict.fromkeys(named, "grouped_gemm")
    cases["uneven, whole"] = tiny_model("mixtral", num_local_experts=3), whole
    cases["uneven, auto"] = tiny_model("mixtral", num_local_experts=3), "auto"
    cases["an idle rank"] = tiny_model("gpt_oss"), "auto"
    for layer in cases["an idle rank"][0].model.layers:
        layer.mlp.router.bias.data[2:] = -100
    check(2, cases)


class Adam(Tuner):
    fsdp = False

    def configure_model(self):
        if self.fsdp:
            apply_tp_plan(self, self.device_mesh, "auto")
            for layer in self.model.model.layers:
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_a_run_moves_between_the_cuts_and_between_degrees(family):
    source = tiny_model(family)

    def go(epochs, cut=None, fsdp=False):
        resume = os.path.abspath(f"{epochs - 1}.ckpt") if epochs > 1 else None
        module, save = Adam(copy.deepcopy(source)), os.path.abspath(f"{epochs}.ckpt")
        module.model.tp_plan = module.model.tp_plan | ({EXPERTS: cut} if cut else {})
        module.fsdp = fsdp

        def main(_):
            fit(module, {"data_parallel_size": 2} if fsdp else {"tp_plan": "auto"}, resume, save, max_epochs=epochs)
            own = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in module.parameters())
            experts = len(module.model.model.layers[0].mlp.experts.down_proj.to_local())
            return round(own / source.num_parameters(), 2), experts

        return main

    truth = fit(Adam(copy.deepcopy(source)), max_epochs=4, save="truth.ckpt") and saved("truth.ckpt")
    assert run(2, go(1))[0] == (pytest.approx(0.5, abs=0.015), 2)
    assert run(4, go(2, "moe_tp_experts"))[0] == (pytest.approx(0.25, abs=0.015), 4)
    run(4, go(3, fsdp=True))
    run(2, go(4, "moe_tp_experts"))
    assert_same(saved("4.ckpt")["state_dict"], truth["state_dict"], 1e-5)
    assert_same(saved("4.ckpt")["optimizer_states"][0]["state"], truth["optimizer_states"][0]["state"], 1e-5)


@pytest.mark.parametrize("degree", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_degree_need_not_divide_the_key_value_heads(degree):
    thirds = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 4}
    old_falcon = {"new_decoder_architecture": False, "hidden_size": 48, "num_attention_heads": 3}
    cases = {
        "one": tiny_model("qwen3", num_key_value_heads=1),
        "two": tiny_model("gpt_oss"),
        "three": tiny_model("llama", attention_bias=True, **thirds),
        "shared between layers": tiny_model("gemma3n_text", num_key_value_heads=1),
        "fused": tiny_model("falcon"),
        "fused, one": tiny_model("falcon", **old_falcon),
        "alibi": tiny_model("falcon", new_decoder_architecture=False, multi_query=False, num_kv_heads=4, alibi=True),
    }
    lines = check(degree, {name: (model, "auto") for name, model in cases.items()})
    gathering = {name for name, line in lines.items() if "attention gathers" in line or "attn gathers" in line}
    assert gathering == {"fused, one"}


def test_generation_with_a_cache_gives_one_process_tokens():
    models = [
        tiny_model("llama", num_key_value_heads=1),
        *map(tiny_model, ("gpt_oss", "t5", "qwen3_next", "gpt_bigcode")),
    ]

    def generate(model):
        return model.eval().generate(torch.tensor([[5, 9, 7]]), max_new_tokens=5, bos_token_id=0).tolist()

    results = run(2, lambda _: [generate(apply_tp_plan(model, world_mesh(), "auto")) for model in models])
    assert results == [[generate(model) for model in models]] * 2


class Attention(nn.Module):
    """One key-value head, a gate for each query head, and a scale that all share."""

    head_dim = 3

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = nn.Linear(5, 12), nn.Linear(5, 3), nn.Linear(5, 3), nn.Linear(12, 5)
        self.gate, self.scale = nn.Parameter(torch.randn(4)), nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 3)).transpose(0, 1) for layer in (self.q, self.k, self.v))
        heads = (q @ k.mT * self.scale).softmax(-1) @ v * self.gate[:, None, None]
        output = self.o(heads.transpose(0, 1).flatten(1))
        output += x
        return output


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        return x @ self.matrix.T


def test_a_plan_names_parameters_and_heads_of_a_model_that_is_not_from_transformers():
    model = nn.Sequential(Attention(), nn.Linear(5, 8), nn.ReLU(inplace=True), Projection())
    plan = dict.fromkeys(["0.q", "0.k", "0.v"], "unit_colwise") | {"0.o": "unit_rowwise", "0.gate": "colwise"}
    plan |= {"0.scale": "replicated_with_grad_allreduce", "1.weight": "colwise", "2": "replicate"}
    plan |= {"3.matrix": "rowwise", "3": "all_reduce"}
    inputs = torch.randn(6, 5)
    lines = check(2, {"own": (model, plan)}, lambda model: model(inputs))
    assert lines == {"own": "tp_plan shards 97.7% of 266 parameters over 2 ranks."}


def test_a_cut_that_does_not_suit_the_experts_is_refused():
    cases = [
        ("ergo", {}, {EXPERTS: "moe_tp_experts"}, "needs 'ep_dispatch_experts'"),
        ("llama4_text", {}, {"model.layers.*.feed_forward.experts": "ep_dispatch_experts"}, "needs 'moe_tp_experts'"),
        ("llama4_text", {}, {"model.layers.*.feed_forward.experts": "moe_tp_experts"}, "how .*gate_up_proj is cut"),
        ("gpt_oss", {"intermediate_size": 5}, {EXPERTS: "moe_tp_experts"}, "5 hidden features"),
        ("mixtral", {"num_local_experts": 1}, {EXPERTS: "ep_dispatch_experts"}, "too few for 2 ranks"),
    ]
    models = [tiny_model(family, **changes) for family, changes, *_ in cases]

    def main(_):
        for model, (*_, plan, message) in zip(models, cases, strict=True):
            with pytest.raises(ValueError, match=message):
                apply_tp_plan(model, world_mesh(), plan)
            assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())

    run(2, main)
