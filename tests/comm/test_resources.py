"""What a rank holds of the operating system: in a large world, and after many runs."""

import gc
import os
import time

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from support import fabrics
from support.models.plain import PLAN, Net, assert_same, fit, saved, tokens, trainer, weights
from support.programs import free_port
from support.ranks import run

from lightning_tp_ckpt import TensorParallelStrategy
from lightning_tp_ckpt._comm.control import alarm


class SameBatches(Net):
    """Every replica reads the same batches, so any number of them trains as one device does."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(tokens(), batch_size=None)


def launched(world, port, **settings):
    """A Trainer whose strategy makes the default group itself, as it does for a script."""
    os.environ["MASTER_PORT"] = str(port)
    strategy = TensorParallelStrategy(tp_plan=PLAN, tensor_parallel_size=2, async_save=True)
    settings |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", devices=world, strategy=strategy, use_distributed_sampler=False, **settings)


def connections(store_port):
    """Counts this process's connections to other ranks, and those to or from the store."""
    ends = [(c.laddr.port, c.raddr.port) for c in psutil.Process().net_connections("tcp") if c.raddr]
    of_store = sum(store_port in pair for pair in ends)
    return len(ends) - of_store, of_store


@pytest.mark.slow
@pytest.mark.parametrize("world", [4, 8, 12, 16, 32])
def test_sockets_grow_with_the_logarithm_of_the_world(world):
    fit(SameBatches(), max_steps=1, save="start.ckpt")
    fit(unbroken := SameBatches(), max_steps=2, ckpt_path="start.ckpt")
    port = free_port()

    class Counting(SameBatches):
        def on_load_checkpoint(self, checkpoint):
            self.first = checkpoint["state_dict"]["head.weight"][0, 0].item()  # every rank asks rank 0

    def main(_):
        keep = ModelCheckpoint(".", "end", every_n_train_steps=2)
        launched(world, port, max_steps=2, callbacks=[keep]).fit(model := Counting(seed=1), ckpt_path="start.ckpt")
        return model.first, connections(port)

    firsts, counts = zip(*run(world, main, backend=None, deadline=600), strict=True)
    assert set(firsts) == {saved("start.ckpt")["state_dict"]["head.weight"][0, 0].item()}
    assert_same(saved("end.ckpt")["state_dict"], weights(unbroken), 1e-5)
    among_ranks, of_store = zip(*counts, strict=True)
    print(f"{world} ranks: at most {max(among_ranks)} connections to others; {of_store[0]} at the store's host")
    assert max(among_ranks) <= 7 * (world - 1).bit_length() + 11


@pytest.mark.parametrize(
    "waits_in", ["recv", *(pytest.param(n, marks=pytest.mark.slow) for n in ("all_reduce", "new_group"))]
)
def test_a_large_world_fails_together(monkeypatch, waits_in):
    """Rank 3 raises. Nobody has connected to it from three ranks away, and `new_group` occupies the store.

    gloo can end a wait for a first connection only through one that is still open. So if rank 0 is the last to hear, it
    is ended instead, and either end of that connection may abort.
    """
    monkeypatch.setattr(alarm, "PATIENCE_SECONDS", 2.5)
    monkeypatch.setattr("lightning_tp_ckpt._comm.control.gloo._MOST_FULLY_CONNECTED", 0)
    port = free_port()

    class Failing(SameBatches):
        def on_train_start(self):
            if self.global_rank == 3:
                raise ZeroDivisionError("boom")
            if waits_in == "new_group":
                dist.new_group()
            dist.all_reduce(torch.ones(1)) if waits_in == "all_reduce" else dist.recv(torch.ones(1), 3)

    def main(_):
        with pytest.raises(ZeroDivisionError, match="boom"):
            launched(6, port, max_steps=1).fit(Failing())

    run(6, main, backend=None, may_die={"recv": (0, 3), "all_reduce": (), "new_group": range(6)}[waits_in])


def test_many_trainers_and_fabrics_leave_nothing_behind():
    def held():
        gc.collect()
        time.sleep(0.2)  # for threads that were told to end
        process = psutil.Process()
        return len(dist.distributed_c10d._world.pg_names), process.num_threads(), process.num_fds()

    def main(_):
        found, kept = [], []
        for _ in range(3):
            for size in (1, 2):
                settings = {"tp_plan": PLAN, "tensor_parallel_size": size, "async_save": True}
                kept.append(fit(Net(), settings, max_steps=1, callbacks=[ModelCheckpoint(".", save_last=True)]))
                trainer(settings).test(Net(), ckpt_path="last.ckpt", verbose=False)
            kept.append(fabric := fabrics.launch())
            fabric.save("a.ckpt", {"model": fabric.setup(Net())})
            found.append(held())
        return found

    for first, *later in run(2, main, deadline=280):
        assert later == [first, first]
