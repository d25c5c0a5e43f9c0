"""What sharding must know of transformers' models: their plans, their own kinds of layers, and their initialisers."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._integrations.transformers.caches import skip_unasked_caches
from lightning_tp_ckpt._integrations.transformers.methods import guard_methods
from lightning_tp_ckpt._integrations.transformers.models import is_model, models_in
from lightning_tp_ckpt._integrations.transformers.pretrained import adapt_save_pretrained
from lightning_tp_ckpt._parallel import meta
from lightning_tp_ckpt._parallel.adapters import ShardingAdapter, base_of
from lightning_tp_ckpt._parallel.choices import WHOLE_EXPERTS, WITHIN_EXPERTS, Choice
from lightning_tp_ckpt._parallel.styles.experts import WithinExperts, expert_count
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, LocalStyle, Split

_INITIALISED = "_is_hf_initialized"
_CAPTURING = "transformers.utils.output_capturing"  # its hooks collect what `output_attentions` and its like ask for


class TransformersSharding(ShardingAdapter):
    def transposed_width(self, layer: nn.Module) -> str | None:
        return "nf" if any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__) else None

    def plan(self, root: nn.Module) -> dict[str, str] | None:
        plans = {prefix: model._tp_plan or {} for prefix, model in models_in(root).items()}
        return {prefix + pattern: style for prefix, plan in plans.items() for pattern, style in plan.items()} or None

    def style_for_experts(self, module: nn.Module, degree: int) -> str | None:
        if not _declares_layout(module):
            return None
        is_uneven = expert_count(module) % degree and not getattr(module, "has_post_expert_norm", False)
        return WITHIN_EXPERTS if is_uneven else WHOLE_EXPERTS

    def portable_settings(self, config: object) -> dict[str, object]:
        is_portable = getattr(config, "_attn_implementation", None) in (None, "eager", "sdpa")
        return {} if is_portable else {"_attn_implementation": "eager"}

    def completes(self, block: nn.Module) -> bool | None:
        homes = (kind.__module__ for kind in type(block).__mro__)
        return any(home.startswith(("transformers.", "transformers_modules.")) for home in homes) or None

    def implied_style(self, module: nn.Module) -> str | None:
        return WITHIN_EXPERTS if _declares_layout(module) else None

    def style_for(self, module: nn.Module, choice: Choice, degree: int) -> LocalStyle | None:
        if choice.name == "mla_kv_a_proj":
            return _SharedRotaryKey(choice)
        if choice.name == WITHIN_EXPERTS and getattr(module, "has_post_expert_norm", False):
            raise ValueError(f"{choice.path} normalises each expert's whole output, so it needs 'ep_dispatch_experts'")
        if choice.name == WITHIN_EXPERTS and _declares_layout(module):  # it knows its cuts better than the plan does
            return WithinExperts(module, _declared_splits(module, choice.path, degree), choice.path)
        return None

    def after_sharding(self, root: nn.Module, mesh: DeviceMesh) -> None:
        adapt_save_pretrained(root, mesh)
        skip_unasked_caches(root)
        guard_methods(root)

    def owns_hook(self, hook: object) -> bool | None:
        return home_of(hook) == _CAPTURING or None

    def records_heads(self) -> bool | None:
        collected = sys.modules[_CAPTURING]._active_collector.get() if _CAPTURING in sys.modules else None
        return any("attentions" in key for key in collected or ()) or None

    def initialise(self, lineage: Sequence[nn.Module], seed: object) -> bool:
        """Lets the innermost model initialise the module, unless that has an initialiser of the user's."""
        module, owner = lineage[-1], next(filter(is_model, reversed(lineage)), None)
        if owner is None or "reset_parameters" in vars(module):
            return False
        if (reset := meta.reset_method(module)) is not None:
            if not reset.__module__.startswith(("torch.", "transformers.")):
                return False
            reset()
        owner._init_weights(module)
        if module._non_persistent_buffers_set:  # for `refill_emptied`
            vars(module)[_INITIALISED] = True
        return True

    @torch.no_grad()
    def refill_emptied(self, root: nn.Module) -> None:
        """transformers marks each module that it has initialised, and on the meta device it initialises none."""
        for owner in reversed(list(filter(is_model, root.modules()))):  # inner ones first
            for module in owner.modules():
                if vars(module).get(_INITIALISED) or not type(module).__module__.startswith("transformers"):
                    continue
                buffers = map(module._buffers.get, module._non_persistent_buffers_set)
                real = [t for t in buffers if t is not None and not (t.is_meta or t.is_inference())]
                if unwritten := [buffer for buffer in real if not buffer._version]:
                    with meta.showing_only(module, unwritten):
                        owner._init_weights(module)
                    vars(module)[_INITIALISED] = True


class _SharedRotaryKey(LocalStyle):
    """Sums the gradient of the last outputs of latent attention's projection, which are a part of every head's key."""

    def __init__(self, choice: Choice) -> None:
        super().__init__({})
        if not isinstance(width := getattr(choice.parent, "qk_rope_head_dim", None), int):
            raise ValueError(f"'mla_kv_a_proj' needs the parent of {choice.path} to have a qk_rope_head_dim")
        self._width = width

    def _after(self, module: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        if not self._width:
            return output
        latent, rotary = output.split([output.shape[-1] - self._width, self._width], -1)
        return torch.cat([latent, self.fan_out(rotary)], -1)


def _declares_layout(module: nn.Module) -> bool:
    """Whether it is one of transformers' modules of experts, which say how their weights are laid out."""
    return hasattr(base_of(module), "is_concatenated") and expert_count(module) > 0


def _declared_splits(experts: Any, path: str, degree: int) -> dict[str, Split]:
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    if (hidden := experts.down_proj.shape[inputs]) % degree:
        raise ValueError(f"the experts of {path} have {hidden} hidden features, which cannot be cut in {degree}")
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    ratio = (1, 1) if experts.has_gate and experts.is_concatenated else ()  # otherwise gate and up alternate
    bias = {f"{up}_bias": Split(1, ratio)} if experts.has_bias else {}
    return {up: Split(outputs, ratio), "down_proj": Split(inputs)} | bias
