"""Small models, and ways to train and compare them that do not depend on the package under test."""

import warnings

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

from lightning_tp_ckpt import TensorParallelStrategy
from lightning_tp_ckpt._comm.control.gloo_gathers import avoid_coalesced_gathers

VOCAB, WIDTH, BATCH = 13, 8, 4
PLAN = {"embed": "embedding_rowwise", "blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
PLAN |= {"head": "colwise_gather_output"}


class Block(nn.Module):
    def __init__(self, hidden=WIDTH, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(self.drop(torch.tanh(self.up(self.norm(x))))))


class Net(L.LightningModule):
    """Square weights, listed to the optimizer in reverse: swapped moments would go unnoticed by any shape check."""

    def __init__(self, hidden=WIDTH, dropout=0.0, tied=False, seed=0, vocab=VOCAB):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.embed = nn.Embedding(vocab, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden, dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, vocab, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.losses = []

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def training_step(self, batch, _):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def test_step(self, batch, _):
        self.log("loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, _):
        return self(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(list(self.parameters())[::-1], lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7), "interval": "step"}]

    def train_dataloader(self):
        return batches(self.trainer)

    test_dataloader = predict_dataloader = train_dataloader


class Validating(Net):
    def validation_step(self, batch, _):
        self.log("val", self.loss(batch), sync_dist=True)

    def val_dataloader(self):
        return batches(self.trainer)


def shard(model, mesh):
    """With torch alone, as code written for ModelParallelStrategy does."""
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    if model.head.weight is not model.embed.weight:
        plan["head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh, plan)


class SelfSharding(Net):
    fsdp = False

    def configure_model(self):
        if self.device_mesh is not None:
            shard(self, self.device_mesh["tensor_parallel"])
            for block in self.blocks if self.fsdp else ():
                fully_shard(block, mesh=self.device_mesh["data_parallel"])


class Fsdp(SelfSharding):
    fsdp = True


def sharded_net(**kwargs):
    return shard(Net(**{"seed": 1} | kwargs), world_mesh())


def world_mesh():
    avoid_coalesced_gathers()  # a test that shards with torch alone would meet gloo's race
    return init_device_mesh("cpu", (dist.get_world_size(),))


def tokens(count=4):
    return torch.randint(VOCAB, (count, BATCH, 6), generator=torch.Generator().manual_seed(7))


def batches(trainer, count=4):
    """The same global batches on any layout: each replica takes its rows of each."""
    place = trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    rows = tokens(count).chunk(place["num_replicas"], dim=1)[place["rank"]]
    return torch.utils.data.DataLoader(rows, batch_size=None)


def trainer(strategy=None, hosts=1, **kwargs):
    """Outside a process group, stock Lightning on one device. Inside, `strategy` holds our strategy's arguments."""
    warnings.simplefilter("ignore")
    settings = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    settings |= {"use_distributed_sampler": False, "enable_checkpointing": "callbacks" in kwargs, "devices": 1}
    if dist.is_initialized():
        chosen = TensorParallelStrategy(**strategy or {}) if isinstance(strategy, dict | None) else strategy
        settings |= {"devices": dist.get_world_size() // hosts, "num_nodes": hosts, "strategy": chosen}
    return L.Trainer(**settings | kwargs)


def fit(model, strategy=None, ckpt_path=None, save=None, weights_only=None, **kwargs):
    run = trainer(strategy, **kwargs)
    run.fit(model, ckpt_path=ckpt_path, weights_only=weights_only)
    if save:
        run.save_checkpoint(save)
    return run


def weights(model):
    """Whole tensors, gathered by torch."""
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in state.items() if torch.is_tensor(v)}


def saved(path):
    return torch.load(path, weights_only=True)


def assert_same(actual, expected, atol=0.0):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def step(model, optimizer, count=1):
    for batch in tokens(count):
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
