"""Runs a plan: reads or writes on the I/O rank, overlapped with the transfers, through a few reused buffers."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._base.workers import StorageStalled, Workers, note_progress
from lightning_tp_ckpt._comm.control import ControlGroup, Lost, collective_timeout, delivering
from lightning_tp_ckpt._comm.flow_control import FlowControl
from lightning_tp_ckpt._comm.packing import BucketMemory, stand_ins
from lightning_tp_ckpt._comm.planner import Bucket, Op
from lightning_tp_ckpt._comm.staging import StagingBuffer, Tuning
from lightning_tp_ckpt._sharding.boxes import Box

_IN_FLIGHT = 2  # buckets on the wire at once


@dataclass
class _ActiveBucket:
    """A bucket from when it gets a staging buffer until it gives it up."""

    bucket: Bucket
    buffer: StagingBuffer
    io: Future[None] | None = None
    memory: BucketMemory | None = None
    payloads: list[Tensor] | None = None
    receives: dict[int, dist.Work] = field(default_factory=dict)  # by message
    sends: list[dist.Work] = field(default_factory=list)


@dataclass
class Transfer:
    """One rank's side of a plan. `members` are the ranks that take part, the I/O rank first.

    For each job, `tensors` has this rank's share (`None` if it has none), and `dtypes` the dtype that travels.
    `group` is a gloo group to use instead of the default one.

    A send or receive cannot be taken back, so a failure on one rank must not strand the others. The I/O rank calls off
    the buckets that no rank has begun, a rank that has failed does the rest with stand-in data, and `run` raises only
    once no peer waits for it.
    """

    control: ControlGroup
    members: Sequence[int]
    buckets: Sequence[Bucket]
    tensors: Sequence[Tensor | None]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    tuning: Tuning
    group: dist.ProcessGroup | None = None
    bytes_sent: int = 0

    def prepare(self, pool: list[StagingBuffer]) -> None:
        """Takes buffers from the pool, or renews it. Call it before the ranks agree to start, since it may fail."""
        self._is_io_rank = self.control.rank == self.members[0]
        self._error: Exception | None = None
        self._active: dict[int, _ActiveBucket] = {}
        programs = [bucket.program for bucket in self.buckets]
        chunk_bytes = max((p.chunk_bytes for p in programs), default=0) if self._is_io_rank else 0
        scratch_bytes = max((p.scratch_bytes for p in programs), default=0)
        count = min(len(programs), self.tuning.buffers if self._is_io_rank else _IN_FLIGHT + self.tuning.lead)
        if not all(buffer.holds(self.device, chunk_bytes, scratch_bytes) for buffer in pool):
            pool.clear()
        pool += [StagingBuffer(self.device, chunk_bytes, scratch_bytes) for _ in range(count - len(pool))]
        self._buffers = pool[:count]
        for buffer in self._buffers:
            buffer.wait_for_caller()
        # Tensors on any other GPU are copied on that one's default stream, which need not be the caller's.
        for device in {tensor.device for tensor in self.tensors if tensor is not None and tensor.is_cuda}:
            if device != self.device:
                torch.cuda.current_stream(device).synchronize()

    def run(self, advance: Callable[[int], object]) -> None:
        """`advance` is told the size of each bucket that is done."""
        self._advance = advance
        self._workers = Workers(min(self.tuning.threads, len(self.buckets)) if self._is_io_rank else 0)
        self._posted_ahead = 0
        try:
            self._move_buckets(FlowControl(self.control, self.members, len(self.buckets), self.tuning.lead))
            for active in self._active.values():
                self._wait_for_io(active)
        except Lost:
            if self._error is not None:
                self.control.abandon(self._error)
            raise
        finally:
            for active in self._active.values():
                if active.io is not None:
                    active.io.cancel()
            is_stuck = isinstance(self._error, StorageStalled)
            self._workers.close(0 if is_stuck else self.control.io_timeout.total_seconds())
            self._active.clear()
            buffers, self._buffers = self._buffers, []
        if self._error is not None:
            with self._keeping_errors():
                for buffer in buffers:  # buckets that were read ahead must not reach the tensors after this returns
                    buffer.synchronize()
            raise self._error

    def _move_buckets(self, flow: FlowControl) -> None:
        in_flight: collections.deque[_ActiveBucket] = collections.deque()
        for number in range(len(self.buckets)):
            if len(in_flight) == _IN_FLIGHT:
                self._complete(in_flight.popleft())
            if self._is_io_rank:
                ready = self._wait_until_ready(number) if self._error is None else None
                flow.offer(number, ready if self._error is None else None)
            else:
                self._wait_for_offer(flow, number)
            if number >= flow.end:
                break
            in_flight.append(active := self._activate(number))
            self._start(active)
            if not self._is_io_rank:
                del self._active[number]
        while in_flight:
            self._complete(in_flight.popleft())
        flow.flush()

    def _activate(self, number: int) -> _ActiveBucket:
        if number not in self._active:
            self._active[number] = _ActiveBucket(self.buckets[number], self._buffers[number % len(self._buffers)])
        return self._active[number]

    def _wait_for_offer(self, flow: FlowControl, number: int) -> None:
        """Blocks until the I/O rank says that this bucket is ready, or called off.

        Meanwhile it posts the receives of the next buckets, so that their sends need not wait.
        """
        while True:
            horizon = min(flow.end, min(flow.open_for, number + 1) + self.tuning.lead)
            while self.tuning.lead and self._posted_ahead < horizon:
                self._start(self._activate(self._posted_ahead), receives_only=True)
                self._posted_ahead += 1
            if number < flow.open_for or number >= flow.end:
                return
            flow.listen()

    def _start(self, active: _ActiveBucket, *, receives_only: bool = False) -> None:
        """Posts this rank's sends and receives in the plan's order, apart from receives that were posted ahead."""
        with active.buffer.active():
            if is_new := active.payloads is None:
                with self._keeping_errors():
                    self._before_messages(active)
                memory = active.memory if self._error is None else None
                active.payloads = memory.payloads if memory else stand_ins(active.bucket, active.buffer)
            for op in active.bucket.program.ops:
                if not op.send and is_new:
                    active.receives[op.message] = self._post(active, op)
                elif op.send and not receives_only:
                    self._wait_to_pass_on(active, op.message)
                    active.sends.append(self._post(active, op))
                    self.bytes_sent += active.bucket.program.messages[op.message].nbytes

    def _post(self, active: _ActiveBucket, op: Op) -> dist.Work:
        """If posting fails, the peer is still owed the message, so it is tried once more with stand-in data."""
        group = self.group or dist.group.WORLD
        assert group is not None and active.payloads is not None
        post = group.send if op.send else group.recv
        try:
            return post([active.payloads[op.message]], op.peer, 0)
        except Exception as error:
            if self.device.type == "cpu" and type(error) is RuntimeError:  # how gloo reports a closed connection
                raise Lost(str(error).splitlines()[0]) from error
            self._error = self._error or error
        with delivering():
            return post([stand_ins(active.bucket, active.buffer)[op.message]], op.peer, 0)

    def _wait_to_pass_on(self, active: _ActiveBucket, message: int) -> None:
        """A rank that relays a message must have received it."""
        if message in active.receives:
            self._wait_for_message(active.receives.pop(message))

    def _wait_for_message(self, work: dist.Work) -> None:
        """Under NCCL it is the current stream that waits, not the host."""
        with delivering():
            work.wait() if self.group is None else work.wait(collective_timeout())

    def _complete(self, active: _ActiveBucket) -> None:
        with active.buffer.active():
            for work in (*active.sends, *active.receives.values()):
                self._wait_for_message(work)
            with self._keeping_errors():
                if self._error is None and active.memory is not None:
                    self._after_messages(active, active.memory)
        with self._keeping_errors():
            active.buffer.synchronize()
            if self._error is None:
                self._after_device(active)
            self._advance(active.bucket.program.chunk_bytes)

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """For this rank's own work. Its first error is raised when the transfer has ended."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _wait_for_io(self, active: _ActiveBucket) -> None:
        if active.io is not None and self._error is None:
            with self._keeping_errors():
                self._workers.result(active.io, self.control.io_timeout)

    def _io_succeeded(self, number: int) -> bool:
        io = self._active[number].io if number in self._active else None
        return io is not None and io.done() and io.exception() is None

    def _lay_out(self, active: _ActiveBucket) -> BucketMemory:
        active.memory = BucketMemory(
            active.bucket, active.buffer, self.tensors, self.dtypes, is_io_rank=self._is_io_rank
        )
        return active.memory

    def _wait_until_ready(self, number: int) -> int:
        """On the I/O rank: blocks until it can serve this bucket, and returns how many it can serve in all."""
        raise NotImplementedError

    def _before_messages(self, active: _ActiveBucket) -> None:
        raise NotImplementedError

    def _after_messages(self, active: _ActiveBucket, memory: BucketMemory) -> None:
        raise NotImplementedError

    def _after_device(self, active: _ActiveBucket) -> None:
        pass


@dataclass
class Scatter(Transfer):
    """From the file to the ranks. `read` fills host tensors with boxes of jobs, and may run on several threads."""

    read: Callable[[list[tuple[int, Box, Tensor]]], None] = field(kw_only=True)

    def _wait_until_ready(self, number: int) -> int:
        self._active.pop(number - _IN_FLIGHT, None)
        for ahead in range(number, min(len(self.buckets), max(0, number - _IN_FLIGHT + 1) + len(self._buffers))):
            if ahead not in self._active:
                active = self._activate(ahead)
                active.io = self._workers.submit(functools.partial(self._read_bucket, active))
        self._wait_for_io(self._active[number])
        while self._io_succeeded(number):
            number += 1
        return number

    def _read_bucket(self, active: _ActiveBucket) -> None:
        jobs, program = active.bucket
        with active.buffer.active():
            memory = self._lay_out(active)
            self.read([(jobs[c.job], c.box, out) for c, out in zip(program.chunks, memory.chunks, strict=True)])
            note_progress()  # a read that was given up on must not reach the tensors when it ends after all
            active.buffer.upload(program.chunk_bytes)
            memory.pack()
            memory.take_own()

    def _before_messages(self, active: _ActiveBucket) -> None:
        if not self._is_io_rank:
            self._lay_out(active)

    def _after_messages(self, active: _ActiveBucket, memory: BucketMemory) -> None:
        if not self._is_io_rank:
            memory.unpack()


@dataclass
class Gather(Transfer):
    """From the ranks to the file. `write` gets the chunks in order, on one thread."""

    write: Callable[[memoryview], None] = field(kw_only=True)

    def _wait_until_ready(self, number: int) -> int:
        count = len(self._buffers)
        if number >= count:
            self._wait_for_io(self._active[number - count])
            del self._active[number - count]
        number += 1
        while number < len(self.buckets) and (number < count or self._io_succeeded(number - count)):
            number += 1
        return number

    def _before_messages(self, active: _ActiveBucket) -> None:
        memory = self._lay_out(active)
        if not self._is_io_rank:
            memory.pack()

    def _after_messages(self, active: _ActiveBucket, memory: BucketMemory) -> None:
        if self._is_io_rank:
            memory.unpack()
            memory.give_own()
            active.buffer.download(active.bucket.program.chunk_bytes)

    def _after_device(self, active: _ActiveBucket) -> None:
        if self._is_io_rank and active.memory is not None:
            active.io = self._workers.submit(functools.partial(self._write_chunks, active.memory.chunks))

    def _write_chunks(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            self.write(byte_view(chunk))
