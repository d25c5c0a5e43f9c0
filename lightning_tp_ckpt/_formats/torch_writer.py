"""Streams a torch zip: the pickle first, then each tensor's bytes as they come.

`torch.save` wants every tensor whole, and `zipfile` computes CRCs at a fraction of a disk's speed.
"""

import struct
from collections.abc import Callable

from isal.isal_zlib import crc32

from lightning_tp_ckpt._formats.outputs import Output, open_output
from lightning_tp_ckpt._formats.torch_pickle import Pickled, pickle_checkpoint
from lightning_tp_ckpt._formats.writer import SaveRequest, Writer

_LOCAL, _LOCAL_MAGIC = struct.Struct("<4s5H3I2H"), b"PK\x03\x04"
_CENTRAL, _CENTRAL_MAGIC = struct.Struct("<4s6H3I5H2I"), b"PK\x01\x02"
_END, _END_MAGIC = struct.Struct("<4s4H2IH"), b"PK\x05\x06"
_END64, _END64_MAGIC = struct.Struct("<4sQ2H2I4Q"), b"PK\x06\x06"
_LOCATOR64, _LOCATOR64_MAGIC = struct.Struct("<4sIQI"), b"PK\x06\x07"
_OVERFLOW = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 extra field
_HAS_DESCRIPTOR = 0x08  # a member's CRC follows its data
_ALIGNMENT, _PADDING_FIELD = 64, b"FB"  # as torch aligns each member's data
_ZIP64_VERSION = 45
_EPOCH_DATE = 0x21  # 1980-01-01, so that equal contents give equal files


def torch_writer(request: SaveRequest) -> "TorchWriter":
    pickled = pickle_checkpoint(request.checkpoint, request.item_for)
    return TorchWriter(pickled, lambda size: open_output(request.location, size))


class TorchWriter(Writer):
    """`open_target` is told about how many bytes will be written. `crc` is that of the last tensor so far."""

    def __init__(self, pickled: Pickled, open_target: Callable[[int], Output]) -> None:
        super().__init__(pickled.items)
        self._pickled, self._open_target = pickled.data, open_target
        self._directory: list[bytes] = []
        self.crc = 0

    def start(self) -> None:
        self._outputs.append(self._open_target(len(self._pickled) + sum(self._sizes)))
        # No `.format_version`: with it, torch computes offsets by its own writer's rules instead of reading them.
        for name, data in (("data.pkl", self._pickled), ("byteorder", b"little"), ("version", b"3\n")):
            self._open_member(name, len(data))
            self._data(memoryview(data))
            self._close_tensor()

    def _open_tensor(self, number: int) -> None:
        self._open_member(f"data/{number}", self._sizes[number])

    def _open_member(self, name: str, size: int) -> None:
        output = self._outputs[0]
        self._name, self._size, self._header, self.crc = f"archive/{name}".encode(), size, output.written, 0
        self._wide = max(size, self._header) >= _OVERFLOW
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if self._wide else b""
        padding = -(self._header + _LOCAL.size + len(self._name) + len(extra) + 4) % _ALIGNMENT
        extra = _PADDING_FIELD + struct.pack("<H", padding) + b"Z" * padding + extra
        fields = (_ZIP64_VERSION, _HAS_DESCRIPTOR, 0, 0, _EPOCH_DATE, 0, 0, 0, len(self._name), len(extra))
        output.write(_LOCAL.pack(_LOCAL_MAGIC, *fields) + self._name + extra)

    def _data(self, data: memoryview) -> None:
        self.crc = crc32(data, self.crc)
        super()._data(data)

    def _close_tensor(self) -> None:
        size, header, extra = self._size, self._header, b""
        self._outputs[0].write(struct.pack("<4sI2Q" if self._wide else "<4s3I", b"PK\x07\x08", self.crc, size, size))
        if self._wide:
            extra = struct.pack("<2H3Q", 1, 24, size, size, header)
            size = header = _OVERFLOW
        kind = (_ZIP64_VERSION, _ZIP64_VERSION, _HAS_DESCRIPTOR, 0, 0, _EPOCH_DATE)
        sizes = (self.crc, size, size, len(self._name), len(extra), 0, 0, 0, 0, header)
        self._directory.append(_CENTRAL.pack(_CENTRAL_MAGIC, *kind, *sizes) + self._name + extra)

    def _end(self) -> None:
        output, directory = self._outputs[0], b"".join(self._directory)
        start, size, count = output.written, len(directory), len(self._directory)
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        short = (min(count, 0xFFFF), min(count, 0xFFFF), min(size, _OVERFLOW), min(start, _OVERFLOW))
        output.write(
            directory
            + _END64.pack(_END64_MAGIC, _END64.size - 12, *versions, 0, 0, count, count, size, start)
            + _LOCATOR64.pack(_LOCATOR64_MAGIC, 0, start + size, 1)
            + _END.pack(_END_MAGIC, 0, 0, *short, 0)
        )
