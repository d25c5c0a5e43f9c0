"""Cross-entropy on logits that are cut by class. Only one number for each token and statistic crosses the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_tp_ckpt._parallel.whole import moves
from lightning_tp_ckpt._parallel.whole.calls import TorchCall
from lightning_tp_ckpt._parallel.whole.moves import Form
from lightning_tp_ckpt._sharding.dtensors import all_reduce
from lightning_tp_ckpt._sharding.layout import chunk


def cross_entropy(call: TorchCall) -> Any:
    return _on_shards(*call.args, **call.kwargs)


def _on_shards(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Takes `F.cross_entropy`'s arguments. Probabilities as targets, and all mistakes, get the whole logits."""
    dim = min(1, input.ndim - 1)
    if not isinstance(input, DTensor) or input.placements != (Shard(dim),) or input.stays_dtensor:  # type: ignore[attr-defined]
        return NotImplemented
    form, classes = Form.of(input), input.shape[dim]
    first, count = chunk(classes, form.mesh.size(), form.mesh.get_local_rank())
    if (
        target.dtype != torch.int64
        or target.shape != (*input.shape[:dim], *input.shape[dim + 1 :])
        or (weight is not None and (weight.shape != (classes,) or weight.requires_grad))
        or (size_average, reduce) != (None, None)
        or reduction not in ("mean", "sum", "none")
        or not 0 <= label_smoothing <= 1
        or not chunk(classes, form.mesh.size(), form.mesh.size() - 1)[1]
    ):
        return NotImplemented
    form.meet("cross_entropy")
    device = input.device
    exact = torch.promote_types(input.dtype, torch.float32)
    dtype = exact if torch.is_autocast_enabled(device.type) else input.dtype
    with torch.autocast(device.type, enabled=False):
        weights = (
            torch.ones(classes, dtype=exact, device=device) if weight is None else moves.gathered(weight).to(exact)
        )
        labels = moves.gathered(target).reshape(-1)
        is_kept = labels != ignore_index
        labels = labels * is_kept
        scales = weights.gather(0, labels) * is_kept  # it fails for a label that is no class, as one device does
        logits = moves.share_of(input).movedim(dim, -1).reshape(-1, count)
        logits = logits - all_reduce(logits.detach().amax(-1, True).to(exact), form.mesh, [0], dist.ReduceOp.MAX)
        own = labels - first
        picked = logits[torch.arange(own.numel(), device=device), own.clamp(0, count - 1)]
        parts = [picked.where((own >= 0) & (own < count), 0)]
        parts += [logits @ weights[first : first + count]] if label_smoothing else []
        # The exponentials are all that the backward pass keeps, and they take the place of the shifted logits.
        picked, *spread, total = moves.summed(torch.stack([*parts, logits.exp_().sum(-1)]), form, [0])
        losses = (1 - label_smoothing) * scales * ((total := total.log()) - picked)
        if label_smoothing:
            losses = losses + label_smoothing / classes * (total * weights.sum() - spread[0])
        losses = losses.where(is_kept, 0)
        if reduction == "none":
            return losses.view(target.shape).to(dtype)
        return (losses.sum() / scales.sum() if reduction == "mean" else losses.sum()).to(dtype)
