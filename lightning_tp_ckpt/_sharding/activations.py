"""The base of the activations that have their whole shape, while this rank holds only a part of their values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class PartialActivation(Tensor):
    """Has no memory of its own. The calls of torch that go straight to memory are sent to these methods.

    Attributes:
        description: For errors.
    """

    description: str

    def plain_values(self) -> Tensor:
        """Returns all values, outside autograd. Every rank that has a part must call it."""
        raise NotImplementedError

    def take_values(self, values: Tensor) -> None:
        """Does what assigning to `data` does, given all values."""
        raise NotImplementedError

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    @classmethod
    def refuse_new_shape(cls, operator: Any, args: Sequence[object]) -> None:
        """Raises for an operator such as `unsqueeze_`, which would change only a gathered copy."""
        if torch.Tag.inplace_view in operator.tags and isinstance(args[0], cls) and operator._opname != "detach_":
            raise RuntimeError(f"{cls.description} does not support {operator._opname}. Use a function that copies.")
