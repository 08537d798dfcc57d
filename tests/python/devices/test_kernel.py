"""Stretto's own all-reduce kernel, with its real source, on the simulated device's streams."""

import pytest
import scenarios
import torch
import torch.distributed as dist
from device_ranks import KERNELS
from lines import check
from scenarios import close, late, values
from simulated import each_timing, on_simulated, run_simulated, sim

import stretto


@each_timing
@on_simulated(3, environment=KERNELS)
def test_it_gives_the_bits_of_the_cpu(timing):
    scenarios.kernel_gives_the_bits_of_the_cpu("sim", counts=(1, 1001))
    assert sim.kernel_launches() == 12


@each_timing
@on_simulated(2, environment=KERNELS)
def test_it_reduces_ddps_buckets(timing):
    scenarios.ddp("sim")
    assert sim.kernel_launches() >= 3


@each_timing
@on_simulated(2, environment=KERNELS)
def test_launches_on_different_streams_never_overlap(timing):
    rank, inputs = dist.get_rank(), [values(peer, 6, 500) for peer in range(2)]
    rows = list(late(inputs[rank], "sim"))
    dist.all_reduce(rows.pop())
    works = []
    for number, row in enumerate(rows):
        # On rank 0 each blocking launch would overtake the asynchronous one before it.
        works.append(dist.all_reduce(row, async_op=number % 2 == 0))
        if rank == 1 and works[-1]:
            works[-1].wait()
    for work in filter(None, works):
        work.wait()
    close(torch.stack(rows), sum(inputs)[:5])


@on_simulated(2, timing="late side streams", environment=KERNELS)
def test_a_call_owns_its_tensor_until_its_wait_and_never_blocks_the_host():
    dist.all_reduce(torch.ones(1, device="sim"))
    gate, before = sim.Gate(), sim.reserved_bytes()
    for _ in range(8):
        dist.all_reduce(torch.ones(1000, device="sim"), async_op=True).wait()
    assert sim.reserved_bytes() - before == 4000 and sim.recorded_streams() == 0
    # Only rank 0 drops the work. If its memory were reused, rank 1 would get a wrong sum.
    work = dist.all_reduce(x := torch.ones(1000, device="sim"), async_op=True)
    assert not work.is_completed()
    if dist.get_rank() == 0:
        del work, x
    gate.open()
    if dist.get_rank() == 1:
        assert work.wait(dist.default_pg_timeout) and work.is_completed()
        assert x.cpu().eq(2).all() and work.result()[0] is x
    dist.barrier()


@on_simulated(2, environment=KERNELS, init={"bound": True})
def test_a_graph_is_replayed_beside_other_launches():
    x, other = torch.ones(2, 100, device="sim")
    sim.begin_capture()
    stretto.all_reduce(x, out=x)
    graph = sim.end_capture()
    for _ in range(3):
        work = dist.all_reduce(other, async_op=True)
        graph.replay()
        work.wait()
    assert x.cpu().eq(8).all() and other.cpu().eq(8).all()
    dist.destroy_process_group()


def replay_different_graphs():
    x = torch.ones(8 + dist.get_rank(), device="sim")
    sim.begin_capture()
    dist.all_reduce(x)
    sim.end_capture().replay()
    assert x.cpu().isnan().all()
    with pytest.raises(dist.DistBackendError, match="another count or dtype on its GPU than rank"):
        dist.barrier()


def test_graphs_that_differ_leave_nans_and_fail_the_group():
    printed = run_simulated(
        replay_different_graphs, [1, 1], environment=KERNELS, init={"bound": True}
    )
    check(printed[0], "exits with the status 1, because .* their graphs may differ")


def sum_without_the_kernel(obstacle):
    if obstacle == "peer access" and dist.get_rank() == 1:
        sim.refuse_peer_access()
    for _ in range(3):
        x = torch.ones(2, dtype=torch.int32 if obstacle == "dtype" else None, device="sim")
        if obstacle == "capture":
            sim.begin_capture()
            dist.all_reduce(x)
            sim.end_capture().replay()
            break
        dist.all_reduce(x)
    assert x.tolist() == [2, 2] and sim.kernel_launches() == 0


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("peer access", "on rank 1, the device has no peer access"),
        ("dtype", "it sums only float32, float16 and bfloat16"),
        ("hosts", "its ranks must be on one host"),
        ("capture", "it cannot be set up in a graph's capture"),
        ("setting", "it must be set on all ranks"),
    ],
)
def test_it_says_once_why_it_cannot_serve(obstacle, reason):
    settings = KERNELS | {"STRETTO_PRETEND_HOSTS": "a,b" if obstacle == "hosts" else ""}
    printed = run_simulated(
        sum_without_the_kernel,
        [0, 0],
        environment=[settings, {} if obstacle == "setting" else settings],
        arguments={"obstacle": obstacle},
    )
    check(printed[0], f'STRETTO_CUDA_KERNELS is set, but .*"default_pg".*: {reason}')
    assert "".join(printed).count("stretto:") == 1


def leave_with_a_launch_in_flight():
    dist.all_reduce(x := torch.ones(4, device="sim"))
    if dist.get_rank() == 0:
        sim.sleep(1.0)
    dist.all_reduce(x)
    assert dist.get_rank() == 0 or x.tolist() == [4] * 4


def test_a_rank_finishes_its_launches_before_it_exits():
    run_simulated(leave_with_a_launch_in_flight, [0, 0], environment=KERNELS)
