"""Raises on every rank what one rank raises in the user's code, which may make collective calls of its own."""

import contextlib
import pickle
import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_store

from lightning_tp_ckpt._base.errors import explain
from lightning_tp_ckpt._comm.side_groups import sever

_PATIENCE_SECONDS = 10.0


@contextlib.contextmanager
def on_all_ranks(mesh: DeviceMesh, timeout: timedelta) -> Iterator[None]:
    """If the body raises on any rank, all ranks raise the first such error.

    The ranks meet in the process group's store, since the others may be inside a collective call that the failed
    rank never made. If they stay away, the failed rank closes its gloo connections, which ends their calls.
    """
    world = dist.group.WORLD
    assert world is not None
    store = dist.PrefixStore("lightning_tp_ckpt", _get_default_store())
    store = dist.PrefixStore(f"meeting {store.add(f'meetings of {world.rank()}', 1)}", store)
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
        store.compare_set("error", "", pickle.dumps((world.rank(), _portable(error))))  # type: ignore[arg-type]
    if store.add("arrived", 1) == world.size():
        store.set("over", "yes")
    if failure is None:
        store.wait(["over"], timeout)
    else:
        _wait_or_disconnect(store, [world, *mesh.get_all_groups()])
    if store.check(["error"]):
        rank, first = pickle.loads(store.get("error"))
        if failure is not None and rank == world.rank():
            raise failure
        first.add_note(f"This was raised on rank {rank}.")
        raise first from failure


def _portable(error: Exception) -> Exception:
    """The error itself if another process can rebuild it, or else one with its text."""
    with contextlib.suppress(Exception):
        if str(copy := pickle.loads(pickle.dumps(error))) == str(error):
            return copy
    return RuntimeError(explain(error))


def _wait_or_disconnect(store: dist.Store, groups: list[dist.ProcessGroup]) -> None:
    end = time.monotonic() + _PATIENCE_SECONDS
    while not store.check(["over"]):
        if time.monotonic() > end:
            store.set("disconnect", "yes")
            store.set("over", "yes")
        time.sleep(0.02)
    for group in groups if store.check(["disconnect"]) and dist.get_backend() == "gloo" else ():
        sever(group, [peer for peer in range(group.size()) if peer != group.rank()])
