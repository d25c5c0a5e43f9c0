"""A model's modules, or an optimizer's parameters, may come from a set, whose order differs between processes."""

import pytest
import torch
from support.models.plain import PLAN, Net, assert_same, fit, saved, weights, world_mesh
from support.ranks import alone, failure, run
from torch import nn

from lightning_tp_ckpt import apply_tp_plan

LAYOUT = {"tensor_parallel_size": 2, "tp_plan": PLAN}


class Rotated(Net):
    def __init__(self, kind, turn=0):
        super().__init__()
        self.kind, self.turn = kind, turn

    def configure_optimizers(self):
        matrices, turn = [p for p in self.parameters() if p.ndim == 2], self.global_rank + self.turn
        return self.kind(matrices[turn:] + matrices[:turn], lr=0.01)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_it_trains_saves_and_resumes_as_on_one_device(kind):
    def one_device():
        fit(Rotated(kind), max_epochs=1, gradient_clip_val=0.1, save="one.ckpt")
        fit(model := Rotated(kind), max_epochs=2, gradient_clip_val=0.1)
        return weights(model)

    def main(_):
        fit(Rotated(kind), LAYOUT, max_epochs=1, gradient_clip_val=0.1, save="a.ckpt")
        fit(model := Rotated(kind, turn=1), LAYOUT, "a.ckpt", max_epochs=2, gradient_clip_val=0.1)
        return weights(model)

    assert_same(run(4, main), [alone(one_device)] * 4, 1e-4)
    assert_same(*(saved(name)["optimizer_states"][0]["state"] for name in ("a.ckpt", "one.ckpt")), 1e-4)


def test_an_optimizer_that_may_have_noted_the_order_is_refused():
    class Own(torch.optim.SGD):
        pass

    text = run(2, lambda _: failure(fit, Rotated(Own), LAYOUT, max_steps=1, kind=ValueError))[0]
    assert text.startswith("the ranks list the parameters of Own in different orders")


def test_modules_in_another_order_are_refused():
    def built(rank):
        model = Net()
        model.tasks = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("ab", "ba")[rank]})
        return model

    def main(rank):
        texts = {failure(fit, built(rank), layout, kind=ValueError) for layout in (LAYOUT, {"tensor_parallel_size": 1})}
        return texts | {failure(apply_tp_plan, built(rank), world_mesh(), PLAN, kind=ValueError)}

    (text,) = run(2, main)[0]
    assert "one lists tasks.a.weight where another lists tasks.b.weight" in text
