"""Kills and signals training jobs at random moments, restarts them, and compares the end with an unbroken run.

    python benchmarks/stress.py --count 300 --seed 0

A restart is itself the next victim, until one gets to the end. Runs with different seeds add up.
"""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path

import lightning as L
import stress_job
import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
from lightning.fabric.utilities import registry
from stress_job import FORMATS, IO_RANKS, STORAGES, WORKERS, Job, Strike, disk_of
from torch.distributed import run as torchrun

LAYOUTS = [(1, 2), (2, 1), (1, 2), (2, 1), (2, 2)]  # replicas and degree; four ranks cost the most, so are rarer
SIGNALS = {
    "SLURM": [signal.SIGKILL, signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1],
    "torchrun": [signal.SIGKILL, signal.SIGTERM, signal.SIGTERM, signal.SIGTERM],
}
LAUNCHERS = ["torchrun", *["SLURM"] * 7]  # torchrun's ranks take seconds to import, and SLURM's are forked
SCONTROL = '#!/bin/sh\necho "$@" >> "$STRESS_NOTES/requeued"\n'


class Failure(Exception):
    pass


def fork(body: Callable[[], object], linger: float) -> int:
    """Starts a process that leads a process group of its own, and stays for `linger` seconds after `body`."""
    if not (pid := os.fork()):
        try:
            os.setsid()
            body()
        finally:
            time.sleep(linger)
            os._exit(1)
    return pid


def start_torchrun(world: int, arguments: tuple[object, ...], notes: Path) -> None:
    output = os.open(notes / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1), os.dup2(output, 2)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world}", f"--log-dir={notes.parent}"]
    torchrun.main([*options, stress_job.__file__, pickle.dumps(arguments).hex()])


def stacks_of_ranks(notes: Path) -> str:
    """Has each rank and each of its workers write down where its threads are."""
    for path in notes.glob("pid?"):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(path.read_text()), signal.SIGUSR2)
    time.sleep(2)
    return "\n".join(f"{path.name}:\n{path.read_text(errors='replace')}" for path in sorted(notes.glob("stacks?")))


def launch(job: Job, strike: Strike | None, resume: str | None, folder: Path, deadline: float) -> dict[str, str]:
    """Plays the scheduler: it kills all ranks once one is dead, or the job is requeued. Returns the ranks' notes."""
    notes = Path(tempfile.mkdtemp(dir=folder))
    arguments = job, strike, resume, folder, notes
    if job.launcher == "torchrun":
        pids = [fork(functools.partial(start_torchrun, job.world, arguments, notes), 0)]
    else:  # a rank that left would end the others' waits, and hide a hang
        pids = [fork(functools.partial(stress_job.main, rank, *arguments), deadline) for rank in range(job.world)]
    try:
        end = time.monotonic() + deadline
        while time.monotonic() < end:
            names = os.listdir(notes)
            is_dead = any(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) for pid in pids)
            if is_dead or "requeued" in names or all(f"end{rank}" in names for rank in range(job.world)):
                break
            time.sleep(0.01)
        else:
            stress_job.note(notes, "hung", f"no end after {deadline} s\n{stacks_of_ranks(notes)}")
    finally:
        for pid in {*pids, *(int(path.read_text()) for path in notes.glob("pid?"))}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
    return {path.name: path.read_text() for path in notes.iterdir() if path.name != "store"}


def new_folder(parent: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "storage").mkdir()
    (folder / "scontrol").write_text(SCONTROL)
    (folder / "scontrol").chmod(0o755)
    return folder


def ends_of(job: Job, notes: dict[str, str]) -> list[str]:
    return [notes.get(f"end{rank}", "dead") for rank in range(job.world)]


def draw_strike(job: Job, draws: random.Random, cpu_seconds: float) -> Strike:
    """Half are aimed at storage operations, where a kill does the most harm. `cpu_seconds` is a whole run's."""
    number = draws.choice(SIGNALS[job.launcher])
    victims = tuple(draws.sample(range(job.world), draws.randint(1, job.world)))
    if job.launcher == "torchrun" and number == signal.SIGTERM:
        victims = ()
    if draws.random() < 0.5:
        is_folder = "sharded" in job.format
        all_write = is_folder or job.has_local or (job.io_ranks == "striped" and job.storage != "object store")
        sender = draws.randrange(job.world) if all_write else 0
        operation = draws.randint(1, (12 if sender else 70 if is_folder else 30) + 200 * job.has_local)
        return Strike(number, victims, sender, None, operation)
    return Strike(number, victims, draws.randrange(job.world), draws.uniform(0.001, cpu_seconds / 3), None)


def replace_hosts(job: Job, draws: random.Random, folder: Path) -> int:
    """Empties the disks of some hosts, and gives all of them to the ranks in another order. Returns how many."""
    disks = [disk_of(folder, host) for host in range(job.hosts)]
    lost = draws.sample(disks, min(job.hosts, draws.choice([0, 1, 1, 1, 2])))
    for disk in lost:
        shutil.rmtree(disk, ignore_errors=True)
    moved = [disk.rename(f"{disk}.moved") for disk in disks if disk.exists()]
    for old, new in zip(moved, draws.sample(disks, len(moved)), strict=True):
        old.rename(new)
    return len(lost)


def torment(job: Job, unbroken: dict[str, str], seed: float, limit: int, folder: Path, deadline: float) -> list[Strike]:
    """Strikes one job until it ends, or `limit` times. Returns the strikes that were delivered."""
    draws = random.Random(seed)
    delivered: list[Strike] = []
    resume, floor = "last", 0  # no restart may begin before the last save that was complete
    local_floor = spare_copies = 0  # nor before the last local one, unless it has lost more hosts than that
    while True:
        strike = draw_strike(job, draws, float(unbroken.get("cpu0", 1))) if len(delivered) < limit else None
        notes = launch(job, strike, resume, folder, deadline)
        ends, story = ends_of(job, notes), f"{job}, after {delivered}, resumed from {resume!r} with {strike}"
        sent = strike.signal if strike is not None and "struck" in notes else None
        errors = [end for end in ends if end.startswith("error")]
        if "hung" in notes or (errors and sent != signal.SIGKILL and "requeued" not in notes):
            raise Failure(f"{story}: {notes.get('hung', '')} {errors or ends}\n{notes.get('output', '')}")
        if "began" in notes and resume == "hpc":
            floor = min(floor, int(notes["began"]))  # from here on it writes "last" again
        if resume == "hpc" or spare_copies < 0:
            local_floor = 0
        began = int(notes.get("began", sys.maxsize))
        # After a kill just as a background write has ended, the job cannot know which of the two is the newer.
        may_be_unrecorded = "async" in job.format and began > floor and began % job.save_every == 0
        if began < (saved := floor if may_be_unrecorded else max(floor, local_floor)):
            raise Failure(f"{story}: it began at step {began}, but step {saved} had been saved")
        floor, local_floor = int(notes.get("saved", floor)), min(began, local_floor)
        if "saved locally" in notes:
            local_floor, spare_copies = int(notes["saved locally"]), min(job.hosts, 2) - 1
        delivered += [strike] if sent else []
        if all(end.startswith("weights") for end in ends) and "requeued" not in notes:
            if ends != ends_of(job, unbroken):
                raise Failure(f"{story}: {ends} are not the unbroken run's {ends_of(job, unbroken)}")
            if sent is None:
                return delivered
        elif sent == signal.SIGTERM and len(set(ends)) == 1 and ends[0].startswith("stopped"):
            floor = int(ends[0].split()[1])
        elif sent != signal.SIGKILL and not (sent == signal.SIGUSR1 and "requeued" in notes):
            raise Failure(f"{story}: the ranks ended as {ends}\n{notes.get('output', '')}")
        resume = "hpc" if "requeued" in notes else "last"
        if job.has_local:
            spare_copies -= replace_hosts(job, draws, folder)


def warm_up(folder: str) -> None:
    """What this process has imported and cached, the forked ranks need not."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    registry.entry_points = functools.cache(registry.entry_points)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet).fit(stress_job.Model(0, 1, "none"))
    gc.freeze()


def jobs(draws: random.Random, workers: list[str], local: list[bool]) -> Iterator[Job]:
    kinds = list(itertools.product(FORMATS, STORAGES, IO_RANKS))
    draws.shuffle(kinds)
    for kind, launcher, has_local in zip(*map(itertools.cycle, (kinds, LAUNCHERS, local))):  # noqa: B905
        yield Job(*kind, *draws.choice(LAYOUTS), draws.choice(workers), launcher, has_local)


def table(survived: list[tuple[Job, Strike]]) -> str:
    """The counts of strikes by kind, as a Markdown table."""
    rows = {
        "Signal": [strike.signal.name for _, strike in survived],
        "Moment": ["at a storage operation" if strike.operation else "at a random time" for _, strike in survived],
        "Launcher": [job.launcher for job, _ in survived],
        "Workers": [job.workers for job, _ in survived],
        "Format": [job.format for job, _ in survived],
        "Local checkpoints": ["yes, with lost hosts" if job.has_local else "no" for job, _ in survived],
        "Reads and writes": [job.io_ranks for job, _ in survived],
        "Layout": [f"DP={job.replicas} x TP={job.degree}" for job, _ in survived],
        "Storage": [job.storage for job, _ in survived],
    }
    lines = ["| By | Strikes |", "|---|---|"]
    for title, names in rows.items():
        counts = sorted(collections.Counter(names).items())
        lines.append(f"| {title} | {'; '.join(f'{name}: {count}' for name, count in counts)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=300, help="kills and signals to deliver")
    parser.add_argument("--seed", type=int, default=0, help="fixes the jobs and the strikes, but not the timing")
    parser.add_argument("--per-job", type=int, default=20, help="the most strikes at one job")
    parser.add_argument("--parallel", type=int, default=2, help="jobs that run at a time")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no job after this long")
    parser.add_argument("--deadline", type=float, default=120, help="seconds after which a start counts as hung")
    parser.add_argument("--workers", nargs="+", choices=WORKERS, default=list(WORKERS)[1:], help="of the DataLoaders")
    parser.add_argument("--local", action="store_true", help="give every job local checkpoints, not two in five")
    options = parser.parse_args()
    draws, started = random.Random(options.seed), time.monotonic()
    waiting = jobs(draws, options.workers, [True] if options.local else [False, True, False, True, False])
    running: dict[Future[list[Strike]], tuple[Job, int, Path]] = {}
    survived: list[tuple[Job, Strike]] = []
    failures = 0
    pool = ProcessPoolExecutor(options.parallel, multiprocessing.get_context("fork"))
    with tempfile.TemporaryDirectory() as scratch, pool:
        warm_up(scratch)

        @functools.cache
        def unbroken(replicas: int, degree: int, workers: str) -> dict[str, str]:
            plain = Job("one file", "local", "rank 0", replicas, degree, workers, "SLURM")
            return pool.submit(launch, plain, None, None, new_folder(scratch), options.deadline).result()

        while True:
            left = options.count - len(survived) - failures - sum(limit for _, limit, _ in running.values())
            if left > 0 and len(running) < options.parallel and time.monotonic() - started < 60 * options.minutes:
                job, limit, folder = next(waiting), min(options.per_job, left), new_folder(scratch)
                truth = unbroken(job.replicas, job.degree, job.workers)
                arguments = truth, draws.random(), limit, folder, options.deadline
                running[pool.submit(torment, job, *arguments)] = job, limit, folder
                continue
            if not running:
                break
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                job, _, folder = running.pop(done)
                try:
                    survived += [(job, strike) for strike in done.result()]
                except Failure as failure:
                    failures += 1
                    print(f"FAILED: {failure}")
                shutil.rmtree(folder, ignore_errors=True)
                print(f"{len(survived)}/{options.count} after {time.monotonic() - started:.0f} s: {job}", flush=True)
    print(f"{len(survived)} kills and signals survived, {failures} jobs failed\n\n{table(survived)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
