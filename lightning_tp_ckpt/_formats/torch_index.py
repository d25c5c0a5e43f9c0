"""Indexes what `torch.save` wrote, in the zip format or the legacy one, without reading tensor data."""

import io
import operator
import pickle
import re
import struct
import warnings
from collections.abc import Callable
from typing import Any

import torch
from isal.isal_zlib import crc32
from torch import Tensor, _weights_only_unpickler
from torch.distributed.tensor import DTensor
from torch.serialization import MAGIC_NUMBER, StorageType

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.trees import dotted, map_tensors, tensors_in
from lightning_tp_ckpt._deferred.sources import MAX_DIMS, MAX_PICKLE_BYTES, MAX_TENSORS, Blob, FileTensor
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, source_of
from lightning_tp_ckpt._formats import plain_pickle
from lightning_tp_ckpt._formats.files import File
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.zip_index import ZipIndex
from lightning_tp_ckpt._sharding.boxes import Shape, span

LEGACY_MAGIC = MAGIC_NUMBER.to_bytes(10, "little")

# Objects that look at a tensor's values as they are unpickled. A file with one of them is read whole.
_NEEDS_VALUES = re.compile(rb"_rebuild_sparse_tensor|_rebuild_nested_tensor|\nGenerator\n|\x04\0\0\0conj|\x03\0\0\0neg")


class _Storages:
    """Hands the unpickler a storage for each reference, empty unless `fill` is given, and remembers their keys."""

    def __init__(self, fill: Callable[[str, int], Tensor] | None = None) -> None:
        self.by_key: dict[str, torch.UntypedStorage] = {}
        self.sizes: dict[str, tuple[int, int]] = {}
        self._fill = fill

    def __call__(self, reference: Any) -> Any:
        kind, storage_type, key, _, count, *view = reference
        if kind not in ("storage", b"storage") or any(view):
            raise CheckpointError("the file comes from a version of torch before 0.4\nLoad and save it with torch.")
        dtype = torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype
        if dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4):
            raise CheckpointError("it holds quantized weights, which cannot be sharded\nUse the unquantized model.")
        if key not in self.by_key:
            _require_room(len(self.by_key))
            size = count * dtype.itemsize
            self.sizes[key] = size, dtype.itemsize
            empty = self._fill is None
            storage = torch.UntypedStorage(size, device="meta") if empty else self._fill(key, size).untyped_storage()  # type: ignore[misc]
            self.by_key[key] = storage
        return torch.storage.TypedStorage(wrap_storage=self.by_key[key], dtype=dtype, _internal=True)


def _unpickle(stream: Any, weights_only: bool, storages: _Storages | None = None) -> Any:
    class Unrestricted(pickle.Unpickler):  # defined here, since Lightning swaps the base to follow renamed modules
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and name.endswith("Storage") and name not in ("UntypedStorage", "TypedStorage"):
                return StorageType(name)
            return super().find_class(module, name)

    unpickler: Any = (_weights_only_unpickler.Unpickler if weights_only else Unrestricted)(stream, encoding="utf-8")
    if storages is not None:
        unpickler.persistent_load = storages
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return unpickler.load()
    except CheckpointError:
        raise
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = f"it refers to {found[1]}" if found else str(error).splitlines()[0]
            raise CheckpointError(
                f"its pickle is refused under weights_only=True ({what})\n"
                "Unpickling can run code. If you trust the file, pass weights_only=False, "
                "or allow the class with torch.serialization.add_safe_globals."
            ) from error
        raise CheckpointError(f"its pickle is damaged or cannot be rebuilt here ({explain(error)})") from error


class _Lazies:
    """Makes one lazy tensor for each view that the pickle describes."""

    def __init__(self, blob_for: Callable[[str, int], Blob], reader: Reader) -> None:
        self._blob_for, self._reader = blob_for, reader
        self._made: dict[FileTensor, DeferredTensor] = {}

    def view(self, key: str, size: int, dtype: torch.dtype, offset: int, shape: Shape, stride: Shape) -> DeferredTensor:
        numbers = (size, offset, *shape, *stride)
        if not len(shape) == len(stride) <= MAX_DIMS or set(map(type, numbers)) != {int} or min(numbers) < 0:
            raise CheckpointError("the file is damaged: a tensor has an impossible shape")
        stored = FileTensor(self._blob_for(key, size), offset * dtype.itemsize, tuple(shape), tuple(stride), dtype)
        if (reach := span(shape, stride)) and (offset + reach) * dtype.itemsize > size:
            raise CheckpointError(f"the file is damaged: a tensor of shape {stored.shape} does not fit its storage")
        if stored not in self._made:
            _require_room(len(self._made))
            self._made[stored] = DeferredTensor(stored, self._reader.fetch)
        return self._made[stored]

    def from_reference(self, reference: Any, offset: int, shape: Shape, stride: Shape) -> DeferredTensor:
        _, dtype, key, _, count = reference
        return self.view(key, operator.index(count) * dtype.itemsize, dtype, offset, shape, stride)

    def attach(self, tree: Any, storages: _Storages) -> Any:
        """Replaces the empty tensors that torch's unpickler made."""
        keys = {storage._cdata: key for key, storage in storages.by_key.items()}
        for path, tensor in tensors_in(tree):
            if isinstance(tensor, DTensor):
                raise CheckpointError(
                    f"{dotted(path)} is one rank's shard of a DTensor, not a whole tensor\n"
                    "Save with this package's save_checkpoint, which gathers the shards."
                )

        def lazy(tensor: Tensor) -> Tensor:
            if type(tensor) not in (Tensor, torch.nn.Parameter):
                raise CheckpointError(f"it holds a {type(tensor).__name__}; quantized and other subclasses are refused")
            if (key := keys.get(tensor.untyped_storage()._cdata)) is None:
                return tensor
            place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
            return self.view(key, storages.sizes[key][0], tensor.dtype, *place)

        return self.named(map_tensors(tree, lazy))

    def named(self, tree: Any) -> Any:
        for count, (path, tensor) in enumerate(tensors_in(tree)):
            _require_room(count)
            if (origin := source_of(tensor)) is not None:
                self._reader.name(origin, dotted(path))
        return tree


def _require_room(count: int) -> None:
    if count >= MAX_TENSORS:
        raise CheckpointError(f"it holds more than the limit of {MAX_TENSORS} tensors")


def _read_whole(data: Any, weights_only: bool, blob_for: Callable[[str, int], Blob], reader: Reader) -> Any:
    def fill(key: str, size: int) -> Tensor:
        return reader.fetch(FileTensor(blob_for(key, size), 0, (size,), (1,), torch.uint8))

    tree = _unpickle(io.BytesIO(data), weights_only, _Storages(fill))
    torch._utils._validate_loaded_sparse_tensors()
    return map_tensors(tree, lambda tensor: tensor.resolve_conj().resolve_neg())


def index_zip(file: File, reader: Reader, number: int, weights_only: bool, verify: bool, base: int = 0) -> Any:
    """`file` starts `base` bytes into the reader's file `number`."""
    archive = ZipIndex(file)
    pickles = [name for name in archive.members if name.split("/")[-1] == "data.pkl"]
    if len(pickles) != 1:
        raise CheckpointError("it is a zip file, but not one that holds a torch checkpoint\nUnpack it first.")
    root = pickles[0].removesuffix("data.pkl")
    if f"{root}constants.pkl" in archive.members:
        raise CheckpointError("it is a TorchScript program, not a checkpoint\nSave its state_dict() instead.")
    if f"{root}byteorder" in archive.members and archive.read(f"{root}byteorder", 16) == b"big":
        raise CheckpointError("it was saved on a big-endian machine\nLoad and save it once with torch.")
    data = bytes(archive.read(pickles[0], MAX_PICKLE_BYTES))
    has_crcs = any(member.crc for member in archive.members.values())
    if verify and has_crcs and crc32(data) != archive.members[pickles[0]].crc:
        raise CheckpointError("the data is corrupt: the CRC does not match for its index (data.pkl)")

    def blob_for(key: str, size: int) -> Blob:
        name = f"{root}data/{key}"
        member = archive.members.get(name)
        if member is None or member.size != size:
            raise CheckpointError(f"the file is damaged: its member {name} is missing or has the wrong size")
        return Blob(number, base + archive.start(name), size, member.crc if has_crcs else None, member.deflated_size)

    lazies = _Lazies(blob_for, reader)
    if plain_pickle.is_plain(data):
        return lazies.named(plain_pickle.load(data, lazies.from_reference))
    if _NEEDS_VALUES.search(data):
        return _read_whole(data, weights_only, blob_for, reader)
    storages = _Storages()
    return lazies.attach(_unpickle(io.BytesIO(data), weights_only, storages), storages)


class _Head(io.RawIOBase):
    """The start of a file as a stream, no longer than a pickle may be."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._file.size - self._at]
        if self._at + len(view) > MAX_PICKLE_BYTES:
            raise CheckpointError(f"its pickle is over the limit of {MAX_PICKLE_BYTES} bytes")
        self._file.read_into(self._at, [view])
        self._at += len(view)
        return len(view)


def index_legacy(file: File, reader: Reader, number: int, weights_only: bool) -> Any:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    stream, storages = io.BufferedReader(_Head(file), 2**16), _Storages()
    *_, system = (_unpickle(stream, weights_only) for _ in range(3))
    if not isinstance(system, dict) or not system.get("little_endian"):
        raise CheckpointError("its header is damaged, or it was saved on a big-endian machine")
    tree = _unpickle(stream, weights_only, storages)
    order = _unpickle(stream, weights_only)
    if not isinstance(order, list) or sorted(map(str, order)) != sorted(map(str, storages.sizes)):
        raise CheckpointError("the file is damaged: its list of storages does not match its tensors")
    blobs, at = {}, stream.tell()
    for key in order:
        size, width = storages.sizes[key]
        if at + 8 + size > file.size or struct.unpack("<q", file.read(at, 8))[0] * width != size:
            raise CheckpointError("the file is truncated or damaged: a storage is cut short")
        blobs[key] = Blob(number, at + 8, size)
        at += 8 + size
    return _Lazies(lambda key, _: blobs[key], reader).attach(tree, storages)
