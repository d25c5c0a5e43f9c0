"""A sharded parameter, its gradient and all that comes from them act as the whole tensors do on one device."""

import copy
import gc
import math
import os
import sys
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import grad_norm
from support import fabrics
from support.jobs.tensor_programs import Program
from support.models.optimizer_zoo import Zoo
from support.models.plain import PLAN, Net, Validating, assert_same, fit, shard, tokens, weights, world_mesh
from support.models.staged import STAGED, Staged, Whole
from support.models.tiny import tiny_model
from support.ranks import alone, failure, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional as F

from lightning_tp_ckpt import apply_tp_plan, clip_grad_norm_, load_checkpoint, save_checkpoint
from lightning_tp_ckpt._comm.control import alarm
from lightning_tp_ckpt._parallel.whole import meeting
from lightning_tp_ckpt._parallel.whole.meeting import _StuckDetector

AXES = ("data_parallel", "tensor_parallel")


def random_programs(replicas, degree, seeds):
    def main(_):
        mesh = init_device_mesh("cpu", (replicas, degree), mesh_dim_names=AXES)
        truth, model = Zoo().double(), Zoo(fsdp=replicas > 1).double().shard(mesh)
        for seed in seeds:
            Program(seed, truth, model).run(20)

    run(replicas * degree, main, deadline=120 + 5 * len(seeds))


@pytest.mark.parametrize(("replicas", "degree", "count"), [(1, 2, 16), (2, 2, 4)])
def test_random_programs(replicas, degree, count):
    random_programs(replicas, degree, range(count))


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "degree"), [(1, 2), (1, 3), (2, 1), (2, 2)])
def test_many_random_programs(replicas, degree):
    random_programs(replicas, degree, range(100, 100 + int(os.environ.get("TENSOR_PROGRAMS", 200))))


class Touching(Validating):
    """Uses its parameters in every place where users do."""

    def __init__(self, sharding):
        super().__init__()
        self.sharding, self.seen, self.teacher = sharding, [], copy.deepcopy(self.blocks[0]).requires_grad_(False)
        self.blocks[1].up.weight.register_hook(lambda grad: grad.flip(0) * 0.5)

    def configure_model(self):
        if self.device_mesh is not None and self.sharding != "plan":
            shard(self, self.device_mesh["tensor_parallel"])
            for module in (*self.blocks, self) if self.sharding == "fsdp" else ():
                fully_shard(module, mesh=self.device_mesh["data_parallel"])
        nn.init.eye_(self.blocks[0].down.weight)

    def training_step(self, batch, _):
        hidden, weight = self.embed(batch[:, :-1]), self.blocks[0].up.weight
        extra = F.linear(hidden, weight).square().mean() + F.linear(hidden, self.head.weight).square().mean()
        return self.loss(batch) + 0.1 * extra + 0.01 * sum(p.square().sum() for p in self.blocks.parameters())

    def on_before_optimizer_step(self, _):
        self.seen += [float(nn.utils.clip_grad_norm_(self.parameters(), 0.5)), self.head.weight.grad.std().item()]
        self.log_dict(grad_norm(self, 2))

    def on_train_batch_end(self, *_):
        for slow, fast in zip(self.teacher.parameters(), self.blocks[0].parameters(), strict=True):
            slow.data = 0.5 * slow.data + 0.5 * fast.data
        self.teacher.up.bias.data = self.blocks[1].up.weight.data.mean(1)
        self.seen += [self.head.weight.norm().item(), float(grad_norm(self, 1)["grad_1.0_norm_total"])]

    def on_validation_end(self):
        with torch.no_grad():
            self.head.weight[4:] = self.head.weight[:4].mean(0)
        self.blocks[1].up.weight.data = self.blocks[1].up.weight.data * 0.5

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.3, momentum=0.5)


def test_hooks_and_steps_however_the_model_was_sharded():
    def train(sharding, **strategy):
        fit(model := Touching(sharding), strategy, max_steps=3, val_check_interval=2, limit_val_batches=1)
        return model.seen, weights(model)

    def main(_):
        two = {"data_parallel_size": 2}
        return train("plan", tp_plan=PLAN, **two), train("torch", **two), train("fsdp", **two)

    torch.testing.assert_close(run(4, main), [[alone(lambda: train(None))] * 3] * 4, atol=1e-5, rtol=1e-5)


def test_shapes_that_change_in_place_shallow_copies_and_own_generators():
    changes = [
        lambda tensor: tensor.t_(),
        lambda tensor: tensor.unsqueeze_(1).squeeze_(),
        lambda tensor: tensor.transpose_(0, 1).mul_(2),
        lambda tensor: tensor.swapaxes_(0, 1)[1:3].zero_(),
        lambda tensor: copy.copy(tensor).add_(1),
        lambda tensor: tensor[1:7:2].detach().neg_(),
        lambda tensor: tensor.normal_(generator=torch.Generator().manual_seed(3)),
    ]

    def main(_=None):
        model, found = apply_tp_plan(Net(), world_mesh(), PLAN) if dist.is_initialized() else Net(), []
        for weight in (model.blocks[0].up.weight, model.blocks[0].down.weight):
            for change in changes:
                change(alias := weight.data)
                found += fabrics.whole([alias, weight])
        return found

    assert_same(run(2, main), [alone(main)] * 2)


def test_code_for_dtensors_and_what_is_refused():
    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs)
            return inputs @ weight.round().T

        @staticmethod
        def backward(ctx, grad):
            return None, grad.T @ ctx.saved_tensors[0]

    def main(rank):
        mesh, whole = world_mesh(), torch.arange(48.0).view(12, 4)
        model = nn.ModuleDict({"fused": nn.Linear(4, 12), "up": nn.Linear(4, 12), "rest": nn.Linear(4, 12)})
        apply_tp_plan(model, mesh, {"fused": "packed_colwise:4,1,1", "up": "colwise"}, check_plan=False)
        fully_shard(model["rest"], mesh=mesh)
        fused, up, rest = (layer.weight for layer in model.values())
        for weight in (fused, up, rest):
            weight.data.copy_(whole)
            assert isinstance(weight, DTensor) and isinstance(weight, nn.Parameter)
            assert weight.norm().item() == weight.norm().full_tensor().item() == pytest.approx(whole.norm().item())
            assert_same(weight.detach().numpy(), whole.numpy())
        for tensor in (fused, fused.data, fused * 1, model.state_dict()["fused.weight"], copy.deepcopy(fused)):
            assert_same(tensor.full_tensor(), whole)
        assert (up * 2).placements == up.flatten().placements == (Shard(0),) and up.T.placements == (Shard(1),)
        assert_same((up * 2).to_local(), whole.chunk(2)[rank] * 2)
        product = F.linear(distribute_tensor(torch.eye(4), mesh, [Replicate()]), up)
        assert type(product) is DTensor and product.placements == (Shard(1),)
        assert f"{up.max():.1f}" == "47.0" and "DTensor" in f"{up}"

        terms = [Rounding.apply(torch.ones(1, 4), up).sum(), model["up"](torch.ones(1, 4)).sum()]
        for term in terms if torch.__version__ < "2.12" else [sum(terms)]:  # its autograd cannot add the two
            term.backward()
            assert up.grad.placements == up.placements
        dist.all_reduce(up.grad)
        assert up.grad.placements == up.placements and up.grad.tolist() == [[4.0] * 4] * 12

        penalty, loss = rest.square().sum(), model["rest"](whole.requires_grad_()).sum()
        assert "read-only" in failure(up.data.numpy().fill, 0, kind=ValueError)
        return [
            failure(setattr, up, "data", torch.ones(3), kind=RuntimeError),
            failure(up.mul_, 2, kind=RuntimeError),
            failure(up.data.resize_, 3, kind=RuntimeError),
            failure(torch.autograd.grad, penalty + loss, rest, kind=RuntimeError),
            failure(torch.autograd.grad, loss, whole, create_graph=True, kind=RuntimeError),
        ]

    texts = [
        "up.weight is sharded, so its shape",
        "up.weight is a leaf",
        "up.weight is sharded",
        "rest.weight is under FSDP2, which hides",
        "rest.weight is under FSDP2, through which",
    ]
    assert all(text in found for text, found in zip(texts, run(2, main)[0], strict=True))


def test_calls_that_go_past_torchs_dispatch():
    def main(_=None):
        model, kept, found = tiny_model("llama", attn_implementation="eager").eval(), torch.zeros(()), {}
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), "auto")

        def look(module, args, outputs):
            kept.data = heads = outputs[1]
            aliases = kept, torch.from_dlpack(heads), torch.from_dlpack(torch.to_dlpack(heads))
            found["heads"] = [alias.clone() for alias in aliases]  # the next line frees what DLPack points to
            assert getattr(heads, "const_data_ptr", heads.data_ptr)() == aliases[1].data_ptr()
            heads.data = heads * 2
            found["doubled"] = heads + 0

        model.share_memory().model.layers[0].self_attn.register_forward_hook(look)
        with torch.no_grad():
            model(tokens()[0])
        weight = model.lm_head.weight.detach()
        assert weight.is_shared()
        found["weight"] = torch.from_dlpack(torch.to_dlpack(weight)).clone()
        found["grad"] = torch.func.grad(lambda x: F.linear(x, weight).square().sum())(torch.ones(weight.shape[1]))
        mean, variance = weight.mean(1).clone(), weight.square().mean(1).clone()
        F.batch_norm(torch.arange(2.0 * len(mean)).view(2, -1), mean, variance, training=True)
        return found, mean.tolist(), variance.tolist()

    assert_same(run(2, main), [alone(main)] * 2, 1e-3)


def test_a_gather_on_one_rank_is_an_error_and_a_late_rank_is_not(monkeypatch):
    monkeypatch.setattr(meeting, "_POLL_SECONDS", 0.1)
    monkeypatch.setattr(alarm, "PATIENCE_SECONDS", 1)

    class Logging(Net):
        def on_train_batch_end(self, *_):
            if self.trainer.is_global_zero:
                self.head.weight.norm()

    class Stepping(Net):
        def forward(self, tokens):
            if self.trainer.is_global_zero:
                self.embed.weight.mean()
            return super().forward(tokens)

    def in_a_step(_):
        with pytest.raises(RuntimeError, match=r"mean of embed\.weight needs every rank"):
            fit(Stepping(), {"tp_plan": PLAN, "check_plan": False}, max_steps=1)

    def alone_on_rank_zero(function):
        with pytest.raises(RuntimeError) as caught:
            function()
        return str(caught.value)

    def main(rank):
        model, texts = apply_tp_plan(Net(), world_mesh(), PLAN), []
        for function in (model.head.weight.norm, model.embed.weight.full_tensor):  # before the first meeting, and after
            texts += [] if rank else [alone_on_rank_zero(function)]
            dist.barrier()
            time.sleep(rank * 1.5)
            assert_same(model.head.weight.sum().item(), Net().head.weight.sum().item(), 1e-5)
        texts.append(failure((model.head, model.embed)[rank].weight.tolist, kind=RuntimeError))
        texts.append(failure(fit, Logging(), {"tp_plan": PLAN}, max_steps=2, kind=RuntimeError))
        monkeypatch.setattr(meeting, "RANK_ZERO_SECONDS", 0.5)  # the other rank now has nothing more to do
        return None if rank else [*texts, alone_on_rank_zero(model.head.weight.data.std)]

    causes = "norm of head.weight", "full_tensor of embed.weight", "rank 1 came for tolist of embed.weight"
    causes += "norm of head.weight", "std of head.weight"
    assert all(cause in text and "rank == 0" in text for cause, text in zip(causes, run(2, main)[0], strict=True))
    run(2, in_a_step, deadline=90)  # the other rank has begun its forward pass


def test_a_write_on_some_ranks_alone_is_an_error_at_the_next_step_or_save():
    writes = [
        lambda weight: weight.data.mul_(0.5),
        lambda weight: nn.init.zeros_(weight),
        lambda weight: torch._foreach_add_([weight.detach()[:, :1]], 1),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ]

    class Writing(Net):
        def on_train_batch_end(self, *_):
            self.embed.weight.data.mul_(0.9)
            if self.trainer.is_global_zero:
                (self.embed.weight.detach() * 2).add_(1)  # a copy is this rank's own affair
                self.head.weight.data.clamp_(-1, 1)

    def main(rank):
        save_checkpoint("good.pt", model := apply_tp_plan(Net(), world_mesh(), PLAN))
        for write in writes:
            write(model.embed.weight)
            if rank == 0:
                write(model.head.weight)
            assert "written to head.weight on only some" in failure(save_checkpoint, "bad.pt", model)
            load_checkpoint("good.pt", model)
            save_checkpoint("good.pt", model)
        text = failure(fit, Writing(), {"tp_plan": PLAN}, max_steps=3, kind=ValueError)
        assert "written to head.weight on only some" in text

    run(2, main)
    assert not os.path.exists("bad.pt")


@pytest.mark.parametrize("degree", [1, 2])
def test_what_fsdp_would_drop_is_an_error(degree):
    writes = [
        lambda weight: weight.data.mul_(0.5),
        lambda weight: nn.init.ones_(weight),
        lambda weight: setattr(weight, "data", weight.data.clone()),
    ]
    harmless = [lambda weight: weight.data.sum(), lambda weight: weight.data.clamp_(-100, 100)]

    def main(_):
        mesh = init_device_mesh("cpu", (2, degree), mesh_dim_names=AXES)

        def sharded(touch=lambda _: None, tied=False):
            model = apply_tp_plan(Net(tied=tied), mesh["tensor_parallel"], PLAN)
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh["data_parallel"])
            model.blocks[1].up.register_forward_pre_hook(lambda layer, _: [touch(layer.weight), None][1])
            return model

        for touch in harmless:
            assert_same(sharded(touch)(tokens()), Net()(tokens()), 1e-5)
        for write in writes:
            assert "blocks.1.up.weight was changed while" in failure(sharded(write), tokens(), kind=RuntimeError)
        for has_run in (True, False) if torch.__version__ < "2.16" else (True,):  # which has an error of its own
            model = sharded()
            if has_run:
                model(tokens()).sum().backward()
            others = {"blocks.0.up.weight": model.blocks[0].up.weight * 2}
            text = failure(torch.func.functional_call, model, others, tokens(), kind=RuntimeError)
            assert "blocks.0.up.weight is under FSDP2, which would ignore" in text
        (model := sharded())(tokens()).sum().backward()
        nn.utils.parametrize.register_parametrization(model.blocks[0].norm, "weight", nn.Tanh())
        assert "blocks.0.norm.weight is under FSDP2, which would ignore" in failure(model, tokens(), kind=RuntimeError)
        (model := sharded(tied=True))(tokens()).sum().backward()
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        assert ".weight is under FSDP2, which would ignore" in failure(model, tokens(), kind=RuntimeError)

    run(2 * degree, main)


def test_clip_grad_norm_covers_all_stages():
    class Measuring(Staged):
        def on_before_optimizer_step(self, _):
            heads = [parameter for name, parameter in self.named_parameters() if "head" in name]
            self.norms = [clip_grad_norm_(self.parameters(), math.inf, 1), clip_grad_norm_(heads, math.inf)]

    def main(_):
        fit(model := Measuring(), STAGED, max_steps=1)
        return model.norms

    def truth():
        (model := Whole()).loss(tokens()[0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        return [nn.utils.clip_grad_norm_(model.parameters(), math.inf, 1), model.head.weight.grad.norm()]

    assert_same(run(2, main), [alone(truth)] * 2, 1e-5)


@pytest.mark.traced
def test_a_compiled_loss_that_uses_parameters_is_one_graph():
    def main(_=None):
        model = nn.Sequential(*Net().blocks[0].children())

        def loss(x):
            weight = model[1].weight
            return model(x).sum() + F.linear(x, weight).square().mean() + weight.square().sum().sqrt()

        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), {"1": "colwise", "2": "rowwise"}, check_plan=False)
            loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
        (value := loss(torch.arange(16.0).view(2, 8).sin())).backward()
        return value.item(), [parameter.grad.tolist() for parameter in model.parameters()]

    assert_same(run(2, main), [alone(main)] * 2, 1e-5)


def test_no_collection_runs_while_a_ranks_stack_is_read(monkeypatch):
    """In Python 3.11 one can freeze the rank, or let it return from a frame that the reader then writes to."""
    monkeypatch.setattr(meeting, "_OPERATOR_CODE", ("",))  # the whole stack is read

    def main(_):
        watcher, answers, interrupted = types.SimpleNamespace(is_in_meeting=False), set(), set()
        gc.callbacks.append(lambda *_: interrupted.add(sys._getframe(1).f_code.co_name))
        gc.enable()
        for threshold in range(1, 60):  # one of them is crossed in the middle of the reading
            gc.collect(0)
            gc.set_threshold(threshold)
            for _ in range(60):
                garbage = [threading.local()]  # freeing it takes the lock that the reading holds
                garbage.append(garbage)
                del garbage
                answers.add(_StuckDetector._main_call(watcher)[1])
        assert answers == {False} and gc.isenabled()
        assert "main" in interrupted and not interrupted & {"walk_stack", "<genexpr>"}

    run(1, main, backend=None, deadline=60)


def test_hooks_on_the_node_that_accumulates_a_gradient_are_called_or_refused():
    def main(_):
        model, seen = apply_tp_plan(Net(), world_mesh(), PLAN), []
        pair = model.blocks[0].up.weight, model.head.weight
        hook = torch.autograd.graph.register_multi_grad_hook(pair, lambda grads: seen.extend(g.shape for g in grads))
        node = pair[0].expand_as(pair[0]).grad_fn.next_functions[0][0]
        model.loss(tokens()[0]).backward()
        assert node.variable is pair[0] and seen == [(8, 8), (13, 8)]
        hook.remove(), model.zero_grad()
        pair[1].view_as(pair[1]).square().sum().backward()
        assert torch.equal(pair[1].grad, 2 * pair[1])
        fully_shard(model := apply_tp_plan(Net(), world_mesh(), {}), mesh=world_mesh())
        return failure(torch.autograd.graph.get_gradient_edge, model.head.weight, kind=RuntimeError)

    assert run(2, main)[0].startswith("head.weight is under FSDP2, which hides its layer from the parameter's node")


def test_the_compilers_questions_about_a_shape_gather_nothing():
    def main(rank):
        weight, aten = apply_tp_plan(Net(), world_mesh(), PLAN).head.weight, torch.ops.aten
        return rank or (aten.sym_size.int(weight, 0), aten.sym_stride.int(weight, 0), aten.sym_numel.default(weight))

    assert run(2, main)[0] == (13, 8, 104)
