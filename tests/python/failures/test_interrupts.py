"""Aborts, signals, forks, and groups that are destroyed with work in flight."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from world import (
    FIRST,
    LAST,
    SIZE,
    fails,
    join,
    meet,
    on_world,
    post,
    rank,
    wait_for,
)

import stretto


@on_world()
def test_abort_releases_waiters_and_the_world_can_be_made_again():
    if rank() == LAST:
        threading.Timer(0.1, dist.group.WORLD.abort).start()
    with fails("aborted by rank 3"):
        dist.recv(torch.ones(1), (rank() + 1) % SIZE)
    meet("released")
    for _same_keys_each_time in range(3):
        dist.destroy_process_group()
        join()
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == SIZE


WAITS = {
    "a blocking call": lambda: dist.all_reduce(torch.ones(1)),
    "a handle": lambda: dist.barrier(async_op=True).wait(),
    "a receive": lambda: dist.irecv(torch.ones(1), LAST).wait(),
    "a future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "set-up": dist.new_group,
}


@pytest.mark.parametrize("name", WAITS)
@on_world()
def test_ctrl_c_ends_any_wait(name):
    if rank() == FIRST:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                WAITS[name]()
            finally:
                time.sleep(0.01)  # A future reports its error first.


def when_waiting(handler):
    """Runs the handler for a signal that comes while the next call waits."""
    signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.3)


@on_world()
def test_a_signal_handler_may_call_while_the_program_waits():
    inner, outer = torch.tensor([10]), torch.tensor([1])

    def handler():
        post("in the handler")
        dist.all_reduce(inner)

    if rank() == FIRST:
        when_waiting(handler)
        dist.all_reduce(outer)
    else:
        wait_for("in the handler")
        dist.all_reduce(outer)
        dist.all_reduce(inner)
    assert (outer.item(), inner.item()) == (SIZE, 10 * SIZE)


class PreemptedError(Exception):
    pass


@pytest.mark.parametrize(
    ("name", "raises"),
    [
        ("a blocking call", True),
        ("a blocking call", False),
        ("a handle", True),
        ("a receive", True),
        ("set-up", True),
        ("set-up", False),
    ],
)
@on_world()
def test_a_signal_handler_may_destroy_the_group_while_the_program_waits(name, raises):
    def handler():
        dist.destroy_process_group()
        if raises:
            raise PreemptedError

    if rank() == FIRST:
        with pytest.raises(PreemptedError if raises else dist.DistBackendError):
            when_waiting(handler)
            WAITS[name]()
        post("destroyed")
    else:
        wait_for("destroyed")
        with fails("rank 0 (left the group|gave up)|aborted by rank 0"):
            dist.recv(torch.ones(1), FIRST)


@on_world()
def test_a_forked_child_gets_an_error_and_harms_nothing():
    x = stretto.empty(100).fill_(1)
    if (child := os.fork()) == 0:
        try:
            dist.all_reduce(x.add_(5))
        except dist.DistBackendError as error:
            dist.destroy_process_group()
            os._exit(int("forked child" not in str(error)))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    dist.all_reduce(x)
    assert x.eq(SIZE).all()


@on_world()
def test_destroying_a_group_finishes_its_collectives_for_a_late_peer():
    if rank() == LAST:
        time.sleep(1.5)
    dist.all_reduce(x := torch.ones(1_000_000), async_op=True)
    dist.destroy_process_group()
    assert x.eq(SIZE).all()
