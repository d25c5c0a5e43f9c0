"""Takes values between a sharded tensor, this rank's share of it and the whole, differentiably to any order.

Each move is linear, so its gradient is another move. The ranks of a tensor-parallel axis compute the same loss. Those
of a data-parallel axis each compute their own, so a gradient that reaches shards along such an axis is their mean.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from lightning_tp_ckpt._deferred.tensor import real
from lightning_tp_ckpt._parallel.dims import DATA_AXIS
from lightning_tp_ckpt._parallel.styles.collectives import needs_grad, paired
from lightning_tp_ckpt._parallel.whole.edits import Writes, count_edit
from lightning_tp_ckpt._parallel.whole.meeting import meet
from lightning_tp_ckpt._sharding import layout
from lightning_tp_ckpt._sharding.boxes import Shape
from lightning_tp_ckpt._sharding.dtensors import all_reduce, gather_whole, own_part

T = TypeVar("T")

FSDP_AXES = weakref.WeakKeyDictionary[DeviceMesh, int]()  # how many of a mesh's first axes FSDP2 has added
FSDP_PARAMETERS = weakref.WeakValueDictionary[int, Any]()  # FSDP2's records, by the id of a parameter or its copy


class _Thread(threading.local):
    """What this thread is running.

    Attributes:
        in_step: An optimizer's own code, whose plain tensors are equal on all ranks, and which wants plain results.
        meets: Code that some ranks may skip.
        counts_edits: Code whose writes may differ between the ranks: all but torch's and transformers' optimizers.
        draws_slices: Initialisers, whose random fills need not give one device's very numbers.
    """

    in_step = False
    meets = counts_edits = True
    draws_slices = False


THREAD = _Thread()


class Form(NamedTuple):
    """All of a sharded tensor but its values. `name` is that of the parameter which it comes from."""

    kind: Any
    name: str
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: Shape
    spec: object = None  # torch's own record of the tensor that the form was taken from, which is slow to make

    @staticmethod
    def of(tensor: Any) -> "Form":
        kind, name = tensor.__class__, getattr(tensor, "whole_name", "a DTensor")
        return Form(kind, name, tensor.device_mesh, tensor.placements, tensor.shape, layout.spec_of(tensor))

    def fits(self, tensor: Tensor) -> bool:
        """Returns whether `tensor` is a DTensor of which each rank holds the same elements."""
        if not isinstance(tensor, DTensor) or tensor.placements != self.placements or tensor.shape != self.shape:
            return False
        return tensor.device_mesh is self.mesh or tensor.device_mesh == self.mesh

    def replicated(self, shape: Sequence[int]) -> "Form":
        return self._replace(placements=(Replicate(),) * self.mesh.ndim, shape=tuple(shape))

    def around(self, share: Tensor, stride: Shape | None = None) -> Any:
        """Returns the tensor of which this rank holds `share`, outside autograd."""
        tensor: Any = layout.wrap_as(self.kind, share, self.mesh, self.placements, self.shape, stride, self.spec)
        tensor.whole_name = self.name
        return tensor

    def part_of(self, tensor: Tensor) -> Tensor:
        """Returns this rank's part of a tensor of this shape, outside autograd. One cut otherwise is gathered."""
        if self.fits(tensor):
            return layout.local(tensor).detach()
        return real(own_part(gather_whole(tensor), self.mesh, self.placements))

    def meet(self, action: str, axes: Sequence[int] | None = None) -> None:
        if THREAD.meets and self.mesh.get_coordinate() is not None:
            axes = layout.sharded_axes(self.placements) if axes is None else axes
            meet(f"{action} of {self.name}", map(self.mesh.get_group, axes))


def is_sharded(value: object) -> bool:
    """Returns whether this is a tensor that no rank holds whole."""
    return isinstance(value, DTensor) and not all(placement.is_replicate() for placement in value.placements)


def share_of(tensor: DTensor) -> Tensor:
    """Returns this rank's own memory as a plain tensor."""
    if not needs_grad(tensor):
        return layout.local(tensor)
    form = Form.of(tensor)
    return paired(tensor, form.part_of, functools.partial(_around, form, None))


def wrapped(share: Tensor, form: Form, stride: Shape | None = None) -> Any:
    """Returns the tensor of which this rank holds `share`."""
    if not share.requires_grad:
        return form.around(share, stride)
    return paired(share, functools.partial(_around, form, stride), form.part_of)


def _around(form: Form, stride: Shape | None, share: Tensor) -> Tensor:
    return form.around(share.detach() if stride else share.detach().contiguous(), stride)


def gathered(value: T, action: str = "a use") -> T | Tensor:
    """Returns a DTensor's values as a plain tensor, and anything else as it is. A replicated one is not copied."""
    if not isinstance(value, DTensor):
        return value
    if not is_sharded(tensor := layout.current(value)):
        return share_of(tensor)
    form = Form.of(tensor)
    if not tensor.is_meta:
        form.meet(action)
    return paired(tensor, _gather, functools.partial(_scatter, _settled(form)))


def scattered(whole: Tensor, form: Form) -> Any:
    """Returns a copy of this rank's part of a plain tensor, as a sharded one."""
    form = _settled(form)
    return paired(whole, lambda tensor: form.around(form.part_of(tensor)), _gather)


def scattered_gradient(grad: Tensor, form: Form) -> Any:
    """Shards the plain gradient that this rank's loss has given a sharded tensor."""
    form.meet("the gradient", [axis for axis in data_axes(form.mesh) if not form.placements[axis].is_replicate()])
    return paired(grad, functools.partial(_scatter, form), _gather)


def _settled(form: Form) -> Form:
    return form._replace(placements=tuple(Replicate() if p.is_partial() else p for p in form.placements))


def _gather(tensor: Tensor) -> Tensor:
    return gather_whole(tensor).detach()


def _scatter(form: Form, whole: Tensor) -> Tensor:
    return form.around(form.part_of(_mean(form, layout.sharded_axes(form.placements), gather_whole(whole))))


def summed(part: Tensor, form: Form, axes: Sequence[int]) -> Tensor:
    """Returns the sum of the ranks' parts along these axes of the form's mesh."""

    def add(tensor: Tensor) -> Tensor:
        return all_reduce(tensor.detach().clone(memory_format=torch.contiguous_format), form.mesh, axes)

    return paired(part, add, functools.partial(_mean, form, axes))


def data_axes(mesh: DeviceMesh) -> list[int]:
    """Returns the axes along which the ranks have different batches."""
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    return [axis for axis, name in enumerate(names) if name == DATA_AXIS or axis < FSDP_AXES.get(mesh, 0)]


def _mean(form: Form, cut_axes: Sequence[int], grad: Tensor) -> Tensor:
    """Averages over the replicas the gradient of a result that has come from shards along `cut_axes`."""
    axes, grad = data_axes(form.mesh), grad.detach()
    if set(axes).isdisjoint(cut_axes):
        return grad
    for axis in axes:
        grad = all_reduce((grad / form.mesh.size(axis)).contiguous(), form.mesh, [axis])
    return grad


class _Overwritten(torch.autograd.Function):
    """Gives a tensor the history of the values that have been written to it."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, values: Tensor) -> Tensor:
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def note_write(target: DTensor, share: Tensor) -> None:
    """Tells autograd that `share`, which is the target's own memory, has been changed in place."""
    Writes.count += is_sharded(target)
    if THREAD.counts_edits:
        count_edit(target)
    if needs_grad(share):
        _Overwritten.apply(target, wrapped(share, Form.of(target)))
    else:
        torch.autograd.graph.increment_version(target)


def write_back(target: DTensor, whole: Tensor) -> None:
    """Gives the target the values, and the history, of what `gathered` has returned for it."""
    if not is_sharded(target):
        note_write(target, whole)
        return
    layout.copy_share(target, whole)
    place = zip(target.placements, target.device_mesh.get_coordinate() or (), strict=False)
    if any(placement == Partial() and position for placement, position in place):
        layout.local(target).zero_()  # the first rank alone holds the new value of a pending sum
    if needs_grad(whole):
        _Overwritten.apply(target, scattered(whole, Form.of(target)))
    note_write(target, whole.detach())
