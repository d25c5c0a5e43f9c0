"""With `loss_parallel` the logits stay cut by vocabulary, and every use of them gives one device's result."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support.devices import host_syncs
from support.models.plain import PLAN, VOCAB, Net, assert_same, fit, tokens, trainer, weights, world_mesh
from support.models.tiny import tiny_model
from support.ranks import alone, failure, logged, run
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F

from lightning_tp_ckpt import apply_tp_plan
from lightning_tp_ckpt._parallel.whole import moves

WEIGHTS = torch.linspace(0.5, 2, VOCAB).double()


def with_options(logits, labels, **options):
    labels = labels.masked_fill(labels % 5 == 1, options.get("ignore_index", -100))
    return F.cross_entropy(logits.view(-1, VOCAB), labels.flatten(), **options)


ON_SHARDS = [
    *(
        functools.partial(with_options, weight=weight, label_smoothing=smoothing, reduction=reduction)
        for weight, smoothing, reduction in itertools.product((None, WEIGHTS), (0, 0.2), ("mean", "sum", "none"))
    ),
    functools.partial(with_options, ignore_index=2),
    lambda x, y: nn.CrossEntropyLoss(reduction="none")(x.transpose(1, 2), y),
    lambda x, y: F.cross_entropy(
        x[..., :-1, :].contiguous().flatten(0, 1).to(torch.float64, copy=True), y[:, 1:].flatten()
    ),
    lambda x, y: F.cross_entropy(x[:, 1:].permute(0, 2, 1), y[:, 1:]) + F.cross_entropy(x[0, -1], y[0, 0]),
    lambda x, y: with_options(torch.tanh(x / 0.7) * 0.7 + WEIGHTS, y),
    lambda x, y: F.cross_entropy(x[y > 3].mul_(100), y[y > 3]) / 100,
    lambda x, y: F.cross_entropy(x[:, :-1].reshape(-1, x.size(-1)), y[:, 1:].reshape(-1)) + x.square().mean(),
]
GATHERING = [
    lambda x, y: x.log_softmax(-1).gather(-1, y[..., None]) + x.logsumexp(-1, True) ** 2 + (x.argmax(-1) == y).sum(),
    lambda x, y: F.cross_entropy(x.flatten(0, 1), x.detach().flip(0).flatten(0, 1).softmax(-1)),
    lambda x, y: (x.__setitem__((..., 0), -5.0), x[:, -1].div_(2), x[..., 3:9].mul_(2), with_options(x, y))[-1],
    lambda x, y: with_options(x[..., :VOCAB] * x[0, 0, 0], y),
]


def gradients(model):
    return [parameter.grad.tolist() for parameter in model.parameters()]


def test_losses_and_gradients_on_an_undivided_vocabulary_with_a_tied_head(monkeypatch):
    def main(_=None):
        model, batch, results, gathers = Net(tied=True).double(), tokens()[0], [], []
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), PLAN, loss_parallel=True)
            model(batch)
            assert type(model(batch).softmax(-1)) is torch.Tensor and model(batch).to_local().shape[-1] < 6
        gather = moves.gather_whole
        monkeypatch.setattr(moves, "gather_whole", lambda t: gathers.append(moves.is_sharded(t)) or gather(t))
        for function in (*ON_SHARDS, *GATHERING):
            model.zero_grad()
            gathers.clear()
            loss = function(model(batch), batch.flip(1))
            loss.sin().sum().backward()
            assert type(loss) is torch.Tensor and any(gathers) == (dist.is_initialized() and function in GATHERING)
            results.append((loss.detach(), gradients(model)))
        model.zero_grad()
        (grad,) = torch.autograd.grad(model.loss(batch), model.blocks[0].up.weight, create_graph=True)
        grad.square().sum().backward()
        with torch.autocast("cpu"):
            results.append(with_options(model(batch).bfloat16(), batch).detach())
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            F.cross_entropy(model(batch)[0], batch[0] + VOCAB)
        return results, model.head.weight.grad.tolist()

    torch.testing.assert_close(run(3, main), [alone(main)] * 3, atol=1e-4, rtol=1e-4)


def test_a_trainer_predicts_whole_logits_and_says_if_there_is_no_head():
    def main(_=None):
        strategy = {"tp_plan": PLAN, "loss_parallel": True}
        fit(model := Net(), strategy, max_steps=2)
        predictions = trainer(strategy, limit_predict_batches=1).predict(model)
        assert type(predictions[0]) is torch.Tensor
        if dist.is_initialized():
            with logged() as lines:
                apply_tp_plan(Net(), world_mesh(), {"embed": "embedding_rowwise"}, loss_parallel=True)
            assert any("loss_parallel has no effect" in line for line in lines) == (dist.get_rank() == 0)
        return predictions, weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


OPTIONS = [
    {"num_beams": 2, "output_scores": True},
    {"do_sample": True, "top_k": 20, "repetition_penalty": 1.2, "output_logits": True},
    {"prompt_lookup_num_tokens": 2},
    {"cache_implementation": "static"},
    {"cache_implementation": "static", "prefill_chunk_size": 2},
    {"use_cache": False, "guidance_scale": 1.5},
]


def test_transformers_own_loss_and_methods():
    def main(rank=0):
        model, ids = tiny_model("gemma2", vocab_size=101, tie_word_embeddings=True), tokens()[0][:1].repeat(1, 2) + 3
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto", loss_parallel=True)
        model.tie_weights()
        model.resize_token_embeddings()
        model(ids, labels=ids)
        (output := model(ids, labels=ids)).loss.backward()
        results = [output.loss.item(), output.logits.tolist(), model.lm_head.weight.grad.tolist()]
        for options in OPTIONS:
            torch.manual_seed(rank)
            made = model.eval().generate(ids, max_new_tokens=4, return_dict_in_generate=True, **options)
            results += [made.sequences, made.logits, made.scores]
        if dist.is_initialized():
            assert output.logits.to_local().shape[-1] == 51 - rank
            assert "resize_token_embeddings" in failure(model.resize_token_embeddings, 200, kind=ValueError)
            assert "max_time" in failure(model.generate, ids, max_time=5, kind=ValueError)
            other = apply_tp_plan(tiny_model("llama", tie_word_embeddings=False), world_mesh(), "auto")
            other.config.tie_word_embeddings = True
            assert "tie_weights cannot tie lm_head.weight" in failure(other.tie_weights, kind=ValueError)
        return results

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.traced
def test_it_compiles_into_one_graph():
    def main(_=None):
        model = Net()
        del model.blocks[:]
        loss, forward = model.loss, model
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), {"head": PLAN["head"]}, loss_parallel=True, check_plan=False)
            loss, forward = (torch.compile(f, backend="aot_eager", fullgraph=True) for f in (loss, forward))
        batch = tokens()[0]
        (total := loss(batch) + with_options(forward(batch), batch)).backward()
        return total.item(), gradients(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.traced
@pytest.mark.skipif(torch.__version__ < "2.12", reason="its compiler gives a DTensor of any length wrong strides")
def test_one_more_graph_serves_all_lengths_and_its_backward_pass_gathers_no_logits():
    def compute(model, batch):
        logits = model(batch)
        return logits, with_options(logits, batch) + logits.detach().argmax(-1).sum()

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_autograd(fw_compiler=nop, bw_compiler=lambda *args: backward.append(args[0]) or nop(*args))(
            graph, inputs
        )

    def main(_=None):
        model, function, totals = Net(), compute, []
        del model.blocks[:]
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), {"head": PLAN["head"]}, loss_parallel=True, check_plan=False)
            function = torch.compile(compute, backend=backend, fullgraph=True)
        for length in (3, 4, 5, 6):
            logits, total = function(model, batch := tokens()[0][:, :length].contiguous())
            (total := total + with_options(logits, batch)).backward()
            totals.append(total.item())
        sums = [node.meta["val"] for graph in backward for node in graph.graph.nodes if "all_reduce" in node.name]
        assert len(graphs) == 2 * dist.is_initialized() and all(total.shape[-1] != VOCAB for total in sums)
        return totals, gradients(model)

    graphs, backward = [], []
    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.gpu
def test_on_cuda_neither_the_loss_nor_a_penalty_waits_for_the_device():
    def main(_=None):
        model, batch, scales = Net().cuda(), tokens()[0].cuda(), WEIGHTS.float().cuda()
        if dist.is_initialized():
            apply_tp_plan(model, init_device_mesh("cuda", (2,)), PLAN, loss_parallel=True)
        for _ in range(2):
            with host_syncs() as syncs:
                loss = with_options(model(batch), batch, weight=scales, label_smoothing=0.1)
                (loss + model.head.weight.norm() + model.embed.weight[3:].std()).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return syncs, gradients(model)

    truth = alone(main)[1]
    for syncs, result in run(2, main, backend="nccl"):
        assert not syncs
        assert_same(result, truth, 1e-5)
