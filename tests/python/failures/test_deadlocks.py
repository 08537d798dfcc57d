"""Ranks that wait for each other in a cycle. A cycle across hosts is left to the timeout."""

import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from world import SIZE, fails, on_world, rank

import stretto

pytestmark = pytest.mark.layouts("one host")


@on_ranks(2)
def test_a_deadlock_is_spelled_out_on_both_ranks():
    a, b = dist.new_group(group_desc="a"), dist.new_group(group_desc="b")
    cycle = 'deadlock: rank 0 waits in group "a", call 1.*; rank 1 waits in group "b", call 1'
    with fails(cycle):
        dist.all_reduce(torch.ones(1), group=(a, b)[dist.get_rank()])
    with fails(r"deadlock: rank 0 waits in .* recv\("):
        dist.recv(torch.ones(1), 1 - dist.get_rank())


@on_world()
def test_a_ring_of_receives_is_a_deadlock():
    with fails("deadlock: " + ".*".join(f"rank {other} waits" for other in range(SIZE))):
        dist.recv(torch.ones(1), (rank() + 1) % SIZE)


def test_a_deadlock_that_another_thread_can_break_is_only_printed(capfd):
    warning = "deadlock, unless another thread makes the awaited call"

    def break_it(group):
        # The fixture has made the standard error a file.
        while warning not in Path("/proc/self/fd/2").read_text():
            time.sleep(0.01)
        dist.barrier(group)

    @on_ranks(2)
    def check():
        a, b = dist.new_group(), dist.new_group()
        if dist.get_rank() == 0:
            threading.Thread(target=break_it, args=[b]).start()
        else:
            dist.barrier(b)
        dist.barrier(a)

    check()
    assert warning in capfd.readouterr().err


# Each starts calls that the other half of the ranks never makes.
def on_groups(count):
    groups = [dist.new_group() for _ in range(2 * count)]
    return [dist.barrier(group, async_op=True) for group in groups[rank() % 2 :: 2]]


def on_streams(count):
    works = []
    for number in range(count):
        with stretto.Stream(f"{rank() % 2}.{number}"):
            works.append(dist.barrier(async_op=True))
    return works


def receives(count):
    return [dist.irecv(torch.ones(1), rank() ^ 1, tag=tag) for tag in range(count)]


@pytest.mark.parametrize("awaited", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("start", "count"), [(on_groups, 9), (on_groups, 70), (on_streams, 12), (receives, 1000)]
)
@on_world()
def test_a_deadlock_is_found_however_many_calls_are_in_flight(start, count, awaited):
    works = start(count)
    with fails("deadlock: rank . waits in"):
        works[awaited].wait()


@on_world()
def test_many_calls_that_wait_for_a_busy_rank_are_no_deadlock():
    if rank() == 0:
        time.sleep(1.5)
    works = [dist.irecv(torch.ones(1), rank() ^ 1, tag=tag) for tag in range(100)]
    dist.barrier()
    for tag in range(100):
        dist.isend(torch.ones(1), rank() ^ 1, tag=tag).wait()
    assert all(work.wait() for work in works)
