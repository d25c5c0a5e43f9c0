"""A save deletes only what it wrote: not the user's files, and not those of another job that saves to the same name."""

import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import boto3
import pytest
import s3fs
from safetensors.torch import save_file
from support.faults import FAULTS, Bucket, killed
from support.ranks import alone, run
from support.sites import NAMES, Numbered, Site

from lightning_tp_ckpt import CheckpointError
from lightning_tp_ckpt._storage import filesystems, temporaries


def tree(root):
    return {str(path): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.mark.parametrize("storage", ["disk", "store"])
def test_a_folder_with_other_files_is_neither_replaced_nor_removed(storage):
    def main():
        site = Site(storage)
        filesystem, folder = filesystems.resolve(site.url)
        cases = [
            (False, [".metadata", "epoch=1.ckpt"]),
            (False, [".metadata/workspace", "meta.pt"]),
            (False, [".metadata"]),
            (False, ["meta.pt"]),
            (True, ["best.ckpt"]),
            (True, ["older/meta.pt"]),
            (True, ["__7_0.distcp"]),
        ]
        for number, (is_checkpoint, others) in enumerate(cases):
            if is_checkpoint:
                site.save("sharded", number, 1)
            for name in others:
                filesystems.write_small(filesystem, f"{folder}/{number}/{name}", b"precious")
            before = tree(site.root)
            for format in ("sharded", "torch", "safetensors"):
                with pytest.raises(CheckpointError, match=f"not a checkpoint.*{others[0].partition('/')[0]}"):
                    site.save(format, number, 2)
            assert tree(site.root) == before
            site.trainer.strategy.remove_checkpoint(f"{site.url}/{number}")
            assert tree(site.root) == {name: data for name, data in before.items() if data == b"precious"}

    alone(main)


def test_a_file_that_arrives_during_the_save_is_not_deleted():
    def main():
        site = Site("disk")
        site.save("sharded", "last.ckpt", 1)

        def add_notes():
            if len(os.listdir(folder)) > 1 and not os.path.exists(notes):  # neither call counts as an operation
                os.mknod(notes)

        notes, folder = f"{site.url}/last.ckpt/notes.txt", os.open(site.url, os.O_RDONLY)
        with FAULTS.at(None, 0, add_notes), pytest.raises(CheckpointError, match=r"(?s)notes\.txt.*unchanged"):
            site.save("sharded", "last.ckpt", 2)
        assert site.load("last.ckpt") == 1 and os.path.exists(notes)

    alone(main)


def test_an_export_removes_only_the_shards_that_the_earlier_index_names():
    def main():
        site = Site("disk")
        os.makedirs(folder := Path(site.url, "export"))
        others = ["model-00001-of-00001.safetensors", "model-0123abcd-00002-of-00007.safetensors", "../b.safetensors"]
        for name in [*others, "part.safetensors"]:
            save_file(Numbered(1).state_dict(), folder / name)
        index = {"weight_map": {"a": "part.safetensors", "b": "../b.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        before = {name: (folder / name).read_bytes() for name in others}
        for number in (2, 3):
            site.save("huggingface", "export", number)
            assert site.load("export") == number and len(os.listdir(folder)) == 4
        assert {name: (folder / name).read_bytes() for name in others} == before

    alone(main)


def test_a_copy_that_shows_the_old_file_until_it_finishes_is_waited_for():
    def main():
        site, copy = Site("store"), Bucket.cp_file
        site.save("torch", "last.ckpt", 1)
        Bucket.cp_file = lambda *arguments: threading.Timer(0.2, copy, arguments).start()
        site.save("torch", "last.ckpt", 2)
        assert site.load("last.ckpt") == 2 and len(site.files()) == 1
        Bucket.cp_file = lambda *arguments: None
        site.options = {"io_timeout": 1}
        with pytest.raises(CheckpointError, match="no progress"):
            site.save("torch", "last.ckpt", 3)
        assert site.load("last.ckpt") == 2

    alone(main)


def overlap(storage, formats, step, url=None):
    """Holds one job at every `step`th storage operation of its save, while another saves to the same name."""
    root, (ours, theirs) = os.path.abspath("site"), multiprocessing.Pipe()

    def main(job):
        site = Site(storage, root=root)
        site.url = url or site.url
        if job == 1:
            sleep = time.sleep
            temporaries.time.sleep = lambda seconds: (seconds >= 0.05 and theirs.send("waits"), sleep(seconds / 10))
            while (format := theirs.recv()) is not None:
                site.save(format, NAMES[format], 3)
                theirs.send("saved")
            return
        request = s3fs.S3FileSystem._call_s3

        async def counted(*arguments, **options):
            with FAULTS.operation():
                return await request(*arguments, **options)

        s3fs.S3FileSystem._call_s3 = counted
        for format in formats:
            site.save(format, NAMES[format], 1)
            for moment in itertools.count(0, step):
                counter, answers = itertools.count(), []

                def hold(counter=counter, answers=answers, moment=moment, format=format):
                    if next(counter) == moment:
                        ours.send(format)
                        answers.append(ours.recv())

                with FAULTS.at(None, 0, hold):
                    site.save(format, NAMES[format], 2)
                if not answers:
                    assert moment
                    break
                while answers[-1] != "saved":
                    answers.append(ours.recv())
                assert site.load(NAMES[format]) in (2, 3), (format, moment)
                files = filesystems.resolve(site.url)[0].find(filesystems.resolve(site.url)[1])
                assert not [file for file in files if ".tmp" in file], (format, moment)
                assert len([file for file in files if "/export/" in file]) in (0, 2), (format, moment)
        ours.send(None)

    run(2, main, backend=None, deadline=550)


@pytest.mark.parametrize("step", [11, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("storage", ["disk", "no exchange", "slow store"])
def test_two_jobs_save_to_one_name(storage, step):
    overlap(storage, NAMES, step if storage != "slow store" else step * 2 - 1)


@pytest.mark.parametrize("step", [41, pytest.param(3, marks=pytest.mark.slow)])
def test_two_jobs_save_to_one_name_on_s3(s3, step):
    overlap("s3", ["sharded", "huggingface", "torch"], step, s3[0])


def test_a_later_save_aborts_the_uploads_of_a_killed_one(s3, s3_endpoint):
    url, contents = s3
    bucket = boto3.Session().resource("s3", endpoint_url=s3_endpoint).Bucket(url.removeprefix("s3://"))
    foreign = bucket.Object("last.ckpt").initiate_multipart_upload()

    def save(format, name, dies):
        request = s3fs.S3FileSystem.call_s3

        def call(filesystem, method, *arguments, **options):
            if dies and method == "complete_multipart_upload":
                os.kill(os.getpid(), signal.SIGKILL)
            return request(filesystem, method, *arguments, **options)

        s3fs.S3FileSystem.call_s3 = call
        site = Site("s3")
        site.url = url
        site.save(format, name, 1)

    for format, name, next_name in (("torch", "a", "b"), ("sharded", "c", "d"), ("huggingface", "e", "e")):
        assert killed(lambda: save(format, name, True))  # noqa: B023
        assert len(list(bucket.multipart_uploads.all())) > 1
        assert not killed(lambda: save(format, next_name, False))  # noqa: B023
        assert [upload.id for upload in bucket.multipart_uploads.all()] == [foreign.id]
        assert not [name for name in contents() if ".tmp" in name]
    foreign.abort()


def test_another_hosts_leftovers_go_once_they_are_idle():
    def main():
        site = Site("disk")
        site.save("torch", "last.ckpt", 1)
        tag = "0123abcd" * 3
        theirs = [f".step=1.ckpt.{tag}.tmp", f".step=2.ckpt.{tag}.tmp/meta.pt", ".last.ckpt.0123abcd.tmp"]
        for name in [*theirs, ".notes.0123abcd.tmp"]:
            Path(site.url, name).parent.mkdir(exist_ok=True)
            Path(site.url, name).touch()
        site.save("torch", "last.ckpt", 2)
        assert len(site.files()) == 5
        for path in site.root.rglob("*"):
            os.utime(path, (time.time() - 7200,) * 2)
        site.save("torch", "last.ckpt", 3)
        assert sorted(os.listdir(site.url)) == [".notes.0123abcd.tmp", "last.ckpt"]

    alone(main)


def test_the_turn_of_a_suspended_job_is_kept_and_that_of_a_silent_host_is_not():
    def main():
        site = Site("store")
        temporaries._LOCK_SECONDS = 0.5
        filesystem, folder = filesystems.resolve(site.url)
        filesystem.pipe_file(f"{folder}/.last.ckpt.{'0123abcd' * 3}.tmp.lock", b"12345678")
        site.save("sharded", "last.ckpt", 1)
        stopped = threading.Event()

        def stop_halfway():
            if not stopped.is_set() and not any("2Flast.ckpt%2F.metadata" in name for name in site.files()):
                stopped.set()
                signal.raise_signal(signal.SIGSTOP)  # after `os.kill`, this thread might run on for a while

        if not (pid := os.fork()):
            try:
                with FAULTS.at(None, 0, stop_halfway):
                    site.save("sharded", "last.ckpt", 2)
            finally:
                os._exit(0)
        os.waitpid(pid, os.WUNTRACED)
        try:
            with pytest.raises(CheckpointError, match=r"suspended in a save.*unchanged"):
                site.save("sharded", "last.ckpt", 3)
            assert site.load("last.ckpt") == 1
        finally:
            os.kill(pid, signal.SIGCONT)
        os.waitpid(pid, 0)
        assert site.load("last.ckpt") == 2 and len(site.files()) == 3

    alone(main)
