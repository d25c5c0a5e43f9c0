"""Lets a sharded model's own `load_state_dict` take whole tensors, such as those of `fabric.load(path)`."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.names import modules_in, own_tensors
from lightning_tp_ckpt._parallel.whole.fsdp_copies import parameter_behind
from lightning_tp_ckpt._parallel.whole.tensor import WholeTensor
from lightning_tp_ckpt._sharding.dtensors import shard_whole


def accept_whole_entries(model: nn.Module) -> None:
    """Hooks each module that has a sharded tensor, unless it is hooked already."""
    for module in modules_in(model):
        is_sharded = any(isinstance(tensor, DTensor) for tensor in own_tensors(module).values())
        if is_sharded and _shard_entries not in _pre_hooks(module):
            module.register_load_state_dict_pre_hook(_shard_entries)


def has_other_pre_hooks(module: nn.Module) -> bool:
    """Whether someone else's hook runs before the module is loaded."""
    return any(hook is not _shard_entries for hook in _pre_hooks(module))


def _pre_hooks(module: nn.Module) -> list[object]:
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def _shard_entries(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object) -> None:
    """Does nothing in a load of ours, whose stand-ins are whole.

    With `assign=True` a parameter takes the entry's memory and stays itself, since FSDP2, the other holders of a tied
    weight and the averaging of gradients would all go on with the old one.
    """
    for name, shown in own_tensors(module).items():
        tensor, value = None if shown is None else parameter_behind(shown), state.get(key := prefix + name)
        if not (isinstance(tensor, DTensor) and isinstance(value, Tensor) and value.shape == tensor.shape):
            continue
        if not isinstance(value, DTensor):
            state[key] = shard_whole(value, tensor.device_mesh, tensor.placements)
        if metadata.get("assign_to_params_buffers") and isinstance(tensor, WholeTensor) and name in module._parameters:
            tensor.data, state[key] = state[key], tensor
