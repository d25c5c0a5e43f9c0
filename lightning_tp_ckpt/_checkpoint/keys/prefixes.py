"""Chooses the prefix, and the layout, under which a file's keys fit a model best."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.names import unwrapped
from lightning_tp_ckpt._checkpoint.adapters import PublishedModel, published_models
from lightning_tp_ckpt._checkpoint.keys.model_keys import ModelKeys
from lightning_tp_ckpt._checkpoint.keys.state_dicts import Named, Shift, Weights
from lightning_tp_ckpt._formats.key_matching import count_prefixes

_MOST_CANDIDATES = 64


class _Fit(NamedTuple):
    """How well a naming fits; more is better."""

    exact: bool
    same_shape: int
    same_name: int


def bare_namer(weights: Weights, model_keys: Collection[str]) -> Callable[[str], str]:
    """Makes a function that drops the user's prefix and wrappers' names. `module` stays if the model has use for it."""
    prefix = weights.prefix or ""
    model_has_module = any("module" in key.split(".") for key in model_keys if "module" in key)

    def without_wrappers(key: str) -> str:
        name = unwrapped(key)
        if "module." not in name or name in model_keys:
            return name
        *parents, last = name.split(".")
        bare = ".".join([*(part for part in parents if part != "module"), last])
        return bare if bare in model_keys or not model_has_module else name

    if prefix and any(key.startswith(prefix) for key in weights.state):
        return lambda key: without_wrappers(key.removeprefix(prefix))
    return lambda key: without_wrappers(key).removeprefix(prefix)


def best_naming(entries: list[Named], weights: Weights, keys: ModelKeys) -> tuple[Shift, list[Named]]:
    """Returns the prefix that the entries need, and the entries as the model is to get them.

    A library's conversions apply if they make more of the file fit. Some of them keep names and shapes, so a folder
    with a config, which the library itself would convert, gets them even if it fits as it is.
    """
    models, shapes = published_models(keys.model), {name: entry.shape for name, entry in keys.all.items()}

    def shifted(shift: Shift) -> list[Named]:
        return [Named(key, shift(name), value) for key, name, value, _ in entries] if any(shift) else entries

    def converted(shift: Shift) -> list[Named]:
        return functools.reduce(lambda so_far, model: model.from_file(so_far, shapes), models, shifted(shift))

    searches, is_published = weights.prefix == "", weights.config is not None
    fit = functools.cache(lambda shift: _fit(shifted(shift), keys, models))
    shifts = _best_shifts({entry.name for entry in entries}, keys.all, fit) if searches else [Shift()]
    plain = shifts[0] if len(shifts) == 1 else Shift()
    all_fit = fit(plain).exact or fit(plain).same_shape == len(entries)
    if models and (is_published or not all_fit):
        others = [Shift(), *(Shift(add=model.prefix) for model in models)] if searches and not all_fit else []
        results = {shift: converted(shift) for shift in dict.fromkeys([plain, *others])}
        fits = {shift: _fit(result, keys, models) for shift, result in results.items()}
        best = max(fits.values())
        if best.same_name and (best > fit(plain) or (best == fit(plain) and is_published)):
            winners = [shift for shift in fits if fits[shift] == best]
            filled = {frozenset(e.name for e in results[shift] if e.name in keys.all) for shift in winners}
            if len(filled) > 1 and not (winners[0] == plain and fit(plain).same_name):
                raise _ambiguous([shift for shift in winners if any(shift)])
            return winners[0], results[winners[0]]
    if len(shifts) > 1:
        raise _ambiguous(shifts)
    return plain, shifted(plain)


def _best_shifts(names: set[str], model_keys: Collection[str], fit: Callable[[Shift], _Fit]) -> list[Shift]:
    """Finds the prefixes that make the names fit best. Short of an exact fit, they count only if no key matches."""
    if fit(Shift()).exact:
        return [Shift()]
    counts = {Shift(cut=prefix): count for prefix, count in count_prefixes(names, model_keys).items() if prefix}
    counts |= {Shift(add=prefix): count for prefix, count in count_prefixes(model_keys, names).items() if prefix}
    likely = sorted(counts, key=lambda shift: (-counts[shift], shift))[:_MOST_CANDIDATES]
    best = max(map(fit, likely), default=None)
    if best is None or (fit(Shift()).same_name and not best.exact):
        return [Shift()]
    return [shift for shift in likely if fit(shift) == best]


def _fit(entries: list[Named], keys: ModelKeys, models: Sequence[PublishedModel]) -> _Fit:
    state = {entry.name: entry.value for entry in entries}
    known = [name for name in state if name in keys.all]
    fitting = sum(keys.all[n].shape is None or keys.all[n].shape == getattr(state[n], "shape", ()) for n in known)
    exact = (
        fitting == len(known)
        and all(name in keys.all or any(model.may_hold(name) for model in models) for name in state)
        and all(any(model.may_lack(name) for model in models) for name in keys.absent_from(state))
    )
    return _Fit(exact, fitting, len(known))


def _ambiguous(shifts: Collection[Shift]) -> CheckpointError:
    return CheckpointError(
        f"the prefix is ambiguous: its keys fit this model equally well by {format_list(shifts, separator=' or by ')}\n"
        "Choose with prefix=, or rename the keys in preprocess_fn."
    )
