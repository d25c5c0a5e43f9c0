"""Shards a LightningModule, once, and brings its replicas into agreement."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import timedelta

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.names import PlainNames, parameter_names
from lightning_tp_ckpt._checkpoint import order
from lightning_tp_ckpt._lightning import patches, private
from lightning_tp_ckpt._parallel import meta, replicas
from lightning_tp_ckpt._parallel.failures import on_all_ranks
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.mesh import DATA, PIPELINE, TENSOR, HostGroups, first_object, gather_objects
from lightning_tp_ckpt._parallel.ties import keeping_ties
from lightning_tp_ckpt._parallel.tp_plan import Plan, apply_where_matched, require_matched

_SHARDED = "_tp_ckpt_sharded"


def is_sharded(module: pl.LightningModule) -> bool:
    return getattr(module, _SHARDED, False)


class Sharding:
    """For one run. Whoever calls `configure_model` first, the Trainer or WeightAveraging, also applies the plan."""

    def __init__(
        self, trainer: pl.Trainer, mesh: DeviceMesh, host: HostGroups, plan: Plan | None, timeout: timedelta
    ) -> None:
        self._trainer, self._mesh, self._host, self._plan, self._timeout = trainer, mesh, host, plan, timeout
        self._module = module = trainer.lightning_module
        self._device = trainer.strategy.root_device
        self._configure_model = module.configure_model if is_overridden("configure_model", module) else None
        self._common_buffers: set[str] = set()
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
            before = {(owner, name): buffer for _, owner, name, buffer in _buffers(module)}
            self._configure()
            kept = (key for key, owner, name, now in _buffers(module) if _is_kept(before.get((owner, name)), now))
            self._common_buffers = set(kept)  # by name, since moving or casting a module replaces its buffers
            setattr(module, _SHARDED, _has_shards(module) or PIPELINE in (self._mesh.mesh_dim_names or ()))
        self._trainer.precision_plugin.convert_module(module)
        if private.averagers(self._trainer):  # the callback copies the model now, so it must be whole and right
            self.finish(())

    def _configure(self) -> None:
        module, stages = self._module, self._host.along.get(PIPELINE)
        ties: dict[int, list[str]] = {}
        if stages is not None:
            order.remember(module, map(PlainNames(module), module.state_dict()))
            for name, parameter in parameter_names(module).items():
                ties.setdefault(id(parameter), []).append(name)
        unmatched: list[str] = []
        with on_all_ranks(self._mesh, self._timeout):
            with keeping_ties(module, self._mesh[TENSOR]):
                if self._configure_model is not None:
                    self._configure_model()
            if any(isinstance(inner, FullyShardedDataParallel) for inner in module.modules()):
                raise TypeError("FullyShardedDataParallel is not supported; use torch.distributed.fsdp.fully_shard")
        if self._plan is not None:
            with on_all_ranks(self._mesh, self._timeout):
                unmatched = apply_where_matched(module, self._mesh, self._plan, lenient=stages is not None)
        if stages is not None:
            trainable = {name for name, parameter in parameter_names(module).items() if parameter.requires_grad}
            everyone = gather_objects((unmatched, trainable), stages)
            unmatched = [pattern for pattern in unmatched if all(pattern in theirs for theirs, _ in everyone)]
            if self._trainer.state.fn == "fit":
                _refuse_shared([names for _, names in everyone], ties.values())
        require_matched(unmatched)

    def finish(self, loaded: Iterable[Tensor]) -> Holders:
        """Gives every tensor that no checkpoint has filled its memory and its values, the same in all its copies."""
        module, host = self._module, self._host
        seed = first_object(torch.initial_seed(), host.world)
        loaded_ids = set(map(id, loaded))
        filled = {name for name, tensor in meta.named_tensors(module).items() if id(tensor) in loaded_ids}
        with on_all_ranks(self._mesh, self._timeout):
            meta.materialize(module, self._device)
            # Modules may hold tensors that are neither parameters nor buffers and that `to` moves, as metrics do.
            if self._device.type != "cpu" or not all(t.is_cpu for t in meta.named_tensors(module).values()):
                module.to(self._device)
            meta.initialize(module, seed)
        saved = set(map(id, module.state_dict(keep_vars=True).values()))  # also makes FSDP2 return to its shards
        holders = Holders(module, self._mesh, host.world, self._timeout)
        tensors = {n: t for n, t in (*module.named_parameters(), *module.named_buffers()) if n not in filled}
        if lazy := [name for name, tensor in tensors.items() if is_lazy(tensor)]:
            if DATA in host.along:
                raise ValueError(
                    f"{format_list(lazy)}: each replica would give these lazy tensors values of its own. "
                    "Run a dummy batch through the model before fitting it."
                )
            tensors = {n: t for n, t in tensors.items() if not is_lazy(t)}  # they will draw from equal generators
        # A table that configure_model made, and that no checkpoint holds, may be meant for this rank's heads alone.
        common = self._common_buffers
        if TENSOR in host.along:
            common = common.intersection(*gather_objects(common, host.along[TENSOR]))
        copies = {DATA: tensors, TENSOR: {n: t for n, t in tensors.items() if id(t) in saved or n in common}}
        unlike = [
            f"{name} is not a DTensor over {axis!r}, so it must have the same shape on all those ranks"
            for axis, held in copies.items()
            for name in replicas.unlike_along_axis(held, holders, host, axis)[:1]
        ]
        for problems in filter(None, gather_objects(unlike, host.world)):
            raise ValueError(problems[0])
        replicas.copy_within_meshes(tensors)
        for axis, held in copies.items():
            replicas.copy_along_axis(held, holders, axis)
        return holders


def _has_shards(module: pl.LightningModule) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in module.parameters())


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each buffer's full name, its module, its name there, and itself."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            yield f"{path}.{name}".lstrip("."), module, name, buffer


def _is_kept(before: Tensor | None, now: Tensor) -> bool:
    """Whether `configure_model` left a buffer as it was, or only moved or cast it."""
    if before is now:
        return True
    if before is None or any(type(t) is not Tensor or t.is_meta or t.layout != torch.strided for t in (before, now)):
        return False
    return torch.equal(before.to(now), now)


def _refuse_shared(stages: list[set[str]], ties: Iterable[list[str]]) -> None:
    groups = [*ties, *([name] for name in sorted(set().union(*stages)))]
    for names in groups:
        if sum(1 for held in stages if held.intersection(names)) > 1:
            raise ValueError(
                f"{format_list(names, separator=' and ')}: one trainable weight is on several pipeline stages, "
                "whose copies would drift apart. Untie it, freeze it, or keep it on one stage."
            )
