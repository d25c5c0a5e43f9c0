"""The one way to shard a model: the user's code, the plan, the blocks' options, FSDP2, memory, values, equal copies."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.names import has_module, named_tensors, prefixed_modules
from lightning_tp_ckpt._comm.control.gloo_gathers import avoid_coalesced_gathers
from lightning_tp_ckpt._comm.control.lockstep import on_all_ranks
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._parallel.adapters import SHARDING_ADAPTERS
from lightning_tp_ckpt._parallel.aliases import aliases_in, refuse_training_apart
from lightning_tp_ckpt._parallel.blocks.fsdp_passes import passes_of
from lightning_tp_ckpt._parallel.blocks.fully_shard import shard_over_replicas
from lightning_tp_ckpt._parallel.blocks.running import run_blocks_by
from lightning_tp_ckpt._parallel.dims import TENSOR_AXIS, ParallelDims, sizes_of
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.plans.watch import remember_sizes
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._parallel.replicas import make_copies_equal
from lightning_tp_ckpt._parallel.styles.finishing import finish_styles
from lightning_tp_ckpt._parallel.successors import forwarding
from lightning_tp_ckpt._parallel.ties import TieKeeper
from lightning_tp_ckpt._parallel.tp_plan import apply_plan
from lightning_tp_ckpt._parallel.whole import meeting
from lightning_tp_ckpt._parallel.whole.entries import accept_whole_entries
from lightning_tp_ckpt._parallel.whole.heads import cut_logits
from lightning_tp_ckpt._parallel.whole.marking import mark_model, marking


@dataclass
class ShardedModel:
    """A model that is sharded, and may still be on the meta device. A load can fill it before `make_ready`."""

    model: nn.Module
    unmatched: list[str]  # the plan's patterns that match nothing
    older_buffers: set[str]  # they are meant to be equal on all ranks, unlike a table that the sharding code has made

    def make_ready(
        self, dims: ParallelDims, device: torch.device, loaded: Iterable[Tensor], *, lenient: bool = False
    ) -> Holders:
        """Gives each tensor that is not `loaded` memory, and values that are the same in all its copies.

        Every rank must call it. With `lenient`, a meta tensor that no initialiser fills stays blank, for a later load.
        """
        model, seed, loaded = self.model, dims.world.broadcast(torch.initial_seed()), list(loaded)
        ids = set(map(id, loaded))
        with on_all_ranks("initialise the model", dims.timeout):
            tensors = named_tensors(model).values()
            if not (all_loaded := ids.issuperset(map(id, tensors))):
                meta.materialize(model, device)
            # Modules may hold tensors that are neither parameters nor buffers and that `to` moves, as metrics do.
            if device.type != "cpu" or not all(tensor.is_cpu or tensor.is_meta for tensor in tensors):
                model.to(device)
            meta.initialize(model, seed, lenient=lenient)
            accept_whole_entries(model)
        return make_copies_equal(model, dims, loaded=ids, all_loaded=all_loaded, older_buffers=self.older_buffers)


def shard_model(
    model: nn.Module,
    layout: ParallelDims | DeviceMesh,
    recipe: Recipe,
    *,
    before: Callable[[], None] | None = None,
    after: Callable[[], nn.Module] | None = None,
    lenient: bool = False,
) -> ShardedModel:
    """Shards `model` in place. Tied weights stay tied, and an older optimizer can follow its parameters.

    Args:
        layout: A strategy's, on which all ranks fail together. Or the user's own mesh, which may leave ranks out.
        before: The user's code that precedes the plan. It keeps one pipeline stage, or shards in its own way.
        after: The user's code that follows the plan, and returns the model.
        lenient: Whether patterns may match nothing, since another stage or another model may have them.
    """
    mesh = layout.mesh if isinstance(layout, ParallelDims) else layout
    if mesh.ndim > 1 and TENSOR_AXIS not in sizes_of(mesh):
        raise ValueError(f"mesh must have one axis, or one named {TENSOR_AXIS!r}")
    if mesh.device_type == "cpu":
        avoid_coalesced_gathers()
    buffers = {(owner, name): buffer for _, owner, name, buffer in _buffers(model)}
    aliases = aliases_in(model)
    with forwarding(), TieKeeper(model, mesh[TENSOR_AXIS] if mesh.ndim > 1 else mesh) as ties, marking(model):
        if before is not None:
            remember_sizes(model)  # the user's code may divide counts of heads
            with _together(layout, ties):
                before()
                ties.tie_again()
                aliases += aliases_in(model)  # it may have built the layers
        with _together(layout, ties):
            plan, check = recipe.tp_plan, recipe.check_plan
            unmatched = [] if plan is None else apply_plan(model, plan, ties, lenient=lenient, check=check)
            if after is not None:
                result = after()
                ties.tie_again()
                model = ties.model = result
            if recipe.activation_checkpointing or recipe.compile is not False:
                run_blocks_by(recipe, model)
        groups = [ties.mesh.get_group()]
        if isinstance(layout, ParallelDims) and layout.sharers.size > 1 and passes_of(model) is None:
            groups.append(layout.sharers.group)
            with _together(layout, ties):
                shard_over_replicas(model, layout)
                ties.tie_again()
    with _together(layout, ties):
        refuse_training_apart(model, aliases)
        if recipe.loss_parallel:
            cut_logits(model, mesh)
        mark_model(model, expects_fsdp=isinstance(layout, DeviceMesh))
    with _together(layout, ties):  # its collective calls come first, when no rank can have failed unnoticed
        for group in groups:
            meeting.connect(group)
        finish_styles(ties, sequence_parallel=recipe.sequence_parallel)
        for adapter in SHARDING_ADAPTERS:
            adapter.after_sharding(model, mesh)
    now = _buffers(model) if buffers else ()
    older = {key for key, owner, name, buffer in now if _is_kept(buffers.get((owner, name)), buffer)}
    return ShardedModel(model, unmatched, older)


@contextlib.contextmanager
def _together(layout: ParallelDims | DeviceMesh, ties: TieKeeper) -> Iterator[None]:
    """Surrounds one step. A strategy's ranks then fail together. Those of the user's mesh make sure that all came."""
    if isinstance(layout, DeviceMesh):
        meeting.meet_routinely("apply_tp_plan", ties.mesh.get_group())
        yield
        return
    with on_all_ranks("shard the model", layout.timeout):
        yield
        if has_module(ties.model, FullyShardedDataParallel):
            raise TypeError("FullyShardedDataParallel is not supported; use torch.distributed.fsdp.fully_shard")


def has_shards(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Yields each buffer's full name, its module, its name there, and itself."""
    for prefix, module in prefixed_modules(model):
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield prefix + name, module, name, buffer


def _is_kept(before: Tensor | None, now: Tensor) -> bool:
    """Whether sharding has left a buffer as it was, or has only moved or cast it."""
    if before is now:
        return True
    if before is None or any(type(t) is not Tensor or t.is_meta or t.layout != torch.strided for t in (before, now)):
        return False
    return torch.equal(before.to(now), now)
