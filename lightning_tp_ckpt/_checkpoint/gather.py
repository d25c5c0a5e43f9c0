"""Brings a tree of sharded tensors to rank 0's memory, by a save whose writer keeps the bytes."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from lightning_tp_ckpt._base.memory import allocate, byte_view
from lightning_tp_ckpt._checkpoint.manifest import SaveManifest
from lightning_tp_ckpt._checkpoint.save_session import SaveSession
from lightning_tp_ckpt._formats.writer import WriteItem, Writer


def gather_tree(session: SaveSession, manifest: SaveManifest) -> dict[str, Any]:
    """A copy of the manifest's tree with whole host tensors on rank 0, and an empty dict on the other ranks."""
    session.plan(lambda: _MemoryWriter(manifest), manifest.tensors)
    session.write()
    return session.writer.tree if isinstance(session.writer, _MemoryWriter) else {}


class _MemoryWriter(Writer):
    def __init__(self, manifest: SaveManifest) -> None:
        wholes: dict[WriteItem, Tensor] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, obj: object) -> int | None:
                if isinstance(obj, Tensor) and obj.layout == torch.strided and not obj.is_quantized:
                    obj = manifest.item_for(obj)
                if not isinstance(obj, WriteItem):
                    return None
                if obj not in wholes:
                    wholes[obj] = allocate(obj.shape, obj.dtype)
                return id(wholes[obj])

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Tensor:
                return by_id[number]

        Pickler(buffer := io.BytesIO()).dump(manifest.tree)
        by_id = {id(whole): whole for whole in wholes.values()}
        self.tree: dict[str, Any] = Unpickler(io.BytesIO(buffer.getvalue())).load()
        self._wholes = list(wholes.values())
        super().__init__(list(wholes))

    def start(self) -> None:
        pass

    def _open_tensor(self, number: int) -> None:
        self._rest = byte_view(self._wholes[number])

    def _data(self, data: memoryview) -> None:
        self._rest[: len(data)] = data
        self._rest = self._rest[len(data) :]
