"""Gives the ranks of one replica the same batches."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, cast

from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from lightning_tp_ckpt._trainer.compat.shared_draws import order_alike, seed_workers
from lightning_tp_ckpt._training.batches import BatchSync
from lightning_tp_ckpt._training.run import TrainingRun


def for_replica(loader: DataLoader[Any], run: TrainingRun) -> DataLoader[Any]:
    order_alike(loader, run.streams)
    seed_workers(loader, run.dims.readers.index)
    sync = run.dims.same_batch and run.batch_sync
    return cast(DataLoader[Any], _SyncedLoader(loader, sync)) if sync else loader


def unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of Fabric's `state` with the user's own loaders."""
    return apply_to_collection(dict(state), _SyncedLoader, lambda loader: loader.original, allow_frozen=True)


class _SyncedLoader:
    """Yields the batches of the replica's first rank, and ends when they do. In all else it is the loader itself."""

    def __init__(self, loader: DataLoader[Any], sync: BatchSync) -> None:
        vars(self).update(vars(loader))  # Fabric's own wrapper copies them from here
        self.original, self._sync = loader, sync

    def __getattr__(self, name: str) -> object:
        if name == "original":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[object]:
        batches = iter(self.original)
        while one_or_none := cast(list[object], self._sync(list(itertools.islice(batches, 1)))):
            yield one_or_none[0]
