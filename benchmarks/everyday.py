"""The calls that programs make besides a plain blocking collective, for any group."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional


def everyday_calls(group: Any) -> dict[str, Callable[[], object]]:
    rank, size = dist.get_rank(), dist.get_world_size()
    small, large = torch.zeros(256), torch.zeros(1 << 20)
    halves = torch.zeros(1 << 20, dtype=torch.bfloat16)
    tensors = [torch.zeros(256) for _ in range(64)]
    message = {"tokens": list(range(64)), "prompt": "word " * 40}

    def start(tensor: torch.Tensor) -> Any:
        return dist.all_reduce(tensor, group=group, async_op=True)

    def wait_for_all(works: list[Any]) -> None:
        for work in works:
            work.wait()

    def coalesced() -> None:
        with dist.distributed_c10d._coalescing_manager(group):
            for tensor in tensors:
                dist.all_reduce(tensor, group=group)

    def shift() -> None:
        send = dist.P2POp(dist.isend, tensors[0], (rank + 1) % size, group)
        receive = dist.P2POp(dist.irecv, tensors[1], (rank - 1) % size, group)
        wait_for_all(dist.batch_isend_irecv([send, receive]))

    return {
        "async, 1 KiB": lambda: start(small).wait(),
        "future, 1 KiB": lambda: start(small).get_future().wait(),
        "functional, 1 KiB": lambda: functional.wait_tensor(
            functional.all_reduce(small, "sum", group)
        ),
        "64 async": lambda: wait_for_all([start(tensor) for tensor in tensors]),
        "64 coalesced": coalesced,
        "barrier": lambda: dist.barrier(group),
        "batch_isend_irecv": shift,
        "broadcast_object_list": lambda: dist.broadcast_object_list([message], 0, group),
        "all_gather_object": lambda: dist.all_gather_object([message] * size, message, group),
        "blocking, 4 MiB": lambda: dist.all_reduce(large, group=group),
        "async, 4 MiB": lambda: start(large).wait(),
        "future, 4 MiB": lambda: start(large).get_future().wait(),
        "bfloat16, 2 MiB": lambda: dist.all_reduce(halves, group=group),
    }
