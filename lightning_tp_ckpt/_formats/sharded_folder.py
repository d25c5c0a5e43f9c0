"""Indexes Lightning's sharded folder: torch's distributed checkpoint, with the rest in `meta.pt`."""

import collections
import io
import math
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.filesystem import _StorageInfo

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._deferred.sources import MAX_PICKLE_BYTES, ChunkedTensor, FileTensor
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, source_of
from lightning_tp_ckpt._formats.files import File, Window
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.torch_index import index_zip
from lightning_tp_ckpt._sharding.boxes import Box

METADATA = ".metadata"
REST = "meta.pt"


class _Record:
    """Stands in for each class that the metadata names, so that unpickling it runs none of their code."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"state": state})


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module in (records.__name__, _StorageInfo.__module__, "torch.serialization", "pathlib", "pathlib._local"):
            return type(name, (_Record,), {})
        raise CheckpointError(f"its {METADATA} refers to {module}.{name}, which does not belong there")


def recognises(names: list[str]) -> bool:
    """Whether a folder with these files is a sharded folder."""
    return METADATA in names


def index(open_member: Callable[[str], int], names: list[str], reader: Reader, weights_only: bool, verify: bool) -> Any:
    """The folder as the dict that a single file would hold. `open_member` adds a file to the reader, by name."""
    file = reader.files[open_member(METADATA)]
    if file.size > MAX_PICKLE_BYTES:
        raise CheckpointError(f"its {METADATA} is over the limit of {MAX_PICKLE_BYTES} bytes")
    metadata = _MetadataUnpickler(io.BytesIO(file.read(0, file.size))).load()

    def item(number: int, part: File, base: int = 0) -> Any:
        return index_zip(part, reader, number, weights_only, verify, base)

    items: dict[tuple[str, Any], Any] = {}
    for key, place in metadata.storage_data.items():
        if getattr(place, "transform_descriptors", None):
            raise CheckpointError("its shards are compressed or otherwise transformed, which is not supported")
        number = open_member(place.relative_path)
        window = Window(reader.files[number], place.offset, place.length)
        items[key.fqn, getattr(key, "offset", None)] = item(number, window, place.offset)

    tree: dict[Any, Any] = {}
    for name, entry in metadata.state_dict_metadata.items():
        value = _mosaic(name, entry, items, reader) if hasattr(entry, "chunks") else items[name, None]
        *parents, last = (metadata.planner_data or {}).get(name, (name,))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    tree = _with_lists(tree)
    count = sum(1 for key in tree if re.fullmatch(r"optimizer_\d+", key))
    if count:
        tree["optimizer_states"] = [{"state": {}} | tree.pop(f"optimizer_{i}") for i in range(count)]
    if REST in names:
        number = open_member(REST)
        tree = item(number, reader.files[number]) | tree
    return tree


def _mosaic(name: str, entry: Any, items: dict[tuple[str, Any], Any], reader: Reader) -> DeferredTensor:
    shape, dtype = tuple(entry.size), entry.properties.state[0]
    tiles: list[tuple[Box, FileTensor]] = []
    for chunk in entry.chunks:
        box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        if box.numel:
            stored = source_of(items.get((name, box.start)))
            fits = isinstance(stored, FileTensor) and (stored.shape, stored.dtype) == (box.size, dtype)
            if not fits or box.overlap(Box.whole(shape)) != box:
                raise CheckpointError(f"a shard of {name} is missing or does not match {METADATA}")
            assert isinstance(stored, FileTensor)
            reader.names[stored.blob] = name
            tiles.append((box, stored))
    tiles.sort(key=lambda tile: tile[0])
    overlapping = any(a.overlap(b) is not None for (a, _), (b, _) in zip(tiles, tiles[1:], strict=False))  # noqa: RUF007
    if overlapping or sum(box.numel for box, _ in tiles) != math.prod(shape):
        raise CheckpointError(f"the shards of {name} do not cover it exactly once")
    return DeferredTensor(tiles[0][1] if len(tiles) == 1 else ChunkedTensor(tuple(tiles), shape, dtype), reader.fetch)


def _with_lists(node: Any) -> Any:
    """Undoes the flattening of lists, whose items were stored under their positions."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[i]) for i in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}
