"""What torch's own ways to save and send a state dict do with sharded tensors."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import save_file
from support import fabrics
from support.fabrics import adamw, assert_alike, launch, train, whole
from support.models.plain import PLAN, Net, fit, step, weights, world_mesh
from support.ranks import alone, failure, run
from torch.distributed.checkpoint import state_dict as torchs
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint, save_checkpoint

FSDP = {"tp_plan": None, "tensor_parallel_size": 1, "fsdp_size": 2}


def built(seed=0):
    model = apply_tp_plan(Net(seed=seed), world_mesh(), PLAN) if dist.is_initialized() else Net(seed=seed)
    return model, adamw(model)


@pytest.mark.parametrize("layout", [{}, FSDP], ids=["tp", "fsdp"])
def test_torch_save_on_all_ranks_writes_the_file_of_one_device(layout):
    def script(name):
        fabric = launch(**layout)
        model, optimizer = fabric.setup(model := Net(), adamw(model))
        train(fabric, model, optimizer)
        weight = model.head.weight
        weight.skip_decay = True
        torch.save([model.state_dict(), optimizer.state_dict(), weight, weight.detach().sum()], name)

    alone(lambda: script("one.pt"))
    run(2, lambda _: script("two.pt"))
    for name in ("two.pt", ".rank1/two.pt"):
        assert_alike(torch.load(name), torch.load("one.pt"), 1e-4)
        assert vars(torch.load(name)[2]) == {"skip_decay": True}


def test_a_plain_loop_goes_on_from_what_torch_has_saved_and_loaded():
    def saved_by_torch(model, optimizer):
        torch.save([model.state_dict(), optimizer.state_dict()], "plain.pt")
        states = torch.load("plain.pt")
        assert {type(value) for entry in states[1]["state"].values() for value in entry.values()} == {torch.Tensor}
        return states

    def script(_=None):
        model, optimizer = built()
        step(model, optimizer)
        for seed in (1, 2):
            states, (model, optimizer) = saved_by_torch(model, optimizer), built(seed)
            model.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
            step(model, optimizer)
        options = torchs.StateDictOptions(full_state_dict=True)
        state = torchs.get_optimizer_state_dict(model, optimizer, options=options)
        torchs.set_optimizer_state_dict(model, optimizer, state, options=options)
        step(model, optimizer)
        return saved_by_torch(model, optimizer)[0]

    truth = alone(script)
    for result in run(2, script):
        assert_alike(result, truth, 1e-4)


def test_loaded_state_of_another_shape_or_dtype_is_saved_whole():
    def main(_):
        model, again = built()[0], built(1)[0]
        optimizer, resumed = (torch.optim.Adafactor(each.parameters()) for each in (model, again))
        step(model, optimizer)
        save_checkpoint("a.pt", model, optimizer=optimizer)
        load_checkpoint("a.pt", again, optimizer=resumed)
        torch.save(resumed.state_dict(), "b.pt")
        assert_alike(torch.load("b.pt")["state"], whole(optimizer.state_dict()["state"]), 0)

    run(2, main)


def test_a_save_that_would_hold_one_ranks_shards_is_an_error():
    def main(rank):
        state = built()[0].state_dict()
        text = failure(save_file, state, "a.safetensors", kind=RuntimeError)
        assert text.startswith("embed.weight is sharded") and "save_checkpoint" in text
        assert not os.path.exists("a.safetensors")
        saving = ThreadPoolExecutor().submit(torch.save, state, "a.pt")
        assert "which a background thread cannot do" in failure(saving.result, kind=RuntimeError)
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"(?s)a save of embed.weight needs every rank.*save_checkpoint"):
                torch.save(state, "a.pt")
        dist.barrier()

    run(2, main)


@pytest.mark.parametrize("layout", [{}, FSDP], ids=["tp", "fsdp"])
def test_torchs_async_save_writes_the_weights_of_its_step(layout):
    folder = os.path.abspath("folder")

    def script(_=None):
        fabric = launch(**layout)
        model, optimizer = fabric.setup(model := Net(), adamw(model))
        train(fabric, model, optimizer)
        if fabric.world_size == 1:
            return fabrics.weights(model)
        saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=dist.new_group())
        train(fabric, model, optimizer)
        saving.result()
        dcp.load(state := dict(Net(seed=1).state_dict()), checkpoint_id=folder)
        return state

    assert_alike(run(2, script)[0], alone(script), 1e-4)


def test_a_ranks_own_process_is_sent_its_shard_without_the_other_ranks():
    def main(rank):
        weight, queue = built()[0].blocks[0].up.weight.detach(), multiprocessing.get_context("fork").SimpleQueue()
        if rank == 1:
            queue.put(weight)
            assert type(sent := queue.get()) is DTensor and torch.equal(sent.to_local(), Net().blocks[0].up.weight[4:])

    run(2, main)


def test_a_new_tensor_of_a_sharded_ones_shape_is_sharded_like_it():
    def main(_):
        weight = built()[0].blocks[0].up.weight
        made = weight.new_zeros(8, 8), weight.new_ones(size=weight.shape, dtype=torch.int8), weight.new_empty((8, 8))
        assert all(tensor.placements == weight.placements and not tensor.requires_grad for tensor in made)
        assert (made[0].sum().item(), made[1].sum().item(), made[1].dtype) == (0, 64, torch.int8)
        assert type(weight.new_zeros(8)) is torch.Tensor

    run(2, main)


def test_a_broadcast_weight_arrives_whole():
    def main(_):
        fabric = launch()
        return fabric.broadcast(fabric.setup(Net()).head.weight.detach())

    for result in run(2, main):
        assert_alike(result, weights(Net())["head.weight"], 0)


@pytest.mark.gpu
def test_both_of_torchs_savers_bring_whole_weights_from_the_device_to_the_host():
    folder = os.path.abspath("folder")

    def main(_):
        state = launch("cuda").setup(Net()).state_dict()
        torch.save(state, "a.pt")
        dcp.async_save(state, checkpoint_id=folder, process_group=dist.new_group(backend="gloo")).result()

    run(2, main, backend="nccl")
    truth, loaded = weights(Net()), weights(Net(seed=1))
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    assert_alike(loaded, truth, 0)
    assert_alike(dict(torch.load("a.pt", map_location="cpu")), truth, 0)


def test_a_logger_writes_hyperparameters_that_hold_sharded_weights_on_one_rank():
    class Student(Net):
        def __init__(self, teacher, table):
            super().__init__()
            self.save_hyperparameters()

    def main(_):
        teacher = built()[0]
        fit(Student(teacher, teacher.embed.weight), {"tp_plan": PLAN}, max_steps=1, logger=CSVLogger("logs"))

    run(2, main)
    assert "table: embed.weight" in Path("logs/lightning_logs/version_0/hparams.yaml").read_text()
