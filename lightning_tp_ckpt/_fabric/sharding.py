"""Shards each model that Fabric sets up, and keeps what else refers to it valid: its keys, and earlier optimizers."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.hooks import run_first
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import PlainNames, parameter_names
from lightning_tp_ckpt._checkpoint.keys.model_keys import versions_of, with_versions
from lightning_tp_ckpt._comm.control.lockstep import on_all_ranks
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._parallel.blocks.fsdp_passes import passes_of
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._parallel.shard_model import ShardedModel, has_shards, shard_model
from lightning_tp_ckpt._parallel.successors import is_replaced
from lightning_tp_ckpt._parallel.ties import tied_to_another
from lightning_tp_ckpt._parallel.tp_plan import describe_unmatched
from lightning_tp_ckpt._trainer.compat.fabric import unwrap_compiled

Parallelize = Callable[[Any, DeviceMesh], nn.Module]

_ORIGINAL_KEYS = "_tp_ckpt_original_keys"
_SHARDED = "_tp_ckpt_sharded"


class FabricSharding:
    """One plan serves all models, so a pattern is a mistake only if none has matched it by the time that one runs."""

    def __init__(
        self,
        dims: ParallelDims,
        device: torch.device,
        recipe: Recipe,
        parallelize: Parallelize | None,
        is_mixed: bool = False,
    ) -> None:
        self._is_mixed = is_mixed
        self._dims, self._device, self._recipe, self._parallelize = dims, device, recipe, parallelize
        plan = recipe.tp_plan
        self._unmatched: list[str] = [plan] if isinstance(plan, str) else list(plan or ())
        self._anything_shards = plan is not None or parallelize is not None or dims.tensor.size == 1
        self._earlier = weakref.WeakValueDictionary[int, nn.Module]()
        self._count = 0

    def shard(self, original: nn.Module, load: Callable[[nn.Module], Iterable[Tensor]]) -> tuple[nn.Module, Holders]:
        """Returns the model, ready to run. `load` may fill tensors once they are sharded, and says which."""
        self._anything_shards = self._anything_shards or has_shards(original)
        if not self._anything_shards:
            raise ValueError(
                "nothing shards this model: pass tp_plan or parallelize_fn to the strategy. "
                "For replicas or fsdp_size alone, pass tensor_parallel_size=1."
            )
        keys = _keys(original)
        with self._refusing_broken_ties(original):
            module, sharded = self._shard(original)
        model = sharded.model
        if (passes := passes_of(model)) is not None:
            passes.compute_in(torch.bfloat16 if self._is_mixed else None)
        with _seed_moved_by(self._count):
            holders = sharded.make_ready(self._dims, self._device, load(model), lenient=True)
        self._earlier[self._count], self._count = model, self._count + 1
        vars(original)[_SHARDED] = vars(model)[_SHARDED] = True
        if renamed := {key: keys.get(name, name) for name, key in _keys(model).items() if keys.get(name, name) != key}:
            vars(model)[_ORIGINAL_KEYS] = renamed
        if (blank := meta.still_blank(model)) and self._dims.world.index == 0:
            log.info(f"No reset_parameters() fills {format_list(blank)}: load or fill them before the model runs")
        if blank or self._unmatched:
            self._check_at_first_call(model)
        return module, holders

    def _shard(self, original: nn.Module) -> tuple[nn.Module, ShardedModel]:
        """Also returns what `parallelize_fn` has returned, which may be compiled."""
        is_new = _SHARDED not in vars(original)  # else it is a copy of a model that was set up
        module = original

        def parallelize() -> nn.Module:
            nonlocal module
            if is_new and self._parallelize is not None:
                module = self._parallelize(original, self._dims.mesh)
            if not isinstance(module, nn.Module):
                raise TypeError(f"parallelize_fn returned {type(module).__name__}, and must return the module")
            return unwrap_compiled(module)

        sharded = shard_model(
            original, self._dims, self._recipe if is_new else Recipe(), after=parallelize, lenient=True
        )
        if is_new:
            self._unmatched = [pattern for pattern in self._unmatched if pattern in sharded.unmatched]
        return module, sharded

    @contextlib.contextmanager
    def _refusing_broken_ties(self, model: nn.Module) -> Iterator[None]:
        """Raises if sharding has replaced a parameter that models share, since it does so in one of them only."""
        ids = {name: id(parameter) for name, parameter in parameter_names(model).items()}
        broken = {id(parameter) for parameter in model.parameters() if is_replaced(parameter)}
        yield
        with on_all_ranks("shard the model", self._dims.timeout):
            broken.update(id(p) for other in self._earlier.values() for p in other.parameters() if is_replaced(p))
            if names := [name for name in ids if ids[name] in broken]:
                raise tied_to_another(names)

    def require_ready(self, model: nn.Module) -> None:
        """Raises if the plan has a mistake, or if the model has tensors that were built on meta and never filled."""
        if self._unmatched:
            what = describe_unmatched(self._recipe.tp_plan, self._unmatched)
            raise ValueError(f"{what}\nIf that is for another model, set up all models before you run one.")
        if blank := meta.still_blank(model):
            raise meta.no_values(blank)

    def _check_at_first_call(self, model: nn.Module) -> None:
        def check(module: nn.Module, _: object) -> None:  # a function, which a deep copy of the model shares
            if not torch.compiler.is_compiling():  # a compiled model is checked at its first optimizer step
                self.require_ready(module)
                handle.remove()

        handle = run_first(model.register_forward_pre_hook(check))


def original_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns the state dict as on one device: its keys name all wrappers but those that `parallelize_fn` added."""
    state = model.state_dict()
    if blank := [name for name in meta.still_blank(model) if name in state]:
        raise meta.no_values(blank)
    if not (original := vars(model).get(_ORIGINAL_KEYS)):
        return state
    versions = OrderedDict((original.get(path, path), version) for path, version in versions_of(state).items())
    return with_versions({original.get(key, key): value for key, value in state.items()}, versions)


@contextlib.contextmanager
def _seed_moved_by(count: int) -> Iterator[None]:
    """Keeps two like models from starting out equal: first values follow from the seed and the tensors' names."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed((torch.initial_seed() + (count << 32)) % 2**64)
        yield


def _keys(model: nn.Module) -> dict[str, str]:
    """Returns the keys of the state dict and of its versions, by their plain names."""
    state, plain = model.state_dict(keep_vars=True), PlainNames(model)
    return {plain(key): key for key in (*versions_of(state), *state)}
