"""`fabric.load` and `load_raw`. All models and optimizers are checked first, and then filled in one transfer."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import in_units, log
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import Path, dotted, map_tensors, tensors_in
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.arguments import WeightFiles, bare_optimizer
from lightning_tp_ckpt._checkpoint.frozen import records
from lightning_tp_ckpt._checkpoint.load import user_loads
from lightning_tp_ckpt._checkpoint.load.filling import ReadItem
from lightning_tp_ckpt._checkpoint.load.session import LoadSession
from lightning_tp_ckpt._checkpoint.optimizer.matching import reordered
from lightning_tp_ckpt._deferred.subclasses import stored_tensors
from lightning_tp_ckpt._deferred.tensor import Extras, as_source, is_dense_tensor
from lightning_tp_ckpt._fabric import rank_states
from lightning_tp_ckpt._fabric.state import (
    ABSENT,
    Owners,
    as_checkpoint,
    entry_at,
    model_of,
    stateful_objects,
    with_entry,
)
from lightning_tp_ckpt._formats.per_rank.shards import RankFiles
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._parallel.optimizer_state import allocate_state
from lightning_tp_ckpt._storage.files import Location, label
from lightning_tp_ckpt._trainer import plugins

State = dict[str, Any]

_LARGE_REMAINDER = 2**30


class Loader:
    """Every rank calls each method. Only the reader's `location` is used."""

    def __init__(self, options: Options, files: WeightFiles, node: int, owners: Owners, plugin: CheckpointIO) -> None:
        self._plugin = plugin
        self._options, self._files, self._node, self._owners = options, files, node, owners
        self._first_model: Callable[[], nn.Module | None] | None = None

    @contextlib.contextmanager
    def _opened(
        self, location: Location, weights_only: bool | None, objects: Iterable[object]
    ) -> Iterator[LoadSession]:
        for model in objects:
            if isinstance(model, nn.Module):
                meta.still_blank(model)  # what the script has filled by itself must not be initialised again
        session = LoadSession(label(location), self._options, weights_only, node=self._node)
        with contextlib.closing(session), session.together():
            session.open(plugins.source(self._plugin, location, weights_only))
            yield session

    def initial(self, model: nn.Module, device: torch.device) -> list[Tensor]:
        """Loads `initial_weights` if this is the first model, and returns the tensors that they have filled."""
        if not self._files.initial or self._first_model is not None:
            return []
        session = LoadSession(label(self._files.initial[0]), self._options, None, node=self._node)
        with contextlib.closing(session), session.together():
            if not user_loads.keeps_weights(model, session.control):
                session.record_weights(model, self._files, strict=True, device=device)
                session.transfer()
                session.finish()
        self._first_model = weakref.ref(model)
        return session.filled

    def load_raw(
        self, location: Location, target: nn.Module | Optimizer, strict: bool, weights_only: bool | None
    ) -> None:
        with self._opened(location, weights_only, [target]) as session:
            if isinstance(target, nn.Module):
                session.record_weights(target, replace(self._files, initial=()), strict=strict)
            else:
                self._record_optimizer(session, target, _only_optimizer(session.tree), ())
            session.transfer()
            report = session.finish()
        if isinstance(target, nn.Module):
            user_loads.note_load(target, report.missing_keys)

    def load(
        self, location: Location, state: State, strict: bool, weights_only: bool | None, mesh: DeviceMesh
    ) -> tuple[State, Any]:
        """Fills the objects in `state`. Returns the new values of its other keys, and the rest of the checkpoint."""
        objects = stateful_objects(state)
        paths = list(dict.fromkeys([*((key,) for key in state), *objects]))
        with self._opened(location, weights_only, objects.values()) as session:
            absent = session.control.share(paths, lambda asked: _absent_from(session.tree, asked))
            if not (strict and absent):
                objects = {path: target for path, target in objects.items() if path not in absent}
                tree = self._record(session, state, objects, strict)
                for path in objects:
                    tree = with_entry(tree, path, rank_states.own(entry_at(tree, path), path, mesh))
                session.transfer(_shard_as_now(tree, state))
                session.finish()
                for path, target in objects.items():  # only now are the tensors in `tree` ordinary ones
                    if not isinstance(target, nn.Module | Optimizer):
                        target.load_state_dict(entry_at(tree, path))
                    tree = with_entry(tree, path, target)
        if strict and absent:  # Fabric's own error
            raise KeyError(
                f"The requested state contains a key '{dotted(absent[0])}' that does not exist in the loaded "
                "checkpoint. To disable strict loading, set `strict=False`."
            )
        if state and records.sections_of(tree):
            del tree[metadata.KEY]
        taken = {key: tree.pop(key) for key in state if (key,) not in absent}
        return {key: value for key, value in taken.items() if (key,) not in objects}, tree

    def _record(self, session: LoadSession, state: State, objects: dict[Path, Stateful], strict: bool) -> Any:
        """Records the models and optimizers. Returns the rest of the checkpoint, on every rank."""
        control, name, tree = session.control, session.control.name, session.tree
        sections: dict[Path, Any] = {}
        for path, target in objects.items() if control.rank == 0 else ():
            saved = entry_at(tree, path)
            saved = saved.state_dict() if isinstance(saved, Stateful) else saved  # Fabric pickles what is nested
            if isinstance(target, nn.Module | Optimizer):
                if not isinstance(saved, Mapping):
                    raise CheckpointError(f"its {dotted(path)!r} is of type {type(saved).__name__}, not a state dict")
                sections[path], saved = saved, None
            tree = with_entry(tree, path, saved)
        orders: dict[int, list[int]] = {}
        for path, target in sorted(objects.items(), key=lambda pair: isinstance(pair[1], Optimizer)):
            control.name = f"{dotted(path)!r} from {name}"
            if isinstance(target, nn.Module):
                # `initial_weights` fill what the checkpoint lacks, unless the model may keep the weights that it has.
                is_first = self._first_model is not None and self._first_model() is target
                files = self._files if is_first and strict else WeightFiles()
                session.record_weights(target, files, strict=strict, state=sections.get(path, {}), section=dotted(path))
            elif isinstance(target, Optimizer):
                orders[id(target)] = self._record_optimizer(session, target, sections.get(path), objects.values())
            control.agree()  # so that an error has this entry's name
        control.name = name
        if state and control.rank == 0 and control.size > 1:
            _warn_if_large({key: value for key, value in tree.items() if key not in state})
        tree = session.publish(tree)
        for path, target in objects.items():
            if order := orders.get(id(bare_optimizer(getattr(target, "optimizer", None)))):  # a scheduler
                tree = with_entry(tree, path, reordered(entry_at(tree, path), order))
        return tree

    def _record_optimizer(
        self, session: LoadSession, optimizer: Optimizer, saved: object, objects: Iterable[object]
    ) -> list[int]:
        """Returns which saved group each of the optimizer's groups is. Only rank 0's `saved` is read."""
        model = model_of(optimizer, self._owners, objects)
        return session.record_optimizers(as_checkpoint(saved), model, [optimizer])[0]


def _only_optimizer(tree: object) -> object:
    """Returns the state of a checkpoint's only optimizer. Any other tree is taken for an optimizer's state itself."""
    states = metadata.optimizer_states(tree) or ()
    return states[0] if len(states) == 1 else tree


def _absent_from(tree: object, asked: list[list[Path]]) -> list[Path]:
    """Returns those of the paths that the checkpoint lacks. Every rank must have asked for the same."""
    for rank, paths in enumerate(asked):
        if paths != asked[0]:
            theirs, first = (format_list(map(dotted, listed)) or "nothing" for listed in (paths, asked[0]))
            raise CheckpointError(f"the state has {theirs} on rank {rank}, and {first} on rank 0")
    if not isinstance(tree, Mapping) and (asked[0] or isinstance(tree, RankFiles)):
        raise CheckpointError("it does not hold a dict\nIf it holds a model's weights, use fabric.load_raw.")
    return [path for path in asked[0] if entry_at(tree, path) is ABSENT]


def _warn_if_large(remainder: State) -> None:
    if (size := sum(t.nbytes for _, t in stored_tensors(remainder) if is_dense_tensor(t))) > _LARGE_REMAINDER:
        log.warning(
            f"fabric.load returns what its state does not name ({format_list(remainder)}), which takes "
            f"{in_units(size)} on every rank. To read the model alone, use fabric.load_raw."
        )


def _shard_as_now(tree: State, state: State) -> list[ReadItem]:
    """Puts sharded tensors into `tree` wherever `state` has them, as in an average of the weights.

    Returns what fills them.
    """
    items: list[ReadItem] = []
    sharded: dict[int, Tensor] = {}
    for key, live in state.items():
        whole = {path: tensor for path, tensor in tensors_in(tree.get(key)) if tensor.ndim}
        if not whole or isinstance(live, DataLoader):  # asking a loader for its state starts it
            continue
        sharded.clear()
        for path, like in tensors_in(live.state_dict() if isinstance(live, Stateful) else live):
            saved = whole.get(path)
            if saved is None or id(saved) in sharded or not isinstance(like, DTensor) or like.shape != saved.shape:
                continue
            if not any(placement.is_partial() for placement in like.placements):
                new = allocate_state(like, saved.shape, saved.dtype)
                items.append(ReadItem(as_source(saved), new))
                sharded[id(saved)] = Extras.of(saved).put_on(new)
        if sharded:
            tree[key] = map_tensors(tree[key], lambda tensor: sharded.get(id(tensor), tensor))
    return items
