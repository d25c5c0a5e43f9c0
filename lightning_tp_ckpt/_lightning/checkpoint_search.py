"""Helps Lightning find the checkpoint that "last" or "hpc" stands for."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_tp_ckpt._formats.files import is_local
from lightning_tp_ckpt._lightning.patches import replaced, wrapped


@contextlib.contextmanager
def finding_checkpoints(trainer: pl.Trainer) -> Iterator[None]:
    """Surrounds Lightning's search for a checkpoint."""
    with contextlib.ExitStack() as stack:
        for callback in model_checkpoints(trainer):
            stack.enter_context(wrapped(callback, "_find_last_checkpoints", functools.partial(_find_last, callback)))
        yield


def _find_last(callback: Any, original: Callable[..., set[str]], trainer: pl.Trainer) -> set[str]:
    """Lightning drops a URL's scheme here, and then finds no last checkpoint."""
    filesystem = get_filesystem(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    filesystem.invalidate_cache()
    with replaced(callback, "_fs", filesystem):
        paths = original(trainer)
    return paths if is_local(filesystem) else {filesystem.unstrip_protocol(path) for path in paths}


def model_checkpoints(trainer: pl.Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def wrap_link(callback: ModelCheckpoint, wrapper: Callable[..., None]) -> Any:
    return wrapped(callback, "_link_checkpoint", wrapper)
