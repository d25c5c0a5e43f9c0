"""`sequence_parallel` changes what a rank keeps and sends, and no result."""

import copy
import dataclasses
import functools

import peft
import pytest
import torch
from llama import Size
from steps.costs import count, figures
from steps.counting import kept_activations
from support.models.plain import PLAN, WIDTH, Net, assert_same, fit, tokens, weights, world_mesh
from support.models.tiny import tiny_model
from support.models.twins import assert_as_unsharded
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt import apply_tp_plan

NEWER_COMPILER = pytest.mark.skipif(torch.__version__ < "2.12", reason="a limit that docs/reference.md lists")
IDS = torch.tensor([[3, 1, 4, 15, 9, 2, 6]])
MLP = {"up": "colwise", "down": "rowwise"}
as_unsharded = functools.partial(assert_as_unsharded, sequence_parallel=True)


class Scaled(torch.autograd.Function):
    """Stands for a kernel of the user's."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x.view(-1, WIDTH) * weight).view(x.shape).clone()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


class Around(nn.Module):
    """Runs any code between two parallel blocks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH)
        self.w, self.by_place = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(1, 5, WIDTH))
        self.x, self.by_sample = nn.Parameter(torch.randn(3, 5, WIDTH)), nn.Parameter(torch.randn(3, 1, WIDTH))

    def forward(self, program):
        return self.down(self.up(program(self, self.down(self.up(self.x).tanh()))).tanh())


def edits(m, h):
    h += m.x
    h.mul_(m.w.detach())[:, 0] = m.w
    h[1].neg_()
    h.view(-1, WIDTH)[2:4] *= 3
    h += m.by_place
    return F.relu(h, inplace=True) + 1


def straight_through(m, h):
    first, old, kept = m.down(m.up(h)), h.data, torch.zeros(())
    kept.data = h
    h.data = h.data.round()
    m.up(unused := h * 1)
    unused.data = torch.ones(h.shape)
    return first + m.down(m.up(unused)) + h * m.w + old * kept * torch.from_dlpack(torch.to_dlpack(h.detach()))


def through_memory(m, h):
    array, shared = h.detach().numpy(), torch.from_dlpack(h.detach())
    array[0] += 1
    shared[:, 1] = 2
    torch.from_dlpack(torch.to_dlpack(h.detach()))[2, 2] = 3
    h.detach().apply_(abs)
    h += m.x
    with pytest.raises(RuntimeError, match="requires grad"):
        h.numpy()
    return h * torch.tensor(array)


PROGRAMS = {
    "norms": lambda m, h: F.layer_norm(h, (WIDTH,), m.w, m.w) + F.rms_norm(h, (WIDTH,), m.w) + F.normalize(h, dim=-1),
    "by hand": lambda m, h: (m.w * h.double() * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1)).type_as(h),
    "broadcasts": lambda m, h: m.x - h * (1 + m.by_sample) / 2 + m.by_place + m.w.sum() + h.var(2, keepdim=True),
    "across tokens": lambda m, h: h.cumsum(1) + h.mean(1, keepdim=True) + F.layer_norm(h, (5, WIDTH)) + h.flip(0),
    "views": lambda m, h: (h.reshape(-1, WIDTH) * m.w).view(5, 3, WIDTH).transpose(0, 1) + h[:, -1:] + h.mT.mT,
    "wider": lambda m, h: (h * m.x[:2, None]).sum(0) + h.sum(-1, keepdim=True) * m.x + h.sum(-1)[..., None],
    "fewer tokens": lambda m, h: h * m.down(m.up(m.by_place)) + m.down(m.up(m.x[0])),
    "dropout": lambda m, h: F.dropout(h, 0.4) + F.dropout(h * 2, 0.2, inplace=True) * torch.rand_like(h),
    "edits": edits,
    "data": straight_through,
    "memory": through_memory,
    "kernel": lambda m, h: Scaled.apply(h, m.w) + h,
    "numbers": lambda m, h: h * h.detach().max().item() + torch.tensor(h.tolist()) + copy.deepcopy(h.detach()),
    "linear": lambda m, h: F.linear(h, m.x[0]).sum(-1, keepdim=True) * torch.cat([h, h], -1).chunk(2, -1)[1],
    "reentrant": lambda m, h: checkpoint(lambda h: F.dropout(m.down(m.up(h * m.w))) + h, h, use_reentrant=True),
    "recomputed": lambda m, h: checkpoint(lambda h: F.dropout(m.down(m.up(h * m.w))) + h, h, use_reentrant=False),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_code_between_the_layers_computes_what_one_device_does(device):
    def main(_):
        mesh = init_device_mesh(device, (2,))
        for name, program in PROGRAMS.items():
            if device == "cpu" or name not in ("numbers", "data", "memory"):
                compute = functools.partial(Around.__call__, program=program)
                as_unsharded(Around().to(device), MLP, compute, name, mesh=mesh, check_plan=False)

    run(2, main, backend="nccl" if device == "cuda" else "gloo")


def test_a_cut_activation_refuses_to_change_its_shape_in_place():
    def main(_):
        model = apply_tp_plan(Around(), world_mesh(), MLP, sequence_parallel=True, check_plan=False)
        assert "has cut does not support unsqueeze_" in failure(model, lambda _, h: h.unsqueeze_(0), kind=RuntimeError)
        text = failure(model, lambda _, h: setattr(h, "data", h.data[:1]), kind=RuntimeError)
        assert "has cut can only be given `data` of its own shape" in text

    run(2, main)


def logits(model, ids=IDS):
    output = model(input_ids=ids, output_hidden_states=True, use_cache=False)
    assert {type(tensor) for tensor in (output.logits, *output.hidden_states)} == {torch.Tensor}
    return torch.cat([output.logits, output.hidden_states[1]], -1)


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings)).train()


def recomputing(model):
    model.activation_checkpointing_enable()
    return model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_unmodified_models_train_and_generate_as_on_one_device():
    models = {family: tiny_model(family).train() for family in ("llama", "gpt2", "bert", "mixtral")}
    models["recomputed"] = recomputing(tiny_model("qwen3", num_key_value_heads=1).train())
    models["lora"] = lora(tiny_model("llama"), target_modules="all-linear", lora_dropout=0.2)
    models["dora"] = lora(tiny_model("gemma2"), target_modules=["q_proj", "down_proj"], use_dora=True)

    def main(_):
        sharded = {name: as_unsharded(model, "auto", logits, name) for name, model in models.items()}
        for length in (1, 2):
            as_unsharded(models["llama"], "auto", functools.partial(logits, ids=IDS[:, :length]), length)
        for mode in (True, False):
            pair = sharded["llama"].train(mode), models["llama"].train(mode)
            assert_same(*(model.generate(IDS, max_new_tokens=3, do_sample=False) for model in pair))
        assert type(sharded["llama"].train().model(IDS).last_hidden_state) is torch.Tensor

    run(2, main)


def test_no_gathered_input_is_kept_by_transposed_layers_or_adapters():
    ids = torch.arange(3, 43).view(2, 20)
    models = [tiny_model("gpt2", vocab_size=50).train()]
    models.append(lora(tiny_model("llama", vocab_size=50), target_modules="all-linear", lora_dropout=0.1))

    def main(_):
        for model in models:
            apply_tp_plan(model, world_mesh(), "auto", sequence_parallel=True)(ids, use_cache=False)
            with kept_activations(model) as sizes:
                model(ids, use_cache=False)
            assert ids.numel() // 2 * 64 * 4 in sizes and ids.numel() * 64 * 4 not in sizes

    run(2, main)


@pytest.mark.slow
def test_what_a_llama_keeps_and_moves_on_four_ranks():
    size = Size(2, 32, 88, 256)

    def main(_):
        return figures(size, "cpu"), count(size, "cpu", sequence_parallel=True, loss_parallel=True).calls

    found, calls = run(4, main)[0]
    all_reduces, _, kept, recomputed, _, moved = found.values()
    assert all_reduces == 4 * 2 + 2 and kept < 0.3 and recomputed < 0.3 and moved < 1.3
    # Each of 5 pairs of parallel layers gathers three times and scatters twice. 5 norms and the loss all-reduce.
    assert calls == {"allgather": 5 * 3, "reducescatter": 5 * 2, "allreduce": 5 + 2}


def test_with_fsdp_accumulation_and_mixed_precision_in_a_trainer():
    class Model(Net):
        def configure_model(self):
            if self.trainer.world_size > 1:
                apply_tp_plan(self, self.device_mesh, PLAN, sequence_parallel=True)
                for block in self.blocks:
                    fully_shard(block, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def train(**settings):
        fit(model := Model(hidden=7), {"data_parallel_size": 2}, max_epochs=1, accumulate_grad_batches=2, **settings)
        return weights(model)

    def main(_=None):
        return train(), train(precision="bf16-mixed")

    for found, truth, tolerance in zip(run(4, main)[3], alone(main), (1e-6, 2e-3), strict=True):
        assert_same(found, truth, tolerance)


def test_a_dataclass_that_the_model_returns_holds_plain_tensors():
    @dataclasses.dataclass
    class Output:
        hidden: torch.Tensor

    class Encoder(Net):
        def forward(self, tokens):
            return Output(self.blocks[0](self.embed(tokens)))

    def main(_):
        hidden = apply_tp_plan(Encoder(), world_mesh(), PLAN, sequence_parallel=True)(tokens()[0]).hidden
        assert type(hidden) is torch.Tensor
        assert_same(hidden.detach(), Encoder()(tokens()[0]).hidden.detach(), 1e-5)

    run(2, main)


def test_a_block_that_cannot_take_it_says_so():
    class Mixing(nn.Sequential):
        def forward(self, x):
            return super().forward(x).cumsum(1)

    def main(_):
        model = Net()
        model.blocks.append(Mixing(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)))
        model.blocks.append(nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)))
        plan = PLAN | {"blocks.2.0": "colwise", "blocks.2.1": "rowwise"}
        with logged() as lines:
            as_unsharded(model, plan, lambda model: model(tokens()[0]))(tokens()[1])
        return [line for line in lines if "sequence_parallel" in line]

    no_layer, mixes = run(2, main)[0]
    assert "blocks.3, since the plan gives it no rowwise layer" in no_layer
    assert "blocks.2, since its output is not computed token by token" in mixes


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("variant", ["plain", pytest.param("lora", marks=NEWER_COMPILER), "experts"])
def test_compiled_blocks_take_any_length_and_keep_no_gathered_input(variant):
    model = tiny_model("mixtral" if variant == "experts" else "llama", vocab_size=50).train()
    model.set_experts_implementation("batched_mm")
    model = lora(model, target_modules=["q_proj", "v_proj", "o_proj"]) if variant == "lora" else model

    def prepare(sharded):
        for block in (module for module in sharded.modules() if type(module).__name__.endswith("DecoderLayer")):
            block.compile(backend="aot_eager", fullgraph=variant != "experts")

    def compute(model):
        return torch.cat([model(IDS[:, :length], use_cache=False).logits for length in (7, 4)], 1)

    def main(_):
        sharded = as_unsharded(model, "auto", compute, prepare=prepare)
        with kept_activations(sharded) as sizes:
            sharded(IDS, use_cache=False)
        return sizes

    sizes = run(2, main, deadline=400)[0]
    assert variant == "experts" or 7 * 64 * 4 not in sizes


@pytest.mark.traced
@pytest.mark.parametrize("use", ["hooked", "kernel"])
def test_a_compiled_blocks_output_may_get_its_gradient_from_code_that_gathers_it(use):
    class Flip(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: x.flip(1))

    class Pooling(Net):
        def forward(self, tokens):
            x = self.blocks[0](self.embed(tokens))
            if use == "kernel":
                return self.head(Flip.apply(x))
            x.register_hook(lambda grad: None)  # as FSDP2 does
            return self.head(x.cumsum(1))

    def prepare(model):
        model.blocks[0].compile(backend="aot_eager", fullgraph=True)

    run(2, lambda _: bool(as_unsharded(Pooling(), PLAN, lambda model: model(tokens()[0]), prepare=prepare)))


@pytest.mark.slow
@pytest.mark.traced
@NEWER_COMPILER
def test_like_blocks_share_one_graph_with_adapters_and_recomputation_inside_it():
    def prepare(model):
        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def recomputed(block, x):
            return checkpoint(type(block).forward, block, x, use_reentrant=False)

        for block in model.blocks:
            block.forward = functools.partial(torch.compile(recomputed, backend=backend, fullgraph=True), block)

    def main(_):
        model = lora(Net(), target_modules=["embed", "up", "down"])
        as_unsharded(model, PLAN, lambda model: model(tokens()[0]), prepare=prepare, check_plan=False)
        return len(graphs)

    graphs = []
    assert run(2, main) == [1, 1]
