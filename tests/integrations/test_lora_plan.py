"""Models that peft wrapped, against peft on one process."""

import copy

import pytest
import torch
from support.models.plain import PLAN, Net, assert_same, saved, tokens, weights, world_mesh
from support.models.tiny import outputs_of, tiny_model
from support.ranks import failure, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from lightning_tp_ckpt import apply_tp_plan, save_checkpoint

peft = pytest.importorskip("peft")

EMBEDDINGS = ["embed_tokens", "lm_head", "q_proj", "down_proj"]
CASES = {
    "all-linear": ("llama", {"mlp_bias": True}, {"target_modules": "all-linear", "lora_bias": True}),
    "one key head": ("qwen3", {"num_key_value_heads": 1}, {"target_modules": "all-linear", "use_rslora": True}),
    "dora": ("llama", {"mlp_bias": True}, {"target_modules": EMBEDDINGS, "use_dora": True}),
    "tied": ("gemma", {}, {"target_modules": EMBEDDINGS}),
    "fused": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "use_dora": True}),
    "copies": ("qwen3", {}, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "q_norm", "mlp", "o_proj"]}),
    "patterns": ("qwen3", {}, {"target_modules": "all-linear", "rank_pattern": {"o_proj": 2}, "bias": "all"}),
    "fused gates": ("phi3", {}, {"target_modules": "all-linear", "use_dora": True}),
    "tied copies": (
        "gemma",
        {},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied adapters": ("gemma", {}, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "latent attention": ("deepseek_v3", {}, {"target_modules": "all-linear"}),
    "experts": ("gpt_oss", {}, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "tokens": ("gemma", {}, {"target_modules": ["q_proj"], "trainable_token_indices": [100, 5, 6, 40, 127]}),
    "tokens on one rank": ("llama", {}, {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [4]}}),
    "position bias": ("t5", {}, {"target_modules": ["relative_attention_bias", "q", "wo"]}),
}


def adapted(family, changes, settings):
    model = peft.get_peft_model(
        tiny_model(family, **changes), peft.LoraConfig(r=4, init_lora_weights=False, **settings)
    )
    for name, parameter in model.named_parameters():
        if "lora_embedding" in name and settings.get("ensure_weight_tying"):  # or the head's logits would diverge
            parameter.data.mul_(0.2)
    return model.train()


def train(model, outputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        outputs(model).square().mean().backward()
        optimizer.step()
    return model


def own_outputs(model):
    return outputs_of(model.get_base_model())


def test_training_equals_peft_on_one_process():
    models = {name: adapted(*case) for name, case in CASES.items()}
    models["two adapters"] = both = adapted(*CASES["all-linear"])
    both.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj", "o_proj"], init_lora_weights=False))
    both.base_model.set_adapter(["default", "other"])
    ia3 = peft.IA3Config(target_modules=".*_proj", feedforward_modules=".*(up|down)_proj", init_ia3_weights=False)
    models["ia3"] = peft.get_peft_model(tiny_model("llama", mlp_bias=True, attention_bias=True), ia3)
    only_tokens = peft.TrainableTokensConfig(token_indices=[9, 70])
    models["tokens by feature"] = peft.get_peft_model(tiny_model("gemma"), only_tokens)
    plans = {"tokens by feature": {"model.embed_tokens": "embedding_colwise"}}

    def main(_):
        for name, model in models.items():
            apply_tp_plan(model, world_mesh(), plans.get(name, "auto"))
            save_checkpoint(f"{name}.pt", train(model, own_outputs))
        layer = models["all-linear"].get_base_model().model.layers[0].mlp.up_proj
        return layer.base_layer.weight.to_local().shape, layer.lora_B.default.weight.to_local().shape

    assert run(2, main) == [((48, 64), (48, 4))] * 2
    for name, model in models.items():
        before, truth = weights(model), weights(train(model, own_outputs))
        assert max((truth[key] - before[key]).abs().max() for key in truth) > 1e-4, name
        torch.testing.assert_close(
            saved(f"{name}.pt")["state_dict"], truth, atol=2e-6, rtol=1e-5, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("inject", [False, True])
def test_a_plan_for_the_base_model_applies_with_fsdp_on_top(inject):
    config = peft.LoraConfig(r=2, target_modules=["up", "down", "head"], init_lora_weights=False, use_dora=True)
    model = peft.inject_adapter_in_model(config, Net()) if inject else peft.get_peft_model(Net(), config)
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()} if inject else PLAN

    def outputs(model):
        return model(tokens()[0])

    def main(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
        for block in apply_tp_plan(model, mesh, plan).blocks:
            fully_shard(block, mesh=mesh["data_parallel"])
        save_checkpoint("trained.pt", train(model, outputs))

    run(4, main)
    assert_same(saved("trained.pt")["state_dict"], weights(train(model, outputs)), 1e-5)


def test_adapters_add_no_collective():
    plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    model = peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["up", "down", "embed"], lora_dropout=0.1))
    model.add_adapter("other", peft.LoraConfig(target_modules=["up", "down"]))
    model.add_adapter("unused", peft.LoraConfig(target_modules=["up", "down"]))
    model.base_model.set_adapter(["default", "other"])
    model.set_requires_grad("unused")

    def collectives(model):
        for block in apply_tp_plan(model, world_mesh(), plan, check_plan=False).blocks:
            vars(block)["drop"] = torch.clone  # CommDebugMode cannot follow a module that is called twice
        with CommDebugMode() as mode:
            loss = model(tokens()[0]).sum()
            forward = mode.get_total_counts()
            loss.backward()
        return forward, mode.get_total_counts() - forward

    def main(_):
        counts = collectives(Net()), collectives(model)
        assert all(parameter.grad is None for name, parameter in model.named_parameters() if "unused" in name)
        return counts

    assert run(2, main)[0] == ((2, 2), (2, 2))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.traced])])
def test_dropout_and_float32_adapters_on_a_bfloat16_base(compiled):
    config = peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False, lora_dropout=0.3)
    model = peft.get_peft_model(Net(hidden=7).bfloat16(), config)

    def gradients(model):
        torch.manual_seed(1)
        (torch.compile(model, backend="aot_eager") if compiled else model)(tokens()[0]).square().sum().backward()
        trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in trained.items()}

    actual = run(2, lambda _: gradients(apply_tp_plan(model, world_mesh(), PLAN)))[1]
    for name, expected in gradients(model).items():
        assert actual[name].dtype == torch.float32 and (actual[name] - expected).norm() < 0.03 * expected.norm(), name


def test_other_tuners_are_refused_by_name_before_anything_is_sharded():
    configs = {
        "loha": peft.LoHaConfig(target_modules=["down_proj"]),
        "prefix tuning": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        "ALora": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3]),
    }
    models = {name: peft.get_peft_model(tiny_model("llama"), config) for name, config in configs.items()}

    def main(_):
        for name, model in models.items():
            before = copy.deepcopy(model.state_dict())
            with pytest.raises(ValueError, match=name):
                apply_tp_plan(model, world_mesh(), "auto")
            assert_same(model.state_dict(), before)
        sharded = apply_tp_plan(peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["up"])), world_mesh(), PLAN)
        with pytest.raises(ValueError, match="merge_adapters=True"):
            sharded.merge_and_unload()
        with pytest.raises(ValueError, match="before the model is sharded"):
            sharded.add_adapter("late", peft.LoraConfig(target_modules=["down"]))
        with pytest.raises(ValueError, match="disable_adapter"):
            sharded.unload()
        assert list(sharded.peft_config) == ["default"] and sharded(tokens()[0]).isfinite().all()

    run(2, main)


def test_adapters_that_are_tied_on_another_device_are_refused():
    model = peft.get_peft_model(tiny_model("gemma").to("meta"), peft.LoraConfig(**CASES["tied adapters"][2]))
    if not hasattr(model.lm_head, "lora_B"):
        pytest.skip("this peft does not tie the adapters of tied layers")
    texts = run(2, lambda _: failure(apply_tp_plan, model, world_mesh(), "auto", kind=ValueError))
    assert "ensure_weight_tying" in texts[0]
