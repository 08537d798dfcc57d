"""What the watcher reports about faults in calls that other backends carry.

On the backend "forwarded", a "stretto" group passes all calls on to Gloo. A fault then fails the
group. The process exits with the status 1, by itself or because Gloo cannot be aborted.
"""

import contextlib
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from lines import check, line_of
from ranks import LOOPBACK, run
from test_mismatches import MISMATCHES, message_sizes
from torch import nn
from watched import ABORTED, needs_hooks, run_watched, wait_until_printed
from world import FIRST, KILLED, LAST, SIZE, die

import stretto

pytestmark = [needs_hooks, pytest.mark.layouts("one host", "2+2"), pytest.mark.engines("ucx")]
on_one_host = pytest.mark.layouts("one host")
ALL_ABORTED = [ABORTED] * SIZE


class AnyFailure:
    def __eq__(self, exit_code):
        return exit_code not in (None, 0)


def hang():
    """Only a group that forwards can tell the program that it has failed."""
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    while not stretto.serves() or backend.get_error().name == "SUCCESS":
        time.sleep(0.05)


def check_all(printed, *patterns):
    for text in printed:
        # Only a group that forwards names the device and the reduction.
        check(text.replace(" on cpu, ", ", ").replace(", sum)", ")"), *patterns)


@pytest.mark.parametrize("backend", ["gloo", "late", "forwarded"])
@pytest.mark.parametrize("kind", ["operation", "count", "dtype", "root"])
def test_a_mismatch_is_reported_on_every_rank(kind, backend):
    def step(rank):
        dist.all_reduce(torch.ones(1))
        tensor = torch.ones(
            4 if kind == "count" else 3, dtype=torch.int32 if kind == "dtype" else None
        )
        # Gloo may raise, or end the process, as soon as the sizes differ.
        with contextlib.suppress(RuntimeError):
            if rank != LAST:
                dist.broadcast(torch.ones(3), 0)  # The usual call.
            elif kind == "operation":
                dist.all_reduce(tensor)
            else:
                dist.broadcast(tensor, int(kind == "root"))
        hang()

    odd_call = "all_reduce(tensor" if kind == "operation" else "broadcast(tensor"
    check_all(
        run_watched(step, ALL_ABORTED, backend=backend),
        r'stretto: group "default_pg", call 2: rank 3 called \w+\(\w+\[\d\].*\), '
        r"but ranks 0-2 called broadcast\(float32\[3\], root 0\)",
        f"\n  rank 3 called from {line_of(step, odd_call)} in step\n",
        f"\n  ranks 0-2 called from {line_of(step, 'usual')} in step\n",
        *[] if backend == "forwarded" else [r"STRETTO_WATCH=abort ends rank \d"],
    )


@on_one_host
# Gloo pairs sends and receives by their tags, so they are not compared.
@pytest.mark.parametrize("call", [call for call in MISMATCHES if call is not message_sizes])
def test_each_kind_of_mismatch_fails_a_group_that_forwards(call):
    def step(rank):
        dist.barrier()
        with contextlib.suppress(RuntimeError):
            call(odd=rank == LAST)
        hang()

    # Where sizes differ, Gloo may end a process before the others have made their calls.
    printed = run_watched(step, [AnyFailure()] * SIZE, backend="forwarded")
    check(
        "".join(printed), r"call 2: (.* called .*, but .* called|the sizes in all_to_all disagree)"
    )


@on_one_host
@pytest.mark.parametrize("backend", ["gloo", "forwarded"])
def test_a_mismatch_that_does_not_hang_fails_a_job_that_ends_at_once(backend):
    def step(rank):
        dist.broadcast(torch.ones(3, dtype=torch.int32 if rank else None), 0)

    check_all(
        run_watched(step, [ABORTED] * 2, backend=backend), "STRETTO_LOOSE_DTYPES=1 allows this"
    )


@on_one_host
def test_a_mismatch_is_found_while_another_rank_is_late():
    def step(rank):
        if rank != FIRST:
            dist.all_reduce(torch.ones(1 + (rank == LAST)))
        hang()

    check_all(run_watched(step, ALL_ABORTED, backend="late"), "rank 3 called .* but ranks 1-2")


@on_one_host
def test_a_receive_on_a_stream_is_compared_with_its_send():
    def step(rank):
        _work = dist.irecv(torch.ones(4), 0) if rank else dist.isend(torch.ones(3), 1)
        hang()

    check_all(
        run_watched(step, [ABORTED] * 2, backend="late"),
        r"rank 0 called send\(float32\[3\], to rank 1\), but rank 1 called recv\(float32\[4\]",
    )


def test_a_report_shows_where_the_ranks_parted():
    def step(rank):
        if rank == LAST:
            dist.all_reduce(torch.ones(1))  # The surplus call.
        for _ in range(50):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.02)
        dist.barrier()

    check_all(
        run_watched(step, ALL_ABORTED),
        f"first parted in .* call 1: rank 3 called from {line_of(step, 'surplus')}",
    )


def opposite_orders(rank, is_connected=False, **options):
    side = dist.new_group(group_desc="side")
    for group in (None, side) if is_connected else ():
        dist.barrier(group)
    groups = [side, None] if rank == LAST else [None, side]
    return [dist.all_reduce(torch.ones(1), group=group, **options) for group in groups]


@pytest.mark.parametrize(
    ("backend", "async_op"),
    [("gloo", False), ("late", False), ("late", True), ("forwarded", False)],
)
def test_groups_in_different_orders_are_a_deadlock(backend, async_op):
    def step(rank):
        _works = opposite_orders(rank, is_connected=backend == "forwarded", async_op=async_op)
        hang()  # On the late backend, no thread is blocked in a call.

    check_all(
        run_watched(step, ALL_ABORTED, backend=backend),
        r'stretto: deadlock: rank . waits in group "default_pg", call .: all_reduce\(float32\[1\]\)'
        r', for rank 3; rank 3 waits in group "side", call .',
        f"called from {line_of(opposite_orders, 'all_reduce')}",
    )


@on_one_host
def test_a_deadlock_is_found_through_ddp():
    def train(rank):
        metrics = dist.new_group()
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        for step in range(5):
            (loss := model(torch.ones(2, 4)).sum()).backward()
            if rank == FIRST and step == 3:
                dist.all_reduce(loss.detach(), group=metrics)

    check_all(
        run_watched(train, [ABORTED] * 2),
        "stretto: deadlock: ",
        f"rank 0 called from {line_of(train, 'group=metrics')}",
        f"rank 1 called from {line_of(train, 'backward')} in train, through DDP",
    )


@on_one_host
@pytest.mark.parametrize("backend", ["gloo", "forwarded"])
def test_receives_that_wait_for_each_other_are_a_deadlock(backend):
    def step(rank):
        dist.barrier()
        dist.recv(torch.ones(1), (rank + 1) % 3, dist.new_group())  # The world is not stuck.

    printed = run_watched(step, [ABORTED] * 3, backend=backend)
    check_all(printed, "deadlock: rank 0 waits in .*recv.*; rank 1 .*; rank 2 waits")


@pytest.mark.engines("ucx", "gloo")
@pytest.mark.parametrize("backend", ["gloo", "late", "forwarded"])
@pytest.mark.parametrize("victim", [FIRST, LAST])
def test_a_dead_rank_is_named(victim, backend):
    if backend == "late" and torch.__version__ < "2.15":
        pytest.skip("C++ cannot ask a Work that is written in Python whether it has ended")

    def step(rank):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        time.sleep(3)  # The watcher is being set up.
        if rank == victim:
            die()
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(2))
        hang()

    exit_codes = [KILLED if rank == victim else ABORTED for rank in range(SIZE)]
    printed = run_watched(step, exit_codes, backend=backend)
    del printed[victim]
    check_all(
        printed,
        rf"call 2: rank {victim} died \(killed or crashed\), so all_reduce\(float32\[2\]\) cannot",
        f"called from {line_of(step, 'ones(2)')}",
    )


@on_one_host
def test_a_rank_that_dies_after_it_has_issued_all_its_calls_is_named():
    def step(rank):
        dist.all_reduce(torch.ones(1))
        time.sleep(3)
        if rank == 1:
            die()
        hang()  # As in `loss.item()`, where the call may never have ended.

    printed = run_watched(step, [ABORTED, KILLED], backend="late")
    check(printed[0], "stretto: rank 1 died", f"rank 0 called from {line_of(step, 'all_reduce')}")


@pytest.mark.parametrize("backend", ["gloo", "late", "forwarded"])
def test_the_exception_of_a_rank_that_has_exited_is_quoted(backend):
    def step(rank):
        dist.barrier(async_op=True).wait()
        if rank == FIRST:
            raise KeyError("shard")
        with contextlib.suppress(RuntimeError):
            dist.barrier()
        hang()

    printed = run_watched(step, [1] + [ABORTED] * 3, backend=backend)
    check_all(printed[1:], "rank 0 exited with an error", "rank 0 raised KeyError: 'shard', at")


@pytest.mark.parametrize("backend", ["gloo", "late", "forwarded"])
def test_an_absent_rank_is_shown_with_its_stack_and_the_job_goes_on(backend):
    def load_batch():
        time.sleep(7)

    def step(rank):
        dist.barrier(async_op=True).wait()
        if rank == LAST:
            load_batch()
        dist.all_reduce(torch.ones(1))
        dist.barrier(async_op=True).wait()

    printed = run_watched(step, [0] * SIZE, backend=backend, timeout=12)
    check_all(
        printed[:LAST],
        r"call 2: rank . has spent 4 s in all_reduce\(float32\[1\]\) waiting for rank 3\.",
        f"rank 3 is now here, innermost frame first:\n    {line_of(load_batch, 'sleep')}",
    )
    assert [text.count("stretto:") for text in printed] == [1, 1, 1, 0]


@on_one_host
def test_another_rank_takes_over_from_a_judge_that_is_stopped():
    def step(rank):
        dist.all_gather_object(pids := [0, 0], os.getpid())
        time.sleep(2)
        if rank == FIRST:
            os.kill(os.getpid(), signal.SIGSTOP)
        work = dist.barrier(async_op=True)
        if rank != FIRST:
            wait_until_printed(r"waiting for rank 0\. Rank 0 \(pid \d+\) is stopped")
            os.kill(pids[0], signal.SIGCONT)
        work.wait()

    run_watched(step, [0, 0], timeout=21)


@on_one_host
def test_without_abort_a_deadlock_is_only_printed():
    def step(rank):
        opposite_orders(LAST * rank)
        wait_until_printed("deadlock: ")
        time.sleep(0.5)

    printed = run_watched(step, [0, 0], backend="late", aborts=False)
    assert [text.count("deadlock: ") for text in printed] == [1, 1]


CRASH = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1000 if dist.get_rank() else 2))
"""


def test_a_mismatch_that_makes_gloo_end_the_process_is_reported_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(CRASH)
    hosts = "a,b" if "STRETTO_PRETEND_HOSTS" in os.environ else ""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    done = run(*torchrun, script, env={"STRETTO_WATCH": "1", "STRETTO_PRETEND_HOSTS": hosts})
    check(
        done.stderr,
        r"call 1: rank 0 called all_reduce\(float32\[2\]\), but rank 1 called all_reduce",
        "ranks 0-1 called from train.py:4 in <module>",
    )
