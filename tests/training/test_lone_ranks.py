"""Code under `if rank == 0:` that runs a sharded model, or reads its activations, gets an error instead of a hang."""

import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import fabrics
from support.models.plain import PLAN, WIDTH, Net, assert_same, fit, tokens, world_mesh
from support.ranks import DIED, alone, failure, run
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_tp_ckpt import apply_tp_plan
from lightning_tp_ckpt._comm.control import alarm
from lightning_tp_ckpt._parallel.whole import meeting

FSDP = {"tp_plan": None, "tensor_parallel_size": 1, "fsdp_size": 2}
PATIENT = {"deadline": 60, "timeout": 600}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(meeting, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(alarm, "PATIENCE_SECONDS", 1)


@torch.no_grad()
def predict(module):
    module(tokens()[0])


def predict_later(module):
    if module.global_step:
        predict(module)


def watch_first_block(module):
    module.blocks[0].register_forward_hook(lambda *values: print(values[-1].std()))


def hook_in_a_pass(module):
    first, second = module.blocks
    first.register_forward_hook(lambda *values: second.up.register_forward_hook(print) and values[-1])


def freeze_start(module):
    module.embed.requires_grad_(False)


CASES = {
    "between steps": ({}, "on_train_batch_end", predict, "model without gradients needs every rank"),
    "inside a step": ({}, "on_after_batch_transfer", predict_later, "1 came for a call of a sharded model with grad"),
    "only the head": ({}, "on_train_end", lambda m: m.head(torch.ones(WIDTH)), "model with gradients needs every rank"),
    "under FSDP2": (FSDP, "on_train_batch_end", predict, "model under FSDP2 needs every rank"),
    "a hook in a pass": ({}, "on_train_batch_end", hook_in_a_pass, "blocks.1 after a change to its hooks, modules"),
    "eval mode": ({}, "on_train_batch_end", lambda m: m.eval(), "in eval mode needs every rank"),
    "a new form of call": ({}, "on_train_batch_end", freeze_start, "the first call of blocks.0 in this mode, with"),
    "cut tokens": ({"sequence_parallel": True}, "on_train_start", watch_first_block, "std of an activation that seq"),
}


@pytest.mark.parametrize(("options", "hook", "action", "text"), CASES.values(), ids=CASES)
def test_in_a_hook_of_a_trainer(options, hook, action, text):
    def on_rank_zero(module, batch=None, *_):
        if module.global_rank == 0:
            action(module)
        return batch

    def main(_):
        with pytest.raises(RuntimeError, match=text):
            fit(type("Logging", (Net,), {hook: on_rank_zero})(), {"tp_plan": PLAN} | options, max_steps=2)

    run(2, main, **PATIENT)


@pytest.mark.parametrize(
    ("passes", "steps", "fsdp_size", "text"),
    [(2, 1, 1, "a backward pass"), *((1, 2, size, "a step or a clipping of gradients") for size in (1, 2))],
)
def test_a_replica_that_makes_one_more_pass_or_step(passes, steps, fsdp_size, text):
    class Manual(Net):
        def training_step(self, batch, _):
            for _ in range(passes if self.global_rank else 1):
                self.manual_backward(self.loss(batch))
            for _ in range(steps if self.global_rank else 1):
                self.optimizers().step()

    def main(_):
        (model := Manual()).automatic_optimization = False
        with pytest.raises(RuntimeError, match=f"{text} needs every rank|came for {text}"):
            fit(model, {"tensor_parallel_size": 1, "fsdp_size": fsdp_size}, max_epochs=1)

    run(2, main, **PATIENT)


def test_a_replica_whose_stream_has_one_more_batch():
    class Uneven(Net):
        def train_dataloader(self):
            return iter(tokens(2 + self.global_rank))

    def main(_):
        with pytest.raises(RuntimeError, match="a backward pass needs every rank"):
            fit(Uneven(), {"tensor_parallel_size": 1}, max_epochs=1)

    run(2, main, **PATIENT)


@pytest.mark.parametrize("training", [True, False])
def test_a_plain_loop_waits_for_a_late_rank_and_not_for_one_that_has_gone_on(training, monkeypatch):
    monkeypatch.setattr(meeting, "RANK_ZERO_SECONDS", 0.2)

    def main(rank):
        model = apply_tp_plan(Net(), world_mesh(), PLAN).train(training)
        time.sleep(2 * rank)
        assert_same(model(tokens()[0]).detach(), Net()(tokens()[0]).detach(), 1e-5)
        if rank == 0:
            with pytest.raises(RuntimeError, match="have gone on without it"):
                model(tokens()[0])
        dist.barrier()

    run(2, main, **PATIENT)


@pytest.mark.parametrize(("plan", "recomputes"), [(PLAN, False), ("auto", True)])
def test_a_later_call_with_another_size_or_precision_on_one_rank(plan, recomputes):
    def main(rank):
        model = fabrics.launch(tp_plan=plan, activation_checkpointing=recomputes).setup(Net()).module
        batch, refusal = tokens()[0], functools.partial(failure, kind=ValueError)
        for training in (True, False):
            model.train(training)(batch)
            assert "[4, 3] torch.int64; [4, 4] torch.int64" in refusal(model, batch[:, : 3 + rank])
            with torch.autocast("cpu", enabled=rank == 1):
                assert "int64; [4, 6] torch.int64 under autocast to torch.bfloat16" in refusal(model, tokens=batch)
        assert "[1, 8] torch.float32; [2, 8]" in refusal(model.blocks[1], torch.ones(1 + rank, WIDTH))
        return model(batch).detach()

    assert_same(run(2, main, **PATIENT), [Net()(tokens()[0]).detach()] * 2, 1e-5)


def test_a_write_on_one_rank_to_what_the_users_own_fully_shard_has_left_gathered():
    def main(rank):
        fabric = fabrics.launch(tensor_parallel_size=1, tp_plan=None, parallelize_fn=fabrics.with_fsdp)
        predict(model := fabric.setup(Net()))
        if rank == 1:
            with pytest.raises(RuntimeError):  # its peer has ended
                predict(model)
            return
        next(model.parameters()).detach().mul_(2)
        with pytest.raises(RuntimeError, match="gathering embed.weight anew, after a write to it, needs every rank"):
            predict(model)
        os._exit(0)

    assert run(2, main, may_die=[0], **PATIENT) == [DIED, None]


def test_a_second_model_that_one_rank_alone_shards():
    def main(rank):
        apply_tp_plan(Net(), mesh := world_mesh(), PLAN)
        if rank == 0:
            with pytest.raises(RuntimeError, match="apply_tp_plan needs every rank"):
                apply_tp_plan(Net(), mesh, PLAN)
        dist.barrier()

    run(2, main, **PATIENT)


def test_a_rank_that_waits_for_its_disk_in_torchs_own_save_is_only_late(monkeypatch):
    def main(rank):
        model = apply_tp_plan(Net(), world_mesh(), PLAN)
        if rank == 0:
            monkeypatch.setattr(os, "fsync", functools.partial(next, map(time.sleep, [2.5, 0, 0, 0])))
            dcp.save({"count": torch.ones(1)}, checkpoint_id="own", no_dist=True)
        assert_same(model(tokens()[0]).detach(), Net()(tokens()[0]).detach(), 1e-5)

    run(2, main, **PATIENT)


def test_a_hook_that_reads_attention_weights():
    class Watching(Net):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_hidden_layers": 2}
            self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=24, attn_implementation="eager", **sizes))
            self.seen = []

        def training_step(self, batch, _):
            if self.global_rank == 0:
                attention = self.llama.model.layers[0].self_attn
                attention.register_forward_hook(lambda *values: self.seen.append(values[-1][1].detach().clone()))
            return self.llama(batch, labels=batch).loss

    def watch(_=None, **options):
        fit(model := Watching(), {"tp_plan": {"llama": "auto"}} | options, max_steps=1)
        return model.seen

    assert_same(run(2, watch), [alone(watch), []], 1e-5)
    texts = run(2, lambda _: failure(watch, check_plan=False, kind=RuntimeError), **PATIENT)
    assert all("such as attention weights" in text and "needs every rank" in text for text in texts)


def test_a_loaders_worker_that_reads_a_sharded_weight_gets_an_error():
    def main(_):
        table = apply_tp_plan(Net(), world_mesh(), PLAN).embed.weight.detach()
        loader = DataLoader(TensorDataset(table), num_workers=1, multiprocessing_context="fork")
        with pytest.raises(RuntimeError, match=r"of embed\.weight needs the other ranks, and a forked process"):
            next(iter(loader))
        return table.sum().item()

    assert run(2, main, **PATIENT) == [pytest.approx(Net().embed.weight.sum().item(), abs=1e-5)] * 2


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it refuses to broadcast a DTensor, which comes first")
def test_an_optimizer_that_deals_out_sharded_parameters_among_their_holders_is_refused():
    class Dealing(Net):
        def configure_optimizers(self):
            from torch.distributed.optim import ZeroRedundancyOptimizer  # the import warns

            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, lr=0.1)

    def main(_):
        return failure(fit, Dealing(), {"tp_plan": PLAN}, max_steps=2, kind=ValueError)

    assert "on only some of the ranks that hold the shards" in run(2, main, **PATIENT)[0]
