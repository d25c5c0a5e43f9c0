"""Tells what a location holds, from its content, and indexes it."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import fsspec
from torch import Tensor, nn

from lightning_tp_ckpt._base.errors import CheckpointError, explain, format_list
from lightning_tp_ckpt._deferred.sources import MAX_HEADER_BYTES
from lightning_tp_ckpt._deferred.tensor import source_of
from lightning_tp_ckpt._formats import safetensors_file, sharded_folder, torch_index
from lightning_tp_ckpt._formats.files import File, Location, ObjectFile, is_path, label, open_file, resolve_source
from lightning_tp_ckpt._formats.reader import Reader
from lightning_tp_ckpt._formats.zip_index import LOCAL_MAGIC

CONFIG = "config.json"
INDEX_SUFFIX = ".index.json"

# The order in which `from_pretrained` looks.
_STANDARD_NAMES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX_SUFFIX)]
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINING_FILES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "module")


@dataclass
class Opened:
    """What a checkpoint holds, with lazy tensors in the places of its tensors."""

    format: str
    tree: Any
    config: bytes | None = None


def weights_in(tree: Any) -> dict[str, Any] | None:
    """The state dict inside a checkpoint, or the checkpoint itself if it is one."""
    if isinstance(tree, nn.Module):
        return tree.state_dict()
    if not isinstance(tree, Mapping):
        return None
    for key in _WEIGHT_KEYS:
        if (inner := weights_in(tree.get(key))) is not None:
            return inner
    if any(isinstance(value, Tensor) for value in tree.values()) and all(isinstance(key, str) for key in tree):
        return tree if isinstance(tree, dict) else dict(tree)
    return None


def require_weights(tree: Any) -> dict[str, Any]:
    if isinstance(tree, Mapping) and "pytorch-lightning_version" in tree and isinstance(tree.get("state_dict"), dict):
        return tree["state_dict"]
    if (weights := weights_in(tree)) is None:
        found = (
            f"the keys {format_list(tree)}" if isinstance(tree, Mapping) and tree else f"a bare {type(tree).__name__}"
        )
        raise CheckpointError(
            f"it holds no weights, only {found}\n"
            f"Weights are looked for at the top level and under {format_list(_WEIGHT_KEYS)}."
        )
    return weights


def open_checkpoint(location: Location, reader: Reader, weights_only: bool, verify: bool) -> Opened:
    opener = _Opener(reader, weights_only, verify)
    try:
        if not is_path(location):
            return opener.index(ObjectFile(location))  # type: ignore[arg-type]
        filesystem, path = resolve_source(label(location))
        if not path.endswith(_WEIGHT_SUFFIXES) and filesystem.protocol in ("http", ("http", "https")):
            return opener.index(open_file(filesystem, path))  # to fsspec, any page with links is a folder
        if filesystem.isdir(path):
            return opener.folder(filesystem, path)
        if path.endswith(INDEX_SUFFIX):
            return opener.folder(filesystem, *posixpath.split(path))
        return opener.index(open_file(filesystem, path))
    except CheckpointError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise CheckpointError("the file does not exist\nThe path must be valid on the rank that reads it.") from error
    except OSError as error:
        raise CheckpointError(f"it cannot be read ({explain(error)})") from error
    except RecursionError:
        raise CheckpointError("its contents are nested too deeply") from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"it cannot be opened, and may be damaged ({explain(error)})") from error


def _sniff(file: File) -> str | None:
    head = bytes(file.read(0, min(file.size, 64)))
    if head.startswith(LOCAL_MAGIC):
        return "torch"
    if head.startswith(b"\x80") and torch_index.LEGACY_MAGIC in head:
        return "torch (legacy)"
    if head[8:9] == b"{" and not head[:8].isascii() or head[7:9] == b"\0{":  # noqa: RUF021
        return "safetensors"
    return None


def _not_a_checkpoint(file: File) -> CheckpointError:
    head = bytes(file.read(0, min(file.size, 512)))
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return CheckpointError("the file is empty\nIts save or download did not finish.")
    if text.startswith(b"version https://git-lfs"):
        return CheckpointError("it is a Git LFS pointer, not the file itself\nRun `git lfs pull` in its repository.")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return CheckpointError(
            "it is an HTML or XML page, not a checkpoint\nThe download needs a login or another URL."
        )
    if head.startswith(b"GGUF"):
        return CheckpointError("it is a GGUF file, made for quantized inference\nUse the model's safetensors weights.")
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")) or head[257:262] == b"ustar":
        return CheckpointError("it is a compressed or tar archive\nUnpack it first.")
    cause = "truncated" if len(head) < 16 else "neither a torch file nor a safetensors file"
    return CheckpointError(f"it is {cause}: it begins with {head[:16]!r}")


class _Opener:
    def __init__(self, reader: Reader, weights_only: bool, verify: bool) -> None:
        self._reader, self._weights_only, self._verify = reader, weights_only, verify

    def index(self, file: File) -> Opened:
        return self._index(self._reader.add(file))

    def _index(self, number: int) -> Opened:
        reader, file = self._reader, self._reader.files[number]
        match kind := _sniff(file):
            case "torch":
                return Opened(kind, torch_index.index_zip(file, reader, number, self._weights_only, self._verify))
            case "torch (legacy)":
                return Opened(kind, torch_index.index_legacy(file, reader, number, self._weights_only))
            case "safetensors":
                return Opened(kind, safetensors_file.index(file, reader, number))
        raise _not_a_checkpoint(file)

    def folder(self, filesystem: fsspec.AbstractFileSystem, path: str, chosen: str | None = None) -> Opened:
        self._filesystem, self._path = filesystem, path
        self._numbers: dict[str, int] = {}
        entries = filesystem.ls(path, detail=True)
        names = sorted(posixpath.basename(entry["name"]) for entry in entries if entry["type"] != "directory")
        if sharded_folder.recognises(names) and chosen is None:
            tree = sharded_folder.index(self._member, names, self._reader, self._weights_only, self._verify)
            return Opened("sharded folder", tree)
        config = self._small(CONFIG) if CONFIG in names else None
        if config is not None and _is_quantized(config):
            raise CheckpointError(f"its {CONFIG} says that the weights are quantized\nUse the unquantized model.")
        indexes = [name for name in names if name.endswith(INDEX_SUFFIX) and not name.startswith(("flax_", "tf_", "."))]
        chosen = chosen or next((name for name in _STANDARD_NAMES if name in names), None)
        if chosen is None and len(indexes) > 1:
            raise CheckpointError(f"the folder has several indexes: {format_list(indexes)}\nGive the path of one.")
        if chosen is None and not indexes:
            return Opened("folder", self._loose(names), config)
        chosen = chosen or indexes[0]
        weights = self._indexed(chosen) if chosen.endswith(INDEX_SUFFIX) else require_weights(self._tree(chosen))
        return Opened("huggingface", weights, config)

    def _member(self, name: Any) -> int:
        # Judged by name, not by where links lead: the Hugging Face cache links every file to a blob outside.
        if not isinstance(name, str) or name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/"):
            raise CheckpointError(f"its index names the shard {name!r}, which lies outside its folder")
        if name not in self._numbers:
            try:
                self._numbers[name] = self._reader.add(open_file(self._filesystem, f"{self._path}/{name}"))
            except FileNotFoundError as error:
                raise CheckpointError(f"{name} is missing from the folder\nCopy or download it again.") from error
        return self._numbers[name]

    def _small(self, name: str) -> bytes:
        file = self._reader.files[self._member(name)]
        if file.size > MAX_HEADER_BYTES:
            raise CheckpointError(f"{name} is over the limit of {MAX_HEADER_BYTES} bytes")
        return bytes(file.read(0, file.size))

    def _tree(self, name: str) -> Any:
        number = self._member(name)
        try:
            return self._index(number).tree
        except CheckpointError as error:
            raise CheckpointError(f"{name}: {error}") from error

    def _indexed(self, index: str) -> dict[str, Any]:
        places = safetensors_file.parse_json(self._small(index), index).get("weight_map")
        if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
            raise CheckpointError(f"{index} has no weight_map from keys to file names")
        shards = {name: require_weights(self._tree(name)) for name in sorted(set(places.values()))}
        if absent := [f"{key} in {name}" for key, name in places.items() if key not in shards[name]]:
            raise CheckpointError(f"{index} lists tensors that the shards lack: {format_list(absent)}")
        return self._merged(shards)

    def _loose(self, names: list[str]) -> dict[str, Any]:
        parts = {}
        for name in names:
            if name.startswith((".", *_TRAINING_FILES)):
                continue
            # A name that promises weights must keep its promise; any other file counts if its content does.
            promises = name.endswith(_WEIGHT_SUFFIXES)
            try:
                tree = self._tree(name) if promises or self._probe(name) else None
            except CheckpointError:
                foreign = name.endswith(".bin") and not self._probe(name) and "model" not in name
                if promises and not foreign:
                    raise
                continue
            if (weights := weights_in(tree)) is not None:
                parts[name] = weights
        if not parts:
            raise CheckpointError(f"the folder holds no weight files{': only ' + format_list(names) if names else ''}")
        return self._merged(parts)

    def _probe(self, name: str) -> bool:
        """Whether the file begins as a checkpoint does. It is not kept open: a folder may hold thousands."""
        try:
            file = open_file(self._filesystem, f"{self._path}/{name}")
        except (OSError, CheckpointError):
            return False
        try:
            return _sniff(file) is not None
        finally:
            file.close()

    def _merged(self, parts: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        sources: dict[str, str] = {}
        for name, weights in parts.items():
            for key, value in weights.items():
                if key in merged and not same_values(self._reader, merged[key], value):
                    raise CheckpointError(
                        f"{key} has different contents in {sources[key]} and {name}\n"
                        "Per-rank shards and separate checkpoints cannot be merged. Give the path of one whole file."
                    )
                merged.setdefault(key, value)
                sources.setdefault(key, name)
        return merged


def same_values(reader: Reader, a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return reader.same(source_of(a) or reader.hold(a), source_of(b) or reader.hold(b))
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and repr(a) == repr(b)


def _is_quantized(config: bytes) -> bool:
    try:
        return bool(safetensors_file.parse_json(config, CONFIG).get("quantization_config"))
    except CheckpointError:
        return False  # the weights do not depend on it
