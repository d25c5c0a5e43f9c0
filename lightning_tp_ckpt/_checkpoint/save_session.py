"""One save, from the ranks' meeting to the commit. Every way to save goes through it."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.logs import at_rate, log, progress_bar
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import dotted
from lightning_tp_ckpt._base.workers import StorageStalled, run_watched
from lightning_tp_ckpt._checkpoint.computed import Assembler, Fetch, cropped
from lightning_tp_ckpt._comm.control import ControlGroup, collective_timeout
from lightning_tp_ckpt._comm.planner import Job, Planner
from lightning_tp_ckpt._comm.sharding_table import ShardingTable
from lightning_tp_ckpt._comm.snapshot import PinnedPool, Snapshot
from lightning_tp_ckpt._comm.staging import CPU, tune, wire_device
from lightning_tp_ckpt._comm.transport import Gather
from lightning_tp_ckpt._formats.commit import NotReplaced
from lightning_tp_ckpt._formats.writer import WriteItem, Writer
from lightning_tp_ckpt._sharding.layout import local

T = TypeVar("T")

Fill = Callable[[Callable[[int], object]], None]
"""Gives the writer all its bytes, and tells its argument how many as it goes."""

_UNCHANGED = "nothing was saved, and any earlier file is unchanged"
_EITHER = "the name holds either the new checkpoint or what it held before"
_SAVED = "the new checkpoint is saved"
_PARTLY_WRITTEN = "the file object is partly written"
_DISCARD_AFTER_STALL = timedelta(seconds=1)


@dataclass(frozen=True)
class SaveReport:
    bytes_written: int
    seconds: float


class SaveSession:
    """All ranks call the same methods in the same order, inside `with session.control.together()`.

    They `assemble`, then `plan`, then `write`. Rank 0 alone has the writer. With `alone` there are no other ranks.
    """

    def __init__(self, name: str, options: Options, *, alone: bool = False) -> None:
        self.control = ControlGroup("save", name, options.io_timeout, alone=alone)
        self.control.outcome = _UNCHANGED
        self.options = options
        self.writer: Writer | None = None
        self._started = time.perf_counter()
        self._written = 0
        self._assembler: Assembler | None = None
        self._snapshot: Snapshot | None = None

    def assemble(self, setting: T, node: Hashable = None) -> T:
        """Waits for every rank, and adopts rank 0's options. Returns rank 0's `setting`."""
        control = self.control
        # A rank that is missing from a save is a mistake in the script, so it is not waited for as a slow disk is.
        within = min(collective_timeout(), control.patience) if control.size > 1 else None
        self.options, setting = control.assemble((self.options, setting), within, node)
        return setting

    def plan(
        self, make_writer: Callable[[], Writer], tensors: Mapping[Hashable, Tensor], pool: PinnedPool | None = None
    ) -> None:
        """Makes the writer on rank 0, and plans how its items get there from the ranks' `tensors`.

        With a `pool`, each rank takes a snapshot of what it will send, and `control` moves to the background
        group. `write` may then run later on another thread, inside a `together` of its own.
        """
        control = self.control

        def begin() -> Sequence[Fetch]:
            self.writer = make_writer()
            self._assembler = Assembler(self.writer.items, self.writer.write)
            return self._assembler.fetches

        fetches = control.from_root(begin)
        items = [fetch.item for fetch in fetches]
        table = ShardingTable.collect(
            control, {item.name: tensors[item.name] for item in items if item.name in tensors}
        )
        on_gpu = control.share(any(tensor.is_cuda for tensor in tensors.values()), any)
        device = wire_device(on_gpu, tensors.values()) if pool is None else CPU
        tuning = tune(self.options.buffer_bytes, distant=False, device=device, ordered=True, loading=False)
        jobs, everyone = [], range(control.size)
        crop = functools.cache(cropped)  # the planner makes one program for jobs that share a map
        for item, box in fetches:
            whole = [s for s in table.shard_maps(item.name, everyone) if s.shape == item.shape and s.complete]
            if not whole:
                raise not_held(item)
            jobs.append(Job(whole[0] if box is None else crop(whole[0], box), item.dtype.itemsize))
        buckets = Planner(control.rank, 0, control.hosts, tuning.bucket_bytes, gathering=True).plan(jobs)
        shares: list[Tensor | None] = [None] * len(jobs)
        for indices, program in buckets:
            sent = [part for message in program.messages for part, _ in message.parts] if control.rank else program.own
            for job in {indices[program.chunks[part.chunk].job] for part in sent}:
                if shares[job] is None:
                    shares[job] = local(tensors[items[job].name])
        if pool is not None:
            self._snapshot = Snapshot(shares, pool)
            shares = self._snapshot.tensors
        control.agree()
        if pool is not None:
            self.control = control.in_background()
        self._transfer = Gather(
            *(self.control, everyone, buckets, shares, [item.dtype for item in items], device, tuning),
            group=None if pool is None else self.control.group,
            write=self._assembler.write if self._assembler else lambda _: None,
        )

    def write(self, first: Callable[[], None] = lambda: None) -> None:
        """Carries out the plan. Every rank calls `first` once the writer has started."""
        transfer = self._transfer

        def gather(advance: Callable[[int], object]) -> None:
            first()
            if self._snapshot is not None:
                self._snapshot.wait()
            transfer.prepare([])
            self.control.agree()
            transfer.run(advance)
            if self._assembler is not None:
                self.control.run_io(self._assembler.advance)

        try:
            self.write_from(gather)
        finally:
            transfer.tensors = []
            if self._snapshot is not None:
                self._snapshot.release()

    def write_from(self, fill: Fill) -> None:
        """Takes `writer` from start to commit. The target changes only after every rank has done its part."""
        control, writer = self.control, self.writer
        total = sum(item.nbytes for item in writer.items) if writer else 0
        with self._discarding_on_failure():
            if writer is not None:
                try:
                    control.run_io(writer.start)
                finally:
                    if writer.writes_in_place:
                        control.outcome = _PARTLY_WRITTEN
            control.outcome = control.from_root(lambda: control.outcome)
            with progress_bar(f"Saving {control.name}", total, control.rank == 0 and self.options.progress) as bar:
                fill(bar.update)
            control.agree()
            if writer is not None:
                control.run_io(writer.finish)
            control.agree()
            # From here on, a rank that loses touch with rank 0 cannot know whether it has committed.
            before, control.outcome = control.outcome, _EITHER
            self._written = control.from_root(lambda: self._commit(before))
            control.outcome = _SAVED

    def report(self) -> SaveReport:
        """Logs the finished save."""
        seconds = time.perf_counter() - self._started
        if self.control.rank == 0:
            log.info(f"Saved {self.control.name}: {at_rate(self._written, seconds)}")
        return SaveReport(self._written, seconds)

    def _commit(self, outcome_before: str) -> int:
        assert self.writer is not None
        written = self.writer.bytes_written
        try:
            with self._discarding_on_failure():
                self.control.run_io(self.writer.commit)
        except NotReplaced:
            self.control.outcome = outcome_before
            raise
        self.control.outcome = _SAVED
        return written

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        """Cleans up before the other ranks hear of the failure, since their exit may end this process."""
        try:
            yield
        except BaseException as error:
            writer, self.writer = self.writer, None
            if writer is not None:
                patience = _DISCARD_AFTER_STALL if isinstance(error, StorageStalled) else self.options.io_timeout
                with contextlib.suppress(Exception):  # the next save to this name clears what is left
                    run_watched(writer.discard, patience)
            raise


def not_held(item: WriteItem) -> CheckpointError:
    name = dotted(item.name) if isinstance(item.name, tuple) else item.name
    return CheckpointError(
        f"the ranks do not hold all of {name}\nEvery rank must put a DTensor into the checkpoint, under the same keys."
    )
