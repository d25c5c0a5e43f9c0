"""`iter_weights`. The truth is what transformers and peft save of the same model in one process."""

import copy
import ctypes
import re
import threading

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.models import adapters
from support.models.plain import PLAN, Net, assert_same, world_mesh
from support.models.staged import keep_stage
from support.models.tiny import tiny_model
from support.models.tuner import Tuner, small
from support.programs import ROOT, python
from support.ranks import alone, failure, peak_growth, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.two_tensor import TwoTensor
from transformers import AutoModelForCausalLM

from lightning_tp_ckpt import apply_tp_plan, iter_weights
from lightning_tp_ckpt._checkpoint.save import streaming


def streamed(model, **options):
    stream = iter_weights(model, **options)
    listed, found = stream.metadata, list(stream)
    assert listed == [(name, tensor.dtype, tensor.shape) for name, tensor in found] and len(stream) == len(found)
    assert all(type(t) is torch.Tensor and t.is_contiguous() and not t.requires_grad for _, t in found)
    return dict(found)


def published(model, folder):
    model.save_pretrained(folder)
    return load_file(f"{folder}/model.safetensors")


def assert_same_in_any_order(found, truth, atol=0.0):
    assert_same(dict(sorted(found.items())), dict(sorted(truth.items())), atol)


def test_every_rank_gets_what_save_pretrained_writes():
    models = {family: tiny_model(family) for family in ("mixtral", "gemma", "gpt2", "qwen3_vl_moe")}
    truths = {family: published(model, family) for family, model in models.items()}

    def main(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
        for family, truth in truths.items():
            module = Tuner(apply_tp_plan(models[family], mesh["tensor_parallel"], "auto"))
            assert_same_in_any_order(streamed(module, prefix="model"), truth)
            fully_shard(module, mesh=mesh["data_parallel"])
            narrow = {name: tensor.bfloat16() for name, tensor in truth.items()}
            assert_same_in_any_order(streamed(module, prefix="model", dtype=torch.bfloat16), narrow)

    run(4, main)


def test_adapters_are_merged_as_peft_merges_them_at_each_pass():
    models = {case: adapters.tuned(case) for case in ("all-linear", "dora", "fused", "experts", "tokens")}

    def tripled(model):
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter.mul_(3)
        return model

    truths = {case: published(tripled(copy.deepcopy(m)).merge_and_unload(), case) for case, m in models.items()}

    def main(_):
        for case, model in models.items():
            stream = iter_weights(apply_tp_plan(model, world_mesh(), "auto"), merge_adapters=True)
            tripled(model)
            found = dict(stream)
            if case == "dora":
                assert any("lora_A" in name for name in streamed(model))
            assert_same_in_any_order(found, truths[case], 1e-5)

    run(2, main)


def test_stages_uneven_shards_and_rank_0s_buffers():
    whole = Net()
    whole.register_buffer("seen", torch.zeros(()))

    def main(rank):
        truth = copy.deepcopy(whole.state_dict())
        whole.seen.fill_(rank)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline_parallel", "tensor_parallel"))
        stage = keep_stage(copy.deepcopy(whole), rank // 2)
        plan = {pattern: style for pattern, style in PLAN.items() if rank < 2 or pattern != "embed"}
        assert_same_in_any_order(streamed(apply_tp_plan(stage, mesh["tensor_parallel"], plan)), truth)
        assert_same(streamed(fully_shard(whole)), truth)

    run(4, main)


def test_each_pass_gives_copies_of_the_present_weights_and_all_may_stop_early():
    model = Net()

    def main(_):
        truth = copy.deepcopy(model.state_dict())
        stream = iter_weights(apply_tp_plan(model, world_mesh(), PLAN))
        assert next(iter(stream))[0] == stream.metadata[0][0]
        before = dict(stream)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(2)
        assert_same(before, truth)
        assert_same(dict(stream), {name: 2 * tensor for name, tensor in truth.items()})
        model.added = nn.Linear(2, 2)
        assert list(dict(stream))[-1] == "added.bias" == stream.metadata[-1][0]

    run(2, main)
    assert_same(streamed(model), model.state_dict())


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_rank_that_leaves_the_loop_alone_is_an_error_on_the_others(leaving):
    def main(rank):
        stream = iter_weights(apply_tp_plan(Net(), world_mesh(), PLAN))
        if rank == leaving:
            next(iter(stream))
        else:
            with pytest.raises(RuntimeError, match=r"the next tensor of iter_weights.*have gone on without it"):
                dict(stream)
        dist.barrier()

    run(2, main, deadline=30, timeout=600)


def test_a_rank_that_has_no_memory_for_a_tensor_is_an_error_on_the_others():
    def no_memory(*_):
        raise MemoryError("no room")

    def main(rank):
        stream = iter_weights(apply_tp_plan(Net(), world_mesh(), PLAN))
        if rank:
            streaming._Arrival.result = no_memory
        with pytest.raises((MemoryError, RuntimeError), match="no room" if rank else "have gone on without it"):
            dict(stream)

    run(2, main, deadline=30, timeout=600)


def test_a_rank_may_wait_long_for_an_engine_in_a_collective_call():
    model = Net()

    def main(rank):
        truth, found = copy.deepcopy(model.state_dict()), {}
        engine = dist.new_group(backend="gloo")
        if rank == 1:  # a thread plays the engine, which answers late
            threading.Timer(6, dist.barrier, [engine]).start()
        for name, tensor in iter_weights(apply_tp_plan(model, world_mesh(), PLAN)):
            found[name] = tensor
            if rank == 0 and len(found) == 1:
                dist.barrier(engine)
        assert_same(found, truth)

    run(2, main)


def test_it_holds_two_tensors_and_not_a_stack_of_experts():
    config = small("mixtral", hidden_size=1024, intermediate_size=1024, num_local_experts=16, num_hidden_layers=1)
    model = AutoModelForCausalLM.from_config(config)  # 4 MiB an expert's weight, and 128 MiB a stack

    def main(_):
        stream = iter_weights(apply_tp_plan(model, world_mesh(), "auto"))
        ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD, so that what is freed stops being resident
        return peak_growth(lambda: [tensor.sum() for _, tensor in stream])

    assert max(run(2, main)) < 40  # also the caller's tensor, and those that gloo has yet to let go of


def test_mistakes_are_raised_on_every_rank():
    def main(rank):
        model = apply_tp_plan(Net(), world_mesh(), PLAN)
        assert "floating-point" in failure(iter_weights, model, dtype=torch.int8, kind=ValueError)
        assert "has no adapters" in failure(iter_weights, model, merge_adapters=True, kind=ValueError)
        assert "no key starts with the prefix 'policy.'" in failure(iter_weights, model, prefix="policy")
        model.register_buffer("odd", TwoTensor(torch.ones(1), torch.ones(1)) if rank else torch.ones(1))
        assert "odd is a TwoTensor" in failure(iter_weights, model)
        model.odd = torch.ones(1, device="meta")
        assert "odd is a meta Tensor" in failure(iter_weights, model)

    run(2, main)


@pytest.mark.gpu
def test_tensors_arrive_on_the_device():
    def truths():
        return [published(m, "a") for m in (tiny_model("mixtral"), adapters.tuned("fused").merge_and_unload())]

    def main(_):
        mesh, found = init_device_mesh("cuda", (dist.get_world_size(),)), []
        for model, merges in ((tiny_model("mixtral"), False), (adapters.tuned("fused"), True)):
            weights = streamed(apply_tp_plan(model.cuda(), mesh, "auto"), merge_adapters=merges)
            assert all(tensor.is_cuda for tensor in weights.values())
            found.append({name: tensor.cpu() for name, tensor in weights.items()})
        return found

    expected = alone(truths)
    for found in run(2, main, backend="nccl"):
        for weights, truth in zip(found, expected, strict=True):
            assert_same_in_any_order(weights, truth, 1e-5)


@pytest.mark.slow
@pytest.mark.download
def test_the_examples_engine_has_the_trained_models_loss_at_every_step():
    output = python(ROOT / "examples" / "rollouts.py", deadline=580)
    engine, trained = ([float(n) for n in re.findall(rf"{who} \d: loss (\S+)", output)] for who in ("engine", "step"))
    assert len(engine) == 3 and engine == pytest.approx(trained, abs=1e-3) and engine[2] < engine[0] - 0.1
