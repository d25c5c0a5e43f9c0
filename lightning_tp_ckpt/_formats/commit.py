"""Puts a finished checkpoint under its name, so that no kill or fault at any step loses the one before it.

A checkpoint is written under a temporary name beside its target. A file then replaces the target in one step, and so
does a folder where the file system can exchange two names. Elsewhere a folder takes several steps:

1. The earlier checkpoint is moved, or in an object store copied, to a backup name.
2. What is left of the target is removed, its index first.
3. The new checkpoint is moved or copied there, its index last.
4. The backup is removed.

Whenever the target is missing or incomplete, a whole backup stands in for it: `readable` leads readers there, and no
save removes it before the target is whole again. So nothing needs repair after a kill, and readers never write.
"""

import contextlib
import ctypes
import hashlib
import os
import posixpath
import re
import secrets
import shutil
from collections.abc import Iterator

from fsspec import AbstractFileSystem

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._formats import dcp_metadata
from lightning_tp_ckpt._formats import filesystems as fs
from lightning_tp_ckpt._formats.dcp_metadata import METADATA, REST, is_member

_TEMPORARY = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.tmp(\.old)?", re.DOTALL)
_BACKUP = ".old"
_LONGEST_NAME = 200  # bytes; in a temporary name, a longer one gives way to its hash
# Lightning numbers SLURM's checkpoints by the digits in every name that has this word, so no temporary name may.
_NUMBERED, _DISGUISED = "ckpt_", "ckpt~"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class NotReplaced(CheckpointError):
    """A commit failed, and the target is known to be as it was. After any other failure that is not known."""


def target_of(name: str) -> str | None:
    """The name that a temporary file or a backup belongs to, or its hash if it is long; `None` for any other file."""
    return match["name"].replace(_DISGUISED, _NUMBERED) if (match := _TEMPORARY.fullmatch(name)) else None


def _shortened(name: str) -> str:
    encoded = name.encode(errors="replace")
    return hashlib.sha256(encoded).hexdigest() if len(encoded) > _LONGEST_NAME else name.replace(_DISGUISED, _NUMBERED)


def _temporary_for(path: str) -> str:
    """Hidden, and with a suffix of its own, so that the search for "last" never matches it."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{_shortened(name).replace(_NUMBERED, _DISGUISED)}.{secrets.token_hex(4)}.tmp")


def leftovers(filesystem: AbstractFileSystem, path: str) -> list[str]:
    """The temporary files and backups of saves to `path`."""
    folder, name = posixpath.split(path)
    name = _shortened(name)
    return [posixpath.join(folder, n) for n in sorted(fs.listing(filesystem, folder)) if target_of(n) == name]


def is_incomplete(filesystem: AbstractFileSystem, path: str) -> bool:
    """Whether the path is missing, or is a sharded folder that was not copied or removed to the end."""
    if (kind := fs.file_type(filesystem, path)) != "directory":
        return kind is None
    names = set(fs.listing(filesystem, path))
    if not {METADATA, REST} <= names:
        return not names or any(map(is_member, names))
    data = fs.read_small(filesystem, f"{path}/{METADATA}")
    try:
        ends = dcp_metadata.extents(dcp_metadata.parse(data).entries)
    except CheckpointError:
        return True
    sizes = {posixpath.basename(e["name"]): e["size"] for e in fs.retried(lambda: filesystem.ls(path, detail=True))}
    return any(sizes.get(name, -1) < end for name, end in ends.items())


def _stand_in(filesystem: AbstractFileSystem, path: str, found: list[str]) -> str | None:
    """The backup among the leftovers `found` that is the only whole copy, if one is."""
    backups = [leftover for leftover in found if leftover.endswith(_BACKUP)]
    if not backups or not is_incomplete(filesystem, path):
        return None
    return next((backup for backup in backups if not is_incomplete(filesystem, backup)), None)


def readable(filesystem: AbstractFileSystem, path: str) -> str:
    """Where the checkpoint called `path` is: there, unless a save was interrupted while it replaced it."""
    if fs.file_type(filesystem, path) == "file":
        return path
    real = os.path.realpath(path) if fs.is_link(filesystem, path) else path
    try:
        found = leftovers(filesystem, real)
    except (PermissionError, NotImplementedError):  # a reader need not be able to list the parent
        return path
    return _stand_in(filesystem, real, found) or path


def make_room(filesystem: AbstractFileSystem, path: str) -> str:
    """Checks that `path` may be replaced, clears what interrupted saves to it left, and returns a temporary name."""
    found = leftovers(filesystem, path)
    stand_in = _stand_in(filesystem, path, found)
    if fs.is_folder(filesystem, path):
        names = fs.listing(filesystem, path)
        if stand_in is None and METADATA not in names and not all(map(is_member, names)):
            raise CheckpointError(
                "the path is a directory that is not a checkpoint\nGive a new path, or an empty folder."
            )
    elif fs.is_local(filesystem) and os.path.exists(path) and not (os.path.islink(path) or os.path.isfile(path)):
        raise CheckpointError("the path is not a regular file")
    filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    for leftover in found:
        if leftover != stand_in:
            _remove(filesystem, leftover)
    return _temporary_for(path)


def replace(filesystem: AbstractFileSystem, temporary: str, path: str) -> None:
    """Puts a finished file or folder in the target's place.

    Raises:
        NotReplaced: if it failed and the target is as it was. After another error the name loads either checkpoint.
    """
    with before_any_change():
        kinds = fs.is_folder(filesystem, temporary), fs.is_folder(filesystem, path)
    if not any(kinds):
        try:
            fs.move_file(filesystem, temporary, path)
        except OSError as error:
            if fs.is_local(filesystem) and os.path.lexists(temporary):
                raise NotReplaced(explain(error)) from error
            raise
    elif not (fs.is_local(filesystem) and _exchange(temporary, path)):
        _replace_in_steps(filesystem, temporary, path)
    fs.sync_folder(filesystem, posixpath.dirname(path))
    with tidying(path):
        for leftover in leftovers(filesystem, path):
            _remove(filesystem, leftover)


def _replace_in_steps(filesystem: AbstractFileSystem, temporary: str, path: str) -> None:
    with before_any_change():
        backup = _stand_in(filesystem, path, leftovers(filesystem, path))
        exists = fs.is_link(filesystem, path) or fs.file_type(filesystem, path) is not None
    if backup is None and exists:
        backup = temporary + _BACKUP
        try:
            _transfer(filesystem, path, backup)
        except Exception as error:
            if not fs.renames_folders(filesystem) or fs.file_type(filesystem, path) is not None:
                _remove_if_possible(filesystem, backup)
                raise NotReplaced(explain(error)) from error
            raise
    try:
        _remove(filesystem, path)
        _transfer(filesystem, temporary, path)
    except Exception as error:
        try:
            _remove(filesystem, path)
            if backup is not None:
                _transfer(filesystem, backup, path)
        except Exception:
            raise error from None  # the backup stands in
        if backup is not None:
            _remove_if_possible(filesystem, backup)
        raise NotReplaced(explain(error)) from error


def _transfer(filesystem: AbstractFileSystem, source: str, target: str) -> None:
    """Moves a file or a folder to a free name, or copies it where the file system cannot rename."""
    if fs.is_local(filesystem):
        os.rename(source, target)
    elif fs.renames_folders(filesystem):
        filesystem.mv(source, target)
    elif not fs.is_folder(filesystem, source):
        fs.copy_file(filesystem, source, target)
    else:
        filesystem.makedirs(target, exist_ok=True)
        for name in sorted(fs.listing(filesystem, source), key=_removal_order, reverse=True):
            _transfer(filesystem, f"{source}/{name}", f"{target}/{name}")


def _removal_order(name: str) -> int:
    """The index goes first, and the shards last, so that whatever remains is seen to be part of a sharded folder."""
    return 0 if name == METADATA else 2 if is_member(name) else 1


def _remove(filesystem: AbstractFileSystem, path: str) -> None:
    fs.remove(filesystem, path, _removal_order)


def _remove_if_possible(filesystem: AbstractFileSystem, path: str) -> None:
    with contextlib.suppress(Exception):
        _remove(filesystem, path)


def _exchange(a: str, b: str) -> bool:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0


@contextlib.contextmanager
def before_any_change() -> Iterator[None]:
    """Surrounds the steps of a commit that leave the target as it is."""
    try:
        yield
    except Exception as error:
        raise NotReplaced(explain(error)) from error


@contextlib.contextmanager
def tidying(path: str) -> Iterator[None]:
    """Surrounds the steps after a commit, whose failure does not undo the save."""
    try:
        yield
    except Exception as error:
        log.warning(f"{path} is saved, but files that it no longer needs could not be removed: {explain(error)}")


def delete(filesystem: AbstractFileSystem, path: str) -> None:
    """Removes a checkpoint, with any backup that would otherwise stand in for it."""
    for leftover in leftovers(filesystem, path):
        _remove(filesystem, leftover)
    if fs.renames_folders(filesystem) and fs.is_folder(filesystem, path):
        path, name = _temporary_for(path), path
        _transfer(filesystem, name, path)
    _remove(filesystem, path)


def link(target: str, path: str) -> None:
    """Points a local `path` at `target`, with no moment in which it is missing."""
    filesystem, path = fs.resolve(path)
    temporary = make_room(filesystem, path)
    try:
        os.symlink(os.path.relpath(target, os.path.dirname(path)), temporary)
    except OSError:
        shutil.copytree(target, temporary) if os.path.isdir(target) else shutil.copy(target, temporary)
    replace(filesystem, temporary, path)
