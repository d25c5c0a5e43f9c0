"""A model in two pipeline stages, and the same model unsplit."""

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn import functional as F

from support.models.plain import PLAN, Net

STAGED = {"pipeline_parallel_size": 2, "tp_plan": PLAN}


def keep_stage(model, stage):
    setattr(model, "embed" if stage else "head", nn.Identity())
    model.blocks[1 - stage] = nn.Identity()
    return model


def grouped(self):
    groups = [{"params": [p for p in self.parameters() if p.ndim == n], "weight_decay": 0.1 * n} for n in (2, 1)]
    return torch.optim.AdamW(groups, lr=0.01)


class Whole(Net):
    configure_optimizers = grouped


class Staged(Whole):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.automatic_optimization = False

    def configure_model(self):
        keep_stage(self, self.device_mesh["pipeline_parallel"].get_local_rank())

    def on_train_start(self):
        mesh = self.device_mesh["pipeline_parallel"]
        stage = PipelineStage(self.stage_module(), mesh.get_local_rank(), 2, self.device, group=mesh.get_group())
        self.schedule = self.make_schedule(stage, lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()))

    def stage_module(self):
        return Forward(self)

    def make_schedule(self, stage, loss):
        return ScheduleGPipe(stage, 2, loss)

    def training_step(self, batch, _):
        self.optimizers().zero_grad()
        if isinstance(self.head, nn.Identity):
            self.schedule.step(batch[:, :-1].contiguous())
        else:
            self.schedule.step(target=batch[:, 1:])
        self.clip_gradients(self.optimizers(), 0.3, "norm")
        self.optimizers().step()


class Forward(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x) + 0
