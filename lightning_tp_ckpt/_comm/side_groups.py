"""The gloo groups that carry small messages, and the heartbeat that tells a busy rank from a dead one."""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

Lane = Literal["foreground", "background"]

TAGS = 2**30
"""Conversations take their tags from below this number."""

_UNUSED_TAG = 2**31 - 1
_LONGEST_PAUSE_SECONDS = 5.0


def side_group(lane: Lane, timeout: timedelta) -> ProcessGroup:
    """The gloo group of all ranks for one thread's messages. The first call makes it, and is a collective call.

    torch keeps the group, and destroys it with the default one. `timeout` bounds the wait for the ranks to connect.
    """
    description = f"lightning_tp_ckpt_{lane}"
    for group in list(distributed_c10d._world.pg_names):
        if group.group_desc == description:
            return group
    return dist.new_group(backend="gloo", timeout=timeout, group_desc=description)


def sever(group: ProcessGroup, peers: Sequence[int]) -> None:
    """Ends every wait on the group, here and on the peers: gloo drops all its connections when a wait expires."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def forget(group: ProcessGroup) -> None:
    """Lets the next `side_group` replace a severed group."""
    if group in distributed_c10d._world.pg_names:
        dist.destroy_process_group(group)


class Heartbeat:
    """A thread that exchanges a byte with each of `peers` every so often, until `stop`.

    While it runs, a rank can wait for the others without a limit of its own, however long they compute or download.
    If a peer dies, freezes or is cut off, its beat is missed after `silence`, and the group is severed.
    `first_silence` applies to the first beat, since the peers start their heartbeats when they get there.
    """

    def __init__(
        self, group: ProcessGroup, peers: Sequence[int], tag: int, silence: timedelta, first_silence: timedelta
    ) -> None:
        self._group, self._peers, self._tag, self._silence = group, peers, tag, silence
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(first_silence,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Every rank calls it at the same point of the conversation."""
        self._stopping.set()
        self._thread.join()

    def _run(self, within: timedelta) -> None:
        pause = min(self._silence.total_seconds() / 4, _LONGEST_PAUSE_SECONDS)
        peers = list(self._peers)
        try:
            while peers := self._exchange(peers, within):
                within = self._silence
                self._stopping.wait(pause)
            if self._stopping.wait(self._silence.total_seconds()):  # or else the peers have left this rank behind
                return
        except RuntimeError:
            pass
        sever(self._group, self._peers)

    def _exchange(self, peers: list[int], within: timedelta) -> list[int]:
        """Returns the peers with which the exchange goes on: it ends when either side says that it is stopping."""
        stopping = self._stopping.is_set()
        own = torch.tensor([stopping], dtype=torch.uint8, device="cpu")
        theirs = {peer: torch.empty_like(own) for peer in peers}
        pending = [self._group.recv([flag], peer, self._tag) for peer, flag in theirs.items()]
        pending += [self._group.send([own], peer, self._tag) for peer in peers]
        for work in pending:
            work.wait(within)
        return [peer for peer, flag in theirs.items() if not (stopping or flag.item())]
