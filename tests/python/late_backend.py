"""A backend whose calls return before they run, as NCCL's do. Gloo moves the data.

The collectives of all groups run in their order of issue, on one thread that stands for the GPU.
"""

import functools
import queue
import threading
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

COLLECTIVES = {
    "allreduce": "allreduce",
    "allgather": "allgather",
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
    "broadcast": "broadcast",
    "scatter": "scatter",
    "barrier": "barrier",
}


class LateWork(dist.Work):
    def __init__(self, result):
        super().__init__()
        self.ended, self.future, self.tensors = threading.Event(), torch.futures.Future(), result

    def end(self):
        self.future.set_result(self.tensors)
        self.ended.set()

    def is_completed(self):
        return self.ended.is_set()

    def wait(self, timeout=None):
        return self.ended.wait()

    def get_future(self):
        return self.future


@functools.cache
def stream():
    def run():
        while True:
            start, work = calls.get()
            time.sleep(0.001)
            start().wait()
            work.end()
            del start, work

    calls = queue.SimpleQueue()
    threading.Thread(target=run, daemon=True).start()
    return calls


class LateBackend(Backend):
    supports_coalescing = False  # In PyTorch 2.14, the inherited property calls itself.

    def __init__(self, store, rank, size, timeout, *, blocks):
        super().__init__(rank, size)
        self.gloo, self.blocks = dist.ProcessGroupGloo(store, rank, size, timeout), blocks

    def getBackendName(self):
        return "late"

    def issue(self, start, result, is_async):
        stream().put((start, work := LateWork(result)))
        if is_async:
            return work
        if self.blocks:
            work.wait()
        return None  # NCCL has no work for a blocking call either.

    def _coalesced(self, call, outputs, inputs, options):
        for output, given in zip(outputs, inputs, strict=True):
            work = call(output, given, options)
        return work

    def all_gather_single_coalesced(self, outputs, inputs, options):
        return self._coalesced(self.all_gather_single, outputs, inputs, options)

    def reduce_scatter_single_coalesced(self, outputs, inputs, options):
        return self._coalesced(self.reduce_scatter_single, outputs, inputs, options)

    def allreduce_coalesced(self, tensors, options):
        flat = dist.AllreduceOptions()
        flat.reduceOp, flat.asyncOp = options.reduceOp, options.asyncOp
        return [self.allreduce([tensor], flat) for tensor in tensors][-1]

    def _transfer(self, started):
        """Sends and receives have streams of their own."""
        work = LateWork([])
        threading.Thread(target=lambda: (started.wait(), work.end()), daemon=True).start()
        return work

    def send(self, tensors, peer, tag):
        return self._transfer(self.gloo.send(tensors, peer, tag))

    def recv(self, tensors, peer, tag):
        return self._transfer(self.gloo.recv(tensors, peer, tag))


def _collective(gloos_name):
    def issue(self, *arguments):
        start = functools.partial(getattr(self.gloo, gloos_name), *arguments)
        return self.issue(start, arguments[0] if len(arguments) > 1 else [], arguments[-1].asyncOp)

    return issue


for _name, _gloos_name in COLLECTIVES.items():
    setattr(LateBackend, _name, _collective(_gloos_name))


def register():
    """The CPU cannot wait for a result as a stream does, so models need "late_but_right"."""
    alive = []  # PyTorch does not keep a backend's Python half.

    def make(*arguments, blocks):
        alive.append(LateBackend(*arguments, blocks=blocks))
        return alive[-1]

    for name, blocks in (("late", False), ("late_but_right", True)):
        dist.Backend.register_backend(name, functools.partial(make, blocks=blocks), devices=["cpu"])
