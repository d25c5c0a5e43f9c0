"""`iter_weights`: an export that goes to the caller, one whole tensor at a time, instead of into a file."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import allocate, describe_kind, is_plain
from lightning_tp_ckpt._base.names import as_prefix, parameter_names
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint.adapters import Export
from lightning_tp_ckpt._checkpoint.arguments import unwrap
from lightning_tp_ckpt._checkpoint.keys import order
from lightning_tp_ckpt._checkpoint.keys.model_keys import memory_key
from lightning_tp_ckpt._checkpoint.save import computed, stages
from lightning_tp_ckpt._checkpoint.save.export import check_export_options, exports_for, weights_to_write
from lightning_tp_ckpt._checkpoint.save.manifest import plain_state_dict
from lightning_tp_ckpt._checkpoint.save.session import SaveSession
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._comm.transport.box_gather import BoxGather
from lightning_tp_ckpt._comm.transport.staging import wire_device
from lightning_tp_ckpt._formats.writer import WriteItem
from lightning_tp_ckpt._parallel.whole.meeting import cancel, meet
from lightning_tp_ckpt._sharding.boxes import Box
from lightning_tp_ckpt._sharding.layout import local, locate, settled

_BLOCK_ELEMENTS = 4 * 2**20

_passes = itertools.count()


def iter_weights(
    model: nn.Module, *, prefix: str = "", dtype: torch.dtype | None = None, merge_adapters: bool = False
) -> "WeightStream":
    """Returns an iterable of `(name, whole tensor)`, for an inference engine. All ranks call it and iterate alike.

    Names and layout are those of a Hugging Face export with the same arguments, so a tied weight comes once. Each
    tensor is new memory on the model's device, and the next is already on its way. The result's `metadata` lists
    `(name, dtype, shape)` in the same order, and any rank may read it alone. Each pass gives the present weights.

    Raises:
        CheckpointError: on every rank, if the weights cannot be exported.
    """
    check_export_options(dtype, merge_adapters)
    model, _ = unwrap(model, None, None)
    (export,) = exports_for(Export(None, model, "safetensors", as_prefix(prefix), dtype, None, merge_adapters))
    return WeightStream(export)


class WeightStream:
    """What `iter_weights` returns. Rank 0 plans it as it plans an export, and every rank evaluates that plan."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._planned_for: object = None
        self._weights: dict[str, WriteItem] = {}
        self._senders: dict[Hashable, int | None] = {}
        self._look()

    @property
    def metadata(self) -> list[tuple[str, torch.dtype, torch.Size]]:
        return [(name, item.dtype, torch.Size(item.shape)) for name, item in self._weights.items()]

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        tensors, device = self._look()

        def gather(item: WriteItem, box: Box) -> BoxGather:
            return BoxGather(tensors.get(item.name), box, item.dtype, device, self._senders[item.name])

        def start(position: int) -> _Arrival:
            meet("the next tensor of iter_weights", world, f"weights {number} {position}")
            return _Arrival(items[position], gather, device)

        items, number = list(self._weights.values()), next(_passes)
        world = [dist.group.WORLD] if dist.is_initialized() and dist.group.WORLD else []
        ahead = [start(0)] if items else []  # lists, so that this frame holds no tensor that it has handed out
        for position, name in enumerate(self._weights, 1):
            try:
                handed = [ahead.pop().result()]
                ahead += [start(position)] if position < len(items) else []
                yield name, handed.pop()
            except BaseException:  # the caller has left its loop, or this rank has failed
                cancel(f"weights {number} {position + len(ahead)}")
                raise

    def _look(self) -> tuple[dict[Hashable, Tensor], torch.device]:
        """Returns this rank's tensors as they are now, by their items' names, and plans anew if they have changed."""
        export, session = self._export, SaveSession("the weights", Options())
        session.control.action, session.control.outcome = "stream", "the model is unchanged"
        with session.together() as control:
            items, tensors = _items(plain_state_dict(export.model, export.state_dict(control)))
            on_gpu, has_changed = control.share(
                (any(tensor.is_cuda for tensor in tensors.values()), items != self._planned_for),
                lambda ranks: tuple(map(any, zip(*ranks, strict=True))),
            )
            tensors = {name: settled(t) if isinstance(t, DTensor) else t for name, t in tensors.items()}
            if has_changed or export.merges:  # a merge's expressions hold values, such as DoRA's norms
                self._plan(control, items, list(tensors))
                self._planned_for = items
        devices = [wire_device(on_gpu, tensors.values()), *(tensor.device for tensor in tensors.values())]
        return tensors, next((device for device in devices if device.type != "cpu"), devices[0])

    def _plan(self, control: ControlGroup, items: dict[str, WriteItem], held: list[Hashable]) -> None:
        model = self._export.model
        kinds, kind_of, _ = control.distinct((items, held, list(parameter_names(model)), order.outline(model)))

        def plan() -> dict[str, WriteItem]:
            state = OrderedDict(items)
            if len(kinds) > 1:
                stages.join_weights(state, [kind[0] for kind in kinds], model, [kind[3] for kind in kinds])
            weights: Any = weights_to_write(self._export, state, _never, with_config=True).state
            first: dict[WriteItem, str] = {}
            return {name: item for name, item in weights.items() if first.setdefault(item, name) == name}

        self._weights = control.from_root(plan)
        # Replicas have equal parameters, so each serves itself. Their buffers may differ, and an export has rank 0's.
        everywhere = set.intersection(*(set(names).intersection(parameters) for _, names, parameters, _ in kinds))
        self._senders = dict.fromkeys(held if control.size == 1 else everywhere)
        for number, (_, names, _, _) in enumerate(kinds):
            self._senders = dict.fromkeys(names, kind_of.index(number)) | self._senders


def _never(tensor: Tensor) -> WriteItem:
    raise AssertionError("all tensors are items already")


def _items(state: dict[str, object]) -> tuple[dict[str, WriteItem], dict[Hashable, Tensor]]:
    """Returns an item for each tensor of a state dict, and those that this rank holds. Tied ones share an item."""
    items: dict[str, WriteItem] = {}
    tensors: dict[Hashable, Tensor] = {}
    first: dict[Hashable, str] = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or key.endswith("_extra_state"):
            continue
        if not is_plain(local(tensor)):
            raise CheckpointError(f"{key} is a {describe_kind(local(tensor))}, and only dense values can be streamed")
        name = first.setdefault((memory_key(tensor), tensor.shape), key)
        items[key] = WriteItem(name, tuple(tensor.shape), tensor.dtype)
        if locate(tensor) is not None:
            tensors[name] = tensor
    return items, tensors


class _Arrival:
    """One tensor on its way. If it is an expression, only the boxes that it needs travel: one expert, not the stack."""

    def __init__(self, item: WriteItem, gather: Callable[[WriteItem, Box], BoxGather], device: torch.device) -> None:
        self._item, self._device = (item := computed.simplified(item)), device
        whole, self._blocks = Box.whole(item.shape), None
        self._boxes = {item: whole}
        if isinstance(item.name, computed.Computed):
            self._blocks = {box: computed.block(item.name, box) for box in whole.split(_BLOCK_ELEMENTS) if box.numel}
            self._boxes = _bounds(fetch for block in self._blocks.values() for fetch in block.fetches)
        self._gathers = {needed: gather(needed, box) for needed, box in self._boxes.items()}

    def result(self) -> Tensor:
        inputs = {needed: gather.result() for needed, gather in self._gathers.items()}
        if self._blocks is None:
            return inputs[self._item]
        values = allocate(self._item.shape, self._item.dtype, self._device)
        for box, block in self._blocks.items():
            fetched = [part.rebased(self._boxes[needed].start).of(inputs[needed]) for needed, part in block.fetches]
            block.fill(fetched, box.of(values))
        return values


def _bounds(fetches: Iterable[computed.Fetch]) -> dict[WriteItem, Box]:
    """Returns for each item the smallest box around all that is fetched of it."""
    bounds: dict[WriteItem, Box] = {}
    for item, box in fetches:
        other = bounds.get(item, box)
        start = tuple(map(min, box.start, other.start))
        size = tuple(max(a + m, b + n) - s for a, m, b, n, s in zip(*box, *other, start, strict=True))
        bounds[item] = Box(start, size)
    return bounds
