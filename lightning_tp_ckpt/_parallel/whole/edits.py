"""Counts the writes to sharded tensors.

An elementwise write needs no other rank. So under `if rank == 0:` it changes one shard, and nothing shows at the time.
The holders of a parameter therefore compare their counts whenever they compare copies.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import is_plain
from lightning_tp_ckpt._base.names import first_names, parameter_names
from lightning_tp_ckpt._sharding.layout import local, slice_count

Edits = dict[tuple[str, tuple[int, ...]], int]
"""How often this rank has written to a parameter, by its name and the ranks of its mesh."""

_by_memory = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # so that `data` and views count too


class Writes:
    """Counts all writes, an optimizer's too. Each may outdate a view that holds a gathered copy."""

    count = 0


def edits_of(tensor: Tensor) -> int:
    return _by_memory.get(own.untyped_storage(), 0) if is_plain(own := local(tensor)) else 0


def count_edit(tensor: Tensor, earlier: int | None = None) -> None:
    """Notes a write by the user's code. `earlier` is the count of the memory that the tensor had before it."""
    if slice_count(tensor) > 1 and is_plain(own := local(tensor)):
        _by_memory[own.untyped_storage()] = 1 + (edits_of(tensor) if earlier is None else earlier)


def note_overwritten(tensors: list[Tensor]) -> None:
    """For tensors whose memory a load has filled. Tells views, autograd and caches of that, and forgets their edits."""
    Writes.count += 1
    torch.autograd.graph.increment_version(tensors)
    for own in filter(is_plain, map(local, tensors)) if _by_memory else ():
        _by_memory.pop(own.untyped_storage(), None)


def edits_in(model: nn.Module, prefix: str = "") -> Edits:
    return {
        (prefix + name, tuple(parameter.device_mesh.mesh.flatten().tolist())): count
        for name, parameter in (first_names(parameter_names(model)) if _by_memory else {}).items()
        if isinstance(parameter, DTensor) and (count := edits_of(parameter))
    }


def edited_apart(rows: Iterable[tuple[int, Edits]]) -> set[str]:
    """Given some ranks and their edits, names the parameters whose holders among them have different counts."""
    by_rank = dict(rows)
    return {
        name
        for name, holders in set().union(*by_rank.values())
        if len({by_rank[rank].get((name, holders), 0) for rank in holders if rank in by_rank}) > 1
    }
