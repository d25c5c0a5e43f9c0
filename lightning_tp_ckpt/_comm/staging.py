"""The buffers that a bucket passes through. All that differs between gloo and NCCL is here."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.memory import allocate

CPU = torch.device("cpu")


def wire_device(on_gpu: bool) -> torch.device:
    """Where a tensor must be for the default group to send it. gloo sends host memory only."""
    backend = dist.get_backend_config() if dist.is_available() and dist.is_initialized() else "nccl" * on_gpu
    if "nccl" in backend and (on_gpu or "gloo" not in backend):
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


class Tuning(NamedTuple):
    bucket_bytes: int
    stages: int
    threads: int
    lead: int
    """For how many buckets a rank posts its receives before the I/O rank is ready. None under NCCL's timeout."""


def tune(buffer_bytes: int, *, distant: bool, device: torch.device, ordered: bool, loading: bool) -> Tuning:
    """Divides the budget. A stage holds a bucket three times at worst: as read, as a client's copy, and packed.

    On a CPU, larger buckets than these gain nothing. A GPU or a distant store needs large requests, and several.
    """
    stages, threads, most = (8, 6, 32 * 2**20) if distant else (4, 2, 16 * 2**20)
    if device.type == "cuda":
        stages, threads, most = max(stages, 6), max(threads, 4), 32 * 2**20
    lead = 2 * stages if loading and device.type == "cpu" else 0
    return Tuning(min(most, buffer_bytes // (3 * stages + 1)), stages, 1 if ordered else threads, lead)


class StagingBuffer:
    """One bucket's worth of buffers, reused for bucket after bucket.

    `host` faces the file and `wire` the network. With gloo they are one buffer. With NCCL `host` is pinned, and
    copies, cuts and casts run on the device, on a stream of the stage's own.
    """

    def __init__(self, device: torch.device, chunk_bytes: int, scratch_bytes: int) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream is None:
            self.host = self.wire = allocate((chunk_bytes,), torch.uint8)
        else:
            self.host = torch.empty(chunk_bytes, dtype=torch.uint8, device="cpu", pin_memory=chunk_bytes > 0)
            self.wire = allocate((chunk_bytes,), torch.uint8, device)
        self.scratch = allocate((scratch_bytes,), torch.uint8, device)

    def holds(self, device: torch.device, chunk_bytes: int, scratch_bytes: int) -> bool:
        return device == self.device and chunk_bytes <= self.wire.nbytes and scratch_bytes <= self.scratch.nbytes

    def catch_up(self) -> None:
        """Puts the stage's work after all that the caller has queued on the device."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Work on the stage goes in here, from any thread. Inference mode lets it write to every kind of tensor."""
        with torch.inference_mode(), contextlib.ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def upload(self, nbytes: int) -> None:
        if self._stream is not None:
            self.wire[:nbytes].copy_(self.host[:nbytes], non_blocking=True)

    def download(self, nbytes: int) -> None:
        if self._stream is not None:
            self.host[:nbytes].copy_(self.wire[:nbytes], non_blocking=True)
        self.settle()

    def settle(self) -> None:
        """Waits until the buffers may be reused."""
        if self._stream is not None:
            self._stream.synchronize()


def typed(buffer: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A view of a byte buffer, from `offset` bytes on."""
    return buffer.view(dtype).as_strided(size, stride, offset // dtype.itemsize)
