"""No sequence of kills or storage faults loses the last good checkpoint."""

import functools
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import fsspec
import peft
import pytest
import s3fs
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from support.faults import FAULTS
from support.models.plain import SelfSharding, fit, world_mesh
from support.ranks import DIED, alone, run
from support.sites import NAMES, Numbered, Site, may_hold
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import BertConfig, BertModel

from lightning_tp_ckpt import CheckpointError, load_checkpoint, save_checkpoint

STORAGES = ["disk", "no exchange", "store", pytest.param("slow store", marks=pytest.mark.slow)]


class StripedSite(Site):
    """Two ranks write each checkpoint, of three stripes, and the faults strike the rank `victim`."""

    size = 300_000
    options = {"write_from": "striped"}  # noqa: RUF012

    def __init__(self, storage, victim):
        super().__init__(storage)
        self.victim = victim

    def model(self, number):
        model = super().model(number)
        model.b = torch.nn.Parameter(distribute_tensor(model.b.data, world_mesh(), [Shard(0)], src_data_rank=None))
        return model

    def save(self, *arguments):
        save = functools.partial(super().save, *arguments)
        save() if dist.is_initialized() else run(2, lambda _: save())

    def moments(self, *_):
        return itertools.count()

    def strike(self, kind, count, save):
        """Every rank that lives must come back, and with the same words."""

        def attempt(rank):
            with FAULTS.at(kind if rank == self.victim else None, count):
                try:
                    save()
                except CheckpointError as error:
                    return True, str(error)
                return FAULTS.struck, None

        ends = run(2, attempt, may_die=[self.victim] if kind == "kill" else [])
        (error,) = {end[1] for end in ends if end != DIED}
        return ends[self.victim] == DIED or ends[self.victim][0], error


class ExportSite(Site):
    """Exports a transformers model whose config holds its number too."""

    def model(self, number):
        model = BertModel(
            BertConfig(vocab_size=3, hidden_size=2, num_hidden_layers=0, num_attention_heads=1, number=number)
        )
        for parameter in model.parameters():
            parameter.data.fill_(number)
        return model

    def save(self, format, name, number):
        save_checkpoint(f"{self.url}/{name}", self.model(number), format=format)

    def load(self, name):
        load_checkpoint(f"{self.url}/{name}", ours := self.model(0))
        theirs = BertModel.from_pretrained(f"{self.url}/{name}")
        (number,) = {theirs.config.number} | {p.mean().item() for p in [*ours.parameters(), *theirs.parameters()]}
        return number


class AdapterSite(Site):
    """Saves an adapter whose weights, `lora_alpha` and one asset all hold its number."""

    def base(self):
        return torch.nn.Sequential(torch.nn.Linear(2, 2))

    def model(self, number):
        model = peft.get_peft_model(self.base(), peft.LoraConfig(r=1, lora_alpha=number, target_modules=["0"]))
        for parameter in model.parameters():
            parameter.data.fill_(number)
        return model

    def save(self, format, name, number):
        os.makedirs(assets := f"assets{number}", exist_ok=True)
        Path(assets, "tokenizer.json").write_text(str(number))
        save_checkpoint(f"{self.url}/{name}", self.model(number), format="peft", assets=assets)

    def load(self, name):
        for number in (1, 2, 3, 9):
            for parameter in (model := self.model(number)).parameters():
                parameter.data.zero_()
            try:
                load_checkpoint(f"{self.url}/{name}", model)
                break
            except CheckpointError as error:
                assert "lora_alpha" in str(error)
        assert {p.mean().item() for p in model.parameters() if p.requires_grad} == {number}
        filesystem, folder = fsspec.url_to_fs(f"{self.url}/{name}")
        if self.storage == "disk" or self.has_config(filesystem, folder):
            shutil.rmtree("copy", ignore_errors=True)
            os.mkdir("copy")
            for file in ("adapter_config.json", "adapter_model.safetensors", "tokenizer.json"):
                Path("copy", file).write_bytes(filesystem.cat_file(f"{folder}/{file}"))
            theirs = peft.PeftModel.from_pretrained(self.base(), "copy", is_trainable=True)
            found = {p.mean().item() for p in theirs.parameters() if p.requires_grad}
            found |= {theirs.peft_config["default"].lora_alpha, json.loads(Path("copy/tokenizer.json").read_text())}
            assert found == {number}
        return number

    def has_config(self, filesystem, folder):
        return any(
            each["name"].endswith("/adapter_config.json") and each["size"] for each in filesystem.ls(folder, True)
        )


def faults_twice(site, formats, first_kinds, second_kinds, only_worst=False):
    name, start = NAMES[formats[0]], {}
    site.save(formats[0], name, 1)
    site.keep(start)
    states = site.sweep(formats[-1], name, 2, first_kinds, start)
    site.check_next_save(formats[-1], name, states)
    if only_worst:  # those in which the backup is the only whole copy
        whole = re.compile(r"(/|%2F)last.ckpt(/|%2F).metadata")
        states = dict([(key, state) for key, state in states.items() if not any(map(whole.search, key))][-1:])
        assert bool(states) == (site.storage != "disk")
    site.check_next_save(formats[0], name, site.sweep(formats[0], name, 3, second_kinds, states))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_fault_at_each_step_of_a_sharded_save_and_a_kill_in_the_next(storage):
    alone(lambda: faults_twice(Site(storage), ["sharded"], ["outage"], ["kill"], only_worst=True), deadline=400)


@pytest.mark.parametrize(
    ("storage", "format"), [("slow store", "torch"), ("store", "huggingface"), ("disk", "huggingface")]
)
def test_a_fault_at_each_step_of_a_save(storage, format):
    alone(lambda: faults_twice(Site(storage), [format], ["late"], []), deadline=400)


@pytest.mark.parametrize("storage", ["no exchange", pytest.param("store", marks=pytest.mark.slow)])
@pytest.mark.parametrize("formats", ["torch sharded", "sharded torch"])
def test_a_fault_while_a_file_and_a_folder_replace_each_other(storage, formats):
    alone(lambda: faults_twice(Site(storage), formats.split(), ["fail", "outage"], []), deadline=400)


@pytest.mark.parametrize(
    ("first", "second"), [("kill", ""), pytest.param("kill fail outage", "kill", marks=pytest.mark.slow)]
)
def test_an_exports_config_and_weights_change_in_one_step(first, second):
    def main():
        site, start = ExportSite("disk"), {}
        site.model(1).save_pretrained(folder := f"{site.url}/export")
        site.keep(start)
        states = site.sweep("huggingface", "export", 2, first.split(), start)
        for state in (site.sweep("huggingface", "export", 3, second.split(), states) or states).values():
            site.restore(state)
            site.save("huggingface", "export", 9)
            assert site.load("export") == 9 and len(os.listdir(folder)) == 3
            assert "transformers_weights" not in Path(folder, "config.json").read_text()
            site.restore(state)
            save_checkpoint(folder, Numbered(7))  # without a config of its own
            assert Site.load(site, "export") == 7

    alone(main, deadline=550)


@pytest.mark.parametrize(
    ("storage", "first", "second"),
    [
        ("disk", "kill", ""),
        ("slow store", "kill", ""),
        *(
            pytest.param(storage, "kill fail outage", "kill", marks=pytest.mark.slow)
            for storage in ("disk", "no links", "store", "slow store")
        ),
    ],
)
def test_an_adapters_config_weights_and_assets_change_in_one_step(storage, first, second):
    alone(lambda: faults_twice(AdapterSite(storage), ["huggingface"], first.split(), second.split()), deadline=550)


@pytest.mark.parametrize(("victim", "kinds"), [pytest.param(0, "kill", marks=pytest.mark.slow), (1, "kill fail")])
def test_a_fault_at_each_step_of_either_writer_of_a_striped_save(victim, kinds):
    alone(lambda: faults_twice(StripedSite("disk", victim), ["torch"], kinds.split(), []), deadline=400)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("format", NAMES)
def test_any_fault_at_each_step_of_either_writer_in_each_format(format, victim):
    alone(lambda: faults_twice(StripedSite("disk", victim), [format], ["kill", "fail", "outage"], []), deadline=550)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_any_fault_at_each_request_of_either_writer_of_a_striped_upload(s3, victim):
    url, _ = s3
    request = s3fs.S3FileSystem.call_s3

    def counted(*arguments, **options):
        with FAULTS.operation():
            return request(*arguments, **options)

    def main():
        s3fs.S3FileSystem.call_s3 = counted
        site, numbers = StripedSite("s3", victim), itertools.count(1)
        site.url, site.size = url, 1_500_000  # three parts
        site.save("torch", "last.ckpt", old := 0)
        for kind in ("kill", "fail", "late"):
            for count in itertools.count():
                save = functools.partial(site.save, "torch", "last.ckpt", new := next(numbers))
                struck, error = site.strike(kind, count, save)
                allowed, old = may_hold(error, old, new), alone(lambda: site.load("last.ckpt"))
                assert old in allowed, (kind, count, error)
                if not struck:
                    assert count > 1
                    break
        if victim == 0:  # the only one that can abort an upload
            s3fs.S3FileSystem().clear_multipart_uploads(url.removeprefix("s3://"))

    alone(main, deadline=550)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("formats", [*NAMES, "torch sharded", "sharded torch"])
def test_two_faults_at_any_two_steps(storage, formats):
    kinds = ["kill", "fail", "outage", "late"][: 4 if "store" in storage else 3]
    alone(lambda: faults_twice(Site(storage), formats.split(), kinds, ["kill", "fail"]), deadline=3500)


@pytest.mark.parametrize("storage", ["disk", "store"])
def test_an_interrupted_requeue_save_leaves_slurms_numbering_alone(storage):
    def main():
        site, start = Site(storage), {}
        site.save("sharded", "hpc_ckpt_1.ckpt", 1)
        site.keep(start)
        for count in itertools.count():
            site.restore(*start.values())
            struck, _ = site.strike("outage", count, lambda: site.save("sharded", "hpc_ckpt_2.ckpt", 2))
            name = os.path.basename(site.find("hpc"))
            assert name == f"hpc_ckpt_{site.load(name):.0f}.ckpt"
            assert re.search(r"/hpc_ckpt_[23].ckpt", site.trainer._checkpoint_connector.hpc_save_path(site.url))
            if not struck:
                return name

    assert alone(main, deadline=400) == "hpc_ckpt_2.ckpt"


def test_the_backup_that_the_first_release_left_after_a_kill_is_loaded_and_kept():
    def main():
        site, start = Site("no exchange"), {}
        site.save("sharded", "last.ckpt", 1)
        shutil.copytree(f"{site.url}/last.ckpt", f"{site.url}/.last.ckpt.0123abcd.tmp.old")
        os.remove(f"{site.url}/last.ckpt/__0_0.distcp")  # it removed a folder in a store in any order
        site.keep(start)
        shutil.rmtree(f"{site.url}/last.ckpt")
        site.keep(start)
        site.check_next_save("sharded", "last.ckpt", site.sweep("sharded", "last.ckpt", 2, ["fail"], start))

    alone(main, deadline=400)


@pytest.mark.parametrize(("name", "size"), [(".metadata", 200), (".metadata", 0), ("__0_0.distcp", 0), ("meta.pt", 0)])
def test_a_backup_stands_in_for_a_folder_whose_copy_was_cut_short(name, size):
    def main():
        site = Site("disk")
        site.save("sharded", "old.ckpt", 1)
        site.save("sharded", "last.ckpt", 2)
        os.rename(f"{site.url}/old.ckpt", f"{site.url}/.last.ckpt.0123abcd.tmp.old")
        assert site.load("last.ckpt") == 2
        os.truncate(f"{site.url}/last.ckpt/{name}", size)
        assert site.load("last.ckpt") == 1

    alone(main)


def test_wildcards_in_a_name_are_ordinary_characters():
    def main():
        site = Site("store")
        site.url = "memory://run[1]"
        names = {
            "loss[val]=1.ckpt": "torch",
            "loss*.ckpt": "sharded",
            "export?": "huggingface",
            "lossv=1.ckpt": "torch",
        }
        for turn in (0, 10):
            for number, (name, format) in enumerate(names.items()):
                site.save(format, name, turn + number)
        site.trainer.strategy.remove_checkpoint(f"{site.url}/loss*.ckpt")
        del names["loss*.ckpt"]
        assert sorted(map(os.path.basename, fsspec.filesystem("memory").ls("run[1]", detail=False))) == sorted(names)
        return [site.load(name) for name in names]

    assert alone(main) == [10, 12, 13]


def test_a_linked_last_checkpoint_never_dangles():
    def main(_):
        seen = []

        def audit(event, _):
            if event in ("os.remove", "os.rename", "os.symlink"):
                seen.append(os.path.exists("run/last.ckpt"))

        sys.addaudithook(audit)
        keep = ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_last="link")
        fit(SelfSharding(), callbacks=[keep], max_steps=3)
        return seen

    (seen,) = run(1, main)
    assert seen == sorted(seen) and seen.count(True) > 5
    assert sorted(os.listdir("run")) == ["last.ckpt", "step=3.ckpt"] and os.readlink("run/last.ckpt") == "step=3.ckpt"
