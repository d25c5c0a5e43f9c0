"""Which ranks hold which slices of each tensor, in a form that does not grow as ranks times tensors.

Ranks of one pipeline stage describe their tensors in the same words: a layout, and for each of its cuts an index
into a short list of positions. Only that list differs from rank to rank.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from torch import Tensor

from lightning_tp_ckpt._base.boxes import Shape
from lightning_tp_ckpt._base.layout import Layout, locate
from lightning_tp_ckpt._engine.plan import Spread
from lightning_tp_ckpt._engine.team import Team

Kind = tuple[Layout, int]
"""A layout, and the index of a rank's positions in it."""

Description = dict[Hashable, Kind]


def describe(tensors: Mapping[Hashable, Tensor]) -> tuple[Description, list[Shape]]:
    description: Description = {}
    kinds: dict[Hashable, Kind] = {}
    positions: list[Shape] = []
    for name, tensor in tensors.items():
        if (place := locate(tensor)) is not None:
            key = (place[0], getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None))
            if key not in kinds:
                kinds[key] = (place[0], len(positions))
                positions.append(place[1])
            description[name] = kinds[key]
    return description, positions


class Roster:
    def __init__(self, descriptions: list[Description], which: list[int], positions: list[list[Shape]]) -> None:
        """Rank `r` has `descriptions[which[r]]` and `positions[r]`."""
        self._descriptions, self._which, self._positions = descriptions, which, positions
        self._spreads: dict[Hashable, Spread] = {}

    @classmethod
    def collect(cls, team: Team, tensors: Mapping[Hashable, Tensor]) -> "Roster":
        return cls(*team.distinct(*describe(tensors)))

    def names(self) -> Iterable[Hashable]:
        return dict.fromkeys(name for description in self._descriptions for name in description)

    def spreads(self, name: Hashable, among: Sequence[int], order: Shape | None = None) -> list[Spread]:
        """How the ranks `among` hold a tensor: one spread for each way that it is cut, which is nearly always one."""
        by_layout: dict[Layout, dict[int, int]] = {}
        for number, description in enumerate(self._descriptions):
            if (kind := description.get(name)) is not None:
                by_layout.setdefault(kind[0], {})[number] = kind[1]
        spreads = []
        for layout, indices in by_layout.items():
            key = (layout, tuple(indices.items()), among[0], len(among), order)
            if key not in self._spreads:
                ranks = (rank for rank in among if self._which[rank] in indices)
                holders = ((rank, self._positions[rank][indices[self._which[rank]]]) for rank in ranks)
                self._spreads[key] = Spread(layout, holders, order)
            spreads.append(self._spreads[key])
        return spreads
