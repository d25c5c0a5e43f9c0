"""Ways to get weights from one file into a sharded model. Each takes the model and the file's path."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.fabric.strategies.model_parallel import _load_raw_module_state_from_path
from llama import Llama, own
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

_MESSAGE = 8 * 2**20


def stock(model: Llama, path: str) -> None:
    """What ModelParallelStrategy does with the weights of a full checkpoint."""
    _load_raw_module_state_from_path(Path(path), model, dist.get_world_size())


def broadcast_from_rank0(model: Llama, path: str) -> None:
    state = torch.load(path, mmap=True) if dist.get_rank() == 0 else {}
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))


def scatter_each(model: Llama, path: str) -> None:
    state = torch.load(path) if dist.get_rank() == 0 else None
    for name, parameter in model.named_parameters():
        whole = state[name].to(parameter.device) if state else None
        if isinstance(parameter, DTensor):
            parts = whole.chunk(dist.get_world_size(), parameter.placements[0].dim) if state else ()
            dist.scatter(own(parameter), [part.contiguous() for part in parts] or None, 0)
        else:
            dist.broadcast(own(parameter).copy_(whole) if state else own(parameter), 0)


def distribute_each(model: Llama, path: str) -> None:
    state = torch.load(path, mmap=True) if dist.get_rank() == 0 else None
    for name, parameter in model.named_parameters():
        whole = state[name] if state else torch.empty(parameter.shape, dtype=parameter.dtype)
        if isinstance(parameter, DTensor):
            own(parameter).copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements).to_local())
        else:
            dist.broadcast(own(parameter).copy_(whole), 0)


def mapped_sends(model: Llama, path: str) -> None:
    """Overlapped sends from a mapping into the parameters, without CRCs or a memory bound."""
    state, pending = torch.load(path, mmap=True) if dist.get_rank() == 0 else None, []
    for name, parameter in model.named_parameters():
        if not state:
            pending.append(dist.irecv(own(parameter), 0))
            continue
        world, whole = dist.get_world_size(), state[name].to(parameter.device)
        parts = whole.chunk(world, parameter.placements[0].dim) if isinstance(parameter, DTensor) else [whole] * world
        pending += [dist.isend(parts[rank].contiguous(), rank) for rank in range(1, world)]
        own(parameter).copy_(parts[0])
    for work in pending:
        work.wait()


def floor(model: Llama) -> Callable[[], None]:
    """Rank 0 sends the other ranks' bytes from one resident buffer while it copies its own share."""
    targets = [part for p in model.parameters() for part in own(p).view(-1).view(torch.uint8).split(_MESSAGE)]
    world, share = dist.get_world_size(), sum(target.nbytes for target in targets)
    resident = targets[0].new_ones(share * world if dist.get_rank() == 0 else 0)

    def run() -> None:
        pending, at = [], 0
        for target in targets:
            if dist.get_rank():
                pending.append(dist.irecv(target, 0))
                continue
            parts = resident[at : at + world * target.nbytes].chunk(world)
            pending += [dist.isend(parts[rank], rank) for rank in range(1, world)]
            target.copy_(parts[0])
            at += world * target.nbytes
        for work in pending:
            work.wait()

    return run


def huggingface_reader(model: Llama, folder: str) -> None:
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(folder))


def plain_read(path: str, flags: int = 0, threads: int = 1) -> None:
    """Rank 0 reads the file and keeps nothing. `flags` may ask for direct I/O, which bypasses the page cache."""

    def read(number: int) -> None:
        with open(os.open(path, os.O_RDONLY | flags), "rb", buffering=0) as file, mmap.mmap(-1, _MESSAGE) as buffer:
            for at in range(number * _MESSAGE, os.path.getsize(path), threads * _MESSAGE):
                os.preadv(file.fileno(), [buffer], at)

    if dist.get_rank() == 0:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(threads)))


def plain_write(path: str, size: int) -> None:
    if dist.get_rank() == 0:
        block = os.urandom(_MESSAGE)
        with open(path, "wb", buffering=0) as file:
            for at in range(0, size, _MESSAGE):
                file.write(block[: size - at])
            os.fsync(file.fileno())
