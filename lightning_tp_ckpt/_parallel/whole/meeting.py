"""Has the ranks meet on the host before a collective call that the user's code has caused without knowing it.

That code may run on one rank alone, under `if rank == 0:`, where the call would hang or pair up with another one. A
meeting has a gloo group of its own, so a rank can give it up and raise. It must not do so for a rank that is only late.
So a thread on each rank notes in the store when the rank is stuck waiting for others, and once all are, none will come.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import _disable_current_modes

from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._comm.control.group import collective_timeout
from lightning_tp_ckpt._comm.control.side_groups import SideGroups, has_job_failed
from lightning_tp_ckpt._sharding.dtensors import is_traced

RANK_ZERO_SECONDS = 20.0  # in a script, whose other ranks may have nothing more to do
_HABIT = 4  # after so many meetings for one purpose, a rank that is not stuck is sure to be late
_POLL_SECONDS = 0.5
_STUCK_POLLS, _ROUTINE_STUCK_POLLS = 4, 24
_DEVICE_POLLS = 60  # a rank that waits for its device may also be waiting for honest work
_OPERATOR_CODE = (f"torch{os.sep}_ops.py", f"torch{os.sep}_library")  # it lies between an operator and its caller
_WAITING_CODE = (f"torch{os.sep}distributed", f"lightning_tp_ckpt{os.sep}_comm", f"styles{os.sep}collectives.py")
_STORAGE_CODE = f"torch{os.sep}distributed{os.sep}checkpoint"  # a rank in there waits for its disk
_GONE = "another rank has failed or ended"

Ranks = dist.ProcessGroup | str  # the styles know their group by its name

_detectors = weakref.WeakKeyDictionary[dist.ProcessGroup, "_StuckDetector"]()  # by the default group


class _Purpose(NamedTuple):
    what: str
    appointment: str | None = None
    is_routine: bool = False
    checksums: tuple[int, int] = (0, 0)


def meet(what: str, groups: Iterable[Ranks], appointment: str | None = None) -> None:
    """Returns when the ranks of each group have all come for `what`, such as "norm of head.weight".

    Args:
        appointment: A unique name, for a meeting that a rank will `cancel` if it stays away. Nothing is then inferred
            from how long the others take, or from where they wait.

    Raises:
        RuntimeError: if some never will, or have come for something else.
    """
    for group in groups:
        _meet(_Purpose(what, appointment), group)


def meet_routinely(what: str, group: Ranks, checksum: int = 0, second: int = 0) -> tuple[bool, bool]:
    """Is `meet` for a call that every program makes, and so is slower to give up. Tells which checksums agree."""
    return _meet(_Purpose(what, is_routine=True, checksums=(checksum, second)), group)


def texts_of_all(text: str, group: Ranks) -> list[str]:
    """Returns the start of each rank's text. Call it on all ranks, right after a meeting."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        return watch().place(_resolved(group)).texts_of_all(text)


def _resolved(group: Ranks) -> dist.ProcessGroup:
    return distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def _meet(purpose: _Purpose, group: Ranks) -> tuple[bool, bool]:
    if (group := _resolved(group)).size() == 1 or is_traced():
        return True, True
    if os.getpid() != watch().process:
        raise RuntimeError(
            f"{purpose.what} needs the other ranks, and a forked process, such as a DataLoader's worker, cannot reach "
            "them. Compute the value before, and hand it a plain tensor, as from full_tensor()."
        )
    # Selective checkpointing must see the same operators when it recomputes, and gloo takes no tensor of torch.func.
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        return watch().place(group).meet(purpose)


def connect(group: dist.ProcessGroup) -> None:
    """Prepares a group's meetings while all its ranks are sure to be here. They then notice at once if one ends."""
    if group.size() > 1:
        watch().place(group).connect()
        watch().sharding_thread = threading.current_thread()


def is_in_background() -> bool:
    """Tells whether this thread may be running beside training, whose collective calls would mix with its own."""
    return threading.current_thread() not in (threading.main_thread(), watch().sharding_thread)


def cancel(appointment: str) -> None:
    """Says that this rank will not come. It does not wait, and has no effect if no other rank comes either."""
    for detector in list(_detectors.values()):
        with contextlib.suppress(RuntimeError):  # the store is gone
            detector.store.add(appointment, detector.world_size)


def watch() -> "_StuckDetector":
    """Starts this rank's thread, once. It must also run on the ranks that stay away from a meeting."""
    assert dist.group.WORLD is not None
    if dist.group.WORLD not in _detectors:
        _detectors[dist.group.WORLD] = _StuckDetector(dist.group.WORLD)
    return _detectors[dist.group.WORLD]


@contextlib.contextmanager
def without_time_limit() -> Iterator[None]:
    """Surrounds a loop whose ranks keep calling each other, so that a rank that is not stuck is sure to be late."""
    detector = watch()
    before, detector.has_limit = detector.has_limit, False
    try:
        yield
    finally:
        detector.has_limit = before


class _StuckDetector:
    """Counts this rank in the store for as long as its main thread stays in one call that waits for other ranks."""

    def __init__(self, world: Any) -> None:
        self.has_limit, self.is_in_meeting, self.world_size = world.rank() == 0, False, world.size()
        prefix = f"lightning_tp_ckpt/meetings {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self.store = dist.PrefixStore(prefix, distributed_c10d._get_default_store())
        self.sharding_thread = threading.current_thread()
        self._places: dict[tuple[int, ...], _Place] = {}
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._done, self.process = threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        weakref.finalize(world, self._stop)  # also at exit, before the interpreter frees a group that still waits

    def place(self, group: dist.ProcessGroup) -> "_Place":
        ranks = tuple(dist.get_process_group_ranks(group))
        return self._places.get(ranks) or self._places.setdefault(ranks, _Place(self, ranks))

    def _stop(self) -> None:
        if os.getpid() == self.process:  # a DataLoader's worker has neither the thread nor the right to the sockets
            self._done.set()
            self._thread.join(1)
            for place in self._places.values():
                place.close()

    def _run(self) -> None:
        store = functools.cache(self.store.clone)  # type: ignore[attr-defined]  # the main thread may wait on its own
        last, polls, was_stuck = None, 0, False
        with contextlib.suppress(RuntimeError):  # the store is gone
            while not self._done.wait(_POLL_SECONDS):
                now, waits = self._main_call()
                last, polls = now, polls + 1 if now == last else 0
                if not waits and polls >= _DEVICE_POLLS and self._device is not None:
                    waits = not torch.cuda.default_stream(self._device).query()
                if (is_stuck := waits and polls >= _STUCK_POLLS) != was_stuck:
                    store().add("stuck", 1 if (was_stuck := is_stuck) else -1)

    def _main_call(self) -> tuple[object, bool]:
        """Identifies the call that the main thread is in, and tells whether that is one which waits for other ranks.

        Only its stack shows that: gloo and NCCL do not tell which of their calls are under way.
        """
        if self.is_in_meeting:
            return "a meeting", True
        # In Python 3.11, a collection while another thread's frames are read can freeze the process or corrupt it.
        with without_collection():
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            if frame is None:
                return None, False
            callers = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
            file = next((file for file in callers if not any(part in file for part in _OPERATOR_CODE)), "")
        is_waiting = any(part in file for part in _WAITING_CODE) and _STORAGE_CODE not in file
        return (id(frame), frame.f_lasti), is_waiting


class _Place:
    """Where one set of ranks meets. A meeting that a rank has given up stays open, and its next one takes it over."""

    def __init__(self, detector: _StuckDetector, ranks: tuple[int, ...]) -> None:
        self._detector, self._ranks, self._side = detector, ranks, SideGroups.of(ranks)
        self._arrivals = 0  # how many the store will have counted when all have come for the first time
        self._is_connected = False
        self._held = Counter[str]()
        self._open: tuple[torch.Tensor, Any] | None = None

    def close(self) -> None:
        if self._open is not None:
            self._side.disconnect("meetings")

    def connect(self) -> None:
        self._side.connect("meetings", collective_timeout())
        self._is_connected = True

    @torch.inference_mode(False)
    def meet(self, purpose: _Purpose) -> tuple[bool, bool]:
        what, group, ticket = purpose.what, self._group(purpose), zlib.crc32(purpose.what.encode())
        if self._open is None:
            tickets = torch.tensor([sign * n for n in (ticket, *purpose.checksums) for sign in (1, -1)], device="cpu")
            self._open = tickets, group.allreduce([tickets], _maximum())
        tickets, work = self._open
        self._wait(purpose, functools.partial(_ends_soon, work))
        self._open, (most, least, *checksums) = None, tickets.tolist()
        if most == -least == ticket:
            self._held[what] += 1
            return checksums[0] == -checksums[1], checksums[2] == -checksums[3]
        if most == -least:  # the others have come for what this rank gave up
            raise _apart(what, "the others came too late for an earlier call")
        wanted = self.texts_of_all(what)
        for rank, other in zip(self._ranks, wanted, strict=True):
            if other != wanted[0]:
                raise _apart(wanted[0], f"when rank {self._ranks[0]} came for that, rank {rank} came for {other}")
        return self.meet(purpose)  # a rank had left an earlier one open, with that one's checksum

    @torch.inference_mode(False)
    def texts_of_all(self, text: str) -> list[str]:
        own = torch.frombuffer(bytearray(text.encode()[:256].ljust(256)), dtype=torch.uint8)
        self._side.lanes["meetings"].allgather([texts := [torch.empty_like(own) for _ in self._ranks]], [own]).wait()
        return [bytes(each.tolist()).decode(errors="replace").strip() for each in texts]

    def _group(self, purpose: _Purpose) -> Any:
        """Connects the ranks when they first meet. They count themselves in the store, since connecting would block."""
        if not self._is_connected:
            count, size = functools.partial(self._detector.store.add, f"arrivals {hash(self._ranks)}"), len(self._ranks)
            self._arrivals = self._arrivals or -(-count(1) // size) * size
            self._wait(purpose, lambda: count(0) >= self._arrivals or bool(time.sleep(0.01)))  # type: ignore[func-returns-value]
            self.connect()
        return self._side.lanes["meetings"]

    def _wait(self, purpose: _Purpose, have_come: Callable[[], bool]) -> None:
        detector, start, polls, stuck = self._detector, time.monotonic(), 0, 0
        what, appointment, is_routine, _ = purpose
        has_limit = detector.has_limit and self._held[what] < _HABIT and not (appointment or is_routine)
        detector.is_in_meeting = True
        try:
            while not have_come():
                if (waited := time.monotonic() - start) < (polls + 1) * _POLL_SECONDS:
                    continue
                if has_job_failed():
                    raise _apart(what, _GONE)
                is_hopeless = detector.store.add(appointment or "stuck", 0) >= detector.world_size
                polls, stuck = polls + 1, stuck + 1 if is_hopeless else 0
                if stuck >= (_ROUTINE_STUCK_POLLS if is_routine else _STUCK_POLLS):
                    raise _apart(what, "the others have gone on without it")
                if waited > (RANK_ZERO_SECONDS if has_limit else collective_timeout().total_seconds()):
                    raise _apart(what, f"the others did not come in {waited:.0f} s. If they are late, add a barrier")
        except RuntimeError as error:
            if what in str(error):
                raise
            raise _apart(what, _GONE) from error
        finally:
            detector.is_in_meeting = False


@functools.cache
def _maximum() -> Any:
    options: Any = dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(days=365)  # `_wait` has the present limit
    return options


def _ends_soon(work: Any) -> bool:
    try:
        work.wait(timedelta(seconds=_POLL_SECONDS))
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _apart(what: str, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{what} needs every rank that holds a part of it, and {cause}.\n"
        "Compute the value on all ranks, outside `if rank == 0:` and rank_zero_only, and then use it on one."
    )
