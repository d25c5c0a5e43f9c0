"""Turns a style's name into the `LocalStyle` that carries it out on one module."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from lightning_tp_ckpt._parallel.adapters import SHARDING_ADAPTERS, base_of, first_answer
from lightning_tp_ckpt._parallel.choices import (
    FOR_LAYERS,
    GATHERED_COLUMNS,
    SPLIT_ROWS,
    SUMMED,
    WHOLE_EXPERTS,
    WITHIN_EXPERTS,
    Choice,
    parse,
)
from lightning_tp_ckpt._parallel.styles import experts, layers
from lightning_tp_ckpt._parallel.styles.attachments import overrides_operators
from lightning_tp_ckpt._parallel.styles.local_style import LocalStyle, Split
from lightning_tp_ckpt._parallel.styles.torch_styles import allow_edits

# By the class of one of torch's styles, and the layouts of its input and output.
_WHOLE, _CUT = (Replicate(),), (Shard(-1),)
_NAMES: dict[object, str] = {
    (ColwiseParallel, _WHOLE, _CUT): "colwise",
    (ColwiseParallel, _WHOLE, _WHOLE): GATHERED_COLUMNS,
    (RowwiseParallel, _CUT, _WHOLE): "rowwise",
    (RowwiseParallel, _WHOLE, _WHOLE): SPLIT_ROWS,
}


def name_of(style: object) -> str | None:
    """Returns the name of the style that does to a linear layer or an embedding what one of torch's does, if any."""
    if type(style) not in (ColwiseParallel, RowwiseParallel) or not vars(style)["use_local_output"]:
        return None
    return _NAMES.get((type(style), vars(style)["input_layouts"], vars(style)["output_layouts"]))


def style_for(module: nn.Module, choice: Choice, degree: int) -> ParallelStyle:
    """Returns the style that carries out the choice, or raises if it does not suit the module. It changes nothing."""
    if not isinstance(choice.style, str):
        return choice.style
    if choice.name == WITHIN_EXPERTS and base_of(module) is not module:
        raise ValueError(f"{choice.path} has adapters, which can only be sharded with {WHOLE_EXPERTS!r}")
    build = _for_layer if choice.name in FOR_LAYERS else _for_block
    style = first_answer(lambda adapter: adapter.style_for(module, choice, degree)) or build(module, choice, degree)
    if style is None:
        kind = type(module).__name__
        raise ValueError(f"the style {choice.style!r} does not apply to {choice.path}, which is a {kind}")
    for name, split in style.splits.items() if isinstance(style, LocalStyle) else ():
        split.check(f"{choice.path}.{name}", parameter := module.get_parameter(name), degree)
        if overrides_operators(parameter):
            kind = type(parameter).__name__
            raise ValueError(f"{choice.path}.{name} is a {kind} with operators of its own; leave it out of the plan")
    return style


def apply_style(module: nn.Module, mesh: DeviceMesh, style: ParallelStyle) -> None:
    parallelize_module(module, mesh, style)
    if isinstance(style, ColwiseParallel | RowwiseParallel):
        module.register_forward_hook(allow_edits)


def _for_layer(module: nn.Module, choice: Choice, degree: int) -> ParallelStyle | None:
    name, ratio = parse(choice.style)
    columns, whole = "colwise" in name, name.endswith(("_output", "_input"))
    layer = base_of(module)
    if isinstance(layer, nn.Embedding) and not ratio:
        layers.refuse_unfit_embedding(layer, choice.path)
        if not columns:
            return _around(module, layers.Vocabulary(layer), choice.path, degree)
        whole = name != "colwise"
    elif name.startswith("embedding") or not layers.is_linear(layer):
        return None
    style = layers.Columns(layer, ratio, whole, choice.heads) if columns else layers.Rows(layer, ratio, whole)
    return _around(module, style, choice.path, degree)


def _around(module: nn.Module, style: LocalStyle, path: str, degree: int) -> LocalStyle:
    """If `module` is a wrapper, extends to it the style of the layer inside."""
    if (layer := base_of(module)) is not module:
        style.wrap_in(module, layer)
        for adapter in () if getattr(style, "on_whole_weights", False) else SHARDING_ADAPTERS:
            adapter.extend_style(module, style, path, degree)
    return style


def _for_block(module: nn.Module, choice: Choice, degree: int) -> ParallelStyle | None:
    name, path = choice.name, choice.path
    if name == "sequence_parallel":
        return layers.OwnTokens(module)
    if name in (WHOLE_EXPERTS, "grouped_gemm") and experts.expert_count(module):
        if other := [key for key, style in choice.parameters.items() if "wise" in style]:
            raise ValueError(f"{path} keeps its experts whole, so {other[0]} cannot be {choice.parameters[other[0]]!r}")
        return _around(module, experts.WholeExperts(base_of(module), path, degree), path, degree)
    splits = {
        key: split
        for key, style in choice.parameters.items()
        if (split := _split_for(style, module.get_parameter(key), f"{path}.{key}".lstrip(".")))
    }
    if name == WITHIN_EXPERTS and experts.expert_count(module):
        return experts.WithinExperts(module, splits, path)
    if name == SUMMED:
        return layers.SummedGradients(splits)
    if name in ("local_params", "all_reduce"):
        summed = [key for key, style in choice.parameters.items() if style == SUMMED]
        return layers.OwnParameters(splits, summed, sum_output=name == "all_reduce")
    return None


def _split_for(style: str, parameter: Tensor, path: str) -> Split | None:
    """As for a linear layer's weight, colwise cuts the last dim but one, and rowwise the last."""
    name, ratio = parse(style)
    if name in ("replicate", SUMMED) or (name == "packed_rowwise" and parameter.ndim == 1):
        return None
    if parameter.ndim and name in ("colwise", "packed_colwise"):
        return Split(max(parameter.ndim - 2, 0), ratio)
    if parameter.ndim and name in ("rowwise", "packed_rowwise"):
        return Split(parameter.ndim - 1, ratio)
    raise ValueError(f"the style {style!r} does not apply to the parameter {path}")
