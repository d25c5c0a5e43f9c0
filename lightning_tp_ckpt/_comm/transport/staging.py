"""The buffers that a bucket passes through, and their sizes. All that differs between gloo and NCCL is here."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.memory import CPU, ByteBuffer, allocate

_BUCKET = 8 * 2**20
_LEAST_BUFFERS, _MOST_BUFFERS = 4, 64
_LEAST_THREADS = 4  # on few cores too, since reads from a cold disk mostly wait


def wire_device(on_gpu: bool, tensors: Iterable[Tensor] = (), group: dist.ProcessGroup | None = None) -> torch.device:
    """Says where this rank's data must be for `group`, by default the world, to send it. gloo sends host memory only.

    `on_gpu` says whether any rank has a CUDA tensor. Under NCCL the answer is the device that the group is bound to,
    or else the one that this rank's `tensors` are on, which need not be the current one.
    """
    group = group or (dist.group.WORLD if dist.is_available() else None)
    backend = "nccl" * on_gpu if group is None else dist.get_backend_config(group)
    if "nccl" not in backend or ("gloo" in backend and not on_gpu):
        return CPU
    if group is not None and group.bound_device_id is not None:
        return group.bound_device_id
    current, used = torch.cuda.current_device(), {tensor.device.index for tensor in tensors if tensor.is_cuda}
    return torch.device("cuda", current if current in used or not used else min(used))


class Tuning(NamedTuple):
    """`bucket_bytes` depends on the settings alone, since it must be the same on all ranks."""

    bucket_bytes: int
    buffers: int
    """How many of its own buckets an I/O rank holds at once."""
    threads: int
    """How many of them it reads or writes at once."""


def tune_load(buffer_bytes: int, *, distant: bool, device: torch.device, ordered: bool, readers: int = 1) -> Tuning:
    """Divides the budget of host memory. `distant` is for an object store, `ordered` for reads that cannot overlap.

    The host holds a bucket three times at worst: as it was read, as the storage client's copy, and packed for sending.
    A GPU does the packing itself. Buckets stop growing at a size that suits the storage, so a larger budget buys more
    of them, and with them more reads in flight: from a disk, up to one for each core, or four, which are divided
    among the host's `readers` if each reads for itself alone.
    """
    on_gpu = device.type == "cuda"
    copies = 2 if on_gpu and not distant else 3
    bucket_bytes = min(_BUCKET, buffer_bytes // (copies * _LEAST_BUFFERS + 1))
    if on_gpu:  # torch rounds pinned memory up to a power of two
        bucket_bytes = 2 ** bucket_bytes.bit_length() // 2
    buffers = max(_LEAST_BUFFERS, min(_MOST_BUFFERS, (buffer_bytes // _BUCKET - 1) // copies))
    from_disk = max(2, max(_LEAST_THREADS, _cores()) // readers)
    threads = 1 if ordered else buffers - 2 if distant else min(buffers - 2, from_disk)
    return Tuning(bucket_bytes, min(buffers, threads + 4), threads)


def tune_shared(buffer_bytes: int, tuning: Tuning) -> Tuning:
    """Adapts a tuning to shared memory, where nothing is packed and the ranks take half the buffers at once."""
    bucket_bytes = max(16, tuning.bucket_bytes // 16 * 16)
    buffers = max(_LEAST_BUFFERS, min(2 * tuning.threads + 4, buffer_bytes // (2 * bucket_bytes)))
    return tuning._replace(bucket_bytes=bucket_bytes, buffers=buffers)


def page_bytes(buffer_bytes: int) -> int:
    """Returns the size of a save's buckets. It is a power of two, to which torch rounds pinned memory up."""
    return 2 ** min(_BUCKET, buffer_bytes // (5 * _LEAST_BUFFERS)).bit_length() // 2


def tune_save(buffer_bytes: int, staged_bytes: int, *, part_bytes: int, ordered: bool) -> Tuning:
    """Divides the budget for one writer, whose largest bucket takes `staged_bytes` as it arrives.

    `part_bytes` is the size of an upload's parts, or else zero. Each thread holds one, and the client a copy of it.
    """
    bucket_bytes = page_bytes(buffer_bytes)
    staged_bytes = max(1, 2 * bucket_bytes, staged_bytes)
    affordable = (buffer_bytes - 4 * bucket_bytes - 2 * staged_bytes) // (staged_bytes + 2 * part_bytes)
    threads = 1 if ordered else max(1, min(affordable, _MOST_BUFFERS if part_bytes else max(2, _cores())))
    return Tuning(bucket_bytes, threads + 2, threads)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pinned(nbytes: int, device: torch.device) -> ByteBuffer:
    """Allocates pinned host memory, without starting a context on any other GPU than `device`."""
    with torch.cuda.device(device):
        return ByteBuffer(torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=nbytes > 0))


class StagingBuffer:
    """The memory for one bucket, reused for bucket after bucket.

    `host` holds the chunks as the file has them, `wire` holds them where the process group can send them, and `scratch`
    holds packed messages. With gloo `host` and `wire` are one. With NCCL `host` is pinned, and copies, cuts and casts
    run on the device, on a stream of this buffer's own.
    """

    def __init__(self, device: torch.device, chunk_bytes: int, scratch_bytes: int) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.host = self.wire = self._allocate(chunk_bytes)
        self.scratch = self._allocate(scratch_bytes)
        if self._stream is not None:
            self.host = pinned(chunk_bytes, device)

    def _allocate(self, nbytes: int) -> ByteBuffer:
        memory = allocate((nbytes,), torch.uint8, self.device)
        if self._stream is not None:  # a failed transfer may free it while the stream still uses it
            memory.record_stream(self._stream)
        return ByteBuffer(memory)

    def wait_for_caller(self) -> None:
        """Puts this buffer's work after all that the calling thread has queued on the device."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds all work on the buffer, on any thread. Inference mode lets it write to every kind of tensor."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            # A new thread is on device 0, and asking for its stream there would start a context on that device.
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield

    def upload(self, nbytes: int) -> None:
        if self._stream is not None:
            self.wire.bytes(0, nbytes).copy_(self.host.bytes(0, nbytes), non_blocking=True)

    def download(self, nbytes: int) -> None:
        if self._stream is not None:
            self.host.bytes(0, nbytes).copy_(self.wire.bytes(0, nbytes), non_blocking=True)

    def synchronize(self) -> None:
        """Blocks until the device has done the queued work, after which the host may read or refill the buffer."""
        if self._stream is not None:
            self._stream.synchronize()
