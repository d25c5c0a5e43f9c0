"""Fills the ranks' tensors from published sources, in one planned transfer."""

import pickle
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tp_ckpt._base.logs import progress_bar
from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint.publishing import Publisher, can_be_sent, shared_key, uses_model, with_live_values
from lightning_tp_ckpt._comm.control import ControlGroup
from lightning_tp_ckpt._comm.planner import Job, Planner
from lightning_tp_ckpt._comm.scatter import Scatter
from lightning_tp_ckpt._comm.sharding_table import ShardingTable
from lightning_tp_ckpt._comm.staging import StagingBuffer, Tuning, tune_load, wire_device
from lightning_tp_ckpt._deferred import operators, sources, views
from lightning_tp_ckpt._deferred.sources import LiveTensor, PublishedTensor, TensorSource
from lightning_tp_ckpt._formats.files import RemoteFile
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.boxes import Box, Shape
from lightning_tp_ckpt._sharding.layout import local, locate, pieces

PARTLY_LOADED = "the model is partly loaded"

_Name = tuple[int | bytes, int]
"""A source's shared key, and a count that tells apart the tensors of one rank that it fills."""


class ReadItem(NamedTuple):
    """A tensor, perhaps sharded, and the whole values that it is to get."""

    source: TensorSource
    target: Tensor


class _Entry(NamedTuple):
    """What rank 0 tells all ranks about a tensor. `source` is there only if other ranks read too."""

    number: int
    dtype: torch.dtype
    order: Shape | None
    source: TensorSource | None


class Filler:
    """`readers` are the ranks that this rank's reader serves, the reader first."""

    def __init__(
        self, control: ControlGroup, options: Options, reader: Reader, publisher: Publisher, readers: Sequence[int]
    ) -> None:
        self._control, self._options, self._reader, self._publisher = control, options, reader, publisher
        self._members = readers
        self._pool: list[StagingBuffer] = []  # the optimizer's transfer reuses the buffers of the weights'
        self.bytes_sent = 0

    def close(self) -> None:
        self._pool.clear()

    @without_collection()
    def fill(self, items: Iterable[ReadItem]) -> None:
        """Fills this rank's share of each item, and verifies what was read. Every rank must call it."""
        control, counts = self._control, Counter[int | bytes]()
        tensors: dict[Hashable, Tensor] = {}
        own: list[ReadItem] = []
        for item in items:
            if (key := shared_key(operators.without_cast(item.source))) is None:
                own.append(item)
            else:
                tensors[key, counts[key]] = item.target
                counts[key] += 1
        table = ShardingTable.collect(control, tensors)
        self._fill_own(own)
        transfers = self._plan(table, tensors)
        total = sum(bucket.program.chunk_bytes for transfer in transfers for bucket in transfer.buckets)
        with progress_bar(f"Loading {control.name}", total, control.rank == 0 and self._options.progress) as bar:
            for transfer in transfers:
                transfer.prepare(self._pool)
                control.agree()
                control.outcome = PARTLY_LOADED
                transfer.run(bar.update)
                self.bytes_sent += transfer.bytes_sent
        self._reader.check_unchanged()
        control.share(self._reader.take_sums(), self._reader.check)

    def _fill_own(self, items: list[ReadItem]) -> None:
        """The items that this rank evaluates itself. All that read the model do so before any is written."""
        with self._publisher.gathers.agreeing():
            shares = [(item, self._evaluated(item)) for item in items if uses_model(item.source)]
        with torch.inference_mode():
            for item, share in shares:
                local(item.target).copy_(share)
        for item in items:
            if not uses_model(item.source):
                self._evaluate(item, local(item.target))

    def _evaluated(self, item: ReadItem) -> Tensor:
        source, share = operators.without_cast(item.source), torch.empty_like(local(item.target))
        if isinstance(source, LiveTensor) and _sharding(source.tensor) == _sharding(item.target):
            return share.copy_(local(source.tensor))
        self._evaluate(item._replace(source=with_live_values(item.source, self._publisher.gathers.whole)), share)
        return share

    def _evaluate(self, item: ReadItem, share: Tensor) -> None:
        place = locate(item.target)
        for box, start in pieces(*place) if place else ():
            self._publisher.scope.read(item.source, box, Box(start, box.size).of(share))

    def _plan(self, table: ShardingTable, tensors: dict[Hashable, Tensor]) -> list[Scatter]:
        control, files = self._control, self._reader.files
        names: list[_Name] = list(table.names())  # type: ignore[arg-type]
        resolved: list[TensorSource] = []

        def arrange(facts: list[tuple[bool, bool]]) -> tuple[bool, bool, list[_Entry], list[_Entry]]:
            on_gpu, distant = map(any, zip(*facts, strict=True))
            resolved.extend(self._resolved(key) for key, _ in names)
            from_root: list[_Entry] = []
            from_readers: list[_Entry] = []
            for number in sorted(range(len(names)), key=lambda number: sources.position(resolved[number])):
                source = resolved[number]
                anywhere = self._options.read_from != "rank0" and can_be_sent(source)
                entry = _Entry(number, source.dtype, views.file_order(source), source if anywhere else None)
                (from_readers if anywhere else from_root).append(entry)
            return on_gpu, distant, from_root, from_readers

        facts = any(t.is_cuda for t in tensors.values()), any(isinstance(file, RemoteFile) for file in files)
        on_gpu, distant, from_root, from_readers = control.share(facts, arrange)
        # A file object has one position, and a deflated member can only be read forwards.
        serial = any(not (file.local or isinstance(file, RemoteFile)) for file in files)
        serial |= any(blob.deflated_size is not None for blob in self._reader.names)
        device = wire_device(on_gpu, tensors.values())
        tuning = tune_load(self._options.buffer_bytes, distant=distant, device=device, ordered=serial)
        return [
            self._transfer(
                [(names[e.number], e, e.source or (resolved[e.number] if resolved else None)) for e in entries],
                *(members, table, tensors, device, tuning),
            )
            for entries, members in ((from_root, range(control.size)), (from_readers, self._members))
            if entries
        ]

    def _resolved(self, key: int | bytes) -> TensorSource:
        source = PublishedTensor(key, (), torch.uint8) if isinstance(key, int) else pickle.loads(key)
        return self._publisher.resolved(source)

    def _transfer(
        self,
        entries: list[tuple[_Name, _Entry, TensorSource | None]],
        members: Sequence[int],
        table: ShardingTable,
        tensors: dict[Hashable, Tensor],
        device: torch.device,
        tuning: Tuning,
    ) -> Scatter:
        control = self._control
        jobs: list[Job] = []
        dtypes: list[torch.dtype] = []
        shares: list[Tensor | None] = []
        read_from: list[TensorSource] = []
        for name, (_, dtype, order, _), source in entries:
            # A transposed tensor is moved in the order that it has in the file, into a transposed view.
            share = local(tensors[name]) if name in tensors else None
            for shard_map in table.shard_maps(name, members, order):
                jobs.append(Job(shard_map, dtype.itemsize))
                dtypes.append(dtype)
                shares.append(share.permute(order) if order and share is not None else share)
                if source is not None:
                    read_from.append(views.permuted(source, order))
        buckets = Planner(control.rank, members[0], control.hosts, tuning.bucket_bytes, gathering=False).plan(jobs)
        return Scatter(
            *(control, members, buckets, shares, dtypes, device, tuning),
            read=lambda requests: self._reader.read((read_from[job], box, out) for job, box, out in requests),
        )


def _sharding(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None)
