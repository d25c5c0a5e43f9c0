"""Pickles a checkpoint as `torch.save` would, with references in the places of its tensors' bytes."""

import copyreg
import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.logs import in_units, log
from lightning_tp_ckpt._base.memory import row_major
from lightning_tp_ckpt._deferred import sources
from lightning_tp_ckpt._deferred.subclasses import is_cut, is_only_values, reduce_whole
from lightning_tp_ckpt._formats.budget import is_affordable
from lightning_tp_ckpt._formats.writer import ItemFor, WriteItem
from lightning_tp_ckpt._sharding.layout import local
from lightning_tp_ckpt._sharding.unsharded import is_marked_by_sharding, unsharded_copy

_RESTRICTED_PROTOCOL = 2  # the one that weights_only=True reads; it spells bytes as text, half as long again
_COMPACT_PROTOCOL = 4


class Pickled(NamedTuple):
    """A pickle, and the items whose bytes must follow it."""

    data: bytes
    items: list[WriteItem]


def pickle_checkpoint(tree: object, item_for: ItemFor, name: str = "") -> Pickled:
    """Pickles `tree`, which errors call `name`. What is over a limit of the reader is refused, naming the entry."""
    pickled = _pickled(tree, item_for, _RESTRICTED_PROTOCOL)
    if len(pickled.data) > sources.MAX_PICKLE_BYTES:
        del pickled
        pickled = _pickled(tree, item_for, _COMPACT_PROTOCOL)
        size, entry = len(pickled.data), _largest_entry(tree, item_for, len(pickled.data), name)
        if size > sources.MAX_PICKLE_BYTES:
            raise CheckpointError(
                f"all but its tensors takes {in_units(size)}, over the limit of {in_units(sources.MAX_PICKLE_BYTES)} "
                f"that a load accepts, and most of that is in {entry}\nStore it as a tensor, as by torch.from_numpy."
            )
        log.warning(f"{entry} is so large that this checkpoint loads only with weights_only=False. Make it a tensor.")
    elif not is_affordable(pickled.data, sum(item.nbytes for item in pickled.items)):
        log.warning("This checkpoint repeats its objects so often that it loads only with weights_only=False.")
    if len(pickled.items) + 3 > sources.MAX_TENSORS:  # the zip has three more members
        raise CheckpointError(
            f"it holds {len(pickled.items)} tensors, over the limit of {sources.MAX_TENSORS} that a load accepts, "
            f"most of them in {_largest_entry(tree, item_for, len(pickled.data), name)}"
        )
    return pickled


def _pickled(tree: object, item_for: ItemFor, protocol: int) -> Pickled:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, item_for, protocol)
    pickler.dump(tree)
    return Pickled(buffer.getvalue(), list(pickler.numbers))


def _largest_entry(node: object, item_for: ItemFor, total: int, name: str) -> str:
    """Names the innermost entry that takes most of `total` bytes, or else the largest at the top."""
    children = dict(node) if isinstance(node, Mapping) else dict(enumerate(node)) if isinstance(node, list) else {}
    sizes = {key: len(_pickled(child, item_for, _COMPACT_PROTOCOL).data) for key, child in children.items()}
    key = max(sizes, key=sizes.__getitem__, default=None)
    if not sizes or (name and sizes[key] < total // 2):
        return name
    return _largest_entry(children[key], item_for, total, f"{name}.{key}" if name else str(key))


class _Storage:
    def __init__(self, item: WriteItem, typed: bool) -> None:
        self.item, self.typed = item, typed


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, item_for: ItemFor, protocol: int) -> None:
        super().__init__(buffer, protocol)
        self.numbers: dict[WriteItem, int] = {}
        self._item_for = item_for

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, nn.Module):
            return _reduce_unsharded(obj)
        if isinstance(obj, Tensor) and not is_only_values(obj):
            if not is_cut(obj):
                return reduce_whole(obj)
            rebuild, arguments = self.reducer_override(self._item_for(obj))
            return torch._tensor._rebuild_from_type_v2, (rebuild, type(own := local(obj)), arguments, vars(own))
        if isinstance(obj, Tensor):
            if isinstance(obj, nn.Parameter):
                return torch._utils._rebuild_parameter, (self._item_for(obj), obj.requires_grad, OrderedDict())
            obj = self._item_for(obj)
        if not isinstance(obj, WriteItem):
            return NotImplemented
        if len(obj.shape) > sources.MAX_DIMS:
            raise CheckpointError(f"a tensor of shape {obj.shape} is over the limit of {sources.MAX_DIMS} dims")
        typed = obj.dtype in torch.storage._dtype_to_storage_type_map()
        arguments = (_Storage(obj, typed), 0, obj.shape, row_major(obj.shape), False, OrderedDict())
        if typed:
            return torch._utils._rebuild_tensor_v2, arguments
        return torch._utils._rebuild_tensor_v3, (*arguments, obj.dtype)

    def persistent_id(self, obj: object) -> tuple[str, type, str, str, int] | None:
        if isinstance(obj, _Storage):
            item, dtype = obj.item, obj.item.dtype if obj.typed else None
        elif isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            dtype = obj.dtype if isinstance(obj, torch.TypedStorage) else None
            raw = obj._untyped_storage if isinstance(obj, torch.TypedStorage) else obj
            item = self._item_for(torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw))
        else:
            return None
        key = str(self.numbers.setdefault(item, len(self.numbers)))
        if dtype is None:
            return "storage", torch.UntypedStorage, key, "cpu", item.nbytes
        kind = getattr(torch, torch.storage._dtype_to_storage_type_map()[dtype])
        return "storage", kind, key, "cpu", item.nbytes // dtype.itemsize


def _reduce_unsharded(module: nn.Module) -> Any:
    """Pickles a module, as `save_hyperparameters` keeps one, without what sharding added: it is loaded whole."""
    if not is_marked_by_sharding(module):
        return NotImplemented
    kind, state = type(plain := unsharded_copy(module)), plain.__getstate__()
    if kind is type(module):
        return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]
