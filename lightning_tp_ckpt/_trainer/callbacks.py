"""Lets Lightning's callbacks that copy, compare or replace parameters work on shards, or refuses them at start-up."""

import contextlib
import functools
from collections.abc import Callable

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.names import named_tensors, parameter_names, unwrapped
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._parallel.whole.fsdp_copies import reshard
from lightning_tp_ckpt._sharding.layout import allocate_like, local
from lightning_tp_ckpt._sharding.unsharded import unsharded_deepcopy
from lightning_tp_ckpt._trainer.compat import averaging, patches

Hook = Callable[..., None]

_PRUNE_ELSEWHERE = "Prune the model on one device, and pass the result as initial_weights."
# A checkpoint holds the first stage's callbacks only, and these know nothing of the other stages' parameters.
_NOT_ON_STAGES = {
    StochasticWeightAveraging: "Use WeightAveraging.",
    BaseFinetuning: "Give the optimizer all parameters, and set requires_grad in on_train_epoch_start.",
    ModelPruning: _PRUNE_ELSEWHERE,
}


def watch(trainer: pl.Trainer, dims: ParallelDims, stack: contextlib.ExitStack) -> None:
    """Wraps those callbacks' hooks until `stack` closes. Call it before their `setup`.

    Raises:
        ValueError: for a callback that cannot train pipeline stages.
    """
    module, strategy = trainer.lightning_module, type(trainer.strategy).__name__
    is_staged = trainer.state.fn == "fit" and dims.stages.size > 1
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, alternative in _NOT_ON_STAGES.items():
            if is_staged and isinstance(callback, kind):
                raise ValueError(f"{strategy} does not support {kind.__name__} on pipeline stages. {alternative}")
        wrappers: dict[str, Hook] = {}
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging | BaseFinetuning):
            wrappers["on_validation_epoch_end"] = _after_resharding
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            wrappers["setup"] = functools.partial(_copying_fsdp, callback)
        if isinstance(callback, StochasticWeightAveraging):
            shard = functools.cache(functools.partial(_shard_average, callback, module))
            wrappers |= dict.fromkeys(("load_state_dict", "on_fit_start"), functools.partial(_after, shard))
        if isinstance(callback, ModelPruning):
            wrappers["on_fit_start"] = _unless_sharded
        for name, wrapper in wrappers.items():
            stack.enter_context(patches.wrapped(callback, name, wrapper))


def _after(first: Callable[[], None], hook: Hook, *args: object) -> None:
    first()
    hook(*args)


def _after_resharding(hook: Hook, trainer: pl.Trainer, module: pl.LightningModule) -> None:
    reshard(module.modules())
    hook(trainer, module)


# Averaging


def _copying_fsdp(callback: object, setup: Hook, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
    """Lets the callback copy the model to hold its average, which FSDP2's modules would refuse."""
    if isinstance(callback, WeightAveraging) and stage == "fit":
        module.configure_model()  # as it is about to, so that those modules exist now
    with contextlib.ExitStack() as stack:
        for inner in reshard(module.modules()):
            stack.enter_context(patches.replaced(inner, "__deepcopy__", functools.partial(unsharded_deepcopy, inner)))
        setup(trainer, module, stage=stage)


@torch.no_grad()
def _shard_average(callback: StochasticWeightAveraging, module: pl.LightningModule) -> None:
    """Gives the model's shards to the callback's copy, which was made before the model was sharded or had weights."""
    average = averaging.averaged_module(callback)
    live, copied = parameter_names(module), parameter_names(average)
    if odd := [a or b for a, b in zip([*live, ""], [*copied, ""], strict=False) if a != b]:
        raise ValueError(
            f"StochasticWeightAveraging copies the model before configure_model, which then adds or moves {odd[0]}. "
            "Build the layers in __init__, or use WeightAveraging."
        )
    tensors: dict[str, Tensor] = {unwrapped(name): tensor for name, tensor in named_tensors(module).items()}
    made: dict[int, Tensor] = {}
    for key, old in named_tensors(average).items():
        if (source := tensors.get(unwrapped(key))) is not None:
            if id(source) not in made:
                made[id(source)] = _host_copy(source, old)
            path, _, name = key.rpartition(".")
            setattr(average.get_submodule(path), name, made[id(source)])


def _host_copy(source: Tensor, like: Tensor) -> Tensor:
    """Copies `source` to the host, sharded as it is, with the class and dtype of `like`."""
    copy = allocate_like(source.detach().to(like.dtype), torch.device("cpu"))
    if not source.is_meta:  # a buffer that no checkpoint holds gets its values later, and the average never uses it
        local(copy).copy_(local(source))
    return nn.Parameter(copy, like.requires_grad) if isinstance(like, nn.Parameter) else copy


# Pruning


def _unless_sharded(hook: Hook, trainer: pl.Trainer, module: pl.LightningModule) -> None:
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        strategy = type(trainer.strategy).__name__
        raise ValueError(f"{strategy} does not support ModelPruning on a sharded model. {_PRUNE_ELSEWHERE}")
    hook(trainer, module)
