"""Random combinations of models, layouts, loops and formats go on from each other's files as one device does."""

import os
import warnings

import pytest
import torch
import transformers
from support.jobs import combinations
from support.jobs.combinations import BATCHES, LOOPS, RESUMABLE, Module, draw
from support.models.plain import assert_same, saved
from support.ranks import alone, run
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import save_checkpoint

CLOSE = 2e-4
QUICK = (96, 116)
SWEEP = [seed for seed in range(*map(int, os.environ.get("COMBINATIONS", "0:200").split(":"))) if seed not in QUICK]


def logits(module):
    with torch.no_grad():
        return found.full_tensor() if isinstance(found := module(BATCHES[0]), DTensor) else found


def on_one_device(case):
    """Saves the first weights. Returns the logits after each run, and the last weights and optimizer state."""
    module, found, state = Module(case), [], None
    with torch.no_grad():
        for parameter in module.parameters():  # a bias or an adapter of zeros would hide mistakes
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    torch.save(module.state_dict(), "first.pt")
    for before, each in zip([None, *case.runs], case.runs, strict=False):
        if before is None or before.format not in RESUMABLE:
            state = module.optimizer_and_scheduler()
        if each.loop != "stages":
            combinations.train(module, *state)
        found.append(logits(module))
    return found, module.state_dict(), state[0].state_dict()


def on_ranks(case, folder, expected):
    initial, resumed, epoch = [f"{folder}/first.pt"], None, 0
    for number, each in enumerate(case.runs):
        path, each.epoch = f"{folder}/{number}.{each.format}", epoch
        module = Module(case, each, seed=1)
        optimizer = LOOPS[each.loop](module, each, initial, resumed, path)
        if each.loop != "stages":
            torch.testing.assert_close(
                logits(module), expected[number], atol=CLOSE, rtol=0, msg=f"run {number}: {{}}".format
            )
        if each.format in RESUMABLE:
            initial, resumed, epoch = [], path, epoch + 1
            continue
        if each.format != "weights_only":
            combinations.export(module, each, path)
        initial, resumed, epoch = [f"{folder}/first.pt"] * (each.format == "peft") + [path], None, 0
    save_checkpoint(f"{folder}/last.pt", module, optimizer=optimizer)
    if case.family != "net":
        save_checkpoint(f"{folder}/published/", module, prefix="model", merge_adapters=bool(case.lora))


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SWEEP)])
def test_a_chain_of_runs_ends_where_one_device_does(seed):
    warnings.simplefilter("ignore")
    print(case := draw(seed))
    Module(case)  # imports the family once, and not on every rank
    folder = os.getcwd()
    expected, weights, optimizer = alone(lambda: on_one_device(case))
    run(case.world, lambda _: on_ranks(case, folder, expected), hosts=case.hosts, deadline=280)

    last = saved("last.pt")
    assert_same(dict(last["state_dict"]), dict(weights), CLOSE)
    torch.testing.assert_close(last["optimizer_states"][0]["state"], optimizer["state"], atol=CLOSE, rtol=1e-3)
    if case.family != "net":
        assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained("published")).logits, expected[-1], CLOSE)
