"""`save_checkpoint`: saving without a Trainer."""

import os
import time
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, get_args

import lightning
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tp_ckpt._base.logs import at_rate, log
from lightning_tp_ckpt._base.names import as_prefix
from lightning_tp_ckpt._base.options import BUFFER_BYTES, IO_TIMEOUT, Options, as_duration
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.arguments import unwrap
from lightning_tp_ckpt._checkpoint.manifest import SaveManifest
from lightning_tp_ckpt._checkpoint.optimizers import group_names
from lightning_tp_ckpt._checkpoint.save_session import SaveSession
from lightning_tp_ckpt._comm.control import ControlGroup, collective_timeout
from lightning_tp_ckpt._convert import huggingface
from lightning_tp_ckpt._formats.files import Location, label
from lightning_tp_ckpt._formats.torch_writer import TorchWriter, frame
from lightning_tp_ckpt._formats.weights_writer import FolderWriter, SafetensorsWriter, cut_prefix

Format = Literal["torch", "safetensors", "huggingface"]


@dataclass(frozen=True)
class SaveReport:
    bytes_written: int
    seconds: float


def save_checkpoint(
    file: Location | None,
    model: nn.Module,
    *,
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    epoch: int | None = None,
    format: Format | None = None,
    prefix: str = "",
    buffer_bytes: int = BUFFER_BYTES,
    io_timeout: timedelta | float = IO_TIMEOUT,
) -> SaveReport:
    """Saves a model that may be sharded as one whole checkpoint. No rank ever holds more than its own share.

    Every rank must call it. Only rank 0's `file` is used: a path, an fsspec URL or a binary file object. `prefix` is
    cut from the keys that start with it. Without `format`, `.safetensors` means safetensors, a path without a suffix
    means a Hugging Face folder, and anything else a torch file.

    Raises:
        CheckpointError: on every rank, if the save fails. An earlier file at that path is then unchanged.
    """
    options = Options(buffer_bytes=buffer_bytes, io_timeout=as_duration("io_timeout", io_timeout))
    model, optimizer = unwrap(model, optimizer, lr_scheduler)
    prefix = as_prefix(prefix)
    if format not in (None, *get_args(Format)):
        raise ValueError(f"format must be 'torch', 'safetensors' or 'huggingface', not {format!r}")
    location: Any = file
    has_training_state = optimizer is not None or lr_scheduler is not None
    started = time.perf_counter()
    control = save_control(location, options)
    with control.together():
        options, format = assemble(control, (options, format or format_for(location, has_training_state)))
        if format == "torch" or not has_training_state:
            optimizers = [] if optimizer is None else [optimizer]
            checkpoint = _checkpoint(model, optimizers, lr_scheduler, epoch)
            manifest = SaveManifest(control, checkpoint, model, group_names(model, optimizers))
            if control.rank == 0:
                _cut(manifest.tree, prefix)
            if format == "torch":
                written = torch_session(control, location, manifest, options).write()
            else:
                config = _config(model, prefix) if format == "huggingface" and control.rank == 0 else None
                written = _weights_session(control, location, manifest, options, format, config).write()
    if format != "torch" and has_training_state:  # raised only now, since the format may be rank 0's choice
        raise ValueError(f'the {format} format holds weights alone; pass no optimizer or scheduler, or format="torch"')
    return report(control, written, started)


def format_for(location: Any, has_training_state: bool = False) -> Format:
    name = label(location)
    if name.lower().endswith(".safetensors"):
        return "safetensors"
    if not isinstance(location, str | os.PathLike):
        return "torch"
    is_folder = name.endswith("/") or (not os.path.splitext(name)[1] and not has_training_state)
    return "huggingface" if is_folder else "torch"


def save_control(location: Location, options: Options) -> ControlGroup:
    control = ControlGroup("save", label(location), options.io_timeout)
    control.outcome = "nothing was saved, and any earlier file is unchanged"
    return control


def assemble(control: ControlGroup, setting: Any, node: Hashable = None) -> Any:
    """A rank that is missing from a save is a mistake in the script, so it is not waited for as a slow disk is."""
    within = min(collective_timeout(), control.patience) if control.size > 1 else None
    return control.assemble(setting, within, node)


def report(control: ControlGroup, written: int, started: float) -> SaveReport:
    seconds = time.perf_counter() - started
    if control.rank == 0:
        log.info(f"Saved {control.name}: {at_rate(written, seconds)}")
    return SaveReport(written, seconds)


def torch_session(
    control: ControlGroup, location: Location, manifest: SaveManifest, options: Options, snapshot: bool = False
) -> SaveSession:
    def make_writer() -> Any:
        pickled, items = frame(manifest.tree, manifest.item_for)
        return TorchWriter(location, pickled, items), items

    return SaveSession(control, make_writer, manifest.tensors, options, snapshot)


def _weights_session(
    control: ControlGroup,
    location: Location,
    manifest: SaveManifest,
    options: Options,
    format: Format,
    config: bytes | None,
) -> SaveSession:
    def make_writer() -> Any:
        state = manifest.tree["state_dict"]
        items = {key: manifest.item_for(value) if isinstance(value, Tensor) else value for key, value in state.items()}
        writer = (
            FolderWriter(location, items, config) if format == "huggingface" else SafetensorsWriter(location, items)
        )
        return writer, writer.items

    return SaveSession(control, make_writer, manifest.tensors, options, snapshot=False)


def _checkpoint(model: nn.Module, optimizers: list[Optimizer], lr_scheduler: Any, epoch: int | None) -> dict[str, Any]:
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
