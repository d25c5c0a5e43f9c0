"""Parameter names without the parts that wrappers add."""

from torch import nn

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def unwrapped(key: str) -> str:
    """Drops what `torch.compile`, activation checkpointing and FSDP put into a key."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS) if "_mod" in key else key


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Each module once, in no promised order. Several times as fast as `model.modules()` on a deep model."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


class PlainNames:
    """Turns a model's keys into those of the same model without wrappers.

    `module` is also an ordinary attribute name, so it goes only where the model has a data-parallel wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        kinds = (nn.DataParallel, nn.parallel.DistributedDataParallel)
        # Most models have none, and a walk that builds no names finds that out sooner.
        named = model.named_modules() if any(isinstance(module, kinds) for module in all_modules(model)) else ()
        wrappers = [unwrapped(name) for name, module in named if isinstance(module, kinds)]
        self._outer = [f"{name}." if name else "" for name in reversed(wrappers)]

    def __call__(self, key: str) -> str:
        key = unwrapped(key)
        for outer in self._outer:
            if f"{key}.".startswith(f"{outer}module."):
                key = (outer + key[len(outer) + len("module.") :]).removesuffix(".")
        return key


def parameter_names(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter under each of its plain names."""
    plain = PlainNames(model)
    return {plain(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}


def as_prefix(prefix: str) -> str:
    if not isinstance(prefix, str):
        raise ValueError(f"prefix must be a string, not {prefix!r}")
    return f"{prefix.removesuffix('.')}." if prefix else ""
