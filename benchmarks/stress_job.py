"""One rank of the small training job that stress.py kills, signals and restarts. torchrun runs this file."""

import faulthandler
import itertools
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_tp_ckpt import LocalCheckpoint, TensorParallelStrategy
from lightning_tp_ckpt._storage import commit
from lightning_tp_ckpt._storage.outputs import DiskOutput

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.faults import Bucket, before_disk_operations

EPOCHS, BATCHES = 4, 4
FORMATS = {"one file": {}, "async_save": {"async_save": True}, "sharded folder": {"save_distributed_checkpoint": True}}
FORMATS["async sharded folder"] = FORMATS["async_save"] | FORMATS["sharded folder"]
STORAGES = ("local", "no rename-exchange", "object store")
IO_RANKS = {"rank 0": {}, "striped": {"read_from": "striped", "write_from": "striped"}}
WORKERS = {
    "none": {},
    "new each epoch": {"num_workers": 2},
    "persistent": {"num_workers": 1, "persistent_workers": True},
}


@dataclass(frozen=True)
class Job:
    format: str
    storage: str
    io_ranks: str
    replicas: int
    degree: int
    workers: str
    launcher: str
    has_local: bool = False
    """Whether it saves a local checkpoint at every step, between durable ones that are then half as frequent."""

    @property
    def hosts(self) -> int:
        return self.world if self.has_local and self.launcher == "SLURM" else 1

    @property
    def save_every(self) -> int:
        return 4 if self.has_local else 2

    @property
    def world(self) -> int:
        return self.replicas * self.degree


@dataclass(frozen=True)
class Strike:
    """Rank `sender` sends `signal` after so much of its CPU time, or at its n-th storage operation.

    It goes to the process groups of `victims`, and so to their workers too. Without victims it goes to torchrun.
    """

    signal: signal.Signals
    victims: tuple[int, ...]
    sender: int
    cpu_seconds: float | None
    operation: int | None


class Model(L.LightningModule):
    """Dropout, shuffling, a validation, an epoch hook and a plateau scheduler: any of them shows a wrong resume."""

    def __init__(self, seed: int, replicas: int, workers: str) -> None:
        super().__init__()
        self.workers = WORKERS[workers]
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(0.2), nn.Linear(4, 4, bias=False))
        self.rows = torch.randn(2 * BATCHES * replicas, 4, generator=torch.Generator().manual_seed(1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.net(batch) - batch).square().mean()

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("loss", self.training_step(batch) + self.current_epoch % 2, sync_dist=True)

    def on_train_epoch_end(self) -> None:
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, foreach=True)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.rows, 2, shuffle=True, **self.workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.rows, BATCHES, **self.workers)


def disk_of(folder: Path, host: int) -> Path:
    """Its name begins with that of the durable storage, so that strikes count the operations on both."""
    return folder / f"storage-of-host{host}"


def note(folder: Path, name: str, value: object) -> None:
    """Tells stress.py, in one step, since the process may die at any moment."""
    (part := folder / f"{name}.{os.getpid()}.part").write_text(str(value))
    part.rename(folder / name)


class Striking(Checkpoint):
    """Delivers the strike, and notes where the run began and which save is surely complete."""

    def __init__(self, job: Job, strike: Strike | None, storage: Path, notes: Path) -> None:
        self._job, self._strike, self._storage, self._notes = job, strike, storage, notes
        self._armed, self._operations, self._previous_save = False, itertools.count(1), None

    def setup(self, trainer: L.Trainer, *_: object, **__: object) -> None:
        if self._strike is None or trainer.global_rank != self._strike.sender:
            return
        self._armed = True
        if self._strike.cpu_seconds is not None:
            signal.signal(signal.SIGPROF, self._deliver)
            signal.setitimer(signal.ITIMER_PROF, self._strike.cpu_seconds)
        else:
            before_disk_operations(str(self._storage), self._count)

    def _count(self, event: str) -> None:
        if event != "os.listdir" and next(self._operations) == self._strike.operation:
            self._deliver()

    def _deliver(self, *_: object) -> None:
        if self._armed:
            self._armed = False
            note(self._notes, "struck", 1)
            for rank in sorted(self._strike.victims, key=lambda rank: rank == self._strike.sender):
                os.killpg(int((self._notes / f"pid{rank}").read_text()), self._strike.signal)
            if not self._strike.victims:
                os.kill(os.getppid(), self._strike.signal)

    def on_train_start(self, trainer: L.Trainer, _: Model) -> None:
        self._began = trainer.global_step
        if trainer.is_global_zero:
            note(self._notes, "began", trainer.global_step)

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        if trainer.is_global_zero and self._job.has_local and trainer.global_step - 2 > self._began:
            note(self._notes, "saved locally", trainer.global_step - 2)  # the last step's save has waited for it
        if trainer.is_global_zero and trainer.global_step % self._job.save_every == 0:
            # A background write is complete once the next save has returned.
            complete = self._previous_save if "async" in self._job.format else trainer.global_step
            self._previous_save = trainer.global_step
            if complete is not None:
                note(self._notes, "saved", complete)

    def on_fit_end(self, *_: object) -> None:
        self._armed = False


def main(rank: int, job: Job, strike: Strike | None, resume: str | None, folder: Path, notes: Path) -> None:
    """Runs one rank, which leads a process group, and notes how it ended."""
    note(notes, f"pid{rank}", os.getpid())
    faulthandler.register(signal.SIGUSR2, os.open(notes / f"stacks{rank}", os.O_WRONLY | os.O_CREAT))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", STRESS_NOTES=str(notes))
    try:
        if job.launcher == "SLURM":
            join_slurm_job(rank, job.world, job.world // job.hosts, folder, notes)
        end = train(job, strike, resume, folder, notes)
        note(notes, f"cpu{rank}", time.process_time())
    except BaseException:
        end = f"error on rank {rank}: {traceback.format_exc()}"
    note(notes, f"end{rank}", end)


def join_slurm_job(rank: int, world: int, per_host: int, folder: Path, notes: Path) -> None:
    slurm = {"NTASKS": world, "NTASKS_PER_NODE": per_host, "PROCID": rank}
    slurm["NODEID"], slurm["LOCALID"] = divmod(rank, per_host)
    os.environ.update({f"SLURM_{key}": str(value) for key, value in (slurm | {"JOB_ID": 1, "JOB_NAME": "a"}).items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", PATH=f"{folder}:{os.environ['PATH']}")
    rank_zero_only.rank = rank
    store = dist.FileStore(str(notes / "store"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(minutes=10))


def train(job: Job, strike: Strike | None, resume: str | None, folder: Path, notes: Path) -> str:
    """Returns this rank's weights, or the step at which SIGTERM stopped it."""
    storage = folder / "storage"
    Bucket.root = str(storage)
    root = "bucket://run" if job.storage == "object store" else str(storage)
    if job.storage == "no rename-exchange":
        commit._exchange = lambda *_: False
    DiskOutput.stripe_bytes = 1024  # so that every rank has a part of a file this small
    plan, settings = {"net.0": "colwise", "net.2": "rowwise"}, FORMATS[job.format] | IO_RANKS[job.io_ranks]
    strategy = TensorParallelStrategy(tensor_parallel_size=job.degree, tp_plan=plan, **settings)
    saving = ModelCheckpoint(
        root, every_n_train_steps=job.save_every, save_top_k=0, save_last=True, save_on_exception=True,
        enable_version_counter=False,
    )  # fmt: skip
    callbacks = [saving, Striking(job, strike, storage, notes)]
    if job.has_local:
        host = int(os.environ["SLURM_NODEID"]) if job.hosts > 1 else 0
        callbacks.append(LocalCheckpoint(disk_of(folder, host), every_n_train_steps=1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=job.world // job.hosts, num_nodes=job.hosts, strategy=strategy, max_epochs=EPOCHS,
        default_root_dir=root, callbacks=callbacks, num_sanity_val_steps=0, **quiet,
    )  # fmt: skip
    model = Model(0, job.replicas, job.workers)
    try:
        trainer.fit(model, ckpt_path=resume)
    except SIGTERMException:
        return f"stopped {trainer.global_step}"
    shares = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return f"weights {[share.tolist() for share in shares]}"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # torchrun may pass it on just after `fit` has returned
    main(int(os.environ["RANK"]), *pickle.loads(bytes.fromhex(sys.argv[1])))
