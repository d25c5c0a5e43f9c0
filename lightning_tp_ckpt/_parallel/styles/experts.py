"""The two ways to shard a module that stacks its experts' weights along dim 0.

Every rank has all tokens and runs the module's own `forward` on its part, and one all-reduce sums the results.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._parallel.adapters import base_of, first_answer
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords, LocalStyle, Split


def expert_count(module: nn.Module) -> int:
    """Returns how many experts the module's own parameters stack, or 0 if it is not such a module."""
    return next((len(weight) for weight in base_of(module).parameters(recurse=False) if weight.ndim == 3), 0)


def _is_declared(module: nn.Module) -> bool:
    """Whether a library says that the module does nothing but run its experts, and how their weights are laid out."""
    return first_answer(lambda adapter: adapter.implied_style(module)) is not None


class WithinExperts(LocalStyle):
    """Every rank holds a slice of each expert's hidden features."""

    takes_tokens = sums_output = True

    def __init__(self, module: nn.Module, splits: Mapping[str, Split], path: str) -> None:
        super().__init__(splits)
        self.is_exact = _is_declared(module)
        own = dict(module.named_parameters(recurse=False))
        if whole := [name for name, parameter in own.items() if parameter.ndim == 3 and name not in self.splits]:
            raise ValueError(f"'moe_tp_experts' needs the plan to say how {path}.{whole[0]} is cut")
        self._biases = [name for name in own if name.endswith("bias") and name not in self.splits]

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        self._fan_out_parameters(module)
        for name in self._biases:
            self.count_once(module, name)
        args = tuple(self.fan_out(value) if isinstance(value, Tensor) else value for value in args)
        return args, {name: self.fan_out(v) if isinstance(v, Tensor) else v for name, v in kwargs.items()}

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        return self.total(module, output)


class WholeExperts(LocalStyle):
    """Every rank holds some of the experts, and runs them on the tokens that were routed to them.

    The module's `forward` takes the tokens, each token's experts and their weights. Here it gets one row for each
    pair of a token and one of this rank's experts.
    """

    takes_tokens = sums_output = True

    def __init__(self, module: nn.Module, path: str, degree: int) -> None:
        self._routing: Any = None  # during a call, this rank's pairs, how many each token has, and the tokens' shape
        self._count = count = expert_count(module)
        self._names = list(inspect.signature(module.forward).parameters)[:3]
        if len(self._names) < 3:
            raise ValueError(f"{path} is not told which experts a token goes to, so it needs 'moe_tp_experts'")
        if -(-count // degree) * (degree - 1) >= count:
            raise ValueError(f"{path} has {count} experts, too few for {degree} ranks; use 'moe_tp_experts'")
        stacked = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, inner in module.named_modules()
            for name, parameter in inner.named_parameters(recurse=False)
            if parameter.shape[:1] == (count,)
            and (inner is module or (parameter.ndim > 1 and not isinstance(inner, nn.Linear)))
        ]
        super().__init__(dict.fromkeys(stacked, Split(0)))
        self.is_exact = _is_declared(module)

    @torch.compiler.disable
    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Is never compiled. The number of rows depends on the data, so a graph would break amid the swaps."""
        self._count = expert_count(module) or self._count  # load code may have changed it
        return super().__call__(module, *args, **kwargs)

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        kwargs = dict(kwargs)
        tokens, experts, weights = *args[:3], *(kwargs.pop(name) for name in self._names[len(args) :])
        first, count = self.own_span(self._count)
        self._fan_out_parameters(module)
        for inner in module.modules():
            if vars(inner).get("num_experts") == self._count:
                self.swap(inner, "num_experts", count)
        for name, buffer in list(self.layer(module).named_buffers(recurse=False)):
            if buffer.shape[:1] == (self._count,):
                self.swap(self.layer(module), name, buffer.narrow(0, first, count))
        per_token = experts.shape[-1]
        experts = experts.reshape(-1, 1) - first
        own = (experts >= 0) & (experts < count)
        pairs = own.nonzero()[:, 0]
        if not len(pairs):  # one pair of weight 0 keeps this rank in the backward pass, where the others wait for it
            pairs = pairs.new_zeros(min(1, len(own)))
        self.swap(self, "_routing", (pairs, per_token, tokens.shape[:-1]))
        rows = self.marked(self.fan_out(tokens).flatten(0, -2)[pairs // per_token])
        weights = (self.fan_out(weights).reshape(-1, 1) * own)[pairs]
        return (rows, experts[pairs].clamp(0, count - 1), weights, *args[3:]), kwargs

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        pairs, per_token, shape = self._routing
        output = self.unmarked(output)
        # Unlike index_add, this sums a token's experts in the same order on every run.
        slots = output.new_zeros(torch.Size(shape).numel() * per_token, output.shape[-1]).index_copy_(0, pairs, output)
        return self.total(module, slots.view(*shape, per_token, output.shape[-1]).sum(-2).to(output.dtype))
