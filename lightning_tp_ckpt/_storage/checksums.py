"""Checks the CRC of a zip member or a tensor that was read in pieces, in any order and perhaps by several ranks."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from isal.isal_zlib import crc32, crc32_combine

from lightning_tp_ckpt._deferred.sources import Blob

K = TypeVar("K")

_STEP = 8 * 2**20

CrcRange = tuple[int, int, int]
"""The start, the stop and the CRC of a run of bytes."""

Sums = dict[Blob, set[CrcRange]]
"""For each blob, the ranges that were read."""


class ReadChecksums:
    """Collects the CRCs of what is read. `read_blob(blob, start, view)` gives a check the bytes that nobody read."""

    def __init__(self, read_blob: Callable[[Blob, int, memoryview], None]) -> None:
        self._read_blob = read_blob
        self._sums: Sums = {}
        self._verified: set[Blob] = set()
        self._lock = threading.Lock()

    def note(self, read: Iterable[tuple[Blob, CrcRange]]) -> None:
        """Records ranges that were read. An intact blob that was read in one piece needs no more checking."""
        with self._lock:
            for blob, found in read:
                if found == (0, blob.size, blob.crc):
                    self._verified.add(blob)
                else:
                    self._sums.setdefault(blob, set()).add(found)

    def take(self) -> Sums:
        """Returns what has been noted since the last call, with neighbouring ranges joined."""
        with self._lock:
            sums, self._sums = self._sums, {}
        return {blob: joined(ranges) for blob, ranges in sums.items()}

    def damaged(self, readers: Iterable[Sums]) -> list[Blob]:
        """Lists the blobs whose CRC does not match the ranges that the readers saw."""
        return [blob for blob, ranges in merged(readers).items() if not self._intact(blob, ranges)]

    def _intact(self, blob: Blob, ranges: set[CrcRange]) -> bool:
        if blob in self._verified and (0, blob.size) not in {item[:2] for item in ranges}:
            return all(self._crc(blob, start, stop) == crc for start, stop, crc in ranges)
        total = at = 0
        for start, stop, crc in [*sorted(ranges), (blob.size, blob.size, 0)]:
            if start < at:  # read twice, perhaps from two copies of the file
                if self._crc(blob, start, stop) != crc:
                    return False
                continue
            if start > at:
                total = crc32_combine(total, self._crc(blob, at, start), start - at)
            if stop > start:
                total = crc32_combine(total, crc, stop - start) if start else crc
            at = stop
        if total == blob.crc:
            self._verified.add(blob)
        return total == blob.crc

    def _crc(self, blob: Blob, start: int, stop: int) -> int:
        buffer, crc = memoryview(bytearray(min(_STEP, stop - start))), 0
        for at in range(start, stop, _STEP):
            view = buffer[: stop - at]
            self._read_blob(blob, at, view)
            crc = crc32(view, crc)
        return crc


def merged(ranks: Iterable[Mapping[K, set[CrcRange]]]) -> dict[K, set[CrcRange]]:
    """Collects the ranges that all ranks have seen of each thing."""
    found: dict[K, set[CrcRange]] = {}
    for seen in ranks:
        for key, ranges in seen.items():
            found.setdefault(key, set()).update(ranges)
    return found


def joined(ranges: set[CrcRange]) -> set[CrcRange]:
    """Makes one range of each run of neighbours."""
    if len(ranges) == 1:
        return ranges
    found: list[CrcRange] = []
    for start, stop, crc in sorted(ranges):
        if found and found[-1][1] == start:
            first, _, before = found.pop()
            start, crc = first, crc32_combine(before, crc, stop - start)
        found.append((start, stop, crc))
    return set(found)
