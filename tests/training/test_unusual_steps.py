"""Steps that are more than one forward and one backward pass give one device's weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import fabrics
from support.models.plain import PLAN, Net, assert_same, fit, tokens, weights
from support.ranks import alone, run
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CUT = {"sequence_parallel": True, "loss_parallel": True}
EVERYTHING = CUT | fabrics.TWO_BY_TWO | {"activation_checkpointing": True, "fsdp_size": 2}


def out_of_memory(*_):
    raise MemoryError


class Steps:
    """Each method leaves the gradients for one step. `number` counts the steps."""

    def __init__(self, fabric):
        self.model = fabric.setup(Net()).module
        self.optimizer = fabric.setup_optimizers(torch.optim.SGD(self.model.parameters(), 0.3))
        self.backward, self.batch, self.number = fabric.backward, None, 0

    def _loss(self, length=6, order=(0, 1)):
        x = self.model.embed(batch := self.batch[:, :length])
        for number in order:
            x = self.model.blocks[number](x)
        return F.cross_entropy(self.model.head(x).flatten(0, 1), batch.flatten())

    def _fail_in_backward(self, backward):
        layer = self.model.get_submodule(["head", "blocks.1.drop", "blocks.0.norm"][self.number])
        self.backward(self._loss(2))
        with layer.register_forward_hook(lambda _, args, output: output.register_hook(out_of_memory) and None):
            loss = self.model.loss(self.batch)
        with pytest.raises(MemoryError):
            backward(loss)

    def after_a_failed_forward_pass(self):
        layer = self.model.get_submodule(["blocks.1.down", "blocks.0.norm", "head"][self.number])
        with layer.register_forward_pre_hook(out_of_memory), pytest.raises(MemoryError):
            self.model(self.batch)
        self.backward(self._loss())

    def after_a_failed_backward_pass(self):
        self._fail_in_backward(self.backward)
        self.model.zero_grad()
        self.backward(self._loss())

    def after_a_failed_backward_pass_that_fabric_has_not_seen(self):
        self._fail_in_backward(torch.Tensor.backward)
        self.optimizer.zero_grad()
        self.backward(self._loss())

    def for_some_parameters(self):
        inputs = [self.model.head.parameters(), self.model.blocks[1].down.weight, [self.model.blocks[0].norm.bias]]
        self.backward(self._loss() + self.model.head.weight.norm(), inputs=inputs[self.number])

    def with_anomaly_detection(self):
        with torch.autograd.detect_anomaly():
            self.backward(self._loss())

    def with_passes_in_any_order(self):
        first, second, _ = self._loss(), self._loss(3), self._loss(2)
        self.backward(first, retain_graph=True)
        self.backward(second + first)

    def with_blocks_repeated_and_skipped(self):
        self.backward(self._loss(order=[(1,), (0, 1, 0, 0), ()][self.number]))

    def with_no_token_and_one(self):
        self.backward(self.model(self.batch[:0]).sum() + self._loss(1))

    def with_layers_that_thaw(self):
        self.model.blocks.requires_grad_(self.number > 0)
        self.model.embed.requires_grad_(self.number != 1)
        self.backward(self._loss())

    def from_the_gradient_of_the_logits(self):
        detached = (logits := self.model(self.batch)).detach().requires_grad_()
        F.cross_entropy(detached.flatten(0, 1), self.batch.flatten()).backward()
        logits.backward(detached.grad)

    def in_a_thread(self):
        with ThreadPoolExecutor(1) as pool:
            self.backward(pool.submit(self._loss).result())

    def all_recomputed(self):
        zero = torch.zeros((), requires_grad=True)
        self.backward(checkpoint(lambda zero: self._loss() + zero, zero, use_reentrant=self.number == 1))


@pytest.mark.parametrize(("world", "options"), [(2, CUT), (4, EVERYTHING)], ids=["cut", "everything"])
def test_under_fabric(world, options):
    def main(_=None):
        fabric, found = fabrics.launch(**options), {}
        for name in (name for name in vars(Steps) if not name.startswith("_")):
            steps = Steps(fabric)
            for steps.number, batch in enumerate(tokens(3)):
                steps.batch = fabrics.own_rows(fabric, batch)
                getattr(steps, name)()
                steps.optimizer.step()
                steps.optimizer.zero_grad()
            found[name] = fabrics.weights(steps.model)
        return found

    assert_same(run(world, main), [alone(main)] * world, 1e-4)


def test_a_trainer_that_detects_anomalies_trains_and_finds_a_nan_in_one_shard():
    class Poisoned(Net):
        def loss(self, batch):
            scale = torch.ones(self.head.weight.shape).index_fill(0, torch.tensor(0), 0)
            return super().loss(batch) + (self.head.weight.square() * scale).sqrt().sum()

    def main(_=None):
        fit(model := Net(), {"tp_plan": PLAN}, max_steps=2, detect_anomaly=True)
        found = weights(model)
        with pytest.raises(RuntimeError, match="returned nan values"):
            fit(Poisoned(), {"tp_plan": PLAN}, max_steps=1, detect_anomaly=True)
        return found

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)
