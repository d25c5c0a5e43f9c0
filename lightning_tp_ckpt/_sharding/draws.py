"""Gives each shard of a tensor random numbers of its own, although the ranks that share it have equal generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from isal.isal_zlib import crc32
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _random

from lightning_tp_ckpt._base.generators import set_torch_state, torch_state
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._sharding.layout import sharded_axes

own_streams = 0  # how many this process has begun


@contextlib.contextmanager
def own_stream(place: list[int], device: torch.device) -> Iterator[None]:
    """Makes the body draw numbers that follow from the shared generator and `place`.

    The shared generator moves on by one draw, however many the body makes, so it stays equal on all ranks.
    """
    global own_streams
    own_streams += 1
    state = torch_state(device)
    seed = crc32(repr(place).encode(), crc32(byte_view(state)))
    torch.cuda.manual_seed(seed) if device.type == "cuda" else torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        set_torch_state(state, device)
        torch.rand(1, device=device)


def track_dtensors(mesh: DeviceMesh) -> contextlib.ExitStack:
    """Gives torch the tracker that its random operations on DTensors consult. Closing the result takes it back.

    Left alone on CUDA, the first such operation would broadcast rank 0's generator to the whole world: replicas would
    share masks, and stages that draw nothing would never answer. On CPUs torch has none, and all shards draw alike.
    """
    undo = contextlib.ExitStack()
    undo.callback(setattr, _random, "_rng_tracker", before := _random._rng_tracker)
    if mesh.device_type == "cpu":
        _random._rng_tracker = _CpuTracker()  # type: ignore[assignment]
    elif before is None or isinstance(before, _CpuTracker):
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
    return undo


class _CpuTracker:
    distribute_region_enabled = True

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        if torch.compiler.is_compiling():  # the operation is only being traced
            yield
            return
        coordinate = spec.mesh.get_coordinate()
        place = [coordinate[axis] for axis in sharded_axes(spec.placements) if coordinate and spec.mesh.size(axis) > 1]
        with _drawing_from(generator), own_stream(place, torch.device("cpu")) if place else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """torch hands an operation's `generator` to the tracker, and lets the operation use the default one."""
    if generator is None or generator is torch.default_generator:
        yield
        return
    with torch.random.fork_rng([]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())
