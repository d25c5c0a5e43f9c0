"""The buffers that a bucket passes through, and their sizes. All that differs between gloo and NCCL is here."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.memory import ByteBuffer, allocate

CPU = torch.device("cpu")

_MIB = 2**20


def wire_device(on_gpu: bool, tensors: Iterable[Tensor] = ()) -> torch.device:
    """Where this rank's data must be for the default group to send it. gloo sends host memory only.

    `on_gpu` says whether any rank has a CUDA tensor. Under NCCL the answer is the device that the group is bound to,
    or else the one that this rank's `tensors` are on, which need not be the current one.
    """
    group = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    backend = "nccl" * on_gpu if group is None else dist.get_backend_config()
    if "nccl" not in backend or ("gloo" in backend and not on_gpu):
        return CPU
    if group is not None and group.bound_device_id is not None:
        return group.bound_device_id
    current, used = torch.cuda.current_device(), {tensor.device.index for tensor in tensors if tensor.is_cuda}
    return torch.device("cuda", current if current in used or not used else min(used))


class Tuning(NamedTuple):
    """`bucket_bytes` and `lead` must be the same on all ranks."""

    bucket_bytes: int
    buffers: int
    """How many buckets the I/O rank holds at once."""
    threads: int
    """How many of them it reads at once."""
    lead: int
    """For how many buckets a rank posts its receives before the I/O rank has read them.

    It is zero under NCCL, whose watchdog would end the job if storage were slow.
    """


def tune(buffer_bytes: int, *, distant: bool, device: torch.device, ordered: bool, loading: bool) -> Tuning:
    """Divides the budget of host memory. `distant` is for an object store, `ordered` for I/O that cannot overlap.

    The host holds a bucket three times at worst: as it was read, as the storage client's copy, and packed for sending.
    A GPU does the packing itself, and takes data faster than several threads can read it from the page cache.
    """
    on_gpu = device.type == "cuda"
    if distant:
        buffers, threads, most, copies = 8, 6, 32 * _MIB, 3
    elif on_gpu and loading:
        buffers, threads, most, copies = 14, min(12, max(4, os.cpu_count() or 1)), 8 * _MIB, 2
    else:
        buffers, threads, most, copies = 4, 2, 16 * _MIB, 3
    bucket_bytes = min(most, buffer_bytes // (copies * buffers + 1))
    if on_gpu:  # torch rounds pinned memory up to a power of two
        bucket_bytes = 2 ** bucket_bytes.bit_length() // 2
    return Tuning(bucket_bytes, buffers, 1 if ordered else threads, 2 * buffers if loading and not on_gpu else 0)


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
            with torch.cuda.device(device):
                self.host = ByteBuffer(
                    torch.empty(chunk_bytes, dtype=torch.uint8, device=CPU, pin_memory=chunk_bytes > 0)
                )

    def _allocate(self, nbytes: int) -> ByteBuffer:
        memory = allocate((nbytes,), torch.uint8, self.device)
        if self._stream is not None:  # a failed transfer may free it while the stream still uses it
            memory.record_stream(self._stream)
        return ByteBuffer(memory)

    def holds(self, device: torch.device, chunk_bytes: int, scratch_bytes: int) -> bool:
        return device == self.device and chunk_bytes <= self.wire.nbytes and scratch_bytes <= self.scratch.nbytes

    def wait_for_caller(self) -> None:
        """Puts this buffer's work after all that the calling thread has queued on the device."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Work on the buffer goes in here, from any thread. Inference mode lets it write to every kind of tensor."""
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
