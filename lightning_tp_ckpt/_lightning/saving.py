"""A Trainer's saves, and the work that must wait for one that is still being written."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import lightning.pytorch as pl

from lightning_tp_ckpt._base.errors import explain
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.workers import Workers
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.manifest import SaveManifest
from lightning_tp_ckpt._checkpoint.optimizers import group_names
from lightning_tp_ckpt._checkpoint.save import assemble, report, save_control, torch_session
from lightning_tp_ckpt._checkpoint.save_session import SaveSession
from lightning_tp_ckpt._checkpoint.sharded_save import save_sharded
from lightning_tp_ckpt._formats import outputs
from lightning_tp_ckpt._formats.files import Location, is_path, label, resolve
from lightning_tp_ckpt._lightning import checkpoint_search, patches
from lightning_tp_ckpt._lightning.restoring import with_progress
from lightning_tp_ckpt._parallel.mesh import sizes_of


class Saver:
    def __init__(self, strategy: Any, options: Options, in_background: bool, sharded: bool) -> None:
        self._strategy, self._options = strategy, options
        self._in_background, self._sharded = in_background, sharded
        self._worker: Workers | None = None
        self._writes: list[tuple[str, int, Future[None]]] = []

    @property
    def _trainer(self) -> pl.Trainer:
        return self._strategy.lightning_module.trainer

    def watch(self, stack: contextlib.ExitStack) -> None:
        """Allows background writes for one run. Outside a run no teardown would wait for them, so saves block."""
        if self._in_background:
            self._worker = Workers(1)
            stack.callback(self._retire)
            for callback in checkpoint_search.model_checkpoints(self._trainer):
                stack.enter_context(patches.wrapped(callback, "file_exists", self._exists))
                stack.enter_context(checkpoint_search.wrap_link(callback, self._link))

    def dump(self, dump: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Builds the checkpoint dict, so that a hook that fails on one rank fails on all."""
        control = save_control("a checkpoint", self._options)
        with control.together():
            assemble(control, None, self._strategy.node_rank)
            checkpoint = dump()
        return checkpoint

    def save(self, checkpoint: dict[str, Any], location: Location) -> None:
        started, trainer, module = time.perf_counter(), self._trainer, self._strategy.lightning_module
        control = save_control(location, self._options)
        with control.together():
            choices = self._may_run_behind(location), self._follows_at_once(location)
            setting = (with_progress(self._options, trainer), *choices)
            options, behind, may_queue = assemble(control, setting, self._strategy.node_rank)
            if not (behind and may_queue):
                self.wait()
            if (resume_state := self._strategy._restorer.resume_state) is not None and "optimizer_states" in checkpoint:
                streams: list[Any] = []
                control.share(resume_state.record(), lambda rows: streams.extend(filter(None, rows)))
                checkpoint = checkpoint | {
                    metadata.KEY: {"mesh": sizes_of(self._strategy.device_mesh), "streams": streams}
                }
            contents = SaveManifest(control, checkpoint, module, group_names(module, self._strategy.optimizers))
            if self._sharded:
                written = save_sharded(control, location, contents, options)
            elif behind:
                session = torch_session(control, location, contents, self._options, snapshot=True)
            else:
                written = torch_session(control, location, contents, options).write()
        if behind and self._worker is not None:
            write = self._worker.submit(lambda: _write(session, started))
            self._writes.append((control.name, trainer.global_step, write))
        else:
            report(control, written, started)

    def wait(self) -> None:
        """Waits for the background writes, and raises the first one's error."""
        writes, self._writes = self._writes, []
        if writes and self._worker is not None:
            self._worker.submit(lambda: None).result()
        for *_, write in writes:
            write.result()

    def remove(self, location: Any) -> None:
        self._after_writes(f"remove {label(location)}", lambda: outputs.remove(*resolve(location)))

    def _may_run_behind(self, location: Location) -> bool:
        # SLURM's requeue kills the job as soon as its checkpoint call returns.
        return self._worker is not None and is_path(location) and "hpc_ckpt_" not in os.path.basename(label(location))

    def _follows_at_once(self, location: Location) -> bool:
        """ModelCheckpoint saves "last" straight after the step's other file, which must not make it wait for that."""
        is_last = any(label(location) == c.last_model_path for c in checkpoint_search.model_checkpoints(self._trainer))
        return is_last and [step for _, step, _ in self._writes] == [self._trainer.global_step]

    def _after_writes(self, what: str, action: Callable[[], None]) -> None:
        """On rank 0, once the pending writes are complete, and never if one of them fails."""
        writes = [write for *_, write in self._writes]

        def act() -> None:
            try:
                if all(write.exception() is None for write in writes):
                    action()
            except Exception as error:  # raising on rank 0 alone would strand the others, and no data is at stake
                log.warning(f"Could not {what}: {explain(error)}")

        if self._strategy.global_rank == 0:
            self._worker.submit(act) if writes and self._worker is not None else act()

    def _exists(self, exists: Callable[..., bool], path: Any, trainer: pl.Trainer) -> bool:
        return exists(path, trainer) or any(name == label(path) for name, *_ in self._writes)

    def _link(self, _: Any, trainer: pl.Trainer, target: str, link: str) -> None:
        if os.path.abspath(target) != os.path.abspath(link):
            self._after_writes(f"link {link} to {target}", lambda: outputs.link(target, link))

    def _retire(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close(self._options.io_timeout.total_seconds())


def _write(session: SaveSession, started: float) -> None:
    control = session.control
    with control.together():
        written = session.write()
    report(control, written, started)
