"""Loads from an HTTP server that the tests start: one that fails now and then, and one that acts as the Hub."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote

import pytest
import safetensors.torch
import torch
from support.models.plain import Net, assert_same, weights
from support.ranks import alone
from support.stores import export_in_shards

from lightning_tp_ckpt import CheckpointError, load_checkpoint


@contextlib.contextmanager
def serving(answer):
    """`answer(request)` gives a status, headers and a body in parts; or `None`, to drop the connection."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if (reply := answer(self)) is not None:
                status, headers, parts = reply
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    for part in parts if self.command == "GET" else ():
                        self.wfile.write(part)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def hub_at(endpoint):
    """The environment of a process whose Hub is that server, and whose cache is this folder."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    settings = {"HF_ENDPOINT": endpoint, "HF_HOME": os.getcwd(), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return inherited | settings | {"HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}


def test_passing_failures_are_retried_and_lasting_ones_are_not(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data, troubles, seen = safetensors.torch.save(weights(Net())), {}, []

    def answer(request):
        seen.append(request.headers["Range"])
        if (trouble := troubles.get(len(seen) - 1)) == "reset":
            return None
        if isinstance(trouble, int):
            return trouble, {"Content-Length": 0}, []
        start, stop = map(int, re.findall(r"\d+", request.headers["Range"] or f"0-{len(data) - 1}"))
        body = data[start : stop + 1]
        return 206 if seen[-1] else 200, {"Content-Length": len(body)}, [body[:-1] if trouble == "cut" else body]

    def main():
        with serving(answer) as url:

            def load(planned):
                troubles.clear(), troubles.update(planned), seen.clear()
                load_checkpoint(f"{url}/a.safetensors", model := Net(seed=1))
                assert_same(weights(model), weights(Net()))

            load({})
            count, last_read = len(seen), max(number for number, wanted in enumerate(seen) if wanted)
            for number in range(count):
                load({number: 503, number + 1: 503})
            for trouble in ("reset", "cut", 429):
                load({last_read: trouble, last_read + 1: trouble})
            with pytest.raises(CheckpointError, match="403"):
                load({last_read: 403})
            assert len(seen) == last_read + 1

    alone(main)


@pytest.mark.slow
@pytest.mark.parametrize("lists_by", ["name", "commit"])
def test_hub_urls_name_a_type_a_revision_and_a_path_and_may_be_slow(lists_by):
    revisions = {"models/o/n/main": 1, "models/o/n/refs/pr/3": 2, "datasets/o/n/main": 3, "models/o/n/a/b": 4}
    names = ["model.safetensors", "in[1]/w@1.pt"]

    def slowly(data):
        for start in range(0, len(data), 20):
            time.sleep(0.5)
            yield data[start : start + 20]

    def answer(request):
        path = unquote(request.path.partition("?")[0])
        if lists_by == "name" and re.search(r"/tree/\d", path):  # as some mirrors answer
            return 404, {"Content-Length": 0}, []
        for key, number in revisions.items() if lists_by == "name" else ():
            kind, _, _, revision = key.split("/", 3)
            if ("datasets/" in path) == (kind == "datasets"):
                path = re.sub(f"/(tree|resolve)/{revision}", rf"/\g<1>/{str(number) * 40}", path)
        if match := re.fullmatch(r"/api/(\w+/o/n)/revision/(.+)", path):
            commit = str(revisions[f"{match[1]}/{match[2]}"]) * 40
            reply = {"id": "o/n", "sha": commit, "siblings": [{"rfilename": name} for name in names]}
        elif match := re.fullmatch(r"/api/\w+/o/n/tree/(\d)+", path):
            size = len(safetensors.torch.save({"w": torch.zeros(1)}))
            reply = [{"type": "file", "path": n, "size": size, "oid": f"{match[1]}{len(n)}"} for n in names]
        elif match := re.fullmatch(r"(?:/datasets)?/o/n/resolve/(\d+)/(.+)", path):
            value = int(match[1][0]) + 10 * names.index(match[2])
            data = safetensors.torch.save({"w": torch.tensor([float(value)])})
            headers = {"X-Repo-Commit": match[1], "ETag": f'"{value}"', "Content-Length": len(data)}
            return 200, headers, slowly(data) if value == 1 else [data]
        else:
            return 404, {"Content-Length": 0}, []
        return 200, {"Content-Length": len(body := json.dumps(reply).encode())}, [body]

    script = """
import sys, torch, lightning_tp_ckpt
for url in sys.argv[1:]:
    model = torch.nn.ParameterDict({"w": torch.zeros(1)})
    lightning_tp_ckpt.load_checkpoint(url, model, io_timeout=1.5)
    print(int(model.w))
"""
    urls = {"o/n": 1, "o/n@refs/pr/3": 2, "datasets/o/n/in[1]/w@1.pt": 13, "o/n@a%2Fb/model.safetensors": 4}
    with serving(answer) as endpoint:
        environment = hub_at(endpoint)
        arguments = [sys.executable, "-c", script, *(f"hf://{url}" for url in urls)]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=400)
    assert done.stdout.split() == list(map(str, urls.values())), done.stderr
    assert ("Cannot list the files of o/n" in done.stderr) == (lists_by == "commit")
    environment["HF_HUB_OFFLINE"] = "1"
    cached = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=400)
    assert cached.stdout == done.stdout and "Cannot list" not in cached.stderr, cached.stderr


@pytest.mark.parametrize("server", ["ranges", "no ranges", "no sizes"])
def test_files_indexes_and_folders_on_a_plain_server(monkeypatch, server):
    """It sends no Content-Type, and lists nothing."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    export_in_shards(weights(Net()), "model", 1000)
    torch.save(weights(Net()) | {"unused": torch.zeros(2**20)}, "a.pt")
    sent = []

    def answer(request):
        if not (path := Path(request.path[1:])).is_file():
            return 403 if path.name == "private.pt" else 404, {"Content-Length": 0}, []
        body, wanted = path.read_bytes(), server == "ranges" and request.headers["Range"]
        if wanted:
            start, stop = map(int, re.findall(r"\d+", wanted))
            body = body[start : stop + 1]
        sent.append(len(body) * (request.command == "GET"))
        return 206 if wanted else 200, {} if server == "no sizes" else {"Content-Length": len(body)}, [body]

    def main():
        with serving(answer) as url:
            for name in ("a.pt", "model", "model/model.safetensors.index.json"):
                load_checkpoint(f"{url}/{name}", model := Net(seed=1), strict=False)
                assert_same(weights(model), weights(Net()))
            for name, cause in (("absent.pt", "does not exist"), ("private.pt", "answers 403")):
                with pytest.raises(CheckpointError, match=cause):
                    load_checkpoint(f"{url}/{name}", model)
        return sum(sent)

    assert alone(main) < 2**20 or server != "ranges"


def test_the_hub_gives_the_shards_that_the_index_names():
    state, commit = weights(Net()), "1" * 40
    places = {key: f"model.safetensors-0000{1 + n % 2}-of-00002.safetensors" for n, key in enumerate(state)}
    files = {
        name: safetensors.torch.save({k: state[k] for k in state if places[k] == name}) for name in places.values()
    }
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    wanted, asked = set(files), set()
    files |= {"model-old.safetensors": b"never", "consolidated.safetensors": b"never", "config.json": b"{}"}

    def answer(request):
        path = unquote(request.path.partition("?")[0])
        if "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            return 200, {"Content-Length": len(body := json.dumps(listed).encode())}, [body]
        asked.add(name := path.rpartition("/")[2])
        return (
            200,
            {
                "X-Repo-Commit": commit,
                "ETag": f'"{len(name)}{sorted(files).index(name)}"',
                "Content-Length": len(files[name]),
            },
            [files[name]],
        )

    script = """
import sys, torch, lightning_tp_ckpt
from support.models.plain import Net, assert_same, weights
for url in sys.argv[1:]:
    lightning_tp_ckpt.load_checkpoint(url, model := Net(seed=1))
    assert_same(weights(model), weights(Net()))
"""
    with serving(answer) as endpoint:
        arguments = [sys.executable, "-c", script, "hf://o/n/model.safetensors.index.json", "hf://o/n"]
        environment = hub_at(endpoint) | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert asked == wanted | {"config.json"}
