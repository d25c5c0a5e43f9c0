"""Finds the views of a model's tensors that its modules hold, and takes the same views of the stand-ins."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import identity, is_plain
from lightning_tp_ckpt._deferred.subclasses import is_bare
from lightning_tp_ckpt._parallel.successors import Forwarder
from lightning_tp_ckpt._sharding.boxes import span
from lightning_tp_ckpt._sharding.layout import local

Pair = tuple[Tensor, Tensor]
"""A tensor, and its stand-in."""


def views_among(held: Iterable[object], pairs: Sequence[Pair]) -> Iterator[Pair]:
    """Yields each object that shows all or a part of one tensor of `pairs`, such as its `data`, with a stand-in."""
    known = {id(own) for own, _ in pairs}
    others = [value for value in held if id(value) not in known and _has_own_values(value)]
    by_storage: dict[int, list[Pair]] = {}
    for own, shown in pairs if others else ():
        by_storage.setdefault(local(own).untyped_storage()._cdata, []).append((own, shown))
    for tensor in others:
        origin = getattr(tensor, "view_of", None)
        root = origin.root if origin else tensor
        for own, shown in by_storage.get(local(root).untyped_storage()._cdata, ()):
            if (view := _same_view(root, own, shown.detach())) is not None:
                yield tensor, origin.replay(view) if origin else view
                break


def _has_own_values(value: Any) -> TypeGuard[Tensor]:
    """Asks the class first, since `isinstance` may run the code of an object that is no tensor."""
    kind = type(value)
    return issubclass(kind, Tensor) and kind is not Forwarder and is_bare(value) and is_plain(local(value))


def _same_view(tensor: Tensor, own: Tensor, shown: Tensor) -> Tensor | None:
    """Returns the part of `shown` that `tensor` is of `own`, which has the same storage."""
    if isinstance(tensor, DTensor) or isinstance(own, DTensor):
        return shown if tensor.shape == own.shape and identity(local(tensor)) == identity(local(own)) else None
    start = int(tensor.storage_offset() - own.storage_offset())
    is_inside = 0 <= start <= own.numel() - span(tuple(tensor.shape), tensor.stride())
    if is_inside and own.is_contiguous() and tensor.dtype == own.dtype:
        return shown.as_strided(tensor.shape, tensor.stride(), start)
    return shown if identity(tensor) == identity(own) else None
