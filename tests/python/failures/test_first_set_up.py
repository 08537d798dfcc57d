"""The world's own set-up, during which the hosts are not yet connected."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from world import (
    FIRST,
    KILLED,
    LAST,
    SIZE,
    arrive,
    die,
    fails,
    join,
    meet,
    on_world,
    rank,
    wait_for_ranks,
)

from stretto import _hosts

ACROSS_HOSTS = ("2+2", "3+1", "a rank a host")


def before_step(step, action):
    """Has `action` run before a step of connecting the hosts, in this rank only."""
    original = getattr(_hosts.Connector, step)

    def patched(*arguments):
        action()
        return original(*arguments)

    setattr(_hosts.Connector, step, patched)


@on_world(leavers={LAST: KILLED}, joined=False)
def test_a_rank_that_dies_while_another_is_still_absent_is_named():
    if rank() == FIRST:
        return wait_for_ranks("told", [1, 2])
    meet("about to join", [1, 2, LAST])
    if rank() == LAST:
        threading.Timer(3, die).start()
    with fails("set-up: rank 3 died"):
        join()
    arrive("told")


@pytest.mark.layouts(*ACROSS_HOSTS)
@pytest.mark.engines("gloo")
@pytest.mark.parametrize("step", ["__init__", "open_devices", "connect"])
@on_world(leavers={LAST: KILLED}, joined=False)
def test_a_rank_that_dies_while_the_hosts_connect_is_named(step):
    if rank() == LAST:
        before_step(step, die)
    with fails("set-up: rank 3 died"):
        join()


@pytest.mark.layouts("2+2")
@pytest.mark.engines("gloo")
@pytest.mark.parametrize("late", [FIRST, LAST])
@on_world(joined=False)
def test_a_rank_that_is_slow_to_connect_is_waited_for(late):
    delays = [6]  # The others have given up the first attempt, and closed their ports.
    if rank() == late:
        before_step("connect", lambda: time.sleep(delays.pop() if delays else 0))
    join()
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == SIZE


@pytest.mark.layouts(*ACROSS_HOSTS)
@on_world(joined=False)
def test_a_set_up_that_failed_can_be_tried_again_through_the_same_store(monkeypatch):
    with monkeypatch.context() as patch, fails("rank 3 could not connect"):
        if rank() == LAST:
            patch.setenv("GLOO_SOCKET_IFNAME", "missing0")
        join()
    # PyTorch names each world by a counter, which it resets when the world is destroyed.
    dist.distributed_c10d._world.group_count = 0
    join()
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == SIZE
