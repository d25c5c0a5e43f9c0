"""`fabric.save`, `fabric.load` and `load_raw`. Only rank 0 sees the files."""

import copy
import os
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.fabric.utilities import AttributeDict
from support.fabrics import TWO_BY_TWO, adamw, assert_alike, launch, train, weights, whole, with_fsdp
from support.models.plain import Net, shard, tokens
from support.ranks import alone, failure, peak_growth, run
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor


class Average:
    """A stateful object that keeps the tensors that it is given."""

    def __init__(self, model):
        self.shadow = {name: p.detach().clone() for name, p in model.named_parameters()}

    def update(self, model):
        for name, p in model.named_parameters():
            self.shadow[name].lerp_(p.detach(), 0.5)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def full_state(fabric, seed):
    """Three models. One optimizer is over two of them, and one has factored state."""
    actor, critic = (fabric.setup(Net(hidden=7, seed=seed + n, tied=bool(n))) for n in range(2))
    small = fabric.setup(nn.Linear(3, 3))
    both, factored = fabric.setup_optimizers(adamw(small, actor), torch.optim.Adafactor(critic.parameters()))
    state = AttributeDict(both=both, actor=actor, critic=critic, small=small, factored=factored, step=0, notes=None)
    state.update({"schedule": torch.optim.lr_scheduler.StepLR(both, 1, 0.5), "average": Average(actor), 7: "seven"})
    state.seen = torchmetrics.SumMetric(sync_on_compute=False)
    state.seen.persistent(True)
    state.first = {"weights": {key: value.clone() for key, value in actor.state_dict().items()}}
    return state


def go_on(fabric, state):
    fabric.backward(state.small(torch.ones(3)).square().sum())
    train(fabric, state.actor, state.both)
    train(fabric, state.critic, state.factored)
    state.schedule.step()
    state.average.update(state.actor)
    state.seen.update(2)
    state.step += 1
    state.notes = {"losses": [1.0, (torch.arange(3), "x")], "large": torch.full((600, 600), state.step)}


def resume(source, target, **strategy):
    fabric = launch(**strategy)
    state = full_state(fabric, seed=5 if source else 0)
    if source:
        assert fabric.load(source, state) == {}
        assert isinstance(state.first["weights"]["head.weight"], DTensor) == dist.is_initialized()
    go_on(fabric, state)
    fabric.save(target, state)


@pytest.mark.parametrize(
    ("world", "strategy"),
    [(2, {}), pytest.param(4, TWO_BY_TWO | {"parallelize_fn": with_fsdp}, marks=pytest.mark.slow)],
)
def test_files_with_any_keys_go_both_ways(world, strategy):
    alone(lambda: (resume(None, "1.pt"), resume("1.pt", "2.pt"), resume("2.pt", "3.pt")))
    run(world, lambda _: (resume("1.pt", "our 2.pt", **strategy), resume("our 2.pt", "our 3.pt", **strategy)))
    alone(lambda: resume("our 2.pt", "their 3.pt"))
    for name in ("our 2.pt", "our 3.pt", "their 3.pt"):
        assert_alike(torch.load(name), torch.load(name[-4:]), 1e-4, name)
    assert not os.listdir(".rank1")


def test_strictness_filters_remainders_and_raw_files():
    def write():
        fabric = launch()
        model, optimizer = fabric.setup(model := Net(), adamw(model))
        train(fabric, model, optimizer)
        fabric.save("all.pt", {"net": model, "adam": optimizer, "step": 3, "more": {"t": torch.ones(2)}})
        torch.save(model.state_dict(), "weights.pt")
        torch.save(optimizer.state_dict(), "adam.pt")

    def script(_=None):
        fabric, seen = launch(), {}
        name = f"{fabric.world_size}.pt"

        def fresh():
            return fabric.setup(model := Net(seed=3), adamw(model))

        def trained():
            train(fabric, model, optimizer)
            return weights(model)

        seen["everything"] = everything = fabric.load("all.pt")
        assert_alike(fabric.load("all.pt", {}), everything, 0)
        model, optimizer = fresh()
        model.load_state_dict(everything["net"])
        optimizer.load_state_dict(copy.deepcopy(everything["adam"]))
        seen["by hand"] = trained()

        model, optimizer = fresh()
        with pytest.raises(KeyError, match="'absent' that does not exist"):
            fabric.load("all.pt", state := {"net": model, "step": 0, "absent": 1})
        seen["refused"] = weights(model), state["step"]
        seen["remainder"] = fabric.load("all.pt", state, strict=False)
        seen["lenient"] = weights(model), state["step"], state["absent"], state["net"] is model

        chosen = {"net": lambda key, value: "up" in key and value.shape == (8, 8), "none": lambda *_: False}
        fabric.save(name, {"net": model, "none": model, "step": 4}, filter=chosen)
        seen["filtered"] = fabric.load(name)
        model, optimizer = fresh()
        with pytest.raises(RuntimeError, match=r"embed\.weight"):
            fabric.load(name, {"net": model})
        fabric.load(name, {"net": model}, strict=False)
        seen["partly"] = weights(model)

        model, optimizer = fresh()
        fabric.load_raw("weights.pt", model)
        fabric.load_raw("adam.pt", optimizer)
        seen["raw"] = trained()
        fabric.save(name, model.state_dict())
        seen["saved raw"] = fabric.load(name)
        fabric.load("all.pt", {"adam": optimizer})
        seen["optimizer alone"] = trained()
        return seen

    alone(write)
    truth = alone(script)
    for seen in run(2, script):
        assert_alike(seen, truth)


@pytest.mark.skipif(L.__version__ == "2.6.0", reason="its Fabric.load takes no weights_only")
def test_nested_models_are_pickled_as_on_one_device_and_filled_in_place():
    def script(source, target):
        fabric = launch()
        model, optimizer = fabric.setup(model := Net(seed=bool(source)), adamw(model))
        state = {"run": {"models": [model], "optimizers": (optimizer,), "step": 0}}
        if source:
            fabric.load(source, state, weights_only=False)
            (model,), (optimizer,), step = state["run"].values()
            assert step == 1 and isinstance(model.head.weight, DTensor) == dist.is_initialized()
        train(fabric, model, optimizer)
        model._fabric, model._fabric_optimizers = None, []  # a LightningModule's link to Fabric cannot be pickled
        fabric.save(target, {"run": state["run"] | {"step": 1}})

    def contents(name):
        (model,), (optimizer,), step = torch.load(name, weights_only=False)["run"].values()
        return dict(model.state_dict()), optimizer.state_dict(), step, model(tokens()[0])

    alone(lambda: (script(None, "1.pt"), script("1.pt", "2.pt")))
    run(2, lambda _: script("1.pt", "ours.pt"))
    assert_alike(contents("ours.pt"), contents("2.pt"))
    assert b"lightning_tp_ckpt" not in Path("ours.pt").read_bytes()


def test_a_mismatch_anywhere_changes_nothing():
    def main(rank):
        fabric = launch()
        state = full_state(fabric, seed=0)
        go_on(fabric, state)
        fabric.save("a.pt", state)
        state = full_state(fabric, seed=5)

        def snapshot():
            return whole({k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()})

        def refusal(path="a.pt", **others):
            text = failure(fabric.load, path, state | others)
            assert_alike(snapshot(), before, 0)
            return text

        before = snapshot()
        text = refusal(small=fabric.setup(Net(hidden=9)))
        assert text.startswith("Cannot load 'small' from a.pt: it does not fit this model; nothing was loaded")
        assert "blocks.0.up.weight is (7, 8) in the file, (9, 8)" in refusal(critic=fabric.setup(Net(9, tied=True)))
        assert "'factored' from a.pt: its optimizer state does not fit" in refusal(factored=adamw(state.small))
        assert "'step' is of type int" in refusal(step=state.small)
        assert "does not exist" in refusal("absent.pt")
        assert "odd on rank 1" in failure(fabric.load, "a.pt", {"odd" if rank else "step": 0})

        class Faulty(Average):
            def load_state_dict(self, state):
                assert rank == 0, "no good"

        assert "on rank 1, AssertionError: no good" in failure(fabric.load, "a.pt", {"average": Faulty(state.small)})
        chosen = {"actor": lambda *_: 1 / (1 - rank)}
        assert "on rank 1, ZeroDivisionError" in failure(fabric.save, "a.pt", state, filter=chosen)
        fabric.load("a.pt", state)
        assert state.step == 1

    run(2, main)


def test_wrappers_have_the_keys_that_they_have_on_one_device():
    def wrap(model, mesh):
        model.blocks[1] = torch.compile(checkpoint_wrapper(model.blocks[1]), backend="eager")
        return torch.compile(model, backend="eager") if len(model.blocks) == 2 else model

    def script(source, target):
        fabric, model, other = launch(parallelize_fn=wrap), Net(seed=bool(source)), Net(seed=bool(source))
        model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
        other.blocks.append(nn.Identity())
        state = {"model": fabric.setup(model), "other": fabric.setup(torch.compile(other, backend="eager"))}
        state["copy"] = copy.deepcopy(state["model"])
        if source:
            fabric.load(source, state)
        fabric.save(target, state)

    alone(lambda: script(None, "truth.pt"))
    run(2, lambda _: script("truth.pt", "ours.pt"))
    ours, truth = torch.load("ours.pt"), torch.load("truth.pt")
    assert "blocks.0._orig_mod.up.weight" in truth["model"]
    assert_alike(ours, truth, 0)


def test_the_stock_strategys_files_and_folders_resume():
    def main(_):
        results = []
        for sharded in (False, True):
            stock = ModelParallelStrategy(lambda m, mesh: shard(m, mesh["tensor_parallel"]), 1, 2, sharded)
            (fabric := L.Fabric(accelerator="cpu", devices=2, strategy=stock)).launch()
            optimizer = fabric.setup_optimizers(adamw(model := fabric.setup(Net())))
            train(fabric, model, optimizer)
            fabric.save(path := f"{folder}/{sharded}", {"model": model, "optimizer": optimizer, "step": 2})
            fabric = launch()
            optimizer = fabric.setup_optimizers(adamw(model := fabric.setup(Net(seed=1))))
            assert fabric.load(path, {"model": model, "optimizer": optimizer}) == {"step": 2}
            train(fabric, model, optimizer)
            results.append(weights(model))
        return results

    def unbroken():
        model, optimizer = (fabric := launch()).setup(model := Net(), adamw(model))
        train(fabric, model, optimizer)
        train(fabric, model, optimizer)
        return weights(model)

    folder = os.getcwd()
    assert_alike(run(2, main)[1], [alone(unbroken)] * 2)


def test_no_rank_holds_a_whole_model():
    def main(_):
        fabric = launch(tp_plan={"*": "colwise"}, buffer_bytes=8 * 2**20)
        with fabric.init_module(empty_init=True):
            models = {name: nn.Sequential(nn.Linear(4096, 4096)) for name in ("a", "b")}
        state = {name: fabric.setup(model) for name, model in models.items()}
        return peak_growth(lambda: (fabric.save("large.pt", state), fabric.load("large.pt", state)))

    assert max(run(2, main)) < 48  # each model has 64 MiB


def test_striped_reads_and_writes_are_shared_between_the_ranks():
    def transferred():
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(counts["rchar"]), int(counts["wchar"])

    def script(source, target):
        fabric = launch(read_from="striped", write_from="striped")
        model, optimizer = fabric.setup(model := Net(hidden=40_001, seed=bool(source)), adamw(model))
        if not source:
            train(fabric, model, optimizer, 1)
        state, before = {"model": model, "optimizer": optimizer}, transferred()
        if source:
            fabric.load(folder / source, state)
        fabric.save(folder / target, state)
        return [after - start for start, after in zip(before, transferred(), strict=True)]

    folder = Path.cwd()
    alone(lambda: script(None, "truth.pt"))
    read, written = run(2, lambda _: script("truth.pt", "ours.pt"))[1]
    assert_alike(torch.load("ours.pt"), torch.load("truth.pt"), 0)
    assert min(read, written) > os.path.getsize("truth.pt") / 3
