"""The `lightning-tp-ckpt` command. It needs no process group, and holds a few megabytes of tensor at a time."""

import argparse
import contextlib
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.logs import in_units, progress_bar
from lightning_tp_ckpt._base.memory import byte_view
from lightning_tp_ckpt._base.names import as_prefix, unwrapped
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import dotted, tensors_in
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.save_session import SaveSession
from lightning_tp_ckpt._deferred import sources
from lightning_tp_ckpt._deferred.sources import TensorSource
from lightning_tp_ckpt._deferred.tensor import source_of
from lightning_tp_ckpt._formats.opening import open_checkpoint, require_weights, weights_in
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.weights_writer import cut_prefix
from lightning_tp_ckpt._formats.writer import SHARD_BYTES, SaveRequest, WriteItem
from lightning_tp_ckpt._formats.writers import FORMATS, format_for


class _Checkpoint:
    def __init__(self, location: str, reader: Reader, trust: bool) -> None:
        self.reader = reader
        self.opened = open_checkpoint(location, reader, not trust, verify=True)
        self.tree = self.opened.tree

    def source(self, tensor: Tensor) -> TensorSource:
        return source_of(tensor) or self.reader.hold(tensor.to_dense())

    def tensors(self, tree: object) -> dict[str, TensorSource]:
        return {unwrapped(dotted(path)): self.source(tensor) for path, tensor in tensors_in(tree)}

    def check(self) -> None:
        self.reader.check([self.reader.take_sums()])


@contextlib.contextmanager
def _open(location: str, arguments: argparse.Namespace) -> Iterator[_Checkpoint]:
    with contextlib.closing(Reader(verify=True)) as reader:
        try:
            checkpoint = _Checkpoint(location, reader, arguments.trust)
        except CheckpointError as error:
            raise CheckpointError(f"{location}: {error}".replace("pass weights_only=False", "pass --trust")) from error
        yield checkpoint


def _dtype(source: TensorSource) -> str:
    return str(source.dtype).removeprefix("torch.")


def _inspect(arguments: argparse.Namespace) -> int:
    with _open(arguments.file, arguments) as checkpoint:
        tree = checkpoint.tree if isinstance(checkpoint.tree, Mapping) else {}
        weights = checkpoint.tensors(weights_in(checkpoint.tree))
        dtypes = Counter[str]()
        for source in set(weights.values()):
            dtypes[_dtype(source)] += sources.nbytes(source)
        summary = {
            "format": checkpoint.opened.format,
            "format_version": metadata.metadata_of(tree).get("format_version"),
            **{key: tree[key] if isinstance(tree.get(key), int) else None for key in ("global_step", "epoch")},
            "optimizers": len(metadata.optimizer_states(tree) or ()),
            "size_bytes": sum(file.size for file in checkpoint.reader.files),
            "elements": sum(math.prod(source.shape) for source in set(weights.values())),
            "dtypes": dict(sorted(dtypes.items())),
        }
    rows = [
        {"name": k, "shape": list(o.shape), "dtype": _dtype(o), "bytes": sources.nbytes(o)} for k, o in weights.items()
    ]
    if arguments.json:
        print(json.dumps(summary | {"tensors": rows}, indent=2))
        return 0
    summary["size"] = in_units(summary.pop("size_bytes"))  # type: ignore[arg-type]
    summary["dtypes"] = ", ".join(f"{name} ({in_units(size)})" for name, size in sorted(dtypes.items()))
    for key, value in summary.items():
        if value is not None:
            print(f"{key.replace('_', ' '):<16}{value}")
    print()
    width = max(map(len, weights), default=0)
    for name, source in weights.items():
        print(f"{name:<{width}}  {source.shape!s:<20} {_dtype(source):<10} {in_units(sources.nbytes(source)):>10}")
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    with _open(arguments.file, arguments) as checkpoint:
        found = checkpoint.tensors(checkpoint.tree).values()
        blobs = sorted({part.blob for source in found for part in sources.stored_parts(source)}, key=lambda b: b[:2])
        with progress_bar("Verifying", sum(blob.size for blob in blobs), None) as bar:
            for blob in blobs:
                for part in checkpoint.reader.stream(sources.FileTensor(blob, 0, (blob.size,), (1,), torch.uint8)):
                    bar.update(part.nbytes)
        checkpoint.check()
    unchecked = any(blob.crc is None for blob in blobs)
    remark = "the file has no CRCs, so only its structure was checked" if unchecked else "all CRCs match"
    print(f"{arguments.file}: ok, {len(found)} tensors; {remark}")
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    with _open(arguments.first, arguments) as first, _open(arguments.second, arguments) as second:
        a, b = (_comparable(checkpoint, (first, second), arguments) for checkpoint in (first, second))
        lines = [f"only in {arguments.first}: {key}" for key in a if key not in b]
        lines += [f"only in {arguments.second}: {key}" for key in b if key not in a]
        for key in (key for key in a if key in b):
            if a[key].shape != b[key].shape:
                lines.append(f"{key}: shapes {a[key].shape} and {b[key].shape}")
                continue
            pairs = zip(first.reader.stream(a[key]), second.reader.stream(b[key]), strict=True)
            largest = max((_distance(x, y) for x, y in pairs), default=0.0)
            if a[key].dtype != b[key].dtype:
                lines.append(f"{key}: dtypes {_dtype(a[key])} and {_dtype(b[key])}, largest difference {largest:.3g}")
            elif largest > arguments.atol:
                lines.append(f"{key}: largest difference {largest:.3g}")
        first.check()
        second.check()
    print("\n".join(lines) or f"no differences in {len(a)} tensors")
    return 1 if lines else 0


def _comparable(
    checkpoint: _Checkpoint, both: Sequence[_Checkpoint], arguments: argparse.Namespace
) -> dict[str, TensorSource]:
    """The weights, and the optimizer state if both checkpoints have some."""
    tensors = checkpoint.tensors(require_weights(checkpoint.tree))
    if not arguments.weights and all(metadata.optimizer_states(other.tree) for other in both):
        tensors |= checkpoint.tensors({"optimizer_states": metadata.optimizer_states(checkpoint.tree)})
    return tensors


def _distance(a: Tensor, b: Tensor) -> float:
    """The largest absolute difference. Two NaNs are alike, and one is infinitely far from a number."""
    if a.dtype == b.dtype and byte_view(a) == byte_view(b):
        return 0.0
    exact = not any(t.is_floating_point() or t.is_complex() for t in (a, b))
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    least = float(exact and bool((a.long() != b.long()).any()))  # float64 cannot tell large integers apart
    a, b = a.to(wide), b.to(wide)
    gaps = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
    return max(least, float(gaps.max()))


def _export(arguments: argparse.Namespace) -> int:
    format = FORMATS[arguments.format or format_for(arguments.target)]
    if not format.weights_only:
        raise CheckpointError(f"{arguments.target} names neither a .safetensors file nor a folder; pass --format")
    with _open(arguments.source, arguments) as checkpoint:
        weights = {unwrapped(key): value for key, value in require_weights(checkpoint.tree).items()}
        config = arguments.config.read_bytes() if arguments.config else checkpoint.opened.config

        def item_for(tensor: Tensor) -> WriteItem:
            source = checkpoint.source(tensor)
            return WriteItem(source, source.shape, source.dtype)

        def copy(advance: Callable[[int], object]) -> None:
            for item in writer.items:
                for part in checkpoint.reader.stream(cast(TensorSource, item.name)):
                    writer.write(byte_view(part))
                    advance(part.nbytes)
            checkpoint.check()

        tree = {"state_dict": cut_prefix(weights, as_prefix(arguments.prefix))}
        session = SaveSession(arguments.target, Options(), alone=True)
        with session.control.together():
            request = SaveRequest(arguments.target, tree, item_for, config, arguments.max_shard_bytes)
            session.writer = writer = format.make_writer(request)
            session.write_from(lambda advance: session.control.run_io(lambda: copy(advance)))
    print(f"{arguments.target}: {len(writer.items)} tensors, {in_units(writer.bytes_written)}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-tp-ckpt", description="Look into checkpoints without loading them.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(
        name: str, run: Callable[[argparse.Namespace], int], text: str, *positional: str, failure: int = 1
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        for argument in positional:
            sub.add_argument(argument, help="a path or a URL")
        sub.add_argument("--trust", action="store_true", help="unpickle without limits, as weights_only=False does")
        sub.set_defaults(run=run, failure=failure)
        return sub

    inspect = command("inspect", _inspect, "show the format, step, size, dtypes and weights", "file")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    command("verify", _verify, "read everything and check the CRCs; exit 1 on damage", "file")
    diff = command("diff", _diff, "compare tensors; exit 1 if they differ, 2 on trouble", "first", "second", failure=2)
    diff.add_argument("--atol", type=float, default=0.0, help="the largest difference that counts as none")
    diff.add_argument("--weights", action="store_true", help="leave optimizer state out")
    export = command("export", _export, "write the weights as safetensors or a Hugging Face folder", "source", "target")
    formats = [name for name, format in FORMATS.items() if format.weights_only]
    export.add_argument("--format", choices=formats, help="by default the suffix decides")
    export.add_argument("--prefix", default="", help="cut this from the keys, such as model.")
    export.add_argument("--config", type=Path, help="a config.json to put into the folder")
    export.add_argument("--max-shard-bytes", type=int, default=SHARD_BYTES, help="the size of the folder's shards")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except BrokenPipeError:  # piped into `head`
        return 0
    except (CheckpointError, OSError, ImportError) as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return arguments.failure
