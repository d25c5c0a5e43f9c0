"""What the strategies for a Trainer and Fabric share: settings, checks, setting up the ranks, and collectives."""

from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._base.options import Options, as_duration
from lightning_tp_ckpt._checkpoint.arguments import WeightFiles
from lightning_tp_ckpt._comm.control.gloo import sparse_groups
from lightning_tp_ckpt._comm.control.group import collective_timeout
from lightning_tp_ckpt._comm.transport.connect import connect_side_groups
from lightning_tp_ckpt._parallel.dims import Degrees, ParallelDims, Size, build_mesh, sizes_of
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._parallel.whole.moves import gathered
from lightning_tp_ckpt._trainer.compat import runs

T = TypeVar("T")

_made: list[ParallelDims] = []


class CommonStrategy:
    """The first base of both strategies. The second is Lightning's or Fabric's `ModelParallelStrategy`."""

    # The second base has these.
    world_size: int
    num_processes: int
    root_device: torch.device
    _timeout: timedelta | None
    _data_parallel_size: Size
    _tensor_parallel_size: Size

    _dims: ParallelDims | None = None

    def __init__(
        self,
        degrees: Degrees,
        recipe: Recipe,
        files: WeightFiles,
        options: Options,
        sync_batches: bool,
        timeout: timedelta | None,
        **inherited: object,
    ) -> None:
        super().__init__(timeout=timeout and as_duration("timeout", timeout), **inherited)  # type: ignore[call-arg]
        self._degrees, self._recipe, self._sync_batches = degrees, recipe, sync_batches
        self._files, self._options = files, options

    def _axis_sizes(self) -> dict[str, int]:
        return self._degrees.resolve(self.world_size, self.num_processes)

    def _check_before_launch(self, precision: object) -> None:
        """Raises for sizes that do not fit the world, and for a scaler. Lightning refuses other precisions itself."""
        self._axis_sizes()
        if getattr(precision, "scaler", None) is not None:
            raise ValueError('precision="16-mixed" and its gradient scaler are not supported; use "bf16-mixed"')

    def _setup_distributed(self) -> None:
        with sparse_groups(self.world_size):
            super()._setup_distributed()  # type: ignore[misc]

    def _connect(self, mesh: DeviceMesh | None = None, *, background: bool = False) -> ParallelDims:
        """Makes the mesh and all groups, once the default group exists. Keeps `mesh` if it has the right sizes."""
        # Unless a timeout was chosen, keep that of the default group, which the script may have made itself.
        timeout = self._timeout if self._timeout and self._timeout != default_pg_timeout else collective_timeout()
        connect_side_groups(background=background, timeout=timeout)
        with sparse_groups(self.world_size):
            self._dims = self._shared_dims(mesh, timeout)
        runs.give_mesh(self, self._dims.mesh)
        self._data_parallel_size, self._tensor_parallel_size = self._dims.replicas.size, self._dims.tensor.size
        return self._dims

    def _shared_dims(self, mesh: DeviceMesh | None, timeout: timedelta) -> ParallelDims:
        """Makes the groups of a layout once in a process. They cannot end with a run, as its models still use them."""
        sizes, device_type = self._axis_sizes(), self.root_device.type
        sharers = self._degrees.sharers(sizes)
        _made[:] = [dims for dims in _made if dims.world.group is dist.group.WORLD]
        mesh = mesh if mesh is not None and sizes_of(mesh) == sizes else None
        for dims in _made:
            fits = dims.sizes == sizes and dims.mesh.device_type == device_type and dims.sharers.size == sharers
            if fits and dims.timeout == timeout and (mesh is None or mesh is dims.mesh):
                dims.world.group.set_timeout(timeout)
                return dims
        _made.append(ParallelDims(mesh or build_mesh(device_type, sizes, timeout), timeout, sharers=sharers))
        return _made[-1]

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Runs on the host, since callbacks such as `Timer` call it at every step and must not wait for the device."""
        if self._dims is None or not dist.is_initialized():
            return super().broadcast(obj, src)  # type: ignore[misc]
        return self._dims.world.broadcast(cast(T, gathered(obj, "a broadcast")), src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Runs on the host too."""
        if self._dims is None or not dist.is_initialized():
            return super().reduce_boolean_decision(decision, all)  # type: ignore[misc]
        any_yes, any_no = self._dims.world.maximum([bool(decision), not decision])
        return not any_no if all else bool(any_yes)
