"""Optimizers that were written for one device give its results on every kind of shard, and resume at any degree."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from support.fabrics import launch
from support.models.optimizer_zoo import ADAFACTORS, OPTIMIZERS, Zoo
from support.models.plain import PLAN, Net, assert_same, fit, saved, step, tokens, weights
from support.ranks import alone, failure, run
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.optimizer import _global_optimizer_pre_hooks
from transformers.optimization import AdafactorSchedule

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint, save_checkpoint
from lightning_tp_ckpt._parallel.whole import moves
from lightning_tp_ckpt._sharding.dtensors import gather_whole

TWO_BY_TWO = {"data_parallel_size": 2}
UNUSUAL = ["LBFGS with a line search", "Lamb", "Flat", "Together", "SGD fused"]


def mesh_of(replicas=1):
    shape = replicas, dist.get_world_size() // replicas
    return init_device_mesh("cpu", shape, mesh_dim_names=("data_parallel", "tensor_parallel"))


def assert_same_run(path, truth, atol=1e-5):
    actual, expected = ({"weights": c["state_dict"], **c["optimizer_states"][0]["state"]} for c in (saved(path), truth))
    if "LBFGS" in path:  # its history holds differences and their inverses, which magnify rounding
        actual, expected = actual["weights"], expected["weights"]
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-4, msg=f"{path}: {{}}".format)


def through_the_trainer(names, layouts):
    """One epoch on one device, one on each layout, and one more on one device, against a run that never moved."""

    def go_on(epochs, strategy=None, fsdp=False):
        for name in names:
            resume = f"{name} {epochs - 1}.ckpt" if epochs > 1 else None
            fit(Zoo(name, fsdp, seed=epochs - 1), strategy, resume, f"{name} {epochs}.ckpt", max_epochs=epochs)

    go_on(1)
    for epochs, (world, strategy, fsdp) in enumerate(layouts, 2):
        run(world, lambda _: go_on(epochs, strategy, fsdp), deadline=900)  # noqa: B023
    go_on(last := len(layouts) + 2)
    for name in names:
        fit(Zoo(name), max_epochs=last, save="truth.ckpt")
        assert_same_run(f"{name} {last}.ckpt", saved("truth.ckpt"), 1e-4 if "LBFGS" in name else 1e-5)


@pytest.mark.slow
def test_adafactor_moves_between_one_device_two_degrees_and_fsdp():
    through_the_trainer(["Adafactor foreach", "transformers"], [(3, None, False), (4, TWO_BY_TWO, True)])


def test_optimizers_that_look_at_whole_tensors_train_as_on_one_device():
    def train(_):
        for name in UNUSUAL:
            fit(Zoo(name), max_epochs=1, save=f"{name} {dist.is_initialized()}.ckpt")

    run(2, train)
    train(None)
    for name in UNUSUAL:
        assert_same_run(f"{name} True.ckpt", saved(f"{name} False.ckpt"))


@pytest.mark.slow
def test_every_optimizer_moves_between_layouts():
    classes = {name for name in torch.optim.__all__ if isinstance(getattr(torch.optim, name), type)}
    assert classes - {name.split()[0] for name in OPTIMIZERS} == {"Optimizer", "SparseAdam"}  # it has its own test
    # Muon and Rprop magnify rounding, and have their own test. Together saves no state, so it cannot resume anywhere.
    names = [name for name in OPTIMIZERS if name.split()[0] not in ("Muon", "Rprop", "Together")]
    through_the_trainer(names, [(3, None, False), (4, TWO_BY_TWO, True)])


def test_the_plain_functions_resume_adafactor_exactly_and_it_never_gathers_a_matrix(monkeypatch):
    def build(name, mesh, seed=0):
        model = Zoo(name, seed=seed).shard(mesh) if mesh else Zoo(name)
        return model, model.configure_optimizers()

    def main(_):
        gathered, mesh = [], mesh_of()

        def noting_gathers(tensor):
            if moves.is_sharded(tensor):
                gathered.append(tensor.shape)
            return gather_whole(tensor)

        monkeypatch.setattr(moves, "gather_whole", noting_gathers)
        for name in ("Adafactor", "transformers with momentum"):
            model, optimizer = build(name, mesh, seed=1)
            load_checkpoint(f"{name}.pt", model, optimizer=optimizer)
            step(model, optimizer)
            save_checkpoint("half.pt", model, optimizer=optimizer)
            step(model, optimizer)
            save_checkpoint(f"{name} unbroken.pt", model, optimizer=optimizer)
            model, optimizer = build(name, mesh, seed=2)
            load_checkpoint("half.pt", model, optimizer=optimizer)
            step(model, optimizer)
            save_checkpoint(f"{name} resumed.pt", model, optimizer=optimizer)
        return gathered

    truths = {}
    for name in ("Adafactor", "transformers with momentum"):
        step(*(truth := build(name, None)))
        torch.save({"model": truth[0].state_dict(), "optimizer": truth[1].state_dict()}, f"{name}.pt")
        step(*truth)
        step(*truth)
        truths[name] = {"state_dict": truth[0].state_dict(), "optimizer_states": [truth[1].state_dict()]}
    assert run(2, main) == [[], []]
    for name, truth in truths.items():
        assert_same_run(f"{name} resumed.pt", truth)
        assert_same(saved(f"{name} resumed.pt")["state_dict"], saved(f"{name} unbroken.pt")["state_dict"])


def test_from_equal_gradients_steps_that_magnify_rounding_are_those_of_one_device():
    """Muon works in bf16, Rprop goes by signs, and Adafactor is given bf16 weights."""
    cases = {"Muon": torch.float32, "Rprop": torch.float32, "Rprop foreach": torch.float32}
    cases |= dict.fromkeys(ADAFACTORS, torch.bfloat16)

    def train(_):
        for name, dtype in cases.items():
            model, donor = Zoo(name).to(dtype), Zoo(seed=5).to(dtype)
            if dist.is_initialized():
                model.shard(mesh := mesh_of())
                donor.shard(mesh)
            optimizer = model.configure_optimizers()
            for parameter, gradient in zip(model.parameters(), donor.parameters(), strict=True):
                parameter.grad = gradient.detach()
            optimizer.step()
            save_checkpoint(f"{name} {dist.is_initialized()}.pt", model)

    run(2, train)
    train(None)
    for name, dtype in cases.items():
        actual, expected = (saved(f"{name} {sharded}.pt")["state_dict"] for sharded in (True, False))
        torch.testing.assert_close(actual, expected, **{"atol": 1e-6, "rtol": 0} if dtype == torch.float32 else {})


def test_a_fresh_plain_loop_needs_no_call_and_the_hook_goes_with_the_model():
    def train(name):
        model = Zoo(name).shard(mesh_of()) if dist.is_initialized() else Zoo(name)
        optimizer = model.configure_optimizers()
        for batch in tokens(2):
            optimizer.step(torch.enable_grad()(lambda: (model.zero_grad(), model.loss(batch).backward())))  # noqa: B023
        assert not optimizer._optimizer_step_post_hooks and not torch.overrides.has_torch_function((batch,))
        return {key: gather_whole(weight) for key, weight in model.state_dict().items()}

    def main(_):
        results = [train(name) for name in ("Adafactor", "Adam foreach", "Together")]
        gc.collect()
        assert not _global_optimizer_pre_hooks
        return results

    assert_same(run(2, main)[0], main(None), 1e-5)


def test_replicas_agree_on_a_line_search_and_raw_steps_and_schedules_work():
    class Manual(Zoo):
        automatic_optimization = False

        def training_step(self, batch, _):
            self.zero_grad()
            self.loss(batch).backward()
            self.optimizers(use_pl_optimizer=False).step()

    class Scheduled(Zoo):
        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [AdafactorSchedule(optimizer, 0.01)]

    def train(_):
        suffix, search = f"{dist.is_initialized()}.ckpt", "LBFGS with a line search"
        fit(Zoo(search), TWO_BY_TWO, max_epochs=1, save=f"LBFGS {suffix}")
        fit(Manual("Adafactor"), TWO_BY_TWO, max_epochs=1, save=f"raw {suffix}")
        logging = {"logger": CSVLogger("."), "callbacks": [LearningRateMonitor()], "enable_checkpointing": False}
        done = fit(Scheduled("transformers"), TWO_BY_TWO, max_epochs=1, save=f"schedule {suffix}", **logging)
        assert not getattr(done.optimizers[0].step, "_tp_ckpt_adapted", False)

    run(4, train)
    train(None)
    for name in ("LBFGS", "raw", "schedule"):
        assert_same_run(f"{name} True.ckpt", saved(f"{name} False.ckpt"))
    assert_same(*(saved(f"schedule {sharded}.ckpt")["lr_schedulers"] for sharded in (True, False)), 1e-7)


def test_sparse_adam_trains_a_whole_embedding_beside_shards():
    class Sparse(Net):
        automatic_optimization = False

        def training_step(self, batch, _):
            self.embed.sparse = True
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.embed.parameters()), torch.optim.Adafactor(self.head.parameters())

    def train(_):
        return weights(fit(Sparse(), {"tp_plan": {"head": "colwise_gather_output"}}, max_steps=4).lightning_module)

    assert_same(run(2, train)[0], train(None), 1e-5)


def test_a_step_pre_hook_sees_the_optimizer_s_own_groups():
    def main(_):
        model, seen = apply_tp_plan(Net(), mesh_of(), PLAN), []
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        optimizer.register_step_pre_hook(lambda stepped, *_: seen.append(len(stepped.param_groups)))
        for batch in tokens(2):
            model.loss(batch).backward()
            optimizer.step()
            optimizer.step(lambda: seen.append(len(optimizer.param_groups)))
        return seen, len(optimizer.param_groups)

    assert run(2, main) == [([1] * 6, 1)] * 2


def test_a_wrapper_that_skips_the_optimizer_s_init_steps_under_fabric():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}

        def step(self):
            self.inner.step()

    def main(_=None):
        fabric = launch()
        model = fabric.setup(Net())
        optimizer = fabric.setup_optimizers(Wrapper(torch.optim.SGD(model.parameters(), 0.3, foreach=True)))
        fabric.backward(model(tokens()[0]).square().mean())
        optimizer.step()
        return weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_lbfgs_is_refused_on_pipeline_stages():
    class Stage(Net):
        def configure_model(self):
            self.requires_grad_(False).blocks[dist.get_rank()].requires_grad_()

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.blocks[dist.get_rank()].parameters())

    text = run(2, lambda _: failure(fit, Stage(), {"pipeline_parallel_size": 2}, kind=ValueError))[0]
    assert "LBFGS" in text and "pipeline_parallel_size=1" in text


@pytest.mark.gpu
def test_on_cuda():
    def train(_):
        for name in ("Adafactor foreach", "transformers", "LBFGS"):
            fit(Zoo(name), max_epochs=1, save=f"{folder}/{name} {dist.is_initialized()}.ckpt", accelerator="cuda")

    folder = os.getcwd()
    run(2, train, backend="nccl")
    run(1, train, backend=None)
    for name in ("Adafactor foreach", "transformers", "LBFGS"):
        actual, expected = (torch.load(f"{name} {sharded}.ckpt", "cpu")["state_dict"] for sharded in (True, False))
        assert_same(actual, expected, 1e-4)
