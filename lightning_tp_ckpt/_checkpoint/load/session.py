"""A load from start to end. `load_checkpoint`, the Trainer and Fabric all take these steps, in this order:

open                    a source is indexed, and its tensors are deferred
publish                 optionally, every rank gets the checkpoint, or a part of it, for its hooks
record_weights          the model's own load code runs on stand-ins; initial weights supply what the source lacks
record_optimizers       their saved state is matched with their parameters
transfer                only now does anything change; post-hooks and the optimizers' load code run after it
finish                  deferred tensors that someone has kept become ordinary ones, and one line reports the load
"""

import contextlib
import gc
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from lightning_tp_ckpt._base.errors import CheckpointError
from lightning_tp_ckpt._base.logs import at_rate, in_units, log
from lightning_tp_ckpt._base.memory import without_collection
from lightning_tp_ckpt._base.names import named_tensors
from lightning_tp_ckpt._base.options import Options
from lightning_tp_ckpt._checkpoint import metadata
from lightning_tp_ckpt._checkpoint.arguments import WeightFiles
from lightning_tp_ckpt._checkpoint.frozen import records
from lightning_tp_ckpt._checkpoint.keys import naming
from lightning_tp_ckpt._checkpoint.keys.state_dicts import Weights
from lightning_tp_ckpt._checkpoint.load import file_weights, user_loads
from lightning_tp_ckpt._checkpoint.load.filling import PARTLY_LOADED, Filler, ReadItem
from lightning_tp_ckpt._checkpoint.load.load_source import FileSource, LoadSource, ServedSource
from lightning_tp_ckpt._checkpoint.load.mismatches import Findings
from lightning_tp_ckpt._checkpoint.load.model_changes import allocate_kept
from lightning_tp_ckpt._checkpoint.load.optimizers import OptimizerLoad, bulk_state
from lightning_tp_ckpt._checkpoint.load.publishing import Publisher
from lightning_tp_ckpt._checkpoint.load.weights import WeightLoad, bulk_weights
from lightning_tp_ckpt._checkpoint.load.whole_tensors import ShardedCopies
from lightning_tp_ckpt._checkpoint.upgrade import upgrade
from lightning_tp_ckpt._comm.control.group import ControlGroup
from lightning_tp_ckpt._deferred.interception import intercepting
from lightning_tp_ckpt._deferred.tensor import DeferredTensor
from lightning_tp_ckpt._formats.contents import Opened, weights_in
from lightning_tp_ckpt._formats.per_rank.shards import RankFiles
from lightning_tp_ckpt._formats.reader import Reader


@dataclass(frozen=True)
class LoadReport:
    """The keys cover all ranks; `bytes_read` and `bytes_sent` are this rank's."""

    epoch: int | None
    missing_keys: list[str]
    unexpected_keys: list[str]
    bytes_read: int
    bytes_sent: int
    seconds: float


class LoadSession:
    """Every rank of `group`, by default the world, calls the same methods in the same order inside `together`.

    "Rank 0" is the group's first rank. `name` is what errors call the checkpoint until one is open.
    """

    def __init__(
        self,
        name: str,
        options: Options,
        weights_only: bool | None,
        *,
        node: Hashable = None,
        group: ProcessGroup | None = None,
    ) -> None:
        self.control = ControlGroup("load", name, options.io_timeout, group=group)
        self.control.outcome = "nothing was loaded"
        self._options, self._weights_only, self._node = options, weights_only, node
        self._started = time.perf_counter()
        self._closing = contextlib.ExitStack()
        self._is_assembled = self._gathered = self.is_closed = False
        self._opened: Opened | None = None
        self._findings = Findings()
        self._file_names: dict[str, str] = {}
        self._left_out: dict[str, records.LeftOut] = {}
        self._weights: list[WeightLoad] = []
        self._optimizers: list[OptimizerLoad] = []
        self.saved_weights: dict[str, object] = {}
        """The open source's state dict, on the ranks that have it, until a model's load is recorded."""
        self.filled: list[Tensor] = []
        """The tensors of the last model that got their values from a transfer."""

    @contextlib.contextmanager
    def together(self) -> Iterator[Self]:
        """If the body raises on any rank, all raise the same error, undo what was only recorded, and close."""
        try:
            with without_collection(), self.control.together():
                if not self._is_assembled:
                    self._assemble()
                yield self
        except BaseException:
            for load in reversed(self._weights):
                load.undo()
            self.close()
            raise

    def _assemble(self) -> None:
        control, closing = self.control, self._closing
        options = self._options = control.assemble(self._options, node=self._node)
        self._reader = Reader(options.verify, control.run_io, weights_only=self._weights_only)
        closing.callback(self._reader.close)
        closing.enter_context(intercepting())
        self._publisher = Publisher(control, self._reader)
        closing.callback(self._publisher.close)
        self._filler = Filler(control, options, self._reader, self._publisher)
        closing.callback(self._filler.close)
        self._is_assembled = True

    @contextlib.contextmanager
    def user_code(self, model: nn.Module) -> Iterator[None]:
        """Surrounds hooks, which may read and write the model's sharded tensors as whole ones. Every rank enters it.

        The deferred tensors that they have put into the model, such as `zeros_like` a saved one, then get their values.
        """
        with self._publisher.gathers.agreeing(), ShardedCopies():
            yield
            for tensor in named_tensors(model).values():
                if type(tensor) is DeferredTensor:
                    tensor.become(tensor.real_view())

    def open(self, source: LoadSource) -> None:
        """Indexes the checkpoint, which rank 0 then has as `tree`."""
        self._opened = self._index(source)
        upgrade(tree := self.tree)
        self._left_out = records.sections_of(tree)
        self.saved_weights = {} if isinstance(tree, RankFiles) else dict(weights_in(tree) or {})
        # torch's state dicts are ordered dicts, and the one that ModelParallelStrategy gathers is a plain one.
        # The round also comes before any hook of the model's, which may make a collective call.
        self._gathered = self.control.from_root(
            lambda: isinstance(tree, Mapping) and type(tree.get("state_dict")) is dict
        )

    def _index(self, source: LoadSource) -> Opened | None:
        self.control.name = self.control.from_root(lambda: source.name)
        if isinstance(source, ServedSource):
            self._filler.served = source
            self._closing.callback(source.close)
        opened, readers = source.open(self.control, self._reader, self._options.read_from)
        self._filler.file_readers += readers
        return opened if self.control.rank == 0 else None

    @property
    def tree(self) -> Any:
        """What the open source holds on rank 0, and `None` elsewhere. `finish` reads whatever of it is still held."""
        return self._opened and self._opened.tree

    def publish(self, tree: object) -> Any:
        """Returns a copy of rank 0's `tree` on every rank. Weights, optimizer state and large tensors are deferred."""
        return self._publisher.publish(tree, _bulk)

    def publish_checkpoint(self) -> dict[str, Any]:
        """Moves the open Lightning checkpoint to every rank, for hooks to edit before `record_weights`."""
        checkpoint = self.publish(self.tree)
        if self._opened is not None:
            self._opened.tree = None
        self.saved_weights = dict(checkpoint["state_dict"])
        return checkpoint

    def record_weights(
        self,
        model: nn.Module,
        files: WeightFiles,
        *,
        strict: bool,
        training: bool = False,
        device: torch.device | None = None,
        state: Mapping[str, object] | None = None,
        section: str = "state_dict",
    ) -> None:
        """Records the load of the open source's weights, or of `files.initial` alone if none is open.

        Args:
            training: Whether the model is going to be trained, which rules out ties across pipeline stages.
            device: Where the model is to end up. By default it stays.
            state: A state dict to take in place of the source's, as hooks left it. Rank 0's counts, but for entries
                that are made of the model's own tensors.
            section: The key under which the source has that state dict.
        """
        control, load = self.control, WeightLoad(self.control, self._publisher, model, device, files.excludes_frozen)
        self._weights.append(load)
        if state is None:
            top = self._weights_of(self._opened, files, load.namer)
            state = top.state if top else {}
        else:
            saved = self.saved_weights.values()
            rest = load.keep_own(state, {id(v) for v in saved if type(v) is DeferredTensor and not v.deferred.edited})
            migrates = self._opened is None or self._opened.migrates
            left_out = self._left_out.get(section, {})
            top = Weights(control.name, rest, None, migrates, left_out=left_out) if control.rank == 0 else None
        layers, lacking = [top] if top else [], None
        if files.initial:
            lacking = control.from_root(lambda: load.lacking(top) if top else None)
            if lacking is None or lacking:
                layers[:0] = self._open_initial(load, files, lacking)
        names = load.record(layers, lacking, strict, training)
        names = control.from_root(lambda: naming.followed(self.saved_weights, state, names))
        self._file_names, self.saved_weights = names or self._file_names, {}

    def _weights_of(self, opened: Opened | None, files: WeightFiles, namer: naming.Namer) -> Weights | None:
        scope = self._reader.scope
        weights = file_weights.preprocessed(self.control, opened, namer, files.prefix, files.preprocess_fn, scope)
        return replace(weights, left_out=records.left_out_of(opened.tree)) if weights and opened else None

    def _open_initial(self, load: WeightLoad, files: WeightFiles, lacking: set[str] | None) -> list[Weights]:
        """Returns the initial weights on rank 0. They are to supply the names `lacking`, or all if that is `None`."""
        control, found = self.control, []
        names = [] if lacking is None else [control.name]
        for location, submodule in files.initial_for(lacking):
            namer = load.initial_namer(submodule)
            if (weights := self._weights_of(self._index(FileSource(location)), files, namer)) is not None:
                found.append(replace(weights, submodule=submodule))
            control.agree()
            names.append(control.name)
        control.name = " and ".join(names)
        supplied = (name for weights in found for name in load.named(weights).only(lacking).state)
        user_loads.refuse_to_replace(load.model, control, supplied)
        return found

    def record_optimizers(
        self, checkpoint: object, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> list[list[int]]:
        """Matches the saved optimizer state to these optimizers. Only rank 0's `checkpoint` is read.

        Returns:
            For each optimizer, which saved group each of its groups is. A scheduler's state must be `reordered` so.
        """
        if isinstance(checkpoint, RankFiles):
            raise CheckpointError("only weights can be taken from per-rank files\nLoad them without an optimizer.")
        names, gathered = self._file_names, self._gathered
        load = OptimizerLoad(self.control, self._publisher, checkpoint, model, optimizers, names, gathered)
        self._optimizers.append(load)
        return load.group_orders

    def transfer(self, more: Sequence[ReadItem] = ()) -> None:
        """Carries out all that was recorded, for any number of models and optimizers, and fills `more` too."""
        self.control.agree()
        weights = self._weights
        steps: list[WeightLoad | OptimizerLoad] = [*weights, *self._optimizers]
        self._weights, self._optimizers = [], []
        self.control.outcome = PARTLY_LOADED
        items = [item for step in steps for item in step.commit()]
        if len(weights) > 1:  # of a tensor that two models share, the later one's values count
            items = list({id(item.target): item for item in items}.values())
        self._filler.fill([*items, *more])
        for step in steps:
            step.finish()
        if weights:
            self._findings, self.filled = weights[-1].findings, weights[-1].filled

    def finish(self, epoch: int | None = None) -> LoadReport:
        """Ends a load that went well, and closes. Deferred tensors that anything still refers to are read first."""
        control, scopes = self.control, (self._publisher.scope, self._reader.scope)
        self._opened, self.saved_weights = None, {}
        if any(tensor.deferred.values is None for scope in scopes for tensor in scope.living()):
            gc.collect()
        items = allocate_kept(self._publisher.scope)
        if control.share(bool(items), any):
            self._filler.fill(items)
        for scope in scopes:
            scope.end()
        control.agree()
        self.close()
        read, sent = self._reader.bytes_read, self._filler.bytes_sent + self._publisher.server.bytes_sent
        seconds = time.perf_counter() - self._started
        if control.rank == 0:
            ranks = f"{control.size} rank{'s' * (control.size > 1)}"
            log.info(
                f"Loaded {control.name} on {ranks}: rank 0 read {at_rate(read, seconds)} and sent {in_units(sent)}"
            )
        return LoadReport(epoch, self._findings.missing, self._findings.unexpected, read, sent, seconds)

    def close(self) -> None:
        """Closes the files and frees the buffers. It may be called again."""
        self._opened, self.saved_weights, self._weights, self._optimizers = None, {}, [], []
        self.is_closed = True
        self._closing.close()


def _bulk(tree: object) -> set[int]:
    if not isinstance(tree, Mapping):
        return set()
    sections = [tree[key] for key in metadata.WEIGHT_SECTIONS if isinstance(tree.get(key), Mapping)]
    return bulk_state(metadata.optimizer_states(tree)).union(*map(bulk_weights, sections))
