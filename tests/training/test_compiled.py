"""What we put around a step leaves `torch.compile` one graph, and the results of one device."""

import pytest
import torch
import torch.distributed as dist
from support.models.plain import PLAN, Net, SelfSharding, assert_same, fit, tokens, weights, world_mesh
from support.ranks import alone, failure, run
from torch import nn
from torch._dynamo import compiled_autograd

from lightning_tp_ckpt import apply_tp_plan


@pytest.mark.traced
def test_a_manual_step_runs_a_compiled_block_as_one_graph_and_clips_by_torch():
    class Manual(SelfSharding):
        automatic_optimization = False

        def on_train_start(self):
            def forward(x):
                return torch.stack([own_forward(x), x]).mean(0)

            own_forward = self.blocks[0].forward
            if dist.is_initialized():
                forward = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
            self.blocks[0].forward = forward

        def training_step(self, batch, _):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    def main(_=None):
        fit(model := Manual(), max_steps=3)
        assert len(graphs) == dist.is_initialized()
        return weights(model)

    graphs = []
    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.traced
def test_a_compiled_foreach_step_takes_sharded_and_plain_parameters():
    def main(_=None):
        model = Net()
        del model.blocks[1]
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=True)

        def step():
            optimizer.step()

        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), PLAN)
            step = torch.compile(step, backend="eager")
        for batch in tokens(2):
            model.loss(batch).backward()
            step()
            optimizer.zero_grad()
        return weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.traced
@pytest.mark.skipif(torch.__version__ < "2.12", reason="its compiler raises an error of its own under FSDP2")
def test_compiled_autograd_averages_over_replicas_and_is_refused_under_fsdp():
    class Compiling(Net):
        def backward(self, loss):
            with compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()

    def main(_):
        fit(model := Compiling(), {"tensor_parallel_size": 1}, max_steps=2)
        sharded = {"tensor_parallel_size": 1, "fsdp_size": 2}
        return weights(model), failure(fit, Compiling(), sharded, max_steps=1, kind=ValueError)

    result, text = run(2, main)[0]
    fit(truth := Net(), max_steps=2)
    assert_same(result, weights(truth), 1e-4)
    assert text.startswith("compiled autograd skips FSDP2's reduction")
