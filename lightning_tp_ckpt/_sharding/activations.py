"""The base of the activations that have their whole shape, while this rank holds only a part of their values."""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor


def _on_values(tensor: "PartialActivation", name: str, /, *args: Any, **kwargs: Any) -> Any:
    values = tensor.plain_values(name).detach().requires_grad_(tensor.requires_grad)  # for torch to refuse it likewise
    return tensor if (result := getattr(values, name)(*args, **kwargs)) is values else result


class PartialActivation(Tensor):
    """Has no memory of its own. The calls of torch that go straight to memory are sent to these methods.

    Attributes:
        description: For errors.
    """

    description: str

    def plain_values(self, action: str) -> Tensor:
        """Returns all values outside autograd, in memory that is this tensor's from now on. Every rank must call it."""
        raise NotImplementedError

    def take_values(self, values: Tensor) -> None:
        """Does what assigning to `data` does, given all values."""
        raise NotImplementedError

    tolist = partialmethod(_on_values, "tolist")
    numpy = partialmethod(_on_values, "numpy")
    apply_ = partialmethod(_on_values, "apply_")
    __dlpack__ = partialmethod(_on_values, "__dlpack__")

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.plain_values("a copy").clone()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    @classmethod
    def refuse_new_shape(cls, operator: Any, args: Sequence[object]) -> None:
        """Raises for an operator such as `unsqueeze_`, which would change only a gathered copy."""
        if torch.Tag.inplace_view in operator.tags and isinstance(args[0], cls) and operator._opname != "detach_":
            raise RuntimeError(f"{cls.description} does not support {operator._opname}. Use a function that copies.")
