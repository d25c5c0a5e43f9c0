"""What was attached to a parameter or a module before sharding still works after it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.models.plain import PLAN, Net, assert_same, fit, shard, tokens, trainer, weights, world_mesh
from support.models.tiny import tiny_model
from support.models.twins import assert_close, results
from support.ranks import alone, logged, run
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_tp_ckpt import apply_tp_plan

MLPS = {"model.layers.*.mlp.[gu]*_proj": "colwise", "model.layers.*.mlp.down_proj": "rowwise"}


class Slow(nn.Parameter):
    factor = 0.1

    @property
    def rate(self):
        return self.factor * self.shape[0]


class Tagged(Net):
    """Its optimizer's groups follow from attributes and classes, and its gradients from hooks."""

    def __init__(self, how=None):
        super().__init__()
        self.how, self.steps = how, []
        first, second = self.blocks
        first.down.weight = Slow(first.down.weight.data)
        first.norm.weight = Slow(first.norm.weight.data)
        for parameter in (first.up.weight, second.norm.weight, self.embed.weight):
            parameter.skip_decay = True
            parameter.register_hook(
                lambda grad: grad * torch.linspace(0, 1, grad.shape[0]).view(-1, *[1] * (grad.ndim - 1))
            )
            parameter.register_post_accumulate_grad_hook(lambda p: self.steps.append(p.grad.shape))
        self.handle = second.up.weight.register_hook(torch.zeros_like)

    def configure_model(self):
        if self.how in ("torch", "both"):
            shard(self, self.device_mesh["tensor_parallel"])
        for block in self.blocks if self.how in ("fsdp", "both") else ():
            fully_shard(block, mesh=self.device_mesh["data_parallel"])
        self.handle.remove()
        self.to(torch.float64)

    def configure_optimizers(self):
        groups = [
            {
                "params": [p],
                "lr": p.rate if isinstance(p, Slow) else 0.3,
                "weight_decay": 0.5 - hasattr(p, "skip_decay") / 2,
            }
            for p in self.parameters()
        ]
        return torch.optim.SGD(groups)


def test_attributes_hooks_and_classes_of_parameters_survive_any_sharding():
    def train(how=None, **strategy):
        fit(model := Tagged(how), strategy, max_steps=2)
        return weights(model), sorted(model.steps)

    def main(_):
        found = [train(tp_plan=PLAN), train("torch"), train("fsdp", data_parallel_size=2), train("both")]
        with torch.device("meta"):
            model = Tagged()
        fit(model, {"tp_plan": PLAN}, max_steps=1)
        assert len(model.steps) == 3 and model.embed.weight.skip_decay
        assert [name for name, p in model.named_parameters() if isinstance(p, Slow)] == [
            "blocks.0.norm.weight",
            "blocks.0.down.weight",
        ]
        return found

    truth, steps = alone(train)
    for found, found_steps in run(2, main)[0]:
        assert_same(found, truth, 1e-6)
        assert found_steps == steps


def watched(model, layers, backward=True):
    """Hooks that record what they see, and that change it by position."""
    model.seen = seen = {}

    def ramp(name, tensor):
        seen[name] = tensor.detach().clone()
        return tensor * torch.linspace(0.5, 1.5, tensor.shape[-1])

    for name in layers:
        layer = model.get_submodule(name)
        layer.register_forward_hook(lambda _, args, output, name=name: ramp(f"{name} output", output))
        layer.register_forward_hook(lambda _, args, output, name=name: seen.update({name: args[0].detach().clone()}))
        if backward and isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda _, args, name=name: ramp(f"{name} input", args[0]))
            layer.register_forward_pre_hook(lambda _, args, named: ((args[0].flip(-1),), named), with_kwargs=True)
            layer.register_full_backward_pre_hook(lambda _, out, name=name: (ramp(f"{name} behind", out[0]),))
            layer.register_full_backward_hook(lambda _, into, out, name=name: (ramp(f"{name} before", into[0]),))
    return model


def test_the_hooks_of_a_layer_see_and_change_whole_values():
    def compare(build, shard_it, compute):
        sharded, model = shard_it(build()), build()
        assert_close(results(sharded, compute) | sharded.seen, results(model, compute) | model.seen)

    def main(_):
        mesh, ids, layers = world_mesh(), tokens()[0], ["embed", "blocks.0.up", "blocks.0.down", "head"]
        for sequence_parallel in (False, True):
            compare(
                lambda: watched(Net(hidden=7), layers),
                partial(apply_tp_plan, mesh=mesh, plan=PLAN, sequence_parallel=sequence_parallel),
                lambda m: m(ids),
            )
        compare(
            lambda: watched(tiny_model("llama", num_key_value_heads=1), ["model.layers.0.self_attn.k_proj"]),
            lambda model: apply_tp_plan(model, mesh, "auto"),
            lambda model: model(ids).logits,
        )

        class Own(Net):
            def configure_model(self):
                if dist.is_initialized():
                    shard(self, self.device_mesh["tensor_parallel"])

        def by_torch(model):
            trainer({}, limit_test_batches=1).test(model, verbose=False)
            return model

        compare(lambda: watched(Own(vocab=14), layers, backward=False), by_torch, lambda model: model(ids))

    run(2, main)


def test_a_block_gathers_for_a_hook_between_its_layers():
    def main(_):
        for inner, plan in (("mlp.act_fn", "auto"), ("self_attn.q_norm", "auto"), ("mlp.act_fn", MLPS)):
            model, sharded = (watched(tiny_model("qwen3"), [f"model.layers.1.{inner}"]) for _ in range(2))
            apply_tp_plan(sharded, world_mesh(), plan)
            with logged() as lines:
                found, truth = (results(m, lambda m: m(tokens()[0]).logits) | m.seen for m in (sharded, model))
            assert_close(found, truth)
            assert sum("has a hook, which must see whole values" in line for line in lines) == (dist.get_rank() == 0)

    run(2, main)


def test_a_hook_that_only_one_rank_has_sees_whole_values_and_nothing_hangs():
    def main(rank):
        model, widths = Net(), []
        if rank == 0:
            model.blocks[0].up.register_forward_hook(lambda _, args, output: widths.append(output.shape[-1]))
        apply_tp_plan(model, world_mesh(), PLAN)(tokens()[0]).sum().backward()
        return widths

    assert run(2, main) == [[8], []]


def test_pickling_a_sharded_module_is_refused_with_the_remedy():
    def main(_):
        model = apply_tp_plan(Net(), world_mesh(), PLAN)
        for module in (model, model.blocks[0], model.head):
            with pytest.raises(TypeError, match="cannot be pickled. Write its weights with save_checkpoint"):
                torch.save(module, "module.pt")

    run(2, main)


def test_a_parameter_with_operators_of_its_own_is_refused_by_name():
    class Quantised(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

    def main(_):
        model = Net()
        model.head.weight = Quantised(model.head.weight.data)
        with pytest.raises(ValueError, match="head.weight is a Quantised with operators of its own"):
            apply_tp_plan(model, world_mesh(), PLAN)

    run(2, main)
