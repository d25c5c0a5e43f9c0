"""Once a model is sharded, no all-gather takes the way on which gloo's threads corrupt the heap."""

import pytest
import torch
import torch.distributed as dist
from support.models.plain import PLAN, Net, assert_same
from support.ranks import run
from torch.distributed.device_mesh import init_device_mesh

from lightning_tp_ckpt import apply_tp_plan

OPS = torch.ops._c10d_functional


def sharded():
    return apply_tp_plan(Net(), init_device_mesh("cpu", (dist.get_world_size(),)), PLAN)


def start_gather(tensor):
    return OPS.all_gather_into_tensor(tensor, dist.get_world_size(), dist.group.WORLD.group_name)


def samples(rank):
    table = torch.arange(12.0).view(3, 4) + 100 * rank
    return [table, table.T, table[:, 1], table[0, 0], table[:0], table[:, :0], table.bfloat16(), table > 5, table * 1j]


def test_any_tensor_is_gathered_without_a_coalesced_call():
    def main(rank):
        weight = sharded().head.weight.detach()
        with torch.profiler.profile() as profile:
            found = [OPS.wait_tensor(start_gather(tensor)) for tensor in samples(rank)]
            with torch.inference_mode():
                found.append(weight.full_tensor())
        calls = {event.name for event in profile.events() if event.name.startswith("c10d::")}
        assert calls
        assert not [name for name in calls if "coalesced" in name]
        return dict(enumerate(found))

    expected = [torch.cat(torch.atleast_1d(pair)) for pair in zip(samples(0), samples(1), strict=True)]
    assert_same(run(2, main), [dict(enumerate([*expected, Net().head.weight.detach()]))] * 2)


@pytest.mark.slow
def test_half_a_million_overlapping_calls_leave_the_heap_whole():
    """With torch 2.13's own kernel, the process aborts after a few seconds."""

    def main(_):
        sharded()
        one, name = torch.ones(1), dist.group.WORLD.group_name
        rounds = (
            [t for _ in range(100) for t in (start_gather(one), OPS.all_reduce(one, "sum", name))] for _ in range(2500)
        )
        return sum(int(OPS.wait_tensor(tensor)) for started in rounds for tensor in started)

    assert run(1, main, deadline=300) == [500_000]
