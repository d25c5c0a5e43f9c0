"""Keeps torch's functional all-gather, which DTensors and the styles use, from corrupting the heap of a CPU rank.

A gloo group has two worker threads. After each call they store its name in one C++ string, without a lock. Short names
fit inside the string, but that of a coalesced all-gather is allocated, so one thread may free it under the other.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from lightning_tp_ckpt._base.memory import flat_bytes

_OPS: Any = torch.ops._c10d_functional


@functools.cache
def avoid_coalesced_gathers() -> None:
    """From now on, the operator gathers CPU tensors with gloo's plain call, on any group."""
    torch.library.register_kernel(_OPS.all_gather_into_tensor.default, "cpu", _gather)


def _gather(tensor: Tensor, size: int, *group_and_options: object) -> Tensor:
    whole = tensor.new_empty(size * (len(tensor) if tensor.ndim else 1), *tensor.shape[1:])
    _OPS.all_gather_into_tensor_out(flat_bytes(tensor.contiguous()), size, *group_and_options, out=flat_bytes(whole))
    return whole
