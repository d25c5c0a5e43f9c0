"""Trains a LoRA adapter under tensor parallelism, stops, resumes, exports it both ways and generates from each.

Needs the `transformers` and `peft` extras. SmolLM2 has 3 key-value heads, so it shards by 3.
"""

import argparse
import os
from typing import Any

import lightning as L
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_tp_ckpt import TensorParallelStrategy, save_checkpoint

PROMPT = "A tensor-parallel model"
TEXT = f"{PROMPT} holds slices of its weights, and a checkpoint holds whole ones."


class Tuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        self.model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16))

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.print(f"step {self.global_step}: loss {loss:.5f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], lr=1e-3)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keeps the adapter alone. On a resume, `initial_weights` supply the rest."""
        trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key in trained}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="before the stop, and again after it")
    options = parser.parse_args()
    L.seed_everything(0)
    base = options.model if os.path.isdir(options.model) else f"hf://{options.model}"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = torch.utils.data.DataLoader(tokenizer([TEXT] * options.steps, return_tensors="pt").input_ids)

    for epochs, resumed in ((1, None), (2, "lora.ckpt")):
        trainer = L.Trainer(
            accelerator="cuda" if torch.cuda.device_count() >= options.devices else "cpu",
            devices=options.devices,
            strategy=TensorParallelStrategy(tp_plan="auto", initial_weights=base),
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        with trainer.init_module(empty_init=True):  # on the meta device, so no rank ever holds the whole model
            module = Tuner(options.model)
        trainer.fit(module, batches, ckpt_path=resumed)
        trainer.save_checkpoint("lora.ckpt")

    save_checkpoint("adapter", module, format="peft")
    save_checkpoint("merged", module, prefix="model", merge_adapters=True, assets=base)
    if trainer.is_global_zero:
        plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        exports = {"adapter": PeftModel.from_pretrained(plain, "adapter")}
        exports["merged"] = AutoModelForCausalLM.from_pretrained("merged")
        for name, model in exports.items():
            tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=13, do_sample=False)
            print(f"{name}: {tokenizer.decode(tokens[0])}")


if __name__ == "__main__":
    main()
