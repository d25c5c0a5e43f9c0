"""Runs any number of NCCL ranks on this machine's cards, even on a single one."""

import os

import torch
from lightning.fabric.accelerators import CUDAAccelerator as FabricAccelerator
from lightning.pytorch.accelerators import CUDAAccelerator


def share_cards(rank: int, world: int, hosts: int = 1) -> torch.device:
    """Call it in a new process, before NCCL starts. Returns the rank's device.

    NCCL refuses two ranks of one host on one card. So where two would meet, each rank tells NCCL that it is a host of
    its own, and they talk through sockets.
    """
    cards, per_host = torch.cuda.device_count(), world // hosts
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"] = "false"
    if world > cards or hosts > 1:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    if per_host > cards:
        for accelerator in (CUDAAccelerator, FabricAccelerator):
            accelerator.parse_devices = staticmethod(lambda count: [index % cards for index in range(count)])
    return torch.device("cuda", rank % per_host % cards)
