"""A folder on some kind of storage, to which numbered checkpoints are saved while faults strike."""

import errno
import itertools
import logging
import os
import re
import shutil
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from lightning_tp_ckpt import CheckpointError, TensorParallelStrategy, load_checkpoint, save_checkpoint
from lightning_tp_ckpt._storage import commit
from lightning_tp_ckpt._trainer.checkpoint_search import finding_checkpoints
from support.faults import FAULTS, Bucket, killed

NAMES = {"torch": "last.ckpt", "safetensors": "a.safetensors", "huggingface": "export", "sharded": "last.ckpt"}


class Numbered(L.LightningModule):
    """Every value in its checkpoint is its number, so a mixture of two saves shows."""

    def __init__(self, number=0, size=3):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.full((size,), float(number))) for _ in range(2))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epoch"] = int(self.a[0])


def may_hold(error, old, new):
    """The checkpoints that a name may hold, if the error's last words are true."""
    return [new] if not error or "is saved" in error else [old] if "unchanged" in error else [old, new]


def not_supported(*_):
    raise OSError(errno.ENOTSUP, "not supported")


class Site:
    """A folder on one kind of storage. Make it in a forked process."""

    size = 3
    options = {}  # noqa: RUF012

    def __init__(self, storage, folder="run[1]", root="site"):
        logging.disable(logging.WARNING)
        self.storage, self.root = storage, Path(root).absolute()
        self.root.mkdir(exist_ok=True)
        self.url = f"bucket://{folder}" if storage.endswith("store") else f"{self.root}/{folder}"
        Bucket.root, Bucket.copies_later = str(self.root), storage == "slow store"
        if not storage.endswith("store"):
            FAULTS.watch_disk(str(self.root))
        if storage == "no links":
            os.link = os.symlink = not_supported
        if storage == "no exchange":
            commit._exchange = lambda *_: False
        settings = {"accelerator": "cpu", "devices": 1, "logger": False, "default_root_dir": self.url}
        strategy = TensorParallelStrategy(save_distributed_checkpoint=True)
        self.trainer = L.Trainer(strategy=strategy, callbacks=[ModelCheckpoint(self.url)], **settings)

    def model(self, number):
        return Numbered(number, self.size)

    def save(self, format, name, number):
        if format == "sharded":
            self.trainer.strategy.connect(self.model(number))
            self.trainer.save_checkpoint(f"{self.url}/{name}")
        else:
            save_checkpoint(f"{self.url}/{name}", self.model(number), format=format, epoch=number, **self.options)

    def load(self, name):
        report = load_checkpoint(f"{self.url}/{name}", model := Numbered(0, self.size))
        (number,) = torch.cat([model.a, model.b]).unique().tolist()
        assert not name.endswith(".ckpt") or report.epoch == number
        return number

    def find(self, word):
        with finding_checkpoints(self.trainer):
            return self.trainer._checkpoint_connector._parse_ckpt_path(TrainerFn.FITTING, word, True, True)

    def files(self):
        return sorted(str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file())

    def sizes(self):
        return {path: (status.st_ino, status.st_size) for path in self.root.rglob("*") for status in [path.lstat()]}

    def keep(self, states):
        """Copies the files aside, unless `states` has the same ones but for their random tags."""
        key = tuple(sorted(re.sub("[0-9a-f]{8}", "", name) for name in self.files()))
        if key not in states:
            states[key] = shutil.copytree(self.root, f"{self.root}-kept/{id(states)}.{len(states)}", symlinks=True)

    def restore(self, state):
        shutil.rmtree(self.root)
        shutil.copytree(state, self.root, symlinks=True)

    def strike(self, kind, count, save):
        """Returns whether the fault came before the save ended, and the error if there was one."""

        def attempt():
            with FAULTS.at(kind, count):
                save()

        if kind == "kill":
            return killed(attempt), "killed"
        try:
            attempt()
        except CheckpointError as error:
            return True, str(error)
        return FAULTS.struck, None

    def moments(self, kind, state, save):
        """The operations to strike. A kill leaves the same files at all those between two changes, so one will do."""
        if kind != "kill":
            return itertools.count()
        self.restore(state)
        seen = []
        with FAULTS.at(None, 0, listener=lambda: seen.append(self.sizes())):
            save()
        changed = [count for count, sizes in enumerate(seen) if not count or sizes != seen[count - 1]]
        return itertools.chain(changed, itertools.count(len(seen)))

    def sweep(self, format, name, number, kinds, states):
        """From each state, a fault of each kind at each operation of one save. Returns the states that result."""
        results = {}
        for state in states.values():
            self.restore(state)
            old = self.load(name)
            for kind in kinds:
                for count in self.moments(kind, state, lambda: self.save(format, name, number)):
                    self.restore(state)
                    struck, error = self.strike(kind, count, lambda: self.save(format, name, number))
                    allowed = may_hold(error if struck else None, old, number)
                    assert self.load(name) in allowed, (kind, count, error, self.files())
                    assert name != "last.ckpt" or self.find("last") == f"{self.url}/{name}", (kind, count)
                    self.keep(results)
                    if not struck:
                        assert count > 2
                        break
        return results

    def check_next_save(self, format, name, states):
        for state in states.values():
            self.restore(state)
            self.save(format, name, 9)
            assert (self.load(name), [file for file in self.files() if ".tmp" in file]) == (9, []), self.files()
