"""Compares the ranks' copies of tensors by checksums: while a model trains, and at every save."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.memory import byte_view, is_plain
from lightning_tp_ckpt._base.names import PlainNames, prefixed_modules
from lightning_tp_ckpt._base.trees import dotted
from lightning_tp_ckpt._deferred.subclasses import stored_tensors
from lightning_tp_ckpt._parallel.dims import ParallelDims, Peers
from lightning_tp_ckpt._parallel.whole.edits import edited_apart, edits_in
from lightning_tp_ckpt._sharding.layout import local, sharded_axes, slice_count

Share = Callable[[Any, Callable[[list[Any]], Any]], Any]
"""Gives every rank the result of a function of all ranks' values, as `ControlGroup.share` does."""

DRAWS_APART = "Replicas draw different random numbers, so for a choice that they must share, seed a generator alike."
CAUSES = (
    "Either code changes them on some ranks only, or tp_plan lets a replicated module see only its rank's features. "
    f"{DRAWS_APART} If each rank is meant to have its own, list them in the model's _ddp_params_and_buffers_to_ignore."
)

EDITED_APART = (
    "code has written to {} on only some of the ranks that hold the shards\n"
    "A write changes only this rank's shard. Make it on all ranks, outside `if rank == 0:` and rank_zero_only."
)

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CHUNK = 2**20  # elements


class Checksums:
    """Checksums of this rank's shares of some tensors, as they are now. Taking them never waits for the device.

    Args:
        tensors: Each with a label that is the same on all its holders.
        ranks: How many ranks will compare. A tensor with that many slices has no copies, and is not read.
    """

    def __init__(self, tensors: Iterable[tuple[Hashable, Tensor]], ranks: int) -> None:
        self._sums: dict[Hashable, dict[Hashable, int]] = {}  # by slice, and then by label
        self._pending: list[tuple[dict[Hashable, int], Hashable, Tensor]] = []
        weights = functools.cache(_weights)
        for label, tensor in tensors:
            if slice_count(tensor) >= ranks or (place := _slice_of(tensor)) is None:
                continue
            if is_plain(own := local(tensor)):
                sums, own = self._sums.setdefault((own.device.type, place), {}), own.as_subclass(Tensor)
                sums[label] = crc32(repr((tuple(own.shape), own.dtype)).encode())
                if own.is_cuda:
                    self._pending.append((sums, label, _sum_bits(own, weights(own.device))))
                else:
                    sums[label] = crc32(byte_view(own.cpu().contiguous()), sums[label])
        self._copied = None
        if self._pending:
            device = self._pending[0][2].device
            self._on_host = torch.stack([total.to(device) for *_, total in self._pending]).to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))

    def have_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def differing(self, share: Share, apart: Callable[[Any], Hashable] = lambda _: None) -> set[Any]:
        """Returns the labels whose copies differ, on all the ranks. Ranks send their details only if some do.

        Args:
            apart: Given a label, it names a set of ranks. Copies in different sets are not compared.
        """
        if self._copied is not None:
            if not self._copied.query():
                self._copied.synchronize()
            for (sums, label, _), total in zip(self._pending, self._on_host.tolist(), strict=True):
                sums[label] ^= total
            self._copied = None
        groups: dict[Hashable, dict[Hashable, int]] = {}
        for place, sums in self._sums.items():
            for label, value in sums.items():
                groups.setdefault((place, apart(label)), {})[label] = value
        digests = [(place, crc32(repr(sums).encode())) for place, sums in groups.items()]
        if not (senders := share((dist.get_rank() if dist.is_initialized() else 0, digests), _choose_senders)):
            return set()
        return share([(place, groups[place]) for place in senders.get(dist.get_rank(), ())], _compare)


def _choose_senders(rows: list[tuple[int, list[tuple[Hashable, int]]]]) -> dict[int, list[Hashable]]:
    """Picks one rank for each version of a slice of which there are several."""
    versions = {version: rank for rank, digests in rows for version in digests}
    counts, senders = Counter(place for place, _ in versions), {}  # type: ignore[var-annotated]
    for (place, _), rank in versions.items():
        if counts[place] > 1:
            senders.setdefault(rank, []).append(place)
    return senders


def _compare(rows: list[list[tuple[Hashable, dict[Hashable, int]]]]) -> set[Hashable]:
    first: dict[Hashable, int] = {}
    entries = ((place, label, value) for row in rows for place, sums in row for label, value in sums.items())
    return {label for place, label, value in entries if first.setdefault((place, label), value) != value}


def _slice_of(tensor: Tensor) -> Hashable:
    """Returns something that is equal on the ranks that hold the same slice, and `None` outside the tensor's mesh."""
    if not isinstance(tensor, DTensor):
        return ()
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    names = mesh.mesh_dim_names or range(mesh.ndim)
    return tuple((names[a], mesh.size(a), coordinate[a]) for a in sharded_axes(tensor.placements) if mesh.size(a) > 1)


def _weights(device: torch.device) -> Tensor:
    """Returns odd numbers that look random, so that changes in several elements do not cancel."""
    steps = torch.arange(1, _CHUNK + 1, device=device) * 0x2545F4914F6CDD1D
    return (steps ^ (steps >> 29)) | 1


def _sum_bits(tensor: Tensor, weights: Tensor) -> Tensor:
    """Returns a weighted sum of the elements' bits, modulo 2**64. It works in chunks, and so needs little memory."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    chunks = flat.view(_INTEGERS.get(flat.itemsize, torch.int64)).split(_CHUNK)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in chunks]
    return sums[0] if len(sums) == 1 else (torch.stack(sums) * weights[: len(sums)]).sum()


def copies_in(model: nn.Module, prefix: str = "") -> Iterator[tuple[tuple[str, bool], Tensor]]:
    """Yields the tensors that hold the parameters and persistent buffers, by name and whether it is a buffer.

    It leaves out the names in `_ddp_params_and_buffers_to_ignore`.
    """
    plain, ranks = PlainNames(model), dist.get_world_size() if dist.is_initialized() else 1
    seen, ignored = set[int](), set[str]()
    for path, module in prefixed_modules(model):
        if names := vars(module).get(_IGNORED) or getattr(type(module), _IGNORED, ()):
            ignored.update(path + name for name in names)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or id(tensor) in seen or name in module._non_persistent_buffers_set:
                continue
            seen.add(id(tensor))
            if slice_count(tensor) < ranks and path + name not in ignored and not nn.parameter.is_lazy(tensor):
                for place, stored in stored_tensors(tensor, (prefix + plain(path + name),)):
                    yield (dotted(place), name in module._buffers), stored


class CopyWatch:
    """Compares a model's copies after 1, 2, 4, 8 ... optimizer steps.

    Buffers are compared within a replica, since each replica updates its own between two steps. On a GPU the checksums
    are judged at the first later step by which they have reached the host.
    """

    def __init__(self, model: nn.Module, dims: ParallelDims) -> None:
        self._model, self._dims = model, dims
        self._axes = [peers for peers in (dims.tensor, dims.replicas) if peers.size > 1]
        self._steps, self._due = 0, 1
        self._taken: tuple[Checksums, int] | None = None

    @property
    def is_due(self) -> bool:
        return self._steps >= self._due

    def before_step(self) -> None:
        """All ranks of a stage must call it, and all raise a `ValueError` if copies differ."""
        if self._axes and self._taken is None and self.is_due:
            self._compare_edits()
            ranks = self._dims.tensor.size * self._dims.replicas.size
            self._taken, self._due = (Checksums(copies_in(self._model), ranks), self._steps), 2 * self._steps
        self._steps += 1
        if self._taken is None or self._on_any_rank(not self._taken[0].have_arrived()):
            return
        (sums, step), self._taken = self._taken, None
        replica = self._dims.replicas.index
        found = set().union(
            *(sums.differing(_sharing(peers), lambda label: replica if label[1] else None) for peers in self._axes)
        )
        self._refuse(
            {name for name, _ in found},
            f"these tensors must be equal on the ranks that hold copies of them, and differed after {step} of this "
            f"run's optimizer steps: {{}}\n{CAUSES}",
        )

    def _compare_edits(self) -> None:
        own = dist.get_rank(), edits_in(self._model)
        self._refuse(set().union(*(edited_apart(peers.gather(own)) for peers in self._axes)), EDITED_APART)

    def _refuse(self, names: set[str], text: str) -> None:
        """Raises on all ranks if any has found some `names`, which go into the braces of `text`."""
        if self._on_any_rank(bool(names)):
            for peers in self._axes:
                names = names.union(*peers.gather(names))
            raise ValueError(text.format(format_list(sorted(names))))

    def _on_any_rank(self, flag: bool) -> bool:
        for peers in self._axes:
            flag = bool(peers.maximum([flag])[0])
        return flag


def _sharing(peers: Peers) -> Share:
    return lambda value, combine: combine(peers.gather(value))
