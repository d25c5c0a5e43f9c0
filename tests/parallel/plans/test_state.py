"""Runs that the package adds leave no trace in what a block holds, and a recomputation finds it as it was."""

import collections
import contextvars
import dataclasses
import functools
import operator
import random
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from support import fabrics
from support.models.plain import PLAN, WIDTH, Net, assert_same, tokens, world_mesh
from support.ranks import alone, run
from torch import nn

from lightning_tp_ckpt import apply_tp_plan


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0

    def __call__(self):
        return grown(self)


class Entries(dict):
    scale = 1.0


def grown(owner):
    owner.scale = owner.scale * 1.1
    return float(owner.scale)


def grown_item(owner, key=0):
    owner[key] *= 1.1
    return float(owner[key])


def closure(scale=1.0):
    def grow():
        nonlocal scale
        return (scale := scale * 1.1)

    return grow


def grown_location(normal):
    normal.loc = normal.loc * 1.1
    return float(normal.loc)


PLACES = {  # how to make some state, and how a block takes its next number from that
    "object": (lambda: SimpleNamespace(scale=1.0), grown),
    "slots": (Slotted, operator.call),
    "method": (lambda: Slotted().__call__, operator.call),
    "partial": (lambda: functools.partial(grown_item, [1.0]), operator.call),
    "closure": (closure, operator.call),
    "private": (lambda: SimpleNamespace(_inner=SimpleNamespace(_own=[1.0])), lambda held: grown_item(held._inner._own)),
    "deep": (lambda: [[[[[[[[1.0]]]]]]]], lambda held: grown_item(held[0][0][0][0][0][0][0])),
    "deque": (lambda: collections.deque([1.0]), grown_item),
    "defaultdict": (lambda: collections.defaultdict(lambda: 1.0), grown_item),
    "attribute of a dict": (Entries, grown),
    "with a lock": (lambda: SimpleNamespace(scale=1.0, lock=threading.Lock()), grown),
    "array": (lambda: np.ones(3), grown_item),
    "tensor": (lambda: SimpleNamespace(pair=(torch.ones(1), None)), lambda held: grown_item(held.pair[0])),
    "other module": (lambda: [nn.HuberLoss()], lambda held: grown_item(vars(held[0]), "delta")),
    "distribution": (lambda: torch.distributions.Normal(1.0, 1.0), grown_location),
    "Python's generator": (lambda: random.Random(0), random.Random.random),
    "NumPy's generator": (lambda: np.random.default_rng(0), lambda held: held.random()),
    "torch's generator": (lambda: torch.Generator().manual_seed(0), lambda held: float(torch.rand((), generator=held))),
}


class Counting(nn.Module):
    def __init__(self, held, take):
        super().__init__()
        self.up, self.down, self.held, self.take = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), held, take

    def forward(self, x, given=None):
        return x + self.down(torch.tanh(self.up(x) * self.take(self.held if given is None else given)))


class Giving(Net):
    def forward(self, ids, given):
        return self.head(functools.reduce(lambda x, block: block(x, given), self.blocks, self.embed(ids)))


@pytest.mark.parametrize("is_given", [False, True], ids=["attribute", "argument"])
@pytest.mark.parametrize(
    "options",
    [{"tp_plan": "auto"}, {"tp_plan": PLAN, "activation_checkpointing": True}],
    ids=["proposed", "recomputed"],
)
def test_state_that_each_call_advances_is_as_on_one_device(options, is_given):
    def main(_=None):
        found = {}
        for name, (make, take) in PLACES.items():
            (model := Giving()).blocks = nn.ModuleList(Counting(None if is_given else make(), take) for _ in range(2))
            model = (fabric := fabrics.launch(**options)).setup(model)
            for _ in range(2):  # two passes come before each backward pass, and the arguments are gone by then
                outputs = [model(tokens()[0], make() if is_given else None) for _ in range(2)]
                fabric.backward(sum(output.square().mean() for output in outputs))
            found[name] = fabrics.whole([parameter.grad for parameter in model.parameters()])
        return found

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


FEATURES = []


def collect(features):
    FEATURES.append(features)


class Collecting(Counting):
    of_class = FEATURES

    def forward(self, x):
        self.take(self, hidden := torch.tanh(self.up(x)))
        return x + self.down(hidden)


class ByHelper(Counting):
    def forward(self, x):
        collect(hidden := torch.tanh(self.up(x)))
        return x + self.down(hidden)


@pytest.mark.parametrize("kind", [Collecting, ByHelper])
def test_a_global_list_gets_all_features_and_none_from_the_check(kind):
    def main(_=None):
        model = Net()
        model.blocks = nn.ModuleList(kind(None, lambda block, x: block.of_class.append(x)) for _ in range(2))
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
        model(tokens()[0])
        sum(features.square().mean() for features in FEATURES).backward()
        return [features.detach() for features in FEATURES], fabrics.whole(model.embed.weight.grad)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


SCALE, SCALES, ARRAY, TENSOR = 1.0, {"scale": 1.0}, np.ones(1), torch.ones(1)
OPTIONS, OF_THREAD, OF_CONTEXT = ModuleType("options"), threading.local(), contextvars.ContextVar("scale")
GENERATOR, CALLS = random.Random(0), 0


class Switches:
    scale = 1.0


def cell():
    scale = 1.0

    def assign(value):
        nonlocal scale
        scale = value

    return lambda _: scale, assign


VARIABLES = {  # how a block reads one, and how it is set
    "global": (lambda _: sum(SCALE for _ in range(1)), lambda value: globals().update(SCALE=value)),
    "dict": (lambda _: SCALES["scale"], lambda value: SCALES.update(scale=value)),
    "array": (lambda _: float(ARRAY[0]), ARRAY.fill),
    "tensor": (lambda _: float(TENSOR), lambda value: TENSOR.fill_(value)),
    "Python module": (lambda _: OPTIONS.scale, lambda value: setattr(OPTIONS, "scale", value)),
    "other class": (lambda _: Switches.scale, lambda value: setattr(Switches, "scale", value)),
    "subclass": (lambda block: block.scale, lambda value: setattr(Heir, "scale", value)),
    "closure": cell(),
    "thread": (lambda _: OF_THREAD.scale, lambda value: setattr(OF_THREAD, "scale", value)),
}


class Reading(Counting):
    scale = 1.0

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x) * self.take(self)))


class Heir(Reading):
    pass


def reading(take, **options):
    (model := Net()).blocks = nn.ModuleList(Heir(None, take) for _ in range(2))
    fabric = fabrics.launch(**options)
    return fabric, fabric.setup(model)


def test_a_recomputed_block_finds_its_variables_as_they_were():
    def main(_=None):
        found, others = {}, {"context": (lambda _: OF_CONTEXT.get(), OF_CONTEXT.set)}
        others["generator"] = lambda _: GENERATOR.random(), GENERATOR.seed
        for name, (read, assign) in (VARIABLES | others).items():
            (fabric, model), loss = reading(read, activation_checkpointing=True), 0
            for value in (2.0, 0.5):
                assign(value)
                loss = loss + model(tokens()[0]).square().mean()
            assign(3.0)
            fabric.backward(loss)
            found[name] = fabrics.whole(model.embed.weight.grad), read(model.blocks[0])
        return found

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.parametrize("plan", [PLAN, "auto"], ids=["own", "proposed"])
def test_variables_that_each_call_advances_get_nothing_from_the_check(plan):
    def growing(read, assign):
        return lambda block: assign(read(block) * 1.1) is None or read(block)

    def main(_=None):
        found, OPTIONS.scale, OF_THREAD.scale = {}, 1.0, 1.0
        for name, (read, assign) in VARIABLES.items():
            _, model = reading(growing(read, assign), tp_plan=plan)
            found[name] = model(tokens()[0]).detach(), read(model.blocks[0])
        return found

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


def test_a_global_that_counts_a_recomputed_blocks_calls_sees_both_runs():
    def count(_):
        global CALLS
        CALLS += 1
        FEATURES.append(None)
        return 1.0

    def main(_):
        fabric, model = reading(count, activation_checkpointing=True)
        fabric.backward(model(tokens()[0]).sum())
        return CALLS, len(FEATURES)

    assert run(2, main) == [(4, 4)] * 2


def test_a_hook_inside_a_recomputed_block_keeps_what_it_has_seen_of_both_runs():
    def main(_):
        fabric, sums = fabrics.launch(activation_checkpointing=True), []
        model = fabric.setup(Net())
        model.blocks[0].norm.register_forward_hook(lambda _, args, output: sums.append(output[0, 0, 0].item()))
        fabric.backward(model(tokens()[0]).sum())
        assert sums == sums[:1] * 2

    run(2, main)


class Halving(nn.Identity):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda grad: grad / 2)
        return x


class Measuring(nn.Module):
    """A metric's hash changes with its state."""

    def __init__(self):
        super().__init__()
        self.metrics = nn.ModuleList(torchmetrics.CatMetric() for _ in range(20))

    def forward(self, x):
        for metric in self.metrics:
            metric.update(x.detach().flatten()[:2])
        return x * len(self.metrics[0].value)


@pytest.mark.parametrize("make", [Halving, Measuring, nn.LazyBatchNorm1d])
def test_a_checked_and_recomputed_block_runs_each_effect_once(make):
    def main(_=None):
        for block in (model := Net()).blocks:
            block.norm = make()
        model = (fabric := fabrics.launch(activation_checkpointing=True)).setup(model)
        for batch in tokens(2):
            fabric.backward(model(batch).square().mean())
        return fabrics.whole([model.embed.weight.grad, list(model.buffers())])

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)
