"""What the transformers models inside a module say about themselves. transformers is never imported for it."""

import copy
import re
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from lightning_tp_ckpt._base.names import PlainNames


def is_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def models_in(root: nn.Module) -> dict[str, Any]:
    """The outermost transformers models, by the prefix of their keys."""
    found: dict[str, Any] = {}
    if "transformers.modeling_utils" in sys.modules:
        plain = PlainNames(root)
        for name, module in root.named_modules():
            prefix = f"{plain(name)}." if plain(name) else ""
            if is_model(module) and not prefix.startswith(tuple(found)):
                found[prefix] = module
    return found


class Ignorable:
    """The keys that a file may lack, or hold in excess, by the word of the models themselves."""

    def __init__(self, root: nn.Module) -> None:
        self._missing: list[tuple[str, str]] = []
        self._extra: list[tuple[str, str]] = []
        for prefix, model in models_in(root).items():
            extra = list(model._keys_to_ignore_on_load_unexpected or ())
            # Old releases saved these two buffers, and `from_pretrained` passes over them.
            for stale in ("rotary_emb.inv_freq", "position_ids"):
                if any(name.endswith(stale) for name, _ in model.named_buffers()):
                    extra.append(rf"(^|\.){re.escape(stale)}$")
            self._extra += [(prefix, pattern) for pattern in sorted(extra)]
            self._missing += [(prefix, pattern) for pattern in sorted(model._keys_to_ignore_on_load_missing or ())]

    def if_missing(self, key: str) -> bool:
        return _matches(key, self._missing)

    def if_extra(self, key: str) -> bool:
        return _matches(key, self._extra)


def _matches(key: str, patterns: list[tuple[str, str]]) -> bool:
    return any(key.startswith(prefix) and re.search(pattern, key[len(prefix) :]) for prefix, pattern in patterns)


def conversions(root: nn.Module, keys: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Of these keys, the ones that `from_pretrained` would rename, and the ones whose tensors it would rearrange."""
    renamed: dict[str, str] = {}
    rearranged: list[str] = []
    for prefix, model in models_in(root).items():
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        steps = sorted(get_model_conversion_mapping(model), key=lambda step: isinstance(step, WeightConverter))
        for key in keys:
            if not key.startswith(prefix):
                continue
            name = key[len(prefix) :]
            for step in steps:
                name, pattern = step.rename_source_key(name)
                if pattern is not None and isinstance(step, WeightConverter):
                    rearranged.append(key)
                    break
            else:
                if prefix + name != key:
                    renamed[key] = prefix + name
    return renamed, rearranged


def config_json(model: Any) -> bytes:
    """The `config.json` that `save_pretrained` would write."""
    config = copy.deepcopy(model.config)
    # FSDP2 swaps in a class of its own.
    config.architectures = [next(kind.__name__ for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))]
    config.dtype = model.dtype
    return config.to_json_string().encode()
