"""What `self.log` has collected, which `ReduceLROnPlateau`, `EarlyStopping` and `ModelCheckpoint` go by."""

import contextlib
from collections.abc import Callable, Iterator

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from torch import Tensor

from lightning_tp_ckpt._lightning.data_source import Saved

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class LoggedValues:
    """The latest values, and the training epoch's running sums. A resumed epoch gets the earlier sums at its end."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._earlier: dict[str, Saved] = {}

    def state(self) -> Saved:
        """Holds the live tensors, which Lightning replaces and never edits: taking it does not wait for the device."""
        sums = dict(self._earlier)
        for key, metric in self._results.items():
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset:
                sums[key] = self._with_earlier(key, metric)
        latest = self._trainer._logger_connector._callback_metrics  # the public property reduces over the ranks
        return {"latest": {name: v for name, v in latest.items() if type(v) is Tensor}, "sums": sums}

    def restore(self, saved: Saved, mid_epoch: bool) -> None:
        device = self._trainer.strategy.root_device
        self._trainer._logger_connector._callback_metrics.update({k: v.to(device) for k, v in saved["latest"].items()})
        if mid_epoch:
            self._earlier = {
                key: entry | {"value": entry["value"].to(device), "count": entry["count"].to(device)}
                for key, entry in saved["sums"].items()
            }

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Surrounds the end of a training epoch."""
        unlogged = [key for key in self._earlier if key not in self._results]
        for key, entry in self._earlier.items():
            if key in unlogged:
                reduce = self._trainer.strategy.reduce
                self._results.log(value=entry["value"], batch_size=1, sync_dist_fn=reduce, **entry["arguments"])
            else:
                entry = self._with_earlier(key, self._results[key])
            metric = self._results[key]
            metric.value, metric._computed = entry["value"], None
            if metric.meta.is_mean_reduction:
                metric.cumulated_batch_size = entry["count"]
        self._earlier = {}
        yield
        for key in unlogged:  # the next `self.log` of that name must be free to use other arguments
            self._results.pop(key, None)

    def _with_earlier(self, key: str, metric: _ResultMetric) -> Saved:
        meta = metric.meta
        reduction = next(name for name in _COMBINE if getattr(meta, f"is_{name}_reduction"))
        value, count = metric.value, getattr(metric, "cumulated_batch_size", metric.value)
        if (earlier := self._earlier.get(key)) is not None:
            value, count = _COMBINE[reduction](earlier["value"], value), earlier["count"] + count
        arguments = {name: getattr(meta, name) for name in ("fx", "name", "prog_bar", "logger", "on_step")}
        arguments |= {"reduce_fx": reduction, "sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
        return {"value": value, "count": count, "arguments": arguments}
