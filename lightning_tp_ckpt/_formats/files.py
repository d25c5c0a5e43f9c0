"""Ranged reads from a local path, an fsspec URL or a file object."""

import os
import stat
import threading
from collections.abc import Sequence
from typing import IO, TypeGuard

import fsspec

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.workers import note_progress
from lightning_tp_ckpt._formats.commit import readable
from lightning_tp_ckpt._formats.filesystems import is_local, resolve, retried
from lightning_tp_ckpt._formats.hub import download

Location = str | os.PathLike[str] | IO[bytes]


def is_path(location: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(location, str | os.PathLike)


def label(location: object) -> str:
    """What messages call the location."""
    if is_path(location):
        return os.fspath(location)
    name = getattr(location, "name", None)
    return name if isinstance(name, str) else f"<{type(location).__name__}>"


def resolve_source(path: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Where to read the checkpoint that `path` names. A repository on the Hugging Face Hub is downloaded first."""
    if path.startswith("hf://") and not path.startswith("hf://buckets/"):
        return resolve(download(path))
    filesystem, inner = resolve(path)
    return filesystem, inner if path.startswith(("http://", "https://")) else readable(filesystem, inner)


class File:
    """Bytes that any thread can read at any offset."""

    local = False

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.bytes_read = 0
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytearray:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise CheckpointError("the file is truncated or damaged: it refers to bytes beyond its end")
        data = bytearray(length)
        self.read_into(offset, [memoryview(data)])
        return data

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        """Fills the views, one after another, with one request. A failure that may pass is retried."""
        wanted = sum(map(len, views))
        try:
            got = retried(lambda: self._read_into(offset, views, wanted)) if wanted else 0
        except Exception as error:
            raise CheckpointError(f"a read from {self.name} failed ({type(error).__name__}: {error})") from error
        if got != wanted:
            raise CheckpointError(
                f"{self.name} shrank or was truncated while it was read: "
                f"got {got} of the {wanted} bytes at offset {offset}"
            )
        note_progress()
        with self._lock:
            self.bytes_read += wanted

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        raise NotImplementedError

    def changed(self) -> bool:
        """Whether someone has written to the file since it was opened."""
        return False

    def close(self) -> None:
        pass


class LocalFile(File):
    """Read with `preadv`. A mapping is no faster, counts as resident, and kills the process if the file shrinks."""

    local = True

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would block
            raise CheckpointError(f"{path} is not a regular file")
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._stamp = self._now()
        super().__init__(path, self._stamp[0])

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        done, rest = 0, list(views)
        while (count := os.preadv(self._file.fileno(), rest, offset + done)) and (done := done + count) < wanted:
            while count >= len(rest[0]):
                count -= len(rest.pop(0))
            rest[0] = rest[0][count:]
        return done

    def read_runs(self, offset: int, stride: int, length: int, view: memoryview) -> None:
        """Fills the view with runs of `length` bytes that start `stride` apart."""
        descriptor, read = self._file.fileno(), os.preadv
        for at in range(0, len(view), length):
            run = [view[at : at + length]]
            if read(descriptor, run, offset) != length:
                self.read_into(offset, run)  # finishes the run, or says what is wrong
            offset += stride
        note_progress()
        with self._lock:
            self.bytes_read += len(view)

    def changed(self) -> bool:
        return self._now() != self._stamp

    def close(self) -> None:
        self._file.close()


class RemoteFile(File):
    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._stamp = self._now()
        if self._stamp[0] is None:
            raise CheckpointError("the server does not tell the file's size\nDownload the file first.")
        super().__init__(filesystem.unstrip_protocol(path), self._stamp[0])

    def _now(self) -> tuple[int, object, object, object]:
        self._filesystem.invalidate_cache(self._path)
        info = retried(lambda: self._filesystem.info(self._path))
        return info["size"], info.get("ETag"), info.get("etag"), info.get("mtime")

    def _read_into(self, offset: int, views: Sequence[memoryview], wanted: int) -> int:
        if type(self._filesystem).cat_file is not fsspec.AbstractFileSystem.cat_file:
            return _fill(self._filesystem.cat_file(self._path, start=offset, end=offset + wanted), views, wanted)
        with self._filesystem.open(self._path, "rb", cache_type="none") as stream:  # the default would read ahead
            return _read_stream(stream, offset, views, wanted)

    def changed(self) -> bool:
        return self._now() != self._stamp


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
            return _read_stream(self._stream, self._start + offset, views, wanted)

    def close(self) -> None:
        if self._seeking.acquire(blocking=False):
            if not getattr(self._stream, "closed", False):
                self._stream.seek(self._position)
            self._seeking.release()


class Window(File):
    """A range of another file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > file.size:
            raise CheckpointError(f"{file.name} is truncated")
        super().__init__(file.name, size)
        self._file = file
        self._start = start

    def read_into(self, offset: int, views: Sequence[memoryview]) -> None:
        self._file.read_into(self._start + offset, views)


def open_file(filesystem: fsspec.AbstractFileSystem, path: str) -> File:
    return LocalFile(path) if is_local(filesystem) else RemoteFile(filesystem, path)


def _read_stream(stream: IO[bytes], offset: int, views: Sequence[memoryview], wanted: int) -> int:
    stream.seek(offset)
    parts, got = [], 0
    while got < wanted and (part := stream.read(wanted - got)):
        parts.append(part)
        got += len(part)
        note_progress()
    return _fill(b"".join(parts), views, wanted)


def _fill(data: bytes, views: Sequence[memoryview], wanted: int) -> int:
    if len(data) > wanted:
        raise OSError("the server ignores range requests; download the file first")
    if len(data) == wanted:
        rest = memoryview(data)
        for view in views:
            view[:] = rest[: len(view)]
            rest = rest[len(view) :]
    return len(data)
