"""Replaces an attribute of one of Lightning's objects for the length of a run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Routes one object's method through `wrapper(original, ...)` for a while."""
    with replaced(target, name, functools.partial(wrapper, getattr(target, name))):
        yield


@contextlib.contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(target).get(name, _ABSENT)
    vars(target)[name] = value
    try:
        yield
    finally:
        vars(target).pop(name) if before is _ABSENT else vars(target).update({name: before})
