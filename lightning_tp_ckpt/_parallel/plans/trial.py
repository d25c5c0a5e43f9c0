"""Runs a call once with its blocks gathering and once with them cut, and compares what comes out."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from lightning_tp_ckpt._base.containers import mapped, tensors_of
from lightning_tp_ckpt._base.errors import explain
from lightning_tp_ckpt._base.names import prefixed_modules, unwrapped
from lightning_tp_ckpt._parallel.choices import ROWS
from lightning_tp_ckpt._parallel.dims import from_all
from lightning_tp_ckpt._parallel.plans.block import Block
from lightning_tp_ckpt._parallel.plans.calls import ModuleCall
from lightning_tp_ckpt._parallel.plans.changes.settings import Attribute, HiddenNumber
from lightning_tp_ckpt._parallel.plans.kept import KEPT, LEFT, KeptValues
from lightning_tp_ckpt._parallel.plans.outputs import Join, narrowed
from lightning_tp_ckpt._parallel.plans.sandbox import Stopped, Unrepeatable, sandbox
from lightning_tp_ckpt._parallel.plans.stand_ins import Values, noise
from lightning_tp_ckpt._parallel.sequence.shard import as_shard, rows_of, whole
from lightning_tp_ckpt._parallel.styles import collectives
from lightning_tp_ckpt._sharding import layout

OUTPUT, LAYER, INPUT_GRADIENT, GRADIENT = "output", "layer", "input gradient", "gradient"
Key = tuple[str, int | str]  # one of those, `KEPT` or `LEFT`, and a number or a name

_SKETCH = 4096  # a gradient with more elements is kept as its product with a vector
_LIMIT = 1e4  # masks hold the least number there is


@dataclass
class Run:
    """What one run of a call has given. `error` and `has_nan` are the same on all ranks.

    Attributes:
        values: The outputs, and sketches of the rowwise layers' outputs, of what modules keep, and of the gradients.
        joins: For each output, how it was made whole to match the reference.
        ran: The members of blocks that were called.
    """

    values: dict[Key, Tensor] = field(default_factory=dict)
    joins: list[Join | None] = field(default_factory=list)
    ran: set[nn.Module] = field(default_factory=set)
    error: str | None = None
    is_unrepeatable: bool = False
    has_nan: bool = False
    is_narrow: bool = False  # whether it computed in 16 bits


@dataclass
class Trial:
    """Every rank of the mesh must call each method.

    Attributes:
        blocks: All blocks in the call's module. They gather, but for those that a run is to cut.
        trained: The names of frozen parameters whose gradients count too. `None` to compare no gradients.
        in_tokens: For each tensor among the arguments, whether `sequence_parallel` had cut it.
        hidden: Attributes whose use is to make the run fail.
    """

    call: ModuleCall
    mesh: DeviceMesh
    blocks: Sequence[Block]
    trained: Collection[str] | None
    values: Values
    in_tokens: Sequence[bool]
    hidden: Collection[Attribute] = ()

    def run(self, modes: dict[Block, int], reference: Run | None = None, narrowing: Sequence[Join | None] = ()) -> Run:
        """Without `modes` this gives the reference. With one, its outputs are joined to match that."""
        run, gathering = Run(), [block for block in self.blocks if block not in modes]
        silenced = {number for block in gathering for hooks, _ in block.torch_hooks.values() for number in hooks}
        with _switched(self.blocks, modes), sandbox(self.call, self.mesh, silenced) as guard:
            error: Exception | None = None
            try:
                for block in gathering:
                    _gather_the_rest(block, self.mesh)
                for path, module in self.call.module.named_modules() if self.hidden else ():
                    vars(module).update({name: HiddenNumber() for owner, name in self.hidden if owner == path})
                arguments, leaves = self.values.inputs(self.call.arguments, with_gradients=self.trained is not None)
                weights = self.values.put_weights(self.call.module, self.trained)
                logged, trains = self._listen(run), self.trained is not None
                kept = KeptValues(self.call.module, arguments, self.blocks, trains)
                precise = torch.autocast(self.mesh.device_type, enabled=False) if self.values.is_precise else None
                with guard, precise or contextlib.nullcontext(), torch.set_grad_enabled(trains):
                    args, kwargs = self._cut(arguments, narrowing) if modes else arguments
                    guard.forbids_backward = self.call.method is not None
                    method = self.call.method or type(self.call.module)._call_impl
                    result = method(self.call.module, *args, **kwargs)
                    outputs = list(map(_plain, tensors_of([result, logged])))
                    guard.forbids_backward = False
                    run.values |= {key: _sketch(_plain(t.detach())) for key, t in kept.written(result, guard.losses())}
                    self._finish(run, outputs, reference, leaves, weights)
            except Exception as caught:
                error = caught
            computed = (value for key, value in run.values.items() if key[0] not in (KEPT, LEFT))
            nans = [value.isnan().any().to(self.mesh.device_type) for value in computed]
            if not guard.finish(has_failed=error is not None, flag=bool(nans and torch.stack(nans).any())):
                self._note_failure(run, error)
            run.has_nan, error = guard.flag, None
        return run

    def _note_failure(self, run: Run, error: Exception | None) -> None:
        """Gives all ranks the same text: a rank's own error, if there is one, since the others were only stopped."""
        text = str(error or Stopped()) if error is None or isinstance(error, Stopped) else explain(error)
        reports = from_all(self.mesh, (error is None or type(error) is Stopped, text, isinstance(error, Unrepeatable)))
        run.error = min(reports, key=lambda report: report[0])[1]
        run.is_unrepeatable = any(report[2] for report in reports)

    def _cut(self, arguments: Any, narrowing: Sequence[Join | None]) -> Any:
        group, tensors = collectives.group_of(self.mesh), tensors_of(arguments)
        shards = {id(t): as_shard(rows_of(t, group), t.shape, group) for t in compress(tensors, self.in_tokens)}
        return narrowed(mapped(arguments, lambda tensor: shards.get(id(tensor), tensor)), narrowing, group)

    def _listen(self, run: Run) -> list[object]:
        """Notes which members run, and the outputs of the rowwise ones, which a call need not return.

        Returns a list that takes what a LightningModule logs, in place of its Trainer.
        """

        def note(name: str, is_rows: bool, module: nn.Module, args: object, output: object) -> None:
            run.ran.add(module)
            if isinstance(output, Tensor):
                run.is_narrow |= output.is_floating_point() and output.dtype.itemsize < 4
                if is_rows and not isinstance(output, DTensor):
                    run.values[LAYER, name] = _sketch(whole(output.detach()))

        names = {module: unwrapped(prefix)[:-1] for prefix, module in prefixed_modules(self.call.module)}
        for block in self.blocks:
            for member, style in block.styles.items():
                member.register_forward_hook(functools.partial(note, names.get(member, ""), style in ROWS))
        logged: list[object] = []
        for module in names:
            if hasattr(module, "log_dict"):
                vars(module)["log"] = vars(module)["log_dict"] = lambda *args, **kwargs: logged.append((args, kwargs))
        return logged

    def _finish(
        self, run: Run, outputs: list[Tensor], reference: Run | None, leaves: list[Tensor], weights: dict[str, Tensor]
    ) -> None:
        """Joins the outputs, and sends the same gradient back through each."""
        group = collectives.group_of(self.mesh)
        for number, output in enumerate(outputs):
            truth = reference.values.get((OUTPUT, number)) if reference else None
            is_main = not number
            run.joins.append(
                join := None if truth is None or (is_main and output.shape == truth.shape) else self.join(output, truth)
            )
            outputs[number] = output if join is None else join.whole(output, group)
            run.values[OUTPUT, number] = outputs[number].detach()
        seeds = {
            output: noise(output.shape, output.dtype, output.device, 100 + number)
            for number, output in enumerate(outputs)
            if output.requires_grad
        }
        wanted = {(INPUT_GRADIENT, n): leaf for n, leaf in enumerate(leaves)} | {
            (GRADIENT, name): weight for name, weight in weights.items()
        }
        if not (seeds and wanted):
            return

        def keep(key: Key, leaf: Tensor) -> None:  # one gradient at a time takes memory
            grad, leaf.grad = leaf.grad, None
            if isinstance(grad, DTensor) and isinstance(leaf, DTensor) and grad.placements != leaf.placements:
                grad = grad.redistribute(placements=leaf.placements)
            if grad is not None:
                run.values[key] = _sketch(layout.local(grad).to_dense())

        for key, leaf in wanted.items():
            leaf.register_post_accumulate_grad_hook(functools.partial(keep, key))
        with torch.autocast(self.mesh.device_type, enabled=False):
            torch.autograd.backward(list(seeds), list(seeds.values()), inputs=list(wanted.values()))

    def join(self, own: Tensor, truth: Tensor) -> Join | None:
        """Finds the way to make the ranks' outputs into the reference's, if they are not that already."""
        if own.shape != truth.shape:
            dims = [dim for dim in range(min(own.ndim, truth.ndim)) if own.shape[dim] != truth.shape[dim]]
            size = truth.shape[dims[0]] if own.ndim == truth.ndim and len(dims) == 1 else 0
            fits = size and own.shape[dims[0]] == layout.chunk(size, self.mesh.size(), self.mesh.get_local_rank())[1]
            return Join("cat", own.ndim, dims[0], size) if fits else None
        if not own.is_floating_point():
            return None
        total = collectives.all_reduce(own.detach(), collectives.group_of(self.mesh))
        ways = {None: own.detach(), "sum": total, "mean": total / self.mesh.size()}
        errors = torch.stack([_rms(_clamped(way) - _clamped(truth)) for way in ways.values()])
        dist.all_reduce(errors, dist.ReduceOp.MAX, self.mesh.get_group())
        as_it_is, *others = errors.tolist()
        how: Any = list(ways)[1 + others.index(min(others))]
        return Join(how, own.ndim) if min(others) < as_it_is / 10 else None

    def differences(self, reference: Run, run: Run) -> dict[Key, float]:
        """Returns by what share of its size each value differs, on the rank where that is largest."""
        rows = {}
        for key in reference.values | run.values:
            truth, own = reference.values.get(key), run.values.get(key)
            if key[0] in (GRADIENT, INPUT_GRADIENT) and (truth is None or own is None):
                present = reference.values.get(key, own)
                rows[key] = (float(_rms(present)),) * 2  # type: ignore[arg-type]
            elif truth is not None and own is not None and truth.shape == own.shape:
                rows[key] = float(_rms(_clamped(own) - _clamped(truth))), float(_rms(_clamped(truth)))
            elif key[0] in (OUTPUT, KEPT):
                rows[key] = float("inf"), 1.0
        everyone = from_all(self.mesh, rows)
        keys = dict.fromkeys(key for theirs in everyone for key in theirs)
        largest = {key: [max(theirs[key][n] for theirs in everyone if key in theirs) for n in (0, 1)] for key in keys}
        # A gradient that is zero in theory, as that of a key's bias, is all rounding error.
        floor = statistics.median([size for (what, _), (_, size) in largest.items() if "grad" in what] or [0]) / 10
        return {
            key: difference / max(size, floor if "grad" in key[0] else 0, 1e-30)
            for key, (difference, size) in largest.items()
        }


@contextlib.contextmanager
def _switched(blocks: Sequence[Block], modes: dict[Block, int]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.callback(block.switch, block.mode)
            block.switch(modes.get(block))
        yield


def _gather_the_rest(block: Block, mesh: DeviceMesh) -> None:
    """Does what `Block.switch` cannot: for torch's styles, and for sizes that the user's own code has divided."""

    def replicated(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()])

    def hook(change: Callable[[Tensor], Tensor]) -> Callable[..., object]:
        return lambda *given: mapped(given[-1], change)

    for member, (_, has_dtensors) in block.torch_hooks.items():
        if has_dtensors:
            member.register_forward_pre_hook(hook(replicated))
            member.register_forward_hook(hook(_plain))
    for module, name, first in block.divided_sizes(mesh.size()):
        vars(module)[name] = first


def _plain(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else whole(tensor)


def _sketch(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    if values.numel() > _SKETCH and values.ndim > 1:
        vector = noise(values.shape[-1:], values.dtype, values.device, 0) * values.shape[-1] ** -0.5
        return values @ vector
    return values.clone()


def _clamped(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.float().nan_to_num(_LIMIT / 2).clamp(-_LIMIT, _LIMIT)


def _rms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor.float()) / max(tensor.numel(), 1) ** 0.5
