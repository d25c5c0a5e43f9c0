"""Downloads the weights that an `hf://` location names."""

import glob
import os
import re

from lightning_tp_ckpt._base.errors import CheckpointError, explain
from lightning_tp_ckpt._base.workers import current_progress
from lightning_tp_ckpt._formats.filesystems import retried

_CHOICES = (
    ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"),
    ("adapter_model.safetensors",),
    ("adapter_model.bin",),
    ("*.safetensors", "*.safetensors.index.json"),
)
_CONFIGS = ("config.json", "adapter_config.json")
_SECONDS_BETWEEN_REPORTS = 20  # the client reports every 10 MiB, which takes this long on a slow line


def download(location: str) -> str:
    """Fetches `hf://[type/]org/name[@revision][/path]` into the Hugging Face cache, and returns its local path."""
    try:
        from huggingface_hub import parse_hf_uri, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm
    except ImportError as error:
        raise CheckpointError("hf:// needs the huggingface_hub package\nRun pip install -U huggingface_hub.") from error
    # The Hub still serves a few old models under a name without an owner, which its parser refuses.
    bare = re.fullmatch(r"hf://([^/@]+)(@.*)?/*", location)
    try:
        uri = parse_hf_uri(f"hf://{bare[1]}/{bare[1]}{bare[2] or ''}" if bare else location)
    except ValueError as error:
        raise CheckpointError(f"it is not of the form hf://org/name[@revision][/path]\n{error}") from error
    progress = current_progress()

    class Reporting(tqdm):
        def update(self, n: float | None = 1) -> bool | None:
            progress.note(_SECONDS_BETWEEN_REPORTS)
            return super().update(n)

    inner = glob.escape(uri.path_in_repo)
    base = f"{inner}/" if inner else ""

    def fetch(patterns: tuple[str, ...]) -> str:
        progress.note(_SECONDS_BETWEEN_REPORTS)
        return snapshot_download(
            bare[1] if bare else uri.id,
            repo_type=uri.type,
            revision=uri.revision,
            allow_patterns=[base + pattern for pattern in (*patterns, *_CONFIGS)] + ([inner] if inner else []),
            ignore_patterns=f"{base}*/*",
            tqdm_class=Reporting,
        )

    try:
        for patterns in _CHOICES:
            path = os.path.join(retried(lambda patterns=patterns: fetch(patterns)), uri.path_in_repo)  # type: ignore[misc]
            if os.path.isfile(path) or (os.path.isdir(path) and set(os.listdir(path)) & set(patterns)):
                break
    except Exception as error:
        raise CheckpointError(f"the download failed ({explain(error)})") from error
    progress.note()
    return path
