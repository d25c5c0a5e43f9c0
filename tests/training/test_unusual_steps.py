"""Steps that are more than one forward and one backward pass give one device's weights."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import fabrics
from support.models.plain import PLAN, Net, assert_same, fit, tokens, weights
from support.ranks import alone, run
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

IS_OLD = torch.__version__ < "2.12"
CUT = {"sequence_parallel": True, "loss_parallel": True}
EVERYTHING = CUT | fabrics.TWO_BY_TWO | {"activation_checkpointing": True, "fsdp_size": 2}


def out_of_memory(*_):
    raise MemoryError


class Steps:
    """Each method leaves the gradients for one step. `number` counts the steps."""

    def __init__(self, fabric):
        self.wrapped = fabric.setup(Net())
        self.model = self.wrapped.module
        self.fabric, self.backward, self.batch, self.number = fabric, fabric.backward, None, 0
        self._make_optimizer()

    def _make_optimizer(self):
        self.optimizer = self.fabric.setup_optimizers(torch.optim.SGD(self.model.parameters(), 0.3))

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
        head = (list if IS_OLD else iter)(self.model.head.parameters())
        inputs = [head, self.model.blocks[1].down.weight, [self.model.blocks[0].norm.bias]]
        self.backward(self._loss() + self.model.head.weight.norm(), inputs=inputs[self.number])

    def with_anomaly_detection(self):
        with torch.autograd.detect_anomaly(check_nan=not IS_OLD):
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

    def with_layers_frozen_between_the_passes(self):
        loss = self.model.requires_grad_(True).loss(self.batch)
        self.model.get_submodule(["head", "blocks.1", "blocks.0.up"][self.number]).requires_grad_(False)
        self.backward(loss)
        self.model.requires_grad_(True)

    def with_a_second_pass_through_frozen_layers(self):
        loss = self._loss()
        for parameter in (*self.model.blocks.parameters(), self.model.head.weight):
            parameter.requires_grad = False
        loss = loss + self._loss(3)
        self.model.requires_grad_(True)
        self.backward(loss)

    def after_a_load_that_assigns(self):
        if self.number == 1:
            self._loss()
            self.model.load_state_dict(Net(seed=3).state_dict(), assign=True)
            self._make_optimizer()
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


class StepsUnderOwnFsdp(Steps):
    """The user's `fully_shard` wants its root called, and leaves gathered copies there until the backward pass."""

    def _loss(self, length=6):
        return self.wrapped(self.batch[:, :length]).square().mean()

    def cleared_between_the_passes(self):
        self.backward(self._loss(3))
        loss = self._loss()
        self.model.zero_grad(self.number == 1)
        self.backward(loss)

    def cleared_by_hand_and_clipped_after_a_forward_pass(self):
        self.backward(self._loss(3))
        loss = self._loss()
        for parameter in self.model.parameters():
            parameter.grad = None
        self.backward(loss)
        self._loss()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def with_weights_edited_after_an_evaluation(self):
        with torch.no_grad():
            self._loss()
            for parameter in self.model.parameters() if self.number else self.optimizer.param_groups[0]["params"]:
                (parameter.data if self.number == 1 else parameter).mul_(0.9)
        self.backward(self._loss())

    def after_dropping_what_has_accumulated(self):
        with self.fabric.no_backward_sync(self.wrapped):
            self.backward(self._loss(3))
        (self.optimizer if self.number else self.model).zero_grad(self.number != 1)
        self.backward(self._loss())

    def with_a_forward_pass_before_the_step(self):
        self.backward(self._loss())
        self._loss()

    def with_a_failed_forward_pass_before_the_step(self):
        self.backward(self._loss())
        with self.model.head.register_forward_pre_hook(out_of_memory), pytest.raises(MemoryError):
            self._loss()

    def with_an_optimizer_built_after_a_forward_pass(self):
        self._loss()
        self._make_optimizer()
        self.backward(self._loss())


class FunctionalSteps(Steps):
    def through_other_weights(self):
        scaled = {name: 0.9 * parameter for name, parameter in self.model.named_parameters()}
        self.backward(torch.func.functional_call(self.model, scaled, self.batch).square().mean())


def names_in(kind):
    return [name for name in vars(kind) if not name.startswith("_")]


FOR_ANY_FSDP = [name for name in names_in(Steps) if "failed" in name or "frozen" in name or "assigns" in name]
OWN_FSDP = {"parallelize_fn": fabrics.with_fsdp}
REPLICAS = {"tensor_parallel_size": 1, "tp_plan": None}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CASES = {
    "cut": slow(2, CUT, Steps, []),
    "everything": (4, EVERYTHING, Steps, []),
    "replicas": (4, fabrics.TWO_BY_TWO, FunctionalSteps, []),
    "hsdp": slow(4, REPLICAS | {"fsdp_size": 2}, StepsUnderOwnFsdp, FOR_ANY_FSDP),
    "own fsdp": (2, REPLICAS | OWN_FSDP, StepsUnderOwnFsdp, FOR_ANY_FSDP),
    "own fsdp over a plan": slow(4, fabrics.TWO_BY_TWO | OWN_FSDP, StepsUnderOwnFsdp, FOR_ANY_FSDP),
}


@pytest.mark.parametrize(("world", "options", "kind", "inherited"), CASES.values(), ids=CASES)
def test_under_fabric(world, options, kind, inherited):
    def main(_=None):
        fabric, found = fabrics.launch(**options), {}
        for name in names_in(kind) + inherited:
            steps = kind(fabric)
            for steps.number, batch in enumerate(tokens(3)):
                steps.batch = fabrics.own_rows(fabric, batch)
                getattr(steps, name)()
                steps.optimizer.step()
                steps.optimizer.zero_grad()
            found[name] = fabrics.weights(steps.model)
        return found

    assert_same(run(world, main), [alone(main)] * world, 1e-4)


def test_a_load_that_assigns_keeps_a_tie_under_a_trainer():
    class Rewinding(Net):
        def on_train_batch_start(self, _, number):
            if number == 1:
                self.load_state_dict(Net(tied=True, seed=3).state_dict(), assign=dist.is_initialized())

    def main(_=None):
        fit(model := Rewinding(tied=True), {"tp_plan": PLAN, "fsdp_size": 2} | fabrics.TWO_BY_TWO, max_steps=3)
        return weights(model)

    assert_same(run(4, main), [alone(main)] * 4, 1e-4)


@pytest.mark.skipif(IS_OLD, reason="its autograd looks for NaNs past a subclass of DTensor")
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
