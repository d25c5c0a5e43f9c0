"""Whatever a release has saved opens whole. The truth is the same run on one device, without this package."""

import os
import shutil

import fsspec
import pytest
import torch
import transformers
from support import fabrics
from support.fabrics import whole
from support.jobs.released import (
    DURABLE,
    LOCAL,
    RECORD,
    SAMPLES,
    SAVED_STEP,
    WITHOUT_FROZEN,
    Module,
    MostlyFrozen,
    llama,
    optimizer_for,
    steps,
    with_local_checkpoints,
    with_lora,
)
from support.models.plain import assert_same, fit, world_mesh
from support.programs import DATA
from support.ranks import alone, failure, run

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint
from lightning_tp_ckpt._cli.commands import main as command

RELEASES = sorted(DATA.glob("[0-9]*"))
LAST_STEP, CLOSE = 9, 2e-5

each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def state_of(model, optimizer):
    moments = {name: dict(optimizer.state[parameter]) for name, parameter in model.named_parameters()}
    return whole({"weights": dict(model.state_dict()), "moments": moments, "lr": optimizer.param_groups[0]["lr"]})


@pytest.fixture(scope="module")
def truth():
    """The state at the saved step, and at the last."""

    def train():
        optimizer, scheduler = optimizer_for(model := llama())
        for first, last in ((0, SAVED_STEP), (SAVED_STEP, LAST_STEP)):
            steps(model, optimizer, scheduler, first, last)
            yield state_of(model, optimizer)

    return alone(lambda: list(train()))


@each_release
def test_a_trainer_resumes_as_the_unbroken_run(folder, truth):
    def main(_):
        for name in ("trainer.ckpt", "sharded.ckpt"):
            for degree in (2, 1):
                strategy = {"tp_plan": "auto", "tensor_parallel_size": degree}
                resumed = fit(module := Module(phase=1), strategy, folder / name, max_steps=LAST_STEP)
                assert module.model.lm_head.weight is module.model.model.embed_tokens.weight
                assert_same(state_of(module.model, resumed.optimizers[0]), truth[1], CLOSE)

    run(2, main)


@pytest.mark.parametrize("path", sorted(DATA.glob(f"*/{WITHOUT_FROZEN}")), ids=lambda path: path.parent.name)
def test_a_checkpoint_without_its_frozen_weights_resumes_on_its_base_and_on_no_other(path, truth):
    def unbroken():
        (module := MostlyFrozen()).model.load_state_dict(truth[0]["weights"])
        steps(module.model, *(training := optimizer_for(module.model)), 0, LAST_STEP)
        return state_of(module.model, training[0])

    def main(_):
        for degree in (2, 1):
            strategy = {"tp_plan": "auto", "tensor_parallel_size": degree}
            base = {"initial_weights": path.parent / "weights.safetensors"}
            resumed = fit(module := MostlyFrozen(phase=1), strategy | base, path, max_steps=LAST_STEP)
            assert_same(state_of(module.model, resumed.optimizers[0]), expected, CLOSE)
            assert "does not have the same values" in failure(fit, MostlyFrozen(phase=1), strategy, path)

    expected = alone(unbroken)
    run(2, main)


@pytest.mark.parametrize("path", sorted(DATA.glob(f"*/{LOCAL}")), ids=lambda path: path.parent.name)
def test_a_local_checkpoint_resumes_on_fewer_ranks(path, truth):
    def main(_):
        fsspec.filesystem("memory").put_file(path / RECORD, f"{DURABLE}/{RECORD}")
        (resumed := with_local_checkpoints(host, 2, LAST_STEP)).fit(module := Module(phase=1), ckpt_path="last")
        assert_same(state_of(module.model, resumed.optimizers[0]), truth[1], CLOSE)

    host = shutil.copytree(path, os.path.abspath("host"))
    run(2, main)


@each_release
def test_a_loop_takes_the_weights_and_the_training_state(folder, truth):
    def main(_):
        mesh = world_mesh()
        for path in sorted(set(folder.iterdir()) - {folder / "adapter", folder / WITHOUT_FROZEN, folder / LOCAL}):
            load_checkpoint(path, model := apply_tp_plan(llama(phase=1), mesh, "auto"))
            assert_same(whole(dict(model.state_dict())), truth[0]["weights"], CLOSE)
        for name in ("loop.pt", "trainer.ckpt", "sharded.ckpt"):
            optimizer, scheduler = optimizer_for(model := apply_tp_plan(llama(phase=1), mesh, "auto"))
            assert load_checkpoint(folder / name, model, optimizer=optimizer, lr_scheduler=scheduler).epoch == 1
            assert_same(state_of(model, optimizer), truth[0], CLOSE)
            steps(model, optimizer, scheduler, SAVED_STEP, LAST_STEP)
            assert_same(state_of(model, optimizer), truth[1], CLOSE)
        if folder.name == "0.1.0":  # which had neither adapters nor Fabric
            return

        load_checkpoint(folder / "adapter", tuned := apply_tp_plan(with_lora(llama(), phase=1), mesh, "auto"))
        with torch.no_grad():
            assert_same(tuned(SAMPLES).logits, with_lora(llama())(SAMPLES).logits, CLOSE)
        fabric = fabrics.launch(tp_plan="auto")
        optimizer, scheduler = optimizer_for(model := fabric.setup(llama(phase=1)))
        state = {"model": model, "optimizer": fabric.setup_optimizers(optimizer), "scheduler": scheduler, "step": 0}
        fabric.load(folder / "fabric.pt", state)
        steps(model, state["optimizer"], scheduler, state["step"], LAST_STEP)
        assert_same(state_of(model.module, optimizer), truth[1], CLOSE)

    run(2, main)


@each_release
def test_the_command_line_verifies_and_exports_them(folder, truth):
    for path in set(folder.iterdir()) - {folder / LOCAL}:
        assert command(["verify", str(path)]) == 0
    for name in ("trainer.ckpt", "sharded.ckpt"):
        config = ["--config", str(folder / "huggingface")] * (folder.name == "0.1.0")
        assert command(["export", str(folder / name), f"from_{name}/", *config]) == 0
        model = transformers.AutoModelForCausalLM.from_pretrained(f"from_{name}")
        assert_same(dict(model.state_dict()), truth[0]["weights"], CLOSE)
        assert command(["diff", str(folder / name), f"from_{name}"]) == 0
