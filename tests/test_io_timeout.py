"""`io_timeout` bounds the time without progress, and nothing else."""

import os
import signal
import time
from datetime import timedelta

import pytest
from ranks import DIED, failure, run

from lightning_tp_ckpt import CheckpointError
from lightning_tp_ckpt._base.workers import note_progress
from lightning_tp_ckpt._comm.control import ControlGroup


def together(body, seconds=1):
    control = ControlGroup("load", "it", timedelta(seconds=seconds))
    with control.together():
        control.assemble(None, timedelta(seconds=30))
        return control.share(body(control), list)


def test_busy_ranks_are_waited_for_and_stalled_storage_is_not():
    def crawl():
        for _ in range(20):
            time.sleep(0.2)
            note_progress()
        return "read"

    def main(rank):
        work = [lambda c: c.run_io(crawl), lambda _: time.sleep(4) or "computed", lambda _: "idle", lambda _: "idle"]
        assert together(work[rank]) == ["read", "computed", "idle", "idle"]
        text = failure(together, lambda control: rank == 3 and control.run_io(lambda: time.sleep(600)))
        assert "on rank 3, storage made no progress" in text
        assert together(lambda _: rank) == [0, 1, 2, 3]

    run(4, main, deadline=60)


@pytest.mark.parametrize("victim", [0, 3])
def test_a_frozen_rank_is_given_up_on(victim):
    def main(rank):
        pids = together(lambda _: os.getpid())
        with pytest.raises(CheckpointError, match="another rank died"):
            together(lambda _: rank == victim and os.kill(os.getpid(), signal.SIGSTOP))
        if rank == 2:
            time.sleep(2)
            os.kill(pids[victim], signal.SIGKILL)

    assert run(4, main, deadline=40, may_die=[victim])[victim] == DIED
