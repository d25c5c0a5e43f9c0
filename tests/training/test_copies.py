"""Copies that should be equal and are not end the run, or the save, with their names."""

import gc
import os
import weakref

import lightning as L
import pytest
import torch
import torch.distributed as dist
from support import fabrics
from support.devices import host_syncs
from support.models.plain import PLAN, Block, Net, assert_same, fit, saved, step, trainer, weights
from support.ranks import failure, logged, run
from torch.distributed.device_mesh import init_device_mesh

from lightning_tp_ckpt import apply_tp_plan, save_checkpoint

TWO_BY_TWO = {"tensor_parallel_size": 2, "tp_plan": PLAN}


def own(model, name):
    tensor = model.state_dict()[name]
    return getattr(tensor, "_local_tensor", tensor)


class Drifting(Net):
    """After step `at`, the given ranks flip a low bit of one element of a tensor."""

    def __init__(self, name="count", ranks=(), at=3):
        super().__init__()
        self.register_buffer("count", torch.zeros(3))
        self.drift = name, ranks, at

    def on_train_batch_end(self, *_):
        name, ranks, at = self.drift
        if self.global_step == at and dist.get_rank() in ranks:
            own(self, name).view(-1).view(torch.int32)[-1:].bitwise_xor_(1 << 12)


DRIFTS = [("blocks.1.norm.bias", [3]), ("blocks.0.up.weight", [2]), ("count", [1, 3])]


def test_a_run_ends_at_the_next_doubling_of_its_steps():
    def main(rank):
        for name, ranks in DRIFTS:
            text = failure(fit, model := Drifting(name, ranks), TWO_BY_TWO, max_epochs=3, kind=ValueError)
            assert "after 4 of this run's optimizer steps" in text and name in text and model.global_step == 4

        fabric = fabrics.launch(**TWO_BY_TWO)
        model = fabric.setup(Drifting())
        fabrics.train(fabric, model, optimizer := fabric.setup_optimizers(fabrics.adamw(model)))
        own(model, "count").fill_(rank)
        assert "steps: count\n" in failure(fabrics.train, fabric, model, optimizer, kind=ValueError)
        assert "copies of net.count with" in failure(fabric.save, "a.pt", {"net": model})
        assert "'s count with" in failure(fabric.save, "a.pt", {"net": model.state_dict()})

        model = apply_tp_plan(Drifting(), init_device_mesh("cpu", (4,)), PLAN)
        step(model, optimizer := torch.optim.SGD(model.parameters()), 2)
        own(model, "count").fill_(rank)
        assert "steps: count\n" in failure(step, model, optimizer, kind=ValueError)

    run(4, main)
    assert not os.path.exists("a.pt")


def test_every_kind_of_save_is_refused_and_keeps_the_earlier_file(tmp_path):
    kinds = [{}, {"write_from": "striped"}, {"save_distributed_checkpoint": True}, {"async_save": True}]

    def main(rank):
        for number, (kind, (name, ranks)) in enumerate(zip(kinds, DRIFTS * 2, strict=False)):
            every = L.pytorch.callbacks.ModelCheckpoint(tmp_path / str(number), "{step}", every_n_train_steps=1)
            text = failure(fit, model := Drifting(name, ranks), TWO_BY_TWO | kind, callbacks=[every], max_steps=3)
            assert f"copies of {name} with different values" in text and "nothing was saved" in text
        for name in ("a.pt", "a.safetensors", "folder/"):
            assert "copies of blocks.1.norm.bias with" in failure(save_checkpoint, name, model)
        assert "copies of blocks.0.down.bias, " in failure(save_checkpoint, "a.pt", Net(seed=rank))

    run(4, main)
    assert [os.listdir(str(number)) for number in range(4)] == [["step=2.ckpt"]] * 4
    assert not {"a.pt", "a.safetensors", "folder"} & set(os.listdir())


def test_a_fabric_save_does_not_depend_on_which_other_models_a_rank_has_freed():
    def block(seed):
        torch.manual_seed(seed)
        return Block()

    def main(rank):
        kept, seen = [], []  # each rank's collector runs at times of its own
        for seed in (0, 1):
            fabric = fabrics.launch(tensor_parallel_size=2, tp_plan={"up": "colwise", "down": "rowwise"})
            model = fabric.setup(block(seed))
            model.up.weight.data.mul_(2)
            kept += [model] * (rank == seed)
            seen.append(weakref.ref(model.module))
        model = fabric.setup(block(2))
        gc.collect()
        assert [each() is not None for each in seen] == [rank == 0, rank == 1]
        fabric.save("a.pt", {"model": model})

    run(2, main)
    assert_same(dict(saved("a.pt")["model"]), weights(block(2)))


def test_what_may_differ_is_saved():
    def main(rank):
        model = Drifting(ranks=[2, 3], at=4)  # as BatchNorm's statistics do until the next backward pass
        model.register_buffer("mine", torch.zeros(1))
        model._ddp_params_and_buffers_to_ignore = ["mine"]
        model.on_train_start = lambda: model.mine.fill_(rank)
        with logged() as lines:
            fit(model, TWO_BY_TWO, max_epochs=1, save="a.ckpt")
        return [line for line in lines if "differ" in line], weights(model)

    (lines, first), *_ = run(4, main)
    assert lines == ["These buffers differ between replicas, and a.ckpt has the first one's: count"]
    assert_same(dict(saved("a.ckpt")["state_dict"]), first)


@pytest.mark.gpu
def test_on_a_gpu_no_step_and_no_snapshot_waits_for_the_checksums():
    class Quiet(Drifting):
        def training_step(self, batch, _):
            return self.loss(batch)

    class Counting(L.Callback):
        def on_train_batch_end(self, fitting, *_):
            if fitting.global_step == 1:  # the first step checks the plan and the gradients
                self.counting = host_syncs()
                self.syncs = self.counting.__enter__()

        def on_exception(self, *_):
            self.counting.__exit__(None, None, None)

    def main(_):
        settings = {"accelerator": "cuda", "enable_checkpointing": False, "max_epochs": 50}
        model, counting = Quiet("blocks.1.norm.bias", [1]), Counting()
        text = failure(trainer(TWO_BY_TWO, callbacks=[counting], **settings).fit, model, kind=ValueError)
        assert "blocks.1.norm.bias" in text
        assert not [sync for sync in counting.syncs if "copies.py" in sync]
        every = L.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=3)
        settings |= {"enable_checkpointing": True, "max_steps": 3, "callbacks": [every]}
        text = failure(fit, Quiet(ranks=[1]), TWO_BY_TWO | {"async_save": True}, **settings)
        assert "copies of count with different values" in text

    run(2, main, backend="nccl")
