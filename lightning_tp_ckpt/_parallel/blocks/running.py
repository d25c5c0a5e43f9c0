"""`activation_checkpointing` and `compile`: replaces the `forward` of each repeated block, and adds no wrapper.

So keys and names stay, and the block's own hooks, FSDP2's among them, run once and are not compiled.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_tp_ckpt._base.containers import tensors_of
from lightning_tp_ckpt._base.logs import log
from lightning_tp_ckpt._base.names import modules_in
from lightning_tp_ckpt._base.state import Variable
from lightning_tp_ckpt._base.variables import variables_of
from lightning_tp_ckpt._parallel.blocks.moments import Moment
from lightning_tp_ckpt._parallel.blocks.repeated import repeated_blocks
from lightning_tp_ckpt._parallel.passes import Compared, Facts, Turn, is_in_forward_pass
from lightning_tp_ckpt._parallel.plans.calls import is_cache
from lightning_tp_ckpt._parallel.plans.changes.contents import Inventory, library_records_heads
from lightning_tp_ckpt._parallel.plans.kinds import watchers_in
from lightning_tp_ckpt._parallel.plans.watch import Watcher, if_whole
from lightning_tp_ckpt._parallel.recipe import Recipe
from lightning_tp_ckpt._parallel.styles.local_style import Arguments, Keywords
from lightning_tp_ckpt._sharding import draws
from lightning_tp_ckpt._sharding.dtensors import is_below_compiler
from lightning_tp_ckpt._sharding.unsharded import own_class

_RUNNER = "_tp_ckpt_runner"
_GRAPHS = 64  # for one `forward`: kinds of block, with and without gradients, and shapes. torch stops at 8
_CACHE = "they are given a cache of keys and values. Call the model with use_cache=False"
_DROPOUT = "they apply dropout to shards, which compiled code would all give one mask. Set those rates to 0"


def run_blocks_by(recipe: Recipe, model: nn.Module) -> None:
    """Makes the blocks recompute or compile as the recipe says, in the place of what an earlier one said."""
    if not (blocks := repeated_blocks(model)) and dist.get_rank() == 0:
        options = " and ".join(
            name for name in ("activation_checkpointing", "compile") if getattr(recipe, name) is not False
        )
        log.warning(f"{options} found no repeated blocks in this model. Put its blocks into an nn.ModuleList.")
    arguments = None if recipe.compile is False else {} if recipe.compile is True else dict(recipe.compile)
    if arguments is not None:
        try:
            torch.compile(lambda: None, **arguments)
        except Exception as error:
            raise ValueError(f"torch.compile does not take the arguments {arguments}: {error}") from error
    said: set[type] = set()
    for path, block in blocks.items():
        block = getattr(block, "_checkpoint_wrapped_module", block)  # torch fails to compile that wrapper around shards
        earlier = vars(block).get(_RUNNER)
        own_forward = vars(block).get("forward") if earlier is None else earlier.own_forward
        runner = _Runner(path, own_forward, recipe.activation_checkpointing, arguments, said)
        forward = functools.partial(runner, block)
        vars(forward)["__wrapped__"] = block.forward  # for those who read its signature
        vars(block).update({"forward": forward, _RUNNER: runner})


def is_recomputed_or_compiled(module: nn.Module) -> bool:
    return _RUNNER in vars(module)


class _Runner:
    """Runs one block.

    Args:
        own_forward: What its instance had in the place of its class's `forward`, such as a style.
        arguments: For `torch.compile`, or `None`.
        said: The kinds of block of which a line has said that they are not compiled.
    """

    def __init__(
        self, path: str, own_forward: Any, recomputes: bool, arguments: Keywords | None, said: set[type]
    ) -> None:
        self.own_forward = own_forward
        self._path, self._recomputes, self._arguments, self._said = path, recomputes, arguments, said
        self._compiled: tuple[object, Callable[..., Any]] | None = None  # a `forward`, and what runs it
        self._draws_on_shards: dict[tuple[bool, ...], bool] = {}  # by which of the block's rates are zero
        self._traced: _Traced | None = None
        self._turn = Turn()
        self._variables: tuple[set[type], list[Variable]] | None = None  # the block's classes, and what they name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None, "_variables": None}

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recomputes = self._recomputes and torch.is_grad_enabled()
        if torch.compiler.is_compiling():  # the user compiles the whole model
            if recomputes:
                forward = functools.partial(self._eagerly, block, **kwargs)
                return checkpoint(forward, *args, use_reentrant=False, context_fn=_KEEPING_DRAWS)
            return self._eagerly(block, *args, **kwargs)
        watchers = self._enter(block, args, kwargs)
        forward = functools.partial(self._compiledly if self._compiles(block, args, kwargs) else self._eagerly, block)
        if not recomputes:
            return forward(*args, **kwargs)
        return _recomputed(*self._moment(block, args, kwargs), watchers, forward, (args, kwargs))

    def _moment(self, block: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Moment, list[Tensor]]:
        """Returns what a second run needs: the present state, and the tensors among the arguments."""
        classes = set(map(type, modules_in(block)))
        if self._variables is None or self._variables[0] != classes:
            self._variables = classes, list(variables_of(block, self.own_forward).values())
        inputs = list({id(tensor): tensor for tensor in tensors_of((args, kwargs))}.values())
        return Moment(block, self._variables[1], (args, kwargs), inputs), inputs

    def _enter(self, block: nn.Module, args: Arguments, kwargs: Keywords) -> list[Watcher]:
        """Has the ranks agree on how the block runs. Compiled code cannot, and a second run must find it settled."""
        watchers = watchers_in(block)
        if watchers and is_in_forward_pass(args) and not is_below_compiler():
            kind, given = watchers[0].kind, if_whole((args, kwargs), watchers)
            if self._arguments is not None:
                self._traced = self._traced or _Traced(self._path, block)
            compared = [each for each in (self._traced, *(w.contents for w in watchers)) if each is not None]
            self._turn.enter(kind.group[0], given, compared, training=block.training)
            for watcher in (watcher for watcher in watchers if watcher.block.module is not block):
                watcher.follow_changes()
            if self._traced is not None:
                self._traced.refresh(kind.group[0], kind.mesh)
        return watchers

    def _eagerly(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.own_forward is None:
            return type(block).forward(block, *args, **kwargs)
        return self.own_forward(*args, **kwargs)

    def _compiledly(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.own_forward or own_class(block).forward
        if self._compiled is None or self._compiled[0] is not forward:
            self._compiled = forward, torch.compile(forward, **self._arguments or {})
        config, compiled = torch._dynamo.config, self._compiled[1]
        # By default a graph made without hooks would serve a block that has some, and skip them.
        with config.patch(recompile_limit=max(config.recompile_limit, _GRAPHS), skip_nnmodule_hook_guards=False):
            return compiled(*args, **kwargs) if self.own_forward else compiled(block, *args, **kwargs)

    def _compiles(self, block: nn.Module, args: Arguments, kwargs: Keywords) -> bool:
        """A call with a cache is not compiled, since each layer and each new length would take a graph of its own."""
        if self._arguments is None or torch._dynamo.eval_frame._stance.stance == "force_eager":  # as in a plan's check
            return False
        if nn.modules.module._has_any_global_hook():  # compiled code would skip it
            return False
        if library_records_heads() or (self._traced is not None and not self._traced.are_equal):
            return False
        has_cache = any(map(is_cache, (*args, *kwargs.values())))
        if not block.training:
            return not has_cache
        rates = _rates_in(modules_in(block))
        if rates not in self._draws_on_shards and not has_cache:
            self._draws_on_shards[rates] = self._try_for_draws(block, args, kwargs)
        obstacle = _CACHE if has_cache else _DROPOUT if self._draws_on_shards[rates] else None
        if obstacle and torch.is_grad_enabled() and type(block) not in self._said and dist.get_rank() == 0:
            self._said.add(type(block))
            log.warning(f"{self._path} and its like are not compiled for training: {obstacle} to compile them.")
        return obstacle is None

    def _try_for_draws(self, block: nn.Module, args: Arguments, kwargs: Keywords) -> bool:
        """Runs the block once and leaves no trace, so that a resumed run takes the same steps as an unbroken one."""
        if not any(isinstance(p, DTensor) and p.device_mesh.size() > 1 for p in block.parameters()):
            return False
        streams, devices = draws.own_streams, {p.device for p in block.parameters() if p.is_cuda}
        forgetting = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        moment, inputs = self._moment(block, args, kwargs)
        with torch.random.fork_rng(devices), forgetting, moment.revisited([t.clone() for t in inputs]) as arguments:
            self._eagerly(block, *arguments[0], **arguments[1])
        return draws.own_streams > streams


class _Traced(Compared):
    """What decides how a block is compiled. Ranks with different graphs would make their calls in different orders."""

    def __init__(self, path: str, block: nn.Module) -> None:
        super().__init__(path)
        self._inventory = Inventory(block, with_own_hooks=False)

    def facts(self) -> Facts:
        facts = self._inventory.facts()
        state = bool(nn.modules.module._has_any_global_hook()), _rates_in(self._inventory.modules.values())
        return facts | {None: repr(state)}


def _rates_in(modules: Iterable[nn.Module]) -> tuple[bool, ...]:
    """Tells for each float attribute whether it may be a rate of dropout that is in force."""
    return tuple(m.training and v > 0 for m in modules for v in vars(m).values() if type(v) is float)


def _keep_draws(_: object, operator: Any, /, *args: object, **kwargs: object) -> CheckpointPolicy:
    """torch's compiler fails on a graph of DTensors in which it would repeat a random operator, such as attention."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return CheckpointPolicy.MUST_SAVE if is_random else CheckpointPolicy.PREFER_RECOMPUTE


_KEEPING_DRAWS = functools.partial(create_selective_checkpoint_contexts, _keep_draws)


def _recomputed(
    moment: Moment, inputs: list[Tensor], watchers: list[Watcher], forward: Callable[..., Any], arguments: Any
) -> Any:
    """Runs `forward`, and again in the backward pass, where it finds modules and caches as they were the first time."""
    first, states, context = [arguments], [watcher.state() for watcher in watchers], contextvars.copy_context()

    def run(*given: Tensor) -> Any:
        if first:
            own_args, own_kwargs = first.pop()
            result = forward(*own_args, **own_kwargs)
            moment.note_end()
            # The arguments of a first call may have moved a block to another kind.
            states[:] = [(watcher.kind, *state[1:]) for watcher, state in zip(watchers, states, strict=True)]
            return result
        with moment.revisited(given) as (own_args, own_kwargs), contextlib.ExitStack() as undo:
            for watcher, state in zip(watchers, states, strict=True):
                undo.callback(watcher.run_as, watcher.state())
                watcher.run_as(state)
            return context.copy().run(forward, *own_args, **own_kwargs)

    return checkpoint(run, *inputs, use_reentrant=False)
