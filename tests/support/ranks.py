"""Runs a function on several real processes, joined by gloo or NCCL, with a deadline."""

import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_tp_ckpt import CheckpointError
from support import devices, line_coverage

DIED = "died"


def _rank_main(rank, world, function, scratch, timeout, hosts, backend, bind):
    gc.freeze()  # a collection would visit, and so copy, the pages of every object that pytest's process has
    stacks = open(f"{scratch}/{rank}.stacks", "w")  # noqa: SIM115
    faulthandler.register(signal.SIGUSR2, stacks)
    faulthandler.enable(stacks)
    per_host = world // hosts
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % per_host), NODE_RANK=str(rank // per_host))
    os.environ.update(WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    rank_zero_only.rank = rank
    torch.set_num_threads(1)  # renews the thread pool after the fork, which the threads of autograd would race to do
    if rank:
        os.makedirs(f".rank{rank}", exist_ok=True)
        os.chdir(f".rank{rank}")
    try:
        options = {"store": dist.FileStore(f"{scratch}/store", world), "timeout": timedelta(seconds=timeout)}
        if backend == "nccl":
            device = devices.prepare_rank(rank, world, hosts, scratch)
            if bind:
                torch.cuda.set_device(device)
                options["device_id"] = device
        if backend is not None:
            dist.init_process_group(backend, rank=rank, world_size=world, **options)
        result = function(rank)
        outcome = pickle.dumps((True, None if isinstance(result, Trainer) else result))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    with contextlib.suppress(OSError):  # a test may have limited the size of this rank's files
        line_coverage.save()
    Path(f"{scratch}/{rank}.part").write_bytes(outcome)
    os.rename(f"{scratch}/{rank}.part", f"{scratch}/{rank}.out")
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(3600)  # a rank that left would end its peers' waits for them, and hide a hang


def _where_hung(processes, ranks, scratch):
    for rank in ranks:
        os.kill(processes[rank].pid, signal.SIGUSR2)
    time.sleep(1)
    return "\n".join([f"ranks {ranks} hung", *(path.read_text() for path in sorted(Path(scratch).glob("*.stacks")))])


def _how_died(process, rank, scratch):
    return f"rank {rank} died with {process.exitcode}\n{Path(f'{scratch}/{rank}.stacks').read_text()}"


def run(world, function, *, deadline=120, timeout=60, hosts=1, backend="gloo", bind=True, may_die=()):
    """Returns what `function(rank)` returned on each rank.

    With NCCL each rank sets its device and binds the group to it, as Lightning does, unless `bind` is false.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (world, function, scratch, timeout, hosts, backend, bind)
        processes = [context.Process(target=_rank_main, args=(rank, *arguments)) for rank in range(world)]
        results, end = {}, time.monotonic() + deadline
        try:
            for process in processes:
                process.start()
            while len(results) < world:
                assert time.monotonic() < end, _where_hung(processes, set(range(world)) - set(results), scratch)
                for rank in set(range(world)) - set(results):
                    if (out := Path(f"{scratch}/{rank}.out")).exists():
                        ok, results[rank] = pickle.loads(out.read_bytes())
                        assert ok, f"rank {rank} failed:\n{results[rank]}"
                    elif not processes[rank].is_alive():
                        assert rank in may_die, _how_died(processes[rank], rank, scratch)
                        results[rank] = DIED
                time.sleep(0.01)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
    return [results[rank] for rank in range(world)]


def alone(function, **options):
    """What `function()` returns in a process of its own, without a process group.

    A `gpu` test trains its single-device reference in here: no rank can be forked after CUDA or autograd has started.
    """
    return run(1, lambda _: function(), backend=None, **options)[0]


def failure(function, *args, kind=CheckpointError, **kwargs):
    """Inside a rank: the text of the error, having checked that all ranks have it and can still talk."""
    try:
        function(*args, **kwargs)
    except kind as error:
        texts = [None] * dist.get_world_size()
        dist.all_gather_object(texts, str(error))
        assert len(set(texts)) == 1, texts
        return texts[0]
    raise AssertionError(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def logged():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def peak_growth(function):
    """How far this process's resident memory rose, in MiB, while `function` ran."""

    def status(field):
        return next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
        )

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return (status("VmHWM") - before) / 1024
