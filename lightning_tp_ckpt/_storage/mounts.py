"""Tells a mounted object store from a disk, so that a save treats it as the store that it is.

mountpoint-s3 takes a file from one writer, in order, and neither renames nor links. gcsfuse renames files but as a rule
no folders, and stages a whole file on the local disk unless it is written in order.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from lightning_tp_ckpt._storage import temporaries

_REFUSALS = {
    errno.EINVAL,
    errno.EPERM,
    errno.EACCES,
    errno.EBADF,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.ESPIPE,
    errno.EXDEV,
}


class MountedStore(AbstractFileSystem):
    """Offers only what every such mount can do. A file that is being written when its process dies is cut short."""

    protocol = "file"
    _strip_protocol = LocalFileSystem._strip_protocol

    def info(self, path: str, **_: object) -> dict[str, Any]:
        return LocalFileSystem().info(path)

    def ls(self, path: str, detail: bool = True, **_: object) -> list[Any]:
        return LocalFileSystem().ls(path, detail)

    def modified(self, path: str) -> datetime:
        return LocalFileSystem().modified(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        os.makedirs(path, exist_ok=exist_ok)

    def rm_file(self, path: str) -> None:
        try:
            os.remove(path)
        except PermissionError as error:
            advice = "replacing a checkpoint, or saving a folder, needs that (mountpoint-s3: --allow-delete)"
            raise PermissionError(f"the mount does not let {path} be deleted, and {advice}") from error

    def rmdir(self, path: str) -> None:
        with contextlib.suppress(PermissionError):  # it goes by itself, once the mount sees that it has no objects
            os.rmdir(path)

    def _open(self, path: str, mode: str = "rb", **_: object) -> IO[bytes]:
        try:
            return open(path, mode)
        except PermissionError:
            if mode == "rb" or not os.path.isfile(path):
                raise
        self.rm_file(path)  # mountpoint-s3 without --allow-overwrite
        return open(path, mode)


class RenamingMountedStore(MountedStore):
    def mv(self, source: str, target: str, **_: object) -> None:
        os.replace(source, target)


def for_writing(filesystem: AbstractFileSystem, path: str) -> AbstractFileSystem:
    """Returns the file system through which to change `path`: the given one, unless that is a mounted store."""
    if type(filesystem) is not LocalFileSystem:
        return filesystem
    with contextlib.suppress(OSError):  # the save itself will say what is wrong
        os.makedirs(parent := os.path.dirname(path), exist_ok=True)
        is_elsewhere = os.path.isdir(path) and os.stat(path).st_dev != os.stat(parent).st_dev
        return _kind_of(os.path.realpath(path if is_elsewhere else parent))()
    return filesystem


def require_deletes(filesystem: AbstractFileSystem, path: str) -> None:
    """Raises before a whole checkpoint is written under a temporary name that could never be removed."""
    if type(filesystem) is MountedStore:
        temporaries.release(trial := temporaries.claim(path))
        filesystem.pipe_file(trial, b"1")
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(trial)


@functools.lru_cache(maxsize=256)
def _kind_of(folder: str) -> type[AbstractFileSystem]:
    source, kind = _mount_of(folder)
    if source == "mountpoint-s3":  # it may not let a trial's file be deleted
        return MountedStore
    if kind == "fuse.gcsfuse":
        return RenamingMountedStore
    found = _try_out(folder)
    temporaries.sweep(found(), f"{folder}/trial")  # of a killed trial: an export sweeps only inside its own folder
    return found


def _mount_of(folder: str) -> tuple[str, str]:
    """Returns the source and the type of the mount that holds the folder, as far as Linux tells."""
    found, longest = ("", ""), 0
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines():
            source, at, kind, *_ = line.split(" ")
            at = os.path.join(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), at), "")
            if f"{folder}/".startswith(at) and len(at) >= longest:
                found, longest = (source, kind), len(at)
    return found


def _try_out(folder: str) -> type[AbstractFileSystem]:
    """Does with one byte what a save to a disk does."""
    first, second = (temporaries.claim(f"{folder}/trial") for _ in range(2))

    def write_anywhere() -> None:
        for mode in ("wb", "r+b"):
            with open(f"{first}/a", mode, buffering=0) as file:
                os.pwritev(file.fileno(), [b"1"], 1)

    try:
        os.mkdir(first)
        is_disk = _is_allowed(write_anywhere)
        # A refused write may take its file with it. gcsfuse says EMFILE of a folder with too many files to rename.
        if not _is_allowed(lambda: os.rename(f"{first}/a", f"{first}/b"), None if is_disk else errno.ENOENT):
            return MountedStore
        is_disk = is_disk and _is_allowed(lambda: os.rename(first, second), errno.EMFILE)
        return LocalFileSystem if is_disk else RenamingMountedStore
    finally:
        for temporary in (first, second):
            temporaries.release(temporary)
            shutil.rmtree(temporary, ignore_errors=True)


def _is_allowed(call: Callable[[], None], other_refusal: int | None = None) -> bool:
    try:
        call()
    except OSError as error:
        if error.errno is None or error.errno not in (*_REFUSALS, other_refusal):
            raise
        return False
    return True
