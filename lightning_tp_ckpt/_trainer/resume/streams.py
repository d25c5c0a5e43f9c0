"""Puts the ranks' records into a checkpoint's streams, and finds each rank's own again on any layout.

There is one stream for each replica of each pipeline stage. It is the record of its first tensor-parallel rank, and
under `ranks` has the fields in which the others differ.
"""

from collections import defaultdict

import torch

from lightning_tp_ckpt._base import generators
from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._checkpoint.metadata import Saved
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._parallel.dims import DATA_AXIS, PIPELINE_AXIS, TENSOR_AXIS, ParallelDims, Peers
from lightning_tp_ckpt._trainer.resume import logged_values
from lightning_tp_ckpt._trainer.resume.values import digest, own_part
from lightning_tp_ckpt._training import randomness


def gathered(control: ControlGroup, dims: ParallelDims, record: Saved) -> Saved:
    """Returns the fields of the checkpoint's entry, which are complete on rank 0. Every rank must call it."""
    width, rows = dims.tensor.size, list[Saved]()
    if width > 1:  # the ranks first compare checksums, so that most of them send next to nothing

        def unlike_first(sums: list[Saved]) -> dict[int, list[str]]:
            firsts = [sums[rank - rank % width] for rank in range(len(sums))]
            keys = [[key for key in own if own[key] != first.get(key)] for own, first in zip(sums, firsts, strict=True)]
            return {rank: own for rank, own in enumerate(keys) if own}

        own_keys = control.share({key: digest(value) for key, value in record.items()}, unlike_first)
        if dims.tensor.index:
            record = {key: record[key] for key in own_keys.get(control.rank, ())}
    control.share(record, rows.extend)
    streams, first_callbacks = rows[::width], rows[0].get("callbacks", {}) if rows else {}
    for row in rows:
        if "callbacks" in row:
            row["callbacks"] = _unlike(row["callbacks"], first_callbacks)
    settings = [(streams[rank // width] | row).get("settings", {}) for rank, row in enumerate(rows)]
    for rank, row in enumerate(rows):
        if rank % width and row:
            streams[rank // width].setdefault("ranks", {})[rank % width] = row
    return {"mesh": dict(dims.sizes), "streams": streams, "differing": _differing(settings, dims.sizes)}


def _unlike(states: dict[str, Saved], first: dict[str, Saved]) -> dict[str, Saved]:
    """Keeps the values of a rank's callbacks that are not rank 0's."""
    own = {name: own_part(states[name], first[name]) for name in states.keys() & first}
    return {name: own[name] for name in sorted(own) if own[name]}


def _differing(settings: list[Saved], sizes: dict[str, int]) -> dict[str, list[str]]:
    """Names each setting that is not the same on all ranks, with the axes along which it differs."""
    sums = [{".".join(path): digest(value) for path, value, _ in row.get("values", ())} for row in settings]
    harmless = {name for row in settings for name in row.get("harmless", ())}
    axes: dict[str, set[str]] = defaultdict(set)
    stride = 1
    for axis, size in reversed(sizes.items()):
        for rank, own in enumerate(sums):
            if own != (first := sums[rank - rank // stride % size * stride]):
                names = own.keys() & first if axis == PIPELINE_AXIS else own.keys() | first  # a stage has own layers
                for name in names - harmless:
                    axes[name] |= {axis} if own.get(name) != first.get(name) else set()
        stride *= size
    return {name: sorted(axes[name]) for name in sorted(axes) if axes[name]}


def own_record(entry: Saved, dims: ParallelDims, device: torch.device) -> Saved:
    """Finds this rank's record, or makes one from those of another layout.

    Raises:
        CheckpointError: if the ranks had different settings, and there is no telling which this one should get.
    """
    saved, now, streams = entry["mesh"], dims.sizes, entry["streams"]
    if saved == now:
        stream = streams[dims.stream]
        return stream | stream.get("ranks", {}).get(dims.tensor.index, {})
    changed = {axis for axis in (PIPELINE_AXIS, DATA_AXIS) if saved.get(axis) != now.get(axis)}
    if names := [name for name, axes in entry.get("differing", {}).items() if {TENSOR_AXIS, *changed} & {*axes}]:
        raise CheckpointError(
            f"an epoch's hook had set {format_list(names)} to values that differ between the ranks of the layout "
            f"{saved}, so they cannot be restored on {now}\nResume on the same layout. To go on with the first "
            'rank\'s values, call checkpoint["lightning_tp_ckpt"].pop("differing", None) in on_load_checkpoint.'
        )
    stages = [streams[first : first + saved[DATA_AXIS]] for first in range(0, len(streams), saved[DATA_AXIS])]
    replicas = list(map(_joined, *stages)) if PIPELINE_AXIS in changed else stages[dims.stages.index]
    record = _shared_out(replicas, dims.readers) if DATA_AXIS in changed else replicas[dims.readers.index]
    rows = [row for stream in streams for row in (stream, *stream.get("ranks", {}).values())]
    names = sorted({name for row in rows for name in row.get("callbacks", ())})
    record = record | {"callbacks": {}, "other_callbacks": names}
    if record.get("step"):
        record["step"] = record["step"] | {"other_layout": True}
    if changed:
        with generators.set_aside(device):
            generators.restore(record["random"], device)
            randomness.branch(dims.stream, device)
            record["random"] = record["random"] | generators.capture(device)
    return record


def _joined(*stages: Saved) -> Saved:
    """Makes one record of a replica's stages, each of which knows only its own layers and logged values."""
    record = dict(stages[0])
    for field, tables in (("logged", ("latest", "sums", "metrics")), ("step", ("metrics", "buffers"))):
        for table in tables if record.get(field) else ():
            joined = {k: v for stage in reversed(stages) for k, v in stage[field][table].items()}
            record[field] = record[field] | {table: joined}
    if "settings" in record:
        values = {entry[0]: entry for stage in reversed(stages) for entry in stage["settings"]["values"]}
        lost = sorted({name for stage in stages for name in stage["settings"]["lost"]})
        record["settings"] = record["settings"] | {"values": list(values.values()), "lost": lost}
    return record


def _shared_out(replicas: list[Saved], readers: Peers) -> Saved:
    """Makes this rank's record for another number of replicas, so that the sums over all of them stay the same."""
    record = dict(replicas[0])
    if record["position"] is None:
        return record
    record["logged"] = logged_values.shared_out([row["logged"] for row in replicas], readers.size)
    record["data"] = record["data"] | {"datamodule": None, "loaders": []}  # states that are one replica's own
    if record["step"]:
        metrics = [row["step"]["metrics"] for row in replicas[readers.index :: readers.size]]
        record["step"] = record["step"] | {"metrics": {}, "more_metrics": metrics}
    values, lost = [], [*record["settings"]["lost"]]
    for path, value, on_device in record["settings"]["values"]:
        if path[0] in ("datamodule", "loaders") and not isinstance(value, int | float | str):
            lost.append(".".join(path))  # one replica's list of samples is of no use to another
        else:
            values.append((path, value, on_device))
    return record | {"settings": record["settings"] | {"values": values, "lost": lost}}
