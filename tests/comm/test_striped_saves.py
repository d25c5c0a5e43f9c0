"""`write_from="striped"`, on real ranks. The truth is torch's and safetensors' own I/O."""

import io
import os
import resource
import signal
import zipfile
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.devices import new_connections
from support.models.plain import PLAN, Fsdp, Net, SelfSharding, assert_same, fit, saved, weights
from support.models.striped import HIDDEN, LAYOUTS, assert_shared, laid_out, size_of
from support.ranks import DIED, logged, peak_growth, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

from lightning_tp_ckpt import CheckpointError, load_checkpoint, save_checkpoint

STRIPED = {"write_from": "striped"}


def contents(path):
    files = [Path(path), *Path(path).rglob("*")]
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.is_file()}


def bytes_written(function, *args, **kwargs):
    """How many bytes this process hands to the file system during the call."""
    write, counts = os.pwritev, []
    os.pwritev = lambda *arguments: (count := write(*arguments), counts.append(count))[0]
    try:
        function(*args, **kwargs)
    finally:
        os.pwritev = write
    return sum(counts)


@pytest.mark.slow
def test_the_bytes_are_rank_0s_at_any_layout_and_the_shares_equal(tmp_path):
    def main(rank):
        counts = {}
        for layout in LAYOUTS:
            model = laid_out(layout, hidden=4 * HIDDEN)
            for name, settings in (("a.pt", {}), ("a.safetensors", {}), ("folder", {"dtype": torch.float64})):
                alone, striped = (tmp_path / f"{way}-{layout}" / name for way in ("rank0", "striped"))
                save_checkpoint(alone, model, **settings)
                counts[layout, name] = bytes_written(save_checkpoint, striped, model, **settings, **STRIPED)
                assert rank or contents(striped) == contents(alone)
        return counts

    ranks, expected = run(4, main, hosts=2), dict(Net(hidden=4 * HIDDEN, seed=1).state_dict())
    assert sorted(os.listdir("striped-fsdp")) == ["a.pt", "a.safetensors", "folder"]
    assert_same(dict(saved("striped-fsdp/a.pt")["state_dict"]), expected)
    assert_same(load_file("striped-both/a.safetensors"), expected)
    assert zipfile.ZipFile("striped-tensor/a.pt").testzip() is None
    for key in ranks[0]:
        assert_shared([counts[key] for counts in ranks], size_of(f"striped-{key[0]}/{key[1]}"))


def test_buffers_that_differ_between_replicas_are_saved_as_rank_0_saves_them(tmp_path):
    def main(rank):
        model = laid_out("both")
        weight = model.blocks[1].down.weight
        model.register_buffer("statistics", weight.detach().clone())
        model.statistics.to_local()[:, 9000:] += rank // 2
        save_checkpoint(tmp_path / "a.pt", model, **STRIPED)

    run(4, main)
    assert_same(saved("a.pt")["state_dict"]["statistics"], Net(hidden=HIDDEN, seed=1).blocks[1].down.weight.detach())


def test_ranks_that_do_not_see_the_target_only_send_and_leave_nothing(tmp_path):
    def main(rank):
        model = laid_out("tensor", hidden=4 * HIDDEN)
        os.makedirs("out", exist_ok=True)
        Path("out/a.pt").write_text("this host's own")
        target = [tmp_path / "out/a.pt", None, tmp_path / "out/a.pt", "out/a.pt"][rank]
        count = bytes_written(save_checkpoint, target, model, **STRIPED)
        save_checkpoint("new/folder", model, **STRIPED)
        with logged() as lines:
            save_checkpoint(buffer := io.BytesIO(), model, **STRIPED)
        assert rank or (buffer.getvalue() == Path("out/a.pt").read_bytes() and "alone" in lines[0])
        assert not rank or (contents(".") == {"out/a.pt": b"this host's own"} and os.listdir() == ["out"])
        return count

    assert_shared(run(4, main), size_of("out/a.pt"), (0, 2))
    expected = dict(Net(hidden=4 * HIDDEN, seed=1).state_dict())
    assert_same(dict(saved("out/a.pt")["state_dict"]), expected)
    assert_same(load_file("new/folder/model-00001-of-00001.safetensors"), expected)


def test_a_store_is_written_in_parts_or_else_by_rank_0(store):
    url, stored = store

    def main(rank):
        model = laid_out("both", hidden=5 * HIDDEN)
        counts = []
        for name in ("a.pt", "a.safetensors", "folder"):
            save_checkpoint(f"local/{name}", model)
            with logged() as lines:
                save_checkpoint(f"{url}/{name}", model, **STRIPED)
            assert rank or sum("alone" in line for line in lines) == (not url.startswith("s3"))
            assert rank or ("written by 4 ranks" in lines[-1]) == url.startswith("s3")
            other = laid_out("tensor", hidden=5 * HIDDEN, seed=2)
            counts.append(load_checkpoint(f"{url}/{name}", other, read_from="striped").bytes_read)
            assert_same(weights(other), weights(model))
        return counts

    for counts in zip(*run(4, main), strict=True):
        assert_shared(counts, size_of("local/a.pt"))
    assert stored() == contents("local")


@pytest.mark.parametrize("kind", ["refused", "killed"])
def test_a_writer_that_fails_leaves_the_earlier_checkpoint(tmp_path, kind):
    os.mkdir("out")
    save_checkpoint(path := tmp_path / "out/a.pt", Net())
    before = contents("out")

    def main(rank):
        model = laid_out("tensor")
        if rank == 2:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if kind == "refused" else signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        with pytest.raises(CheckpointError, match="any earlier file is unchanged") as caught:
            save_checkpoint(path, model, **STRIPED)
        return str(caught.value)

    results = run(4, main, timeout=10, may_die=[2])
    assert results[2] == DIED if kind == "killed" else all("on rank 2" in text for text in results)
    assert contents("out") == before


@pytest.mark.parametrize("async_save", [False, True])
def test_a_trainer_saves_and_resumes_striped(tmp_path, async_save):
    settings = {"read_from": "striped", "async_save": async_save, **STRIPED}

    def main(_):
        layout = {"tensor_parallel_size": 2, "data_parallel_size": 2}
        with logged() as lines:
            fit(first := Fsdp(HIDDEN - 1), settings | layout, save=tmp_path / "a.ckpt", max_epochs=1)
        fit(second := Net(HIDDEN - 1, seed=5), settings | {"tp_plan": PLAN}, tmp_path / "a.ckpt", max_epochs=1)
        return weights(first), weights(second), lines

    trained, resumed, lines = run(4, main)[0]
    assert_same(dict(saved("a.ckpt")["state_dict"]), trained)
    assert_same(resumed, trained)
    assert async_save or any("written by" in line for line in lines)


@pytest.mark.gpu
@pytest.mark.parametrize("async_save", [False, True])
def test_under_nccl_with_no_new_connection_on_one_host(tmp_path, async_save):
    settings = {"read_from": "striped", "async_save": async_save, "buffer_bytes": 2**23, **STRIPED}
    settings |= {"tensor_parallel_size": 2, "data_parallel_size": 2}

    class SaveAndLoad(L.Callback):
        def on_train_end(self, trainer, module):
            self.trained = {key: value.cpu() for key, value in weights(module).items()}
            with new_connections() as self.made:
                trainer.save_checkpoint(tmp_path / "a.ckpt")
                trainer.strategy._saver.wait()
                for parameter in module.parameters():
                    parameter.detach().zero_()
                self.report = load_checkpoint(tmp_path / "a.ckpt", module, read_from="striped", buffer_bytes=2**23)
            assert_same({key: value.cpu() for key, value in weights(module).items()}, self.trained)

    def main(_):
        callbacks = {"callbacks": [probe := SaveAndLoad()], "enable_checkpointing": False}
        fit(SelfSharding(HIDDEN - 1), settings, accelerator="cuda", max_steps=1, **callbacks)
        return probe.trained, probe.made, probe.report.bytes_read

    trained, made, counts = zip(*run(4, main, backend="nccl"), strict=True)
    assert_same(dict(torch.load("a.ckpt", map_location="cpu")["state_dict"]), trained[0])
    assert zipfile.ZipFile("a.ckpt").testzip() is None and made == ([],) * 4
    assert_shared(counts, sum(tensor.nbytes for tensor in trained[0].values()))


def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    def main(_):
        def cut(_, layer, mesh):
            for name, parameter in layer.named_parameters(recurse=False):
                setattr(layer, name, nn.Parameter(distribute_tensor(parameter, mesh, [Shard(1)], src_data_rank=None)))

        layers = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
        model = distribute_module(layers, init_device_mesh("cpu", (dist.get_world_size(),)), cut)
        path, budget = tmp_path / "a.pt", {"buffer_bytes": 32 * 2**20}
        saving = peak_growth(lambda: save_checkpoint(path, model, **STRIPED, **budget))
        return saving, peak_growth(lambda: load_checkpoint(path, model, read_from="striped", **budget))

    assert max(map(max, run(2, main))) < 32 + 24
