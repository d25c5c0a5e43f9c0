"""Refuses what FSDP2 would silently drop: writes to its gathered copies, and tensors in its parameters' places.

A `record` is FSDP2's own, of one parameter.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from lightning_tp_ckpt._base.memory import is_parameter, is_plain, version_of
from lightning_tp_ckpt._deferred.interception import DATA_WAS_USED
from lightning_tp_ckpt._sharding.layout import chunk, local

_VERSION = "_tp_ckpt_version"


def before_showing(record: Any, parameter: Tensor) -> None:
    """Is called when FSDP2 is about to put the shard, or the gathered copy, into the module."""
    notes, name = vars(record), record.sharded_param.whole_name
    gathered = notes.get("_unsharded_param")
    if parameter is gathered:
        shown = record._module_info.module._parameters.get(record._module_info.param_name)
        own = (record.sharded_param, gathered, notes.get("_sharded_post_forward_param"))
        if not (any(shown is tensor for tensor in own) and is_parameter(record.sharded_param)):
            raise RuntimeError(
                f"{name} is under FSDP2, which would ignore the tensor that has been put in its place, as by "
                "torch.func.functional_call. Write to the parameter instead, or leave that layer out of FSDP2."
            )
        if _VERSION not in notes:
            with DisableTorchFunctionSubclass():
                notes[_VERSION], vars(parameter)[DATA_WAS_USED] = version_of(parameter), False
    elif (version := notes.pop(_VERSION, None)) is not None and gathered is not None:
        with DisableTorchFunctionSubclass():
            may_differ = vars(gathered).get(DATA_WAS_USED) or version_of(gathered) != version
        if may_differ and _has_changed(record, local(gathered)):
            raise RuntimeError(
                f"{name} was changed while FSDP2 had gathered it, and FSDP2 would drop that change. Write to it "
                "outside the forward and backward pass, as in on_train_batch_end; after a forward pass alone, call "
                "the model's reshard() first. Or leave that layer out of FSDP2."
            )


def _has_changed(record: Any, gathered: Tensor) -> bool:
    """Tells whether the copy has other memory than FSDP2 gave it, or other values than this rank's shard."""
    shard, dim, place = local(record.sharded_param), record.fsdp_placement.dim, record.mesh_info
    if not (is_plain(shard) and is_plain(gathered)):
        return False
    if gathered.untyped_storage() is not record.all_gather_outputs[0].untyped_storage():
        return True
    own = gathered.narrow(dim, *chunk(gathered.shape[dim], place.shard_mesh_size, place.shard_mesh_rank))
    return bool(own.numel()) and not torch.allclose(own, shard.to(own), rtol=0, atol=0, equal_nan=True)
