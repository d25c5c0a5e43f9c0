"""Weights that are one tensor in the model, or that share bytes in the file, load from whatever holds them."""

import itertools
import os

import pytest
import torch
from support import fabrics
from support.models.plain import PLAN, Net, assert_same, fit, saved, trainer, weights
from support.ranks import alone, failure, run
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint

TORCH_HEAD = ColwiseParallel(output_layouts=Replicate())


def trained(steps, tied=True):
    fit(model := Net(tied=tied), max_steps=steps)
    return weights(model)


def test_a_sharded_folder_of_a_tied_model_resumes_with_any_reader_and_layout():
    path, truth = os.path.abspath("a.ckpt"), alone(lambda: trained(6))

    def main(_):
        fit(Net(tied=True), {"tp_plan": PLAN, "save_distributed_checkpoint": True}, save=path, max_epochs=1)
        for read_from, degree in [("rank0", 2), ("striped", 2), ("node", 1), ("all", 1), ("striped", 1)]:
            strategy = {"tp_plan": PLAN, "read_from": read_from, "tensor_parallel_size": degree}
            fit(model := Net(tied=True, seed=1), strategy, path, max_steps=6)
            assert model.head.weight is model.embed.weight
            assert_same(weights(model), truth, 1e-5)

    run(2, main)


@pytest.mark.slow
def test_a_tied_weight_may_be_stored_twice_in_any_way_if_the_values_are_equal():
    alone(lambda: fit(Net(tied=True), save="a.ckpt", max_steps=1))
    checkpoint = saved("a.ckpt")
    truth = dict(checkpoint["state_dict"])
    table = truth["embed.weight"]
    twice = torch.cat([table, table])
    stored = {
        "copy": (table, table.clone()),
        "transposed": (table, table.T.contiguous().T),
        "halves": twice.chunk(2),
        "alias": (twice[: len(table)], twice[: len(table)]),
        "overlapping": (twice[:-1][: len(table)], twice[1 : len(table) + 1]),
    }
    for name, (checkpoint["state_dict"]["embed.weight"], checkpoint["state_dict"]["head.weight"]) in stored.items():
        torch.save(checkpoint, f"{name}.ckpt")
    *equal, unequal = (os.path.abspath(f"{name}.ckpt") for name in stored)

    class Doubling(Net):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key: 2 * value for key, value in checkpoint["state_dict"].items()}

    def main(_):
        def loaded(model, path, **strategy):
            trainer({"tp_plan": PLAN} | strategy).test(model, ckpt_path=path, verbose=False)
            return weights(model)

        for path in equal:
            assert_same(loaded(Net(tied=True, seed=1), path), truth)
            assert_same(loaded(Doubling(tied=True, seed=1), path), {key: 2 * value for key, value in truth.items()})
        assert "but different in the file (1):  embed.weight and head.weight" in failure(
            loaded, Net(tied=True), unequal
        )
        for read_from in ("rank0", "striped", "all"):
            for path in (*equal, unequal):
                assert_same(loaded(Net(seed=1), path, read_from=read_from), dict(saved(path)["state_dict"]))

    run(2, main)


def test_the_code_that_shards_a_meta_model_may_load_it():
    paths = {tied: os.path.abspath(f"{tied}.pt") for tied in (False, True)}
    for tied, path in paths.items():
        torch.save(Net(tied=tied).state_dict(), path)
    truth = alone(lambda: {tied: trained(2, tied) for tied in paths})

    def plan_then_load(model, mesh, path):
        load_checkpoint(path, apply_tp_plan(model, mesh, PLAN))

    def load_then_plan(model, mesh, path):
        load_checkpoint(path, model)
        apply_tp_plan(model, mesh, PLAN)

    def untie_then_load(model, mesh, path):
        load_checkpoint(path, parallelize_module(model, mesh["tensor_parallel"], {"head": TORCH_HEAD}))

    def fsdp_then_load(model, mesh, path):
        for block in apply_tp_plan(model, mesh, PLAN).blocks:
            fully_shard(block, mesh=mesh["data_parallel"])
        load_checkpoint(path, model)

    class Loading(Net):
        def configure_model(self):
            self.prepare(self, self.device_mesh)

    def main(_):
        for order, tied in itertools.product((plan_then_load, load_then_plan, untie_then_load, fsdp_then_load), paths):
            layout = {"tensor_parallel_size": 1 if order is fsdp_then_load else 2}

            def prepare(model, mesh, order=order, tied=tied):
                order(model, mesh, paths[tied])
                return model

            with torch.device("meta"):
                model, for_fabric = Loading(tied=tied, seed=1), Net(tied=tied, seed=1)
            model.prepare = prepare
            fit(model, layout, max_steps=2)
            assert_same(weights(model), truth[tied], 1e-5)
            for_fabric = fabrics.launch(tp_plan=None, parallelize_fn=prepare, **layout).setup(for_fabric)
            assert_same(weights(for_fabric), dict(saved(paths[tied])))
            for each in (model, for_fabric):
                assert (each.head.weight is each.embed.weight) == tied
                assert not [name for p in each.parameters() for name in vars(p) if name.startswith("_tp_ckpt_tie")]

    run(2, main)
