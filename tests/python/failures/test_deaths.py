"""Ranks that are killed, or leave, while others need them."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from world import (
    FIRST,
    KILLED,
    LAST,
    all_but,
    arrive,
    die,
    fails,
    join,
    meet,
    on_world,
    post,
    rank,
    run_world,
    wait_for,
    wait_for_ranks,
    wait_until_gone,
)

SURVIVORS = all_but(LAST)


@on_world(leavers={LAST: KILLED})
def test_a_killed_rank_is_named_though_its_loader_lives_and_survivors_go_on():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    batches = iter(torch.utils.data.DataLoader(torch.ones(100, 2), num_workers=1))
    loss = model(next(batches)).sum()
    meet("forward is over")
    if rank() == LAST:
        die()
    with pytest.raises(RuntimeError, match="rank 3 died"):
        loss.backward()
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(SURVIVORS))
    assert x.item() == 3


WAITS = {
    "a small collective": lambda: dist.barrier(),
    "a large collective": lambda: dist.all_reduce(torch.ones(1_000_000)),
    "a future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "a receive": lambda: dist.recv(torch.ones(1), LAST),
    "a receive from any source": lambda: dist.recv(torch.ones(1)),
    "a large send": lambda: dist.send(torch.ones(4_000_000), LAST),
}


def die_while_the_others_wait():
    wait_for_ranks("waiting", SURVIVORS)
    time.sleep(0.1)
    die()


@pytest.mark.parametrize("name", WAITS)
@on_world(leavers={LAST: KILLED})
def test_a_death_ends_any_wait(name):
    if rank() == LAST:
        die_while_the_others_wait()
    arrive("waiting")
    with fails(r"rank 3 died \(killed or crashed\)"):
        WAITS[name]()


@pytest.mark.parametrize("moment", ["before", "while the others wait"])
@on_world(leavers={LAST: KILLED})
def test_new_group_names_a_rank_that_died_without_calling_it(moment):
    if rank() == LAST and moment == "before":
        die()
    if rank() == LAST:
        die_while_the_others_wait()
    if moment == "before":
        wait_until_gone(LAST)
    arrive("waiting")
    with fails("set-up: rank 3 died"):
        dist.new_group()
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(SURVIVORS))
    assert x.item() == 3


@on_world(leavers={LAST: KILLED})
def test_a_rank_that_dies_inside_new_group_is_named_on_all_and_on_a_late_rank():
    if rank() == LAST:
        threading.Timer(0.3, die).start()
    if rank() == 1:
        wait_until_gone(LAST)
    with fails("rank 3 died"):
        # The set-up may succeed, since the dead rank had done its part.
        dist.barrier(dist.new_group())


@on_world(leavers={LAST: 0})
def test_new_group_names_a_rank_that_has_exited():
    if rank() != LAST:
        with fails(r"rank 3 exited(?! with an error)"):
            dist.new_group()


@on_world()
def test_new_group_names_a_rank_that_has_destroyed_the_world():
    if rank() == LAST:
        dist.destroy_process_group()
    else:
        with fails("rank 3 left the group"):
            dist.new_group()


@on_world()
def test_a_call_names_a_rank_that_has_destroyed_the_group():
    group = dist.new_group()
    meet("made")
    if rank() == LAST:
        dist.destroy_process_group(group)
    else:
        with fails("rank 3 left the group"):
            dist.barrier(group)
    dist.barrier()


def test_the_stores_own_rank_is_named_when_it_dies_during_a_later_set_up():
    def body():
        if rank() == FIRST:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            post("port", str(store.port))
        else:
            store = dist.TCPStore("127.0.0.1", int(wait_for("port")))
        join(store=store)
        meet("joined")
        if rank() == FIRST:
            # This child keeps the store's sockets open, so a request would never be answered.
            if os.fork() == 0:
                wait_for_ranks("finished", all_but(FIRST))
                os._exit(0)
            die()
        with fails("set-up: rank 0 died"):
            dist.new_group()

    run_world(body, leavers={FIRST: KILLED}, joined=False)
