"""Streams a torch zip: the pickle first, then each tensor's bytes as they come.

`torch.save` wants every tensor whole, and `zipfile` computes CRCs at a fraction of a disk's speed.
"""

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from isal.isal_zlib import crc32
from torch import Tensor

from lightning_tp_ckpt._formats import zip_index as z
from lightning_tp_ckpt._formats.files import Location
from lightning_tp_ckpt._formats.outputs import open_output
from lightning_tp_ckpt._formats.writer import WriteItem, Writer
from lightning_tp_ckpt._sharding.boxes import row_major

_ZIP64_VERSION = 45
_EPOCH_DATE = 0x21  # 1980-01-01, so that equal contents give equal files


class _Storage:
    def __init__(self, item: WriteItem, typed: bool) -> None:
        self.item, self.typed = item, typed


def frame(tree: Any, item_for: Callable[[Tensor], WriteItem]) -> tuple[bytes, list[WriteItem]]:
    """Pickles a checkpoint as `torch.save` would, and lists the items whose bytes must follow."""
    buffer = io.BytesIO()
    pickler = _Framer(buffer, item_for)
    pickler.dump(tree)
    return buffer.getvalue(), list(pickler.numbers)


class _Framer(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, item_for: Callable[[Tensor], WriteItem]) -> None:
        super().__init__(buffer, protocol=2)  # the one that weights_only=True reads
        self.numbers: dict[WriteItem, int] = {}
        self._item_for = item_for

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor) and obj.layout == torch.strided and not obj.is_quantized and not obj.is_nested:
            if type(obj) is torch.nn.Parameter:
                return NotImplemented  # it reduces to its data, which comes back here
            obj = self._item_for(obj)
        if not isinstance(obj, WriteItem):
            return NotImplemented
        typed = obj.dtype in torch.storage._dtype_to_storage_type_map()
        arguments: Any = (_Storage(obj, typed), 0, obj.shape, row_major(obj.shape), False, OrderedDict())
        if typed:
            return torch._utils._rebuild_tensor_v2, arguments
        return torch._utils._rebuild_tensor_v3, (*arguments, obj.dtype)

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, _Storage):
            item, dtype = obj.item, obj.item.dtype if obj.typed else None
        elif isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            dtype = obj.dtype if isinstance(obj, torch.TypedStorage) else None
            raw = obj._untyped_storage if isinstance(obj, torch.TypedStorage) else obj
            item = self._item_for(torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw))
        else:
            return None
        key = str(self.numbers.setdefault(item, len(self.numbers)))
        if dtype is None:
            return "storage", torch.UntypedStorage, key, "cpu", item.nbytes
        kind = getattr(torch, torch.storage._dtype_to_storage_type_map()[dtype])
        return "storage", kind, key, "cpu", item.nbytes // dtype.itemsize


class TorchWriter(Writer):
    def __init__(self, location: Location, pickled: bytes, items: Sequence[WriteItem]) -> None:
        super().__init__([item.nbytes for item in items])
        self._location, self._pickled = location, pickled
        self._directory: list[bytes] = []

    def start(self) -> None:
        self._outputs.append(open_output(self._location, sum(self._sizes)))
        # No `.format_version`: with it, torch computes offsets by its own writer's rules instead of reading them.
        for name, data in (("data.pkl", self._pickled), ("byteorder", b"little"), ("version", b"3\n")):
            self._open_member(name, len(data))
            self._data(memoryview(data))
            self._close_tensor()

    def _open_tensor(self, number: int) -> None:
        self._open_member(f"data/{number}", self._sizes[number])

    def _open_member(self, name: str, size: int) -> None:
        output = self._outputs[0]
        self._name, self._size, self._header, self._crc = f"archive/{name}".encode(), size, output.written, 0
        self._wide = max(size, self._header) >= z.OVERFLOW
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if self._wide else b""
        padding = -(self._header + z.LOCAL.size + len(self._name) + len(extra) + 4) % z.ALIGNMENT
        extra = z.PADDING_FIELD + struct.pack("<H", padding) + b"Z" * padding + extra
        fields = (_ZIP64_VERSION, z.HAS_DESCRIPTOR, 0, 0, _EPOCH_DATE, 0, 0, 0, len(self._name), len(extra))
        output.write(z.LOCAL.pack(z.LOCAL_MAGIC, *fields) + self._name + extra)

    def _data(self, data: memoryview) -> None:
        self._crc = crc32(data, self._crc)
        super()._data(data)

    def _close_tensor(self) -> None:
        size, header, extra = self._size, self._header, b""
        self._outputs[0].write(struct.pack("<4sI2Q" if self._wide else "<4s3I", b"PK\x07\x08", self._crc, size, size))
        if self._wide:
            extra = struct.pack("<2H3Q", 1, 24, size, size, header)
            size = header = z.OVERFLOW
        kind = (_ZIP64_VERSION, _ZIP64_VERSION, z.HAS_DESCRIPTOR, 0, 0, _EPOCH_DATE)
        sizes = (self._crc, size, size, len(self._name), len(extra), 0, 0, 0, 0, header)
        self._directory.append(z.CENTRAL.pack(z.CENTRAL_MAGIC, *kind, *sizes) + self._name + extra)

    def _end(self) -> None:
        output, directory = self._outputs[0], b"".join(self._directory)
        start, size, count = output.written, len(directory), len(self._directory)
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        short = (min(count, 0xFFFF), min(count, 0xFFFF), min(size, z.OVERFLOW), min(start, z.OVERFLOW))
        output.write(
            directory
            + z.END64.pack(z.END64_MAGIC, z.END64.size - 12, *versions, 0, 0, count, count, size, start)
            + z.LOCATOR64.pack(z.LOCATOR64_MAGIC, 0, start + size, 1)
            + z.END.pack(z.END_MAGIC, 0, 0, *short, 0)
        )
