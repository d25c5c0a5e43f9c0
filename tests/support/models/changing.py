"""A block that shows whether it was cut, and the options under which changes to it are tried."""

import pytest
import torch
from torch import nn

from support.models.plain import WIDTH

RECOMPUTE = {"activation_checkpointing": True, "sequence_parallel": True}
COMPILE = {"compile": {"backend": "aot_eager"}}
OPTIONS = [
    pytest.param({}, id="plain"),
    pytest.param(RECOMPUTE, id="recomputed"),
    pytest.param(RECOMPUTE | COMPILE, id="compiled", marks=pytest.mark.traced),
]
SLOW_IF_COMPILED = [
    *OPTIONS[:2],
    pytest.param(RECOMPUTE | COMPILE, id="compiled", marks=[pytest.mark.traced, pytest.mark.slow]),
]


def ramp(tensor):
    """It is right only on all features."""
    return tensor.softmax(-1) * torch.arange(tensor.shape[-1])


class Mlp(nn.Module):
    width = 0  # of what this rank's activation last got. A hook cannot tell, since it is shown all

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = self.up(x)
        self.width = hidden.shape[-1]
        return x + self.down(self.act(hidden))
