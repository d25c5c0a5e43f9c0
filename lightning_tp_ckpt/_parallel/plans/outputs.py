"""Makes whole what a block returns beside its main output, such as the attention weights of this rank's heads.

Many blocks return those at every call, only for their caller to drop them. So they are joined when they are first
used, or else when the model returns them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.containers import mapped
from lightning_tp_ckpt._parallel.plans.calls import called_modules
from lightning_tp_ckpt._parallel.styles import collectives
from lightning_tp_ckpt._parallel.styles.collectives import Group
from lightning_tp_ckpt._parallel.whole.meeting import meet
from lightning_tp_ckpt._sharding.activations import PartialActivation


class Join(NamedTuple):
    """How the ranks' tensors make a whole one: side by side along `dim`, which then has `size` entries, or added."""

    how: Literal["cat", "sum", "mean"]
    ndim: int
    dim: int = 0
    size: int = 0

    def whole(self, own: Tensor, group: Group) -> Tensor:
        if self.how == "cat":
            # A dim that the degree divides may also grow from call to call.
            size = self.size if self.size % group[1] else own.shape[self.dim] * group[1]
            return collectives.all_gather(own, group, size, self.dim)
        total = collectives.all_reduce(own, group)
        return total / group[1] if self.how == "mean" else total

    def fits(self, tensor: Tensor, parts: int = 1) -> bool:
        """Whether a tensor looks like one that was joined side by side, or like one of its equal `parts`."""
        return self.how == "cat" and tensor.ndim == self.ndim and tensor.shape[self.dim] * parts == self.size


class Unjoined(PartialActivation):
    """Acts as the whole tensor, which it fetches from the other ranks when its values are first needed."""

    description = "an output that each head has (such as attention weights)"
    is_in_use = False  # in this process
    own: Tensor
    join: Join
    fetch: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        cls.refuse_new_shape(func, args)
        args, kwargs = mapped((args, kwargs or {}), lambda tensor: tensor.fetch() if type(tensor) is cls else tensor)
        return func(*args, **kwargs)

    def plain_values(self, action: str) -> Tensor:
        return self.fetch()

    def take_values(self, values: Tensor) -> None:
        self.fetch = lambda: values
        vars(self).pop("own", None)

    def data_ptr(self) -> int:
        return self.fetch().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.fetch().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())


class _JoinLater(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, join: Join, group: Group) -> Tensor:
        ctx.join, ctx.group, shape = join, group, list(own.shape)
        if join.how == "cat":
            shape[join.dim] = join.size if join.size % group[1] else shape[join.dim] * group[1]
        result = Tensor._make_wrapper_subclass(Unjoined, shape, dtype=own.dtype, device=own.device)
        values = own.detach()

        @functools.cache
        def fetch() -> Tensor:
            meet(f"reading {Unjoined.description}", [group[0]])
            return join.whole(values, group).contiguous()

        result.fetch = fetch
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.join.how == "cat":
            return collectives.cut(grad, ctx.group, ctx.join.dim), None, None
        return grad / ctx.group[1] if ctx.join.how == "mean" else grad, None, None


def joined(output: Any, joins: Sequence[Join | None], group: Group) -> Any:
    """Returns a block's output with its tensors whole. `joins` has an entry for each."""
    can_wait = not torch.compiler.is_compiling() and any(
        finish_joins in module._forward_hooks.values() for module in called_modules()
    )
    rest = list(joins)

    def replace(own: Tensor) -> Tensor:
        if (join := rest.pop(0)) is None:
            return own
        if not can_wait:
            return join.whole(own, group)
        Unjoined.is_in_use = True
        with torch._C.DisableTorchFunctionSubclass():  # dropout's mark of a shard must not spread to it
            result = _JoinLater.apply(own, join, group)
        result.own, result.join = own, join
        return result

    return mapped(output, replace)


def narrowed(arguments: Any, joins: Sequence[Join | None], group: Group) -> Any:
    """Returns a block's arguments with this rank's part of those that a block has returned whole, as a KV cache."""
    rest = list(joins)

    def replace(whole: Tensor) -> Tensor:
        if not rest or (join := rest.pop(0)) is None or not join.fits(whole):
            return whole
        if type(whole) is Unjoined and "own" in vars(whole) and not whole.fetch.cache_info().currsize:  # type: ignore[attr-defined]
            return whole.own
        return collectives.cut(whole, group, join.dim)

    return mapped(arguments, replace)


def finish_joins(module: nn.Module, args: object, output: Any) -> Any:
    """A model's forward hook, after which one rank alone can use what the model has returned."""
    if torch.compiler.is_compiling() or not Unjoined.is_in_use:
        return None
    return mapped(output, lambda tensor: tensor.clone() if type(tensor) is Unjoined else tensor)
