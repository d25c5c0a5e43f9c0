"""A Trainer's restore, step by step, with all ranks taking each step together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint import metadata, order
from lightning_tp_ckpt._checkpoint.load_session import LoadSession
from lightning_tp_ckpt._checkpoint.optimizers import OptimizerLoad, reordered, state_tensors
from lightning_tp_ckpt._checkpoint.weights import Preprocess, WeightLoad, followed, preprocessed
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, source_of
from lightning_tp_ckpt._formats.files import Location, is_path, label
from lightning_tp_ckpt._lightning import patches, private
from lightning_tp_ckpt._lightning.resume_state import ResumeState
from lightning_tp_ckpt._sharding.layout import allocate_like, copy_share, local

_VERSION = "pytorch-lightning_version"
_HAS_WEIGHTS = "_tp_ckpt_has_weights"


@dataclass(frozen=True)
class WeightFiles:
    """The strategy's settings for files that hold weights alone."""

    initial: Location | None
    prefix: str
    preprocess_fn: Preprocess | None


def note_weights(module: Any) -> None:
    """From now on `initial_weights` would overwrite something."""
    setattr(module, _HAS_WEIGHTS, True)


def with_progress(options: Options, trainer: pl.Trainer) -> Options:
    return replace(options, progress=trainer.progress_bar_callback is not None)


class Restorer:
    def __init__(self, strategy: Any, options: Options, weight_files: WeightFiles) -> None:
        self._strategy, self._options, self._weight_files = strategy, options, weight_files
        self._source: LoadSession | None = None
        self._choice: Any = None
        self._asked: Any = None
        self._pending: Any = None
        self._is_initial = self._is_resume = False
        self._original: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self.filled: list[Tensor] = []
        self.resume_state: ResumeState | None = None

    @property
    def _module(self) -> pl.LightningModule:
        return self._strategy.lightning_module

    def select(self, asked: Any, resolve: Callable[[], Any]) -> Any:
        """Runs before the ranks can talk. Rank 0 resolves "last" and its kin; `restore_model` shares the answer."""
        self._asked = self._choice = asked
        if self._strategy.global_rank == 0 and (asked is None or is_path(asked)):
            try:
                self._choice = resolve()
            except Exception as error:
                self._choice = error
        return None

    def restore_model(self, connector: private.Connector, weights_only: bool | None) -> None:
        self.filled, self._is_initial = [], False
        location = self._agreed_location()
        self._pending = location
        if location is None:
            connector.resume_start(None)
            if self._weight_files.initial is not None and not getattr(self._module, _HAS_WEIGHTS, False):
                self._is_initial = True
                self._load_weight_file(self.open(self._weight_files.initial, weights_only))
            return
        connector.resume_start(location if is_path(location) else label(location), weights_only)
        if not self._is_resume:
            self._load_weight_file(connector.loaded)
            connector.forget()
            return
        with self._step():
            with patches.wrapped(self._module, "on_load_checkpoint", _with_cutting_copies):
                connector.restore_model()
            connector.restore_datamodule()
            self._prepare_averaging(connector.loaded)
            with _CuttingCopies():
                connector.restore_callbacks()

    def _agreed_location(self) -> Any:
        choice, asked = self._choice, self._asked
        self._choice = self._asked = None
        if isinstance(choice, Exception):
            failure = CheckpointError(f"Cannot find the checkpoint {asked!r}: {choice!r}")
            answer: Any = ValueError(str(choice)) if isinstance(choice, ValueError) else failure
        else:
            answer = choice if choice is None or is_path(choice) else label(choice)
        answer = self._strategy.broadcast(answer)
        if isinstance(answer, Exception):
            raise answer from (choice if isinstance(choice, Exception) else None)
        if answer is None or self._strategy.global_rank == 0:
            return choice if answer is not None else None
        # A rank that reads for itself may have the file at a path of its own.
        return asked if self._options.read_from != "rank0" and asked not in (None, "last", "best", "hpc") else answer

    def open(self, location: Any, weights_only: bool | None) -> dict[str, Any]:
        """The checkpoint on every rank, with lazy tensors for weights and optimizer state."""
        self.close()
        pending, self._pending = self._pending, None
        if pending is not None and not is_path(pending):
            location = pending
        trainer = self._module.trainer
        self._source = source = LoadSession(location, with_progress(self._options, trainer))
        with self._step():
            tree = source.open(weights_only is not False, self._strategy.node_rank)
            self._is_resume = source.control.from_root(lambda: self._judge(tree, trainer.state.fn == "fit"))
            if not self._is_resume:
                weights = preprocessed(tree, self._weight_files.preprocess_fn) if source.control.rank == 0 else {}
                return {_VERSION: pl.__version__, "state_dict": weights}
            checkpoint = source.publish(tree, _bulk)
            self._original = dict(checkpoint["state_dict"])
            if (states := metadata.optimizer_states(checkpoint)) is not None:
                checkpoint.setdefault("optimizer_states", states)
        return checkpoint

    def _judge(self, tree: Any, fitting: bool) -> bool:
        """Whether this is a Lightning checkpoint to resume, rather than a file of weights."""
        metadata.metadata_of(tree)
        if self._is_initial or not (isinstance(tree, Mapping) and _VERSION in tree and "state_dict" in tree):
            return False
        has_optimizers = metadata.optimizer_states(tree) is not None
        if fitting and "global_step" in tree and not has_optimizers:
            raise CheckpointError(
                "it was saved with save_weights_only, so training cannot be resumed from it\n"
                "To start a new run from its weights, pass it to the strategy as initial_weights."
            )
        return "global_step" in tree or (has_optimizers and fitting)

    def _load_weight_file(self, checkpoint: Mapping[str, Any]) -> None:
        trainer = self._module.trainer
        with self._step() as source:
            self._load(checkpoint["state_dict"], self._module.strict_loading, self._weight_files.prefix, hooked=False)
            for callback in private.averagers(trainer):
                private.averaged_module(callback).load_state_dict(self._module.state_dict())
        if trainer.state.fn == "fit" and source.control.rank == 0:
            step = trainer.global_step
            log.info(
                f"Took only weights from {source.control.name}: training starts at step {step} with a fresh optimizer"
            )

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        with self._step() as source:
            weights = checkpoint["state_dict"]
            match = self._load(weights, strict, None, hooked=True)
            self._names = source.control.from_root(lambda: followed(self._original, weights, match))
            self._original = {}

    def _load(self, weights: Any, strict: bool, prefix: str | None, hooked: bool) -> Any:
        assert self._source is not None
        load = WeightLoad(self._source, self._module, self._strategy.root_device)
        fitting = self._module.trainer.state.fn == "fit"
        match = load.check(weights, strict=strict, prefix=prefix, training=fitting, hooked=hooked)
        self._source.fill(load.wants())
        load.finish()
        self.filled = load.filled
        note_weights(self._module)
        return match

    def _prepare_averaging(self, checkpoint: dict[str, Any]) -> None:
        """WeightAveraging loads both state dicts itself, so they must reach it sharded."""
        if not private.averagers(self._module.trainer):
            return
        checkpoint["state_dict"] = average = self._module.state_dict()
        if "current_model_state" in checkpoint:
            for key, value in average.items():
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    average[key] = allocate_like(value)
                    local(average[key]).copy_(local(value))
            self._load(checkpoint["current_model_state"], self._module.strict_loading, None, hooked=True)
            checkpoint["current_model_state"] = self._module.state_dict()

    def restore_training_state(self, connector: private.Connector, restore: Callable[[], None]) -> None:
        if connector.loaded:
            with self._step():
                if self.resume_state is not None and self._module.trainer.state.fn == "fit":
                    self.resume_state.resume(connector.loaded, restore)
                else:
                    restore()

    def load_optimizers(self, checkpoint: dict[str, Any]) -> None:
        with self._step() as source:
            if source.control.from_root(lambda: not checkpoint["optimizer_states"]):  # emptied by a hook, on purpose
                return
            optimizers = self._strategy.optimizers
            load = OptimizerLoad(source, checkpoint, self._names, self._module, optimizers)
            source.fill(load.wants())
            load.finish()
            pairs = {id(optimizer): pairs for optimizer, pairs in zip(optimizers, load.group_orders, strict=True)}
            schedules = checkpoint.setdefault("lr_schedulers", [])
            for index, config in enumerate(self._strategy.lr_scheduler_configs[: len(schedules)]):
                schedules[index] = reordered(schedules[index], pairs.get(id(config.scheduler.optimizer), []))
            if "optimizer_states_by_name" not in metadata.metadata_of(checkpoint):
                order.remember(self._module, self._names.values())

    def finish(self) -> None:
        if self._source is not None:
            self._original = {}
            with self._step() as source:
                source.finish()
        self.close()

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
        self._source, self._original = None, {}

    @contextlib.contextmanager
    def _step(self) -> Iterator[LoadSession]:
        if self._source is None:
            raise CheckpointError("no checkpoint is open: the dict must come from this strategy's load_checkpoint")
        with self._source.control.together():
            yield self._source


def _bulk(checkpoint: Mapping[str, Any]) -> Iterator[Tensor]:
    for section in ("state_dict", "current_model_state"):
        for key, value in (checkpoint.get(section) or {}).items():
            if isinstance(value, Tensor) and not str(key).endswith("_extra_state"):
                yield value
    yield from state_tensors(metadata.optimizer_states(checkpoint))


def _with_cutting_copies(hook: Callable[[Any], None], checkpoint: Any) -> None:
    with _CuttingCopies():
        hook(checkpoint)


class _CuttingCopies(TorchFunctionMode):
    """Lets a hook copy a whole tensor into a sharded one, as `load_state_dict` on a copy of the model does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and isinstance(args[0], DTensor):
            target, value = args[:2]
            if isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == target.shape:
                passing = isinstance(value, DeferredTensor) and source_of(
                    value
                )  # not kept, so only one is held at a time
                copy_share(target, value.fetch(value.origin) if passing else value)  # type: ignore[attr-defined]
                return target
        return func(*args, **(kwargs or {}))
