"""A process group with NCCL's rules, whose data travels over gloo.

- It takes only contiguous CUDA tensors, all on one device.
- A communicator runs its calls one after another on a stream of its own. A send holds that stream until it is received,
  and tags are ignored.
- `wait` makes the current stream wait, not the host.
- With `device_id`, sends and receives share the group's communicator. Without it, each pair of ranks has its own.
- Each new connection is written to NCCL_DEBUG_FILE, as NCCL does.

Where NCCL would hang or corrupt data because the ranks made different collective calls, this one ends the process.
"""

import contextlib
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map

from support.simulated_cuda import memory, streams

_LABEL_BYTES = 64


class Work(dist.Work):
    def __init__(self, done, device):
        super().__init__()
        self._done, self._device = done, device

    def wait(self, timeout=None):
        streams.current_stream(self._device).follow(self._done)
        if timeout:
            streams.block_until(self._done)
        return True

    def is_completed(self):
        return self._done.is_set()


class Nccl(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False
    bound_to = None  # the `device_id` of `init_process_group`

    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.options = options
        own = dist.ProcessGroupGloo._Options()
        own._timeout, own._devices = options._timeout, [dist.ProcessGroupGloo.create_device(interface="lo")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, own)
        self._device, self._streams, self._connections = self.bound_to, {}, set()

    # What torch.distributed asks of a group

    _device_types = property(lambda self: [torch.device("cuda")])
    group_name = property(lambda self: self._name)

    def _get_backend(self, device):
        if device.type != "cuda":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        pass

    def _set_sequence_number_for_group(self):
        pass

    def getGroupName(self):
        return self._name

    def getBackendName(self):
        return "nccl"

    def shutdown(self):
        for stream in self._streams.values():
            streams.block_until(stream.tail)

    # Point to point

    def send(self, tensors, peer, tag):
        return self._point_to_point("send", self._gloo.send, tensors, peer)

    def recv(self, tensors, peer, tag):
        return self._point_to_point("receive", self._gloo.recv, tensors, peer)

    def _point_to_point(self, direction, call, tensors, peer):
        def task(tensors):
            streams.delay(direction)
            call(tensors, peer, 0).wait()

        return self._post(task, [tensors], f"{direction} {peer}", None if self.bound_to else peer)

    # Collectives

    def allreduce(self, tensors, options=None):
        options = options or dist.AllreduceOptions()
        return self._collective("all_reduce", lambda each: self._reduce(each[0], options), [tensors], options)

    def allreduce_coalesced(self, tensors, options=None):
        return [self.allreduce([tensor], options) for tensor in tensors][-1]

    def broadcast(self, tensors, options):
        return self._rooted("broadcast", self._gloo.broadcast, dist.BroadcastOptions(), [tensors], options)

    def scatter(self, outputs, inputs, options):
        return self._rooted("scatter", self._gloo.scatter, dist.ScatterOptions(), [outputs, inputs], options)

    def gather(self, outputs, inputs, options):
        def call(inputs, outputs, own):
            return self._gloo.gather(outputs, inputs, own)

        return self._rooted("gather", call, dist.GatherOptions(), [inputs, outputs], options)

    def allgather(self, outputs, inputs, options=None):
        def task(inputs, outputs):
            self._gloo.allgather(outputs, inputs).wait()

        return self._collective("all_gather", task, [inputs, outputs], options)

    def all_gather_single(self, output, tensor, options=None):
        def task(tensor, output):
            self._gloo.allgather([list(output.view(self.size(), -1))], [tensor.view(-1)]).wait()

        return self._collective("all_gather", task, [tensor, output], options)

    def all_gather_single_coalesced(self, outputs, tensors, options=None):
        return [self.all_gather_single(*pair, options) for pair in zip(outputs, tensors, strict=True)][-1]

    def reduce_scatter_single(self, output, tensor, options):
        def task(tensor, output):
            self._reduce(whole := tensor.clone(), options)
            output.view(-1).copy_(whole.view(self.size(), -1)[self.rank()])

        return self._collective("reduce_scatter", task, [tensor, output], options)

    def reduce_scatter_single_coalesced(self, outputs, tensors, options):
        return [self.reduce_scatter_single(*pair, options) for pair in zip(outputs, tensors, strict=True)][-1]

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=self._device or "cuda")])
        work.wait()
        streams.current_stream(self._device).synchronize()
        return work

    def _reduce(self, tensor, options):
        own, is_average = dist.AllreduceOptions(), options.reduceOp == dist.ReduceOp.AVG
        own.reduceOp = dist.ReduceOp.SUM if is_average else options.reduceOp
        self._gloo.allreduce([tensor], own).wait()
        if is_average:
            tensor.div_(self.size(), rounding_mode=None if tensor.is_floating_point() else "trunc")

    def _rooted(self, name, call, own, arguments, options):
        own.rootRank = options.rootRank
        return self._collective(f"{name} at {own.rootRank}", lambda *a: call(*a, own).wait(), arguments, options)

    def _collective(self, name, call, arguments, options):
        label = f"{name} of {tree_leaves(arguments)[0].nbytes} bytes"

        def task(*arguments):
            mine = torch.frombuffer(bytearray(label.ljust(_LABEL_BYTES).encode()), dtype=torch.uint8)
            theirs = [torch.empty_like(mine) for _ in range(self.size())]
            self._gloo.allgather([theirs], [mine]).wait()
            labels = [bytes(each.tolist()).decode().strip() for each in theirs]
            assert len(set(labels)) == 1, f"the ranks made different collective calls: {labels}"
            call(*arguments)

        work = self._post(task, arguments, "collectives", None)
        if not getattr(options, "asyncOp", True):
            work.wait()
        return work

    def _post(self, task, arguments, connection, communicator):
        tensors = tree_leaves(arguments)
        for tensor in tensors:
            self._get_backend(tensor.device)
            self._device = self._device or tensor.device
            if tensor.device != self._device:
                raise RuntimeError(f"Tensor found on device {tensor.device} but backend constrained to {self._device}")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
        self._connect(connection)
        if communicator not in self._streams:
            self._streams[communicator] = streams.Stream(self._device)
        stream = self._streams[communicator]
        memory.release_freed()
        stream.wait_stream(streams.current_stream(self._device))
        for tensor in tensors:
            memory.record_stream(tensor, stream)
        task = functools.partial(task, *tree_map(memory.on_host, arguments))
        return Work(memory.enqueue(stream, task, tensors), self._device)

    def _connect(self, connection):
        if connection not in self._connections and self.size() > 1:
            self._connections.add(connection)
            with contextlib.suppress(KeyError), open(os.environ["NCCL_DEBUG_FILE"], "a") as log:
                print(f"NCCL INFO Channel 00/0 : {self.rank()} [{connection}] via simulation", file=log)


def install():
    init_process_group = dist.init_process_group

    @functools.wraps(init_process_group)
    def init_and_bind(*args, device_id=None, **kwargs):
        Nccl.bound_to = device_id
        init_process_group(*args, **kwargs)

    dist.init_process_group = init_and_bind
    c10d.ProcessGroupNCCL = Nccl
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
