"""Lays out weights alone: one safetensors file, or a Hugging Face folder of them.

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
from lightning_tp_ckpt._formats.outputs import Output
from lightning_tp_ckpt._formats.targets import open_output, open_path, resolve_target
from lightning_tp_ckpt._formats.weights_folder import (
    CONFIG,
    INDEX_SUFFIX,
    WEIGHT_SUFFIXES,
    WEIGHTS_FIELD,
    config_fields,
)
from lightning_tp_ckpt._formats.writer import FileLayout, SaveRequest, WriteItem, Writer

_ADAPTER = "adapter_model.safetensors"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"  # readers prefer it to an index
# The files that a later export removes: shards, and the index that a config named for a while.
_OUR_NAMES = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors|model-[0-9a-f]{8}\.safetensors\.index\.json")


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
        aligned = sorted(self._keys, key=lambda item: -item.dtype.itemsize)
        super().__init__([FileLayout(items, self._header(items)) for items in self._shards(aligned)])

    def start(self) -> None:
        self.outputs.append(open_output(self._request.location, self.layouts[0].size))

    def _shards(self, items: list[WriteItem]) -> list[list[WriteItem]]:
        return [items]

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


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


class FolderWriter(SafetensorsWriter):
    """A Hugging Face folder, whose other files stay.

    New shards never take the names of old ones, so replacing the index switches the weights in one step. If the
    config changes too, a config that names a second copy of the new index switches both; the usual two then follow.
    """

    def _shards(self, items: list[WriteItem]) -> list[list[WriteItem]]:
        shards: list[list[WriteItem]] = []
        filled = 0
        for item in items:
            if not shards or (filled and filled + item.nbytes > self._request.shard_bytes):
                shards.append([])
                filled = 0
            shards[-1].append(item)
            filled += item.nbytes
        return shards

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
            if target and (_OUR_NAMES.fullmatch(target) or target in (CONFIG, _INDEX, _ADAPTER, *given, *defaults)):
                fs.remove(filesystem, f"{folder}/{name}")
        self._replaced = {
            name: fs.read_small(filesystem, f"{folder}/{name}") for name in {*given, CONFIG} if name in self._earlier
        }
        self._small = {name: data for name, data in defaults.items() if name not in self._earlier}
        self._small |= {name: data for name, data in given.items() if data != self._replaced.get(name)}
        self._files: dict[str, Output] = {}
        self._names = self._shard_names()
        for name, layout in zip(self._names, self.layouts, strict=True):
            self._open(name, layout.size)

    def _shard_names(self) -> list[str]:
        count = len(self.layouts)
        for tag in ("", f"-{secrets.token_hex(4)}"):
            names = [f"model{tag}-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
            if self._earlier.isdisjoint(names):
                break
        return names

    def _open(self, name: str, size: int) -> Output:
        self._files[name] = output = open_path(self._filesystem, f"{self._folder}/{name}", size)
        self.outputs.append(output)
        return output

    def _write_small(self, name: str, data: bytes) -> Output:
        output = self._open(name, len(data))
        output.write(data)
        output.finish()
        return output

    def finish(self) -> None:
        shards = zip(self._names, self.layouts, strict=True)
        places = {self._keys[item]: name for name, layout in shards for item in layout.items}
        sizes = {"total_size": sum(item.nbytes for item in self._keys)}
        index = _within_limits(_as_json({"metadata": sizes, "weight_map": places}), len(places))
        fields = config_fields(self._small.get(CONFIG, self._replaced.get(CONFIG)))
        if fields.pop(WEIGHTS_FIELD, None) is not None:  # it would hide the new weights
            self._small[CONFIG] = _as_json(fields)
        config = {CONFIG: self._small.pop(CONFIG)} if CONFIG in self._small else {}
        switch = config | {_INDEX: index}
        self._after_switch: dict[str, bytes] = {}
        if config and fields and self._had_weights():
            copy = f"model-{secrets.token_hex(4)}.safetensors.index.json"
            switch = {copy: index, CONFIG: _as_json(fields | {WEIGHTS_FIELD: copy})}
            self._after_switch = {_INDEX: index} | config
        for name, data in (self._small | switch).items():
            self._write_small(name, data)

    def _had_weights(self) -> bool:
        return any(name.endswith((*WEIGHT_SUFFIXES, INDEX_SUFFIX)) for name in self._earlier)

    def commit(self) -> None:
        names = list(self._files)
        if not self._had_weights():
            # Some shards without an index would load as if they were all. An index without its shards is an error.
            names.sort(key=lambda name: name not in (CONFIG, _INDEX))
        self._commit_in_order(names)
        try:
            self._settle()
        except commit.NotReplaced as error:  # that is true of one file, but no longer of the folder
            raise CheckpointError(explain(error)) from error
        with commit.tidying(self._folder):
            for name in filter(_OUR_NAMES.fullmatch, self._earlier.union(names).difference(self._names)):
                fs.remove(self._filesystem, f"{self._folder}/{name}")

    def _settle(self) -> None:
        """Leads readers to the new weights by the usual names. The config goes on naming them until that is so."""
        if self._after_switch:
            self._write_small(_INDEX, self._after_switch[_INDEX]).commit()
        if _SINGLE in self._earlier:
            fs.remove(self._filesystem, f"{self._folder}/{_SINGLE}")
        if self._after_switch:
            self._write_small(CONFIG, self._after_switch[CONFIG]).commit()

    def _commit_in_order(self, names: list[str]) -> None:
        """The last of them switches the weights."""
        for count, name in enumerate(names, 1):
            try:
                self._files[name].commit()
            except Exception as error:
                if name != names[-1] or isinstance(error, commit.NotReplaced):
                    self._take_back(names[:count], error)
                raise

    def _take_back(self, names: list[str], cause: Exception) -> None:
        """Undoes the commits of some files, which have not switched the weights, and raises."""
        try:
            for name in reversed(names):
                if name in self._replaced:
                    self._write_small(name, self._replaced[name]).commit()
                elif name not in self._earlier:
                    fs.remove(self._filesystem, f"{self._folder}/{name}")
        except Exception as error:
            raise CheckpointError(explain(cause)) from error
        raise commit.NotReplaced(explain(cause)) from cause


class AdapterWriter(FolderWriter):
    """A folder with one peft adapter, whose other files stay. Its weights are one file, which is replaced last."""

    def _shards(self, items: list[WriteItem]) -> list[list[WriteItem]]:
        return [items]

    def _shard_names(self) -> list[str]:
        return [_ADAPTER]

    def finish(self) -> None:
        for name, data in self._small.items():
            self._write_small(name, data)

    def commit(self) -> None:
        self._commit_in_order(sorted(self._files, key=lambda name: name == _ADAPTER))
