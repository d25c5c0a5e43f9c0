"""The random generators and epoch numbers inside a DataLoader's workers.

New workers that read a pass from its start draw what they drew before. Persistent workers carry their state from pass
to pass, though, and torchdata's start in the middle of one. So these workers post their state in shared memory, as
JSON, and a resume starts their successors with it.
"""

import contextlib
import functools
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, _DatasetKind, get_worker_info

from lightning_tp_ckpt._base.generators import Generator, generator_state, set_generator_state
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._trainer.compat.patches import replaced
from lightning_tp_ckpt._trainer.resume.data import loader_state

LOST = "lost"
Texts = list[str]
"""For each worker, what has changed since it started: nothing (""), JSON, or `LOST` if that could not be noted."""

_GENERATOR_BYTES = 2**14
_PATIENCE_SECONDS = 10


class _Board:
    """Shared memory that holds each worker's state at the start of the pass, and after each of its last few batches."""

    def __init__(self, workers: int, kept: int, nbytes: int) -> None:
        self.kept = kept
        self.flags = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()  # the pass; has any state changed
        self.heads = torch.zeros(workers, kept + 1, 3, dtype=torch.int64, device="cpu").share_memory_()
        self._texts = torch.zeros(workers, kept + 1, nbytes, dtype=torch.uint8, device="cpu").share_memory_()

    def post(self, worker: int, number: int, batches: int, text: str) -> None:
        slot = batches and 1 + batches % self.kept
        data = (text if len(text) <= self._texts.shape[2] else LOST).encode()
        self._texts.numpy()[worker, slot, : len(data)] = np.frombuffer(data, np.uint8)
        self.heads.numpy()[worker, slot] = number, batches, len(data)

    def read(self, worker: int, batches: int) -> str | None:
        """Returns None if the worker is not that far into this pass, or much further."""
        slot = batches and 1 + batches % self.kept
        *found, length = self.heads.numpy()[worker, slot].tolist()
        is_there = found == [int(self.flags[0]), batches]
        return self._texts.numpy()[worker, slot, :length].tobytes().decode() if is_there else None


class WorkerStates:
    """Reads what one loader's workers post, and gives new workers the state of saved ones. It lives in the rank."""

    def __init__(self, loader: DataLoader[object], from_torchdata: bool) -> None:
        self._loader, self._from_torchdata, self._count = loader, from_torchdata, loader.num_workers
        generators = 3 + len(loader_state.generators_of(loader_state.parts_of(loader)))
        kept = 2 * (loader.prefetch_factor or 1) + 1 if from_torchdata else 1
        self._board = _Board(self._count, kept, generators * _GENERATOR_BYTES)
        self._seeding: Tensor | None = None  # the generator that the workers' seed was drawn from
        self._at_start: Texts = [""] * self._count
        self._taken: Texts = [""] * self._count  # after the last batch that was taken from each
        self._batches = [0] * self._count
        self._iterator_id: int | None = None

    @property
    def _seeder(self) -> torch.Generator:
        return self._loader.generator or torch.default_generator

    @contextlib.contextmanager
    def beginning(self, saved: Saved | None = None, idle: bool = False) -> Iterator[None]:
        """Surrounds a call that begins a pass. If it starts workers, they get the state of the `saved` ones.

        With `idle` the call is only to start them, and the pass after it is the one that counts.
        """
        loader, board = self._loader, self._board
        is_reused = loader.persistent_workers and loader._iterator is not None
        board.flags[0] += 1
        if not is_reused:
            saved = saved if saved is not None and len(saved["at_start"]) == self._count else None
            if saved is not None and idle and saved["seeding"] is not None:
                self._seeder.set_state(saved["seeding"])
            self._seeding = self._seeder.get_state()
            self._at_start = [*saved["at_start"]] if saved else [""] * self._count
        self._taken, self._batches = [*(saved["taken"] if saved else self._at_start)], [0] * self._count
        taken = [*self._taken] if self._from_torchdata else None
        start = _Worker(loader.worker_init_fn, board, int(board.flags[0]), self._at_start, taken, idle)
        with replaced(loader, "worker_init_fn", start):
            yield
        if not is_reused:
            self._iterator_id = id(loader._iterator)
        elif self._iterator_id == id(loader._iterator):
            self._at_start = [self._first_post(worker) for worker in range(self._count)]
            self._taken = [*self._at_start]

    def _first_post(self, worker: int) -> str:
        """Waits the moment between a worker's answer to the loader and its post."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (text := self._board.read(worker, 0)) is None and time.monotonic() < deadline:
            time.sleep(1e-4)
        return LOST if text is None else text

    def took_batch(self) -> None:
        """Notes the state of the torchdata worker that made the latest batch, as it was right after that batch."""
        if self._from_torchdata and (worker := getattr(self._loader._iterator, "_last_yielded_worker_id", -1)) >= 0:
            self._batches[worker] += 1
            if self.have_changed:
                text = self._board.read(worker, self._batches[worker])
                is_in_step = getattr(self._loader, "snapshot_every_n_steps", 1) == 1
                self._taken[worker] = text if text is not None and is_in_step else LOST

    @property
    def have_changed(self) -> bool:
        return bool(self._board.flags[1])

    def state(self, is_complete: bool) -> Saved:
        """Returns the workers' states at the start of this pass, or of the next one if this one `is_complete`."""
        at_start = self._at_start
        if is_complete and not self._from_torchdata:
            last = [int(self._board.heads[worker, 1, 1]) for worker in range(self._count)]
            at_start = [self._board.read(worker, last[worker]) or at_start[worker] for worker in range(self._count)]
        return {"seeding": self._seeding, "at_start": at_start, "taken": [*self._taken]}


@dataclass
class _Worker:
    """The loader's `worker_init_fn`. Inside a worker, it restores the state, and then posts it after each batch."""

    own_init: Callable[[int], None] | None
    board: _Board
    first_pass: int
    at_start: Texts
    taken: Texts | None  # only torchdata's workers go on from the middle of a pass
    idle: bool

    def __call__(self, worker: int) -> None:
        if self.own_init is not None:
            self.own_init(worker)
        self._worker, self._passes, self._dataset = worker, 0, get_worker_info().dataset  # type: ignore[union-attr]
        self._parts = loader_state.parts_of(SimpleNamespace(dataset=self._dataset))
        self._as_started = self._now()
        self._restore(self.at_start[worker])
        _DatasetKind.create_fetcher = functools.partial(self._begin_pass, _DatasetKind.create_fetcher)  # type: ignore[method-assign]

    def _begin_pass(self, create_fetcher: Callable[..., Any], kind: int, dataset: object, *args: object) -> object:
        """Wraps torch's `create_fetcher`, which is all that a persistent worker calls at the start of a pass."""
        if dataset is not self._dataset:  # a loader inside the dataset
            return create_fetcher(kind, dataset, *args)
        is_first, self._passes = not self._passes, self._passes + 1
        if is_first and self.idle:
            return SimpleNamespace(fetch=lambda _: None)
        self._pass, self._batches = self.first_pass if is_first else int(self.board.flags[0]), 0
        self._post()
        fetcher = create_fetcher(kind, dataset, *args)
        if self.taken is not None:
            streams = [dataset, fetcher.dataset_iter] if hasattr(fetcher, "dataset_iter") else []
            if streams and not any(isinstance(part, Stateful) for part in streams):
                return fetcher  # torchdata reads such a stream again from its start
            if is_first:
                self._restore(self.taken[self._worker])
        fetcher.fetch = functools.partial(self._fetch, fetcher.fetch)
        return fetcher

    def _fetch(self, fetch: Callable[[object], object], index: object) -> object:
        try:
            return fetch(index)
        finally:
            self._batches += 1
            self._post()

    def _generators(self) -> list[Generator]:
        shared: list[Generator] = [torch.default_generator, random._inst, np.random.mtrand._rand]
        return [*shared, *loader_state.generators_of(self._parts)]

    def _epochs(self) -> dict[str, tuple[Saved, str]]:
        return {
            f"{number}.{name}": (vars(part), name)
            for number, part in enumerate(self._parts)
            for name in loader_state.EPOCH_NAMES
            if type(getattr(part, "__dict__", {}).get(name)) is int and not isinstance(part, Stateful)
        }

    def _now(self) -> Saved:
        states = enumerate(map(generator_state, self._generators()))
        now = {str(n): state.numpy().tobytes().hex() if isinstance(state, Tensor) else state for n, state in states}
        return now | {key: attributes[name] for key, (attributes, name) in self._epochs().items()}

    def _post(self) -> None:
        changed = {key: value for key, value in self._now().items() if value != self._as_started.get(key)}
        self.board.post(self._worker, self._pass, self._batches, json.dumps(changed) if changed else "")
        if changed and (self._batches or self.taken is None):
            self.board.flags[1] = 1

    def _restore(self, text: str) -> None:
        saved = json.loads(text) if text not in ("", LOST) else {}
        for number, generator in enumerate(self._generators()):
            if isinstance(state := saved.get(str(number)), str):
                state = torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
            set_generator_state(generator, state)
        for key, (attributes, name) in self._epochs().items():
            attributes[name] = int(saved[key]) if key in saved else attributes[name]
