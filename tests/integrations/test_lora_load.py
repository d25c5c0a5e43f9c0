"""Base models, published adapters and adapter-only checkpoints, loaded into models that peft has wrapped."""

import pytest
import torch
from lightning import Fabric
from safetensors.torch import load_file, save_file
from support.models.plain import PLAN, Net, assert_same, fit, saved, tokens, trainer, weights, world_mesh
from support.ranks import alone, run
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_tp_ckpt import CheckpointError, TensorParallelFabricStrategy, apply_tp_plan, load_checkpoint
from lightning_tp_ckpt._sharding.dtensors import gather_whole

peft = pytest.importorskip("peft")
from support.models.adapters import CASES, Tuner, base_model, config_for, disturbed, logits, tuned  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def untrained(case, device="cpu", inject=False, **changes):
    """Wrapped around other weights than those in the folder `case`."""
    with torch.device(device):
        model, config = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(case)), config_for(case, **changes)
        return (peft.inject_adapter_in_model(config, model) if inject else peft.get_peft_model(model, config)).eval()


def started(model, sources):
    trainer({"tp_plan": "auto", "initial_weights": sources}).test(Tuner(model), verbose=False)
    return model.eval()


def published(cases):
    truths = {case: tuned(case) for case in cases}
    for case, truth in truths.items():
        base_model(case).save_pretrained(case)
        truth.save_pretrained(f"{case} adapter")
    return truths


def is_drawn(key):
    return "lora_A" in key or "lora_embedding_B" in key


@pytest.mark.slow
def test_a_base_folder_and_then_an_adapter_folder_fill_a_model_built_on_meta():
    truths = published(CASES)
    models = {case: (untrained(case, "meta"), untrained(case, "meta")) for case in CASES}

    def main(_):
        found = {}
        for case in CASES:
            model, both = models[case]
            state = started(model, case).state_dict()  # torch gathers fused shards in another order, or not at all
            fresh = {key: gather_whole(value).clone() for key, value in state.items()}, logits(model)
            load_checkpoint(f"{case} adapter", model)
            started(both, [case, f"{case} adapter"])
            found[case] = fresh, logits(model), logits(both)
        return found

    for case, ((fresh, fresh_logits), in_turn, at_once) in run(2, main)[1].items():
        assert_same(fresh_logits, logits(base_model(case)), 2e-5)
        expected = weights(peft.get_peft_model(base_model(case), config_for(case)))
        for key in expected:
            if is_drawn(key):
                assert fresh[key].std() == pytest.approx(expected[key].std(), rel=0.25), (case, key)
            else:
                assert_same(fresh[key], expected[key], 1e-6)
        assert_same(in_turn, logits(truths[case]), 2e-5)
        assert_same(at_once, in_turn)


def test_an_adapter_built_on_meta_starts_the_same_at_any_degree():
    """The orthogonal initialiser makes two random matrices whose product is zero."""
    torch.save(weights(Net()), "base.pt")

    def main(_):
        found = {}
        for method in (True, "gaussian", "orthogonal"):
            with torch.device("meta"):
                model = small(init_lora_weights=method, target_modules=["up", "down"])
            torch.manual_seed(5)
            load_checkpoint("base.pt", apply_tp_plan(model, world_mesh(), PLAN))
            assert_same(model(tokens()[0]), Net()(tokens()[0]), 1e-5)
            found[method] = {key: value for key, value in weights(model).items() if "lora_" in key}
        return found

    found = run(2, main)[1]
    assert_same(found, run(1, main)[0])
    assert len({value.flatten()[0].item() for value in found["orthogonal"].values()}) == 8


def test_fabric_resumes_from_the_adapter_alone():
    settings = {"use_dora": True, "modules_to_save": ["norm"], "target_modules": ["up", "down"]}
    torch.save(weights(Net()), "base.pt")
    (truth := disturbed(small(**settings))).save_pretrained("start")

    def adam(model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-4)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(tokens()[0]).square().mean().backward()
        optimizer.step()

    def start(sources):
        strategy = TensorParallelFabricStrategy(tp_plan=PLAN, initial_weights=sources)
        (fabric := Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
        with fabric.init_module(empty_init=True):
            model = small(**settings)
        model = fabric.setup(model)
        return fabric, {"model": model, "optimizer": fabric.setup_optimizers(adam(model))}

    def main(_):
        fabric, state = start(["base.pt", "start"])
        train(**state)
        fabric.save("last.pt", state, filter={"model": lambda key, _: "lora_" in key or "modules_to_save" in key})
        fabric, state = start("base.pt")
        fabric.load("last.pt", state)
        train(**state)
        return weights(state["model"])

    resumed, optimizer = run(2, main)[0], adam(truth)
    for _ in range(2):
        train(truth, optimizer)
    assert_same(resumed, weights(truth), 1e-5)


@pytest.mark.parametrize("case", ["dora", "copies", "tokens"])
@pytest.mark.parametrize("inject", [False, True])
def test_a_new_adapter_follows_the_base_weights_and_a_trained_one_stays(case, inject):
    truth = published([case])[case]
    before = weights(model := untrained(case, inject=inject))
    report = load_checkpoint(case, model)
    assert report.missing_keys == report.unexpected_keys == []
    assert_same(logits(model), logits(base_model(case)), 1e-5)
    assert all(value.equal(before[key]) for key, value in weights(model).items() if is_drawn(key))
    for source in (f"{case} adapter", case):
        load_checkpoint(source, model := model if source == case else untrained(case, inject=inject))
    assert_same(logits(model), logits(truth), 1e-6)
    load_checkpoint(case, model)
    assert_same(logits(model), logits(truth), 1e-6)


def small(seed=0, name="default", **settings):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["up", "head"]} | settings)
    return peft.get_peft_model(Net(seed=seed), config, name)


def test_adapters_as_bin_files_bare_files_and_under_other_names():
    truth = disturbed(small(use_dora=True))
    truth.save_pretrained("bin", safe_serialization=False)
    truth.save_pretrained("folder")
    for source in ("bin", "folder/adapter_model.safetensors"):
        load_checkpoint(source, model := small(name="mine", use_dora=True))
        assert_same(list(weights(model).values()), list(weights(truth).values()))
    truth.add_adapter("other", peft.LoraConfig(r=3, target_modules=["down"], init_lora_weights=False))
    truth.save_pretrained("both")
    (model := small(use_dora=True)).add_adapter("other", peft.LoraConfig(r=3, target_modules=["down"]))
    load_checkpoint("both", model)
    load_checkpoint("both/other/", model)
    assert_same(weights(model), weights(truth))


def test_a_prompt_and_an_ia3_adapter():
    base_model("dora").save_pretrained("dora")
    for config in (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"]),
    ):
        (truth := disturbed(peft.get_peft_model(base_model("dora"), config))).save_pretrained("adapter")
        with torch.device("meta"):
            model = peft.get_peft_model(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("dora")), config)
        load_checkpoint("dora", model)
        assert_same(logits(model.eval()), logits(base_model("dora")))
        load_checkpoint("adapter", model)
        assert_same(weights(model), weights(truth))


def test_published_layouts_are_converted_for_the_base_and_for_the_adapter():
    """Both have a weight for each expert, where the model stacks them."""
    pytest.importorskip("peft.utils.transformers_weight_conversion", reason="peft 0.18 cannot convert such an adapter")
    (base := base_model("experts")).save_pretrained("experts")
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained("adapter")
    factors = {}
    for key, weight in load_file("experts/model.safetensors").items():
        if ".experts." in key:
            stem = f"base_model.model.{key.removesuffix('.weight')}"
            factors[f"{stem}.lora_A.weight"] = torch.randn(2, weight.shape[1])
            factors[f"{stem}.lora_B.weight"] = torch.randn(weight.shape[0], 2)
    save_file(factors, "adapter/adapter_model.safetensors")
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_config(base.config), peft.PeftConfig.from_pretrained("adapter")
    )
    load_checkpoint("experts", model)
    load_checkpoint("adapter", model)
    assert_same(weights(model), weights(peft.PeftModel.from_pretrained(base, "adapter")))


def test_under_compile_and_activation_checkpointing():
    settings = {"use_dora": True, "modules_to_save": ["norm"]}
    torch.save(weights(Net()), "base.pt")
    (truth := disturbed(small(**settings))).save_pretrained("adapter")
    model = small(1, **settings)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    for source in ("base.pt", "adapter"):
        load_checkpoint(source, torch.compile(model, backend="eager"))
    assert_same(weights(model), weights(truth))


def test_pipeline_stages_take_their_parts_of_both():
    settings = {"use_dora": True, "modules_to_save": ["norm"]}
    torch.save(weights(Net()), "base.pt")
    (truth := disturbed(small(**settings))).save_pretrained("adapter")

    def main(rank):
        (model := small(1, **settings)).blocks[1 - rank] = None
        load_checkpoint("base.pt", model)
        fresh = weights(model)
        load_checkpoint("adapter", model)
        return fresh, weights(model)

    (first, early), (second, late) = run(2, main)
    assert_same(early | late, weights(truth))
    for key, value in weights(small(**settings)).items():
        assert is_drawn(key) or torch.allclose((first | second)[key], value), key


def test_files_that_do_not_fit_are_refused_and_change_nothing():
    torch.save(base := weights(Net(seed=1)), "base.pt")
    torch.save({key: value for key, value in base.items() if key != "blocks.1.up.weight"}, "partial.pt")
    small().save_pretrained("adapter")
    small(target_modules=["up"]).save_pretrained("fewer")
    with torch.device("meta"):
        on_meta, loha = small(), peft.get_peft_model(Net(), peft.LoHaConfig(target_modules=["up"]))
    for source, model, message in [
        ("partial.pt", small(), r"missing from the file \(1\):  base_model.model.blocks.1.up.base_layer.weight"),
        ("fewer", small(), "missing from the file .*head.lora_A"),
        ("adapter", small(target_modules=["up"]), "only in the file .*head.lora_A"),
        ("adapter", small(r=3), "wrong shape"),
        ("adapter", small(lora_alpha=3), "lora_alpha is 8 in the folder and 3 in the model"),
        ("adapter", small(use_rslora=True), "use_rslora"),
        ("adapter", small(modules_to_save=["embed"]), "lacks base_model.model.embed.weight"),
        ("adapter", Net(), "the model has none"),
        ("adapter", nn.ModuleList([small(), small()]), "2 peft models"),
        ("adapter", on_meta, "(?s)missing from the file .*initial_weights"),
        ("base.pt", small(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
    ]:
        before = weights(model)
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(source, model)
        assert_same(weights(model), before)
    with pytest.raises(CheckpointError, match="LoHaConfig"):
        load_checkpoint("base.pt", loha)


class FilteredState(Tuner):
    """Lightning's own recipe for leaving frozen weights out."""

    def state_dict(self):
        return {name: parameter.detach() for name, parameter in self.named_parameters() if parameter.requires_grad}


class PublishedNames(Tuner):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Tuner, FilteredState, PublishedNames])
def test_a_checkpoint_of_the_adapter_alone_resumes_at_another_degree(kind):
    """With dropout in the adapters, whose masks are those of one device."""
    settings = {"target_modules": "all-linear", "modules_to_save": ["norm"], "lora_dropout": 0.2}
    base_model("dora").save_pretrained("dora")
    disturbed(peft.get_peft_model(base_model("dora"), config_for("dora", **settings))).save_pretrained("start")
    models = [untrained("dora", "meta", **settings) for _ in range(2)]

    def on_one_device():
        module = kind(peft.PeftModel.from_pretrained(base_model("dora"), "start", is_trainable=True))
        torch.manual_seed(3)
        fit(module, max_epochs=2)
        return module.losses, weights(module.model)

    def first(_):
        torch.manual_seed(3)
        fit(kind(models[0]), {"tp_plan": "auto", "initial_weights": ["dora", "start"]}, save="a.ckpt", max_epochs=1)

    def second(_):
        fit(module := kind(models[1]), {"tp_plan": "auto", "initial_weights": "dora"}, "a.ckpt", max_epochs=2)
        return module.losses, weights(module.model)

    losses, truth = alone(on_one_device)
    run(2, first)
    assert all("lora_" in key or "norm" in key for key in saved("a.ckpt")["state_dict"])
    resumed_losses, resumed = run(4 if kind is Tuner else 1, second)[0]
    assert resumed_losses == pytest.approx(losses[2:], abs=1e-5)
    assert_same(resumed, truth, 2e-5)
