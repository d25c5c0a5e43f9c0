"""Finds the members of a zip file without reading them.

`zipfile` tells where a member's header is but not where its data is, and builds its whole table before any limit
can be applied.
"""

import struct
import zlib
from typing import NamedTuple

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._deferred.sources import MAX_HEADER_BYTES, MAX_TENSORS
from lightning_tp_ckpt._formats.files import File

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR64 = struct.Struct("<4sIQI")
LOCAL_MAGIC, CENTRAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
END64_MAGIC, LOCATOR64_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
OVERFLOW = 0xFFFFFFFF
HAS_DESCRIPTOR = 0x08
ALIGNMENT = 64
PADDING_FIELD = b"FB"

_ENCRYPTED = 0x01
_STORED, _DEFLATED = 0, 8
_INFLATE_STEP = 2**20


class Member(NamedTuple):
    header: int
    name_length: int
    size: int
    packed_size: int
    crc: int
    flags: int
    method: int

    @property
    def deflated_size(self) -> int | None:
        return self.packed_size if self.method == _DEFLATED else None


def _damaged(what: str) -> CheckpointError:
    return CheckpointError(f"the file is truncated or damaged: {what}\nCopy or download it again.")


class ZipIndex:
    def __init__(self, file: File) -> None:
        self._file = file
        try:
            self._directory, size, count = self._find_directory()
            if count > MAX_TENSORS or size > MAX_HEADER_BYTES:
                raise CheckpointError(
                    f"its zip directory has {count} entries in {size} bytes, "
                    f"over the limit of {MAX_TENSORS} entries or {MAX_HEADER_BYTES} bytes"
                )
            self.members = _parse_directory(file.read(self._directory, size), count)
        except struct.error as error:
            raise _damaged("its zip directory is cut short") from error
        self._starts = self._aligned_starts()

    def start(self, name: str) -> int:
        """The offset of the member's data."""
        member = self.members[name]
        if member.flags & _ENCRYPTED or member.method not in (_STORED, _DEFLATED):
            raise CheckpointError(f"{name} is encrypted, or compressed by a method other than deflate")
        if member.method == _STORED and member.size != member.packed_size:
            raise _damaged(f"two sizes are given for {name}")
        if member.header not in self._starts:
            self._starts[member.header] = self._read_header(member)[0]
        if self._starts[member.header] + member.packed_size > self._directory:
            raise _damaged(f"{name} runs past its end")
        return self._starts[member.header]

    def read(self, name: str, most: int) -> bytearray:
        member, start = self.members[name], self.start(name)
        if member.size > most:
            raise CheckpointError(f"{name} takes {member.size} bytes, over the limit of {most}")
        if member.deflated_size is None:
            return self._file.read(start, member.size)
        data = bytearray(member.size)
        Inflater(self._file, start, member.packed_size, name).read_into(0, memoryview(data))
        return data

    def _find_directory(self) -> tuple[int, int, int]:
        for reach in (256, END.size + 0xFFFF + LOCATOR64.size):  # an archive comment is rare
            tail = self._file.read(max(0, self._file.size - reach), min(reach, self._file.size))
            at = tail.rfind(END_MAGIC, 0, max(0, len(tail) - END.size + len(END_MAGIC)))
            if at >= LOCATOR64.size:
                break
        else:
            raise _damaged("the zip directory at its end is missing")
        count, size, start = END.unpack_from(tail, at)[4:7]
        magic, _, where, _ = LOCATOR64.unpack_from(tail, at - LOCATOR64.size)
        if magic == LOCATOR64_MAGIC:
            magic, *_, count, size, start = END64.unpack(self._file.read(where, END64.size))
            if magic != END64_MAGIC:
                raise _damaged("its zip64 record is missing")
        return start, size, count

    def _read_header(self, member: Member) -> tuple[int, bool]:
        """Where the data starts, and whether the header is padded in torch's way."""
        header = self._file.read(member.header, LOCAL.size + member.name_length + len(PADDING_FIELD))
        magic, *_, name_length, extra_length = LOCAL.unpack_from(header)
        if magic != LOCAL_MAGIC or name_length != member.name_length:
            raise _damaged(f"there is no zip header at offset {member.header}")
        return member.header + LOCAL.size + name_length + extra_length, header.endswith(PADDING_FIELD)

    def _aligned_starts(self) -> dict[int, int]:
        """All data offsets at once, where the file is laid out exactly as torch writes it.

        Reading each header would cost a request per tensor. In torch's layout the data is aligned and is followed
        by a descriptor of 16 or 24 bytes and then the next header, which fixes its offset. One member that does
        not conform (in a re-zipped file, say) and the headers are read after all.
        """
        members = sorted(self.members.values())
        starts = {}
        for member, end in zip(members, [*(m.header for m in members[1:]), self._directory], strict=False):
            start = (end - member.packed_size) // ALIGNMENT * ALIGNMENT
            descriptor = (16, 24) if member.flags & HAS_DESCRIPTOR else (0,)
            padding = start - member.header - LOCAL.size - member.name_length
            if end - member.packed_size - start not in descriptor or not 0 < padding < 2 * ALIGNMENT:
                return {}
            starts[member.header] = start
        return starts if members and self._read_header(members[0]) == (starts[members[0].header], True) else {}


def _parse_directory(data: bytearray, count: int) -> dict[str, Member]:
    members: dict[str, Member] = {}
    at = 0
    while at < len(data) and len(members) <= MAX_TENSORS:
        fields = CENTRAL.unpack_from(data, at)
        magic, _, _, flags, method, _, _, crc, packed_size, size, name_length, extra_length, comment = fields[:13]
        if magic != CENTRAL_MAGIC:
            raise _damaged("its zip directory is garbled")
        at += CENTRAL.size + name_length
        name, header = data[at - name_length : at].decode(errors="replace"), fields[-1]
        if OVERFLOW in (size, packed_size, header):
            size, packed_size, header = _widen(data[at : at + extra_length], [size, packed_size, header])
        at += extra_length + comment
        members[name] = Member(header, name_length, size, packed_size, crc, flags, method)
    if len(members) % 0x10000 != count % 0x10000:
        raise _damaged(f"its zip directory lists {len(members)} distinct members and promises {count}")
    return members


def _widen(extra: bytearray, values: list[int]) -> list[int]:
    """Replaces the fields that overflowed with those of the zip64 extra field."""
    at = 0
    while (field := struct.unpack_from("<2H", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(OVERFLOW)}Q", extra, at + 4))
    return [next(wide) if value == OVERFLOW else value for value in values]


class Inflater:
    """Reads a deflated member at any offset. Going forward is cheap; going back starts it over."""

    def __init__(self, file: File, start: int, size: int, name: str) -> None:
        self._file, self._start, self._size, self._name = file, start, size, name
        self._rewind()

    def _rewind(self) -> None:
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self._consumed = self._position = 0

    def read_into(self, offset: int, view: memoryview) -> None:
        if offset < self._position:
            self._rewind()
        while self._position < offset:
            self._next(offset - self._position)
        while view:
            data = self._next(len(view))
            view[: len(data)] = data
            view = view[len(data) :]

    def _next(self, most: int) -> bytes:
        packed: bytes | bytearray = self._stream.unconsumed_tail
        if not packed:
            packed = self._file.read(self._start + self._consumed, min(_INFLATE_STEP, self._size - self._consumed))
            self._consumed += len(packed)
        try:
            data = self._stream.decompress(packed, min(most, _INFLATE_STEP))
        except zlib.error as error:
            raise _damaged(f"{self._name} cannot be decompressed") from error
        if not data and (not packed or self._stream.eof):
            raise _damaged(f"{self._name} ends early")
        self._position += len(data)
        return data
