"""The inputs and weights on which a block is checked: few, and made so that any mistake shows.

Real ones can hide it. Behind a weight that starts at zero nothing matters, small weights make all heads attend alike,
and a first batch may be all padding.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._base.names import is_scripted, prefixed_modules, unwrapped
from lightning_tp_ckpt._parallel.styles.attachments import inherit
from lightning_tp_ckpt._sharding import layout

_PERIOD = 65521  # a prime, so that no two rows of a matrix are equal
_SAMPLES, _TOKENS = 2, 16
_LARGE = 2**16  # a weight with more elements keeps its values if it can, as a stand-in would take as much memory


@functools.cache
def _numbers() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_PERIOD, dtype=np.float32)


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Returns normally distributed numbers, which are the same on every rank that gives the same seed."""
    count = math.prod(shape)
    numbers = torch.from_numpy(np.roll(_numbers(), seed * 7919)[:count]).to(device, dtype)
    return (numbers if count <= _PERIOD else numbers.repeat(-(-count // _PERIOD))[:count]).view(tuple(shape))


def smaller(arguments: Any, degree: int) -> Iterator[Any]:
    """Yields the arguments with fewer samples and tokens, then with fewer samples, and then as they are.

    Which dims count those is a guess from the first tensor's shape. It is good if the unsharded block runs on them.
    """
    tensors = tensors_of(arguments)
    if (first := next((tensor for tensor in tensors if tensor.ndim), None)) is None:
        yield arguments
        return
    leading = first.shape[: -1 if first.is_floating_point() else None]
    tokens = leading[-1] if 0 < len(leading) <= 2 and leading[-1] > 2 * _TOKENS + degree else None
    samples = leading[0] if len(leading) > 1 and leading[0] > _SAMPLES else None
    few = degree * -(-_TOKENS // degree) + (tokens or 0) % degree  # the degree divides it if it divides them all

    def cut(tensor: Tensor, tokens: int | None) -> Tensor:
        whole = tensor.shape
        if is_batch := bool(whole) and whole[0] == samples:
            tensor = tensor[:_SAMPLES]
        for dim in range(is_batch, len(whole)):
            are_features = tensor.is_floating_point() and dim == len(whole) - 1 and 0 < dim < 3
            if whole[dim] == tokens and not (are_features and whole[dim] == first.shape[-1] and dim == first.ndim - 1):
                tensor = tensor.narrow(dim, 0, few)
        return tensor

    for length in dict.fromkeys((tokens, None)):
        if length or samples:
            known = {id(tensor): cut(tensor, length) for tensor in tensors}
            # An index that points past the cut would be a fatal error on a GPU.
            lost = [range(few, (length or 0) + 1), range(_SAMPLES, (samples or 0) + 1)]
            indices = [t for t in known.values() if t.is_cuda and t.dtype in (torch.int32, torch.int64) and t.numel()]
            if not any(int(tensor.max()) in span for tensor in indices for span in lost):
                yield mapped(arguments, lambda tensor: known[id(tensor)])  # noqa: B023
    yield arguments


@dataclass
class Values:
    """Makes the stand-ins for the two runs of one comparison.

    Attributes:
        is_real: Keep the values, for a block that gives NaN on others.
        is_precise: Use 32 bits in place of 16.
        opens_gates: Move buffers of one number away from zero, where they may be hiding a branch.
    """

    mesh: DeviceMesh
    is_real: bool = False
    is_precise: bool = False
    opens_gates: bool = False

    def __post_init__(self) -> None:
        self._matrices: dict[object, Tensor] = {}

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.is_precise and dtype in (torch.float16, torch.bfloat16) else dtype

    def inputs(self, arguments: Any, *, with_gradients: bool) -> tuple[Any, list[Tensor]]:
        """Returns copies of the arguments, and the leaves from which those that need a gradient were copied."""
        leaves: list[Tensor] = []
        known: dict[int, Tensor] = {}  # attention asks whether its query is its key

        def replace(tensor: Tensor) -> Tensor:
            if id(tensor) not in known and tensor.is_floating_point() and not isinstance(tensor, DTensor):
                is_main, dtype = tensor is first, self._dtype(tensor.dtype)
                if (is_main or tensor.requires_grad) and tensor.ndim and not self.is_real:
                    copied = noise(tensor.shape, dtype, tensor.device, len(known) + 1)
                else:
                    copied = tensor.detach().to(dtype, copy=True)
                # The first pass of reentrant recomputation does not tell what will need a gradient.
                if with_gradients and (tensor.requires_grad or (is_main and is_hidden)):
                    leaves.append(copied.requires_grad_())
                    with torch.enable_grad():
                        copied = copied.clone()
                known[id(tensor)] = copied
            return known.get(id(tensor), tensor)

        first, is_hidden = next(iter(tensors_of(arguments)), None), not torch.is_grad_enabled()
        return mapped(arguments, replace), leaves

    def put_weights(self, root: nn.Module, trained: Collection[str] | None) -> dict[str, Tensor]:
        """Replaces the parameters, for a sandbox to put back. Returns those that get a gradient, by name.

        Args:
            trained: The names of frozen ones that get a gradient too. `None` if nothing does.
        """
        known: dict[int, Tensor] = {}
        named: dict[str, Tensor] = {}
        dtypes: dict[str, torch.dtype | None] = {"": None}  # what FSDP2 would cast to, by prefix
        for prefix, module in prefixed_modules(root):
            if is_scripted(module):  # it keeps its tensors where the sandbox would not put them back
                continue
            if isinstance(module, FSDPModule):
                dtypes[prefix] = module._get_fsdp_state()._mp_policy.param_dtype
            dtype = next(dtype for outer, dtype in reversed(dtypes.items()) if prefix.startswith(outer))
            for name, old in list(module._parameters.items()):
                if old is not None and old.is_floating_point() and id(old) not in known:
                    path = unwrapped(prefix + name)
                    is_trained = trained is not None and (old.requires_grad or path in trained)
                    new: Any = nn.Parameter(self._weight(old, module, dtype, len(known)), is_trained)
                    inherit(old, new, ())
                    if isinstance(new, DTensor):
                        new.__class__ = type(old)  # type: ignore[assignment]
                    known[id(old)] = known[id(new)] = new
                    named |= {path: new} if is_trained else {}
                module._parameters[name] = known.get(id(old), old)  # type: ignore[assignment]
            for name, buffer in module._buffers.items():
                if buffer is not None and self.opens_gates and is_gate(buffer):
                    module._buffers[name] = buffer = buffer.where(buffer.abs() > 0.1, 0.5)
                if buffer is not None and self.is_precise:
                    module._buffers[name] = buffer.to(self._dtype(buffer.dtype))
        return named

    def _weight(self, old: Tensor, module: nn.Module, fsdp_dtype: torch.dtype | None, seed: int) -> Tensor:
        own, mesh, placement, dtype = layout.local(old), None, None, old.dtype
        if type(own) not in (Tensor, nn.Parameter) or own.dtype.itemsize < 2:  # quantized
            return old.detach()
        shape, has_values = list(own.shape), True
        if isinstance(old, DTensor):
            mesh, placement = old.device_mesh, old.placements[-1]
            is_ours = mesh.get_group(mesh.ndim - 1) is self.mesh.get_group()
            if mesh.ndim > 1 or not is_ours:
                if "_is_fsdp_managed_module" not in vars(module):
                    return old.detach()
                # FSDP2 has not gathered it, and its hooks are silent.
                shape, has_values, dtype = list(old.shape), False, fsdp_dtype or dtype
                mesh = mesh[(mesh.mesh_dim_names or ())[-1]] if is_ours else None
                if mesh is not None and (dim := layout.sharded_dim(placement)) is not None:
                    shape[dim] = layout.chunk(shape[dim], mesh.size(), mesh.get_local_rank())[1]
        if mesh is not None and placement is not None and not placement.is_replicate():
            seed += 1000 * (1 + mesh.get_local_rank())
        new = self._values(own.data if has_values else None, shape, old.shape, self._dtype(dtype), own.device, seed)
        return new if mesh is None or placement is None else layout.wrap(new, mesh, [placement], old.shape)

    def _values(
        self, own: Tensor | None, shape: list[int], whole: torch.Size, dtype: torch.dtype, at: torch.device, seed: int
    ) -> Tensor:
        is_large = math.prod(whole) > _LARGE * self.mesh.size()
        if own is not None and (self.is_real or (is_large and own.dtype == dtype and _has_spread(own))):
            return own.to(dtype)
        if sum(size > 1 for size in whole) < 2:  # a bias, a scale or a gate, which may have to stay positive
            return noise(shape, dtype, at, seed).abs() / 3 + (0.5 if own is None else own.to(dtype) + 0.1)
        fan_in = whole[-1] if len(whole) < 4 else math.prod(whole[1:])
        key = (tuple(shape), dtype, seed // 1000 if is_large else seed)  # large ones of one shape share their memory
        if key not in self._matrices:
            self._matrices[key] = noise(shape, dtype, at, seed).mul_(fan_in**-0.5)
        return self._matrices[key].data


def is_gate(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and buffer.is_floating_point() and buffer.numel() == 1


def _has_spread(values: Tensor) -> bool:
    least, most = torch.aminmax(values) if values.numel() else (0.0, 1.0)
    return bool(most - least > 1e-4)
