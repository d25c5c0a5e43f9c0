"""Writes the files of Lightning's sharded folder: each rank's shards, then `meta.pt` and the index."""

import itertools
from collections.abc import Sequence

from fsspec import AbstractFileSystem
from isal.isal_zlib import crc32
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._deferred.sources import MAX_PICKLE_BYTES
from lightning_tp_ckpt._formats.dcp.metadata import FolderIndex, ShardPlace, dump
from lightning_tp_ckpt._formats.torch.pickling import Pickled
from lightning_tp_ckpt._formats.torch.writing import zip_of
from lightning_tp_ckpt._formats.writer import Writer
from lightning_tp_ckpt._sharding.boxes import Box
from lightning_tp_ckpt._storage import commit
from lightning_tp_ckpt._storage import filesystems as fs
from lightning_tp_ckpt._storage.files import Location, label
from lightning_tp_ckpt._storage.targets import open_member, resolve_target

_STEP = 8 * 2**20


def _shard_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


class ShardedFolderWriter(Writer):
    """Does rank 0's part: makes the temporary folder, streams `meta.pt` into it, and adds `index` at the end.

    After `start`, the ranks write their shards into the folder, and their places are added to `index`.
    """

    def __init__(self, location: Location, rest: Pickled, index: FolderIndex) -> None:
        layout, records = zip_of(rest)
        super().__init__([layout], records)
        self._location, self.index = location, index

    def start(self) -> None:
        self._filesystem, self._target = filesystem, target = resolve_target(self._location)
        self._folder = folder = commit.make_room(filesystem, target)
        self._temporary = filesystem, folder
        self.place = label(self._location), folder
        """What other ranks find the folder by: a location on its file system, and its path there."""
        fs.make_folder(filesystem, folder)
        filesystem.pipe_file(f"{folder}/{commit.MARK}", b"1")  # the other ranks look for it
        self.outputs.append(open_member(filesystem, f"{folder}/{commit.REST}", self.layouts[0].size))

    def finish(self) -> None:
        if len(data := dump(self.index)) > MAX_PICKLE_BYTES:
            raise CheckpointError(
                f"its {commit.METADATA} would be over the limit of {MAX_PICKLE_BYTES} bytes that a load accepts\n"
                "Use save_distributed_checkpoint=False."
            )
        self.outputs[0].commit()
        fs.remove(self._filesystem, f"{self._folder}/{commit.MARK}")
        with open_member(self._filesystem, f"{self._folder}/{commit.METADATA}", len(data)).completing() as output:
            output.write(data)
        fs.sync_folder(self._filesystem, self._folder)
        self.bytes_written += len(data) + sum(p.length for e in self.index.entries.values() for p in e.places.values())

    def commit(self) -> None:
        commit.replace(self._filesystem, self._folder, self._target)


def shared_storage(location: str, folder: str) -> AbstractFileSystem:
    """Returns the file system of `location`, having checked that this rank sees the folder that rank 0 has made."""
    filesystem, _ = fs.resolve(location)
    if fs.file_type(filesystem, f"{folder}/{commit.MARK}") is None:
        raise CheckpointError(
            "a sharded folder needs storage that all ranks share\nUse save_distributed_checkpoint=False."
        )
    return filesystem


def write_shards(
    filesystem: AbstractFileSystem, folder: str, rank: int, pickles: Sequence[Pickled], tensors: Sequence[Tensor]
) -> list[ShardPlace]:
    """Writes one rank's file: a small torch file for each pickle. `tensors` has the items of all of them, in order."""
    size = sum(len(pickled.data) for pickled in pickles) + sum(tensor.nbytes for tensor in tensors)
    places, rest = [], iter(tensors)
    with open_member(filesystem, f"{folder}/{_shard_file(rank)}", size).completing() as output:
        for pickled in pickles:
            (layout, records), offset = zip_of(pickled), output.written
            crcs: dict[int, int] = {}
            for number, tensor in enumerate([*records.values(), *itertools.islice(rest, len(pickled.items))]):
                output.write(layout.framing(number, crcs))
                crc = 0
                for box in Box.whole(tensor.shape).split(_STEP // tensor.itemsize) if tensor.numel() else ():
                    output.write(data := byte_view(box.of(tensor).cpu().contiguous()))
                    crc = crc32(data, crc)
                crcs[number] = crc
            output.write(layout.framing(len(crcs), crcs))
            places.append(ShardPlace(_shard_file(rank), offset, layout.size, crc))
    return places
