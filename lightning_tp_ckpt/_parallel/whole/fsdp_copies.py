"""Keeps FSDP2's gathered copies in step with its parameters, and refuses what it would silently drop.

That is a write to a copy, or another tensor in a parameter's place. A `record` is FSDP2's own, of one parameter.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.distributed.fsdp import FSDPModule

from lightning_tp_ckpt._base.memory import is_parameter, is_plain, version_of
from lightning_tp_ckpt._deferred.interception import DATA_WAS_USED
from lightning_tp_ckpt._parallel.whole.edits import edits_of
from lightning_tp_ckpt._parallel.whole.moves import FSDP_PARAMETERS
from lightning_tp_ckpt._sharding.layout import chunk, local

_SHOWN = "_tp_ckpt_shown"


@dataclass
class _Shown:
    """How things stood when FSDP2 put a copy into its module.

    Attributes:
        version: The copy's.
        writes: The parameter's.
        state: That of the unit, once a forward pass has used the copy.
    """

    version: int
    requires_grad: bool
    writes: tuple[int, ...]
    state: Any = None


def _writes_to(parameter: Tensor) -> tuple[int, ...]:
    with DisableTorchFunctionSubclass():
        return version_of(parameter), edits_of(parameter)


def is_stale(record: Any) -> bool:
    """Whether the parameter has been written to since the copy that its module shows was gathered."""
    return (shown := vars(record).get(_SHOWN)) is not None and shown.writes != _writes_to(record.sharded_param)


def note_forward(state: Any) -> None:
    for record in (record for group in groups_of(state) for record in group.fsdp_params if _SHOWN in vars(record)):
        vars(record)[_SHOWN].state = state


def is_left_over(tensor: Tensor) -> bool:
    """Whether it belongs to a unit whose forward pass has ended, and left the copies in the modules."""
    shown = vars(record).get(_SHOWN) if (record := FSDP_PARAMETERS.get(id(tensor))) is not None else None
    return shown is not None and shown.state is not None and shown.state._training_state.name == "IDLE"


def is_driven(left_over: Tensor) -> bool:
    """Whether the caller ends the backward pass by hand, as a pipeline schedule does. It may fill the copies itself."""
    context = vars(FSDP_PARAMETERS[id(left_over)])[_SHOWN].state._state_ctx
    return not context.is_last_backward or getattr(context, "manual_backward_finalization", False)  # of torch 2.16


def record_of(parameter: Tensor) -> Any:
    """Returns FSDP2's record of a parameter that it has sharded, and `None` for any other tensor, a copy too."""
    record = FSDP_PARAMETERS.get(id(parameter))
    return record if record is not None and record.sharded_param is parameter else None


def copy_of(parameter: Tensor) -> Tensor | None:
    """Returns the tensor that FSDP2 gives the layer in the place of this parameter, and takes the gradient from."""
    return None if (record := record_of(parameter)) is None else vars(record).get("_unsharded_param")


def parameter_behind(tensor: Tensor) -> Tensor:
    """Returns the parameter if this is its gathered copy, and else the tensor itself."""
    record = FSDP_PARAMETERS.get(id(tensor)) if FSDP_PARAMETERS else None
    return record.sharded_param if record is not None and vars(record).get("_unsharded_param") is tensor else tensor


def reshard(modules: Iterable[nn.Module]) -> list[Any]:
    """Returns FSDP2's units among these, without the copies that a forward pass with no backward pass has left."""
    units = [module for module in modules if isinstance(module, FSDPModule)]
    for unit in units:
        for group in groups_of(unit._get_fsdp_state()):
            if group._training_state.name == "FORWARD":  # which has raised. The root would keep its copies
                group._training_state = type(group._training_state).IDLE
        unit.reshard()
    return units


def groups_of(state: Any) -> list[Any]:
    """Returns the groups of records of a unit's state."""
    return vars(state).get("_fsdp_param_groups") or [*filter(None, [vars(state).get("_fsdp_param_group")])]


def has_failed_backward(state: Any) -> bool:
    """Whether a backward pass through the unit's model has raised. FSDP2 would then not finish any later one."""
    return state._state_ctx.post_backward_final_callback_queued and torch._C._current_graph_task_id() < 0


def drop_failed_backward(state: Any) -> None:
    """Ends that pass, and drops the gradients that it has not reduced."""
    for group in (group for other in state._state_ctx.all_states for group in groups_of(other)):
        group._training_state = type(group._training_state).IDLE
        for record in group.fsdp_params:
            _clear_unreduced(record, set_to_none=True)
    state._root_post_backward_final_callback()


def clear_hidden_gradients(shown: Iterable[Tensor], set_to_none: bool) -> None:
    """Completes a `zero_grad`, which sees either a parameter or its copy. Each may have a gradient."""
    for parameter in map(parameter_behind, shown):
        if copy_of(parameter) is not None:
            _clear(parameter, "grad", set_to_none)
            _clear_unreduced(FSDP_PARAMETERS[id(parameter)], set_to_none)


def _clear_unreduced(record: Any, set_to_none: bool) -> None:
    _clear(vars(record).get("_unsharded_param"), "grad", set_to_none)
    _clear(record, "unsharded_accumulated_grad", set_to_none)  # in torch 2.16, another name for that


def _clear(holder: object, name: str, set_to_none: bool) -> None:
    if (grad := getattr(holder, name, None)) is not None:
        setattr(holder, name, None) if set_to_none else local(grad).detach().zero_()


def follow_requires_grad(parameter: Tensor) -> None:
    """Freezes or thaws the copy with its parameter. FSDP2 does so at its next gather, which may be a pass too late."""
    if (copy := copy_of(parameter)) is not None and copy.requires_grad != parameter.requires_grad:
        copy.requires_grad = parameter.requires_grad


def before_showing(record: Any, parameter: Tensor) -> None:
    """Is called when FSDP2 is about to put the shard, or the gathered copy, into the module."""
    notes, name = vars(record), record.sharded_param.whole_name
    gathered = notes.get("_unsharded_param")
    if parameter is gathered:
        require_in_its_places(record)
        if _SHOWN not in notes:
            with DisableTorchFunctionSubclass():
                notes[_SHOWN] = _Shown(version_of(parameter), parameter.requires_grad, _writes_to(record.sharded_param))
                vars(parameter)[DATA_WAS_USED] = False
    elif _SHOWN in notes and gathered is not None:
        shown = notes.pop(_SHOWN)
        if gathered.requires_grad != shown.requires_grad:
            record.sharded_param.requires_grad = gathered.requires_grad
        with DisableTorchFunctionSubclass():
            is_written = version_of(gathered) != shown.version
        # A stale copy differs from its parameter anyway, so the use of its `data` proves nothing.
        may_differ = is_written or (
            vars(gathered).get(DATA_WAS_USED) and shown.writes == _writes_to(record.sharded_param)
        )
        if may_differ and _has_changed(record, local(gathered)):
            raise RuntimeError(
                f"{name} was changed while FSDP2 had gathered it, and FSDP2 would drop that change. Write to it "
                "outside the forward and backward pass, as in on_train_batch_end; after a forward pass alone, call "
                "the model's reshard() first. Or leave that layer out of FSDP2."
            )


def require_in_its_places(record: Any) -> None:
    """Raises unless every module that had the parameter still shows one of FSDP2's forms of it."""
    info = record._module_info
    forms = (vars(record).get(name) for name in ("sharded_param", "_unsharded_param", "_sharded_post_forward_param"))
    own = {id(form) for form in forms if form is not None}
    places = zip((info.module, *info.shared_modules), (info.param_name, *info.shared_param_names), strict=True)
    if not (is_parameter(record.sharded_param) and all(id(m._parameters.get(name)) in own for m, name in places)):
        raise RuntimeError(
            f"{record.sharded_param.whole_name} is under FSDP2, which would ignore the tensor that has been put in its "
            "place, as by torch.func.functional_call or a parametrisation. Write to the parameter instead, make the "
            "change before the model is sharded, or leave that layer out of FSDP2."
        )


def _has_changed(record: Any, gathered: Tensor) -> bool:
    """Tells whether the copy has other memory than FSDP2 gave it, or other values than this rank's shard."""
    shard, dim, place = local(record.sharded_param), record.fsdp_placement.dim, record.mesh_info
    if not (is_plain(shard) and is_plain(gathered)):
        return False
    if gathered.untyped_storage() is not record.all_gather_outputs[0].untyped_storage():
        return True
    own = gathered.narrow(dim, *chunk(gathered.shape[dim], place.shard_mesh_size, place.shard_mesh_rank))
    return bool(own.numel()) and not torch.allclose(own, shard.to(own), rtol=0, atol=0, equal_nan=True)
