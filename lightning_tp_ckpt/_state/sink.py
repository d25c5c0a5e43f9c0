"""Streams the ranks' tensors into a writer on rank 0."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.layout import local
from lightning_tp_ckpt._base.memory import allocate
from lightning_tp_ckpt._base.news import progress_bar
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import dotted
from lightning_tp_ckpt._engine.plan import Job, Planner
from lightning_tp_ckpt._engine.roster import Roster
from lightning_tp_ckpt._engine.staging import CPU, tune, wire_device
from lightning_tp_ckpt._engine.team import Team
from lightning_tp_ckpt._engine.transport import Gather
from lightning_tp_ckpt._formats.writer import Slot, Writer

MakeWriter = Callable[[], tuple[Writer, Sequence[Slot]]]


class Sink:
    """One planned save. `make_writer` runs on rank 0, and may add rank 0's own tensors to `tensors`.

    With `snapshot`, each rank copies what it will send to host memory at once, and `write` may run later on another
    thread, through `team`.
    """

    def __init__(
        self, team: Team, make_writer: MakeWriter, tensors: dict[Hashable, Tensor], options: Options, snapshot: bool
    ) -> None:
        self._options = options
        self._writer: Writer | None = None

        def begin() -> Sequence[Slot]:
            self._writer, slots = make_writer()
            return slots

        slots = [slot for slot in team.from_root(begin) if slot.nbytes]
        roster = Roster.collect(team, {slot.name: tensors[slot.name] for slot in slots if slot.name in tensors})
        on_gpu = team.share(any(tensor.is_cuda for tensor in tensors.values()), any)
        device = CPU if snapshot else wire_device(on_gpu)
        tuning = tune(options.buffer_bytes, distant=False, device=device, ordered=True, loading=False)
        jobs, everyone = [], range(team.size)
        for slot in slots:
            whole = [s for s in roster.spreads(slot.name, everyone) if s.shape == slot.shape and s.complete]
            if not whole:
                raise CheckpointError(
                    f"the ranks do not hold all of {dotted(slot.name)}\n"  # type: ignore[arg-type]
                    "Every rank must put a DTensor into the checkpoint, under the same keys."
                )
            jobs.append(Job(whole[0], slot.dtype.itemsize))
        buckets = Planner(team.rank, 0, team.hosts, tuning.bucket_bytes, gathering=True).plan(jobs)
        shares: list[Tensor | None] = [None] * len(jobs)
        for indices, program in buckets:
            sent = [part for message in program.messages for part, _ in message.parts] if team.rank else program.own
            for job in {indices[program.chunks[part.chunk].job] for part in sent}:
                if shares[job] is None:
                    share = local(tensors[slots[job].name])
                    shares[job] = allocate(share.shape, share.dtype).copy_(share) if snapshot else share
        team.agree()
        self.team = team.in_background() if snapshot else team
        self._transfer = Gather(
            *(self.team, everyone, buckets, shares, [slot.dtype for slot in slots], device, tuning),
            group=self.team.group if snapshot else None,
            write=self._writer.write if self._writer else lambda _: None,
        )

    def write(self) -> int:
        """Returns the number of bytes written. The target changes only after every rank has done its part."""
        team, writer, transfer = self.team, self._writer, self._transfer
        total = sum(bucket.program.chunk_bytes for bucket in transfer.buckets)
        try:
            if writer is not None:
                writer.start()
            transfer.prepare([])
            team.agree()
            with progress_bar(f"Saving {team.name}", total, team.rank == 0 and self._options.progress) as bar:
                transfer.run(bar.update)
            return team.from_root(self._commit)
        except BaseException:
            if writer is not None:
                writer.discard()
            raise
        finally:
            transfer.tensors = []

    def _commit(self) -> int:
        assert self._writer is not None
        try:
            self._writer.finish()
            self._writer.commit()
        except BaseException:
            self._writer.discard()  # before the other ranks hear of it
            raise
        return self._writer.bytes_written
