"""Streams and events. A stream is a thread that runs a queue of tasks in order, some time after the host added them."""

import contextlib
import os
import queue
import random
import signal
import sys
import threading
import time
import traceback
import warnings

import torch

from support.simulated_cuda import shim

MOST_DELAY = 0.002  # seconds by which a copy or a message may start late
LAG = {"copy": 0.0, "send": 0.0, "receive": 0.0}  # seconds by which each of a kind is certain to start later still
SYNC_WARNING = "called a synchronizing CUDA operation"  # torch's own words

_library = shim.library()
_dice = random.Random()
_streams = {}  # by device and number; number 0 is the default stream
_sync_debug_mode = 0


def index_of(device=None):
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return _library.get_device() if index is None else index


def delay(kind):
    time.sleep(LAG[kind] + _dice.random() * MOST_DELAY)


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def get_sync_debug_mode():
    return _sync_debug_mode


def report_sync():
    if _sync_debug_mode == 2:
        raise RuntimeError(SYNC_WARNING)
    if _sync_debug_mode == 1:
        warnings.warn(SYNC_WARNING, stacklevel=2)


def block_until(done):
    """As inside the CUDA driver, no Python signal handler runs before the wait ends."""
    if done is not None and not done.is_set():
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGTERM})
        try:
            done.wait()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Stream:
    """`tail` is set once all that was queued so far has run."""

    def __init__(self, device=None, priority=0, *, number=None):
        self.device = torch.device("cuda", index_of(device))
        self.number = len(_streams) + 1 if number is None else number
        self.tail = None
        self._lock, self._process = threading.Lock(), None
        _streams[self.device.index, self.number] = self

    def enqueue(self, task):
        with self._lock:
            if self._process != os.getpid():  # a fork does not copy the thread
                self._process, self._tasks = os.getpid(), queue.SimpleQueue()
                threading.Thread(target=self._run, daemon=True).start()
            self.tail = done = threading.Event()
            self._tasks.put((task, done))
        return done

    def _run(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGTERM})
        while True:
            task, done = self._tasks.get()
            try:
                with torch.inference_mode():
                    task()
            except BaseException:  # NCCL's watchdog ends the process too
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(134)
            del task
            done.set()

    def follow(self, done):
        if done is not None and not done.is_set():
            self.enqueue(done.wait)

    def wait_event(self, event):
        self.follow(event.done)

    def wait_stream(self, other):
        self.follow(other.tail)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return self.tail is None or self.tail.is_set()

    def synchronize(self):
        report_sync()
        block_until(self.tail)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.done = None

    def record(self, stream=None):
        self.done = (stream or current_stream()).tail

    def wait(self, stream=None):
        (stream or current_stream()).follow(self.done)

    def query(self):
        return self.done is None or self.done.is_set()

    def synchronize(self):
        block_until(self.done)


def numbered(device, number):
    return _streams[device, number]


def default_stream(device=None):
    return _streams[index_of(device), 0]


def current_stream(device=None):
    index = index_of(device)
    return _streams[index, _library.get_stream(index)]


def set_stream(new):
    _library.set_device(new.device.index)
    _library.set_stream(new.device.index, new.number)


@contextlib.contextmanager
def stream(new):
    if new is None:
        yield
        return
    device, old = _library.get_device(), current_stream(new.device)
    set_stream(new)
    try:
        yield
    finally:
        set_stream(old)
        _library.set_device(device)


def synchronize(device=None):
    report_sync()
    for each in list(_streams.values()):
        if each.device.index == index_of(device):
            block_until(each.tail)


def sleep(cycles):
    """Keeps the current stream busy, as on a card of 1 GHz."""
    current_stream().enqueue(lambda: time.sleep(cycles / 1e9))


for _device in range(_library.device_count()):
    Stream(_device, number=0)
