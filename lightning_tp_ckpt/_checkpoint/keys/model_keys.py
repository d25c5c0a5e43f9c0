"""The keys that a model has, on this rank and over all pipeline stages."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.memory import identity
from lightning_tp_ckpt._base.names import PlainNames, as_prefix, prefixed_modules
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.tensor import is_dense_tensor
from lightning_tp_ckpt._formats.key_matching import longest_prefix
from lightning_tp_ckpt._sharding.boxes import Shape
from lightning_tp_ckpt._sharding.layout import local

Versions = Mapping[str, dict[str, object]]
"""A state dict's `_metadata`: for each module's path, its version."""


class Entry(NamedTuple):
    """A key of the model. `tie` is the first key of the same tensor. Extra state and lazy tensors have no shape."""

    tie: str
    shape: Shape | None = None
    trainable: bool = False


def versions_of(state: object) -> Versions:
    return getattr(state, "_metadata", None) or {}


def with_versions(state: Mapping[str, object], versions: Versions) -> dict[str, object]:
    result = OrderedDict(state)
    vars(result)["_metadata"] = versions
    return result


def renamed_versions(versions: Versions, rename: Callable[[str], str]) -> Versions:
    """Moves each module's version to the path that `rename` gives the module's keys."""
    return OrderedDict((rename(f"{path}._".lstrip("."))[:-2], version) for path, version in versions.items())


class ModelKeys:
    """Every rank makes one. Its names are plain ones, without what wrappers such as `torch.compile` add."""

    def __init__(self, model: nn.Module, control: ControlGroup) -> None:
        self.model, self.plain = model, PlainNames(model)
        # This also makes FSDP2 return to its shards. A model may override it, to leave its frozen weights unsaved.
        state = nn.Module.state_dict(model, keep_vars=True)
        self._wrapped = {self.plain(key): key for key in state}
        self.tensors = {name: state[key] for name, key in self._wrapped.items()}
        self.versions: Versions = {self.plain(path): version for path, version in versions_of(state).items()}
        self.own: dict[str, Entry] = {}
        ties: dict[Hashable, str] = {}
        for name, value in self.tensors.items():
            if is_dense_tensor(value) and not name.endswith("_extra_state"):
                tie = ties.setdefault(memory_key(value), name)
                self.own[name] = Entry(tie, tuple(value.shape), value.requires_grad)
            else:
                self.own[name] = Entry(name)
        self.stages: list[dict[str, Entry]] = control.distinct(self.own)[0]
        self.all = self.own if len(self.stages) == 1 else _union(self.stages)

    def absent_from(self, names: Iterable[str]) -> set[str]:
        """Finds the model's keys that are not among `names`, nor tied to one that is."""
        supplied = {self.all[name].tie for name in names if name in self.all}
        return {name for name, entry in self.all.items() if entry.tie not in supplied}

    def as_the_model_names_it(self, state: Mapping[str, object]) -> dict[str, object]:
        """Prepares a state dict for this rank's `load_state_dict`: adds wrappers' names, drops other stages' keys."""
        paths = {prefix[:-1]: self.plain(prefix[:-1]) for prefix, _ in prefixed_modules(self.model)}
        versions = versions_of(state)
        versions = {path: dict(versions[name]) for path, name in paths.items() if name in versions}
        # The wrapper of activation checkpointing puts its name into the keys by itself.
        wrapped = {"": ""} | {
            as_prefix(name): as_prefix(path).replace("_checkpoint_wrapped_module.", "")
            for path, name in paths.items()
            if path != name
        }

        def renamed(key: str) -> str:
            owner = longest_prefix(key, wrapped)
            return wrapped[owner] + key.removeprefix(owner)

        names = (key for key in state if key in self.own or key not in self.all)
        return with_versions({self._wrapped.get(key) or renamed(key): state[key] for key in names}, versions)

    def is_elsewhere(self, key: str) -> bool:
        """Tells whether a key leads into a module that this rank has set to `None`. torch passes over such a key."""
        module: nn.Module | None = self.model
        for name in key.split(".")[:-1]:
            if module is None or name not in module._modules:
                break
            module = module._modules[name]
        return module is None


def memory_key(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tensors that are the same view of the same memory."""
    return identity(local(tensor))


def _union(stages: list[dict[str, Entry]]) -> dict[str, Entry]:
    union: dict[str, Entry] = {}
    for entries in stages:
        for name, entry in entries.items():
            if union.setdefault(name, entry).shape != entry.shape:
                raise CheckpointError(
                    f"{name} is {union[name].shape} on one rank and {entry.shape} on another\n"
                    "Shard with DTensors, and keep the unsplit model's names on every pipeline stage."
                )
    return union
