"""Shards that torch's `ZStandard` extension has compressed, each as a stream of its own."""

import threading
from collections.abc import Sequence
from typing import Any

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.torch.reading import index_zip
from lightning_tp_ckpt._storage.files import File

_STEP = 2**20
_MOST_STREAMS, _MOST_WINDOW = 8, 8 * 2**20


class Decompressor:
    """Adds each shard to the reader as a file of its own. A stream only goes forward, so the last few stay open."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._lock = reader, threading.Lock()
        self._streams: list[tuple[File, Any]] = []

    def index(self, packed: File) -> object:
        """Returns what the torch file holds that `packed` unpacks to. Only unpacking all of it tells its size."""
        (budget := self._reader.budget).add_file(packed.size, is_trusted=not self._reader.weights_only)
        stream = _stream(packed)
        while data := stream.read(_STEP):
            budget.spend("tensors", len(data))
        budget.add_file(-stream.tell())  # indexing adds it again, and a file earns its budget by its stored size
        return index_zip(self._reader, self._reader.add(_Unpacked(packed, stream.tell(), self)))

    def read_into(self, packed: File, offset: int, views: Sequence[memoryview]) -> int:
        with self._lock:
            behind = [entry for entry in self._streams if entry[0] is packed and entry[1].tell() <= offset]
            entry = max(behind, key=lambda entry: entry[1].tell()) if behind else (packed, _stream(packed))
            self._streams = [*(other for other in self._streams[1 - _MOST_STREAMS :] if other is not entry), entry]
            entry[1].seek(offset)
            return sum(entry[1].readinto(view) for view in views if view)


class _Unpacked(File):
    def __init__(self, packed: File, size: int, decompressor: Decompressor) -> None:
        super().__init__(packed.name, size)
        self._packed, self._decompressor = packed, decompressor

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        return self._decompressor.read_into(self._packed, offset, views)


class _Forward:
    """Reads a file from its start, for a library that wants a file object."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def read(self, most: int = _STEP) -> bytes:
        data = self._file.read(self._at, min(most, self._file.size - self._at))
        self._at += len(data)
        return bytes(data)


def _stream(packed: File) -> Any:
    try:
        import zstandard
    except ImportError as error:
        raise CheckpointError("its shards are compressed with Zstandard\nRun pip install zstandard.") from error
    return zstandard.ZstdDecompressor(max_window_size=_MOST_WINDOW).stream_reader(_Forward(packed), _STEP)
