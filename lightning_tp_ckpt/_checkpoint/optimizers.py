"""Loads optimizer state into sharded parameters, by name wherever the checkpoint has names."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.memory import Arena, without_collection
from lightning_tp_ckpt._base.names import parameter_names, unwrapped
from lightning_tp_ckpt._base.trees import tensors_in
from lightning_tp_ckpt._checkpoint import metadata, order
from lightning_tp_ckpt._checkpoint.load_session import LoadSession, ReadItem
from lightning_tp_ckpt._checkpoint.order import Groups
from lightning_tp_ckpt._deferred.sources import TensorSource
from lightning_tp_ckpt._sharding.layout import allocate_like, local, wrap

_PER_GROUP = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums")


def group_names(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[Groups]:
    """For each optimizer, the names in each of its groups. A parameter from outside the model gets its position."""
    names = {id(parameter): name for name, parameter in reversed(parameter_names(model).items())}
    result = []
    for optimizer in optimizers:
        count = itertools.count()
        groups = [group["params"] for group in optimizer.param_groups]
        result.append([[names.get(id(p), f"<parameter {i}>") for p, i in zip(g, count, strict=False)] for g in groups])
    return result


def state_tensors(states: Any) -> Iterable[Tensor]:
    """The per-parameter tensors in a list of optimizer state dicts."""
    dicts = [state.get("state") for state in states or () if isinstance(state, Mapping)]
    return (tensor for _, tensor in tensors_in(dicts))


def _misfit(cause: str) -> CheckpointError:
    return CheckpointError(
        f"its optimizer state does not fit: {cause}\n"
        "Build the optimizer as the saved run did, or load the weights alone (initial_weights in the strategy)."
    )


class OptimizerLoad:
    """Checks all optimizers and allocates their state; once `wants` is filled, `finish` installs it.

    `checkpoint` is rank 0's. `names` maps the file's keys, in order, to the model's.
    """

    def __init__(
        self,
        source: LoadSession,
        checkpoint: Any,
        names: Mapping[str, str],
        model: nn.Module,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self._optimizers = optimizers
        self._names = {unwrapped(key): name for key, name in names.items()}
        # torch's state dicts are ordered dicts, and the one that ModelParallelStrategy gathers is a plain one.
        gathered = isinstance(checkpoint, Mapping) and type(checkpoint.get("state_dict")) is dict
        found = (
            metadata.optimizer_states(checkpoint),
            metadata.metadata_of(checkpoint).get("optimizer_param_names"),
            gathered,
        )
        states, saved_names, self._gathered = source.publish(found, lambda tree: state_tensors(tree[0]), lazy=False)
        if states is None:
            raise CheckpointError("it holds no optimizer state\nLoad it without an optimizer.")
        if len(states) != len(optimizers):
            raise _misfit(f"the file has {len(states)} optimizers, and this run has {len(optimizers)}")
        own, parameters = group_names(model, optimizers), parameter_names(model)
        first = {id(parameter): name for name, parameter in reversed(parameters.items())}
        stages = source.control.distinct((own, {name: first[id(p)] for name, p in parameters.items()}))[0]
        self._first_name = {alias: name for _, aliases in stages for alias, name in aliases.items()}
        self._plans = []
        self.group_orders: list[list[int]] = []
        for number, (optimizer, state) in enumerate(zip(optimizers, states, strict=True)):
            if not isinstance(state, Mapping) or not {"state", "param_groups"} <= state.keys():
                raise _misfit(f"optimizer {number} has no 'state' and 'param_groups'")
            per_stage = [groups[number] for groups, _ in stages]
            recorded = saved_names[number] if saved_names and len(saved_names) == len(states) else None
            ids = self._identify(state, recorded, per_stage)
            self.group_orders.append(_pair_groups(state["param_groups"], ids, own[number], order.joined(per_stage)))
            self._plans.append((state, [[ids[name] for name in group] for group in own[number]]))
            _check_kind(optimizer, state["param_groups"])
            for group, listed in zip(optimizer.param_groups, own[number], strict=True):
                for parameter, name in zip(group["params"], listed, strict=True):
                    _check_shapes(optimizer, name, parameter, state["state"].get(ids[name], {}))

    def _identify(self, saved: Any, recorded: list[str] | None, stages: list[Groups]) -> dict[str, Hashable]:
        """For each parameter that the file's optimizer had, its id there."""
        groups = saved["param_groups"]
        ids = [saved_id for group in groups for saved_id in group["params"]]
        labels: list[Any] | None = None
        if all(isinstance(saved_id, str) for saved_id in ids):
            labels = ids
        elif recorded is not None and sorted(ids) == list(range(len(recorded))):
            labels = [recorded[saved_id] for saved_id in ids]
        elif all("param_names" in group for group in groups):  # torch keeps the names that it was given
            labels = [name for group in groups for name in group["param_names"]]
        elif len(stages) == 1:
            labels = self._as_stock_strategy_numbers(ids, list(saved["state"]), stages[0])
        named = [self._first_name.get(self._names.get(name, name), name) for name in map(unwrapped, labels or ())]
        live = {name for groups in stages for group in groups for name in group}
        if (
            labels is not None
            and len(named) == len(ids)
            and (set(named) == live or set(named) <= self._first_name.keys())
        ):
            return dict(zip(named, ids, strict=True))

        positional = order.unsplit_groups(stages, list(self._names.values()))
        if positional is None:
            raise _misfit(
                "the file numbers parameters by position, and their order in the unsplit optimizer cannot be known; "
                "every stage must have the same groups, and list each in the model's order"
            )
        sizes, saved_sizes = [len(group) for group in positional], [len(group["params"]) for group in groups]
        if sizes != saved_sizes:
            raise _misfit(f"its parameter groups have the sizes {saved_sizes}, and this optimizer's have {sizes}")
        flat = [name for group in positional for name in group]
        # Where a hook has renamed some keys, the others must still stand where the file says.
        if moved := [old for old, new in zip(named, flat, strict=False) if old != new and old in self._first_name]:
            raise _misfit(f"some of its parameters are unknown here, and others have moved: {format_list(moved)}")
        return dict(zip(flat, ids, strict=True))

    def _as_stock_strategy_numbers(self, ids: list[int], with_state: list[Any], live: Groups) -> list[str] | None:
        """The names, if the ids follow the model's order as in ModelParallelStrategy's files, not the optimizer's.

        That strategy also sorts each group, so with one group only the order of the state gives it away.
        """
        names = dict(enumerate(dict.fromkeys(self._first_name.values())))
        if not names.keys() >= set(ids):
            return None
        created = [names.get(saved_id) for saved_id in with_state]
        stateful = set(created)
        in_live_order = created == [name for group in live for name in group if name in stateful]
        renumbered = self._gathered and in_live_order and with_state != sorted(with_state)
        return [names[saved_id] for saved_id in ids] if renumbered or ids != list(range(len(ids))) else None

    @without_collection()
    def wants(self) -> list[ReadItem]:
        self._wants: list[ReadItem] = []
        self._state_dicts = []
        self._arena = Arena()
        for optimizer, (saved, ids), pairs in zip(self._optimizers, self._plans, self.group_orders, strict=True):
            known = {saved_id for group in saved["param_groups"] for saved_id in group["params"]}
            state = {key: self._place(v, None, key) for key, v in saved["state"].items() if key not in known}
            groups = []
            for live, paired, group_ids in zip(optimizer.param_groups, pairs, ids, strict=True):
                settings = {key: value for key, value in saved["param_groups"][paired].items() if key != "param_names"}
                groups.append(self._place(settings, None, "") | {"params": group_ids})
                for parameter, saved_id in zip(live["params"], group_ids, strict=True):
                    if saved_id in saved["state"]:
                        old = optimizer.state.get(parameter)
                        state[saved_id] = self._place(saved["state"][saved_id], parameter, "", old)
            self._state_dicts.append({**saved, "state": state, "param_groups": groups})
        return self._wants

    def finish(self) -> None:
        for optimizer, state_dict in zip(self._optimizers, self._state_dicts, strict=True):
            optimizer.load_state_dict(state_dict)

    def _place(self, value: Any, parameter: Tensor | None, key: Hashable, old: Any = None) -> Any:
        """`value` with a tensor to be filled in the place of each origin. State that is there already is reused."""
        if isinstance(value, TensorSource):
            tensor = _state_tensor(value, parameter, key, old, self._arena)
            self._wants.append((value, tensor))
            return tensor
        if isinstance(value, dict):
            old = old if isinstance(old, dict) else {}
            return {k: self._place(v, parameter, k, old.get(k)) for k, v in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._place(item, parameter, key) for item in value)
        return value


def _state_tensor(origin: TensorSource, parameter: Tensor | None, key: Hashable, old: Any, arena: Arena) -> Tensor:
    if parameter is None or key == "step":
        return torch.empty(origin.shape, dtype=origin.dtype, device="cpu")
    if origin.shape == parameter.shape:
        reusable = isinstance(old, Tensor) and (old.shape, old.dtype) == (parameter.shape, parameter.dtype)
        reusable = reusable and getattr(old, "placements", None) == getattr(parameter, "placements", None)
        if origin.dtype == parameter.dtype or (origin.dtype.is_floating_point and parameter.is_floating_point()):
            return old if reusable else allocate_like(parameter, arena=arena)
        return allocate_like(parameter).to(origin.dtype)
    whole = torch.empty(origin.shape, dtype=origin.dtype, device=local(parameter).device)
    if isinstance(parameter, DTensor) and origin.shape:  # such as Adafactor's row and column statistics
        return wrap(whole, parameter.device_mesh, [Replicate()] * parameter.device_mesh.ndim, origin.shape)
    return whole


def _pair_groups(saved: list[Any], ids: dict[str, Hashable], own: Groups, everywhere: Groups) -> list[int]:
    """For each of this rank's groups, the index of the saved group with the same parameters."""
    live = [name for group in everywhere for name in group]
    if lacking := [name for name in live if name not in ids]:
        raise _misfit(f"the saved optimizer did not have {format_list(lacking)}")
    if extra := sorted(ids.keys() - set(live)):
        raise _misfit(f"the saved optimizer also had {format_list(extra)}")
    group_of = {saved_id: index for index, group in enumerate(saved) for saved_id in group["params"]}
    found = [{group_of[ids[name]] for name in group} for group in own]
    taken = [index for indices in found for index in indices]
    if any(len(indices) > 1 for indices in found) or len(set(taken)) < len(taken) or len(own) > len(saved):
        raise _misfit("its parameter groups divide the parameters differently")
    spare = [index for index in range(len(saved)) if index not in taken]
    return [min(indices) if indices else spare.pop(0) for indices in found]


def _check_kind(optimizer: Optimizer, groups: list[Any]) -> None:
    # torch fills in the options that older releases lacked, but never these.
    defining = ("lr", "betas", "momentum", "alpha", "rho", "etas", "lambd", "lr_decay", "beta2_decay", "max_iter")
    if absent := [key for key in defining if key in optimizer.defaults and any(key not in group for group in groups)]:
        raise _misfit(f"it was not saved by {type(optimizer).__name__}, since its groups lack {format_list(absent)}")


def _check_shapes(optimizer: Optimizer, name: str, parameter: Tensor, state: Any) -> None:
    """torch's own optimizers keep state of the parameter's shape. Of others' state nothing is known."""
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, torch.optim.LBFGS):
        return
    for key, value in state.items():
        if isinstance(value, TensorSource) and value.shape and value.shape != parameter.shape:
            sizes = zip(value.shape, parameter.shape, strict=False)
            factored = key in ("row_var", "col_var") and all(size in (1, full) for size, full in sizes)
            if not factored and key != "step":
                raise _misfit(f"{key} of {name} is {value.shape} in the file, {tuple(parameter.shape)} in the model")


def reordered(state: Any, pairs: list[int]) -> Any:
    """A scheduler's state, with its per-group lists following the optimizer's groups to their new places."""
    if isinstance(state, list):
        return [reordered(item, pairs) for item in state]
    if not isinstance(state, dict) or pairs == list(range(len(pairs))):
        return state
    return {
        key: [value[i] for i in pairs] if key in _PER_GROUP and len(value) > max(pairs) else reordered(value, pairs)
        for key, value in state.items()
    }
