"""Ranks that wait for each other in a cycle."""

import logging.handlers
import multiprocessing
import multiprocessing.pool
import queue
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import tqdm
from lines import check, line_of
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from world import FIRST, LAST, SIZE, fails, on_world, rank

import stretto

on_one_host = pytest.mark.layouts("one host")
on_two_layouts = pytest.mark.layouts("one host", "2+2")
WARNING = "deadlock, unless another thread makes the awaited call"


def printed():
    """The fixture `capfd` has made the standard error a file."""
    return Path("/proc/self/fd/2").read_text()


def opposite_orders(side):
    if rank() == LAST:
        dist.barrier(side)
    dist.barrier()
    if rank() != LAST:
        dist.barrier(side)


@on_one_host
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


@on_world()
def test_groups_that_are_entered_in_opposite_orders_are_a_deadlock_with_lines():
    with fails("deadlock: rank . waits in") as raised:
        opposite_orders(dist.new_group())
    check(
        raised.value,
        f"\n  rank 3 called from {line_of(opposite_orders, 'dist.barrier(side)')}",
        f"\n  ranks? [0-2-]+ called from {line_of(opposite_orders, 'dist.barrier()')}",
    )


@on_two_layouts
@on_world()
def test_a_group_that_only_some_ranks_make_is_a_deadlock():
    def step():
        if rank() == FIRST:
            dist.new_group([0, 1])
        dist.barrier()

    with fails("deadlock: rank 0 waits in .* set-up") as raised:
        step()
    check(raised.value, f"rank 0 called from {line_of(step, 'new_group')}")


def ddp():
    return nn.parallel.DistributedDataParallel(nn.Linear(4, 1))


def ddp_with_a_hook():
    (model := ddp()).register_comm_hook(None, fp16_compress_hook)
    return model


def ddp_with_a_static_graph():
    return nn.parallel.DistributedDataParallel(nn.Linear(4, 1), static_graph=True)


def fsdp():
    return fully_shard(nn.Linear(4, 1), mesh=init_device_mesh("cpu", (SIZE,)))


@on_two_layouts
@pytest.mark.engines("ucx")
@pytest.mark.parametrize("make_model", [ddp, ddp_with_a_hook, ddp_with_a_static_graph, fsdp])
@on_world()
def test_a_deadlock_is_found_through_backward(make_model):
    def train():
        loss = model(torch.ones(2, 4)).sum()
        if rank() == LAST:
            dist.all_reduce(loss.detach(), group=metrics)
        loss.backward()

    metrics, model = dist.new_group(), make_model()
    with pytest.raises(RuntimeError, match="deadlock: ") as raised:
        train()
    check(
        raised.value,
        f"rank 3 called from {line_of(train, 'group=metrics')}",
        f"called from {line_of(train, 'backward')} in train, through (DDP|FSDP)",
    )


@on_one_host
@on_world()
def test_a_deadlock_is_found_through_the_programs_own_future():
    group = (dist.new_group(), dist.new_group())[rank() % 2]
    future = dist.barrier(group, async_op=True).get_future().then(lambda done: done.value())
    with pytest.raises(RuntimeError, match="deadlock: "):
        torch.futures.wait_all([future])


@on_one_host
@on_world()
def test_futures_that_nobody_waits_for_yet_are_no_deadlock(capfd):
    groups = [dist.new_group(), dist.new_group()]
    first = dist.barrier(groups[rank() % 2], async_op=True).get_future()
    time.sleep(2)
    dist.barrier(groups[1 - rank() % 2])
    first.wait()
    assert "deadlock" not in printed()


def start_threads_that_make_no_calls():
    """Returns what must stay alive."""
    list(tqdm.tqdm(range(3), disable=True))
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    listener = logging.handlers.QueueListener(multiprocessing.Queue())
    listener.start()
    pools = [ThreadPoolExecutor(2), ProcessPoolExecutor(1)]
    assert [pool.submit(abs, -1).result() for pool in pools] == [1, 1]
    pools += [multiprocessing.pool.ThreadPool(2), multiprocessing.Pool(1)]
    full = queue.Queue(1)
    threading.Thread(target=lambda: [full.put(i) for i in range(9)], daemon=True).start()
    return batches, listener, pools


@on_one_host
@on_world()
def test_a_deadlock_is_raised_beside_threads_that_cannot_make_the_call():
    side = dist.new_group()
    _, _, pools = start_threads_that_make_no_calls() if rank() == LAST else (0, 0, [])
    with fails("deadlock: "):
        opposite_orders(side)
    for pool in pools:
        pool.shutdown() if hasattr(pool, "shutdown") else pool.terminate()


@on_one_host
@on_world()
def test_a_deadlock_is_raised_in_a_thread_that_the_main_one_waits_for():
    side = dist.new_group()
    with ThreadPoolExecutor(1) as pool, fails('deadlock: (?s:.*)on thread "ThreadPoolExecutor'):
        pool.submit(opposite_orders, side).result()


def wait_for_the_warning():
    while WARNING not in printed():
        time.sleep(0.01)
    time.sleep(0.7)


def from_a_new_thread(call):
    threading.Thread(target=lambda: (wait_for_the_warning(), call())).start()


def from_a_busy_pool(call):
    ThreadPoolExecutor(1).submit(lambda: (wait_for_the_warning(), call()))


def from_a_timer(call):
    threading.Timer(3, call).start()


def from_a_thread_that_another_wakes(call):
    event = threading.Event()
    threading.Thread(target=lambda: (event.wait(), call())).start()
    from_a_new_thread(event.set)


def from_threads_that_take_turns(call):
    def take_turns():
        with ThreadPoolExecutor(1) as pool:
            end = time.monotonic() + 3
            while time.monotonic() < end:
                pool.submit(sum, range(20_000)).result()
        call()

    threading.Thread(target=take_turns).start()


def from_a_thread_that_begins_in_a_progress_bar(call):
    late_calls = (call() for _ in [None] if wait_for_the_warning() is None)
    threading.Thread(target=list, args=[tqdm.tqdm(late_calls, disable=True)]).start()


def from_the_callback_of_a_process_pool(call):
    pool = multiprocessing.Pool(1)
    pool.apply_async(wait_for_the_warning, callback=lambda _: call())
    return pool


@on_one_host
@pytest.mark.parametrize(
    "start",
    [
        from_a_new_thread,
        from_a_busy_pool,
        from_a_timer,
        from_a_thread_that_another_wakes,
        from_threads_that_take_turns,
        from_a_thread_that_begins_in_a_progress_bar,
        from_the_callback_of_a_process_pool,
    ],
)
@on_world()
def test_a_deadlock_that_another_thread_can_break_is_only_printed(start, capfd):
    def step():
        if rank() == LAST:
            _pool = start(dist.barrier)
        else:
            dist.barrier()
        dist.barrier(side)

    side = dist.new_group()
    step()
    check(printed(), f"{WARNING}: .*(\n.*)*\n  rank 3 called from {line_of(step, '(side)')}")


@pytest.mark.layouts("a rank a host")
@on_world()
def test_ranks_that_wait_in_turn_for_a_slow_one_are_no_deadlock(capfd):
    for slow in range(2):
        if rank() == slow:
            time.sleep(1.2)
        else:
            dist.recv(torch.ones(1), (rank() - 1) % SIZE)
        if (rank() + 1) % SIZE != slow:
            dist.send(torch.ones(1), (rank() + 1) % SIZE)
    assert "deadlock" not in printed()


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


@on_one_host
@pytest.mark.parametrize("awaited", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("start", "count"), [(on_groups, 9), (on_groups, 70), (on_streams, 12), (receives, 1000)]
)
@on_world()
def test_a_deadlock_is_found_however_many_calls_are_in_flight(start, count, awaited):
    works = start(count)
    with fails("deadlock: rank . waits in"):
        works[awaited].wait()


@on_two_layouts
@on_world()
def test_many_calls_that_wait_for_a_busy_rank_are_no_deadlock():
    if rank() == 0:
        time.sleep(1.5)
    works = [dist.irecv(torch.ones(1), rank() ^ 1, tag=tag) for tag in range(100)]
    dist.barrier()
    for tag in range(100):
        dist.isend(torch.ones(1), rank() ^ 1, tag=tag).wait()
    assert all(work.wait() for work in works)
