"""On CUDA devices. With one card, NCCL runs at one rank, and several ranks share the card over gloo."""

import pytest
import torch
import torch.distributed as dist
from models import PLAN, Net, assert_same, fit, saved, shard, step, weights
from ranks import failure, run
from torch.distributed.device_mesh import init_device_mesh

from lightning_tp_ckpt import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("buffer_bytes", [2**28, 2000])
@pytest.mark.parametrize(("world", "backend"), [(1, "nccl"), (2, "nccl"), (4, "nccl"), (2, "gloo")])
def test_a_load_and_a_save_change_no_bit(world, backend, buffer_bytes):
    def write(_):  # an optimizer step asks about CUDA, and this process must stay able to fork
        step(model := Net(), optimizer := torch.optim.AdamW(model.parameters()))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")

    def main(rank):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        with torch.device("meta"):
            model = Net(seed=None)
        shard(model, init_device_mesh("cuda", (world,)))
        optimizer = torch.optim.AdamW(model.parameters())
        assert "does not exist" in failure(load_checkpoint, "absent.pt", model)
        load_checkpoint("a.pt", model, optimizer=optimizer, buffer_bytes=buffer_bytes)
        assert all(p.is_cuda and optimizer.state[p]["exp_avg"].is_cuda for p in model.parameters())
        save_checkpoint("b.pt", model, optimizer=optimizer, buffer_bytes=buffer_bytes)
        return model.blocks[0].down.weight.to_local().detach().cpu()

    run(1, write)
    before = saved("a.pt")
    shares = run(world, main, backend=backend)
    assert_same(shares, list(before["model"]["blocks.0.down.weight"].chunk(world, 1)))
    assert_same(saved("b.pt")["state_dict"], before["model"])
    assert_same(saved("b.pt")["optimizer_states"][0]["state"], before["optimizer"]["state"])


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("world", [1, 2])
def test_a_trainer_resumes_with_dropout_bit_for_bit(world, async_save):
    def main(rank):
        settings, common = {"tp_plan": PLAN, "async_save": async_save}, {"accelerator": "cuda"}
        fit(unbroken := Net(dropout=0.2), settings, max_epochs=2, **common)
        fit(Net(dropout=0.2), settings, save="a.ckpt", max_epochs=1, **common)
        fit(resumed := Net(dropout=0.2, seed=1), settings, "a.ckpt", max_epochs=2, **common)
        assert dist.get_backend() == "nccl" and resumed.losses == unbroken.losses[4:]
        assert_same(weights(resumed), weights(unbroken))

    run(world, main, backend="nccl")
