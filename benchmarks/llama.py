"""A Llama-shaped model, checkpoints of it whose every value can be recomputed, and checks against those values."""

import zlib
from dataclasses import dataclass

import lightning as L
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F


@dataclass(frozen=True)
class Size:
    layers: int
    width: int = 2048
    hidden: int = 5632
    vocab: int = 32000


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width), nn.RMSNorm(size.width)
        self.q, self.k, self.v, self.o = (nn.Linear(size.width, size.width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (f(normed).unflatten(-1, (-1, 32)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(L.LightningModule):
    """Shards itself with torch alone, so that every contender gets the same model."""

    def __init__(self, size: Size, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        with torch.device("meta"):
            self.embed = nn.Embedding(size.vocab, size.width)
            self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
            self.head = nn.Linear(size.width, size.vocab, bias=False)
        self.to(dtype)

    def shard(self, mesh: DeviceMesh) -> "Llama":
        """Leaves the parameters allocated and resident, as they are in a model that was built and initialised."""
        plan = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("o", "down")}
        plan |= {
            "embed": RowwiseParallel(input_layouts=Replicate()),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(self, mesh, plan).to_empty(device=mesh.device_type)
        return self.wipe()

    def wipe(self) -> "Llama":
        for parameter in self.parameters():
            own(parameter).fill_(0.01)
        return self

    def configure_model(self) -> None:
        if self.head.weight.is_meta:
            self.shard(self.device_mesh["tensor_parallel"])

    def training_step(self, batch: Tensor, _: int) -> Tensor:
        x = self.embed(batch)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), batch.flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), foreach=False)  # the stock strategy cannot run foreach


def own(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def values(name: str, shape: torch.Size, device: torch.device | str = "cpu") -> Tensor:
    """Random bits of small positive bf16 numbers: a row pattern XOR a column pattern, so it is quick to make again."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = (torch.randint(2**12, (n,), generator=generator, dtype=torch.int16) for n in (shape[0], shape[-1]))
    rows, columns = rows.to(device), columns.to(device)
    return ((rows[:, None] ^ columns if len(shape) == 2 else rows) | 0x2000).view(torch.bfloat16)


def state_dict(size: Size) -> dict[str, Tensor]:
    return {name: values(name, tensor.shape) for name, tensor in Llama(size).state_dict().items()}


def full_checkpoint(size: Size) -> dict[str, object]:
    """What stock Lightning saves on one device, with AdamW."""
    weights = state_dict(size)
    optimizer = Llama(size).configure_optimizers().state_dict()
    for number, (name, weight) in enumerate(weights.items()):
        moments = {key: values(f"{key} {name}", weight.shape) for key in ("exp_avg", "exp_avg_sq")}
        optimizer["state"][number] = {"step": torch.tensor(10.0), **moments}
    progress = {"pytorch-lightning_version": L.__version__, "epoch": 0, "global_step": 0, "lr_schedulers": []}
    return {**progress, "state_dict": weights, "optimizer_states": [optimizer]}


def check(model: Llama, optimizer: torch.optim.Optimizer | None = None) -> None:
    for name, parameter in model.named_parameters():
        tensors = {name: parameter}
        if optimizer is not None:
            tensors |= {f"{key} {name}": optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")}
        for label, tensor in tensors.items():
            expected = values(label, parameter.shape, parameter.device)
            if isinstance(tensor, DTensor):
                mesh = tensor.device_mesh
                expected = expected.chunk(mesh.size(), tensor.placements[0].dim)[mesh.get_local_rank()]
            assert torch.equal(own(tensor), expected), f"{label} has the wrong values"
