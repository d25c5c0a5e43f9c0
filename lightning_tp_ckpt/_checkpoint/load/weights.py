"""Loads a state dict into a model whose tensors may be sharded, tied, on the meta device, or another stage's."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.names import as_prefix, named_parameters, named_tensors, parameter_names
from lightning_tp_ckpt._checkpoint.frozen import records
from lightning_tp_ckpt._checkpoint.keys import naming
from lightning_tp_ckpt._checkpoint.keys.model_keys import ModelKeys, memory_key, versions_of, with_versions
from lightning_tp_ckpt._checkpoint.keys.prefixes import bare_namer
from lightning_tp_ckpt._checkpoint.keys.state_dicts import Weights
from lightning_tp_ckpt._checkpoint.load import file_weights, mismatches
from lightning_tp_ckpt._checkpoint.load.filling import ReadItem
from lightning_tp_ckpt._checkpoint.load.model_changes import apply_recording
from lightning_tp_ckpt._checkpoint.load.publishing import Publisher
from lightning_tp_ckpt._checkpoint.load.recording import KeyLists, Recording, has_load_code
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred import operators
from lightning_tp_ckpt._deferred.sources import LiveTensor, uses_model
from lightning_tp_ckpt._deferred.tensor import DeferredTensor, is_dense_tensor
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._parallel.whole.edits import note_overwritten


def bulk_weights(state: Mapping[str, object]) -> set[int]:
    """Returns the ids of a state dict's tensors, but for extra state, which modules keep as they get it."""
    return {id(value) for key, value in state.items() if not str(key).endswith("_extra_state")}


class WeightLoad:
    """Loads one model, which ends up on `device` if that is given.

    Every rank calls `record`, which changes nothing yet, and then `commit` and `finish` around the transfer. With
    `notes_initial`, the checksums of what the initial weights give are noted, for saves that leave those out.
    """

    def __init__(
        self,
        control: ControlGroup,
        publisher: Publisher,
        model: nn.Module,
        device: torch.device | None,
        notes_initial: bool = False,
    ) -> None:
        self._control, self._publisher, self.model = control, publisher, model
        self._moves, self._device = device is not None, device or _home_device(model)
        self._keys = ModelKeys(model, control)
        self._is_staged = len(self._keys.stages) > 1
        self._own: dict[str, Tensor] = {}
        self._named: dict[int, Weights] = {}
        self._recording: Recording | None = None
        self._lists: KeyLists = [], []
        self.namer = naming.Namer(self._keys, control)
        self.findings = mismatches.Findings()
        self.filled: list[Tensor] = []
        self._initial_namers: dict[str, naming.Namer] = {}  # by submodule
        self._notes_initial = notes_initial
        self._from_initial: set[int] = set()
        self._lacking: set[str] | None = None
        self._left_out: records.LeftOut = {}

    def initial_namer(self, submodule: str) -> naming.Namer:
        """Returns the namer for a source of initial weights. Every rank calls it before it opens one."""
        if submodule not in self._initial_namers:
            namer = naming.namer_of_submodule(self._keys, submodule, self._control) if submodule else self.namer
            self._initial_namers[submodule] = namer
        return self._initial_namers[submodule]

    def keep_own(self, state: Mapping[str, object], untouched: Collection[int]) -> Mapping[str, object]:
        """Sets aside the entries of this rank's dict that rank 0's cannot stand for, and returns it without them.

        Those are the ones made of the model's tensors, and edits of keys that rank 0's stage does not have.
        `untouched` has the ids of the values that are still as the file has them.
        """
        keys = self._keys

        @functools.cache
        def by_memory() -> dict[Hashable, Tensor]:
            return {memory_key(keys.tensors[n]): keys.tensors[n] for n, e in keys.own.items() if e.shape is not None}

        for key, value in state.items():
            if id(value) in untouched or not (isinstance(key, str) and isinstance(value, Tensor)):
                continue
            if (name := keys.plain(key)) not in keys.own or keys.own[name].shape is None or not is_dense_tensor(value):
                continue
            if isinstance(value, DeferredTensor):
                if uses_model(value.deferred.source) or name not in keys.stages[0]:
                    self._own[name] = value
            elif isinstance(value, DTensor) or memory_key(value) in by_memory() or name not in keys.stages[0]:
                live = LiveTensor(by_memory().get(memory_key(value), value))
                self._own[name] = DeferredTensor(live, self._publisher.scope)
        stages = self._control.distinct((list(keys.own), list(self._own)))[0]
        kept = {name for _, names in stages for name in names}
        if partly := [name for held, names in stages for name in kept.intersection(held).difference(names)]:
            raise CheckpointError(f"on_load_checkpoint kept the model's own {format_list(partly)} on some ranks only")
        if not self._own:
            return state
        rest = {key: None if keys.plain(key) in self._own else value for key, value in state.items()}
        return with_versions(rest, versions_of(state))

    def named(self, weights: Weights) -> Weights:
        """On rank 0: dequantizes a file's weights and gives them the model's names, once: it may run converters."""
        if id(weights) not in self._named:
            namer, prefix = self._initial_namers.get(weights.submodule, self.namer), as_prefix(weights.submodule)
            named = namer.named(file_weights.dequantized(weights, namer), self._publisher.same)
            if weights.left_out:
                bare = bare_namer(weights, namer.keys.all)
                named = replace(named, left_out={prefix + named.shift(bare(k)): v for k, v in weights.left_out.items()})
            self._named[id(weights)] = named.within(prefix) if prefix else named
        return self._named[id(weights)]

    def lacking(self, weights: Weights) -> set[str]:
        """On rank 0: finds the keys that a checkpoint leaves to the initial weights."""
        named = self.named(weights)
        return self.namer.lacking(named.state) | (self._keys.absent_from(named.state) & named.left_out.keys())

    def record(
        self, files: Sequence[Weights], lacking: set[str] | None, strict: bool, training: bool
    ) -> dict[str, str]:
        """Runs the model's load code on rank 0's `files`, of which later ones override earlier ones.

        All but the last supply only the names in `lacking`, if that is given. Raises if they do not fit.

        Returns:
            On rank 0, the model's name for each key of the last file that has one.
        """
        self._lacking = lacking
        # A model that renames or dequantizes by itself expects the file's own entries, as it gets them on one device.
        is_plain = len(files) == 1 and not (files[0].submodule or files[0].left_out)
        if self._control.from_root(lambda: is_plain and has_load_code(self.model) and self._changes(files[0])):
            problem = self._try(files, strict, is_trial=True)
            # A lenient load accepts keys that are missing under one name and unexpected under another.
            if problem is None and not (self.findings.missing and self.findings.unexpected):
                return {}
            self.undo()
        layers = [self.named(weights).only(lacking) for weights in files[:-1]] + list(map(self.named, files[-1:]))
        self.namer.before_load(layers)
        self._choose_kept(layers)
        if (problem := self._try(layers, strict, training=training)) is not None:
            raise CheckpointError(problem)
        naming.announce(layers)
        return layers[-1].names if layers else {}

    def _choose_kept(self, layers: Sequence[Weights]) -> None:
        """Finds the keys that no file need supply: outside the named submodules, or frozen and in the model already."""
        keys, left_out = self._keys, dict[str, records.Record]()
        for layer in layers:
            left_out |= layer.left_out
            absent = keys.absent_from(layer.state) if left_out else set()
            left_out = {name: record for name, record in left_out.items() if name in absent}
        self._left_out = self._control.from_root(lambda: left_out)
        if self._left_out and not self._initial_namers:
            self._require_same_base()
            self.namer.kept, self._left_out = set(self._left_out), {}
        elif self._initial_namers and self._lacking is None:
            prefixes = tuple(map(as_prefix, self._initial_namers))
            self.namer.kept = {name for name in keys.all if not name.startswith(prefixes)}

    def _require_same_base(self) -> None:
        if names := records.differing(self._control, self.model, self._left_out):
            raise records.other_base(names, has_initial=bool(self._initial_namers))

    def _changes(self, weights: Weights) -> bool:
        """Tells whether `named` would dequantize the weights, change a key, or find no names for them."""
        if file_weights.dequantized(weights, self.namer) is not weights:
            return True
        try:
            return list(self.named(weights).state) != list(weights.state)
        except CheckpointError:
            return True

    def _try(
        self, layers: Sequence[Weights], strict: bool, training: bool = False, is_trial: bool = False
    ) -> str | None:
        """Records one run of the load code, and says what does not fit. In a trial, any error of that code counts."""
        control, state = self._control, None
        if control.rank == 0:
            state = self._without_aliases(naming.merged(layers, self._keys))
            if training:
                naming.refuse_ties_across_stages(state, self._keys)
        state = self._publisher.publish(state, bulk_weights)
        state.update(self._own)
        state = self._keys.as_the_model_names_it(state)
        self._recording = recording = Recording(self.model, self._publisher.scope, self._device)
        self._lists, self.findings = ([], []), mismatches.Findings()
        with self._publisher.gathers.agreeing():
            try:
                recording.run(state, strict, functools.partial(self._review, recording, state))
            except Exception as error:
                self._note_keys()
                if not (isinstance(error, RuntimeError) and self.findings.read_error(error)):
                    if not is_trial:
                        raise
                    self.findings.errors.append(str(error))
            else:
                self._note_keys()
        self._note_dtypes(recording)
        self._agree(strict)
        files = {layer.label: layer.state for layer in layers}
        return control.from_root(lambda: mismatches.problem(self.findings, files))

    def _without_aliases(self, state: dict[str, object]) -> dict[str, object]:
        """Copies the model's own tensors, which `preprocess_fn` may return: the transfer would overwrite them."""
        in_memory = (item for item in state.items() if not isinstance(item[1], DeferredTensor))
        held = {key: value for key, value in in_memory if isinstance(value, Tensor) and is_dense_tensor(value)}
        if not held:
            return state
        if wrong := [key for key, value in held.items() if isinstance(value, DTensor) or value.is_meta]:
            raise CheckpointError(f"{wrong[0]} is a meta tensor or a DTensor, and has no whole value to load")
        tensors = named_tensors(self.model).values()
        memory = {memory_key(t)[0] for t in tensors if is_dense_tensor(t)}  # type: ignore[index]
        copies = {key: value.clone() for key, value in held.items() if memory_key(value)[0] in memory}  # type: ignore[index]
        return with_versions(state | copies, versions_of(state))

    def _review(self, recording: Recording, state: Collection[str], lists: KeyLists) -> None:
        """Takes out of torch's lists what is no fault: a tied name, and what the model itself says to ignore."""
        keys, namer = self._keys, self.namer
        missing, unexpected = self._lists = lists
        if missing:
            written = (keys.plain(key) for key, now in named_tensors(self.model).items() if recording.is_written(now))
            ties = {keys.own[name].tie for name in written if name in keys.own}
            tied = {name for name, entry in keys.own.items() if entry.tie in ties}
            missing[:] = [key for key in missing if keys.plain(key) not in tied and not namer.may_lack(keys.plain(key))]
        unexpected[:] = [key for key in unexpected if not namer.may_hold(keys.plain(key))]
        if self._is_staged:  # only all stages together can tell whether a key is unexpected
            self._lists = missing, [*unexpected, *filter(keys.is_elsewhere, state)]
            unexpected.clear()

    def _note_keys(self) -> None:
        self.findings.missing, self.findings.unexpected = (list(map(self._keys.plain, keys)) for keys in self._lists)

    def _note_dtypes(self, recording: Recording) -> None:
        """Notes the floating-point parameters that get 8-bit values as they are."""
        narrow = {}
        for _, _, before, after, _ in recording.changes:
            if isinstance(after, DeferredTensor) and after.dtype.itemsize > 1 and after.is_floating_point():
                dtype = operators.without_cast(after.deferred.source).dtype
                if dtype.itemsize == 1 and dtype != torch.bool and isinstance(before, nn.Parameter):
                    narrow[id(before)] = dtype
        for name, tensor in self._keys.tensors.items() if narrow else ():
            if (found := narrow.get(id(tensor))) is not None and found.is_floating_point:
                self.findings.upcast_fp8.append(name)
            elif found is not None:
                self.findings.quantized.append(f"{name} is {found}")

    def _agree(self, strict: bool) -> None:
        self.findings = found = mismatches.combined(self._control.distinct(self.findings)[0])
        found.refused |= strict and self._is_staged and bool(found.unexpected)

    def undo(self) -> None:
        """Before `commit`: takes back what the load code has done to the modules' attributes."""
        if self._recording is not None:
            self._recording.undo()

    def commit(self) -> list[ReadItem]:
        """Gives the model its new tensors, and returns what fills them."""
        assert self._recording is not None
        self._own = {}  # or they would count as kept by the load code, and be gathered
        seed, scope = self._control.from_root(torch.initial_seed), self._publisher.scope
        with self._publisher.gathers.agreeing():
            items = apply_recording(self._recording, self.model, scope, self._device, self._moves, seed)
        self.filled = [item.target for item in items]
        if self._notes_initial and self._initial_namers:
            self._from_initial = {id(item.target) for item in items if not uses_model(item.source)}
            if self._lacking is not None:
                self._from_initial &= {
                    id(p) for name, p in parameter_names(self.model).items() if name in self._lacking
                }
        return items

    def finish(self) -> None:
        """Runs the model's post-hooks on the loaded tensors, and warns of the keys that were skipped."""
        assert self._recording is not None
        note_overwritten(self.filled)
        meta.mark_filled(self.model)
        self.namer.after_load()
        self._recording.run_post_hooks()
        if self._left_out:
            self._require_same_base()
        if self._notes_initial and self._initial_namers:
            records.note_initial(self._control, self.model, self._from_initial)
        if self.findings.missing or self.findings.unexpected:  # a post-hook may have excused some
            self._note_keys()
            self._agree(strict=False)
        if self._control.rank == 0:
            mismatches.warn(self.findings, self._control.name)


def _home_device(model: nn.Module) -> torch.device:
    """Returns the device for those of the model's tensors that are on the meta device."""
    tensors = [tensor for tensor in named_parameters(model).values() if not nn.parameter.is_lazy(tensor)]
    if (real := next((t.device for t in tensors if t.is_cuda), None)) is not None:
        return real
    on_gpu = any(isinstance(t, DTensor) and t.device_mesh.device_type == "cuda" for t in tensors)
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
