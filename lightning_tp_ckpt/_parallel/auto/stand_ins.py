"""Copies a module so that its `forward` can run on the CPU, at once and with no effect, wherever its weights are."""

import contextlib
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.names import is_scripted, unwrapped
from lightning_tp_ckpt._parallel.adapters import SHARDING_ADAPTERS, copies_in

_LARGE = 2**20  # a tensor with more elements gets no values of its own
_CONFIG = re.compile(r"conf|cfg|args|params")


class Unknown:
    """Stands for an argument that cannot be guessed, such as a rotary table. Calls with it leave a tensor as it is."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, truth: bool = False) -> None:
        self._truth = truth

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Iterator["Unknown"]:
        return iter((self, self))

    def __index__(self) -> int:
        return 2

    def __bool__(self) -> bool:  # so that `if table.ndim != 3: raise` passes
        return self._truth

    def __eq__(self, other: object) -> Any:  # and `assert table.ndim == 3`
        return Unknown(True)

    def __ne__(self, other: object) -> Any:
        return Unknown()

    def _absorb(self, *args: object, **kwargs: object) -> "Unknown":
        return Unknown()

    def _combine(self, other: object) -> object:
        return other if isinstance(other, Tensor) else self

    __len__, __hash__ = __index__, __index__
    __call__ = __getitem__ = __setitem__ = __neg__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = _absorb
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _combine
    __floordiv__ = __rfloordiv__ = __mod__ = __pow__ = __matmul__ = __and__ = __or__ = _combine

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if isinstance(kwargs.get("attn_mask"), cls):
            return function(*args, **kwargs | {"attn_mask": None})
        if function.__name__ in ("view", "reshape") and isinstance(args[0], Tensor):
            with contextlib.suppress(RuntimeError):  # an unknown size is most often the batch's
                return function(*tree_map_only(cls, int, args))
        tensors = [tensor for tensor in tensors_of((args, kwargs)) if not isinstance(tensor, nn.Parameter)]
        is_recorded = torch.is_grad_enabled()
        result = next((t for t in tensors if (t.requires_grad if is_recorded else t.is_floating_point())), cls())
        if "split" in function.__name__:
            return result, *(cls() for _ in (args[1][1:] if isinstance(args[1], list | tuple) else ()))
        return result


class Overridden:
    """Shows a config with some settings changed. It follows the config in all others, and notes which were read."""

    def __init__(self, config: object, changes: Mapping[str, object], read: dict[str, object] | None = None) -> None:
        vars(self).update(changes, _overridden=(config, read))

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "_overridden":
            raise AttributeError(name)
        config, read = vars(self)["_overridden"]
        return getattr(config, name) if read is None else read.setdefault(name, getattr(config, name))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def originals(module: nn.Module) -> list[nn.Module]:
    """Returns what one of torch's wrappers holds, or the copies that a library's holds, or else the module itself."""
    wrapped = [child for name, child in module._modules.items() if child is not None and not unwrapped(name)]
    return [inner for child in wrapped or copies_in(module) for inner in originals(child)] or [module]


def members(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the module and all below it, looking through wrappers."""
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from members(originals(child)[0], join(path, name))


def modules_at(module: nn.Module, path: str) -> list[nn.Module]:
    """Returns the module at a path of `members`, and its copies."""
    found = [module]
    for name in filter(None, path.split(".")):
        found = [inner for outer in found for inner in originals(outer.get_submodule(name))]
    return found


def noise(name: str, *shape: int) -> Tensor:
    """Returns values between -1 and 1 that depend on the name alone."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 2 - 1


class StandIn:
    """A copy of a module in evaluation mode, without its hooks, whose tensors hold made-up values.

    A submodule that raises returns an `Unknown`, so that a fused kernel for another device does not end the call.

    Args:
        forwards: Replacements for the `forward` of submodules, by path.
        changes: New values for attributes, tensors and settings of configs, by path.

    Attributes:
        tensors: Those that collect gradients, by path.
        settings: The other attributes, by path.
        configs: The settings that the call has read from each config, by the config's path.
        failures: How many calls of submodules have raised.
    """

    def __init__(
        self, module: nn.Module, forwards: Mapping[str, Callable[..., object]], changes: Mapping[str, object]
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, object] = {}
        self.configs: dict[str, dict[str, object]] = {}
        self._forwards, self._changes, self.failures = forwards, changes, 0
        self.module = self._copy(module, "", is_idle=False)

    def _copy(self, module: nn.Module, path: str, is_idle: bool) -> nn.Module:
        module = nn.Module() if is_scripted(module) else module  # a copy would run, and change, the real one
        copy = object.__new__(type(module))
        nn.Module.__init__(copy)
        state, is_idle = vars(copy), is_idle or path in self._forwards
        for name, value in vars(module).items():
            if name not in state and name not in ("forward", "_compiled_call_impl"):
                state[name] = self._value(join(path, name), value, is_idle)
        for table in ("_parameters", "_buffers"):
            state[table] = {name: self._value(join(path, name), t, is_idle) for name, t in vars(module)[table].items()}
        for name, child in module._modules.items():
            copy._modules[name] = None if child is None else self._copy(originals(child)[0], join(path, name), is_idle)
        copy.training = False
        if path:
            state["forward"] = self._forwards.get(path) or functools.partial(self._forgiving, copy.forward)
        return copy

    def _value(self, path: str, value: object, is_idle: bool) -> object:
        if path in self._changes:
            return self._changes[path]
        if isinstance(value, Tensor):
            return self._tensor(path, value, is_idle)
        if _CONFIG.search(path.rpartition(".")[2]) and hasattr(value, "__dict__") and not isinstance(value, Mapping):
            changes = {k: v for adapter in SHARDING_ADAPTERS for k, v in adapter.portable_settings(value).items()}
            changes |= {key.rpartition(".")[2]: v for key, v in self._changes.items() if key.rpartition(".")[0] == path}
            return Overridden(value, changes, self.configs.setdefault(path, {}))
        self.settings[path] = value
        return value.copy() if type(value) in (list, dict, set) else value  # type: ignore[attr-defined]

    def _tensor(self, path: str, tensor: Tensor, is_idle: bool) -> Tensor:
        shape = tensor.shape
        if not tensor.is_floating_point():  # a mask must hide no whole row, and indices must not all be equal
            row = (torch.arange(math.prod(shape[-1:])) % 2).to(tensor.dtype).view(shape[-1:])
            return row.expand(shape) if tensor.numel() > _LARGE else row.expand(shape).contiguous()
        if is_idle or tensor.numel() > _LARGE:  # a product with a very large one is to fail, and not to take memory
            return torch.full((), 0.01, device="meta" if tensor.numel() > 16 * _LARGE else "cpu").expand(shape)
        values = noise(path, *shape) / 4 + 0.5
        if "running_" in path:  # batch_norm refuses statistics with a gradient
            return values
        self.tensors[path] = nn.Parameter(values / math.prod(shape[1:]) ** 0.5)
        return self.tensors[path]

    def _forgiving(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            return forward(*args, **kwargs)
        except Exception:
            self.failures += 1
            return Unknown()
