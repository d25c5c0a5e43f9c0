"""Runs whole programs as a user would, with a deadline."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def free_port():
    """One below 32768. From there on, Linux may give it to any other test's socket before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000)))
            return port


@contextlib.contextmanager
def started(*command, cwd=None, **variables):
    """Yields a function that waits for the program, checks its exit code and returns its output.

    Its `process` is the program's `Popen`.
    """
    paths = [str(ROOT / folder) for folder in ("tests", "examples", "benchmarks")]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"CUDA_VISIBLE_DEVICES": ""} | variables
    with tempfile.TemporaryFile() as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=env, **options)

        def finish(code=0, deadline=300):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline)
            output = os.pread(log.fileno(), 2**24, 0).decode()
            assert process.returncode == code, output
            return output

        finish.process = process
        try:
            yield finish
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own session: the program, and the ranks that it started
            process.wait()


def python(*arguments, code=0, deadline=300, **variables):
    with started(sys.executable, *arguments, **variables) as finish:
        return finish(code, deadline)


def published(name):
    """The folder of a model's config and weights in the Hugging Face cache, fetched as `from_pretrained` does it."""
    hf_hub_download(name, "config.json")
    return os.path.dirname(hf_hub_download(name, "model.safetensors"))
