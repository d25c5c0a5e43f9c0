"""Shows whole values to the hooks of a sharded layer, which were written for one device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._parallel.dims import from_all
from lightning_tp_ckpt._parallel.styles.layers import Columns, Rows
from lightning_tp_ckpt._parallel.styles.local_style import style_of

Hooks = list[tuple[str, int]]  # each as the name of its table, and its key there

TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_TABLES = [getattr(nn.modules.module, f"_global{table}") for table in TABLES]
_NOT_THE_USERS = ("torch.nn.utils.", "torch.distributed.", "lightning.pytorch.profilers.", "lightning_tp_ckpt.")


def hooks_of(module: nn.Module) -> Hooks:
    """Lists a module's hooks, but for those by which it is sharded, parametrised or profiled."""
    own = vars(module)
    return [
        (table, key)
        for table in TABLES
        if own[table]
        for key, hook in own[table].items()
        if not home_of(function_of(hook)).startswith(_NOT_THE_USERS)
    ]


def global_hooks() -> dict[int, object]:
    """Returns the functions that hook all modules at once, by their keys. torch's own measure this rank's work."""
    functions = {key: function_of(hook) for table in GLOBAL_TABLES for key, hook in table.items()}
    return {key: function for key, function in functions.items() if not home_of(function).startswith("torch.")}


def function_of(hook: Any) -> object:
    """Returns the function whose code a hook runs."""
    return getattr(hook := _unwrapped(hook), "func", hook)


def _unwrapped(hook: Any) -> Any:
    return hook.args[0] if home_of(getattr(hook, "func", None)) == __name__ else hook


def show_whole_values(layer: nn.Module, table: str, key: int, *, shows: bool) -> None:
    """Begins or ends to gather for one hook of a layer that has a style of ours. All ranks must do alike."""
    hooks = vars(layer)[table]
    if (wrapper := _wrapper_for(layer, table)) is not None and shows == (_unwrapped(hooks[key]) is hooks[key]):
        hooks[key] = functools.partial(wrapper, hooks[key]) if shows else _unwrapped(hooks[key])


def show_under_torch_styles(hooked: Mapping[str, tuple[nn.Module, Hooks]], mesh: DeviceMesh) -> None:
    """Wraps the hooks that some layers, listed by path, had before torch's styles. Every rank of the mesh calls it.

    A gather takes all ranks. So where their hooks differ, as after `wandb.watch` on rank 0, those see this rank's part.
    """
    own = {path: [table for table, _ in hooks] for path, (_, hooks) in hooked.items()}
    everyone = from_all(mesh, own)
    for path, (module, hooks) in hooked.items():
        if all(other.get(path) == own[path] for other in everyone):
            for key, hook in list(module._forward_hooks.items()):
                if ("_forward_hooks", key) in hooks and _unwrapped(hook) is hook:
                    module._forward_hooks[key] = functools.partial(_under_torch_style, hook)


def _wrapper_for(module: nn.Module, table: str) -> Callable[..., Any] | None:
    style = style_of(module)
    if isinstance(style, Columns):
        return {"_forward_pre_hooks": None, "_forward_hooks": _after_columns}.get(table, _behind_columns)
    if isinstance(style, Rows):
        return {"_forward_pre_hooks": _before_rows, "_forward_hooks": _after_rows}.get(table, _behind_rows)
    return None


def _first(convert: Callable[[Tensor], Tensor], values: Any) -> Any:
    """Converts the first of a hook's arguments or gradients."""
    values = values if isinstance(values, tuple) else (values,)
    return (convert(values[0]), *values[1:]) if values and isinstance(values[0], Tensor) else values


# A hook may edit a value in place, so the whole one is cut again even if the hook returns nothing.


def _after_columns(hook: Callable[..., Any], module: nn.Module, *values: Any) -> Any:
    style: Any = style_of(module)
    if not style.gives_shards or values[-1] is None:
        return hook(module, *values)
    result = hook(module, *values[:-1], whole := style.whole_outputs(values[-1]))
    return style.marked(style.own_outputs(whole if result is None else result))


def _behind_columns(hook: Callable[..., Any], module: nn.Module, *grads: Any) -> Any:
    """A backward hook gets the gradients of inputs and outputs, and a pre-hook only those of the outputs."""
    style: Any = style_of(module)
    if not style.gives_shards:
        return hook(module, *grads)
    result = hook(module, *grads[:-1], _first(style.whole_gradient, grads[-1]))
    return result if result is None or len(grads) > 1 else _first(style.own_gradient, result)


def _before_rows(hook: Callable[..., Any], module: nn.Module, args: Any, *kwargs: Any) -> Any:
    style: Any = style_of(module)
    if not style.takes_shards:
        return hook(module, args, *kwargs)
    result = hook(module, whole := _first(style.whole_inputs, args), *kwargs)
    if kwargs:
        whole, keywords = result or (whole, *kwargs)
        return _first(style.own_inputs, whole), keywords
    return _first(style.own_inputs, whole if result is None else result)


def _after_rows(hook: Callable[..., Any], module: nn.Module, args: Any, *rest: Any) -> Any:
    style: Any = style_of(module)
    return hook(module, _first(style.whole_inputs, args) if style.takes_shards else args, *rest)


def _behind_rows(hook: Callable[..., Any], module: nn.Module, *grads: Any) -> Any:
    style: Any = style_of(module)
    if not style.takes_shards or len(grads) == 1:
        return hook(module, *grads)
    result = hook(module, _first(style.whole_inputs, grads[0]), grads[1])
    return result if result is None else _first(style.own_inputs, result)


def _under_torch_style(hook: Callable[..., Any], module: nn.Module, args: Any, *rest: Any) -> Any:
    """An older hook runs before that of torch's style, which takes a DTensor of any layout."""
    if not isinstance(output := rest[-1], DTensor):
        return hook(module, args, *rest)
    args = tuple(value.full_tensor() if isinstance(value, DTensor) else value for value in args)
    result = hook(module, args, *rest[:-1], whole := output.full_tensor().clone())
    return DTensor.from_local(whole if result is None else result, output.device_mesh, [Replicate()])
