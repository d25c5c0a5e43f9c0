"""Runs a model's own `load_state_dict` without changing the model, and keeps what it would have done.

Meanwhile each parameter and buffer is replaced by a stand-in: a whole deferred tensor with its present values. So the
load code sees the model as it is on one device, and whatever it copies, edits or reads back only builds expressions.
Where it holds a tensor or a view of one elsewhere, as in a list or an optimizer, that leads to the stand-in.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.__future__ import get_swap_module_params_on_conversion, set_swap_module_params_on_conversion
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.earlier_state import EarlierState
from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.memory import describe_kind, is_parameter, is_stored_as_read
from lightning_tp_ckpt._base.names import modules_in, named_tensors, prefixed_modules
from lightning_tp_ckpt._checkpoint.load.held_views import Pair, views_among
from lightning_tp_ckpt._deferred.sources import LiveTensor
from lightning_tp_ckpt._deferred.subclasses import is_bare, is_cut, with_inner_shards
from lightning_tp_ckpt._deferred.tensor import DeferredScope, DeferredTensor, is_dense_tensor
from lightning_tp_ckpt._parallel.successors import redirecting, unredirected
from lightning_tp_ckpt._parallel.whole.entries import has_other_pre_hooks
from lightning_tp_ckpt._parallel.whole.fsdp_copies import record_of
from lightning_tp_ckpt._sharding.layout import local

_WIDE = 32  # children

KeyLists = tuple[list[str], list[str]]
"""torch's lists of the missing and the unexpected keys, which post-hooks edit in place."""
TensorTable = dict[str, Tensor | None]
"""A module's `_parameters` or `_buffers`."""


class Change(NamedTuple):
    """The load code left `after` in a place that held `before`. `after` may be the stand-in of `original`."""

    table: TensorTable
    name: str
    before: Tensor | None
    after: Tensor | None
    original: Tensor | None


def has_load_code(module: nn.Module) -> bool:
    """Tells whether the module does more than copy its tensors when it is loaded."""
    if module._load_state_dict_post_hooks or has_other_pre_hooks(module):
        return True
    kind, own = type(module), vars(module)
    methods = ("_load_from_state_dict", "load_state_dict", "set_extra_state")
    return any(getattr(kind, name) is not getattr(nn.Module, name) or name in own for name in methods)


class Recording:
    """One run of `load_state_dict`. Afterwards the tensors are back, and `undo` also restores modules' attributes."""

    def __init__(self, model: nn.Module, scope: DeferredScope, device: torch.device) -> None:
        """`device` is where tensors that are on the meta device will be."""
        self._model, self._scope, self._device = model, scope, device
        self._modules = modules_in(model)
        self.customised = any(map(has_load_code, self._modules))
        self._attributes = EarlierState(self._modules if self.customised else (), keep=None)
        self._before: dict[tuple[int, str], Tensor] = {}
        self._post_hooks: list[tuple[Callable[..., None], nn.Module, KeyLists]] = []
        self._by_original: dict[int, Tensor] = {}
        self._has_copies = False
        self.stand_ins: dict[int, tuple[Tensor, Tensor, LiveTensor | None]] = {}
        """By a stand-in's id: itself, its original, and the leaf through which expressions read the original."""
        self.changes: list[Change] = []

    def run(self, state: dict[str, object], strict: bool, review: Callable[[KeyLists], None]) -> None:
        """Calls `load_state_dict`. `review` may edit the missing and unexpected keys before torch judges them."""

        def last_hook(_: nn.Module, keys: KeyLists) -> None:
            if self._has_copies or self.customised:
                self._refuse_unfit(state)
            review(keys)
            if strict and any(keys):  # a post-hook may excuse them, and must say so before anything is loaded
                self.run_post_hooks(only_users=True)

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._standing_in())
            for name, stand_in in named_tensors(self._model).items() if self._has_copies else ():
                if name in state and not is_dense_tensor(stand_in):
                    state[name] = with_inner_shards(state[name], stand_in)
            for module in self._modules if self.customised else ():
                stack.enter_context(self._queueing_post_hooks(module))
            if self.customised:
                stack.enter_context(redirecting(self._held_elsewhere()))
            stack.enter_context(_in_linear_time(self._modules))
            stack.enter_context(self._model.register_load_state_dict_post_hook(last_hook))
            stack.callback(set_swap_module_params_on_conversion, get_swap_module_params_on_conversion())
            set_swap_module_params_on_conversion(False)  # the same values, by a plain copy
            self._model.load_state_dict(state, strict=strict)
            if self.customised:  # an override may go on after torch's method
                self._refuse_unfit(state)

    def _held_elsewhere(self) -> list[Pair]:
        pairs = [(own, shown) for shown, own, leaf in self.stand_ins.values() if leaf is not None]
        return [*pairs, *views_among(self._attributes.held.values(), pairs)]

    def _refuse_unfit(self, state: Mapping[str, object]) -> None:
        """Raises if FSDP2's weight is resized, or a tensor that is not dense would have to be cut or given memory."""
        for prefix, module in prefixed_modules(self._model):
            for table in _tables([module]):
                for name, now in table.items():
                    if now is None or nn.parameter.is_lazy(now):
                        continue
                    before, now = self._before.get((id(table), name), now), self._by_original.get(id(now), now)
                    if record_of(before) is not None and now.shape != unredirected(before).shape:
                        raise CheckpointError(
                            f"the model's load code resizes {prefix}{name}, which FSDP2 has sharded\n"
                            f"Build it with the shape {tuple(now.shape)}."
                        )
                    if is_dense_tensor(now):
                        continue
                    what = f"{prefix}{name} is a {describe_kind(now)}"
                    if now.is_meta:
                        raise CheckpointError(f"{what}, without memory\nCreate it on a real device before the load.")
                    is_loaded = prefix + name in state or id(now) not in self.stand_ins
                    if is_loaded and not isinstance(now, DTensor) and is_cut(unredirected(before)):
                        raise CheckpointError(
                            f"{what}, which cannot be cut into shards\n"
                            "Keep its layer unsharded, or load plain weights and convert them afterwards."
                        )

    def run_post_hooks(self, only_users: bool = False) -> None:
        """Runs the post-hooks that `run` has put off. `only_users` still holds back FSDP2's, which need the shards."""
        queued, self._post_hooks = self._post_hooks, []
        for hook, module, keys in queued:
            if only_users and home_of(hook).startswith("torch.distributed."):
                self._post_hooks.append((hook, module, keys))
            else:
                hook(module, keys)

    def undo(self) -> None:
        self._attributes.put_back()

    def keep(self) -> None:
        """Gives up `undo`, whose copies hold an RNN's weak references and would block the swap of its parameters."""
        self._attributes = EarlierState(())

    def _stand_in_for(self, tensor: Tensor) -> Tensor:
        if (stand_in := self._by_original.get(id(tensor))) is not None:
            return stand_in
        leaf = None
        if nn.parameter.is_lazy(tensor):
            stand_in = type(tensor)(tensor.requires_grad, tensor.data.device, tensor.data.dtype)  # type: ignore[call-arg, arg-type]
        elif not _is_streamed_into(tensor):
            stand_in, self._has_copies = local(tensor).detach().clone(), True
        else:
            leaf = LiveTensor(tensor)
            stand_in = DeferredTensor(leaf, self._scope, self._device if tensor.is_meta else tensor.device)
            if self.customised:
                vars(stand_in).update(vars(tensor) | vars(stand_in))
        if is_parameter(tensor):
            stand_in.requires_grad = tensor.requires_grad
            vars(stand_in)["_is_param"] = True  # how torch marks a subclass's instance as a Parameter
        self._by_original[id(tensor)] = stand_in
        self.stand_ins[id(stand_in)] = stand_in, tensor, leaf
        return stand_in

    def is_written(self, stand_in: Tensor | None) -> bool:
        return isinstance(stand_in, DeferredTensor) and (stand_in.deferred.edited or id(stand_in) not in self.stand_ins)

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        try:
            for table in _tables(self._modules):
                for name, tensor in table.items():
                    if tensor is not None:
                        self._before[id(table), name] = tensor
                        table[name] = self._stand_in_for(tensor)
            yield
        finally:
            added = self._model.modules() if self.customised else ()
            for table in _tables(dict.fromkeys([*self._modules, *added])):
                for name, after in table.items():
                    before, after = self._before.get((id(table), name)), self._by_original.get(id(after), after)
                    original = self.stand_ins[id(after)][1] if id(after) in self.stand_ins else None
                    if after is not before:
                        self.changes.append(Change(table, name, before, after, original))
                        table[name] = after if before is None else before

    @contextlib.contextmanager
    def _queueing_post_hooks(self, module: nn.Module) -> Iterator[None]:
        hooks = module._load_state_dict_post_hooks
        own = dict(hooks)
        for key, hook in own.items():
            hooks[key] = lambda *arguments, hook=hook: self._post_hooks.append((hook, *arguments))
        try:
            yield
        finally:
            hooks.update({key: hook for key, hook in own.items() if key in hooks})


def _is_streamed_into(tensor: Tensor) -> bool:
    """Tells whether a transfer may write the tensor's memory. Any other gets its values by its own `copy_`."""
    if tensor.is_meta or isinstance(tensor, DTensor):
        return is_dense_tensor(tensor)
    return is_bare(tensor) and is_stored_as_read(tensor)


def _tables(modules: Iterable[nn.Module]) -> Iterator[TensorTable]:
    for module in modules:
        yield from (module._parameters, module._buffers)  # type: ignore[misc]


@contextlib.contextmanager
def _in_linear_time(modules: list[nn.Module]) -> Iterator[None]:
    """Has a module with many children deal its keys out in one pass. torch would search them all for each child."""
    wide = {module for module in modules if len(module._modules) > _WIDE}
    dealt: dict[str, dict[str, object]] = {}

    def load(method: Callable[..., None], deals: bool, state: dict[str, object], prefix: str, *rest: object) -> None:
        state.update(dealt.pop(prefix, ()))
        method(state, prefix, *rest)
        for key in list(state) if deals else ():
            child, dot, _ = key[len(prefix) :].partition(".")
            if dot:
                dealt.setdefault(f"{prefix}{child}.", {})[key] = state.pop(key)

    name = "_load_from_state_dict"
    concerned = wide.union(child for module in wide for child in module.children())
    own = {module: vars(module).get(name) for module in concerned}
    for module in concerned:
        vars(module)[name] = functools.partial(load, module._load_from_state_dict, module in wide)
    try:
        yield
    finally:
        for module, method in own.items():
            vars(module).pop(name) if method is None else vars(module).update({name: method})
