"""`tp_plan="auto"` on modules of no library, against a copy that is not sharded."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.jobs.auto import trains_alike
from support.models import own
from support.models.own import WIDTH, Decoder
from support.models.plain import Net, assert_same, fit, weights, world_mesh
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torchmetrics import MeanMetric

from lightning_tp_ckpt import apply_tp_plan

IDS = torch.randint(50, (3, 7), generator=torch.Generator().manual_seed(0))


def on_ids(model):
    return model(IDS)


def decoders(**cases):
    return {name: trains_alike(functools.partial(Decoder, *parts), on_ids) for name, parts in cases.items()}


@pytest.mark.parametrize("degree", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_attention_and_mlps_are_cut_however_they_are_written(degree):
    def main(_):
        return decoders(
            input_width=(own.FromInputWidth, own.Gated),
            interleaved=(own.Interleaved, lambda: own.plain_mlp(hidden=67, activation=nn.PReLU)),
            one_key=(own.OneKey, lambda: own.Gated(nn.LayerNorm(48))),
            guessed=(own.OnlyForDevices, own.plain_mlp),
            low_rank=(lambda: own.FromInputWidth(layer=own.LowRank), lambda: own.plain_mlp(own.LowRank)),
            convolutions=(own.Mixer, own.plain_mlp),
        )

    for name, (held, lone, gathers) in run(degree, main)[0].items():
        assert not gathers, name
        assert held < 1 / degree + (0.15 if name in ("low_rank", "convolutions") else 0.04), name
        assert bool(lone) == (name == "convolutions")


def test_a_block_that_cannot_be_cut_gathers_and_says_why():
    def main(_):
        with logged() as lines:
            decoders(
                known=(lambda: own.FromInputWidth(heads=1), lambda: own.Gated(own.Centred(always=True))),
                hidden=(own.FromInputWidth, lambda: own.Gated(own.Centred(always=False))),
            )
            trains_alike(lambda: Decoder(own.OnlyForDevices), lambda m: m.train()(IDS), check_plan=False)
        return lines

    known, _, found_by_the_check, unchecked = run(2, main)[0]
    assert "layers.*.mixer gathers its activations, since 2 does not divide its 1 heads" in known
    assert "layers.*.mlp gathers its activations, since it mixes the features of all ranks" in known
    assert found_by_the_check.startswith("layers.*.mlp gathers its activations")
    assert "layers.*.mixer gathers its activations, since only check_plan could tell" in unchecked


class Between(nn.Module):
    """An MLP whose activation is `function(self, hidden)`."""

    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(8, 16), nn.Linear(16, 8), function
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        return x + self.down(self.function(self, self.up(x)))


def keeps_a_loss(block, hidden):
    block.kept = hidden.abs().mean()
    return hidden.relu()


def keeps_a_number(block, hidden):
    block.kept = hidden.detach().std().item()
    return hidden.relu()


def keeps_a_peak(block, hidden):
    block.peak.copy_(hidden.detach().max())
    return hidden.relu()


def test_what_a_block_keeps_counts_and_so_do_its_functions():
    def stack(*functions):
        return lambda: nn.Sequential(*map(Between, functions))

    def call(model):
        output = model(torch.randn(3, 5, 8))
        return output, *(torch.as_tensor(getattr(block, "kept", 0.0)) for block in model)

    def main(_):
        cases = [stack(function, function) for function in (keeps_a_loss, keeps_a_number, keeps_a_peak)]
        cases += [stack(lambda _, h: h.relu(), lambda _, h: h.softmax(-1))]
        assert all(trains_alike(build, call)[2] for build in cases)
        assert not trains_alike(stack(*[lambda _, h: h.relu()] * 2), call)[2]
        plan = {"*.up": "colwise", "*.down": "rowwise"}
        return failure(call, apply_tp_plan(cases[0](), world_mesh(), plan), kind=ValueError)

    assert "what it keeps in 0.kept differs" in run(2, main)[0]


OUTSIDE = {}
WAYS_OUT = {  # how a block hands out a value, given a dict; and how its caller gets that from what this returns
    "dict": (lambda block, given, value: given.update(value=value), lambda block, given, _: given["value"]),
    "callback": (lambda block, given, value: given["add"](value), lambda block, given, _: given["add"].__self__.pop()),
    "member": (lambda block, given, value: block.log.rows.append(value), lambda block, *_: block.log.rows.pop()),
    "object": (lambda block, given, value: SimpleNamespace(value=value), lambda block, given, more: more.value),
    "distribution": (lambda block, given, value: torch.distributions.Normal(value, 1), lambda *found: found[-1].loc),
    "global": (lambda block, given, value: OUTSIDE.update(value=value), lambda *_: OUTSIDE["value"]),
    "closure": (lambda block, given, value: lambda: value, lambda block, given, more: more()),
}


class HandingOut(Between):
    def __init__(self, function, way):
        super().__init__(function)
        self.way, self.log = way, SimpleNamespace(rows=[])

    def forward(self, x, given=None):
        hidden = self.up(x)
        return x + self.down(hidden), WAYS_OUT[self.way][0](self, given or {"add": id}, self.function(hidden))


def test_what_a_block_hands_out_is_whole_whichever_way_it_goes():
    def call(model):
        output, more = model[0](torch.randn(3, 5, 8), given := {"add": [].append})
        return output + WAYS_OUT[model[0].way][1](model[0], given, more).square().mean()

    def stack(function, way):
        return lambda: nn.ModuleList([HandingOut(function, way)])

    def main(_):
        for way in WAYS_OUT:
            assert trains_alike(stack(lambda hidden: hidden.abs().mean(), way), call)[2], way
            assert not trains_alike(stack(lambda hidden: hidden.new_ones(()), way), call)[2], way
            assert way in ("global", "closure") or trains_alike(stack(torch.tanh, way), call)[2], way
        model = apply_tp_plan(stack(torch.mean, "global")(), world_mesh(), {"*.up": "colwise", "*.down": "rowwise"})
        return failure(call, model, kind=ValueError)

    assert "what it keeps in a place outside it" in run(2, main)[0]


def test_a_metric_is_no_layer_although_it_compares_equal_to_all():
    class Measured(Net):
        def __init__(self):
            super().__init__()
            self.mean, self.blocks[0].mean = MeanMetric(), MeanMetric()

        def training_step(self, batch, _):
            self.mean.update(loss := self.loss(batch))
            return loss

    def main(_=None):
        fit(model := Measured(), {"tp_plan": "auto"}, max_steps=2)
        return weights(model), model.mean.compute()

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_a_dict_mixes_auto_with_styles():
    def placements(plan):
        trains_alike(Decoder, on_ids, plan)
        model = apply_tp_plan(Decoder(), world_mesh(), plan)
        return {name: str(p.placements[0]) for name, p in model.named_parameters() if hasattr(p, "placements")}

    def main(_):
        own_mlp = {"layers.0.mlp.0": ColwiseParallel(), "layers.0.mlp.2": "rowwise"}
        return placements({"layers.1": "auto"} | own_mlp), placements({"": "auto", "layers.*.mlp": "replicate"})

    some, most = run(2, main)[0]
    assert {name.rpartition(".")[0] for name in some} == {
        *(f"layers.{n}.mlp.{layer}" for n in (0, 1) for layer in (0, 2)),
        *("layers.1.mixer.fused", "layers.1.mixer.out"),
    }
    assert "tokens.weight" in most
    assert not any("mlp" in name for name in most)


def test_looking_at_a_model_leaves_no_trace():
    class Counting(own.Gated):
        def forward(self, x):
            self.calls.append(torch.rand(()) + random.random() + np.random.rand())
            self.last = x
            return super().forward(x)

    def main(_):
        model, seen = Counting(), []
        model.calls = []
        model.up.register_forward_hook(lambda *_: seen.append(1))
        state, _, _ = torch.get_rng_state(), random.seed(1), np.random.seed(1)
        with torch.inference_mode():
            apply_tp_plan(model, world_mesh(), "auto")
        assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())
        is_cut = model.down.weight.to_local().shape == (WIDTH, 24)
        return is_cut, model.calls, seen, hasattr(model, "last"), torch.equal(state, torch.get_rng_state())

    assert run(2, main)[0] == (True, [], [], False, True)


def test_torchs_attention_and_transformers_give_one_devices_results():
    padding = torch.arange(7) >= torch.tensor([[7], [5], [6]])
    causal = nn.Transformer.generate_square_subsequent_mask(7)

    def attend(module):
        x, key = torch.randn(7, 3, WIDTH), torch.randn(7, 3, module.kdim)
        masks = {"key_padding_mask": padding, "attn_mask": torch.eye(7, dtype=torch.bool).repeat(3 * 4, 1, 1)}
        masks["attn_mask"][1::2] = False
        return (
            module(x, key, key, **masks),
            module(x[:, 0], key[:, 0], key[:, 0], average_attn_weights=False),
            module(x, key, key, attn_mask=causal, need_weights=False),
        )

    def translate(model):
        x = torch.randn(3, 7, WIDTH)
        memory = model.encoder(x, src_key_padding_mask=padding)  # the fast path leaves out the padding
        return memory, model.decoder(x, memory, tgt_mask=causal, tgt_is_causal=True)

    def main(_):
        unusual = {"kdim": 8, "vdim": 8, "add_bias_kv": True, "add_zero_attn": True}
        return [
            trains_alike(lambda: nn.MultiheadAttention(WIDTH, 4), attend),
            trains_alike(lambda: nn.MultiheadAttention(WIDTH, 4, **unusual), attend),
            trains_alike(lambda: nn.Transformer(WIDTH, 4, 2, 2, 64, dropout=0, batch_first=True), translate),
        ]

    assert [(held < 0.53, gathers) for held, _, gathers in run(2, main)[0]] == [(True, "")] * 3
