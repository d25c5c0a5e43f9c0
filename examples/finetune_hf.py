"""Fine-tunes a published transformers model under tensor parallelism. Only rank 0 downloads and reads its weights.

It ends with a folder that is ready to publish, and generates from that.

Needs the `transformers` extra. SmolLM2 has 3 key-value heads, so it shards by 3. Another model:

    python examples/finetune_hf.py --model distilbert/distilgpt2 --devices 2
"""

import argparse
import os

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

from lightning_tp_ckpt import TensorParallelStrategy, save_checkpoint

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--export", default="tuned", help="the folder for the tuned model")
    options = parser.parse_args()

    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= options.devices else "cpu",
        devices=options.devices,
        strategy=TensorParallelStrategy(tp_plan="auto"),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with trainer.init_module(empty_init=True):  # on the meta device, so no rank ever holds the whole model
        module = Tuner(options.model)
    tokens = AutoTokenizer.from_pretrained(options.model)([TEXT] * options.steps, return_tensors="pt").input_ids
    weights = options.model if os.path.isdir(options.model) else f"hf://{options.model}"
    trainer.fit(module, torch.utils.data.DataLoader(tokens), ckpt_path=weights)
    # The folder also gets the model's tokenizer, chat template and generation settings.
    save_checkpoint(options.export, module, format="huggingface", prefix="model", assets=weights)
    if trainer.is_global_zero:
        generate = pipeline("text-generation", options.export, device="cpu")
        print(generate("A tensor-parallel model", max_new_tokens=12, do_sample=False)[0]["generated_text"])


if __name__ == "__main__":
    main()
