"""Runs a plan: reads or writes on the I/O rank, overlapped with the transfers, through a few reused buffers."""

import collections
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import byte_view, flat_bytes
from lightning_tp_ckpt._base.workers import Workers
from lightning_tp_ckpt._comm.control import ControlGroup, collective_timeout, delivering
from lightning_tp_ckpt._comm.flow_control import FlowControl
from lightning_tp_ckpt._comm.planner import Bucket, Message, Part
from lightning_tp_ckpt._comm.staging import StagingBuffer, Tuning, typed
from lightning_tp_ckpt._sharding.boxes import Box, row_major

_IN_FLIGHT = 2  # buckets on the wire at once


@dataclass
class _Flight:
    """A bucket on its way through a stage."""

    bucket: Bucket
    stage: StagingBuffer
    io: Future[None] | None = None
    payloads: list[Tensor] = field(default_factory=list)
    staged: list[Message] = field(default_factory=list)
    junk: list[Tensor] = field(default_factory=list)
    chunks: list[Tensor] = field(default_factory=list)
    pending: list[Any] = field(default_factory=list)
    arriving: dict[int, Any] = field(default_factory=dict)


@dataclass
class Transfer:
    """One rank's side of a plan. `members` are the ranks that take part, the I/O rank first.

    For each job, `tensors` has this rank's share (`None` if it has none), and `dtypes` the dtype that travels.
    A failure on one rank does not strand the others: the I/O rank calls off what no rank has begun, all else goes on
    with junk, and `run` raises only once no peer waits for it.
    """

    control: ControlGroup
    members: Sequence[int]
    buckets: Sequence[Bucket]
    tensors: Sequence[Tensor | None]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    tuning: Tuning
    group: Any = None
    bytes_sent: int = 0

    def prepare(self, pool: list[StagingBuffer]) -> None:
        """Takes stages from the pool, or renews it. Call it before the ranks agree to start, since it may fail."""
        self._is_io_rank = self.control.rank == self.members[0]
        self._error: BaseException | None = None
        self._flights: dict[int, _Flight] = {}
        programs = [bucket.program for bucket in self.buckets]
        chunk_bytes = max((p.chunk_bytes for p in programs), default=0) if self._is_io_rank else 0
        scratch_bytes = max((p.scratch_bytes for p in programs), default=0)
        count = min(len(programs), self.tuning.stages if self._is_io_rank else _IN_FLIGHT + self.tuning.lead)
        if len(pool) < count or not all(stage.holds(self.device, chunk_bytes, scratch_bytes) for stage in pool):
            pool.clear()
            pool += [StagingBuffer(self.device, chunk_bytes, scratch_bytes) for _ in range(count)]
        self._stages = pool[:count]
        for stage in self._stages:
            stage.catch_up()

    def run(self, advance: Callable[[int], object]) -> None:
        """`advance` is told the size of each bucket that is done."""
        self._advance = advance
        flow = FlowControl(self.control, self.members, len(self.buckets), self.tuning.lead)
        self._workers = Workers(self.tuning.threads if self._is_io_rank and self.buckets else 0)
        self._stuck = False
        self._posted = 0
        self._group: Any = self.group or dist.group.WORLD
        flying: collections.deque[_Flight] = collections.deque()
        try:
            with delivering():
                for number in range(len(self.buckets)):
                    if len(flying) == _IN_FLIGHT:
                        self._land(flying.popleft())
                    if self._is_io_rank:
                        ready = self._ready(number) if self._error is None else None
                        flow.offer(number, ready if self._error is None else None)
                    else:
                        self._listen(flow, number)
                    if number >= flow.end:
                        break
                    flying.append(self._launch(self._flight(number)))
                    if not self._is_io_rank:
                        del self._flights[number]
                while flying:
                    self._land(flying.popleft())
                flow.flush()
            for flight in self._flights.values():
                if self._error is None:
                    self._await(flight)
        finally:
            for flight in self._flights.values():
                if flight.io is not None:
                    flight.io.cancel()
            self._workers.close(0 if self._stuck else self.control.io_timeout.total_seconds())
            self._flights.clear()
            self._stages.clear()
        if self._error is not None:
            raise self._error

    def _flight(self, number: int) -> _Flight:
        if number not in self._flights:
            self._flights[number] = _Flight(self.buckets[number], self._stages[number % len(self._stages)])
        return self._flights[number]

    def _listen(self, flow: FlowControl, number: int) -> None:
        """Waits for the I/O rank's word on a bucket, with the receives of those in the lead posted before and after."""
        while True:
            horizon = min(flow.end, min(flow.open_for, number + 1) + self.tuning.lead)
            while self.tuning.lead and self._posted < horizon:
                self._post_receives(self._flight(self._posted))
                self._posted += 1
            if number < flow.open_for or number >= flow.end:
                return
            flow.listen()

    def _post_receives(self, flight: _Flight) -> None:
        with flight.stage.active():
            self._before_transfers(flight)
            for op in flight.bucket.program.ops:
                if not op.send:
                    flight.arriving[op.message] = self._group.recv([flight.payloads[op.message]], op.peer, 0)

    def _await(self, flight: _Flight) -> bool:
        """Waits for the I/O rank's I/O on a bucket, and tells whether all is still well."""
        if flight.io is not None and self._error is None:
            try:
                self._error = flight.io.exception(self.control.io_timeout.total_seconds())
            except TimeoutError:
                self._stuck = True
                self._error = CheckpointError(f"storage made no progress for {self.control.io_timeout} (io_timeout)")
        return self._error is None

    def _succeeded(self, number: int) -> bool:
        flight = self._flights.get(number)
        return flight is not None and flight.io is not None and flight.io.done() and flight.io.exception() is None

    def _launch(self, flight: _Flight) -> _Flight:
        """Posts this rank's transfers, in the plan's order. A relay waits for a message before it passes it on."""
        group, arriving = self._group, flight.arriving
        posted = self._posted > 0
        with flight.stage.active():
            if not posted:
                self._before_transfers(flight)
            for op in flight.bucket.program.ops:
                payload = (flight.junk or flight.payloads)[op.message]
                if not op.send:
                    if not posted:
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
        """Where the part lies at this end of the wire: in the I/O rank's chunk, or in another rank's tensor."""
        return part.inside.of(flight.chunks[part.chunk]) if self._is_io_rank else self._share(flight, part)

    def _in_place(self, flight: _Flight, view: Tensor, part: Part) -> bool:
        return view.dtype == self._dtype(flight, part.chunk) and view.device == self.device and view.is_contiguous()

    def _lay_out(self, flight: _Flight) -> None:
        """Finds memory for each chunk and message: the tensor itself where possible, else the stage."""
        program = flight.bucket.program
        if self._is_io_rank:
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
        """On the I/O rank: waits until it can serve this bucket, and returns how many it can serve in all."""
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
        if not self._is_io_rank:
            self._lay_out(flight)
        elif self._error is not None:
            flight.junk = [flight.stage.scratch[: message.nbytes] for message in flight.bucket.program.messages]

    def _after_transfers(self, flight: _Flight) -> None:
        if not self._is_io_rank:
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
        if not self._is_io_rank:
            self._copy_or_carry_on(flight, packing=True)

    def _after_transfers(self, flight: _Flight) -> None:
        if self._is_io_rank and self._error is None:
            flight.io = self._workers.submit(lambda: self._drain(flight))

    def _drain(self, flight: _Flight) -> None:
        with flight.stage.active():
            self._copy(flight, packing=False)
            self._copy_own(flight, packing=True)
            flight.stage.download(flight.bucket.program.chunk_bytes)
            for chunk in self._on_host(flight):
                self.write(byte_view(chunk))
