"""A sharded layer that gets other weights, or another class, computes what one device does or names the obstacle."""

import pytest
import torch
from support import fabrics
from support.models.changing import SLOW_IF_COMPILED
from support.models.plain import PLAN, WIDTH, Net, assert_same, tokens
from support.ranks import alone, run
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F


class Normalised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias).softmax(-1)


def replace(layer, name, change):
    setattr(layer, name, nn.Parameter(change(getattr(layer, name).detach())))


def extend_by_mean(model):
    for layer in (model.embed, model.head):
        replace(layer, "weight", lambda weight: torch.cat([weight, weight.mean(0, keepdim=True).expand(3, -1)]))


def prune(model):
    block, kept = model.blocks[0], torch.tensor([0, 1, 2, 5, 6, 7])
    replace(block.up, "weight", lambda weight: weight[kept])
    replace(block.up, "bias", lambda bias: bias[kept])
    replace(block.down, "weight", lambda weight: weight[:, kept])


CHANGES = [
    extend_by_mean,
    prune,
    lambda model: replace(model.blocks[1].up, "weight", lambda weight: weight.flip(0)),
    lambda model: replace(model.blocks[1].down, "weight", lambda _: model.blocks[1].up.weight.detach().clone()),
    lambda model: replace(model.blocks[1].down, "bias", lambda _: model.blocks[1].up.bias.detach().clone()),
    lambda model: setattr(model.blocks[1].up, "__class__", Normalised),
]


@pytest.mark.parametrize("options", SLOW_IF_COMPILED)
def test_weights_that_are_computed_from_sharded_ones_take_their_place(options):
    def main(_=None):
        model, found = (fabric := fabrics.launch(tp_plan=PLAN, **options)).setup(Net()), []
        for change in CHANGES:
            change(model.module)
            fabric.backward((output := model(tokens()[0])).square().mean())
            found.append(fabrics.whole([output, [parameter.grad for parameter in model.parameters()]]))
            model.zero_grad()
        return found

    assert_same(run(2, main, deadline=300), [alone(main)] * 2, 1e-5)


def test_torchs_attention_may_get_another_class():
    class Squashed(nn.MultiheadAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)[0].tanh(), None

    def main(_=None):
        torch.manual_seed(0)
        layer, inputs = nn.TransformerEncoderLayer(WIDTH, 2, dropout=0.0), torch.randn(3, 2, WIDTH)
        model = (fabric := fabrics.launch(tp_plan="auto")).setup(layer)
        model(inputs)
        layer.self_attn.__class__ = Squashed
        fabric.backward((output := model(inputs))[..., 0].sum())
        is_sharded = isinstance(layer.self_attn.in_proj_weight, DTensor)
        return is_sharded, fabrics.whole([output, [parameter.grad for parameter in model.parameters()]])

    assert_same(run(2, main), [(True, alone(main)[1])] * 2, 1e-5)


def test_what_cannot_be_followed_is_named():
    def main(_):
        model = fabrics.launch(tp_plan=PLAN).setup(Net())
        model.embed.max_norm = WIDTH**0.5
        with pytest.raises(ValueError, match="an embedding in the plan uses max_norm"):
            model(tokens()[0])
        model = fabrics.launch(tensor_parallel_size=1, tp_plan=None, fsdp_size=2).setup(Net())
        extend_by_mean(model.module)
        with pytest.raises(RuntimeError, match=r"embed.weight is under FSDP2, which would ignore the tensor"):
            model(tokens()[0])

    run(2, main)
