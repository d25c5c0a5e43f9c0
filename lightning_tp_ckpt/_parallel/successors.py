"""Leads from a tensor that has been replaced to its successor, for code that took it from the model earlier.

Sharding replaces parameters for good: a plain one cannot become a DTensor in place, since Python lays the two classes
out differently. A load replaces the model's tensors by stand-ins, for a while.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.containers import mapped
from lightning_tp_ckpt._base.trees import slots_of
from lightning_tp_ckpt._parallel.whole.fsdp_copies import parameter_behind

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters

NOTE = "_tp_ckpt_tie_note"

_replaced: list[list[tuple[Callable[[], Tensor | None], Slot]]] = []  # one list for each open `forwarding`
_stand_ins: dict[int, Tensor] = {}  # by the id of a tensor that is redirected
_aliases: dict[int, Tensor] = {}  # likewise


@dataclass(eq=False)
class Note:
    """What a `TieKeeper` writes on a parameter, as its attribute `NOTE`."""

    owner: int  # the parameter's id, since its attributes may be copied to another
    places: dict[Slot, None] = field(default_factory=dict)  # all that have held it
    home: Slot | None = None  # where its successor is
    successor: Tensor | None = None  # what was there when the sharding ended


def note_on(parameter: Tensor | None) -> Note | None:
    note = vars(parameter).get(NOTE)
    return note if note is not None and note.owner == id(parameter) else None


def is_replaced(parameter: Tensor) -> bool:
    return (note := note_on(parameter)) is not None and note.home is not None


class _Passing:
    """Makes a tensor pass every use on to its successor."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return func(*mapped(args, successor), **mapped(kwargs or {}, successor))

    def __getattribute__(self, name: str) -> Any:
        if name in ("__dict__", "__torch_function__", "__torch_dispatch__", "__tensor_flatten__"):  # torch's protocols
            return object.__getattribute__(self, name)
        return getattr(successor(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(successor(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(successor(self), name)


class Forwarder(_Passing, nn.Parameter):
    """What a parameter turns into that sharding has replaced. It has no values."""


@torch.compiler.disable
def successor(tensor: Any) -> Tensor:
    """Returns the tensor that has taken this one's place, or else this one."""
    if type(tensor) is Forwarder:
        while (note := note_on(tensor)) is not None and note.successor is not None:  # FSDP2 may have come later
            tensor = note.successor
    return _stand_ins.get(id(tensor), tensor)


@contextlib.contextmanager
def redirecting(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Makes the first tensor of each pair pass every use on to the second, during the body."""
    kinds = []
    try:
        for tensor, stand_in in pairs:
            _aliases[id(tensor)], _stand_ins[id(tensor)] = tensor.detach(), stand_in
            kinds.append((tensor, type(tensor)))
            tensor.__class__ = _passing(type(tensor))
        yield
    finally:
        for tensor, kind in kinds:
            object.__setattr__(tensor, "__class__", kind)
            del _aliases[id(tensor)], _stand_ins[id(tensor)]


def unredirected(tensor: Tensor) -> Tensor:
    """Returns a tensor with this one's own memory, even while it is redirected."""
    return _aliases.get(id(tensor), tensor)


@functools.cache
def _passing(kind: type) -> Any:
    """Returns a class with the layout of `kind`. It is no subclass, so that code does not take it for a DTensor."""
    return type(kind.__name__, (_Passing, Tensor), {"__slots__": slots_of(kind)})


@contextlib.contextmanager
def forwarding() -> Iterator[None]:
    """Surrounds sharding. At the end of the outermost, each replaced parameter that is still held is a `Forwarder`."""
    _replaced.append([])
    try:
        yield
    finally:
        replaced = _replaced.pop()
    replaced = [(weakref.ref(old), slot) for reference, slot in replaced if (old := reference()) is not None]
    for reference, slot in replaced:
        if (old := reference()) is not None and type(old) is not Forwarder:
            note = note_on(old) or Note(id(old))
            module, name = note.home or slot
            new = module._parameters.get(name)
            if isinstance(new, DTensor) and new is not old and new.shape == old.shape:
                note.home, note.successor, vars(old)[NOTE] = (module, name), parameter_behind(new), note
                if issubclass(type(old), nn.Parameter):  # else only an optimizer can follow it
                    _make_forwarder(old, note, f"{type(module).__name__}.{name}")


def _make_forwarder(old: Tensor, note: Note, name: str) -> None:
    old.grad, old.data = None, old.new_empty(0)
    old._backward_hooks = None  # the table has gone to its successor
    refuse_gradients(old, f"a view of {name} was taken before the model was sharded. Take it where it is used.")
    old.__dict__, old.__class__ = {NOTE: note}, Forwarder


def note_replacement(old: Tensor, slot: Slot) -> None:
    """Tells `forwarding` that a sharded parameter is taking the place of `old`."""
    if _replaced:  # a real weight must be freed at once, and torch cannot fill a meta one that is weakly referred to
        _replaced[0].append(((lambda: old) if old.is_meta else weakref.ref(old), slot))


def refuse_gradients(tensor: Tensor, text: str) -> None:
    """Makes it a `ValueError` to train a tensor, which may still be read."""

    def refuse(_: Tensor) -> None:
        raise ValueError(text)

    if tensor.requires_grad:
        tensor.register_hook(refuse)
