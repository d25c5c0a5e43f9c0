"""Streams the ranks' tensors into a writer on rank 0."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.logs import progress_bar
from lightning_tp_ckpt._base.memory import allocate
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import dotted
from lightning_tp_ckpt._comm.control import ControlGroup
from lightning_tp_ckpt._comm.planner import Job, Planner
from lightning_tp_ckpt._comm.sharding_table import ShardingTable
from lightning_tp_ckpt._comm.staging import CPU, tune, wire_device
from lightning_tp_ckpt._comm.transport import Gather
from lightning_tp_ckpt._formats.writer import WriteItem, Writer
from lightning_tp_ckpt._sharding.layout import local

MakeWriter = Callable[[], tuple[Writer, Sequence[WriteItem]]]


class SaveSession:
    """One planned save. `make_writer` runs on rank 0, and may add rank 0's own tensors to `tensors`.

    With `snapshot`, each rank copies what it will send to host memory at once, and `write` may run later on another
    thread, through `control`.
    """

    def __init__(
        self,
        control: ControlGroup,
        make_writer: MakeWriter,
        tensors: dict[Hashable, Tensor],
        options: Options,
        snapshot: bool,
    ) -> None:
        self._options = options
        self._writer: Writer | None = None

        def begin() -> Sequence[WriteItem]:
            self._writer, items = make_writer()
            return items

        items = [item for item in control.from_root(begin) if item.nbytes]
        table = ShardingTable.collect(
            control, {item.name: tensors[item.name] for item in items if item.name in tensors}
        )
        on_gpu = control.share(any(tensor.is_cuda for tensor in tensors.values()), any)
        device = CPU if snapshot else wire_device(on_gpu)
        tuning = tune(options.buffer_bytes, distant=False, device=device, ordered=True, loading=False)
        jobs, everyone = [], range(control.size)
        for item in items:
            whole = [s for s in table.shard_maps(item.name, everyone) if s.shape == item.shape and s.complete]
            if not whole:
                raise CheckpointError(
                    f"the ranks do not hold all of {dotted(item.name)}\n"  # type: ignore[arg-type]
                    "Every rank must put a DTensor into the checkpoint, under the same keys."
                )
            jobs.append(Job(whole[0], item.dtype.itemsize))
        buckets = Planner(control.rank, 0, control.hosts, tuning.bucket_bytes, gathering=True).plan(jobs)
        shares: list[Tensor | None] = [None] * len(jobs)
        for indices, program in buckets:
            sent = [part for message in program.messages for part, _ in message.parts] if control.rank else program.own
            for job in {indices[program.chunks[part.chunk].job] for part in sent}:
                if shares[job] is None:
                    share = local(tensors[items[job].name])
                    shares[job] = allocate(share.shape, share.dtype).copy_(share) if snapshot else share
        control.agree()
        self.control = control.in_background() if snapshot else control
        self._transfer = Gather(
            *(self.control, everyone, buckets, shares, [item.dtype for item in items], device, tuning),
            group=self.control.group if snapshot else None,
            write=self._writer.write if self._writer else lambda _: None,
        )

    def write(self) -> int:
        """Returns the number of bytes written. The target changes only after every rank has done its part."""
        control, writer, transfer = self.control, self._writer, self._transfer
        total = sum(bucket.program.chunk_bytes for bucket in transfer.buckets)
        try:
            if writer is not None:
                writer.start()
            transfer.prepare([])
            control.agree()
            with progress_bar(f"Saving {control.name}", total, control.rank == 0 and self._options.progress) as bar:
                transfer.run(bar.update)
            return control.from_root(self._commit)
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
