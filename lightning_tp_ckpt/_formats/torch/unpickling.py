"""Unpickles a torch file's objects, so that its tensors come out deferred.

torch's restricted unpickler is written in Python, and with thousands of tensors it takes longer than the transfer. So
a *plain* pickle, of only tensors, numbers, strings and containers, goes to the unpickler in C. That one then gets only
the opcodes that build plain data, and can name nothing but `OrderedDict`, a dtype and a tensor. torch gets all others.
"""

import contextlib
import contextvars
import io
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, _weights_only_unpickler
from torch.overrides import TorchFunctionMode
from torch.serialization import StorageType

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._deferred.sources import map_arguments
from lightning_tp_ckpt._deferred.tensor import DeferredTensor
from lightning_tp_ckpt._formats.budget import Scan
from lightning_tp_ckpt._formats.torch.storages import FileTensors

_OPCODES = """
    PROTO MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 BINFLOAT EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST
    APPEND APPENDS EMPTY_DICT SETITEM SETITEMS BINGET LONG_BINGET BINPUT LONG_BINPUT REDUCE BUILD BINPERSID BINUNICODE
    GLOBAL STOP"""
_PLAIN_OPCODES = frozenset(_OPCODES.split())
_PLAIN_NAMES: dict[tuple[str, str], object] = {("collections", "OrderedDict"): OrderedDict}
_PLAIN_NAMES |= {("torch", n): dtype for dtype, n in torch.storage._dtype_to_storage_type_map().items() if n[0] != "Q"}
_TENSOR_OBJECT_BYTES = 1000
_INERT_PACKAGE = contextvars.ContextVar("inert_package", default="")


class Record:
    """Stands in for a class that a pickle names, so that unpickling runs none of its code."""

    def __init__(self, *args: object) -> None:
        self.args = args

    def __setstate__(self, state: object) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"state": state})


@contextlib.contextmanager
def inert_classes(package: str) -> Iterator[None]:
    """Makes a `Record` of whatever this thread's torch files take from a package, which need not be installed."""
    token = _INERT_PACKAGE.set(package)
    try:
        yield
    finally:
        _INERT_PACKAGE.reset(token)


def unpickle(data: bytes, tensors: FileTensors) -> Any:
    """Pays for the pickle from the reader's budget, and builds its objects."""
    found = tensors.reader.budget.admit(data)
    if is_plain_pickle(data, found):  # a pickle cannot branch, so it now does just what it did in the trial
        return _load_plain(data, tensors.from_reference, tuple)
    return _load_as_torch(data[: found.end] if tensors.reader.weights_only else data, tensors)


class NamingUnpickler(pickle.Unpickler):
    """The unpickler in C, for a pickle that can name only what `find(module, name)` returns."""

    def __init__(self, data: bytes, find: Callable[[str, str], object]) -> None:
        super().__init__(io.BytesIO(data))
        self.find_class = find  # type: ignore[method-assign]


def _load_plain(data: bytes, make_tensor: Callable[..., object], make_storage: Callable[[Any], object]) -> Any:
    names = _PLAIN_NAMES | {("torch._utils", "_rebuild_tensor_v2"): make_tensor}
    unpickler = NamingUnpickler(data, lambda module, name: names[module, name])
    unpickler.persistent_load = make_storage  # type: ignore[method-assign]
    return unpickler.load()


def is_plain_pickle(data: bytes, found: Scan) -> bool:
    """Runs a trial with sealed stand-ins, which fails if the pickle does anything to a tensor but store it."""
    if found.opcodes is None or not found.opcodes <= _PLAIN_OPCODES:
        return False
    try:
        _load_plain(data, trial := _Trial(), trial.storage)
    except Exception:
        return False
    return trial.unused_storages == 0


class _Sealed:
    """A value that a pickle can pass on, and cannot look into or change."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError


_STORAGE, _TENSOR = _Sealed(), _Sealed()


class _Trial(_Sealed):
    """Makes the storages and the tensors of a trial, and counts the storages that do not go into a tensor."""

    __slots__ = ("unused_storages",)

    def __init__(self) -> None:
        self.unused_storages = 0

    def storage(self, reference: Any) -> _Sealed:
        kind, dtype, _, device, _ = reference
        if type(kind) is not str or type(dtype) is not torch.dtype or type(device) is not str:
            raise pickle.UnpicklingError
        self.unused_storages += 1
        return _STORAGE

    def __call__(self, storage: Any, offset: Any, shape: Any, stride: Any, requires_grad: Any, hooks: Any) -> _Sealed:
        if storage is not _STORAGE or type(requires_grad) is not bool:
            raise pickle.UnpicklingError
        self.unused_storages -= 1
        return _TENSOR


def _load_as_torch(data: bytes, tensors: FileTensors) -> Any:
    """Runs the unpickler that `torch.load` would, with `map_location="cpu"`, since a subclass names its device."""

    class Unrestricted(pickle.Unpickler):  # defined here, since Lightning swaps the base to follow renamed modules
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and name.endswith("Storage") and name not in ("UntypedStorage", "TypedStorage"):
                return StorageType(name)
            return Record if f"{module}.{name}" in inert else super().find_class(module, name)

    inert: set[str] = set()
    if package := _INERT_PACKAGE.get():
        named = re.findall(rb"c(%b[\w.]*)\n(\w+)\n" % package.encode(), data)
        inert = {b".".join(parts).decode() for parts in named}
        inert |= {"builtins.getattr", "__builtin__.getattr"}  # Python 3.11.0 to 3.11.4 pickle an enum's member with it
    weights_only = tensors.reader.weights_only
    kind: Any = _weights_only_unpickler.Unpickler if weights_only else Unrestricted
    unpickler = kind(io.BytesIO(data), encoding="utf-8")
    unpickler.persistent_load = tensors.persistent_load
    settings: Any = torch.serialization._serialization_tls
    before, settings.map_location = settings.map_location, "cpu"
    try:
        allowed: list[Any] = [(Record, name) for name in inert]
        with warnings.catch_warnings(), _Deferring(tensors), torch.serialization.safe_globals(allowed):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return unpickler.load()
    except CheckpointError:
        raise
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = f"it refers to {found[1]}" if found else str(error).splitlines()[0]
            raise CheckpointError(
                f"its pickle is refused under weights_only=True ({what})\n"
                "Unpickling can run code. If you trust the file, pass weights_only=False, "
                "or allow the class with torch.serialization.add_safe_globals."
            ) from error
        if isinstance(error, ModuleNotFoundError):
            raise CheckpointError(f"its pickle needs the module {error.name}, which is not installed") from error
        raise CheckpointError(f"its pickle is damaged or cannot be rebuilt here ({explain(error)})") from error
    finally:
        settings.map_location = before
        unpickler.memo.clear()  # a cycle through it would keep the tensors alive


class _Deferring(TorchFunctionMode):
    """torch rebuilds a tensor as `torch.empty((0,), device=storage.device).set_(storage, ...)`. This defers it."""

    def __init__(self, tensors: FileTensors) -> None:
        self._tensors = tensors

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and args == ((0,),) and kwargs.get("device") == torch.device("meta"):
            return self._tensors.unset(kwargs["dtype"])
        if func in (torch.sparse_coo_tensor, torch.sparse_compressed_tensor):  # it must see what `locate` fills in
            args = map_arguments(args, DeferredTensor, DeferredTensor.real_view)
        elif func is Tensor.unbind and args[0].ndim:  # `set(tensor)` makes an object of each row
            self._tensors.reader.budget.spend("objects", _TENSOR_OBJECT_BYTES * len(args[0]))
        return func(*args, **kwargs)
