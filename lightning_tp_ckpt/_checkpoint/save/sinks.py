"""Where a save goes: a file, or rank 0's memory. The sharded folder is in `sharded_folder.py`."""

import bisect
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_tp_ckpt._base.memory import allocate, byte_view
from lightning_tp_ckpt._checkpoint.save.manifest import SaveManifest
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.subclasses import is_cut, is_only_values, reduce_whole
from lightning_tp_ckpt._formats.torch.writing import torch_writer
from lightning_tp_ckpt._formats.writer import FileLayout, SaveRequest, WriteItem, Writer
from lightning_tp_ckpt._storage.files import Location
from lightning_tp_ckpt._storage.outputs import Output


class Sink:
    """Every rank makes one for a save. Its writer says which bytes go where, and the session brings them there."""

    can_stripe = False
    location: Location | None = None

    def make_writer(self, manifest: SaveManifest) -> Writer:
        """Runs on rank 0 alone. It may edit the manifest's tree, and must not change the target."""
        raise NotImplementedError

    def plan_own_part(self, control: ControlGroup, manifest: SaveManifest) -> list[Tensor]:
        """Runs on every rank once the writer is made. Returns the tensors that this rank stores without its help."""
        return []

    def write_own_part(self, control: ControlGroup, tensors: Sequence[Tensor]) -> None:
        """Runs on every rank once the writer has started, with those tensors or a snapshot of them."""


def torch_file(location: Location, manifest: SaveManifest) -> Writer:
    return torch_writer(SaveRequest(location, manifest.tree, manifest.item_for))


class FileSink(Sink):
    """A file or a folder of whole tensors. Other ranks than 0 use their `location` only to join a striped write."""

    can_stripe = True

    def __init__(
        self, location: Location | None, make_writer: Callable[[Any, SaveManifest], Writer] = torch_file
    ) -> None:
        self.location, self._make_writer = location, make_writer

    @override
    def make_writer(self, manifest: SaveManifest) -> Writer:
        return self._make_writer(self.location, manifest)


class MemorySink(Sink):
    """Rank 0's memory, where `tree` then gives a copy of the checkpoint with whole host tensors."""

    def __init__(self) -> None:
        self._pickle = io.BytesIO()
        self._items: dict[WriteItem, int] = {}
        self._wholes: list[Tensor] = []

    @override
    def make_writer(self, manifest: SaveManifest) -> Writer:
        items = self._items

        class Pickler(pickle.Pickler):
            def persistent_id(self, obj: object) -> int | None:
                if isinstance(obj, Tensor) and (is_only_values(obj) or is_cut(obj)):
                    obj = manifest.item_for(obj)
                return items.setdefault(obj, len(items)) if isinstance(obj, WriteItem) else None

            def reducer_override(self, obj: object) -> Any:
                return reduce_whole(obj) if isinstance(obj, Tensor) else NotImplemented

        Pickler(self._pickle).dump(manifest.tree)
        self._wholes = [allocate(item.shape, item.dtype) for item in items]
        layout = FileLayout(sorted(items, key=lambda item: -item.dtype.itemsize))
        return _MemoryWriter(layout, [self._wholes[items[item]] for item in layout.items])

    def tree(self) -> dict[str, Any]:
        """Rebuilds the checkpoint after the save, on rank 0. The other ranks get an empty dict."""
        wholes = self._wholes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Tensor:
                return wholes[number]

        return Unpickler(io.BytesIO(data)).load() if (data := self._pickle.getvalue()) else {}


class _MemoryWriter(Writer):
    def __init__(self, layout: FileLayout, tensors: list[Tensor]) -> None:
        super().__init__([layout])
        self._output = _MemoryOutput(layout.offsets, tensors)

    @override
    def start(self) -> None:
        self.outputs.append(self._output)


class _MemoryOutput(Output):
    """Tensors that count as lying at `offsets` in a file."""

    def __init__(self, offsets: list[int], tensors: list[Tensor]) -> None:
        super().__init__()
        self._offsets, self._tensors = offsets, tensors

    def _write_at(self, offset: int, views: Sequence[memoryview]) -> None:
        for view in views:
            number = bisect.bisect_right(self._offsets, offset) - 1
            start = offset - self._offsets[number]
            byte_view(self._tensors[number])[start : start + len(view)] = view
            offset += len(view)
