"""For the command line, which has no model: builds one on the meta device from a config, to export and to compare."""

import contextlib
import itertools
import json
import logging
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lightning_tp_ckpt._base.errors import CheckpointError, explain, format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.adapters import PublishedModel
from lightning_tp_ckpt._checkpoint.keys.state_dicts import Named
from lightning_tp_ckpt._checkpoint.save.assets import foreign_target
from lightning_tp_ckpt._checkpoint.save.export import exported
from lightning_tp_ckpt._deferred.sources import TensorSource
from lightning_tp_ckpt._deferred.tensor import DeferredScope, DeferredTensor
from lightning_tp_ckpt._formats.contents import Opened, require_weights
from lightning_tp_ckpt._formats.key_matching import count_prefixes
from lightning_tp_ckpt._formats.safetensors.folder import CONFIG, is_of_diffusers
from lightning_tp_ckpt._formats.writer import FolderFiles, WriteItem
from lightning_tp_ckpt._integrations.diffusers import DiffusersModel
from lightning_tp_ckpt._integrations.transformers.adapter import TransformersModel
from lightning_tp_ckpt._integrations.transformers.configs import Description, folder_files, for_plain_weights
from lightning_tp_ckpt._sharding.boxes import Shape
from lightning_tp_ckpt._storage import filesystems as fs
from lightning_tp_ckpt._storage.files import resolve_source

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A config makes lists of these lengths before any module is built.
_COUNT = re.compile(r"(layers?|labels|classes|depths?|blocks|stages|levels|experts|heads?|codebooks)(_per_\w+)?$")
_LARGEST_COUNT = 100_000
_SPARE_MODULES, _MODULES_PER_KEY = 2000, 20
_IS_WRAPPED = re.compile(r"(^|\.)(base_layer|base_model\.model)\.")


@dataclass
class _ModelFromConfig(TransformersModel):
    """A model on the meta device, which the weights need not fit. They may have its published layout already."""

    is_published: bool

    def float32_keys(self, keys: Collection[str], dtype: torch.dtype) -> set[str]:
        entries = [Named(key, key, None) for key in keys]
        if self.is_published:
            entries = self.from_file(entries, _shapes_of(self.module))
        wide = super().float32_keys([entry.name for entry in entries], dtype)
        return {entry.key for entry in entries if entry.name in wide}

    def to_file(self, weights: Mapping[str, object]) -> Mapping[str, object]:
        if self.is_published:
            return weights
        found = {key: item.shape for key, item in weights.items() if isinstance(item, WriteItem)}
        own, ties = _shapes_of(self.module), self.module.all_tied_weights_keys
        if wrong := [key for key, shape in own.items() if found.get(key, found.get(ties.get(key, key))) != shape]:
            log.warning(
                f"The weights do not fit the config, and are exported as they are: {format_list(wrong, 3)} "
                "are missing or have another shape. Check --prefix and --config."
            )
            return weights
        return super().to_file(weights)


def file_contents(
    opened: Opened, weights: Mapping[str, object], dtype: torch.dtype | None, prefix: str
) -> dict[str, object]:
    """Casts the weights, given as `WriteItem`s, for a single file, and cuts their prefix."""
    configs = {key: description.get("config", "") for key, description in _recorded(opened).items()}
    models: list[PublishedModel] = []
    if dtype and dtype.itemsize == 2:  # only then may a model keep some weights in float32
        if opened.config is not None and opened.format != "peft":
            configs[""] = _config_text(opened.config)
        for key, text in configs.items():
            models += _built(text, weights, key, is_published=opened.is_published and not key)
    return exported(weights, prefix, dtype, models)


def folder_contents(
    opened: Opened,
    weights: Mapping[str, object],
    dtype: torch.dtype | None,
    *,
    prefix: str,
    config: str | None,
    assets: str | None,
) -> tuple[dict[str, object], FolderFiles]:
    """Makes a folder's weights, from `WriteItem`s, and its other files. The keywords are the command's flags.

    The config is the one given, or else the one that the checkpoint has, or else that of the assets.
    """
    if opened.format == "peft" or any(_IS_WRAPPED.search(key) for key in weights if key.startswith(prefix)):
        raise CheckpointError(
            "it holds peft's adapters, for which a Hugging Face folder has no place\n"
            'Load it into the model, and call save_checkpoint with merge_adapters=True or with format="peft".'
        )
    recorded = _recorded(opened)
    if not prefix and config is None:
        prefix = _only(list(recorded))
    description = recorded.get(prefix, Description()).copy()
    if config is not None:
        description["config"] = _read_config(config)
    elif opened.config is not None:
        description["config"] = _config_text(opened.config)
    elif assets is not None and not description.get("config"):
        with contextlib.suppress(OSError, CheckpointError):  # they need not have one
            description["config"] = _read_config(assets)
    is_published = opened.is_published and not prefix
    if not (text := description.get("config")):
        log.warning(f"The export has no {CONFIG}, so from_pretrained will not open it. Pass --config or --assets.")
        return exported(weights, prefix, dtype, []), folder_files(description, assets)
    models = [] if is_published and dtype is None else _built(text, weights, prefix, is_published)
    if models and isinstance(models[0], TransformersModel) and not prefix and not is_published:
        counts = count_prefixes(weights, _shapes_of(models[0].module))
        models[0].prefix = prefix = _only([key for key, count in counts.items() if count == max(counts.values())])
        description = recorded.get(prefix, Description()) | description
    result = exported(weights, prefix, dtype, models, models[0] if models else None)
    dtypes = [item.dtype for item in result.values() if isinstance(item, WriteItem)]
    if not any(each.itemsize == 1 and each != torch.bool for each in dtypes):  # or else they are still quantized
        description["config"] = for_plain_weights(text, dtype or next((d for d in dtypes if d.is_floating_point), None))
    return result, folder_files(description, assets)


def require_all_shards(opened: Opened) -> None:
    """Checks shards that have no index against their config. Without the last rank's file, tensors just end early."""
    if not opened.has_own_layout or opened.config is None:
        return
    try:
        shapes = _shapes_of(_meta_model(_config_text(opened.config), weights := require_weights(opened.tree)))
    except CheckpointError:
        return
    if wrong := [key for key, value in weights.items() if shapes.get(key, value.shape) != value.shape]:
        raise CheckpointError(
            f"the shards of {format_list(wrong, 3)} do not add up to the shapes in {CONFIG}\nA rank's file is missing."
        )


def in_models_layout(
    tensors: dict[str, TensorSource], config: bytes | None, scope: DeferredScope
) -> dict[str, TensorSource]:
    """Converts a folder's weights as `from_pretrained` would. They stay as they are if its config does not help."""
    if config is not None:
        with contextlib.suppress(CheckpointError):
            model = _meta_model(_config_text(config), tensors)
            entries = [Named(key, key, DeferredTensor(source, scope)) for key, source in tensors.items()]
            made = TransformersModel(model, "").from_file(entries, _shapes_of(model))
            converted = {entry.name: entry.value.source() for entry in made if isinstance(entry.value, DeferredTensor)}
            return converted if len(converted) == len(made) else tensors
    return tensors


def refuse_linked_config(path: str) -> None:
    """Raises if a local path is a folder's config that links to a file elsewhere, which an export would publish."""
    if os.path.basename(path) == CONFIG and (target := foreign_target(*os.path.split(path))):
        raise CheckpointError(f"{path} is a link to {target}\nTo export that file as the config, pass it as --config.")


def _recorded(opened: Opened) -> Mapping[str, Description]:
    entry = metadata.metadata_of(opened.tree)
    return entry.get(TransformersModel.field, {}) | entry.get(DiffusersModel.field, {})


def _only(prefixes: list[str]) -> str:
    if len(prefixes) > 1:
        raise CheckpointError(
            f"it holds several models, under {format_list(map(repr, prefixes))}\nChoose with --prefix."
        )
    return prefixes[0] if prefixes else ""


def _built(config: str, keys: Collection[str], prefix: str, is_published: bool) -> list[PublishedModel]:
    """Builds the config's model. If transformers cannot, it warns and returns none."""
    if is_of_diffusers(config.encode()):
        return [DiffusersModel(None, prefix)]
    try:
        return [_ModelFromConfig(_meta_model(config, keys), prefix, is_published)]
    except CheckpointError as error:
        log.warning(f"The export ignores the model's own layout and float32 weights, since {error}")
        return []


def _read_config(location: str) -> str:
    """Reads a config. `location` is the file, or a folder or an `hf://` repository that has it."""
    if location.startswith("hf://") and not location.endswith(".json"):
        location = f"{location.rstrip('/')}/{CONFIG}"
    filesystem, path = resolve_source(location)
    if fs.file_type(filesystem, path) == "directory":
        path = f"{path}/{CONFIG}"
        refuse_linked_config(path if fs.is_local(filesystem) else "")
    return _config_text(fs.read_small(filesystem, path), location)


def _config_text(data: bytes, name: str = CONFIG) -> str:
    try:
        json.loads(text := data.decode("utf-8-sig"))
    except ValueError as error:
        raise CheckpointError(f"the config {name} is not JSON: {error}") from error
    return text


def _meta_model(config: str, keys: Collection[str]) -> "PreTrainedModel":
    """Builds the config's architecture, or else the usual class for its type that has most of these `keys`.

    No code from the Hub is run. Raises `CheckpointError` if transformers is absent or does not know the model, or if
    the model is far larger than one with these keys.
    """
    try:
        import transformers

        settings = json.loads(config, object_hook=_harmless)
        with _quietly_at_most(_SPARE_MODULES + _MODULES_PER_KEY * len(keys)):
            parsed = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            kinds = [getattr(transformers, name) for name in parsed.architectures or () if hasattr(transformers, name)]
            usual = (
                transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
                transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
                transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
                transformers.MODEL_MAPPING,
            )
            kinds = kinds[:1] or [mapping[type(parsed)] for mapping in usual if type(parsed) in mapping]
            with torch.device("meta"):
                models = [kind._from_config(parsed) for kind in kinds]
        return max(models, key=lambda model: max(count_prefixes(keys, _shapes_of(model)).values(), default=0))
    except Exception as error:
        raise CheckpointError(f"transformers cannot build a model from the config ({explain(error)})") from error


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops a config's choice of kernels, which may name code on the Hub, and refuses counts that would fill memory."""
    for name, value in settings.items():
        for number in value if isinstance(value, list) else [value]:
            if type(number) is int and number > _LARGEST_COUNT and _COUNT.search(name):
                raise ValueError(f"{name} is {number}")
    return {name: value for name, value in settings.items() if "_implementation" not in name}


@contextlib.contextmanager
def _quietly_at_most(modules: int) -> Iterator[None]:
    """Raises once the body has built so many modules. Hides transformers' remarks, which quote the config."""
    built = itertools.count()

    def count(*_: object) -> None:
        if next(built) > modules:
            raise ValueError(f"it has over {modules} modules, far more than the weights can fill")

    level = logging.root.manager.disable
    logging.disable()
    try:
        with torch.nn.modules.module.register_module_module_registration_hook(count), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _shapes_of(model: "PreTrainedModel") -> dict[str, Shape]:
    return {key: tuple(value.shape) for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
