"""What steps and hooks leave behind is restored to each rank, or named. Nothing else in a file is written anywhere."""

import dataclasses
import functools
import itertools
import os
import re
import sys
import time
import types
import weakref

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from support.models.plain import PLAN, Net, assert_same, fit, saved, weights
from support.models.tiny import tiny_model
from support.ranks import failure, logged, run
from support.resuming import Saving, SavingLast, Tiny, check_every_resume, outcome, train
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryPrecision, BinaryRecall

BATCH_END = ["on_train_batch_end"]


def in_order(_):
    return DataLoader(range(4))


class Averaging(Tiny):
    def __init__(self, data=None, seed=0):
        super().__init__(data, seed)
        self.register_buffer("average", torch.zeros(4))

    def on_train_batch_end(self, outputs, batch, index):
        self.average.lerp_(self.layer.bias.detach() + outputs["loss"] + batch.sum() + index, 0.5)


def test_every_batchs_closing_hooks_run_once():
    def main(_):
        arguments = {"savers": (Saving, SavingLast), "max_epochs": 2}
        unbroken, _ = check_every_resume("a", Averaging, **arguments)
        check_every_resume("b", Averaging, savers=(Saving,), callbacks=lambda: [WeightAveraging()], max_epochs=1)
        large = functools.partial(Averaging, lambda _: DataLoader(torch.ones(2, 70_000)))
        check_every_resume("c", large, max_epochs=1)
        files, _ = train(large(), "c", BATCH_END, (Saving,), max_epochs=1)
        (warning,) = train(large(), ckpt_path=next(iter(files)), max_epochs=1)[1]
        assert "before Averaging had its last batch's on_train_batch_end" in warning
        return outcome(unbroken)

    train(alone := Averaging(), max_epochs=2)
    assert run(1, main) == [outcome(alone)]


class Measured(Tiny):
    """`results` has, for each epoch, the metrics' values and the optimizer's count of steps in it."""

    def __init__(self, data=in_order, seed=0):
        super().__init__(data, seed)
        self.mean, self.seen, self.total, self.checked = MeanMetric(), CatMetric(), SumMetric(), SumMetric()
        self.total.persistent(True)
        self.scores = MetricCollection([BinaryPrecision(), BinaryRecall()])
        self.norm, self.results = nn.BatchNorm1d(1), []

    def training_step(self, batch, index):
        values = batch + 10.0 * self.global_rank + self.current_epoch
        self.norm(torch.cat([values, 2 * values])[:, None])
        for metric in (self.mean, self.seen, self.total):
            metric.update(values)
        self.scores.update(batch % 2, (batch > 0).long())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("plain", values.mean(), on_step=False, on_epoch=True, sync_dist=True)
        return super().training_step(batch, index)

    def validation_step(self, batch, _):
        self.checked.update(batch + 1.0)

    def val_dataloader(self):
        return DataLoader(range(2))

    def on_train_epoch_end(self):
        values = {name: getattr(self, name).compute() for name in ("seen", "total", "checked")} | self.scores.compute()
        values |= {name: self.trainer.callback_metrics[name] for name in ("mean", "plain")}
        steps = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed
        self.results.append({name: value.tolist() for name, value in values.items()} | {"steps": steps})
        self.seen.reset()


@pytest.mark.parametrize(("world", "accumulates"), [(1, 1), (2, 2)])
def test_metrics_statistics_and_counts(world, accumulates):
    root, arguments = os.getcwd(), {"max_epochs": 2, "accumulate_grad_batches": accumulates, "num_sanity_val_steps": 0}
    hooks = ["on_train_batch_end", "on_after_backward", "on_validation_batch_end", "on_train_epoch_end"]

    def main(_):
        files, _ = train(unbroken := Measured(), root, hooks if world == 1 else BATCH_END, **arguments)
        for path in list(files)[: 11 if world == 1 else 4]:
            train(resumed := Measured(seed=9), ckpt_path=path, **arguments)
            assert outcome(resumed) == outcome(unbroken), path
            assert resumed.results == unbroken.results[-len(resumed.results) :], path
        return unbroken.results[0]

    result = run(world, main, deadline=300)[0]
    assert (result["mean"], result["steps"]) == ((1.5, 4) if world == 1 else (6.5, 2))


def test_metrics_of_other_replicas_add_up():
    root, arguments = os.getcwd(), {"max_epochs": 1, "limit_val_batches": 0}

    def first(_):
        return list(train(Measured(), root, BATCH_END, **arguments)[0])[-1]

    def second(_):
        train(module := Measured(), ckpt_path=path, **arguments)
        return [module.results[0][name] for name in ("mean", "plain", "total")], sorted(module.results[0]["seen"])

    path = run(2, first)[0]
    assert run(1, second) == [([6.5, 6.5, 52.0], [0, 1, 2, 3, 10, 11, 12, 13])]


class Manual(Net):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.automatic_optimization, self.steps = False, []

    def training_step(self, batch, index):
        steps = (self.current_epoch * 4 + index) % 3 == 2
        with self.optimizers().toggle_model(sync_grad=steps):
            self.manual_backward(super().training_step(batch, index))
        if steps:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("settings", [{}, {"tensor_parallel_size": 1, "save_distributed_checkpoint": True}])
def test_gradients_that_manual_optimization_has_accumulated(settings):
    root, settings = os.getcwd(), settings | {"tp_plan": PLAN}

    def main(_):
        saving = SavingLast(root, ["on_train_batch_start", "on_train_batch_end"])
        fit(Manual(), settings, callbacks=[saving], max_epochs=1)
        for path in (paths := [list(saving.files)[number] for number in (2, 3, 7)]):
            with logged() as lines:
                fit(resumed := Manual(seed=9), settings, path, max_epochs=2)
            assert_same(weights(resumed), expected, atol=1e-5)
            assert not [line for line in lines if "not exactly" in line]
        return paths[1]

    def on_one_rank(_):
        fit(resumed := Manual(seed=9), ckpt_path=path, max_epochs=2)
        assert_same(weights(resumed), expected, atol=1e-5)

    fit(alone := Manual(), max_epochs=2)
    expected = weights(alone)
    path = run(2, main, deadline=300)[0]
    if "tensor_parallel_size" not in settings:
        run(1, on_one_rank)


class Counting(L.Callback):
    count = 0

    def on_train_batch_start(self, trainer, *_):
        self.count += 1 + trainer.global_rank

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class ByRank(Net):
    def __init__(self):
        super().__init__()
        self.offset = 0

    def on_train_epoch_start(self):
        self.offset, self.began = 4 * self.global_rank, time.time()


class Accepting(ByRank):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["lightning_tp_ckpt"].pop("differing", None)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_value_that_differs_by_rank_returns_to_each_or_is_named(replicas):
    root, settings = os.getcwd(), {"tp_plan": PLAN, "data_parallel_size": replicas}

    def main(_):
        fit(ByRank(), settings, save=f"{root}/a.ckpt", max_steps=1, callbacks=[Counting()], enable_checkpointing=False)
        callbacks = {"callbacks": [counting := Counting()], "enable_checkpointing": False}
        fit(resumed := ByRank(), settings, f"{root}/a.ckpt", f"{root}/epoch.ckpt", max_epochs=1, **callbacks)
        other = {"tp_plan": PLAN, "data_parallel_size": 3 - replicas}
        error = failure(fit, ByRank(), other, f"{root}/a.ckpt", max_steps=2)
        assert "module.offset" in error and "began" not in error
        fit(accepting := Accepting(), other, f"{root}/a.ckpt", max_steps=2)
        fit(later := ByRank(), other, f"{root}/epoch.ckpt", max_steps=5)
        return resumed.offset, counting.count, accepting.offset, later.offset

    assert run(2, main, deadline=300) == [(0, 4, 0, 0), (4, 8, 0, 4)]


class Remembering(Tiny):
    def __init__(self, data=None, seed=0):
        super().__init__(data, seed)
        self.history, self.kept, self.untouched = [], [], [1]

    def on_train_epoch_end(self):
        self.history.append(self.current_epoch)
        self.kept.append(torch.ones(2))

    def on_train_batch_end(self, *_):
        self.drop.p *= 0.9

    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = self.kept

    def on_load_checkpoint(self, checkpoint):
        self.kept = checkpoint["kept"]


class Decaying(Tiny):
    def on_train_epoch_end(self):
        self.layer.weight.data *= 0.5


def test_one_warning_names_what_was_changed_and_is_not_restored():
    def main(_):
        files, _ = train(Remembering(), ".", BATCH_END, max_epochs=2)
        with logged() as lines:
            train(Remembering(), ckpt_path=list(files)[-1], max_epochs=3)
        train(stopped := Decaying(), max_steps=1)
        stopped.trainer.save_checkpoint("stopped.ckpt")
        return [line for line in lines if "history" in line], train(Decaying(), ckpt_path="stopped.ckpt", max_steps=2)[
            1
        ]

    (changed,), (closed,) = run(1, main)[0]
    assert "module.history" in changed and "module.drop.p" in changed
    assert "kept" not in changed and "untouched" not in changed
    assert "its weights were changed after the last step" in closed


class Scheduled(Tiny):
    def on_train_epoch_start(self):
        self.scale = 2.0

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 0.5


def test_a_change_is_named_wherever_the_module_keeps_the_value():
    class Scheduling(Tiny):
        def __init__(self, changes):
            super().__init__()
            self.changes, self.slotted, self.middle, self.kinds = changes, Slotted(), [0.5] * 40, {"a"}
            self.transforms, self.losses = [types.SimpleNamespace(rate=0.5)], [nn.HuberLoss(), self.layer]
            self.function, self.classifier = functools.partial(round, ndigits=1), tiny_model("bert")
            self.register_buffer("temperature", torch.ones(()), persistent=False)
            self.rule, self.outputs = lambda: 0.5, []

        def training_step(self, batch, index):
            self.classifier.config.problem_type = "regression"  # as transformers does at the first call
            return self.loss(batch)

        def on_train_epoch_start(self):
            if self.changes:
                self.slotted.rate = self.middle[20] = self.transforms[0].rate = self.losses[0].delta = 0.1
                self.function.keywords["ndigits"] = self.classifier.config.hidden_dropout_prob = 0.3
                self.kinds ^= {"a", "b"}
                self.temperature *= 0.9

        def on_train_batch_end(self, *_):
            if self.changes:
                del self.rule  # so that the new one is likely to get its address
                self.rule, self.outputs = lambda: 0.1, torch.zeros(5000)

    def warnings(changes):
        files, _ = train(Scheduling(changes), ".", ["on_train_batch_end"], max_epochs=1)
        with logged() as lines:
            train(Scheduling(changes), ckpt_path=next(iter(files)), max_epochs=1)
        return " ".join(line for line in lines if "Training had changed" in line)

    ((changed, unchanged),) = run(1, lambda _: (warnings(True), warnings(False)))
    names = ("slotted", "middle", "kinds", "transforms", "losses", "function", "classifier.config", "temperature")
    assert sorted(re.findall(r"module\.([\w.]+)", changed)) == sorted([*names, "rule", "outputs"]) and not unchanged


NOISE, UNUSED = np.random.default_rng(0), np.random.default_rng(0)


def test_an_iterator_a_large_array_and_a_global_generator_are_named():
    class Drawing(Tiny):
        def __init__(self):
            super().__init__()
            self.unlabelled, self.others = itertools.cycle(DataLoader(range(4))), [iter(DataLoader(range(4)))]
            self.priorities, self.table, self.file = np.ones(50_000), np.ones(50_000), sys.stdout

        def training_step(self, batch, index):
            self.priorities[20_000] += float(next(self.unlabelled) + next(self.others[0])) + NOISE.random()
            return self.loss(batch) * self.priorities.mean() * (UNUSED is not None)

    def main(_):
        files, _ = train(Drawing(), ".", BATCH_END, max_epochs=1)
        with logged() as lines:
            train(Drawing(), ckpt_path=next(iter(files)), max_epochs=1)
        return [line for line in lines if "Training had changed" in line]

    ((line,),) = run(1, main)
    expected = ["globals.NOISE", "module.others", "module.priorities", "module.unlabelled"]
    assert sorted(re.findall(r"\w+\.\w+", line)) == expected


class Strict:
    """A config that raises the wrong kind of error for a name that it lacks."""

    def __getattr__(self, name):
        raise KeyError(name)


class StrictSlots:
    __slots__ = ("unset",)
    __getattr__ = Strict.__getattr__


def test_odd_attributes_disturb_neither_the_run_nor_its_save_nor_its_resume():
    class Odd(Net):
        def on_train_epoch_start(self):
            for owner in (self, *self.blocks):
                odd = {"gone": weakref.proxy(Strict()), "strict": Strict(), "slots": StrictSlots()}
                odd |= {"meta": torch.ones(2, device="meta"), "sparse": torch.eye(2).to_sparse()}
                vars(owner).update(odd, listed=list(odd.values()))

    def main(_):
        strategy = {"tp_plan": PLAN, "activation_checkpointing": True}
        fit(first := Odd(), strategy, max_steps=2)
        first.trainer.save_checkpoint("odd.ckpt")
        fit(resumed := Odd(), strategy, max_steps=4, ckpt_path="odd.ckpt")
        fit(truth := Net(), strategy, max_steps=4)
        assert_same(weights(resumed), weights(truth))

    run(2, main)


def test_an_edited_file_sets_nothing_that_a_hook_could_not_have():
    names = ["trainer._default_root_dir", "trainer.strategy.x", "module._trainer.x", "module.training_step"]
    names += ["module.layer._forward_hooks", "module.layer.weight", "module.layer.weight.data", "module.__class__"]
    names += ["module.data.__defaults__", "loaders.0._iterator", "module.on_train_epoch_end"]

    def resumed(edit, kind=Scheduled):
        checkpoint = saved("a.ckpt")
        edit(checkpoint["lightning_tp_ckpt"]["streams"][0], checkpoint)
        torch.save(checkpoint, "edited.ckpt")
        return (module := kind(in_order)), train(module, ckpt_path="edited.ckpt", max_epochs=1)[1]

    def setting(name):
        return lambda stream, _: stream["settings"]["values"].append((tuple(name.split(".")), "elsewhere", False))

    def schedules(stream, _):
        stream["schedules"] = {"groups": [{"lr": 0.5, "params": [], "new": 1.0}], "schedulers": []}

    def main(_):
        train(module := Scheduled(in_order), max_steps=2)
        module.trainer.save_checkpoint("a.ckpt")
        for name in names:
            assert f"would set {name}, which no epoch's hook" in failure(resumed, setting(name))
        assert "would set step" in failure(resumed, lambda _, checkpoint: checkpoint["lr_schedulers"][0].update(step=1))
        counts = "epoch_loop.batch_progress"
        edit = lambda _, checkpoint: checkpoint["loops"]["fit_loop"][counts]["total"].update(reset={})  # noqa: E731
        assert "would set reset" in failure(resumed, edit)
        (group,) = resumed(schedules)[0].trainer.optimizers[0].param_groups
        assert len(group["params"]) == 2 and "new" not in group
        module, (warning,) = resumed(setting("module.folder"), Tiny)
        assert not hasattr(module, "folder") and "this run has no such hook" in warning

    run(1, main)
