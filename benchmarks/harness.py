"""Runs contenders in turns on real processes, and measures time, memory and traffic from outside the package."""

import ctypes
import gc
import logging
import mmap
import multiprocessing
import os
import pickle
import statistics
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from cards import share_cards
from lightning.pytorch.utilities import rank_zero_only

MIB = 2**20

T = TypeVar("T")
Enter = Callable[[int], None] | None


@dataclass
class Sample:
    seconds: float
    extra_mib: float
    """The worst rank's peak resident memory, mapped pages included, above what it must hold."""
    sent_bytes: int
    """By all ranks, as the loopback device counts them."""


def _memory(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _transmitted() -> int:
    rows = [line.replace(":", " ").split() for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[9]) for row in rows if row[0] == os.environ["GLOO_SOCKET_IFNAME"])


def _settle() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _touch(nbytes: int) -> None:
    """Uses memory and frees it, so that a virtual machine's host has it ready. A host may take back what is idle."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, nbytes, mmap.PAGESIZE)))


def _barrier() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()


class Meter:
    """Every rank calls `start` and `stop`."""

    def start(self, fresh_bytes: int = 0) -> None:
        """`fresh_bytes` is how much memory the work may allocate."""
        _settle()
        if fresh_bytes:
            _touch(fresh_bytes)
        Path("/proc/self/clear_refs").write_text("5")
        self._resting = _memory("VmRSS")
        _barrier()
        self._sent, self._started = _transmitted(), time.perf_counter()
        _barrier()

    def stop(self, gained: Callable[[], int] = lambda: 0) -> Sample:
        """`gained` tells how many more bytes this rank must hold now: a resume adds optimizer state."""
        _barrier()
        seconds, sent = time.perf_counter() - self._started, _transmitted() - self._sent
        peak = _memory("VmHWM")
        extras = [0.0] * dist.get_world_size()
        dist.all_gather_object(extras, peak - self._resting - gained() / MIB)
        return Sample(seconds, max(0.0, *extras), sent)

    def measure(self, work: Callable[[], object], fresh_bytes: int = 0) -> Sample:
        self.start(fresh_bytes)
        work()
        return self.stop()


def in_turns(contenders: dict[str, Callable[[], Sample]], repeats: int) -> dict[str, Sample]:
    """Median time and traffic, and the worst memory. One round before the counted ones warms everything up."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for number in range(repeats + 1):
        for name, contender in list(contenders.items())[:: (-1) ** number]:  # so that none always follows another
            samples[name].append(contender())
    return {
        name: Sample(
            statistics.median(s.seconds for s in found[1:]),
            max(s.extra_mib for s in found),
            int(statistics.median(s.sent_bytes for s in found[1:])),
        )
        for name, found in samples.items()
    }


def evict(path: str) -> None:
    """Drops a file from the page cache."""
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def _rank_main(rank: int, world: int, function: Callable[[], object], scratch: str, device: str, enter: Enter) -> None:
    try:
        os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        if enter is not None:
            enter(rank)
        rank_zero_only.rank = rank
        warnings.simplefilter("ignore")
        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // world))
        backend, card, store = "gloo", None, dist.FileStore(f"{scratch}/store", world)
        if device == "cuda":
            backend, card = "nccl", share_cards(rank, world)
            torch.cuda.set_device(card)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, device_id=card)
        Path(f"{scratch}/{rank}").write_bytes(pickle.dumps(function()))
        dist.barrier()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def launch(world: int, function: Callable[[], T], device: str = "cpu", enter: Enter = None) -> T:
    """Returns rank 0's result. `enter(rank)` runs first in each process."""
    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("fork")
        arguments = (world, function, scratch, device, enter)
        ranks = [context.Process(target=_rank_main, args=(rank, *arguments)) for rank in range(world)]
        for process in ranks:
            process.start()
        try:
            while any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks):
                ranks[0].join(1) if ranks[0].is_alive() else time.sleep(0.05)
            if any(process.exitcode for process in ranks):
                raise RuntimeError("a rank failed")
        finally:
            for process in ranks:
                process.kill()
        return pickle.loads(Path(f"{scratch}/0").read_bytes())
