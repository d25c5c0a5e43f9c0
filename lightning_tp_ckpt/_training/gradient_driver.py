"""Decides when gradients are averaged over the replicas and checked, for a Trainer, Fabric and plain loops alike."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from isal.isal_zlib import crc32
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parameter import is_lazy

from lightning_tp_ckpt._base.errors import format_list
from lightning_tp_ckpt._base.memory import is_parameter
from lightning_tp_ckpt._base.names import modules_in, named_parameters
from lightning_tp_ckpt._parallel.blocks import moments
from lightning_tp_ckpt._parallel.blocks.fsdp_passes import passes_of
from lightning_tp_ckpt._parallel.blocks.fully_shard import refuse_empty_shards
from lightning_tp_ckpt._parallel.dims import ParallelDims, Peers
from lightning_tp_ckpt._parallel.holders import Holders, is_under_fsdp
from lightning_tp_ckpt._parallel.replicas import copy_gradients
from lightning_tp_ckpt._parallel.successors import is_replaced
from lightning_tp_ckpt._parallel.whole.fsdp_copies import parameter_behind, reshard
from lightning_tp_ckpt._parallel.whole.meeting import meet_routinely
from lightning_tp_ckpt._training.averaging import PASS, STEP, GradientAverager
from lightning_tp_ckpt._training.copies import DRAWS_APART, CopyWatch
from lightning_tp_ckpt._training.gradient_check import GradientCheck

_MODELS: "weakref.WeakKeyDictionary[DrivenModel, None]" = weakref.WeakKeyDictionary()  # of all drivers, oldest first


def driven_models() -> "list[DrivenModel]":
    return list(_MODELS)


def driver_of(parameters: Sequence[Tensor]) -> "GradientDriver | None":
    """Finds the driver of the oldest model that has any of these parameters."""
    for own in driven_models():
        own.find_modules()
        if own.among(parameters):
            return own.driver
    return None


class DrivenModel:
    """One model's part of a driver. It lasts until `close`, or for as long as someone holds it.

    Attributes:
        number: Counts the models of its driver, alike on all replicas.
        changed: Whether a gradient has arrived since the last average.
        blocked: Whether its gradients are accumulating, and must not be sent.
        extra: Returns parameters outside the model that are averaged with its own: by default, the `adopted` ones.
        on_step: Called before each optimizer step on its parameters.
    """

    def __init__(self, driver: "GradientDriver", model: nn.Module, holders: Holders, number: int) -> None:
        self.driver, self.model, self.holders, self.number = driver, model, holders, number
        self.changed = self.blocked = self._has_looked_at_shards = False
        self.adopted: list[Tensor] = []
        self.extra: Callable[[], Iterable[Tensor]] = lambda: self.adopted
        self.on_step: Callable[[], None] = lambda: None
        self.find_modules()
        # FSDP2 makes calls across the replicas during the backward pass. One replica could start a bucket before such
        # a call and another after it, and on CUDA two calls in different orders can block each other.
        dims, group = driver.dims, driver.dims.overlap_group
        if group and any(holders.group(p, dims.replicas) is not dims.replicas.group for p in model.parameters()):
            group = None
        self.averager = GradientAverager(holders, group, self._arrived, self._owners)
        self._copies, self._is_noisy = CopyWatch(model, dims), False
        self._agreed: dict[Peers, bytes] = {}
        for peers in (dims.replicas, dims.tensor):
            self.agree_on_trainable(peers)
        _MODELS[self] = None

    def find_modules(self) -> None:
        modules = modules_in(self.model)
        self._owners = [module for module in modules if module._parameters]
        self.units = [module for module in modules if isinstance(module, FSDPModule)]

    def reshard(self) -> None:
        """Drops what FSDP2 has gathered. A copy would outlast a step on its parameter, and take a hook's writes."""
        passes.reshard() if (passes := passes_of(self.model)) is not None else reshard(self.units)

    @functools.cached_property
    def check(self) -> GradientCheck:
        """Makes the check at the first step, since a plain loop may replace parameters until then."""
        return GradientCheck(self.model, self.holders, self.driver.low_precision)

    def trainable(self) -> bytes:
        """Tells for each parameter whether it requires a gradient."""
        return bytes(parameter.requires_grad for parameter in self.held())

    def agree_on_trainable(self, peers: Peers) -> None:
        """Has the peers meet if parameters were frozen or thawed. A backend crashes on messages of different sizes."""
        if peers.size == 1 or (now := self.trainable()) == self._agreed.get(peers):
            return
        if not meet_routinely("a change of which parameters require gradients", peers.group, crc32(now))[0]:
            own = {(name, parameter.requires_grad) for name, parameter in named_parameters(self.model).items()}
            everyone = own.union(*peers.gather(own))
            if names := sorted(name for name, trains in everyone if trains and (name, False) in everyone):
                raise ValueError(f"some ranks train {format_list(names)}, and others have frozen them. {DRAWS_APART}")
        self._agreed[peers] = now

    def keep_copies_equal(self, parameters: Sequence[Tensor]) -> None:
        """Checks the gradients that are about to be applied, and now and then the copies themselves.

        Nondeterministic kernels give the copies gradients that are only close. Once that has been seen, all copies get
        the first one's gradient. That would hide a wrong plan, so the gradients are then checked again and again.
        """
        self.agree_on_trainable(self.driver.dims.tensor)
        if self._is_noisy and self._copies.is_due:
            del self.check
        self.check.run(parameters)
        self._copies.before_step()
        self._is_noisy |= self.check.has_seen_noise
        if self._is_noisy:
            copy_gradients(self.driver.dims.tensor, parameters, self.holders)

    def complete(self, only: Sequence[Tensor] | None = None) -> None:
        self.agree_on_trainable(self.driver.dims.replicas)
        self.averager.complete(self.parameters(), only)

    def close(self) -> None:
        self.averager.close()
        _MODELS.pop(self, None)

    def parameters(self) -> list[Tensor]:
        """Lists the parameters in the order in which their gradients are expected.

        Other tensors may be shown in their places: by FSDP2 until the backward pass, and by `functional_call`.
        """
        own = {id(parameter): parameter for parameter in self.held() if is_parameter(parameter)}
        return [*reversed(own.values()), *(parameter for parameter in self.extra() if id(parameter) not in own)]

    def among(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Returns those of `parameters` that are this model's."""
        own = set(map(id, itertools.chain(self.held(), self.extra())))
        return [parameter for parameter in parameters if id(parameter) in own]

    def held(self) -> Iterator[Tensor]:
        """Yields what is in the places of the parameters, in the model's order."""
        shown = (p for module in self._owners for p in module._parameters.values() if p is not None)
        return map(parameter_behind, shown) if self.units else shown

    @torch.compiler.disable
    def watch(self) -> None:
        """Starts to notice the gradients of all that is trainable now."""
        if not self._has_looked_at_shards and any(map(is_under_fsdp, self._owners)):
            refuse_empty_shards(self.model)
            self._has_looked_at_shards = True
        if self.driver.dims.replicas.size > 1:
            self.averager.watch(self.parameters())

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        blocked, self.blocked = self.blocked, True
        try:
            yield
        finally:
            self.blocked = blocked

    def _arrived(self) -> None:
        self.changed, self.driver.is_final = True, False
        if not self.blocked:
            self.driver.notice_pass()


class GradientDriver:
    """Averages gradients as DDP does: by the end of each backward pass that is not accumulating.

    What is left by the time of clipping or of an optimizer's step is averaged then, also for parameters outside the
    models. Every replica must run the same sequence of passes, clippings and steps.

    Args:
        low_precision: Whether the models compute in 16 bits although their parameters have 32.
        in_trainer: Whether there is one model, and only the passes inside `backward` count, as under Lightning's DDP.

    Attributes:
        has_averaged: Whether the last pass inside `backward` was averaged.
        is_final: Set by a caller that has run `before_step` itself, so that nothing is repeated until it is cleared.
    """

    def __init__(self, dims: ParallelDims, *, low_precision: bool, in_trainer: bool) -> None:
        self.dims, self.low_precision, self._in_trainer = dims, low_precision, in_trainer
        self.has_averaged = self.is_final = False
        self.bare_holders = Holders(nn.Module(), dims)
        self._others = GradientAverager(self.bare_holders)
        self._sizes: list[int] = []  # each model's trainable elements
        self._may_overlap = True
        self._follows_passes = not in_trainer and dims.stages.size == 1  # a schedule runs a pass for each microbatch
        self._has_begun = False
        self._queued: set[int] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leaves the driver out of a copy, since process groups cannot be copied."""
        return type(None), ()

    def add(self, model: nn.Module, holders: Holders) -> DrivenModel:
        own = DrivenModel(self, model, holders, len(self._sizes))
        self._sizes.append(sum(p.shape.numel() for p in own.parameters() if p.requires_grad and not is_lazy(p)))
        self._may_overlap &= own.averager.overlap_group is not None
        for older in self.models():
            taken = set(map(id, own.among(older.adopted)))
            older.adopted = [p for p in older.adopted if id(p) not in taken and not is_replaced(p)]
        return own

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Has those of an optimizer's parameters that no model holds averaged with its first model's, pass by pass."""
        by_model, others = self.by_model(parameters)
        if (first := next(iter(by_model), None)) is not None:
            first.adopted += others
            first.watch()

    def models(self) -> list[DrivenModel]:
        """Returns the models that are still there, oldest first."""
        return [own for own in driven_models() if own.driver is self]

    def meet(self, what: str, checksum: int = 0) -> bool:
        """Has the replicas meet, and tells whether they have the same checksum."""
        return self.dims.replicas.size == 1 or meet_routinely(what, self.dims.replicas.group, checksum)[0]

    def _is_largest(self, own: DrivenModel) -> bool:
        return own.number == self._sizes.index(max(self._sizes))

    # The backward pass

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """Surrounds the backward pass of `loss`, so that buckets can start during it.

        Only the largest model's buckets start early, so that all replicas keep one order.
        """
        models = self.models()

        @torch.compiler.disable
        def begin(_: Tensor) -> None:
            for own in models:
                starts_early = self._may_overlap and self._is_largest(own) and not own.blocked
                own.averager.begin(own.parameters()) if starts_early else own.watch()
            self._has_begun = True
            self._average_after_this_pass()

        for own in models:
            if not own.blocked and (self._in_trainer or any(own.trainable())):  # else others may have freed it
                own.agree_on_trainable(self.dims.replicas)
        self.has_averaged = False
        follows, self._follows_passes = self._follows_passes, True
        has_replicas = self.dims.replicas.size > 1
        try:
            with loss.register_hook(begin) if has_replicas and loss.requires_grad else contextlib.nullcontext():
                yield
            if not self.has_averaged:  # no callback has run after the pass, as under compiled autograd
                self._average()
        except Exception:
            for own in models:
                own.reshard()  # the caller may clear the model's gradients, and go on
            raise
        finally:
            self._follows_passes, self._has_begun = follows, False
            for own in models:
                own.averager.current_pass = None  # it may have raised

    def notice_pass(self) -> None:
        """Averages after the running pass, if `backward` does not surround it. Each gradient's arrival calls this."""
        if self._follows_passes and not self._has_begun:
            self._average_after_this_pass()

    def _average_after_this_pass(self) -> None:
        queue = torch.autograd.Variable._execution_engine.queue_callback
        if (task := torch._C._current_graph_task_id()) >= 0 and task not in self._queued:
            self._queued.add(task)
            queue(lambda: queue(self._after_pass))  # behind the callback in which FSDP2 delivers its gradients

    def _after_pass(self) -> None:
        """Averages, unless this was an inner pass, as reentrant checkpointing runs: then it waits for the outer one."""

        def in_outer_pass(_: object) -> None:
            handle.remove()
            self.notice_pass()

        outer = torch._C._current_autograd_node()
        if following := [node for node, _ in getattr(outer, "next_functions", ()) if node is not None]:
            handle = following[0].register_prehook(in_outer_pass)
        else:
            self._queued.clear()
            self._has_begun = False
            self._average()

    @torch.compiler.disable
    def _average(self) -> None:
        models = self.models()
        if sum(own.blocked for own in models) == len(self._sizes):
            return
        due: list[float] = [True]
        if not self._in_trainer:  # a replica may have used fewer models, or already freed one that is not needed
            changed = {own.number for own in models if own.changed and not own.blocked}
            due = [number in changed for number in range(len(self._sizes))]
            if not self.meet(PASS, crc32(repr(due).encode())):
                due = self.dims.replicas.maximum(due)
        for own in sorted(models, key=self._is_largest, reverse=True):  # its buckets may have started
            if due[own.number]:
                own.complete()
                own.changed = False
        self.has_averaged = True

    # The step

    @torch.compiler.disable
    def complete(self, parameters: Sequence[Tensor]) -> None:
        """Gives the parameters their final gradients."""
        if not self.is_final:
            self._complete(*self.by_model(parameters))

    @torch.compiler.disable
    def before_step(self, parameters: Sequence[Tensor], is_averaged: bool = False) -> None:
        """Completes and checks the gradients that an optimizer is about to apply.

        Raises:
            ValueError: on all ranks of a stage, if the copies of a tensor, or their gradients, differ.
        """
        if self.is_final:
            return
        by_model, others = self.by_model(parameters)
        if not is_averaged:
            self._complete(by_model, others)
        for own, held in by_model.items():
            own.reshard()
            own.keep_copies_equal(held)
            own.averager.forget(held)
            own.on_step()
        self._others.forget(others)
        moments.note_step()

    def by_model(self, parameters: Sequence[Tensor]) -> tuple[dict[DrivenModel, list[Tensor]], Sequence[Tensor]]:
        """Sorts the parameters into those of each model, and the rest."""
        found = {}
        for own in self.models():
            if held := own.among(parameters):
                found[own], taken = held, set(map(id, held))
                parameters = [parameter for parameter in parameters if id(parameter) not in taken]
        return found, parameters

    def _complete(self, by_model: dict[DrivenModel, list[Tensor]], others: Sequence[Tensor]) -> None:
        if any(own.units for own in by_model):  # FSDP2 may leave the averager nothing to meet for
            self.meet(STEP)
        for own, held in by_model.items():
            own.complete(held)
        self._others.complete(others[::-1])
