"""Where a save's bytes go. Nothing appears under the target's name until it is complete."""

import contextlib
import os
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.workers import note_progress
from lightning_tp_ckpt._formats import commit
from lightning_tp_ckpt._formats.files import Location, is_path
from lightning_tp_ckpt._formats.filesystems import is_local, remove, resolve

_WRITE_BEHIND = 16 * 2**20
_S3_PART, _S3_MOST_PARTS = 8 * 2**20, 9000


class Output:
    """A stream of bytes on its way to a target, or a part of another output."""

    in_place = False

    def __init__(self, stream: "IO[bytes] | Output") -> None:
        self._stream = stream
        self.written = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            note_progress()
            count = self._stream.write(rest)  # a raw stream may take only a part
            if count == 0:
                raise OSError("the file object takes no more bytes")
            rest = rest[len(rest) if count is None else count :]
        self.written += len(data)

    def finish(self) -> None:
        """Makes the bytes durable."""
        getattr(self._stream, "flush", lambda: None)()

    def commit(self) -> None:
        """Gives them the target's name."""

    def discard(self) -> None:
        """Removes all trace of an unfinished write."""


class _ObjectOutput(Output):
    """A caller's file object, which is written directly and stays open."""

    in_place = True

    def write(self, data: bytes | memoryview) -> None:
        super().write(bytes(data))  # an unknown object may keep what it is given, and our buffers are reused


class _FileOutput(Output):
    """A file that is written under its own name."""

    _stream: IO[bytes]

    def __init__(self, filesystem: AbstractFileSystem, path: str) -> None:
        self._filesystem, self._path = filesystem, path
        self._flushed = 0
        self._local = is_local(filesystem)
        super().__init__(open(path, "wb", 2**20) if self._local else filesystem.open(path, "wb"))  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        super().write(data)
        if self._local and hasattr(os, "posix_fadvise") and self.written - self._flushed >= _WRITE_BEHIND:
            # Starts the disk on these pages now, rather than leaving all of them to the final sync.
            os.posix_fadvise(self._stream.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self.written

    def finish(self) -> None:
        if self._local:
            self._stream.flush()
            os.fsync(self._stream.fileno())
        self._stream.close()
        note_progress()

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._stream.close()
        remove(self._filesystem, self._path)


class _RenamedOutput(_FileOutput):
    """A file that is written under a temporary name, and then replaces the target."""

    def __init__(self, filesystem: AbstractFileSystem, target: str) -> None:
        super().__init__(filesystem, commit.make_room(filesystem, target))
        self._target = target

    def commit(self) -> None:
        commit.replace(self._filesystem, self._path, self._target)


class _UploadOutput(Output):
    """S3 shows an object only when its upload completes, and a rename there would copy it."""

    _stream: AbstractBufferedFile

    def __init__(self, filesystem: AbstractFileSystem, path: str, size: int) -> None:
        part = max(_S3_PART, size // _S3_MOST_PARTS)
        super().__init__(filesystem.open(path, "wb", block_size=part, autocommit=False))

    def finish(self) -> None:
        self._stream.close()

    def commit(self) -> None:
        note_progress()
        self._stream.commit()

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._stream.discard()
        self._stream.closed = True


def open_output(location: Location, size: int) -> Output:
    """The output that replaces `location` when it is committed. `size` is about how many bytes will be written."""
    if not is_path(location):
        if not hasattr(location, "write") or hasattr(location, "encoding"):
            raise CheckpointError(f"expected a path, a URL or a binary file object, not {type(location).__name__}")
        return _ObjectOutput(location)  # type: ignore[arg-type]
    return open_path(*resolve_target(location), size)


def resolve_target(location: Location) -> tuple[AbstractFileSystem, str]:
    if not is_path(location):
        raise CheckpointError("a folder cannot be written to a file object\nGive a path or a URL.")
    if os.fspath(location).startswith("hf://"):
        raise CheckpointError("hf:// locations are read-only\nSave to a folder, and upload that.")
    return resolve(location)


def open_path(filesystem: AbstractFileSystem, path: str, size: int) -> Output:
    if "s3" in filesystem.protocol and not filesystem.isdir(path):
        return _UploadOutput(filesystem, path, size)
    return _RenamedOutput(filesystem, path)


def open_member(filesystem: AbstractFileSystem, path: str, size: int) -> Output:
    """A file inside a temporary folder, which needs no temporary name of its own."""
    return _UploadOutput(filesystem, path, size) if "s3" in filesystem.protocol else _FileOutput(filesystem, path)
