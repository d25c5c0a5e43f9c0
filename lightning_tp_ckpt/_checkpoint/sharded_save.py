"""Writes Lightning's sharded folder, in which every rank writes its own slices."""

import posixpath
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItemType
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import tensors_in
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.manifest import SaveManifest, by_name
from lightning_tp_ckpt._checkpoint.save import torch_session
from lightning_tp_ckpt._comm.control import ControlGroup
from lightning_tp_ckpt._formats import outputs
from lightning_tp_ckpt._formats.files import Location, is_local, resolve
from lightning_tp_ckpt._formats.sharded_folder import REST
from lightning_tp_ckpt._formats.writer import WriteItem
from lightning_tp_ckpt._sharding.boxes import Box
from lightning_tp_ckpt._sharding.layout import local, locate, pieces


class _Planner(dcp.DefaultSavePlanner):
    """Takes each slice's place from our layouts. torch's own answer is wrong for fused and some uneven shards."""

    def __init__(self, tensors: dict[Hashable, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._data: dict[MetadataIndex, Tensor] = {}

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, value in self.state_dict.items():
            if not isinstance(value, WriteItem):
                items += [dcp.WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)] * self.is_coordinator
            elif value.name in self._tensors and (place := locate(self._tensors[value.name])) is not None:
                share = local(self._tensors[value.name])
                for box, start in pieces(*place) if value.nbytes else [(Box.whole(value.shape), ())]:
                    index = MetadataIndex(name, box.start)
                    self._data[index] = Box(start, box.size).of(share) if value.nbytes else share.new_empty(value.shape)
                    chunk = ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.size))
                    data = TensorWriteData(chunk, TensorProperties(dtype=value.dtype), torch.Size(value.shape))
                    items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items, planner_data=self.mappings)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._data[index].contiguous() if index in self._data else self.state_dict[index.fqn]


def save_sharded(control: ControlGroup, location: Location, manifest: SaveManifest, options: Options) -> int:
    """Fills a temporary folder, and puts it in the target's place once it is complete."""
    tree = manifest.tree

    def begin() -> tuple[str, dict[str, Any]]:
        ours = tree[metadata.KEY]
        states = tree.pop("optimizer_states", None) or ours.pop("optimizer_states_by_name", [])
        named = map(by_name, states, ours["optimizer_param_names"])
        state = {"state_dict": tree.pop("state_dict"), **{f"optimizer_{i}": s for i, s in enumerate(named)}}
        state = _with_items(state, manifest)
        filesystem, path = outputs.resolve_target(location)
        temporary = outputs.make_room(filesystem, path)
        filesystem.makedirs(temporary)
        filesystem.pipe_file(posixpath.join(temporary, REST), b"")
        return temporary if is_local(filesystem) else filesystem.unstrip_protocol(temporary), state

    def commit() -> int:
        size = filesystem.du(temporary)
        outputs.replace(filesystem, temporary, outputs.resolve_target(location)[1])
        return size

    folder, state = control.from_root(begin)
    filesystem, temporary = resolve(folder)
    try:
        if not filesystem.exists(posixpath.join(temporary, REST)):
            raise CheckpointError(
                "a sharded folder needs storage that all ranks share\nUse save_distributed_checkpoint=False."
            )
        control.agree()
        writer = dcp.FileSystemWriter(folder) if is_local(filesystem) else FsspecWriter(folder, sync_files=False)
        try:
            planner = _Planner(manifest.tensors)
            dcp.save(
                state, storage_writer=writer, planner=planner, process_group=control.group, no_dist=control.size == 1
            )
        except dcp.CheckpointException as error:  # not an Exception
            raise CheckpointError(explain(next(iter(error.failures.values()))[0])) from error
        torch_session(control, f"{folder}/{REST}", manifest, options).write()
        return control.from_root(commit)
    except BaseException:
        if control.rank == 0:
            outputs.remove(filesystem, temporary)
        raise


def _with_items(node: Any, manifest: SaveManifest) -> Any:
    """Slots for the tensors that torch's flat layout can name. Any others are stored inside their object."""
    if isinstance(node, dict) and node:
        return {key: _with_items(value, manifest) for key, value in node.items()}
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        return [_with_items(item, manifest) for item in node]
    if isinstance(node, Tensor) and node.layout == torch.strided:
        return manifest.item_for(node)
    nested = [tensor for _, tensor in tensors_in(node) if isinstance(tensor, DTensor)]
    if nested or (isinstance(node, list | tuple) and any(isinstance(item, WriteItem) for item in node)):
        raise CheckpointError("a sharded folder cannot hold shards in a list\nUse save_distributed_checkpoint=False.")
    return node
