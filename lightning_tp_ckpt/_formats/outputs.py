"""Where a save's bytes go. Nothing appears under the target's name until it is complete."""

import contextlib
import ctypes
import hashlib
import os
import posixpath
import re
import secrets
import shutil
from typing import IO, Any

import fsspec

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._formats.files import Location, is_local, is_path, resolve
from lightning_tp_ckpt._formats.sharded_folder import METADATA

_WRITE_BEHIND = 16 * 2**20
_S3_PART, _S3_MOST_PARTS = 8 * 2**20, 9000
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Output:
    """A stream of bytes on its way to a target."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.written = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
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

    def write(self, data: bytes | memoryview) -> None:
        super().write(bytes(data))  # an unknown object may keep what it is given, and our buffers are reused


class _RenamedOutput(Output):
    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str) -> None:
        self._filesystem, self._path = filesystem, path
        self._temporary = make_room(filesystem, path)
        self._flushed = 0
        self._local = is_local(filesystem)
        opened = open(self._temporary, "xb", 2**20) if self._local else filesystem.open(self._temporary, "wb")  # noqa: SIM115
        super().__init__(opened)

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

    def commit(self) -> None:
        replace(self._filesystem, self._temporary, self._path)

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._stream.close()
        remove(self._filesystem, self._temporary)


class _UploadOutput(Output):
    """S3 shows an object only when its upload completes, and a rename there would copy it."""

    _stream: Any

    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str, size: int) -> None:
        part = max(_S3_PART, size // _S3_MOST_PARTS)
        super().__init__(filesystem.open(path, "wb", block_size=part, autocommit=False))

    def finish(self) -> None:
        self._stream.close()

    def commit(self) -> None:
        self._stream.commit()

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._stream.discard()
        self._stream.closed = True


def open_output(location: Location, size: int) -> Output:
    """`size` is about how many bytes will be written."""
    if not is_path(location):
        if not hasattr(location, "write") or hasattr(location, "encoding"):
            raise CheckpointError(f"expected a path, a URL or a binary file object, not {type(location).__name__}")
        return _ObjectOutput(location)  # type: ignore[arg-type]
    return open_path(*resolve_target(location), size)


def resolve_target(location: Any) -> tuple[fsspec.AbstractFileSystem, str]:
    if not is_path(location):
        raise CheckpointError("a folder cannot be written to a file object\nGive a path or a URL.")
    if os.fspath(location).startswith("hf://"):
        raise CheckpointError("hf:// locations are read-only\nSave to a folder, and upload that.")
    return resolve(location)


def open_path(filesystem: fsspec.AbstractFileSystem, path: str, size: int) -> Output:
    if "s3" in filesystem.protocol and not filesystem.isdir(path):
        return _UploadOutput(filesystem, path, size)
    return _RenamedOutput(filesystem, path)


def make_room(filesystem: fsspec.AbstractFileSystem, path: str) -> str:
    """Checks that `path` may be replaced, clears what killed saves to it left, and returns a temporary name."""
    folder, name = posixpath.split(path)
    is_link = is_local(filesystem) and os.path.islink(path)
    if not is_link and filesystem.isdir(path) and filesystem.ls(path) and not filesystem.exists(f"{path}/{METADATA}"):
        raise CheckpointError("the path is a directory that is not a checkpoint\nGive the path of a file.")
    if is_local(filesystem) and os.path.exists(path) and not (is_link or os.path.isfile(path) or os.path.isdir(path)):
        raise CheckpointError("the path is not a regular file")
    filesystem.makedirs(folder, exist_ok=True)
    if len(name.encode(errors="replace")) > 200:
        name = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    # Hidden, and with a suffix of its own, so that the search for "last" never matches it.
    clear(filesystem, folder, rf"\.{re.escape(name)}\.[0-9a-f]{{8}}\.tmp(\.old)?")
    return posixpath.join(folder, f".{name}.{secrets.token_hex(4)}.tmp")


def listing(filesystem: fsspec.AbstractFileSystem, folder: str) -> list[str]:
    if is_local(filesystem):
        return os.listdir(folder) if os.path.isdir(folder) else []
    filesystem.invalidate_cache()
    return [posixpath.basename(p) for p in filesystem.ls(folder, detail=False)] if filesystem.exists(folder) else []


def clear(filesystem: fsspec.AbstractFileSystem, folder: str, pattern: str) -> None:
    for name in listing(filesystem, folder):
        if re.fullmatch(pattern, name):
            remove(filesystem, posixpath.join(folder, name))


def remove(filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    """Removes a file, a link or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if not is_local(filesystem):
            # `rm` expands wildcards, and a name such as "loss[val]=1.ckpt" is one.
            filesystem.rm(path, recursive=True) if filesystem.isdir(path) else filesystem.rm_file(path)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def replace(filesystem: fsspec.AbstractFileSystem, temporary: str, path: str) -> None:
    """Puts a finished file or folder in the target's place, in one step wherever the file system can."""
    if not is_local(filesystem):
        _replace_remote(filesystem, temporary, path)
        return
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    if not os.path.lexists(path) or not (is_folder or (os.path.isdir(temporary) and not os.path.islink(temporary))):
        os.replace(temporary, path)
    elif _exchange(temporary, path):
        remove(filesystem, temporary)
    else:
        os.rename(path, f"{temporary}.old")
        os.rename(temporary, path)
        remove(filesystem, f"{temporary}.old")
    with contextlib.suppress(OSError):  # some network file systems cannot sync a directory
        descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace_remote(filesystem: fsspec.AbstractFileSystem, temporary: str, path: str) -> None:
    """A store cannot rename a folder, so the old one is kept under a hidden name until the new one is in place."""
    filesystem.invalidate_cache()  # other ranks have written since it was filled
    if not (filesystem.isdir(temporary) or filesystem.isdir(path)):
        filesystem.mv(temporary, path)
        return
    aside, replaces = f"{temporary}.old", filesystem.exists(path)
    if replaces:
        _copy(filesystem, path, aside)
    try:
        _copy(filesystem, temporary, path)
    except Exception:
        _copy(filesystem, aside, path) if replaces else remove(filesystem, path)
        remove(filesystem, aside)
        raise
    remove(filesystem, temporary)
    remove(filesystem, aside)


def _copy(filesystem: fsspec.AbstractFileSystem, source: str, target: str) -> None:
    """Replaces a file or a flat folder. The metadata comes last, so a part is never taken for a whole."""
    remove(filesystem, target)
    if not filesystem.isdir(source):
        filesystem.cp_file(source, target)
        return
    filesystem.makedirs(target, exist_ok=True)
    for name in sorted(listing(filesystem, source), key=METADATA.__eq__):
        filesystem.cp_file(f"{source}/{name}", f"{target}/{name}")


def _exchange(a: str, b: str) -> bool:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0


def link(target: str, path: str) -> None:
    """Points a local `path` at `target`, with no moment in which it is missing."""
    filesystem, path = resolve(path)
    temporary = make_room(filesystem, path)
    try:
        os.symlink(os.path.relpath(target, os.path.dirname(path)), temporary)
    except OSError:
        shutil.copy(target, temporary)
    replace(filesystem, temporary, path)
