"""`load_checkpoint`: loading without a Trainer."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.names import as_prefix
from lightning_tp_ckpt._base.options import BUFFER_BYTES, IO_TIMEOUT, Options, ReadFrom, as_duration
from lightning_tp_ckpt._checkpoint import metadata, order
from lightning_tp_ckpt._checkpoint.arguments import check_preprocess, unwrap
from lightning_tp_ckpt._checkpoint.load_session import LoadSession
from lightning_tp_ckpt._checkpoint.matching import Match
from lightning_tp_ckpt._checkpoint.optimizers import OptimizerLoad, reordered
from lightning_tp_ckpt._checkpoint.weights import Preprocess, WeightLoad, followed, preprocessed
from lightning_tp_ckpt._formats.files import Location
from lightning_tp_ckpt._formats.opening import require_weights


@dataclass(frozen=True)
class LoadReport:
    """The keys cover all ranks; `bytes_read` and `bytes_sent` are this rank's."""

    epoch: int | None
    missing_keys: list[str]
    unexpected_keys: list[str]
    bytes_read: int
    bytes_sent: int
    seconds: float


def load_checkpoint(
    file: Location | None,
    model: nn.Module,
    strict: bool = True,
    preprocess_fn: Preprocess | None = None,
    *,
    prefix: str = "",
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    weights_only: bool = True,
    read_from: ReadFrom = "rank0",
    verify: bool = True,
    buffer_bytes: int = BUFFER_BYTES,
    io_timeout: timedelta | float = IO_TIMEOUT,
) -> LoadReport:
    """Loads a whole checkpoint into a model that may be sharded, and into its optimizer and scheduler if given.

    Every rank must call it. Only the reader's `file` is used: a path, an fsspec URL or a binary file object.

    Raises:
        CheckpointError: on every rank, if the file cannot be read or does not fit. Keys and shapes are checked
            before any weight changes.
    """
    options = Options(read_from, verify, buffer_bytes, as_duration("io_timeout", io_timeout))
    model, optimizer = unwrap(model, optimizer, lr_scheduler)
    prefix = as_prefix(prefix)
    check_preprocess(preprocess_fn)
    source = LoadSession(file, options)  # type: ignore[arg-type]

    def load() -> tuple[Match, int | None]:
        tree = source.open(weights_only is not False)
        is_root = source.control.rank == 0
        weights = preprocessed(tree, preprocess_fn) if is_root else None
        into_model = WeightLoad(source, model)
        match = into_model.check(weights, strict=strict, prefix=prefix, training=optimizer is not None)
        epoch, schedule = source.publish(_progress(tree, lr_scheduler is not None) if is_root else None)
        into_optimizer = None
        if optimizer is not None:
            names = source.control.from_root(lambda: followed(require_weights(tree), weights, match))
            into_optimizer = OptimizerLoad(source, tree, names, model, [optimizer])
            if source.control.from_root(lambda: "optimizer_states_by_name" not in metadata.metadata_of(tree)):
                order.remember(model, names.values())
        source.fill(into_model.wants() + (into_optimizer.wants() if into_optimizer else []))
        into_model.finish()
        if into_optimizer is not None:
            into_optimizer.finish()
            schedule = reordered(schedule, into_optimizer.group_orders[0])
        if lr_scheduler is not None:
            lr_scheduler.load_state_dict(schedule)
        return match, epoch

    with contextlib.closing(source), source.control.together():
        match, epoch = load()  # a function of its own, so that its lazy tensors are gone when it returns
        source.finish()
    return LoadReport(
        epoch, match.missing, match.unexpected, source.reader.bytes_read, source.bytes_sent, source.seconds
    )


def _progress(tree: Any, wants_schedule: bool) -> tuple[int | None, Any]:
    epoch = tree.get("epoch") if isinstance(tree, Mapping) else None
    try:
        epoch = int(epoch)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        epoch = None
    schedules = metadata.scheduler_states(tree) or []
    if wants_schedule and len(schedules) != 1:
        raise CheckpointError(f"it holds the state of {len(schedules)} schedulers, and one lr_scheduler was given")
    return epoch, schedules[0] if wants_schedule else None
