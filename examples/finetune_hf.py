"""Fine-tunes a published transformers model on the lines of a text file, with the layout in finetune_hf.yaml.

It stops after four steps. The second command resumes on two ranks, by FSDP2 alone. Each ends with a folder that is
ready to publish. Needs the `transformers` extra, and `jsonargparse[signatures]<5`.

    python examples/finetune_hf.py fit --config examples/finetune_hf.yaml
    python examples/finetune_hf.py fit --config examples/finetune_hf.yaml --ckpt_path last --trainer.max_steps 8 \
        --trainer.devices 2 --trainer.strategy.tensor_parallel_size 1

Given a plain path as --ckpt_path, LightningCLI loads the whole file on every rank, to look for hyperparameters.
It does not do that for `last` or for a URL, so name a local file as file:///path/to/it.ckpt.
"""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_tp_ckpt import save_checkpoint


class Tuner(L.LightningModule):
    def __init__(self, name: str, text: str, batch_size: int, export: str, lr: float = 5e-5) -> None:
        super().__init__()
        self.text, self.batch_size, self.export, self.lr = text, batch_size, export, lr
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        with torch.device("meta"):  # no rank ever holds the whole model, and only rank 0 reads its weights
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)

    def train_dataloader(self) -> DataLoader:
        lines = [line for line in Path(self.text).read_text().splitlines() if line.strip()]
        sampler = DistributedSampler(lines, **self.trainer.distributed_sampler_kwargs)
        return DataLoader(lines, self.batch_size // sampler.num_replicas, sampler=sampler, collate_fn=self.encode)

    def encode(self, lines: list[str]) -> dict[str, Tensor]:
        batch = self.tokenizer(lines, padding=True, pad_to_multiple_of=64, return_tensors="pt")
        return {"input_ids": batch.input_ids, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        # `reduce` takes the mean over the replicas, so each token of the whole batch gets the same weight.
        tokens = self.trainer.strategy.reduce((batch["labels"][:, 1:] != -100).sum().float())
        loss = self.model(**batch, num_items_in_batch=tokens).loss
        self.print(f"step {self.global_step}: loss {self.trainer.strategy.reduce(loss.detach().clone()):.5f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def on_train_end(self) -> None:
        """The folder also gets the model's tokenizer, chat template and generation settings."""
        save_checkpoint(self.export, self, format="huggingface", prefix="model")


if __name__ == "__main__":
    LightningCLI(Tuner, save_config_callback=None)
