"""Files as people have them. Each must give the same weights."""

import io
import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.models.plain import Net, assert_same, saved, sharded_net, step, weights
from support.ranks import run
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_tp_ckpt import load_checkpoint, save_checkpoint


def rezip(source, target, method):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in sorted(old.namelist(), reverse=True):
            new.writestr(name, old.read(name))
        new.comment = b"x" * 1000


def shards(state, folder, write, suffix, index=None, encode=str.encode):
    os.makedirs(folder)
    places = {key: f"part-{i % 2}{suffix}" for i, key in enumerate(state)}
    for name in set(places.values()):
        write({key: state[key] for key in state if places[key] == name}, f"{folder}/{name}")
    if index:
        Path(folder, index).write_bytes(encode(json.dumps({"weight_map": places}, indent=1)))


def write_every_kind(state):
    """Returns the locations."""
    torch.save(state, "plain.pt")
    torch.save(state, "torch.safetensors")
    save_file(state, "safetensors.ckpt")
    save_file(state, "no suffix, ünï 模型 [1] a::b")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({key: nn.Parameter(value) for key, value in state.items()}, "parameters.pt")
    for key in ("state_dict", "model", "model_state_dict", "module"):
        torch.save({"epoch": 3, key: state, "best": torch.tensor(0.1)}, f"under {key}.pt")
    for prefix in ("module.", "_orig_mod.", "module._orig_mod.", "model.", "module.net.model."):
        torch.save({prefix + key: value for key, value in state.items()}, f"prefix {prefix}pt")
    torch.save({k.replace(".up.", "._checkpoint_wrapped_module.up."): v for k, v in state.items()}, "wrapped.pt")
    rezip("plain.pt", "rezipped.pt", zipfile.ZIP_STORED)
    rezip("plain.pt", "deflated.pt", zipfile.ZIP_DEFLATED)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, "no crc.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save({key: value.double() for key, value in state.items()}, "float64.pt")
    torch.save({key: value.t().contiguous().t() for key, value in state.items()}, "transposed.pt")
    torch.save({key: value.repeat_interleave(3, -1)[..., 1::3] for key, value in state.items()}, "strided.pt")
    rezip("strided.pt", "strided deflated.pt", zipfile.ZIP_DEFLATED)
    flat = torch.cat([torch.zeros(5), *(value.flatten() for value in state.values())])
    views = flat[5:].split([value.numel() for value in state.values()])
    torch.save({key: view.view_as(state[key]) for key, view in zip(state, views, strict=True)}, "one storage.pt")
    torch.save({"model": state, "graph": torch.eye(3).to_sparse()}, "beside sparse.pt")
    shards(state, "hf", save_file, ".safetensors", "model.safetensors.index.json")
    shards(state, "hf bin", torch.save, ".bin", "pytorch_model.bin.index.json")
    for encoding in ("utf-8-sig", "utf-16"):
        encode = lambda text, encoding=encoding: text.replace("\n", "\r\n").encode(encoding)  # noqa: E731
        shards(state, encoding, save_file, ".safetensors", "model.safetensors.index.json", encode)
    shards(state, "loose", torch.save, ".pt")
    save_file({"head.weight": state["head.weight"]}, "loose/again.safetensors")
    torch.save({"state": {}, "param_groups": []}, "loose/other.pt")
    torch.save(Path("not weights"), "loose/training_args.bin")
    for name in ("README.md", "config.json", "tokenizer.bin", "._part-0.pt"):
        Path("loose", name).write_text("unrelated")
    for folder, name, write in (("single", "model.safetensors", save_file), ("bin", "pytorch_model.bin", torch.save)):
        os.makedirs(folder)
        write(state, f"{folder}/{name}")
    os.makedirs("cache")
    for name in os.listdir("hf"):
        os.symlink(f"../hf/{name}", f"cache/{name}")
    found = sorted(name for name in os.listdir() if not name.startswith("."))
    return [
        *found,
        "hf/",
        Path("plain.pt"),
        "~/plain.pt",
        "hf/model.safetensors.index.json",
        f"file://{os.getcwd()}/hf",
    ]


@pytest.mark.parametrize("buffer_bytes", [2**28, pytest.param(700, marks=pytest.mark.slow)])
def test_every_kind_of_file_gives_the_same_weights(buffer_bytes, monkeypatch):
    state = weights(Net())
    locations = write_every_kind(state)
    monkeypatch.setenv("HOME", os.getcwd())

    def main(rank):
        for location in [*locations, io.BytesIO(Path("plain.pt").read_bytes()) if rank == 0 else None]:
            load_checkpoint(location, model := sharded_net(), buffer_bytes=buffer_bytes)
            torch.testing.assert_close(weights(model), state, atol=0, rtol=0, msg=lambda text: f"{location}: {text}")  # noqa: B023

    assert len(locations) > 35
    run(2, main)


def test_wrappers_on_the_models_side_reach_neither_a_load_nor_a_save():
    torch.save(state := weights(Net()), "a.pt")

    def main(_):
        for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("compiled", torch.compile)):
            inner = Net(seed=1)
            inner.blocks[0] = checkpoint_wrapper(inner.blocks[0])
            inner.blocks[1] = torch.compile(inner.blocks[1])
            load_checkpoint("a.pt", model := wrap(inner))
            save_checkpoint(f"{name}.pt", model, optimizer=torch.optim.SGD(model.parameters()))

    run(2, main)
    for name in ("ddp", "compiled"):
        assert_same(saved(f"{name}.pt")["state_dict"], state)
        assert saved(f"{name}.pt")["lightning_tp_ckpt"]["optimizer_param_names"] == [list(state)]


def test_a_prefix_is_added_and_shapes_decide_between_two():
    torch.save(state := weights(Net()), "a.pt")
    load_checkpoint("a.pt", model := nn.ModuleDict({"net": Net(seed=1)}))
    assert_same(weights(model.net), state)
    load_checkpoint("a.pt", model := nn.ModuleDict({"a": Net(hidden=4), "b": Net(seed=1)}), strict=False)
    assert_same(weights(model.b), state)


@pytest.mark.parametrize("stored", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
def test_a_tied_weight_under_either_name_fills_both(stored):
    state = weights(Net(tied=True))
    save_file({k: v for k, v in state.items() if k in stored or k.startswith("blocks")}, "a.safetensors")
    report = load_checkpoint("a.safetensors", model := Net(tied=True, seed=1))
    assert_same(weights(model), state)
    assert model.head.weight is model.embed.weight and not report.missing_keys


def test_a_tie_in_the_file_fills_two_separate_weights():
    torch.save(Net(tied=True).state_dict(), "a.pt")
    for result in run(2, lambda _: (load_checkpoint("a.pt", model := sharded_net()), weights(model))[1]):
        assert_same(result, weights(Net(tied=True)))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_the_common_layout_restores_optimizer_scheduler_and_epoch(kind):
    def build(model):
        optimizer = kind(list(model.parameters())[::-1], lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, scheduler = build(Net())
    step(model, optimizer)
    scheduler.step()
    parts = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    torch.save({key: part.state_dict() for key, part in parts.items()} | {"epoch": 7}, "a.pt")

    def main(_):
        model, optimizer, scheduler = build(sharded_net())
        report = load_checkpoint("a.pt", model, optimizer=optimizer, lr_scheduler=scheduler)
        save_checkpoint("b.pt", model, optimizer=optimizer, lr_scheduler=scheduler, epoch=report.epoch)
        return report

    reports = run(2, main)
    assert [report.epoch for report in reports] == [7, 7]
    assert reports[0].bytes_read > 0 == reports[1].bytes_read == reports[1].bytes_sent
    after = saved("b.pt")
    assert_same(after["optimizer_states"][0]["state"], optimizer.state_dict()["state"])
    assert (after["epoch"], after["lr_schedulers"]) == (7, [scheduler.state_dict()])


def test_every_dtype_and_memory_format_travels_unchanged():
    dtypes = [torch.bool, torch.int16, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]

    def build(fill):
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        for i, dtype in enumerate(dtypes):
            model.register_buffer(f"b{i}", (torch.arange(7) * fill).to(dtype))
        model.register_buffer("sparse", (torch.eye(3) * fill).to_sparse())
        return model

    torch.save(state := build(1).state_dict(), "a.pt")
    run(2, lambda rank: (load_checkpoint("a.pt", model := build(0)), save_checkpoint("b.pt", model), None)[2])
    assert_same(saved("b.pt")["state_dict"], state)


def test_preprocess_fn_runs_once_on_the_reader_before_the_prefix_is_cut():
    state = weights(Net())
    torch.save({f"x.{key}": value.t() for key, value in state.items()}, "a.pt")

    def main(rank):
        def undo(found):
            assert rank == 0
            return {key: value.t() for key, value in found.items()} | {"x.extra": torch.zeros(1)}

        report = load_checkpoint("a.pt", model := sharded_net(), False, undo, prefix="x.")
        return weights(model), report.unexpected_keys

    result, unexpected = run(2, main)[1]
    assert_same(result, state)
    assert unexpected == ["extra"]


def test_a_meta_model_is_materialised_with_its_optimizer_and_ties():
    torch.save(state := weights(Net(tied=True)), "a.pt")
    with torch.device("meta"):
        model = Net(tied=True)
    optimizer = torch.optim.SGD(model.parameters())
    load_checkpoint("a.pt", model)
    assert_same(weights(model), state)
    assert optimizer.param_groups[0]["params"][0] is model.embed.weight is model.head.weight


def test_loaded_optimizer_state_has_storages_of_its_own():
    def build():
        model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(60)))
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = build()
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    model, loaded = build()
    load_checkpoint("a.pt", model, optimizer=loaded)
    torch.save(loaded.state_dict(), "b.pt")
    assert_same(saved("b.pt")["state"], optimizer.state_dict()["state"])
    assert all(t.untyped_storage().nbytes() == t.nbytes for state in loaded.state.values() for t in state.values())
