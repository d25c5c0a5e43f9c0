"""`fsdp_size` trains any model as one device does, with a part of its weights on each replica."""

import contextlib

import lightning as L
import peft
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import WeightAveraging
from support import fabrics
from support.devices import host_syncs
from support.models.plain import PLAN, VOCAB, WIDTH, Net, Validating, assert_same, fit, saved, tokens, trainer, weights
from support.models.staged import STAGED, Staged, Whole
from support.ranks import alone, failure, logged, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_tp_ckpt import TensorParallelStrategy, apply_tp_plan

WITH_TP = {"tensor_parallel_size": 2, "tp_plan": PLAN, "fsdp_size": "auto"}
EVERYTHING = dict.fromkeys(("activation_checkpointing", "sequence_parallel", "loss_parallel"), True)
HSDP = {"tensor_parallel_size": 1, "fsdp_size": 2}


class Odd(Validating):
    """Never calls itself, and has all that FSDP2 cannot take by itself."""

    def __init__(self, seed=0):
        super().__init__(tied=True, seed=seed)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.blocks[1].norm = self.blocks[0].norm
        self.blocks[0].wide = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
        self.never, self.rare = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks[1].never = nn.Linear(WIDTH, WIDTH)
        self.blocks[1].requires_grad_(False)

    def on_train_batch_start(self, *_):
        self.blocks[1].requires_grad_(self.global_step > 0)

    def loss(self, batch):
        x = self.embed(batch[:, :-1]) * self.scale
        chosen = batch[:, 0] < 3  # some replicas have no such row
        extra = self.rare(x[chosen]) if chosen.any() else None
        x = x if extra is None else x.index_put((chosen,), extra)
        for block in self.blocks:
            x = block(x)
        logits = torch.cat([self.head(part) for part in x.chunk(2, 1)], 1)
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4, weight_decay=0.5)


class Wrapped(Odd):
    """Replicas may use different layers inside one call."""

    def forward(self, batch):
        return torch.distributions.Normal(Odd.loss(self, batch), 1.0)

    def loss(self, batch):
        return self(batch).mean


class Calls(TorchDispatchMode):
    """Notes each collective call on floats: its name, its ranks and its dtype."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            group = next(dist.ProcessGroup.unbox(arg) for arg in args if isinstance(arg, torch.ScriptObject))
            first = args[0][0] if isinstance(args[0], list) else args[0]
            self.seen.append((func.__name__, tuple(dist.get_process_group_ranks(group)), first.dtype, first.nbytes))
        return func(*args, **kwargs or {})


def test_it_equals_one_device_whatever_the_model_calls_and_uses():
    settings = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}

    def main(rank):
        for name, strategy in (("tp", WITH_TP), ("hsdp", HSDP), ("all", {"fsdp_size": 4})):
            with logged() as lines:
                model = Wrapped(seed=rank)
                fit(model, strategy, save=f"{name}.ckpt", **settings)
            assert model.blocks[0].up.weight.to_local().numel() == WIDTH**2 // (2 if name == "hsdp" else 4)
            assert model.embed.weight.to_local().numel() < VOCAB * WIDTH * 0.6
            assert model.device_mesh["data_parallel"].size() == (2 if name == "tp" else 4)
        return next((line for line in lines if "fsdp_size" in line), None)

    line = run(4, main)[0]
    assert "shards 2 blocks, and the rest as one, over 4 replicas" in line
    assert "scale (too small to cut), blocks.0.wide (its neighbours have another dtype), blocks.0.norm.weight (" in line
    alone(lambda: fit(Wrapped(), save="one.ckpt", **settings))
    for name in ("tp", "hsdp", "all"):
        ours, theirs = saved(f"{name}.ckpt"), saved("one.ckpt")
        assert_same(dict(ours["state_dict"]), dict(theirs["state_dict"]), 2e-5)
        assert_same(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"], 2e-5)


@pytest.mark.parametrize("has_adapters", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_layer_inside_a_block_may_be_called_from_outside_it(has_adapters):
    class Probing(Net):
        def __init__(self):
            super().__init__()
            if has_adapters:
                peft.inject_adapter_in_model(
                    peft.LoraConfig(target_modules=["up", "down"], init_lora_weights=False), self
                )

        def forward(self, tokens):
            x = self.blocks[0](self.embed(tokens))
            for block in self.blocks:  # the second is never called itself
                x = x + block.down(torch.tanh(block.up(block.norm(x))))
            return self.head(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def main(_):
        for name, options in (("plain", {}), ("all", EVERYTHING)):
            fit(Probing(), WITH_TP | options, save=f"{name}.ckpt", max_steps=3)

    run(4, main)
    alone(lambda: fit(Probing(), save="one.ckpt", max_steps=3))
    for name in ("plain", "all"):
        assert_same(dict(saved(f"{name}.ckpt")["state_dict"]), dict(saved("one.ckpt")["state_dict"]), 2e-5)


def test_nothing_passes_between_groups_while_gradients_accumulate_and_gathers_follow_the_precision():
    class Watching(L.Callback):
        def on_train_batch_start(self, *_):
            self.mode = Calls().__enter__()

        def on_train_batch_end(self, *_):
            self.mode.__exit__(None, None, None)
            batches.append(self.mode.seen)

    def between_groups(calls):
        return [call for call in calls if call[1] in ((0, 2), (1, 3), (0, 1, 2, 3)) and call[2] == torch.float32]

    def train_with_fabric(**strategy):
        fabric = fabrics.launch(precision="bf16-mixed", **strategy)
        model = fabric.setup(Net(hidden=64))
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
        for number, batch in enumerate(tokens(2)):
            blocked = fabric.no_backward_sync(model, not number) if dist.is_initialized() else contextlib.nullcontext()
            with Calls() as calls, blocked:
                fabric.backward(fabrics.loss_of(fabric, model, batch))
            batches.append(calls.seen)
        optimizer.step()
        return fabrics.weights(model)

    def main(_=None):
        settings = {"max_steps": 1, "accumulate_grad_batches": 2, "enable_checkpointing": False}
        fit(model := Net(hidden=64), HSDP, precision="bf16-mixed", callbacks=[Watching()], **settings)
        trained = train_with_fabric(tp_plan=None, **HSDP)
        with torch.no_grad():
            in_a_hook = model(tokens()[0]).dtype
        tested = trainer(HSDP).test(model, verbose=False)
        return batches, model.losses, trained, in_a_hook, model(tokens()[0]).dtype, tested

    batches = []
    ranks, (_, losses, expected, *_) = run(4, main), alone(main)
    for seen, _, own_weights, in_a_hook, in_32_bits, _ in ranks:
        assert [bool(between_groups(calls)) for calls in seen] == [False, True, False, True]
        for calls in seen:  # a block's two matrices in 16 bits, and its 88 other numbers in 32
            assert ("_allgather_base_.default", 2 * 2 * 64 * WIDTH + 4 * 88) in [(c[0], c[3]) for c in calls]
            assert {call[2] for call in calls if "reduce_scatter" in call[0]} == {torch.float32}
        assert (in_a_hook, in_32_bits) == (torch.bfloat16, torch.float32)
        assert_same(own_weights, expected, 2e-3)
    assert torch.tensor([own[1] for own in ranks]).mean(0).tolist() == pytest.approx(losses, abs=1e-5)


def test_a_head_may_compute_in_32_bits_under_mixed_precision():
    class Exact(Net):
        def forward(self, tokens):
            hidden = self.blocks[1](self.blocks[0](self.embed(tokens)))
            with torch.autocast("cpu", enabled=False):
                return self.head(hidden.float())

    def main(_=None):
        fit(model := Exact(), HSDP, precision="bf16-mixed", max_steps=1)
        return model.losses[0]

    assert sum(run(2, main)) / 2 == pytest.approx(alone(main), abs=1e-5)


@pytest.mark.slow
def test_stages_averaged_weights_an_early_optimizer_and_an_exact_resume():
    class Early(Validating):
        def __init__(self):
            super().__init__(tied=True)
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch, _):
            penalty = self.blocks[0].up.weight.norm()
            return self.loss(batch) + 0.1 * (penalty + self.head.weight.square().mean())

        def configure_optimizers(self):
            return self.optimizer

    def averaged(name, strategy=None):
        fit(Early(), strategy, callbacks=[WeightAveraging()], enable_checkpointing=False, max_epochs=1, save=name)

    def with_dropout(name, steps, resumed=None):
        with torch.device("meta"):
            model = Net(dropout=0.2)
        fit(
            model,
            WITH_TP | EVERYTHING,
            resumed,
            name,
            max_steps=steps,
            accumulate_grad_batches=2,
            precision="bf16-mixed",
        )

    def main(_):
        stages = STAGED | {"tensor_parallel_size": 1, "fsdp_size": 2, "activation_checkpointing": True}
        fit(Staged(), stages, max_epochs=1, save="staged.ckpt")
        averaged("averaged.ckpt", HSDP | {"activation_checkpointing": True})
        assert (
            fit(Wrapped(), WITH_TP, max_steps=2, precision="bf16-true").lightning_module.scale.dtype == torch.bfloat16
        )
        with_dropout("unbroken.ckpt", 3)
        with_dropout("first.ckpt", 1)
        with_dropout("resumed.ckpt", 3, "first.ckpt")

    run(4, main)
    alone(lambda: (fit(Whole(), max_epochs=1, gradient_clip_val=0.3, save="one.ckpt"), averaged("mean.ckpt"))[1])
    for ours, theirs, atol in (("staged", "one", 1e-4), ("averaged", "mean", 1e-5), ("resumed", "unbroken", 0)):
        assert_same(saved(f"{ours}.ckpt")["state_dict"], saved(f"{theirs}.ckpt")["state_dict"], atol)


def test_between_a_forward_and_a_backward_pass_the_model_shows_the_weights_that_train():
    def main(_=None):
        fabric = fabrics.launch(tp_plan=None, **HSDP)
        model = fabric.setup(Net())
        with torch.inference_mode():
            model(tokens()[0])
        model(tokens()[0])
        optimizer = fabric.setup_optimizers(fabrics.adamw(model))
        for batch in tokens(3):
            model.head.weight.data.mul_(0.9)
            loss = fabrics.loss_of(fabric, model, batch)
            recomputed = checkpoint(model.head, model.embed(batch), use_reentrant=False)
            model.zero_grad()
            fabric.backward(loss + recomputed.square().mean())
            with pytest.raises(IndexError):
                model(batch + VOCAB)
            model(batch)
            optimizer.step()
        return fabrics.weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_channels_last_weights_stay_out_of_fsdp():
    class Convolving(Net):
        def __init__(self):
            super().__init__()
            layers = [[nn.Conv2d(WIDTH, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, WIDTH, 1)] for _ in range(2)]
            self.blocks = nn.Sequential(*(nn.Sequential(*own) for own in layers)).to(memory_format=torch.channels_last)

        def forward(self, tokens):
            return self.head(self.blocks(self.embed(tokens).mT[..., None])[..., 0].mT)

    def main(_=None):
        fit(model := Convolving(), WITH_TP | {"tp_plan": "auto"}, max_steps=2)
        return weights(model)

    assert_same(run(4, main), [alone(main)] * 4, 1e-4)


def test_sparse_gradients_and_complex_weights_stay_out_of_fsdp():
    class Unusual(Net):
        def __init__(self):
            super().__init__()
            self.embed.sparse, self.phase = True, nn.Parameter(torch.ones(VOCAB, dtype=torch.cfloat))

        def forward(self, tokens):
            return (super().forward(tokens) * self.phase).real

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def main(_=None):
        fit(model := Unusual(), HSDP, max_steps=2)
        return weights(model)

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_a_module_may_be_cast_between_steps():
    class Casting(Net):
        def on_train_batch_end(self, *_):
            if self.global_step == 1:  # the first two are no units, and end in the dtype that they had
                for module in (self.embed, self.blocks[0].up, self.blocks[1]):
                    module.double().float()
            elif self.global_step == 2:
                self.double()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def main(_=None):
        fit(model := Casting(), WITH_TP, max_steps=4)
        return weights(model)

    assert_same(run(4, main), [alone(main)] * 4, 1e-5)


def test_mistakes_are_named_on_every_rank():
    class Dropping(Net):
        def forward(self, tokens):
            return self.head(self.blocks[self.global_rank // 2](self.embed(tokens)))

    class Repeating(Net):
        def forward(self, tokens):
            with torch.no_grad():
                for _ in range(self.global_rank // 2):
                    super().forward(tokens)
            return super().forward(tokens)

    class OwnFsdp(Net):
        plan = None

        def configure_model(self):
            if self.plan:
                apply_tp_plan(self, self.device_mesh, self.plan)
            for block in self.blocks:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def refusal(model, strategy):
        return failure(fit, model, strategy, max_steps=2, kind=ValueError)

    def main(_):
        assert "fsdp_size=3 must divide the number of replicas, which is 4" in refusal(
            Net(), {"fsdp_size": 3, "tensor_parallel_size": 1}
        )
        assert "pass tensor_parallel_size=1" in refusal(Net(), {"fsdp_size": "auto"})
        assert "own code calls fully_shard" in refusal(OwnFsdp(), HSDP)
        for model in (Dropping(), Odd()):
            assert "they have called different modules" in refusal(model, WITH_TP)
        for kind in (Dropping, Repeating):
            (own := type("Own", (kind, OwnFsdp), {})()).plan = PLAN
            assert "they have called different modules" in refusal(own, {"tensor_parallel_size": 2})
        uneven = torch.utils.data.DataLoader(tokens()[0, :3])
        predict = trainer(WITH_TP, use_distributed_sampler=True).predict
        assert "the same number of batches, and these have [2], [1]" in failure(predict, Net(), uneven, kind=ValueError)
        advice = refusal(OwnFsdp(), WITH_TP | {"fsdp_size": 1})
        assert "fsdp_size" in advice and "apply_tp_plan" in advice
        (thin := OwnFsdp(hidden=1)).plan = PLAN
        assert "blocks.0.up.weight, blocks.0.up.bias, blocks.0.down.weight" in refusal(
            thin, {"tensor_parallel_size": 2}
        )
        fit(Net(hidden=1), WITH_TP, max_steps=2, save="thin.ckpt")

    with pytest.raises(ValueError, match="fsdp_size must be"):
        TensorParallelStrategy(fsdp_size=0)
    run(4, main)
    alone(lambda: fit(Net(hidden=1), max_steps=2, save="one.ckpt"))
    assert_same(saved("thin.ckpt")["state_dict"], saved("one.ckpt")["state_dict"], 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", [WITH_TP, HSDP], ids=["tp", "hsdp"])
def test_on_a_gpu_with_the_other_options_no_step_waits_for_the_device(strategy):
    class Quiet(Validating):
        def training_step(self, batch, _):
            return self.loss(batch)

        def on_train_batch_start(self, *_):
            self.counting = contextlib.ExitStack()
            self.found = self.counting.enter_context(host_syncs())

        def on_train_batch_end(self, *_):
            self.counting.close()
            syncs.append(self.found)

    def main(_=None):
        fitting = trainer(strategy | EVERYTHING, accelerator="cuda", max_epochs=1)
        fitting.validate(model := Quiet(tied=True), verbose=False)  # in inference mode
        fitting.fit(model)
        fitting.save_checkpoint(f"{dist.is_initialized()}.ckpt")
        return syncs

    syncs = []
    assert [found[2:] for found in run(4, main, backend="nccl")] == [[[], []]] * 4
    alone(main)
    assert_same(saved("True.ckpt")["state_dict"], saved("False.ckpt")["state_dict"], 1e-4)
