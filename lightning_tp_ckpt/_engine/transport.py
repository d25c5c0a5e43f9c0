"""Runs a plan: reads or writes on the hub, overlapped with the transfers, through a few reused buffers."""

import collections
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.boxes import Box, row_major
from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import byte_view, flat_bytes
from lightning_tp_ckpt._base.workers import Workers
from lightning_tp_ckpt._engine.plan import Bucket, Message, Part
from lightning_tp_ckpt._engine.staging import Stage, typed
from lightning_tp_ckpt._engine.team import Team, collective_timeout, delivering, tree_neighbours

_IN_FLIGHT = 2  # buckets on the wire at once
_STOP = -1


class Tuning(NamedTuple):
    bucket_bytes: int
    stages: int
    threads: int


def tune(buffer_bytes: int, *, distant: bool, device: torch.device, ordered: bool = False) -> Tuning:
    """Divides the budget. A stage holds a bucket three times at worst: as read, as a client's copy, and packed.

    On a CPU the buffers should stay in its cache; a GPU or a distant store needs large requests, and several.
    """
    stages, threads, most = (8, 6, 32 * 2**20) if distant else (4, 2, 8 * 2**20)
    if device.type == "cuda":
        stages, threads, most = max(stages, 6), max(threads, 4), 32 * 2**20
    return Tuning(min(most, buffer_bytes // (3 * stages + 1)), stages, 1 if ordered else threads)


class _Gate:
    """Tells the ranks how many buckets the hub is ready for, so that none waits for storage inside a transfer."""

    def __init__(self, team: Team, members: Sequence[int]) -> None:
        self._team, self._tag = team, team.new_tag()
        self._parent, self._children = tree_neighbours(members, team.rank)
        self._sent: collections.deque[Any] = collections.deque()
        self.open_for = 0

    def announce(self, count: int) -> None:
        self.open_for = count
        self.flush(keep=2 * _IN_FLIGHT)
        for child in self._children:
            self._sent.append(self._team.group.send([torch.tensor([count], device="cpu")], child, self._tag))

    def listen(self) -> None:
        token = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._team.group.recv([token], self._parent, self._tag).wait(self._team.patience)
        self.announce(int(token))

    def flush(self, keep: int = 0) -> None:
        while len(self._sent) > keep:
            self._sent.popleft().wait(self._team.patience)


@dataclass
class _Flight:
    """A bucket on its way through a stage."""

    bucket: Bucket
    stage: Stage
    io: Future[None] | None = None
    payloads: list[Tensor] = field(default_factory=list)
    staged: list[Message] = field(default_factory=list)
    chunks: list[Tensor] = field(default_factory=list)
    pending: list[Any] = field(default_factory=list)


@dataclass
class Transfer:
    """One rank's side of a plan. `members` are the ranks that take part, the hub first.

    For each job, `tensors` has this rank's share (`None` if it has none), and `dtypes` the dtype that travels.
    A failure on one rank does not strand the others: the hub calls the rest off, any other rank carries on with
    junk, and `run` raises only once no peer waits for it.
    """

    team: Team
    members: Sequence[int]
    buckets: Sequence[Bucket]
    tensors: Sequence[Tensor | None]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    tuning: Tuning
    group: Any = None
    bytes_sent: int = 0

    def prepare(self) -> None:
        """Allocates. Call it before the ranks agree to start, since it may fail."""
        self._is_hub = self.team.rank == self.members[0]
        self._error: BaseException | None = None
        self._flights: dict[int, _Flight] = {}
        programs = [bucket.program for bucket in self.buckets]
        chunk_bytes = max((p.chunk_bytes for p in programs), default=0) if self._is_hub else 0
        scratch_bytes = max((p.scratch_bytes for p in programs), default=0)
        count = min(len(programs), self.tuning.stages if self._is_hub else _IN_FLIGHT)
        self._stages = [Stage(self.device, chunk_bytes, scratch_bytes) for _ in range(count)]

    def run(self, advance: Callable[[int], object]) -> None:
        """`advance` is told the size of each bucket that is done."""
        self._advance = advance
        gate = _Gate(self.team, self.members)
        self._workers = Workers(self.tuning.threads if self._is_hub and self.buckets else 0)
        self._stuck = False
        flying: collections.deque[_Flight] = collections.deque()
        try:
            with delivering():
                for number in range(len(self.buckets)):
                    if len(flying) == _IN_FLIGHT:
                        self._land(flying.popleft())
                    if self._is_hub:
                        ready = self._ready(number)
                        if self._error is not None and gate.open_for <= number:
                            gate.announce(_STOP)
                        elif ready > gate.open_for <= number:
                            gate.announce(ready)
                    elif gate.open_for <= number:
                        gate.listen()
                    if gate.open_for == _STOP:
                        break
                    flying.append(self._launch(self._flight(number)))
                    if not self._is_hub:
                        del self._flights[number]
                while flying:
                    self._land(flying.popleft())
                gate.flush()
            for flight in self._flights.values():
                if self._error is None:
                    self._await(flight)
        finally:
            for flight in self._flights.values():
                if flight.io is not None:
                    flight.io.cancel()
            self._workers.close(0 if self._stuck else self.team.io_timeout.total_seconds())
            self._flights.clear()
            self._stages.clear()
        if self._error is not None:
            raise self._error

    def _flight(self, number: int) -> _Flight:
        if number not in self._flights:
            self._flights[number] = _Flight(self.buckets[number], self._stages[number % len(self._stages)])
        return self._flights[number]

    def _await(self, flight: _Flight) -> bool:
        """Waits for the hub's I/O on a bucket, and tells whether all is still well."""
        if flight.io is not None and self._error is None:
            try:
                self._error = flight.io.exception(self.team.io_timeout.total_seconds())
            except TimeoutError:
                self._stuck = True
                self._error = CheckpointError(f"storage made no progress for {self.team.io_timeout} (io_timeout)")
        return self._error is None

    def _succeeded(self, number: int) -> bool:
        flight = self._flights.get(number)
        return flight is not None and flight.io is not None and flight.io.done() and flight.io.exception() is None

    def _launch(self, flight: _Flight) -> _Flight:
        """Posts this rank's transfers, in the plan's order. A relay waits for a message before it passes it on."""
        group: Any = self.group or dist.group.WORLD
        with flight.stage.active():
            self._before_transfers(flight)
            arriving: dict[int, Any] = {}
            for op in flight.bucket.program.ops:
                payload = flight.payloads[op.message]
                if not op.send:
                    arriving[op.message] = group.recv([payload], op.peer, 0)
                    continue
                if op.message in arriving:
                    arriving.pop(op.message).wait()
                flight.pending.append(group.send([payload], op.peer, 0))
                self.bytes_sent += payload.nbytes
            flight.pending += arriving.values()
        return flight

    def _land(self, flight: _Flight) -> None:
        with flight.stage.active():
            for work in flight.pending:
                work.wait(*([collective_timeout()] if self.group else []))
            self._after_transfers(flight)
            flight.stage.settle()
        self._advance(flight.bucket.program.chunk_bytes)

    def _dtype(self, flight: _Flight, chunk: int) -> torch.dtype:
        return self.dtypes[flight.bucket.jobs[flight.bucket.program.chunks[chunk].job]]

    def _share(self, flight: _Flight, part: Part) -> Tensor:
        """Where the part lies in this rank's own tensor."""
        tensor = self.tensors[flight.bucket.jobs[flight.bucket.program.chunks[part.chunk].job]]
        assert tensor is not None
        return part.local.of(tensor)

    def _home(self, flight: _Flight, part: Part) -> Tensor:
        """Where the part lies at this end of the wire: in the hub's chunk, or in another rank's tensor."""
        return part.inside.of(flight.chunks[part.chunk]) if self._is_hub else self._share(flight, part)

    def _in_place(self, flight: _Flight, view: Tensor, part: Part) -> bool:
        return view.dtype == self._dtype(flight, part.chunk) and view.device == self.device and view.is_contiguous()

    def _lay_out(self, flight: _Flight) -> None:
        """Finds memory for each chunk and message: the tensor itself where possible, else the stage."""
        program = flight.bucket.program
        if self._is_hub:
            whole = {p.chunk: p for p in program.own if p.inside.size == program.chunks[p.chunk].box.size}
            for number in range(len(program.chunks)):
                own = self._share(flight, whole[number]) if number in whole and self.device.type == "cpu" else None
                direct = own is not None and self._in_place(flight, own, whole[number])
                flight.chunks.append(own if direct else self._buffered(flight, number, flight.stage.wire))  # type: ignore[arg-type]
        for message in program.messages:
            part = message.parts[0][0]
            if len(message.parts) == 1 and self._in_place(flight, view := self._home(flight, part), part):
                flight.payloads.append(flat_bytes(view))
            else:
                flight.payloads.append(flight.stage.scratch[message.scratch : message.scratch + message.nbytes])
                flight.staged.append(message)

    def _buffered(self, flight: _Flight, number: int, buffer: Tensor) -> Tensor:
        chunk = flight.bucket.program.chunks[number]
        return typed(buffer, chunk.offset, chunk.box.size, row_major(chunk.box.size), self._dtype(flight, number))

    def _on_host(self, flight: _Flight) -> list[Tensor]:
        if self.device.type == "cpu":
            return flight.chunks
        return [self._buffered(flight, number, flight.stage.host) for number in range(len(flight.chunks))]

    def _copy(self, flight: _Flight, *, packing: bool) -> None:
        """Packs the staged messages, or unpacks them."""
        for message in flight.staged:
            for part, offset in message.parts:
                size, dtype = part.inside.size, self._dtype(flight, part.chunk)
                packed = typed(flight.stage.scratch, message.scratch + offset, size, row_major(size), dtype)
                home = self._home(flight, part)
                packed.copy_(home) if packing else home.copy_(packed)

    def _copy_or_carry_on(self, flight: _Flight, *, packing: bool) -> None:
        try:
            self._copy(flight, packing=packing)
        except Exception as error:
            self._error = self._error or error

    def _copy_own(self, flight: _Flight, *, packing: bool) -> None:
        for part in flight.bucket.program.own:
            share, home = self._share(flight, part), self._home(flight, part)
            if share.data_ptr() != home.data_ptr():
                home.copy_(share) if packing else share.copy_(home)

    def _ready(self, number: int) -> int:
        """On the hub: waits until it can serve this bucket, and returns how many it can serve in all."""
        raise NotImplementedError

    def _before_transfers(self, flight: _Flight) -> None:
        raise NotImplementedError

    def _after_transfers(self, flight: _Flight) -> None:
        raise NotImplementedError


@dataclass
class Scatter(Transfer):
    """From the file to the ranks. `read` fills host tensors with boxes of jobs, and may run on several threads."""

    read: Callable[[list[tuple[int, Box, Tensor]]], None] = field(kw_only=True)

    def _ready(self, number: int) -> int:
        self._flights.pop(number - _IN_FLIGHT, None)
        end = min(len(self.buckets), max(0, number - _IN_FLIGHT + 1) + len(self._stages))
        for ahead in range(number, end):
            if ahead not in self._flights and self._error is None:
                flight = self._flight(ahead)
                flight.io = self._workers.submit(lambda flight=flight: self._fill(flight))  # type: ignore[misc]
        self._await(self._flights[number])
        while self._succeeded(number):
            number += 1
        return number

    def _fill(self, flight: _Flight) -> None:
        jobs, program = flight.bucket
        with flight.stage.active():
            self._lay_out(flight)
            self.read([(jobs[c.job], c.box, out) for c, out in zip(program.chunks, self._on_host(flight), strict=True)])
            flight.stage.upload(program.chunk_bytes)
            self._copy(flight, packing=True)
            self._copy_own(flight, packing=False)

    def _before_transfers(self, flight: _Flight) -> None:
        if not self._is_hub:
            self._lay_out(flight)

    def _after_transfers(self, flight: _Flight) -> None:
        if not self._is_hub:
            self._copy_or_carry_on(flight, packing=False)


@dataclass
class Gather(Transfer):
    """From the ranks to the file. `write` gets the chunks in order."""

    write: Callable[[memoryview], None] = field(kw_only=True)

    def _ready(self, number: int) -> int:
        count = len(self._stages)
        if number >= count and self._await(self._flights[number - count]):
            del self._flights[number - count]
        number += 1
        while number < len(self.buckets) and (number < count or self._succeeded(number - count)):
            number += 1
        return number

    def _before_transfers(self, flight: _Flight) -> None:
        self._lay_out(flight)
        if not self._is_hub:
            self._copy_or_carry_on(flight, packing=True)

    def _after_transfers(self, flight: _Flight) -> None:
        if self._is_hub and self._error is None:
            flight.io = self._workers.submit(lambda: self._drain(flight))

    def _drain(self, flight: _Flight) -> None:
        with flight.stage.active():
            self._copy(flight, packing=False)
            self._copy_own(flight, packing=True)
            flight.stage.download(flight.bucket.program.chunk_bytes)
            for chunk in self._on_host(flight):
                self.write(byte_view(chunk))
