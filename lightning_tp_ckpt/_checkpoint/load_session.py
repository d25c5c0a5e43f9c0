"""A checkpoint that is open on its readers, as all ranks see it."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import at_rate, in_units, log, progress_bar
from lightning_tp_ckpt._base.memory import byte_view, without_collection
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import freeze, tensors_in, thaw
from lightning_tp_ckpt._comm.control import ControlGroup
from lightning_tp_ckpt._comm.fetch_server import TensorFetchServer
from lightning_tp_ckpt._comm.planner import Job, Planner
from lightning_tp_ckpt._comm.sharding_table import ShardingTable
from lightning_tp_ckpt._comm.staging import StagingBuffer, Tuning, tune, wire_device
from lightning_tp_ckpt._comm.transport import Scatter
from lightning_tp_ckpt._deferred import sources
from lightning_tp_ckpt._deferred.sources import InMemoryTensor, TensorSource
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, real, source_of, supply_survivors
from lightning_tp_ckpt._formats.files import Location, RemoteFile, label
from lightning_tp_ckpt._formats.opening import open_checkpoint
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._sharding.layout import local

ReadItem = tuple[TensorSource, Tensor]

_TINY, _SMALL, _ALL_SMALL = 64 * 2**10, 2**20, 16 * 2**20
_SAMPLE, _REMOTE_SAMPLES = 256, 32


class LoadSession:
    """All ranks call the same methods in the same order, inside `control.together()`, and `close` at the end."""

    def __init__(self, location: Location, options: Options) -> None:
        self.control = ControlGroup("load", label(location), options.io_timeout)
        self.control.outcome = "nothing was loaded"
        self._location, self._options = location, options
        self._fetch_server: TensorFetchServer | None = None
        self._pool: list[StagingBuffer] = []  # the optimizer's transfer reuses the buffers of the weights'
        self._sent = 0
        self._started = time.perf_counter()
        self.reader = Reader(options.verify)

    @property
    def bytes_sent(self) -> int:
        return self._sent + (self._fetch_server.bytes_sent if self._fetch_server else 0)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @without_collection()
    def open(self, weights_only: bool, node: Hashable = None) -> Any:
        """Returns the checkpoint's contents on rank 0, and `None` elsewhere."""
        control = self.control
        options = self._options = control.assemble(self._options, node=node)
        self.reader = Reader(options.verify)
        neighbours = [rank for rank in range(control.size) if control.hosts[rank] == control.hosts[control.rank]]
        domains: dict[str, Sequence[int]] = {"rank0": range(control.size), "node": neighbours, "all": [control.rank]}
        self._members = domains[options.read_from]
        self._fetch_server = TensorFetchServer(control, self._read_whole)
        reads = control.rank == self._members[0]
        tree = open_checkpoint(self._location, self.reader, weights_only, options.verify).tree if reads else None
        if options.read_from != "rank0" and control.size > 1:
            control.share(self._fingerprint(tree) if reads else None, _require_same)
        return tree if control.rank == 0 else None

    def origin(self, tensor: Tensor) -> TensorSource:
        """On rank 0: where a tensor's values are, whether in the file or made since."""
        return source_of(tensor) or self.reader.hold(real(tensor))

    @without_collection()
    def publish(self, tree: Any, bulk: Callable[[Any], Iterable[Tensor]] = lambda _: (), lazy: bool = True) -> Any:
        """Gives every rank rank 0's `tree`, with small tensors as values.

        The tensors that `bulk` picks out, and large ones, arrive as lazy tensors, or else as their origins.
        """

        def token(tensor: Tensor) -> tuple[TensorSource, bool] | None:
            plain = (
                type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
            )
            return (
                (self.origin(tensor), id(tensor) in deferred) if plain or isinstance(tensor, DeferredTensor) else None
            )

        def pack() -> tuple[bytes, list[TensorSource], dict[int, bytes]]:
            deferred.update(map(id, bulk(tree)))
            frame, tokens = freeze(tree, token)
            small, total = {}, 0
            for number, (origin, is_bulk) in enumerate(tokens):
                size = sources.nbytes(origin)
                if not is_bulk and (size <= _TINY or (size <= _SMALL and total + size <= _ALL_SMALL)):
                    small[number], total = origin, total + size
            values = zip(small, self.reader.fetch_all(small.values()), strict=True)
            return frame, [origin for origin, _ in tokens], {number: bytes(byte_view(v)) for number, v in values}

        deferred: set[int] = set()
        frame, places, data = self.control.from_root(pack)
        values: list[Any] = []
        for number, origin in enumerate(places):
            if number in data:
                values.append(torch.empty(origin.shape, dtype=origin.dtype, device="cpu"))
                byte_view(values[-1])[:] = data[number]
            else:
                values.append(DeferredTensor(origin, self.fetch) if lazy else origin)
        return thaw(frame, values)

    def fetch(self, origin: TensorSource) -> Tensor:
        """One whole tensor, for this rank alone."""
        assert self._fetch_server is not None
        return self._fetch_server.fetch(origin)

    def fill(self, wants: Iterable[ReadItem]) -> None:
        """Fills this rank's share of each tensor from its origin, and verifies what was read."""
        control, counts = self.control, Counter[TensorSource]()
        tensors: dict[Any, Tensor] = {}
        for origin, tensor in wants:
            tensors[origin, counts[origin]] = tensor
            counts[origin] += 1
        table = ShardingTable.collect(control, tensors)
        names: list[Any] = sorted(table.names(), key=lambda name: sources.position(name[0]))  # type: ignore[index]
        facts = any(t.is_cuda for t in tensors.values()), any(isinstance(f, RemoteFile) for f in self.reader.files)
        on_gpu, distant = control.share(facts, lambda rows: tuple(map(any, zip(*rows, strict=True))))
        # A file object has one position, and a deflated member can only be read forwards.
        serial = any(not (file.local or isinstance(file, RemoteFile)) for file in self.reader.files)
        serial |= any(blob.deflated_size is not None for blob in self.reader.names)
        device = wire_device(on_gpu)
        tuning = tune(self._options.buffer_bytes, distant=distant, device=device, ordered=serial, loading=True)
        held = [name for name in names if isinstance(name[0], InMemoryTensor)]
        transfers = [
            self._transfer(some_names, members, table, tensors, device, tuning)
            for some_names, members in ((held, range(control.size)), (names[len(held) :], self._members))
            if some_names
        ]
        total = sum(bucket.program.chunk_bytes for transfer in transfers for bucket in transfer.buckets)
        with progress_bar(f"Loading {control.name}", total, control.rank == 0 and self._options.progress) as bar:
            for transfer in transfers:
                transfer.prepare(self._pool)
                control.agree()
                control.outcome = "the model is partly loaded"
                transfer.run(bar.update)
                self._sent += transfer.bytes_sent
        self.reader.check_unchanged()
        control.share(self.reader.take_sums(), self.reader.check)

    def finish(self) -> None:
        """Ends a load that went well. DeferredTensor tensors that anyone still holds get their values now."""
        supply_survivors(self.fetch, self.reader.fetch)
        self.control.agree()
        if self.control.rank == 0:
            log.info(
                f"Loaded {self.control.name} on {self.control.size} rank{'s' * (self.control.size > 1)}: rank 0 read "
                f"{at_rate(self.reader.bytes_read, self.seconds)} and sent {in_units(self.bytes_sent)}"
            )

    def close(self) -> None:
        if self._fetch_server is not None:
            self._fetch_server.close()
        self._pool.clear()
        self.reader.close()

    def _read_whole(self, origin: TensorSource) -> Tensor:
        return self.reader.fetch_all([origin])[0]

    @without_collection()
    def _transfer(
        self,
        names: list[Any],
        members: Sequence[int],
        table: ShardingTable,
        tensors: dict[Any, Tensor],
        device: torch.device,
        tuning: Tuning,
    ) -> Scatter:
        jobs: list[Job] = []
        tensor_sources: list[TensorSource] = []
        shares: list[Tensor | None] = []
        for name in names:
            # A transposed tensor is moved in the order that it has in the file, into a transposed view.
            order = sources.storage_order(name[0])
            share = local(tensors[name]) if name in tensors else None
            for shard_map in table.shard_maps(name, members, order):
                jobs.append(Job(shard_map, name[0].dtype.itemsize))
                tensor_sources.append(sources.permuted(name[0], order))
                shares.append(share.permute(order) if order and share is not None else share)
        buckets = Planner(self.control.rank, members[0], self.control.hosts, tuning.bucket_bytes, gathering=False).plan(
            jobs
        )
        dtypes = [source.dtype for source in tensor_sources]
        return Scatter(
            *(self.control, members, buckets, shares, dtypes, device, tuning),
            read=lambda requests: self.reader.read((tensor_sources[job], box, out) for job, box, out in requests),
        )

    def _fingerprint(self, tree: Any) -> bytes:
        """The index with its CRCs; for tensors that have none, a sample of each."""
        found = [origin for _, tensor in tensors_in(tree) if (origin := source_of(tensor)) is not None]
        digest = hashlib.sha256(repr(found).encode())
        blobs = [part.blob for origin in found for part in sources.stored_parts(origin) if part.blob.crc is None]
        if not all(file.local for file in self.reader.files):
            blobs = blobs[:: max(1, len(blobs) // _REMOTE_SAMPLES)]
        for blob in blobs:
            size = blob.deflated_size or blob.size
            digest.update(self.reader.files[blob.file].read(blob.start + size // 2, min(_SAMPLE, size - size // 2)))
        return digest.digest()


def _require_same(fingerprints: list[bytes | None]) -> None:
    if others := [rank for rank, value in enumerate(fingerprints) if value not in (None, fingerprints[0])]:
        raise CheckpointError(
            f"the readers do not see the same file: that of rank {format_list(others)} is different from rank 0's\n"
            'Copy it to every host again, or use read_from="rank0".'
        )
