"""Hooks, schedulers and validations take effect once, from a checkpoint taken in any hook."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.tuner import Tuner
from support.models.plain import trainer
from support.ranks import run
from support.resuming import REPLICAS, Saving, SavingLast, Tiny, check_every_resume, outcome, train
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

EPOCH_HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end")
VALIDATION_HOOKS = ("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end")


def scale_rate(module, factor):
    module.trainer.optimizers[0].param_groups[0]["lr"] *= factor


class Meddling(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        scale_rate(module, 0.9)

    def on_train_epoch_end(self, trainer, module):
        module.layer.bias.data += torch.rand(4)

    def on_validation_end(self, trainer, module):
        scale_rate(module, 0.95)


class Hooked(Tiny):
    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch + torch.rand(()).item()

    def on_train_epoch_end(self):
        scale_rate(self, 0.5)
        self.drop.p /= 2
        self.layer.bias.requires_grad = False


class Validated(Hooked):
    def validation_step(self, batch, _):
        self.log("val", self.loss(batch) + self.global_step * 10)

    def val_dataloader(self):
        return DataLoader(range(2), 2)

    def on_validation_end(self):
        scale_rate(self, 0.8)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = {"scheduler": ReduceLROnPlateau(optimizer, factor=0.7, patience=0), "monitor": "val"}
        return [optimizer], [ExponentialLR(optimizer, 0.6), plateau]


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 4}])
def test_epoch_hooks_validations_and_schedulers(limit):
    hooks, savers = (*EPOCH_HOOKS, *VALIDATION_HOOKS), (Saving, SavingLast)[: 1 + ("max_epochs" in limit)]
    arguments = {"hooks": hooks, "savers": savers, "callbacks": lambda: [Meddling()], **limit}
    arguments |= {"enable_progress_bar": "max_steps" in limit}
    run(1, lambda _: check_every_resume("runs", Validated, **arguments) and None, deadline=400)


def test_before_the_first_batch_and_inside_a_step():
    hooks = ("on_fit_start", "on_train_start", "on_train_batch_start", "on_before_optimizer_step")
    _, warnings = run(1, lambda _: (0, check_every_resume("runs", Hooked, hooks, True, max_epochs=2)[1]))[0]
    assert not warnings


def test_a_plateau_of_the_mean_training_loss():
    class Averaged(Tiny):
        def training_step(self, batch, index):
            self.log("mean", [[1.0, 9.0], [3.0, 8.0], [8.0, 2.0]][self.current_epoch][index], on_epoch=True)
            return super().training_step(batch, index)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "mean_epoch"}]

    def main(_):
        unbroken, _ = check_every_resume("runs", Averaged, EPOCH_HOOKS[1:], max_epochs=3)
        return outcome(unbroken)[1]

    assert run(1, main) == [[0.025]]  # the means are 5, 5.5 and 5


def test_mid_accumulation_repeats_the_steps_batches_and_says_so():
    def main(_):
        def make(seed):
            return Tiny(lambda _: DataLoader(range(4), 1, shuffle=True), seed)

        arguments = {"callbacks": lambda: [GradientAccumulationScheduler({0: 3, 1: 2})], "max_epochs": 2}
        return check_every_resume(root, make, may_repeat=True, **arguments)[1]

    root = os.getcwd()
    warnings = run(2, main, deadline=300)[0]
    assert [line.split("the last ")[1][0] for line in warnings] == ["1", "2", "1", "1"]


def test_a_run_that_max_steps_ended_in_mid_epoch_goes_on_as_if_it_had_not():
    def main(_):
        train(unbroken := Hooked(), max_steps=6)
        train(stopped := Hooked(), max_steps=3)
        stopped.trainer.save_checkpoint("stopped.ckpt")
        train(resumed := Hooked(seed=9), max_steps=6, ckpt_path="stopped.ckpt")
        assert resumed.steps == unbroken.steps[3:]

    run(1, main)


def test_a_scheduler_that_the_closing_hook_of_such_an_epoch_stepped_is_taken_back():
    class Stepping(Tiny):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

    def main(_):
        train(unbroken := Stepping(), max_steps=8)
        train(stopped := Stepping(), max_steps=3)
        stopped.trainer.save_checkpoint("stopped.ckpt")
        train(resumed := Stepping(seed=9), max_steps=8, ckpt_path="stopped.ckpt")
        assert resumed.steps == unbroken.steps[3:]
        assert resumed.lr_schedulers().state_dict() == unbroken.lr_schedulers().state_dict()

    run(1, main)


def test_a_decision_to_stop_early_is_kept():
    def main(_):
        arguments = {"callbacks": lambda: [EarlyStopping("val", patience=1)], "max_epochs": 5}
        return check_every_resume("runs", Validated, EPOCH_HOOKS[1:], **arguments)[0].global_step

    assert run(1, main) == [4]


def test_what_a_hook_set_and_cannot_be_saved_is_named():
    class Opaque(Tiny):
        def on_train_epoch_start(self):
            self.transform = lambda x: x

    def main(_):
        files, _ = train(Opaque(), ".", ["on_train_batch_end"], max_epochs=1)
        return train(Opaque(), ckpt_path=next(iter(files)), max_epochs=1)[1]

    (warning,) = run(1, main)[0]
    assert "module.transform" in warning


def test_stock_lightning_resumes_ours_and_we_resume_its():
    ours = run(1, lambda _: train(Hooked(), ".", EPOCH_HOOKS[1:], max_epochs=2)[0])[0]
    os.mkdir("stock")
    stock, _ = train(Hooked(), "stock", EPOCH_HOOKS[1:], max_epochs=2)

    def batches_after(paths):
        modules = [Hooked() for _ in paths]
        for module, path in zip(modules, paths, strict=True):
            train(module, ckpt_path=path, max_epochs=3)
        return [[step[:2] for step in module.steps] for module in modules]

    expected = batches_after(stock)
    assert batches_after(ours) == expected
    assert run(1, lambda _: batches_after(stock)) == [expected]


def test_the_tuners_trials_leave_the_run_that_one_device_has():
    class InSecondEpoch(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def main(_):
        results = []
        for kind in (LearningRateFinder, InSecondEpoch, None):
            module = Tiny(lambda _: DataLoader(range(4), 2))
            callbacks = [kind(num_training_steps=3, update_attr=False)] if kind else []
            fitting = trainer(REPLICAS, callbacks=callbacks, enable_checkpointing=False, max_epochs=3)
            if kind is None:
                Tuner(fitting).lr_find(module, num_training=3, update_attr=False)
            fitting.fit(module)
            results.append(([step[:3] for step in module.steps], fitting.global_step))
        return results

    assert run(1, main) == [main(0)]


def test_a_checkpoint_from_a_resumed_hook_and_one_from_after_an_exception():
    class Failing(Validated):
        def on_before_optimizer_step(self, _):
            if self.global_step == 3:
                raise KeyError("in the fourth step")

    def main(_):
        arguments = {"savers": (Saving, SavingLast), "callbacks": lambda: [Meddling()], "max_epochs": 2}
        hooks = ("on_train_epoch_start", "on_validation_end", "on_train_epoch_end")
        first, _ = train(unbroken := Validated(), ".", hooks, **arguments)
        for number, path in enumerate(list(first)[:3]):
            os.mkdir(folder := str(number))
            second, _ = train(Validated(seed=8), folder, hooks, ckpt_path=path, **arguments)
            train(resumed := Validated(seed=9), ckpt_path=next(p for p in second if "Last" in p), **arguments)
            assert outcome(resumed) == outcome(unbroken), path
        with pytest.raises(KeyError, match="in the fourth step"):
            train(failed := Failing(), **arguments)
        failed.trainer.save_checkpoint("failed.ckpt")
        train(resumed := Validated(seed=9), ckpt_path="failed.ckpt", **arguments)
        assert (resumed.steps, outcome(resumed)) == (unbroken.steps[3:], outcome(unbroken))

    run(1, main, deadline=300)


@pytest.mark.gpu
def test_logged_values_and_settings_return_to_the_device():
    class OnDevice(Validated):
        def on_train_epoch_start(self):
            self.scale = 1 + torch.rand(4, device=self.device)

        def loss(self, batch):
            return super().loss(batch).sum()

        def training_step(self, batch, index):
            self.log("mean", loss := super().training_step(batch, index), on_epoch=True)
            return loss

    def main(_):
        hooks = ("on_train_batch_end", "on_validation_end")
        check_every_resume("runs", OnDevice, hooks, max_epochs=2, accelerator="cuda")

    run(1, main, backend="nccl", deadline=300)


def test_a_validation_loader_with_a_generator_of_its_own():
    class Sampled(Tiny):
        def val_dataloader(self):
            return DataLoader(range(50), shuffle=True, generator=torch.Generator().manual_seed(1))

        def validation_step(self, batch, _):
            self.sample = batch.item()

        def on_validation_epoch_end(self):
            scale_rate(self, 1 - self.sample / 100)

    hooks = ("on_validation_batch_end", "on_validation_end")
    run(1, lambda _: check_every_resume("runs", Sampled, hooks, max_epochs=2, limit_val_batches=1) and None)
