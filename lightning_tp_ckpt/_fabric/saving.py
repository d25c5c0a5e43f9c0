"""`fabric.save`: the file that Fabric writes on one device, streamed from the shards."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._base.trees import dotted
from lightning_tp_ckpt._checkpoint.frozen.records import leave_out
from lightning_tp_ckpt._checkpoint.optimizer.matching import group_names
from lightning_tp_ckpt._checkpoint.optimizer.shards import describe_shards
from lightning_tp_ckpt._checkpoint.save.copies import SavedCopies
from lightning_tp_ckpt._checkpoint.save.session import SaveSession
from lightning_tp_ckpt._checkpoint.save.sinks import FileSink, Sink
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._fabric import rank_states
from lightning_tp_ckpt._fabric.state import model_of, stateful_objects, with_shards
from lightning_tp_ckpt._storage.files import Location
from lightning_tp_ckpt._training.run import TrainingRun

State = dict[str, Any]


def save(
    location: Location,
    state: State,
    convert: Callable[[State], State],
    training: TrainingRun,
    options: Options,
    node: int,
    sink: Sink | None = None,
    excludes_frozen: bool = False,
) -> None:
    """Every rank calls it. `convert` is Fabric's own code, which takes the state dicts and applies the filter."""
    session = SaveSession(location, options, node=node)
    with session.together() as control:
        tree = convert(state)
        for key, optimizer in state.items():
            if isinstance(optimizer, Optimizer) and isinstance(tree.get(key), Mapping):
                model = model_of(optimizer, training.models_of, state.values())
                names = [name for group in group_names(model, [optimizer])[0] for name in group]
                if shards := describe_shards(model, names, tree[key]):
                    tree[key] = with_shards(tree[key], shards)
        models = {f"{dotted(path)}.": m for path, m in stateful_objects(state).items() if isinstance(m, nn.Module)}
        SavedCopies(control, models | _other_models(control, training, models.values())).judge(control)
        if excludes_frozen:
            tree = leave_out(control, tree, {key: each for key, each in state.items() if isinstance(each, nn.Module)})
        rank_states.add(control, tree, state, training.dims.mesh)
        session.save(tree, sink or FileSink(location))
    session.finish()


def _other_models(control: ControlGroup, training: TrainingRun, named: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Returns the run's models that the state does not name, since it may hold their state dicts.

    Each rank frees a dropped model at a time of its own, so only those count that all ranks still have.
    """
    inside = {module for model in named for module in model.modules()}
    others = {own.number: own.model for own in training.gradients.models() if own.model not in inside}
    on_all = control.share(set(others), lambda rows: set.intersection(*rows))
    return {f"model {number}'s ": others[number] for number in sorted(on_all)}
