"""The error type, and the wording that messages share."""

from collections.abc import Iterable


class CheckpointError(RuntimeError):
    """A load or a save failed. Every rank raises it, with the same text."""


def explain(error: BaseException) -> str:
    """Our own messages stand alone; any other needs its type to make sense."""
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def format_list(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest
