"""A Mixtral in its published layout, which has a tensor for each expert where the model has one for them all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from cases import OURS, Settings, Table
from harness import Meter, Sample, in_turns, launch
from llama import own, values
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import apply_tp_plan, load_checkpoint, save_checkpoint

if TYPE_CHECKING:
    from transformers import MixtralConfig

_EXPERTS = 16
_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}

Shapes = dict[str, torch.Size]


def _on_meta(config: "MixtralConfig") -> nn.Module:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _published(name: str, shape: torch.Size) -> list[Shapes]:
    """The file's tensors for one of the model's: for each expert, the parts that follow one another along its rows."""
    owner, _, leaf = name.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
    if leaf not in _PARTS:
        return [{f"{owner}.{leaf}": shape}]
    size = torch.Size((shape[1] // len(_PARTS[leaf]), shape[2]))
    return [{f"{owner}.{expert}.{part}.weight": size for part in _PARTS[leaf]} for expert in range(shape[0])]


def _write(settings: Settings, config: "MixtralConfig") -> tuple[str, Shapes]:
    """A folder with a shard for each layer, and the shapes in it."""
    shards: dict[str, Shapes] = {}
    for name, tensor in _on_meta(config).state_dict().items():
        number = int(name.split(".")[2]) if ".layers." in name else 0
        for parts in _published(name, tensor.shape):
            shards.setdefault(f"model-{number}.safetensors", {}).update(parts)
    for file, shapes in shards.items():
        settings.write(f"mixtral/{file}", lambda s=shapes: {key: values(key, s[key]) for key in s}, save_file)
    config.save_pretrained(folder := f"{settings.folder}/mixtral")
    index = {"metadata": {}, "weight_map": {key: file for file, shapes in shards.items() for key in shapes}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    return folder, {key: shape for shapes in shards.values() for key, shape in shapes.items()}


def _check(model: nn.Module) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    for name, parameter in model.named_parameters():
        groups, found = _published(name, parameter.shape), own(parameter).cpu()
        dim = getattr(parameter.placements[0], "dim", None) if isinstance(parameter, DTensor) else None
        if parameter.ndim < 3:
            found = found[None]
        elif dim == 0:
            groups, dim = groups[rank * len(found) : (rank + 1) * len(found)], None
        elif dim is not None:
            dim = dim % 3 - 1
        for parts, actual in zip(groups, found, strict=True):
            wholes = [values(key, shape) for key, shape in parts.items()]
            expected = torch.cat([whole if dim is None else whole.chunk(world, dim)[rank] for whole in wholes])
            assert torch.equal(actual, expected), f"{name} has the wrong values"


def _check_export(folder: str, shapes: Shapes) -> None:
    left = dict(shapes)
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                assert torch.equal(file.get_tensor(key), values(key, left.pop(key))), f"{key} has the wrong values"
    assert not left


def _ours(config: "MixtralConfig", mesh: DeviceMesh, folder: str, read_from: str, whole: bool = False) -> nn.Module:
    """Cut within each expert, as transformers does it, unless each rank is to hold `whole` ones."""
    model = _on_meta(config)
    if not whole:
        model.tp_plan = model.tp_plan | {"model.layers.*.mlp.experts": "moe_tp_experts"}
    load_checkpoint(folder, apply_tp_plan(model, mesh, "auto"), read_from=read_from)
    return model


def _theirs(folder: str) -> nn.Module:
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    sharding = DistributedConfig(tp_size=dist.get_world_size())
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, distributed_config=sharding)


def _loaded(load: Callable[[], nn.Module]) -> Sample:
    """From no model to a filled one, since `from_pretrained` cannot fill a model that exists."""
    (meter := Meter()).start()
    model = load()
    shares: list[Tensor] = [own(parameter) for parameter in model.parameters()]
    sample = meter.stop(lambda: sum(share.nbytes for share in shares if share.is_cpu))
    _check(model)
    return sample


def experts(settings: Settings) -> Iterator[Table]:
    from transformers import MixtralConfig

    layers, width, hidden, vocab = (2, 128, 64, 256) if settings.tiny else (6, 2048, 3584, 2048)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden, "vocab_size": vocab}
    config = MixtralConfig(**sizes, num_local_experts=_EXPERTS)
    folder, shapes = _write(settings, config)
    size, degree, target = sum(2 * s.numel() for s in shapes.values()), settings.degrees[0], f"{settings.folder}/export"

    def load() -> dict[str, Sample]:
        os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(degree))  # transformers looks for torchrun's
        ours = partial(_ours, config, init_device_mesh(settings.device, (degree,)), folder)
        contenders = {
            OURS: partial(ours, "rank0"),
            'read_from="all"': partial(ours, "all"),
            'read_from="all", whole experts': partial(ours, "all", whole=True),
            "transformers' from_pretrained": partial(_theirs, folder),
        }
        return in_turns({name: partial(_loaded, each) for name, each in contenders.items()}, settings.repeats)

    def export() -> dict[str, Sample]:
        model = _ours(config, init_device_mesh(settings.device, (degree,)), folder, "all")

        def exported() -> Sample:
            sample = Meter().measure(partial(save_checkpoint, target, model, format="huggingface"))
            if dist.get_rank() == 0:
                _check_export(target, shapes)
                shutil.rmtree(target)
            return sample

        return in_turns({OURS: exported}, settings.repeats)

    yield f"Mixture of experts, load, TP={degree}", size, launch(degree, load, settings.device)
    yield f"Mixture of experts, export, TP={degree}", size, launch(degree, export, settings.device)
