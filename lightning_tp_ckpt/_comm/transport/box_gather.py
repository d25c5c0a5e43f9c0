"""Brings a box of a sharded tensor to every rank, on the device, while the caller does something else."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import allocate, flat_bytes, row_major
from lightning_tp_ckpt._sharding.boxes import Box, dot, is_dense
from lightning_tp_ckpt._sharding.layout import Layout, layout_for, local, pieces


class _Part(NamedTuple):
    """The elements that one slice has in the box: where in the box, in its holder's tensor, and in the flat buffer."""

    inside: Box
    local: Box
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.inside.numel].view(self.inside.size)


class BoxGather:
    """Starts the transfer, whose `result` is new memory. All ranks make the same ones, in the same order.

    The slices are laid end to end in a flat buffer, which is completed along one mesh axis after another. For slices
    of rows, that buffer is the result.

    Args:
        tensor: `None` on a rank that does not hold it, such as one of another pipeline stage.
        sender: A rank that holds it, and passes the box on to all. `None` if each rank's own mesh is enough.
    """

    def __init__(
        self, tensor: Tensor | None, box: Box, dtype: torch.dtype, device: torch.device, sender: int | None
    ) -> None:
        self._size, self._flat = box.size, allocate((box.numel,), dtype, device)
        self._pending: list[dist.Work] = []
        self._misplaced: list[_Part] = []
        if not box.numel:
            return
        if isinstance(tensor, DTensor):
            self._start(tensor, box)
        elif tensor is not None:
            self._flat.view(box.size).copy_(box.of(local(tensor)))
        if sender is not None:
            self._pending = [dist.broadcast(flat_bytes(self.result()), sender, async_op=True)]

    def _start(self, tensor: DTensor, box: Box) -> None:
        mesh, share = tensor.device_mesh, local(tensor)
        layout, axes = layout_for(tuple(tensor.shape), mesh.shape, tensor.placements, mesh.mesh_dim_names)
        parts, offsets, self._misplaced = _arranged(layout, box)
        own = 0
        for cut, axis in zip(layout.cuts, axes, strict=True):
            own = own * cut.ways + mesh.get_coordinate()[axis]  # type: ignore[index]
        for part in parts[own]:
            part.of(self._flat).copy_(part.local.of(share))
        held = 1  # how many neighbouring slices each rank has so far
        for cut, axis in zip(reversed(layout.cuts), reversed(axes), strict=True):
            self._wait()
            first = own - own % (held * cut.ways)
            self._exchange(mesh, axis, offsets[first : first + held * cut.ways + 1 : held])
            held *= cut.ways

    def _exchange(self, mesh: DeviceMesh, axis: int, bounds: Sequence[int]) -> None:
        """Has each rank along the axis send the others its run of the buffer, which lies between two `bounds`."""
        runs = [flat_bytes(self._flat[start:stop]) for start, stop in itertools.pairwise(bounds)]
        group, ranks = mesh.get_group(axis), _ranks_along(mesh, axis)
        # gloo's all-gather goes through a buffer of its own, and no backend's takes runs of different lengths.
        if self._flat.is_cuda and len(set(map(len, runs))) == 1 and ranks == dist.get_process_group_ranks(group):
            whole = flat_bytes(self._flat[bounds[0] : bounds[-1]])
            self._pending = [dist.all_gather_into_tensor(whole, runs[group.rank()], group, async_op=True)]
        else:
            senders = ((run, rank) for run, rank in zip(runs, ranks, strict=True) if len(run))
            self._pending = [dist.broadcast(run, rank, group, async_op=True) for run, rank in senders]

    def _wait(self) -> None:
        """Under NCCL it is the current stream that waits, not the host."""
        while self._pending:
            self._pending.pop().wait()

    def result(self) -> Tensor:
        self._wait()
        if self._misplaced:
            flat, self._flat = self._flat, allocate(self._flat.shape, self._flat.dtype, self._flat.device)
            whole, parts, self._misplaced = self._flat.view(self._size), self._misplaced, []
            for part in parts:
                part.inside.of(whole).copy_(part.of(flat))
        return self._flat.view(self._size)


@functools.lru_cache(maxsize=256)
def _arranged(layout: Layout, box: Box) -> tuple[list[list[_Part]], list[int], list[_Part]]:
    """Returns each slice's parts, the bounds of the slices in the buffer, and all parts unless it is in order."""
    parts, offsets, end = list[list[_Part]](), [0], 0
    for positions in itertools.product(*(range(cut.ways) for cut in layout.cuts)):
        parts.append([])
        for piece in pieces(layout, positions):
            if (shared := piece.box.overlap(box)) is not None:
                parts[-1].append(_Part(shared.rebased(box.start), shared.rebased(piece.box.start, piece.local), end))
                end += shared.numel
        offsets.append(end)
    everything, stride = list(itertools.chain(*parts)), row_major(box.size)
    is_in_order = all(dot(p.inside.start, stride) == p.offset and is_dense(p.inside.size, stride) for p in everything)
    return parts, offsets, [] if is_in_order else everything


def _ranks_along(mesh: DeviceMesh, axis: int) -> list[int]:
    place: list[int | slice] = list(mesh.get_coordinate() or ())
    place[axis] = slice(None)
    return mesh.mesh[tuple(place)].tolist()
