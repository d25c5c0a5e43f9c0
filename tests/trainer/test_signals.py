"""SIGTERM and SLURM's requeue signal, sent to any rank at any moment."""

import contextlib
import os
import re
import signal
import sys
import threading
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support.models.plain import saved, trainer, weights
from support.ranks import failure, logged, run
from support.signals import stopped_by_sigterm
from torch import nn
from torch.utils.data import DataLoader

SHARDED = {"tp_plan": {"net.0": "colwise", "net.2": "rowwise"}}


class Model(L.LightningModule):
    """Sends its own process `number` at the moments in `when`: pairs of a name and a step."""

    def __init__(self, when=(), number=signal.SIGTERM, seed=0, batches=3):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 2), nn.LayerNorm(2))
        self.when, self.number, self.batches, self.evaluated = set(when), number, batches, 0

    def reach(self, name):
        if (moment := (name, self.global_step)) in self.when:
            self.when.remove(moment)
            os.kill(os.getpid(), self.number)

    def training_step(self, batch):
        self.reach("step")
        if ("collective", self.global_step) in self.when:
            threading.Timer(0.1, self.reach, ["collective"]).start()
        elif ("late", self.global_step) in self.when:
            time.sleep(0.5)
        return (self.net(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.reach("evaluation")
        self.evaluated += 1
        return self.net(batch)

    test_step = predict_step = validation_step

    def on_load_checkpoint(self, _):
        self.reach("load")

    def on_save_checkpoint(self, _):
        self.reach("save")

    def on_train_end(self):
        self.reach("end")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1, foreach=True)
        optimizer.register_step_post_hook(lambda *_: self.reach("optimizer"))
        return optimizer

    def train_dataloader(self):
        return DataLoader(torch.arange(8.0).view(4, 2), shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.ones(self.batches, 2))

    test_dataloader = predict_dataloader = val_dataloader


def fit(model, strategy=SHARDED, ckpt_path=None, **arguments):
    trainer(strategy, **{"max_epochs": 1, "num_sanity_val_steps": 0} | arguments).fit(model, ckpt_path=ckpt_path)
    return model


def assert_ends_alike(model, unbroken):
    torch.testing.assert_close(weights(model), weights(unbroken), atol=0, rtol=0)


# What rank 0 and rank 1 do, and the step at which both stop.
MOMENTS = {
    "rank 1 alone": ([], [("step", 1)], 2),
    "two a step apart": ([("step", 1)], [("step", 0)], 1),
    "in a collective": ([("collective", 1)], [("late", 1)], 2),
    "in the optimizer": ([("optimizer", 2)], [], 3),
    "in a validation": ([], [("evaluation", 4)], 4),
    "after the last step": ([], [("end", 4)], 4),
}


def test_sigterm_stops_all_ranks_at_one_step_with_one_checkpoint():
    root = os.getcwd()

    def main(rank):
        unbroken, heard = fit(Model()), []
        signal.signal(signal.SIGTERM, own := lambda *_: heard.append(rank))
        for number, (name, (*when, step)) in enumerate(MOMENTS.items()):
            folder, model = f"{root}/{number}", Model(when[rank])
            with stopped_by_sigterm():
                fit(model, callbacks=[ModelCheckpoint(folder, every_n_epochs=0, save_on_exception=True)])
            (file,) = os.listdir(folder)
            assert saved(f"{folder}/{file}")["global_step"] == step, name
            assert model.trainer.received_sigterm and signal.getsignal(signal.SIGTERM) is own
            assert model.evaluated == {"in a validation": 1, "after the last step": 3}.get(name, 0)
            assert_ends_alike(fit(Model(seed=9), ckpt_path=f"{folder}/{file}"), unbroken)
        return len(heard)

    assert run(2, main, deadline=400) == [2, 4]


def test_sigterm_in_saves_in_a_load_and_while_gradients_accumulate():
    root = os.getcwd()

    def main(rank):
        unbroken = fit(Model())
        for async_save in (False, True):
            folder, model = f"{root}/{async_save}", Model([("save", 1)] * rank)
            armed = [rank == 0 and async_save]

            def on_rename(event, _, armed=armed):  # the writer's last act, in the background
                if event == "os.rename" and armed[0]:
                    armed[0] = False
                    os.kill(os.getpid(), signal.SIGTERM)

            sys.addaudithook(on_rename)
            saving = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True, save_top_k=0)
            with stopped_by_sigterm():
                fit(model, SHARDED | {"async_save": async_save}, callbacks=[saving])
            assert saved(f"{folder}/last.ckpt")["global_step"] == 1

        class Impatient(ModelCheckpoint):
            def on_exception(self, *arguments):
                os.kill(os.getpid(), signal.SIGTERM)  # a second signal must not end the save
                super().on_exception(*arguments)

        saving = Impatient(root, "again", save_on_exception=True)
        with stopped_by_sigterm():
            fit(Model([("load", 0)] * rank, seed=9), ckpt_path=f"{folder}/last.ckpt", callbacks=[saving])
        assert saved(f"{root}/again.ckpt")["global_step"] == 1
        assert_ends_alike(fit(Model(seed=9), ckpt_path=f"{root}/again.ckpt"), unbroken)

        with stopped_by_sigterm():
            fit(model := Model([("step", 0)] * rank), accumulate_grad_batches=3)
        assert (model.global_step, signal.getsignal(signal.SIGTERM)) == (1, signal.SIG_DFL)

    run(2, main, deadline=400)


def test_replicas_with_different_numbers_of_batches_finish_or_stop_together():
    def main(rank):
        counts = []
        for entry in ("test", "predict"):
            for when in ([], [("evaluation", 0)] * (rank == 2)):
                model, stopped = Model(when, batches=1 + 2 * rank), True
                with contextlib.suppress(SIGTERMException):
                    getattr(trainer({"tensor_parallel_size": 1}), entry)(model)
                    stopped = False
                counts.append((stopped, model.evaluated))
        return counts

    assert run(3, main, deadline=300) == [[(False, 1 + 2 * rank), (True, 1)] * 2 for rank in range(3)]


def join_slurm_job(rank, root):
    slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 42}
    os.environ.update({f"SLURM_{key}": str(value) for key, value in slurm.items()}, SLURM_JOB_NAME="train")
    os.environ["PATH"] = f"{root}:{os.environ['PATH']}"


@pytest.fixture
def scontrol(tmp_path):
    (program := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$(dirname "$0")/calls"\n')
    program.chmod(0o755)
    (calls := tmp_path / "calls").touch()
    return lambda: calls.read_text().splitlines()


@pytest.mark.slow
def test_the_requeue_signal_gives_one_checkpoint_and_one_requeue_and_the_next_start_is_exact(scontrol):
    root = os.getcwd()

    def main(rank):
        join_slurm_job(rank, root)
        unbroken = fit(Model())
        for number, name in enumerate(["two a step apart", "in a collective", "in the optimizer", "in a validation"]):
            *when, step = MOMENTS[name]
            folder = f"{root}/{number}"
            model = fit(Model(when[rank], signal.SIGUSR1), SHARDED | {"async_save": True}, default_root_dir=folder)
            assert_ends_alike(model, unbroken)
            assert (os.listdir(folder), scontrol()) == (["hpc_ckpt_1.ckpt"], ["requeue 42"] * (number + 1)), name
            assert saved(f"{folder}/hpc_ckpt_1.ckpt")["global_step"] == step
            assert_ends_alike(fit(Model(seed=9), default_root_dir=folder), unbroken)

        trainer(SHARDED, default_root_dir=folder).test(Model([("evaluation", 0)] * rank, signal.SIGUSR1))
        assert (os.listdir(folder), len(scontrol())) == (["hpc_ckpt_1.ckpt"], 5)  # the training state is not buried

        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(rank))
        fit(Model([("step", 1)], signal.SIGUSR1))
        assert (heard, len(scontrol())) == ([rank], 5)

    run(2, main, deadline=400)


def test_rank_0_alone_numbers_a_requeue_after_background_saves_and_a_failure_reaches_all_ranks(scontrol):
    root = os.getcwd()

    class Unfinishable(DummyLogger):
        def finalize(self, status):
            if status == "finished" and dist.get_rank() == 1:
                raise OSError("the log server is gone")

    def main(rank):
        join_slurm_job(rank, root)
        events, folder = [], f"{root}/run"

        def audit(event, arguments):
            if event == "os.rename" and "step=2" in str(arguments[1]):
                time.sleep(0.3)  # the requeue is due while this save is still in the background
                events.append("background save")
            elif event in ("os.listdir", "os.scandir") and arguments[0] == folder and model.global_step == 2:
                events.append("listing")
                if "fails" in events:
                    raise OSError("the listing failed")

        def requeued():
            nonlocal model
            model = Model([("step", 1)] * rank, signal.SIGUSR1)
            return model

        model = None
        sys.addaudithook(audit)
        saving = ModelCheckpoint(f"{root}/saves", "{step}", every_n_train_steps=2, save_top_k=-1)
        fit(requeued(), SHARDED | {"async_save": True}, default_root_dir=folder, callbacks=[saving])
        assert events[:2] == (["background save", "listing"] if rank == 0 else [])

        logger = failure(fit, requeued(), default_root_dir=f"{root}/other", logger=Unfinishable())
        events.append("fails")
        folder = f"{root}/other"
        listing = failure(fit, requeued(), default_root_dir=folder)
        del os.environ["SLURM_JOB_ID"]
        return logger, listing, failure(fit, requeued(), default_root_dir=f"{root}/third")

    logger, listing, no_job = run(2, main)[0]
    assert re.fullmatch("Cannot requeue .*on rank 1, .*the log server is gone; no checkpoint was saved for it.", logger)
    assert "the listing failed; no checkpoint was saved" in listing
    assert "SLURM_JOB_ID" in no_job and no_job.endswith("third/hpc_ckpt_1.ckpt is saved.")
    assert os.listdir("run") == os.listdir("third") == ["hpc_ckpt_1.ckpt"] and not os.path.exists("other")
    assert scontrol() == ["requeue 42"]


def test_manual_accumulation_delays_a_stop_and_a_checkpoint_from_inside_it_has_the_gradients():
    class Manual(Model):
        def __init__(self, when=()):
            super().__init__(when)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch))
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def on_train_batch_end(self, _, batch, index):
            if index == 2:
                self.trainer.save_checkpoint("inside.ckpt")

    def main(_):
        with stopped_by_sigterm():
            fit(model := Manual([("step", 1)]), limit_val_batches=0)
        with logged() as lines:
            fit(Manual(), ckpt_path="inside.ckpt")
        return model.global_step, sum("without the gradients" in line for line in lines)

    assert run(1, main) == [(2, 0)]
