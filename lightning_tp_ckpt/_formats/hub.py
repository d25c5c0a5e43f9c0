"""Downloads the weights that an `hf://` location names."""

import os
import re

from lightning_tp_ckpt._base.errors import CheckpointError, explain

_CHOICES = (
    ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"),
    ("*.safetensors", "*.safetensors.index.json"),
)


def download(location: str) -> str:
    """Fetches `hf://org/name[@revision][/path]` into the Hugging Face cache, and returns its local path."""
    parts = re.fullmatch(r"hf://([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.+?))?/*", location)
    if parts is None:
        raise CheckpointError("it is not of the form hf://org/name[@revision][/path]")
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise CheckpointError("hf:// needs the huggingface_hub package\nRun pip install huggingface_hub.") from error
    repository, revision, inner = parts.groups()
    base = f"{inner}/" if inner else ""
    try:
        for patterns in _CHOICES:
            wanted = [base + pattern for pattern in (*patterns, "config.json")] + ([inner] if inner else [])
            root = snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns=f"{base}*/*")
            path = os.path.join(root, inner or "")
            if os.path.isfile(path) or (os.path.isdir(path) and set(os.listdir(path)) & set(patterns)):
                break
    except Exception as error:
        raise CheckpointError(f"the download failed ({explain(error)})") from error
    return path
