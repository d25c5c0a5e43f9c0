"""Measures, copies and compares the user's values that a checkpoint's streams hold."""

import math
import pickle
from collections.abc import Callable
from typing import Any

import torch
from isal.isal_zlib import crc32
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._base.state import SCALARS
from lightning_tp_ckpt._base.trees import freeze, tensors_in
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._sharding.layout import local

MAX_ELEMENTS = 2**16

Differ = Callable[[str], None]
"""Takes one way in which a resumed run differs from the unbroken one, for the warning that lists them all."""

say = rank_zero_only(log.info)


def is_data(value: object, most: float = MAX_ELEMENTS) -> bool:
    """Tells whether this is up to `most` numbers and strings, in tensors, lists and dicts. Any load accepts those."""

    def size(node: Any, depth: int) -> float:
        if type(node) in SCALARS:
            return 1
        if type(node) is Tensor and node.layout == torch.strided and not node.is_meta:
            return node.numel()
        if type(node) not in (list, tuple, dict) or len(node) > most or depth > 16:
            return math.inf
        return sum(size(item, depth + 1) for item in ([*node, *node.values()] if type(node) is dict else node))

    return (found := size(value, 0)) <= most and found < math.inf


def packed(value: object) -> tuple[Any, bool]:
    """Copies plain data to the host, and says whether `unpacked` must return it to the device."""
    return unpacked(value, False), any(not tensor.is_cpu for _, tensor in tensors_in(value))


def unpacked(value: object, was_on_device: bool, device: torch.device | str = "cpu") -> Any:
    return apply_to_collection(value, Tensor, lambda t: t.detach().to(device if was_on_device else "cpu", copy=True))


def checksum(value: object) -> int | None:
    """Returns a CRC of the tensors in a batch, or of the whole if it has none. Returns None if that cannot be done."""
    try:
        parts = [byte_view(local(tensor).detach().cpu().contiguous()) for _, tensor in tensors_in(value)]
        return crc32(b"".join(parts) if parts else pickle.dumps(value))
    except Exception:
        return None


def digest(tree: object) -> int:
    """Returns a CRC of both the tensors and the other values in a tree that can be pickled."""
    frame, sums = freeze(tree, checksum)
    return crc32(repr(sums).encode(), crc32(frame))


def is_same(first: object, second: object) -> bool:
    """Tells whether two state dicts are equal, also if they hold tensors or arrays."""
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):
        return digest(first) == digest(second)


def own_part(state: Saved, first: Saved) -> Saved:
    """Keeps the values of a rank's state dict that are not those of rank 0's, `first`.

    An empty one, or one of another type, is taken for a placeholder, as when `state_dict` gathers onto rank 0.
    """
    own = {key: value for key, value in state.items() if type(value) is type(first.get(key))}
    return {k: v for k, v in own.items() if not (isinstance(v, list | dict) and not v) and not is_same(v, first.get(k))}
