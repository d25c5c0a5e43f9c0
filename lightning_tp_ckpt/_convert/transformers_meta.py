"""Builds a transformers model on the meta device from its config, for the command line, which has no model."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._sharding.boxes import Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def meta_model(config: str, keys: Collection[str]) -> "PreTrainedModel":
    """The config's architecture. If it names none, the usual class for its type that has most of these `keys`.

    No code from the Hub is run. Raises `CheckpointError` if transformers is absent or does not know the model.
    """
    try:
        import transformers

        settings = json.loads(config)
        parsed = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        kinds = [getattr(transformers, name) for name in parsed.architectures or () if hasattr(transformers, name)][:1]
        usual = (
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.MODEL_MAPPING,
        )
        kinds = kinds or [mapping[type(parsed)] for mapping in usual if type(parsed) in mapping]
        with torch.device("meta"):
            models = [kind._from_config(parsed) for kind in kinds]
        return max(models, key=lambda model: max(_counts(shapes_of(model), keys).values(), default=0))
    except Exception as error:
        raise CheckpointError(f"transformers cannot build a model from the config ({explain(error)})") from error


def shapes_of(model: "PreTrainedModel") -> dict[str, Shape]:
    return {key: tuple(value.shape) for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}


def _counts(wanted: Collection[str], keys: Collection[str]) -> Counter[str]:
    """For each prefix, how many of the keys are a wanted one after it."""
    starts = ((key, at) for key in keys for at in (0, *(i + 1 for i, letter in enumerate(key) if letter == ".")))
    return Counter(key[:at] for key, at in starts if key[at:] in wanted)


def likely_prefixes(model: "PreTrainedModel", keys: Collection[str]) -> list[str]:
    """The prefixes after which most of the model's keys are found."""
    counts = _counts(shapes_of(model), keys)
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == most]


def misfits(model: "PreTrainedModel", shapes: Mapping[str, Shape]) -> list[str]:
    """The model's keys that a file with these shapes lacks, tied ones aside, or has in another shape."""
    own, ties = shapes_of(model), model.all_tied_weights_keys
    return [key for key, shape in own.items() if shapes.get(key, shapes.get(ties.get(key, key))) != shape]
