"""On rank 0: gives the keys of weight files the model's names, and puts several files together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._checkpoint.model_keys import ModelKeys, versions_of, with_versions
from lightning_tp_ckpt._checkpoint.prefixes import Fit, Shift, choose_shift, without_wrappers
from lightning_tp_ckpt._convert import huggingface
from lightning_tp_ckpt._deferred.tensor import source_of
from lightning_tp_ckpt._formats.candidate import Opened, require_weights
from lightning_tp_ckpt._formats.reader import Reader

Preprocess = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


@dataclass
class Weights:
    """A state dict from one file, called `label` in messages."""

    label: str
    state: Mapping[str, object]
    prefix: str | None = None
    """To cut from the keys. With "" one is looked for, and with `None` the keys stand as they are."""
    migrates: bool = True
    config: bytes | None = None
    names: dict[str, str] = field(default_factory=dict)
    """Once it is `named`: the model's name for each key that it had."""
    shift: Shift = Shift()  # noqa: RUF009

    @staticmethod
    def of(opened: Opened, label: str, prefix: str, preprocess_fn: Preprocess | None) -> "Weights":
        state: Mapping[str, object] = require_weights(opened.tree)
        if preprocess_fn is not None:
            result = preprocess_fn(with_versions(state, versions_of(state)))  # type: ignore[arg-type]
            if not isinstance(result, Mapping):
                raise CheckpointError(f"preprocess_fn returned {type(result).__name__}, and must return the state dict")
            state = with_versions(result, versions_of(result) or versions_of(state))
        return Weights(label, state, prefix, opened.migrates, opened.config)

    def only(self, names: set[str] | None) -> "Weights":
        """Without the keys that are not in `names`, unless that is `None`."""
        kept = {name: value for name, value in self.state.items() if names is None or name in names}
        return replace(self, state=with_versions(kept, versions_of(self.state)))


def named(weights: Weights, keys: ModelKeys, reader: Reader) -> Weights:
    """The weights under the model's names. Keys that the model does not have stay, for its own load code."""
    state = weights.state
    if strays := [key for key in state if not isinstance(key, str)]:
        raise CheckpointError(f"its state dict has keys that are not strings: {format_list(strays)}")
    rename, shift = _renaming(weights, keys)
    names = _as_transformers_would(rename(list(state)), keys)
    versions = versions_of(state)
    paths = rename([f"{path}.".lstrip(".") + "_" for path in versions]).values()
    versions = {path[:-2]: version for path, version in zip(paths, versions.values(), strict=True)}
    result: dict[str, object] = {}
    first: dict[str, str] = {}
    clashes = []
    for key, name in names.items():
        other = first.setdefault(keys.all[name].tie if name in keys.all else name, key)
        if other != key and not reader.same(state[other], state[key]):
            clashes.append(f"{other} and {key}")
        result.setdefault(name, state[key])
    if clashes:
        title = "one tensor in the model, but different in the file"
        raise CheckpointError(f"it does not fit this model\n  {title} ({len(clashes)}):  {format_list(clashes)}")
    if not weights.migrates:
        versions = {**keys.versions, **versions}
    return Weights(weights.label, with_versions(result, versions), None, names=names, shift=shift)


def would_rename(weights: Weights, keys: ModelKeys, reader: Reader) -> bool:
    """Whether `named` would change a key, or refuse."""
    try:
        return list(named(weights, keys, reader).state) != list(weights.state)
    except CheckpointError:
        return True


def lacking_in(weights: Weights, keys: ModelKeys, reader: Reader) -> set[str]:
    return lacking(named(weights, keys, reader).state, keys, huggingface.Ignorable(keys.model))


def _renaming(weights: Weights, keys: ModelKeys) -> tuple[Callable[[list[str]], dict[str, str]], Shift]:
    """A function that renames keys, and the prefix that it was found to need."""
    prefix = weights.prefix
    if prefix and any(key.startswith(prefix) for key in weights.state):

        def cut(listed: list[str]) -> dict[str, str]:
            bare = without_wrappers([key.removeprefix(prefix) for key in listed], keys.all)
            return {key: bare[key.removeprefix(prefix)] for key in listed}

        return cut, Shift()
    shift = Shift(cut=prefix or "")
    if prefix == "":
        names, ignorable = without_wrappers(weights.state, keys.all), huggingface.Ignorable(keys.model)
        shift = choose_shift(names, keys.all, lambda shift: _fit(weights.state, names, shift, keys, ignorable))
    return lambda listed: {k: shift(n) for k, n in without_wrappers(listed, keys.all).items()}, (
        Shift() if prefix else shift
    )


def _fit(
    state: Mapping[str, object], names: dict[str, str], shift: Shift, keys: ModelKeys, ignorable: huggingface.Ignorable
) -> Fit:
    shifted = {shift(name): state[key] for key, name in names.items()}
    known = [name for name in shifted if name in keys.all]
    fitting = sum(keys.all[name].shape in (None, getattr(shifted[name], "shape", ())) for name in known)
    extra = any(name not in keys.all and not ignorable.if_extra(name) for name in shifted)
    return Fit(not extra and fitting == len(known) and not lacking(shifted, keys, ignorable), fitting, len(known))


def lacking(state: Mapping[str, object], keys: ModelKeys, ignorable: huggingface.Ignorable | None = None) -> set[str]:
    """The model's keys for which the state dict has no value, under that name or a tied one."""
    supplied = {keys.all[name].tie for name in state if name in keys.all}
    absent = {name for name, entry in keys.all.items() if entry.tie not in supplied}
    return {name for name in absent if not ignorable.if_missing(name)} if ignorable else absent


def _as_transformers_would(names: dict[str, str], keys: ModelKeys) -> dict[str, str]:
    unknown = [name for name in names.values() if name not in keys.all]
    if not unknown or not (absent := lacking(dict.fromkeys(names.values()), keys)):
        return names
    renamed, rearranged = huggingface.conversions(keys.model, unknown)
    if rearranged:
        raise CheckpointError(
            f"transformers converts this layout as it loads ({format_list(rearranged, 3)}), as is needed here\n"
            "Convert it once: from_pretrained(folder).save_pretrained(new_folder, save_original_format=False)."
        )
    return {key: renamed[name] if renamed.get(name) in absent else name for key, name in names.items()}


def merged(layers: Sequence[Weights], keys: ModelKeys) -> dict[str, object]:
    """One state dict, in which later layers override earlier ones, under tied names too."""
    if len(layers) == 1:
        return layers[0].state  # type: ignore[return-value]
    state: dict[str, object] = {}
    versions: dict[str, dict[str, object]] = {}
    for layer in layers:
        ties = {keys.all[name].tie for name in layer.state if name in keys.all}
        state = {name: value for name, value in state.items() if name not in keys.all or keys.all[name].tie not in ties}
        state.update(layer.state)
        for path in {name.rpartition(".")[0] for name in layer.state}:  # a module's version goes with its values
            versions.pop(path, None)
        owners = {name.rsplit(".", depth)[0] for name in layer.state for depth in range(1, name.count(".") + 1)} | {""}
        versions |= {path: version for path, version in versions_of(layer.state).items() if path in owners}
    return with_versions(state, versions)


def announce(layers: Sequence[Weights]) -> None:
    for layer in layers:
        if any(layer.shift):
            log.info(f"The keys of {layer.label} fit the model after {layer.shift}")


def refuse_ties_across_stages(state: Mapping[str, object], keys: ModelKeys) -> None:
    first: dict[object, str] = {}
    for name, value in state.items() if len(keys.stages) > 1 else ():
        if name in keys.all and keys.all[name].trainable and isinstance(value, Tensor) and value.numel():
            other = first.setdefault(source_of(value) or id(value), name)
            if not any(name in held and other in held for held in keys.stages):
                raise CheckpointError(
                    f"{other} and {name} are tied in the file, and training on different pipeline stages "
                    "would let them drift apart\nUntie them in the model and the file, or freeze them."
                )


def followed(before: Mapping[str, object], after: Mapping[str, object], names: Mapping[str, str]) -> dict[str, str]:
    """The model's name for each key that the file had, in its order, through whatever a hook has renamed."""
    renamed = {id(value): key for key, value in reversed(list(after.items()))}
    keys = {key: key if after.get(key) is value else renamed.get(id(value), key) for key, value in before.items()}
    return {key: names.get(now, now) for key, now in keys.items()}
