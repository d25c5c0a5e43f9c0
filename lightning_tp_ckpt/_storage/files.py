"""Ranged reads from a local path, an fsspec URL or a file object."""

import contextlib
import os
import resource
import socket
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple, TypeGuard, TypeVar

import fsspec

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.threads import in_parallel, note_progress
from lightning_tp_ckpt._storage.commit import readable
from lightning_tp_ckpt._storage.filesystems import (
    details,
    exclusively,
    is_http,
    is_local,
    read_range,
    read_stream,
    resolve,
)
from lightning_tp_ckpt._storage.hub import download
from lightning_tp_ckpt._storage.retries import retried

T = TypeVar("T")
V = TypeVar("V")

Location = str | os.PathLike[str] | IO[bytes]

_NARROW_GAP = 8192  # reading this much in vain takes less time than another call
_MOST_RUNS = 500  # preadv takes 1,024 views
_DOWNLOAD_BYTES = 2**20

SMALL_REQUESTS = 16
"""How many requests that mostly wait for a server are made at once."""

_held = weakref.WeakSet[IO[bytes]]()  # the local files that stay open


def is_path(location: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(location, str | os.PathLike)


def label(location: object) -> str:
    """Returns what messages call the location."""
    if is_path(location):
        return os.fspath(location)
    name = getattr(location, "name", None)
    return name if isinstance(name, str) else f"<{type(location).__name__}>"


def is_hub(path: str) -> bool:
    return path.startswith("hf://") and not path.startswith("hf://buckets/")


def resolve_source(path: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Says where to read the checkpoint that `path` names. A repository on the Hugging Face Hub is downloaded first."""
    if is_hub(path):
        return resolve(download(path))
    filesystem, inner = resolve(path)
    return filesystem, inner if path.startswith(("http://", "https://")) else readable(filesystem, inner)


def for_each(request: Callable[[V], T], items: Sequence[V], on_disk: bool) -> list[T]:
    """Makes a small request for each item; several at once, unless they go to a local disk."""
    return in_parallel(request, items, 1 if on_disk else SMALL_REQUESTS)


class Stamp(NamedTuple):
    """What storage says about a file's version, as far as it says anything."""

    size: int
    etag: object = None
    modified: object = None
    disk: tuple[str, int] | None = None
    """The host's name and the device's number, which say where `inode` counts."""
    inode: int | None = None

    def is_of_same_file(self, other: "Stamp") -> bool:
        """Compares it with a stamp that another rank took, perhaps on another host."""
        agrees = self[:3] == other[:3] and bool(self.etag or self.modified)
        return agrees and (self.disk != other.disk or self.inode == other.inode)


class File:
    """Bytes that any thread can read at any offset. This base class only keeps the place of a file that is not here."""

    local = False

    def __init__(self, name: str, size: int) -> None:
        self.name = self.path = name
        self.size = size
        self.stamp = Stamp(size)
        self.bytes_read = 0
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytearray:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise CheckpointError("the file is truncated or damaged: it refers to bytes beyond its end")
        data = bytearray(length)
        self.read_into(offset, [memoryview(data)])
        return data

    def head(self, most_bytes: int) -> bytes:
        return bytes(self.read(0, min(self.size, most_bytes)))

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fills the views, one after another, with one request. A failure that may pass is retried."""
        wanted = sum(map(len, views))
        try:
            got = retried(lambda: self._read_into(offset, views, wanted)) if wanted else 0
        except Exception as error:
            raise CheckpointError(f"a read from {self.name} failed ({explain(error)})") from error
        if got != wanted:
            raise CheckpointError(f"{self.name} shrank while it was read: got {got} of {wanted} bytes at {offset}")
        note_progress()
        with self._lock:
            self.bytes_read += wanted

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        raise NotImplementedError

    def changed(self) -> bool:
        """Tells whether someone has written to the file since it was opened."""
        return False

    def close(self) -> None:
        pass


class LocalFile(File):
    """Reads with `preadv`. A mapping is no faster, counts as resident, and kills the process if the file shrinks.

    It stays open, so that a save to its name cannot disturb the load. Once a quarter of the descriptors that the
    process may have are used for that, further files are opened for each read.
    """

    local = True

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):  # opening a pipe would block
            raise CheckpointError(f"{path} is not a regular file")
        self._file: IO[bytes] | None = None
        if not 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= 4 * len(_held):
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
            _held.add(self._file)
            status = os.fstat(self._file.fileno())
        super().__init__(path, status.st_size)
        self.stamp = _stamp(status)

    @contextlib.contextmanager
    def _descriptor(self) -> Iterator[int]:
        if self._file is not None:
            yield self._file.fileno()
            return
        with open(self.path, "rb", buffering=0) as file:
            if _stamp(os.fstat(file.fileno()))[:3] != self.stamp[:3]:  # a mounted store's inode numbers may change
                raise CheckpointError("it changed while it was read")
            yield file.fileno()

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        done, rest = 0, list(views)
        with self._descriptor() as descriptor:
            while (count := os.preadv(descriptor, rest, offset + done)) and (done := done + count) < wanted:
                while count >= len(rest[0]):
                    count -= len(rest.pop(0))
                rest[0] = rest[0][count:]
        return done

    def read_runs(self, offset: int, stride: int, length: int, view: memoryview) -> None:
        """Fills the view with runs of `length` bytes that start `stride` apart."""
        if stride - length <= _NARROW_GAP:
            between, count = memoryview(bytearray(stride - length)), len(view) // length
            for first in range(0, count, _MOST_RUNS):
                starts = range(first * length, min(count, first + _MOST_RUNS) * length, length)
                parts = [between] * (2 * len(starts) - 1)
                parts[::2] = [view[at : at + length] for at in starts]
                self.read_into(offset + first * stride, parts)
            return
        with self._descriptor() as descriptor:
            for at in range(0, len(view), length):
                run = [view[at : at + length]]
                if os.preadv(descriptor, run, offset) != length:
                    self.read_into(offset, run)  # finishes the run, or says what is wrong
                offset += stride
        note_progress()
        with self._lock:
            self.bytes_read += len(view)

    def changed(self) -> bool:
        if self._file is None:
            return _stamp(os.stat(self.path))[:3] != self.stamp[:3]
        return _stamp(os.fstat(self._file.fileno())) != self.stamp

    def close(self) -> None:
        if self._file is not None:
            _held.discard(self._file)
            self._file.close()


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, None, status.st_mtime_ns, (socket.gethostname(), status.st_dev), status.st_ino)


class RemoteFile(File):
    """Reads ranges. A web server that serves none, or does not tell the size, is read through a temporary file."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str) -> None:
        self._filesystem, self._copy = filesystem, None
        stamp = self._now(path)
        super().__init__(filesystem.unstrip_protocol(path), stamp.size)
        self.path, self.stamp = path, stamp
        if is_http(filesystem) and not retried(self._has_ranges):
            self._copy = retried(self._download)
            self.size = self._copy.tell()
        elif stamp.size is None:
            raise CheckpointError("the server does not tell the file's size\nDownload the file first.")

    def _now(self, path: str) -> Stamp:
        with exclusively(self._filesystem):
            if (info := details(self._filesystem, path)) is None:
                raise FileNotFoundError(path)
        return Stamp(info["size"], info.get("ETag") or info.get("etag"), info.get("mtime"))

    def _has_ranges(self) -> bool:
        try:
            return self.size is not None and (self.size < 2 or len(read_range(self._filesystem, self.path, 1, 2)) == 1)
        except ValueError:
            return False

    def _download(self) -> IO[bytes]:
        from aiohttp import ClientTimeout

        log.info(f"The server of {self.name} serves no ranges, so it is downloaded to {tempfile.gettempdir()} first")
        settings = {"block_size": 0, "size": 1, "timeout": ClientTimeout()}  # one stream, for however long it takes
        with contextlib.ExitStack() as on_failure, self._filesystem.open(self.path, "rb", **settings) as stream:
            copy = on_failure.enter_context(tempfile.TemporaryFile())
            while data := stream.read(_DOWNLOAD_BYTES):
                copy.write(data)
                note_progress()
            copy.flush()
            on_failure.pop_all()
        return copy

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        if self._copy is not None:
            return os.preadv(self._copy.fileno(), views, offset)
        return fill(read_range(self._filesystem, self.path, offset, offset + wanted), views, wanted)

    def changed(self) -> bool:
        return self._copy is None and self._now(self.path) != self.stamp

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()


class ObjectFile(File):
    """A caller's file object, from its present position on. It stays open."""

    def __init__(self, stream: IO[bytes]) -> None:
        if not all(hasattr(stream, name) for name in ("read", "seek", "tell")):
            raise CheckpointError(f"expected a path, a URL or a binary file object, not {type(stream).__name__}")
        if hasattr(stream, "encoding"):
            raise CheckpointError('the file object is in text mode\nOpen it with "rb".')
        if not getattr(stream, "seekable", lambda: True)():
            raise CheckpointError("the file object is not seekable\nCopy it to a file or an io.BytesIO first.")
        self._stream = stream
        self._seeking = threading.Lock()
        start = stream.tell()
        stream.seek(0, os.SEEK_END)
        end = stream.tell()
        self._start = 0 if start == end else start  # a buffer that was just written is left at its end
        self._position = start
        super().__init__(label(stream), end - self._start)

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        with self._seeking:
            return fill(read_stream(self._stream, self._start + offset, wanted), views, wanted)

    def close(self) -> None:
        if self._seeking.acquire(blocking=False):
            if not getattr(self._stream, "closed", False):
                self._stream.seek(self._position)
            self._seeking.release()


def open_file(filesystem: fsspec.AbstractFileSystem, path: str) -> File:
    return LocalFile(path) if is_local(filesystem) else RemoteFile(filesystem, path)


def fill(data: bytes | memoryview, views: Sequence[memoryview], wanted: int) -> int:
    """Copies a server's answer into the views if it is whole, and returns its length."""
    if len(data) > wanted:
        raise OSError("the server ignores range requests; download the file first")
    if len(data) == wanted:
        rest = memoryview(data)
        for view in views:
            view[:] = rest[: len(view)]
            rest = rest[len(view) :]
    return len(data)
