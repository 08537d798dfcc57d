"""Coalesced lists and coalescing blocks."""

import contextlib
import datetime
import time

import pytest
import torch
import torch.distributed as dist
from ranks import all_gather_single, is_forwarded, on_ranks, reduce_scatter_single
from tensors import same, values


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_ranks(2)
def test_coalesced_forms():
    rank = dist.get_rank()
    inputs = [[values(peer, 4), values(peer + 2, 2, 3).t()] for peer in range(2)]
    totals = [a + b for a, b in zip(*inputs, strict=True)]
    xs = [tensor.clone() for tensor in inputs[rank]]
    same(dist.all_reduce_coalesced(xs, async_op=True).wait(), totals)
    outs = [[torch.empty_like(tensor) for tensor in xs] for _ in inputs]
    dist.all_gather_coalesced(outs, inputs[rank])
    same(outs, inputs)
    gathered, scattered = [torch.empty(8), torch.empty(6, 2)], [torch.empty(2), torch.empty(3)]
    with dist._coalescing_manager():
        for out, tensor in zip(gathered, inputs[rank], strict=True):
            all_gather_single(out, tensor)
    same(gathered, [torch.cat(pair) for pair in zip(*inputs, strict=True)])
    with dist._coalescing_manager(async_ops=True) as manager:
        for out, tensor in zip(scattered, inputs[rank], strict=True):
            reduce_scatter_single(out, tensor.flatten())
    manager.wait()
    same(scattered, [total.flatten().chunk(2)[rank] for total in totals])
    if is_forwarded():  # Gloo has no blocks that name a device.
        return
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(x := torch.tensor([rank]), 1, async_op=True)
    manager.wait()
    assert x.item() == 1


@on_ranks(3)
def test_many_coalesced_tensors_of_mixed_sizes():
    rank = dist.get_rank()
    counts = [3, 0, 256, 30_000, 600_000, 6, *[90_000] * 15, 9]
    inputs = [[values(peer + i, n) for i, n in enumerate(counts)] for peer in range(3)]
    totals = [sum(tensors) for tensors in zip(*inputs, strict=True)]
    gathered = [torch.empty(3 * count) for count in counts]
    with dist._coalescing_manager():
        for out, tensor in zip(gathered, inputs[rank], strict=True):
            all_gather_single(out, tensor)
    same(gathered, [torch.cat(tensors) for tensors in zip(*inputs, strict=True)])
    scattered = [torch.empty(count) for count in counts]
    with dist._coalescing_manager():
        for out, tensor in zip(scattered, gathered, strict=True):
            reduce_scatter_single(out, tensor)
    same(scattered, [3 * tensor for tensor in inputs[rank]])
    with dist._coalescing_manager():
        for tensor in (xs := [tensor.clone() for tensor in inputs[rank]]):
            dist.all_reduce(tensor)
    same(xs, totals)


@pytest.mark.not_forwarded("Gloo does not order its asynchronous calls")
@on_ranks(3)
def test_a_long_coalesced_list_and_calls_behind_a_late_rank():
    rank = dist.get_rank()
    tensors = [torch.full((i % 50,), float(rank + i)) for i in range(300)]
    columns = torch.full((4, 2), float(rank))
    if rank == 1:
        time.sleep(0.2)
    with dist.distributed_c10d._coalescing_manager(async_ops=True) as block:
        for tensor in tensors[:200]:
            dist.all_reduce(tensor)
    # A strided tensor's result is unpacked when its call ends, and the next call reads that.
    chained = [columns[:, 0], columns, columns[1]]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (*tensors[200:], *chained)]
    for work in (block, *works):
        work.wait()
    for i, tensor in enumerate(tensors):
        assert tensor.eq(3 + 3 * i).all()
    assert columns.tolist() == [[9, 3], [27, 9], [9, 3], [9, 3]]


@pytest.mark.not_forwarded("Gloo has no blocks that name a device")
@on_ranks(2)
def test_the_calls_of_a_block_share_the_limit_of_its_wait():
    group, tensors = dist.new_group(), list(torch.zeros(6, 1))
    if dist.get_rank() == 1:
        # Each call comes within the limit, but not all of them do.
        with contextlib.suppress(dist.DistBackendError):
            for tensor in tensors:
                time.sleep(0.4)
                dist.broadcast(tensor, 1, group)
    else:
        with dist._coalescing_manager(group, torch.device("cpu"), async_ops=True) as block:
            for tensor in tensors:
                dist.broadcast(tensor, 1, group, async_op=True)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            block.works[-1].wait(datetime.timedelta(seconds=0.6))
    dist.barrier()
