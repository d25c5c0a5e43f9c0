"""A model that is built on the meta device gets what its initialisers would give it on one device."""

import pytest
import torch
from steps.counting import Collectives
from support import fabrics
from support.models.plain import PLAN, WIDTH, Net, assert_same, weights, world_mesh
from support.ranks import run
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint
from lightning_tp_ckpt._parallel import meta

SQUARE = torch.arange(WIDTH * WIDTH).view(WIDTH, WIDTH).sin()


def rows(weight):
    nn.init.constant_(weight, 3)
    weight[1].zero_()
    weight.data[WIDTH // 2 - 1 :: 2] *= 2


EXACT = {
    "table": lambda weight: weight.data.copy_(SQUARE),
    "identity": nn.init.eye_,
    "rows": rows,
    "scaled": lambda weight: weight.copy_(SQUARE).div_(weight.norm()),
}
RANDOM = {
    "orthogonal": nn.init.orthogonal_,
    "truncated": lambda weight: nn.init.trunc_normal_(weight, a=-1, b=1),
    "assigned": lambda weight: setattr(weight, "data", torch.linalg.qr(torch.randn(WIDTH, WIDTH))[0]),
}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        for name in EXACT | RANDOM:
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False, device="meta"))

    def reset_parameters(self):
        for name, fill in (EXACT | RANDOM).items():
            fill(self.get_submodule(name).weight)


def assert_initialised(found):
    for name, fill in EXACT.items():
        fill(expected := torch.empty(WIDTH, WIDTH))
        assert_same(found[f"{name}.weight"], expected, 1e-6)
    for square in (found["orthogonal.weight"], found["assigned.weight"]):
        assert_same(square @ square.T, torch.eye(WIDTH), 1e-5)
    assert found["truncated.weight"].abs().max() <= 1 and found["truncated.weight"].unique().numel() == WIDTH**2


@pytest.mark.parametrize("style", ["colwise_gather_output", "rowwise_split_input"])
def test_an_initialiser_sees_whole_weights_under_tensor_parallelism_and_fsdp(style):
    def main(_):
        fabric = fabrics.launch(tp_plan=dict.fromkeys(EXACT | RANDOM, style), **fabrics.TWO_BY_TWO, fsdp_size=2)
        return fabrics.weights(fabric.setup(Layers()))

    assert_same(found := run(4, main), found[:1] * 4)
    assert_initialised(found[0])


def test_so_it_does_in_a_load_into_a_model_that_torch_has_sharded():
    def main(_):
        model = parallelize_module(Layers(), world_mesh(), {name: ColwiseParallel() for name in EXACT | RANDOM})
        model.register_buffer("saved", torch.zeros(1))
        load_checkpoint("other.pt", model, strict=False)
        return weights(model)

    torch.save({"saved": torch.ones(1)}, "other.pt")
    assert_initialised(run(2, main)[0])


def test_a_weight_on_some_ranks_alone_leaves_the_others_equal_on_all():
    def main(_):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(2)))
        parallelize_module(model[0], DeviceMesh("cpu", [0, 1]), ColwiseParallel())
        meta.materialize(model, torch.device("cpu"))
        meta.initialize(model, seed=0)
        return model[1].weight.detach()

    assert_same(found := run(3, main), found[:1] * 3)


def test_torchs_own_layers_are_initialised_slice_by_slice():
    def main(_):
        with torch.device("meta"):
            model = apply_tp_plan(Net(), world_mesh(), PLAN)
        model.embed.padding_idx = 1
        meta.materialize(model, torch.device("cpu"))
        with Collectives() as sent:
            meta.initialize(model, seed=0)
        assert not sent.calls
        return weights(model)

    first, second = run(2, main)
    assert_same(first, second)
    assert not first["embed.weight"][1].any() and first["blocks.0.up.weight"].unique().numel() == WIDTH**2
