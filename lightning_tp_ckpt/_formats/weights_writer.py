"""Streams weights alone: one safetensors file, or a Hugging Face folder of them."""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Any

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._formats import safetensors_file
from lightning_tp_ckpt._formats.files import Location
from lightning_tp_ckpt._formats.opening import CONFIG
from lightning_tp_ckpt._formats.outputs import clear, listing, open_output, open_path, resolve_target
from lightning_tp_ckpt._formats.writer import WriteItem, Writer

SHARD_BYTES = 5 * 10**9

_INDEX = "model.safetensors.index.json"
_SHARD = r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors"


def cut_prefix(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Keys without the prefix stay as they are."""
    if prefix and not any(key.startswith(prefix) for key in weights):
        raise CheckpointError(f"no key starts with the prefix {prefix!r}: the keys are {format_list(weights, 3)}")
    cut = {key.removeprefix(prefix): value for key, value in weights.items()}
    if len(cut) != len(weights):
        raise CheckpointError(f"cutting the prefix {prefix!r} would give two tensors the same name")
    return cut


class SafetensorsWriter(Writer):
    """`items` is the order in which the bytes must come. A tied weight is stored once, under its first name."""

    def __init__(self, location: Location, weights: Mapping[str, object]) -> None:
        if others := [key for key, value in weights.items() if not isinstance(value, WriteItem)]:
            raise CheckpointError(
                f'safetensors holds only dense tensors, unlike {format_list(others)}\nUse format="torch".'
            )
        self._location = location
        self._keys: dict[WriteItem, str] = {}
        self._ties: dict[str, str] = {}
        for key, item in weights.items():
            assert isinstance(item, WriteItem)
            if self._keys.setdefault(item, key) != key:
                self._ties[key] = self._keys[item]
        self.items = sorted(self._keys, key=lambda item: -item.dtype.itemsize)  # so that every tensor is aligned
        super().__init__([item.nbytes for item in self.items])

    def start(self) -> None:
        header = self._header(self.items)
        self._outputs.append(open_output(self._location, sum(self._sizes)))
        self._outputs[0].write(header)

    def _header(self, items: list[WriteItem]) -> bytes:
        tensors = {self._keys[item]: (item.shape, item.dtype) for item in items}
        return safetensors_file.header(tensors, {alias: key for alias, key in self._ties.items() if key in tensors})


class FolderWriter(SafetensorsWriter):
    """New shards never take the names of old ones, so replacing the index switches the folder in one step."""

    def __init__(
        self,
        location: Location,
        weights: Mapping[str, object],
        config: bytes | None,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        super().__init__(location, weights)
        self._config = config
        self._shards: dict[int, list[WriteItem]] = {}
        first = filled = 0
        for number, item in enumerate(self.items):
            if filled and filled + item.nbytes > shard_bytes:
                first, filled = number, 0
            self._shards.setdefault(first, []).append(item)
            filled += item.nbytes

    def start(self) -> None:
        self._filesystem, self._folder = resolve_target(self._location)
        if self._filesystem.isfile(self._folder):
            raise CheckpointError("the path is a file, and a Hugging Face export is a folder")
        self._filesystem.makedirs(self._folder, exist_ok=True)
        clear(self._filesystem, self._folder, rf"\.{_SHARD}\.[0-9a-f]{{8}}\.tmp")
        count, taken = len(self._shards), set(listing(self._filesystem, self._folder))
        for tag in ("", f"-{secrets.token_hex(4)}"):
            self._names = {
                first: f"model{tag}-{i + 1:05}-of-{count:05}.safetensors" for i, first in enumerate(self._shards)
            }
            if taken.isdisjoint(self._names.values()):
                break

    def _open_tensor(self, number: int) -> None:
        if items := self._shards.get(number):
            self._next_file(self._names[number], self._header(items), sum(item.nbytes for item in items))

    def _next_file(self, name: str, data: bytes, more: int = 0) -> None:
        if self._outputs:
            self._outputs[-1].finish()
        self._outputs.append(open_path(self._filesystem, f"{self._folder}/{name}", len(data) + more))
        self._outputs[-1].write(data)

    def _end(self) -> None:
        if self._config is not None:
            self._next_file(CONFIG, self._config)
        places = {self._keys[item]: self._names[first] for first, items in self._shards.items() for item in items}
        index = {"metadata": {"total_size": sum(self._sizes)}, "weight_map": places}
        self._next_file(_INDEX, json.dumps(index, indent=2).encode())

    def commit(self) -> None:
        super().commit()
        current = "|".join(map(re.escape, self._names.values()))
        clear(self._filesystem, self._folder, rf"model\.safetensors|(?!(?:{current})$){_SHARD}")
