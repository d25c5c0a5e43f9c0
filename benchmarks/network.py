"""Cases about what crosses the network."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from functools import partial

import llama
import loaders
from cases import OURS, STOCK, Settings, Table, checked, ours
from harness import Sample, in_turns, launch
from hosts import DEVICE, Unavailable, two_hosts
from llama import Size

from lightning_tp_ckpt import load_checkpoint

_BITS_PER_SECOND = 10**9
_CLONE_NEWNET = 0x40000000


def replicas(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(8))
    path = settings.write("weights.pt", partial(llama.state_dict, size))

    def case() -> tuple[dict[str, Sample], int]:
        model = settings.sharded(size, replicas=2)
        contenders = {OURS: checked(model, ours, path), STOCK: checked(model, loaders.stock, path)}
        return in_turns(contenders, settings.repeats), load_checkpoint(path, model).bytes_sent

    samples, sent = launch(4, case, settings.device)
    yield f"Weights, 2x2 (rank 0 sends {sent / os.path.getsize(path):.3f} files)", os.path.getsize(path), samples


def link(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(2, vocab=16000))
    path = settings.write("link.pt", partial(llama.state_dict, size))

    def case(replicas: int) -> dict[str, Sample]:
        model = settings.sharded(size, replicas)
        samples = in_turns(
            {OURS: checked(model, ours, path), STOCK: checked(model, loaders.stock, path)}, settings.repeats
        )
        # The second host needs half of each sharded tensor at TP=4, and all of it at 2x2.
        needed = sum(p.nbytes * (replicas / 2 if p.ndim == 2 else 1) for p in model.parameters())
        return samples | {"necessary bytes at the link's rate": Sample(needed * 8 / _BITS_PER_SECOND, 0, int(needed))}

    def enter(rank: int) -> None:
        with open(f"/run/netns/{hosts[rank // 2]}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError("cannot enter the network namespace")
        os.environ.update(GLOO_SOCKET_IFNAME=DEVICE, NODE_RANK=str(rank // 2))

    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts(_BITS_PER_SECOND))
        except Unavailable as error:
            print(f"Skipped the link case, since {error}")
            return
        for layout, count in (("TP=4", 1), ("2x2", 2)):
            yield (
                f"Weights, two hosts at 1 Gbit/s, {layout}",
                os.path.getsize(path),
                launch(4, partial(case, count), enter=enter),
            )
