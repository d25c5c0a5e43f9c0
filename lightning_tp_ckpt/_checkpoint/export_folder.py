"""For the command line: decides what a Hugging Face folder gets from a checkpoint file."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.export import cut_prefix, published
from lightning_tp_ckpt._convert.transformers_files import MODELS_FIELD, Description, folder_files, for_plain_weights
from lightning_tp_ckpt._convert.transformers_meta import likely_prefixes, meta_model, misfits
from lightning_tp_ckpt._formats import filesystems as fs
from lightning_tp_ckpt._formats.candidate import Opened
from lightning_tp_ckpt._formats.files import resolve_source
from lightning_tp_ckpt._formats.weights_folder import CONFIG
from lightning_tp_ckpt._formats.writer import FolderFiles, WriteItem

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IS_WRAPPED = re.compile(r"(^|\.)(base_layer|base_model\.model)\.")


def folder_contents(
    opened: Opened, weights: Mapping[str, object], *, prefix: str, config: str | None, assets: str | None
) -> tuple[dict[str, object], FolderFiles]:
    """The folder's weights, given as `WriteItem`s, and its other files. The keywords are the command's flags.

    The config is the one given, or else the one that the checkpoint has, or else that of the assets.
    """
    if opened.format == "peft" or any(_IS_WRAPPED.search(key) for key in weights if key.startswith(prefix)):
        raise CheckpointError(
            "it holds peft's adapters, for which a Hugging Face folder has no place\n"
            'Load it into the model, and call save_checkpoint with merge_adapters=True or with format="peft".'
        )
    recorded: Mapping[str, Description] = metadata.metadata_of(opened.tree).get(MODELS_FIELD, {})
    if not prefix and config is None:
        prefix = _only(list(recorded))
    description = recorded.get(prefix, Description()).copy()
    if config is not None:
        description["config"] = _read_config(config)
    elif opened.config is not None:
        description["config"] = opened.config.decode()
    text = description.get("config") or folder_files(None, assets).given.get(CONFIG, b"").decode()
    model = None
    if not text:
        log.warning(f"The export has no {CONFIG}, so from_pretrained will not open it. Pass --config or --assets.")
    elif opened.config is None or prefix:  # a model's folder has its published layout already
        model = _model(text, weights)
    if model is not None and not prefix:
        prefix = _only(likely_prefixes(model, weights))
        description = recorded.get(prefix, Description()) | description
    result = cut_prefix(weights, prefix, keep_rest=model is None)
    items = {key: value for key, value in result.items() if isinstance(value, WriteItem)}
    if model is not None:
        if wrong := misfits(model, {key: item.shape for key, item in items.items()}):
            log.warning(
                f"The weights do not fit the config, and are exported as they are: {format_list(wrong, 3)} "
                "are missing or have another shape. Check --prefix and --config."
            )
        else:
            result = published(model, result)
    if text:
        dtype: torch.dtype | None = next((i.dtype for i in items.values() if i.dtype.is_floating_point), None)
        is_quantized = any(item.dtype.itemsize == 1 and item.dtype != torch.bool for item in items.values())
        description["config"] = text if is_quantized else for_plain_weights(text, dtype)
    return result, folder_files(description, assets)


def _only(prefixes: list[str]) -> str:
    if len(prefixes) > 1:
        raise CheckpointError(
            f"it holds several models, under {format_list(map(repr, prefixes))}\nChoose with --prefix."
        )
    return prefixes[0] if prefixes else ""


def _model(config: str, weights: Mapping[str, object]) -> "PreTrainedModel | None":
    try:
        return meta_model(config, weights)
    except CheckpointError as error:
        log.warning(f"The keys are exported as they are, since {error}")
        return None


def _read_config(location: str) -> str:
    """`location` is the file, or a folder or an `hf://` repository that has it."""
    if location.startswith("hf://") and not location.endswith(".json"):
        location = f"{location.rstrip('/')}/{CONFIG}"
    filesystem, path = resolve_source(location)
    data = fs.read_small(filesystem, f"{path}/{CONFIG}" if fs.file_type(filesystem, path) == "directory" else path)
    try:
        json.loads(text := data.decode())
    except ValueError as error:
        raise CheckpointError(f"the config {location} is not JSON: {error}") from error
    return text
