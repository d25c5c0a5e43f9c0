"""Guards those of transformers' own methods that would go wrong on a sharded model."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.generators import set_torch_state, torch_state
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._integrations.transformers.models import is_model
from lightning_tp_ckpt._parallel.whole.meeting import meet
from lightning_tp_ckpt._parallel.whole.moves import data_axes


def guard_methods(root: nn.Module) -> None:
    """Wraps the methods on each model in `root`. The wrappers stay, as the shards do."""
    for model in filter(is_model, modules_in(root)):
        for name, guard in _GUARDS.items():
            if hasattr(type(model), name) and name not in vars(model):
                guarded = functools.partial(guard, name)
                vars(guarded).update(__wrapped__=getattr(type(model), name), __name__=name, __module__=__name__)
                vars(model)[name] = types.MethodType(guarded, model)  # Fabric's mark_forward_method takes only methods


def _resize(name: str, model: Any, /, *args: object, **kwargs: object) -> object:
    table = model.get_position_embeddings() if "position" in name else model.get_input_embeddings()
    layers = [*(table if isinstance(table, tuple) else [table]), "token" in name and model.get_output_embeddings()]
    is_sharded = any(isinstance(p, DTensor) for layer in layers if layer for p in layer.parameters())
    if is_sharded and any(value is not None and not isinstance(value, bool) for value in (*args, *kwargs.values())):
        raise ValueError(f"{name} cannot change a layer that is sharded. Call it before the model is sharded.")
    return getattr(type(model), name)(model, *args, **kwargs)


def _tie(name: str, model: Any, /, *args: object, **kwargs: object) -> object:
    ties: Callable[..., dict[str, str]] = getattr(model, "get_expanded_tied_weights_keys", lambda **_: {})
    for keys in ties(all_submodels=True).items():
        pair = [model.get_parameter_or_buffer(key) for key in keys]
        if pair[0] is not pair[1] and any(isinstance(tensor, DTensor) for tensor in pair):
            raise ValueError(f"{name} cannot tie {keys[0]} to {keys[1]} once one is sharded. Tie them before that.")
    return getattr(type(model), name)(model, *args, **kwargs)


def _generate(name: str, model: Any, /, *args: Any, **kwargs: Any) -> object:
    """Gives the ranks that share the model one generator, so that they sample the same tokens."""
    shards = (parameter for parameter in model.parameters() if isinstance(parameter, DTensor))
    if (shard := next((p for p in shards if len(data_axes(p.device_mesh)) < p.device_mesh.ndim), None)) is not None:
        config = kwargs.get("generation_config", args[1] if len(args) > 1 else None)
        limits = (getattr(each, "max_time", None) for each in (config, model.generation_config))
        if kwargs.get("max_time", next(filter(None, limits), None)) is not None:
            raise ValueError(
                "generate cannot take max_time on a sharded model, whose ranks must stop at the same token. "
                "Use max_new_tokens."
            )
        _share_generator(shard.device_mesh, model.device)
    return getattr(type(model), name)(model, *args, **kwargs)


def _share_generator(mesh: DeviceMesh, device: Any) -> None:
    meet("generate on a sharded model", [group := mesh.get_group(mesh.ndim - 1)])
    dist.broadcast(state := torch_state(device).to(mesh.device_type), group=group, group_src=0)
    set_torch_state(state.cpu(), device)


_GUARDS: dict[str, Callable[..., object]] = {
    "resize_token_embeddings": _resize,
    "resize_position_embeddings": _resize,
    "tie_weights": _tie,
    "generate": _generate,
    "_get_static_cache_init_shape": lambda *_: None,  # the cache then takes this rank's heads as they come
}
