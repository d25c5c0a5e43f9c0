"""Pipeline stages: ranks that hold different keys."""

import pytest
import torch
from support.models.plain import PLAN, Fsdp, Net, SelfSharding, assert_same, fit, saved, step, weights
from support.models.staged import STAGED, Staged, Whole, grouped, keep_stage
from support.ranks import failure, logged, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import ScheduleInterleavedZeroBubble

from lightning_tp_ckpt import load_checkpoint, save_checkpoint


@pytest.mark.slow
def test_a_chain_of_layouts_ends_where_an_unbroken_run_does():
    def go(epochs, kind, strategy=None):
        model = type("Model", (kind,), {"configure_optimizers": grouped})(seed=epochs - 1)
        clip = None if kind is Staged else 0.3
        resume = f"{epochs - 1}.ckpt" if epochs > 1 else None
        return lambda _: fit(model, strategy, resume, f"{epochs}.ckpt", max_epochs=epochs, gradient_clip_val=clip)

    fit(unbroken := Whole(), max_epochs=7, gradient_clip_val=0.3)
    go(1, Whole)(None)
    run(4, go(2, SelfSharding, {"data_parallel_size": 2}))
    run(4, go(3, Staged, STAGED))
    run(4, go(4, Fsdp, {"data_parallel_size": 2}))
    go(5, Whole)(None)
    run(4, go(6, Staged, STAGED | {"data_parallel_size": 2}))  # from a file without names, and back to stock
    go(7, Whole)(None)
    assert_same(saved("7.ckpt")["state_dict"], weights(unbroken), 1e-5)
    assert list(saved("6.ckpt")["state_dict"]) == list(unbroken.state_dict())


@pytest.fixture
def trained():
    step(model := Net(), optimizer := grouped(model))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    return model, optimizer


def test_each_tensor_goes_to_its_owners_and_strictness_is_judged_on_the_union(trained):
    def main(rank):
        report = load_checkpoint(
            "a.pt", model := keep_stage(Net(seed=1), rank), optimizer=(optimizer := grouped(model))
        )
        save_checkpoint("b.pt", model, optimizer=optimizer)
        assert "only in the file (6):  blocks.1" in failure(load_checkpoint, "a.pt", without_block(model))
        return report, sum(p.nbytes for p in keep_stage(Net(), 1).parameters())

    def without_block(model):
        model.blocks[1] = nn.Identity()
        return model

    (report, second_stage), _ = run(2, main)
    assert 3 * second_stage <= report.bytes_sent < 3.1 * second_stage and not report.missing_keys
    assert_same(saved("b.pt")["state_dict"], weights(trained[0]))
    assert_same(saved("b.pt")["optimizer_states"][0]["state"], trained[1].state_dict()["state"])


def filled_optimizer(model, optimizer):
    """Each parameter's moments say which parameter they belong to."""
    for name, parameter in model.named_parameters():
        parameter.grad = torch.full_like(parameter, sum(name.encode()))
    optimizer.step()
    return optimizer


def test_deleted_layers_are_put_in_order_when_the_stages_determine_it():
    def main(rank):
        model = Net()
        model.blocks = nn.ModuleDict({str(rank): model.blocks[rank]})
        delattr(model, "embed" if rank else "head")
        save_checkpoint("a.pt", model, optimizer=filled_optimizer(model, grouped(model)))

    run(2, main)
    truth = filled_optimizer(model := Net(), grouped(model)).state_dict()
    assert_same(saved("a.pt")["optimizer_states"][0]["state"], truth["state"])
    assert saved("a.pt")["optimizer_states"][0]["param_groups"] == truth["param_groups"]


def test_an_order_that_cannot_be_known_is_not_guessed():
    def build(*names):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        return model, torch.optim.Adam(model.parameters())

    def main(rank):
        model, optimizer = build(["zebra", "apple"][rank])
        with logged() as lines:
            save_checkpoint("a.pt", model, optimizer=filled_optimizer(model, optimizer))
        reverse = torch.optim.Adam(list(model.parameters())[::-1])
        assert "cannot be known" in failure(load_checkpoint, "numbered.pt", model, optimizer=reverse)
        return lines

    model, optimizer = build("zebra", "apple")
    truth = filled_optimizer(model, optimizer).state_dict()
    torch.save({"model": model.state_dict(), "optimizer": truth}, "numbered.pt")
    assert "cannot be known" in run(2, main)[0][0]
    assert "optimizer_states" not in saved("a.pt")
    model, optimizer = build("zebra", "apple")
    load_checkpoint("a.pt", model, optimizer=optimizer)
    assert_same(optimizer.state_dict()["state"], truth["state"])


def test_weights_tied_across_stages_are_refused_by_name():
    step(model := Net(tied=True), optimizer := grouped(model))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")

    def main(rank):
        texts = [failure(fit, Staged(tied=True), STAGED, kind=ValueError)]
        stage = keep_stage(Net(), rank)
        texts.append(failure(load_checkpoint, "a.pt", stage, optimizer=grouped(stage)))
        load_checkpoint("a.pt", stage)  # for inference, both get the same values
        assert_same((stage.head if rank else stage.embed).weight, model.embed.weight)
        stage.shared = nn.Parameter(torch.full((2,), float(rank)))
        assert "shared" in failure(save_checkpoint, "b.pt", stage)
        return texts

    assert all("embed.weight and head.weight" in text for text in run(2, main)[0])


def test_a_pattern_must_match_on_some_stage():
    plan = STAGED | {"tp_plan": PLAN | {"blocks.0.norm": "replicated_with_grad_allreduce", "blocks.2.up": "colwise"}}
    assert run(2, lambda _: failure(fit, Staged(), plan, kind=ValueError))[0].endswith(": 'blocks.2.up'")


class ZeroBubble(Staged):
    """It computes the weights' gradients apart from the inputs', and finds their nodes in the graph to do so."""

    def make_schedule(self, stage, loss):
        return ScheduleInterleavedZeroBubble([stage], 2, loss)


class Copy(nn.Module):
    def forward(self, x):
        return x.clone()  # the schedule detaches the output in place, which a view does not allow


class ZeroBubbleFsdp(ZeroBubble):
    def configure_model(self):
        super().configure_model()
        vars(self)["layers"] = nn.Sequential(self.embed, *self.blocks, self.head, Copy())
        for module in (self.blocks[self.global_rank // 2], self.layers):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)

    def stage_module(self):
        return self.layers


@pytest.mark.parametrize("kind", [ZeroBubble, ZeroBubbleFsdp])
def test_a_zero_bubble_schedule_trains_the_sharded_weights(kind):
    layout = STAGED if kind is ZeroBubble else {"pipeline_parallel_size": 2, "tensor_parallel_size": 1}

    def main(_):
        fit(model := kind(), layout, max_steps=2)
        return weights(model)

    first, *_, last = run(4, main)
    fit(truth := Whole(), max_steps=2, gradient_clip_val=0.3)
    assert_same(first | last, weights(truth), 3e-4)
