"""Tells which parameter each tensor of an optimizer's state dict is sharded like, wherever in that dict it lies.

The tensor's place tells: under the parameter's id in a `state`, or in a container with one entry for each parameter.
Failing that, its shape must. A save records the tensors for which neither does.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_tp_ckpt._base.memory import CPU, Arena, describe_kind
from lightning_tp_ckpt._base.names import parameter_names
from lightning_tp_ckpt._base.trees import Path, children, dotted, map_tensors, tensors_in
from lightning_tp_ckpt._checkpoint.optimizer.matching import TORCH_KEYS, has_torch_structure, listed_ids, misfit
from lightning_tp_ckpt._deferred.subclasses import is_bare, is_cut
from lightning_tp_ckpt._deferred.tensor import Extras, has_extras, is_dense_tensor
from lightning_tp_ckpt._parallel.optimizer_state import allocate_state
from lightning_tp_ckpt._sharding.dtensors import shard_whole
from lightning_tp_ckpt._sharding.layout import local, place_key, sharded_dim, wrap

ShardRecord = tuple[str, dict[int, int]] | None
"""`None` for a tensor that was whole. Else a parameter on its mesh, and which of that parameter's sharded dims is which
of the tensor's."""
Shards = dict[str, ShardRecord]
"""By the tensor's dotted path."""


def describe_shards(model: nn.Module, listed: Sequence[str], state: object) -> Shards:
    """For a save: finds the tensors in `state` whose sharding does not follow from their place and shape.

    `listed` names the optimizer's parameters, in order.
    """
    by_name = parameter_names(model)
    parameters: list[Tensor | None] = [by_name.get(name) for name in listed]
    names = {id(by_name[name]): name for name in listed if name in by_name}
    sharded = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
    shards: Shards = {}
    for path, tensor in tensors_in(state) if sharded else ():
        number = path[1] if len(path) > 2 and path[0] == "state" else None
        owner = parameters[number] if isinstance(number, int) and 0 <= number < len(parameters) else None
        if owner is not None and place_key(tensor) == place_key(owner):
            continue
        if not isinstance(tensor, DTensor):
            if tensor.ndim and (owner is None or isinstance(owner, DTensor)):
                shards[dotted(path)] = None
            continue
        alike = (p for p in sharded if place_key(p) == place_key(tensor))
        on_mesh = (p for p in (owner, *sharded) if isinstance(p, DTensor) and p.device_mesh == tensor.device_mesh)
        if (like := next(itertools.chain(alike if owner is None else (), on_mesh), None)) is not None:
            pairs = zip(map(sharded_dim, like.placements), map(sharded_dim, tensor.placements), strict=True)
            dims = {a: b for a, b in pairs if a is not None and b is not None and like.shape[a] == tensor.shape[b]}
            shards[dotted(path)] = names[id(like)], dims
    return shards


class StateAllocator:
    """Gives the tensors of one optimizer's saved state their memory on this rank.

    Args:
        casts: Whether to take the parameters' dtypes at once, since torch's `load_state_dict` would cast to them.
        records: What `describe_shards` said about a saved tensor, by its `id`.
        parameter_for: Looks up a name of the file's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        casts: bool,
        records: Mapping[int, ShardRecord],
        parameter_for: Callable[[str], Tensor | None],
    ) -> None:
        self._optimizer, self._casts, self._records, self._parameter_for = optimizer, casts, records, parameter_for
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._live: dict[Path, Tensor] | None = None
        self._arena = Arena()

    def allocate(self, state: object) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """Returns a copy of `state` with unfilled tensors, and each saved tensor with the one that it is to fill."""
        owners = dict(self._entries(state, (), self._parameters))
        new: dict[int, Tensor] = {}
        to_fill = []
        for path, saved in tensors_in(state):
            if id(saved) in new:
                continue
            place = path
            while (owner := owners.get(place)) is None and place:
                place = place[:-1]
            if is_bare(saved) and not saved.is_meta:
                to_fill.append((saved, tensor := self._unfilled(saved, path, owner)))
                new[id(saved)] = Extras.of(saved).put_on(tensor) if has_extras(saved) else tensor
            else:
                new[id(saved)] = _in_own_type(saved, dotted(path), owner)
        return map_tensors(state, lambda saved: new.get(id(saved), saved)), to_fill

    def _entries(self, node: Any, path: Path, among: Sequence[Tensor]) -> Iterator[tuple[Path, Tensor]]:
        """Yields the paths of the entries that belong to one parameter `among` those given, with that parameter."""
        if not isinstance(node, dict | list | tuple) or not any(tensors_in(node)):
            return
        groups = [group["params"] for group in self._optimizer.param_groups]
        inner: list[tuple[Path, object, Sequence[Tensor]]] = []
        if has_torch_structure(node):
            ids = listed_ids(node)
            by_id = dict(zip(ids, among, strict=True)) if len(ids) == len(among) else {}
            yield from (((*path, "state", saved_id), parameter) for saved_id, parameter in by_id.items())
            inner += [(("state", key), entry, among) for key, entry in node["state"].items() if key not in by_id]
            inner += [((key,), entry, among) for key, entry in node.items() if key not in TORCH_KEYS]
            for number, group in enumerate(node["param_groups"]):
                own = [by_id[saved_id] for saved_id in group["params"]] if by_id else among
                inner += [(("param_groups", number, key), entry, own) for key, entry in group.items()]
        elif owners := self._owners(node, among):
            yield from (((*path, key), parameter) for key, parameter in owners.items())
        else:
            is_per_group = isinstance(node, list) and len(node) == len(groups) > 1
            inner += [((key,), entry, groups[key] if is_per_group else among) for key, entry in children(node)]  # type: ignore[call-overload]
        for keys, entry, candidates in inner:
            yield from self._entries(entry, path + keys, candidates)

    def _owners(self, container: Any, among: Sequence[Tensor]) -> dict[Any, Tensor]:
        """Returns each entry's parameter, if the keys name or number them, or there is an entry for each, in order."""
        entries = dict(children(container))
        by_name = {key: self._parameter_for(key) if isinstance(key, str) else None for key in entries}
        by_number = {key: among[key] if type(key) is int and 0 <= key < len(among) else None for key in entries}
        in_order = dict(zip(entries, among, strict=True)) if len(entries) == len(among) else {}
        for owners in (by_name, in_order, by_number if isinstance(container, dict) else {}):
            if owners and all(p is not None and _fits(entries[key], p) for key, p in owners.items()):
                return owners  # type: ignore[return-value]
        return {}

    def _unfilled(self, saved: Tensor, path: Path, owner: Tensor | None) -> Tensor:
        shape, dtype, record = saved.shape, saved.dtype, self._records.get(id(saved))
        was_whole = record is None and id(saved) in self._records
        if record is None and path[-1:] == ("step",):  # torch moves it to the device itself, where that is needed
            return torch.empty(shape, dtype=dtype, device=CPU)
        if owner is None and record:
            owner = self._parameter_for(record[0])
        if owner is None and shape and not was_whole:
            owner = self._by_shape(shape, path)
        if owner is None:
            return torch.empty(shape, dtype=dtype, device=CPU)
        if self._casts and dtype.is_floating_point and owner.dtype.is_floating_point:
            dtype = owner.dtype
        if was_whole and isinstance(owner, DTensor):
            return torch.empty(shape, dtype=dtype, device=owner.device)
        return allocate_state(owner, shape, dtype, record[1] if record else None, self._arena)

    def _by_shape(self, shape: torch.Size, path: Path) -> Tensor | None:
        """Returns a tensor to shard this one like: a parameter of its shape, or what the optimizer has in its place."""
        alike = [parameter for parameter in self._parameters if parameter.shape == shape]
        if len(set(map(place_key, alike))) <= 1:
            return alike[0] if alike else None
        if self._live is None:
            self._live = dict(tensors_in(self._optimizer.state_dict()))
        if (live := self._live.get(path)) is not None and live.shape == shape:
            return live
        raise misfit(
            f"{dotted(path)} has the shape of several parameters that are sharded differently, and neither its place "
            "nor the file says which it belongs to"
        )


def require_shardable(saved: Tensor, name: str, parameter: Tensor) -> None:
    """Raises if state of the parameter's shape would have to be cut into shards, and is not dense."""
    if not (is_dense_tensor(saved) or saved.is_nested) and saved.shape == parameter.shape and is_cut(parameter):
        raise misfit(f"{name} is a {describe_kind(saved)}, which cannot be cut into shards")


def _in_own_type(saved: Tensor, name: str, owner: Tensor | None) -> Tensor:
    """Gives state that is not a bare tensor, such as a subclass, its parameter's sharding. It keeps its type."""
    if not isinstance(owner, DTensor) or saved.is_meta or saved.is_nested or saved.shape != owner.shape:
        return saved
    require_shardable(saved, name, owner)
    if is_cut(owner):
        share = local(shard_whole(saved.as_subclass(Tensor), owner.device_mesh, owner.placements))
        vars(share := share.as_subclass(type(saved))).update(vars(saved))
        saved = share
    return wrap(saved, owner.device_mesh, owner.placements, owner.shape)


def _fits(entry: object, parameter: Tensor) -> bool:
    shapes = [tensor.shape for _, tensor in tensors_in(entry) if tensor.ndim]
    return not shapes or parameter.shape in shapes
