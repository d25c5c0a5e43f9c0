"""The strategy's hooks around each step, which keep copies equal and make each sample count once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.types import ReduceOp
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.types import STEP_OUTPUT
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_tp_ckpt._base.trees import tensors_in
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.whole.meeting import without_time_limit
from lightning_tp_ckpt._parallel.whole.moves import gathered
from lightning_tp_ckpt._parallel.whole.tensor import CutActivation
from lightning_tp_ckpt._sharding.dtensors import gather_whole
from lightning_tp_ckpt._trainer.compat import patches, shared_draws, steps
from lightning_tp_ckpt._trainer.compat.patches import is_overridden
from lightning_tp_ckpt._trainer.sharding import refuse_uneven_loops
from lightning_tp_ckpt._training import metrics
from lightning_tp_ckpt._training.clipping import parameters_of
from lightning_tp_ckpt._training.optimizers.steps import adapt_optimizer, adapt_optimizers_of
from lightning_tp_ckpt._training.run import TrainedModel, TrainingRun

_LOOPS = ("train", "validation", "test", "predict")


class StepHooks(ModelParallelStrategy):
    """Drives a `TrainingRun` from Lightning's hooks. Outside a run they do what Lightning's do."""

    _dims: ParallelDims | None = None
    _training: TrainingRun | None = None
    _trained: TrainedModel | None = None  # once the module is sharded. Our patches come off with it

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _start_training(self, sync_batches: bool, stack: ExitStack) -> TrainingRun:
        """Begins a `fit`, `validate`, `test` or `predict`, before the module is sharded. It ends with `stack`."""
        assert self._dims is not None
        in_16_bits = "16" in self.precision_plugin.precision
        self._training = run = TrainingRun(
            self._dims, self.root_device, low_precision=in_16_bits, sync_batches=sync_batches, in_trainer=True
        )
        stack.callback(self._end_training)
        stack.enter_context(run.claim_mesh())
        stack.enter_context(without_time_limit())
        run.streams.align()
        return run

    def _end_training(self) -> None:
        trained, self._trained, self._training = self._trained, None, None
        if trained is not None:
            trained.close()

    def _watch_steps(self, holders: Holders) -> None:
        """Takes in the module, once it is sharded and has its values."""
        assert self._training is not None
        run = self._training
        self._trained = run.add(self._module, holders)
        self._trained.enter_context(run.streams.apart())
        shared_draws.watch(self._module.trainer, run, self._trained)
        # These hooks run between the comparison of the batches and the step, and may draw on one rank alone.
        hooked = [run.batch_sync is not None and self._is_hooked(f"on_{loop}_batch_start") for loop in _LOOPS]
        self._aligns = dict(zip(_LOOPS, run.dims.same_stream.maximum([*map(float, hooked)]), strict=True))
        self._trained.enter_context(steps.wrap_logged_values(self._module, gather_whole))
        self._on_loop_start()

    def _watch_optimizers(self) -> None:
        """Makes clipping and every optimizer's step work on shards and averaged gradients, for one `fit`.

        The clipping is patched, since the module may call the precision plugin's from anywhere.
        """
        assert self._trained is not None
        trained, run, precision = self._trained, self._trained.run, self.precision_plugin
        steps.move_optimizer_state(self._module.trainer)  # an optimizer may be older than the model's move
        for optimizer in self.optimizers:
            trained.enter_context(adapt_optimizer(optimizer, run.gradients))
        trained.callback(adapt_optimizers_of(self._module))
        trained.gradients.extra = lambda: parameters_of(*self.optimizers)
        trained.gradients.watch()
        trained.enter_context(patches.replaced(precision, "clip_grad_by_norm", run.clip_by_norm))
        trained.enter_context(patches.replaced(precision, "clip_grad_by_value", run.clip_by_value))
        if type(precision).clip_gradients is MixedPrecision.clip_gradients:
            # It refuses fused optimizers because they unscale gradients themselves, but bf16 has no scaler.
            clip = functools.partial(Precision.clip_gradients, precision)
            trained.enter_context(patches.replaced(precision, "clip_gradients", clip))

    def _is_hooked(self, hook: str) -> bool:
        owners = (self._module, *self._module.trainer.callbacks)  # type: ignore[attr-defined]
        return any(is_overridden(hook, owner) for owner in owners)

    def _on_loop_start(self) -> None:
        self._has_stepped = False
        if self._dims is not None:
            refuse_uneven_loops(self._module.trainer, self._dims)
        self._find_metrics()

    on_validation_start = on_test_start = on_predict_start = _on_loop_start

    def _find_metrics(self) -> None:
        dims = self._dims
        if dims is not None and dims.readers.size < dims.world.size:  # else torchmetrics is right to ask all ranks
            metrics.reduce_over_replicas(self._module.trainer, dims)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if (run := self._training) is not None:
            shared_draws.order_alike(dataloader, run.streams)
            shared_draws.seed_workers(dataloader, run.dims.readers.index * run.dims.tensor.size)
        return dataloader

    @override
    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> object:
        """Compares the batches of the Trainer's loops only, since any other caller may be on one rank alone."""
        if self._training and self._training.batch_sync and steps.current_hook(self._module) == "batch_to_device":
            batch = self._training.batch_sync(batch)
        return super().batch_to_device(batch, device, dataloader_idx)

    @override
    def training_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        is_manual = not self._module.automatic_optimization
        with self._step("train"):
            output = super().training_step(*args, **kwargs)
        if is_manual and self._trained is not None:
            self._trained.sync_buffers()
        return output

    @override
    def validation_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        with self._step("validation"):
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        with self._step("test"):
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: object, **kwargs: object) -> object:
        with self._step("predict"):
            output = super().predict_step(*args, **kwargs)
            if any(isinstance(tensor, CutActivation) for _, tensor in tensors_in(output)):  # one rank may use it later
                output = apply_to_collection(output, CutActivation, gathered)
            return output

    @contextmanager
    def _step(self, loop: str) -> Iterator[None]:
        """Surrounds the module's step. It may make metrics, which are found before the epoch's end computes them."""
        if self._trained is not None and self._aligns[loop]:
            self._trained.run.streams.align()
        yield
        if self._trained is not None and loop != "train":
            self._trained.gradients.reshard()
        if self._trained is not None and (not self._has_stepped or steps.is_last_batch(self._module.trainer)):
            self._has_stepped = True
            self._find_metrics()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        """Follows Lightning's own sequence, and averages the gradients before `on_after_backward` sees them."""
        if self._trained is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        self.pre_backward(closure_loss)
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self._module)
        with self._trained.run.gradients.backward(closure_loss):
            self.precision_plugin.backward(closure_loss, self._module, optimizer, *args, **kwargs)
        if self._module.automatic_optimization:
            self._trained.sync_buffers()
        closure_loss = self.precision_plugin.post_backward(closure_loss, self._module)
        self.post_backward(closure_loss)
        return closure_loss

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self._trained is None else self._trained.gradients.accumulating()

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], object], model: nn.Module | None = None, **kwargs: object
    ) -> object:
        """Completes the gradients right after `closure`, before the hooks and clipping that Lightning adds to it."""
        if self._trained is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        gradients, after_closure = self._trained.run.gradients, ExitStack()

        def then_complete() -> object:
            after_closure.close()  # a line search runs it again
            gradients.has_averaged = gradients.is_final = False
            loss = closure()
            # Under manual optimization anything may have added to them since the last pass that we saw.
            is_averaged = gradients.has_averaged and self._module.automatic_optimization
            gradients.before_step(parameters_of(optimizer), is_averaged)
            gradients.is_final = True
            after_closure.callback(setattr, gradients, "is_final", False)
            return loss

        with adapt_optimizer(optimizer, gradients), after_closure:
            return super().optimizer_step(optimizer, then_complete, model, **kwargs)

    @override
    def reduce(
        self, tensor: object, group: dist.ProcessGroup | None = None, reduce_op: ReduceOp | str | None = "mean"
    ) -> Tensor:
        """Reduces across replicas only by default, since the ranks of one replica all see the same samples."""
        if group is None and self._dims is not None:
            group = self._dims.readers.group
        return super().reduce(gather_whole(tensor), group, reduce_op)
