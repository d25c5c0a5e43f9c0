"""Gives dropout a mask of its own on each shard of an activation that is a plain tensor.

Between a colwise and a rowwise layer nothing tells a shard from a copy. So in training, the sharded output of a
parallel layer becomes a `_Shard`, and so does all that is computed from it, up to the next parallel layer or collective
call. The mark travels with the data, so activation checkpointing finds it again wherever it recomputes.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._base.generators import set_torch_state, torch_state
from lightning_tp_ckpt._base.hooks import home_of, run_first
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._parallel.dims import Peers
from lightning_tp_ckpt._parallel.plans.changes.work import uncounted
from lightning_tp_ckpt._parallel.styles.layers import LayerStyle, OwnTokens, is_linear, is_transposed
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, style_of
from lightning_tp_ckpt._sharding.draws import own_stream
from lightning_tp_ckpt._sharding.layout import axis_names

_Test = Callable[..., object]


def _drops(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> object:
    return p and training and train


def _attention_drops(*args: object, dropout_p: float = 0.0, **_: object) -> object:
    return args[4] if len(args) > 4 else dropout_p


def _always(*args: object, generator: object = None, **_: object) -> bool:
    return generator is None


def _in_training(input: Tensor, *_: object, training: bool = False, **__: object) -> bool:
    return training


# The functions that draw a number for each element, and whether a call does. A dropped channel may lie across shards.
_DRAWS: dict[object, _Test] = {
    **dict.fromkeys((F.dropout, F.alpha_dropout, torch.dropout, torch.dropout_, torch.alpha_dropout), _drops),
    **dict.fromkeys((torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli), _always),
    **dict.fromkeys((torch.randint_like, torch.normal, torch.poisson, torch.binomial, F.gumbel_softmax), _always),
    **dict.fromkeys((Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.cauchy_), _always),
    **dict.fromkeys((Tensor.exponential_, Tensor.geometric_, Tensor.log_normal_), _always),
    F.rrelu: _in_training,
    F.scaled_dot_product_attention: _attention_drops,
}
_LIKE_FIRST = frozenset({Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as})
_PASSES = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})
_UNMARKED = ("new_", "__get__")  # factories, and fields such as `grad`
_VIEWS = frozenset(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real", "imag"))


class _Shard(Tensor):
    """A plain tensor of which each tensor-parallel rank has another part."""

    has_drawn = False  # in this process

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _PASSES:  # marks must spread in what it recomputes
            marked = _mark([leaf for leaf in tensors_of((args, kwargs)) if type(leaf) is _Shard], Tensor)
            try:
                return func(*args, **kwargs)
            finally:
                _mark(marked, _Shard)
        if not all(issubclass(_Shard, kind) for kind in types):  # another subclass has rules of its own
            return _mark(func(*mapped(args, _plain), **mapped(kwargs, _plain)), _Shard)
        with torch._C.DisableTorchFunctionSubclass():
            if func in _DRAWS and _DRAWS[func](*args, **kwargs):
                _Shard.has_drawn = True
                with own_stream([dist.get_rank()], tensors_of((args, kwargs))[0].device):
                    return _mark(func(*args, **kwargs), _Shard)
            result = func(*args, **kwargs)
        home = home_of(func)
        if "c10d" in home:  # a collective call, after which what it wrote is whole
            if "functional" not in home:
                _mark(args[0] if args else next(iter(kwargs.values())), Tensor)
        elif type(args[0]) is _Shard if func in _LIKE_FIRST else func in _VIEWS or not _is_unmarked(func):
            _mark(result, _Shard)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saves a plain tensor, since one that a hook has kept may end up in a checkpoint."""
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _plain(self).detach().clone()


def _is_unmarked(func: object) -> bool:
    return getattr(func, "__name__", "").startswith(_UNMARKED)


def _mark(value: Any, kind: type[Tensor]) -> Any:
    """Changes the class of a tensor, or of those in a sequence, in place."""
    for tensor in value if isinstance(value, tuple | list) else (value,):
        if type(tensor) in (Tensor, _Shard):
            tensor.__class__ = kind
    return value


def _plain(value: Any) -> Any:
    if type(value) is not _Shard:
        return value
    with contextlib.nullcontext() if torch.compiler.is_compiling() else uncounted():
        return value.as_subclass(Tensor)


@functools.cache
def _allow_in_compiled_code() -> None:
    """Lists `_Shard` for a check at a compiled graph's first call, which fails on any unknown subclass."""
    from torch._functorch._aot_autograd import runtime_wrappers  # slow to import, and only training needs it

    vars(runtime_wrappers)["HANDLED_TYPES"] = (*vars(runtime_wrappers).get("HANDLED_TYPES", ()), _Shard)


def mark_shards(model: nn.Module) -> None:
    """Gives a marker to each parallel layer of the model that has none yet."""
    for parent in (nn.ModuleList([model]), *modules_in(model)):
        rates = None
        for layer in parent._modules.values():
            if layer is not None and _needs_marker(layer):
                rates = _rates_in(parent) if rates is None else rates
                _Marker(rates).attach(layer)


def _needs_marker(layer: nn.Module) -> bool:
    if (style := style_of(layer)) is not None:
        return (
            style.marker is None
            and style.group[1] > 1
            and (isinstance(style, LayerStyle | OwnTokens) or bool(style.splits))
        )
    if not layer._forward_hooks or not any(isinstance(parameter, DTensor) for parameter in layer._parameters.values()):
        return False
    return not any(isinstance(getattr(hook, "__self__", None), _Marker) for hook in layer._forward_hooks.values())


def _rates_in(parent: nn.Module) -> list[tuple[weakref.ref[nn.Module], str]]:
    """Finds the attributes that may turn dropout on later, as a schedule does."""
    own = [(parent, name) for name, value in vars(parent).items() if "drop" in name and type(value) is float]
    inner = [(child, "p") for child in parent.children() if isinstance(child, nn.Dropout | nn.AlphaDropout)]
    return [(weakref.ref(module), name) for module, name in (*own, *inner)]


class _Marker:
    """Lets one parallel layer take plain tensors, and marks its output if that is a shard.

    Marks cost a few microseconds for each operator. So they stop after the layer's first call in training, unless a
    shard has drawn random numbers by then, or a dropout rate beside the layer is above zero. They start again when a
    setting of the layer's block changes.
    """

    def __init__(self, rates: Sequence[tuple[weakref.ref[nn.Module], str]] = ()) -> None:
        self._rates, self._is_first, self._is_on = rates, True, False
        self._whole: torch.Size | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Marker, ()

    def attach(self, layer: nn.Module) -> None:
        """One of our styles calls its marker. Under one of torch's, an output is a shard if its shape shows it."""
        if (style := style_of(layer)) is not None:
            style.marker = self
        else:
            run_first(layer.register_forward_pre_hook(self._before))
            run_first(layer.register_forward_hook(self._note_whole_shape))
            layer.register_forward_hook(self._mark_slice)

    def enter(self, layer: nn.Module) -> None:
        if torch._C._current_graph_task_id() < 0:  # else it is recomputed, and must run the same operators
            rates = (getattr(module(), name, 0) for module, name in self._rates)
            self._is_on = layer.training and (self._is_first or _Shard.has_drawn or any(rates))
            self._is_first &= not layer.training
        elif _Shard.has_drawn:  # an evaluation may have run since the forward pass
            self._is_on = layer.training

    def start_again(self) -> None:
        self._is_first = True

    def mark(self, tensor: Tensor) -> Tensor:
        if not self._is_on:
            return tensor
        _allow_in_compiled_code()
        if isinstance(tensor, AsyncCollectiveTensor):
            with uncounted():
                tensor = tensor.clone()
        if tensor.requires_grad:  # the backward of a custom function may compute it from marked tensors
            tensor.register_hook(_plain)
        return _mark(tensor, _Shard)

    unmark = staticmethod(_plain)

    def _before(self, layer: nn.Module, args: Arguments) -> Arguments | None:
        if torch.compiler.is_compiling():
            return None
        self.enter(layer)
        return tuple(map(_plain, args))

    def _note_whole_shape(self, layer: nn.Module, args: Arguments, output: object) -> None:
        if not torch.compiler.is_compiling():
            self._whole = output.shape if self._is_on and isinstance(output, DTensor) else None

    def _mark_slice(self, layer: nn.Module, args: Arguments, output: object) -> object:
        if torch.compiler.is_compiling() or self._whole is None or not isinstance(output, Tensor):
            return None
        return self.mark(output) if output.shape != self._whole else None


def realigning_uneven_shards(model: nn.Module, peers: Peers, device: torch.device) -> contextlib.ExitStack:
    """Makes the generators equal after each rowwise layer whose input is cut unevenly, until the result is closed.

    A draw that the marks miss takes more numbers from the shared generator on a larger shard.
    """

    def realign(module: nn.Module, args: object, output: object) -> None:
        if module.training:
            dist.broadcast(state := torch_state(device), group=peers.host, group_src=0)
            set_torch_state(state, device)

    hooks = contextlib.ExitStack()
    for module in modules_in(model) if peers.size > 1 else ():
        if is_linear(module) and isinstance(weight := module._parameters.get("weight"), DTensor):
            dim, cuts = 1 - is_transposed(module), zip(axis_names(weight.device_mesh), weight.placements, strict=False)
            if weight.shape[dim] % peers.size and (peers.axis, Shard(dim)) in cuts:
                hooks.enter_context(module.register_forward_hook(torch.compiler.disable(realign)))
    return hooks
