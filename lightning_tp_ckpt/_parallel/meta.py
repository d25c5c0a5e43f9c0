"""Gives memory, and first values, to the tensors of a model that was built on the meta device."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.memory import flat_bytes
from lightning_tp_ckpt._base.names import named_tensors
from lightning_tp_ckpt._parallel.adapters import SHARDING_ADAPTERS
from lightning_tp_ckpt._parallel.whole.moves import THREAD
from lightning_tp_ckpt._parallel.whole.tensor import mark
from lightning_tp_ckpt._sharding.boxes import Box
from lightning_tp_ckpt._sharding.draws import track_dtensors
from lightning_tp_ckpt._sharding.layout import allocate_like, copy_share, local, locate, pieces

_UNSET_BYTE = 0xA5

# The model's attribute for the names of the tensors that have memory and no values. They are kept until filled, so
# that an attempt that fails does not leave garbage looking like weights to the next.
_BLANK = "_tp_ckpt_blank"


def _is_meta(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.is_meta


def blank_tensors(model: nn.Module) -> set[int]:
    """Returns the ids of the model's tensors that have no values yet."""
    blank = vars(model).get(_BLANK, ())
    return {id(tensor) for name, tensor in named_tensors(model).items() if name in blank or _is_meta(tensor)}


def materialize(model: nn.Module, device: torch.device) -> None:
    """Gives meta tensors memory on `device`. Unlike `to_empty`, it keeps ties, and the values of other tensors."""
    meta = {name: tensor for name, tensor in named_tensors(model).items() if _is_meta(tensor)}
    if not meta:
        return
    loose = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and value is not getattr(module, "example_input_array", None)
    ]
    if loose:
        raise CheckpointError(
            f"these tensors are on the meta device, and neither parameters nor buffers: {format_list(loose)}\n"
            "Register them as buffers that reset_parameters() fills, or create them on a real device."
        )
    vars(model).setdefault(_BLANK, set()).update(meta)
    made: dict[int, Tensor] = {}

    def with_memory(tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor.data
        if not tensor.is_meta:
            return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor
        if isinstance(tensor, DTensor) and isinstance(tensor, nn.Parameter):
            return allocate_like(tensor, device)
        if isinstance(tensor, nn.Parameter):
            fresh = nn.Parameter(allocate_like(tensor, device), tensor.requires_grad)
            vars(fresh).update(vars(tensor))
            # It keeps its identity, for ties and optimizers. Only here has an RNN dropped its weak references to it.
            torch.utils.swap_tensors(tensor, fresh)
            return tensor.detach()
        if id(tensor) not in made:
            made[id(tensor)] = allocate_like(tensor, device)
        return made[id(tensor)]

    model._apply(with_memory)  # FSDP2 overrides it, to follow its parameters to their new memory


def initialize(model: nn.Module, seed: int, about_to_load: Iterable[Tensor] = (), lenient: bool = False) -> None:
    """Gives values to the tensors that `materialize` left blank, by the modules' own initialisers.

    `seed` is the same on all ranks, and a module's random numbers follow from it and from the module's name. With
    `lenient`, a tensor that nothing fills stays blank, for a later load.
    """
    if not (blank := vars(model).get(_BLANK)):
        return
    skipped = set(map(id, about_to_load))
    tensors = {n: t for n, t in named_tensors(model).items() if n in blank and id(t) not in skipped}
    if tensors:
        with _as_on_one_device(tensors):
            _run_initialisers(model, tensors, seed)
    blank -= {name for name, tensor in named_tensors(model).items() if name in tensors and not _is_unset(tensor)}
    if not lenient and (unset := [name for name in tensors if name in blank]):
        raise no_values(unset)
    if not skipped:  # else the load does this, once its tensors have come
        for adapter in SHARDING_ADAPTERS:
            adapter.after_initialising(model, tensors)


def still_blank(model: nn.Module) -> list[str]:
    """Names the tensors that `materialize` left blank, and that not even the user's own code has filled since."""
    if not (blank := vars(model).get(_BLANK)):
        return []
    unset = [name for name, tensor in named_tensors(model).items() if name in blank and _is_unset(tensor)]
    blank.intersection_update(unset)
    return unset


def refill_emptied(model: nn.Module) -> None:
    """Repairs what it can after `to_empty`, which Lightning's own strategies call on a model built on meta."""
    for adapter in SHARDING_ADAPTERS:
        adapter.refill_emptied(model)


def no_values(names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"these tensors were built on the meta device, and nothing gives them values: {format_list(names)}\n"
        "Fill them in a reset_parameters() method of their module, or put them in the checkpoint."
    )


def mark_filled(model: nn.Module) -> None:
    vars(model).pop(_BLANK, None)


def _mark_unset(tensor: Tensor) -> None:
    own = local(tensor)
    if own.is_floating_point() or own.is_complex():
        own.fill_(torch.nan)
    elif own.is_contiguous():
        flat_bytes(own).fill_(_UNSET_BYTE)


def _is_unset(tensor: Tensor) -> bool:
    own = local(tensor)
    if own.is_meta:
        return True
    if own.is_floating_point() or own.is_complex():
        return bool(own.isnan().any())
    return own.numel() > 0 and bool((flat_bytes(own.contiguous()) == _UNSET_BYTE).all())


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """Finds the module's own initialiser. litgpt sets one on instances, and a wrapper's `__getattr__` is not asked."""
    if callable(own := vars(module).get("reset_parameters")):
        return own
    names = (name for name in ("reset_parameters", "_reset_parameters") if getattr(type(module), name, None))
    return next((getattr(module, name) for name in names), None)


@contextlib.contextmanager
def _as_on_one_device(tensors: dict[str, Tensor]) -> Iterator[None]:
    """Makes sharded tensors act as whole ones, whoever has sharded them, and puts the generators back afterwards.

    Only a random fill runs on each slice alone, so that the usual initialisers need no communication.
    """
    sharded = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng({tensor.device for tensor in tensors.values() if tensor.is_cuda}))
        stack.enter_context(torch.no_grad())
        for mesh in {tensor.device_mesh for tensor in sharded.values()}:
            stack.enter_context(track_dtensors(mesh))
        for name, tensor in sharded.items():
            stack.callback(setattr, tensor, "__class__", type(tensor))
            mark(tensor, name)
        stack.callback(setattr, THREAD, "draws_slices", False)
        THREAD.draws_slices = True
        yield


def _run_initialisers(model: nn.Module, tensors: dict[str, Tensor], seed: int) -> None:
    for tensor in tensors.values():
        _mark_unset(tensor)
    concerned = {".".join(name.split(".")[:n]) for name in tensors for n in range(name.count(".") + 1)}

    def visit(path: str, lineage: list[nn.Module]) -> None:
        for name, child in lineage[-1].named_children():
            if (inner := f"{path}.{name}".lstrip(".")) in concerned:
                visit(inner, [*lineage, child])
        torch.manual_seed(zlib.crc32(repr((seed, path)).encode()))  # whatever else this rank holds
        is_done = any(adapter.initialise(lineage, (seed, path)) for adapter in SHARDING_ADAPTERS)
        if not is_done and (reset := reset_method(lineage[-1])) is not None:
            reset()

    with showing_only(model, tensors.values()), _padding_rows_apart(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DTensor random operators")
        visit("", [model])


@contextlib.contextmanager
def showing_only(model: nn.Module, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Hides all other tensors behind meta ones, so that initialisers neither harm them nor spend time on them."""
    wanted = set(map(id, tensors))
    tables: list[Any] = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    slots = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
    for table, name, tensor in slots:
        if id(tensor) not in wanted:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            table[name] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    try:
        yield
    finally:
        for table, name, tensor in slots:
            now, table[name] = table.get(name), tensor
            if id(tensor) in wanted and now is not tensor and now is not None and not now.is_meta:
                if now.shape == tensor.shape:  # the initialiser assigned a new tensor instead of filling the old
                    tensor.copy_(now) if isinstance(now, DTensor) else copy_share(tensor, now)
                elif not isinstance(tensor, nn.Parameter):
                    table[name] = now.to(tensor.device)


@contextlib.contextmanager
def _padding_rows_apart(model: nn.Module) -> Iterator[None]:
    """Zeroes the padding rows of sharded embeddings itself. An initialiser would gather the whole table for it."""
    rows = {
        module: module.padding_idx
        for module in model.modules()
        if isinstance(module, nn.Embedding) and module.padding_idx is not None and isinstance(module.weight, DTensor)
    }
    for module in rows:
        module.padding_idx = None
    try:
        yield
    finally:
        for module, row in rows.items():
            module.padding_idx = row
    for module, row in rows.items():
        place = locate(module.weight)
        for box, start in pieces(*place) if place else ():
            if (shared := box.overlap(Box((row, 0), (1, module.embedding_dim)))) is not None:
                shared.rebased(box.start, start).of(local(module.weight)).zero_()
