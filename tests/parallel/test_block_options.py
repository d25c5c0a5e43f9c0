"""`activation_checkpointing` and `compile` change what a step costs, and neither its result nor any name."""

import contextlib
import copy
import functools
import gc
import random
import types
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.utilities import AttributeDict
from support import fabrics
from support.models.plain import PLAN, WIDTH, Block, Net, assert_same, fit, saved, tokens, weights
from support.models.tiny import tiny_model
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

TP = {"tensor_parallel_size": 2, "tp_plan": PLAN}
RECOMPUTE = {"activation_checkpointing": True}


def llama(family="Llama", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 13, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, **{"num_hidden_layers": 2} | settings)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def counting(graphs):
    return {"compile": {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}}


def kept_bytes(function):
    """How much a forward pass keeps for the backward pass, besides weights."""
    kept = {}

    def note(tensor):
        if tensor.grad_fn is not None and tensor.ndim > 2:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function()
    return result, sum(kept.values())


def test_recomputation_repeats_masks_and_python_s_draws_and_counts_a_batch_once():
    class Jitter(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * (1 + random.random()) + self.running_mean.clone()[:, None]

    def train(options):
        random.seed(0)
        model = Net(dropout=0.3)
        model.blocks[0].norm = Jitter(5)
        names = [name for name, _ in model.named_modules()]
        fit(model, TP | options, max_steps=3)
        assert [name for name, _ in model.named_modules()] == names
        return weights(model)

    for plain, recomputed in run(2, lambda _: (train({}), train(RECOMPUTE))):
        assert_same(recomputed, plain)
        assert recomputed["blocks.0.norm.num_batches_tracked"] == 3


def test_recomputation_has_the_weights_and_settings_of_the_first_run():
    class Switching(Net):
        def training_step(self, batch, _):
            others = {name: 2 * parameter for name, parameter in self.named_parameters()}
            loss = torch.func.functional_call(self, others, batch).square().mean()
            self.blocks[0].norm.eps = 1.0
            loss = loss + self.loss(batch)
            self.blocks[0].norm.eps = 0.1
            return loss

    def train(options=None):
        fit(model := Switching(), options, max_steps=2)
        assert model.blocks[0].norm.eps == 0.1
        return weights(model)

    assert_same(run(2, lambda _: train(TP | RECOMPUTE)), [alone(train)] * 2, 1e-5)


class Stateful(nn.LayerNorm):
    """Reads and writes each kind of thing that a module may hold."""

    def __init__(self):
        super().__init__(WIDTH)
        self.calls, self.total, self.losses = 0, torch.zeros(()), []
        self.gate, self.shift, self.act, self.also_losses = torch.ones(WIDTH), (0.0,), torch.sin, self.losses

    def forward(self, x):
        self.calls += 1
        self.total += 0.5
        x = self.act(super().forward(x) * self.gate + self.shift[0]) * self.calls + self.total.item() * x
        self.losses.append(x.square().mean())
        return x * len(self.also_losses)


@pytest.mark.parametrize("options", [TP, {"tensor_parallel_size": 1, "fsdp_size": 2}], ids=["plan", "fsdp"])
def test_recomputation_finds_the_attributes_and_hooks_of_the_first_run_and_leaves_no_trace(options):
    class Steering(Net):
        def training_step(self, batch, _):
            first, second = self.blocks
            with second.up.register_forward_hook(lambda _, args, output: 2 * output):
                loss = self.loss(batch)
            first.norm.gate, first.norm.shift, first.norm.act = self.head.weight[0].exp(), (1.0,), torch.cos
            second.drop, drop = nn.Softsign(), second.drop
            loss = loss + self.loss(batch) + sum(first.norm.losses)
            first.norm.gate, first.norm.shift, first.norm.act, second.drop = torch.ones(WIDTH), (0.0,), torch.sin, drop
            first.norm.losses.clear()
            return loss

    def train(options=None):
        model = Steering()
        model.blocks[0].norm = norm = Stateful()
        fit(model, options, max_steps=2)
        assert (norm.calls, norm.total, norm.losses) == (4, 2, [])
        return weights(model)

    assert_same(run(2, lambda _: train(options | RECOMPUTE)), [alone(train)] * 2, 1e-4)


def test_recomputation_finds_an_object_that_the_blocks_share_as_the_first_run_did():
    class Conditioned(Block):
        def forward(self, x):
            self.context.calls += 1
            return super().forward(x * self.context.scale + self.context.shift).tanh()

    class Sharing(Net):
        def __init__(self):
            super().__init__()
            self.blocks, self.context = nn.ModuleList([Conditioned(), Conditioned()]), types.SimpleNamespace(calls=0)
            for block in self.blocks:
                block.context = self.context

        def training_step(self, batch, _):
            losses = []
            for self.context.scale in (0.5, 2.0):
                self.context.shift = self.embed(batch[:, :1]) * self.context.scale
                losses.append(self.loss(batch))
            return sum(losses)

    def main(_=None):
        fit(model := Sharing(), TP | RECOMPUTE, max_steps=3)
        return weights(model), model.context.calls

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_recomputation_finds_what_lies_deep_inside_a_block_as_the_first_run_did():
    class Deep(Block):
        def __init__(self):
            super().__init__()
            self.hparams, self.scaled = AttributeDict(scale=1.0), functools.partial(torch.mul, other=1.0)
            self.config = types.SimpleNamespace(parts=[types.SimpleNamespace(scale=1.0, calls=0)])

        def forward(self, x):
            self.config.parts[0].calls += 1
            return super().forward(self.scaled(x) * self.hparams.scale * self.config.parts[0].scale)

    class Scaling(Net):
        def training_step(self, batch, _):
            losses = []
            for scale in (0.5, 1.5):
                for block in self.blocks:
                    block.hparams.scale = block.scaled.keywords["other"] = block.config.parts[0].scale = scale
                losses.append(self.loss(batch))
            return sum(losses)

    def main(_=None):
        (model := Scaling()).blocks = nn.ModuleList([Deep(), Deep()])
        fit(model, TP | RECOMPUTE, max_steps=2)
        return weights(model), model.blocks[0].config.parts[0].calls

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_outputs_that_a_passing_hook_has_collected_are_freed_though_no_backward_pass_reaches_them():
    def main(_):
        fabric = fabrics.launch(**RECOMPUTE)
        model, collected = fabric.setup(Net()), []
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))

        def features():
            found = []
            with contextlib.ExitStack() as hooks:
                for block in model.blocks:
                    hooks.enter_context(block.norm.register_forward_hook(lambda *call: found.append(call[-1])))
                model(tokens()[0])
            collected.append(weakref.ref(found[1]))
            return found[:2]

        late = features()[1].sum()
        for _ in range(4):
            fabric.backward(features()[0].sum())
            optimizer.step()
        gc.collect()
        assert [output() for output in collected[1:-1]] == [None] * 3
        assert "2 optimizer steps have passed" in failure(fabric.backward, late, kind=RuntimeError)

    run(2, main)


def test_recomputation_has_the_global_hooks_and_the_attention_kernel_of_the_first_run():
    def doubled(module, _, output):
        return 2 * output if isinstance(module, nn.SiLU) else None

    def main(_=None):
        fabric = fabrics.launch(tp_plan="auto", **RECOMPUTE)
        model = fabric.setup(llama(hidden_act="swish"))
        with sdpa_kernel(SDPBackend.MATH), nn.modules.module.register_module_forward_hook(doubled):
            loss = model(tokens()[0], labels=tokens()[0]).loss
        fabric.backward(loss)
        assert torch.backends.cuda.flash_sdp_enabled()
        return fabrics.whole([parameter.grad for parameter in model.parameters()])

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_a_transformers_model_keeps_its_cache_and_generates():
    def main(_=None):
        found, batch = {}, tokens()[0]
        for name, options in (("plain", {}), ("recomputed", RECOMPUTE)):
            fabric = fabrics.launch(tp_plan="auto", **options)
            model = fabric.setup(llama())
            model(batch, labels=batch)  # checks the plan
            output, size = kept_bytes(lambda model=model: model(batch, labels=batch))
            fabric.backward(output.loss)
            start = model(batch[:, :3], use_cache=True)
            rest = model(batch[:, 3:], past_key_values=start.past_key_values, labels=batch[:, 3:])
            fabric.backward(rest.loss)
            assert rest.past_key_values.get_seq_length() == 6
            model.mark_forward_method("generate")
            text = model.generate(batch, max_new_tokens=3, do_sample=False, pad_token_id=0)
            found[name] = (fabrics.whole([p.grad for p in model.parameters()]), text), size
        return found

    expected = alone(main)["plain"][0]
    for found in run(2, main):
        assert_same(found["recomputed"][0], expected, 1e-5)
        assert found["recomputed"][1] < found["plain"][1] / 3


def test_a_cache_that_a_model_makes_for_one_inside_it_is_read():
    class Prefixed(transformers.LlamaForCausalLM):
        def forward(self, tokens):
            with torch.no_grad():
                cache = self.model(tokens[:, :3]).past_key_values
            return super().forward(tokens[:, 3:], past_key_values=cache).logits

    def main(_=None):
        model = Prefixed(llama().config)
        return fabrics.launch(tp_plan="auto", **RECOMPUTE).setup(model)(tokens()[0]).detach()

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.traced
@pytest.mark.parametrize("compiled", ["nothing", "the blocks", pytest.param("the model", marks=pytest.mark.slow)])
def test_a_cache_that_was_not_asked_for_keeps_its_place_and_cannot_be_used(compiled):
    if compiled == "the model" and torch.__version__ < "2.12":
        pytest.skip("this compiler cannot hold that in one graph")

    def main(_=None):
        graphs, batch = [], tokens()[0]
        fabric = fabrics.launch(tp_plan="auto", **counting(graphs) if compiled == "the blocks" else RECOMPUTE)
        model = fabric.setup(llama())
        model(batch)  # checks the plan
        if compiled == "the model":
            model = torch.compile(model.module, **counting(graphs)["compile"])
        logits, cache = model(batch, return_dict=False)
        if dist.is_initialized():
            assert len(graphs) == (compiled != "nothing")
            for use in (
                cache.get_seq_length,
                lambda: list(cache),
                lambda: fabric.setup(llama())(batch, None, None, cache),
            ):
                assert "only if it passes use_cache=True" in failure(use, kind=AttributeError)
        return logits.detach(), type(cache).__name__

    (logits, kind), (expected, expected_kind) = run(2, main)[0], alone(main)
    assert_same(logits, expected, 1e-5)
    assert kind == expected_kind


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("fsmt", {"decoder_input_ids": tokens()[0] + 3}),
        ("diffusion_gemma", {"decoder_input_ids": tokens()[0] + 3}),
        ("llama", {"position_ids": torch.arange(6)[None] % 3}),
    ],
)
def test_a_call_that_computes_something_else_with_use_cache_off_is_unchanged(family, more):
    def main(_=None):
        fabric = fabrics.launch(tp_plan="auto", **RECOMPUTE if dist.is_initialized() else {})
        model = fabric.setup(tiny_model(family).train())
        output = model(tokens()[0] + 3, **more)[0]
        fabric.backward(output.square().mean())
        return output.detach(), fabrics.whole([p.grad for p in model.parameters()])

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.traced
@pytest.mark.parametrize("family", ["Llama", "Phi3"], ids=["plain layers", "fused layers"])
def test_like_blocks_share_one_graph_with_recomputation_and_fsdp(family):
    def main(_=None):
        graphs = []
        fabric = fabrics.launch(tp_plan="auto", **fabrics.TWO_BY_TWO, fsdp_size=2, **RECOMPUTE, **counting(graphs))
        model = fabric.setup(llama(family, num_hidden_layers=3, num_key_value_heads=2, pad_token_id=None))
        optimizer = fabric.setup_optimizers(fabrics.adamw(model))
        for batch in tokens(2):
            batch = fabrics.own_rows(fabric, batch)
            fabric.backward(model(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        model.mark_forward_method("generate")
        text = model.generate(tokens()[0], max_new_tokens=3, do_sample=False, pad_token_id=0)
        assert len(graphs) == dist.is_initialized()
        return fabrics.weights(model), text

    assert_same(run(4, main), [alone(main)] * 4, 1e-4)


@pytest.mark.traced
def test_fused_layers_compile_when_all_numbers_are_dynamic():
    def main(_=None):
        fabric = fabrics.launch(tp_plan="auto", compile={"backend": "eager", "dynamic": True})
        model, batch = fabric.setup(llama("Phi3", num_key_value_heads=2, pad_token_id=None)), tokens()[0]
        fabric.backward(model(batch, labels=batch).loss)
        return fabrics.whole([p.grad for p in model.parameters()])

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.traced
def test_compiled_blocks_run_the_hooks_that_only_one_has_and_those_that_come_later():
    def doubled(module, _, output):
        return 2 * output if isinstance(module, nn.LayerNorm) else None

    def main(_=None):
        fabric = fabrics.launch(compile={"backend": "eager"})
        model, outputs = fabric.setup(Net()), []
        for register in (
            model.blocks[1].norm.register_forward_hook,
            model.blocks[0].norm.register_forward_hook,
            nn.modules.module.register_module_forward_hook,
        ):
            with register(doubled):
                outputs.append(model(tokens()[0]).detach())
        return outputs

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.traced
def test_a_compiled_block_gives_each_shard_its_own_mask_when_dropout_is_turned_on_later():
    class Scheduled(Net):
        def on_train_batch_start(self, _, number):
            for block in self.blocks:
                block.drop.p = 0.3 * number

    def train(options):
        fit(model := Scheduled(), TP | options, max_steps=3)
        return weights(model)

    for plain, compiled in run(2, lambda _: (train({}), train({"compile": {"backend": "eager"}}))):
        assert_same(compiled, plain, 1e-5)


def test_a_block_with_dropout_on_shards_says_that_it_is_not_compiled_and_mistakes_are_named():
    def main(_):
        graphs = []
        with logged() as lines:
            fit(compiled := Net(dropout=0.3), TP | counting(graphs), max_steps=2)
            fit(plain := Net(dropout=0.3), TP, max_steps=2)
            (flat := Net()).blocks = nn.ModuleList()
            fit(flat, {"tensor_parallel_size": 1} | RECOMPUTE, max_steps=1)
            fabrics.launch(tp_plan="auto", **counting(graphs)).setup(llama())(tokens()[0], use_cache=True)
        assert_same(weights(compiled), weights(plain))
        assert not graphs
        wrong = TP | {"compile": {"bakend": "eager"}}
        assert "does not take the arguments {'bakend'" in failure(fit, Net(), wrong, max_steps=1, kind=ValueError)
        fit(model := Net(), {"tensor_parallel_size": 1} | counting(graphs) | RECOMPUTE, max_steps=1)
        twin, x = copy.deepcopy(model.blocks[0]), torch.ones(1, WIDTH)
        nn.init.zeros_(twin.down.weight), nn.init.zeros_(twin.down.bias)
        assert torch.equal(twin(x), x) and not torch.equal(model.blocks[0](x), x)
        return "\n".join(lines)

    lines = run(2, main)[0]
    assert lines.count("blocks.0 and its like are not compiled for training: they apply dropout") == 1
    assert lines.count("layers.0 and its like are not compiled for training: they are given a cache") == 1
    assert "activation_checkpointing found no repeated blocks" in lines


@pytest.mark.slow
@pytest.mark.traced
def test_a_layer_keeps_its_sharded_weights_when_the_graph_breaks_inside_it():
    def main(_=None):
        model, options = Net(), {"compile": {"backend": "eager"}} if dist.is_initialized() else {}
        del model.blocks[1:]
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up", "down"]))
        for layer in (model.blocks[0].up, model.blocks[0].down):
            layer.base_layer.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        fabric = fabrics.launch(tp_plan="auto", **options)
        model = fabric.setup(model)
        optimizer = fabric.setup_optimizers(fabrics.adamw(model))
        for batch in tokens(2):
            fabric.backward(model(batch).square().mean())
            optimizer.step()
        return fabrics.weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-4)


@pytest.mark.slow
@pytest.mark.traced
def test_recomputation_inside_a_model_that_the_user_compiles():
    def main(_=None):
        fabric, batch = fabrics.launch(tp_plan="auto", check_plan=False, **RECOMPUTE), tokens()[0]
        model = fabric.setup(llama()).module
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if dist.is_initialized() else model
        fabric.backward(forward(batch, labels=batch).loss)
        return fabrics.whole([p.grad for p in model.parameters()])

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.timeout(900)
def test_inductor_trains_as_one_device():
    strategy = TP | RECOMPUTE | {"fsdp_size": 2, "compile": True}
    run(4, lambda _: fit(Net(), strategy, max_steps=3, save="a.ckpt"), deadline=800, timeout=600)
    alone(lambda: fit(Net(), max_steps=3, save="one.ckpt"))
    assert_same(saved("a.ckpt")["state_dict"], saved("one.ckpt")["state_dict"], 1e-4)
