"""Tensors that are not plain and dense are saved and loaded as torch does it, or refused by name."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from support.fabrics import launch
from support.models.plain import PLAN, Net, assert_same, fit, sharded_net, step, world_mesh
from support.ranks import alone, failure, run
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint, save_checkpoint
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._cli.commands import main as command

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagged(Tensor):
    """A subclass with memory of its own."""


torch.serialization.add_safe_globals([TwoTensor, Tagged, torch._utils._rebuild_nested_tensor])  # the last for 2.16


def two(*shape):
    return TwoTensor(torch.randn(shape), torch.randn(shape))


def contents(node):
    """The types and the values of a tree's tensors, in a form that `==` compares."""
    if isinstance(node, dict):
        return {key: contents(value) for key, value in node.items()}
    if not isinstance(node, Tensor):
        return node
    if isinstance(node, DTensor):
        return contents(node.to_local() if node.placements == (Replicate(),) else node.full_tensor())
    if is_traceable_wrapper_subclass(node):
        return type(node), [contents(getattr(node, name)) for name in node.__tensor_flatten__()[0]]
    parts = node.unbind() if node.is_nested else [node.dequantize() if node.is_quantized else node.to_dense()]
    return type(node), node.layout, node.dtype, [part.resolve_conj().resolve_neg().tolist() for part in parts]


class Zoo(Net):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.pair = nn.Parameter(two(3, 2), requires_grad=False)
        buffers = {"two": two(5), "four": TwoTensor(two(2), two(2)), "tagged": torch.randn(4).as_subclass(Tagged)}
        buffers |= {"conjugate": torch.randn(3, dtype=torch.cfloat).conj(), "negated": torch.randn(3)._neg_view()}
        buffers |= {"sparse": torch.randn(3).diag().to_sparse(), "csr": torch.randn(3).diag().to_sparse_csr()}
        buffers["quantized"] = torch.quantize_per_tensor(torch.randn(3), 0.1, 2, torch.qint8)
        for name, value in buffers.items():
            self.register_buffer(name, value)
        self.extra = {"nested": torch.nested.nested_tensor([torch.randn(2), torch.randn(3)]), "large": two(2**18 + 1)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_every_kind_is_saved_as_by_torch_and_loaded_as_by_torch():
    root, truth = os.getcwd(), contents(Zoo().state_dict())
    torch.save(Zoo().state_dict(), "torch.pt")

    def main(_):
        save_checkpoint("plain.pt", apply_tp_plan(Zoo(), world_mesh(), PLAN))
        (fabric := launch()).save("fabric.pt", {"state_dict": fabric.setup(Zoo())})
        for name, options in {"trainer": {}, "later": {"async_save": True}}.items():
            saver = ModelCheckpoint(root, name, every_n_train_steps=1)
            done = fit(Frozen(), {"tp_plan": PLAN} | options, callbacks=[saver], max_steps=1)
        gathered = done.strategy.lightning_module_state_dict()
        assert not gathered or contents(gathered) == truth
        fit(Frozen(), {"tp_plan": PLAN, "save_distributed_checkpoint": True}, save=f"{root}/folder", max_steps=1)
        for name in ("torch.pt", "plain.pt", "folder"):
            load_checkpoint(f"{root}/{name}", model := apply_tp_plan(Zoo(seed=1), world_mesh(), PLAN))
            assert contents(model.state_dict()) == truth, name
        fabric.load("fabric.pt", {"state_dict": (model := fabric.setup(Zoo(seed=1)))})
        assert contents(model.state_dict()) == truth
        fit(model := Frozen(seed=1), {"tp_plan": PLAN}, "trainer.ckpt", max_steps=2)
        assert contents(model.state_dict()) == truth

    class Frozen(Zoo):
        def configure_optimizers(self):
            return torch.optim.SGD(self.blocks.parameters(), lr=0)

    run(2, main)
    for name in ("plain.pt", "fabric.pt", "trainer.ckpt", "later.ckpt"):
        assert contents(torch.load(name)["state_dict"]) == truth, name


def test_pipeline_stages_join_their_wrappers():
    def build(seed, stages=(0, 1)):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Module(), nn.Module())
        for number in (0, 1):
            model[number].weight = nn.Parameter(two(3))
            if number not in stages:
                model[number] = nn.Identity()
        return model

    def main(rank):
        save_checkpoint("a.pt", build(0, [rank]))
        load_checkpoint("a.pt", model := build(1, [rank]))
        assert contents(model.state_dict()) == contents(build(0, [rank]).state_dict())
        model[rank].register_buffer("graph", torch.eye(2).to_sparse() if rank else None)
        assert "state_dict.1.graph is a sparse_coo Tensor" in failure(save_checkpoint, "a.pt", model)

    run(2, main)
    assert contents(torch.load("a.pt")["state_dict"]) == contents(build(0).state_dict())


def test_optimizer_state_keeps_its_type_or_is_refused_by_name():
    def state_of(model, make, names):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for name in names:
            optimizer.state[parameter]["momentum_buffer"] = make((parameter := model.get_parameter(name)).shape)
        return optimizer

    truths = {}
    cases = {"two": (two, ["embed.weight"]), "tagged": (lambda s: torch.randn(s).as_subclass(Tagged), ["head.weight"])}
    for name, (make, names) in (cases | {"cut": (lambda shape: two(*shape), ["head.weight"])}).items():
        optimizer = state_of(model := Net(), make if name != "two" else lambda shape: two(*shape), names)
        truths[name] = contents(optimizer.state_dict()["state"])
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{name}.pt")

    def main(_):
        for name in cases:
            optimizer = state_of(model := sharded_net(), None, [])
            load_checkpoint(f"{name}.pt", model, optimizer=optimizer)
            save_checkpoint(f"{name}.again", model, optimizer=optimizer)
        before = contents((model := sharded_net()).state_dict())
        text = failure(load_checkpoint, "cut.pt", model, optimizer=state_of(model, None, []))
        assert "momentum_buffer of head.weight is a TwoTensor" in text and contents(model.state_dict()) == before

    run(2, main)
    for name in cases:
        assert contents(torch.load(f"{name}.again")["optimizer_states"][0]["state"]) == truths[name]


def holding(value):
    model = nn.Module()
    model.register_buffer("odd", value)
    model.register_buffer("usual", torch.randn(2))
    return model


def test_what_cannot_be_saved_or_loaded_is_named_and_nothing_is_lost():
    torch.save(state := holding(two(4)).state_dict(), "a.pt")
    root = os.getcwd()

    def main(rank):
        sharded = DTensor.from_local(two(2), world_mesh(), [Shard(0)], run_check=False)
        (freed := torch.ones(4)).untyped_storage().resize_(0)
        for value, kind in (
            (sharded, "sharded TwoTensor"),
            (torch.ones(4, device="meta"), "meta Tensor"),
            (torch._efficientzerotensor(4), "zero Tensor"),
            (freed, "Tensor, whose memory does not"),
        ):
            assert f"odd is a {kind}" in failure(save_checkpoint, "a.pt", holding(value))
        for name in ("b.safetensors", "folder"):
            for value in (two(4), torch.eye(2).to_sparse()):
                assert "odd" in failure(save_checkpoint, name, holding(value))
                assert "odd" in failure(save_checkpoint, name, holding(value), dtype=torch.bfloat16)
        save_checkpoint("tagged.safetensors", holding(torch.ones(2).as_subclass(Tagged)))
        with torch.device("meta"):
            blank = two(4)
        for value, kind in ((sharded, "TwoTensor, which cannot be cut"), (blank, "meta TwoTensor")):
            before = (model := holding(value)).usual.clone()
            assert f"odd is a {kind}" in failure(load_checkpoint, "a.pt", model)
            assert_same(model.usual, before)
        whole = DTensor.from_local(two(4), world_mesh(), [Replicate()], run_check=False)
        load_checkpoint(f"{root}/a.pt", model := holding(whole))
        assert isinstance(model.odd, DTensor) and contents(model.state_dict()) == contents(state)
        save_checkpoint("whole.pt", model)

    run(2, main)
    assert contents(torch.load("a.pt")) == contents(torch.load("whole.pt")["state_dict"]) == contents(state)
    assert load_file("tagged.safetensors")["odd"].tolist() == [1, 1]
    assert not os.path.exists("b.safetensors") and not os.path.exists("folder")


def test_a_subclass_in_the_file_fills_a_plain_model_as_in_torch():
    state = {"weight": two(4, 2), "bias": torch.randn(4).as_subclass(Tagged)}
    torch.save(state, "a.pt")
    (truth := nn.Linear(2, 4)).load_state_dict(state)

    def main(_):
        model = apply_tp_plan(nn.Sequential(nn.Linear(2, 4, device="meta")), world_mesh(), {"0": "colwise"})[0]
        load_checkpoint("a.pt", model)
        assert contents(model.state_dict()) == contents(truth.state_dict())

    run(2, main)


def test_the_command_line(capsys):
    for seed in (0, 1):
        torch.save(Zoo(seed).state_dict(), f"{seed}.pt")
    assert [command(line.split()) for line in ("inspect 0.pt", "verify 0.pt", "diff 0.pt 0.pt")] == [0, 0, 0]
    assert "four.b.a" in capsys.readouterr().out
    assert command(["diff", "0.pt", "1.pt"]) == 1 and "two.b: largest difference" in capsys.readouterr().out
    assert command(["export", "0.pt", "a.safetensors"]) == 1 and "pair is a TwoTensor" in capsys.readouterr().err


def test_only_plain_tensors_are_seen_as_bytes():
    ones = torch.ones(4, dtype=torch.cfloat)
    for tensor in (
        two(2),
        ones.conj(),
        ones[::2],
        ones.to("meta")[1:],
        torch._efficientzerotensor(4),
        ones.to_sparse(),
    ):
        with pytest.raises(TypeError, match="not one run of values"):
            byte_view(tensor)


def test_weights_that_torchao_quantized_after_sharding():
    quantization = pytest.importorskip("torchao.quantization")

    def quantized(model):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model

    def main(_):
        save_checkpoint("a.pt", quantized(sharded_net(seed=0)))
        load_checkpoint("a.pt", model := quantized(sharded_net(seed=1)))
        assert isinstance(model.head.weight.qdata, DTensor)
        return contents(model.state_dict())

    results, truth = run(2, main), contents(quantized(Net()).state_dict())
    assert results == [truth, truth] and contents(torch.load("a.pt")["state_dict"]) == truth


@pytest.mark.parametrize("bits", [8, 4])
def test_torchao_weights_and_optimizer_state(bits, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # its optimizers compile their step
    optim, quantization = pytest.importorskip("torchao.optim"), pytest.importorskip("torchao.quantization")

    class Model(Net):
        def __init__(self, seed=0):
            super().__init__(hidden=1024, seed=seed)
            quantization.quantize_(self.head, quantization.Int8WeightOnlyConfig())

        def configure_optimizers(self):
            return getattr(optim, f"AdamW{bits}bit")(self.blocks.parameters(), lr=0.01)

    def everything(model, optimizer):
        return contents({"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]})

    def one_device():
        step(model := Model(), optimizer := model.configure_optimizers(), 2)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "torch.pt")
        saved = everything(model, optimizer)
        step(model, optimizer)
        return saved, everything(model, optimizer)

    def main(_):
        load_checkpoint("torch.pt", model := Model(1), optimizer=(optimizer := model.configure_optimizers()))
        assert everything(model, optimizer) == saved
        save_checkpoint("ours.pt", model, optimizer=optimizer)
        step(model, optimizer)
        assert everything(model, optimizer) == later

        whole = {"tensor_parallel_size": 1}
        fit(Model(), whole, save="a.ckpt", max_steps=2)
        runs = [fit(Model(int(bool(path))), whole, path, max_steps=3) for path in (None, "a.ckpt")]
        unbroken, resumed = (everything(done.lightning_module, done.optimizers[0]) for done in runs)
        assert resumed == unbroken

        model = apply_tp_plan(Model(), world_mesh(), {key: PLAN[key] for key in ("blocks.*.up", "blocks.*.down")})
        optimizer = model.configure_optimizers()
        assert f"of blocks.0.up.weight is a OptimState{bits}bit" in failure(
            load_checkpoint, "torch.pt", model, optimizer=optimizer
        )
        optimizer.state[weight]["exp_avg"] = optimizer._new_buffer(weight := model.blocks[0].up.weight, True)
        text = failure(save_checkpoint, "ours.pt", model, optimizer=optimizer)
        assert f"exp_avg is a sharded OptimState{bits}bit" in text

    saved, later = alone(one_device)
    run(2, main)
    ours = torch.load("ours.pt")
    assert contents({"model": ours["state_dict"], "optimizer": ours["optimizer_states"][0]["state"]}) == saved


@pytest.mark.gpu
def test_wrappers_on_a_device():
    def build(seed, device):
        torch.manual_seed(seed)
        model = nn.ParameterDict({"plain": torch.randn(4).to(device)})
        model.register_buffer("pair", two(4).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer.state[model.plain]["momentum_buffer"] = two(4).to(device)
        return model, optimizer

    def everything(model, optimizer):
        return contents({"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]})

    def main(_):
        model, optimizer = build(0, "cuda")
        save_checkpoint("a.pt", model, optimizer=optimizer)
        model, optimizer = build(1, "cuda")
        load_checkpoint("a.pt", model, optimizer=optimizer)
        state = optimizer.state[model.plain]["momentum_buffer"]
        assert state.is_cuda and state.a.is_cuda and type(state.a) is Tensor
        return everything(model, optimizer)

    assert run(2, main, backend="nccl") == [everything(*build(0, "cpu"))] * 2
    pair = torch.load("a.pt")["state_dict"]["pair"]
    assert pair.is_cpu and pair.a.is_cpu
