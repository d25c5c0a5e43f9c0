"""Averages gradients over the replicas, in buckets that start while the backward pass is still running.

DDP's reducer does not fit here: it takes no DTensors, fixes the parameters when it is built, waits for the device to
learn which were unused, and regroups its buckets after the first step, which changes the rounding after a resume.
"""

import functools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence

import torch
import torch.distributed as dist
from isal.isal_zlib import crc32
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_tp_ckpt._parallel.holders import Holders
from lightning_tp_ckpt._parallel.replicas import BUCKET_BYTES
from lightning_tp_ckpt._parallel.whole.meeting import meet_routinely
from lightning_tp_ckpt._sharding.dtensors import place_gradient
from lightning_tp_ckpt._sharding.layout import slice_count
from lightning_tp_ckpt._training.buckets import BackwardPass, BucketPlan, GradientBucket, Reduction, grad_dtype

# What the replicas meet for, so that one which makes more of these, as by a random choice, gets an error and no hang.
PASS, STEP = "a backward pass", "a step or a clipping of gradients"

_FIRST_BUCKET_BYTES = 2**20  # small, so that communication starts early
_KEPT_PLANS = 8  # one for each set of trainable parameters, between which toggled optimizers switch

# What a replica reports about a parameter's gradient: that a bucket has taken it, or that it has one that is not
# averaged yet. The reports of all replicas are combined with "or".
_SENT, _DENSE, _SPARSE, _LATE = 1, 2, 4, 8
_Reports = list[tuple[Tensor, int]]


class GradientAverager:
    """Makes each gradient that of all replicas' batches together, without ever making the host wait for the device.

    Replicas may use different parameters. They start the buckets in one order, each at its own moment, on a process
    group that carries nothing else. Then they tell each other on the host what is left: gradients that came after
    their bucket had started, sparse ones, and buckets that no replica started. The buckets depend on nothing but the
    model, so a resumed run rounds as the unbroken one does. Each method takes all the model's parameters, in the order
    in which their gradients are expected.

    Args:
        overlap_group: The replicas' group for this purpose alone. Without it, nothing starts before `complete`.
        on_arrival: Called within the backward pass for each gradient that will have to be averaged.
        modules: The model's. The weights of its sparse embeddings get no bucket.
    """

    def __init__(
        self,
        holders: Holders,
        overlap_group: dist.ProcessGroup | None = None,
        on_arrival: Callable[[], None] = lambda: None,
        modules: Iterable[nn.Module] = (),
    ) -> None:
        self._holders, self._dims = holders, holders.dims
        self.overlap_group, self._on_arrival = overlap_group, on_arrival
        self._sparse_tables = [m for m in modules if isinstance(m, (nn.Embedding, nn.EmbeddingBag)) and m.sparse]
        self._plans: dict[tuple[int, ...], BucketPlan] = {}
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._averaged: dict[int, weakref.ref[Tensor]] = {}
        self.current_pass: BackwardPass | None = None

    def close(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self._hooks, self._plans, self._averaged, self.current_pass = {}, {}, {}, None

    def watch(self, parameters: Iterable[Tensor]) -> BucketPlan:
        """Starts to notice the gradients of those that are trainable now, and returns their buckets."""
        trainable = {id(parameter): parameter for parameter in parameters if parameter.requires_grad}
        if (key := tuple(trainable)) not in self._plans:
            ours = [p for p in trainable.values() if self._holders.group(p, self._dims.replicas) is not None]
            hook = functools.partial(_tell_arrival, weakref.ref(self))
            self._hooks |= {p: p.register_post_accumulate_grad_hook(hook) for p in ours if p not in self._hooks}
            if len(self._plans) == _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = BucketPlan(ours, self._buckets(ours, {id(t.weight) for t in self._sparse_tables}))
        return self._plans[key]

    def begin(self, parameters: Iterable[Tensor]) -> None:
        """Lets buckets start as their gradients arrive, from now until `complete`.

        A bucket takes its gradients away, so none starts early if a hook of the user's may want to see them.
        """
        plan = self.watch(parameters)
        if all(len(parameter._post_accumulate_grad_hooks or ()) <= 1 for parameter in plan.parameters):
            self.current_pass = BackwardPass(plan)

    def arrived(self, parameter: Tensor) -> None:
        self._averaged.pop(id(parameter), None)
        self._on_arrival()
        if self.current_pass is not None:
            with torch.no_grad():
                self.current_pass.arrived(parameter)

    @torch.no_grad()
    def complete(self, parameters: Sequence[Tensor], only: Sequence[Tensor] | None = None) -> None:
        """Averages the gradients that changed since they were last averaged, and places each as its parameter is.

        Args:
            only: Those that this replica needs. The others are left, unless another replica needs them.
        """
        needed = parameters if only is None else only
        for parameter in needed:
            place_gradient(parameter)
        current, self.current_pass = self.current_pass, None
        if self._dims.replicas.size > 1 and (plan := current.plan if current else self.watch(parameters)).parameters:
            started = current.started if current else []
            reports = self._exchange_reports(plan, started, set(map(id, needed)), PASS if only is None else STEP)
            self._average(plan, started, *reports)

    def forget(self, parameters: Iterable[Tensor]) -> None:
        """Takes their gradients for not averaged: after a step, the user may refill them without any hook noticing."""
        for parameter in parameters if self._averaged else ():
            self._averaged.pop(id(parameter), None)

    def _group(self, parameter: Tensor) -> dist.ProcessGroup:
        group = self.overlap_group or self._holders.group(parameter, self._dims.replicas)
        assert group is not None
        return group

    def _buckets(self, parameters: Iterable[Tensor], skipped: Container[int] = ()) -> list[GradientBucket]:
        """Keeps replicated parameters apart from shards, whose sizes may differ between tensor-parallel ranks.

        How an all-reduce rounds an element depends on its offset, so the copies would otherwise not stay bit-equal.
        """
        buckets: list[GradientBucket] = []
        filling: dict[Hashable, GradientBucket] = {}
        limit = _FIRST_BUCKET_BYTES
        for place, parameter in enumerate(parameters):
            if id(parameter) in skipped:
                continue
            group, dtype = self._group(parameter), grad_dtype(parameter)
            kind = group, self._holders.group(parameter, self._dims.tensor), dtype, parameter.device
            if kind not in filling:
                buckets.append(filling.setdefault(kind, GradientBucket(group)))
            bucket = filling[kind]
            bucket.parameters.append(parameter)
            bucket.nbytes += parameter.numel() * dtype.itemsize // slice_count(parameter)
            bucket.end = place
            if bucket.nbytes >= limit:
                del filling[kind]
                limit = BUCKET_BYTES
        return sorted(buckets, key=lambda bucket: bucket.end)

    def _average(self, plan: BucketPlan, started: list[Reduction], reports: _Reports, count: int) -> None:
        """Catches up with the replica that has started the most buckets, and then averages what those have left."""
        started += map(Reduction, plan.buckets[len(started) : count])
        used, dense, sparse = set(), [], []
        for parameter, report in reports:
            if plan.bucket_of.get(id(parameter), count) < count and report & (_SENT | _DENSE):
                used.add(id(parameter))
                if report & (_LATE | _SPARSE):
                    dense.append(parameter)
            elif report & (_DENSE | _LATE):
                dense.append(parameter)
            else:
                sparse.append(parameter)
        for reduction in started:
            reduction.deliver(used)
        for parameter in dense:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        used = set(map(id, dense))
        for reduction in list(map(Reduction, self._buckets(dense))):
            reduction.deliver(used)
        if sparse:
            self._average_sparse(sparse)
        self._averaged.update((id(p), weakref.ref(p.grad)) for p, _ in reports if p.grad is not None)

    def _exchange_reports(
        self, plan: BucketPlan, started: list[Reduction], needed: set[int], what: str
    ) -> tuple[_Reports, int]:
        """Returns each parameter that a replica reports on, with the report, and the most buckets that one started."""
        sent, count = set[int]().union(*(reduction.sent for reduction in started)), len(started)
        reports = bytearray(len(plan.parameters))
        for index, parameter in enumerate(plan.parameters):
            reports[index] = _SENT * (id(parameter) in sent)
            if (grad := parameter.grad) is None or id(parameter) not in needed:
                continue
            if (averaged := self._averaged.get(id(parameter))) is None or averaged() is not grad:
                is_late = plan.bucket_of.get(id(parameter), count) < count
                reports[index] |= _SPARSE if grad.is_sparse else _LATE if is_late else _DENSE
        reports += b"\1" * count + b"\0" * (len(plan.buckets) - count)
        if not meet_routinely(what, (replicas := self._dims.replicas).group, crc32(reports))[0]:
            dist.all_reduce(torch.frombuffer(reports, dtype=torch.uint8), dist.ReduceOp.BOR, replicas.host)
        reported = [(parameter, report) for parameter, report in zip(plan.parameters, reports, strict=False) if report]
        return reported, sum(reports[len(plan.parameters) :])

    def _average_sparse(self, parameters: list[Tensor]) -> None:
        """Joins all replicas' entries. Their counts are known on the host, as long as none is coalesced."""
        sizes = [(0, 0) if p.grad is None else (p.grad._nnz(), p.grad.sparse_dim()) for p in parameters]
        for parameter, *theirs in zip(parameters, *self._dims.replicas.gather(sizes), strict=True):
            counts, dims = [count for count, _ in theirs], max(dims for _, dims in theirs)
            indices = parameter.new_zeros((max(counts), dims), dtype=torch.int64)
            values = parameter.new_zeros((max(counts), *parameter.shape[dims:]), dtype=grad_dtype(parameter))
            if (grad := parameter.grad) is not None:
                indices[: grad._nnz()], values[: grad._nnz()] = grad._indices().T, grad._values() / len(counts)
            group = self._group(parameter)
            indices, values = _concatenated(indices, counts, group), _concatenated(values, counts, group)
            parameter.grad = torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False)


@torch.compiler.disable
def _tell_arrival(weak: weakref.ref[GradientAverager], parameter: Tensor) -> None:
    """Holds the averager weakly: the garbage collector cannot free a cycle that leads through a tensor's hooks."""
    if (averager := weak()) is not None:
        averager.arrived(parameter)


def _concatenated(padded: Tensor, counts: list[int], group: dist.ProcessGroup) -> Tensor:
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
