"""Finding and replacing the tensors in a checkpoint, however deeply they are nested."""

import io
import pickle
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError

MAX_DEPTH = 100

Path = tuple[Hashable, ...]

_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType)
_Unpickler = pickle.Unpickler  # Lightning replaces the attribute while it loads a checkpoint.


def tensors_in(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Each tensor with the keys that lead to it, through containers and attributes. A container is entered once."""
    seen = set()
    stack = [(path, tree)]
    while stack:
        path, node = stack.pop()
        if isinstance(node, Tensor):
            yield path, node
        elif id(node) not in seen:
            seen.add(id(node))
            if len(path) > MAX_DEPTH:
                raise CheckpointError(f"its contents are nested more than {MAX_DEPTH} levels deep")
            children = [((*path, key), child) for key, child in _children(node) if not isinstance(child, _LEAVES)]
            stack.extend(reversed(children))


def _children(node: Any) -> Any:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return enumerate(node)
    return getattr(node, "__dict__", {}).items()


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def freeze(tree: Any, token_for: Callable[[Tensor], Any]) -> tuple[bytes, list[Any]]:
    """Pickles all but the tensors, and returns their tokens apart. A tensor whose token is `None` is pickled too."""
    buffer = io.BytesIO()
    freezer = _Freezer(buffer, token_for)
    freezer.dump(tree)
    return buffer.getvalue(), freezer.tokens


class _Freezer(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, token_for: Callable[[Tensor], Any]) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.tokens: list[Any] = []
        self._token_for = token_for
        self._numbers: dict[int, tuple[int | None, Tensor]] = {}  # keeps the tensor, so that its id stays its own

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, Tensor):
            return None
        if id(obj) not in self._numbers:
            token = self._token_for(obj)
            self._numbers[id(obj)] = (None if token is None else len(self.tokens), obj)
            if token is not None:
                self.tokens.append(token)
        return self._numbers[id(obj)][0]


def thaw(frame: bytes, values: list[Any]) -> Any:
    """Undoes `freeze`, with `values` in the places of the tokens."""
    return _Thawer(frame, values).load()


class _Thawer(_Unpickler):
    def __init__(self, frame: bytes, values: list[Any]) -> None:
        super().__init__(io.BytesIO(frame))
        self._values = values

    def persistent_load(self, number: int) -> Any:
        return self._values[number]


def map_tensors(tree: Any, replace: Callable[[Tensor], Any]) -> Any:
    """A deep copy in which each tensor is replaced."""
    return replace(tree) if isinstance(tree, Tensor) else thaw(*freeze(tree, replace))
