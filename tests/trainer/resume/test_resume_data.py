"""Each source of training data continues where it was."""

import functools
import os
import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from support.ranks import logged, run
from support.resuming import Stream, Tiny, check_every_resume, train
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader


class Noisy(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index + torch.rand(())


class Counting(Stream):
    def __iter__(self):
        self.epoch += 1
        yield from super().__iter__()


class Sharded(Dataset):
    """Caches one shard of two samples, and notes which."""

    def __init__(self):
        self.loaded, self.shard = 0, np.arange(2)

    def __len__(self):
        return 4

    def load(self, number):
        self.loaded, self.shard = number, 100 * number + np.arange(2)

    def __getitem__(self, index):
        if index // 2 != self.loaded:
            self.load(index // 2)
        return self.shard[index % 2]


class Rounds(IterableDataset):
    """Declares its state: how many passes it has begun."""

    rounds = 0

    def __iter__(self):
        self.rounds += 1
        return iter(range(10 * self.rounds, 10 * self.rounds + 3))

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


class GoingOn:
    """A sampler whose state is the place from which its next pass goes on."""

    start = done = 0

    def __len__(self):
        return 3

    def __iter__(self):
        start, self.start = self.start, 0
        for self.done in range(start + 1, 4):
            yield self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Augmented(Dataset):
    """Draws from every global generator, and from one of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index + torch.rand(()) + random.random() + np.random.rand() + self.generator.random()


class Eager(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(2))


def shuffled(count, kind=DataLoader, **arguments):
    return kind(range(count), 1, shuffle=True, **arguments)


SOURCES = {
    "cycled": lambda _: [shuffled(2), shuffled(5), shuffled(3, StatefulDataLoader)],
    "shortest": lambda _: CombinedLoader([shuffled(3, StatefulDataLoader), DataLoader(Noisy(), shuffle=True)]),
    "longest": lambda _: CombinedLoader([shuffled(1, StatefulDataLoader), shuffled(1), shuffled(3)], "max_size"),
    "streams": lambda _: [DataLoader(Stream(2)), DataLoader(Stream(4))],
    "counts its epochs": lambda _: DataLoader(Counting(2)),
    "own generator": lambda _: shuffled(3, generator=torch.Generator().manual_seed(3)),
    "drawn when built": lambda _: DataLoader(torch.randperm(50)[:3]),
    "persistent workers": lambda _: shuffled(2, num_workers=1, persistent_workers=True),
    "caches a shard": lambda _: DataLoader(Sharded()),
    "a dataset with a state": lambda _: DataLoader(Rounds()),
    "a sampler with a state": lambda _: DataLoader(range(4), sampler=GoingOn()),
    "NumPy's generator": lambda _: DataLoader(Subset(Augmented(), [2, 0])),
}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
WORKERS = {
    "persistent": lambda _: DataLoader(Augmented(), shuffle=True, **PERSISTENT),
    "stateful": lambda _: StatefulDataLoader(Augmented(), shuffle=True, num_workers=2),
    "new each epoch": lambda _: DataLoader(Augmented(), shuffle=True, num_workers=2),
    "stateful and persistent": lambda _: StatefulDataLoader(Augmented(), shuffle=True, **PERSISTENT),
    "a stream that counts its epochs": lambda _: DataLoader(Counting(2), **PERSISTENT),
    "a stream that draws at once": lambda _: DataLoader(Eager(), **PERSISTENT),
    "a stateful loader's stream": lambda _: StatefulDataLoader(Stream(2), **PERSISTENT),
}


@pytest.mark.parametrize("name", SOURCES)
def test_from_every_batch(name):
    def main(_):
        check_every_resume("runs", functools.partial(Tiny, SOURCES[name]), max_epochs=2)

    run(1, main, deadline=300)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        pytest.param(name, limit, marks=[] if number < 2 and limit == 1.0 else [pytest.mark.slow])
        for number, name in enumerate(WORKERS)
        for limit in (1.0, 2)
    ],
)
def test_random_draws_in_workers(name, limit):
    make, arguments = functools.partial(Tiny, WORKERS[name]), {"max_epochs": 3, "limit_train_batches": limit}
    train(alone := make(), **arguments)
    assert run(1, lambda _: check_every_resume("runs", make, **arguments)[0].steps, deadline=300) == [alone.steps]


@pytest.mark.parametrize("name", ["cycled", "counts its epochs", "own generator"])
def test_when_the_number_of_steps_is_asked_for_before_the_loop_is_restored(name):
    class Asking(Tiny):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    run(1, lambda _: check_every_resume("runs", functools.partial(Asking, SOURCES[name]), max_epochs=2) and None)


class Permuted(Dataset):
    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, np.random.default_rng(epoch).permutation(30)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.order[index]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_set_epoch_is_called_again(workers):
    class Setting(Tiny):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + 1)

    make = functools.partial(Setting, lambda _: DataLoader(Permuted(), **workers))
    run(1, lambda _: check_every_resume("runs", make, max_epochs=2) and None)


def test_no_part_of_a_datasets_cache_is_restored_without_the_rest():
    class Loading(Tiny):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.load(1)

    def make():
        return Loading(lambda _: DataLoader(Sharded(), sampler=[2, 3]))

    def main(_):
        (path, _), _ = train(make(), ".", ["on_train_batch_end"], max_epochs=1)
        _, (warning,) = train(resumed := make(), ckpt_path=path, max_epochs=1)
        assert resumed.steps[0][2] == [101] and "dataset.shard" in warning
        checkpoint = torch.load(path)  # as an earlier release wrote it
        (source,) = checkpoint["lightning_tp_ckpt"]["streams"][0]["data"]["sources"]
        source["pass"]["at_iter"]["own"]["counters"] = source["generators"]["counters"] = [((1, "loaded"), 0, 1)]
        torch.save(checkpoint, path)
        train(resumed := make(), ckpt_path=path, max_epochs=1)
        assert resumed.steps[0][2] == [101]

    run(1, main)


def test_a_shuffle_buffer_that_shares_the_models_generator_is_noticed():
    class Buffered(IterableDataset):
        def __iter__(self):
            buffer = list(range(4))
            for sample in range(4, 24):
                place = torch.randint(4, ())
                yield buffer[place]
                buffer[place] = sample

    def main(_):
        make = functools.partial(Tiny, lambda _: DataLoader(Buffered()))
        files, _ = train(make(), ".", ["on_train_batch_end"], max_epochs=1)
        return train(make(), ckpt_path=list(files)[12], max_epochs=1)[1]

    (warning,) = run(1, main)[0]
    assert "give it a generator of its own" in warning


def test_loaders_are_rebuilt_in_the_same_epochs():
    def main(_):
        make = functools.partial(Tiny, lambda module: DataLoader([module.current_epoch] * 2))
        check_every_resume("runs", make, max_epochs=3, reload_dataloaders_every_n_epochs=2)

    run(1, main)


def test_a_dataset_whose_epoch_a_hook_sets():
    class Setting(Tiny):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.epoch = self.current_epoch

    def main(_):
        check_every_resume("runs", functools.partial(Setting, lambda _: DataLoader(Stream(3))), max_epochs=2)

    run(1, main)


class Offset(L.LightningDataModule):
    """Keeps its own place, which is each replica's own."""

    def __init__(self, sized):
        super().__init__()
        self.offset, self.sized = 0, sized

    def __iter__(self):
        while self.offset < 6:
            self.offset += 1
            yield self.offset - 1 + self.trainer.global_rank * 6

    def train_dataloader(self):
        owner = self

        class Rest:
            def __iter__(self):
                yield from owner
                owner.offset = 0

        class SizedRest(Rest):
            def __iter__(self):
                owner.offset %= 6
                return iter(owner)

            def __len__(self):
                return 6 - owner.offset % 6

        return DataLoader(range(12), 2, sampler=SizedRest() if self.sized else Rest())

    def state_dict(self):
        return {"offset": self.offset, "rank": self.trainer.global_rank}

    def load_state_dict(self, state):
        self.offset = state["offset"]


@pytest.mark.parametrize(("world", "sized"), [(1, True), (2, False)])
def test_a_datamodule_that_restores_its_own_offset_is_not_skipped_twice(world, sized):
    root = os.getcwd()

    def main(_):
        unbroken, _ = check_every_resume(root, Tiny, datamodule=lambda: Offset(sized), max_epochs=2)
        return [step[2] for step in unbroken.steps]

    assert run(world, main, deadline=300)[0] == [[0, 1], [2, 3], [4, 5]] * 2


@pytest.mark.parametrize("dataset, warnings", [(Noisy(), 1), (range(3), 0)])
def test_draws_in_the_persistent_workers_of_a_validation_are_named(dataset, warnings):
    class Validated(Tiny):
        def validation_step(self, batch, _):
            pass

        def val_dataloader(self):
            return DataLoader(dataset, num_workers=1, persistent_workers=True)

    def main(_):
        (path,) = train(Validated(), ".", ["on_train_epoch_end"], max_epochs=1)[0]
        return train(Validated(), ckpt_path=path, max_epochs=2)[1]

    assert ["validation loader's persistent workers" in line for line in run(1, main)[0]] == [True] * warnings


class Unseeded(Noisy):
    def __getitem__(self, index):
        return index + np.random.default_rng().random()


ONE_WORKER = {"num_workers": 1, "persistent_workers": True}
WARNINGS = {  # the loaders before and after, and the hook that saves
    "2 training dataloaders were saved, not 1": ([shuffled(3), shuffled(3)], shuffled(3), "on_train_batch_end"),
    "has in_order=False": (*[shuffled(3, num_workers=1, in_order=False)] * 2, "on_train_batch_end"),
    "gives other values than before": (*[DataLoader(Unseeded())] * 2, "on_train_batch_end"),
    "cannot ask persistent workers": (*(DataLoader(Rounds(), **ONE_WORKER) for _ in "ab"), "on_train_epoch_end"),
}


@pytest.mark.parametrize("words", WARNINGS)
def test_data_that_cannot_go_on_exactly_is_named(words):
    before, after, hook = WARNINGS[words]

    def main(_):
        (path, *_), _ = train(Tiny(lambda _: before), ".", [hook], max_epochs=1)
        return train(Tiny(lambda _: after), ckpt_path=path, max_epochs=2)[1]

    (warning,) = run(1, main)[0]
    assert words in warning


def test_a_shared_tensor_that_a_hook_sets_reaches_persistent_workers_again():
    class Shifted(Noisy):
        def __init__(self):
            self.shift = torch.zeros(()).share_memory_()

        def __getitem__(self, index):
            return index + self.shift

    class Shifting(Tiny):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.shift += 10

    make = functools.partial(Shifting, lambda _: DataLoader(Shifted(), **ONE_WORKER))
    ((_, warnings),) = run(1, lambda _: (None, check_every_resume("runs", make, max_epochs=3)[1]))
    assert not warnings


def test_a_loader_that_is_rebuilt_is_not_named_as_lost():
    def main(_):
        files, _ = train(Tiny(), ".", ["on_train_batch_end"], max_epochs=2, reload_dataloaders_every_n_epochs=1)
        with logged() as lines:
            train(Tiny(), ckpt_path=[*files][2], max_epochs=2, reload_dataloaders_every_n_epochs=1)
        return [line for line in lines if "Training had changed" in line]

    (line,) = run(1, main)[0]
    assert line.startswith("Training had changed module.steps, which")


def test_what_lightning_adds_to_a_datamodule_in_a_save_is_not_named_as_lost():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(range(4), 2)

    def main(_):
        options = {"datamodule": Data, "max_epochs": 3, "callbacks": lambda: [GradientAccumulationScheduler({0: 1})]}
        return check_every_resume("runs", Tiny, ["on_train_epoch_end"], **options)[1]

    assert run(1, main) == [[]]
