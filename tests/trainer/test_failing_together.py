"""One rank raises while its peers are elsewhere, and decisions that each rank would take from its own values."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from support.models.plain import PLAN, Net, Validating, assert_same, fit, saved, sharded_net, tokens, trainer, weights
from support.programs import python
from support.ranks import DIED, failure, logged, run

from lightning_tp_ckpt import CheckpointError, apply_tp_plan, load_checkpoint
from lightning_tp_ckpt._comm.control import alarm
from lightning_tp_ckpt._parallel import shard_model

SHARDED = {"tp_plan": PLAN}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(alarm, "PATIENCE_SECONDS", 1.0)


def recipe(folder):
    return ModelCheckpoint(folder, every_n_train_steps=2, save_last=True, save_on_exception=True)


def raising_in(hook, error, victim, others=lambda: dist.all_gather_object([None] * dist.get_world_size(), 1)):
    """A model whose hook raises on one rank from step 3 on, while the other ranks call `others`."""

    def method(self, *args):
        if self.trainer.global_step >= 3 or hook in ("on_load_checkpoint", "configure_model"):
            if dist.get_rank() == victim:
                raise error
            others()
        return getattr(Net, hook)(self, *args)

    return type("Model", (Net,), {hook: lambda self, *args: method(self, *args)})()


@pytest.mark.parametrize(
    "hook, error, victim",
    [
        ("training_step", ZeroDivisionError("boom"), 2),
        ("training_step", KeyboardInterrupt("boom"), 0),
        ("on_save_checkpoint", ZeroDivisionError("boom"), 0),
        ("on_load_checkpoint", ZeroDivisionError("boom"), 1),
        ("configure_model", ZeroDivisionError("boom"), 1),
    ],
)
def test_all_ranks_end_with_the_error_of_one_while_they_are_in_a_collective_call(impatient, hook, error, victim):
    fit(Net(), max_steps=2, save=(folder := os.getcwd()) + "/last.ckpt")
    before = saved("last.ckpt")["state_dict"]

    def main(_):
        with pytest.raises((Exception, SystemExit), match="boom|^1$") as caught:
            fit(
                raising_in(hook, error, victim), SHARDED, f"{folder}/last.ckpt", callbacks=[recipe(folder)], max_steps=9
            )
        return str(caught.value.__context__ if caught.type is SystemExit else caught.value)

    assert all("boom" in text for text in run(3, main, timeout=600, deadline=60))
    assert [name for name in os.listdir() if name.endswith(".ckpt")] == ["last.ckpt"]
    assert_same(saved("last.ckpt")["state_dict"], before)


@pytest.mark.parametrize("place", ["an initialiser", "a layer outside its block"])
def test_all_ranks_end_with_the_error_of_one_while_they_gather_a_weight(impatient, place):
    def reach(here):
        if here == place and dist.get_rank() == 1:
            raise ZeroDivisionError("boom")

    class Orthogonal(torch.nn.Linear):
        def reset_parameters(self):
            if not self.weight.is_meta:
                reach("an initialiser")
                torch.nn.init.orthogonal_(self.weight)

    class Model(Net):
        def forward(self, tokens):
            x = self.embed(tokens)
            reach("a layer outside its block")
            return self.head(self.blocks[0].norm(x))

    def main(_):
        with torch.device("meta"):
            model = Model()
            model.head = Orthogonal(*model.head.weight.shape[::-1], bias=False)
        with pytest.raises(Exception, match="boom"):
            fit(model, {"tensor_parallel_size": 1, "fsdp_size": 2}, max_steps=1)

    run(2, main, timeout=600, deadline=60)


@pytest.mark.parametrize("place", ["before apply_tp_plan", "after the plan"])
def test_all_ranks_raise_the_error_of_one_while_they_shard_the_model(impatient, monkeypatch, place):
    def reach(here):
        if here == place and dist.get_rank() == 1:
            raise ZeroDivisionError("boom")

    class Model(Net):
        def configure_model(self):
            reach("before apply_tp_plan")
            apply_tp_plan(self, self.device_mesh, PLAN)

    def main(_):
        monkeypatch.setattr(shard_model, "cut_logits", lambda *_: reach("after the plan"))
        with pytest.raises(ZeroDivisionError, match="boom"):
            fit(Model(), {"loss_parallel": True}, max_steps=1)
        if place == "after the plan":
            dist.barrier()  # they have failed together, and so keep their process group

    run(2, main, timeout=600, deadline=60)


def test_a_rank_that_does_not_come_out_is_ended_and_names_the_error(impatient, monkeypatch, capfd):
    monkeypatch.setattr(alarm, "_EXIT_SECONDS", 1.0)

    def main(_):
        with pytest.raises(ZeroDivisionError, match="boom"):
            fit(
                raising_in("training_step", ZeroDivisionError("boom"), 0, lambda: time.sleep(600)), SHARDED, max_steps=9
            )

    assert run(2, main, timeout=600, deadline=60, may_die=[1]) == [None, DIED]
    assert "since rank 0 failed" in (text := capfd.readouterr().err) and "ZeroDivisionError: boom" in text


class Failing(Net):
    """Raises in one place at step 3, on the given ranks."""

    def __init__(self, place, ranks=(0, 1), manual=False):
        super().__init__()
        self.place, self.ranks, self.automatic_optimization = place, ranks, not manual

    def reach(self, place):
        step = self.trainer.fit_loop.total_batch_idx
        if place == self.place and step == 3 and self.global_rank in self.ranks:
            raise ZeroDivisionError(place)

    def training_step(self, batch, index):
        self.reach("training_step")
        if self.automatic_optimization:
            return self.loss(batch)
        self.manual_backward(self.loss(batch))
        self.optimizers(use_pl_optimizer=False).step()
        self.reach("after a manual step")

    def on_before_optimizer_step(self, _):
        self.reach("on_before_optimizer_step")

    def on_train_batch_end(self, *_):
        self.reach("on_train_batch_end")

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        optimizers[0].register_step_post_hook(lambda *_: self.reach("optimizer"))
        return optimizers, schedulers


def test_an_error_is_saved_only_if_all_ranks_have_it_at_one_point_outside_an_update():
    root = os.getcwd()
    fit(truth := Net(), max_steps=6)
    cases = [
        (("training_step",), 3),
        (("on_before_optimizer_step",), 3),
        (("on_train_batch_end",), 4),
        (("on_train_batch_end", [1]), "at different points"),
        (("optimizer",), "in the middle of an update"),
        (("after a manual step", [0, 1], True), "in the middle of an update"),
    ]

    class Saving(Callback):
        def on_exception(self, job, *_):
            job.save_checkpoint(f"{job.default_root_dir}/own.ckpt")

    def main(rank):
        for number, (arguments, expected) in enumerate(cases):
            folder = f"{root}/{number}"
            callbacks = [ModelCheckpoint(folder, "a", every_n_epochs=0, save_on_exception=True), Saving()]
            job = trainer(
                SHARDED, max_steps=6, default_root_dir=folder, callbacks=[*callbacks, OnExceptionCheckpoint(folder)]
            )
            with logged() as lines, pytest.raises(ZeroDivisionError, match=arguments[0]):
                job.fit(Failing(*arguments))
            if isinstance(expected, int):
                assert [saved(f"{folder}/{name}")["global_step"] for name in os.listdir(folder)] == [expected] * 3
                fit(model := Net(seed=9), SHARDED, f"{folder}/a.ckpt", max_steps=6)
                assert_same(weights(model), weights(truth), 1e-5)
            else:
                assert expected in failure(job.save_checkpoint, f"{folder}/later.ckpt")
                assert not os.path.exists(folder) and any(expected in line for line in lines)

    run(2, main, deadline=300)


def test_a_failed_load_is_not_saved_over_the_last_checkpoint():
    fit(Net(hidden=4), max_steps=2, save=(folder := os.getcwd()) + "/last.ckpt")

    def main(_):
        saving = OnExceptionCheckpoint(folder, "last")
        assert "wrong shape" in failure(fit, Net(), SHARDED, f"{folder}/last.ckpt", callbacks=[saving], max_steps=4)

    run(2, main)
    assert saved("last.ckpt")["global_step"] == 2


def test_a_missing_file_is_an_error_before_a_state_dict_hook_gathers():
    def main(_):
        model = sharded_net()
        model.register_state_dict_post_hook(lambda module, state, *_: state.update(a=module.head.weight.full_tensor()))
        assert "does not exist" in failure(load_checkpoint, "missing.ckpt", model)

    run(2, main, timeout=600, deadline=60)


def test_a_save_by_one_rank_in_a_run_is_an_error_at_the_next_step():
    class Model(Net):
        def on_train_batch_end(self, *_):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint("a.ckpt")

    def main(_):
        with pytest.raises(CheckpointError, match="every rank must call"):
            fit(Model(), SHARDED, max_steps=2)

    run(2, main, timeout=600, deadline=60)


def test_ranks_validate_and_stop_at_one_step_whatever_their_own_clock_or_flag_says():
    class Model(Validating):
        validated = ()

        def on_train_batch_end(self, _, batch, index):
            if self.global_rank == 1 and self.global_step == 2:
                self.trainer._last_val_time -= 3600  # as if this rank were slow
            self.trainer.should_stop |= self.global_rank == 1 and self.global_step == 6

        def on_validation_end(self):
            self.validated += (self.global_step,)

    def main(_):
        timing = {"val_check_interval": timedelta(hours=1), "num_sanity_val_steps": 0}
        job = fit(model := Model(), SHARDED, max_epochs=5, **timing)
        return model.validated, job.global_step

    assert run(2, main, timeout=600, deadline=60) == [((2, 6), 6)] * 2


@pytest.mark.parametrize("stops, steps", [(False, 2), (True, 1)])
def test_replicas_may_accumulate_different_numbers_of_batches(stops, steps):
    class Model(Net):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= stops and self.global_rank == 1

    def main(rank):
        job = trainer({"tensor_parallel_size": 1}, max_epochs=1, accumulate_grad_batches=4)
        job.fit(Model(), (batch for batch in tokens(6 + rank)))
        return job.global_step

    assert run(2, main, timeout=600, deadline=60) == [steps] * 2


@pytest.mark.parametrize("stages", [1, 2])
def test_callbacks_and_plateau_schedulers_follow_the_first_rank_that_logged_a_value(stages):
    root, scores = os.getcwd(), [3.0, 1.0, 2.0, 2.5, 0.0]

    class Model(Net):
        def configure_model(self):
            if stages > 1:
                self.embed, self.blocks, self.head = (torch.nn.Identity(),) * 3
                self.add_module(f"stage{self.global_rank}", torch.nn.Linear(1, 1))

        def training_step(self, batch, _):
            if self.global_rank == stages - 1:
                self.log("score", scores[self.current_epoch])
            elif stages == 1:
                self.log("score", -float(self.current_epoch))
            return sum(parameter.sum() for parameter in self.parameters())

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1.0)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}

    def main(_):
        callbacks = [best := ModelCheckpoint(root, "{score}", monitor="score"), EarlyStopping("score", patience=2)]
        layout = {"tensor_parallel_size": 1, "pipeline_parallel_size": stages}
        job = fit(Model(), layout, max_epochs=5, limit_train_batches=1, callbacks=callbacks)
        return os.path.basename(best.best_model_path), job.global_step, job.optimizers[0].param_groups[0]["lr"]

    assert run(2, main, timeout=600, deadline=90) == [("score=1.0.ckpt", 4, 0.25)] * 2
    assert saved("score=1.0.ckpt")["global_step"] == 2


JOB = """
import os, signal, sys
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_tp_ckpt import TensorParallelStrategy
from support.models.plain import PLAN, Net, tokens

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with SIGINT ignored

class Model(Net):
    def training_step(self, batch, index):
        if index == 3 and self.global_rank == 1:
            os.killpg(0, signal.SIGINT) if sys.argv[1] == "Ctrl-C" else 1 / 0
        return self.loss(batch)

saving = ModelCheckpoint("run", every_n_train_steps=2, save_top_k=0, save_last=True, save_on_exception=True)
job = L.Trainer(devices=2, strategy=TensorParallelStrategy(tp_plan=PLAN), max_steps=8, callbacks=[saving], logger=False)
job.fit(Model(), torch.utils.data.DataLoader(tokens(8), None, num_workers=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher, cause", [("plain", "error"), ("torchrun", "error"), ("plain", "Ctrl-C")])
def test_a_whole_job_ends(launcher, cause):
    Path("job.py").write_text(JOB)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    output = python(*torchrun * (launcher == "torchrun"), "job.py", cause, code=1, deadline=120)
    assert ("ZeroDivisionError" if cause == "error" else "KeyboardInterrupt") in output
    assert saved("run/last.ckpt")["global_step"] in ((2,) if cause == "error" else (2, 3))


@pytest.mark.gpu
def test_a_rank_that_waits_in_nccl_is_ended(impatient, monkeypatch):
    monkeypatch.setattr(alarm, "_EXIT_SECONDS", 1.0)

    def wait_in_nccl():
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        total.item()

    def main(_):
        model = raising_in("training_step", ZeroDivisionError("boom"), 0, wait_in_nccl)
        with pytest.raises(ZeroDivisionError, match="boom"):
            fit(model, SHARDED, accelerator="cuda", max_steps=9)

    assert run(2, main, backend="nccl", timeout=600, deadline=90, may_die=[1]) == [None, DIED]
