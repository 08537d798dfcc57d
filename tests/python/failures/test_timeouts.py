"""Ranks that are late, stopped or suspended."""

import os
import signal
import subprocess
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from world import (
    FIRST,
    LAST,
    all_but,
    arrive,
    fails,
    join,
    meet,
    on_world,
    post,
    rank,
    set_timeout,
    wait_for,
    wait_for_ranks,
)

import stretto

PUNCTUAL = all_but(LAST)


@on_world()
def test_a_timeout_names_the_absent_rank():
    set_timeout(2)
    if rank() != LAST:
        meet("ready", PUNCTUAL)
        with fails(r"timed out after 2 s in barrier\(\) waiting for rank 3\. Rank 3 "):
            dist.barrier()


@on_world()
def test_a_receive_from_any_source_that_times_out_names_a_rank_that_has_left():
    set_timeout(2)
    if rank() == LAST:
        dist.destroy_process_group()
    meet("destroyed")
    if rank() == FIRST:
        with fails("timed out after 2 s in recv.* Earlier, rank 3 left the group"):
            dist.recv(torch.ones(1))


@on_world()
def test_a_monitored_barrier_has_a_timeout_of_its_own():
    if rank() != LAST:
        with fails(r"timed out after 0.5 s in barrier\(\) waiting for rank"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.5))


@on_world()
def test_a_timeout_says_that_the_absent_rank_has_never_used_the_stream():
    set_timeout(2)
    if rank() != LAST:
        meet("ready", PUNCTUAL)
        with fails('stream "lonely" has never been used by rank 3'), stretto.Stream("lonely"):
            dist.barrier()


@on_world()
def test_a_set_up_that_times_out_names_the_absent_rank():
    if rank() != LAST:
        meet("ready", PUNCTUAL)
        with fails("set-up.*timed out after 2 s.* waiting for rank 3"):
            dist.new_group(timeout=timedelta(seconds=2))


@on_world()
def test_a_timeout_says_that_a_rank_is_stopped():
    set_timeout(2)
    if rank() == LAST:
        return
    (stopped,) = wait_for_ranks("finished", [LAST])
    if rank() == FIRST:
        os.kill(stopped, signal.SIGSTOP)
    meet("stopped", PUNCTUAL)
    with fails(r"waiting for rank 3\..* stopped"):
        dist.barrier()
    meet("timed out", PUNCTUAL)
    if rank() == FIRST:
        os.kill(stopped, signal.SIGCONT)


@on_world()
def test_a_waits_own_limit_outranks_the_groups_and_its_expiry_harms_nothing():
    set_timeout(1)
    if rank() == LAST:
        wait_for("expired")
        dist.send(torch.ones(1), FIRST)
    if rank() == FIRST:
        work = dist.irecv(x := torch.zeros(1), LAST)
        with fails("The call goes on"):
            work.wait(timedelta(seconds=1.3))
        post("expired")
        assert work.wait(timedelta(seconds=60))
        assert x.item() == 1


SHORT_SECONDS = 3


def a_collective():
    set_timeout(SHORT_SECONDS)
    dist.all_reduce(torch.ones(4))


def a_wait_with_a_limit():
    assert dist.barrier(async_op=True).wait(timedelta(seconds=SHORT_SECONDS))


def a_new_group():
    dist.new_group(timeout=timedelta(seconds=SHORT_SECONDS))


def the_worlds_set_up():
    join(SHORT_SECONDS)


def suspend_the_job(pids):
    """Returns after this process, too, has been stopped and resumed."""
    job = " ".join(map(str, [*pids, os.getpid()]))
    script = f"kill -STOP {job}; sleep {SHORT_SECONDS + 0.3}; kill -CONT {job}"
    subprocess.run(["sh", "-c", script], check=True)


@pytest.mark.parametrize(
    "wait", [a_collective, a_wait_with_a_limit, a_new_group, the_worlds_set_up]
)
@on_world(joined=False)
def test_time_spent_suspended_does_not_count(wait):
    if wait is not the_worlds_set_up:
        join()
    meet("ready")
    if rank() == LAST:
        pids = wait_for_ranks("waiting", PUNCTUAL)
        time.sleep(0.3)
        suspend_the_job(pids)
        time.sleep(0.2)  # The others look at their clocks before this rank arrives.
    arrive("waiting")
    wait()
