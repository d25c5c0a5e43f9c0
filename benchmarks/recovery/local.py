"""What local checkpoints cost while training, and how soon a job restarts from them. Each rank plays a host."""

import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial

import lightning as L
import llama
import torch
import torch.distributed as dist
from cases import Settings, Table
from harness import Meter, Sample, in_turns, launch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from llama import Llama, Size
from storage import BUCKET, LINK_RATE, S3_TITLE, s3_server, start_link, use_endpoint

from lightning_tp_ckpt import LocalCheckpoint, TensorParallelStrategy
from lightning_tp_ckpt._checkpoint.local.snapshots import PartSnapshot
from lightning_tp_ckpt._comm.transport.snapshot import Snapshot

Samples = dict[str, list[Sample]]
Steps = Generator[None, None, None]

_NEVER = 10**9


class Idle(Llama):
    """Its steps do `work`, and leave the weights and the optimizer state with values that can be checked."""

    work: Callable[[], object] = staticmethod(lambda: None)

    def training_step(self, *_: object) -> torch.Tensor:
        self.work()
        return torch.zeros((), requires_grad=True)


def _as_host(rank: int) -> None:
    os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")


def _fit(settings: Settings, model: Llama, durable: str, callbacks: list[L.Callback], start: str, **ours: str) -> None:
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler"), False)
    strategy = TensorParallelStrategy(tensor_parallel_size=(world := dist.get_world_size()), **ours)
    callbacks = [ModelCheckpoint(durable, save_top_k=0), *callbacks]
    trainer = L.Trainer(
        accelerator=settings.device, devices=1, num_nodes=world, strategy=strategy, callbacks=callbacks, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(10**6)), ckpt_path=start)


def _callback(settings: Settings, folder: str = "host") -> LocalCheckpoint:
    return LocalCheckpoint(f"{settings.folder}/{folder}{dist.get_rank()}", every_n_train_steps=_NEVER)


def _restarted(settings: Settings, size: Size, durable: str, *callbacks: L.Callback, **ours: str) -> Sample:
    """Times a Trainer from the sharded model to the start of training, and checks the state that "last" gave it."""
    model, meter, samples = Idle(size), Meter(), []
    configure = model.configure_model

    def configure_and_start() -> None:
        configure()
        meter.start(3 * _bytes_in(model))

    def stop(trainer: L.Trainer, _: Idle) -> None:
        samples.append(meter.stop(lambda: 2 * _bytes_in(model)))
        llama.check(model, trainer.optimizers[0])
        trainer.should_stop = True

    model.configure_model = configure_and_start
    _fit(settings, model, durable, [*callbacks, LambdaCallback(on_train_start=stop)], "last", **ours)
    return samples[0]


def _bytes_in(model: Llama) -> int:
    return sum(llama.own(parameter).nbytes for parameter in model.parameters())


class Script(L.Callback):
    """Runs `steps(self)` between the batches: each of its `yield`s takes one training step."""

    def __init__(self, settings: Settings, steps: Callable[["Script"], Steps]) -> None:
        self.settings, self.local, self._steps = settings, _callback(settings), steps(self)
        self.samples: Samples = defaultdict(list)

    def on_train_batch_end(self, trainer: L.Trainer, model: Idle, *_: object) -> None:
        self.trainer, self.model, self.local.every_n_train_steps = trainer, model, _NEVER
        trainer.should_stop = next(self._steps, True) is True

    def save(self) -> Steps:
        """Takes a step that begins with a local checkpoint."""
        self.local.every_n_train_steps = 1
        yield

    def is_writing(self) -> bool:
        return not self.trainer.strategy._saver._local._pending.done()

    def wait(self) -> None:
        self.trainer.strategy._saver.wait()

    def share(self) -> list[torch.Tensor]:
        states = (tensor for state in self.trainer.optimizers[0].state.values() for tensor in state.values())
        return [llama.own(tensor) for tensor in (*self.model.parameters(), *states)]

    def note(self, name: str, seconds: float, rest: Sample | None = None) -> None:
        """Records the slowest rank's time."""
        dist.all_gather_object(times := [0.0] * dist.get_world_size(), seconds)
        self.samples[name].append(replace(rest or Sample(0, 0, 0), seconds=max(times)))

    def run(self, size: Size, start: str, durable: str) -> dict[str, Sample]:
        _fit(self.settings, Idle(size), durable, [self.local, self], start)
        return {
            name: replace(max(found, key=lambda s: s.extra_mib), seconds=statistics.median(s.seconds for s in found))
            for name, found in self.samples.items()
        }


def _scripted(settings: Settings, size: Size, ranks: int, steps: Callable[[Script], Steps]) -> tuple[int, dict]:
    """Runs the steps on a resumed model, and then checks the values of a restart from the last local checkpoint."""
    path, durable = settings.write("full.ckpt", partial(llama.full_checkpoint, size)), f"{settings.folder}/durable"
    samples = launch(ranks, lambda: Script(settings, steps).run(size, path, durable), settings.device, _as_host)
    launch(ranks, lambda: _restarted(settings, size, durable, _callback(settings)), settings.device, _as_host)
    return os.path.getsize(path), samples


def _stalls(script: Script) -> Steps:
    """A stall is what a save adds to a step. The memory is the peak until the write has ended, less the snapshot."""
    share, meter = script.share(), Meter()
    copies = [torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in share]
    for round in range(script.settings.repeats + 1):
        meter.start()
        started = time.perf_counter()
        for copy, tensor in zip(copies, share, strict=True):
            copy.copy_(tensor)
        script.note("a plain copy of the rank's share", time.perf_counter() - started)
        meter.start()
        started = time.perf_counter()
        yield
        idle_step = time.perf_counter() - started
        meter.start()
        started = time.perf_counter()
        yield from script.save()
        if script.settings.device == "cuda":
            torch.cuda.synchronize()
        stall = time.perf_counter() - started - idle_step
        script.wait()
        sample = meter.stop(lambda round=round: 0 if round else sum(tensor.nbytes for tensor in share))
        script.note("the stall, once warm" if round else "the first stall", stall, sample)
        if round:
            script.note("until it is written", sample.seconds, sample)


def stall(settings: Settings) -> Iterator[Table]:
    for size in (Size(1, vocab=4000), Size(4)):
        yield "A local checkpoint, TP=2 on 2 hosts", *_scripted(settings, settings.size(size), 2, _stalls)


def _write_plainly(path: str, nbytes: int) -> None:
    block = memoryview(os.urandom(2**20))
    with open(path, "wb", buffering=0) as file:
        for _ in range(0, nbytes, len(block)):
            file.write(block)
        os.fsync(file.fileno())


def _slowdowns(script: Script) -> Steps:
    """A step is the forward and backward pass of a small model, with much Python between its operators."""
    small = Llama(Size(4, 128, 352, 256), torch.float32).to_empty(device=script.settings.device).wipe()
    batch = torch.zeros(2, 64, dtype=torch.long, device=script.settings.device)
    script.model.work = lambda: small.training_step(batch, 0).backward()
    nbytes = sum(tensor.nbytes for tensor in script.share()) * min(2, dist.get_world_size())

    def timed(name: str, goes_on: Callable[[int], bool]) -> Steps:
        started, count = time.perf_counter(), 0
        while not count or script.trainer.strategy.reduce_boolean_decision(goes_on(count)):
            count += 1
            yield
        script.note(name, (time.perf_counter() - started) / count)

    yield from script.save()
    script.wait()
    for _ in range(script.settings.repeats):
        path = f"{script.local.dirpath}/plain"
        (writer := multiprocessing.get_context("fork").Process(target=_write_plainly, args=(path, nbytes))).start()
        yield  # copies the pages that the fork has shared
        yield from timed("while a bare process writes the same bytes", lambda _, writer=writer: writer.is_alive())
        writer.join()
        os.remove(path)
        yield from script.save()
        yield from timed("while a local checkpoint is written", lambda _: script.is_writing())
        script.wait()
        yield from timed("with no write", lambda count: count < 20)


def slowdown(settings: Settings) -> Iterator[Table]:
    for ranks, title in ((1, "one rank"), (2, "TP=2 on 2 hosts")):
        yield f"One training step, {title}", 0, _scripted(settings, settings.size(Size(4)), ranks, _slowdowns)[1]


def _plans(script: Script) -> Steps:
    """Planning is all that a snapshot takes beside its copies. The rest of a stall is Lightning's dict, mostly."""
    spent = defaultdict[str, float](float)

    def count_time(owner: type, name: str) -> None:
        method = getattr(owner, name)

        def timed(*args: object) -> None:
            started = time.perf_counter()
            method(*args)
            spent[name] += time.perf_counter() - started

        setattr(owner, name, timed)

    count_time(PartSnapshot, "take"), count_time(Snapshot, "retake")
    for round in range(script.settings.repeats + 1):
        spent.clear()
        started, when = time.perf_counter(), "again" if round else "the first time"
        yield from script.save()
        stall = time.perf_counter() - started
        script.note(f"planning, {when}", spent["take"] - spent["retake"])
        script.note(f"the whole stall and step, {when}", stall)
        script.wait()


def planning(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(1389, 32, 32, 32))  # a layer has 9 weights, each with 3 tensors of optimizer state
    yield (
        f"A local checkpoint of {4 * (9 * size.layers + 2):,} tensors, TP=2",
        0,
        _scripted(settings, size, 2, _plans)[1],
    )


def restart(settings: Settings) -> Iterator[Table]:
    size, durable = settings.size(Size(3, 1024, 2816, 8000)), f"{BUCKET}/run"
    path = settings.write("full.ckpt", partial(llama.full_checkpoint, size))

    def upload() -> None:
        import s3fs

        use_endpoint(port)
        (store := s3fs.S3FileSystem()).mkdir(BUCKET)
        store.put_file(path, f"{durable}/last.ckpt")

    def case() -> dict[str, Sample]:
        use_endpoint(start_link(port, LINK_RATE))
        Script(settings, Script.save).run(size, path, durable)
        restarted = partial(_restarted, settings, size, durable)
        replaced = "new" if dist.get_rank() == 0 else "host"
        contenders = {
            "from local copies": lambda: restarted(_callback(settings)),
            "with rank 0's host replaced": lambda: restarted(_callback(settings, replaced)),
            "from the durable file, striped": partial(restarted, read_from="striped"),
        }
        return in_turns(contenders, min(settings.repeats, 3))

    with s3_server() as port:
        launch(1, upload)
        yield (
            f"A restart, TP=4 on 4 hosts, {S3_TITLE}",
            os.path.getsize(path),
            launch(4, case, settings.device, _as_host),
        )
