"""Replicas draw apart for their own samples, and alike for what they share: the data's split and order, the weights."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from support import fabrics
from support.models.plain import PLAN, Net, assert_same, fit, tokens, trainer, weights, world_mesh
from support.ranks import alone, failure, run
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_tp_ckpt import apply_tp_plan

REPLICAS = {"tensor_parallel_size": 1}
SHARED_OUT = {"use_distributed_sampler": True, "max_epochs": 2}


class Reader(Net):
    """Notes which samples each epoch has given it. Its dropout moves the replicas' generators."""

    def __init__(self, loader, seed=0):
        super().__init__(dropout=0.5, seed=seed)
        self.train_dataloader = self.predict_dataloader = loader
        self.seen = {}

    def training_step(self, batch, _):
        self.seen.setdefault(self.current_epoch, []).extend(batch.tolist())
        return self.loss(tokens(24)[batch, 0])

    def predict_step(self, batch, _):
        return batch


def subset():
    return DataLoader(range(24), batch_size=3, sampler=SubsetRandomSampler(range(0, 24, 2)))


def split():
    return DataLoader(random_split(range(24), [12, 12])[0], batch_size=3)


def together(by_replica, epoch):
    return [sample for samples in zip(*(seen[epoch] for seen in by_replica), strict=True) for sample in samples]


def test_each_epoch_has_each_sample_of_a_random_sampler_once():
    def main(rank):
        fit(model := Reader(subset, seed=rank), REPLICAS, **SHARED_OUT)
        predicted = torch.cat(trainer(REPLICAS, **SHARED_OUT).predict(model)).tolist()
        fabric = fabrics.launch(**REPLICAS)
        loader = fabric.setup_dataloaders(subset())
        return model.seen, {0: predicted}, [torch.cat(list(loader)).tolist() for _ in range(2)]

    trained, predicted, under_fabric = zip(*run(2, main), strict=True)
    epochs = [together(seen, epoch) for seen in (trained, under_fabric) for epoch in (0, 1)]
    assert [sorted(samples) for samples in (*epochs, together(predicted, 0))] == [list(range(0, 24, 2))] * 5
    assert epochs[0] != epochs[1] and epochs[2] != epochs[3]


def test_a_split_in_the_loaders_hook_is_one_devices_also_after_a_resume_without_a_seed():
    def one_device():
        fit(model := Reader(split), max_epochs=1)
        return sorted(model.seen[0])

    def main(rank):
        fit(model := Reader(split), REPLICAS, save="a.ckpt", **SHARED_OUT)
        after = torch.randperm(9).tolist(), random.random(), np.random.rand()
        fit(resumed := Reader(split, seed=7 + rank), REPLICAS, "a.ckpt", **SHARED_OUT | {"max_epochs": 3})
        return model.seen | resumed.seen, after

    seen, after = zip(*run(2, main), strict=True)
    assert [sorted(together(seen, epoch)) for epoch in range(3)] == [alone(one_device)] * 3
    assert after[0] == after[1]


def test_workers_that_lightning_seeds_draw_alike_within_a_replica():
    class Augmenting(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return np.random.randint(24)

        def __len__(self):
            return 12

    def main(_):
        L.seed_everything(0, workers=True)
        model = Reader(lambda: DataLoader(Augmenting(), batch_size=3, num_workers=1))
        fit(model, {"tensor_parallel_size": 2, "tp_plan": PLAN, "sync_batches": False}, max_epochs=1)
        return model.seen

    seen = run(4, main)
    assert seen[0] == seen[1] != seen[2] == seen[3]


class Drawing(Net):
    """Draws as layer-wise sampling, restarted adapters and noisy gradients do."""

    def on_fit_start(self):
        self.draws = []

    def on_train_epoch_start(self):
        chosen = np.random.randint(2)
        for number, block in enumerate(self.blocks):
            block.requires_grad_(number == chosen)

    def training_step(self, batch, index):
        self.draws += [("step", value) for value in (torch.rand(()).item(), random.random(), np.random.rand())]
        return super().training_step(batch, index)

    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad += torch.randn_like(self.head.weight.grad)

    def on_train_batch_end(self, *_):
        self.draws.append(("hook", torch.rand(()).item()))
        self.blocks[random.randrange(2)].down.reset_parameters()


class SavingInHook(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3 and trainer.ckpt_path is None:
            trainer.save_checkpoint("a.ckpt")


@pytest.mark.parametrize("layout", [REPLICAS, {"tensor_parallel_size": 2, "tp_plan": PLAN, "fsdp_size": 2}])
def test_hooks_draw_alike_and_steps_apart_and_a_resume_goes_on_with_both(layout):
    def main(_):
        options = {"max_epochs": 2, "enable_checkpointing": False}
        fit(unbroken := Drawing(), layout, callbacks=[SavingInHook()], **options)
        fit(resumed := Drawing(seed=1), layout, "a.ckpt", callbacks=[SavingInHook()], **options)
        assert resumed.draws == unbroken.draws[11:]
        assert_same(weights(resumed), weights(unbroken))
        return unbroken.draws, weights(unbroken)

    (first, first_weights), *_, (last, last_weights) = run(2 * layout["tensor_parallel_size"], main)
    assert_same(first_weights, last_weights)
    assert [own == other for own, other in zip(first, last, strict=True)] == [False, False, False, True] * 8
    assert len(set(first)) == 32


def test_a_seed_that_a_hook_sets_holds_and_replicas_that_are_seeded_apart_stay_so():
    class Seeding(Net):
        def on_train_epoch_start(self):
            self.in_hook = torch.rand(()).item()
            torch.manual_seed(3), random.seed(4), np.random.seed(5)

        def training_step(self, batch, index):
            self.in_step = random.random(), np.random.rand(), torch.initial_seed()
            return super().training_step(batch, index)

    def main(rank):
        fit(alike := Seeding(), REPLICAS, max_steps=1)
        fit(apart := Seeding(seed=rank), REPLICAS, max_steps=1)
        assert alike.in_step == (random.Random(4).random(), np.random.RandomState(5).rand(), 3)
        return apart.in_hook

    assert len(set(run(2, main))) == 2


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_weighted_sampler_resumes_in_mid_epoch(kind):
    def weighted():
        return kind(range(24), batch_size=3, sampler=WeightedRandomSampler(torch.arange(1.0, 25), 24))

    def main(_):
        fit(unbroken := Reader(weighted), REPLICAS, **SHARED_OUT | {"max_epochs": 3})
        fit(Reader(weighted), REPLICAS, save="a.ckpt", max_steps=6, **SHARED_OUT)
        fit(resumed := Reader(weighted, seed=1), REPLICAS, "a.ckpt", **SHARED_OUT | {"max_epochs": 3})
        assert resumed.seen == {1: unbroken.seen[1][6:], 2: unbroken.seen[2]}

    run(2, main)


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn(parameter.shape), alpha=0.01)
        return loss


def test_an_optimizers_noise_is_one_devices():
    class Noisy(Net):
        def configure_optimizers(self):
            return Langevin(self.parameters(), 0.1)

    def main(_=None):
        fit(model := Noisy(), REPLICAS, max_epochs=1)
        fabric, own = fabrics.launch(**REPLICAS), Net()
        own, optimizer = fabric.setup(own, Langevin(own.parameters(), 0.1))
        for batch in tokens():
            fabric.backward(fabrics.loss_of(fabric, own, batch))
            optimizer.step()
            optimizer.zero_grad()
        return weights(model), weights(own)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_one_replica_alone_may_have_a_callback_and_a_hook_on_its_optimizer():
    class Watching(L.Callback):
        def on_train_start(self, trainer, _):
            self.draws = [random.random()]
            trainer.optimizers[0].register_step_post_hook(lambda *_: self.draws.append(random.random()))

    def main(rank):
        callbacks = [Watching()][rank:]
        fit(model := Drawing(), REPLICAS, callbacks=callbacks, enable_checkpointing=False, max_epochs=1)
        return weights(model), [len(callback.draws) for callback in callbacks]

    (first, counts), (second, _) = run(2, main)
    assert_same(first, second)
    assert counts == [5]


@pytest.mark.parametrize("layout", [REPLICAS, REPLICAS | {"fsdp_size": 2}])
def test_replicas_that_train_different_layers_get_their_names(layout):
    class Choosing(Net):
        def on_train_epoch_start(self):
            self.blocks[self.global_rank].up.bias.requires_grad_(False)

    def main(_):
        with pytest.raises(ValueError, match=r"some ranks train blocks.0.up.bias, blocks.1.up.bias, and others have"):
            fit(Choosing(), layout, max_epochs=1)

    run(2, main)


def test_the_ranks_of_a_replica_that_train_different_norms_get_their_names():
    def main(rank):
        model = apply_tp_plan(Net(), world_mesh(), PLAN)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.blocks[rank].norm.bias.requires_grad_(False)
        model.loss(tokens()[0]).backward()
        return failure(optimizer.step, kind=ValueError)

    assert run(2, main)[0].startswith("some ranks train blocks.0.norm.bias, blocks.1.norm.bias, and others have")


def test_parameters_that_only_some_ranks_froze_before_the_sharding_are_named():
    def built(rank):
        model = Net()
        model.blocks[rank].norm.bias.requires_grad_(False)
        return model

    def main(rank):
        layouts = REPLICAS, REPLICAS | {"fsdp_size": 2}, {"tp_plan": PLAN}
        texts = {failure(fit, built(rank), layout, max_steps=1, kind=ValueError) for layout in layouts}
        texts.add(failure(fabrics.launch(**REPLICAS).setup, built(rank), kind=ValueError))
        return texts | {failure(apply_tp_plan, built(rank), world_mesh(), PLAN, kind=ValueError)}

    (text,) = run(2, main)[0]
    assert text.startswith("some ranks train blocks.0.norm.bias, blocks.1.norm.bias, and others have")
