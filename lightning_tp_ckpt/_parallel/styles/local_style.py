"""The base of the styles, which run a module's own `forward` on this rank's plain tensors."""

import inspect
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor, nn
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _allowing_side_effects
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_tp_ckpt._base.names import named_parameters
from lightning_tp_ckpt._parallel.sequence.linear import scatter_sum
from lightning_tp_ckpt._parallel.sequence.shard import TokenShard, whole
from lightning_tp_ckpt._parallel.styles import collectives, sharing
from lightning_tp_ckpt._parallel.whole.moves import data_axes, gathered
from lightning_tp_ckpt._sharding.layout import chunk, fused_mesh, fused_placement, wrap

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_STYLE = "_tp_ckpt_style"


class Split(NamedTuple):
    """The dim along which a parameter is cut, `None` for a replica, and the proportions of its fused parts."""

    dim: int | None
    ratio: tuple[int, ...] = ()

    def check(self, path: str, tensor: Tensor, degree: int) -> None:
        if self.dim is not None and self.ratio and (size := tensor.shape[self.dim]) % (sum(self.ratio) * degree):
            parts = f"{len(self.ratio)} parts {self.ratio}"
            raise ValueError(f"{path} has {size} features, which cannot be {parts} each cut in {degree}")

    def placement(self, degree: int) -> Placement:
        """Makes a new one each time. Code that reads a kept placement is compiled again for each block."""
        if self.dim is None:
            return Replicate()
        dim, *ratio = (operator.index(number) for number in (self.dim, *self.ratio))  # compiled, they may be symbols
        return fused_placement(dim, tuple(ratio)) if ratio and degree > 1 else Shard(dim)


class Marker(Protocol):
    """What a style tells about the tensors of which each rank has another part, so that dropout can treat them so."""

    def enter(self, layer: nn.Module) -> None: ...
    def start_again(self) -> None: ...
    def mark(self, tensor: Tensor) -> Tensor: ...
    def unmark(self, value: Any) -> Any: ...


def style_of(module: nn.Module) -> "LocalStyle | None":
    """Returns the module's style, unless it has none, or one of torch's."""
    return vars(module).get(_STYLE)


class LocalStyle(ParallelStyle):
    """Shards the parameters that `splits` names, and swaps in their local shards while `forward` runs.

    It takes the place of the module's `forward`, so all the module's hooks run outside it. Subclasses add collectives
    in `_before` and `_after`. One instance serves one module. That may be a wrapper around the layer for which the
    style was made: see `wrap_in`.

    Attributes:
        gathers: Makes the module take and give whole tensors, and so compute what one device does whatever surrounds
            it. It may be changed between calls.
        shares_input: Whether layers that take the same tensor make one collective call for it. A backward hook gives
            its layer another tensor, and only one rank may have that hook.
        is_exact: Whether the style knows all that `forward` does, and heeds `gathers` itself. If not, `gathers` runs
            `forward` on whole weights.
        extras: Each is called with the style and the module after `_before`, to swap in what a wrapper needs.
        company: The replicated parameters of the layers beside this one, each as its layer, its owner and its name.
        sequence_parallel: Whether `total` leaves each rank with only its own tokens.
        takes_tokens: Whether `_run` takes a `TokenShard`. If not, the module's arguments are gathered first.
        sums_output: Whether the module's output comes from `total`.
    """

    gathers = is_exact = sequence_parallel = takes_tokens = sums_output = False
    shares_input = True
    marker: Marker | None = None

    def __init__(self, splits: Mapping[str, Split]) -> None:
        self.splits = dict(splits)
        self.extras: list[Callable[[Any, Any], None]] = []
        self.company: list[tuple[nn.Module, nn.Module, str]] = []
        self.layer_path = ""
        self._swapped: list[tuple[object, str, object]] = []

    @property
    def group(self) -> collectives.Group:
        return collectives.GROUPS[self._group_name]

    @property
    def gives_shards(self) -> bool:
        """Whether the module's output is this rank's part of an activation."""
        return False

    def wrap_in(self, wrapper: nn.Module, layer: nn.Module) -> None:
        """Makes the style of `layer` serve `wrapper`, whose whole `forward` then runs inside the collectives."""
        self.layer_path = next(path for path, inner in wrapper.named_modules() if inner is layer)
        self.splits = {f"{self.layer_path}.{name}": split for name, split in self.splits.items()}

    def layer(self, module: nn.Module) -> nn.Module:
        return module.get_submodule(self.layer_path) if self.layer_path else module

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if style_of(module) is not None:
            raise ValueError(f"a {type(module).__name__} has a style already; shard it in one place only")
        self.mesh, self._group_name = device_mesh, collectives.group_of(device_mesh)[0]
        for path, split in self.splits.items():
            self._distribute(*owner_of(module, path), split)
        self._own_forward = vars(module).get("forward")
        self._input_name = next(iter(inspect.signature(module.forward).parameters), "")
        vars(module).update({"forward": types.MethodType(_styled(type(module)), module), _STYLE: self})
        return module

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not args and self._input_name in kwargs:
            args = (kwargs.pop(self._input_name),)
        if args and isinstance(args[0], DTensor) and hasattr(args[0], "whole_name"):  # such as another's parameter
            args = (gathered(args[0]), *args[1:])
        if torch.compiler.is_compiling() or self.marker is None:
            return self._call(module, args, kwargs)
        self.marker.enter(module)
        output = self._call(module, tuple(map(self.marker.unmark, args)), kwargs)
        return self.marker.mark(output) if self.gives_shards and isinstance(output, Tensor) else output

    def _call(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        is_whole = self.gathers and not self.is_exact
        if not self.shares_input:
            args = tuple(value.view_as(value) if isinstance(value, Tensor) else value for value in args)
        if self.sequence_parallel and (is_whole or not self.takes_tokens):
            args, kwargs = tuple(map(_all_tokens, args)), {name: _all_tokens(value) for name, value in kwargs.items()}
        return self.undoing_swaps(self._run_whole if is_whole else self._run, module, args, kwargs)

    def undoing_swaps(self, function: Callable[..., Any], *args: Any) -> Any:
        if torch.compiler.is_compiling():  # inside a checkpoint it refuses side effects, even those that are undone
            return _allowing_side_effects(self._undoing_swaps, function, args)
        return self._undoing_swaps(function, args)

    def _undoing_swaps(self, function: Callable[..., Any], args: Arguments) -> Any:
        try:
            return function(*args)
        finally:
            self._restore()

    def _run(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        for path in self.splits:
            self.swap(*owner_of(module, path), self.local(module, path))
        args, kwargs = self._before(module, args, kwargs)
        for extra in self.extras:
            extra(self, module)
        return self._after(module, args, self._forward(module, args, kwargs))

    def _run_whole(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        for path, (dim, ratio) in self.splits.items():
            owner, name = owner_of(module, path)
            if self._is_as_cut(parameter := owner._parameters.get(name), path):
                own = parameter.to_local()
                self.swap(owner, name, own if dim is None else self.gather(own, parameter.shape[dim], dim, ratio))
        return self._forward(module, args, kwargs)

    def _forward(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        if self._own_forward is None:
            return type(module).forward(module, *args, **kwargs)
        return self._own_forward(*args, **kwargs)

    def _before(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        return args, kwargs

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        return output

    def local(self, module: nn.Module, path: str) -> Tensor:
        """Returns this rank's part of a parameter that `splits` names."""
        owner, name = owner_of(module, path)
        if (parameter := owner._parameters.get(name)) is None:
            raise ValueError(
                f"{type(module).__name__}.{path} was parametrised or pruned after it was sharded. Do that before, or "
                "leave the module out of the plan."
            )
        return parameter.to_local() if self._is_as_cut(parameter, path) else self._part_of(parameter, self.splits[path])

    def _is_as_cut(self, tensor: object, path: str) -> TypeGuard[DTensor]:
        """Whether its local tensor is this rank's part. One that the user has put there may be laid out in any way."""
        if path not in self.splits or not is_tensor_parallel(tensor):
            return False
        return tensor.placements == (self.splits[path].placement(tensor.device_mesh.size()),)

    def _part_of(self, tensor: Tensor, split: Split) -> Tensor:
        return gathered(tensor) if split.dim is None else self.cut(gathered(tensor), split.dim, split.ratio)

    def swap(self, owner: object, name: str, value: object) -> None:
        """Replaces a parameter, a buffer or another attribute until this call of `forward` ends."""
        table = _table_of(owner, name)
        # Not the table is noted but its owner: at a graph break, `torch.compile` may note a copy of a dict.
        self._swapped.append((owner, name, table.get(name, ...)))
        table[name] = value

    def _restore(self) -> None:
        while self._swapped:
            owner, name, value = self._swapped.pop()
            table = _table_of(owner, name)
            if value is ...:  # it hid a method, or was new
                del table[name]
            else:
                table[name] = value

    def _distribute(self, module: nn.Module, name: str, split: Split) -> None:
        whole, degree, (dim, ratio) = getattr(module, name), self.mesh.size(), split
        placement: Placement = Replicate() if dim is None else Shard(dim)
        data = whole.detach()
        if ratio and dim is not None:
            sizes = [data.shape[dim] // sum(ratio) * share for share in ratio]
            cuts = [part.chunk(degree, dim) for part in data.split(sizes, dim)]
            data = torch.cat([cut[rank] for rank in range(degree) for cut in cuts], dim)
        sharded = distribute_tensor(data, self.mesh, [placement])
        if ratio and dim is not None and degree > 1:
            sharded = wrap(sharded.to_local(), fused_mesh(self.mesh, ratio), [split.placement(degree)], whole.shape)
        module.register_parameter(name, nn.Parameter(sharded, whole.requires_grad))

    def own_span(self, size: int) -> tuple[int, int]:
        """Returns the start and length of this rank's share of `size` rows."""
        return chunk(size, self.group[1], self.group[2])

    def fan_out(self, tensor: Tensor) -> Tensor:
        """Passes on a replicated tensor that each rank uses for its own part, and sums its gradient over the ranks."""
        if is_tensor_parallel(tensor):
            return tensor.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        if isinstance(tensor, TokenShard):
            return whole(tensor, True)
        return collectives.fan_out(gathered(tensor), self.group)

    def _fan_out_parameters(self, module: nn.Module, inputs: Tensor | None = None, *, follows: bool = False) -> Any:
        """Fans out every parameter under `module` that this style has not sharded, and returns `inputs` fanned out.

        With `follows`, the module computes from the output of the layer that last called this with `inputs`.
        """
        trained = {}
        for path, parameter in named_parameters(module).items():
            if path not in self.splits and isinstance(parameter, DTensor):
                self.swap(*owner_of(module, path), self.fan_out(parameter))
            elif path not in self.splits and parameter.requires_grad:
                trained[path] = parameter
        results: list[Tensor] = list(trained.values())
        if inputs is not None:
            inputs, *results = self.fan_out_input(inputs, results)
        elif results:
            results = sharing.fan_out_parameters(self.group, results, follows)
        for path, tensor in zip(trained, results, strict=True):
            self.swap(*owner_of(module, path), tensor)
        return inputs

    def fan_out_input(self, inputs: Tensor, parameters: list[Tensor], *, casts: bool = False) -> list[Tensor]:
        if isinstance(inputs, DTensor):
            return [self.fan_out(inputs), *sharing.fan_out_parameters(self.group, parameters, False)]
        # A layer that FSDP2 wraps by itself must have its gradients by the time that its own backward pass ends.
        others = [owner._parameters.get(name) for by, owner, name in self.company if not isinstance(by, FSDPModule)]
        company: list[Tensor] = [p for p in others if p is not None and p.requires_grad and not isinstance(p, DTensor)]
        return sharing.fan_out_input(self.group, inputs, parameters, company, casts)

    def marked(self, tensor: Tensor) -> Tensor:
        """Marks a tensor of which each rank has another part, for `forward` to take."""
        return tensor if torch.compiler.is_compiling() or self.marker is None else self.marker.mark(tensor)

    def unmarked(self, tensor: Tensor) -> Tensor:
        return tensor if torch.compiler.is_compiling() or self.marker is None else self.marker.unmark(tensor)

    def count_once(self, module: nn.Module, name: str) -> None:
        """Lets only the first rank add a bias that is added before the ranks' results are summed."""
        self.swap(module, name, getattr(module, name) * (self.group[2] == 0))

    def sum(self, tensor: Tensor) -> Tensor:
        return collectives.all_reduce(tensor, self.group)

    def total(self, module: nn.Module, term: Tensor) -> Tensor:
        """Returns the module's output, which is the sum of the ranks' terms. `generate` and evaluation get it whole."""
        if self.sequence_parallel and not self.gathers and (module.training or torch.is_grad_enabled()):
            return scatter_sum(term, self.group)
        return self.sum(term)

    def gather(
        self, tensor: Tensor, size: int, dim: int = -1, ratio: tuple[int, ...] = (), *, fan_out: bool = False
    ) -> Tensor:
        return collectives.all_gather(tensor, self.group, size, dim, ratio, fan_out)

    def cut(self, tensor: Tensor, dim: int = -1, ratio: tuple[int, ...] = ()) -> Tensor:
        return collectives.cut(tensor, self.group, dim, ratio)


def is_tensor_parallel(tensor: object) -> TypeGuard[DTensor]:
    """Tells a DTensor that only the plan has cut from one that FSDP2 has cut too.

    A layer has one of those when it is called from outside its block, and must gather it.
    """
    return isinstance(tensor, DTensor) and (torch.compiler.is_compiling() or not data_axes(tensor.device_mesh))


def _styled(kind: type[nn.Module]) -> Callable[..., Any]:
    """Returns the `forward` of a styled module. `torch.compile` shares code between like blocks only for a method."""

    def styled_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(module, _STYLE)(module, *args, **kwargs)

    vars(styled_forward)["__signature__"] = inspect.signature(kind.forward)
    return styled_forward


def _table_of(owner: object, name: str) -> dict[str, Any]:
    tables: tuple[dict[str, Any], ...] = (owner._parameters, owner._buffers) if isinstance(owner, nn.Module) else ()
    return next((table for table in tables if name in table), vars(owner))


def _all_tokens(value: Any) -> Any:
    return whole(value) if isinstance(value, TokenShard) else value


def owner_of(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return module.get_submodule(parent) if parent else module, name
