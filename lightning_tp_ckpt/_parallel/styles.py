"""transformers' style names as torch `ParallelStyle`s.

torch's own styles serve wherever they can. The ones here cover what they cannot: fused and transposed weights,
inputs that the degree does not divide, and embeddings with a padding row. They run the module's own `forward` on
local tensors, and leave the collectives to DTensor.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from lightning_tp_ckpt._sharding.layout import chunk, fused_sharding, wrap

NAMES = (
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "embedding_colwise",
    "replicated_with_grad_allreduce",
    "packed_colwise",
    "packed_rowwise",
)
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}


def parse(style: object) -> tuple[str, tuple[int, ...]]:
    """A name, and the proportions of a packed style's parts: two equal ones, or as in "packed_colwise:4,1,1"."""
    found = re.fullmatch(r"(\w+)(?::\s*([1-9]\d*(?:\s*,\s*[1-9]\d*)+))?", style) if isinstance(style, str) else None
    name = _OLDER_NAMES.get(found[1], found[1]) if found else ""
    if found is None or name not in NAMES or (found[2] and not name.startswith("packed_")):
        raise ValueError(
            f"the tensor-parallel style {style!r} is not supported; use a torch ParallelStyle or one of "
            f"{', '.join(NAMES)} (a packed style may list its parts, as in 'packed_colwise:4,1,1')"
        )
    return name, tuple(map(int, (found[2] or "1,1").split(","))) if name.startswith("packed_") else ()


def is_transposed(module: nn.Module) -> bool:
    """transformers' `Conv1D` is a linear layer that stores its weight as (in, out)."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def style_for(style: str, module: Any, path: str, degree: int) -> ParallelStyle:
    name, ratio = parse(style)
    if name == "replicated_with_grad_allreduce":
        return _SummedGradients()
    if isinstance(module, nn.Embedding) and not ratio:
        if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
            raise ValueError(f"{path} uses max_norm, sparse or scale_grad_by_freq, and cannot be sharded")
        if "rowwise" in name:
            return _VocabularyParallel()
        return ColwiseParallel(output_layouts=None if name == "colwise" else Replicate())
    if name.startswith("embedding") or not (isinstance(module, nn.Linear) or is_transposed(module)):
        raise ValueError(f"the style {style!r} does not apply to {path}, which is a {type(module).__name__}")
    columns, whole = "colwise" in name, name.endswith(("_output", "_input"))
    size = module.weight.shape[columns == is_transposed(module)]
    if ratio and size % (sum(ratio) * degree):
        raise ValueError(f"{path} has {size} features, which cannot be {len(ratio)} parts {ratio} each cut in {degree}")
    if ratio or is_transposed(module) or (name == "rowwise" and size % degree):
        parts = tuple(size // sum(ratio) * share for share in ratio)
        return (_Columns if columns else _Rows)(parts, whole)
    if columns:
        return ColwiseParallel(output_layouts=Replicate() if whole else None)
    return RowwiseParallel(input_layouts=Replicate() if whole else None)


class _LocalStyle(ParallelStyle):
    """Swaps a module's attributes for local ones while its `forward` runs. One instance serves one module."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.mesh = device_mesh
        self._swapped: list[tuple[dict[str, Any], str, Any]] = []
        self._shard(module)
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._restore, always_call=True, prepend=True)
        module.register_forward_hook(self._after)
        return module

    def _shard(self, module: Any) -> None:
        pass

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def _after(self, module: Any, args: tuple[Any, ...], output: Any) -> Any:
        return output

    def _swap(self, module: nn.Module, name: str, value: Any) -> None:
        table: Any = module._parameters if name in module._parameters else vars(module)
        self._swapped.append((table, name, table[name]))
        table[name] = value

    def _restore(self, *_: Any) -> None:
        while self._swapped:
            table, name, value = self._swapped.pop()
            table[name] = value

    def _distribute(self, module: nn.Module, name: str, dim: int | None, parts: tuple[int, ...] = ()) -> None:
        whole, degree = getattr(module, name), self.mesh.size()
        if whole is None:
            return
        placement: Placement = Replicate() if dim is None else Shard(dim)
        data = whole.detach()
        if parts and dim is not None:
            cuts = [part.chunk(degree, dim) for part in data.split(list(parts), dim)]
            data = torch.cat([cut[rank] for rank in range(degree) for cut in cuts], dim)
        sharded = distribute_tensor(data, self.mesh, [placement])
        if parts and dim is not None and degree > 1:
            mesh, placement = fused_sharding(self.mesh, dim, parts)
            sharded = wrap(sharded.to_local(), mesh, [placement], whole.shape)
        module.register_parameter(name, nn.Parameter(sharded, whole.requires_grad))

    def _fan_out(self, tensor: Tensor) -> Tensor:
        """A replicated tensor that each rank uses for its own part, so that its gradient is the ranks' sum."""
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()], run_check=False)
        return tensor.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])

    def _sum(self, tensor: Tensor) -> Tensor:
        return DTensor.from_local(tensor, self.mesh, [Partial()], run_check=False).full_tensor()


class _SummedGradients(_LocalStyle):
    """For a replicated module that sees only this rank's heads."""

    def _before(self, module: Any, args: tuple[Any, ...]) -> None:
        for inner in module.modules():
            for name, parameter in list(inner.named_parameters(recurse=False)):
                self._swap(inner, name, self._fan_out(parameter))


class _Linear(_LocalStyle):
    """With `whole`, the side that would be sharded (the output of columns, the input of rows) is not."""

    def __init__(self, parts: tuple[int, ...], whole: bool) -> None:
        self._parts, self._whole = parts, whole


class _Columns(_Linear):
    def _shard(self, module: Any) -> None:
        self._distribute(module, "weight", int(is_transposed(module)), self._parts)
        self._distribute(module, "bias", 0, self._parts)

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        for name, parameter in list(module.named_parameters(recurse=False)):
            self._swap(module, name, parameter.to_local())
        if is_transposed(module):
            self._swap(module, "nf", module.weight.shape[1])
        return self._fan_out(args[0]), *args[1:]

    def _after(self, module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if not self._whole:
            return output
        return wrap(output, self.mesh, [Shard(output.ndim - 1)], (*output.shape[:-1], module.nf)).full_tensor()


class _Rows(_Linear):
    def _shard(self, module: Any) -> None:
        self._distribute(module, "weight", 1 - is_transposed(module), self._parts)
        self._distribute(module, "bias", None)

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        features = args[0]
        if self._whole:
            span = chunk(features.shape[-1], self.mesh.size(), self.mesh.get_local_rank())
            features = self._fan_out(features).narrow(-1, *span).contiguous()
        elif isinstance(features, DTensor):
            features = features.redistribute(placements=[Shard(features.ndim - 1)]).to_local()
        self._swap(module, "weight", module.weight.to_local())
        if module.bias is not None:  # it is added once, after the sum
            self._swap(module, "bias", torch.zeros_like(module.bias.to_local()))
        return features, *args[1:]

    def _after(self, module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
        output = self._sum(output)
        return output if module.bias is None else output + module.bias.to_local().to(output.dtype)


class _VocabularyParallel(_LocalStyle):
    def _shard(self, module: Any) -> None:
        self._size = module.num_embeddings
        self._first, self._count = chunk(self._size, self.mesh.size(), self.mesh.get_local_rank())
        self._distribute(module, "weight", 0)

    def _before(self, module: Any, args: tuple[Any, ...]) -> Any:
        ids = args[0].full_tensor() if isinstance(args[0], DTensor) else args[0]
        weight, padding = module.weight.to_local(), module.padding_idx
        self._swap(module, "weight", weight if self._count else nn.functional.pad(weight, (0, 0, 0, 1)))
        own_padding = padding is not None and 0 <= padding - self._first < self._count
        self._swap(module, "padding_idx", padding - self._first if own_padding else None)
        self._foreign = (ids < self._first) | (ids >= self._first + self._count)
        # An id outside the vocabulary stays outside this rank's rows, and fails as it does on one device.
        invalid = (ids < 0) | (ids >= self._size)
        return (ids - self._first).masked_fill(self._foreign, 0).masked_fill(invalid, -1), *args[1:]

    def _after(self, module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
        return self._sum(output.masked_fill(vars(self).pop("_foreign").unsqueeze(-1), 0))
