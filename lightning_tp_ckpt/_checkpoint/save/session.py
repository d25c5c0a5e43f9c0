"""One save, from the ranks' meeting to the commit. Every way to save goes through `SaveSession.save`."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_tp_ckpt._base.logs import at_rate, log, progress_bar
from lightning_tp_ckpt._base.memory import CPU, without_collection
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.threads import StorageStalled, run_watched
from lightning_tp_ckpt._checkpoint.save import computed
from lightning_tp_ckpt._checkpoint.save.jobs import from_equal_copies, jobs_for
from lightning_tp_ckpt._checkpoint.save.manifest import SaveManifest
from lightning_tp_ckpt._checkpoint.save.pages import PagePlanner, Stripe
from lightning_tp_ckpt._checkpoint.save.sinks import Sink
from lightning_tp_ckpt._comm.control.group import ControlGroup, collective_timeout
from lightning_tp_ckpt._comm.transport.snapshot import Snapshot, SnapshotPool
from lightning_tp_ckpt._comm.transport.staging import page_bytes, tune_save, wire_device
from lightning_tp_ckpt._comm.transport.transfer import Gather
from lightning_tp_ckpt._formats.page_writer import PageWriter, combine_crcs, needs_two_passes
from lightning_tp_ckpt._formats.writer import FileLayout, Writer
from lightning_tp_ckpt._sharding.layout import local
from lightning_tp_ckpt._storage import targets
from lightning_tp_ckpt._storage.commit import NotReplaced
from lightning_tp_ckpt._storage.files import Location, label
from lightning_tp_ckpt._storage.outputs import Output

Advance = Callable[[int], object]
"""Is told how many more bytes have been written."""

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
    """The ranks of `group`, by default all, each call `save` inside `together`, and then `finish`.

    "Rank 0" is the group's first rank. With `alone` there are no others. `target` names the save in messages.
    """

    def __init__(
        self,
        target: Location | None,
        options: Options,
        *,
        group: ProcessGroup | None = None,
        node: Hashable = None,
        alone: bool = False,
    ) -> None:
        self.control = ControlGroup("save", label(target), options.io_timeout, group=group, alone=alone)
        self.control.outcome = _UNCHANGED
        self._options, self._node = options, node
        self._started, self._written = time.perf_counter(), 0
        self._writer: Writer | None = None  # on rank 0
        self._outputs: Sequence[Output] = ()  # rank 0's once they are open, or this rank's part in them
        self._is_open, self._writing_ranks = False, [0]
        self._snapshot: Snapshot | None = None

    @contextlib.contextmanager
    def together(self) -> Iterator[ControlGroup]:
        """Waits for every rank, and adopts rank 0's options. If the body raises on any rank, all raise."""
        control = self.control
        # A rank that is missing from a save is a mistake in the script, so it is not waited for as a slow disk is.
        within = min(collective_timeout(), control.patience) if control.size > 1 else None
        with control.together():
            self._options = control.assemble(self._options, within, self._node)
            yield control

    def save(
        self,
        checkpoint: Mapping[str, Any],
        sink: Sink,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        snapshot_into: SnapshotPool | None = None,
    ) -> None:
        """Saves the ranks' `checkpoint` dicts, whose tensors may be sharded, as one whole checkpoint.

        With a `model`, the dict has Lightning's keys: see `SaveManifest`. With `snapshot_into`, each rank only copies
        what it will send, and `finish` writes that, on any thread.
        """
        manifest = SaveManifest(self.control, checkpoint, model, optimizers)
        self._copies = manifest.copies
        if snapshot_into is None:  # else `finish` does, since that waits for the device
            self._copies.judge(self.control)
        self._plan(manifest, sink, snapshot_into)
        if self._snapshot is None:
            self._write()

    def finish(self) -> SaveReport:
        """Writes the snapshot, if there is one, and logs the save."""
        if self._snapshot is not None:
            with self.control.together():
                self._write()
        seconds, count = time.perf_counter() - self._started, len(self._writing_ranks)
        if self.control.rank == 0:
            writers = f", written by {count} ranks" if count > 1 else ""
            log.info(f"Saved {self.control.name}: {at_rate(self._written, seconds)}{writers}")
        return SaveReport(self._written, seconds)

    @without_collection()
    def _plan(self, manifest: SaveManifest, sink: Sink, pool: SnapshotPool | None) -> None:
        """Makes the writer, and plans how its items get from the ranks' tensors into its files."""
        control, self._sink = self.control, sink

        def begin() -> Sequence[FileLayout]:
            self._writer = sink.make_writer(manifest)
            return self._writer.layouts

        self._layouts = layouts = control.from_root(begin)
        tensors = {**manifest.tensors, **(self._writer.tensors if self._writer else {})}
        jobs = jobs_for(control, (i for each in layouts for item in each.items for i in computed.inputs(item)), tensors)
        is_striped = self._options.write_from == "striped" and control.size > 1 and sink.can_stripe
        if is_striped and pool is None:  # a snapshot must not wait for the device, and a Trainer's replicas are equal
            jobs = from_equal_copies(control, jobs, tensors)
        on_gpu = control.share(any(tensor.is_cuda for tensor in tensors.values()), any)
        self._device = wire_device(on_gpu, tensors.values(), control.tensor_group) if pool is None else CPU
        self._planner = PagePlanner(layouts, jobs, control.hosts, page_bytes(self._options.buffer_bytes))
        with self._discarding_on_failure():
            stripes = self._stripes(sink.location) if is_striped else None
            self._pages = self._planner.plan(control.rank, stripes or self._planner.whole_files())
            sent = self._pages.jobs_sent(control.rank)
            self._shares = [local(tensors[item.name]) if n in sent else None for n, item in enumerate(jobs)]
            self._dtypes = [item.dtype for item in jobs]
            self._own: list[Any] = sink.plan_own_part(control, manifest)
            if pool is not None:
                self._snapshot = Snapshot(self._shares + self._own, pool)
                self._shares, self._own = self._snapshot.tensors[: len(jobs)], self._snapshot.tensors[len(jobs) :]
            control.agree()
            if pool is not None:
                self.control = control.in_background()

    def _stripes(self, location: Any) -> list[Stripe] | None:
        """Opens the files, and shares them among the ranks that see them, if the storage allows it."""
        control = self.control
        self._open()

        def invite() -> tuple[targets.Invitation | None, list[int], bool]:
            sizes, units = [layout.size for layout in self._layouts], [o.stripe_bytes or 0 for o in self._outputs]
            invitation = targets.invitation(location, self._outputs, sizes)
            if invitation is None:
                log.info(f"Rank 0 writes {control.name} alone: its storage takes no parts from several processes")
            return invitation, units, any(output.distant for output in self._outputs)

        invitation, units, distant = control.from_root(invite)
        if invitation is None:
            return None
        if control.rank:
            self._outputs = control.run_io(lambda: targets.join(location, invitation))
        self._writing_ranks = [rank for rank, sees in enumerate(control.share(bool(self._outputs), list)) if sees]
        # An upload's part stays in memory while it lacks another writer's CRC. A run of stripes has one such part.
        in_order = distant and any(layout.has_crcs for layout in self._layouts)
        return self._planner.striped(self._writing_ranks, units, in_order=in_order)

    def _write(self) -> None:
        try:
            if self._snapshot is not None:
                self._copies.judge(self.control)
            self.write_with(self._writer, self._gather)
        finally:
            self._shares, self._own = [], []
            if self._snapshot is not None:
                self._snapshot.release()

    def _gather(self, advance: Advance) -> None:
        """Fills the open outputs with the planned pages, after every rank has written its own part."""
        control, layouts, outputs, pages = self.control, self._layouts, self._outputs, self._pages.pages
        if self._snapshot is not None:
            self._snapshot.wait()
        self._sink.write_own_part(control, self._own)
        known = None
        if any(each.crcs_come_first for each in layouts) and control.share(needs_two_passes(layouts, outputs), any):
            self._transfer(dry_run := PageWriter(layouts, [Output() for _ in outputs], pages), lambda _: None)
            known = dry_run.crcs
        self._transfer(page_writer := PageWriter(layouts, outputs, pages, known), advance)
        if len(self._writing_ranks) > 1:
            crcs = control.share(page_writer.crc_ranges, functools.partial(combine_crcs, layouts))
            control.run_io(lambda: page_writer.write_rest(crcs))
            receipts = [output.receipt() for output in outputs]
            control.share(receipts, lambda rows: control.run_io(lambda: self._accept(rows)))

    def _transfer(self, page_writer: PageWriter, advance: Advance) -> None:
        control, outputs, (buckets, rounds, pages) = self.control, self._outputs, self._pages
        ordered = any(output.stripe_bytes is None for output in outputs)
        part_bytes = max((output.stripe_bytes or 0 for output in outputs if output.distant), default=0)
        staged = max((b.program.chunk_bytes + b.program.scratch_bytes for b in buckets), default=0)
        transfer = Gather(
            *(control, range(control.size), buckets, self._shares, self._dtypes, self._device),
            tune_save(self._options.buffer_bytes, staged, part_bytes=part_bytes, ordered=ordered),
            striped=len(self._writing_ranks) > 1,
            rounds=rounds,
            write=lambda round, chunks: page_writer.write(pages[round], self._planner.contents(pages[round], chunks)),
        )
        transfer.prepare()
        control.agree()
        transfer.run(lambda nbytes: advance(nbytes * len(self._writing_ranks)))

    def _accept(self, receipts: list[list[object]]) -> None:
        for of_rank in receipts[1:]:
            for output, receipt in zip(self._outputs, of_rank, strict=False):
                output.accept(receipt)

    def write_with(self, writer: Writer | None, fill: Callable[[Advance], None]) -> None:
        """Starts rank 0's `writer`, lets `fill` fill its outputs, and commits once every rank has done its part."""
        control, self._writer = self.control, writer
        total = sum(layout.size for layout in writer.layouts) if writer else 0
        with self._discarding_on_failure():
            self._open()
            if any(output.in_place for output in self._outputs):
                control.outcome = _PARTLY_WRITTEN
            control.outcome = control.from_root(lambda: control.outcome)
            with progress_bar(f"Saving {control.name}", total, control.rank == 0 and self._options.progress) as bar:
                fill(bar.update)
            control.agree()
            if writer is not None:
                control.run_io(writer.finish)
            control.agree()
            # From here on, a rank that loses touch with rank 0 cannot know whether it has committed.
            before, control.outcome = control.outcome, _EITHER
            self._written = control.from_root(lambda: self._commit(before))
            control.outcome = _SAVED

    def _open(self) -> None:
        if self._writer is not None and not self._is_open:
            self._is_open = True
            self.control.run_io(self._writer.start)
            self._outputs = self._writer.outputs

    def _commit(self, outcome_before: str) -> int:
        assert self._writer is not None
        try:
            with self._discarding_on_failure():
                self.control.run_io(self._writer.commit)
        except NotReplaced:
            self.control.outcome = outcome_before
            raise
        self.control.outcome = _SAVED
        return self._writer.bytes_written

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        """Cleans up before the other ranks hear of the failure, since their exit may end this process."""
        try:
            yield
        except BaseException as error:
            writer, outputs, self._writer, self._outputs = self._writer, self._outputs, None, ()
            patience = _DISCARD_AFTER_STALL if isinstance(error, StorageStalled) else self._options.io_timeout
            with contextlib.suppress(Exception):  # the next save to this name clears what is left
                run_watched(lambda: [own.discard() for own in ([writer] if writer else outputs)], patience)
            raise
