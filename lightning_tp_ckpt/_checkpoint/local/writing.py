"""Writes each rank's part of a local checkpoint to its own host and to others, while training goes on.

A disk that fails is no error here. Its rank goes on sending and receiving, and the others' copies may still make the
save whole.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from isal.isal_zlib import crc32
from torch import Tensor

from lightning_tp_ckpt._base.errors import explain
from lightning_tp_ckpt._base.memory import allocate, byte_view
from lightning_tp_ckpt._base.threads import Workers
from lightning_tp_ckpt._checkpoint.local.folders import HostFolder, SaveName
from lightning_tp_ckpt._checkpoint.local.snapshots import SectionSnapshot
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._comm.control.side_groups import delivering
from lightning_tp_ckpt._formats.torch import parts
from lightning_tp_ckpt._storage import filesystems as fs
from lightning_tp_ckpt._storage.outputs import DiskOutput

_CHUNK = 8 * 2**20


class WriteResult(NamedTuple):
    is_whole: bool
    problems: dict[int, str]
    """Why each rank that could not write its files could not."""


def keepers(hosts: Sequence[Hashable], copies: int) -> list[list[int]]:
    """Lists for each rank those that write its part: itself, and the rank in its place on each of the next hosts."""
    by_host: dict[Hashable, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    groups, found = list(by_host.values()), dict[int, list[int]]()
    for number, group in enumerate(groups):
        others = [groups[(number + step) % len(groups)] for step in range(min(copies, len(groups)))]
        found |= {rank: [other[place % len(other)] for other in others] for place, rank in enumerate(group)}
    return [found[rank] for rank in range(len(hosts))]


def write_parts(
    control: ControlGroup,
    sections: Sequence[SectionSnapshot],
    folder: HostFolder,
    save: SaveName,
    *,
    keep: SaveName | None,
    copies: int,
) -> WriteResult:
    """Removes all of the job's saves but `keep`, and writes the new one. Every rank calls it, inside `together`."""
    everyone = keepers(control.hosts, copies)
    paths = {
        rank: folder.file_for(save, rank, ranks.index(control.rank))
        for rank, ranks in enumerate(everyone)
        if control.rank in ranks
    }
    with contextlib.closing(_Disk(control.io_timeout)) as disk:
        disk.attempt(lambda: folder.clear(save.job, keep, save))  # the host's other ranks may have begun
        disk.attempt(lambda: disk.create(paths))
        senders = [rank for rank in paths if rank != control.rank]
        _exchange(control, _chunks(sections, save.of_part(control.rank)), senders, everyone[control.rank][1:], disk)
        disk.attempt(disk.finish)
        problems = control.share(disk.problem, lambda rows: {rank: text for rank, text in enumerate(rows) if text})
        is_whole = not any(problems.keys() >= set(ranks) for ranks in everyone)
        if disk.problem or not is_whole:
            disk.discard()
    return WriteResult(is_whole, problems)


def _chunks(sections: Sequence[SectionSnapshot], name: str) -> list[Tensor]:
    """Returns the bytes of this rank's part. The last chunk is room for the CRC."""
    runs: list[Tensor | bytes] = []
    sizes = []
    for section in sections:
        section.snapshot.wait()
        runs += [*section.snapshot.runs, section.table, section.pickle]
        sizes.append((sum(map(len, section.snapshot.runs)), len(section.table), len(section.pickle)))
    runs = [parts.header(name, sizes), *filter(len, runs), bytes(parts.CRC.size)]
    tensors = (torch.frombuffer(bytearray(run), dtype=torch.uint8) if isinstance(run, bytes) else run for run in runs)
    return [chunk for tensor in tensors for chunk in tensor.split(_CHUNK)]


def _exchange(
    control: ControlGroup, chunks: list[Tensor], senders: list[int], receivers: list[int], disk: "_Disk"
) -> None:
    """In each round a rank sends one chunk of its own and writes it, and writes one from each of its senders."""
    buffers = {rank: allocate((_CHUNK,), torch.uint8) for rank in senders}
    tag, crc = control.new_tag(), 0
    # Chunks of the full size go without saying, which keeps the message small however large the parts are.
    runs = control.share([(size, len(list(equal))) for size, equal in itertools.groupby(map(len, chunks))], list)
    sizes = {rank: [size for size, count in runs[rank] for _ in range(count)] for rank in senders}
    for round in range(max([len(chunks), *map(len, sizes.values())])):
        own = chunks[round] if round < len(chunks) else None
        if round == len(chunks) - 1:
            parts.CRC.pack_into(byte_view(chunks[round]), 0, crc)
        theirs = {rank: buffers[rank][: sizes[rank][round]] for rank in senders if round < len(sizes[rank])}
        posts = [(rank, control.group.recv, chunk) for rank, chunk in theirs.items()]
        posts += [(rank, control.group.send, own) for rank in receivers if own is not None]
        with delivering():  # a pair's first message waits for both, so all go in one order
            pending = [post([chunk], rank, tag) for rank, post, chunk in sorted(posts, key=lambda each: each[0])]
            if own is not None:
                crc = crc32(byte_view(own), crc)
                disk.attempt(functools.partial(disk.append, control.rank, own))
            for work in pending:
                work.wait(control.patience)
        for rank, chunk in theirs.items():
            disk.attempt(functools.partial(disk.append, rank, chunk))


class _Disk:
    """The files that one rank writes for a save, by whose part they are. After a `problem` it writes no more."""

    def __init__(self, io_timeout: timedelta) -> None:
        self._io_timeout, self._worker = io_timeout, Workers(1)
        self._outputs: dict[int, DiskOutput] = {}
        self.problem: str | None = None

    def attempt(self, task: Callable[[], None]) -> None:
        if self.problem is None:
            try:
                self._worker.result(self._worker.submit(task), self._io_timeout)
            except Exception as error:
                self.problem = explain(error)

    def create(self, paths: dict[int, str]) -> None:
        for rank, path in paths.items():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._outputs[rank] = DiskOutput(path, creates=True)

    def append(self, rank: int, chunk: Tensor) -> None:
        self._outputs[rank].write(byte_view(chunk))

    def finish(self) -> None:
        for output in self._outputs.values():
            output.finish()
        filesystem, folder = fs.resolve(os.path.dirname(output.path))
        fs.sync_folder(filesystem, folder)
        fs.sync_folder(filesystem, os.path.dirname(folder))

    def discard(self) -> None:
        """Frees the files' room at once, since other programs may need it."""

        def remove() -> None:
            for output in self._outputs.values():
                output.discard()
                os.remove(output.path)
            os.rmdir(os.path.dirname(output.path))  # works for the host's last rank to get here

        with contextlib.suppress(Exception):
            self._worker.result(self._worker.submit(remove), self._io_timeout)

    def close(self) -> None:
        self._worker.abandon(0)
