"""On rank 0: turns what a file holds into whole tensors of real numbers, still under the file's names.

Per-rank shards are joined, then `preprocess_fn` runs, and then whatever is still quantized is dequantized.
"""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._checkpoint.keys.model_keys import ModelKeys, versions_of, with_versions
from lightning_tp_ckpt._checkpoint.keys.naming import Namer
from lightning_tp_ckpt._checkpoint.keys.state_dicts import Weights
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.tensor import DeferredScope
from lightning_tp_ckpt._formats.contents import Opened, require_weights
from lightning_tp_ckpt._formats.dcp import megatron
from lightning_tp_ckpt._formats.key_matching import KeyMatcher
from lightning_tp_ckpt._formats.per_rank import joining
from lightning_tp_ckpt._formats.per_rank.shards import RankFiles
from lightning_tp_ckpt._formats.quantized import dequantization
from lightning_tp_ckpt._formats.quantized.config import quantization_in
from lightning_tp_ckpt._parallel.styles.local_style import style_of
from lightning_tp_ckpt._sharding.layout import locate

Preprocess = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


def preprocessed(
    control: ControlGroup,
    opened: Opened | None,
    namer: Namer,
    prefix: str,
    preprocess_fn: Preprocess | None,
    scope: DeferredScope,
) -> Weights | None:
    """Every rank calls it, since only the stage that holds a fused weight knows its parts. `opened` is rank 0's."""
    parts: joining.FusedParts = {}
    if control.from_root(lambda: opened is not None and isinstance(opened.tree, RankFiles)):
        parts = {name: dims for stage in control.distinct(_fused_parts(namer.keys))[0] for name, dims in stage.items()}
    if opened is None:
        return None
    joiner = None
    if isinstance(opened.tree, RankFiles):
        wanted = namer.keys_for(opened.tree.entries).all
        parts = {name: parts[entry.tie] for name, entry in wanted.items() if entry.tie in parts}
        joiner = joining.Joiner(opened.tree, {name: e.shape for name, e in wanted.items()}, parts, prefix, scope)
    state = require_weights(opened.tree) if joiner is None else joiner.before()
    if opened.format == megatron.FORMAT:
        state = megatron.with_own_norms(state, KeyMatcher(namer.keys.all, prefix))
    if preprocess_fn is not None:
        state = _through(preprocess_fn, state)
    config = opened.config if opened.is_published else None
    weights = Weights(control.name, state, prefix, opened.migrates, config, opened.format)
    return weights if joiner is None else weights.holding(joiner.after(state))


def _through(preprocess_fn: Preprocess, state: Mapping[str, object]) -> dict[str, object]:
    guard = dequantization.ScaleGuard(state)
    editable = {key: v.detach() if isinstance(v, Tensor) and v.requires_grad else v for key, v in state.items()}
    result = preprocess_fn(with_versions(editable, versions_of(state)))  # type: ignore[arg-type]
    if not isinstance(result, Mapping):
        raise CheckpointError(f"preprocess_fn returned {type(result).__name__}, and must return the state dict")
    guard.check(result)
    return with_versions(result, versions_of(result) or versions_of(state))


def dequantized(weights: Weights, namer: Namer) -> Weights:
    """Applies the scales of quantized weights. Returns the same object if there are none."""
    config, keys = quantization_in(weights.config), namer.keys_for(weights.state)
    state = dequantization.dequantized(weights.state, config, keys.all, keys.tensors, weights.prefix)
    return weights if state is None else weights.holding(state)


def _fused_parts(keys: ModelKeys) -> joining.FusedParts:
    """Finds the parts of fused weights. A single rank's placements show none, so the plan's styles are asked too."""
    planned = {
        id(module.get_parameter(path)): (split.dim, split.ratio)
        for module in keys.model.modules()
        if (style := style_of(module)) is not None
        for path, split in style.splits.items()
        if split.ratio and split.dim is not None
    }
    found: joining.FusedParts = {}
    for name, tensor in keys.tensors.items():
        if isinstance(tensor, DTensor) and (place := locate(tensor)) is not None:
            parts = {cut.dim: cut.parts for cut in place[0].cuts if cut.parts}
            if not parts and id(tensor) in planned:
                dim, ratio = planned[id(tensor)]
                parts = {dim % tensor.ndim: tuple(tensor.shape[dim] // sum(ratio) * share for share in ratio)}
            if parts:
                found[name] = parts
    return found
