"""Cuts torch's `nn.MultiheadAttention` by heads, and makes up for the fast path of `nn.TransformerEncoder`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords, LocalStyle, Split

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def is_multihead(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward


class MultiheadHeads(LocalStyle):
    """Computes the module's attention on this rank's heads. The weights of attention that it returns are whole."""

    def __init__(self, module: nn.Module, degree: int) -> None:
        packed = Split(0, (1, 1, 1) if module.get_submodule("out_proj").weight.shape[1] % degree == 0 else ())  # type: ignore[index]
        splits = {"in_proj_weight": packed, "in_proj_bias": packed, "bias_k": Split(2), "bias_v": Split(2)}
        splits |= dict.fromkeys(_SEPARATE, Split(0)) | {"out_proj.weight": Split(1)}
        super().__init__({name: splits[name] for name, _ in module.named_parameters() if name in splits})

    def _run(self, module: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Tensor, Tensor | None]:
        """Runs a `forward` that the module has been given since, as by another class, on whole weights."""
        return self._attend(module, *args, **kwargs) if is_multihead(module) else self._run_whole(module, args, kwargs)

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
        is_batched, is_sequence_first = query.ndim == 3, query.ndim == 3 and not module.batch_first
        q, k, v = (
            x.transpose(0, 1) if is_sequence_first else x if is_batched else x[None]
            for x in self._project(module, query, key, value)
        )
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = self._mask(module, q, None if is_causal else attn_mask, key_padding_mask)
        extra = [[self.local(module, name) for name in ("bias_k", "bias_v")]] if module.bias_k is not None else []
        for more_k, more_v in extra + [[q.new_zeros(1, 1, q.shape[-1])] * 2] * module.add_zero_attn:
            k, v = (torch.cat([x, more.expand(x.shape[0], 1, -1)], 1) for x, more in ((k, more_k), (v, more_v)))
            mask = None if mask is None else F.pad(mask, (0, 1))
        q, k, v = (x.unflatten(-1, (-1, module.head_dim)).transpose(1, 2) for x in (self.marked(q), k, v))
        rate, weights = module.dropout if module.training else 0.0, None
        if need_weights:
            scores = q * module.head_dim**-0.5 @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate)
            heads, weights = weights @ v, self.unmarked(weights)
            if average_attn_weights:
                weights = self.sum(weights.sum(1)) / module.num_heads
            else:
                weights = self.gather(weights, module.num_heads, 1)
            weights = weights if is_batched else weights[0]
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal)
        heads = self.unmarked(heads).transpose(1, 2).flatten(2)
        heads = heads.transpose(0, 1) if is_sequence_first else heads if is_batched else heads[0]
        output, bias = self.sum(F.linear(heads, self.local(module, "out_proj.weight"))), module.out_proj.bias
        return output if bias is None else output + bias.to(output.dtype), weights

    def _project(self, module: Any, *inputs: Tensor) -> list[Tensor]:
        def fanned(x: Tensor) -> Tensor:
            return self.fan_out_input(x, [])[0]

        bias = None if module.in_proj_bias is None else self.local(module, "in_proj_bias")
        if module.in_proj_weight is None:
            weights = [self.local(module, name) for name in _SEPARATE]
        elif inputs[0] is inputs[1] is inputs[2]:
            return list(F.linear(fanned(inputs[0]), self.local(module, "in_proj_weight"), bias).chunk(3, -1))
        else:
            weights = list(self.local(module, "in_proj_weight").chunk(3))
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return [F.linear(fanned(x), weight, part) for x, weight, part in zip(inputs, weights, biases, strict=True)]

    def _mask(self, module: Any, q: Tensor, scores: Tensor | None, padding: Tensor | None) -> Tensor | None:
        """Joins the two masks into one that is added to this rank's scores."""

        def additive(mask: Tensor) -> Tensor:
            return mask if mask.is_floating_point() else q.new_zeros(mask.shape).masked_fill(mask, -torch.inf)

        if scores is not None:
            scores = additive(scores)
            is_per_head = scores.ndim == 3
            scores = self.cut(scores.unflatten(0, (-1, module.num_heads)), 1) if is_per_head else self.fan_out(scores)
        if padding is None:
            return scores
        padding = self.fan_out(additive(padding)).view(q.shape[0], 1, 1, -1)
        return padding if scores is None else scores + padding


class ZerosForPadding(LocalStyle):
    """Makes an `nn.TransformerEncoder` give what its fast path would, which torch does not take on sharded weights."""

    def _forward(self, module: Any, args: Arguments, kwargs: Keywords) -> Any:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        padding, norm = given.get("src_key_padding_mask"), module.norm or nn.Identity()
        if padding is not None and _would_nest(module, given["src"], given.get("mask"), padding.bool()):
            self.swap(module, "norm", lambda output: norm(output.masked_fill(padding.bool()[..., None], 0)))
        self.swap(module, "use_nested_tensor", False)
        return super()._forward(module, args, kwargs)


def _would_nest(encoder: Any, inputs: Tensor, mask: Tensor | None, padding: Tensor) -> bool:
    """Whether one device would leave out the padding, whose outputs are then zeros."""
    first = encoder.layers[0]
    if first.training or not encoder.use_nested_tensor or inputs.ndim != 3 or mask is not None:
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (inputs, *first.parameters())):
        return False
    if torch.is_autocast_enabled() or torch.compiler.is_compiling() or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not encoder.mask_check or bool((padding[:, 1:] >= padding[:, :-1]).all())
