"""Makes loads and saves treat a transformers model as `from_pretrained` and `save_pretrained` do.

transformers keeps its renamings and converters private, and only this file uses them. They run on deferred tensors,
and so read nothing.
"""

import copy
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.names import PlainNames, parameter_names
from lightning_tp_ckpt._checkpoint.adapters import Assets, FileAdapter, PublishedModel
from lightning_tp_ckpt._checkpoint.keys.state_dicts import Named
from lightning_tp_ckpt._checkpoint.save.export import converted
from lightning_tp_ckpt._formats.writer import FolderFiles, WriteItem
from lightning_tp_ckpt._integrations.transformers import configs, models
from lightning_tp_ckpt._sharding.boxes import Shape
from lightning_tp_ckpt._sharding.unsharded import unsharded_copy

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TransformersFiles(FileAdapter):
    @staticmethod
    def models_in(root: nn.Module) -> Sequence[PublishedModel]:
        return [TransformersModel(module, prefix) for prefix, module in models.models_in(root).items()]


@dataclass
class TransformersModel(PublishedModel):
    module: "PreTrainedModel"
    prefix: str
    field = "transformers_models"

    def from_file(self, entries: list[Named], shapes: Mapping[str, Shape | None]) -> list[Named]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        model, prefix = self.module, self.prefix
        shapes = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
        whole, known, base = _WholeModel(model, shapes), dict.fromkeys(shapes, True), model.base_model_prefix
        steps = get_model_conversion_mapping(whole)
        renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        results = [[entry] for entry in entries]
        groups: dict[str, tuple[WeightConverter, list[int]]] = {}
        ours = [number for number, entry in enumerate(entries) if entry.name.startswith(prefix)]
        for number in sorted(
            ours, key=lambda number: dot_natural_key(entries[number].name)
        ):  # experts stack in this order
            entry = entries[number]
            key = entry.name.removeprefix(prefix)
            name, pattern = rename_source_key(key, renamings, converters, base, known)
            if name not in known:
                name, pattern = rename_source_key(key, [], [], base, known)
            if name in known and pattern is None:
                results[number] = [entry._replace(name=prefix + name)]
            elif name in known and pattern is not None and isinstance(entry.value, Tensor):
                if name not in groups:
                    groups[name] = copy.deepcopy(by_pattern[pattern]), []
                groups[name][0].add_tensor(name, key, pattern, entry.value)
                groups[name][1].append(number)
                results[number] = []
        for name, (converter, numbers) in groups.items():
            try:
                made = converter.convert(name, model=whole, config=model.config)
            except Exception as error:
                parts = format_list([entries[number].key for number in numbers], 3)
                raise CheckpointError(
                    f"transformers cannot make {prefix}{name} out of {parts}: {error}\n"
                    "Some of its parts are missing, or they are another model's."
                ) from error
            first = min(numbers)
            results[first] = [
                Named(entries[first].key, prefix + target, value[0] if isinstance(value, list) else value, True)
                for target, value in made.items()
            ]
        return [entry for result in results for entry in result]

    def to_file(self, weights: Mapping[str, object]) -> Mapping[str, object]:
        from transformers.core_model_loading import revert_weight_conversion

        whole = _WholeModel(self.module, {key: v.shape for key, v in weights.items() if isinstance(v, WriteItem)})
        ties = getattr(self.module, "all_tied_weights_keys", {})
        # `save_pretrained` leaves out fixed tables, which the model computes. One that is trained must stay.
        trained = {name for name, parameter in parameter_names(self.module).items() if parameter.requires_grad}
        fixed = set(self.module._keys_to_ignore_on_save or ()) - trained
        weights = {key: value for key, value in weights.items() if key not in fixed}
        return converted(weights, lambda state: revert_weight_conversion(whole, state), ties)

    def may_lack(self, key: str) -> bool:
        return self._matches(key, self.module._keys_to_ignore_on_load_missing or ())

    def may_hold(self, key: str) -> bool:
        return self._matches(key, [*(self.module._keys_to_ignore_on_load_unexpected or ()), *self._stale_buffers])

    @functools.cached_property
    def _stale_buffers(self) -> list[str]:
        """Patterns for two buffers that old releases saved, and that `from_pretrained` passes over."""
        names = [name for name, _ in self.module.named_buffers()]
        stale = [end for end in ("rotary_emb.inv_freq", "position_ids") if any(name.endswith(end) for name in names)]
        return [rf"(^|\.){re.escape(end)}$" for end in stale]

    def float32_keys(self, keys: Collection[str], dtype: torch.dtype) -> set[str]:
        names = [*(self.module._keep_in_fp32_modules_strict or ())] if dtype.itemsize == 2 else []
        names += (self.module._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        patterns = [name.replace("*", ".*") for name in names]
        return {key for key in keys if patterns and self._matches(key.replace(".base_layer.", "."), patterns)}

    def describe(self) -> configs.Description:
        return configs.describe(self.module)

    def folder_files(self, dtype: torch.dtype | None, assets: Assets) -> FolderFiles:
        return configs.folder_files(configs.describe(self.module, dtype), assets)

    def _matches(self, key: str, patterns: Iterable[str]) -> bool:
        return key.startswith(self.prefix) and any(re.search(each, key.removeprefix(self.prefix)) for each in patterns)


class _WholeModel:
    """A model as transformers built it: without wrappers or FSDP2's classes, and with every pipeline stage's shapes."""

    def __init__(self, model: "PreTrainedModel", shapes: Mapping[str, Shape | None]) -> None:
        self._model, self._shapes = model, shapes
        # Those that `from_pretrained` has used. If it used none, an export still gets the published layout.
        self._weight_conversions = getattr(model, "_weight_conversions", None) or None

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        plain = PlainNames(self._model)
        for name, module in self._model.named_modules():
            if models.is_model(module):
                yield plain(name), unsharded_copy(module)

    def get_parameter(self, name: str) -> Tensor:
        if (shape := self._shapes.get(name)) is None:
            raise AttributeError(f"the model has no parameter {name}")
        return torch.empty(shape, dtype=self._model.dtype, device="meta")
