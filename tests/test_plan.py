"""The planner, over random shapes, meshes and placements, replayed in one process under NCCL's rules."""

import itertools
import math
import random
from collections import Counter, deque

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from lightning_tp_ckpt._comm.planner import ALIGN, Job, Planner, ShardMap, route
from lightning_tp_ckpt._sharding.layout import layout_for


def take(tensor, dim, ways, position):
    chunks = tensor.chunk(ways, dim) if tensor.shape[dim] else ()
    return chunks[position] if position < len(chunks) else tensor.narrow(dim, 0, 0)


def random_tensor(rng, mesh):
    """A tensor of its own indices, its shard_map, and each owner's share as `torch.chunk` cuts it."""
    stages, replicas, degree = mesh
    shape = tuple(rng.choice([0, 1, 2, 3, 5, 8, 13, 13, 24, 40]) for _ in range(rng.choice([0, 1, 2, 2, 3])))
    whole = torch.arange(math.prod(shape)).reshape(shape)
    tp_dim, dp_dim = (rng.choice([None, *range(len(shape))]) for _ in range(2))
    fused = rng.choice([1, 1, 2, 3]) if tp_dim is not None else 1
    tp = Replicate() if tp_dim is None else Shard(tp_dim) if fused == 1 else _StridedShard(tp_dim, split_factor=fused)
    dp = (
        Replicate()
        if dp_dim is None
        else _StridedShard(dp_dim, split_factor=degree)
        if dp_dim == tp_dim
        else Shard(dp_dim)
    )
    layout, axes = layout_for(shape, (replicas, degree), (dp, tp))
    shares, holders = {}, []
    for stage, d, t in itertools.product(
        rng.sample(range(stages), rng.randint(1, stages)), range(replicas), range(degree)
    ):
        share = whole
        if tp_dim is not None:
            share = torch.cat([take(take(whole, tp_dim, fused, i), tp_dim, degree, t) for i in range(fused)], tp_dim)
        rank = (stage * replicas + d) * degree + t
        shares[rank] = share if dp_dim is None else take(share, dp_dim, replicas, d)
        holders.append((rank, tuple((d, t)[axis] for axis in axes)))
    return whole, Job(ShardMap(layout, holders), rng.choice([1, 2, 4, 8])), shares


def replay(plans, deliver):
    """Each rank runs its transfers strictly in order, and one happens only when both ranks have reached it."""
    queues = [deque((n, op) for n, bucket in enumerate(plan) for op in bucket.program.ops) for plan in plans]
    while any(queues):
        moved = False
        for rank, queue in enumerate(queues):
            while queue and queue[0][1].send and (peer := queues[queue[0][1].peer]) and peer[0][1][:2] == (False, rank):
                (number, send), (their_number, receive) = queue.popleft(), peer.popleft()
                assert number == their_number
                deliver(number, rank, send.message, send.peer, receive.message)
                moved = True
        assert moved, "deadlock"


def scenario(seed, gathering):
    rng = random.Random(seed)
    mesh = rng.choice([1, 1, 2]), rng.randint(1, 4), rng.randint(1, 4)
    world, per_host = math.prod(mesh), rng.choice([1, 2, 3, 8])
    hosts = [rank // per_host for rank in range(world)]
    wholes, jobs, shares = zip(*(random_tensor(rng, mesh) for _ in range(5)), strict=True)
    budget = rng.choice([256, 2048, 2**20])
    plans = [Planner(rank, 0, hosts, budget, gathering).plan(jobs) for rank in range(world)]
    for bucket in itertools.chain(*plans):
        parts = sum(len(message.parts) for message in bucket.program.messages)
        assert bucket.program.chunk_bytes <= budget and bucket.program.scratch_bytes <= budget + ALIGN * parts
    return hosts, wholes, shares, plans


def locate(bucket, part):
    chunk = bucket.program.chunks[part.chunk]
    return bucket.jobs[chunk.job], chunk.box


@pytest.mark.parametrize("seed", range(150))
def test_every_element_reaches_each_owner_exactly_once(seed):
    hosts, wholes, shares, plans = scenario(seed, gathering=False)
    got = [{rank: torch.zeros_like(share) for rank, share in owners.items()} for owners in shares]
    payloads, from_hub, entries = {}, Counter(), Counter()

    def read(bucket, part):
        job, box = locate(bucket, part)
        return part.inside.of(box.of(wholes[job]))

    def store(rank, bucket, part, values):
        part.local.of(got[locate(bucket, part)[0]][rank]).add_(values + 1)

    def deliver(number, sender, sent, receiver, received):
        theirs, ours = plans[sender][number], plans[receiver][number]
        message = theirs.program.messages[sent]
        assert message.nbytes == ours.program.messages[received].nbytes
        values = [read(theirs, part) for part, _ in message.parts] if sender == 0 else payloads[sender, number, sent]
        payloads[receiver, number, received] = values
        for (part, _), value in zip(ours.program.messages[received].parts, values, strict=True):
            store(receiver, ours, part, value)
            name = locate(ours, part)[0], int(value.flatten()[0])
            from_hub[name] += sender == 0
            entries[name, hosts[receiver]] += hosts[sender] != hosts[receiver]

    for bucket in plans[0]:
        for part in bucket.program.own:
            store(0, bucket, part, read(bucket, part))
    replay(plans, deliver)
    for owners, results in zip(shares, got, strict=True):
        for rank, share in owners.items():
            assert torch.equal(results[rank], share + 1)
    assert max(from_hub.values(), default=1) == 1 and max(entries.values(), default=0) <= 1


@pytest.mark.parametrize("seed", range(150, 230))
def test_a_save_gathers_every_element_once_and_in_file_order(seed):
    _, wholes, shares, plans = scenario(seed, gathering=True)
    got = [torch.zeros_like(whole) for whole in wholes]

    def store(bucket, part, rank, their_part):
        job, box = locate(bucket, part)
        part.inside.of(box.of(got[job])).add_(their_part.local.of(shares[job][rank]) + 1)

    def deliver(number, sender, sent, receiver, received):
        ours, theirs = plans[0][number].program.messages[received], plans[sender][number].program.messages[sent]
        for (part, _), (their_part, _) in zip(ours.parts, theirs.parts, strict=True):
            store(plans[0][number], part, sender, their_part)

    written = [[torch.zeros(0, dtype=torch.int64)] for _ in wholes]
    replay(plans, deliver)
    for bucket in plans[0]:
        for part in bucket.program.own:
            store(bucket, part, 0, part)
        for chunk in bucket.program.chunks:
            written[bucket.jobs[chunk.job]].append(chunk.box.of(got[bucket.jobs[chunk.job]]).flatten())
    for whole, chunks in zip(wholes, written, strict=True):
        assert torch.equal(torch.cat(chunks), whole.flatten() + 1)


def test_the_replay_does_find_a_deadlock():
    job = Job(ShardMap(layout_for((4,), (3,), [Replicate()])[0], [(rank, ()) for rank in range(3)]), 4)
    plans = [Planner(rank, 0, [0, 0, 0], 1024, gathering=False).plan([job]) for rank in range(3)]
    plans[2][0].program.ops.insert(0, plans[1][0].program.ops[0]._replace(peer=0))
    with pytest.raises(AssertionError, match="deadlock"):
        replay(plans, lambda *_: None)


def test_no_rank_passes_a_slice_on_more_than_four_times_among_a_thousand():
    hops = route(tuple(range(1024)), 0, [rank // 8 for rank in range(1024)])
    senders = Counter(sender for _, sender, _ in hops)
    assert sorted(receiver for *_, receiver in hops) == list(range(1, 1024))
    assert senders[0] == 1 and max(senders.values()) <= 4 and max(hops)[0] <= 10
