"""Applies a recorded `load_state_dict` to the model: its shapes and ties now, and its values as items to read."""

import gc

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import allocate
from lightning_tp_ckpt._checkpoint.load.filling import ReadItem
from lightning_tp_ckpt._checkpoint.load.recording import Change, Recording, TensorTable
from lightning_tp_ckpt._deferred.sources import InMemoryTensor, LiveTensor, TensorSource, nbytes, uses_model
from lightning_tp_ckpt._deferred.tensor import DeferredScope, DeferredTensor, Extras, as_source, is_dense_tensor
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor, mark
from lightning_tp_ckpt._sharding import layout
from lightning_tp_ckpt._sharding.dtensors import allocate_sharded


def apply_recording(
    recording: Recording, model: nn.Module, scope: DeferredScope, device: torch.device, moves: bool, seed: int
) -> list[ReadItem]:
    """Puts the recorded tensors into the model, and returns what is to fill them.

    Meta tensors get memory on `device`, and first values where the load leaves them none. With `moves`, the rest of
    the model goes to `device` too.
    """
    recording.keep()
    finals: dict[int, tuple[Tensor | None, TensorSource | None]] = {}
    writes: dict[int, tuple[TensorTable, str, TensorSource]] = {}
    for change in recording.changes:
        if id(change.after) not in finals:
            finals[id(change.after)] = _settle(change, recording, device)
        change.table[change.name], source = finals[id(change.after)]
        if source is not None:
            writes.setdefault(id(change.after), (change.table, change.name, source))

    # Both steps may put new tensors into the modules.
    if any(tensor is not None and tensor.is_meta for tensor, _ in finals.values()):
        meta.materialize(model, device)
    if moves and any(tensor is not None and tensor.device != device for tensor, _ in finals.values()):
        model.to(device)
    now = {id(change.after): change.table[change.name] for change in recording.changes}
    for key, (_, _, leaf) in recording.stand_ins.items():
        if leaf is not None and leaf.tensor.is_meta and (new := now.get(key)) is not None and new.shape == leaf.shape:
            leaf.tensor = new

    items = [ReadItem(source, table[name]) for table, name, source in writes.values()]  # type: ignore[arg-type]
    meta.initialize(model, seed, (item.target for item in items if not uses_model(item.source)))
    if recording.customised:
        _settle_kept(recording, model, scope, now)
    return items


def _settle(change: Change, recording: Recording, device: torch.device) -> tuple[Tensor | None, TensorSource | None]:
    """Returns the tensor that belongs in the changed place, and what to fill it with, if anything."""
    _, _, before, after, original = change
    if after is None:
        return None, None
    if original is not None and nn.parameter.is_lazy(original):
        if nn.parameter.is_lazy(after):
            return original, None
        original.materialize(after.shape, device if original.data.is_meta else None)
        return original, InMemoryTensor(after)
    if original is not None and not isinstance(after, DeferredTensor):  # such as a subclass or a sparse buffer
        with torch.no_grad():  # not into a detached alias, since such a `copy_` may replace the inner tensors
            (original._local_tensor if isinstance(original, DTensor) else original).copy_(after)
        return original, None
    if original is None:  # the load code assigned a tensor of its own
        fits_sharding = isinstance(before, DTensor) and not isinstance(after, DTensor) and is_dense_tensor(after)
        if isinstance(after, DeferredTensor) or fits_sharding:
            return _allocated(after, before, device), as_source(after)
        return after, None
    source, leaf = as_source(after), recording.stand_ins[id(after)][2]
    if original.requires_grad != after.requires_grad and after.is_leaf:
        original.requires_grad = after.requires_grad
    if recording.customised:
        _attach(after, original)
    if (after.shape, after.dtype) == (original.shape, original.dtype):
        return original, None if isinstance(source, LiveTensor) and source.tensor is original else source
    new = _allocated(after, original, device)
    if original.is_meta or leaf is None or isinstance(original, DTensor) != isinstance(new, DTensor):
        return new, source
    if isinstance(original, DTensor) and isinstance(new, DTensor):  # an optimizer may hold this very object
        leaf.tensor = layout.wrap_like(layout.local(original), original)
        layout.rebind(original, new)
    else:
        leaf.tensor, original.data = original.data, new.data
    return original, source


def _allocated(value: Tensor, replaced: Tensor | None, device: torch.device) -> Tensor:
    """Returns memory for `value`, sharded as the tensor that it replaces."""
    if isinstance(replaced, DTensor) and replaced.ndim == value.ndim:
        new: Tensor = allocate_sharded(value.shape, value.dtype, replaced.device_mesh, replaced.placements)
        if isinstance(replaced, WholeTensor):
            mark(new, replaced.whole_name)
    else:
        place = value.device if replaced is None else device if replaced.is_meta else replaced.device
        new = torch.empty(value.shape, dtype=value.dtype, device=place)
    return _attach(value, nn.Parameter(new, value.requires_grad) if isinstance(value, nn.Parameter) else new)


def _attach(shown: Tensor, tensor: Tensor) -> Tensor:
    """Gives a tensor the attributes and hooks that the load code has put on the one that it was shown."""
    vars(tensor).update(Extras.of(shown).attributes)
    if tensor.requires_grad:
        for hook in (shown._backward_hooks or {}).values():
            tensor.register_hook(hook)
        for hook in (shown._post_accumulate_grad_hooks or {}).values():
            tensor.register_post_accumulate_grad_hook(hook)
    return tensor


def _settle_kept(recording: Recording, model: nn.Module, scope: DeferredScope, now: dict[int, Tensor | None]) -> None:
    """Settles what the load code has kept: stand-ins, views of them, and results of values that are about to go."""
    for module in model.modules():
        own = vars(module)
        own.update({name: now[id(value)] for name, value in own.items() if id(value) in now and value is not None})
    aliases = set()
    for key, (stand_in, _, _) in recording.stand_ins.items():
        if isinstance(stand_in, DeferredTensor):
            aliases.add(id(stand_in.deferred))
            target = now.get(key)
            alike = target is not None and not isinstance(target, DTensor) and target.device == stand_in.device
            if alike and target.is_contiguous() and not target.storage_offset() and stand_in.is_whole():  # type: ignore[union-attr]
                stand_in.deferred.values = target.detach()  # type: ignore[union-attr]

    def stale() -> list[DeferredTensor]:
        waiting = (t for t in scope.living() if t.deferred.values is None and id(t.deferred) not in aliases)
        return [tensor for tensor in waiting if uses_model(tensor.deferred.source)]

    if stale():
        gc.collect()  # all ranks must gather the same tensors
        for tensor in stale():
            tensor.real_view()


def allocate_kept(scope: DeferredScope) -> list[ReadItem]:
    """Gives memory to the deferred tensors that are still referred to. Aliases stay aliases."""
    by_storage: dict[int, list[DeferredTensor]] = {}
    for tensor in scope.living():
        if tensor.deferred.values is None:
            by_storage.setdefault(id(tensor.deferred), []).append(tensor)
    items = []
    for first, *others in by_storage.values():
        if not others and first.nbytes < nbytes(first.deferred.source):  # the rest of its storage is not needed
            first.rebind(DeferredTensor(first.source(), scope, first.device))
        storage = first.deferred
        if storage.values is None:
            storage.values = allocate(storage.source.shape, storage.source.dtype, first.device)
            items.append(ReadItem(storage.source, storage.values))
    return items
