"""Writes to attributes of Lightning's objects, and raises if this Lightning no longer has them.

A patch is set on one instance that belongs to our Trainer, never on a class or a module, and is taken off when the run
ends, if not sooner. Only `dump_checkpoint` stays, since a model may be saved after the run. The docstring of the
function that sets a patch says why no public hook will do.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import lightning
from lightning.pytorch.utilities import model_helpers

Patch = contextlib.AbstractContextManager[None]

_ABSENT = object()


def missing(target: object, paths: str) -> list[str]:
    """Returns those of the dotted `paths`, separated by spaces, that `target` lacks. Runs no property that ends one."""
    absent = []
    for path in paths.split():
        *owners, name = path.split(".")
        try:
            inspect.getattr_static(functools.reduce(getattr, owners, target), name)
        except AttributeError:
            absent.append(f"{type(target).__name__}.{path}")
    return absent


def is_overridden(hook: str, owner: object) -> bool:
    """Lightning's own test fails on a hook that is set on the instance and is no function, as a `LambdaCallback`'s."""
    return callable(vars(owner).get(hook)) or model_helpers.is_overridden(hook, owner)


def assign(target: object, name: str, value: object) -> None:
    """Sets an attribute that exists. A plain assignment would create one that Lightning never reads."""
    if not hasattr(target, name):
        raise _unsupported(target, name)
    setattr(target, name, value)


def install(target: object, name: str, value: object) -> None:
    """Replaces a method or a plain attribute for good."""
    inherited = getattr(type(target), name, None)
    if not hasattr(target, name) or isinstance(inherited, property):  # a property would hide the instance's value
        raise _unsupported(target, name)
    if callable(value) and callable(inherited):
        value = _Method(value)
        own = vars(target).get(name)
        value.original = (getattr, (target, name)) if own is None else (functools.partial, (own,))
    vars(target)[name] = value


@contextlib.contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """Replaces a method or a plain attribute for a while."""
    before = vars(target).get(name, _ABSENT)
    install(target, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            del vars(target)[name]
        else:
            vars(target)[name] = before


def wrapped(target: object, name: str, wrapper: Callable[..., object]) -> Patch:
    """Routes one object's method through `wrapper(original, ...)` for a while."""
    return replaced(target, name, functools.partial(wrapper, getattr(target, name, None)))


class _Method(functools.partial[object]):
    """Stands in for a method. A copy or a pickle of its object gets the method back, and nothing of the run."""

    original: tuple[Callable[..., object], tuple[object, ...]]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.original


def _unsupported(target: object, name: str) -> RuntimeError:
    return RuntimeError(
        f"lightning_tp_ckpt needs {type(target).__name__}.{name}, which Lightning {lightning.__version__} does "
        "not have. Install a version of Lightning that this release supports."
    )
