"""Training with Fabric equals one device."""

import copy
import functools
import gc
import math
import weakref

import lightning as L
import pytest
import torch
import torch.distributed as dist
from support.devices import host_syncs
from support.fabrics import TWO_BY_TWO, adamw, assert_alike, launch, loss_of, own_rows, train, weights, whole, with_fsdp
from support.models.plain import PLAN, Net, shard, tokens
from support.ranks import alone, failure, run
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.5)


def gradients(model):
    return whole([p.grad for p in model.parameters()])


def accumulating(fabric):
    """As litgpt does. The ranks have different seeds, and the optimizer is older than the sharding."""
    model = Net(hidden=7, tied=True, seed=0)
    torch.manual_seed(fabric.global_rank)
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    seen = []
    for number, batch in enumerate(tokens(6)):
        with fabric.no_backward_sync(model, enabled=number % 3 == 0):
            fabric.backward(loss_of(fabric, model, batch))
        if number % 3 == 1:
            seen += [gradients(model), fabric.clip_gradients(model, optimizer, max_norm=0.1, norm_type=number)]
        if number % 3 == 2:
            fabric.backward(loss_of(fabric, model, batch))
            fabric.clip_gradients(model, optimizer, clip_val=0.05)
            optimizer.step()
            optimizer.zero_grad(set_to_none=number == 2)
    return seen, weights(model)


def plain_backward(fabric):
    model = fabric.setup(Net())
    loss_of(fabric, model, tokens()[0]).backward()
    return gradients(model)


def two_models(fabric):
    """They take turns, one is unfrozen late, and a parameter outside both is trained too."""
    first, second = fabric.setup(Net(seed=1)), fabric.setup(Net(hidden=5, seed=2).requires_grad_(False))
    scale = nn.Parameter(torch.ones(()))
    second.requires_grad_(True)
    optimizers = fabric.setup_optimizers(sgd([*first.parameters(), scale]), adamw(second))
    seen = []
    for batch in tokens(2):
        fabric.backward(scale * loss_of(fabric, first, batch) + loss_of(fabric, second, batch.flip(1)))
        optimizers[0].step()
        fabric.backward(loss_of(fabric, second, batch))
        seen.append(gradients(second))
        optimizers[1].step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    return seen, weights(first), weights(second), scale.detach()


def with_closure(fabric):
    model, optimizer = fabric.setup(model := Net(), torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3))
    for batch in tokens(2):
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: fabric.backward(loss_of(fabric, model, batch)))
    return weights(model)


@pytest.mark.parametrize("parallelize_fn", [None, with_fsdp])
def test_training_loops_equal_one_device(parallelize_fn):
    def script(_=None):
        fabric = launch(parallelize_fn=parallelize_fn, **TWO_BY_TWO)
        loops = accumulating, plain_backward, two_models, with_closure
        results = {loop.__name__: loop(fabric) for loop in loops}
        if parallelize_fn and dist.is_initialized():
            model, optimizer = fabric.setup(model := Net(), sgd(model.parameters()))
            with fabric.no_backward_sync(model):
                fabric.backward(loss_of(fabric, model, tokens()[0]))
            assert "FSDP2 has not reduced" in failure(optimizer.step, kind=RuntimeError)
        return results

    truth = alone(script)
    for result in run(4, script):
        assert_alike(result, truth)


def test_replicas():
    def main(rank):
        fabric = launch(tp_plan=None, tensor_parallel_size=1)
        torch.manual_seed(rank)
        models = [fabric.setup(nn.Sequential(nn.Linear(2, 1, bias=False), nn.BatchNorm1d(1))) for _ in range(2)]
        linear, ones = models[1].module[0], torch.ones(1, 2)
        optimizer = fabric.setup_optimizers(sgd(models[1].parameters()))
        with fabric.no_backward_sync(models[1]):
            fabric.backward(linear(ones * rank).sum())
            linear(ones * rank).sum().backward()
        assert linear.weight.grad.tolist() == [[2 * rank] * 2]
        assert fabric.clip_gradients(models[1], optimizer, max_norm=9, norm_type=math.inf) == 1
        optimizer.zero_grad()

        fabric.backward(models[rank].module[0](ones).sum())  # each replica uses another model
        assert [model.module[0].weight.grad.tolist() for model in models] == [[[0.5, 0.5]]] * 2
        fabric.backward(models[0](torch.randn(4, 2)).sum())
        fabric.setup_optimizers(sgd(models[0].parameters())).step()

        linear.weight.grad.fill_(math.inf)
        assert "non-finite" in failure(fabric.clip_gradients, models[1], optimizer, max_norm=1, kind=RuntimeError)
        assert linear.weight.grad.isinf().all()

        kept = weights(copy.deepcopy(models[0]))
        gone = weakref.ref(models.pop(0).module)
        if rank:  # the ranks free a model at different times
            gc.collect()
            assert gone() is None
        optimizer.zero_grad()
        fabric.backward(linear(ones * rank).sum())
        assert linear.weight.grad.tolist() == [[0.5, 0.5]]
        return kept

    first, second = run(2, main)
    assert first["1.running_mean"].any()
    assert_alike(second, first, 0)


def test_a_copy_can_be_set_up_and_an_optimizer_need_not_be():
    def script(_=None):
        fabric = launch()
        model = fabric.setup(Net())
        twin = fabric.setup(copy.deepcopy(model.module))
        train(fabric, twin, optimizer := torch.optim.Adafactor(twin.parameters()))
        fabric.backward(loss_of(fabric, twin, tokens()[0]))
        for rank in range(2):  # the ranks' maximum may keep either operand
            (gradient := twin.head.weight.grad).zero_()
            if fabric.global_rank == rank:
                (gradient.to_local() if dist.is_initialized() else gradient)[0, 0] = math.nan
            options = {"max_norm": math.inf, "norm_type": math.inf, "error_if_nonfinite": False}
            assert fabric.clip_gradients(twin, optimizer, **options).isnan() or not dist.is_initialized()
        return weights(model), weights(twin)

    assert_alike(run(2, script), [alone(script)] * 2)


@pytest.mark.traced
def test_a_compiled_model_in_mixed_precision():
    def script(_=None):
        fabric = launch(
            precision="bf16-mixed", tp_plan=None, parallelize_fn=lambda m, mesh: shard(m, mesh["tensor_parallel"])
        )
        model = Net()
        del model.blocks[1]
        model = torch.compile(model, backend="eager", fullgraph=True) if dist.is_initialized() else model
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        train(fabric, model, optimizer, 1)
        return weights(model)

    assert_alike(run(2, script)[1], alone(script), 3e-3)


def test_the_ranks_of_a_replica_get_the_same_batches():
    class ByRank(IterableDataset):
        def __iter__(self):
            return iter([dist.get_rank()] * (2, 3, 3, 1)[dist.get_rank()])

    class Augmented(list):
        def __getitem__(self, index):
            return torch.rand(())

    def main(rank):
        fabric = launch(**TWO_BY_TWO)
        L.seed_everything(0, workers=True)
        shuffled, by_rank = fabric.setup_dataloaders(DataLoader(range(8), 2, shuffle=True), DataLoader(ByRank()))
        assert (len(shuffled), shuffled.batch_size, shuffled.dataset) == (2, 2, range(8))
        assert [int(batch) for batch in by_rank] == ([0, 0] if rank < 2 else [2, 2, 2])
        epochs = [torch.cat(list(shuffled)).tolist() for _ in range(2)]

        def stateful():
            return fabric.setup_dataloaders(StatefulDataLoader(range(5)), use_distributed_sampler=False)

        next(iter(loader := stateful()))
        fabric.save("data.pt", {"data": loader})
        fabric.load("data.pt", state := {"data": stateful()})
        assert [int(batch) for batch in state["data"]] == [1, 2, 3, 4]

        fabric = launch(sync_batches=False, **TWO_BY_TWO)
        by_rank, seeded = fabric.setup_dataloaders(DataLoader(ByRank()), DataLoader(Augmented("ab"), num_workers=1))
        assert int(next(iter(by_rank))) == rank
        return epochs, float(next(iter(seeded)))

    a, b, c, d = run(4, main)
    assert a == b and c == d and a[1] != c[1] and a[0][0] != a[0][1]
    assert [sorted(ours + theirs) for ours, theirs in zip(a[0], c[0], strict=True)] == [list(range(8))] * 2


def test_setting_up():
    def main(rank):
        refusal = functools.partial(failure, kind=ValueError)
        assert "nothing shards" in refusal(launch(tp_plan=None).setup, Net())
        assert "must return the module" in failure(launch(parallelize_fn=lambda *_: None).setup, Net(), kind=TypeError)
        on_one_rank = launch(parallelize_fn=lambda m, _: 1 / (1 - rank) and m)
        assert "division by zero" in failure(on_one_rank.setup, Net(), kind=ZeroDivisionError)

        fabric = launch(tp_plan=PLAN | {"0": "colwise", "2": "rowwise"})
        model = fabric.setup(Net(dropout=0.5, seed=rank))
        assert "match no module: '0', '2'" in refusal(model, tokens()[0])
        other = fabric.setup(nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 4)))
        outputs = fabric.all_gather(model(tokens()[0]))
        bias = other.module[0].bias
        assert torch.equal(*outputs) and isinstance(bias, DTensor)
        assert_alike(weights(model), weights(Net(seed=0)), 0)
        assert_alike(fabric.all_reduce(bias.detach()), whole(bias), 0)

        assert "add '1': 'replicated_with_grad_allreduce'" in refusal(other, torch.randn(9, 4))
        fabric = launch(tp_plan={"0": "colwise", "2": "rowwise"}, check_plan=False)
        other = fabric.setup(nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 4)))
        optimizer = fabric.setup_optimizers(sgd(other.parameters()))
        fabric.backward(other(torch.randn(9, 4)).square().sum())
        assert "would drift apart: 1.weight" in refusal(optimizer.step)

        fabric = launch(tp_plan=PLAN)
        with fabric.init_module(empty_init=True):
            model = Net()
        model.head.reset_parameters = functools.partial(lambda m: nn.init.ones_(m.weight), model.head)  # as litgpt does
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        assert weights(model)["head.weight"].eq(1).all()
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
        with fabric.init_module(empty_init=True):
            twin = Net()
        assert "Build it after" in refusal(fabric.setup, twin, torch.optim.Adagrad(twin.parameters()))
        assert not torch.equal(weights(twin)["embed.weight"], weights(model)["embed.weight"])

        for order in (1, -1):
            net, table = Net(), nn.Embedding(13, 8)
            table.weight = net.embed.weight
            first, second = [net, table][::order]
            kept = fabric.setup(first)
            assert "would untie them" in refusal(fabric.setup, second) and kept.module is first

    run(2, main)


@pytest.mark.gpu
def test_on_cuda_devices():
    def script(source, target):
        fabric = launch("cuda", **TWO_BY_TWO)
        with fabric.init_module(empty_init=bool(source)):
            model = Net(hidden=7)
        optimizer = fabric.setup_optimizers(adamw(model := fabric.setup(model)))
        state = {"model": model, "optimizer": optimizer, "table": torch.ones(2)}
        if source:
            fabric.load(source, state)
        assert state["table"].is_cpu and all(p.device == fabric.device for p in model.parameters())
        train(fabric, model, optimizer, 1)
        batch = own_rows(fabric, tokens()[0])
        with host_syncs() as syncs:
            fabric.backward(model(batch).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=0.1, error_if_nonfinite=False)
            optimizer.step()
        assert not syncs
        fabric.save(target, state)

    alone(lambda: (script(None, "1.pt"), script("1.pt", "2.pt")))
    run(4, lambda _: script("1.pt", "ours.pt"), backend="nccl")
    assert_alike(*(torch.load(name, map_location="cpu") for name in ("ours.pt", "2.pt")), 1e-4)


@pytest.mark.parametrize("fsdp_size", [1, 2])
def test_a_parameter_outside_the_model_is_averaged_before_the_scripts_own_clipping(fsdp_size):
    def script(_=None):
        fabric = launch(tp_plan=None, tensor_parallel_size=1, fsdp_size=fsdp_size)
        model, scale, later = fabric.setup(Net()), nn.Parameter(torch.ones(())), nn.LayerNorm(13)
        parameters = [*model.parameters(), scale, *later.parameters()]
        optimizer, later = fabric.setup_optimizers(sgd(parameters)), fabric.setup(later)
        parameters, seen = optimizer.param_groups[0]["params"], []
        for batch in tokens(2):
            fabric.backward((later(model(own_rows(fabric, batch))) * scale).sin().mean())
            seen.append(whole([scale.grad, torch.nn.utils.clip_grad_norm_(parameters, 0.01)]))
            optimizer.step()
            optimizer.zero_grad()
        return seen, weights(model), weights(later)

    truth = alone(script)
    for result in run(2, script):
        assert_alike(result, truth)
