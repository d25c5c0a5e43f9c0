"""Makes the forward and backward passes through FSDP2's units safe for any model.

FSDP2 expects that its root module is called, and that all replicas use the same blocks and parameters. A
LightningModule calls whichever submodule it likes, and a batch may decide what is used.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from lightning_tp_ckpt._base.hooks import run_first
from lightning_tp_ckpt._base.memory import gradient_state
from lightning_tp_ckpt._base.names import is_scripted
from lightning_tp_ckpt._parallel.dims import ParallelDims
from lightning_tp_ckpt._parallel.styles.layers import is_linear
from lightning_tp_ckpt._parallel.whole.fsdp_copies import drop_failed_backward, groups_of, has_failed_backward, reshard
from lightning_tp_ckpt._parallel.whole.fsdp_patches import require_same_path
from lightning_tp_ckpt._sharding.layout import local

_ATTRIBUTE = "_tp_ckpt_fsdp"
_SMALL = 32  # a matrix that much smaller than its unit's largest, such as a router, keeps its 32 bits


def passes_of(model: nn.Module) -> "FsdpPasses | None":
    """Returns what looks after the model, if `fsdp_size` has sharded it."""
    passes = vars(model).get(_ATTRIBUTE)
    return passes if passes is not None and passes._units else None


class FsdpPasses:
    """Hooks a model of which `blocks`, and then the `root`, have been given to `fully_shard`.

    The outermost call of any module with weights, but for a block, counts as the root's forward pass. After one with
    gradients, the root's gathered weights keep their memory until the backward pass ends. The modules show their shards
    all the same, since those are what an optimizer, `zero_grad` or an edit must reach.
    """

    def __init__(self, root: Any, blocks: Sequence[Any], dims: ParallelDims) -> None:
        self._root, self._units, self._dims = root, [*blocks, root], dims
        self._state = root._get_fsdp_state()
        self._groups = [group for unit in self._units for group in groups_of(unit._get_fsdp_state())]
        self._records = [record for group in self._groups for record in group.fsdp_params]
        self._blocks = set(blocks)
        self._calls: list[nn.Module] = []  # those under way
        self._pass: contextlib.ExitStack | None = None
        self._dtype: torch.dtype | None = None
        self._is_set_up = self._has_run_backward = False
        self._zeros: dict[Any, Hashable] = {}  # the parameters whose gradients no pass on this replica has added to
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()
        self._hook(root)
        for group in self._groups:
            group.pre_backward = functools.partial(self._before_unit, group.pre_backward)
            group.post_backward = functools.partial(self._reduce, group, group.post_backward)
            group.wait_for_unshard = functools.partial(_outside_inference_mode, group.wait_for_unshard)
        vars(root)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy of a module one without units, whose hooks do nothing. Process groups cannot be copied."""
        return object.__new__, (FsdpPasses,), {"_units": [], "_calls": []}

    def _hook(self, module: nn.Module) -> bool:
        """Hooks the module, and those in it up to the blocks, if they have weights. Returns whether it has."""
        if is_scripted(module):
            return False
        inner = [] if module in self._blocks else [self._hook(child) for child in module.children()]
        if not (module in self._blocks or any(inner) or any(p is not None for p in module._parameters.values())):
            return False
        if self._enter not in module._forward_pre_hooks.values():
            run_first(module.register_forward_pre_hook(self._enter))
            module.register_forward_hook(self._finish)
            module.register_forward_hook(self._leave, always_call=True)
        return True

    def compute_in(self, dtype: torch.dtype | None) -> None:
        """Follows autocast to `dtype`: the blocks' matrices that it would cast are gathered in that dtype.

        Those outside the blocks are not, since a head or an embedding of time often runs with autocast turned off.
        """
        if dtype != self._dtype:
            self._dtype = dtype
            self._forget_dtypes()

    def _forget_dtypes(self) -> None:
        """FSDP2 reuses the tensors of its first gather, in the dtypes that they had then."""
        self._is_set_up = False
        reshard(self._units)
        for record in self._records:
            record.all_gather_outputs = []
            vars(record).pop("_unsharded_param", None)

    def _follow_casts(self) -> None:
        """A module's `to` gives its shards new memory. Unless that module is a unit, FSDP2 would gather the old."""
        for record in self._records:
            if local(record.sharded_param).untyped_storage() is not record._sharded_param_data.untyped_storage():
                record.reset_sharded_param()
        if any(record._sharded_param_data.dtype != record.orig_dtype for record in self._records):
            self._forget_dtypes()

    def reshard(self) -> None:
        """Drops the gathered weights of a forward pass that had no backward pass. They must not outlast a step."""
        self._calls.clear()
        self._end_pass()
        self._drop_failed_backward()
        reshard(self._units)

    def _set_up(self) -> None:
        """Runs at the first call, by which time the weights have their memory and their final dtypes."""
        self._state._lazy_init()
        last = [group for state in self._state._state_ctx.all_states for group in groups_of(state)][-1:]
        for group in (group for group in last if "finalize_backward" not in vars(group)):
            group.finalize_backward = functools.partial(self._after_backward, group.finalize_backward)
        for group in self._groups:
            largest = max(record.sharded_param.numel() for record in group.fsdp_params)
            for record in group.fsdp_params:
                is_large = group.modules[0] is not self._root and record.sharded_param.numel() * _SMALL >= largest
                dtypes = (self._dtype, torch.float32) if self._dtype and is_large and _is_cast(record) else ()
                record.init_dtype_attrs(MixedPrecisionPolicy(*dtypes))
        self._is_set_up = True

    # The forward pass

    @torch.compiler.disable
    def _enter(self, module: nn.Module, _: object) -> None:
        if not self._units:
            return
        self._calls.append(module)
        if len(self._calls) == 1:
            self._begin_pass(gathers_root=module not in self._blocks)

    def _begin_pass(self, *, gathers_root: bool) -> None:
        self._drop_failed_backward()
        if self._is_set_up:
            self._follow_casts()
        if not self._is_set_up:
            self._set_up()
        self._pass = contextlib.ExitStack()
        device_type = self._dims.mesh.device_type
        if self._dtype is not None and not torch.is_autocast_enabled(device_type):  # a hook of the user's is calling
            self._pass.enter_context(torch.autocast(device_type, self._dtype, cache_enabled=False))
        if not gathers_root:
            return
        groups = groups_of(self._state)
        records = [record for group in groups for record in group.fsdp_params]
        if torch.is_grad_enabled() or any(group.is_unsharded for group in groups):
            self._pass.callback(lambda: [record._setattr_on_modules(record.sharded_param) for record in records])
        else:
            self._pass.callback(self._root.reshard)
        self._root.reshard()  # the shards may have been edited since the last pass
        # Without the inputs, FSDP2 reduces the root's gradients only once, when the backward pass ends.
        self._state._pre_forward(self._root, (), {})
        for record in records:  # FSDP2 hooks the outputs alone, and finds none in an object such as a distribution
            if (gathered := record.unsharded_param).requires_grad and not gathered._post_accumulate_grad_hooks:
                gathered.register_post_accumulate_grad_hook(self._reduce_after_this_pass)

    def _reduce_after_this_pass(self, _: Tensor) -> None:
        self._state._register_root_post_backward_final_callback()

    @torch.compiler.disable
    def _finish(self, module: nn.Module, _: object, output: object) -> None:
        if len(self._calls) == 1:
            self._end_pass(output)
            require_same_path(self._dims.sharers.group, "end")

    @torch.compiler.disable
    def _leave(self, module: nn.Module, *_: object) -> None:
        if self._calls and self._calls[-1] is module:
            self._calls.pop()
            if not self._calls:
                self._end_pass()  # it has raised, if it has not ended yet

    def _end_pass(self, output: object = None) -> None:
        if (ending := self._pass) is not None:
            self._pass = None
            with ending:
                if self._state._training_state.name == "FORWARD":
                    self._state._post_forward(self._root, (), output)

    # The backward pass

    def _before_unit(self, pre_backward: Callable[..., None], *args: object) -> None:
        self._has_run_backward = True
        pre_backward(*args)

    def _reduce(self, group: Any, post_backward: Callable[..., None], *args: object) -> None:
        """Gives unused parameters gradients of zeros, since all replicas must reduce the same list, in one dtype."""
        unused, records = [], [record for record in group.fsdp_params if "_unsharded_param" in vars(record)]
        has_run = group._training_state.name == "PRE_BACKWARD"
        for record in records if has_run or any(r.unsharded_param.grad is not None for r in records) else ():
            self._has_run_backward, gathered = True, record.unsharded_param
            if not gathered.requires_grad:
                continue
            group._orig_dtype, group._reduce_dtype = record.orig_dtype, None  # it may have been frozen at first
            if gathered.grad is None and record.unsharded_accumulated_grad is None:
                unused += [record] * self._has_no_gradient(record)
                gathered.grad = torch.zeros_like(gathered)
            self._zeros.pop(record, None)
            if hasattr(record, "to_accumulated_grad_if_needed"):  # torch 2.16 has autograd widen the gradient
                record.accumulate_unsharded_grad_if_needed()
                record.to_accumulated_grad_if_needed()
        post_backward(*args)
        self._zeros |= {record: gradient_state(record.sharded_param) for record in unused}

    def _drop_failed_backward(self) -> None:
        if has_failed_backward(self._state):
            self._has_run_backward = False
            drop_failed_backward(self._state)

    def _has_no_gradient(self, record: Any) -> bool:
        return gradient_state(record.sharded_param) in (None, self._zeros.get(record))

    def _after_backward(self, finalize: Callable[[], None]) -> None:
        """Takes those zeros away if no replica has used the parameter: an optimizer must skip it."""
        finalize()
        if self._has_run_backward:
            used = self._dims.sharers.maximum([not self._has_no_gradient(record) for record in self._records])
            for record in (record for record, is_used in zip(self._records, used, strict=True) if not is_used):
                record.sharded_param.grad = None
        self._zeros, self._has_run_backward = {}, False


def _is_cast(record: Any) -> bool:
    """Whether autocast would cast the parameter wherever it is used: the matrix of a layer, or a stack of experts."""
    info, parameter = record._module_info, record.sharded_param
    if parameter.dtype != torch.float32 or parameter.ndim < 2:
        return False
    is_stack = parameter.ndim == 3 and len(parameter) > 1
    return is_stack or all(is_linear(m) or isinstance(m, nn.Conv2d) for m in (info.module, *info.shared_modules))


def _outside_inference_mode(function: Callable[[], None]) -> None:
    """FSDP2 keeps the tensors of its first gather for good, and later passes may need gradients."""
    with torch.inference_mode(False), torch.no_grad():
        function()
