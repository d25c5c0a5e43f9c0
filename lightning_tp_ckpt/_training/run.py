"""Sets up what makes sharded models train as one device does: for a Trainer, for Fabric and for plain loops."""

import contextlib

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from lightning_tp_ckpt._base.hooks import run_first
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._comm.control.gloo import sparse_groups
from lightning_tp_ckpt._comm.control.group import collective_timeout
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.passes import begin_pass
from lightning_tp_ckpt._parallel.plans.kinds import watchers_in
from lightning_tp_ckpt._parallel.plans.watch import if_whole
from lightning_tp_ckpt._parallel.replicas import BufferSync, copy_among, refuse_other_order
from lightning_tp_ckpt._sharding.draws import track_dtensors
from lightning_tp_ckpt._training import dropout
from lightning_tp_ckpt._training.batches import BatchSync
from lightning_tp_ckpt._training.clipping import Gradients, parameters_of
from lightning_tp_ckpt._training.gradient_driver import GradientDriver
from lightning_tp_ckpt._training.optimizers.steps import adapt_optimizers_of
from lightning_tp_ckpt._training.randomness import RandomStreams

_ATTRIBUTE = "_tp_ckpt_loop"
_PLAIN_RUNS = WeakIdKeyDictionary()  # by mesh; None for a strategy's


class TrainingRun:
    """Looks after the gradients, generators and batches of all models on one mesh. Every rank must construct it.

    Args:
        low_precision: Whether the models compute in 16 bits although their parameters have 32.
        sync_batches: Whether the ranks of a replica compare their batches and generators.
        in_trainer: See `GradientDriver`.
    """

    def __init__(
        self,
        dims: ParallelDims,
        device: torch.device,
        *,
        low_precision: bool,
        sync_batches: bool,
        in_trainer: bool = False,
    ) -> None:
        self.dims, self.device = dims, device
        self.gradients = GradientDriver(dims, low_precision=low_precision, in_trainer=in_trainer)
        self.streams = RandomStreams(dims, device)
        self.batch_sync = BatchSync(dims, self.streams, device) if sync_batches else None

    def claim_mesh(self) -> contextlib.ExitStack:
        """Tells `apply_tp_plan` that a strategy trains what is sharded on this mesh. Returns `track_dtensors`' undo."""
        _PLAIN_RUNS[self.dims.mesh] = None
        return track_dtensors(self.dims.mesh)

    def add(self, model: nn.Module, holders: Holders) -> "TrainedModel":
        """Takes the model and its modules out of any loop of the user's that they were in, and into this run."""
        for module in modules_in(model):
            if (earlier := vars(module).pop(_ATTRIBUTE, None)) is not None:
                earlier.close()
        self.streams.note_shared_seed()
        return TrainedModel(self, model, holders)

    def models_of(self, optimizer: Optimizer) -> list[nn.Module]:
        """Returns the models that have parameters in the optimizer."""
        return [own.model for own in self.gradients.by_model(parameters_of(optimizer))[0]]

    def clip_by_norm(
        self, optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, *, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Clips the optimizer's averaged gradients by their norm over all shards and stages, and returns that."""
        self.gradients.complete(parameters := parameters_of(optimizer))
        gradients = Gradients(parameters)
        norm = gradients.norm_over(self.dims.stages, norm_type, self.device)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The gradients' norm of order {norm_type} is non-finite, so they cannot be clipped. "
                "To scale them by it anyway, pass error_if_nonfinite=False."
            )
        gradients.clip_norm(max_norm, norm)
        return norm

    def clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        self.gradients.complete(parameters := parameters_of(optimizer))
        Gradients(parameters).clip_values(limit)


class TrainedModel(contextlib.ExitStack):
    """One model of a run. Closing it removes its hooks."""

    def __init__(self, run: TrainingRun, model: nn.Module, holders: Holders) -> None:
        super().__init__()
        self.run, self.sync_buffers = run, BufferSync(model, holders)
        self.gradients = run.gradients.add(model, holders)
        self.callback(self.gradients.close)
        self.enter_context(dropout.realigning_uneven_shards(model, run.dims.same_stream, run.device))
        dropout.mark_shards(model)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leaves it out of a copy of the model, since process groups cannot be copied."""
        return type(None), ()

    def hook_own_loop(self, *, is_ready: bool = True) -> None:
        """Hooks the model's forward pass and its optimizers' steps, for a loop that does not call us itself.

        Args:
            is_ready: False if its parameters may yet be moved or given memory, which would lose their hooks.
        """
        model, holders, dims = self.gradients.model, self.gradients.holders, self.run.dims
        vars(model)[_ATTRIBUTE] = self  # the model holds us, so that nothing of ours keeps a model alive
        # A model that is not cut may run on one rank alone.
        is_cut = any(isinstance(p, DTensor) and holders.group(p, dims.tensor) is None for p in model.parameters())
        self._aligns = is_cut and dims.same_stream.size > 1 and self.run.batch_sync is not None
        self._watchers = watchers_in(model)
        self.enter_context(run_first(model.register_forward_pre_hook(_before_forward, with_kwargs=True)))
        self.gradients.on_step = self._on_step
        adapt_optimizers_of(model)
        if is_ready:
            self.gradients.watch()

    def before_forward(self, arguments: object) -> None:
        """Parts the replicas' streams only now, so that they initialise weights and split data alike until then."""
        self.gradients.watch()
        track_dtensors(self.run.dims.mesh)
        self.run.streams.branch_off()
        if self._aligns:
            group, given = self.run.dims.same_stream.group.group_name, if_whole(arguments, self._watchers)
            if not begin_pass(group, given, self.run.streams.checksum()):
                self.run.streams.follow_first()

    def _on_step(self) -> None:
        self.sync_buffers()
        self.run.streams.branch_off()  # for a model that is compiled whole, or called by other methods


def _before_forward(model: nn.Module, *arguments: object) -> None:
    if model.training and not torch.compiler.is_compiling() and (trained := vars(model).get(_ATTRIBUTE)) is not None:
        with _disable_current_modes():  # selective checkpointing must see the same operators when it recomputes
            trained.before_forward(arguments)


def join_plain_loop(model: nn.Module, mesh: DeviceMesh) -> None:
    """Makes a model that `apply_tp_plan` has sharded train as under a strategy, as far as `mesh` tells the layout."""
    dropout.mark_shards(model)
    adapt_optimizers_of(model)
    root = mesh._get_root_mesh()
    layout = root if mesh.ndim > 1 else mesh
    if _PLAIN_RUNS.get(root, ...) is None or layout.size() < dist.get_world_size():
        return
    if layout not in _PLAIN_RUNS:
        with sparse_groups(dist.get_world_size()):
            dims = ParallelDims(layout, collective_timeout(), overlaps=False)
        _PLAIN_RUNS[layout] = TrainingRun(dims, torch.device(layout.device_type), low_precision=True, sync_batches=True)
    run = _PLAIN_RUNS[layout]
    refuse_other_order(model, run.dims)
    holders = run.gradients.bare_holders
    ready = [p for p in model.parameters() if p.device.type == mesh.device_type and not nn.parameter.is_lazy(p)]
    for peers in (run.dims.replicas, run.dims.tensor):
        copy_among(peers, ready, holders)
    run.add(model, holders).hook_own_loop(is_ready=False)
