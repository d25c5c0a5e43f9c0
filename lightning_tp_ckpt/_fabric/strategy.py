"""The strategy for Fabric. It hands each of Fabric's hooks to the part that does the work."""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, Self, cast

import torch.distributed as dist
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.strategies import ModelParallelStrategy, Strategy
from lightning.fabric.utilities.types import Optimizable, ReduceOp
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._base.options import BUFFER_BYTES, IO_TIMEOUT, Options, ReadFrom, WriteFrom, as_duration
from lightning_tp_ckpt._checkpoint.arguments import InitialWeights, weight_files
from lightning_tp_ckpt._checkpoint.load import whole_tensors
from lightning_tp_ckpt._comm.transport.connect import connect_peers
from lightning_tp_ckpt._fabric import data, saving
from lightning_tp_ckpt._fabric.loading import Loader
from lightning_tp_ckpt._fabric.no_sync import NoSync
from lightning_tp_ckpt._fabric.sharding import FabricSharding, Parallelize, original_state_dict
from lightning_tp_ckpt._parallel.dims import Degrees
from lightning_tp_ckpt._parallel.optimizer_state import follow_parameters
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._sharding.dtensors import gather_whole
from lightning_tp_ckpt._storage.files import Location
from lightning_tp_ckpt._trainer import plugins
from lightning_tp_ckpt._trainer.common import CommonStrategy
from lightning_tp_ckpt._trainer.compat.fabric import set_no_backward_sync, unwrap_compiled
from lightning_tp_ckpt._training.clipping import parameters_of
from lightning_tp_ckpt._training.optimizers.steps import adapt_optimizer
from lightning_tp_ckpt._training.run import TrainingRun


class TensorParallelFabricStrategy(CommonStrategy, ModelParallelStrategy):
    """Tensor and data parallelism for Fabric, with the checkpoints of one device. Rank 0 alone needs the file.

    The arguments are those of `TensorParallelStrategy`, but for these.

    Args:
        parallelize_fn: Gets each model that is set up and the device mesh, after `tp_plan`, and returns the model.
        tp_plan: Module pattern to style, or "auto". Each model takes what matches it.
        initial_weights: Loaded into the first model that is set up. They also fill what a checkpoint lacks of it.
        prefix: Applies to `initial_weights` and to the file of `load_raw`, as `preprocess_fn` does.
        save_distributed_checkpoint: Must be false, since a save is always one file.
        sync_batches: Whether the ranks of a replica compare each batch of a loader that is set up, and their
            generators before each forward pass in training, and take the first rank's if they differ.
    """

    def __init__(
        self,
        parallelize_fn: Parallelize | None = None,
        data_parallel_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int | Literal["auto"] = "auto",
        *,
        fsdp_size: int | Literal["auto"] = 1,
        tp_plan: dict[str, str | ParallelStyle] | Literal["auto"] | None = None,
        check_plan: bool = True,
        sequence_parallel: bool = False,
        loss_parallel: bool = False,
        activation_checkpointing: bool = False,
        compile: bool | dict[str, Any] = False,
        initial_weights: InitialWeights = None,
        exclude_frozen_parameters: bool = False,
        prefix: str = "",
        preprocess_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        read_from: ReadFrom = "rank0",
        write_from: WriteFrom = "rank0",
        buffer_bytes: int = BUFFER_BYTES,
        verify: bool = True,
        save_distributed_checkpoint: bool = False,
        io_timeout: timedelta | float = IO_TIMEOUT,
        sync_batches: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        if parallelize_fn is not None and not callable(parallelize_fn):
            raise ValueError(f"parallelize_fn must be callable, not {parallelize_fn!r}; a plan goes in tp_plan")
        if save_distributed_checkpoint:
            raise ValueError(
                f"{type(self).__name__} saves one file, so save_distributed_checkpoint must be False. "
                'With write_from="striped", every rank writes a part of it.'
            )
        super().__init__(
            Degrees(data=data_parallel_size, tensor=tensor_parallel_size, fsdp=fsdp_size),
            Recipe(
                tp_plan=tp_plan,
                check_plan=check_plan,
                sequence_parallel=sequence_parallel,
                loss_parallel=loss_parallel,
                activation_checkpointing=activation_checkpointing,
                compile=compile,
            ),
            weight_files(prefix, preprocess_fn, initial_weights, exclude_frozen_parameters),
            Options(read_from, verify, buffer_bytes, as_duration("io_timeout", io_timeout), write_from=write_from),
            sync_batches,
            timeout,
            parallelize_fn=parallelize_fn,
            save_distributed_checkpoint=False,
            process_group_backend=process_group_backend,
        )
        self._parallelize = parallelize_fn

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of a model that was set up belongs to the same strategy, whose process groups cannot be copied."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the process groups out of a pickle, which a LightningModule's reference to its Fabric leads to."""
        launched = "_dims", "_sharding", "_training", "_no_sync", "_loader"
        state = {name: value for name, value in vars(self).items() if name not in launched}
        return state | {"_backward_sync_control": None}

    # Setting up

    @override
    def _configure_launcher(self) -> None:
        self._check_before_launch(self.precision)
        super()._configure_launcher()

    @override
    def setup_environment(self) -> None:
        Strategy.setup_environment(self)
        self._setup_distributed()
        if self._dims is not None:  # launched again
            return
        dims, device, is_mixed = self._connect(), self.root_device, isinstance(self.precision, MixedPrecision)
        self._training = TrainingRun(dims, device, low_precision=is_mixed, sync_batches=self._sync_batches)
        self._training.claim_mesh()
        self._sharding = FabricSharding(dims, device, self._recipe, self._parallelize, is_mixed)
        self._loader = Loader(self._options, self._files, self.node_rank, self._training.models_of, self.checkpoint_io)
        self._no_sync = NoSync(self._training.gradients)
        set_no_backward_sync(self, self._no_sync)

    def _launched(self) -> TrainingRun:
        if self._dims is None:
            raise RuntimeError(f"{type(self).__name__} has no ranks yet; call fabric.launch() first")
        return self._training

    @override
    @without_collection()
    def setup_module(self, module: nn.Module) -> nn.Module:
        self._launched().streams.align()
        module, holders = self._sharding.shard(module, functools.partial(self._loader.initial, device=self.root_device))
        model = unwrap_compiled(module)
        connect_peers(model, self._options, self.node_rank)
        self._training.add(model, holders).hook_own_loop()
        return module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._launched()
        follow_parameters(optimizer)
        adapt_optimizer(optimizer, self._training.gradients)
        self._training.gradients.adopt(parameters_of(optimizer))
        whole_tensors.accept_in_optimizer(optimizer)
        return optimizer

    @override
    def process_dataloader(self, dataloader: DataLoader[Any]) -> DataLoader[Any]:
        return data.for_replica(dataloader, self._launched())

    # Training

    @functools.wraps(Strategy.backward)  # Fabric forbids `loss.backward()` if it sees an override, and here it works
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: object, **kwargs: object) -> None:
        with contextlib.ExitStack() as stack:
            if self._dims is not None:
                self._no_sync.note_backward()
                stack.enter_context(self._training.gradients.backward(tensor))
            super().backward(tensor, module, *args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Optimizable, **kwargs: Any) -> object:
        for model in self._training.models_of(cast(Optimizer, optimizer)):
            self._sharding.require_ready(model)
        if kwargs.get("closure") is None:
            self._no_sync.require_reduced(cast(Optimizer, optimizer))
        return super().optimizer_step(optimizer, **kwargs)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self._no_sync.require_reduced(optimizer)
        return self._training.clip_by_norm(optimizer, max_norm, norm_type, error_if_nonfinite=error_if_nonfinite)

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._no_sync.require_reduced(optimizer)
        self._training.clip_by_value(optimizer, clip_val)

    @override
    def all_reduce(
        self, tensor: Tensor, group: dist.ProcessGroup | None = None, reduce_op: ReduceOp | str | None = "mean"
    ) -> Tensor:
        return super().all_reduce(cast(Tensor, gather_whole(tensor)), group, reduce_op)

    # Checkpoints

    checkpoint_io = Strategy.checkpoint_io  # the parent class refuses plugins

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return original_state_dict(module)

    @override
    def save_checkpoint(
        self,
        path: Location,
        state: dict[str, Any],
        storage_options: object = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        training = self._launched()
        convert = functools.partial(self._convert_stateful_objects_in_state, filter=filter or {})
        sink, frozen = plugins.sink(self.checkpoint_io, path, storage_options), self._files.excludes_frozen
        saving.save(path, data.unwrapped(state), convert, training, self._options, self.node_rank, sink, frozen)

    @override
    def load_checkpoint(
        self,
        path: Location,
        state: nn.Module | Optimizer | dict[str, Any] | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        self._launched()
        if isinstance(state, nn.Module | Optimizer):
            self._loader.load_raw(path, state, strict, weights_only)
            return {}
        if state is not None and not isinstance(state, dict):
            raise TypeError(f"state must be a dict, a module or an optimizer, not {type(state).__name__}")
        values, remainder = self._loader.load(path, data.unwrapped(state or {}), strict, weights_only, self.device_mesh)
        if state is not None:
            state.update(values)
        return remainder
