"""Faults in calls on a device, whose backend checks nothing and never blocks the host."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import scenarios
import torch
import torch.distributed as dist
from device_ranks import KERNELS, check_failed
from lines import line_of
from ranks import ROOT, finish, scripts
from scenarios import forwarder
from simulated import built, run_simulated

import stretto

FAILED, KILLED = 1, -signal.SIGKILL
with_and_without_kernel = pytest.mark.parametrize(
    "environment", [{}, KERNELS], ids=["nccl", "kernel"]
)


def ones(count=1, **options):
    return torch.ones(count, device="sim", **options)


def wait_for_failure():
    """A stream that is stuck goes on once its call has been aborted."""
    with pytest.raises(dist.DistBackendError):
        torch.accelerator.synchronize()
        while True:
            dist.all_reduce(torch.ones(1))
            time.sleep(0.05)


@with_and_without_kernel
def test_a_mismatch_fails_the_next_barrier_and_the_cpu_and_the_exit(environment):
    printed = run_simulated(
        scenarios.mismatch_before_a_checkpoint,
        [FAILED] * 2,
        environment=environment,
        arguments={"device": "sim"},
    )
    check_failed(printed, 'stretto: group "default_pg" on sim, call 2: ')


def differ(kind):
    is_odd = dist.get_rank() == 2
    dist.all_to_all_single(ones(3), ones(3))
    with contextlib.suppress(dist.DistBackendError):
        if kind == "reduction":
            dist.all_reduce(ones(), dist.ReduceOp.MAX if is_odd else dist.ReduceOp.SUM)
        elif kind == "splits":
            dist.all_to_all_single(ones(6), ones(6), [2, 2, 2], [1, 3, 2] if is_odd else [2, 2, 2])
        elif dist.get_rank() != 0:
            (dist.irecv(ones(4), 1) if is_odd else dist.isend(ones(3), 2)).wait()
    wait_for_failure()


@pytest.mark.parametrize("hosts", ["", "a,b,b"])
@pytest.mark.parametrize(
    ("kind", "words", "line"),
    [
        ("reduction", r"rank 2 called all_reduce\(float32\[1\], max\), but ranks 0-1", "MAX"),
        ("splits", "call 2: .* rank 2 sends 1 elements to rank 0, but rank 0 expects 2", "[1, 3"),
        ("transfer", r"rank 1 called send\(float32\[3\], to rank 2\), but rank 2 called", "irecv"),
    ],
    ids=["reduction", "splits", "transfer"],
)
def test_a_mismatch_is_named_with_its_line(kind, words, line, hosts):
    settings = {"STRETTO_PRETEND_HOSTS": hosts}
    printed = run_simulated(differ, [FAILED] * 3, environment=settings, arguments={"kind": kind})
    check_failed(printed, words, f"called from {line_of(differ, line)} in differ")


def differ_in_a_subgroup():
    pair = dist.new_group([1, 2], backend="stretto", group_desc="pair")
    if dist.get_rank() != 0:
        dist.all_reduce(ones(dist.get_rank()), group=pair)
    if dist.get_backend() == "stretto":
        with pytest.raises(dist.DistBackendError, match='group "pair" on sim, call 1'):
            dist.barrier()


@pytest.mark.parametrize("world", ["stretto", "gloo"])
def test_a_mismatch_in_a_subgroup_fails_its_world_if_that_is_strettos(world):
    exit_codes = [FAILED if world == "stretto" else 0, FAILED, FAILED]
    printed = run_simulated(differ_in_a_subgroup, exit_codes, init={"backend": world})
    check_failed(printed[1:], r"rank 1 called all_reduce\(float32\[1\], sum\), but rank 2 called")


@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()", "os._exit(0)"])
def test_a_script_whose_last_call_differs_cannot_exit_with_0(ending, tmp_path):
    code = f"""
        sys.path += [{str(ROOT / "tests/python")!r}, {str(ROOT / "tests/python/devices")!r}]
        import simulated
        simulated.start_device({str(built())!r}, "one queue")
        join()
        dist.barrier()
        dist.all_reduce(x := torch.ones(1 + rank, device="sim"))
        x.cpu()
        {ending}
    """
    with scripts(tmp_path, code) as ranks:
        statuses, printed = zip(*map(finish, ranks), strict=True)
    assert statuses == (FAILED, FAILED), printed
    check_failed(printed, r"rank 0 called all_reduce\(float32\[1\], sum\), but rank 1 called")


def differ_from_a_rank_that_has_left(pids):
    dist.all_gather_object(pids, os.getpid())
    dist.all_reduce(ones())
    if dist.get_rank() == 0:
        dist.broadcast(ones(3), 0, async_op=True)
        return
    while os.path.exists(f"/proc/{pids[0]}"):  # noqa: PTH110
        time.sleep(0.05)
    dist.broadcast(ones(4), 0, async_op=True)


def test_a_call_is_compared_with_that_of_a_rank_that_has_left():
    printed = run_simulated(
        differ_from_a_rank_that_has_left, [0, FAILED], arguments={"pids": [0, 0]}
    )
    check_failed(printed[1:], "rank 0 and rank 1 made different calls, up to call 2")


@with_and_without_kernel
def test_a_killed_rank_is_named_and_frees_the_streams(environment):
    printed = run_simulated(
        scenarios.killed_rank,
        [FAILED, KILLED, FAILED],
        environment=environment,
        arguments={"device": "sim"},
    )
    check_failed(printed[::2], "rank 1 died")


def use_groups_in_opposite_orders(async_op):
    side = dist.new_group(group_desc="side")
    for groups in ([None, side], [side, None] if dist.get_rank() else [None, side]):
        for group in groups:
            work = dist.all_reduce(ones(), group=group, async_op=async_op)  # The call.
            if async_op:
                work.wait()
    wait_for_failure()


@with_and_without_kernel
@pytest.mark.parametrize("async_op", [False, True])
def test_groups_in_opposite_orders_are_a_deadlock(async_op, environment):
    printed = run_simulated(
        use_groups_in_opposite_orders,
        [FAILED] * 2,
        timing="late compute",
        environment=environment,
        arguments={"async_op": async_op},
    )
    check_failed(
        printed,
        'stretto: deadlock: rank 0 waits in group "default_pg" on sim, call 2: .* group "side"',
        f"called from {line_of(use_groups_in_opposite_orders, 'The call')}",
    )


def lose_a_rank_before_the_first_call():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 died"):
        dist.all_reduce(ones())
    assert forwarder("sim").inner is None


def test_nothing_starts_to_connect_while_a_rank_is_missing():
    check_failed(run_simulated(lose_a_rank_before_the_first_call, [FAILED, KILLED])[:1])


def go_to_a_barrier_too_soon():
    dist.all_reduce(ones())
    with pytest.raises(dist.DistBackendError):
        if dist.get_rank() == 0:
            dist.all_reduce(x := ones())
            x.cpu()
        dist.barrier()


@with_and_without_kernel
def test_a_barrier_in_place_of_a_call_on_the_device_is_a_mismatch(environment):
    printed = run_simulated(go_to_a_barrier_too_soon, [FAILED] * 2, environment=environment)
    check_failed(printed, r"rank 0 called all_reduce.*, but rank 1 called barrier\(\)")


def leave_out_a_call():
    dist.all_reduce(ones())
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    if dist.get_rank() == 0:
        dist.all_reduce(ones(2))
    while forwarder("sim").get_error().name == "SUCCESS":
        time.sleep(0.05)
    assert forwarder("sim").get_error().name == "TIMEOUT"
    torch.accelerator.synchronize()


@with_and_without_kernel
def test_an_absent_rank_is_named_at_the_timeout(environment):
    printed = run_simulated(leave_out_a_call, [FAILED] * 2, environment=environment)
    check_failed(
        printed,
        r"rank 0 timed out after 3 s in all_reduce.* waiting for rank 1",
        'as call 1 of "default_pg" on sim',
    )


def break_the_backend(is_thrown):
    dist.all_reduce(ones())
    dist.barrier()
    if dist.get_rank() == 1:
        forwarder("sim").break_down()
        with pytest.raises(dist.DistBackendError) if is_thrown else contextlib.nullcontext():
            assert not is_thrown or dist.all_reduce(ones())
    wait_for_failure()


@pytest.mark.parametrize(
    ("is_thrown", "words"),
    [(True, "got an error from its device's backend: simccl's network"), (False, "saw its device")],
)
def test_an_error_of_the_inner_backend_fails_all_ranks(is_thrown, words):
    printed = run_simulated(break_the_backend, [FAILED] * 2, arguments={"is_thrown": is_thrown})
    check_failed(printed, f'group "default_pg": rank 1 {words}')


def fail_on_the_cpu():
    dist.all_reduce(ones())
    if dist.get_rank() == 0:
        dist.all_reduce(ones())
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    torch.accelerator.synchronize()
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(float32\[2\]"):
        dist.all_reduce(ones())


def test_a_failure_on_the_cpu_aborts_the_device():
    check_failed(run_simulated(fail_on_the_cpu, [FAILED] * 2))


def start_anew(store):
    rank = dist.get_rank()
    scenarios.mismatch_before_a_checkpoint("sim")
    dist.init_process_group("stretto", f"file://{store}", rank=rank, world_size=2)
    scenarios.collectives("sim")


def test_a_program_that_catches_the_error_and_starts_anew_may_succeed(tmp_path):
    run_simulated(start_anew, [0, 0], arguments={"store": tmp_path / "second"})


def go_on_after_a_death(how):
    dist.all_reduce(x := ones())
    assert x.item() == 3
    dist.barrier()
    if dist.get_rank() == 0:
        for peer in (1, 2):
            dist.recv(torch.ones(1), peer)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 0 died"):
        dist.send(torch.ones(1), 0)
        dist.all_reduce(ones())
        dist.barrier()
    assert stretto.failure().ranks == [0]
    group = stretto.shrink() if how == "shrink" else dist.shrink_group([0])
    dist.all_reduce(x := ones(), group=group)
    dist.all_reduce(y := torch.ones(1), group=group)
    assert (x.item(), y.item()) == (2, 2)
    dist.barrier(group)


@pytest.mark.parametrize("how", ["shrink", "shrink_group"])
@pytest.mark.parametrize("bound", [False, True])
def test_a_shrunk_group_serves_the_device_and_may_succeed(how, bound):
    run_simulated(
        go_on_after_a_death, [KILLED, 0, 0], init={"bound": bound}, arguments={"how": how}
    )


def abort_a_subgroup():
    side = dist.new_group()
    dist.all_reduce(ones(), group=side)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), side)
    if dist.get_rank() == 0:
        dist.all_reduce(ones(), group=side)
    else:
        while forwarder("sim", side).get_error().name == "SUCCESS":
            time.sleep(0.05)
        time.sleep(0.2)
    dist.distributed_c10d._abort_process_group(side)
    time.sleep(4)  # The aborted call would time out now.
    dist.all_reduce(x := ones())
    assert x.item() == 2
    # The faster rank's abort would cut the other's all-reduce short.
    store = dist.distributed_c10d._get_default_store()
    store.set(f"checked {dist.get_rank()}", "")
    store.wait(["checked 0", "checked 1"])
    dist.distributed_c10d._abort_process_group()


def test_the_programs_own_abort_is_no_failure():
    run_simulated(abort_a_subgroup, [0, 0])


def fail_without_using_the_device():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 died"):
        dist.barrier()
    time.sleep(3)
    print("done", file=sys.stderr)


def test_a_program_that_stays_on_the_cpu_fails_as_it_does_without_a_device():
    assert run_simulated(fail_without_using_the_device, [0, KILLED])[0] == "done\n"
