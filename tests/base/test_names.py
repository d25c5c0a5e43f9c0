"""The lists of a model's modules and tensors agree with torch's own."""

import torch
from torch import nn

from lightning_tp_ckpt._base import names


def test_the_walks_agree_with_torch_on_ties_gaps_and_scripted_modules():
    shared = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    model = nn.ModuleDict({"a": shared, "gone": None, "b": nn.Sequential(nn.Linear(2, 2), shared)})
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        model["scripted"] = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    model["b"][0].weight = shared[0].weight
    model.own = nn.Parameter(torch.ones(1))

    def ids(pairs):
        return [(name, id(value)) for name, value in pairs]

    parameters = ids(model.named_parameters(remove_duplicate=False))
    buffers = ids(model.named_buffers(remove_duplicate=False))
    assert ids(names.named_parameters(model).items()) == parameters
    assert ids(names.named_tensors(model).items()) == parameters + buffers
    once = ids([*model.named_parameters(), *model.named_buffers()])
    assert ids(names.first_names(names.named_tensors(model)).items()) == once
    paths = [(prefix[:-1], module) for prefix, module in names.prefixed_modules(model)]
    assert ids(paths) == ids(model.named_modules(remove_duplicate=False))
    assert list(map(id, names.modules_in(model))) == list(map(id, model.modules()))
    assert names.has_module(model, nn.modules.batchnorm._BatchNorm) and not names.has_module(model, nn.Dropout)
