"""Tensors whose memory the program lets go while a call is in flight."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import all_gather_single, reduce_scatter_single
from world import FIRST, LAST, SIZE, meet, on_world, post, rank, wait_for

COUNT = 1_000_000
PART = COUNT // SIZE


def values(owner):
    return torch.arange(COUNT) % 1000 + 1000.0 * owner


def total():
    return sum(values(owner) for owner in range(SIZE))


def own_part(x):
    return x[rank() * PART : (rank() + 1) * PART]


# Each starts a call on `x`, and returns its work, its output and what that should be.
def all_gather(x, group):
    out = torch.zeros(SIZE * COUNT)
    work = all_gather_single(out, x, group=group, async_op=True)
    return work, out, torch.cat([values(owner) for owner in range(SIZE)])


def queued_all_gather(x, group):
    dist.barrier(group, async_op=True)
    return all_gather(x, group)


def reduce_scatter(x, group):
    out = torch.zeros(PART)
    return reduce_scatter_single(out, x, group=group, async_op=True), out, own_part(total())


def all_to_all(x, group):
    out = torch.zeros(COUNT)
    work = dist.all_to_all_single(out, x, group=group, async_op=True)
    return work, out, torch.cat([own_part(values(owner)) for owner in range(SIZE)])


def all_reduce(x, group):
    return dist.all_reduce(x, group=group, async_op=True), x, total()


def broadcast(x, group):
    return dist.broadcast(x, FIRST, group=group, async_op=True), x, values(FIRST)


def message(x, group):
    if rank() == FIRST:
        return dist.isend(x, LAST, group), x, None
    if rank() == LAST:
        return dist.irecv(x, FIRST, group), x, values(FIRST)
    return None, x, values(rank())


CALLS = [all_gather, queued_all_gather, reduce_scatter, all_to_all, all_reduce, broadcast, message]


def check_as_a_late_peer(call, group):
    wait_for(f"{call.__name__} has lost its memory")
    work, out, expected = call(values(rank()), group)
    if work is not None:
        work.wait()
    assert torch.equal(out, expected), call.__name__


@on_world()
def test_a_call_keeps_the_memory_of_a_tensor_whose_data_is_replaced():
    for call in CALLS:
        if rank() != FIRST:
            check_as_a_late_peer(call, None)
            continue
        work, out, expected = call(x := values(FIRST), None)
        x.data = torch.empty(0)
        # If the memory has been freed, one of these is likely to get it.
        bystanders = [torch.full((COUNT,), -1.0) for _ in range(4)]
        post(f"{call.__name__} has lost its memory")
        work.wait()
        assert out is x or torch.equal(out, expected), call.__name__
        assert all(bystander.eq(-1).all() for bystander in bystanders), call.__name__


@on_world()
def test_a_storage_that_is_resized_before_a_late_peer_arrives_is_an_error():
    for call in CALLS:
        group = dist.new_group()
        if rank() == FIRST:
            work, _, _ = call(x := values(FIRST), group)
            time.sleep(0.1)  # The call gets as far as it can without its peers.
            with pytest.raises(RuntimeError, match="storage"):
                try:
                    x.untyped_storage().resize_(0)
                finally:
                    post(f"{call.__name__} has lost its memory")
                work.wait()
        else:
            try:
                check_as_a_late_peer(call, group)
            except dist.DistBackendError as error:
                assert "storage" in str(error), call.__name__
        meet(f"{call.__name__} is over")
