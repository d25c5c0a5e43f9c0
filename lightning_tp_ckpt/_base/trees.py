"""The package's one walk over nested objects, and copies of such a tree in which the tensors are replaced."""

import collections
import contextlib
import io
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import CheckpointError

T = TypeVar("T")

MAX_DEPTH = 100

Path = tuple[Hashable, ...]

_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType)
_SLOTS = weakref.WeakKeyDictionary[type, list[str]]()
_Unpickler = pickle.Unpickler  # Lightning replaces the attribute while it loads a checkpoint.


def children(node: object) -> Iterable[tuple[Hashable, object]]:
    """Lists a container's items, or an object's attributes."""
    if isinstance(node, (dict, Mapping)):
        return node.items()
    if isinstance(node, list | tuple | collections.deque):
        return enumerate(node)
    if type(node) is types.FunctionType:  # a pickle has only its name
        return ()
    return (attributes_of(node) if hasattr(type(node), "__slots__") else dict_of(node)).items()


def slots_of(kind: type) -> list[str]:
    """Names the attributes that a class's objects keep outside their `__dict__`, but for those of Python's layout."""
    if (names := _SLOTS.get(kind)) is None:
        slots = (n for base in kind.__mro__ for n, v in vars(base).items() if type(v) is types.MemberDescriptorType)
        names = _SLOTS[kind] = [name for name in slots if not name.endswith("offset__")]
    return names


def class_of(node: object) -> type:
    """Is `type`, but looks through a weak proxy unless its object is gone. `isinstance` raises on such a dead one."""
    if type(node) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return node.__class__
    return type(node)


def dict_of(node: object) -> dict[str, Any]:
    """Returns an object's `__dict__` if it has one, without asking its `__getattr__`, which may raise anything."""
    return vars(node) if class_of(node).__dictoffset__ or type(node) is threading.local else {}


def attributes_of(node: object) -> dict[str, Any]:
    """Returns an object's `__dict__` and its slots. The parts of a partial function or a bound method are slots."""
    found = dict_of(node)
    for name in slots_of(type(node)):
        with contextlib.suppress(AttributeError):  # it has no value
            found = found | {name: object.__getattribute__(node, name)}
    return found


def walk(
    root: object,
    kind: type[T],
    members: Callable[[Any], Iterable[tuple[Hashable, object]]] = children,
    *,
    path: Path = (),
    max_depth: int | None = None,
    depth_first: bool = False,
) -> Iterator[tuple[Path, T]]:
    """Yields each instance of `kind` below `root`, with the keys that lead to it.

    An object is yielded wherever it is met, but entered only once, so cycles end. A search for tensors enters none.

    Args:
        members: Lists what to look at inside an object.
        path: The keys that lead to `root`.
        max_depth: How many objects within objects to enter, below a member of `root` or below any `nn.Module`.
        depth_first: Go in the order of a pickle. Otherwise an object is entered by its shortest path.
    """
    seen, waiting = {id(root)}, collections.deque([(path, iter(list(members(root))), -1)])
    while waiting:
        path, rest, depth = waiting[0]
        for key, node in rest:
            if type(node) in weakref.ProxyTypes and class_of(node) is type(node):  # its object is gone
                continue
            if isinstance(node, kind):
                yield (*path, key), node
                if kind is Tensor:
                    continue
            if isinstance(node, _LEAVES) or id(node) in seen:
                continue
            inner_depth = 0 if isinstance(node, nn.Module) else depth + 1
            if max_depth is None and len(path) >= MAX_DEPTH:
                raise CheckpointError(f"its contents are nested more than {MAX_DEPTH} levels deep")
            if max_depth is None or inner_depth <= max_depth:
                seen.add(id(node))
                entry = (*path, key), iter(list(members(node))), inner_depth
                if depth_first:
                    waiting.appendleft(entry)
                    break
                waiting.append(entry)
        else:
            waiting.popleft()


def tensors_in(tree: object, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yields each tensor in `tree`, through containers and attributes, with the keys that lead to it."""
    return iter([(path, tree)]) if isinstance(tree, Tensor) else walk(tree, Tensor, path=path, depth_first=True)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def freeze(
    tree: object, token_for: Callable[[Tensor], T | None], reduce: Callable[[Tensor], Any] = lambda _: NotImplemented
) -> tuple[bytes, list[T]]:
    """Pickles all but the tensors, and returns their tokens apart. One whose token is `None` is pickled by `reduce`."""
    buffer = io.BytesIO()
    freezer = _Freezer(buffer, token_for, reduce)
    freezer.dump(tree)
    return buffer.getvalue(), freezer.tokens


def _token(number: int) -> None:
    """Stands in a frozen tree for the function that gives a token's value."""


class _Freezer(pickle.Pickler, Generic[T]):
    def __init__(
        self, buffer: io.BytesIO, token_for: Callable[[Tensor], T | None], reduce: Callable[[Tensor], Any]
    ) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.tokens: list[T] = []
        self._token_for, self._reduce = token_for, reduce

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, Tensor):
            return NotImplemented
        if (token := self._token_for(obj)) is None:
            return self._reduce(obj)
        self.tokens.append(token)
        return _token, (len(self.tokens) - 1,)


def thaw(frame: bytes, values: Sequence[object]) -> Any:
    """Undoes `freeze`, with `values` in the places of the tokens."""
    return _Thawer(frame, values).load()


class _Thawer(_Unpickler):
    def __init__(self, frame: bytes, values: Sequence[object]) -> None:
        super().__init__(io.BytesIO(frame))
        self._values = values

    def find_class(self, module: str, name: str) -> object:
        is_token = (module, name) == (__name__, _token.__name__)
        return self._values.__getitem__ if is_token else super().find_class(module, name)


def map_tensors(tree: object, replace: Callable[[Tensor], object]) -> Any:
    """Makes a deep copy in which each tensor is replaced."""
    return replace(tree) if isinstance(tree, Tensor) else thaw(*freeze(tree, replace))
