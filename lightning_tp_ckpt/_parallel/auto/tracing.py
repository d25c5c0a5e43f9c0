"""Calls a module's stand-in with guessed arguments, and records what reaches its linear layers.

The layers compute nothing: each returns noise that collects a gradient. So a gradient from one layer's input stops at
the layers before it, and shows exactly which of their outputs that input needs.
"""

import contextlib
import functools
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.generators import set_aside
from lightning_tp_ckpt._base.memory import CPU
from lightning_tp_ckpt._parallel.auto.stand_ins import StandIn, Unknown, members, noise

Layers = Mapping[str, tuple[int, int]]  # the numbers of inputs and outputs, by path
Shape = tuple[int, ...]

_BATCH, _LENGTH = 2, 16
_MOST_TOKENS, _MOST_ELEMENTS, _MOST_CALLS = 2048, 2**26, 20_000  # a call that goes beyond these has gone astray
_MASK = re.compile(r"mask|cache|past|bias")
_POSITIONS = re.compile(r"position_(emb|ids)|pos_emb|rope|rotary|freqs|cos|sin\b|seqlens")
_SEQUENCE = re.compile(
    r"(^|_)([xyqkv]|kv|query|key|value|context|memory|hidden|residual|state|feature|input)s?(_|\d|$)"
)
_WINDOW = re.compile(r"window|context|(block|chunk)_size")
_SIDE = re.compile(r"height|width|[hwHW]")
_SIDES = re.compile(r".*(size|shape|dimensions|resolution|hw)")


@dataclass(frozen=True)
class Guess:
    """The shape of a module's first argument, and how freely the others are given."""

    shape: Shape
    fills: int  # 0: those that are required. 1: position tables too. 2: masks too. 3: other sequences too

    def arguments(self, module: nn.Module) -> tuple[list[Tensor], dict[str, object]]:
        """Returns the first argument and any others that are sequences, and the rest by name."""
        sequences, named = [noise("input", *self.shape).requires_grad_()], dict[str, object]()
        side = math.isqrt(self.shape[-2])
        for name, parameter in list(inspect.signature(module.forward).parameters.items())[1:]:
            is_required, kind = parameter.default is parameter.empty, str(parameter.annotation)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                is_filled = self.fills >= 2 and parameter.kind is parameter.VAR_KEYWORD
                named |= {"position_ids": Unknown()} if is_filled else {}
                continue
            if not is_required and (parameter.default is not None or _MASK.search(name)):
                named |= {name: Unknown()} if self.fills >= 2 and name.endswith("mask") else {}
                continue
            if _POSITIONS.search(name):
                named |= {name: Unknown()} if is_required or self.fills else {}
            elif _SEQUENCE.search(name) and not _MASK.search(name) and self.fills >= (1 if is_required else 3):
                sequences.append(noise(name, *self.shape).requires_grad_())
                named[name] = sequences[-1]
            elif _SIDE.fullmatch(name) or (_SIDES.fullmatch(name) and is_required):
                named[name] = side if _SIDE.fullmatch(name) else (side, side)
            elif is_required:
                is_absent = ("mask" in name and self.fills < 2) or "bool" in kind or "None" in kind
                named[name] = None if is_absent and not (self.fills == 1 and "mask" not in name) else Unknown()
        return sequences, named


@dataclass
class Trace:
    """One call of a stand-in.

    Attributes:
        inputs: What each layer got, each time that it was called, in the order of their first calls.
        scores: The shape of the last attention scores, or of their queries, before each layer's first call.
    """

    guess: Guess
    stand_in: StandIn = field(init=False)
    arguments: list[Tensor] = field(default_factory=list)
    inputs: dict[str, list[Tensor]] = field(default_factory=dict)
    outputs: dict[str, list[Tensor]] = field(default_factory=dict)
    scores: dict[str, Shape | None] = field(default_factory=dict)
    results: list[Tensor] | None = None  # unless the call raised

    def sources(self, tensors: Iterable[Tensor]) -> list[str]:
        """Returns the layers whose outputs reach the tensors, through no other layer."""
        nodes = [tensor.grad_fn for tensor in tensors]
        seen, leaves = set(), set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                leaves.add(id(getattr(node, "variable", None)))
                nodes += [earlier for earlier, _ in node.next_functions]
        found = {"": self.arguments} | self.outputs
        return [path for path, outputs in found.items() if not leaves.isdisjoint(map(id, outputs))]

    def connected(self) -> list[str]:
        """Returns the layers whose outputs went somewhere."""
        return list(filter(None, self.sources(itertools.chain(self.results or (), *self.inputs.values()))))


class _Watch(TorchFunctionMode):
    """Notes the shape of attention's scores, and ends a call that takes too much time or memory."""

    last: Shape | None = None
    calls = 0

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.calls += 1
        if self.calls > _MOST_CALLS:
            raise MemoryError
        if getattr(function, "__name__", "") in ("softmax", "scaled_dot_product_attention"):
            first = args[0] if args else next(iter(kwargs.values()))
            self.last = tuple(first.shape) if isinstance(first, Tensor) and first.ndim > 2 else self.last
        if kwargs and kwargs.get("enable_gqa"):  # torch's kernel trusts the heads, and a size on trial may be wrong
            _, keys, values, *_ = tensors_of((args, kwargs))
            if not keys.numel() or keys.shape[:-1] != values.shape[:-1]:
                raise ValueError("the keys and values have unequal heads, or none")
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.numel() > _MOST_ELEMENTS:
            raise MemoryError
        return result


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Shields the stand-ins from the caller's modes, and the caller's random numbers from them."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            set_aside(CPU),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)


def trace(
    module: nn.Module,
    layers: Layers,
    guess: Guess,
    *,
    skipped: Sequence[str] = (),
    kept: Mapping[str, Tensor] | None = None,
    changes: Mapping[str, object] | None = None,
    width: int | None = None,
) -> Trace:
    """Calls the module's stand-in once.

    Args:
        skipped: Submodules that return their input.
        kept: The outputs that a layer returns, if not all.
        changes: See `StandIn`.
        width: How many of its features the first argument shows. It may then go to the layers only as it is.
    """
    found, scores = Trace(guess), _Watch()

    def layer(path: str, x: object, *_: object, **__: object) -> Tensor:
        if isinstance(x, Tensor):
            is_narrow = (guess.shape if x is first else x.shape)[-1] != layers[path][0]
            must_fit = not found.inputs or (width and kept and path in kept)  # another sequence may have any width
            if (is_narrow and must_fit) or x.shape[:-1].numel() > _MOST_TOKENS:
                raise ValueError(path)
        found.scores.setdefault(path, scores.last)
        found.inputs.setdefault(path, []).extend([x.clone()] if isinstance(x, Tensor) else [])
        outputs = found.outputs.setdefault(path, [])
        distances = (_BATCH, 2 * guess.shape[1] - 1, 0)  # an unknown input may be a table of relative positions
        shape = x.shape if isinstance(x, Tensor) else distances if guess.fills >= 2 else guess.shape
        outputs.append(noise(f"{path}{len(outputs)}", *shape[:-1], layers[path][1]).requires_grad_())
        return outputs[-1][..., kept[path]] if kept and path in kept else outputs[-1].clone()

    forwards: dict[str, Any] = {path: functools.partial(layer, path) for path in layers}
    found.stand_in = StandIn(module, forwards | dict.fromkeys(skipped, lambda x: x), changes or {})
    torch.default_generator.manual_seed(0)
    with contextlib.suppress(Exception):
        found.arguments, named = guess.arguments(found.stand_in.module)
        first = found.arguments[0][..., :width].clone()
        with scores:
            result = found.stand_in.module.forward(first, **named)
        found.results = tensors_of(result)
    return found


def good_traces(module: nn.Module, layers: Layers, wanted: Sequence[str]) -> Iterator[Trace]:
    """Yields a call for each shape with which all `wanted` layers are used, or else the call that came closest."""
    best: tuple[tuple[int, int, bool], Trace] | None = None
    perfect = len(wanted), len(wanted), True
    for shape in _shapes(module, [layers[path][0] for path in wanted]):
        good = []
        for fills in (1, 0, 2, 3):
            found = trace(module, layers, Guess(shape, fills))
            fed = sum(bool(found.inputs.get(path)) for path in wanted)
            score = len(set(wanted).intersection(found.connected())), fed, found.results is not None
            best = (score, found) if best is None or score > best[0] else best
            good += [found] if score == perfect else []
            if good and not good[-1].stand_in.failures:
                break
        yield from sorted(good, key=lambda found: found.stand_in.failures)[:1]
    if best is not None and best[0] != perfect:
        yield best[1]


def _shapes(module: nn.Module, widths: list[int]) -> Iterator[Shape]:
    # A window of an image tower has as many tokens as its table of relative positions has rows.
    tables = [t.numel() for _, m in members(module) for t in m.buffers(recurse=False) if t.dtype == torch.int64]
    lengths = dict.fromkeys([*(math.isqrt(n) for n in tables if math.isqrt(n) ** 2 == n and 1 < n < 2**19), _LENGTH])
    windows = [n for name, n in vars(module).items() if _WINDOW.search(name) and type(n) is int and 1 < n <= 512]
    for width in list(dict.fromkeys(widths))[:3]:
        yield from ((_BATCH, length, width) for length in lengths)
        yield from ((_LENGTH, width), (_BATCH, 4, 4, width), (_BATCH, width, 4, 4), (_BATCH, width, _LENGTH))
        yield from ((_BATCH, length, width) for length in (4 * _LENGTH, *windows))
