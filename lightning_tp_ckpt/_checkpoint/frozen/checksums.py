"""A checksum of a tensor that is the same however the tensor is sharded. Each rank sums its share on its own device.

Each element's bits are multiplied by an odd, random-looking factor for each of its indices, and the products are added
modulo 2**64. So any one changed element changes the sum, and moved rows or columns almost surely do. Files hold these
sums, so the formula must never change.
"""

import zlib
from collections.abc import Hashable, Mapping
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import is_plain
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.tensor import is_dense_tensor
from lightning_tp_ckpt._sharding.layout import Piece, local, locate, pieces

K = TypeVar("K", bound=Hashable)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_STEP_ON_CPU, _STEP = 2**17, 2**23  # elements; the first stays in the cache
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85, 0x5851F42D4C957F2D)


def can_sum(tensor: object) -> TypeGuard[Tensor]:
    if not (isinstance(tensor, Tensor) and is_dense_tensor(tensor)):
        return False
    is_pending = isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)
    return not is_pending and tensor.itemsize in _INTEGERS and is_plain(local(tensor))


def checksums(control: ControlGroup, tensors: Mapping[K, tuple[Tensor, torch.dtype]]) -> dict[K, int | None]:
    """Returns the checksums of all ranks' tensors, each as cast to its dtype. Every rank calls it.

    A tensor whose copies differ between the ranks has `None`.
    """
    totals = {
        (key, place[1], tuple(tensor.shape)): _sum_of_share(local(tensor), pieces(*place), dtype)
        for key, (tensor, dtype) in tensors.items()
        if (place := locate(tensor)) is not None
    }
    slices: dict[tuple[K, Hashable, Hashable], set[int]] = {}
    for of_rank in control.distinct({where: int(total) for where, total in totals.items()})[0]:
        for where, total in of_rank.items():
            slices.setdefault(where, set()).add(total)
    found: dict[K, int | None] = {}
    for (key, _, shape), copies in slices.items():
        so_far = found.get(key, zlib.crc32(repr(shape).encode()))
        found[key] = None if so_far is None or len(copies) > 1 else (so_far + copies.pop()) % 2**64
    return found


def _sum_of_share(share: Tensor, held: list[Piece], dtype: torch.dtype) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=share.device)
    for whole, start in held:
        for box in whole.split(_STEP_ON_CPU if share.is_cpu else _STEP):
            values = box.rebased(whole.start, start).of(share).to(dtype).contiguous()
            bits = values.view(-1).view(_INTEGERS[dtype.itemsize]).long()
            if dtype.itemsize == 8:  # in two halves, since a product would lose most of its upper bits
                bits = (bits.view(-1, 2) * _factors(-1, 0, 2, share.device)).sum(-1)
            bits = bits.view(box.size)
            for dim in reversed(range(len(box.size))):
                bits = bits.mul_(_factors(dim, box.start[dim], box.size[dim], share.device)).sum(-1)
            total += bits
    return total


def _factors(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(start, start + count, device=device) + ((dim + 2) << 48)
    for multiplier in _MULTIPLIERS:
        mixed = mixed * multiplier
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
    return mixed | 1
