"""The `export` and `average` commands. They prepare weights as `save_checkpoint` does, and copy from file to file."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import lightning
import torch
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, format_list
from lightning_tp_ckpt._base.logs import in_units, log
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._base.names import as_prefix, unwrapped
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.frozen.records import require_complete
from lightning_tp_ckpt._checkpoint.keys.model_keys import versions_of, with_versions
from lightning_tp_ckpt._checkpoint.save.export import expression_of
from lightning_tp_ckpt._checkpoint.save.session import SaveSession
from lightning_tp_ckpt._cli.reading import OpenCheckpoint, opening
from lightning_tp_ckpt._deferred import operators
from lightning_tp_ckpt._deferred.sources import InMemoryTensor, TensorSource
from lightning_tp_ckpt._deferred.subclasses import is_bare
from lightning_tp_ckpt._deferred.tensor import DeferredTensor
from lightning_tp_ckpt._formats.contents import WEIGHT_KEYS, require_weights
from lightning_tp_ckpt._formats.page_writer import write_file
from lightning_tp_ckpt._formats.saving import FORMATS, format_for
from lightning_tp_ckpt._formats.writer import FolderFiles, SaveRequest, WriteItem
from lightning_tp_ckpt._integrations.transformers import from_config

_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")


def export(arguments: argparse.Namespace) -> int:
    format = _format(arguments)
    with opening(arguments.source, arguments.trust, training=format == "torch") as checkpoint:
        require_complete(tree := checkpoint.tree)
        weights = require_weights(tree)
        is_plain = weights is tree or not isinstance(tree, Mapping)
        rest = {} if is_plain else {k: v for k, v in tree.items() if k not in WEIGHT_KEYS or not isinstance(v, Mapping)}
        states = metadata.optimizer_states(rest) if format == "torch" else None
        if states and isinstance(states[0], str):
            log.warning(f"The export has no optimizer state: {rest.pop('optimizer_states')[0]}")
        elif states and arguments.prefix:
            raise CheckpointError("--prefix would part the weights from their optimizer state; export to safetensors")
        _write(arguments, format, checkpoint, weights, rest)
    return 0


def average(arguments: argparse.Namespace) -> int:
    """Whatever is not a mean, such as a config or a count of batches, comes from the last source."""
    format, (*others, last) = _format(arguments), arguments.sources
    with opening(last, arguments.trust) as checkpoint:
        trees = [*(checkpoint.open(location).tree for location in others), checkpoint.tree]
        for tree in trees:
            require_complete(tree)
        states = [{unwrapped(key): value for key, value in require_weights(tree).items()} for tree in trees]
        for location, state in zip(others, states, strict=False):
            if odd := sorted(state.keys() ^ states[-1].keys()):
                raise CheckpointError(f"only one of {location} and {last} has {format_list(odd)}")
        means = {key: _mean(checkpoint, key, [state[key] for state in states]) for key in states[-1]}
        tree = checkpoint.tree if isinstance(checkpoint.tree, Mapping) else {}
        rest = {key: value for key, value in tree.items() if "hyper_parameters" in str(key) or "hparams_" in str(key)}
        _write(arguments, format, checkpoint, with_versions(means, versions_of(require_weights(trees[-1]))), rest)
    return 0


def _mean(checkpoint: OpenCheckpoint, key: str, values: Sequence[Any]) -> object:
    """Returns the mean as an expression, which adds in double precision."""
    if key.endswith("_extra_state") or not all(isinstance(value, Tensor) for value in values):
        return values[-1]
    terms = [checkpoint.source(value, key) for value in values]
    if len(shapes := dict.fromkeys(term.shape for term in terms)) > 1:
        raise CheckpointError(f"{key} has the shapes {format_list(shapes, separator=' and ')}")
    if not all((term.dtype.is_floating_point or term.dtype.is_complex) and term.dtype.itemsize > 1 for term in terms):
        if terms[-1].shape and not all(checkpoint.reader.same(values[-1], value) for value in values):
            raise CheckpointError(f"{key} differs between the sources, and values of {terms[-1].dtype} have no mean")
        return values[-1]
    dtype, wide = terms[-1].dtype, torch.promote_types(terms[-1].dtype, torch.float64)

    def total(terms: Sequence[TensorSource]) -> TensorSource:
        if (half := len(terms) // 2) == 0:
            return operators.cast(terms[0], wide)
        return operators.pointwise_call("add.Tensor", total(terms[:half]), wide, total(terms[half:]))

    mean = operators.pointwise_call("div.Scalar", total(terms), wide, len(terms))
    return DeferredTensor(operators.cast(mean, dtype), checkpoint.reader.scope)


def _format(arguments: argparse.Namespace) -> str:
    format = arguments.format or format_for(arguments.target)
    if not arguments.format and format == "torch" and not arguments.target.lower().endswith(_TORCH_SUFFIXES):
        raise CheckpointError(f"the name {arguments.target} does not tell which format to write; pass --format")
    if arguments.assets and not FORMATS[format].with_config:
        raise CheckpointError(f"--assets needs a folder, and {arguments.target} is a file")
    return format


def _write(
    arguments: argparse.Namespace, name: str, checkpoint: OpenCheckpoint, state: Mapping[str, Any], rest: dict[str, Any]
) -> None:
    """Writes the weights in `state`. A torch file also gets the `rest` of a checkpoint."""
    format, prefix = FORMATS[name], as_prefix(arguments.prefix)
    dtype = arguments.dtype and getattr(torch, arguments.dtype)

    def item_for(tensor: Tensor, key: str = "") -> WriteItem:
        source = checkpoint.source(tensor, key)
        return WriteItem(source, source.shape, source.dtype)

    def values_of(item: WriteItem) -> TensorSource:
        if item.name in writer.tensors:  # the writer's own records
            return InMemoryTensor(writer.tensors[item.name])
        return expression_of(item, lambda held: operators.cast(cast(TensorSource, held.name), held.dtype))

    def copy(advance: Callable[[int], object]) -> None:
        for layout, output in zip(writer.layouts, writer.outputs, strict=True):
            write_file(layout, output, lambda item: map(byte_view, checkpoint.stream(values_of(item))), advance)
        checkpoint.check()

    is_item = is_bare if name == "torch" else lambda _: True  # torch can store other kinds of tensor as they are
    items = {unwrapped(k): item_for(v, k) if isinstance(v, Tensor) and is_item(v) else v for k, v in state.items()}
    weights = with_versions(items, versions_of(state))
    if format.with_config:
        flags = {"prefix": prefix, "config": arguments.config, "assets": arguments.assets}
        for file in checkpoint.reader.files if arguments.config is None else ():
            from_config.refuse_linked_config(file.path if file.local else "")
        weights, files = from_config.folder_contents(checkpoint.opened, weights, dtype, **flags)
    else:
        weights, files = from_config.file_contents(checkpoint.opened, weights, dtype, prefix), FolderFiles()
    tree = {"pytorch-lightning_version": lightning.__version__, **rest, "state_dict": weights}
    session = SaveSession(arguments.target, Options(), alone=True)
    with session.together() as control:
        writer = format.make_writer(SaveRequest(arguments.target, tree, item_for, files, arguments.max_shard_bytes))
        session.write_with(writer, lambda advance: control.run_io(lambda: copy(advance)))
    count = sum(len(layout.items) for layout in writer.layouts) - len(writer.tensors)
    print(f"{arguments.target}: {count} tensors, {in_units(writer.bytes_written)}")
