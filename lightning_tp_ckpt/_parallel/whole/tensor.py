"""The class of a sharded parameter, and of all that comes from it. It acts as the whole tensor would on one device."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Any, NoReturn, cast

import torch
import yaml
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, TensorBase
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.memory import is_parameter
from lightning_tp_ckpt._deferred.interception import note_use_of_data
from lightning_tp_ckpt._deferred.tensor import Extras
from lightning_tp_ckpt._parallel.styles.collectives import needs_grad
from lightning_tp_ckpt._parallel.successors import Forwarder
from lightning_tp_ckpt._parallel.whole import edits, moves
from lightning_tp_ckpt._parallel.whole.calls import TorchCall, ViewOrigin
from lightning_tp_ckpt._parallel.whole.fsdp_copies import record_of
from lightning_tp_ckpt._parallel.whole.meeting import is_in_background
from lightning_tp_ckpt._parallel.whole.moves import Form, gathered, is_sharded
from lightning_tp_ckpt._parallel.whole.routing import (
    ASK_ABOUT_VALUES,
    after_requires_grad,
    as_dtensors,
    handler_of,
    run,
    run_as_dtensors,
)
from lightning_tp_ckpt._sharding import layout


def _unchecked(name: str, after_write: Callable[[Tensor], None] = lambda _: None) -> Any:
    """Returns an attribute that is read and set without the detour through `__torch_function__`."""
    field = getattr(TensorBase, name)

    def read(tensor: Tensor) -> object:
        with DisableTorchFunctionSubclass():
            return field.__get__(tensor)

    def write(tensor: Tensor, value: object) -> None:
        with DisableTorchFunctionSubclass():
            field.__set__(tensor, value)
        after_write(tensor)

    return property(read, write)


class WholeTensor(DTensor):
    """A DTensor that acts as the whole tensor. Any DTensor becomes one by `mark`.

    Attributes:
        whole_name: The parameter that it comes from, for errors.
        stays_dtensor: Whether a result that every rank has whole is a replicated DTensor, if no operand was plain.
        view_of: How it was taken from another one, if it is a view.
    """

    whole_name = "a sharded tensor"
    stays_dtensor = True
    view_of: ViewOrigin | None = None
    has_views = False

    # Loads and optimizers read these for thousands of tensors.
    shape: Any = property(attrgetter("_spec.tensor_meta.shape"))
    dtype: Any = property(attrgetter("_local_tensor.dtype"))
    device: Any = property(attrgetter("_local_tensor.device"))
    layout: Any = property(attrgetter("_local_tensor.layout"))
    is_cpu: Any = property(attrgetter("_local_tensor.is_cpu"))
    is_cuda: Any = property(attrgetter("_local_tensor.is_cuda"))
    is_meta: Any = property(attrgetter("_local_tensor.is_meta"))
    is_nested: Any = property(attrgetter("_local_tensor.is_nested"))
    is_sparse: Any = property(attrgetter("_local_tensor.is_sparse"))
    is_quantized: Any = property(attrgetter("_local_tensor.is_quantized"))
    ndim, is_leaf, grad_fn, _own_grad = map(_unchecked, ("ndim", "is_leaf", "grad_fn", "grad"))
    requires_grad = _unchecked("requires_grad", after_requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return NotImplemented if Forwarder in types else handler_of(func)(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Takes the operators that torch's own C++ code calls, as autograd does when it adds up gradients."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return args[0].detach()
        call = TorchCall.of(func, args, kwargs or {})
        gives_number = call.name in ("_local_scalar_dense", *ASK_ABOUT_VALUES)  # anomaly detection looks for NaNs so
        if gives_number or any(t.ndim and not isinstance(t, DTensor) for t in call.tensors):
            with torch.no_grad():
                return run(call)
        result = run_as_dtensors(call)
        if not any(type(tensor) is DTensor for tensor in call.tensors):
            for output in tensors_of(result):
                mark(output, next(t for t in call.tensors if isinstance(t, WholeTensor)).whole_name)
        return result

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, spec: Any, size: Any, stride: Any) -> DTensor:
        tensor = DTensor.__tensor_unflatten__(inner, spec, torch.Size(size), stride)
        tensor.__class__ = cls
        return tensor

    def __coerce_same_metadata_as_tangent__(self, flatten_spec: Any, expected_type: Any = None) -> Any:
        return self if flatten_spec[0] == self.placements and expected_type in (None, type(self)) else None

    def detach(self) -> Any:
        return self._alias(layout.local(self).detach())

    @property
    def data(self) -> Any:
        note_use_of_data(self)
        return self._alias(layout.local(self).data)

    @data.setter
    def data(self, value: Any) -> None:
        """Gives the tensor other memory, as on one device: whoever holds its old `data` keeps the old values."""
        if value.shape != self.shape:
            raise RuntimeError(
                f"{self.whole_name} is sharded, so its shape cannot change from {tuple(self.shape)} to "
                f"{tuple(value.shape)}. Do that before the model is sharded."
            )
        note_use_of_data(self)
        form, value, earlier = Form.of(self), value.detach(), edits.edits_of(self)
        if getattr(value, "view_of", None) is not None and not form.fits(value):
            value = value.clone()
        fits = form.fits(value) and value.is_contiguous()
        layout.rebind(self, value if fits else moves.scattered(gathered(value, "the assignment"), form))
        self.view_of, edits.Writes.count = None, edits.Writes.count + 1
        if (record := record_of(self)) is not None:
            table, name = record._module_info.module._parameters, record._module_info.param_name
            shown, table[name] = table[name], self  # FSDP2 looks for it there, where its gathered copy may be now
            record.reset_sharded_param()
            table[name] = shown
        edits.count_edit(self, earlier)

    def _alias(self, share: Tensor) -> Any:
        alias: Any = layout.wrap_like(share, self)
        self.has_views = alias.has_views = True
        if (view := self.view_of) is not None and view.is_copy:
            root = view.root.detach() if view.root.requires_grad else view.root
            alias.view_of = view._replace(root=root, seen=view.seen if view.is_outdated() else ViewOrigin.state(root))
        return alias

    @property
    def grad(self) -> Any:
        if (grad := self._own_grad) is None or isinstance(grad, WholeTensor):
            return grad
        if not isinstance(grad, DTensor):  # from the user's own `autograd.Function`
            self._own_grad = grad = moves.scattered_gradient(grad, Form.of(self))
        return mark(grad, f"the gradient of {self.whole_name}")

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._own_grad = _placed_like(Form.of(self), value) if value is not None else None

    @grad.deleter
    def grad(self) -> None:
        self._own_grad = None

    def storage(self) -> NoReturn:
        raise RuntimeError(
            f"{self.whole_name} is sharded, so no one storage holds it. To write weights to a file, call "
            "save_checkpoint on all ranks. For a plain tensor, call full_tensor() on all ranks."
        )

    def share_memory_(self) -> Any:
        layout.local(self).share_memory_()
        return self

    def is_shared(self) -> bool:
        return layout.local(self).is_shared()

    def register_hook(self, hook: Callable[[Any], Tensor | None]) -> Any:
        with DisableTorchFunctionSubclass():
            return super().register_hook(whole_hook(self.whole_name, hook))

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Does as DTensor does. The gradient is marked, so that autograd can add a plain one to it."""
        if (now := layout.current(self)) is not self:
            return now.to_local(grad_placements=grad_placements)
        if grad_placements is not None or not needs_grad(self) or any(p.is_partial() for p in self.placements):
            return super().to_local(grad_placements=grad_placements)
        share = moves.share_of(self)
        if "_is_param" in self.__dict__:
            share._is_param = True
        return share

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None, **options: Any
    ) -> DTensor:
        """Does as DTensor does, which `full_tensor` calls too. Fused parts come out in their order."""
        form, source = Form.of(self), cast(Any, layout.current(self))
        pairs = zip(form.placements, placements or (), strict=False)
        axes = [axis for axis, (old, new) in enumerate(pairs) if old != new and layout.sharded_dim(old) is not None]
        if axes and any(cut.parts for cut in layout.layout_of(self).cuts):
            source = moves.wrapped(gathered(source, "full_tensor"), form.replicated(form.shape))
        else:
            form.meet("full_tensor", axes)
        with as_dtensors([source]):
            return DTensor.redistribute(source, device_mesh, placements, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, so that one rank alone can print."""
        return super().__repr__() if is_sharded(self) else repr(layout.local(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.ndim and not self.is_meta else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the whole tensor, as a plain one. It goes to the host, since a pickler keeps all to its end."""
        try:
            if is_sharded(self) and is_in_background():
                raise RuntimeError(f"a save of {self.whole_name} gathers it, which a background thread cannot do")
            whole = gathered(self.detach().clone(), "a save")
        except RuntimeError as error:
            error.add_note("To write weights to a file, call save_checkpoint on all ranks.")
            raise
        whole = whole.cpu() if is_sharded(self) and not self.is_meta else whole
        attributes = {k: v for k, v in vars(self).items() if not (k.startswith("_") or hasattr(WholeTensor, k))}
        return Extras(is_parameter(self), self.requires_grad, attributes).put_on(whole).__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        copy = self.data.requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | vars(copy))
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        if self.view_of is not None or (_is_offset(self) and not is_parameter(self)):
            return self.detach().clone()
        with as_dtensors([self]):
            grad = self.grad if is_parameter(self) else None
            try:
                if grad is not None:  # the copy of a plain parameter has none
                    self.grad = None
                copy = self.__deepcopy__(memo)
            finally:
                if grad is not None:
                    self.grad = grad
        copy.__class__ = type(self)
        return copy


class CutActivation(WholeTensor):
    """An output of a layer that has been left in shards, such as logits. Results that are whole are plain."""

    whole_name = "the model's output"
    stays_dtensor = False


def _is_offset(tensor: WholeTensor) -> bool:
    """Whether it begins inside its storage, as a gradient in a bucket does. torch cannot copy such a wrapper."""
    return bool(layout.local(tensor).storage_offset())


def _reduce_share(tensor: WholeTensor) -> Any:
    """Hands a process of this rank's own, such as the writer of torch's `async_save`, the DTensor that torch knows."""
    share = layout.local(tensor).clone() if _is_offset(tensor) else layout.local(tensor)
    bare = layout.wrap_as(DTensor, share, tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())
    return bare.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


ForkingPickler.register(WholeTensor, _reduce_share)
# Lightning's loggers dump the hyperparameters, which may hold a model, on rank 0 alone. YAML would pickle its tensors.
yaml.add_representer(WholeTensor, lambda dumper, tensor: dumper.represent_str(tensor.whole_name))


def mark(tensor: Any, name: str) -> Any:
    """Makes a bare DTensor act as the whole tensor, in place. Anything else is left as it is."""
    if type(tensor) is DTensor:
        tensor.__class__, vars(tensor)["whole_name"] = WholeTensor, name
    return tensor


def cut_activation(share: Tensor, mesh: DeviceMesh, dim: int, size: int, name: str) -> Tensor:
    """Returns the tensor whose `dim` has `size` entries, of which each rank of the one-axis mesh has its chunk."""
    dim %= share.ndim
    shape = (*share.shape[:dim], size, *share.shape[dim + 1 :])
    return moves.wrapped(share.contiguous(), Form(CutActivation, name, mesh, (Shard(dim),), shape))


def whole_hook(name: str, hook: Callable[[Any], Tensor | None]) -> Callable[[Tensor], Tensor | None]:
    """Wraps a hook on a tensor's gradient, so that it sees a whole one and may return a plain one."""

    def on_gradient(grad: Tensor) -> Tensor | None:
        if (result := hook(mark(grad, f"the gradient of {name}"))) is None:
            return None
        return _placed_like(Form.of(grad), result) if isinstance(grad, DTensor) else gathered(result)

    return on_gradient


def _placed_like(form: Form, grad: Tensor) -> Tensor:
    """Shards a gradient as its tensor is. A pending sum stays, since carrying it out is a collective call."""
    if form.fits(grad) or (isinstance(grad, DTensor) and any(p.is_partial() for p in grad.placements)):
        return grad
    return moves.scattered(gathered(grad, "the assignment"), form) if grad.shape == form.shape else grad
