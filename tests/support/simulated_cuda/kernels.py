"""CUDA kernels for all of aten. Copies are queued on the stream; any other operator runs its CPU kernel."""

import contextlib
import functools

import torch

from support.simulated_cuda import generators, memory, streams

aten = torch.ops.aten

_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # their indices may be on the host
_library = torch.library.Library("aten", "IMPL")


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value)


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def copy(target, source, non_blocking=False):
    stream = streams.current_stream((target if target.is_cuda else source).device)
    to, of = memory.on_host(target), memory.on_host(source)
    host = target if target.is_cpu else source if source.is_cpu else None
    # torch passes through a pageable temporary for a strided host tensor, or for another dtype.
    direct = host is not None and host.is_pinned() and target.dtype == source.dtype and _same_order(target, source)
    if host is not None and not non_blocking:
        stream.synchronize()
    if host is not None and not (non_blocking and direct):
        if host is target:
            streams.block_until(stream.tail)
            return target.copy_(of)
        of = of.clone()  # the driver has taken pageable memory by the time it returns
    if stream.number == 0 and stream.query() and host is not target and not (non_blocking and direct):
        to.copy_(of)  # most of a training step's copies, which would be slow through the queue
        return target

    def task():
        streams.delay("copy")
        to.copy_(of)

    between_devices = source.is_cuda and source.device != stream.device
    if between_devices:
        stream.wait_stream(streams.current_stream(source.device))
    done = memory.enqueue(stream, task, (target, source))
    if between_devices:
        streams.current_stream(source.device).follow(done)
    if host is not None and not non_blocking:
        streams.block_until(done)
    return target


def _same_order(target, source):
    host = target if target.is_cpu else source
    return host.is_contiguous() or target.stride() == source.stride()


def _makes_host_wait(op, tensors):
    """Whether the host needs a value from the device: the result, or the result's size."""
    if op.overloadpacket is aten.index:
        return any(index.dtype == torch.bool and index.is_cuda for index in tensors[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _device_of(op, tensors, written, requested):
    devices = {tensor.device for tensor in written}
    devices |= {t.device for t in tensors if t.is_cuda or (t.dim() and op.overloadpacket.__name__ not in _INDEXING)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {names} ({op})")
    return devices.pop() if devices else torch.device("cuda", streams.index_of(requested))


@functools.cache
def _written_arguments(op):
    return [(at, a.name) for at, a in enumerate(op._schema.arguments) if a.alias_info and a.alias_info.is_write]


@functools.cache
def _strictly_tensors(op):
    """The positions at which the dispatcher may hand over a Python number that the operator would not take back."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    return [at for at, argument in enumerate(op._schema.arguments) if isinstance(argument.type, torch.TensorType)]


def run_on_host(op, *args, **kwargs):
    """Waits for its own stream alone, so it sees whatever another stream has or has not yet done."""
    numbers = [at for at in _strictly_tensors(op) if at < len(args) and isinstance(args[at], int | float)]
    args = [torch.tensor(value, device=_CPU) if at in numbers else value for at, value in enumerate(args)]
    tensors = list(_tensors_in((*args, *kwargs.values())))
    written = list(_tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)))
    device = _device_of(op, tensors, written, kwargs.get("device"))
    if _makes_host_wait(op, tensors):
        streams.report_sync()
    memory.release_freed()
    streams.block_until(streams.current_stream(device).tail)
    aliases = {id(tensor): memory.on_host(tensor) for tensor in tensors}
    # An empty `out=` tensor is about to be resized, which an alias does not allow.
    aliases |= {id(t): torch.empty(t.shape, dtype=t.dtype, device=_CPU) for t in written if not t.numel()}
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}

    def to_host(value):
        if isinstance(value, torch.Tensor):
            return aliases[id(value)]
        return _CPU if isinstance(value, torch.device) else value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        original = originals.get(id(value))
        if original is not None and original.shape == value.shape:
            return original
        result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        memory.on_host(result).copy_(value)
        return result if original is None else original.set_(result)

    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with generators.drawing(device, tensors[0].numel()) if is_random else contextlib.nullcontext():
        results = op(*_mapped(to_host, args), **{name: _mapped(to_host, value) for name, value in kwargs.items()})
    return _mapped(to_device, results)


def _resize(tensor, *args, **kwargs):
    with torch.cuda.device(tensor.device):
        return aten.resize_.default.redispatch(_CPU_KEYS, tensor, *args, **kwargs)


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    _library.impl("copy_", copy, "CUDA")
    _library.impl("resize_", _resize, "CUDA")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CUDA"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            kernel = (
                functools.partial(op.redispatch, _CPU_KEYS) if packet in _VIEWS else functools.partial(run_on_host, op)
            )
            _library.impl(op, kernel, "CUDA")
