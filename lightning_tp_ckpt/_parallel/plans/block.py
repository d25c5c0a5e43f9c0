"""A block: the module within which activations are cut, and its two ways to run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from lightning_tp_ckpt._parallel.styles.local_style import style_of

Sizes = Sequence[tuple[object, str, object]]  # an owner, one of its attributes, and the value for this rank

SWITCHED = "_tp_ckpt_switched"  # the attribute in which a module has the whole values of the sizes that a block sets


@dataclass(eq=False)
class Block:
    """Some sharded modules that hand each other this rank's heads or features.

    A block can also gather: each member then takes and gives whole activations, and the sizes are one device's. That
    is right whatever lies between the members, so it serves as the check's reference and as the fallback.

    Attributes:
        module: The innermost module around the members. It may hold other blocks too.
        members: Every module whose style switches with the block. `module` may be one.
        sizes: The remembered sizes to set while activations are cut. The check tries these alternatives in turn.
        is_proposed: Whether "auto" has made it. If so, it gathers when it fails the check; otherwise that is an error.
        reason: Why it gathers, to follow "since". A block that has one from the start is never cut.
        mode: The number of the alternative in force, or `None` while the block gathers.
        styles: The name of each member's style, or of its class.
        torch_hooks: For each member with one of torch's styles, the numbers of that style's hooks, and whether it has
            made the member's parameters DTensors.
        first_sizes: The integer attributes of the modules inside, before the user's code could divide them.
        hooked: A clause about a module inside that needs whole values. The block then gathers, if it can.
    """

    module: nn.Module
    members: list[nn.Module]
    sizes: list[Sizes] = field(default_factory=list)
    is_proposed: bool = False
    reason: str | None = None
    path: str = field(default="", init=False)
    mode: int | None = field(default=None, init=False)
    styles: dict[nn.Module, str] = field(default_factory=dict, init=False)
    torch_hooks: dict[nn.Module, tuple[set[int], bool]] = field(default_factory=dict, init=False)
    first_sizes: dict[nn.Module, dict[str, int]] = field(default_factory=dict, init=False)
    hooked: str | None = field(default=None, init=False)
    _whole_sizes: Sizes = field(default=(), init=False)

    @property
    def is_cut(self) -> bool:
        return self.mode is not None

    def divided_sizes(self, degree: int) -> Sizes:
        """Returns the sizes that the user's own code has divided by the degree, with their first values."""
        return [
            (module, name, first)
            for module, sizes in self.first_sizes.items()
            for name, first in sizes.items()
            if type(now := vars(module).get(name)) is int and now and now * degree == first
        ]

    def switch(self, mode: int | None) -> None:
        """Cuts the activations, with that alternative of the sizes, or gathers them for `None`."""
        for owner, name, value in self._whole_sizes:
            setattr(owner, name, value)
        sizes = self.sizes[mode] if self.sizes and mode is not None else ()
        self.mode, self._whole_sizes = mode, [(owner, name, getattr(owner, name)) for owner, name, _ in sizes]
        for owner, name, value in sizes:
            if isinstance(owner, nn.Module):
                vars(owner)[SWITCHED] = vars(owner).get(SWITCHED, {}) | {name: getattr(owner, name)}
            setattr(owner, name, value)
        for member in self.members:
            if (style := style_of(member)) is not None:
                style.gathers, style.shares_input = mode is None, self.hooked is None
