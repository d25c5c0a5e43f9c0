"""What sharding must know of the models that peft has wrapped. peft is never imported for it."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt._base.hooks import home_of
from lightning_tp_ckpt._base.memory import identity
from lightning_tp_ckpt._integrations.peft import initial_values, styles
from lightning_tp_ckpt._integrations.peft.structure import configs_of, has_adapters, is_lora, is_peft
from lightning_tp_ckpt._parallel.adapters import ShardingAdapter, base_of
from lightning_tp_ckpt._parallel.choices import MatchedPlan
from lightning_tp_ckpt._parallel.styles.by_name import name_of
from lightning_tp_ckpt._parallel.styles.local_style import LocalStyle
from lightning_tp_ckpt._sharding.layout import local, wrap

_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)(?=\.|$)")

_REFUSED = {
    "merge": "be merged in place. Call save_checkpoint with merge_adapters=True",
    "merge_and_unload": "be merged in place. Call save_checkpoint with merge_adapters=True",
    "unload": "be unloaded. Use disable_adapter() to run the base model",
    "inject_adapter": "take another adapter. Add all adapters before the model is sharded",
    "update_layer": "take another adapter. Add all adapters before the model is sharded",
}


class PeftSharding(ShardingAdapter):
    """It must come before the adapters of the libraries whose models peft wraps."""

    def owns_hook(self, hook: object) -> bool | None:
        return home_of(hook).startswith("peft.") or None

    def wrapped_layer(self, module: nn.Module) -> nn.Module | None:
        return next(
            (module._modules[name] for name in ("base_layer", "token_adapter") if name in module._modules), None
        )

    def copies_in(self, module: nn.Module) -> list[nn.Module] | None:
        if "modules_to_save" not in module._modules:
            return None
        return [module.get_submodule("original_module"), *module.get_submodule("modules_to_save").children()]

    def plain_paths(self, plan: MatchedPlan) -> Callable[[str], str] | None:
        if not has_adapters(plan.root):
            return None
        prefixes = []
        for module, path in reversed(plan.paths.items()):  # inner ones first
            if is_peft(module, "PeftModel", "PeftMixedModel"):
                added = "base_model.model." if is_peft(module.base_model, "BaseTuner") else "base_model."
                prefixes.append((f"{path}.".lstrip("."), added))

        def plain(path: str) -> str:
            for outer, added in prefixes:
                if path.startswith(outer + added):
                    path = outer + path.removeprefix(outer + added)
            return _COPY.sub("", path)

        return plain

    def revise(self, plan: MatchedPlan) -> None:
        for module, choice in plan.choices.items():
            if not isinstance(choice.style, str | LocalStyle) and base_of(module) is not module:
                if (name := name_of(choice.style)) is None:  # torch's styles cannot shard a wrapped layer
                    kind = type(choice.style).__name__
                    raise ValueError(f"peft has wrapped {choice.path}, so it takes a style's name and not this {kind}")
                choice.style = name
        if not has_adapters(plan.root):
            return
        modules = list(plan.root.modules())
        if encoders := [type(m).__name__ for m in modules if is_peft(m, "PrefixEncoder", "CartridgeEncoder")]:
            raise ValueError(f"tp_plan does not support peft's prefix tuning: a {encoders[0]} makes keys for all heads")
        _keep_adapters_tied(plan, list(filter(is_lora, modules)))
        plan.afterwards.append(functools.partial(_guard, modules))

    def extend_style(self, wrapper: nn.Module, style: LocalStyle, path: str, degree: int) -> None:
        styles.extend(wrapper, style, path, degree)

    def initialise(self, lineage: Sequence[nn.Module], seed: object) -> bool:
        """A tuner's layer draws all its adapters at once, so the modules that hold them are left alone."""
        for outer, inner in itertools.pairwise(lineage):
            if outer._modules.get("base_layer", inner) is not inner and is_peft(outer, "BaseTunerLayer"):
                return True
        if not is_peft(lineage[-1], "BaseTunerLayer"):
            return False
        initial_values.draw(lineage[-1], next(filter(None, map(configs_of, reversed(lineage))), {}), seed)
        return True

    def after_initialising(self, root: nn.Module, names: Collection[str]) -> None:
        for follower in initial_values.followers(root) if has_adapters(root) else ():
            if follower.name in names:
                follower.follow()


def _keep_adapters_tied(plan: MatchedPlan, layers: list[initial_values.LoraLayer]) -> None:
    """Finds the embeddings and heads that share an adapter's memory, as `ensure_weight_tying` makes them.

    Their parameters are different objects, so sharding parts them, and so would any move.
    """
    tables = {_memory(a): (layer, name) for layer in layers for name, a in layer.lora_embedding_A.items()}
    for head, second in ((layer, b) for layer in layers for b in layer.lora_B.parameters()):
        if _memory(second) in tables:
            embedding, name = tables[_memory(second)]
            if second.device.type != plan.mesh.device_type:
                raise ValueError(
                    f"ensure_weight_tying ties the embedding's adapter {name!r} to the head's, and the move from "
                    f"{second.device.type} to {plan.mesh.device_type} would undo that. Wrap the model on its device, "
                    "or put the embedding into modules_to_save instead of target_modules."
                )
            plan.afterwards.append(functools.partial(_tie_again, embedding, head, name))


def _memory(tensor: Tensor) -> object:
    return identity(local(tensor))[0]  # type: ignore[index]


def _tie_again(embedding: nn.Module, head: nn.Module, name: str) -> None:
    """Makes each rank's part of the head's adapter the transpose of its part of the embedding's."""
    for ours, theirs in (("lora_A", "lora_embedding_B"), ("lora_B", "lora_embedding_A")):
        layer, shared = head.get_submodule(f"{ours}.{name}"), embedding.get_parameter(f"{theirs}.{name}")
        if isinstance(own := layer.get_parameter("weight"), DTensor):
            alias = wrap(local(shared).T, own.device_mesh, own.placements, own.shape)
            layer.weight = nn.Parameter(alias, own.requires_grad)


def _guard(modules: list[nn.Module]) -> None:
    """Makes those of peft's methods that would break a sharded model say so, before they change it."""
    for module in modules:
        if is_peft(module, "BaseTunerLayer", "BaseTuner") and any(isinstance(p, DTensor) for p in module.parameters()):
            refused = {name: advice for name, advice in _REFUSED.items() if hasattr(type(module), name)}
            vars(module).update({name: functools.partial(_refuse, advice) for name, advice in refused.items()})


def _refuse(advice: str, /, *_: object, **__: object) -> NoReturn:
    raise ValueError(f"a peft model that is sharded cannot {advice}.")
