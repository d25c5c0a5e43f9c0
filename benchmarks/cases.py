"""The benchmark's cases. Each yields tables: a title, the size of the file, and a sample for each contender."""

import itertools
import os
import shutil
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import lightning as L
import llama
import loaders
import torch
import torch.distributed as dist
from harness import Meter, Sample, evict, in_turns, launch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from llama import Llama, Size
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import TensorParallelStrategy, iter_weights, load_checkpoint

OURS, STOCK = "lightning_tp_ckpt", "stock ModelParallelStrategy"
STOCK_FOLDER = "stock, with its sharded folder"

Table = tuple[str, int, dict[str, Sample]]


@dataclass
class Settings:
    folder: str
    repeats: int
    device: str
    tiny: bool
    degrees: tuple[int, ...] = (2, 4)
    """The tensor-parallel sizes. A case that runs at one size takes the first."""

    def size(self, size: Size) -> Size:
        return Size(min(size.layers, 2), 128, 256, 256) if self.tiny else size

    def write(self, name: str, make: Callable[[], object], save: Callable[..., None] = torch.save) -> str:
        """In a process of its own, so that the ranks do not inherit the memory."""
        os.makedirs(os.path.dirname(path := f"{self.folder}/{name}"), exist_ok=True)
        launch(1, lambda: save(make(), path))
        os.sync()
        return path

    def sharded(self, size: Size, replicas: int = 1) -> Llama:
        shape = (replicas, dist.get_world_size() // replicas)
        return Llama(size).shard(init_device_mesh(self.device, shape, mesh_dim_names=("data", "tensor"))["tensor"])

    def trainer(self, strategy: Strategy, **kwargs: object) -> L.Trainer:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        return L.Trainer(accelerator=self.device, devices=dist.get_world_size(), strategy=strategy, **quiet, **kwargs)


def checked(
    model: Llama, load: Callable[..., object], *args: object, before: Callable[[], None] | None = None
) -> Callable[[], Sample]:
    def contender() -> Sample:
        model.wipe()
        if before is not None:
            before()
        sample = Meter().measure(lambda: load(model, *args))
        llama.check(model)
        return sample

    return contender


def ours(model: Llama, path: str, read_from: str = "rank0") -> None:
    load_checkpoint(path, model, read_from=read_from)


def weights(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(8))
    path = settings.write("weights.pt", partial(llama.state_dict, size))
    folder = os.path.dirname(settings.write("hf/model.safetensors", partial(llama.state_dict, size), save_file))

    def warm() -> dict[str, Sample]:
        model = settings.sharded(size)
        contenders = {
            OURS: checked(model, ours, path),
            STOCK: checked(model, loaders.stock, path),
            "broadcast_from_rank0": checked(model, loaders.broadcast_from_rank0, path),
            "torch.load, scatter each": checked(model, loaders.scatter_each, path),
            "mmap, distribute_tensor each": checked(model, loaders.distribute_each, path),
            "mmap, overlapped sends, no CRCs": checked(model, loaders.mapped_sends, path),
            "floor": partial(Meter().measure, loaders.floor(model)),
        }
        return in_turns(contenders, settings.repeats)

    def everyone() -> dict[str, Sample]:
        model = settings.sharded(size)
        theirs = checked(model, loaders.huggingface_reader, folder)
        return in_turns(
            {OURS: checked(model, ours, folder, "all"), "HuggingFaceStorageReader": theirs}, settings.repeats
        )

    def cold() -> dict[str, Sample]:
        def read(*how: int) -> Sample:
            evict(path)
            return Meter().measure(partial(loaders.plain_read, path, *how))

        load = checked(settings.sharded(size), ours, path, before=partial(evict, path))
        contenders = {OURS: load, "plain read": read, "plain read, 4 threads": partial(read, 0, 4)}
        if not settings.tiny:  # not every file system has it
            contenders["direct I/O, 4 threads"] = partial(read, os.O_DIRECT, 4)
        return in_turns(contenders, settings.repeats)

    for title, case in (("Weights", warm), ('Weights, read_from="all"', everyone), ("Weights, cold cache", cold)):
        for degree in settings.degrees:
            yield f"{title}, TP={degree}", os.path.getsize(path), launch(degree, case, settings.device)


def stream(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(8))
    path = settings.write("weights.pt", partial(llama.state_dict, size))

    def case() -> dict[str, Sample]:
        ours(model := settings.sharded(size), path)

        def by_torch() -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, t.full_tensor() if isinstance(t, DTensor) else t) for name, t in model.state_dict().items())

        for (name, tensor), (expected, truth) in zip(iter_weights(model), by_torch(), strict=True):
            assert name == expected and torch.equal(tensor, truth), name
        contenders = {
            OURS: partial(Meter().measure, lambda: deque(iter_weights(model), 0)),
            "full_tensor() of each": partial(Meter().measure, lambda: deque(by_torch(), 0)),
        }
        return in_turns(contenders, settings.repeats)

    for degree in settings.degrees:
        yield f"iter_weights, TP={degree}", os.path.getsize(path), launch(degree, case, settings.device)


def _host_bytes(model: Llama) -> int:
    return sum(llama.own(parameter).nbytes for parameter in model.parameters() if parameter.is_cpu)


class _Resume(L.Callback):
    """Times a Trainer from the sharded model to the start of training, checks the state, and ends the run."""

    def __init__(self, model: Llama) -> None:
        self.meter, configure = Meter(), model.configure_model

        def configure_and_start() -> None:
            configure()
            self.meter.start(10 * _host_bytes(model))  # about what the stock strategy allocates

        model.configure_model = configure_and_start

    def on_train_start(self, trainer: L.Trainer, module: Llama) -> None:
        self.sample = self.meter.stop(lambda: 2 * _host_bytes(module))
        llama.check(module, trainer.optimizers[0])
        trainer.should_stop = True


def _resumed(settings: Settings, size: Size, path: str, strategy: Callable[[], Strategy], save_as: str = "") -> Sample:
    model = Llama(size)
    callbacks = [timer := _Resume(model)]
    if save_as:
        callbacks.append(LambdaCallback(on_train_start=lambda trainer, _: trainer.save_checkpoint(save_as)))
    trainer = settings.trainer(strategy(), callbacks=callbacks, max_epochs=1)
    trainer.fit(model, torch.utils.data.DataLoader(torch.zeros(1, 8).long()), ckpt_path=path)
    return timer.sample


def _resume_table(settings: Settings, size: Size, degree: int, title: str, with_folder: bool = False) -> Table:
    path = settings.write("full.ckpt", partial(llama.full_checkpoint, size := settings.size(size)))
    resumed, folder = partial(_resumed, settings, size), f"{settings.folder}/sharded.ckpt"
    contenders = {OURS: partial(resumed, path, TensorParallelStrategy)}
    contenders[STOCK] = partial(resumed, path, ModelParallelStrategy)
    if with_folder:
        launch(degree, partial(resumed, path, ModelParallelStrategy, folder), settings.device)
        contenders[STOCK_FOLDER] = partial(resumed, folder, ModelParallelStrategy)
        contenders['read_from="striped"'] = partial(resumed, path, partial(TensorParallelStrategy, read_from="striped"))
    samples = launch(degree, partial(in_turns, contenders, settings.repeats), settings.device)
    shutil.rmtree(folder, ignore_errors=True)
    return f"{title}, TP={degree}", os.path.getsize(path), samples


_FULL = Size(4)


def resume(settings: Settings) -> Iterator[Table]:
    for degree in settings.degrees:
        yield _resume_table(settings, _FULL, degree, "Resume through a Trainer", with_folder=settings.device == "cpu")


def small(settings: Settings) -> Iterator[Table]:
    yield _resume_table(settings, Size(200, 256, 704, 1024), settings.degrees[0], "Resume of 1,802 small parameters")


def scale(settings: Settings) -> Iterator[Table]:
    for title, size in (("one tenth", Size(3, vocab=768)), ("large", Size(30, vocab=7680))):
        path = settings.write(
            "scale.pt", partial(llama.state_dict, size := settings.size(replace(size, width=3584, hidden=9472)))
        )

        def case(size: Size = size, path: str = path) -> dict[str, Sample]:
            return in_turns({OURS: checked(settings.sharded(size), ours, path)}, settings.repeats)

        yield f"Weights, {title}, TP=2", os.path.getsize(path), launch(2, case, settings.device)
        os.remove(path)


def _tensors_in(path: str) -> dict[object, torch.Tensor]:
    checkpoint = torch.load(path, map_location="cpu", mmap=True)
    states = checkpoint["optimizer_states"][0]["state"].items()
    return checkpoint["state_dict"] | {(n, key): value for n, state in states for key, value in state.items()}


def save(settings: Settings) -> Iterator[Table]:
    size = settings.size(_FULL)
    source, target = settings.write("full.ckpt", partial(llama.full_checkpoint, size)), f"{settings.folder}/out.ckpt"

    def fresh() -> int:
        """Returns this rank's share of what the page cache and the stock strategy's copies take."""
        return 3 * os.path.getsize(source) // dist.get_world_size()

    def saved_by(strategy: Callable[[], Strategy], until_on_disk: bool = True) -> Sample:
        samples = []

        def write(trainer: L.Trainer) -> None:
            trainer.save_checkpoint(target)
            if until_on_disk and trainer.is_global_zero and os.path.isfile(target):  # a folder is synced by torch
                with open(target, "rb") as file:
                    os.fsync(file.fileno())

        class Save(L.Callback):
            def on_train_start(self, trainer: L.Trainer, _: Llama) -> None:
                samples.append(Meter().measure(partial(write, trainer), fresh()))
                trainer.should_stop = True

        trainer = settings.trainer(strategy(), callbacks=[Save()], max_epochs=1)
        trainer.fit(Llama(size), torch.utils.data.DataLoader(torch.zeros(1, 8).long()), ckpt_path=source)
        if trainer.is_global_zero and os.path.isdir(target):  # the resume case checks the values of such a folder
            assert sum(file.stat().st_size for file in Path(target).iterdir()) > 0.99 * os.path.getsize(source)
        elif trainer.is_global_zero:
            expected, found = _tensors_in(source), _tensors_in(target)
            assert found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in expected)
        return cleared(samples[0])

    def cleared(sample: Sample) -> Sample:
        if dist.get_rank() == 0:
            shutil.rmtree(target) if os.path.isdir(target) else os.remove(target)
            os.sync()
        return sample

    contenders = {
        OURS: partial(saved_by, TensorParallelStrategy),
        'write_from="striped"': partial(saved_by, partial(TensorParallelStrategy, write_from="striped")),
    }
    if settings.device == "cpu":
        contenders[STOCK_FOLDER] = partial(saved_by, ModelParallelStrategy)
    others = {
        STOCK: partial(saved_by, partial(ModelParallelStrategy, save_distributed_checkpoint=False)),
        "plain write and sync": lambda: cleared(
            Meter().measure(partial(loaders.plain_write, target, os.path.getsize(source)), fresh())
        ),
        "stall with async_save": partial(saved_by, partial(TensorParallelStrategy, async_save=True), False),
    }
    for degree in settings.degrees:
        chosen = contenders | others if degree == settings.degrees[0] else contenders
        samples = launch(degree, partial(in_turns, chosen, settings.repeats), settings.device)
        yield f"Save through a Trainer, TP={degree}", os.path.getsize(source), samples


def step(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(2, 512, 1408, 2048))

    def train(strategy: Callable[[], Strategy]) -> Sample:
        marks: list[float] = []
        clock = type("Clock", (L.Callback,), {"on_train_batch_end": lambda *_: marks.append(time.perf_counter())})
        data = torch.randint(size.vocab, (4 * 8, 128), generator=torch.Generator().manual_seed(0))
        trainer = settings.trainer(strategy(), callbacks=[clock()], max_epochs=1)
        trainer.fit(Llama(size, torch.float32), torch.utils.data.DataLoader(data, 4))
        return Sample(statistics.median(b - a for a, b in itertools.pairwise(marks[1:])), 0, 0)

    contenders = {OURS: partial(train, TensorParallelStrategy), STOCK: partial(train, ModelParallelStrategy)}
    samples = launch(
        degree := settings.degrees[0], partial(in_turns, contenders, 4 * settings.repeats), settings.device
    )
    yield f"One training step, TP={degree}", 0, samples
