"""The styles for linear layers and embeddings, and for modules that use a parameter directly."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt._base.names import named_parameters, named_tensors
from lightning_tp_ckpt._parallel.adapters import base_of, first_answer
from lightning_tp_ckpt._parallel.choices import Heads
from lightning_tp_ckpt._parallel.sequence.linear import on_all_tokens, on_own_tokens
from lightning_tp_ckpt._parallel.sequence.shard import TokenShard
from lightning_tp_ckpt._parallel.styles import sharing
from lightning_tp_ckpt._parallel.styles.local_style import (
    Arguments,
    Keywords,
    LocalStyle,
    Split,
    is_tensor_parallel,
    owner_of,
)


def is_transposed(module: nn.Module) -> bool:
    """Whether it is a linear layer that stores its weight as (in, out)."""
    return first_answer(lambda adapter: adapter.transposed_width(module)) is not None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def features(layer: nn.Module) -> tuple[int, int]:
    """Returns the numbers of inputs and outputs of a linear layer or an embedding."""
    base: Any = base_of(layer)
    if isinstance(base, nn.Linear) and "weight" not in base._parameters:  # to compute it may change a buffer
        return base.in_features, base.out_features
    shape, dim = base.weight.shape, _output_dim(base)
    return shape[1 - dim], shape[dim]


def refuse_unfit_embedding(layer: nn.Module, name: str) -> None:
    if isinstance(layer, nn.Embedding) and (layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq):
        raise ValueError(f"{name} uses max_norm, sparse or scale_grad_by_freq, and cannot be sharded")


def _output_dim(layer: nn.Module) -> int:
    return int(is_transposed(layer) or isinstance(layer, nn.Embedding))


class LayerStyle(LocalStyle):
    """The base of the styles for a linear layer or an embedding.

    A weight that is computed from other tensors, as by a parametrisation or by pruning, stays replicated.

    Attributes:
        width: The whole size of the weight's cut dim.
        on_whole_weights: Makes the layer gather its weights, and compute what one device does. It still takes and gives
            this rank's parts. It is set where the layer's own `forward` uses tensors that the style cannot cut.
    """

    width: int

    def __init__(self, layer: nn.Module, splits: Mapping[str, Split]) -> None:
        super().__init__({name: split for name, split in splits.items() if layer._parameters.get(name) is not None})
        self._cuts, self._class_forward = dict(splits), type(layer).forward
        forward = vars(layer).get("forward", type(layer).forward)
        self._is_plain = forward is nn.Linear.forward
        self.is_exact = self._is_plain or forward is nn.Embedding.forward or is_transposed(layer)
        others = [tensor for name, tensor in named_tensors(layer).items() if name not in splits]
        self._is_derived = any(vars(layer).get(name) is not None or hasattr(type(layer), name) for name in splits)
        has_others = not self.is_exact and any(tensor.numel() > 1 for tensor in others)
        self.on_whole_weights = not self._is_plain and (self._is_derived or has_others)

    def wrap_in(self, wrapper: nn.Module, layer: nn.Module) -> None:
        super().wrap_in(wrapper, layer)
        self._is_plain = False
        self.on_whole_weights |= self._is_derived

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Follows what has become of the layer since it was sharded, such as a larger vocabulary or another class."""
        layer = self.layer(module)
        refuse_unfit_embedding(layer, "an embedding in the plan")
        if type(layer).forward is not self._class_forward:
            self.on_whole_weights = True
        weight, dim = layer._parameters.get("weight"), self._cuts["weight"].dim
        if weight is not None and dim is not None and weight.shape[dim] != self.width:
            self.width = weight.shape[dim]
        return super().__call__(module, *args, **kwargs)

    def _operand(self, layer: nn.Module, name: str) -> Any:
        """Returns this rank's part of a plain layer's weight or bias, also if that is computed."""
        if self._is_as_cut(parameter := layer._parameters.get(name), name):
            return parameter.to_local()
        if (whole := getattr(layer, name)) is None:
            return None
        return self._part_of(whole.full_tensor() if is_tensor_parallel(whole) else whole, self._cuts[name])


class Columns(LayerStyle):
    """Cuts a layer's outputs. They are gathered with `whole`, or to pick the heads that this rank needs.

    Attributes:
        finish: Takes the style, this rank's outputs and their whole number, in place of the gather of `whole`.
        casts: Whether to do autocast's cast before the input is fanned out. Adapters' gradients could not join it then.
        is_tokenwise: Whether `forward` does nothing to its input but pass it to linear layers, token by token.
    """

    takes_tokens = casts = True

    finish: Callable[["Columns", Tensor, int], Tensor] | None = None

    def __init__(self, layer: nn.Module, ratio: tuple[int, ...], whole: bool, heads: Heads | None) -> None:
        super().__init__(layer, {"weight": Split(_output_dim(layer), ratio), "bias": Split(0, ratio)})
        self.width, self.ratio, self.whole, self.heads = features(layer)[1], ratio, whole, heads
        self._width_attribute = first_answer(lambda adapter: adapter.transposed_width(layer))
        self.is_tokenwise = False

    @property
    def gives_shards(self) -> bool:
        return self.group[1] > 1 and not self.gathers and (self.heads is not None or not self.whole)

    def _run(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Tensor:
        if self.on_whole_weights:
            output = self._run_whole(module, args, kwargs)
            return self.own_outputs(output) if self.gives_shards else output
        if self._is_plain:
            (inputs,) = self.fan_out_input(args[0], [], casts=self.casts)
            linear = on_all_tokens if isinstance(inputs, TokenShard) else F.linear
            output = linear(inputs, self._operand(module, "weight"), self._operand(module, "bias"))
            return self._after(module, args, output)
        if isinstance(args[0], TokenShard) and not self.is_tokenwise:
            # The backward pass gathers again. It stops once it has what autograd needs, which is before the product.
            return checkpoint(functools.partial(self._run_gathered, module, kwargs), *args, use_reentrant=False)
        return super()._run(module, args, kwargs)

    def _run_gathered(self, module: nn.Module, kwargs: Keywords, *args: Any) -> Tensor:
        return self.undoing_swaps(super()._run, module, args, kwargs)

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        inputs = self._fan_out_parameters(module, args[0])
        if isinstance(inputs, TokenShard) and not self.is_tokenwise:
            inputs = self.fan_out(inputs)
        elif isinstance(inputs, TokenShard):
            for path, inner in module.named_modules():
                if isinstance(inner, nn.Linear):
                    linear = on_all_tokens if f"{path}.weight" in self.splits else on_own_tokens
                    self.swap(inner, "forward", functools.partial(_linear, linear, inner))
        if self._width_attribute is not None:
            self.swap(self.layer(module), self._width_attribute, self.own_span(self.width)[1])
        return (inputs, *args[1:]), kwargs

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        if self.heads is not None and not self.gathers:
            return self._pick(self.gather(output, self.width, -1, self.ratio, fan_out=True), self.heads)
        if self.whole and self.finish is not None and not self.gathers:
            return self.finish(self, output, self.width)
        return self.gather(output, self.width, -1, self.ratio) if self.whole or self.gathers else output

    def own_outputs(self, output: Tensor) -> Tensor:
        """Returns this rank's part of the layer's whole output."""
        return self.own_gradient(output) if self.heads is None else self._pick(self.fan_out(output), self.heads)

    def whole_outputs(self, own: Tensor) -> Tensor:
        total = self.whole_gradient(own)
        return total if self.heads is None else total / self._holders(own)

    def whole_gradient(self, own: Tensor) -> Tensor:
        """Returns the gradient of the layer's whole output. That of a head is the sum over the ranks that use it."""
        own = self.unmarked(own)
        if self.heads is None:
            return self.gather(own, self.width, -1, self.ratio)
        index = self._pick(torch.arange(self.width, device=own.device), self.heads)
        return self.sum(own.new_zeros(*own.shape[:-1], self.width).index_add(-1, index, own))

    def own_gradient(self, grad: Tensor) -> Tensor:
        if self.heads is None:
            return self.cut(grad, -1, self.ratio)
        return self._pick(grad / self._holders(self._pick(grad, self.heads)), self.heads)

    def _holders(self, own: Tensor) -> Tensor:
        return self.whole_gradient(own.new_ones(own.shape[-1]))

    @staticmethod
    def _pick(output: Tensor, heads: Heads) -> Tensor:
        each = output.chunk(heads[0], -1)
        return torch.cat([each[number] for number in heads[1]], -1)


def _linear(linear: Callable[..., Tensor], layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


class Rows(LayerStyle):
    """Cuts a linear layer's inputs, which arrive sharded unless `whole`."""

    sums_output = True

    def __init__(self, layer: nn.Module, ratio: tuple[int, ...], whole: bool) -> None:
        super().__init__(layer, {"weight": Split(1 - is_transposed(layer), ratio), "bias": Split(None)})
        self.width, self.ratio, self.whole = features(layer)[0], ratio, whole
        self.late_bias: Tensor | None = None  # it is added once, after the sum

    @property
    def takes_shards(self) -> bool:
        return not (self.whole or self.gathers)

    def whole_inputs(self, own: Tensor) -> Tensor:
        return self.gather(self.unmarked(own), self.width, -1, self.ratio)

    def own_inputs(self, inputs: Tensor) -> Tensor:
        return self.cut(inputs, -1, self.ratio)

    def _run(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Tensor:
        inputs, is_cut = args[0], self.takes_shards
        if isinstance(inputs, DTensor):
            inputs, is_cut = inputs.redistribute(placements=[Shard(inputs.ndim - 1)]).to_local(), True
        if self.on_whole_weights:
            inputs = self.whole_inputs(inputs) if is_cut else inputs
            return self._run_whole(module, (inputs, *args[1:]), kwargs)
        inputs = inputs if is_cut else self.own_inputs(inputs)
        if not self._is_plain:
            return super()._run(module, (inputs, *args[1:]), kwargs)
        output = self.total(module, F.linear(inputs, self._operand(module, "weight")))
        return _with_bias(output, self._operand(module, "bias"))

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        self._fan_out_parameters(module, follows=self.takes_shards)
        layer: Any = self.layer(module)
        if layer.bias is not None:
            self.swap(self, "late_bias", layer.bias)
            self.swap(layer, "bias", torch.zeros_like(layer.bias))
            if not self.is_exact:
                self.add_bias_inside(module)
        return args, kwargs

    def add_bias_inside(self, module: nn.Module) -> None:
        """Lets the first rank add the bias inside the layer, for a `forward` that may scale it with the outputs."""
        if self.late_bias is not None:
            self.swap(self.layer(module), "bias", self.fan_out(self.late_bias))
            self.count_once(self.layer(module), "bias")
            self.swap(self, "late_bias", None)

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        return _with_bias(self.total(module, output), self.late_bias)


def _with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output + bias.to(output.dtype)


class Vocabulary(LayerStyle):
    """Cuts an embedding's rows. Each rank looks up the ids that it holds, and the results are summed."""

    sums_output = True

    def __init__(self, layer: nn.Embedding) -> None:
        super().__init__(layer, {"weight": Split(0)})
        self.width = layer.num_embeddings
        self._foreign: Any = None  # during a call, which ids other ranks hold

    def _run(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Tensor:
        ids = args[0].full_tensor() if isinstance(args[0], DTensor) else args[0]
        return (self._run_whole if self.on_whole_weights else super()._run)(module, (ids, *args[1:]), kwargs)

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        ids = args[0]
        first, count = self.own_span(self.width)
        self._fan_out_parameters(module)
        layer: Any = self.layer(module)
        if not count:
            self.swap(layer, "weight", F.pad(layer.weight, (0, 0, 0, 1)))
        row = -1 if layer.padding_idx is None else layer.padding_idx - first
        self.swap(layer, "padding_idx", row if 0 <= row < count else None)
        self.swap(self, "_foreign", foreign := (ids < first) | (ids >= first + count))
        # An id outside the vocabulary stays outside this rank's rows, and fails as it does on one device.
        invalid = (ids < 0) | (ids >= self.width)
        return ((ids - first).masked_fill(foreign, 0).masked_fill(invalid, -1), *args[1:]), kwargs

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        return self.total(module, output.masked_fill(self._foreign.unsqueeze(-1), 0))


class SummedGradients(LocalStyle):
    """Sums the gradients of a replicated module that sees only this rank's heads."""

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        self._fan_out_parameters(module, follows=True)
        return args, kwargs


class OwnParameters(LocalStyle):
    """Cuts parameters that a module uses directly, and sums the gradients of those in `summed` over the ranks."""

    def __init__(self, splits: Mapping[str, Split], summed: list[str], *, sum_output: bool) -> None:
        super().__init__(splits)
        self._summed, self.sums_output = summed, sum_output

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        for name in self._summed:
            self.swap(module, name, self.fan_out(getattr(module, name)))
        return args, kwargs

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        return self.total(module, output) if self.sums_output and output is not None else output


class OwnTokens(LocalStyle):
    """Sums the gradients of a replicated module that takes and gives this rank's part of the sequence, along dim 1."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(dict.fromkeys(named_parameters(module), Split(None)))

    @property
    def gives_shards(self) -> bool:
        return self.group[1] > 1 and not self.gathers

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        places = [owner_of(module, path) for path in self.splits]
        summed = sharing.fan_out_parameters(self.group, [getattr(*place) for place in places], False)
        for (owner, name), tensor in zip(places, summed, strict=True):
            self.swap(owner, name, tensor)
        inputs = args[0].redistribute(placements=[Shard(1)]).to_local() if isinstance(args[0], DTensor) else args[0]
        return (self.marked(inputs.view_as(inputs)), *args[1:]), kwargs
