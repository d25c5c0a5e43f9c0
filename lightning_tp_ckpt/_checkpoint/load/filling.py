"""Fills the ranks' tensors from published expressions: plans who reads what, and runs the transfers."""

import math
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tp_ckpt._base.logs import progress_bar
from lightning_tp_ckpt._base.memory import ByteBuffer
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint.load.load_source import FileReaders, ServedSource
from lightning_tp_ckpt._checkpoint.load.publishing import SMALL_BYTES, Publisher
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._comm.planning.planner import Bucket, BucketPlanner, Job
from lightning_tp_ckpt._comm.planning.sharding_table import ShardingTable
from lightning_tp_ckpt._comm.planning.stripes import plan_striped_read
from lightning_tp_ckpt._comm.transport.connect import load_group
from lightning_tp_ckpt._comm.transport.shared_scatter import SharedScatter, share_memory
from lightning_tp_ckpt._comm.transport.staging import tune_load, tune_shared, wire_device
from lightning_tp_ckpt._comm.transport.transfer import Scatter
from lightning_tp_ckpt._deferred import operators, sources, views
from lightning_tp_ckpt._deferred.sources import (
    ChunkedTensor,
    FileTensor,
    InMemoryTensor,
    LiveTensor,
    PublishedTensor,
    TensorSource,
)
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.boxes import Box, Shape
from lightning_tp_ckpt._sharding.layout import local, locate, pieces, place_key
from lightning_tp_ckpt._storage.files import ObjectFile, RemoteFile

PARTLY_LOADED = "the model is partly loaded"

_LEAST_SHARED_BYTES = 4 * 2**20  # below it, mapping the memory costs more than it saves

_Name = tuple[int | bytes, int]
"""An expression's `_shared_key`, and a count that tells apart the tensors of one rank that it fills."""

_Entry = tuple[int, torch.dtype, Shape | None, TensorSource | None]
"""Rank 0's word on a tensor: its number, its dtype, its dims' order in the file, and its expression for readers."""


class ReadItem(NamedTuple):
    """A tensor, perhaps sharded, and the whole values that it is to get."""

    source: TensorSource
    target: Tensor


class _Facts(NamedTuple):
    """What is true of any rank. Reads are `ordered` in a file object, and in a deflated member of a zip file."""

    on_gpu: bool
    distant: bool
    ordered: bool


class _Work(NamedTuple):
    """The jobs of one transfer. For each: the dtype that travels, this rank's share, and on a reader its expression."""

    jobs: list[Job]
    dtypes: list[torch.dtype]
    shares: list[Tensor | None]
    sources: list[TensorSource]


class Filler:
    """Every rank makes one for a load, and makes the same calls."""

    def __init__(self, control: ControlGroup, options: Options, reader: Reader, publisher: Publisher) -> None:
        self._control, self._options, self._reader, self._publisher = control, options, reader, publisher
        self._shared_memory: ByteBuffer | None = None
        self.file_readers: list[FileReaders] = []
        """On rank 0: who reads each of the reader's files."""
        self.served: ServedSource | None = None
        self.bytes_sent = 0

    def close(self) -> None:
        self._shared_memory = None

    def fill(self, items: Iterable[ReadItem]) -> None:
        """Fills this rank's share of each item, and verifies what was read."""
        control = self._control
        counts: dict[int | bytes, int] = {}
        targets: dict[Hashable, Tensor] = {}
        own: list[ReadItem] = []
        for item in items:
            if (key := _shared_key(operators.without_cast(item.source))) is None:
                own.append(item)
            else:
                counts[key] = count = counts.get(key, 0) + 1
                targets[key, count] = item.target
        table = ShardingTable.collect(control, targets)
        self._fill_own(own)
        transfers = self._plan(table, targets)
        total = sum(b.program.chunk_bytes for transfer in transfers for b in transfer.buckets if b.io_rank == 0)
        with progress_bar(f"Loading {control.name}", total, control.rank == 0 and self._options.progress) as bar:
            for transfer in transfers:
                if isinstance(transfer, Scatter):
                    transfer.prepare()
                control.agree()
                control.outcome = PARTLY_LOADED
                transfer.run(bar.update)
                self.bytes_sent += transfer.bytes_sent
        self._reader.check_unchanged()
        control.share(self._reader.take_sums(), self._reader.check)

    def _fill_own(self, items: list[ReadItem]) -> None:
        """Fills the items that this rank evaluates itself. All that read the model do so before any is written."""
        with self._publisher.gathers.agreeing():
            shares = [(item, self._from_model(item)) for item in items if sources.uses_model(item.source)]
        with torch.inference_mode():
            for item, share in shares:
                local(item.target).copy_(share)
        for item in items:
            if not sources.uses_model(item.source):
                self._evaluate(item.source, item.target, local(item.target))

    def _from_model(self, item: ReadItem) -> Tensor:
        source, share = operators.without_cast(item.source), torch.empty_like(local(item.target))
        if isinstance(source, LiveTensor) and place_key(source.tensor) == place_key(item.target):
            return share.copy_(local(source.tensor))
        self._evaluate(self._publisher.gathers.with_values(item.source), item.target, share)
        return share

    def _evaluate(self, source: TensorSource, target: Tensor, share: Tensor) -> None:
        """Writes into `share` those values of `source` that this rank holds of `target`."""
        place = locate(target)
        for box, start in pieces(*place) if place else ():
            self._publisher.scope.read(source, box, Box(start, box.size).of(share))

    def _plan(self, table: ShardingTable, targets: dict[Hashable, Tensor]) -> list[Scatter | SharedScatter]:
        """Returns one transfer for each set of readers. Rank 0 sorts the tensors into them, in the file's order."""
        control, reader = self._control, self._reader
        names: list[_Name] = list(table.names())  # type: ignore[arg-type]
        resolved: dict[int, TensorSource] = {}

        def arrange(facts: list[_Facts]) -> tuple[_Facts, dict[FileReaders, list[_Entry]]]:
            resolved.update(enumerate(self._resolved(key) for key, _ in names))
            groups: dict[FileReaders, list[_Entry]] = {}
            for number, source in sorted(resolved.items(), key=lambda pair: sources.position(pair[1])):
                readers = self._readers_of(source)
                entry = number, source.dtype, views.file_order(source), None if readers == (0,) else source
                groups.setdefault(readers, []).append(entry)
            return _Facts(*map(any, zip(*facts, strict=True))), groups

        own = _Facts(
            any(tensor.is_cuda for tensor in targets.values()),
            any(isinstance(file, RemoteFile) for file in reader.files),
            any(isinstance(file, ObjectFile) for file in reader.files) or any(b.deflated_size for b in reader.names),
        )
        facts, groups = control.share(own, arrange)
        device = wire_device(facts.on_gpu, targets.values(), control.tensor_group)
        transfers = []
        for readers, entries in groups.items():
            members = load_group(control, readers) if isinstance(readers, str) else range(control.size)
            work = _Work([], [], [], [])
            for number, dtype, order, source in entries:
                source, name = source or resolved.get(number), names[number]
                share = None if (target := targets.get(name)) is None else local(target)
                # A transposed tensor is moved in the order that it has in the file, into a transposed view.
                for shard_map in table.shard_maps(name, members, order):
                    work.jobs.append(Job(shard_map, dtype.itemsize))
                    work.dtypes.append(dtype)
                    work.shares.append(share.permute(order) if order and share is not None else share)
                    if source is not None:
                        work.sources.append(views.permuted(source, order))
            transfer = self._transfer(
                work, members[:1] if isinstance(readers, str) else readers, members, facts, device
            )
            if self.served is not None:
                self.served.expect(_files_read(transfer.buckets, control.rank, work.sources))
            transfers.append(transfer)
        return transfers

    def _resolved(self, key: int | bytes) -> TensorSource:
        return self._publisher.sources[key] if isinstance(key, int) else self._publisher.resolved(pickle.loads(key))

    def _readers_of(self, source: TensorSource) -> FileReaders:
        """Returns the ranks that can read all of an expression's files, or rank 0 if it alone has the rest."""
        if type(source) is FileTensor:
            return self.file_readers[source.blob.file]
        # By identity, since the files of one checkpoint share a tuple that may be as long as the cluster is large.
        by_file = (self.file_readers[part.blob.file] for part in sources.stored_parts(source))
        readers, *others = {id(ranks): ranks for ranks in by_file}.values() or [(0,)]
        if others:
            ranks = ({0} if isinstance(each, str) else set(each) for each in (readers, *others))
            readers = tuple(sorted(set.intersection(*ranks)))
        return readers if readers == (0,) or _can_be_sent(source) else (0,)

    def _transfer(
        self, work: _Work, readers: Sequence[int], members: Sequence[int], facts: _Facts, device: torch.device
    ) -> Scatter | SharedScatter:
        """Chooses how the slices travel: from several readers, through shared memory, or from one reader."""
        control, (jobs, dtypes, shares, _) = self._control, work
        tuning = tune_load(
            self._options.buffer_bytes,
            distant=facts.distant,
            device=device,
            ordered=facts.ordered,
            readers=control.hosts.count(control.hosts[control.rank]) if len(members) == 1 else 1,
        )

        def read(requests: list[tuple[int, Box, Tensor]]) -> None:
            self._reader.read((work.sources[job], box, out) for job, box, out in requests)

        if len(readers) > 1:
            buckets, rounds = plan_striped_read(
                *(control.rank, readers, control.hosts, jobs),
                bucket_bytes=tuning.bucket_bytes,
                distant=facts.distant,
                undivided={job for job, source in enumerate(work.sources) if sources.is_read_whole(source)},
            )
            return Scatter(
                control, members, buckets, shares, dtypes, device, tuning, striped=True, rounds=rounds, read=read
            )
        is_one_host = len(members) == control.size > 1 and len(set(control.hosts)) == 1
        is_large = sum(math.prod(job.shard_map.shape) * job.itemsize for job in jobs) >= _LEAST_SHARED_BYTES
        memory = None
        if is_one_host and is_large and not (facts.on_gpu or facts.distant):
            shared = control.from_root(lambda: tune_shared(self._options.buffer_bytes, tuning))
            nbytes = shared.buffers * shared.bucket_bytes
            if self._shared_memory is None or self._shared_memory.nbytes < nbytes:
                self._shared_memory = share_memory(control, nbytes)
            memory, tuning = self._shared_memory, tuning if self._shared_memory is None else shared
        buckets = BucketPlanner(control.rank, control.hosts, jobs, gathering=False).plan(
            readers[0], tuning.bucket_bytes
        )
        if memory is not None:
            return SharedScatter(control, buckets, shares, dtypes, tuning, memory, read)
        return Scatter(control, members, buckets, shares, dtypes, device, tuning, read=read)


def _files_read(buckets: Iterable[Bucket], rank: int, by_job: Sequence[TensorSource]) -> Iterator[int]:
    """Yields the numbers of the files that a rank reads for its buckets."""
    for jobs, program, io_rank, _ in buckets:
        for job, chunk in zip(jobs, program.chunks, strict=True) if io_rank == rank else ():
            source = by_job[job]
            tiles = source.tiles if isinstance(source, ChunkedTensor) else [(chunk.box, source)]
            for tile in (tile for box, tile in tiles if box == chunk.box or box.overlap(chunk.box)):
                yield from (part.blob.file for part in sources.stored_parts(tile))


def _shared_key(source: TensorSource) -> int | bytes | None:
    """Returns a key that all ranks with this expression share, or `None` if this rank had better evaluate it."""
    if type(source) is PublishedTensor:
        return source.number
    is_published = any(type(leaf) is PublishedTensor for leaf in sources.leaves(source))
    return pickle.dumps(source) if is_published and _can_be_sent(source) else None


def _can_be_sent(source: TensorSource) -> bool:
    """Tells whether another rank can evaluate the expression without being sent much."""
    held = {id(leaf): leaf for leaf in sources.leaves(source) if isinstance(leaf, InMemoryTensor | LiveTensor)}.values()
    return not any(isinstance(leaf, LiveTensor) for leaf in held) and sum(map(sources.nbytes, held)) <= SMALL_BYTES
