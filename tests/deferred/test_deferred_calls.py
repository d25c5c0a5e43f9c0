"""Any call on a deferred tensor does what it does on a real one, and none kills the process."""

import copy
import io
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support.models.plain import PLAN, Net, assert_same, fit, sharded_net, weights
from support.ranks import DIED, run
from torch import Tensor, nn
from torch.utils import swap_tensors
from torch.utils.dlpack import to_dlpack

from lightning_tp_ckpt import load_checkpoint
from lightning_tp_ckpt._deferred import tensor as deferred

STATEMENTS = """
real.data = a; out = real.add_(1)
real = nn.Parameter(real); real.data = a.t() * 2; out = real.sum()
a.data = real; out = real.add_(1)
a.data = b; out = b.add_(1)
real.set_(a); out = real.add_(1)
real.set_(a.untyped_storage(), 1, (2,), (1,)); out = real.add_(1)
a.set_(real); out = real.add_(1)
a.set_(b); out = b.add_(1)
a.set_(real.untyped_storage(), 1, (2,), (1,)); out = real.add_(1)
a.set_(); out = a.shape
real.grad = a; out = real.grad * 2
out = torch.from_dlpack(to_dlpack(a)).add_(1)
out = torch.from_dlpack(torch.utils.dlpack.to_dlpack(a[1] * 2))
out = torch.from_dlpack(torch.to_dlpack(a.t()))
out = torch.from_dlpack(a).add_(1)
out = np.from_dlpack(a)
out = np.asarray(a); out += 1
out = np.array([a[0], b[1]])
out = torch.from_numpy(a.numpy()).add_(1)
out = a.data_ptr() == a.view(-1).data_ptr() != 0
out = getattr(a, "const_data_ptr", a.data_ptr)() == a.data_ptr()
out = bytes(a.untyped_storage().tolist())
out = a.storage().tolist()
out = nn.Parameter(a); out.data.add_(1)
out = nn.Parameter(a); out.square().sum().backward(); out = out.grad
out = nn.Buffer(a).add_(1)
out = Tensor(a).add_(1)
out = torch.FloatTensor(a).add_(1)
out = torch.autograd.Variable(a).add_(1)
out = Tensor._make_subclass(Tagged, a).add_(1)
out = a.as_subclass(Tagged).add_(1)
out = torch.tensor(a), torch.as_tensor(a), torch.asarray(a, copy=True), real.new_tensor(a), real.new(a)
out = torch.tensor([a[0, 0], b.norm()]), torch.tensor([index[1], index[2]]), torch.tensor([a.sum() > 1])
out = torch.nested.nested_tensor([a, b[:1]])
out = torch.nested.as_nested_tensor(a)
out = torch.nested.nested_tensor([a, b[:1]], layout=torch.jagged)
out = torch.sparse_coo_tensor(index[None], a[0], (4,))
out = torch.quantize_per_tensor(a, 0.1, 0, torch.qint8)
out = real[index], a[index], real[a > 1], list(range(9))[index[1]]
real[index] = a; out = real
out = torch.split(real, index[2]), torch.zeros(index[2], index[1])
out = torch.vmap(torch.sin)(a), torch.func.grad(lambda x: (x * b).sum())(a)
out = torch.func.functional_call(nn.Linear(3, 3, bias=False), {"weight": a}, b)
layer = nn.Linear(3, 3, bias=False); layer.load_state_dict({"weight": a}, assign=True); out = layer.double().weight
layer = nn.Linear(3, 3, bias=False); nn.utils.vector_to_parameters(a.view(-1), layer.parameters()); out = layer.weight
swap_tensors(a, b); out = a.add_(1)
swap_tensors(a, real); out = real.add_(1)
torch.utils.swap_tensors(real, a); out = real, a.add_(1)
out = pickle.loads(pickle.dumps(a))
torch.save([a, b.t()], file := io.BytesIO()); file.seek(0); out = torch.load(file)
a.note = "kept"; out = copy.copy(a).note, copy.deepcopy(a).note, pickle.loads(pickle.dumps(a)).note
out = copy.copy(a).add_(1)
out = copy.copy(a); a.add_(1)
out = copy.deepcopy(a).add_(1)
out = copy.deepcopy(a.requires_grad_()).requires_grad
out = copy.copy(nn.Parameter(a)); out.data.add_(1); out = isinstance(out, nn.Parameter)
out = a.share_memory_().is_shared()
out = a.is_set_to(a.view(3, 3)), a.is_set_to(b)
out = a.apply_(lambda x: x + 1), b.map_(a, max)
out = torch._foreach_add_([a, real], [b, a])
out = torch.add(real, b, out=a)
out = f"{a[0, 0]:.3f}", float(a[0, 1]), int(index[1]), len(a), list(a), 1.0 in a
""".strip().splitlines()

ARGUMENTS = "a|a, b|a, 0|a, 1|a, 0, 1|a, (9,)|a, b, b|a, index|a, 0, index|a, 0, index, b|a > 1, a, b|a, a > 1, 2"
ARGUMENTS += "|[a, b]|real, a|index|index, index|a[0], b[0]|a[None], 2|a[None], b[None]|a, torch.float64"
# They return unset memory, or what tells a tensor from its copy.
UNCOMPARED = ("empty", "data_ptr", "_cdata", "storage", "__hash__", "__repr__", "__str__", "__format__", "__dir__")
UNCOMPARED += ("__dlpack__", "__reduce", "__dict__", "__getstate__", "__sizeof__", "resize", "new(", "register_")


class Tagged(Tensor):
    pass


def sweep():
    """Every public method and attribute of a tensor, and torch's public functions of tensors, on many arguments."""
    for name in dir(Tensor):
        is_plumbing = name.startswith(("__torch", "__class", "__init", "__new", "__set", "__del", "__subclass"))
        if not is_plumbing and (not name.startswith("_") or name.endswith("__")):
            if not callable(getattr(Tensor, name)):
                yield f"out = a.{name}" if not name.startswith("__") else "out = None"
            for first, _, rest in (text.partition(", ") for text in ARGUMENTS.split("|") if text[0] != "["):
                yield f"out = ({first}).{name}({rest})"
    for module, functions in torch.overrides.get_overridable_functions().items():
        if getattr(module, "__name__", "") in ("torch", "torch.nn.functional", "torch.linalg", "torch.special"):
            for name in sorted({f.__name__.removeprefix("linalg_").removeprefix("special_") for f in functions}):
                if not name.startswith(("_", "fbgemm", "quantized", "choose", "batch_norm_", "native_")):
                    yield from (f"out = {module.__name__}.{name}({text})" for text in ARGUMENTS.split("|"))


def comparable(value):
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if not isinstance(value, Tensor):
        return torch.tensor(value) if isinstance(value, float | complex) else repr(value).partition(" at 0x")[0]
    if value.is_nested:
        return comparable(value.unbind())
    dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
    return torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).as_subclass(Tensor)


def outcome(statement, state):
    """The result, and the arguments afterwards."""
    names = copy.deepcopy(state) | {"real": torch.arange(9.0).view(3, 3)}
    torch.manual_seed(0)
    exec(statement, scope := globals() | {"io": io, "pickle": pickle} | names)
    result = None if any(word in statement.partition("out = ")[2] for word in UNCOMPARED) else scope["out"]
    return comparable([result, *(names[name] for name in ("a", "b", "index") if "resize" not in statement)])


def is_same(found, expected):
    if isinstance(expected, list):
        return isinstance(found, list) and len(found) == len(expected) and all(map(is_same, found, expected))
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        return type(found) is type(expected) and found == expected
    alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return alike and torch.allclose(found.to(torch.cdouble), expected.to(torch.cdouble), 1e-5, 1e-6, equal_nan=True)


def differences(statements, keep_bytes, must_run):
    """Runs each statement on real tensors and on a file's. Returns those that differ, and how many were compared."""
    state = {"a": torch.tensor([[2, 0.5, 0.25], [0.5, 3, 0.75], [0.25, 0.75, 4]]), "index": torch.tensor([0, 2, 1])}
    state |= {"b": torch.arange(1.0, 10).view(3, 3) / 10}
    torch.save(state, "a.pt")
    found, count = [], 0

    def compare(file_state):
        nonlocal count
        for statement in statements:
            Path("running").write_text(statement)
            try:
                expected = outcome(statement, state)
            except Exception:
                assert not must_run, statement
                continue
            count += 1
            try:
                if not is_same(outcome(statement, file_state), expected):
                    found.append(statement)
            except Exception as error:
                found.append(f"{statement}: {error!r:.200}")
        return {"bias": file_state["a"][0]}

    def main(_):
        warnings.simplefilter("ignore")
        deferred._KEEP_BYTES = keep_bytes
        load_checkpoint("a.pt", nn.ParameterDict({"bias": torch.zeros(3)}), preprocess_fn=compare)
        return found, count

    (result,) = run(1, main, backend=None, may_die=[0], deadline=550)
    return ([f"died in {Path('running').read_text()}"], 0) if result == DIED else result


@pytest.mark.parametrize("keep_bytes", [0, pytest.param(2**20, marks=pytest.mark.slow)], ids=["large", "small"])
def test_calls_that_bypass_the_dispatcher(keep_bytes):
    assert differences(STATEMENTS, keep_bytes, must_run=True) == ([], len(STATEMENTS))


@pytest.mark.slow
def test_every_method_and_function():
    found, count = differences(list(dict.fromkeys(sweep())), 0, must_run=False)
    # torch reads the indices of `tensor_split` before any hook of a tensor runs, and raises.
    assert [text for text in found if not ("tensor_split" in text and "not allocated" in text)] == [] and count > 3000


def test_what_cannot_be_intercepted_raises():
    statements = ["out = Tagged(a)", "out = real.map_(a, max)", "out = torch._C._to_dlpack(a)", "out = Tensor.numpy(a)"]
    found, _ = differences(statements, 0, must_run=True)
    assert [text.partition(": RuntimeError(")[0] for text in found] == statements


def edit(state):
    """Long chains of every shape, an alias, and tensors that take another's memory."""
    for _ in range(5000):
        state["head.weight"].add_(1)
    for count in range(120):
        state["blocks.0.up.bias"] = state["blocks.0.up.bias"].double().neg().float()
        state["blocks.0.up.weight"][count % 5 :].mul_(-1).t().add_(1)
        state["blocks.1.up.weight"] = torch.cat([state["blocks.1.up.weight"][1:], state["blocks.1.up.weight"][:1]]) + 1
        with torch.no_grad():
            state["blocks.1.up.bias"].copy_(state["blocks.1.up.bias"].double().copy_(state["blocks.1.up.bias"]))
    copy.copy(state["blocks.0.down.weight"]).mul_(2)
    (kept := torch.empty(0)).data = state["blocks.1.down.weight"]
    kept.add_(1)
    torch.from_dlpack(to_dlpack(state["blocks.1.down.bias"])).add_(1)
    return state


class Editing(Net):
    def on_load_checkpoint(self, checkpoint):
        edit(checkpoint["state_dict"])
        self.kept = torch.empty(0)
        self.kept.data = checkpoint["state_dict"]["head.weight"]


def test_long_chains_and_aliases_in_every_place_that_gets_deferred_tensors():
    run(1, lambda _: fit(Net(), "auto", save="a.ckpt", max_steps=1))
    truth = edit(torch.load(path := os.path.abspath("a.ckpt"))["state_dict"])

    def swap_in(module, state, prefix, *_):
        swap_tensors(module.weight, nn.Parameter(state[f"{prefix}weight"] * 1))
        state[f"{prefix}weight"] = module.weight.detach().clone()

    def main(_):
        load_checkpoint(path, Net(), preprocess_fn=edit)
        assert vars(Tensor).keys().isdisjoint(["data", "_make_subclass"]) and to_dlpack is torch._C._to_dlpack
        load_checkpoint(path, model := sharded_net(), preprocess_fn=edit)
        assert_same(weights(model), truth)
        (model := sharded_net()).register_load_state_dict_pre_hook(lambda _, state, *rest: edit(state))
        model.head.register_load_state_dict_pre_hook(swap_in)
        load_checkpoint(path, model)
        assert_same(weights(model), truth)
        fit(model := Editing(seed=1), {"tp_plan": PLAN}, path, max_steps=1)
        assert_same([weights(model), model.kept], [truth, truth["head.weight"]])
        assert "_make_subclass" not in vars(Tensor) and swap_tensors.__module__ == "torch.utils"

    run(2, main)
