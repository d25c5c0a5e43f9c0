"""The strategy for a Trainer. It hands each of Lightning's hooks to the part that does the work."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

import lightning.pytorch as pl
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.strategies import Strategy, StrategyRegistry
from torch.distributed.tensor.parallel import ParallelStyle
from torch.optim import Optimizer
from torch.utils.data import DataLoader, SequentialSampler
from typing_extensions import override

from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._base.options import BUFFER_BYTES, IO_TIMEOUT, Options, ReadFrom, WriteFrom, as_duration
from lightning_tp_ckpt._checkpoint.arguments import InitialWeights, weight_files
from lightning_tp_ckpt._comm.transport.connect import connect_peers
from lightning_tp_ckpt._parallel.dims import Degrees, sizes_of
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._storage.files import Location
from lightning_tp_ckpt._trainer import callbacks, plugins
from lightning_tp_ckpt._trainer.boundaries import Boundaries
from lightning_tp_ckpt._trainer.common import CommonStrategy
from lightning_tp_ckpt._trainer.compat import runs
from lightning_tp_ckpt._trainer.restoring import Restorer, note_weights
from lightning_tp_ckpt._trainer.resume.state import ResumeState
from lightning_tp_ckpt._trainer.saving import Saver
from lightning_tp_ckpt._trainer.sharding import TrainerSharding, is_sharded, refuse_sync_batchnorm
from lightning_tp_ckpt._trainer.signals import Signals
from lightning_tp_ckpt._trainer.step_hooks import StepHooks


class TensorParallelStrategy(CommonStrategy, StepHooks):
    """Tensor, data and pipeline parallelism that resumes from, and saves, one ordinary checkpoint.

    Args:
        tensor_parallel_size: Ranks that share each layer. "auto": what is left of the world if `data_parallel_size`
            is given, else one node's devices.
        data_parallel_size: Replicas of the model. "auto": what is left of the world.
        pipeline_parallel_size: Stages. Above 1, the mesh gains a "pipeline_parallel" axis.
        fsdp_size: Replicas that share one copy of the weights, by FSDP2. "auto": all. Fewer than all: HSDP.
        tp_plan: Module pattern to style, or "auto" to find a plan from the model's structure. With `None`,
            `configure_model` shards.
        check_plan: Whether to compare each kind of block with its unsharded computation, on the first batch.
        sequence_parallel: Whether a rank holds only its part of the sequence between the parallel layers.
        loss_parallel: Whether logits stay cut by vocabulary, and cross-entropy runs on the shards.
        activation_checkpointing: Whether to recompute each repeated block in the backward pass.
        compile: Whether to `torch.compile` each repeated block. A dict gives its arguments.
        initial_weights: Weights to start from: one source, or a list in which later ones override earlier ones. A dict
            gives them by submodule. On a resume they fill what the checkpoint lacks.
        exclude_frozen_parameters: Whether checkpoints leave out the frozen weights that are still as `initial_weights`
            gave them. A resume checks that it gets the same ones.
        prefix: Cut from the keys of a weight file. Without one, a prefix is found if exactly one fits.
        preprocess_fn: Edits a weight file's state dict, once, on rank 0.
        read_from: Who reads the checkpoint: "rank0", one rank per "node", "all", or "striped": an equal part for each
            rank that sees it.
        write_from: Who writes it: "rank0", or "striped": an equal part for each rank that sees the target.
        buffer_bytes: The most host memory that a rank spends on a transfer.
        verify: Whether to check a torch file's CRCs while reading it.
        async_save: Whether to write in the background, after a snapshot.
        save_distributed_checkpoint: Whether to write Lightning's sharded folder instead of one file.
        io_timeout: How long ranks wait for a reader or writer that makes no progress.
        sync_batches: Whether the ranks of a replica compare their batches and generators before each step, and take
            the first rank's if they differ.
        process_group_backend: The torch.distributed backend; by default that of the device.
        timeout: Bounds collective calls, and the transfers themselves.
    """

    def __init__(
        self,
        *,
        tensor_parallel_size: int | Literal["auto"] = "auto",
        data_parallel_size: int | Literal["auto"] = "auto",
        pipeline_parallel_size: int = 1,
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
        async_save: bool = False,
        save_distributed_checkpoint: bool = False,
        io_timeout: timedelta | float = IO_TIMEOUT,
        sync_batches: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        super().__init__(
            Degrees(
                data=data_parallel_size, tensor=tensor_parallel_size, fsdp=fsdp_size, pipeline=pipeline_parallel_size
            ),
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
            save_distributed_checkpoint=save_distributed_checkpoint,
            process_group_backend=process_group_backend,
        )
        self._async_save = async_save
        self._make_parts()

    def _make_parts(self) -> None:
        self._restorer = Restorer(self, self._options, self._files)
        self._saver = Saver(
            self, self._options, self._async_save, self._save_distributed_checkpoint, self._files.excludes_frozen
        )

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what belongs to a run, whose process groups and threads cannot be copied."""
        of_run = "_dims", "_training", "_trained", "_run", "_sharding", "_until_sharded", "_restorer", "_saver"
        return {name: value for name, value in super().__getstate__().items() if name not in of_run}

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_parts()

    # Setting up

    @override
    def _configure_launcher(self) -> None:
        runs.surround_runs(self, self._running)

    @contextlib.contextmanager
    def _running(self, trainer: pl.Trainer, module: pl.LightningModule | None) -> Iterator[None]:
        """Surrounds one `fit`, `validate`, `test` or `predict`. All that is attached to the Trainer comes off here."""
        self._check_before_launch(self.precision_plugin)
        if self._save_distributed_checkpoint:
            plugins.refuse_sharded(self.checkpoint_io)
        if module is not None and runs.has_trained(module):
            note_weights(module)
        runs.surround_dumps(trainer, self._saver.dump)
        with contextlib.ExitStack() as self._run:
            self._restorer.attach(trainer, self._run, self._before_restore)
            yield

    @override
    def setup_environment(self) -> None:
        self._setup_distributed()
        module, trainer, mesh = self._module, self._module.trainer, runs.mesh_of(self._module)
        if mesh is not None and is_sharded(module) and sizes_of(mesh) != (sizes := self._axis_sizes()):
            raise ValueError(f"this module is already sharded for {sizes_of(mesh)}; build a new one for {sizes}")
        dims = self._connect(mesh, background=self._async_save or plugins.is_async(self.checkpoint_io))
        runs.give_mesh(module, dims.mesh)
        training = self._start_training(self._sync_batches, self._run)
        self._sharding = TrainerSharding(trainer, dims, self._recipe)
        self._until_sharded = self._run.enter_context(contextlib.ExitStack())
        self._until_sharded.enter_context(self._sharding.intercept())
        self._run.enter_context(runs.wrap_sampler_choice(trainer, self._needs_distributed_sampler))
        callbacks.watch(trainer, dims, self._run)
        if trainer.state.fn == "fit":
            self._restorer.resume_state = ResumeState(trainer, training, self._run)
        signals = Signals(trainer, self._options.io_timeout, self._saver.wait)
        self._run.enter_context(Boundaries(trainer, signals).watching())

    def _needs_distributed_sampler(
        self, by_default: Callable[[DataLoader[object]], bool], loader: DataLoader[object]
    ) -> bool:
        """Lightning's sampler always shuffles, so a single replica keeps its own, and with it the order of one device.

        Pipeline stages draw different random numbers, and can shuffle alike only with Lightning's.
        """
        assert self._dims is not None
        stages_shuffle = self._dims.stages.size > 1 and not isinstance(loader.sampler, SequentialSampler)
        return by_default(loader) and (self._dims.readers.size > 1 or stages_shuffle)

    def _before_restore(self) -> None:
        """Runs after `configure_model` and the callbacks' `setup`."""
        self._until_sharded.close()
        self._saver.watch(self._run)

    @override
    @without_collection()
    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        holders = self._sharding.finish(self._restorer.filled)
        self._restorer.filled = []
        connect_peers(self._module, self._options, self.node_rank)
        self._watch_steps(holders)
        if trainer.state.fn == "fit":
            refuse_sync_batchnorm(trainer, holders.dims)
            self.setup_optimizers(trainer)
            self._watch_optimizers()
        self.setup_precision_plugin()

    @override
    def teardown(self) -> None:
        try:
            self._saver.wait()
        finally:
            super().teardown()

    # Training

    @override
    def on_train_start(self) -> None:
        note_weights(self._module)
        self._on_loop_start()
        self._saver.start_local(self._run, self._restorer.resume_state, self._restorer.local_resume)

    @override
    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        self._saver.tell_loggers()

    # Loading

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True

    @override
    def load_checkpoint(self, checkpoint_path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        self._saver.wait()
        return self._restorer.open(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._restorer.load_weights(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:  # type: ignore[override]
        self._restorer.load_optimizers(checkpoint)

    # Saving

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._saver.module_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._saver.optimizer_state(optimizer, Strategy.optimizer_state(self, optimizer))

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Location, storage_options: object = None) -> None:
        self._saver.save(checkpoint, filepath, self._restorer.resume_state, storage_options)

    @override
    def remove_checkpoint(self, filepath: str | os.PathLike[str]) -> None:
        self._saver.remove(filepath)


StrategyRegistry.register(
    "tensor_parallel", TensorParallelStrategy, "Tensor parallelism from one checkpoint", override=True
)
