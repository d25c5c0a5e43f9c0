"""Where a save's bytes go: a stream, a file on a disk, or an upload to S3."""

import contextlib
import fcntl
import io
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Self

from fsspec import AbstractFileSystem

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.threads import note_progress

MIB = 2**20

_MOST_VIEWS = 1000  # pwritev takes 1,024
_WRITE_BYTES = MIB  # Linux caches a longer write in huge pages, which a virtual machine may be slow to find
_SAMPLE_BYTES = 256
_PART, _LEAST_PART, _MOST_PARTS = 8 * MIB, 5 * MIB, 9900  # S3 takes 10,000, and a size may be an estimate
_SLOWEST_PART = 32 * 2**10  # bytes a second


class Output:
    """One file on its way to a target. Each of its bytes is written once, then it is finished, and then committed."""

    in_place = False
    """Whether the target changes with every write, as a caller's file object does."""

    stripe_bytes: int | None = None
    """Processes that write it together must share it in multiples of this. With `None` one thread writes, in order."""

    only_appends = False
    """Whether it is impossible to leave a gap and fill it later."""

    distant = False
    """Whether a write mostly waits for a server, and is final only once all of its stripe is there."""

    def __init__(self) -> None:
        self.written = 0
        self.on_commit: Callable[[], None] = lambda: None
        self.on_discard: Callable[[], None] = lambda: None
        self._lock = threading.Lock()

    def write(self, data: bytes | memoryview) -> None:
        """Appends, for a file that one thread writes in order."""
        self.write_at(self.written, [memoryview(data)])

    def write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        """Writes the views one after another."""
        note_progress()
        self._write_at(offset, views)
        with self._lock:
            self.written += sum(map(len, views))

    def _write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        """Does nothing here: this base class drops what it is given."""

    def finish(self) -> None:
        """Makes the bytes that this process wrote durable."""

    def receipt(self) -> Any:
        """Returns what rank 0 must `accept` before it commits, on a rank that has joined the output and finished."""

    def accept(self, receipt: Any) -> None:
        """Takes another rank's part of the file into account."""

    def commit(self) -> None:
        self.on_commit()

    def discard(self) -> None:
        """Ends an unfinished write, and has `on_discard` remove its file."""
        self.on_discard()

    @contextlib.contextmanager
    def completing(self) -> Iterator[Self]:
        """Surrounds all the writes of a single writer. Then it finishes and commits, or after an error discards."""
        try:
            yield self
            self.finish()
            self.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                self.discard()
            raise


class ObjectOutput(Output):
    """A caller's file object, which is written directly and stays open."""

    in_place = True

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._stream, self._at, self.only_appends = stream, 0, not _can_go_back(stream)

    def _write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        self._go_to(offset)
        for view in views:
            _write_all(self._stream, view)
            self._at += len(view)

    def _go_to(self, offset: int) -> None:
        if offset != self._at:
            assert not self.only_appends
            self._stream.seek(offset - self._at, os.SEEK_CUR)
            self._at = offset

    def finish(self) -> None:
        self._go_to(self.written)
        getattr(self._stream, "flush", lambda: None)()


def _can_go_back(stream: IO[bytes]) -> bool:
    """Tells whether it can seek back. Only Python's own classes are trusted: a gzip file calls itself seekable."""
    raw: object = stream.raw if type(stream) in (io.BufferedWriter, io.BufferedRandom) else stream  # type: ignore[attr-defined]
    if type(raw) is io.FileIO:
        return raw.seekable() and not fcntl.fcntl(raw, fcntl.F_GETFL) & os.O_APPEND
    return type(raw) is io.BytesIO


class StreamOutput(Output):
    """A file in any store that fsspec knows. It is opened at its first byte, since a store may buffer much of it."""

    only_appends = True

    def __init__(self, filesystem: AbstractFileSystem, path: str) -> None:
        super().__init__()
        self._filesystem, self._path = filesystem, path
        self._stream: IO[bytes] | None = None

    def _opened(self) -> IO[bytes]:
        if self._stream is None:
            self._stream = self._filesystem.open(self._path, "wb")
        return self._stream

    def _write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        assert offset == self.written
        for view in views:
            _write_all(self._opened(), view)

    def finish(self) -> None:
        self._opened().close()
        note_progress()

    def discard(self) -> None:
        if self._stream is not None:
            with contextlib.suppress(Exception):
                self._stream.close()
        self.on_discard()


def _write_all(stream: IO[bytes], view: memoryview) -> None:
    while view:
        note_progress()
        count = stream.write(bytes(view))  # an unknown object may keep what it is given, and our buffers are reused
        if count == 0:
            raise OSError("the file object takes no more bytes")
        view = view[len(view) if count is None else count :]  # a raw stream may take only a part


def _first_bytes(views: Iterable[memoryview], count: int) -> list[memoryview]:
    """Returns as much of the first `count` bytes as one call of `pwritev` takes."""
    found = []
    for view in itertools.islice(views, _MOST_VIEWS):
        found.append(view[:count])
        if (count := count - len(view)) <= 0:
            break
    return found


class DiskOutput(Output):
    """A file on a local or a shared file system. One rank `creates` it, and others may join.

    It is open only from its first byte to its last, since an export may have thousands of files.
    """

    stripe_bytes = MIB  # NFS and Lustre clients must not write to the same page

    def __init__(self, path: str, *, creates: bool) -> None:
        super().__init__()
        self.path = path
        self._file: IO[bytes] | None = None
        self._sample: tuple[int, bytes] | None = None
        self._is_missing = creates

    def create(self) -> None:
        """Makes the file now, for other ranks to find. Otherwise it is opened only once, as a mounted store needs."""
        if self._is_missing:
            self._is_missing = False
            open(self.path, "wb").close()

    def _write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        with self._lock:
            self._file = file = self._file or open(self.path, "wb" if self._is_missing else "r+b", buffering=0)  # noqa: SIM115
            self._is_missing = False
        at, rest = offset, [view for view in reversed(views) if view]
        if rest:
            self._sample = offset, bytes(rest[-1][:_SAMPLE_BYTES])
        while rest:
            count = os.pwritev(file.fileno(), _first_bytes(reversed(rest), _WRITE_BYTES - at % _WRITE_BYTES), at)
            note_progress()
            at += count
            while rest and count >= len(rest[-1]):
                count -= len(rest.pop())
            if count:
                rest[-1] = rest[-1][count:]
        if at - offset >= MIB and hasattr(os, "posix_fadvise"):
            # Starts the disk on these pages now, rather than leaving all of them to the final sync.
            os.posix_fadvise(file.fileno(), offset, at - offset, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        self.create()
        if self._file is not None:
            with self._file as file:
                os.fsync(file.fileno())
        note_progress()

    def receipt(self) -> tuple[int, bytes] | None:
        return self._sample

    def accept(self, receipt: tuple[int, bytes] | None) -> None:
        """Reads back another rank's sample. A mounted object store keeps only one writer's copy of a file."""
        if receipt is not None:
            with open(self.path, "rb", buffering=0) as file:
                if os.pread(file.fileno(), len(receipt[1]), receipt[0]) != receipt[1]:
                    raise CheckpointError(
                        'the file system did not keep what several ranks wrote to one file\nUse write_from="rank0".'
                    )
            note_progress()

    def discard(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
        self.on_discard()


class UploadOutput(Output):
    """A multipart upload to S3, which shows the object only when it is completed. `size` may be an estimate.

    A part is sent by the thread that writes its last byte. With the `upload_id` of another rank it joins that upload.
    """

    distant = True
    stripe_bytes: int

    def __init__(self, filesystem: AbstractFileSystem, path: str, size: int, upload_id: str | None = None) -> None:
        super().__init__()
        self._filesystem, self.path, self._creates = filesystem, path, upload_id is None
        usual = _PART if size > 64 * _PART else _LEAST_PART  # small parts let more ranks share a small file
        self.stripe_bytes = max(usual, -(-size // (_MOST_PARTS * MIB)) * MIB)
        self._patient = _with_read_timeout(filesystem, self.stripe_bytes // _SLOWEST_PART)
        bucket, key, _ = filesystem.split_path(path)
        self._upload = {"Bucket": bucket, "Key": key}
        self.upload_id = self._upload["UploadId"] = upload_id or self._call("create_multipart_upload")["UploadId"]
        self._open_parts: dict[int, bytearray] = {}
        self._filled: dict[int, int] = {}
        self._sent: list[dict[str, object]] = []

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        note_progress()
        client = self._patient if method in ("upload_part", "complete_multipart_upload") else self._filesystem
        return client.call_s3(method, **self._upload, **arguments)

    def require_upload(self) -> None:
        """Raises unless the server that this rank talks to has the upload."""
        self._call("list_parts", MaxParts=1)

    def _write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        for view in views:
            while view:
                number, at = divmod(offset, self.stripe_bytes)
                count = min(len(view), self.stripe_bytes - at)
                with self._lock:
                    if number not in self._open_parts:
                        self._open_parts[number], self._filled[number] = bytearray(self.stripe_bytes), 0
                    memoryview(self._open_parts[number])[at : at + count] = view[:count]
                    self._filled[number] += count
                    is_full = self._filled[number] == self.stripe_bytes
                if is_full:
                    self._send(number)
                offset, view = offset + count, view[count:]

    def _send(self, number: int) -> None:
        data = self._open_parts.pop(number)
        del data[self._filled.pop(number) :]
        answer = self._call("upload_part", PartNumber=number + 1, Body=data)
        checksum = "Checksum" + self._filesystem.s3_additional_kwargs.get("ChecksumAlgorithm", "SHA256")
        tags = {key: answer[key] for key in ("ETag", checksum) if key in answer}
        self._sent.append({"PartNumber": number + 1, **tags})
        note_progress()

    def finish(self) -> None:
        for number in list(self._open_parts):  # only the object's last part is short
            self._send(number)

    def receipt(self) -> list[dict[str, object]]:
        return self._sent

    def accept(self, receipt: list[dict[str, object]]) -> None:
        self._sent += receipt

    def commit(self) -> None:
        if not self._sent:  # an empty object still has a part
            self._open_parts[0], self._filled[0] = bytearray(), 0
            self._send(0)
        parts = sorted(self._sent, key=lambda part: part["PartNumber"])  # type: ignore[arg-type, return-value]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        self._filesystem.invalidate_cache()
        self.on_commit()

    def discard(self) -> None:
        self._open_parts.clear()
        if self._creates:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload")
        self.on_discard()


def _with_read_timeout(filesystem: AbstractFileSystem, seconds: int) -> AbstractFileSystem:
    """Returns a copy of the S3 file system that waits that long for an answer, unless the user has set a time.

    s3fs waits 15 s, and counts them while a part is still being sent. Parts that share a link can take far longer.
    """
    config = {"read_timeout": max(seconds, filesystem.read_timeout)} | filesystem.config_kwargs
    return type(filesystem)(*filesystem.storage_args, **filesystem.storage_options | {"config_kwargs": config})
