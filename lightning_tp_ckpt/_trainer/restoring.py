"""A Trainer's resume, from top to bottom. Lightning's own restore code runs, with all ranks taking each step together.

Lightning stops twice on the way: to start the ranks after `_choose`, and to build the optimizers after
`_restore_modules`. The work of each step is in `LoadSession`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.arguments import WeightFiles
from lightning_tp_ckpt._checkpoint.load import user_loads
from lightning_tp_ckpt._checkpoint.load.load_source import FileSource, LoadSource
from lightning_tp_ckpt._checkpoint.load.session import LoadSession
from lightning_tp_ckpt._checkpoint.optimizer.matching import reordered
from lightning_tp_ckpt._deferred.tensor import is_dense_tensor
from lightning_tp_ckpt._storage.files import Location, is_path, label
from lightning_tp_ckpt._trainer import plugins
from lightning_tp_ckpt._trainer.checkpoint_search import finding_checkpoints
from lightning_tp_ckpt._trainer.compat import averaging, patches
from lightning_tp_ckpt._trainer.compat.restore import RestoreSteps
from lightning_tp_ckpt._trainer.local_checkpoint import LocalResume, choose_last, local_checkpoint_of
from lightning_tp_ckpt._trainer.resume.state import ResumeState

_VERSION = "pytorch-lightning_version"
_HAS_WEIGHTS = "_tp_ckpt_has_weights"


def note_weights(module: pl.LightningModule) -> None:
    """Notes that the module is trained or loaded, so that `initial_weights` would overwrite something."""
    setattr(module, _HAS_WEIGHTS, True)


class Restorer:
    def __init__(self, strategy: ModelParallelStrategy, options: Options, files: WeightFiles) -> None:
        self._strategy, self._options, self._files = strategy, options, files
        self._session: LoadSession | None = None
        self._asked: Location | None = None
        self._chosen: Location | Exception | None = None
        self._source: LoadSource | None = None  # what `open` gets only the name of
        self._is_resume = False
        self.filled: list[Tensor] = []
        self.resume_state: ResumeState | None = None
        self.local_resume: LocalResume | None = None

    @property
    def _module(self) -> pl.LightningModule:
        assert self._strategy.lightning_module is not None
        return self._strategy.lightning_module

    @property
    def _is_fitting(self) -> bool:
        return self._module.trainer.state.fn == "fit"

    def attach(self, trainer: pl.Trainer, stack: contextlib.ExitStack, before_restore: Callable[[], None]) -> None:
        """Takes part in the Trainer's restore for one run."""
        self._steps, self._before_restore = RestoreSteps(trainer), before_restore
        stack.callback(self._close)
        self._steps.take_over(
            stack,
            choose=lambda asked, search: self._choose(trainer, asked, search),
            agree=self._agreed_location,
            restore_modules=self._restore_modules,
            restore_training_state=self._restore_training_state,
            finish=self._finish,
        )

    # 1. Which checkpoint

    def _choose(self, trainer: pl.Trainer, asked: Location | None, search: Callable[[], Location | None]) -> None:
        """Resolves "last" and its kin on rank 0. The ranks cannot talk yet, so an error waits for the next step."""
        self._asked = self._chosen = asked
        if self._strategy.global_rank == 0 and (asked is None or is_path(asked)):
            try:
                has_local = local_checkpoint_of(trainer) is not None
                with finding_checkpoints(trainer, self._options.io_timeout, leaves_last=has_local):
                    self._chosen = search()
            except Exception as error:
                self._chosen = error

    def _agreed_location(self) -> Location | None:
        """Shares rank 0's choice, or raises its error on every rank."""
        self._before_restore()
        chosen, asked = self._chosen, self._asked
        self._chosen = self._asked = self._source = self.local_resume = None
        answer: Location | Exception | None
        if isinstance(chosen, Exception):
            failure = CheckpointError(f"Cannot find the checkpoint {asked!r}: {chosen!r}")
            answer = ValueError(str(chosen)) if isinstance(chosen, ValueError) else failure
        else:
            answer = chosen if chosen is None or is_path(chosen) else label(chosen)
        answer = self._strategy.broadcast(answer)
        if isinstance(answer, Exception):
            raise answer from (chosen if isinstance(chosen, Exception) else None)
        if answer == "last" and (callback := local_checkpoint_of(trainer := self._module.trainer)) is not None:
            found, self.local_resume = choose_last(trainer, callback, self._options.io_timeout)
            if found is None or isinstance(found, str):
                return found
            self._source = found
            return found.name
        if answer is None or self._strategy.global_rank == 0:
            return chosen if answer is not None else None  # type: ignore[return-value]
        # A rank that reads for itself may have the file at a path of its own.
        return asked if self._options.read_from != "rank0" and asked not in (None, "last", "best", "hpc") else answer

    # 2. The model, the datamodule and the callbacks

    @without_collection()
    def _restore_modules(self, location: Location | None, weights_only: bool | None) -> None:
        steps, self.filled = self._steps, []
        if location is not None and not is_path(location):
            self._source, location = FileSource(location), label(location)
        steps.start(location, weights_only)  # type: ignore[arg-type]
        if location is None:
            if self._files.initial and not getattr(self._module, _HAS_WEIGHTS, False):
                with self._begin(label(self._files.initial[0]), weights_only).together() as session:
                    keeps_weights = user_loads.keeps_weights(self._module, session.control)
                self._close() if keeps_weights else self._load_weights_alone()
        elif not self._is_resume:
            steps.drop_checkpoint()
            self._load_weights_alone()
        else:
            with self._together() as session:
                with patches.wrapped(self._module, "on_load_checkpoint", self._run_hook):
                    steps.restore_model()
                steps.restore_datamodule()
                self._prepare_averaging(steps.checkpoint)
                with session.user_code(self._module):
                    steps.restore_callbacks()

    def _run_hook(self, hook: Callable[[object], None], checkpoint: object) -> None:
        assert self._session is not None
        with self._session.user_code(self._module):
            hook(checkpoint)

    def open(self, location: Location, weights_only: bool | None) -> dict[str, Any]:
        """The strategy's `load_checkpoint`: returns a Lightning checkpoint on every rank, or weights on rank 0."""
        source, self._source = (
            self._source or plugins.source(self._strategy.checkpoint_io, location, weights_only),
            None,
        )
        with self._begin(source.name, weights_only).together() as session:
            session.open(source)
            self._is_resume = session.control.from_root(lambda: _is_run(session.tree, self._is_fitting))
            if not self._is_resume:
                return {_VERSION: pl.__version__, "state_dict": dict(session.saved_weights)}
            checkpoint = session.publish_checkpoint()
            if (states := metadata.optimizer_states(checkpoint)) is not None:
                checkpoint.setdefault("optimizer_states", states)
        return checkpoint

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        """The strategy's `load_model_state_dict`."""
        with self._together("the state dict") as session:
            self._transfer_weights(session, strict, checkpoint["state_dict"])

    def _load_weights_alone(self) -> None:
        """Loads the open file of weights, or else `initial_weights`."""
        module = self._module
        with self._together() as session:
            self._transfer_weights(session, module.strict_loading, None)
            for callback in averaging.averagers(module.trainer):
                averaging.averaged_module(callback).load_state_dict(module.state_dict())
        if self._is_fitting and session.control.rank == 0:
            name, step = session.control.name, module.trainer.global_step
            log.info(f"Took only weights from {name}: training starts at step {step} with a fresh optimizer")

    def _transfer_weights(self, session: LoadSession, strict: bool, state: Mapping[str, Any] | None) -> None:
        module, files, device = self._module, self._files, self._strategy.root_device
        if not strict and getattr(module, _HAS_WEIGHTS, False):  # it keeps its own for what the checkpoint lacks
            files = replace(files, initial=())
        session.record_weights(module, files, strict=strict, training=self._is_fitting, device=device, state=state)
        session.transfer()
        self.filled = session.filled
        note_weights(module)

    def _prepare_averaging(self, checkpoint: dict[str, Any]) -> None:
        """Shards the two state dicts that WeightAveraging loads itself. The model has just loaded the average."""
        if not averaging.averagers(self._module.trainer):
            return
        checkpoint["state_dict"] = average = self._module.state_dict()
        if "current_model_state" in checkpoint:
            average.update({key: value.clone() for key, value in average.items() if is_dense_tensor(value)})
            self.load_weights({"state_dict": checkpoint["current_model_state"]}, self._module.strict_loading)
            checkpoint["current_model_state"] = self._module.state_dict()

    # 3. The loops, the optimizers and the schedulers

    def _restore_training_state(self, restore: Callable[[], None]) -> None:
        if checkpoint := self._steps.checkpoint:
            with self._together():
                if self.resume_state is not None and self._is_fitting:
                    self.resume_state.resume(checkpoint, restore)
                else:
                    restore()

    def load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        """The strategy's `load_optimizer_state_dict`."""
        optimizers = self._strategy.optimizers
        with self._together("the optimizer state") as session:
            if session.control.from_root(lambda: bool(checkpoint["optimizer_states"])):  # a hook may have emptied it
                orders = session.record_optimizers(checkpoint, self._module, optimizers)
                session.transfer()
                by_optimizer = dict(zip(map(id, optimizers), orders, strict=True))
                schedules = checkpoint.setdefault("lr_schedulers", [])
                for index, config in enumerate(self._strategy.lr_scheduler_configs[: len(schedules)]):
                    schedules[index] = reordered(schedules[index], by_optimizer.get(id(config.scheduler.optimizer), []))

    # The session

    def _begin(self, name: str, weights_only: bool | None) -> LoadSession:
        self._finish()
        options = replace(self._options, progress=self._module.trainer.progress_bar_callback is not None)
        self._session = LoadSession(name, options, weights_only, node=self._strategy.node_rank)
        return self._session

    @contextlib.contextmanager
    def _together(self, name: str = "the checkpoint") -> Iterator[LoadSession]:
        """Surrounds a step of the open load. With none open, the caller has made the dict, which is called `name`."""
        is_own = self._session is None or self._session.is_closed
        with (self._begin(name, None) if is_own else self._session).together() as session:  # type: ignore[union-attr]
            yield session
        if is_own:
            self._finish()

    def _finish(self) -> None:
        if self._session is not None and not self._session.is_closed:
            with self._session.together() as session:
                session.finish()
        self._session = None

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None


def _is_run(tree: object, fitting: bool) -> bool:
    """Tells whether this is a Lightning checkpoint to resume, rather than a file of weights."""
    if not (isinstance(tree, Mapping) and _VERSION in tree and "state_dict" in tree):
        return False
    has_optimizers = metadata.optimizer_states(tree) is not None
    if fitting and "global_step" in tree and not has_optimizers:
        raise CheckpointError(
            "it was saved with save_weights_only, so training cannot be resumed from it\n"
            "To start a new run from its weights, pass it to the strategy as initial_weights."
        )
    return "global_step" in tree or (has_optimizers and fitting)
