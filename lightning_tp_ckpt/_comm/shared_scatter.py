"""The transfer of a load among CPU ranks on one host, through memory that they all map instead of through sockets.

Rank 0 reads buckets into a ring of buffers, and every rank copies its slices out of them. A socket would copy each
slice twice more. The plan is that of any other load, and the ranks' rounds of agreement are all the flow control.
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tp_ckpt._base.memory import ByteBuffer
from lightning_tp_ckpt._base.workers import StorageStalled, Workers, note_progress
from lightning_tp_ckpt._comm.control import ControlGroup
from lightning_tp_ckpt._comm.planner import Bucket, Part
from lightning_tp_ckpt._comm.staging import Tuning
from lightning_tp_ckpt._sharding.boxes import Box


def share_memory(control: ControlGroup, nbytes: int) -> ByteBuffer | None:
    """Every rank calls it, and all get the same memory, or `None` if any cannot map it, as from another container.

    The memory has no name in any file system, so it goes with its last user, even one that is killed.
    """
    with contextlib.ExitStack() as stack:

        def create() -> tuple[str, str] | None:
            with contextlib.suppress(AttributeError, OSError):
                descriptor = os.memfd_create(token := secrets.token_hex(16))
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, nbytes)
                return f"/proc/{os.getpid()}/fd/{descriptor}", token
            return None

        offer, memory = control.from_root(create), None
        with contextlib.suppress(OSError, RuntimeError):
            if offer is not None and offer[1] in os.readlink(offer[0]):
                memory = ByteBuffer(torch.from_file(offer[0], True, nbytes, dtype=torch.uint8, device="cpu"))
        return memory if control.share(memory is not None, all) else None


@dataclass
class SharedScatter:
    """As `Scatter` from rank 0 to all ranks. `memory` has room for `tuning.buffers` buckets."""

    control: ControlGroup
    buckets: Sequence[Bucket]
    tensors: Sequence[Tensor | None]
    dtypes: Sequence[torch.dtype]
    tuning: Tuning
    memory: ByteBuffer
    read: Callable[[list[tuple[int, Box, Tensor]]], None]
    bytes_sent: int = 0

    def run(self, advance: Callable[[int], object]) -> None:
        control, done, patience = self.control, 0, self.control.io_timeout.total_seconds()
        self._workers = Workers(0 if control.rank else self.tuning.threads)
        self._reads: list[Future[None]] = []
        self._is_stuck = False
        try:
            while done < len(self.buckets):
                ready = control.from_root(functools.partial(self._read_ahead, done))
                for bucket in self.buckets[done:ready]:
                    program = bucket.program
                    if control.rank:
                        self._copy_out(bucket, [part for message in program.messages for part, _ in message.parts])
                    else:
                        self.bytes_sent += sum(message.nbytes for message in program.messages)
                        advance(program.chunk_bytes)
                done = ready
        finally:
            for read in self._reads[done:]:
                read.cancel()
            self._workers.close(0 if self._is_stuck else patience)

    def _read_ahead(self, done: int) -> int:
        """On rank 0, once all ranks have their slices of `done` buckets. Returns how many buckets have been read."""
        reads, count = self._reads, self.tuning.buffers
        for bucket in self.buckets[len(reads) : done + count]:
            reads.append(self._workers.submit(functools.partial(self._read_bucket, bucket)))
        try:
            self._workers.result(reads[done], self.control.io_timeout)
        except StorageStalled:
            self._is_stuck = True
            raise
        # The other ranks get half of the ring at most, so that reading goes on in the rest.
        ready, most = done + 1, min(len(reads), done + count // 2)
        while ready < most and reads[ready].done() and reads[ready].exception() is None:
            ready += 1
        return ready

    def _read_bucket(self, bucket: Bucket) -> None:
        jobs, program, *_ = bucket
        shared = {part.chunk for message in program.messages for part, _ in message.parts}
        in_place: dict[int, Tensor] = {}
        with torch.inference_mode():  # may write to every kind of tensor
            for part in program.own:
                chunk = program.chunks[part.chunk]
                if part.chunk not in shared and part.inside.size == chunk.box.size:
                    share = self._share(bucket, part)
                    if share.is_cpu and share.dtype == self.dtypes[jobs[chunk.job]] and share.is_contiguous():
                        in_place[part.chunk] = share
            self.read(
                [
                    (jobs[chunk.job], chunk.box, in_place[n] if n in in_place else self._chunk(bucket, n))
                    for n, chunk in enumerate(program.chunks)
                ]
            )
        note_progress()  # a read that was given up on must not reach the tensors when it ends after all
        self._copy_out(bucket, [part for part in program.own if part.chunk not in in_place])

    def _copy_out(self, bucket: Bucket, parts: list[Part]) -> None:
        with torch.inference_mode():
            for part in parts:
                self._share(bucket, part).copy_(part.inside.of(self._chunk(bucket, part.chunk)))

    def _chunk(self, bucket: Bucket, number: int) -> Tensor:
        chunk = bucket.program.chunks[number]
        start = bucket.round % self.tuning.buffers * self.tuning.bucket_bytes
        return self.memory.tensor(start + chunk.offset, chunk.box.size, self.dtypes[bucket.jobs[chunk.job]])

    def _share(self, bucket: Bucket, part: Part) -> Tensor:
        tensor = self.tensors[bucket.jobs[bucket.program.chunks[part.chunk].job]]
        assert tensor is not None
        return part.local.of(tensor)
