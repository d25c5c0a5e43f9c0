"""Loads a state dict into a model whose tensors may be sharded, tied, on the meta device, or another stage's."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import identity
from lightning_tp_ckpt._base.names import PlainNames
from lightning_tp_ckpt._base.trees import map_tensors
from lightning_tp_ckpt._checkpoint.load_session import LoadSession, ReadItem
from lightning_tp_ckpt._checkpoint.matching import Entry, Match, Matcher
from lightning_tp_ckpt._deferred.sources import TensorSource
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, real, source_of
from lightning_tp_ckpt._formats.opening import require_weights, same_values
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._sharding.layout import copy_share, local

Preprocess = Callable[[dict[str, Any]], dict[str, Any]]

_OWN: Any = object()
"""Stands for the model's own tensor, which stays as it is."""


def preprocessed(tree: Any, preprocess_fn: Preprocess | None) -> dict[str, Any]:
    weights = require_weights(tree)
    if preprocess_fn is None:
        return weights
    result = preprocess_fn(dict(weights))
    if not isinstance(result, Mapping):
        raise CheckpointError(f"preprocess_fn returned {type(result).__name__}, and must return the state dict")
    return dict(result)


class WeightLoad:
    """In three steps, so that a caller can check more, and fill more, in between: `check`, `wants`, `finish`."""

    def __init__(self, source: LoadSession, model: nn.Module, device: torch.device | None = None) -> None:
        self._source, self._model, self._device = source, model, device
        self._plain = PlainNames(model)
        self._kept: dict[str, Tensor] = {}
        self._survey()

    def _survey(self) -> None:
        self._state = self._model.state_dict(keep_vars=True)
        self._raw = {self._plain(key): key for key in self._state}
        self._targets = {name: self._state[key] for name, key in self._raw.items()}
        tensors = meta.named_tensors(self._model)
        if unbuilt := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
            raise CheckpointError(f"{format_list(unbuilt)} have no shape yet\nRun a forward pass before loading.")
        self._live = {identity(local(tensor)): tensor for tensor in tensors.values() if tensor.layout == torch.strided}
        ties: dict[Hashable, str] = {}
        self._entries: dict[str, Entry] = {}
        self._all_live = True
        for name, value in self._targets.items():
            dense = isinstance(value, Tensor) and value.layout == torch.strided and not name.endswith("_extra_state")
            key = identity(local(value)) if dense else None
            self._all_live &= key in self._live
            if key in self._live or (dense and isinstance(value, DTensor)):
                live = self._live.get(key, value)
                facts = tuple(value.shape), value.dtype, isinstance(live, nn.Parameter), live.requires_grad
                self._entries[name] = Entry(ties.setdefault(key, name), *facts)
            else:
                self._entries[name] = Entry(name)

    def check(self, weights: Any, *, strict: bool, prefix: str | None, training: bool, hooked: bool = False) -> Match:
        """Matches rank 0's `weights` with the model. If `hooked`, every rank has them, as its hook left them."""
        control = self._source.control
        if hooked:
            self._keep_own(weights, control.from_root(lambda: list(self._entries)))
        self._stages = control.distinct((self._entries, list(self._kept)))[0]
        extras: dict[str, Any] = {}

        def decide() -> tuple[Match, dict[str, TensorSource]]:
            entries = self._union()
            kept = {name for _, names in self._stages for name in names}
            if partly := [n for n in kept if any(n in held and n not in names for held, names in self._stages)]:
                raise CheckpointError(
                    f"on_load_checkpoint kept the model's own {format_list(partly)} on some ranks only"
                )
            reader = self._source.reader
            match = Matcher(weights, entries, kept, self._model).match(
                prefix, strict, lambda a, b: same_values(reader, a, b)
            )
            places = {}
            for name, key in match.sources.items():
                value = weights[key]
                if entries[name].shape is None:
                    extras[name] = value
                elif not isinstance(value, DeferredTensor) and (isinstance(value, DTensor) or value.is_meta):
                    raise CheckpointError(f"{key} is a meta tensor or a DTensor, and has no whole value to load")
                else:
                    aliased = not isinstance(value, DeferredTensor) and identity(value) in self._live
                    places[name] = self._source.origin(value.clone() if aliased else value)
                    reader.name(places[name], key)
            if training:
                self._refuse_ties_across_stages(places, entries)
            _announce(match, control.name)
            return match, places

        match, self._places = control.from_root(decide)
        self._extras = {}
        if len(match.sources) > len(self._places):
            shared = self._source.publish(extras)
            self._extras = {name: map_tensors(value, real) for name, value in shared.items() if name in self._raw}
        return match

    def wants(self) -> list[ReadItem]:
        """Gives the model memory, initialises what the checkpoint lacks, and lists what it is to fill."""
        moved = any(tensor.is_meta for tensor in self._live.values())
        if moved:
            meta.materialize(self._model, self._device or _home_device(self._model))
        if self._device is not None and any(tensor.device != self._device for tensor in self._live.values()):
            self._model.to(self._device)
            moved = True
        if moved:
            self._survey()
        names = [name for name in self._places if name in self._entries and self._entries[name].tie == name]
        supplied = [self._targets[name] for name in self._targets if self._kept.get(name, _OWN) is not _OWN]
        supplied += [self._targets[name] for name in names]
        self.filled = [self._live.get(identity(local(tensor)), tensor) for tensor in supplied]
        meta.initialize(self._model, self._source.control.from_root(torch.initial_seed), self.filled)
        return [(self._places[name], self._targets[name]) for name in names]

    def finish(self) -> None:
        with torch.no_grad():
            for name, value in self._kept.items():
                target = self._targets[name]
                if isinstance(value, DTensor):
                    target.copy_(value if isinstance(target, DTensor) else value.full_tensor())
                elif value is not _OWN:
                    copy_share(target, value)
        meta.mark_filled(self._model)
        if not self._all_live or any(map(_customises_loading, self._model.modules())):
            # The tensors are in place, and copying one onto itself is free. This call is for the hooks.
            state: Any = OrderedDict((self._raw[name], self._extras.get(name, v)) for name, v in self._targets.items())
            state._metadata = getattr(self._state, "_metadata", None)
            self._model.load_state_dict(state, strict=False)

    def _keep_own(self, weights: Mapping[str, Any], on_root: list[str]) -> None:
        """Notes the entries that only this rank can supply: its own tensors, and edits that rank 0 cannot have made."""
        root = set(on_root)
        for key, value in weights.items():
            name = self._plain(key) if isinstance(key, str) else key
            if source_of(value) or not isinstance(value, Tensor) or self._entries.get(name, Entry("")).shape is None:
                continue
            value, target = real(value), self._targets[name]
            if identity(local(value)) == identity(local(target)):
                self._kept[name] = _OWN
            elif value.shape == target.shape and not value.is_meta and (isinstance(value, DTensor) or name not in root):
                self._kept[name] = value.detach().clone()

    def _union(self) -> dict[str, Entry]:
        union: dict[str, Entry] = {}
        for entries, _ in self._stages:
            for name, entry in entries.items():
                if union.setdefault(name, entry).shape != entry.shape:
                    raise CheckpointError(
                        f"{name} is {union[name].shape} on one rank and {entry.shape} on another\n"
                        "Shard with DTensors, and keep the unsplit model's names on every pipeline stage."
                    )
        return union

    def _refuse_ties_across_stages(self, places: dict[str, TensorSource], entries: dict[str, Entry]) -> None:
        first: dict[TensorSource, str] = {}
        for name, origin in places.items():
            if entries[name].trainable and 0 not in origin.shape:
                other = first.setdefault(origin, name)
                if not any(name in held and other in held for held, _ in self._stages):
                    raise CheckpointError(
                        f"{other} and {name} are tied in the file, and training on different pipeline stages "
                        "would let them drift apart\nUntie them in the model and the file, or freeze them."
                    )


def _announce(match: Match, name: str) -> None:
    if any(match.shift):
        log.info(f"The keys of {name} fit the model after {match.shift}")
    for title, keys in (("lacks", match.missing), ("has no place in the model for", match.unexpected)):
        if keys:
            log.warning(
                f"{name} {title} {len(keys)} key{'s' * (len(keys) > 1)}, skipped as not strict: {format_list(keys)}"
            )


def _home_device(model: nn.Module) -> torch.device:
    kinds = {t.device_mesh.device_type if isinstance(t, DTensor) else t.device.type for t in model.parameters()}
    return torch.device("cuda", torch.cuda.current_device()) if "cuda" in kinds else torch.device("cpu")


def _customises_loading(module: nn.Module) -> bool:
    kind = type(module)
    overrides = (kind._load_from_state_dict, kind.load_state_dict)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or not all(method.__module__.startswith("torch.nn.") for method in overrides)


def followed(before: Mapping[str, Any], after: Any, match: Match) -> dict[str, str]:
    """The model's name for each key that the file had, in its order, through whatever a hook has renamed."""
    renamed = {id(value): key for key, value in reversed(after.items())}
    keys = {key: key if after.get(key) is value else renamed.get(id(value), key) for key, value in before.items()}
    return {key: match.names.get(now, now) for key, now in keys.items()}
