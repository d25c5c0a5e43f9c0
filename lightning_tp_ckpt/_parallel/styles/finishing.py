"""What the styles need to know of each other, once a whole model has been sharded."""

from torch import nn

from lightning_tp_ckpt._base.names import named_parameters, prefixed_modules
from lightning_tp_ckpt._parallel.sequence.switch import cut_sequences
from lightning_tp_ckpt._parallel.styles.hooks import show_under_torch_styles
from lightning_tp_ckpt._parallel.styles.layers import Columns, Rows, SummedGradients
from lightning_tp_ckpt._parallel.styles.local_style import owner_of, style_of
from lightning_tp_ckpt._parallel.ties import TieKeeper


def finish_styles(ties: TieKeeper, *, sequence_parallel: bool) -> None:
    """Every rank of the tensor-parallel mesh must call it, after all have sharded the model without an error."""
    if ties.mesh.size() == 1:
        return
    hooked, parents = {}, set()
    for prefix, module in prefixed_modules(ties.model):
        if style_of(module) is not None:
            parents.add(prefix[:-1].rpartition(".")[0])
        elif hooks := ties.older_hooks.get(module):
            hooked[prefix] = module, hooks
    show_under_torch_styles(hooked, ties.mesh)
    for parent in parents:
        _share_sums(ties.model.get_submodule(parent))
    if sequence_parallel:
        cut_sequences(ties.model)


def _share_sums(parent: nn.Module) -> None:
    """Lets a colwise layer sum, with its input's gradient, those of the replicated parameters of its neighbours."""
    styles = {layer: style for layer in parent.children() if (style := style_of(layer)) is not None}
    columns = [style for style in styles.values() if isinstance(style, Columns) and not style.whole]
    adapted = {
        layer: s for layer, s in styles.items() if isinstance(s, Columns | Rows) and s.layer_path and not s.whole
    }
    summed = {layer: style for layer, style in styles.items() if isinstance(style, SummedGradients)}
    company = [
        (layer, *owner_of(layer, path))
        for layer, style in (adapted | summed).items()
        for path in named_parameters(layer)
        if path not in style.splits
    ]
    for style in columns:
        style.company, style.casts = company, not adapted
