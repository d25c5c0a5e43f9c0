"""Lets the user's load code read and write sharded tensors as if they were whole."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred import views
from lightning_tp_ckpt._deferred.sources import InMemoryTensor, LiveTensor, TensorSource, uses_model
from lightning_tp_ckpt._parallel.optimizer_state import shard_state
from lightning_tp_ckpt._parallel.successors import unredirected
from lightning_tp_ckpt._sharding.boxes import Shape
from lightning_tp_ckpt._sharding.dtensors import gather_whole
from lightning_tp_ckpt._sharding.layout import copy_share

_Request = tuple[tuple[int, ...], Shape]
"""The ranks that must all make a gather, and the tensor's shape."""


class LiveGathers:
    """Gathers the model's sharded tensors for code that reads their values in the middle of a load.

    The gather is a collective call, which a rank that has raised will never join. So each one follows a round in which
    the ranks say what they are about to gather. Pipeline stages run different code and gather different tensors; a rank
    that has come to the end of its code therefore goes on answering rounds until nobody asks any more.
    """

    def __init__(self, control: ControlGroup) -> None:
        self._control = control
        self._is_agreeing = False
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[None]:
        """Surrounds code that may gather. Every rank must enter it. Outside it, all ranks must gather alike."""
        was_agreeing, self._is_agreeing = self._is_agreeing, True
        try:
            yield
        finally:
            self._is_agreeing = was_agreeing
            if self._failure is not None:  # the body may have caught it, but the other ranks have left
                raise self._failure
        while self._round(None) is not None:
            pass

    def with_values(self, source: TensorSource) -> TensorSource:
        """Returns the expression with whole values in the places of the model's tensors."""
        gathered: dict[int, InMemoryTensor] = {}

        def whole(leaf: TensorSource) -> TensorSource:
            if isinstance(leaf, LiveTensor) and id(leaf) not in gathered:
                gathered[id(leaf)] = InMemoryTensor(self._gather(unredirected(leaf.tensor)))
            return gathered.get(id(leaf), leaf)

        return views.substituted(source, whole) if uses_model(source) else source

    def _gather(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            raise CheckpointError("the model's load code reads a tensor that is on the meta device, without values")
        if self._is_agreeing and len(ranks := _holders(tensor)) > 1:
            request = ranks, tuple(tensor.shape)
            while request not in (ready := self._round(request) or ()):
                if not ready:
                    raise CheckpointError(
                        f"the values of a sharded tensor of shape {request[1]} are read on some of its ranks only\n"
                        "Reading them gathers the tensor, so every rank that holds a part of it must do so."
                    )
        return gather_whole(tensor)

    def _round(self, request: _Request | None) -> set[_Request] | None:
        """Returns the requests that all their ranks have made, or `None` if there are no requests at all."""
        if self._failure is not None:
            raise self._failure
        try:
            return self._control.share(request, _complete)
        except Exception as error:
            self._failure = error
            raise


def _complete(requests: list[_Request | None]) -> set[_Request] | None:
    counts = Counter(request for request in requests if request is not None)
    return {(ranks, shape) for (ranks, shape), count in counts.items() if count == len(ranks)} if counts else None


def _holders(tensor: Tensor) -> tuple[int, ...]:
    """Returns the ranks among which the tensor is cut, this one included."""
    if not isinstance(tensor, DTensor) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return ()
    axes = zip(coordinate, tensor.placements, strict=True)
    part = tensor.device_mesh.mesh[tuple(at if placement.is_replicate() else slice(None) for at, placement in axes)]
    return tuple(part.flatten().tolist())


class ShardedCopies(TorchFunctionMode):
    """Lets `copy_` take a whole tensor into a bare DTensor. Of a deferred one each rank fetches only its own part."""

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and _is_whole_value(args[1], args[0]):
            copy_share(args[0], args[1])
            return args[0]
        return func(*args, **(kwargs or {}))


def accept_in_optimizer(optimizer: Optimizer) -> None:
    with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has no hooks
        optimizer.register_load_state_dict_post_hook(shard_state)


def _is_whole_value(value: object, target: Tensor) -> bool:
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_whole and type(target) is DTensor and value.shape == target.shape  # type: ignore[attr-defined]
