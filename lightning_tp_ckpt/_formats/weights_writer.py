"""Streams weights alone: one safetensors file, or a Hugging Face folder of them.

The `safetensors` library writes only from whole tensors in memory, so it cannot take them a piece at a time.
"""

import json
import posixpath
import re
import secrets
from collections.abc import Sequence

from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, explain, format_list
from lightning_tp_ckpt._deferred import sources
from lightning_tp_ckpt._formats import commit, safetensors_file
from lightning_tp_ckpt._formats import filesystems as fs
from lightning_tp_ckpt._formats.dcp_metadata import METADATA
from lightning_tp_ckpt._formats.outputs import Output, open_output, open_path, resolve_target
from lightning_tp_ckpt._formats.writer import SaveRequest, WriteItem, Writer

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"  # readers prefer it to an index
_SHARD = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json")


class SafetensorsWriter(Writer):
    """One safetensors file. A tied weight is stored once, under its first name."""

    def __init__(self, request: SaveRequest) -> None:
        state = request.checkpoint["state_dict"]
        weights = {key: request.item_for(value) if isinstance(value, Tensor) else value for key, value in state.items()}
        if others := [key for key, value in weights.items() if not isinstance(value, WriteItem)]:
            raise CheckpointError(
                f'safetensors holds only dense tensors, unlike {format_list(others)}\nUse format="torch".'
            )
        self._request = request
        self._keys: dict[WriteItem, str] = {}
        self._ties: dict[str, str] = {}
        for key, item in weights.items():
            if len(item.shape) > sources.MAX_DIMS:
                raise CheckpointError(f"{key} is over the limit of {sources.MAX_DIMS} dims that a load accepts")
            if self._keys.setdefault(item, key) != key:
                self._ties[key] = self._keys[item]
        super().__init__(sorted(self._keys, key=lambda item: -item.dtype.itemsize))  # so that every tensor is aligned

    def start(self) -> None:
        header = self._header(self.items)
        self._outputs.append(open_output(self._request.location, sum(self._sizes)))
        self._outputs[0].write(header)

    def _header(self, items: Sequence[WriteItem]) -> bytes:
        tensors = {self._keys[item]: (item.shape, item.dtype) for item in items}
        header = safetensors_file.header(tensors, {alias: key for alias, key in self._ties.items() if key in tensors})
        return _within_limits(header, len(tensors))


def _within_limits(index: bytes, count: int) -> bytes:
    if len(index) > sources.MAX_HEADER_BYTES or count > sources.MAX_TENSORS:
        raise CheckpointError(
            f"the index of state_dict has {count} tensors in {len(index)} bytes, over the limit of "
            f"{sources.MAX_TENSORS} tensors or {sources.MAX_HEADER_BYTES} bytes that a load accepts"
        )
    return index


class FolderWriter(SafetensorsWriter):
    """A Hugging Face folder, whose other files stay.

    New shards never take the names of old ones, so replacing the index switches the weights in one step.
    """

    def __init__(self, request: SaveRequest) -> None:
        super().__init__(request)
        self._shards: dict[int, list[WriteItem]] = {}  # by the number of their first item
        self._files: dict[str, Output] = {}
        first = filled = 0
        for number, item in enumerate(self.items):
            if filled and filled + item.nbytes > request.shard_bytes:
                first, filled = number, 0
            self._shards.setdefault(first, []).append(item)
            filled += item.nbytes

    def start(self) -> None:
        self._filesystem, self._folder = filesystem, folder = resolve_target(self._request.location)
        if fs.file_type(filesystem, folder) == "file":
            raise CheckpointError("the path is a file, and a Hugging Face export is a folder")
        self._earlier = set(fs.listing(filesystem, folder))
        if METADATA in self._earlier:
            raise CheckpointError("the path is a sharded folder, which would hide the export\nGive another path.")
        filesystem.makedirs(folder, exist_ok=True)
        given, defaults = self._request.folder_files.given, self._request.folder_files.defaults
        for inner in {posixpath.dirname(name) for name in (*given, *defaults)} - {""}:
            filesystem.makedirs(f"{folder}/{inner}", exist_ok=True)
            self._earlier.update(f"{inner}/{name}" for name in fs.listing(filesystem, f"{folder}/{inner}"))
        for name in self._earlier:
            target = commit.target_of(name)
            if target and (_SHARD.fullmatch(target) or target in (_CONFIG, _INDEX, *given, *defaults)):
                fs.remove(filesystem, f"{folder}/{name}")
        self._replaced = {
            name: fs.read_small(filesystem, f"{folder}/{name}") for name in given if name in self._earlier
        }
        self._small = {name: data for name, data in defaults.items() if name not in self._earlier}
        self._small |= {name: data for name, data in given.items() if data != self._replaced.get(name)}
        count = len(self._shards)
        for tag in ("", f"-{secrets.token_hex(4)}"):
            self._names = {
                first: f"model{tag}-{i + 1:05}-of-{count:05}.safetensors" for i, first in enumerate(self._shards)
            }
            if self._earlier.isdisjoint(self._names.values()):
                break

    def _open_tensor(self, number: int) -> None:
        if items := self._shards.get(number):
            self._next_file(self._names[number], self._header(items), sum(item.nbytes for item in items))

    def _next_file(self, name: str, data: bytes, more: int = 0) -> None:
        if self._outputs:
            self._outputs[-1].finish()
        self._files[name] = open_path(self._filesystem, f"{self._folder}/{name}", len(data) + more)
        self._outputs.append(self._files[name])
        self._outputs[-1].write(data)

    def _end(self) -> None:
        for name in sorted(self._small, key=lambda name: name == _CONFIG):
            self._next_file(name, self._small[name])
        places = {self._keys[item]: self._names[first] for first, items in self._shards.items() for item in items}
        index = {"metadata": {"total_size": sum(self._sizes)}, "weight_map": places}
        self._next_file(_INDEX, _within_limits(json.dumps(index, indent=2).encode(), len(places)))

    def commit(self) -> None:
        names = list(self._files)
        if not any(name.endswith(_WEIGHT_SUFFIXES) for name in self._earlier):
            # Some shards without an index would load as if they were all. An index without its shards is an error.
            names.sort(key=lambda name: name not in (_CONFIG, _INDEX))
        for count, name in enumerate(names, 1):
            try:
                self._files[name].commit()
            except Exception as error:
                if name != names[-1] or isinstance(error, commit.NotReplaced):
                    self._take_back(names[:count], error)
                raise
        if _SINGLE in self._earlier:
            fs.remove(self._filesystem, f"{self._folder}/{_SINGLE}")
        with commit.tidying(self._folder):
            for name in filter(_SHARD.fullmatch, self._earlier):
                fs.remove(self._filesystem, f"{self._folder}/{name}")

    def _take_back(self, names: list[str], cause: Exception) -> None:
        """Undoes the commits of some files, which have not switched the weights, and raises."""
        try:
            for name in reversed(names):
                if name in self._replaced:
                    self._outputs.append(output := open_path(self._filesystem, f"{self._folder}/{name}", 0))
                    output.write(self._replaced[name])
                    output.finish()
                    output.commit()
                elif name not in self._earlier:
                    fs.remove(self._filesystem, f"{self._folder}/{name}")
        except Exception as error:
            raise CheckpointError(explain(cause)) from error
        raise commit.NotReplaced(explain(cause)) from cause
