"""Shards a LightningModule, once, when `configure_model` is called."""

import contextlib
from collections.abc import Iterable

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.names import PlainNames, parameter_names
from lightning_tp_ckpt._checkpoint.keys import order
from lightning_tp_ckpt._parallel.blocks.fsdp_passes import passes_of
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._parallel.shard_model import ShardedModel, has_shards, shard_model
from lightning_tp_ckpt._parallel.tp_plan import describe_unmatched
from lightning_tp_ckpt._trainer.compat import averaging, patches, runs
from lightning_tp_ckpt._trainer.compat.patches import is_overridden

_SHARDED = "_tp_ckpt_sharded"
_LENGTHS = {
    "train": "num_training_batches",
    "sanity_check": "num_sanity_val_batches",
    "validate": "num_val_batches",
    "test": "num_test_batches",
    "predict": "num_predict_batches",
}


def is_sharded(module: pl.LightningModule) -> bool:
    return getattr(module, _SHARDED, False)


class TrainerSharding:
    """Serves one run. Whoever calls `configure_model` first, the Trainer or WeightAveraging, also applies the plan."""

    def __init__(self, trainer: pl.Trainer, dims: ParallelDims, recipe: Recipe) -> None:
        self._trainer, self._dims, self._recipe = trainer, dims, recipe
        self._module = module = trainer.lightning_module
        self._configure_model = module.configure_model if is_overridden("configure_model", module) else None
        self._sharded, self._done = ShardedModel(module, [], set()), False
        if self._configure_model is None and recipe.tp_plan is None and dims.tensor.size > 1 and not has_shards(module):
            raise ValueError(
                "nothing shards this model: pass tp_plan to the strategy, or override configure_model. "
                "For replicas or fsdp_size alone, pass tensor_parallel_size=1."
            )

    def intercept(self) -> contextlib.AbstractContextManager[None]:
        # A function, which deepcopy shares; it would copy a bound method's object, and the Trainer with it.
        def configure_model() -> None:
            if not self._done:
                self._done = True
                self._shard()

        return patches.replaced(self._module, "configure_model", configure_model)

    def _shard(self) -> None:
        module = self._module
        if not is_sharded(module):
            if self._dims.stages.size > 1:
                self._shard_stage()
            else:
                self._sharded = shard_model(module, self._dims, self._recipe, before=self._configure_model)
            setattr(module, _SHARDED, self._dims.stages.size > 1 or has_shards(module))
        self._trainer.precision_plugin.convert_module(module)
        if (passes := passes_of(module)) is not None:
            passes.compute_in(torch.bfloat16 if self._trainer.precision == "bf16-mixed" else None)
        if averaging.averagers(self._trainer):  # the callback copies the model now, so it must be whole and right
            self.finish(())

    def _shard_stage(self) -> None:
        """Notes the unsplit model's keys and ties first, and afterwards judges all stages together."""
        module = self._module
        order.remember(module, map(PlainNames(module), module.state_dict()))
        ties: dict[int, list[str]] = {}
        for name, parameter in parameter_names(module).items():
            ties.setdefault(id(parameter), []).append(name)
        self._sharded = shard_model(module, self._dims, self._recipe, before=self._configure_model, lenient=True)
        if self._trainer.state.fn == "fit":
            trainable = {name for name, parameter in parameter_names(module).items() if parameter.requires_grad}
            _refuse_shared(self._dims.stages.gather(trainable), ties.values())
        first, *others = self._dims.stages.gather(self._sharded.unmatched)
        if unmatched := [pattern for pattern in first if all(pattern in theirs for theirs in others)]:
            raise ValueError(describe_unmatched(self._recipe.tp_plan, unmatched))

    def finish(self, loaded: Iterable[Tensor]) -> Holders:
        return self._sharded.make_ready(self._dims, self._trainer.strategy.root_device, loaded)


def refuse_uneven_loops(trainer: pl.Trainer, dims: ParallelDims) -> None:
    """Raises if the loop that is starting gives replicas that gather their weights together unequal work."""
    if passes_of(trainer.lightning_module) is None or (stage := trainer.state.stage) is None:
        return
    own = getattr(trainer, _LENGTHS[stage.value])
    if len(lengths := dict.fromkeys(map(str, dims.world.gather(own)))) > 1:
        raise ValueError(
            f"with fsdp_size, all replicas must take the same number of batches, and these have {format_list(lengths)}"
            ". Use torch's DistributedSampler, which pads, or pass fsdp_size=1 for this loop."
        )


def refuse_sync_batchnorm(trainer: pl.Trainer, dims: ParallelDims) -> None:
    """Raises for a setting that Lightning leaves to the strategy, and would apply over all ranks."""
    norms = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    is_asked = runs.syncs_layers(trainer) and dims.readers.size > 1
    if is_asked and any(isinstance(module, norms) for module in trainer.lightning_module.modules()):
        raise ValueError(
            "sync_batchnorm=True is not supported. In configure_model, call "
            'nn.SyncBatchNorm.convert_sync_batchnorm(self, self.device_mesh.get_group("data_parallel")) instead.'
        )


def _refuse_shared(stages: list[set[str]], ties: Iterable[list[str]]) -> None:
    groups = [*ties, *([name] for name in sorted(set().union(*stages)))]
    for names in groups:
        if sum(1 for held in stages if held.intersection(names)) > 1:
            raise ValueError(
                f"{format_list(names, separator=' and ')}: one trainable weight is on several pipeline stages, "
                "whose copies would drift apart. Untie it, freeze it, or keep it on one stage."
            )
