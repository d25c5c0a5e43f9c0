"""Plans a load of Llama-3.1-405B with Adam state on 1,024 ranks, in this one process, and models its duration."""

import argparse
import itertools
import math
import resource
import time

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from lightning_tp_ckpt._comm.planner import Job, Planner
from lightning_tp_ckpt._comm.sharding_table import ShardingTable
from lightning_tp_ckpt._sharding.layout import layout_for

LAYERS, WIDTH, HIDDEN, KV, VOCAB = 126, 16384, 53248, 1024, 128256
WORLD, PER_HOST, DEGREE = 1024, 8, 8
BUCKET_BYTES = 256 * 2**20 // 19  # what the default buffer gives on GPUs
LAYER = {"q": (WIDTH, WIDTH, 0), "k": (KV, WIDTH, 0), "v": (KV, WIDTH, 0), "o": (WIDTH, WIDTH, 1)}
LAYER |= {"flow": (HIDDEN, WIDTH, 0), "up": (HIDDEN, WIDTH, 0), "down": (WIDTH, HIDDEN, 1)}
LAYER |= {"norm1": (WIDTH, None), "norm2": (WIDTH, None)}
LAYOUTS = {
    "TP8 x DP128": (1, False),
    "TP8 x FSDP128": (1, True),
    "TP8 x PP16 x DP8": (16, False),
    "TP8 x PP16 x FSDP8": (16, True),
}


def exchanged(stages: int, fsdp: bool) -> tuple[ShardingTable, dict[tuple[str, str], int]]:
    """What the metadata exchange gives every rank, and each tensor's item size in file order."""
    replicas = WORLD // stages // DEGREE
    tensors = {"embed": (0, (VOCAB, WIDTH, 0))}
    tensors |= {f"{n}.{name}": (n * stages // LAYERS, form) for n in range(LAYERS) for name, form in LAYER.items()}
    tensors |= {"norm": (stages - 1, (WIDTH, None)), "head": (stages - 1, (VOCAB, WIDTH, 0))}
    sizes = {(name, "weight"): 2 for name in tensors} | {(name, m): 4 for name in tensors for m in ("avg", "avg_sq")}
    descriptions: list[dict] = [{} for _ in range(stages)]
    kinds: dict[tuple[int, ...], int] = {}
    for key in sizes:
        stage, (*shape, dim) = tensors[key[0]]
        data = Replicate() if not fsdp else _StridedShard(0, split_factor=DEGREE) if dim == 0 else Shard(0)
        layout, axes = layout_for(tuple(shape), (replicas, DEGREE), (data, Replicate() if dim is None else Shard(dim)))
        descriptions[stage][key] = layout, kinds.setdefault(axes, len(kinds))
    places = list(itertools.product(range(stages), range(replicas), range(DEGREE)))
    positions = [[tuple(place[1 + axis] for axis in axes) for axes in kinds] for place in places]
    return ShardingTable(descriptions, [place[0] for place in places], positions), sizes


def plan(layout: str, rank: int) -> tuple[float, int, int]:
    """The seconds that planning takes, the bytes that the rank sends, and the size of the file."""
    started = time.perf_counter()
    table, sizes = exchanged(*LAYOUTS[layout])
    jobs = [Job(shard_map, size) for key, size in sizes.items() for shard_map in table.shard_maps(key, range(WORLD))]
    buckets = Planner(rank, 0, [r // PER_HOST for r in range(WORLD)], BUCKET_BYTES, gathering=False).plan(jobs)
    seconds = time.perf_counter() - started
    sent = sum(program.messages[op.message].nbytes for _, program in buckets for op in program.ops if op.send)
    return seconds, sent, sum(math.prod(job.shard_map.shape) * job.itemsize for job in jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", type=float, default=6, help="rank 0's read rate, in GB/s")
    parser.add_argument("--network", type=float, default=25, help="each rank's send rate, in GB/s")
    rates = parser.parse_args()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("| layout | slowest plan | file | rank 0 sends | busiest rank sends | modelled load |")
    print("|---|---|---|---|---|---|")
    for layout in LAYOUTS:
        seconds, sent, (size, *_) = zip(*(plan(layout, rank) for rank in (0, 1, 8, 9, 513, 1023)), strict=True)
        minutes = max(size / rates.disk, max(sent) / rates.network) / 1e9 / 60
        terabytes = " | ".join(f"{count / 1e12:.2f} TB" for count in (size, sent[0], max(sent)))
        print(f"| {layout} | {max(seconds):.1f} s | {terabytes} | {minutes:.0f} min |")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"\nPeak memory: {peak / 1024:.0f} MiB, of which the imports take {before / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
