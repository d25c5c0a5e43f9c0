"""`save_checkpoint`: saving without a Trainer."""

from datetime import timedelta
from typing import Any, Literal, Protocol

import lightning
from torch import nn
from torch.optim import Optimizer

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import as_prefix
from lightning_tp_ckpt._base.options import BUFFER_BYTES, IO_TIMEOUT, Options, as_duration
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.arguments import unwrap
from lightning_tp_ckpt._checkpoint.manifest import SaveManifest
from lightning_tp_ckpt._checkpoint.optimizers import group_names
from lightning_tp_ckpt._checkpoint.save_session import SaveReport, SaveSession
from lightning_tp_ckpt._convert import huggingface
from lightning_tp_ckpt._formats.files import Location, label
from lightning_tp_ckpt._formats.weights_writer import cut_prefix
from lightning_tp_ckpt._formats.writer import SaveRequest, Writer
from lightning_tp_ckpt._formats.writers import FORMATS, format_for


class _HasState(Protocol):
    def state_dict(self) -> dict[str, Any]: ...


def save_checkpoint(
    file: Location | None,
    model: nn.Module,
    *,
    optimizer: Optimizer | None = None,
    lr_scheduler: _HasState | None = None,
    epoch: int | None = None,
    format: Literal["torch", "safetensors", "huggingface"] | None = None,
    prefix: str = "",
    buffer_bytes: int = BUFFER_BYTES,
    io_timeout: timedelta | float = IO_TIMEOUT,
) -> SaveReport:
    """Saves a model that may be sharded as one whole checkpoint. No rank ever holds more than its own share.

    Every rank must call it. Only rank 0's `file` is used: a path, an fsspec URL or a binary file object. `prefix` is
    cut from the keys that start with it. Without `format`, `.safetensors` means safetensors, a path without a suffix
    means a Hugging Face folder, and anything else a torch file.

    Raises:
        CheckpointError: on every rank, if the save fails. The path still loads a whole checkpoint, if it did.
    """
    options = Options(buffer_bytes=buffer_bytes, io_timeout=as_duration("io_timeout", io_timeout))
    model, optimizer = unwrap(model, optimizer, lr_scheduler)
    prefix = as_prefix(prefix)
    if format is not None and format not in tuple(FORMATS):
        raise ValueError(f"format must be one of {format_list(map(repr, FORMATS))}, not {format!r}")
    optimizers = [] if optimizer is None else [optimizer]
    has_training_state = optimizer is not None or lr_scheduler is not None

    def make_writer() -> Writer:
        _cut(manifest.tree, prefix)
        config = _config(model, prefix) if chosen.with_config else None
        return chosen.make_writer(SaveRequest(file, manifest.tree, manifest.item_for, config))  # type: ignore[arg-type]

    session = SaveSession(label(file), options)
    with session.control.together():
        name, has_training_state = session.assemble(
            (format or format_for(file, has_training_state), has_training_state)
        )
        chosen = FORMATS[name]
        if fits := not (chosen.weights_only and has_training_state):
            checkpoint = _checkpoint(model, optimizers, lr_scheduler, epoch)
            manifest = SaveManifest(session.control, checkpoint, model, group_names(model, optimizers))
            session.plan(make_writer, manifest.tensors)
            session.write()
    if not fits:  # raised only now, since the format may be rank 0's choice
        raise ValueError(f'the {name} format holds weights alone; pass no optimizer or scheduler, or format="torch"')
    return session.report()


def _checkpoint(
    model: nn.Module, optimizers: list[Optimizer], lr_scheduler: _HasState | None, epoch: int | None
) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {"pytorch-lightning_version": lightning.__version__, "state_dict": model.state_dict()}
    if epoch is not None:
        checkpoint["epoch"] = int(epoch)
    if optimizers:
        checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in optimizers]
    if optimizers or lr_scheduler is not None:
        checkpoint["lr_schedulers"] = [] if lr_scheduler is None else [lr_scheduler.state_dict()]
    return checkpoint


def _cut(tree: dict[str, Any], prefix: str) -> None:
    if prefix:
        tree["state_dict"] = cut_prefix(tree["state_dict"], prefix)
        names = tree[metadata.KEY]["optimizer_param_names"]
        names[:] = [[name.removeprefix(prefix) for name in optimizer] for optimizer in names]


def _config(model: nn.Module, prefix: str) -> bytes | None:
    """The config of the transformers model whose keys are at the top level once `prefix` is cut."""
    models = huggingface.models_in(model)
    if prefix in models:
        return huggingface.config_json(models[prefix])
    if len(models) == 1 and not prefix:
        inner = next(iter(models))
        log.warning(f"from_pretrained will not open this export: its keys start with {inner!r}. Pass that as prefix.")
    return None
