"""How the others read a rank's exit, and what an exit leaves behind."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from endings import ENDINGS, end
from ranks import finish, run, scripts
from world import (
    FIRST,
    LAST,
    fails,
    on_world,
    rank,
    run_world,
    wait_until_gone,
)

CLEAN = r"exited(?! with an error)"
NOT_CLEAN = "exited with an error"


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_forked_workers_exit_is_clean_only_with_status_0(ending):
    status = ENDINGS[ending]

    def body():
        if rank() == LAST:
            end(ending)
            return
        with fails(f"rank 3 {NOT_CLEAN if status else CLEAN}"):
            dist.barrier()

    run_world(body, leavers={LAST: status})


@pytest.mark.parametrize("ending", ["sys.exit(1)", "an exception"])
def test_an_exit_with_an_error_ends_a_receive_from_any_source(ending):
    def body():
        if rank() == LAST:
            end(ending)
        if rank() == FIRST:
            with fails(f"rank 3 {NOT_CLEAN}"):
                dist.recv(torch.ones(1))

    run_world(body, leavers={LAST: 1})


@on_world(leavers={LAST: 0})
def test_a_clean_exit_leaves_a_receive_from_any_source_to_the_others():
    if rank() == FIRST:
        assert dist.recv(torch.ones(1)) == 1
    if rank() == 1:
        wait_until_gone(LAST)
        dist.send(torch.ones(1), FIRST)


@pytest.mark.layouts("one host", "a rank a host")
@pytest.mark.parametrize("launcher", ["script", "spawn"])
def test_an_interpreters_exit_is_clean_only_with_status_0(tmp_path, launcher):
    done = run(sys.executable, Path(__file__).with_name("endings.py"), launcher, tmp_path)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    for number, (ending, status) in enumerate(ENDINGS.items(), start=1):
        fate = "exited with an error" if status else "exited"
        assert f"rank {number} {fate}, so barrier() cannot finish" in seen[ending], seen[ending]
    assert "exited with an error" in seen["receive"]


@on_world(leavers={LAST: 1})
def test_a_send_outlives_its_sender_and_an_exception_counts_as_a_crash():
    if rank() == LAST:
        dist.send(torch.full((100,), 7.0), FIRST)
        end("an exception")
    if rank() == FIRST:
        wait_until_gone(LAST)
        x = torch.zeros(100)
        assert dist.recv(x) == LAST
        assert x.eq(7).all()
        with fails(f"rank 3 {NOT_CLEAN}"):
            dist.recv(x)


@pytest.mark.layouts("one host", "a rank a host")
def test_exit_is_clean_with_work_in_flight_a_blocked_thread_and_a_late_handler(tmp_path):
    code = """
        import atexit, threading
        atexit.register(lambda: (dist.all_reduce(x := torch.ones(1)), print("late", x.item())))
        join()
        other = dist.new_group()
        never_sent = (torch.ones(1), 1 - rank, other)
        threading.Thread(target=dist.recv, args=never_sent, daemon=True).start()
        dist.irecv(torch.ones(1), 1 - rank)
        dist.all_reduce(torch.ones(5_000_000), async_op=True).get_future().then(lambda f: f.value())
        if rank == 0:
            dist.barrier(other, async_op=True).get_future().then(lambda f: None)
    """
    with scripts(tmp_path, code) as ranks:
        for process in ranks:
            status, output = finish(process)
            assert (status, output.splitlines()[0]) == (0, "late 2.0"), output
