"""What sharding asks of a library of models. `_integrations` has the answers, and lists them here."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._parallel.choices import Choice, MatchedPlan
from lightning_tp_ckpt._parallel.styles.local_style import LocalStyle

T = TypeVar("T")


class ShardingAdapter:
    """One library's knowledge of its modules. By default a method does nothing, and `None` means "not mine"."""

    def wrapped_layer(self, module: nn.Module) -> nn.Module | None:
        """Returns the layer inside a wrapper that stands in for it, and takes its style."""

    def copies_in(self, module: nn.Module) -> list[nn.Module] | None:
        """Returns the copies of one module that a wrapper holds. Each takes the plan of the original."""

    def plain_paths(self, plan: MatchedPlan) -> Callable[[str], str] | None:
        """Returns a function that cuts from a path or a pattern what the library's wrappers have added."""

    def transposed_width(self, layer: nn.Module) -> str | None:
        """For a linear layer whose weight is stored as (in, out), names the attribute that counts its outputs."""

    def plan(self, root: nn.Module) -> dict[str, str] | None:
        """Returns the library's own plan, which "auto" consults. Its patterns need not all match."""

    def style_for_experts(self, module: nn.Module, degree: int) -> str | None:
        """Returns the style that "auto" gives to a module that stacks its experts' weights."""

    def portable_settings(self, config: object) -> dict[str, object]:
        """Returns the settings to change in a module's config, so that a copy of the module runs on the CPU."""
        return {}

    def completes(self, block: nn.Module) -> bool | None:
        """Whether a user's plan for this block need name only its layers, as the library's own plans do."""

    def implied_style(self, module: nn.Module) -> str | None:
        """Returns the style for a module of which a plan names only parameters."""

    def revise(self, plan: MatchedPlan) -> None:
        """Corrects or refuses a plan, before anything is sharded."""

    def style_for(self, module: nn.Module, choice: Choice, degree: int) -> LocalStyle | None:
        """Returns the style that carries out a choice, where that takes knowledge of the module."""

    def extend_style(self, wrapper: nn.Module, style: LocalStyle, path: str, degree: int) -> None:
        """Adds the wrapper's own parameters to the style of the layer inside it."""

    def after_sharding(self, root: nn.Module, mesh: DeviceMesh) -> None:
        """Adapts the methods of a model that a plan or the user's code has sharded."""

    def owns_hook(self, hook: object) -> bool | None:
        """Whether it is a hook of the library's own that needs no whole values, except while `records_heads`."""

    def records_heads(self) -> bool | None:
        """Whether those hooks collect something of each head, such as attention weights, in the call under way."""

    def initialise(self, lineage: Sequence[nn.Module], seed: object) -> bool:
        """Fills a module that was built on the meta device. Returns whether it has taken care of it.

        `lineage` leads from the model to that module. `seed` is the same for it on all ranks.
        """
        return False

    def after_initialising(self, root: nn.Module, names: Collection[str]) -> None:
        """Computes those of the named tensors that follow from others, once all have values."""

    def refill_emptied(self, root: nn.Module) -> None:
        """Computes the buffers that no checkpoint holds, if `to_empty` has left garbage in them."""


SHARDING_ADAPTERS: list[ShardingAdapter] = []


def first_answer(ask: Callable[[ShardingAdapter], T | None]) -> T | None:
    for adapter in SHARDING_ADAPTERS:
        if (answer := ask(adapter)) is not None:
            return answer
    return None


def base_of(module: nn.Module) -> nn.Module:
    """Returns the layer inside all wrappers that stand in for it, or `module` itself."""
    inner = first_answer(lambda adapter: adapter.wrapped_layer(module)) if module._modules else None
    return module if inner is None else base_of(inner)


def copies_in(module: nn.Module) -> list[nn.Module]:
    return first_answer(lambda adapter: adapter.copies_in(module)) or []
