"""Stores as they are: narrow policies, hosts in URLs, mounted buckets, and limits on open files."""

import io
import os
import resource
import signal
from pathlib import Path

import pytest
import s3fs
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import fabrics
from support.faults import killed
from support.models.plain import PLAN, Net, assert_same, fit, saved, sharded_net, weights
from support.ranks import alone, failure, run
from support.stores import export_in_shards, mount
from torch import nn

from lightning_tp_ckpt import CheckpointError, load_checkpoint, save_checkpoint
from lightning_tp_ckpt._storage import mounts

SHARDED = {"tp_plan": PLAN, "save_distributed_checkpoint": True}


def loaded(location, **options):
    load_checkpoint(location, model := Net(seed=9), **options)
    return weights(model)


def exported(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()}


def deny_listing(outside):
    """Answers as S3 does if only keys under the prefix `outside` may be listed: a missing key is forbidden too."""
    call, iterate = s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem._iterdir

    async def restricted(filesystem, method, *args, **kwargs):
        is_listing = method.startswith("list_") and not kwargs.get("Prefix", "").startswith(outside)
        if is_listing or "bucket" in method:
            raise PermissionError("Access Denied")
        try:
            return await call(filesystem, method, *args, **kwargs)
        except FileNotFoundError:
            raise PermissionError("Forbidden") from None

    def entries(filesystem, bucket, *args, prefix="", **kwargs):  # older releases of s3fs list past `_call_s3`
        if not prefix.startswith(outside):
            raise PermissionError("Access Denied")
        return iterate(filesystem, bucket, *args, prefix=prefix, **kwargs)

    s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem._iterdir = restricted, entries


def test_s3_without_permission_to_list(s3):
    url, contents = s3

    def main(_):
        save_checkpoint(f"{url}/model", Net(seed=2))
        deny_listing(outside="ours/")
        fit(Net(), {"tp_plan": PLAN}, save=f"{url}/a.ckpt", max_steps=1)
        run = fit(Net(seed=1), {"tp_plan": PLAN}, f"{url}/a.ckpt", save=f"{url}/b.ckpt", max_steps=2)
        run.strategy.remove_checkpoint(f"{url}/a.ckpt")
        for location in ("model", "model/model.safetensors.index.json"):
            assert_same(loaded(f"{url}/{location}"), weights(Net(seed=2)))
        assert "s3:ListBucket" in failure(loaded, f"{url}/absent.ckpt")
        assert "does not exist" in failure(loaded, f"{url}/ours/absent.ckpt")
        assert "s3:ListBucket" in failure(save_checkpoint, f"{url}/other", Net())
        fit(model := Net(), SHARDED, save=f"{url}/ours/c.ckpt", max_steps=1)
        assert_same(loaded(f"{url}/ours/c.ckpt"), weights(model))

    run(2, main)
    assert {name.partition("/")[0] for name in contents()} == {"model", "ours", "b.ckpt"}
    fit(unbroken := Net(), max_steps=2)
    assert_same(torch.load(io.BytesIO(contents()["b.ckpt"]))["state_dict"], weights(unbroken), 1e-5)


def test_urls_that_name_a_host(hosts):
    def main(_):
        runs = [fit(Net(seed=seed), SHARDED, max_steps=1) for seed in (1, 2)]
        for url in ("hosted://box@one/r", "sftp://two/r", "hdfs://three/r"):
            for each in runs:
                each.save_checkpoint(f"{url}/sharded.ckpt")
                save_checkpoint(f"{url}/a.ckpt", each.model)
                save_checkpoint(f"{url}/model", each.model)
            for name in ("sharded.ckpt", "model"):
                assert_same(loaded(f"{url}/{name}"), weights(runs[1].model))
        return weights(runs[1].model)

    newer = run(2, main)[0]
    for host in ("one", "two", "three"):
        folder = hosts / host / "r"
        assert sorted(os.listdir(folder)) == ["a.ckpt", "model", "sharded.ckpt"]
        assert_same(saved(folder / "a.ckpt")["state_dict"], newer)
        assert_same(exported(folder / "model"), newer)


def test_storage_options_reach_fsspec_and_stay_for_loads_and_removals(hosts):
    url, options = "hosted://locked/r", {"password": "open"}

    def main(_):
        for name, settings in (("a.ckpt", {"tp_plan": PLAN}), ("last.ckpt", SHARDED)):
            first = fit(Net(), settings, max_steps=1)
            assert "wrong password" in failure(first.save_checkpoint, f"{url}/{name}")
            first.save_checkpoint(f"{url}/{name}", storage_options=options)
            fit(model := Net(), settings, f"{url}/{name}", max_steps=2)
            assert len(model.losses) == 1
        assert "must be a dict" in failure(first.save_checkpoint, f"{url}/b.ckpt", storage_options="open")
        first.strategy.remove_checkpoint(f"{url}/last.ckpt")
        fabric = fabrics.launch()
        fabric.strategy.save_checkpoint(f"{url}/f.ckpt", {"step": 3}, storage_options=options)
        assert fabric.load(f"{url}/f.ckpt") == {"step": 3}

    run(2, main)
    assert sorted(os.listdir(hosts / "locked/r")) == ["a.ckpt", "f.ckpt"]
    assert saved(hosts / "locked/r/a.ckpt")["global_step"] == 1


@pytest.mark.parametrize("renames", [False, True], ids=["mountpoint-s3", "gcsfuse"])
def test_saves_onto_a_mounted_bucket(renames):
    os.mkdir(at := os.path.abspath("mount"))

    def main(_):
        mount(at, renames=renames)
        for name, settings in (("files", {"tp_plan": PLAN, "write_from": "striped"}), ("folders", SHARDED)):
            for steps in (2, 3):
                last = "link" if name == "files" else True
                keep = ModelCheckpoint(
                    f"{at}/{name}", "{step}", every_n_train_steps=1, save_last=last, enable_version_counter=False
                )
                fit(model := Net(), settings, "last", max_steps=steps, callbacks=[keep])
            assert len(model.losses) == 1
        for each in (sharded_net(), model):
            save_checkpoint(f"{at}/model", each)
            save_checkpoint(f"{at}/a.safetensors", each, buffer_bytes=4096)

    run(2, main)
    fit(unbroken := Net(), max_steps=3)
    assert sorted(os.listdir(at)) == ["a.safetensors", "files", "folders", "model"]
    for name in ("files", "folders"):
        assert sorted(os.listdir(f"{at}/{name}")) == ["last.ckpt", "step=3.ckpt"]
    results = saved(f"{at}/files/last.ckpt")["state_dict"], loaded(f"{at}/folders/last.ckpt")
    for result in (*results, exported(f"{at}/model"), exported(at)):
        assert_same(result, weights(unbroken), 1e-5)


def test_a_mount_that_deletes_nothing_takes_new_files_and_refuses_to_replace_one():
    os.mkdir(at := os.path.abspath("mount"))

    def main():
        mount(at, deletes=False)
        save_checkpoint(f"{at}/a.ckpt", Net())
        with pytest.raises(CheckpointError, match="--allow-delete.*unchanged"):
            save_checkpoint(f"{at}/a.ckpt", Net(seed=1))

    alone(main)
    assert_same(saved(f"{at}/a.ckpt")["state_dict"], weights(Net()))


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_a_kill_that_cuts_a_file_short_on_a_mount_loses_nothing(name):
    os.mkdir(at := os.path.abspath("mount"))
    save_checkpoint(name, Net())
    os.rename(name, path := f"{at}/{name}")

    def save():
        class Dying(io.FileIO):
            def write(self, data):
                super().write(data[:-100])
                os.kill(os.getpid(), signal.SIGKILL)

        mount(at)
        mounts.open = lambda file, mode, **k: (Dying if (file, mode) == (path, "wb") else io.FileIO)(file, mode)
        save_checkpoint(path, Net(seed=1))

    size = os.path.getsize(path)
    assert killed(save) and os.path.getsize(path) == size - 100
    assert_same(loaded(path), weights(Net()))


def test_more_shards_than_a_process_may_open():
    def build(seed):
        torch.manual_seed(seed)
        return nn.ParameterList(torch.randn(4) for _ in range(300))

    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        export_in_shards(build(0).state_dict(), "model", 16)
        load_checkpoint("model", model := build(1))
        return model.state_dict()

    assert_same(alone(main), build(0).state_dict())
    assert len(os.listdir("model")) > 300
