"""Keeps a second, unsharded copy of a model up to date while it trains, as reinforcement learning does for rollouts.

The copy on rank 0 stands for an inference engine, which would take the same names and tensors.
Needs the `transformers` extra. SmolLM2 has 3 key-value heads, so it shards by 3.
"""

import argparse

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_tp_ckpt import TensorParallelStrategy, iter_weights

TEXT = "A tensor-parallel model holds slices of its weights, and a checkpoint holds whole ones."


class Tuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.print(f"step {self.global_step}: loss {loss:.5f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


class UpdateEngine(L.Callback):
    def __init__(self, name: str) -> None:
        self.name = name

    def on_train_start(self, trainer: L.Trainer, module: Tuner) -> None:
        self.weights = iter_weights(module, prefix="model")
        if trainer.is_global_zero:
            config = AutoConfig.from_pretrained(self.name)
            self.engine = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(module.device).eval()

    @torch.no_grad()
    def on_train_batch_start(self, trainer: L.Trainer, module: Tuner, tokens: torch.Tensor, batch_idx: int) -> None:
        for name, tensor in self.weights:  # on every rank, also those that drop the tensors
            if trainer.is_global_zero:
                self.engine.get_parameter(name).copy_(tensor)
        if trainer.is_global_zero:
            module.print(f"engine {trainer.global_step}: loss {self.engine(tokens, labels=tokens).loss:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub")
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= options.devices else "cpu",
        devices=options.devices,
        strategy=TensorParallelStrategy(tp_plan="auto", initial_weights=f"hf://{options.model}"),
        callbacks=[UpdateEngine(options.model)],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with trainer.init_module(empty_init=True):
        module = Tuner(options.model)
    tokens = AutoTokenizer.from_pretrained(options.model)([TEXT] * options.steps, return_tensors="pt").input_ids
    trainer.fit(module, torch.utils.data.DataLoader(tokens))


if __name__ == "__main__":
    main()
