"""Reaches the copies of the model in which Lightning's averaging callbacks keep their average."""

import lightning.pytorch as pl
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn


def averagers(trainer: pl.Trainer) -> list[WeightAveraging]:
    """Returns the `WeightAveraging` callbacks that are at work, which is only in `fit`."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [c for c in callbacks if isinstance(c, WeightAveraging)] if trainer.state.fn == "fit" else []


def averaged_module(callback: WeightAveraging | StochasticWeightAveraging) -> nn.Module:
    """Returns the copy of the LightningModule, which the callback's `setup` has made."""
    average = callback._average_model
    assert average is not None
    return average.get_submodule("module") if isinstance(callback, WeightAveraging) else average
