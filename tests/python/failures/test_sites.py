"""The lines of the program that errors name."""

import ctypes
import os
import queue
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lines import check, line_of
from ranks import finish, scripts
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from world import FIRST, LAST, fails, meet, on_world, rank, set_timeout

import stretto

pytestmark = [pytest.mark.layouts("one host", "2+2"), pytest.mark.engines("ucx")]
on_one_host = pytest.mark.layouts("one host")
on_both_engines = pytest.mark.engines("ucx", "gloo")


def error_of(body):
    with pytest.raises(RuntimeError) as raised:
        body()
    return str(raised.value)


@pytest.mark.layouts("one host", "2+2", "a rank a host")
@pytest.mark.parametrize("count", [1, 1 << 20])
@on_world()
def test_a_mismatch_names_each_partys_line(count):
    def step():
        if rank() == LAST:
            work = dist.all_reduce(torch.ones(count), async_op=True)
            work.wait()
        stretto.all_reduce(torch.ones(count + 1))

    message = error_of(step)
    check(message.partition("\n")[0], r"but ranks 0-2 called all_reduce\(float32\[\d+\], sum\)$")
    check(
        message,
        f"\n  rank 3 called from {line_of(step, 'async_op')} in step\n",
        f"\n  ranks 0-2 called from {line_of(step, 'stretto.all_reduce')} in step$",
    )


@on_world()
def test_sizes_that_disagree_are_given_with_their_lines():
    def step():
        if rank() == LAST:
            dist.all_to_all_single(torch.ones(5), torch.ones(4), [2, 1, 1, 1], [1] * 4)
        dist.all_to_all_single(torch.ones(4), torch.ones(4))

    check(
        error_of(step),
        f"rank 3 called from {line_of(step, '[2, 1')}",
        f"ranks 0-2 called from {line_of(step, 'ones(4), torch.ones(4))')}",
    )


@on_both_engines
@on_world()
def test_a_receive_that_does_not_fit_names_the_line_of_the_send():
    def transfer():
        if rank() == FIRST:
            dist.send(torch.ones(3), LAST)
        else:
            dist.recv(torch.ones(4), FIRST)

    if rank() == FIRST:
        transfer()
    if rank() == LAST:
        check(
            error_of(transfer),
            f"rank 0 called from {line_of(transfer, 'dist.send')}",
            f"rank 3 called from {line_of(transfer, 'dist.recv')}",
        )


@on_one_host
@on_world()
def test_a_thread_is_named_and_its_name_stays_text():
    def save():
        errors.put(error_of(lambda: dist.broadcast(torch.ones(3), 0)))

    errors = queue.Queue()
    if rank() == LAST:
        threading.Thread(target=save, name="säver\n\x1b[2J\udc80" + "x" * 1000).start()
    else:
        errors.put(error_of(dist.barrier))
    message = errors.get()
    check(message, rf'rank 3 called from {line_of(save, "broadcast")} .*thread "säver\?\?\[2J\?x+"')
    assert len(message) < 700 and message.count("on thread") == 1


@on_one_host
@on_world()
def test_code_that_is_made_and_freed_at_run_time_is_named_rightly():
    def run_cell(name, blank_lines, count):
        source = "\n" * blank_lines + f"dist.all_reduce(torch.ones({count}))"
        exec(compile(source, name, "exec"))

    for cell in range(50):
        run_cell(f"<cell {cell:02}>", cell, 1)
    message = error_of(lambda: run_cell("größe\udcff\n.py", 70_000, 1 + rank() // 3))
    check(message, r"ranks 0-3 called from größe\?\?\.py:70001 in <module>$")


def look_alike_calls(steps):
    if rank() == FIRST:
        dist.broadcast(torch.ones(1), 0)  # The root.
    else:
        dist.broadcast(torch.empty(1), 0)
    dist.barrier()
    if rank() == LAST:
        dist.all_reduce(torch.ones(1))  # The surplus call.
    for _ in range(steps):
        dist.all_reduce(torch.ones(1))  # In the loop.


@on_both_engines
@pytest.mark.layouts("one host", "2+2", "a rank a host")
@on_world()
def test_a_late_error_shows_where_the_ranks_parted():
    def train():
        look_alike_calls(200)
        dist.barrier()

    check(
        error_of(train),
        'first parted in group "default_pg", call 1: '
        f"rank 0 called from {line_of(look_alike_calls, 'The root')}",
        'parted again in group "default_pg", call 3: '
        f"rank 3 called from {line_of(look_alike_calls, 'surplus')} in look_alike_calls; "
        f"ranks 0-2 called from {line_of(look_alike_calls, 'In the loop')}",
    )


@on_world()
def test_a_rank_that_is_left_alone_is_shown_where_the_ranks_parted():
    def train():
        look_alike_calls(3)
        dist.destroy_process_group()

    if rank() == LAST:
        check(error_of(train), "left the group", f"from {line_of(look_alike_calls, 'surplus')}")
    else:
        train()


@on_world()
def test_uses_of_one_helper_are_told_apart_by_their_callers():
    def mean(value):
        dist.all_reduce(torch.tensor(value))

    def step():
        if rank() == LAST:
            mean(1.0)
        mean(2.0)
        dist.barrier()

    check(
        error_of(step),
        f"first parted .*: rank 3 called from {line_of(mean, 'dist.')} in mean, "
        f"under {line_of(step, '1.0')} in step; ranks 0-2 .* under {line_of(step, '2.0')}",
    )


@on_world()
def test_ranks_that_have_never_parted_are_not_said_to_have():
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    assert "parted" not in error_of(lambda: dist.all_reduce(torch.ones(1 + rank())))


@on_world()
def test_uneven_data_under_ddp_names_ddp_and_join():
    def train():
        for _ in range(2 + (rank() == LAST)):
            model(torch.ones(2, 4)).sum().backward()
        dist.barrier()

    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    check(
        error_of(train),
        f"rank 3 called from {line_of(train, 'backward')} in train, through DDP\n",
        f"ranks 0-2 called from {line_of(train, 'barrier')} in train\n",
        "uneven data, use torch.distributed.algorithms.Join",
    )


@on_one_host
@on_world()
def test_ddps_constructor_has_a_cure_of_its_own():
    def wrap():
        return nn.parallel.DistributedDataParallel(nn.Linear(4, 1))

    message = error_of(wrap if rank() == LAST else dist.barrier)
    check(message, f"{line_of(wrap, 'nn.Linear')} in wrap, through DDP", "wrap the same model")
    assert "Join" not in message


@on_one_host
@on_world()
def test_a_call_of_fsdps_is_named_as_such():
    def evaluate():
        model(torch.ones(2, 4))

    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (4,)))
    message = error_of(evaluate if rank() == LAST else dist.barrier)
    check(message, f"{line_of(evaluate, 'model(')} in evaluate, through FSDP", "FSDP needs every")


def sleep_in_python():
    time.sleep(6)


def sleep_with_the_gil():
    ctypes.PyDLL(None).sleep(6)


def recurse(depth):
    return depth and recurse(depth - 1)


def make_and_free_frames():
    end = time.monotonic() + 4
    while time.monotonic() < end:
        recurse(300)


@on_both_engines
@pytest.mark.parametrize("load_batch", [sleep_in_python, sleep_with_the_gil])
@on_world()
def test_the_warning_and_the_error_show_where_an_absent_rank_is(load_batch, capfd):
    def step():
        if rank() == LAST:
            load_batch()
        else:
            dist.barrier()

    dist.all_reduce(torch.ones(1))
    set_timeout(3)
    if rank() == LAST:
        step()
        return
    stack = (
        "\n  rank 3 is now here, innermost frame first:"
        f"\n    {line_of(load_batch, '(6)')} in {load_batch.__name__}"
        f"\n    {line_of(step, 'load_batch')}"
    )
    waiting = f"\n  ranks 0-2 called from {line_of(step, 'barrier')} in step\n"
    check(error_of(step), stack, waiting, "rank 3 made its last call from .*test_sites.py")
    # The fixture has made the standard error a file.
    check(Path("/proc/self/fd/2").read_text(), f"(?s)has spent 1 s.*{stack}")


@on_one_host
@on_world()
def test_a_stack_that_changes_all_the_time_is_read_without_harm():
    groups = [dist.new_group() for _ in range(8)]
    if rank() == LAST:
        make_and_free_frames()
        return
    messages = []
    for group in groups:
        set_timeout(0.2, group)
        messages.append(error_of(lambda group=group: dist.barrier(group)))
    assert max(map(len, messages)) < 3000
    check("".join(messages), r"in recurse\n")


@on_one_host
@on_world()
def test_equal_stacks_are_shown_once_with_the_threads_that_run_the_program():
    def prefetch():
        time.sleep(6)  # A thread that polled would be at different lines on the ranks.

    if rank() != FIRST:
        threading.Thread(target=prefetch).start()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        sleep_in_python()
        return
    set_timeout(1)
    message = error_of(dist.barrier)
    check(message, "ranks 1-3 are now here", "and on another thread:\n(.*\n)*.* in prefetch")
    assert message.count("in sleep_in_python") == 1 and "Event.wait" not in message


@on_one_host
@on_world()
def test_a_timeout_quotes_the_argument_that_the_absent_rank_was_refused():
    set_timeout(1)
    if rank() == LAST:
        with pytest.raises(ValueError, match="band"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    meet("refused")
    if rank() != LAST:
        with fails("Its last error: all_reduce: the reduction band is not defined"):
            dist.all_reduce(torch.ones(1))


ENDINGS = {
    "uncaught": "load()",
    "finally": "try: load()\nfinally: dist.destroy_process_group(); time.sleep(2)",
    "sys.exit": "try: load()\nexcept ValueError: sys.exit(1)",
    "thread": "(thread := threading.Thread(target=load)).start(); thread.join()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_peers_exception_is_quoted(ending, tmp_path, monkeypatch):
    if "STRETTO_PRETEND_HOSTS" in os.environ:
        monkeypatch.setenv("STRETTO_PRETEND_HOSTS", "a,b")
    code = f"""
import threading
def load():
    raise ValueError("no such shard: \\x1b\\udc80" + "7" * 5000)
join()
dist.barrier()
if rank == 0:
    dist.barrier()
{ENDINGS[ending]}
"""
    with scripts(tmp_path, code) as processes:
        output = finish(processes[0])[1]
    check(
        output, r"  rank 1 raised ValueError: no such shard: \?\?7+\.\.\., at <string>:\d+ in load"
    )
    assert len(output) < 3000


@pytest.mark.layouts("one host", "2+2", "a rank a host")
@on_both_engines
@on_world(leavers={LAST: 1})
def test_the_exception_of_a_multiprocessing_worker_is_quoted():
    def load():
        raise KeyError("shard")

    if rank() == LAST:
        load()
    check(error_of(dist.barrier), f"rank 3 raised KeyError: 'shard', at {line_of(load, 'raise')}")
