"""Guards tensors that are tied only by their memory, as after `a.weight.data = b.weight.data`. Sharding parts them."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.memory import is_plain
from lightning_tp_ckpt._base.names import named_tensors
from lightning_tp_ckpt._parallel.successors import refuse_gradients
from lightning_tp_ckpt._sharding.layout import local


def aliases_in(model: nn.Module) -> list[tuple[str, str]]:
    """Names pairs of different parameters or buffers that have an element in common."""
    tensors = [(name, t) for name, t in named_tensors(model).items() if is_plain(t) and t.numel()]
    pairs, end, widest = [], 0, ("", Tensor())
    for name, tensor in sorted(tensors, key=lambda entry: entry[1].data_ptr()):
        if (start := tensor.data_ptr()) < end and tensor is not widest[1]:
            pairs.append((widest[0], name))
        if (own_end := start + (tensor.nbytes if tensor.is_contiguous() else 1)) > end:  # others may lie in its gaps
            end, widest = own_end, (name, tensor)
    return pairs


def refuse_training_apart(model: nn.Module, aliases: list[tuple[str, str]]) -> None:
    """Makes it an error to train those that sharding has parted. They are still right for inference."""
    now = named_tensors(model) if aliases else {}
    for first, second in aliases:
        pair = [now[name] for name in (first, second) if name in now]
        # An adapter may have tied the shards again, as peft's does for `ensure_weight_tying`.
        is_parted = len({local(tensor).untyped_storage() for tensor in pair}) == 2
        if is_parted and any(isinstance(tensor, DTensor) for tensor in pair):
            for tensor in pair:
                refuse_gradients(
                    tensor,
                    f"{first} and {second} shared their memory, and sharding has parted them. To tie them, make them "
                    "one parameter, as by `head.weight = embed.weight`, or take the view in `forward`. Else clone one.",
                )
