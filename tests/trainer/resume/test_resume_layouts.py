"""The data continues with other replicas or another batch size, and each replica gets its own place back."""

import functools
import itertools
import os

import lightning as L
import pytest
from support.fabrics import launch
from support.ranks import failure, run
from support.resuming import Stream, Tiny, check_every_resume, train
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader


def split(module, size, shuffle=True, kind=DataLoader):
    sampler = DistributedSampler(range(16), shuffle=shuffle, **module.trainer.distributed_sampler_kwargs)
    return kind(range(16), size, sampler=sampler)


LOADERS = {
    "in order": functools.partial(split, shuffle=False),
    "shuffled": split,
    "stateful": functools.partial(split, kind=StatefulDataLoader),
    "Lightning's sampler": lambda _, size: DataLoader(range(16), size, shuffle=True),
    "with a worker": lambda _, size: DataLoader(range(16), size, shuffle=True, num_workers=1),
}


def test_other_replicas_or_another_batch_size_see_each_sample_once():
    """Six samples on one replica, four more on two, and the rest on one again with another batch size."""
    root = os.getcwd()

    def leg(size, steps, source, target):
        seen = {}
        for number, (name, loader) in enumerate(LOADERS.items()):
            module = Tiny(functools.partial(loader, size=size))
            path = source and f"{root}/{source}{number}.ckpt"
            _, warnings = train(module, ckpt_path=path, max_steps=steps, max_epochs=2, use_distributed_sampler=True)
            assert not warnings
            module.trainer.save_checkpoint(f"{root}/{target}{number}.ckpt")
            seen[name] = [(epoch, sample) for epoch, _, samples, *_ in module.steps for sample in samples]
        return seen

    legs = run(1, lambda _: leg(2, 3, None, "a")) + run(2, lambda _: leg(1, 5, "a", "b"), deadline=300)
    legs += run(1, lambda _: leg(4, -1, "b", "c"))
    for name in LOADERS:
        assert sorted(seen for part in legs for seen in part[name]) == [(e, n) for e in (0, 1) for n in range(16)], name


def test_any_sampler_allows_another_batch_size_and_one_warning_says_what_cannot_be_done():
    def resumed(first, second):
        (path, *_), _ = train(before := Tiny(first), ".", ["on_train_batch_end"], max_steps=1)
        _, warnings = train(after := Tiny(second, seed=9), ckpt_path=path, max_epochs=1)
        return sorted(int(sample) for step in before.steps + after.steps for sample in step[2]), warnings

    def main(_):
        def sampled(size):
            return lambda _: DataLoader(range(9), size, sampler=SubsetRandomSampler(range(1, 8)))

        assert resumed(sampled(2), sampled(3)) == (list(range(1, 8)), [])
        _, (warning,) = resumed(lambda _: DataLoader(Stream(7), 3), lambda _: DataLoader(Stream(7), 2))
        assert "may repeat or miss samples" in warning
        _, (warning,) = resumed(lambda _: DataLoader(Stream(7)), lambda _: DataLoader(Stream(5)))
        assert "does not begin with the same batch" in warning

    run(1, main)


class Counted(IterableDataset):
    done = 0

    def __len__(self):
        return 14

    def __iter__(self):
        for sample in range(self.done % len(self), len(self)):
            self.done = sample + 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Holding(L.LightningDataModule):
    def __init__(self, size):
        super().__init__()
        self.size, self.stream = size, Counted()

    def train_dataloader(self):
        return DataLoader(self.stream, self.size)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("keeper", ["loader", "datamodule"])
def test_a_stream_that_keeps_its_own_place_goes_on_with_another_batch_size(keeper, size):
    def leg(size, *arguments, **options):
        module = Tiny(lambda _: StatefulDataLoader(Counted(), size))
        datamodule = functools.partial(Holding, size) if keeper == "datamodule" else None
        files, _ = train(module, *arguments, datamodule=datamodule, **options)
        return list(files), [(step[0], sample) for step in module.steps for sample in step[2]]

    def main(_):
        files, before = leg(2, ".", ["on_train_batch_end"], max_steps=2)
        return before + leg(size, ckpt_path=files[-1], max_epochs=2)[1]

    assert run(1, main) == [[(epoch, sample) for epoch in (0, 1) for sample in range(14)]]


def test_running_means_and_sums_are_shared_out_among_more_replicas():
    class Logging(Tiny):
        def training_step(self, batch, index):
            for how in ("mean", "sum", "max"):
                self.log(how, batch[0] * 1.0, on_step=False, on_epoch=True, sync_dist=True, reduce_fx=how, batch_size=1)
            return super().training_step(batch, index)

    def leg(**options):
        module = Logging(functools.partial(split, size=1, shuffle=False))
        files, _ = train(module, root, ["on_train_batch_end"], max_epochs=1, **options)
        return list(files), {how: float(value) for how, value in module.trainer.callback_metrics.items()}

    root = os.getcwd()
    ((files, unbroken),) = run(1, lambda _: leg())
    os.rename(files[3], path := f"{root}/fourth.ckpt")
    assert unbroken == {"mean": 7.5, "sum": 120, "max": 15}
    assert run(2, lambda _: leg(ckpt_path=path)[1]) == [unbroken] * 2


def test_under_fabric_each_replica_gets_its_own_loaders_state():
    path = os.path.abspath("data.pt")

    def main(rank):
        def loader(fabric):
            return fabric.setup_dataloaders(StatefulDataLoader(range(4)), use_distributed_sampler=False)

        fabric = launch(tensor_parallel_size=1)
        first = loader(fabric)
        assert len(list(itertools.islice(first, 1 + rank))) == 1 + rank
        fabric.save(path, {"data": first})
        fabric.load(path, state := {"data": loader(fabric)})
        assert [int(batch) for batch in state["data"]] == list(range(1 + rank, 4))
        fabric = launch(tensor_parallel_size=2)
        assert "'data' differs between the ranks" in failure(fabric.load, path, {"data": loader(fabric)})

    run(2, main)
    assert launch().load(path).keys() == {"data"}


def test_replicas_with_different_numbers_of_batches_each_resume_exactly():
    class Uneven(Tiny):
        def on_train_epoch_end(self):
            self.scale = self.scale / 2

    def make(seed):
        return Uneven(lambda module: DataLoader(range(3 + module.global_rank), shuffle=True), seed)

    root, arguments = os.getcwd(), {"max_epochs": 2, "accumulate_grad_batches": 2}
    run(2, lambda _: check_every_resume(root, make, ["on_train_epoch_end"], **arguments) and None)
