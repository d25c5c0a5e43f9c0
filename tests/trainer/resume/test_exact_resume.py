"""A run with dropout and shuffled data continues bit for bit, from wherever it was saved."""

import glob
import os

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.models.plain import PLAN, Net, assert_same, fit, saved, tokens, weights
from support.ranks import logged, run
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

ROWS = tokens(3).flatten(0, 1)


class Stream:
    """A loader without a length, whose position differs between replicas and runs on through the epochs."""

    def __init__(self, replica):
        self.replica, self.position, self.left = replica, 5 * replica, 3

    def __iter__(self):
        while self.left:
            self.position, self.left = self.position + 1, self.left - 1
            yield ROWS.roll(self.position, 0)[:2]
        self.left = 3

    def state_dict(self):
        return {"position": self.position, "left": self.left}

    def load_state_dict(self, state):
        vars(self).update(state)


class Model(Net):
    def __init__(self, data, seed=0):
        super().__init__(dropout=0.3, seed=seed)
        self.data = data

    def train_dataloader(self):
        place = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        size = 4 // place["num_replicas"]
        if self.data == "stream":
            return Stream(place["rank"])
        if self.data == "shuffled":
            return DataLoader(ROWS, 4, shuffle=True)
        kind = StatefulDataLoader if self.data == "stateful" else DataLoader
        return kind(ROWS, size, sampler=DistributedSampler(ROWS, **place))


class WithValidation(Model):
    def validation_step(self, batch, _):
        self.log("val", self.loss(batch) + torch.rand(()))

    def val_dataloader(self):
        return DataLoader(ROWS, 6)


@pytest.mark.parametrize(
    ("world", "kind", "data", "limit"),
    [
        pytest.param(2, Model, "shuffled", {"max_epochs": 3}, marks=pytest.mark.slow),
        (2, WithValidation, "shuffled", {"max_steps": 9, "val_check_interval": 2}),
        pytest.param(
            2,
            WithValidation,
            "stateful",
            {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
            marks=pytest.mark.slow,
        ),
        pytest.param(2, WithValidation, "sampler", {"max_epochs": 3, "val_check_interval": 1}, marks=pytest.mark.slow),
        pytest.param(4, WithValidation, "sampler", {"max_epochs": 3}, marks=pytest.mark.slow),
        pytest.param(4, Model, "stateful", {"max_steps": 9}, marks=pytest.mark.slow),
        pytest.param(4, Model, "stream", {"max_epochs": 3}, marks=pytest.mark.slow),
    ],
)
def test_from_every_checkpoint_of_a_run(world, kind, data, limit):
    strategy, root = {"tp_plan": PLAN, "tensor_parallel_size": 2}, os.getcwd()

    def main(_):
        callbacks = [
            ModelCheckpoint(root, "batch{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(root, "epoch{step}", save_top_k=-1),
        ]
        fit(unbroken := kind(data), strategy, callbacks=callbacks, **limit)
        fit(kind(data), strategy, save=f"{root}/stopped.ckpt", **limit | {"max_steps": 5})
        paths, wrong = sorted(glob.glob(f"{root}/*.ckpt")), []
        for path in paths:
            fit(resumed := kind(data, seed=9), strategy, path, **limit)
            if resumed.losses != unbroken.losses[saved(path)["global_step"] :]:
                wrong.append((os.path.basename(path), resumed.losses, unbroken.losses))
        assert not wrong, ([name for name, *_ in wrong], wrong[0])
        assert_same(weights(resumed), weights(unbroken))
        return len(paths)

    assert run(world, main, deadline=200)[0] >= 12


@pytest.mark.parametrize("data", ["stateful", "sampler"])
def test_another_layout_resumes_at_the_same_batch_and_says_what_is_lost(data):
    class Recording(Model):
        def training_step(self, batch, index):
            self.seen = [*getattr(self, "seen", []), self.all_gather(batch).flatten(0, -2).unique(dim=0)]
            return super().training_step(batch, index)

    def go(replicas, **kwargs):
        with logged() as lines:
            fit(model := Recording(data), {"tp_plan": PLAN, "data_parallel_size": replicas}, **kwargs)
        return model.seen, lines

    unbroken = run(2, lambda _: go(1, max_steps=8))[0][0]
    run(4, lambda _: go(2, max_steps=4, save="a.ckpt"))
    seen, lines = run(2, lambda _: go(1, max_steps=8, ckpt_path="a.ckpt"))[0]
    assert_same(seen, unbroken[4:])
    assert sum("could not be restored" in line for line in lines) == 1
    assert fit(Model(data), ckpt_path="a.ckpt", max_steps=8).global_step == 8
