"""A restart from local checkpoints, after hosts were lost, swapped or damaged, and at other layouts."""

import os
import resource
import shutil
import signal

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support.jobs.hosts import At, Noting, Site, crash
from support.models.plain import assert_same, saved
from support.models.staged import STAGED, Staged, Whole
from support.ranks import failure, run
from torch.distributed.tensor import DTensor


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def test_a_restart_is_the_unbroken_run_whichever_host_is_lost():
    site = Site(hosts=3)

    def main(rank):
        unbroken = site.fit(Noting(), max_steps=9, every=100, durable="other")
        site.fit(Noting(), max_steps=9, crash_at=7)
        assert site.steps() == [4, 6] and len(site.files()) == 2 * 3 * 2
        site.keep()
        for lost, order, begins in [((0,), (2, 0, 1), 6), ((0, 1), None, 4)]:
            site.restore()
            site.lose(*lost)
            resumed = site.fit(Noting(seed=9), max_steps=9, order=order)
            assert resumed.began == begins and resumed.losses == unbroken.losses[begins:]
            assert_same(resumed.weights, unbroken.weights)
            assert site.steps() == [6, 8]
            said = [line for line in resumed.lines if line.startswith("Resuming from the")]
            which = "local checkpoint of step 6" if begins == 6 else "durable checkpoint"
            assert len(said) == (rank == 0) and all(which in line for line in said)
            assert not any("not exactly" in line for line in resumed.lines)

        site.restore()
        newest = [path for path in site.files() if "step=6" in str(path)]
        own, other = sorted((path for path in newest if "rank1." in path.name), key=lambda path: path.name)
        site.once(flip, own)
        step, lines = site.begins_at()
        assert step == 6 and (rank or f"Passing over damaged files of a local checkpoint: {own}" in lines)
        older = next(path for path in site.files() if "step=4" in str(path) and path.name == other.name)
        for damage in (lambda: flip(other, -1), lambda: os.truncate(other, 100), lambda: shutil.copy(older, other)):
            site.once(damage)
            step, lines = site.begins_at()
            assert step == 4 and (rank or "Resuming from the local checkpoint of step 4" in lines)

        site.fit(Noting(), max_steps=9, crash_at=3, copies=3, ckpt_path=None)
        site.lose(0, 2)
        assert site.begins_at()[0] == 2

    run(3, main, hosts=3)


def signs(weight):
    return (weight.detach() > 0).to(torch.uint8)


class Extra(Noting):
    """Keeps sharded and odd things outside its state dict, and reads the checkpoint's tensors in a hook."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = {3: signs(self.blocks[1].down.weight), "empty": torch.empty(0, 2), "text": b"\xff"}

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["state_dict"]["blocks.1.down.weight"].flatten().tolist()
        assert checkpoint["extra"][3].flatten().tolist() == [value > 0 for value in self.seen]


def resaved(site, model, strategy, name):
    """Resumes "last" and saves it as a file, before any batch."""
    again = LambdaCallback(on_train_batch_start=lambda trainer, *_: crash(trainer.save_checkpoint(site.root / name)))
    return site.fit(model, strategy, max_steps=7, crash_at=6, callbacks=[again])


def state_in(path):
    checkpoint = saved(path)
    optimizer = checkpoint["optimizer_states"][0]
    return checkpoint["state_dict"], optimizer["state"], [group["lr"] for group in optimizer["param_groups"]]


def test_a_restart_at_another_layout_has_what_a_file_has():
    site, replicas = Site(hosts=2), {"data_parallel_size": 2, "tensor_parallel_size": 2}

    def save(_):
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # as in a large world, a pair connects when both first use it
        truth = At(step6=lambda trainer: trainer.save_checkpoint(site.root / "truth.ckpt"))
        site.fit(Extra(tied=True), replicas, max_steps=9, crash_at=7, every=1, callbacks=[truth])
        site.once(lambda: [path.unlink() for path in site.root.glob("hosts/*/step=7*/rank3.*")])
        site.lose(0)
        return resaved(site, Extra(seed=9, tied=True), {"tensor_parallel_size": 4}, "wider.ckpt").seen

    seen = run(4, save, hosts=2)
    site.hosts = 1
    shutil.move(site.disk(1), site.disk(0))
    run(1, lambda _: resaved(site, Extra(seed=9, tied=True), {}, "alone.ckpt") and None)
    truth = state_in("truth.ckpt")
    assert seen == [truth[0]["blocks.1.down.weight"].flatten().tolist()] * 4
    for name in ("wider.ckpt", "alone.ckpt"):
        assert_same(state_in(name), truth)


def test_pipeline_stages_restart_unsplit():
    site = Site(hosts=2)

    def main(_):
        truth = At(step6=lambda trainer: trainer.save_checkpoint(site.root / "truth.ckpt"))
        site.fit(Staged(), STAGED, max_steps=9, crash_at=6, callbacks=[truth])
        site.lose(1)
        resaved(site, Whole(seed=9), {}, "unsplit.ckpt")

    run(2, main, hosts=2)
    assert_same(state_in("unsplit.ckpt"), state_in("truth.ckpt"))


class Changing(Noting):
    """Its checkpoint changes form between saves: a tie ends, a buffer grows, and another gets a new dtype."""

    def __init__(self, seed=0, size=1, dtype=torch.float32, tied=True):
        super().__init__(seed)
        self.register_buffer("first", first := torch.zeros(2))
        self.register_buffer("second", first[:] if tied else torch.zeros(2))
        self.register_buffer("grows", torch.zeros(size))
        self.register_buffer("cast", torch.zeros(2, dtype=dtype))

    def on_train_batch_end(self, *_):
        self.first += 1
        if self.global_step == 3:
            self.second = self.first + 10
        if self.global_step == 4:
            self.grows = torch.arange(3.0)
        if self.global_step == 5:
            self.cast = torch.tensor([2**40 + 1, 5])


def test_a_plan_is_made_again_when_the_checkpoint_changes_form():
    site = Site(hosts=1)

    def main(_):
        kept = {}

        def keep(trainer):
            trainer.strategy._saver.wait()
            kept[trainer.global_step] = {name: b.clone() for name, b in trainer.lightning_module.named_buffers()}
            shutil.copytree(site.root / "hosts", site.root / f"after{trainer.global_step}")

        keeping = At(**{f"step{step}": keep for step in (3, 4, 5)})
        site.fit(Changing(), max_steps=6, every=1, callbacks=[keeping], saving={"every_n_train_steps": 100})
        for step, buffers in kept.items():
            shutil.rmtree(site.root / "hosts")
            shutil.copytree(site.root / f"after{step}", site.root / "hosts")
            (site.root / "durable/last.ckpt").unlink(missing_ok=True)
            model = Changing(9, len(buffers["grows"]), torch.int64, tied=False)
            site.fit(model, max_steps=9, crash_at=step)
            assert model.began == step
            assert all(model.get_buffer(name).tolist() == value.tolist() for name, value in buffers.items())

    run(1, main)


def test_a_full_disk_does_not_stop_training():
    site = Site(hosts=2)

    def main(rank):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

        def limit(nbytes, *ranks):
            def act(trainer):
                trainer.strategy._saver.wait()
                if rank in ranks:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))

            return act

        full = At(step2=limit(2000, 1), step6=limit(2000, 0), step9=limit(resource.RLIM_INFINITY, 0, 1))
        model = site.fit(Noting(), max_steps=11, crash_at=10, callbacks=[full], saving={"every_n_train_steps": 100})
        assert len(model.losses) == 10 and site.steps() == [6, 10] and site.begins_at()[0] == 10
        return [line for line in model.lines if "could not write" in line]

    first, second = run(2, main, hosts=2)[0]
    assert "of step 4 has fewer copies than it should, since rank 1 could not" in first and "File too large" in first
    assert "of step 8 was not saved, since rank 0, 1 could not" in second


def test_copies_that_differ_are_not_saved_over_the_last_whole_step():
    site = Site(hosts=2)

    def main(rank):
        def spoil(_, model, *__):
            model.blocks[0].norm.bias.data += rank * (model.global_step == 6)

        settings = {"callbacks": [LambdaCallback(on_train_batch_end=spoil)], "saving": {"save_last": False}}
        text = failure(site.fit, Noting(), max_steps=6, limit_val_batches=0, **settings)
        assert "of step 6: the ranks hold copies of blocks.0.norm.bias with different values" in text
        assert site.steps() == [2, 4]

    run(2, main, hosts=2)


@pytest.mark.gpu
def test_on_cuda_a_restart_is_the_unbroken_run():
    site = Site(hosts=2)

    def main(_):
        cuda = {"accelerator": "cuda", "max_steps": 7, "limit_val_batches": 0, "saving": {"every_n_train_steps": 100}}
        unbroken = site.fit(Noting(), every=100, durable="other", **cuda)
        site.fit(Noting(), crash_at=5, **cuda)
        site.lose(0)
        resumed = site.fit(Noting(seed=9), **cuda)
        assert resumed.began == 4 and isinstance(resumed.head.weight, DTensor)
        assert resumed.losses == unbroken.losses[4:]
        assert_same(resumed.weights, unbroken.weights)

    run(2, main, hosts=2, backend="nccl")
