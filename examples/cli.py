"""Launches through LightningCLI, with the degree and the plan in cli.yaml.

    python examples/cli.py fit --config examples/cli.yaml
    python examples/cli.py fit --config examples/cli.yaml --trainer.max_epochs 4 --ckpt_path last

Given a plain path as --ckpt_path, LightningCLI loads the whole file on every rank, to look for hyperparameters.
It does not do that for `last` or for a URL, so name a local file as file:///path/to/it.ckpt.
"""

from lightning.pytorch.cli import LightningCLI
from transformer import Transformer

if __name__ == "__main__":
    LightningCLI(Transformer, save_config_callback=None)
