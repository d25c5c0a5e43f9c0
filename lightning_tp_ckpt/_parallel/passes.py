"""Has the tensor-parallel ranks meet once in each forward pass, so that a pass on one rank alone is an error.

Code may call any part of a model, so no module marks the start of a pass. Instead the blocks are numbered as they are
first called, and a pass begins wherever a block is new, or does not come after the one before it.
"""

import itertools

import torch

from lightning_tp_ckpt._parallel.whole.meeting import meet_routinely

_numbers = itertools.count()
_latest: dict[str, int] = {}  # the number of the block that was called last, by the name of its group


def begin_pass(group: str, checksum: int = 0) -> bool:
    """Meets the group's other ranks, and tells whether all have the same checksum."""
    agree = meet_routinely(
        f"a call of a sharded model with{'out' * (not torch.is_grad_enabled())} gradients", group, checksum
    )
    _latest[group] = -1
    return agree


def enter_block(number: int | None, group: str) -> int:
    """Notes a call of a block, whose `number` is `None` the first time. Returns its number."""
    if number is None or number <= _latest.get(group, number):
        begin_pass(group)
    _latest[group] = number = next(_numbers) if number is None else number
    return number
