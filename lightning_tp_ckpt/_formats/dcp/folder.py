"""Indexes a folder of torch's distributed checkpoint. Lightning's has the rest of its state in `meta.pt`."""

import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._deferred.sources import MAX_PICKLE_BYTES, Blob, ChunkedTensor, FileTensor, TensorSource
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, source_of
from lightning_tp_ckpt._formats.contents import Opened
from lightning_tp_ckpt._formats.dcp.layouts import in_usual_form
from lightning_tp_ckpt._formats.dcp.metadata import IndexEntry, KeyPath, ShardPlace, covers, parse
from lightning_tp_ckpt._formats.dcp.safetensors import shards_in
from lightning_tp_ckpt._formats.dcp.zstd import Decompressor
from lightning_tp_ckpt._formats.folder import Folder
from lightning_tp_ckpt._formats.ranges import Batching
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.torch.reading import index_zip
from lightning_tp_ckpt._sharding.boxes import Box
from lightning_tp_ckpt._storage.commit import METADATA, REST, is_member
from lightning_tp_ckpt._storage.files import SMALL_REQUESTS, File, fill

OUR_ENTRY, OUR_FIELD = "lightning_tp_ckpt", "sharded_folder"
"""Where `meta.pt` keeps the `save_id` of its index, and the `module_versions` that torch's layout has no room for."""

_RANK_INDEX = re.compile(r"__\d+\.metadata")  # with `use_collectives=False` each rank writes an index of its own
_END_BYTES, _ENDS_AT_ONCE = 2048, 4096
_FOR_ENDS = Batching(2**20, 4 * 2**20, SMALL_REQUESTS)  # to read 1 MiB in vain takes less time than another request


def recognises(folder: Folder) -> bool:
    """Tells whether it is a sharded folder, or what is left of one."""
    has_index = METADATA in folder.names or any(map(_RANK_INDEX.fullmatch, folder.names))
    return has_index or (set(folder.names) > {REST} and all(map(is_member, folder.names)))


def stored_values(
    folder: Folder, wanted: Callable[[str], bool] = lambda _: True
) -> tuple[dict[KeyPath, Any], str | None]:
    """Returns the tensors and objects whose names are `wanted`, by the keys that lead to them, and the `save_id`."""
    entries: dict[str, IndexEntry] = {}
    own = sorted(filter(_RANK_INDEX.fullmatch, folder.names), key=lambda name: (len(name), name))
    for file in own if own and METADATA not in folder.names else [METADATA]:
        listed, save_id = parse(folder.read(file, MAX_PICKLE_BYTES), folder.reader.verify, wanted)
        for name, entry in listed.items():  # of what several ranks have saved, the first one's counts
            first = entries.setdefault(name, entry)
            first.places = entry.places | first.places
    for name, entry in entries.items():
        if entry.dtype is not None and not covers([box for box in entry.places if box is not None], entry.shape):
            raise CheckpointError(f"the shards of {name} do not cover it exactly once, so its {METADATA} is damaged")
    places = {place for entry in entries.values() for place in entry.places.values()}
    zips = sorted((place for place in places if place.encoding != "safetensors"), key=lambda place: place[:3])
    stored = dict(zip(zips, _index_places(folder, zips), strict=True))
    shards = functools.cache(lambda file, offset: shards_in(folder.reader, folder.add([file])[0], offset))

    def shard_at(name: str, box: Box, place: ShardPlace) -> TensorSource | None:
        if place in stored:
            return source_of(stored[place])
        own_box, shard = shards(place.file, place.offset).get(name, (None, None))
        return shard if own_box == box else None

    return {
        entry.path: stored[entry.places[None]] if entry.dtype is None else _tensor(name, entry, shard_at, folder.reader)
        for name, entry in entries.items()
    }, save_id


def index(folder: Folder) -> Opened:
    """Returns the folder as the dict that a single file would hold."""
    reader, branches = folder.reader, _Branch()
    values, save_id = stored_values(folder)
    for (*parents, last), value in values.items():
        node = branches
        for parent in parents:
            node = node.setdefault(parent, _Branch())
        node[last] = value
    tree = _unflattened(branches)
    if count := sum(1 for key in tree if re.fullmatch(r"optimizer_\d+", key)):
        tree["optimizer_states"] = [{"state": {}} | tree.pop(f"optimizer_{i}") for i in range(count)]
    is_from_lightning = save_id is not None or (count and "state_dict" in tree)
    if is_from_lightning or REST in folder.names:
        tree = folder.index(REST) | tree
    record = tree.get(OUR_ENTRY, {}).pop(OUR_FIELD, {})
    if save_id is not None and record.get("save_id") != save_id and reader.verify:
        raise CheckpointError(f"its {REST} and its {METADATA} come from different saves\nCopy the folder again.")
    if record.get("module_versions") is not None:
        tree["state_dict"] = OrderedDict(tree["state_dict"])
        tree["state_dict"]._metadata = record["module_versions"]
    return Opened("sharded folder", tree if "state_dict" in tree else in_usual_form(tree), migrates=False)


def _index_places(folder: Folder, places: Sequence[ShardPlace]) -> Iterator[object]:
    """Yields what the small torch file at each place holds.

    To index one takes several short reads at its two ends. From a server those are fetched ahead, many in a request.
    """
    reader, numbered = folder.reader, list(zip(folder.add(place.file for place in places), places, strict=True))
    decompressor = Decompressor(reader)
    for first in range(0, len(places), _ENDS_AT_ONCE):
        windows = [_Window(reader, number, place) for number, place in numbered[first : first + _ENDS_AT_ONCE]]
        reader.ranges.read_ranges([(w.blob, at, view) for w in windows for at, view in w.ends.items()], _FOR_ENDS)
        for window, place in zip(windows, places[first : first + len(windows)], strict=True):
            if place.encoding:
                yield decompressor.index(window)
            else:
                yield index_zip(reader, window.blob.file, window, window.blob.start)


class _Window(File):
    """One place in a file of shards, as a file of its own. Its `ends`, by offset, are read before it is used."""

    def __init__(self, reader: Reader, number: int, place: ShardPlace) -> None:
        self._file, self.blob, size = reader.files[number], Blob(number, place.offset, place.length), place.length
        if not 0 <= place.offset <= place.offset + size <= self._file.size:
            raise CheckpointError(f"{self._file.name} is truncated")
        super().__init__(self._file.name, size)
        lengths = {0: size} if size <= 2 * _END_BYTES else {0: _END_BYTES, size - _END_BYTES: _END_BYTES}
        self.ends = {} if self._file.local else {at: memoryview(bytearray(n)) for at, n in lengths.items() if n}

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        wanted = sum(map(len, views))
        for start, data in self.ends.items():
            if start <= offset and offset + wanted <= start + len(data):
                fill(data[offset - start : offset - start + wanted], views, wanted)
                return
        self._file.read_into(self.blob.start + offset, views)


def _tensor(
    name: str, entry: IndexEntry, shard_at: Callable[..., TensorSource | None], reader: Reader
) -> DeferredTensor:
    """Puts a tensor together from its shards, each of which must be what the index says."""
    tiles = []
    for box, place in sorted(entry.places.items()):
        assert box is not None
        shard = shard_at(name, box, place)
        if not isinstance(shard, FileTensor) or (shard.shape, shard.dtype) != (box.size, entry.dtype):
            raise CheckpointError(f"a shard of {name} is missing or does not match {METADATA}")
        if reader.verify and place.crc not in (None, shard.blob.crc):
            raise CheckpointError(
                f"{name} in {place.file} is damaged, or comes from another save than {METADATA}\nCopy the folder again."
            )
        reader.names[shard.blob] = name
        tiles.append((box, shard))
    assert entry.dtype is not None
    source = tiles[0][1] if len(tiles) == 1 else ChunkedTensor(tuple(tiles), entry.shape, entry.dtype)
    return DeferredTensor(source, reader.scope)


class _Branch(dict[str | int, Any]):
    """A dict or a list that the writer flattened, as opposed to one that it stored as an object."""


def _unflattened(node: object) -> Any:
    if not isinstance(node, _Branch):
        return node
    if node and set(node) == set(range(len(node))):
        return [_unflattened(node[i]) for i in range(len(node))]
    return {key: _unflattened(value) for key, value in node.items()}
