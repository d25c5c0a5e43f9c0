"""Prepares optimizers' saved state for their own `load_state_dict`, with each tensor sharded as its parameter is."""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.names import parameter_names
from lightning_tp_ckpt._base.trees import children, dotted, tensors_in
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.keys import order
from lightning_tp_ckpt._checkpoint.keys.order import GroupNames
from lightning_tp_ckpt._checkpoint.load.filling import ReadItem
from lightning_tp_ckpt._checkpoint.load.publishing import Publisher
from lightning_tp_ckpt._checkpoint.optimizer import matching
from lightning_tp_ckpt._checkpoint.optimizer.matching import OptimizerState, misfit
from lightning_tp_ckpt._checkpoint.optimizer.shards import ShardRecord, StateAllocator, require_shardable
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.tensor import as_source
from lightning_tp_ckpt._formats.contents import SORTED_KEYS
from lightning_tp_ckpt._formats.dcp.layouts import is_flat, unflattened

# torch fills in the options that its older releases lacked, but never these.
_DEFINING_OPTIONS = ("lr", "betas", "momentum", "alpha", "rho", "etas", "lambd", "lr_decay", "beta2_decay", "max_iter")


def bulk_state(states: object) -> set[int]:
    """Returns the ids of the tensors in a list of optimizer state dicts, but for settings such as a learning rate."""
    parts = [
        [value for key, value in state.items() if not str(key).startswith("param_groups")]
        if isinstance(state, Mapping)
        else state
        for state in (states if isinstance(states, list | tuple) else ())
    ]
    return {id(tensor) for _, tensor in tensors_in(parts)}


class OptimizerLoad:
    """Every rank makes one, which raises unless all the optimizers fit. `commit` and `finish` surround the transfer.

    Only rank 0's `checkpoint` is read. `file_names` and `gathered` are as for `ParameterMatcher`.
    """

    def __init__(
        self,
        control: ControlGroup,
        publisher: Publisher,
        checkpoint: object,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        file_names: Mapping[str, str],
        gathered: bool,
    ) -> None:
        self._model = model
        ours = metadata.metadata_of(checkpoint)
        found = metadata.optimizer_states(checkpoint), ours.get("optimizer_param_names"), ours.get("optimizer_shards")
        states, names, shards = publisher.publish_unless_equal(found, lambda found: bulk_state(found[0]))
        if states is None:
            raise CheckpointError("it holds no optimizer state\nLoad it without an optimizer.")
        if reason := next((state for state in states if isinstance(state, str)), None):  # a format's, in its place
            raise CheckpointError(f"its optimizer state cannot be read: {reason}\nLoad the weights alone.")
        if len(states) != len(optimizers):
            raise misfit(f"the file has {len(states)} optimizers, and this run has {len(optimizers)}")
        is_sorted, is_by_name = control.from_root(
            lambda: (isinstance(checkpoint, Mapping) and SORTED_KEYS in checkpoint, "optimizer_states_by_name" in ours)
        )
        if file_names and not is_sorted and not is_by_name:
            order.remember(model, file_names.values())

        first: dict[int, str] = {}
        parameters = parameter_names(model)
        first_name = {name: first.setdefault(id(p), name) for name, p in parameters.items()}
        own = [matching.named_groups(optimizer, first) for optimizer in optimizers]
        frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
        stages = control.distinct((own, first_name, frozen, order.outline(model) if is_sorted else []))[0]
        first_name = {name: tie for stage in stages for name, tie in stage[1].items()}
        self._frozen = {name for stage in stages for name in stage[2]}
        key_order: list[str] | None = list(file_names.values())
        if is_sorted and len(stages) > 1:
            key_order = order.unsplit_order(model, first_name, [stage[3] for stage in stages])
        self._matcher = matching.ParameterMatcher(file_names, first_name, gathered, key_order)

        self._records: dict[int, ShardRecord] = {}
        for state, recorded in zip(states, shards, strict=True) if len(shards or ()) == len(states) else ():
            self._records |= {id(t): recorded[dotted(at)] for at, t in tensors_in(state) if dotted(at) in recorded}
        self._optimizers: list[Optimizer] = []
        self._states: list[Any] = []
        self.group_orders: list[list[int]] = []
        """For each optimizer, which saved group each of its groups is."""
        for number, (optimizer, saved) in enumerate(zip(optimizers, states, strict=True)):
            saved_names = names[number] if len(names or ()) == len(states) else None
            per_stage, pairs = [stage[0][number] for stage in stages], []
            if is_flat(saved) and (members := _members(optimizer)):
                everywhere = [[name for group in order.joined(per_stage) for name in group]]
                matching.require_same(self._flat_names(saved), everywhere, self._frozen)
                for member in members:
                    groups = matching.named_groups(member, first)
                    self._add(member, self._grouped(saved, [groups], None), None, groups, [groups])
            else:
                if is_flat(saved) and not (_loads_itself(optimizer) and is_flat(optimizer.state_dict())):
                    saved = self._grouped(saved, per_stage, 0)
                pairs = self._add(optimizer, saved, saved_names, own[number], per_stage)
            self.group_orders.append(pairs)

    def _flat_names(self, flat: Any) -> set[str]:
        return set(map(self._matcher.renamed, matching.listed_ids(unflattened(flat, lambda _: 0))))

    def _grouped(self, flat: Any, stages: list[GroupNames], default: int | None) -> OptimizerState:
        """Gives flat state this run's groups, as torch does. Other parameters go into the group `default`, if any."""
        numbers = {name: number for groups in stages for number, group in enumerate(groups) for name in group}
        return unflattened(flat, lambda key: numbers.get(self._matcher.renamed(key), default))

    def _add(self, optimizer: Optimizer, *arguments: Any) -> list[int]:
        state, pairs = self._matched(optimizer, *arguments)
        self._optimizers.append(optimizer)
        self._states.append(state)
        return pairs

    def _matched(
        self, optimizer: Optimizer, saved: Any, recorded: list[str] | None, own: GroupNames, stages: list[GroupNames]
    ) -> tuple[Any, list[int]]:
        """Returns the state as this rank's optimizer would have saved it, and which saved group each group is."""
        live = [name for group in own for name in group]
        if not matching.has_torch_structure(saved):
            if not _loads_itself(optimizer):
                raise misfit("it has no 'state' and 'param_groups'")
            listed = list(map(self._matcher.renamed, recorded or live))
            if len(stages) > 1 or (listed != live and sorted(listed) == sorted(live)):
                raise _needs_same_order(optimizer)
            return saved, []
        try:
            ids = self._matcher.identify(saved, recorded, stages)
            matching.require_same(ids.keys(), order.joined(stages), self._frozen)
            pairs = matching.pair_groups(saved, ids, own)
        except CheckpointError:
            if len(stages) > 1 or not _loads_itself(optimizer):
                raise
            return saved, []  # its own code may know what to make of it
        state = _renumbered(saved, pairs, [list(map(ids.get, group)) for group in own], optimizer)
        _require_fit(optimizer, state, live)
        rest = [value for key, value in saved.items() if key not in matching.TORCH_KEYS]
        if any(t.ndim for _, t in tensors_in(rest)) and matching.listed_ids(saved) != list(map(ids.get, live)):
            raise _needs_same_order(optimizer)
        return state, [] if None in pairs else pairs  # type: ignore[return-value]

    def commit(self) -> list[ReadItem]:
        """Allocates the state, and returns what fills it. The parameters must have their final shapes and memory."""
        parameters = functools.cache(lambda: parameter_names(self._model))  # few states need them
        items = []
        for number, optimizer in enumerate(self._optimizers):
            if by_torch := not _loads_itself(optimizer):
                optimizer.state.clear()  # torch would drop it only once the new state has taken as much memory again
            allocator = StateAllocator(
                optimizer, by_torch, self._records, lambda name: parameters().get(self._matcher.renamed(name))
            )
            self._states[number], to_fill = allocator.allocate(self._states[number])
            items += [ReadItem(as_source(saved), new) for saved, new in to_fill]
        return items

    def finish(self) -> None:
        """Hands the filled state to the optimizers."""
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            # torch's own code asks each tensor for its dtype, and needs none of a sharded one's rules for that.
            with torch._C.DisableTorchFunctionSubclass() if _is_torchs_alone(optimizer) else contextlib.nullcontext():
                optimizer.load_state_dict(state)


def _members(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizers inside a container such as torchtitan's, whose own load would allocate all state twice."""
    members = getattr(optimizer, "optimizers", None)
    return members if isinstance(members, list) and all(isinstance(each, Optimizer) for each in members) else []


def _loads_itself(optimizer: Optimizer) -> bool:
    """Tells whether code other than torch's gets to see the saved state."""
    method = getattr(optimizer.load_state_dict, "__func__", None)
    return method is not Optimizer.load_state_dict or bool(optimizer._optimizer_load_state_dict_pre_hooks)


def _is_torchs_alone(optimizer: Optimizer) -> bool:
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not (_loads_itself(optimizer) or optimizer._optimizer_load_state_dict_post_hooks)


def _needs_same_order(optimizer: Optimizer) -> CheckpointError:
    return misfit(
        f"{type(optimizer).__name__} saves state in a structure of its own, which can be loaded only into "
        "the same parameters in the same order, on one pipeline stage"
    )


def _renumbered(
    saved: OptimizerState, pairs: Sequence[int | None], ids: list[list[Hashable]], optimizer: Optimizer
) -> OptimizerState:
    """Keeps the groups `pairs` with the parameters `ids`, and numbers those from 0. Unpaired ones do not change."""
    as_lists = _loads_itself(optimizer)
    known = set(matching.listed_ids(saved))
    state = {key: entry for key, entry in saved["state"].items() if key not in known}
    groups, count = [], 0
    for paired, group, own in zip(pairs, ids, optimizer.param_groups, strict=True):
        numbers = range(count, count := count + len(group))
        state |= {n: saved["state"][old] for n, old in zip(numbers, group, strict=True) if old in saved["state"]}
        settings = own if paired is None else saved["param_groups"][paired]
        settings = {key: value for key, value in settings.items() if key != "param_names"}
        # torch searches the numbers for each tensor, which in a list would take quadratic time.
        groups.append(settings | {"params": list(numbers) if as_lists else numbers})
    return {**saved, "state": state, "param_groups": groups}


def _require_fit(optimizer: Optimizer, state: OptimizerState, names: list[str]) -> None:
    """Raises if the renumbered state is another kind of optimizer's, has a wrong shape, or cannot be sharded."""
    kind, by_torch = type(optimizer), not _loads_itself(optimizer)
    needed = [key for key in _DEFINING_OPTIONS if key in optimizer.defaults] if by_torch else []
    if absent := [key for key in needed if any(key not in group for group in state["param_groups"])]:
        raise misfit(f"it was not saved by {kind.__name__}, since its groups lack {format_list(absent)}")
    # torch's own optimizers keep state of the parameter's shape. Of others' state nothing is known.
    knows_shapes = by_torch and kind.__module__.startswith("torch.optim.") and kind is not torch.optim.LBFGS
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
        for key, value in () if nn.parameter.is_lazy(parameter) else children(state["state"].get(number, {})):
            if not isinstance(value, Tensor) or not value.ndim or key == "step":
                continue
            require_shardable(value, f"{key} of {name}", parameter)
            if knows_shapes and value.shape != parameter.shape and not _is_factored(key, value, parameter):
                shapes = f"{tuple(value.shape)} in the file, {tuple(parameter.shape)} in the model"
                raise misfit(f"{key} of {name} is {shapes}")


def _is_factored(key: Hashable, value: Tensor, parameter: Tensor) -> bool:
    """Tells whether this is Adafactor's statistic of the parameter's rows or columns."""
    sizes = zip(value.shape, parameter.shape, strict=False)
    return key in ("row_var", "col_var") and all(size in (1, full) for size, full in sizes)
