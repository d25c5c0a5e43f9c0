"""Puts our code into torch's calls: by a module's hooks, and around a method that has none."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


def run_first(handle: RemovableHandle) -> RemovableHandle:
    """Has a hook that was just registered run before the older ones.

    torch's `prepend=True` leaves the table with two orders, between which the compiler of torch 2.11 gets lost.
    """
    table = handle.hooks_dict_ref()
    assert table is not None
    for number in [number for number in table if number != handle.id]:
        table[number] = table.pop(number)
    return handle


def home_of(function: object) -> str:
    """Names the Python module in which a function or a hook was written. That is empty for some of torch's own."""
    return getattr(function, "__module__", None) or ""


def wrap_method(owner: type, name: str, around: Callable[..., Any]) -> None:
    """Sends a method's calls to `around`, for good. That gets the method first, and then the call's arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    setattr(owner, name, wrapper)
