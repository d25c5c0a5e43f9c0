"""The run whose files each release has left in tests/data/<version>, and the script that writes them.

At a release, add its folder with `PYTHONPATH=benchmarks:tests python -m support.jobs.released tests/data/<version>`.
Never write one again, and never change what this run computes: the tests repeat it on one device for the truth.
"""

import os
import sys

import fsspec
import lightning as L
import peft
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import lightning_tp_ckpt as package
from support.models.plain import trainer
from support.ranks import run

SAVED_STEP = 6  # in the middle of the second epoch
WITHOUT_FROZEN = "without_frozen.ckpt"
LOCAL, DURABLE, RECORD = "local", "memory://released", "local_checkpoint.json"
SAMPLES = (torch.arange(16 * 6).view(16, 6) ** 2 // 5) % 13


def filled(model, phase):
    """Gives the trainable weights values that depend on no random generator."""
    with torch.no_grad():
        for number, parameter in enumerate(p for p in model.parameters() if p.requires_grad):
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter).mul(1.7).add(number + phase).sin() / 2)
    return model


def llama(phase=0):
    sizes = {"vocab_size": 13, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    return filled(transformers.LlamaForCausalLM(config), phase)


def with_lora(model, phase=0):
    return filled(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])), phase)


def optimizer_for(model):
    optimizer = torch.optim.AdamW(list(model.parameters())[::-1], lr=0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)


class Module(L.LightningModule):
    def __init__(self, phase=0):
        super().__init__()
        self.model = llama(phase)

    def training_step(self, batch, _):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_for(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        place = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        sampler = DistributedSampler(SAMPLES, **place, shuffle=False)
        return DataLoader(SAMPLES, 4 // place["num_replicas"], sampler=sampler)


class MostlyFrozen(Module):
    def __init__(self, phase=0):
        super().__init__(phase)
        self.model.requires_grad_(False).model.layers[0].mlp.requires_grad_()


def steps(model, optimizer, scheduler, first, last):
    """Trains as the Trainer does, in a plain loop."""
    for step in range(first, last):
        batch = SAMPLES.view(4, 4, 6)[step % 4]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def write(folder):
    """On four ranks, saves the run at `SAVED_STEP` in every format that the installed release has."""

    class Saving(L.Callback):
        def __init__(self, names):
            self.names = names

        def on_train_batch_end(self, run, *_):
            for name in self.names if run.global_step == SAVED_STEP else ():
                run.save_checkpoint(f"{folder}/{name}", weights_only=name == "weights_only.ckpt")

    for names in (["trainer.ckpt", "weights_only.ckpt"], ["sharded.ckpt"]):
        strategy = {"tp_plan": "auto", "tensor_parallel_size": 2, "save_distributed_checkpoint": len(names) == 1}
        trainer(strategy, callbacks=[Saving(names)], enable_checkpointing=False, max_steps=SAVED_STEP + 1).fit(Module())

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data_parallel", "tensor_parallel"))
    model = package.apply_tp_plan(llama(), mesh, "auto")
    optimizer, scheduler = optimizer_for(model)
    steps(model, optimizer, scheduler, 0, SAVED_STEP)
    package.save_checkpoint(f"{folder}/loop.pt", model, optimizer=optimizer, lr_scheduler=scheduler, epoch=1)
    package.save_checkpoint(f"{folder}/weights.safetensors", model)
    package.save_checkpoint(f"{folder}/huggingface/", model)
    if not hasattr(package, "TensorParallelFabricStrategy"):  # 0.1.0, which has no adapters either
        return

    from support import fabrics

    tuned = package.apply_tp_plan(with_lora(llama()), mesh, "auto")
    package.save_checkpoint(f"{folder}/adapter", tuned, format="peft")
    fabric = fabrics.launch(tp_plan="auto", tensor_parallel_size=2)
    optimizer, scheduler = optimizer_for(model := fabric.setup(llama()))
    steps(model, optimizer := fabric.setup_optimizers(optimizer), scheduler, 0, SAVED_STEP)
    fabric.save(
        f"{folder}/fabric.pt", {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": SAVED_STEP}
    )
    if hasattr(package, "LocalCheckpoint"):  # from 0.3.0 on, frozen weights can be left out
        strategy = {"tp_plan": "auto", "tensor_parallel_size": 2, "exclude_frozen_parameters": True}
        callbacks = [Saving([WITHOUT_FROZEN])]
        strategy["initial_weights"] = f"{folder}/weights.safetensors"
        trainer(strategy, callbacks=callbacks, enable_checkpointing=False, max_steps=SAVED_STEP + 1).fit(MostlyFrozen())


def with_local_checkpoints(dirpath, degree, last_step):
    """Returns a Trainer whose durable folder has the same name on any machine, since local checkpoints refer to it."""
    callbacks = [package.LocalCheckpoint(dirpath, every_n_train_steps=SAVED_STEP, copies=1)]
    strategy = {"tp_plan": "auto", "tensor_parallel_size": degree}
    settings = {"default_root_dir": DURABLE, "enable_checkpointing": False, "max_steps": last_step}
    return trainer(strategy, callbacks=callbacks, **settings)


def write_local(folder):
    """On four ranks, leaves one host's folder of a `LocalCheckpoint`, with the run's record put into it."""
    with_local_checkpoints(folder, 2, SAVED_STEP + 1).fit(Module())
    if torch.distributed.get_rank() == 0:
        fsspec.filesystem("memory").get_file(f"{DURABLE}/{RECORD}", f"{folder}/{RECORD}")


if __name__ == "__main__":
    os.makedirs(target := os.path.abspath(sys.argv[1]))
    run(4, lambda _: write(target))
    run(4, lambda _: write_local(f"{target}/{LOCAL}"))
