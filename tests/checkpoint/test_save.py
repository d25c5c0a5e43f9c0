"""What a save writes, and what is left when it fails."""

import errno
import io
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from support.models.plain import (
    PLAN,
    Fsdp,
    Net,
    SelfSharding,
    assert_same,
    fit,
    saved,
    sharded_net,
    trainer,
    weights,
    world_mesh,
)
from support.ranks import DIED, failure, logged, peak_growth, run
from torch import nn

from lightning_tp_ckpt import CheckpointError, apply_tp_plan, load_checkpoint, save_checkpoint


def files():
    return sorted(name for name in os.listdir() if not name.startswith(".rank"))


def test_the_file_is_an_ordinary_checkpoint_without_this_package():
    run(4, lambda _: fit(Net(tied=True), {"tp_plan": PLAN}, save="a.ckpt", max_epochs=1))
    fit(truth := Net(tied=True), max_epochs=1)
    with zipfile.ZipFile("a.ckpt") as archive:
        assert archive.testzip() is None
    for settings in ({}, {"mmap": True}):
        state = torch.load("a.ckpt", weights_only=True, **settings)["state_dict"]
        assert_same(state, weights(truth), 1e-5)
        assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert torch.load("a.ckpt", map_location="meta")["state_dict"]["head.weight"].shape == (13, 8)
    assert_same(weights(Net.load_from_checkpoint("a.ckpt", tied=True, seed=1)), weights(truth), 1e-5)
    script = "import sys, torch; sys.modules['lightning_tp_ckpt'] = None; torch.load('a.ckpt', weights_only=False)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_saving_changes_nothing_in_the_run():
    def main(_):
        every_step = [ModelCheckpoint("ckpts", every_n_train_steps=1)]
        fit(plain := SelfSharding(dropout=0.2), max_epochs=2)
        fit(saving := SelfSharding(dropout=0.2), max_epochs=2, callbacks=every_step)
        assert_same(weights(saving), weights(plain))

    run(2, main)


@pytest.mark.slow
@pytest.mark.skipif(shutil.disk_usage("/tmp").free < 12 * 2**30, reason="needs room for a 4 GiB file")
def test_beyond_4_gib_with_flat_memory():
    def build():
        model = nn.Module()
        model.register_buffer("huge", torch.arange(2**20, dtype=torch.int32).expand(1025, -1))
        model.register_buffer("after", torch.arange(5))
        return model

    try:
        assert run(1, lambda _: peak_growth(lambda: save_checkpoint("a.pt", build())), deadline=300)[0] < 100
        state = torch.load("a.pt", mmap=True)["state_dict"]
        assert_same([state["huge"][-1], state["after"]], [build().huge[-1], torch.arange(5)])
        with zipfile.ZipFile("a.pt") as archive:
            assert archive.testzip() is None
        load_checkpoint("a.pt", model := nn.ParameterDict({"after": nn.Parameter(torch.zeros(5).long(), False)}), False)
        assert_same(model.after.data, torch.arange(5))
    finally:
        Path("a.pt").unlink(missing_ok=True)


def test_neither_a_save_nor_a_load_costs_more_than_the_buffer():
    def main(_):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4096, 8192), nn.Linear(8192, 4096))  # 256 MiB
        apply_tp_plan(model, world_mesh(), {"0": "colwise", "1": "rowwise"}).to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.ones_(parameter)
        calls = (save_checkpoint, load_checkpoint)
        return [peak_growth(lambda call=call: call("a.pt", model, buffer_bytes=2**24)) for call in calls]

    assert max(map(max, run(2, main))) < 16 + 32


def test_formats_follow_the_suffix():
    def main(rank):
        model = nn.ModuleDict({"net": apply_tp_plan(Net(tied=True), world_mesh(), PLAN)})
        reports = {name: save_checkpoint(name, model, prefix="net") for name in ("a.ckpt", "a.safetensors", "hf")}
        save_checkpoint(buffer := io.BytesIO(), model.net)
        optimizer = torch.optim.SGD(model.parameters())
        assert "weights alone" in failure(save_checkpoint, "b.safetensors", model, optimizer=optimizer, kind=ValueError)
        assert "no key starts" in failure(save_checkpoint, "b.pt", model, prefix="other")
        return reports, buffer.getvalue()

    (reports, data), (_, nothing) = run(2, main)
    state = weights(Net(tied=True))
    assert_same([saved("a.ckpt")["state_dict"], saved(io.BytesIO(data))["state_dict"]], [state, state])
    assert reports["a.ckpt"].bytes_written == os.path.getsize("a.ckpt") and not nothing
    load_checkpoint("hf", untied := Net(seed=1))
    assert_same(weights(untied), state)
    del state["head.weight"]
    assert_same([load_file("a.safetensors"), load_file("hf/model-00001-of-00001.safetensors")], [state, state])


def die_after(count):
    """Kills this process just before its `count`th call that can change a file."""
    left = [count]

    def watch(_, event, function):
        if event == "c_call" and function.__name__ in ("open", "write", "pwritev", "flush", "fsync", "replace"):
            owner = getattr(function, "__self__", None)
            if isinstance(owner, io.BufferedWriter) or getattr(owner, "__name__", "") in ("posix", "io", "_io"):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    threading.setprofile(watch)


@pytest.mark.parametrize("name", ["last.ckpt", pytest.param("folder", marks=pytest.mark.slow)])
def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(name):
    old, new = weights(Net(hidden=2**14)), weights(Net(hidden=2**14, seed=1))
    save_checkpoint(name, Net(hidden=2**14))
    outcomes, count = [], 0

    def main(rank):
        model = sharded_net(hidden=2**14)
        if rank == 0:
            die_after(count)
        try:
            save_checkpoint(name, model, buffer_bytes=2**22)
        except CheckpointError:
            assert rank == 1
        finally:
            sys.setprofile(None)

    while run(2, main, timeout=5, may_die=[0])[0] == DIED:
        load_checkpoint(name, model := Net(hidden=2**14, seed=2))
        outcomes.append(torch.equal(model.head.weight, old["head.weight"]))
        assert_same(weights(model), old if outcomes[-1] else new)
        count += 1 if count < 2 or count > 16 else 4
    assert outcomes.count(True) > 8 and outcomes == sorted(outcomes, reverse=True)
    assert files() == [name] and (name == "last.ckpt" or len(os.listdir(name)) == 2)


def test_last_passes_over_what_a_killed_save_left():
    def main(rank, kill):
        run = fit(SelfSharding(), ckpt_path="last", max_epochs=1, callbacks=[ModelCheckpoint(".", save_last=True)])
        if kill:
            if rank == 0:
                die_after(2)
            with pytest.raises(CheckpointError, match="another rank died"):
                run.save_checkpoint("last.ckpt")
        return run.ckpt_path

    run(2, lambda rank: main(rank, True), may_die=[0], timeout=10)
    assert any(name.endswith(".tmp") for name in files())
    assert run(2, lambda rank: main(rank, False)) == [os.path.abspath("last.ckpt")] * 2


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors", "folder"])
def test_a_refused_write_raises_everywhere_and_leaves_nothing(name):
    save_checkpoint(name, Net(hidden=2**15))
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def main(_):
        model = sharded_net(hidden=2**15)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for limit in (10_000, 2_000_000, max(map(len, before.values())) - 10):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            text = failure(save_checkpoint, name, model, buffer_bytes=2**21)
            assert os.strerror(errno.EFBIG) in text and name in text

    run(2, main)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_full_disk():
    os.mkdir("disk")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("mounting a small file system is not permitted")
    try:
        save_checkpoint("disk/a.ckpt", Net(hidden=2**15))
        assert (
            "No space left" in run(2, lambda _: failure(save_checkpoint, "disk/a.ckpt", sharded_net(hidden=2**15)))[1]
        )
        assert os.listdir("disk") == ["a.ckpt"]
        assert_same(saved("disk/a.ckpt")["state_dict"], weights(Net(hidden=2**15)))
    finally:
        subprocess.run(["umount", "disk"], check=True)


def test_a_directory_or_a_bad_parent_is_refused():
    os.mkdir("data.ckpt")
    Path("data.ckpt/precious").touch()
    for path, cause in (("data.ckpt", "directory"), ("data.ckpt/precious/a.ckpt", "precious")):
        with pytest.raises(CheckpointError, match=cause):
            save_checkpoint(path, Net())
    assert os.listdir("data.ckpt") == ["precious"]


def test_a_writer_slower_than_the_collective_timeout_is_waited_for():
    class Slow(io.BytesIO):
        def write(self, data):
            if self.tell() < 100_000 <= self.tell() + len(data):
                time.sleep(5)
            return super().write(data)

    def main(_):
        save_checkpoint(file := Slow(), sharded_net(hidden=4096), buffer_bytes=100_000)
        return file.getvalue()

    assert_same(saved(io.BytesIO(run(2, main, timeout=3)[0]))["state_dict"], weights(Net(hidden=4096, seed=1)))


@pytest.mark.parametrize("with_trainer", [False, True])
def test_saving_on_rank_zero_alone_says_that_every_rank_must_call(with_trainer):
    def main(rank):
        run = fit(model := SelfSharding(), max_epochs=1, save="a.ckpt" if with_trainer else None)
        if rank == 0:
            with pytest.raises(CheckpointError, match="every rank must call"):
                run.save_checkpoint("b.ckpt") if with_trainer else save_checkpoint("b.ckpt", model)

    run(2, main, timeout=5, deadline=40)


@pytest.mark.parametrize("writer", ["ours", "stock"])
def test_a_sharded_folder_resumes_at_any_degree(writer):
    path = os.path.abspath("sharded.ckpt")
    fit(truth := Net(), max_epochs=2)

    def save(_):
        for _ in range(2):  # the second replaces the first
            strategy = ModelParallelStrategy() if writer == "stock" else {"save_distributed_checkpoint": True}
            fit(SelfSharding(), strategy, save=path, max_epochs=1)

    run(2, save)
    assert {".metadata", "meta.pt", "__1_0.distcp"} <= set(os.listdir(path)) and files() == ["sharded.ckpt"]
    for world, kind, strategy in ((1, SelfSharding, {}), (4, Fsdp, {"data_parallel_size": 2})):
        run(world, lambda _, kind=kind, s=strategy: fit(kind(seed=1), s, "sharded.ckpt", "out.ckpt", max_epochs=2))
        assert_same(saved("out.ckpt")["state_dict"], weights(truth), 1e-5)


def test_stock_lightning_resumes_our_sharded_folder():
    path = os.path.abspath("sharded.ckpt")
    fit(truth := Net(), max_epochs=2)
    settings = {"save_distributed_checkpoint": True, "data_parallel_size": 2}
    run(4, lambda _: fit(Fsdp(), settings, save=path, max_epochs=1))

    def resume(_):
        fit(model := SelfSharding(seed=1), ModelParallelStrategy(), path, max_epochs=2)
        return weights(model)

    assert_same(run(2, resume)[0], weights(truth), 1e-5)


def test_long_transfers_show_a_bar_if_the_trainer_has_one(capfd):
    class Slow(io.BytesIO):
        def write(self, data):
            time.sleep(0.03)
            return super().write(data)

    def main(_, enabled):
        run = trainer({"buffer_bytes": 2000}, max_steps=1, enable_progress_bar=enabled)
        run.fit(SelfSharding())
        with logged() as lines:
            run.save_checkpoint(Slow(), weights_only=True)
        return lines

    for enabled in (True, False):
        lines = run(2, lambda rank, enabled=enabled: main(rank, enabled))
        assert ("B/s]" in capfd.readouterr().err) == enabled
        assert [len(found) for found in lines] == [1, 0] and lines[0][0].startswith("Saved")


def test_a_sharded_folder_is_refused_where_the_ranks_share_no_disk():
    def main(rank):
        run = fit(Net(), {"tp_plan": PLAN, "save_distributed_checkpoint": True}, max_steps=1)
        # Each rank has a working directory of its own, so this one path names a different place on each.
        return failure(run.save_checkpoint, "/proc/self/cwd/a.ckpt")

    assert "storage that all ranks share" in run(2, main)[0]
    assert os.listdir() == [".rank1"]
