"""The thread that tells whether a rank is stuck."""

import gc
import threading
import types

from support.ranks import run

from lightning_tp_ckpt._parallel.whole.meeting import _Watcher


def test_a_collection_cannot_freeze_a_rank_while_its_stack_is_read():
    def main(_):
        watcher, answers = types.SimpleNamespace(is_in_meeting=False), set()
        gc.enable()
        for threshold in range(1, 60):  # one of them is crossed in the middle of the reading
            gc.collect(0)
            gc.set_threshold(threshold)
            for _ in range(60):
                garbage = [threading.local()]  # freeing it takes the lock that the reading holds
                garbage.append(garbage)
                del garbage
                answers.add(_Watcher._main_call(watcher)[1])
        assert answers == {False} and gc.isenabled()

    run(1, main, backend=None, deadline=60)
