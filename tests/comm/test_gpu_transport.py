"""The transport on streams: every wait is needed, a rank's own error reaches all ranks, and snapshots do not block."""

import itertools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.devices import host_syncs, is_simulated, keep_busy
from support.models.plain import assert_same
from support.ranks import alone, failure, run
from torch.distributed.tensor import Replicate, Shard

from lightning_tp_ckpt import CheckpointError
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._comm.planning.planner import BucketPlanner, Job
from lightning_tp_ckpt._comm.planning.shard_map import ShardMap
from lightning_tp_ckpt._comm.transport.packing import BucketMemory
from lightning_tp_ckpt._comm.transport.snapshot import Snapshot, SnapshotPool
from lightning_tp_ckpt._comm.transport.staging import StagingBuffer, tune_load, tune_save, wire_device
from lightning_tp_ckpt._comm.transport.transfer import Gather, Scatter, Transfer
from lightning_tp_ckpt._sharding.layout import layout_for

WORLD = 3
WHOLES = [torch.arange(144.0).view(12, 12) + 1000 * number for number in range(24)]
DIMS = [0, 1, None] * 8  # rows travel in place, columns are packed, and copies pass from rank to rank


def own_shares(rank):
    return [w if dim is None else w.chunk(WORLD, dim)[rank] for w, dim in zip(WHOLES, DIMS, strict=True)]


def transfer(kind, shares, **io):
    control = ControlGroup("move", "tensors", timedelta(seconds=20))
    with control.together():
        control.assemble(None)
        jobs = []
        for dim in DIMS:
            layout, _ = layout_for((12, 12), (WORLD,), [Replicate() if dim is None else Shard(dim)])
            jobs.append(Job(ShardMap(layout, [(rank, () if dim is None else (rank,)) for rank in range(WORLD)]), 4))
        device = wire_device(True, shares)
        tuning = tune_load(2**20, distant=False, device=device, ordered=False)
        tuning = tuning if kind is Scatter else tune_save(2**20, 0, part_bytes=0, ordered=True)
        tuning = tuning._replace(bucket_bytes=1200, buffers=3)
        buckets = BucketPlanner(control.rank, control.hosts, jobs, gathering=kind is Gather).plan(0, 1200)
        moving = kind(control, range(WORLD), buckets, shares, [torch.float32] * len(jobs), device, tuning, **io)
        moving.prepare()
        control.agree()
        moving.run(lambda _: None)


def load_is_right(rank, device="cuda"):
    shares = [torch.zeros(share.shape, device=device) for share in own_shares(rank)]
    transfer(Scatter, shares, read=lambda requests: [out.copy_(box.of(WHOLES[job])) for job, box, out in requests])
    return all(torch.equal(found.cpu(), share) for found, share in zip(shares, own_shares(rank), strict=True))


def written_late(values):
    """Tensors that get these values only when the stream, which is busy, comes to them."""
    sources = [value.contiguous().cuda() for value in values]
    tensors = [torch.zeros_like(source) for source in sources]
    keep_busy(1)
    return [tensor.copy_(source) for tensor, source in zip(tensors, sources, strict=True)]


def save_is_right(rank, device="cuda", late=False):
    shares, file = written_late(own_shares(rank)) if late else [s.to(device) for s in own_shares(rank)], bytearray()
    transfer(Gather, shares, write=lambda _, chunks: file.extend(b"".join(map(byte_view, chunks))))
    return rank > 0 or file == torch.stack(WHOLES).numpy().tobytes()


def late_save_is_right(rank):
    return save_is_right(rank, late=True)


def snapshot_is_right(_):
    snapshot = Snapshot(written_late(WHOLES), SnapshotPool())
    snapshot.wait()
    return all(map(torch.equal, snapshot.tensors, WHOLES))


@pytest.mark.gpu
@pytest.mark.parametrize("bind", [True, False], ids=["one communicator", "one for each pair"])
def test_with_all_its_waits_the_transport_moves_every_value(bind):
    def main(rank):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        with torch.cuda.stream(torch.cuda.Stream()):
            return load_is_right(rank), late_save_is_right(rank), snapshot_is_right(rank)

    assert run(WORLD, main, backend="nccl", bind=bind) == [(True, True, True)] * WORLD


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("owner", "wait", "awaited", "check"),
    [
        (StagingBuffer, "wait_for_caller", None, late_save_is_right),
        (StagingBuffer, "synchronize", "copy", load_is_right),
        (StagingBuffer, "synchronize", "copy", save_is_right),
        (Transfer, "_wait_for_message", "receive", load_is_right),
        (Transfer, "_wait_for_message", "receive", save_is_right),
        (Transfer, "_wait_to_pass_on", "receive", load_is_right),
        (Snapshot, "wait", None, snapshot_is_right),
    ],
)
def test_without_any_one_wait_the_simulator_shows_wrong_values(owner, wait, awaited, check):
    """Only what is awaited lags. If the work that follows it lagged too, chance would decide which comes first."""
    if not is_simulated():
        pytest.skip("a card may win the race")

    def is_right(lag):
        with (
            mock.patch.object(owner, wait, lambda *_: None),
            mock.patch.dict("support.simulated_cuda.streams.LAG", {awaited: lag} if awaited else {}),
        ):
            return all(run(WORLD, lambda rank: torch.cuda.set_device(rank) or check(rank), backend="nccl", bind=False))

    assert not all(map(is_right, (0.05, 0.25, 1.0)))  # a busy host needs a longer lag to get ahead of the streams


def out_of_memory_at(owner, name, calls):
    """Makes those calls of a method raise, counted from zero."""
    original, counter = getattr(owner, name), itertools.count()

    def method(*args, **kwargs):
        if next(counter) in calls:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, method)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_ranks_own_error_reaches_every_rank_and_the_next_transfer_works(device):
    def main(rank):
        group, cases = type(dist.group.WORLD), []
        for check, sender in ((load_is_right, 0), (save_is_right, 1)):
            receiver = 1 - sender
            cases += [(check, culprit, BucketMemory, "__init__") for culprit in (0, 1)]
            cases += [(check, sender, BucketMemory, "pack"), (check, receiver, BucketMemory, "unpack")]
            cases += [(check, culprit, StagingBuffer, "__init__") for culprit in (0, 1)]
            if device == "cuda" and is_simulated():  # on a card, the side group has the same class
                cases += [(check, sender, group, "send"), (check, receiver, group, "recv")]
        for check, culprit, owner, name in cases:
            with out_of_memory_at(owner, name, [1] if rank == culprit else []):
                text = failure(check, rank, device)
            assert f"{'on rank 1, ' * culprit}OutOfMemoryError: CUDA out of memory" in text, (name, text)
        return load_is_right(rank, device) and save_is_right(rank, device)

    assert all(run(WORLD, main, backend="nccl" if device == "cuda" else "gloo"))


@pytest.mark.gpu
def test_a_rank_that_cannot_post_at_all_raises_its_own_error_at_once():
    if not is_simulated():
        pytest.skip("on a card, the side group has the same class")

    def main(rank):
        with out_of_memory_at(type(dist.group.WORLD), "recv", range(10**6) if rank == 1 else []):
            try:
                load_is_right(rank)
            except CheckpointError as error:
                raise AssertionError(f"raised {error}") from None

    with pytest.raises(AssertionError, match="raised Cannot move tensors: on rank 1, OutOfMemoryError"):
        run(WORLD, main, backend="nccl", deadline=30)


@pytest.mark.gpu
def test_snapshots_do_not_block_the_host_and_reuse_their_pinned_memory():
    def main():
        values = [torch.randn(300, 1000).t(), torch.arange(3, dtype=torch.int8), torch.randn(2**19).bfloat16()]
        values += [torch.tensor(2.0), torch.empty(0, 3)]
        tensors, pool = [value.cuda() for value in values], SnapshotPool()

        def addresses(snapshot):
            return [tensor.data_ptr() for tensor in snapshot.tensors[:4]]

        with host_syncs() as syncs:
            first = Snapshot([*tensors, None, step := torch.tensor(7.0)], pool)
            for tensor in (*tensors, step):
                tensor.zero_()
            second = Snapshot(tensors, pool)
        second.wait()
        assert syncs == [] and all(tensor.is_pinned() and tensor.is_contiguous() for tensor in first.tensors[:4])
        assert_same(first.tensors, [*values, None, torch.tensor(7.0)])
        assert_same(second.tensors, [torch.zeros_like(value) for value in values])
        before = addresses(first)
        first.release()
        assert addresses(Snapshot(tensors, pool)) == before != addresses(second)

    alone(main)
