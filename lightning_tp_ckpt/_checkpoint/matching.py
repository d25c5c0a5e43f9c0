"""Decides which entry of a checkpoint fills each key of the model, or says all that does not fit."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._checkpoint.prefixes import Fit, Shift, choose_shift, without_wrappers
from lightning_tp_ckpt._convert import huggingface
from lightning_tp_ckpt._deferred.tensor import source_of
from lightning_tp_ckpt._sharding.boxes import Shape

_QUANTIZER_KEYS = re.compile(
    r"(^|\.)(qweight|qzeros|SCB|weight_scale(_inv)?|weight_packed|scale_weight|absmax|quant_state|_packed_params)(\.|$)"
)


class Entry(NamedTuple):
    """A key of the model. `tie` is the first key of the same tensor. Extra state has no shape to check."""

    tie: str
    shape: Shape | None = None
    dtype: torch.dtype | None = None
    is_parameter: bool = False
    trainable: bool = False


@dataclass
class Match:
    sources: dict[str, str] = field(default_factory=dict)
    """For each key of the model that is filled, the file's key."""
    names: dict[str, str] = field(default_factory=dict)
    """For each key of the file, in its order, the model's name for it."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    shift: Shift = Shift()  # noqa: RUF009


class Matcher:
    """`entries` covers all pipeline stages. `kept` are keys that a hook has supplied on their own ranks."""

    def __init__(
        self, weights: Mapping[str, Any], entries: Mapping[str, Entry], kept: Collection[str], model: nn.Module
    ):
        self._weights, self._entries, self._kept, self._model = weights, entries, kept, model
        self._facts = {key: source_of(value) or value for key, value in weights.items()}
        self._ignorable = huggingface.Ignorable(model)

    def match(self, prefix: str | None, strict: bool, same: Callable[[Any, Any], bool]) -> Match:
        """With `prefix=""` one is looked for; with `None` the keys stand as they are."""
        if strays := [key for key in self._weights if not isinstance(key, str)]:
            raise CheckpointError(f"its state dict has keys that are not strings: {format_list(strays)}")
        if prefix and any(key.startswith(prefix) for key in self._weights):
            cut = {key: key.removeprefix(prefix) for key in self._weights}
            bare = without_wrappers(cut.values(), self._entries)
            names, shift = {key: bare[name] for key, name in cut.items()}, Shift()
        else:
            names = without_wrappers(self._weights, self._entries)
            shift = Shift(cut=prefix or "")
            if prefix == "":
                shift = choose_shift(names, self._entries, lambda shift: self._fit(names, shift))
        match = self._assign({key: shift(name) for key, name in names.items()})
        if match.missing and match.unexpected:
            match = self._as_transformers_would(match)
        match.shift = Shift() if prefix else shift
        self._refuse_quantized(match)
        self._check(match, strict, same)
        return match

    def _assign(self, names: dict[str, str]) -> Match:
        match = Match(names=names)
        by_tie: dict[str, str] = {}
        for key, name in names.items():
            if name in self._entries and name not in self._kept:
                match.sources.setdefault(name, key)
                by_tie.setdefault(self._entries[name].tie, key)
            elif name not in self._entries and not self._ignorable.if_extra(name):
                match.unexpected.append(name)
        kept_ties = {self._entries[name].tie for name in self._kept}
        for name, entry in self._entries.items():
            if entry.tie in kept_ties:
                match.sources.pop(name, None)
            elif entry.tie in by_tie:
                match.sources.setdefault(name, by_tie[entry.tie])
            elif not self._ignorable.if_missing(name):
                match.missing.append(name)
        return match

    def _fit(self, names: dict[str, str], shift: Shift) -> Fit:
        match = self._assign({key: shift(name) for key, name in names.items()})
        fitting = sum(1 for name, key in match.sources.items() if self._misfit(name, key) is None)
        exact = not match.missing and not match.unexpected and fitting == len(match.sources)
        return Fit(exact, fitting, len(match.sources))

    def _as_transformers_would(self, match: Match) -> Match:
        renamed, rearranged = huggingface.conversions(self._model, match.unexpected)
        if rearranged:
            raise CheckpointError(
                f"transformers converts this layout as it loads ({format_list(rearranged, 3)}), as is needed here\n"
                "Convert it once: from_pretrained(folder).save_pretrained(new_folder, save_original_format=False)."
            )
        useful = {old: new for old, new in renamed.items() if new in match.missing}
        return self._assign({key: useful.get(name, name) for key, name in match.names.items()})

    def _misfit(self, name: str, key: str) -> str | None:
        shape, found = self._entries[name].shape, self._facts[key]
        if shape is None:
            return None
        if not isinstance(self._weights[key], Tensor):
            return f"{name} is a {type(found).__name__} in the file, a tensor in the model"
        if tuple(found.shape) != shape:
            return f"{name} is {tuple(found.shape)} in the file, {shape} in the model"
        return None

    def _refuse_quantized(self, match: Match) -> None:
        """Casting would turn quantized weights into plausible garbage, so `strict=False` does not excuse them."""
        signs = [name for name in match.unexpected if _QUANTIZER_KEYS.search(name)]
        for name, key in match.sources.items():
            entry = self._entries[name]
            if entry.dtype is not None and isinstance(self._weights[key], Tensor):
                dtype = self._facts[key].dtype
                if (
                    entry.is_parameter
                    and entry.dtype.is_floating_point
                    and not (dtype.is_floating_point or dtype.is_complex)
                ):
                    signs.append(f"{name} is {dtype}")
        if signs:
            raise CheckpointError(
                f"its weights are quantized ({format_list(signs, 3)})\n"
                "Use the unquantized model, or undo it in preprocess_fn."
            )

    def _check(self, match: Match, strict: bool, same: Callable[[Any, Any], bool]) -> None:
        shapes = [text for name, key in match.sources.items() if (text := self._misfit(name, key))]
        dtypes, clashes = [], []
        first: dict[str, str] = {}
        for key, name in match.names.items():
            if name not in match.sources:
                continue
            entry, other = self._entries[name], first.setdefault(self._entries[name].tie, key)
            if other != key and not same(self._weights[other], self._weights[key]):
                clashes.append(f"{other} and {key}")
            if entry.dtype is not None and isinstance(self._weights[key], Tensor):
                dtype = self._facts[key].dtype
                loses = dtype.is_complex > entry.dtype.is_complex
                if loses or (entry.is_parameter and not torch.can_cast(dtype, entry.dtype)):
                    dtypes.append(f"{name} is {dtype} in the file, {entry.dtype} in the model")
        sections = {
            "wrong shape": shapes,
            "wrong dtype": dtypes,
            "one tensor in the model, but different in the file": clashes,
            "missing from the file": match.missing if strict else [],
            "only in the file": match.unexpected if strict else [],
        }
        lines = [f"  {title} ({len(items)}):  {format_list(items)}" for title, items in sections.items() if items]
        if strict and (match.missing or match.unexpected):
            lines.append(
                "To skip extra and missing keys, set strict_loading = False on the LightningModule "
                "(strict=False for load_checkpoint)."
            )
        if shapes:
            lines.append(
                "To change a shape, edit the entry in on_load_checkpoint, or in preprocess_fn for a weight file."
            )
        if lines:
            raise CheckpointError("\n".join(["it does not fit this model", *lines]))
