"""Whatever switches on a branch that needs all features, the block is checked again and gathers."""

import contextlib
import copy
import dataclasses
import enum
import functools
import operator
import types
import weakref
from argparse import Namespace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.utilities import AttributeDict
from support.models.changing import SLOW_IF_COMPILED, Mlp, ramp
from support.models.plain import PLAN, WIDTH, Net, assert_same, fit, tokens, weights, world_mesh
from support.models.tiny import tiny_model
from support.ranks import alone, failure, run
from torch import nn

from lightning_tp_ckpt import apply_tp_plan
from lightning_tp_ckpt._parallel.plans.kinds import blocks_of, watchers_in


class Numbered(Mlp):
    def __init__(self, layer_idx, ramps):
        super().__init__()
        self.layer_idx, self.ramps = layer_idx, ramps

    def forward(self, x):
        hidden = self.up(x)
        self.width = hidden.shape[-1]
        return x + self.down(ramp(hidden) if self.ramps(self.layer_idx) else hidden)


def numbered(ramps):
    model = Net()
    model.blocks = nn.ModuleList(Numbered(number, ramps) for number in range(3))
    return model


@pytest.mark.parametrize("options", SLOW_IF_COMPILED)
def test_each_block_is_checked_if_its_number_chooses_a_branch(options):
    choices = [lambda n: n == 1, lambda n: n % 2, lambda n: n in {1}, (0, 1, 0).__getitem__, lambda n: f"{n}" == "1"]

    def main(_=None):
        found = {}
        for number, ramps in enumerate(choices[:1] if options else choices):
            fit(model := numbered(ramps), {"tp_plan": "auto"} | options, max_steps=2)
            found[number] = weights(model)
            if dist.is_initialized():
                assert options or [block.width for block in model.blocks] == [4, 8, 4]
                text = failure(fit, numbered(ramps), {"tp_plan": PLAN} | options, max_steps=1, kind=Exception)
                assert "tp_plan is wrong for blocks.1" in text, text
        return found

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


def test_blocks_that_only_give_their_number_to_a_cache_share_one_check():
    def main(_):
        model = tiny_model("llama")
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))  # each layer notes its own path
        apply_tp_plan(model, world_mesh(), "auto")
        for _ in range(2):
            assert model(tokens()[0], use_cache=True).past_key_values.get_seq_length() == 6
        first, second = (watchers_in(layer.self_attn)[0].kind for layer in model.model.layers)
        assert first is second and first.numbers == {("", "layer_idx"): {0, 1}}

    run(2, main)


Mode = enum.Enum("Mode", "DENSE RAMP")


class Told(Mlp):
    def forward(self, x, how, ramps=lambda how: how not in (0.0, "dense", Mode.DENSE)):
        hidden = self.up(x)
        return x + self.down(ramp(hidden) if ramps(how) else hidden)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.traced)])
def test_a_block_is_checked_again_when_an_argument_switches_a_branch_on(compiles):
    def main(_):
        x = torch.randn(2, 3, WIDTH)
        for values in ((0.0, 0.5, 0.25), ("dense", "ramp"), Mode):
            truth = Told()
            model = apply_tp_plan(copy.deepcopy(truth), world_mesh(), "auto")
            torch.compiler.reset()
            call = torch.compile(model, backend="eager", fullgraph=True, dynamic=True) if compiles else model
            for how in values:
                assert_same(call(x, how).detach(), truth(x, how).detach(), 1e-5)

    run(2, main)


class Telling(Net):
    """Gives each of its layers a value of its own, which the layer hands on to its MLP."""

    def __init__(self, name):
        super().__init__()
        make, read = HIDING_PLACES[name] if name else (bool, bool)

        class Layer(nn.Module):
            def __init__(self, is_on):
                super().__init__()
                self.mlp, self.value = Told(), make(is_on)

            def forward(self, x):
                return self.mlp(x, self.value, read)

        self.blocks = nn.ModuleList(map(Layer, (False, True, False)))


@pytest.mark.parametrize("options", SLOW_IF_COMPILED)
def test_blocks_that_are_given_different_arguments_are_each_checked(options):
    def main(_=None):
        models = list(map(Telling, [None, "integer"] if options else [None, "integer", "dict", "config", "closure"]))
        for model in models:
            fit(model, {"tp_plan": "auto"} | options, max_steps=2)
            cut = [blocks_of(layer.mlp)[0].is_cut for layer in model.blocks if dist.is_initialized()]
            assert cut in ([], [True, False, True]), cut
        return list(map(weights, models))

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


class Switched(Mlp):
    """Each of its settings switches on a branch that needs all features."""

    flag = False

    def __init__(self, config):
        super().__init__()
        self.rate, self.mode, self.function, self.calls, self.config = 0.0, "dense", None, 0, config

    def forward(self, x):
        hidden = self.up(x)
        self.width, self.calls = hidden.shape[-1], self.calls + 1
        if self.flag or self.rate or self.mode == "ramp" or self.function or self.config.ramps:
            hidden = ramp(hidden)
        return x + self.down(self.act(hidden))


class Switching(Net):
    """Sets one attribute of its second block for the first of the two passes of one step."""

    def __init__(self, name, value):
        super().__init__()
        self.change, config = (name, value), types.SimpleNamespace(ramps=False)
        self.blocks = nn.ModuleList([Switched(config), Switched(config)])

    def training_step(self, batch, number):
        (name, value), block = self.change, self.blocks[1]
        owner = block.config if name == "ramps" else block
        with mock.patch.object(owner, name, value) if number == 2 else contextlib.nullcontext():
            loss = self.loss(batch)
        return loss + self.loss(batch.flip(1))


@pytest.mark.parametrize("options", SLOW_IF_COMPILED)
def test_a_block_is_checked_again_when_a_setting_switches_a_branch_on(options):
    changes = [("flag", True), ("rate", 0.1), ("mode", "ramp"), ("function", ramp), ("ramps", True)]

    def main(_=None):
        models = [Switching(*change) for change in changes[: 1 if "compile" in options else None]]
        for model in models:
            fit(model, {"tp_plan": "auto"} | options, max_steps=4)
            assert [block.width for block in model.blocks] == [4 if dist.is_initialized() else 8] * 2
        if dist.is_initialized() and not options:
            text = failure(fit, Switching(*changes[0]), {"tp_plan": PLAN}, max_steps=3, kind=Exception)
            assert "tp_plan is wrong for blocks.1" in text, text
        return list(map(weights, models))

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@dataclasses.dataclass(slots=True)
class Slotted:
    is_on: bool

    def __call__(self):
        return self.is_on


HIDING_PLACES = {  # how to make an attribute that says yes or no, and how to read it
    "dict": (lambda on: {"mlp": {"ramps": on}}, lambda held: held["mlp"]["ramps"]),
    "hparams": (lambda on: AttributeDict(ramps=on), lambda held: held.ramps),
    "set": (lambda on: {"norm", "ramp" if on else "dense"}, lambda held: "ramp" in held),
    "list": (lambda on: [0] * 20 + [on], lambda held: held[-1]),
    "config": (lambda on: Namespace(mlp=Namespace(mode=1 + on)), lambda held: held.mlp.mode == 2),
    "slots": (Slotted, operator.call),
    "method": (lambda on: Slotted(on).__call__, operator.call),
    "closure": (lambda on: lambda: on, operator.call),
    "default": (lambda on: lambda on=on: on, operator.call),
    "partial": (lambda on: functools.partial(bool, on), operator.call),
    "function": (lambda on: (lambda: True) if on else (lambda: False), operator.call),
    "builtin": (lambda on: torch.softmax if on else torch.relu, lambda held: held is torch.softmax),
    "class": (lambda on: bool if on else int, lambda held: held is bool),
    "dtype": (lambda on: torch.half if on else torch.float, lambda held: held == torch.half),
    "numpy": (np.float32, bool),
    "array": (lambda on: np.array([on]), np.any),
    "integer": (lambda on: 5 if on else -1, lambda held: held > 0),
    "rate": (lambda on: 0.9 if on else 1.0, lambda held: held < 1),
    "text": (lambda on: "post-norm" if on else "no-norm", lambda held: held == "post-norm"),
}
UNREADABLE = {
    "long array": (lambda on: np.full(5000, on), np.any),
    "long list": (lambda on: [0] * 5000 + [on], any),
}


@pytest.mark.parametrize("is_later", [False, True], ids=["from the start", "later"])
def test_a_setting_is_seen_wherever_a_block_keeps_it(is_later):
    def main(_=None):
        outputs = {}
        for name, (make, read) in (HIDING_PLACES if is_later else HIDING_PLACES | UNREADABLE).items():

            class Hiding(Mlp):
                def forward(self, x, read=read):
                    hidden = self.up(x)
                    return x + self.down(ramp(hidden) if read(self.held) else hidden)

            torch.manual_seed(0)
            model, x = nn.Sequential(Hiding(), Hiding()), torch.randn(2, 3, WIDTH)
            model[0].held, model[1].held = make(False), make(not is_later)
            if dist.is_initialized():
                apply_tp_plan(model, world_mesh(), "auto")
            with torch.no_grad():
                if is_later:
                    model(x)
                    model[1].held = make(True)
                outputs[name] = model(x)
            assert not dist.is_initialized() or [block.is_cut for block in blocks_of(model)] == [True, False], name
        return outputs

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_a_copy_is_checked_again_when_it_is_given_another_config():
    def main(_=None):
        model = Switching("flag", False)
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
        for _ in range(3):
            model(tokens()[0])
        (other := copy.deepcopy(model)).blocks[1].config = types.SimpleNamespace(ramps=True)
        return [each(tokens()[0]).detach() for each in (other, model)]

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_counters_and_one_ranks_own_settings_cause_no_more_checks_and_no_gathering():
    class Counting(Switched):
        def forward(self, x):
            Counting.runs += 1
            self.config.seen += dist.get_rank() == 0  # a change in the middle of a pass, for the next block
            return super().forward(x)

    def main(rank):
        model, config = Net(), types.SimpleNamespace(ramps=False, seen=0)
        model.blocks = nn.ModuleList([Counting(config), Counting(config)])
        apply_tp_plan(model, world_mesh(), PLAN)
        for step in range(5):
            Counting.runs = 0
            vars(model.blocks[0]).update(note=f"step {step}", decay=0.9**step, verbose=rank == 0 and step > 2)
            model(tokens()[0]).sum().backward()
        return Counting.runs, model.blocks[0].width

    assert run(2, main) == [(2, 4)] * 2


def test_logs_cause_few_checks_and_what_a_block_drops_is_freed():
    class Logging(Mlp):
        def forward(self, x):
            type(self).runs += 1
            self.losses.append(x.sum().item())
            self.by_step[f"step{len(self.losses)}"] = self.chosen = [bool(len(self.losses) & 2**n) for n in range(4)]
            self.kept = Namespace(inputs=[x.detach()])
            return super().forward(x)

    def main(_):
        model = Net()
        model.blocks = nn.ModuleList([block := Logging()])
        block.losses, block.by_step = [], {}
        apply_tp_plan(model, world_mesh(), PLAN)
        for step in range(16):
            Logging.runs = 0 if step <= 6 else Logging.runs
            model(tokens(step + 1)[-1]).sum().backward()
        kept, block.kept = weakref.ref(block.kept.inputs[0]), None
        return Logging.runs, kept()

    assert run(2, main) == [(10, None)] * 2


class Unannounced(Mlp):
    """From the sixth step on, something that no attribute tells may switch on a branch."""

    step = 0  # as a global

    def __init__(self, cause, branch):
        super().__init__()
        self.cause, self.branch, self.calls = cause, branch, 0
        self.register_buffer("is_enabled", torch.tensor(False))

    def forward(self, x, step):
        hidden, self.calls = self.up(x), self.calls + 1
        on = {"global": self.step > 4, "counter": self.calls > 5, "buffer": self.is_enabled, "argument": step > 4}
        return x + self.down(self.branch(hidden) if on[self.cause] else hidden)


@pytest.mark.parametrize("cause", ["global", "counter", "buffer", "argument"])
def test_a_branch_that_no_setting_announces_is_refused_in_the_next_pass_if_it_needs_all_features(cause):
    def train(branch, plan, outputs):
        torch.manual_seed(0)
        model, x = Unannounced(cause, branch), torch.randn(2, 3, WIDTH)
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), plan)
        for Unannounced.step in range(9):
            model.is_enabled.fill_(Unannounced.step > 4)
            outputs.append(model(x, Unannounced.step).detach())
        return outputs

    def main(_=None):
        for plan in ("auto", {"up": "colwise", "down": "rowwise"}) if dist.is_initialized() else ():
            text = failure(train, ramp, plan, outputs := [], kind=ValueError)
            assert "the model (Unannounced) has taken a branch" in text and len(outputs) == 6, text
        remedy = {"up": "colwise_gather_output", "down": "rowwise_split_input"}
        return train(torch.tanh, "auto", []), train(ramp, remedy, [])

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


class FadingIn(Mlp):
    def forward(self, x, gate=0.0):
        hidden = self.up(x)
        return self.down(hidden + (self.gate + gate) * ramp(hidden))


@pytest.mark.parametrize("place", ["attribute", "buffer", "argument"])
def test_a_branch_that_fades_in_gathers_before_it_matters(place):
    is_buffer = place == "buffer"

    def main(_=None):
        torch.manual_seed(0)
        model, x, outputs = FadingIn(), torch.randn(2, 3, WIDTH), []
        model.register_buffer("gate", torch.zeros(())) if is_buffer else setattr(model, "gate", 0.0)
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
        for step in range(25):
            outputs.append(model(x, 2.0 ** (step - 24) * (place == "argument")).detach())
            model.gate += 2.0 ** (step - 24) * (place != "argument")
        return outputs

    found, truth = run(2, main), alone(main)
    assert_same(found, [truth] * 2, 1e-5 if is_buffer else 3e-3)
    assert_same(found[0][-5:], truth[-5:], 1e-5)


def test_an_object_behind_a_weak_proxy_counts_and_so_does_a_gate_on_one_rank():
    class Reporting(Mlp):
        def forward(self, x):
            self.context.calls.append(None)
            hidden = self.up(x)
            return self.down(ramp(hidden) if self.context.ramps else hidden)

    def main(rank=None):
        torch.manual_seed(0)
        model, x, context = Reporting(), torch.randn(2, 3, WIDTH), Namespace(calls=[], ramps=False)
        model.context, outputs = weakref.proxy(context), []
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
            model.register_buffer("peak", torch.zeros(()) if rank == 0 else None, persistent=False)
            context.calls.clear()
        for context.ramps in (False, True):
            outputs.append(model(x).detach())
        return outputs, len(context.calls)

    assert_same(run(2, main, deadline=30), [alone(main)] * 2, 1e-5)


def test_work_that_varies_on_one_rank_causes_few_checks_and_no_error():
    class Varying(Mlp):
        runs = 0

        def forward(self, x, extra):
            hidden, Varying.runs = self.up(x), Varying.runs + 1
            for _ in range(extra):
                hidden = hidden * 1
            return self.down(hidden)

    def main(rank):
        model = apply_tp_plan(Varying(), world_mesh(), "auto")
        for step in range(14):
            Varying.runs *= step != 9
            model(torch.ones(2, 3, WIDTH), step * (step % 2 == rank)).sum().backward()
        return Varying.runs, blocks_of(model)[0].is_cut

    assert run(2, main) == [(5, True)] * 2
