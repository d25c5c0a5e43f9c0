"""Shards a LightningModule, once, and brings its replicas into agreement."""

import contextlib
from collections.abc import Iterable
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.names import PlainNames, parameter_names
from lightning_tp_ckpt._checkpoint import order
from lightning_tp_ckpt._lightning import patches, private
from lightning_tp_ckpt._parallel import meta, randomness, replicas
from lightning_tp_ckpt._parallel.mesh import DATA, PIPELINE, TENSOR, group_of
from lightning_tp_ckpt._parallel.ties import keeping_ties
from lightning_tp_ckpt._parallel.tp_plan import Plan, apply_where_matched, require_matched

_SHARDED = "_tp_ckpt_sharded"


def is_sharded(module: pl.LightningModule) -> bool:
    return getattr(module, _SHARDED, False)


class Sharding:
    """For one run. Whoever calls `configure_model` first, the Trainer or WeightAveraging, also applies the plan."""

    def __init__(self, trainer: pl.Trainer, mesh: DeviceMesh, plan: Plan | None) -> None:
        self._trainer, self._mesh, self._plan = trainer, mesh, plan
        self._module = module = trainer.lightning_module
        self._device = trainer.strategy.root_device
        self._configure_model = module.configure_model if is_overridden("configure_model", module) else None
        self._from_init = {id(buffer): buffer for buffer in module.buffers()}
        self._done = False
        if self._configure_model is None and plan is None and mesh[TENSOR].size() > 1 and not _has_shards(module):
            raise ValueError("nothing shards this model: pass tp_plan to the strategy, or override configure_model")

    def intercept(self) -> contextlib.AbstractContextManager[None]:
        # A function, which deepcopy shares; it would copy a bound method's object, and the Trainer with it.
        def configure_model() -> None:
            self._shard()

        return patches.replaced(self._module, "configure_model", configure_model)

    def _shard(self) -> None:
        if self._done:
            return
        self._done, module = True, self._module
        if not is_sharded(module):
            self._configure()
            setattr(module, _SHARDED, _has_shards(module) or PIPELINE in (self._mesh.mesh_dim_names or ()))
        self._trainer.precision_plugin.convert_module(module)
        if private.averagers(self._trainer):  # the callback copies the model now, so it must be whole and right
            self.finish(())

    def _configure(self) -> None:
        module, stages = self._module, group_of(self._mesh, PIPELINE)
        ties: dict[int, list[str]] = {}
        if stages is not None:
            order.remember(module, map(PlainNames(module), module.state_dict()))
            for name, parameter in parameter_names(module).items():
                ties.setdefault(id(parameter), []).append(name)
        unmatched: list[str] = []
        with _on_all_ranks():
            with keeping_ties(module, self._mesh[TENSOR]):
                if self._configure_model is not None:
                    self._configure_model()
            if any(isinstance(inner, FullyShardedDataParallel) for inner in module.modules()):
                raise TypeError("FullyShardedDataParallel is not supported; use torch.distributed.fsdp.fully_shard")
            if self._plan is not None:
                unmatched = apply_where_matched(module, self._mesh, self._plan, lenient=stages is not None)
            randomness.realign_after_uneven_shards(module, self._mesh[TENSOR])
        if stages is not None:
            trainable = {name for name, parameter in parameter_names(module).items() if parameter.requires_grad}
            everyone: list[Any] = [None] * stages.size()
            dist.all_gather_object(everyone, (unmatched, trainable), stages)
            unmatched = [pattern for pattern in unmatched if all(pattern in theirs for theirs, _ in everyone)]
            if self._trainer.state.fn == "fit":
                _refuse_shared([names for _, names in everyone], ties.values())
        require_matched(unmatched)

    def finish(self, loaded: Iterable[Tensor]) -> None:
        """Gives every tensor that no checkpoint has filled its memory and its values, the same in all its copies."""
        module, mesh = self._module, self._mesh
        seed = self._trainer.strategy.broadcast(torch.initial_seed())
        from_init = {name for name, buffer in module.named_buffers() if id(buffer) in self._from_init}
        with _on_all_ranks():
            meta.materialize(module, self._device)
            if any(tensor.device != self._device for tensor in meta.named_tensors(module).values()):
                module.to(self._device)
            meta.initialize(module, seed)
        state = module.state_dict(keep_vars=True)  # also makes FSDP2 return to its shards
        saved, skipped = {id(value) for value in state.values()}, set(map(id, loaded))
        tensors = dict((*module.named_parameters(), *module.named_buffers()))
        tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) not in skipped}
        replicas.copy_within_meshes(tensors)
        replicas.copy_along_axis(tensors, mesh, DATA)
        # A table that configure_model made, and that no checkpoint holds, may be meant for this rank's heads alone.
        replicas.copy_along_axis({n: t for n, t in tensors.items() if id(t) in saved or n in from_init}, mesh, TENSOR)


def _has_shards(module: pl.LightningModule) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in module.parameters())


@contextlib.contextmanager
def _on_all_ranks() -> Any:
    """A refusal that concerns one pipeline stage or one shard is raised everywhere. Other errors end the process."""
    failure: Exception | None = None
    try:
        yield
    except (ValueError, CheckpointError) as error:
        failure = error
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, failure and (isinstance(failure, ValueError), str(failure)))
    if failure is not None:
        raise failure
    for is_value_error, text in filter(None, everyone):
        raise (ValueError if is_value_error else CheckpointError)(text)


def _refuse_shared(stages: list[set[str]], ties: Iterable[list[str]]) -> None:
    groups = [*ties, *([name] for name in sorted(set().union(*stages)))]
    for names in groups:
        if sum(1 for held in stages if held.intersection(names)) > 1:
            raise ValueError(
                f"{format_list(names, separator=' and ')}: one trainable weight is on several pipeline stages, "
                "whose copies would drift apart. Untie it, freeze it, or keep it on one stage."
            )
