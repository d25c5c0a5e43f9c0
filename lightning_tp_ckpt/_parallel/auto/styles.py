"""The styles that only "auto" gives: to a block's other members, to hand-written adapters, and to convolutions."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from lightning_tp_ckpt._base.containers import mapped
from lightning_tp_ckpt._base.hooks import run_first
from lightning_tp_ckpt._parallel.auto.analysis import Spans
from lightning_tp_ckpt._parallel.choices import Heads
from lightning_tp_ckpt._parallel.styles import sharing
from lightning_tp_ckpt._parallel.styles.layers import Columns, Rows
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords, LocalStyle, Split, owner_of, style_of

_PER_HEAD = re.compile(r"mask|bias|alibi|rel_\w*pos")
TRAINED_POSITIONS = re.compile(r"position_emb|pos_emb|rope|rotary|freqs|cos|sin\b|reference_points")


def per_head_arguments(module: nn.Module) -> dict[str, int]:
    """Returns the arguments of an attention module that all heads use, or each in part, with their places."""
    names = inspect.signature(module.forward).parameters
    return {name: n for n, name in enumerate(names) if n and (_PER_HEAD.search(name) or TRAINED_POSITIONS.search(name))}


class OwnParts(LocalStyle):
    """Shows a block this rank's part of the small tensors that it uses between its layers, and sums their gradients.

    The tensors stay replicated. A bias or a mask that arrives with a part for each head is cut too.

    Args:
        tensors: By path, the dim and the spans that this rank uses, or `None` for all of it.
        narrow_for: For a block that reshapes by its input's width, as in `y.view(*x.shape)`, the layers that take that
            input. The block is then shown this rank's share of the width, and only these layers get all of it.

    Attributes:
        summed: The arguments that all ranks' heads use, such as trained positions. Their gradients are summed.
    """

    summed: Collection[str] = ()
    _inputs: tuple[Tensor, Tensor] | None = None  # the narrow one and the whole one

    def __init__(
        self,
        module: nn.Module,
        tensors: Mapping[str, tuple[int, Spans] | None],
        head_count: int = 0,
        narrow_for: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__({})
        self._tensors, self._head_count, self._narrow_for = dict(tensors), head_count, narrow_for
        self.takes_tokens = not narrow_for
        self._arguments = per_head_arguments(module) if head_count else {}

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for layer in self._narrow_for:
            run_first(layer.register_forward_pre_hook(self._widen))
        return super()._apply(module, device_mesh)

    def _widen(self, layer: nn.Module, args: Arguments) -> Arguments:
        return (self._inputs[1], *args[1:]) if self._inputs is not None and args[0] is self._inputs[0] else args

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        inputs = args[0] if args else None
        if self._narrow_for:
            narrow = args[0][..., : args[0].shape[-1] // self.group[1]]
            self.swap(self, "_inputs", (narrow, args[0]))
            args = (narrow, *args[1:])
        if self._tensors:
            places = [owner_of(module, path) for path in self._tensors]
            summed = self._fanned_out(module, inputs, [getattr(*place) for place in places])
            for (owner, name), tensor, cut in zip(places, summed, self._tensors.values(), strict=True):
                if cut is not None:
                    tensor = torch.cat([tensor.narrow(cut[0], *span) for span in cut[1]], cut[0])
                self.swap(owner, name, tensor)
        for name, at in self._arguments.items():
            if at < len(args):
                args = (*args[:at], self._own_heads(name, args[at], args), *args[at + 1 :])
            elif name in kwargs:
                kwargs[name] = self._own_heads(name, kwargs[name], args)
        return args, kwargs

    def _fanned_out(self, module: nn.Module, inputs: object, tensors: list[Tensor]) -> list[Tensor]:
        """Sums the tensors' gradients in the call that the block's colwise layers make for that of its input."""
        columns = [style for style in map(style_of, module.children()) if isinstance(style, Columns)]
        if columns and isinstance(inputs, Tensor) and not isinstance(inputs, DTensor):
            return columns[0].fan_out_input(inputs, tensors, casts=columns[0].casts)[1:]
        return sharing.fan_out_parameters(self.group, tensors, False)

    def _own_heads(self, name: str, value: Any, args: Arguments) -> Any:
        count = self._head_count
        if not _PER_HEAD.search(name):
            return mapped(value, self.fan_out) if name in self.summed else value
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == count:
            return self.cut(value, 1)
        is_bias = isinstance(value, Tensor) and value.ndim == 3 and "mask" not in name
        if is_bias and len(value) in (count, count * len(args[0])):
            return self.cut(value.unflatten(0, (-1, count)), 1).flatten(0, 1)
        return value


class CommonOutputs(LocalStyle):
    """Sums the gradient of those outputs of a replicated layer that each rank uses for its own heads."""

    takes_tokens = True

    def __init__(self, spans: Spans) -> None:
        super().__init__({})
        self._edges = [edge for start, length in spans for edge in (start, start + length)]

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        parts = output.tensor_split(self._edges, -1)
        return torch.cat([self.fan_out(part) if n % 2 else part for n, part in enumerate(parts)], -1)


class AllFeatures(LocalStyle):
    """Gives a norm inside a block the features of all ranks, and passes on this rank's."""

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        return (self.gather(args[0], next(module.parameters()).shape[-1]), *args[1:]), kwargs

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        return self.marked(self.cut(output))


class AdaptedColumns(Columns):
    """Cuts the outputs of a layer that adds a low-rank product to those of the linear layer inside it.

    Nothing need be known of the adapter: it sees this rank's outputs in their places among zeros.
    """

    def __init__(self, wrapper: nn.Module, layer: nn.Module, ratio: tuple[int, ...], heads: Heads | None) -> None:
        super().__init__(layer, ratio, False, heads)
        self.wrap_in(wrapper, layer)
        self.is_exact = False  # so the check compares it with the wrapper's own computation

    def _forward(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Tensor:
        if self.gathers:
            return super()._forward(module, args, kwargs)
        layer, ratio = self.layer(module), self.ratio or (1,)
        forward, sizes = layer.forward, [self.width // sum(ratio) * share for share in ratio]
        spans = list(map(self.own_span, sizes))

        def padded(inputs: Tensor) -> Tensor:
            parts = zip(forward(inputs).split([count for _, count in spans], -1), spans, sizes, strict=True)
            return torch.cat([F.pad(part, (first, size - first - count)) for part, (first, count), size in parts], -1)

        self.swap(layer, "forward", padded)
        whole = super()._forward(module, args, kwargs).split(sizes, -1)
        return torch.cat([part.narrow(-1, *span) for part, span in zip(whole, spans, strict=True)], -1)


class AdaptedRows(Rows):
    """Cuts the inputs of such a layer. The adapter sees this rank's inputs in their places among zeros."""

    def __init__(self, wrapper: nn.Module, layer: nn.Module) -> None:
        super().__init__(layer, (), False)
        self.wrap_in(wrapper, layer)
        self.is_exact = False

    def _forward(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Tensor:
        if self.gathers:
            return super()._forward(module, args, kwargs)
        layer, (first, count) = self.layer(module), self.own_span(self.width)
        forward, padded = layer.forward, F.pad(args[0], (first, self.width - first - count))
        self.swap(layer, "forward", lambda inputs: forward(inputs.narrow(-1, first, count)))
        return super()._forward(module, (padded, *args[1:]), kwargs)


class Channels(LocalStyle):
    """Cuts the output channels of a convolution, by whole groups if it has any, and gathers them."""

    def __init__(self, layer: Any) -> None:
        weight = {"weight": Split(int(layer.transposed and layer.groups == 1))}
        super().__init__(weight if layer.bias is None else weight | {"bias": Split(0)})

    def _before(self, module: Any, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        if module.groups == 1:
            return (self.fan_out(args[0]), *args[1:]), kwargs
        self.swap(module, "groups", module.groups // self.group[1])
        return (self.cut(args[0], args[0].ndim - len(module.kernel_size) - 1), *args[1:]), kwargs

    def _after(self, module: Any, args: Arguments, output: Tensor) -> Tensor:
        return self.gather(output, module.out_channels, output.ndim - len(module.kernel_size) - 1)


class GatheredWeights(LocalStyle):
    """Cuts matrices of unknown use, and gathers them for each call. That also divides their optimizer state."""

    def _run(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        return self._run_whole(module, args, kwargs)


STAY_WHOLE = (OwnParts, CommonOutputs, AllFeatures)  # they shard no parameter
