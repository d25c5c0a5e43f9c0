"""Hooks and modules that come after sharding get one device's values, and one rank's own make no rank wait."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import fabrics
from support.models.changing import COMPILE, OPTIONS, RECOMPUTE, SLOW_IF_COMPILED, Mlp, ramp
from support.models.plain import PLAN, WIDTH, Net, assert_same, fit, tokens, weights, world_mesh
from support.models.tiny import tiny_model
from support.models.twins import results
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_tp_ckpt import apply_tp_plan
from lightning_tp_ckpt._parallel.plans.changes.contents import BlockContents


class Steered(Net):
    """Two forward passes of each step have different hooks, which are gone by the backward pass."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Mlp(), Mlp()])

    def training_step(self, batch, number):
        first, second = self.blocks
        with contextlib.ExitStack() as hooks:
            if number != 1:
                hooks.enter_context(first.up.register_forward_hook(lambda _, args, output: ramp(output)))
                hooks.enter_context(first.down.register_forward_pre_hook(lambda _, args: ramp(args[0])))
                hooks.enter_context(second.act.register_forward_hook(lambda _, args, output: ramp(output)))
            loss = self.loss(batch)
        return loss + self.loss(batch.flip(1))


@pytest.mark.parametrize("options", OPTIONS)
def test_hooks_that_a_step_registers_and_removes(options):
    def main(_=None):
        fit(model := Steered(), {"tp_plan": PLAN} | options, max_steps=3)
        return weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


def test_a_block_gathers_only_while_some_rank_has_a_hook_in_it_also_in_a_copy():
    def main(rank):
        (model := apply_tp_plan(Steered(), world_mesh(), "auto"))(ids := tokens()[0])
        for own in (model, copy.deepcopy(model)):
            (first, second), seen = own.blocks, []
            handle = second.up.register_forward_hook(lambda _, args, y, seen=seen: seen.append(y.size(-1)))
            with second.act.register_forward_hook(lambda *_: None):
                own(ids)
            assert (first.width, second.width) == (4, 8)
            own(ids)
            assert (first.width, second.width) == (4, 4)
            if rank == 0:
                handle.remove()
            assert_same(own(ids).detach(), Steered()(ids).detach(), 1e-5)
            assert seen == [8] * (2 + rank) and (first.width, second.width) == (4, 8)
            handle.remove()
            own(ids)
            assert second.width == 4

    run(2, main)


class Swapping(Steered):
    def __init__(self):
        super().__init__()
        self.blocks.extend([Mlp(), Mlp()])

    def training_step(self, batch, number):
        if number == 1:
            self.blocks[1].act = nn.Softmax(-1)
        if number == 2:
            self.blocks[0].up = nn.Identity()
        if number == 3:
            self.blocks[2].act.forward = ramp
            torch.manual_seed(1)
            self.blocks[3].down = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        return self.loss(batch)


@pytest.mark.parametrize("options", SLOW_IF_COMPILED)
def test_a_block_is_checked_again_when_a_module_in_it_is_replaced(options):
    def main(_=None):
        fit(model := Swapping(), {"tp_plan": "auto"} | options, max_steps=4)
        if dist.is_initialized():
            text = failure(fit, Swapping(), {"tp_plan": PLAN} | options, max_steps=2, kind=Exception)
            assert "tp_plan" in text and "blocks.1" in text, text
        return weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


def test_a_block_gathers_and_says_why_while_one_rank_has_another_module_in_it():
    def main(rank):
        (model := apply_tp_plan(Steered(), world_mesh(), "auto"))(ids := tokens()[0])
        if rank == 1:
            model.blocks[0].act = nn.Sequential(nn.Tanh())
        with logged() as lines:
            assert_same(model(ids).detach(), Steered()(ids).detach(), 1e-5)
        return [block.width for block in model.blocks], lines

    line = "blocks.* gathers its activations, since the ranks have different modules as its act."
    assert run(2, main) == [([8, 4], [line]), ([8, 4], [])]


def test_among_many_blocks_each_is_looked_at_a_few_times_and_one_ranks_hook_is_still_seen():
    def main(rank):
        torch.manual_seed(0)
        truth, x, widths = nn.Sequential(*(Mlp() for _ in range(150))).double(), torch.randn(2, WIDTH).double(), []
        model = apply_tp_plan(copy.deepcopy(truth), world_mesh(), "auto").eval()
        look = BlockContents.latest_change
        with torch.no_grad(), mock.patch.object(BlockContents, "latest_change", autospec=True, side_effect=look) as spy:
            model(x)
            if rank == 0:
                model[140].act.register_forward_hook(lambda _, args, output: widths.append(output.shape[-1]))
            torch.testing.assert_close(model(x), truth(x))
        return spy.call_count, widths

    assert run(2, main) == [(300, [8]), (300, [])]


def test_without_the_check_a_later_hook_may_complete_the_plan():
    def main(_):
        model = apply_tp_plan(nn.Sequential(nn.Linear(WIDTH, WIDTH)), world_mesh(), {"0": "colwise"}, check_plan=False)
        widths = []
        model[0].register_forward_hook(lambda *values: widths.append(values[-1].shape[-1]))
        model(torch.ones(2, WIDTH))
        return widths

    assert run(2, main) == [[4], [4]]


@pytest.mark.traced
def test_compiled_blocks_that_one_rank_alone_changes_between_steps():
    class Watched(Net):
        def on_train_batch_start(self, _, number):
            if self.global_rank == 0 and number == 1:
                self.blocks[0].up.register_forward_hook(lambda *_: print("a break in the graph"))
                self.blocks[1].seconds = 0.5
            if self.global_rank == 0 and number == 2:
                del self.blocks[1].seconds
                nn.modules.module.register_module_forward_hook(lambda *_: None)

    def main(_=None):
        fit(model := Watched(), {"tp_plan": PLAN} | RECOMPUTE | COMPILE, max_steps=3)
        return weights(model)

    assert_same(run(2, main, timeout=30), [alone(main)] * 2, 1e-5)


def attentions(model, asked):
    output = model(tokens()[0], output_hidden_states=True, output_attentions=asked)
    return [*output.hidden_states, *(output.attentions if asked else ())]


@pytest.mark.parametrize("options", [*SLOW_IF_COMPILED, pytest.param({"check_plan": False}, id="unchecked")])
def test_transformers_records_all_heads_inside_a_block(options):
    """BERT's weights of attention come from a hook on an inner module, which its first such call registers."""

    def main(_=None):
        fabric, found = fabrics.launch(tp_plan="auto", **options), []
        model = fabric.setup(tiny_model("bert", attn_implementation="eager", attention_probs_dropout_prob=0.0).eval())
        for asked in (False, True, False, True):
            found.append(attentions(model, asked))
        fabric.backward(sum(each[-1].square().mean() for each in found))
        return fabrics.whole([found, [p.grad for p in model.parameters() if p.grad is not None]])

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.slow
@pytest.mark.traced
def test_transformers_records_all_heads_in_a_model_that_the_user_compiles_and_gathers_for_nothing_else():
    def main(_=None):
        model = tiny_model("bert", attn_implementation="eager", num_hidden_layers=1).eval()
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
        with torch.no_grad():
            found = [attentions(torch.compile(model, backend="eager"), asked) for asked in (True, False, True)]
            attentions(model, False)  # the plan's check may gather
            with CommDebugMode() as calls:
                attentions(model, False)
        gathers = sum(count for operator, count in calls.get_comm_counts().items() if "gather" in str(operator))
        assert gathers == dist.is_initialized()  # the pooler's
        return found

    assert_same(run(2, main, deadline=400), [alone(main, deadline=400)] * 2, 1e-4)


def note_everything(model, seen):
    """Hooks every module inside the first block, as code does that looks for exploding gradients."""
    for name, module in list(model.model.layers[0].named_modules())[1:]:
        if not list(module.children()):
            module.register_forward_hook(lambda _, args, y, name=name: seen.update({name: y.detach().clone()}))
        if isinstance(module, nn.Linear):
            module.register_full_backward_hook(lambda _, into, y, name=name: seen.update({f"{name} grad": y[0] * 1}))


@pytest.mark.parametrize("options", [OPTIONS[0], pytest.param({"activation_checkpointing": True}, id="recomputed")])
def test_forward_and_backward_hooks_of_one_rank_see_whole_values_and_leave_the_gradients_right(options):
    def main(rank=0):
        fabric, seen = fabrics.launch(tp_plan="auto", **options), {}
        model = fabric.setup(tiny_model("qwen3").train())
        for step in range(2):
            if step == 1 and rank == 0:
                note_everything(model, seen)
            fabric.backward(model(ids := tokens()[0], labels=ids).loss)
        return fabrics.whole([p.grad for p in model.parameters()]), seen

    (first, second), truth = run(2, main, timeout=20), alone(main)
    assert len(truth[1]) > 15
    assert_same([first, second[0]], [truth, truth[0]], 1e-4)


def test_a_backward_hook_of_one_rank_where_the_block_cannot_gather():
    class Gated(Mlp):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return x + self.down(self.gate(x) * self.up(x))

    def main(rank=0):
        model = Net()
        model.blocks = nn.ModuleList([Gated(), Gated()])
        if rank == 0:
            model.blocks[1].up.register_full_backward_hook(lambda *_: None)
        plan = PLAN | {"blocks.*.gate": "colwise"}
        fit(model, {"tp_plan": plan, "sequence_parallel": True, "check_plan": False}, max_steps=2)
        return weights(model)

    assert_same(run(2, main, timeout=20), [alone(main)] * 2, 1e-4)


def test_a_backward_hook_of_one_rank_on_one_of_two_blocks_that_take_the_same_input():
    def main(rank=0):
        model = tiny_model("phi").train()
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")
        if rank == 0:
            model.model.layers[1].mlp.register_full_backward_hook(lambda *_: None)
        return results(model, lambda model: model(tokens()[0]).logits)

    assert_same(run(2, main, timeout=20), [alone(main)] * 2, 1e-4)


def test_a_hook_for_all_modules_sees_whole_values_but_torchs_own_counters_see_this_ranks_work():
    def main(_):
        model, widths = apply_tp_plan(Steered(), world_mesh(), PLAN), []
        with nn.modules.module.register_module_forward_hook(lambda _, args, output: widths.append(output.shape[-1])):
            model(tokens()[0])
        with FlopCounterMode(display=False):
            model(tokens()[0])
        return min(widths), model.blocks[0].width

    assert run(2, main) == [(WIDTH, WIDTH // 2)] * 2
