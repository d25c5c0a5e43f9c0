"""SIGTERM and SLURM's requeue signal, acted on by all ranks at the same step boundary.

A signal reaches each rank at another moment, or only some ranks. Lightning's handlers make collective calls on the
spot, which deadlocks if the rank was in another one. Here a handler only counts. At each boundary the ranks exchange
their counts on the host, and then save, requeue or stop together.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, TypeVar, cast

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._comm.control import ControlGroup, collective_timeout, tree_neighbours
from lightning_tp_ckpt._comm.side_groups import forget, sever, side_group
from lightning_tp_ckpt._lightning.checkpoint_search import newest_hpc_number
from lightning_tp_ckpt._lightning.patches import replaced, wrapped

if TYPE_CHECKING:
    from lightning_tp_ckpt._lightning.strategy import TensorParallelStrategy

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object] | int | None

_TAG = 2**31 - 2  # above those of loads and saves, which share the group


def watch(trainer: pl.Trainer, stack: contextlib.ExitStack) -> None:
    """Handles the signals until `stack` closes. Every rank calls it, after anything else has patched the loops."""
    stack.enter_context(_Signals(trainer).handling())


class _Signals:
    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._signal_connector
        self._timeout = collective_timeout()
        self._stops = self._requeues = self._requeues_done = self._step = 0
        self._stop_handler: Handler = None
        self._previous: dict[int, Handler] = {}
        environment = getattr(trainer.strategy, "cluster_environment", None)
        requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
        self._requeue_signal: int | None = environment.requeue_signal if requeues else None  # type: ignore[union-attr]

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        self._connector.received_sigterm = False
        self._install()
        try:
            with contextlib.ExitStack() as stack:
                self._patch_loops(stack)
                yield
            self._boundary()
        except BaseException:
            # The `on_exception` hooks run next, and may save. Lightning puts these handlers back after them.
            self._connector._original_handlers = self._previous  # type: ignore[assignment]
            raise
        for number, handler in self._previous.items():
            if handler is not None:
                signal.signal(number, handler)

    def _install(self) -> None:
        """As in Lightning, the user's SIGTERM handler runs after ours, and one for the requeue signal replaces ours."""
        if threading.current_thread() is not threading.main_thread():
            return
        if (theirs := signal.getsignal(signal.SIGTERM)) is not self._stop_handler or theirs is None:
            self._previous[signal.SIGTERM] = theirs
            self._stop_handler = functools.partial(self._on_sigterm, theirs)
            signal.signal(signal.SIGTERM, self._stop_handler)
        if self._requeue_signal is not None:
            theirs = signal.getsignal(self._requeue_signal)
            if theirs in (None, signal.SIG_DFL):
                signal.signal(self._requeue_signal, self._on_requeue_signal)
            if theirs != self._on_requeue_signal and theirs is not self._stop_handler:
                self._previous[self._requeue_signal] = theirs

    def _on_sigterm(self, theirs: Handler, number: int, frame: FrameType | None) -> None:
        self._stops += 1
        if callable(theirs):
            theirs(number, frame)

    def _on_requeue_signal(self, number: int, frame: FrameType | None) -> None:
        self._requeues += 1

    def _patch_loops(self, stack: contextlib.ExitStack) -> None:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        stack.enter_context(replaced(self._connector, "register_signal_handlers", self._after_load))
        if trainer.state.fn == "fit":
            stack.enter_context(replaced(epoch_loop, "_broadcast_sigterm_tensor", lambda: None))
            stack.enter_context(wrapped(epoch_loop, "on_advance_end", self._after_batch))
            stack.enter_context(wrapped(trainer.fit_loop, "on_advance_end", self._after_epoch))
        loop = trainer.predict_loop if trainer.state.fn == "predict" else trainer._evaluation_loop
        stack.enter_context(wrapped(loop, "run", functools.partial(self._evaluate, loop)))

    def _after_load(self) -> None:
        self._install()  # `setup` or `on_fit_start` may have installed the user's handlers over ours
        self._step = self._trainer.global_step
        self._boundary()

    def _after_batch(self, finish: Callable[..., None], *args: object) -> None:
        """No boundary while gradients accumulate, since a checkpoint does not hold them."""
        finish(*args)
        loop = self._trainer.fit_loop.epoch_loop
        module, step = self._trainer.lightning_module, self._trainer.global_step
        has_stepped, self._step = step != self._step, step
        if not loop._should_accumulate() and not loop._is_training_done:
            # Under manual optimization only the gradients tell. A count that stays at 0 is not being kept.
            may_accumulate = not module.automatic_optimization and not has_stepped and step > 0
            stops, requeues, accumulates = self._exchange(
                is_busy=may_accumulate and any(parameter.grad is not None for parameter in module.parameters())
            )
            if not accumulates:
                self._act(stops, requeues)

    def _after_epoch(self, finish: Callable[[], None]) -> None:
        finish()
        self._boundary()

    def _evaluate(self, loop: _EvaluationLoop | _PredictionLoop, run: Callable[[], T]) -> T:
        """Replicas may have different numbers of batches, so one that is done keeps answering until all are."""
        if self._trainer.state.fn == "fit" and self._may_swap_weights():
            return run()
        ended = False

        def step(take: Callable[..., None], *args: object) -> None:
            take(*args)
            if isinstance(loop, _PredictionLoop) or not loop.batch_progress.is_last_batch:
                self._boundary(has_batches=True)

        def end(finish: Callable[[], T | None]) -> T | None:
            nonlocal ended
            while not ended:
                stops, requeues, has_batches = self._exchange(is_busy=False)
                if has_batches:
                    self._act(stops, requeues)
                ended = not has_batches
            return finish()

        name = "_evaluation_step" if isinstance(loop, _EvaluationLoop) else "_predict_step"
        with wrapped(loop, name, step), wrapped(loop, "on_run_end", end):
            result = run()
        end(lambda: None)  # Lightning returns early on a rank without batches
        return result

    def _may_swap_weights(self) -> bool:
        """Whether a checkpoint from the middle of a validation might hold other weights than training's."""
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        theirs = [c for c in callbacks if not type(c).__module__.startswith("lightning.")]
        return any(isinstance(callback, WeightAveraging) for callback in callbacks) or any(
            is_overridden(hook, owner)
            for owner in (self._trainer.lightning_module, *theirs)
            for hook in ("on_validation_start", "on_validation_epoch_start")
        )

    def _boundary(self, has_batches: bool = False) -> None:
        stops, requeues, _ = self._exchange(has_batches)
        self._act(stops, requeues)

    def _exchange(self, is_busy: bool) -> list[int]:
        """The ranks' largest counts, and whether any is busy. They follow a tree, as gloo's all-reduce is a ring."""
        counts = [self._stops, self._requeues, int(is_busy)]
        if (size := dist.get_world_size()) == 1:
            return counts
        group = side_group("foreground", self._timeout)
        parent, children = tree_neighbours(range(size), dist.get_rank())
        message = torch.empty(len(counts), dtype=torch.int64, device="cpu")
        try:
            for child in children:
                group.recv([message], child, _TAG).wait(self._timeout)
                counts = list(map(max, counts, message.tolist()))
            message = torch.tensor(counts, device="cpu")
            if parent is not None:
                group.send([message], parent, _TAG).wait(self._timeout)
                group.recv([message], parent, _TAG).wait(self._timeout)
            for child in children:
                group.send([message], child, _TAG).wait(self._timeout)
        except RuntimeError as error:
            sever(group, [*children] if parent is None else [parent, *children])
            forget(group)
            raise RuntimeError("another rank died, or did not finish its step within timeout") from error
        return message.tolist()

    def _act(self, stops: int, requeues: int) -> None:
        if requeues > self._requeues_done:
            self._requeues_done = requeues
            self._requeue()
        if stops:
            if self._trainer.is_global_zero:
                log.info(f"Received SIGTERM: all ranks stop at step {self._trainer.global_step}")
            self._connector.received_sigterm = True
            raise SIGTERMException

    def _requeue(self) -> None:
        """Runs Lightning's handler, which closes the loggers, saves `hpc_ckpt_N.ckpt` and calls `scontrol requeue`.

        If any of that fails on one rank, all raise. The handler would have every rank list the folder to choose N,
        while a background save may be changing it. Here rank 0 chooses, once those saves are done.
        """
        trainer, strategy = self._trainer, cast("TensorParallelStrategy", self._trainer.strategy)
        control = ControlGroup("requeue", "the SLURM job", strategy._options.io_timeout)
        control.outcome = "no checkpoint was saved for it"
        newest: int | None = None

        def next_path(folder: str) -> str:
            nonlocal newest
            strategy._saver.wait()
            newest = control.from_root(lambda: control.run_io(lambda: newest_hpc_number(folder)))
            return os.path.join(folder, f"hpc_ckpt_{(newest or 0) + 1}.ckpt")

        def save(save_checkpoint: Callable[[str], None], path: str) -> None:
            # A Trainer that has not trained must not bury the last requeue's checkpoint under a newer one.
            if trainer.optimizers or newest is None:
                save_checkpoint(path)
                control.outcome = f"{path} is saved"

        with (
            replaced(trainer._checkpoint_connector, "hpc_save_path", next_path),
            wrapped(trainer, "save_checkpoint", save),
            control.together(),
        ):
            control.assemble(None, self._timeout, strategy.node_rank)
            self._connector._slurm_sigusr_handler_fn(self._requeue_signal, None)  # type: ignore[arg-type]
