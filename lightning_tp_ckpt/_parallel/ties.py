"""Keeps tied weights tied through sharding, which replaces each module's parameter with a new one."""

from typing import Self, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.names import PlainNames, modules_in, prefixed_modules
from lightning_tp_ckpt._parallel.adapters import base_of
from lightning_tp_ckpt._parallel.choices import GATHERED_COLUMNS, SPLIT_ROWS, Choice
from lightning_tp_ckpt._parallel.styles.attachments import follow_replacements, inherit
from lightning_tp_ckpt._parallel.styles.by_name import apply_style, style_for
from lightning_tp_ckpt._parallel.styles.hooks import Hooks, hooks_of
from lightning_tp_ckpt._parallel.styles.torch_styles import allow_second_derivatives
from lightning_tp_ckpt._parallel.successors import NOTE, Forwarder, Note, Slot, note_on, note_replacement, successor
from lightning_tp_ckpt._parallel.whole.moves import gathered

# What lets a module that no plan names use its partner's shards, and still take and give whole tensors.
_FOLLOWING_STYLES = {
    (nn.Embedding, 0): "embedding_rowwise",
    (nn.Embedding, 1): "embedding_colwise",
    (nn.Linear, 0): GATHERED_COLUMNS,
    (nn.Linear, 1): SPLIT_ROWS,
}


class TieKeeper:
    """Surrounds code that shards a model, and notes on each parameter where it was. It may be nested.

    The notes tell which places were tied, also in modules that the code itself builds. Afterwards only replaced
    parameters have one, which leads an optimizer that holds them to their successors. No parameter is held, not even
    weakly: a replaced weight must be freed at once, and torch cannot give memory to a meta weight that is referred to.

    Attributes:
        model: Set it if the code makes another model of the first.
        mesh: The tensor-parallel mesh.
        older_hooks: The user's hooks that each module had when its first parameter was sharded.
    """

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self.model, self.mesh = model, mesh
        self.older_hooks: dict[nn.Module, Hooks] = {}
        self._notes: dict[Note, bool] = {}  # and whether this keeper has made them
        self._by_place: dict[Slot, Note] = {}  # it outlasts the parameter that sharding replaces
        self._names: dict[Note, str] = {}  # of those to which it has given a home

    def __enter__(self) -> Self:
        follow_replacements()
        allow_second_derivatives()
        slots = _by_name(self.model)
        _take_back(slots)
        for plain_name, (module, name) in slots.items():
            note = self._note_place(module, name)
            if note.home is None:
                note.home, self._names[note] = (module, name), plain_name
        self._hook = nn.modules.module.register_module_parameter_registration_hook(self._on_registration)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()
        places = _places(self.model)
        modules = {module for module, _ in places}
        moved = [note for note in self._names if note.home is not None and note.home[0] not in modules]
        by_name = _by_name(self.model) if moved else {}
        for note in moved:  # its whole module was replaced
            note.home = by_name.get(self._names[note], (nn.Module(), ""))
        for module, name in places:
            attributes = vars(module._parameters[name])
            if (kept := attributes.get(NOTE)) is not None:
                kept.home = None if kept in self._names else kept.home
                if self._notes.get(kept):
                    del attributes[NOTE]

    def _note_place(self, module: nn.Module, name: str) -> Note:
        parameter = module._parameters[name]
        if (note := note_on(parameter)) is None:
            note = vars(parameter)[NOTE] = Note(id(parameter))
            self._notes[note] = True
        self._notes.setdefault(note, False)
        if not isinstance(parameter, DTensor):
            note.places[module, name] = None
            self._by_place[module, name] = note
        return note

    def _on_registration(self, module: nn.Module, name: str, new: nn.Parameter) -> None:
        if (old := module._parameters.get(name)) is None or old is new:
            return
        if isinstance(new, DTensor) and not isinstance(old, DTensor):
            self._note_place(module, name)
            inherit(old, new)
            note_replacement(old, (module, name))
            if module not in self.older_hooks:
                self.older_hooks[module] = hooks_of(module)
            return
        note = note_on(old) or self._by_place.get((module, name))
        if note is not None and all(partner._parameters.get(key) is not new for partner, key in note.places):
            note.places.pop((module, name), None)  # untied on purpose

    def tie_again(self) -> None:
        """Ties what has been untied by sharding it. A partner that is still whole is sharded to match."""
        for module, name in _places(self.model):
            if note_on(module._parameters[name]) is not None:
                self._note_place(module, name)
        ties = [note.places for note in self._notes if len(note.places) > 1]
        paths = {module: path for path, module in self.model.named_modules()} if ties else {}
        for tie in ties * 2:  # a layer that follows its partner shards its bias too, which may be tied in turn
            places = [(m, name) for m, name in tie if m in paths and m._parameters.get(name) is not None]
            current: list[object] = [module._parameters[name] for module, name in places]
            if len(set(map(id, current))) > 1:
                if (sharded := next((p for p in current if isinstance(p, DTensor)), None)) is not None:
                    _tie(places, sharded, paths, self.mesh)
                else:  # something else has untied them, as it would on one device
                    tie.clear()


def _places(model: nn.Module) -> list[Slot]:
    return [(module, name) for module in modules_in(model) for name, p in module._parameters.items() if p is not None]


def _by_name(model: nn.Module) -> dict[str, Slot]:
    plain = PlainNames(model)
    return {
        plain(prefix + name): (module, name)
        for prefix, module in prefixed_modules(model)
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


def _take_back(slots: dict[str, Slot]) -> None:
    """Gives plain weights again to modules whose tied partners have been sharded without them, to be tied anew."""
    for key, (module, name) in slots.items():
        if type(old := module._parameters[name]) is Forwarder:
            note = vars(old)[NOTE]
            if note.home not in slots.values():
                raise tied_to_another([key])
            values = gathered(successor(old).detach(), "tying again").clone()
            whole = module._parameters[name] = nn.Parameter(values, old.requires_grad)
            vars(whole)[NOTE] = Note(id(whole), {note.home: None}, note.home)


def tied_to_another(names: list[str]) -> ValueError:
    return ValueError(
        f"{format_list(names)}: tied to a model that was set up earlier, and sharding would untie them. "
        "Put both models into one module, and set that up."
    )


def _tie(places: list[Slot], sharded: DTensor, paths: dict[nn.Module, str], mesh: DeviceMesh) -> None:
    keys = [f"{paths[module]}.{name}".lstrip(".") for module, name in places]
    names = " and ".join(keys)
    wrapped = tuple(f"{path}.".lstrip(".") for module, path in paths.items() if isinstance(module, FSDPModule))
    if any(key.startswith(wrapped) for key in keys):
        raise ValueError(
            f"{names} were tied, and are untied under fully_shard. Shard them with tp_plan or apply_tp_plan, "
            "which keep ties, and put them into the same fully_shard call."
        )
    current = [module._parameters[name] for module, name in places]
    for (module, name), key, parameter in zip(places, keys, current, strict=True):
        if not isinstance(parameter, DTensor):
            if any(child._parameters.get(name) is sharded for child in module.children()):
                continue  # a second name for its layer's parameter, as BERT's head has for the decoder's bias
            placement = sharded.placements[0]
            dim = placement.dim if type(placement) is Shard and name == "weight" else None
            styles = [style for (kind, d), style in _FOLLOWING_STYLES.items() if isinstance(module, kind) and d == dim]
            if not styles:
                raise ValueError(f"{names} are tied, and only some of them are sharded; add {key} to the plan")
            outermost = next(outer for outer in paths if base_of(outer) is module)  # with its adapters, if it has any
            apply_style(outermost, mesh, style_for(outermost, Choice(paths[outermost], styles[0]), mesh.size()))
        elif (parameter.placements, parameter.device_mesh) != (sharded.placements, sharded.device_mesh):
            raise ValueError(f"{names} are tied, so they must be sharded along the same dim")
    for module, name in places:
        module._parameters[name] = cast(nn.Parameter, sharded)
