"""Checkpoints behind fsspec URLs: a protocol of the tests' own, and S3 on a server that they start."""

import io
import os
import socket
import sys
import threading
import time
from pathlib import Path

import boto3
import fsspec
import pytest
import torch
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from models import PLAN, Net, assert_same, fit, sharded_net, weights
from programs import free_port, started
from ranks import failure, peak_growth, run
from torch import nn

from lightning_tp_ckpt import load_checkpoint, save_checkpoint


class Shelf(DirFileSystem):
    """`shelf://a/b` is `a/b` under `root`. Each ranged read takes a while, and is recorded."""

    protocol = "shelf"
    async_impl = False
    root = None
    reads = []  # noqa: RUF012

    def __init__(self):
        super().__init__(self.root, LocalFileSystem(auto_mkdir=True))

    @classmethod
    def _strip_protocol(cls, path):
        return os.fspath(path).removeprefix("shelf://").rstrip("/")

    def _join(self, path):
        return super()._join(self._strip_protocol(path) if isinstance(path, str) else path)

    def cat_file(self, path, start=None, end=None):
        began = time.monotonic()
        time.sleep(0.05 if end - start > 2**20 else 0)
        data = super().cat_file(path, start=start, end=end)
        self.reads.append((began, time.monotonic(), start, end, threading.get_ident()))
        return data


@pytest.fixture
def shelf(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(Shelf, "root", str(root := tmp_path_factory.mktemp("shelf")))
    fsspec.register_implementation("shelf", Shelf, clobber=True)
    return "shelf://box", lambda: {str(p.relative_to(root / "box")): p.read_bytes() for p in root.rglob("*.*")}


@pytest.fixture(scope="module")
def s3_endpoint():
    port = free_port()
    with started(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port):
        end = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert time.monotonic() < end, "the S3 server did not start"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": s3_endpoint, "EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
    settings |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
    for name, value in (settings | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bucket = boto3.Session().resource("s3", endpoint_url=s3_endpoint).create_bucket(Bucket=f"box{time.time_ns()}")
    yield f"s3://{bucket.name}", lambda: {item.key: item.get()["Body"].read() for item in bucket.objects.all()}
    assert not list(bucket.multipart_uploads.all())


@pytest.fixture(params=["shelf", "s3"])
def store(request):
    """A URL, and a function that lists what is under it without the help of fsspec."""
    return request.getfixturevalue(request.param)


def local_files():
    return [path for path in Path().rglob("*") if not path.name.startswith(".rank")]


@pytest.mark.parametrize("async_save", [False, True])
def test_initial_weights_last_and_top_k_through_a_url(store, async_save):
    url, contents = store

    def main(_):
        save_checkpoint(f"{url}/start", Net())
        for epochs, steps in ((2, 8), (3, 4)):
            keep = ModelCheckpoint(f"{url}/run", "{epoch}", save_last=True, enable_version_counter=False)
            settings = {"tp_plan": PLAN, "initial_weights": f"{url}/start/", "async_save": async_save}
            fit(model := Net(seed=epochs), settings, "last", max_epochs=epochs, callbacks=[keep])
            assert len(model.losses) == steps

    run(2, main)
    files = {name: data for name, data in contents().items() if not name.startswith("start/")}
    assert sorted(files) == ["run/epoch=2.ckpt", "run/last.ckpt"] and not local_files()
    fit(unbroken := Net(), max_epochs=3)
    for data in files.values():
        assert_same(torch.load(io.BytesIO(data))["state_dict"], weights(unbroken), 1e-5)


def test_a_sharded_folder_through_a_url(store):
    url, _ = store

    def main(_):
        settings = {"tp_plan": PLAN, "save_distributed_checkpoint": True}
        fit(Net(), settings, save=f"{url}/a.ckpt", max_epochs=1)
        fit(Net(seed=1), settings, f"{url}/a.ckpt", save=f"{url}/a.ckpt", max_epochs=2)
        load_checkpoint(f"{url}/a.ckpt", model := sharded_net())
        return weights(model)

    fit(unbroken := Net(), max_epochs=2)
    assert_same(run(2, main)[1], weights(unbroken), 1e-5)
    assert not local_files()


def test_last_finds_a_sharded_folder_through_a_url(store):
    url, _ = store

    def main(_):
        for steps in (1, 2):
            keep = ModelCheckpoint(f"{url}/run", save_last=True, save_top_k=0, every_n_train_steps=1)
            fit(model := Net(), {"save_distributed_checkpoint": True}, "last", max_steps=steps, callbacks=[keep])
            assert len(model.losses) == 1

    run(1, main)


def test_an_upload_in_many_parts_and_bad_remote_files(store):
    url, contents = store
    model = nn.Linear(2500, 2500)

    def main(rank):
        save_checkpoint(f"{url}/a.pt", model)
        load_checkpoint(f"{url}/a.pt", other := nn.Linear(2500, 2500), read_from="all")
        assert_same(weights(other), weights(model))
        if rank == 0:
            with fsspec.open(f"{url}/code.pt", "wb") as file:
                torch.save({"model": weights(model), "where": Path("x")}, file)
        assert "weights_only=False" in failure(load_checkpoint, f"{url}/code.pt", other)
        assert "does not exist" in failure(load_checkpoint, f"{url}/absent.pt", other)

    run(2, main)
    assert_same(torch.load(io.BytesIO(contents()["a.pt"]))["state_dict"], weights(model))


def test_remote_reads_are_few_large_parallel_and_in_file_order(shelf):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(1000)))

    os.mkdir(f"{Shelf.root}/box")
    torch.save(state := build().state_dict(), f"{Shelf.root}/box/a.pt")

    def main(_):
        model = build()
        growth = peak_growth(lambda: load_checkpoint("shelf://box/a.pt", model, buffer_bytes=100 * 2**20))
        assert_same(model.state_dict(), state)
        return growth, Shelf.reads

    (growth, reads), (_, others) = run(2, main)
    size = os.path.getsize(f"{Shelf.root}/box/a.pt")
    assert not others and len(reads) < 80 and sum(end - start for _, _, start, end, _ in reads) < 1.01 * size
    large = sorted(read for read in reads if read[3] - read[2] > 2**20)
    assert max(sum(other[0] <= read[0] < other[1] for other in large) for read in large) > 1
    in_file = sorted(large, key=lambda read: read[2])
    assert all(abs(in_file.index(read) - place) < 8 for place, read in enumerate(large))
    assert growth < 100 + 64 < size / 2**20 and not local_files()
