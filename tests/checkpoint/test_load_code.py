"""Whatever a module's own `load_state_dict` accepts on one device is accepted here, with the same result."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support.fabrics import launch, whole
from support.models.plain import PLAN, Net, assert_same, fit, weights, world_mesh
from support.models.twins import assert_close, results
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import HistogramObserver, PerChannelMinMaxObserver
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrizations, prune

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].abs().log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class FromParts(nn.Linear):
    """Copies an older layout into slices of its weight, by hand."""

    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data[:3].copy_(state[f"{prefix}a.weight"])
        with torch.no_grad():
            self.weight[3:] = state[f"{prefix}b.weight"]
            self.bias.zero_()


class Grown(nn.Linear):
    """Keeps its own last rows, where the file has fewer."""

    def _load_from_state_dict(self, state, prefix, *rest):
        for name, own in self.named_parameters():
            state[prefix + name] = torch.cat([state[prefix + name], own[len(state[prefix + name]) :]])
        super()._load_from_state_dict(state, prefix, *rest)


class ReadsBack(nn.Linear):
    def _load_from_state_dict(self, *args):
        self.previous = self.weight.detach().clone()
        super()._load_from_state_dict(*args)
        self.largest = self.weight.abs().max().item()
        self.weight.data /= self.largest
        self.cache = self.weight.detach().t() * 2


class Resizes(nn.Linear):
    def __init__(self, rows, table):
        super().__init__(4, rows)
        self.register_buffer("table", torch.rand(table))
        self.register_buffer("optional", None)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight, self.bias = (nn.Parameter(state[prefix + name].clone()) for name in ("weight", "bias"))
        self.table.data = torch.empty_like(state[f"{prefix}table"])
        self.optional = state[f"{prefix}table"] + 1
        super()._load_from_state_dict(state | {f"{prefix}optional": self.optional}, prefix, *rest)


class Stateful(nn.Linear):
    def __init__(self, seed):
        super().__init__(4, 8)
        self.generator, self.settings = torch.Generator().manual_seed(seed), {"seed": seed}

    def get_extra_state(self):
        return {"generator": self.generator.get_state(), "settings": self.settings}

    def set_extra_state(self, state):
        self.generator.set_state(state["generator"])
        self.settings.update(state["settings"])
        self.drawn = torch.rand(2, generator=self.generator)


def with_hook(module, kind, hook):
    getattr(module, f"register_load_state_dict_{kind}_hook")(hook)
    return module


def renames(module, state, prefix, *_):
    state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t()


def excuses(module, keys):
    keys.missing_keys.clear()
    nn.init.constant_(module.bias, 3)


def kernel_only():
    return nn.ParameterDict({"kernel": torch.randn(4, 8), "bias": torch.randn(8)})


def at_version(module, version):
    module._version = version
    return module


def without_counter():
    return at_version(delattr(norm := nn.BatchNorm1d(4), "num_batches_tracked") or norm, 1)


def calibrated(run=True):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    return (model(torch.randn(3, 4)), model)[1] if run else model


def observer(kind):
    (module := kind())(torch.randn(5, 4))
    return module


def vector(dtype):
    return nn.ParameterDict({"a": nn.Parameter(torch.randint(9, (3,), dtype=dtype), False)})


def quantized():
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 8)))


def linear():
    return nn.Linear(4, 8)


def two_parts():
    return nn.ModuleDict({"a": nn.Linear(4, 3, bias=False), "b": nn.Linear(4, 5, bias=False)})


# What was saved, what loads it, and whether that is a linear layer to shard.
CASES = {
    "old weight_norm": (lambda: nn.utils.weight_norm(linear()), lambda: parametrizations.weight_norm(linear()), False),
    "old spectral_norm": (lambda: nn.utils.spectral_norm(linear()),) * 2 + (False,),
    "spectral_norm": (lambda: parametrizations.spectral_norm(linear()).eval(),) * 2 + (False,),
    "orthogonal": (lambda: parametrizations.orthogonal(linear()),) * 2 + (False,),
    "pruned": (lambda: prune.random_unstructured(linear(), "weight", 0.5),) * 2 + (False,),
    "version 1": (linear, lambda: Versioned(4, 8), True),
    "version 2": (lambda: Versioned(4, 8), lambda: Versioned(4, 8), True),
    "old batch norm": (without_counter, lambda: nn.BatchNorm1d(4), False),
    "lazy linear": (linear, lambda: nn.LazyLinear(8), False),
    "lazy batch norm": (lambda: nn.BatchNorm1d(4), nn.LazyBatchNorm1d, False),
    "lstm": (lambda: nn.LSTM(4, 3, 2), lambda: nn.LSTM(4, 3, 2), False),
    "a scalar saved as a vector": (nn.PReLU, lambda: nn.ParameterDict({"weight": torch.tensor(1.0)}), False),
    "integers": (lambda: vector(torch.int64), lambda: vector(torch.float32), False),
    "copies into slices": (two_parts, lambda: FromParts(4, 8), True),
    "keeps some rows": (lambda: nn.Linear(4, 5), lambda: Grown(4, 8), True),
    "reads back": (linear, lambda: ReadsBack(4, 8), True),
    "resizes": (lambda: Resizes(6, 5), lambda: Resizes(8, 2), True),
    "extra state": (lambda: Stateful(1), lambda: Stateful(2), True),
    "pre-hook": (kernel_only, lambda: with_hook(linear(), "pre", renames), True),
    "post-hook excuses": (lambda: nn.Linear(4, 8, False), lambda: with_hook(linear(), "post", excuses), True),
    "fake quantization": (calibrated, lambda: calibrated(False), False),
    "per-channel observer": (lambda: observer(PerChannelMinMaxObserver), PerChannelMinMaxObserver, False),
    "histogram observer": (lambda: observer(HistogramObserver), HistogramObserver, False),
    "quantized": (quantized, quantized, False),
    "averaged": (lambda: torch.optim.swa_utils.AveragedModel(linear()),) * 2 + (False,),
    "wide": (lambda: nn.Sequential(*(nn.Sequential(Versioned(2, 2)) for _ in range(50))),) * 2 + (False,),
}  # fmt: skip


def built(make, seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({"first": linear(), "it": make()})


def observed(model):
    """The state, and the attributes that load code sets."""
    state = {k: v.dequantize() for k, v in model.state_dict().items() if torch.is_tensor(v) and v.is_quantized}
    own = {k: v for k, v in vars(model.it).items() if k in ("previous", "largest", "cache", "drawn", "settings")}
    assert all(type(value) in (torch.Tensor, float, dict) for value in own.values())
    packed = {"output": model.it(torch.ones(1, 4))} if "Quantized" in repr(model.it) else {}
    trainable = {f"{name} is trained": parameter.requires_grad for name, parameter in model.named_parameters()}
    return weights(model) | state | own | packed | trainable


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_as_on_one_device(name):
    saved, loads, is_sharded = CASES[name]
    torch.save(built(saved, 0).state_dict(), "a.pt")
    (truth := built(loads, 1)).load_state_dict(torch.load("a.pt"))

    def main(_):
        plan = {"first": "colwise"} | ({"it": "colwise"} if is_sharded else {})
        load_checkpoint("a.pt", model := apply_tp_plan(built(loads, 1), world_mesh(), plan))
        assert isinstance(getattr(model.it, "weight", None), DTensor) == is_sharded
        assert {type(tensor) for tensor in model.parameters()} <= {nn.Parameter, WholeTensor}
        return observed(model)

    for result in run(2, main):
        assert_same(result, observed(truth))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn_built_on_meta(kind):
    torch.save((truth := kind(4, 3)).state_dict(), "a.pt")
    load_checkpoint("a.pt", model := with_hook(kind(4, 3, device="meta"), "pre", lambda *_: None))
    assert_same(model(inputs := torch.randn(5, 4)), truth(inputs))


class Wrapper(nn.Module):
    """Takes its inner model's keys, lets some be missing, and reads the result."""

    def __init__(self):
        super().__init__()
        self.net, self.probe, self.average = linear(), linear(), linear()

    def load_state_dict(self, state, strict=True):
        result = super().load_state_dict({f"net.{key}": value for key, value in state.items()}, strict=False)
        self.average.load_state_dict(self.net.state_dict())
        return result


def test_an_overridden_load_state_dict_decides_on_names_and_strictness():
    save_file(state := weights(linear()), "a.safetensors")

    def build():
        torch.manual_seed(1)
        return Wrapper()

    def main(_):
        load_checkpoint(
            "a.safetensors", model := apply_tp_plan(build(), world_mesh(), {"net": "colwise", "average": "rowwise"})
        )
        return weights(model)

    (truth := build()).load_state_dict(state)
    assert_same(run(2, main)[1], weights(truth))


class Holder(nn.Module):
    """Reaches its tensors through a list and an optimizer, after torch's part of the load."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layer, self.norm = linear(), nn.BatchNorm1d(8)
        self.hold()

    def hold(self):
        self.held, self.optimizer = [*self.parameters(), *self.buffers()], torch.optim.SGD(self.parameters(), 0.1)
        self.average = self.layer.weight.detach().clone()

    def forward(self, x):
        return self.layer(x)

    def load_state_dict(self, *args, **kwargs):
        result = super().load_state_dict(*args, **kwargs)
        self.shadow = [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in self.held]
        self.largest = self.held[0].max().item()
        with torch.no_grad():
            self.average.lerp_(self.held[0], 0.5)
            torch._foreach_mul_(self.optimizer.param_groups[0]["params"], 2)
        self.held[1].data = self.held[1].data + 1
        self.held[4].add_(3)
        self.held[0].note, self.layer.bias.note = 1, 2
        self.held[0].register_hook(lambda grad: grad * 5)
        self.layer.bias.register_post_accumulate_grad_hook(lambda bias: (bias.grad.add_(1), None)[1])
        return result


@pytest.mark.parametrize("layout", ["whole", "held before sharding", "held after sharding", "fsdp"])
def test_load_code_reaches_the_tensors_that_it_holds_elsewhere(layout):
    torch.save({key: value + 1 for key, value in Holder().state_dict().items()}, "a.pt")

    def seen(model):
        model(torch.ones(2, 4)).sum().backward()
        own = list(model.layer.parameters())
        return weights(model), model.shadow, model.largest, whole([model.average, [[p.note, p.grad] for p in own]])

    def on_one_device():
        (model := Holder()).load_state_dict(torch.load("a.pt"))
        return seen(model)

    def main(_):
        model = Holder()
        if layout == "fsdp":
            launch(tensor_parallel_size=1, tp_plan=None, fsdp_size=2).setup(model)
        elif layout != "whole":
            apply_tp_plan(model, world_mesh(), {"layer": "colwise_gather_output"})
        if layout != "held before sharding":
            model.hold()
        load_checkpoint("a.pt", model)
        assert {type(tensor) for tensor in model.parameters()} <= {nn.Parameter, WholeTensor}
        return seen(model)

    truth = alone(on_one_device)
    for result in run(2, main):
        assert_same(result, truth)


class Viewer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layer, self.norm = linear(), nn.BatchNorm1d(8)

    def with_views(self):
        weight, mean = self.layer.weight.data, self.norm.running_mean
        self.views = [weight, weight[1:6], weight.t(), weight[:, 1], mean[3:], mean.view(2, 4)[1]]
        return self

    def load_state_dict(self, *args, **kwargs):
        result, self.read = super().load_state_dict(*args, **kwargs), []
        for view in self.views:
            self.read.append(view.clone())
            view.mul_(2).add_(1)
        return result


def test_load_code_reads_and_writes_through_views_that_are_older_than_the_load():
    torch.save({key: value + 1 for key, value in Viewer().state_dict().items()}, "a.pt")
    (truth := Viewer().with_views()).load_state_dict(torch.load("a.pt"))

    def main(_):
        load_checkpoint("a.pt", model := apply_tp_plan(Viewer(), world_mesh(), {"layer": "colwise"}).with_views())
        return weights(model), model.read, whole(model.views)

    assert_same(run(2, main), [(weights(truth), truth.read, truth.views)] * 2)


def test_load_code_reads_back_a_weight_that_on_load_checkpoint_has_kept():
    class Model(Net):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["head.weight"] = self.head.weight

        def load_state_dict(self, *args, **kwargs):
            result = super().load_state_dict(*args, **kwargs)
            self.largest = self.head.weight.max().item()
            return result

    def main(_):
        fit(model := Model(seed=1), {"tp_plan": PLAN}, "a.ckpt", max_epochs=2)
        return model.largest

    alone(lambda: fit(Net(), max_epochs=1, save="a.ckpt"))
    assert run(2, main) == [Model(seed=1).head.weight.max().item()] * 2


def test_a_lenient_load_with_hooks_still_follows_wrapper_names():
    state = weights(built(linear, 0))
    torch.save({key.replace("it.", "it._orig_mod."): value for key, value in state.items()}, "a.pt")
    load_checkpoint("a.pt", model := with_hook(built(linear, 1), "pre", lambda *_: None), strict=False)
    assert_same(weights(model), state)


def test_a_lazy_module_resumes_with_its_optimizer_state():
    class Model(Net):
        def __init__(self, seed):
            super().__init__(seed=seed)
            self.head = nn.LazyLinear(13)

    def started():
        (model := Model(0))(torch.zeros(1, 1).long())
        return model

    fit(truth := started(), max_epochs=2)
    fit(started(), max_epochs=1, save="a.ckpt")
    plan = {"tp_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}
    run(2, lambda _: fit(Model(1), plan, "a.ckpt", "b.ckpt", max_epochs=2))
    assert_same(torch.load("b.ckpt")["state_dict"], weights(truth), 1e-5)


def test_each_hook_runs_once_and_post_hooks_see_the_loaded_shards():
    torch.save(state := weights(built(linear, 0)), "a.pt")

    def main(_):
        calls, model = [], apply_tp_plan(built(linear, 1), world_mesh(), {"it": "colwise"})
        with_hook(model.it, "pre", lambda *_: calls.append("pre"))
        with_hook(model.it, "post", lambda module, _: calls.append(module.weight.full_tensor().detach()))
        load_checkpoint("a.pt", model)
        return calls

    pre, post = run(2, main)[1]
    assert pre == "pre" and torch.equal(post, state["it.weight"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["copies into slices", "reads back", "resizes", "extra state", "fake quantization"])
def test_a_mismatch_changes_nothing_whatever_the_load_code_did(name):
    saved, loads, is_sharded = CASES[name]
    torch.save(built(saved, 0).state_dict() | {"first.weight": torch.ones(1), "lazy.weight": torch.ones(8, 4)}, "a.pt")

    def main(_):
        model = apply_tp_plan(built(loads, 1), world_mesh(), {"it": "colwise"} if is_sharded else {"first": "colwise"})
        before, tensors = copy.deepcopy(observed(model)), list(model.parameters())
        model["lazy"] = nn.LazyLinear(8, bias=False)
        text = failure(load_checkpoint, "a.pt", model)
        assert "first.weight is (1,) in the file, (8, 4) in the model" in text and "nothing was loaded" in text
        assert model.pop("lazy").has_uninitialized_params()
        assert_same(observed(model), before)
        assert all(a is b for a, b in zip(model.parameters(), tensors, strict=True))

    run(2, main)


@pytest.mark.parametrize(("rows", "dtype"), [(9, torch.float32), (6, torch.float64)])
def test_an_optimizer_still_trains_a_sharded_weight_to_which_the_load_code_gives_other_data(rows, dtype):
    class Growing(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.weight.data = torch.cat([self.weight.data.to(dtype), torch.ones(rows - 6, 4, dtype=dtype)])
            self.weight.data[:2] = state[f"{prefix}weight"][:2]

    def main(_=None):
        torch.manual_seed(0)
        model = nn.Sequential(Growing(4, 6, bias=False))
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), {"0": "colwise"})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        load_checkpoint("a.pt", model) if dist.is_initialized() else model.load_state_dict(torch.load("a.pt"))
        model[0].weight.square().sum().backward()
        optimizer.step()
        return weights(model)

    torch.save({"0.weight": torch.randn(6, 4)}, "a.pt")
    assert_same(run(2, main), [main()] * 2)


def with_more_words(model, state, *_):
    for name in ("embed", "head"):
        model.get_submodule(name).weight = nn.Parameter(state[f"{name}.weight"].clone())


@pytest.mark.parametrize("by_load", [True, False])
def test_sharded_layers_follow_weights_of_a_larger_vocabulary(by_load):
    torch.save(state := weights(truth := Net(vocab=18, seed=1)), "a.pt")
    ids = torch.arange(18).view(2, 9)

    def main(_):
        model = apply_tp_plan(with_hook(Net(seed=1), "pre", with_more_words), world_mesh(), PLAN)
        if not by_load:
            with_more_words(model, state)
        load_checkpoint("a.pt", model)
        assert_close(results(model, lambda m: m(ids)), results(truth, lambda m: m(ids)))

    run(2, main)


def test_under_fsdp_such_weights_are_refused_by_name():
    torch.save({"model": (state := weights(Net(vocab=18)))}, path := os.path.abspath("a.pt"))

    def main(_):
        fabric = launch(tensor_parallel_size=1, tp_plan=None, fsdp_size=2)
        before = weights(model := fabric.setup(with_hook(Net(seed=1), "pre", with_more_words)))
        text = failure(fabric.load, path, {"model": model})
        assert "resizes embed.weight, which FSDP2 has sharded; nothing was loaded" in text
        assert_same(weights(model), before)
        with_more_words(model, state)
        with pytest.raises(RuntimeError, match=r"embed.weight is under FSDP2, which would ignore the tensor"):
            model(torch.zeros(1, 1).long())

    run(2, main)


def test_preprocess_fn_may_edit_weights_that_were_saved_with_their_gradients_on():
    torch.save({"weight": torch.ones(1, 2, requires_grad=True), "bias": nn.Parameter(torch.ones(1))}, "a.pt")
    load_checkpoint("a.pt", model := nn.Linear(2, 1), preprocess_fn=lambda s: {key: s[key].mul_(3) for key in s})
    assert model.weight.tolist() == [[3, 3]] and model.bias.tolist() == [3]


def test_a_version_survives_a_prefix_and_preprocess_fn():
    torch.save((state := nn.ModuleDict({"module": built(lambda: Versioned(4, 8), 0)}).state_dict()), "a.pt")
    model = nn.ModuleDict({"net": built(lambda: Versioned(4, 8), 1)})
    load_checkpoint("a.pt", model, preprocess_fn=lambda found: {key: value * 1 for key, value in found.items()})
    assert_same(model.net.it.weight.data, state["module.it.weight"])


def test_lenient_loads_name_what_stays_random_and_must_match_something():
    torch.save({"first.weight": torch.ones(8, 4), "old.weight": torch.ones(8, 4)}, "a.pt")
    torch.save({"lora.a": torch.ones(2)}, "b.pt")

    def main(_):
        model = built(linear, 0)
        assert "strict" not in failure(load_checkpoint, "a.pt", model)
        assert "No key of b.pt matches" in failure(load_checkpoint, "b.pt", model, strict=False)
        with logged() as lines, warnings.catch_warnings():
            report = load_checkpoint("a.pt", model, strict=False)
        return report.missing_keys, lines

    missing, lines = run(2, main)[0]
    assert missing == ["first.bias", "it.weight", "it.bias"]
    assert any("random" in line and ", ".join(missing) in line for line in lines)
