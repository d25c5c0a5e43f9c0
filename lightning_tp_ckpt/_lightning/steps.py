"""What surrounds each step of a run, so that copies stay equal and samples count once."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import lightning.pytorch as pl
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._lightning import metrics, private
from lightning_tp_ckpt._lightning.grad_sync import GradSync
from lightning_tp_ckpt._parallel import dropout
from lightning_tp_ckpt._parallel.batches import BatchSync
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.mesh import DATA, TENSOR, HostGroups, group_of, new_group_along, sizes_of
from lightning_tp_ckpt._parallel.replicas import BufferSync


class Groups:
    """The process groups that steps use besides the mesh's own. They are made at start-up, once for each mesh.

    Attributes:
        host: For agreeing without the device.
        gradients: The replicas again, for averaging alone: its calls may then fall anywhere between others.
    """

    def __init__(self, mesh: DeviceMesh, timeout: timedelta) -> None:
        self.mesh, self.timeout = mesh, timeout
        self.host = HostGroups(mesh, timeout)
        self.gradients: dist.ProcessGroup | None = None
        if sizes_of(mesh)[DATA] > 1:
            self.gradients = new_group_along(mesh, DATA, timeout)

    def may_overlap(self, model: nn.Module, holders: Holders) -> bool:
        """Whether gradients may be averaged while the backward pass is still running.

        FSDP2 makes calls across the replicas during that pass. One replica could start a bucket before such a call
        and another after it, and on CUDA two calls in different orders can block each other.
        """
        replicas = group_of(self.mesh, DATA)
        return replicas is not None and all(holders.group(p, DATA) is replicas for p in model.parameters())


class Steps:
    """For one `fit`, `validate`, `test` or `predict`, once the model is sharded. `stack` ends with the run."""

    def __init__(
        self, trainer: pl.Trainer, groups: Groups, holders: Holders, sync_batches: bool, stack: contextlib.ExitStack
    ) -> None:
        self._trainer, self._mesh, self._module = trainer, groups.mesh, trainer.lightning_module
        device, host = trainer.strategy.root_device, groups.host
        self._batch_sync = BatchSync(self._mesh, host, device) if sync_batches else None
        self._sync_buffers = BufferSync(self._module, holders, host)
        self._has_stepped = False
        overlaps = groups.may_overlap(self._module, holders)
        self.gradients = GradSync(trainer, self._mesh, holders, host, groups.gradients if overlaps else None)
        if TENSOR in host.along:
            stack.enter_context(dropout.watching_local_shards(self._module, host.along[TENSOR], device))
        stack.enter_context(private.wrap_logged_values(self._module, metrics.whole))
        self._find_metrics()

    def batch(self, batch: object) -> object:
        """Compares the batches of the Trainer's loops only, since any other caller may be on one rank alone."""
        from_loop = self._module._current_fx_name == "batch_to_device"
        return self._batch_sync(batch) if from_loop and self._batch_sync is not None else batch

    def on_loop_start(self) -> None:
        self._has_stepped = False
        self._find_metrics()

    def after_step(self) -> None:
        """Looks again for metrics, which a step may have made, before the hooks at the epoch's end compute them."""
        loop = self._trainer._active_loop
        progress = getattr(getattr(loop, "epoch_loop", loop), "batch_progress", None)
        if not self._has_stepped or getattr(progress, "is_last_batch", False):
            self._has_stepped = True
            self._find_metrics()

    def after_training_step(self) -> None:
        self.after_step()
        if not self._module.automatic_optimization:
            self.gradients.raise_problem()
            self._sync_buffers()

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        with self.gradients.backward(loss):
            yield
        if self._module.automatic_optimization:
            self._sync_buffers()

    def _find_metrics(self) -> None:
        if self._mesh.size() > sizes_of(self._mesh)[DATA]:  # else all ranks are replicas, as torchmetrics assumes
            metrics.reduce_over_replicas(self._trainer, self._mesh)
