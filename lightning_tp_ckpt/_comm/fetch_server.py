"""Lets any rank ask rank 0 for one tensor at any moment, whatever the other ranks are doing.

This serves hooks, which may touch different tensors on different ranks. Ordinary loading never uses it.
"""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.memory import allocate, flat_bytes
from lightning_tp_ckpt._comm.control import ControlGroup, collective_timeout, delivering
from lightning_tp_ckpt._deferred.sources import TensorSource

_IDLE = timedelta(days=365)
_FAREWELL = timedelta(seconds=5)


class TensorFetchServer:
    def __init__(self, control: ControlGroup, read: Callable[[TensorSource], Tensor]) -> None:
        self._control, self._read = control, read
        self._bell, self._tag = control.new_tag(), control.new_tag()
        self._turn = threading.Lock()
        self._open = True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.bytes_sent = 0
        if control.rank == 0 and control.size > 1:
            self._thread.start()

    def fetch(self, origin: TensorSource) -> Tensor:
        if not self._open:
            raise CheckpointError(f"a tensor of {self._control.name} was used after the load had failed")
        with self._turn, torch.inference_mode(False):
            if self._control.rank == 0:
                return self._read(origin)
            tensor = allocate(origin.shape, origin.dtype)
            with delivering():
                self._ring(self._control.rank, self._control.patience)
                self._control.send(origin, 0, self._tag)
                if (failure := self._control.receive(0, self._tag)) is None and tensor.numel():
                    self._control.group.recv([flat_bytes(tensor)], 0, self._tag).wait(collective_timeout())
            if failure is not None:
                raise CheckpointError(failure)
            return tensor

    def close(self) -> None:
        """Call it on every rank, once they have agreed that none has more to ask."""
        was_open, self._open = self._open, False
        if was_open and self._control.rank == 1:
            with contextlib.suppress(RuntimeError):
                self._ring(0, _FAREWELL)
        if was_open and self._thread.is_alive():
            self._thread.join(_FAREWELL.total_seconds())

    def _ring(self, rank: int, within: timedelta) -> None:
        self._control.group.send([torch.tensor([rank], device="cpu")], 0, self._bell).wait(within)

    def _serve(self) -> None:
        caller = torch.zeros(1, dtype=torch.int64, device="cpu")
        with contextlib.suppress(Exception):  # a lost peer: the main thread finds that out for itself
            while True:
                dist.irecv(caller, group=self._control.group, tag=self._bell).wait(_IDLE)  # type: ignore[union-attr]
                if not (rank := int(caller)):
                    return
                self._answer(rank)

    def _answer(self, rank: int) -> None:
        origin = self._control.receive(rank, self._tag)
        try:
            with self._turn:
                data = flat_bytes(self._read(origin).cpu().contiguous())
        except Exception as error:
            self._control.send(explain(error), rank, self._tag)
            return
        self._control.send(None, rank, self._tag)
        if data.numel():
            self._control.group.send([data], rank, self._tag).wait(collective_timeout())
            self.bytes_sent += data.nbytes
