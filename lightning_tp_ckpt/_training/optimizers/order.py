"""Gives an optimizer's parameters one order on all ranks. A set gives them another in each process."""

from collections.abc import Sequence

import torch
from isal.isal_zlib import crc32
from torch.optim import Optimizer

from lightning_tp_ckpt._parallel.whole.meeting import meet_routinely
from lightning_tp_ckpt._training.clipping import parameters_of
from lightning_tp_ckpt._training.gradient_driver import GradientDriver

KNOWN_HOMES = ("torch.optim.", "transformers.")  # their optimizers do the same on every rank, and draw no numbers

_COUNT = "_tp_ckpt_ordered"


@torch.compiler.disable
def follow_first_order(optimizer: Optimizer, driver: GradientDriver) -> None:
    """Sorts each group as the stage's first rank has it. All must call it; they meet only if it has new parameters.

    Ranks that have different parameters, as when each replica steps a share of them, keep their orders.

    Raises:
        ValueError: if the groups differ too, or for another library's optimizer, which may have noted the old order.
    """
    if vars(optimizer).get(_COUNT) == (count := len(parameters_of(optimizer))):
        return
    may_sort = f"{type(optimizer).__module__}.".startswith(KNOWN_HOMES)
    places = {id(p): (own.number, n) for own in driver.models() for n, p in enumerate(own.held())}
    for peers in (peers for peers in (driver.dims.replicas, driver.dims.tensor) if peers.size > 1):
        own = [[places.get(id(p), (-1, *p.size())) for p in group["params"]] for group in optimizer.param_groups]
        if meet_routinely("an optimizer's first step", peers.group, crc32(repr(own).encode()))[0]:
            continue
        everyone = peers.gather(own)
        if not _are_equal([sorted(place for group in groups for place in group) for groups in everyone]):
            continue
        if not (may_sort and _are_equal([list(map(sorted, groups)) for groups in everyone])):
            raise ValueError(
                f"the ranks list the parameters of {type(optimizer).__name__} in different orders, as a set gives "
                "them. Take them from the model's parameters() in its order, or sort them by name."
            )
        for group, theirs, mine in zip(optimizer.param_groups, everyone[0], own, strict=True):
            numbers = {place: number for number, place in enumerate(theirs)}
            order = sorted(range(len(mine)), key=[numbers[place] for place in mine].__getitem__)
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][number] for number in order]
    vars(optimizer)[_COUNT] = count


def _are_equal(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)
