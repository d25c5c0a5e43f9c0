"""A view that cuts across the shards holds a gathered copy. It must follow its weight as a view on one device does."""

import pytest
import torch.distributed as dist
from support.fabrics import whole
from support.models.plain import PLAN, Net, assert_same, fit, saved, trainer, weights
from support.ranks import run
from torch import nn

from lightning_tp_ckpt import iter_weights

LAYOUTS = pytest.mark.parametrize("strategy", [{"tp_plan": PLAN}, {"tensor_parallel_size": 1, "fsdp_size": 2}])


def views_of(weight):
    return [weight.data[:3], weight.data[9], weight.data.view(-1), weight.detach().diagonal(), weight.data.t()]


class Keeping(Net):
    def on_train_start(self):
        self.views = views_of(self.head.weight)
        self.register_buffer("rows", self.head.weight.data[5:9])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["views"] = self.views


@LAYOUTS
def test_saves_and_streams_have_its_present_values(strategy):
    def main(_):
        fit(model := Keeping(), strategy, max_epochs=1, save="a.ckpt")
        return {name: tensor.clone() for name, tensor in iter_weights(model)}, model.rows.to_local()

    fit(model := Keeping(), max_epochs=1)
    assert_same(run(2, main), [(weights(model), model.rows)] * 2, 1e-5)
    assert_same([saved("a.ckpt")[key] for key in ("state_dict", "views")], [weights(model), model.views], 1e-5)


@LAYOUTS
def test_a_load_reaches_views_and_moves_the_versions_that_caches_go_by(strategy):
    def main(_=None):
        fit(model := Net(), strategy, max_epochs=1)
        views, versions = views_of(model.head.weight), [p._version for p in model.parameters()]
        trainer(strategy).test(model, ckpt_path="a.ckpt", verbose=False)
        assert all(p._version > version for p, version in zip(model.parameters(), versions, strict=True))
        return whole(views)

    fit(Net(seed=1), max_epochs=1, save="a.ckpt")
    assert_same(run(2, main), [main()] * 2)


@pytest.mark.parametrize("cut", [lambda w: w.data[:10], lambda w: w[1:11]], ids=["of data", "of the parameter"])
def test_a_parameter_that_is_made_of_one_is_trained(cut):
    class Truncated(Net):
        def loss(self, batch):
            return super().loss(batch % 10)

        def configure_optimizers(self):
            self.head.weight = nn.Parameter(cut(self.head.weight))
            return super().configure_optimizers()

    def main(_=None):
        fit(model := Truncated(), {"tp_plan": PLAN}, max_epochs=1, save="a.ckpt" if dist.is_initialized() else None)
        return weights(model)

    assert_same([*run(2, main), saved("a.ckpt")["state_dict"]], [main()] * 3, 1e-5)
