"""Gradients in buckets: each bucket's all-reduce, and when a backward pass starts it."""

import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tp_ckpt._base.memory import is_plain
from lightning_tp_ckpt._sharding.dtensors import place_gradient
from lightning_tp_ckpt._sharding.layout import local, wrap_like

_FLATS = weakref.WeakSet[torch.UntypedStorage]()  # the memory of earlier buckets, of which gradients are now parts


@dataclass
class GradientBucket:
    """Parameters whose gradients travel in one all-reduce."""

    group: dist.ProcessGroup
    parameters: list[Tensor] = field(default_factory=list)
    nbytes: int = 0
    end: int = 0  # the last parameter's place in the order in which gradients are expected


class _Place:
    """Where a gradient was.

    Attributes:
        buffer: The user's memory that it is a part of, if any, which is kept. Other memory may be freed.
    """

    def __init__(self, grad: Tensor) -> None:
        storage = grad.untyped_storage()
        self._storage, self._geometry = weakref.ref(storage), (grad.storage_offset(), grad.shape, grad.stride())
        self.buffer = storage if grad.nbytes < storage.nbytes() and storage not in _FLATS else None

    def refilled(self, values: Tensor) -> Tensor:
        """Moves the values there if someone still holds that memory, as an optimizer with a flat buffer does."""
        if (storage := self._storage()) is None or storage is values.untyped_storage():
            return values
        return values.new_empty(0).set_(storage, *self._geometry).copy_(values)


class Reduction:
    """Starts a bucket's all-reduce. It takes the gradients away, so that a late one cannot touch its memory."""

    def __init__(self, bucket: GradientBucket) -> None:
        self._parameters, shares = bucket.parameters, []
        self.sent: set[int] = set()  # the ids of the parameters that had a dense gradient here
        self._places: dict[int, _Place] = {}
        for parameter in bucket.parameters:
            if (grad := place_gradient(parameter)) is None or grad.is_sparse:
                shares.append(local(parameter).new_zeros(local(parameter).numel(), dtype=grad_dtype(parameter)))
            else:
                shares.append((own := local(grad)).reshape(-1))
                if is_plain(own):
                    self._places[id(parameter)] = _Place(own)
                self.sent.add(id(parameter))
                parameter.grad = None
        self._sizes = [share.numel() for share in shares]
        in_place = len(shares) == 1 and type(shares[0]) is Tensor and shares[0].is_contiguous()
        in_place = in_place and all(place.buffer is None for place in self._places.values())  # others may overlap it
        self._flat = (shares[0] if in_place else torch.cat(shares)).div_(bucket.group.size())
        if len(shares) > 1 and is_plain(self._flat):
            _FLATS.add(self._flat.untyped_storage())
        self._work = dist.all_reduce(self._flat, group=bucket.group, async_op=True) if self._flat.numel() else None

    def deliver(self, used: set[int]) -> None:
        """Gives each parameter its average, plus whatever has arrived since.

        One that had no gradient here gets it only if its id is in `used`: if no replica had one, it keeps none.
        """
        if self._work is not None:
            self._work.wait()  # on CUDA this orders the streams, and the host goes on
        for parameter, part in zip(self._parameters, self._flat.split(self._sizes), strict=True):
            if id(parameter) in self.sent or id(parameter) in used:
                own = local(parameter)
                grad = part.view(own.shape)
                if not own.is_contiguous():  # fused optimizers need the parameter's strides
                    grad = torch.empty_like(own, dtype=grad.dtype).copy_(grad)
                if (late := place_gradient(parameter)) is not None:
                    grad += local(late)
                place = self._places.get(id(parameter))
                parameter.grad = wrap_like(place.refilled(grad) if place else grad, parameter)


class BucketPlan:
    """The buckets for one set of trainable parameters, in the order in which every replica starts them."""

    def __init__(self, parameters: list[Tensor], buckets: list[GradientBucket]) -> None:
        self.parameters, self.buckets = parameters, buckets
        self.place_of = {id(parameter): place for place, parameter in enumerate(parameters)}
        self.bucket_of = {id(p): index for index, bucket in enumerate(buckets) for p in bucket.parameters}


class BackwardPass:
    """Starts the buckets of a plan, in order, as their gradients arrive."""

    def __init__(self, plan: BucketPlan) -> None:
        self.plan = plan
        self.started: list[Reduction] = []
        self._awaited = [set(map(id, bucket.parameters)) for bucket in plan.buckets]
        self._reached = [-1] * len(plan.buckets)

    def arrived(self, parameter: Tensor) -> None:
        if (index := self.plan.bucket_of.get(id(parameter))) is not None:
            self._awaited[index].discard(id(parameter))
            self._reached[index] = max(self._reached[index], self.plan.place_of[id(parameter)])
            while (following := len(self.started)) < len(self.plan.buckets) and self._is_due(following):
                self.started.append(Reduction(self.plan.buckets[following]))

    def _is_due(self, index: int) -> bool:
        """An unused parameter must not hold up all later buckets, so one also starts once the pass is well past it."""
        following = self._reached[index + 1 : index + 3]
        return not self._awaited[index] or (len(following) == 2 and min(following) > self.plan.buckets[index].end)


def grad_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype
