"""The case that only a GPU has: how close a load comes to the rate at which the host can feed the card."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llama
import loaders
import torch
from cases import OURS, STOCK, Settings, Table, checked, ours
from harness import Meter, Sample, in_turns, launch
from llama import Llama, Size, own
from safetensors import safe_open
from safetensors.torch import save_file

FLOOR = "floor: pinned read and copy"

_THREADS, _BLOCK = 12, 4 * 2**20  # the fastest of 1 to 16 threads and 4 to 16 MiB, on an H200's host


def safetensors_to_device(model: Llama, path: str) -> None:
    """Every rank reads its own slices, which safetensors puts on its device."""
    with safe_open(path, "pt", device=f"cuda:{torch.cuda.current_device()}") as file:
        for name, parameter in model.named_parameters():
            share, index = own(parameter), [slice(None)] * parameter.ndim
            if share.shape == parameter.shape:
                share.copy_(file.get_tensor(name))
                continue
            dim, position = parameter.placements[0].dim, parameter.device_mesh.get_local_rank()
            index[dim] = slice(position * share.shape[dim], (position + 1) * share.shape[dim])
            share.copy_(file.get_slice(name)[tuple(index)])


def pinned_floor(path: str) -> Callable[[], None]:
    """Threads read the file into pinned buffers, and copy those to one tensor on the card. Nothing is parsed."""
    size, device = os.path.getsize(path), torch.device("cuda", torch.cuda.current_device())
    target = torch.empty(size, dtype=torch.uint8, device=device)
    lanes = [(torch.empty(_BLOCK, dtype=torch.uint8, pin_memory=True), torch.cuda.Stream()) for _ in range(_THREADS)]

    def feed(number: int) -> None:
        buffer, stream = lanes[number]
        view = memoryview(buffer.numpy())
        with open(path, "rb", buffering=0) as file, torch.cuda.device(device), torch.cuda.stream(stream):
            for at in range(number * _BLOCK, size, _THREADS * _BLOCK):
                count = os.preadv(file.fileno(), [view], at)
                target[at : at + count].copy_(buffer[:count], non_blocking=True)
                stream.synchronize()

    def run() -> None:
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(feed, range(_THREADS)))

    return run


def weights(settings: Settings) -> Iterator[Table]:
    size = settings.size(Size(8, 4096, 11008))
    torch_file = settings.write("weights.pt", partial(llama.state_dict, size))
    safe_file = settings.write("model.safetensors", partial(llama.state_dict, size), save_file)

    def case(degree: int) -> dict[str, Sample]:
        model = settings.sharded(size)
        contenders = {
            OURS: checked(model, ours, safe_file),
            f"{OURS}, torch file with CRCs": checked(model, ours, torch_file),
            STOCK: checked(model, loaders.stock, torch_file),
            "safetensors, straight to the device": checked(model, safetensors_to_device, safe_file),
        }
        if degree == 1:
            contenders[FLOOR] = partial(Meter().measure, pinned_floor(safe_file))
        else:
            contenders[f'{OURS}, read_from="all"'] = checked(model, ours, safe_file, "all")
        return in_turns(contenders, settings.repeats)

    for degree in sorted({1, *settings.degrees}):
        yield f"Weights, TP={degree}", os.path.getsize(safe_file), launch(degree, partial(case, degree), "cuda")
