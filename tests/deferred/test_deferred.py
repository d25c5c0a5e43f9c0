"""Ordinary torch code on a checkpoint's tensors, against the same code on real ones."""

import copy
import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.models.plain import Net, assert_same, sharded_net, trainer, weights, world_mesh
from support.ranks import failure, peak_growth, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn import functional as F

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint

CHAINS = int(os.environ.get("DEFERRED_CHAINS", 120))


def some_index(rng, tensor):
    def one(size):
        start = rng.randrange(size)
        return slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2, 3]))

    index = [rng.choice([slice(None), one(size)]) for size in tensor.shape]
    if tensor.ndim > 1 and rng.random() < 0.2:
        dim = rng.randrange(tensor.ndim)
        index[dim] = rng.randrange(tensor.shape[dim])
    return tuple(index)


def some_shape(rng, count):
    shape = []
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, count)


def assign(rng, a, b):
    part = a[index := some_index(rng, a)]
    a[index] = rng.choice([lambda: 7, lambda: b.flatten()[0].clone(), lambda: part.flip(0) * 2])()
    return a


def through_numpy(rng, a, b):
    if a.dtype != torch.bfloat16:
        a.numpy()[0] = 3
    return a


# Values stay small integers, so that every order of evaluation gives the same bits.
OPERATIONS = [
    lambda rng, a, b: a[some_index(rng, a)],
    lambda rng, a, b: a.permute(rng.sample(range(a.ndim), a.ndim)),
    lambda rng, a, b: a.reshape(some_shape(rng, a.numel())),
    lambda rng, a, b: a.contiguous(),
    lambda rng, a, b: a.clone(),
    lambda rng, a, b: copy.deepcopy(a),
    lambda rng, a, b: a.detach().data,
    lambda rng, a, b: rng.choice(a.chunk(rng.randint(1, 3), rng.randrange(a.ndim))),
    lambda rng, a, b: torch.cat([a, a * 2, torch.ones(a.shape)], rng.randrange(-a.ndim, a.ndim)),
    lambda rng, a, b: torch.stack([a, -a], rng.randint(0, a.ndim)),
    lambda rng, a, b: F.pad(a, [rng.randint(0, 2) for _ in range(2 * rng.randint(1, a.ndim))], value=5),
    lambda rng, a, b: F.pad(a, (2, -1)),
    lambda rng, a, b: a.to(rng.choice([torch.float64, torch.int32, torch.float32, torch.bfloat16])),
    lambda rng, a, b: (a * 3 + 1) % 17,
    lambda rng, a, b: a - b.flatten()[-1],
    lambda rng, a, b: a + torch.arange(a.shape[-1]),
    lambda rng, a, b: torch.where(a > 4, a, a.amax(0, keepdim=True)),
    lambda rng, a, b: a.repeat_interleave(2, rng.randrange(a.ndim)),
    lambda rng, a, b: a.unsqueeze(0).expand(2, *a.shape).clone(),
    lambda rng, a, b: a.flip(rng.randrange(a.ndim)),
    lambda rng, a, b: a.sort(dim=-1, stable=True)[rng.randrange(2)],
    lambda rng, a, b: a[torch.tensor([0, len(a) - 1, 0])],
    lambda rng, a, b: a + torch.randint_like(a, 3),
    lambda rng, a, b: a + float(b.flatten()[0]),
    lambda rng, a, b: a.new_zeros((2, *a.shape)).copy_(a),
    lambda rng, a, b: a.clone().transpose_(0, -1),
    lambda rng, a, b: a.add_(1),
    lambda rng, a, b: a[some_index(rng, a)].mul_(2).clamp_(max=20),
    lambda rng, a, b: a.masked_fill_(a > 9, 2),
    lambda rng, a, b: a.index_fill_(0, torch.tensor([0]), 4),
    assign,
    assign,
    through_numpy,
]


def file_tensors():
    """Dense, transposed and strided ones, and two that overlap in one storage."""
    values = torch.randint(10, (1200,), generator=torch.Generator().manual_seed(0)).float()
    shared = values[:120].clone().view(10, 12)
    state = {"a": values[:96].clone().view(8, 12), "b": values[100:190].clone().view(9, 10).t()}
    return state | {"c": values.view(10, 6, 20)[1:7, :, ::4], "d": shared, "e": shared[2:8, 3:].t()}


def chain(seed, state):
    """Every tensor that was made on the way, so that an edit shows in all its aliases."""
    rng, tensors = random.Random(seed), list(state.values())
    torch.manual_seed(seed)
    for _ in range(rng.randint(1, 10)):
        a, b = rng.choice(tensors[-3:] if rng.random() < 0.7 else tensors), rng.choice(tensors)
        if (result := rng.choice(OPERATIONS)(rng, a, b)).numel() < 3000 and result.ndim < 6:
            tensors.append(result)
    return {f"t{number}": tensor for number, tensor in enumerate(tensors)}


def model_for(truth, rng, mesh):
    model = nn.Module()
    for name, value in truth.items():
        placements = [rng.choice([Replicate(), *map(Shard, range(value.ndim))]) for _ in range(mesh.ndim)]
        empty = torch.full(value.shape, -1, dtype=rng.choice([value.dtype, torch.float64]))
        model.register_buffer(name, distribute_tensor(empty, mesh, placements, src_data_rank=None))
    return model


def own_part(whole, tensor):
    for placement, size, at in zip(
        tensor.placements, tensor.device_mesh.shape, tensor.device_mesh.get_coordinate(), strict=True
    ):
        if placement.is_shard():
            chunks = whole.chunk(size, placement.dim)
            whole = chunks[at] if at < len(chunks) else whole.narrow(placement.dim, 0, 0)
    return whole.to(tensor.dtype)


@pytest.mark.parametrize(
    ("shape", "first"), [((1,), 0), pytest.param((3,), 10_000, marks=pytest.mark.slow), ((2, 2), 20_000)]
)
def test_random_chains_of_operations_at_random_layouts(shape, first):
    torch.save(file_tensors(), path := os.path.abspath("a.pt"))

    def main(_):
        mesh = init_device_mesh("cpu", shape)
        for seed in range(first, first + CHAINS // int(np.prod(shape))):
            truth, rng = chain(seed, torch.load(path)), random.Random(-seed)
            model = model_for(truth, rng, mesh)
            settings = {"buffer_bytes": rng.choice([2**28, 5000]), "read_from": rng.choice(["rank0", "all"])}
            if seed % 2:  # on rank 0, before the ranks get it
                load_checkpoint(path, model, preprocess_fn=lambda state, seed=seed: chain(seed, state), **settings)
            else:  # on every rank, as the model's own code
                model.load_state_dict = lambda s, strict, m=model, n=seed: nn.Module.load_state_dict(m, chain(n, s))
                load_checkpoint(path, model, **settings)
            for name, tensor in model.named_buffers():
                found, expected = tensor.to_local(), own_part(truth[name], tensor)
                assert torch.equal(found.flatten(), expected.flatten()), f"seed {seed}, {name}"

    run(int(np.prod(shape)), main, deadline=60 + CHAINS)


def large(state):
    """Fuses, splits, transposes, pads, scales, casts and edits in place."""
    fused = torch.cat([state["q"], state["k"].t()]) * 0.5
    first, second = state["packed"].chunk(2, 1)
    state["embed"][:5] = 0
    rotary = state["embed"].view(32, 2, -1, 4096).transpose(1, 2).reshape(-1, 4096)
    padded = F.pad(rotary.mul_(state["scale"]), (0, 0, 0, 64))
    return {"0.weight": fused.to(torch.bfloat16), "1.weight": first.t(), "2.weight": second, "3.weight": padded}


@pytest.mark.parametrize("where", ["preprocess_fn", pytest.param("on_load_checkpoint", marks=pytest.mark.slow)])
def test_converting_a_large_file_costs_no_more_than_the_buffer(where):
    def write(_):
        shapes = {"q": (4096, 4096), "k": (4096, 4096), "packed": (4096, 8192), "embed": (8192, 4096), "scale": (4096,)}
        state = {key: torch.randn(shape) for key, shape in shapes.items()}
        torch.save({"pytorch-lightning_version": "2.6.0", "global_step": 0, "state_dict": state}, "a.ckpt")
        return {key: value[::37, ::41].float() for key, value in large(state).items()}

    class Model(Net):
        def __init__(self):
            nn.Module.__init__(self)
            super(Net, self).__init__()
            for number, rows in enumerate((8192, 4096, 4096, 8256)):
                self.add_module(str(number), nn.Linear(4096, rows, bias=False, device="meta"))

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = large(checkpoint["state_dict"])

    def main(_):
        plan = {"0": "colwise", "1": "rowwise", "2": "rowwise", "3": "colwise"}
        model = apply_tp_plan(Model(), world_mesh(), plan).to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.ones_(parameter)
        if where == "preprocess_fn":
            growth = peak_growth(lambda: load_checkpoint("a.ckpt", model, preprocess_fn=large, buffer_bytes=2**25))
        else:
            run = trainer({"buffer_bytes": 2**25}, limit_test_batches=0)
            growth = peak_growth(lambda: run.test(model, ckpt_path="a.ckpt", verbose=False))
        return growth, {key: value[::37, ::41].clone() for key, value in weights(model).items()}

    (truth,) = run(1, write)
    for growth, result in run(2, main):
        assert growth < 120  # of a file of 384 MiB, whose largest tensor has 128
        assert_same(result, truth)


@pytest.mark.slow
def test_ranks_that_read_their_own_columns_of_stacked_tensors_stay_within_the_buffer():
    def stacked(state):
        return {"weight": torch.stack([state[str(number)] for number in range(64)])}

    def main(rank):
        model, share = nn.Module(), torch.ones(64, 2048, 1792, dtype=torch.bfloat16)
        model.weight = nn.Parameter(DTensor.from_local(share, world_mesh(), [Shard(2)]))
        settings = {"preprocess_fn": stacked, "read_from": "all", "buffer_bytes": 2**27}
        growth = peak_growth(lambda: load_checkpoint(path, model, **settings))
        assert all(torch.equal(share[n], expert(n).chunk(2, 1)[rank]) for n in range(64))
        return growth

    def expert(number):
        return (torch.arange(3584) % 100 + number).bfloat16().repeat(2048, 1)

    path = os.path.abspath("a.safetensors")
    run(1, lambda _: save_file({str(number): expert(number) for number in range(64)}, path))
    assert max(run(2, main)) < 128


def test_operations_read_nothing_and_what_is_dropped_is_never_read():
    save_file({"weight": torch.randn(512, 512), "unused": torch.randn(512, 512)}, "a.safetensors")

    def convert(state):
        state["unused"].mul_(2).t().contiguous().softmax(0).sum()
        return {"weight": state["weight"][:128].float() + 1}

    report = load_checkpoint("a.safetensors", nn.Linear(512, 128, bias=False), preprocess_fn=convert)
    assert 128 * 512 * 4 <= report.bytes_read < 128 * 512 * 4 + 1000


def test_values_on_demand_and_under_inference_mode():
    torch.save(state := weights(Net()), "a.pt")

    def look(found):
        weight, truth = found["head.weight"], state["head.weight"]
        assert f"{weight.norm():.4f}" == f"{truth.norm():.4f}" and weight[1].tolist() == truth[1].tolist()
        assert torch.equal(weight, truth) and (weight == truth).all() and weight.nonzero().shape == (104, 2)
        assert np.array_equal(np.asarray(weight * 2), np.asarray(truth * 2))
        torch.save(found, "copy.pt")
        return {key: value.reshape(-1).to(torch.float64).view(value.shape) for key, value in found.items()}

    with torch.inference_mode():
        load_checkpoint("a.pt", model := Net(seed=1), preprocess_fn=look)
    assert_same([weights(model), torch.load("copy.pt")], [state, state])


def test_an_operation_that_torch_refuses_is_refused_before_anything_is_loaded():
    torch.save(weights(Net()), "a.pt")

    def main(_):
        before = weights(model := sharded_net())
        for wrong in (lambda v: v.view(5, -1), lambda v: v @ v.t()[:3], lambda v: v.to(torch.float8_e4m3fn).log()):
            edit = lambda state, wrong=wrong: state | {"head.weight": wrong(state["head.weight"])}  # noqa: E731
            assert "nothing was loaded" in failure(load_checkpoint, "a.pt", model, preprocess_fn=edit)
        assert_same(weights(model), before)

    run(2, main)


def test_a_long_chain_of_edits():
    def edit(state):
        for row in range(600):
            state["weight"][row % 40] += 1
            state["bias"] = state["bias"] + state["bias"] - state["bias"]
        return state

    torch.save(state := {"weight": torch.zeros(40, 3), "bias": torch.arange(40.0)}, "a.pt")
    load_checkpoint("a.pt", model := nn.Linear(3, 40), preprocess_fn=edit)
    assert_same(weights(model), edit(state))
