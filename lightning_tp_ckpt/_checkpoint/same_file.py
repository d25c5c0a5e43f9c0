"""Checks that several readers have opened the same checkpoint."""

import hashlib

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.trees import tensors_in
from lightning_tp_ckpt._deferred import sources
from lightning_tp_ckpt._deferred.tensor import source_of
from lightning_tp_ckpt._formats.reader import Reader

_SAMPLE_BYTES, _REMOTE_SAMPLES = 256, 32


def fingerprint(tree: object, reader: Reader) -> bytes:
    """The index with its CRCs; for tensors that have none, a sample of each."""
    found = [p for _, t in tensors_in(tree) if (source := source_of(t)) for p in sources.stored_parts(source)]
    digest = hashlib.sha256(repr(found).encode())
    blobs = [part.blob for part in found if part.blob.crc is None]
    if not all(file.local for file in reader.files):
        blobs = blobs[:: max(1, len(blobs) // _REMOTE_SAMPLES)]
    for blob in blobs:
        size = blob.deflated_size or blob.size
        digest.update(reader.files[blob.file].read(blob.start + size // 2, min(_SAMPLE_BYTES, size - size // 2)))
    return digest.digest()


def require_same(fingerprints: list[bytes | None]) -> None:
    if others := [rank for rank, value in enumerate(fingerprints) if value not in (None, fingerprints[0])]:
        raise CheckpointError(
            f"the readers do not see the same file: that of rank {format_list(others)} is different from rank 0's\n"
            'Copy it to every host again, or use read_from="rank0".'
        )
