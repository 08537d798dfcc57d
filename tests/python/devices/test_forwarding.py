"""A group's calls on a device behave as they would under its inner backend alone."""

import json
import os
import re
import sys
import threading
import time
from datetime import timedelta

import pytest
import scenarios
import torch
import torch.distributed as dist
from ranks import all_gather_single, on_ranks, run
from scenarios import close, forwarder, late, values
from simulated import each_timing, on_simulated, run_simulated, sim
from test_trace import stretto as command
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stretto
from stretto import _devices


@each_timing
@on_simulated(3)
def test_collectives_and_batched_sends(timing):
    scenarios.collectives("sim")
    scenarios.batched_sends("sim")


@each_timing
@on_simulated(2)
def test_ddp(timing):
    scenarios.ddp("sim")


# With streams that run side by side, FSDP2 gives NaNs on the simulated device without Stretto too.
@on_simulated(2, timing="one queue")
def test_fsdp2():
    scenarios.fsdp2("sim")


@each_timing
@on_simulated(2)
def test_coalesced_and_functional_calls_and_strided_transfers(timing):
    rank, inputs = dist.get_rank(), [values(peer, 2, 3) for peer in range(2)]
    tensors = [late(inputs[rank], "sim"), late(inputs[rank], "sim").T]
    with dist._coalescing_manager(device=torch.device("sim"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    close(tensors, [sum(inputs), sum(inputs).T])
    all_gather_single(gathered := torch.empty(3, 4, device="sim").T, late(inputs[rank], "sim"))
    close(gathered, torch.cat(inputs))
    close(
        functional.all_reduce(late(inputs[rank], "sim"), "sum", dist.group.WORLD) + 0, sum(inputs)
    )
    if rank == 0:
        dist.send(late(inputs[0], "sim").T, 1)
    else:
        dist.irecv(transposed := torch.empty(2, 3, device="sim").T, 0).get_future().wait()
        close(transposed, inputs[0].T)


@on_simulated(2, timing="late side streams")
def test_a_wait_on_another_stream_comes_after_the_unpacking():
    x, side = late(values(dist.get_rank(), 2, 3), "sim"), torch.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        work = dist.all_reduce(x.T, async_op=True)
    work.wait()
    close(x, values(0, 2, 3) + values(1, 2, 3))


@each_timing
@on_simulated(2)
def test_the_fused_all_reduce_without_the_kernel(timing):
    rank = dist.get_rank()
    x, residual = values(rank, 3, 2), values(rank + 2, 3, 2)
    expected = values(0, 3, 2) + values(1, 3, 2) + residual
    close(stretto.all_reduce(late(x, "sim"), residual=late(residual, "sim")), expected)
    out = late(residual.T.contiguous(), "sim").T
    close(stretto.all_reduce(late(x, "sim"), residual=out, out=out), expected)
    out = late(residual, "sim")
    close(stretto.all_reduce(late(x, "sim"), residual=out, out=out), expected)
    leaf = late(x, "sim").requires_grad_()
    stretto.all_reduce(leaf).sum().backward()
    assert leaf.grad.cpu().eq(2).all() and sim.kernel_launches() == 0
    with pytest.raises(ValueError, match="residual is on cpu, but x is on sim:0"):
        stretto.all_reduce(late(x, "sim"), residual=residual)


@on_simulated(3)
def test_the_inner_backend_is_made_only_by_ranks_that_use_the_device():
    dist.all_reduce(torch.ones(1))
    dist.barrier()
    assert forwarder("sim").inner is None
    if dist.get_rank() == 0:
        dist.send(torch.ones(2, device="sim"), 1)
    elif dist.get_rank() == 1:
        dist.recv(x := torch.zeros(2, device="sim"), 0)
        assert x.tolist() == [1, 1]
    dist.barrier()
    assert (forwarder("sim").inner is None) == (dist.get_rank() == 2)


@on_simulated(2)
def test_options_timeouts_and_the_shutdown_reach_the_inner_backend():
    options = sim.Options()
    options.flavour = "mine"
    group = dist.new_group(pg_options=options)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=77), group)
    dist.all_reduce(torch.ones(1, device="sim"), group=group, async_op=True)
    backend = forwarder("sim", group)
    assert (backend.options.flavour, backend.options._timeout.seconds) == ("mine", 77 + 10)
    dist.destroy_process_group(group)
    assert backend.history == ["shutdown"]
    with pytest.raises(dist.DistBackendError, match="has been destroyed"):
        backend.allreduce([torch.ones(1, device="sim")])


@on_simulated(3, init={"bound": True})
def test_a_bound_group_connects_at_once_and_splits_its_inner_backend():
    rank, world = dist.get_rank(), forwarder("sim")
    assert world.history == ["connect"]
    groups = [dist.new_group([0, 2])]
    if torch.__version__ >= "2.15":
        assert ("no colour" in world.history) == (rank == 1)
        assert rank == 1 or forwarder("sim", groups[0]).options.flavour == "split"
        groups.append(dist.split_group(split_ranks=[[0, 2]]))
        assert "split" in world.history
    for group in groups if rank != 1 else ():
        for device in ("sim", "cpu"):
            dist.all_reduce(x := torch.tensor([rank + 1.0], device=device), group=group)
            assert x.item() == 4
        assert forwarder("sim", group).host is forwarder("cpu", group)
    # PyTorch's own backend is never asked to split itself from ours.
    other = dist.new_group(backend="simccl")
    assert forwarder("sim", other).options.flavour == ""
    dist.barrier()
    assert world.history[-1] == "barrier"
    dist.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.15", reason="PyTorch splits only bound groups")
@on_simulated(3)
def test_the_parts_of_an_unbound_group_make_their_own_inner_backends():
    group = dist.split_group(split_ranks=[[0], [1, 2]])
    dist.all_reduce(x := torch.ones(1, device="sim"), group=group)
    assert x.item() == group.size() and forwarder("sim").inner is None


@pytest.mark.parametrize("world", ["gloo", "cpu:stretto", "simccl"])
def test_a_subgroup_may_be_the_only_one_that_forwards(world):
    run_simulated(sum_in_subgroups, [0] * 3, init={"backend": world})


def sum_in_subgroups():
    for backend in ("stretto", "sim:stretto"):
        group = dist.new_group([1, 2], backend=backend)
        if dist.get_rank() != 0:
            dist.all_reduce(x := torch.ones(1, device="sim"), group=group)
            dist.barrier(group)
            assert x.item() == 2
    dist.destroy_process_group()


@on_simulated(1)
def test_the_groups_allocator_is_the_inner_backends():
    device = torch.device("sim", 0)
    for backend in (forwarder("sim"), forwarder("cpu")):  # FSDP2 asks the first, DDP the second.
        assert backend.supports_tensor_alloc(device)
        assert backend.allocate_tensor(3, dtype=torch.float32, device=device).device == device
    assert forwarder("sim").history == ["allocate"] * 2


@pytest.mark.parametrize("has_collective", [False, True])
@on_simulated(2)
def test_a_barrier_waits_for_the_devices_of_all_ranks(has_collective, tmp_path):
    def open_gate():
        (tmp_path / "opened").touch()
        gate.open()

    if has_collective:
        dist.all_reduce(torch.ones(1, device="sim"))
    if dist.get_rank() == 1:
        gate = sim.Gate()
        threading.Timer(0.5, open_gate).start()
    dist.barrier()
    assert (tmp_path / "opened").exists()


def wait_long_for_a_busy_device():
    """The first call of each rank is the second of its peer, but nothing holds the second up."""
    side = dist.new_group()
    rank, x = dist.get_rank(), torch.ones(4, 1, device="sim")
    for group in (None, side):
        dist.all_reduce(x[0], group=group)
    sim.sleep(5.0)
    batch = [dist.P2POp(dist.irecv, x[1], 1 - rank), dist.P2POp(dist.isend, x[2], 1 - rank)]
    dist.batch_isend_irecv(batch)[0].wait()
    # A receive may be posted before a barrier, and sent after it.
    work = dist.irecv(x[3], 0, group=side) if rank == 1 else None
    dist.barrier()
    (work or dist.isend(x[0], 1, group=side)).wait()
    assert x.flatten().tolist() == [4, 1, 1, 4 if rank else 1]


def come_late_to_a_slow_first_call():
    def make_slowly(**arguments):
        end = time.monotonic() + 1
        while time.monotonic() < end:
            json.loads(json.dumps(arguments["ranks"]))  # Python's frames come and go.
        return make(**arguments)

    make, _devices.make_inner_on_first_use = _devices.make_inner_on_first_use, make_slowly
    time.sleep(1.5 * dist.get_rank())
    dist.all_reduce(torch.ones(1, device="sim"))
    time.sleep(4)
    dist.barrier()


def test_a_slow_first_call_is_no_failure():
    assert run_simulated(come_late_to_a_slow_first_call, [0, 0]) == ["", ""]


@pytest.mark.parametrize("sends_first", [False, True])
@on_simulated(3)
def test_all_ranks_make_the_same_kind_of_inner_backend(sends_first):
    def note_kind(**arguments):
        kinds.append(arguments["are_all_here"])
        return make(**arguments)

    kinds, make = [], _devices.make_inner_on_first_use
    _devices.make_inner_on_first_use = note_kind
    if sends_first and dist.get_rank() < 2:
        (dist.recv if dist.get_rank() else dist.send)(
            torch.ones(1, device="sim"), 1 - dist.get_rank()
        )
    dist.all_reduce(torch.ones(1, device="sim"))
    assert kinds == [not sends_first]


def test_a_healthy_job_gets_no_report():
    assert run_simulated(wait_long_for_a_busy_device, [0, 0], timing="late compute") == ["", ""]


@on_simulated(2, timing="late side streams")
def test_initialising_a_sharded_model_reuses_its_memory_at_once():
    layers, layer_bytes = 16, 1 << 16
    mesh, sums = init_device_mesh("sim", (2,)), []
    gate = sim.Gate()  # The host runs ahead, so no memory comes free because a call has ended.
    for layer in range(layers):
        for placement in (Replicate(), Shard(0)):
            whole = torch.full((layer_bytes // 4,), layer + 100.0 * dist.get_rank(), device="sim")
            sums.append(distribute_tensor(whole, mesh, [placement]).to_local().mean())
    reserved = sim.reserved_bytes()
    gate.open()
    assert [each.item() for each in sums] == [float(n // 2) for n in range(2 * layers)]
    assert reserved < 4 * layer_bytes and sim.recorded_streams() == 0


def make_recorded_calls():
    dist.all_reduce(torch.ones(3, device="sim"), dist.ReduceOp.MAX)
    rows = [1, 2] if dist.get_rank() == 0 else [2, 5]
    x = torch.ones(sum(rows), device="sim")
    dist.all_to_all_single(x.clone(), x, rows, rows, async_op=True).wait()
    torch.accelerator.synchronize()
    time.sleep(0.3)  # The record starts with the watcher.
    dist.destroy_process_group()


def test_forwarded_calls_are_recorded_with_their_reductions_and_splits(tmp_path):
    settings = {"STRETTO_TRACE": str(tmp_path / "trace"), "STRETTO_TRACE_MIB": "1"}
    run_simulated(make_recorded_calls, [0, 0], environment=settings)
    assert json.loads(command("doctor", tmp_path / "trace", "--json")[1])["outcome"] == "healthy"
    replayed = run(sys.executable, "-m", "stretto", "replay", tmp_path / "trace")
    assert "All results on 2 ranks are right" in replayed.stdout
    assert not re.search("reductions|splits", replayed.stdout + replayed.stderr)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL")
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu goes further")
@on_ranks(1)
def test_real_nccl_is_made_without_waiting_for_other_ranks():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    try:
        inner = _devices.make_inner_on_first_use(
            are_all_here=False,
            store=dist.HashStore(),
            rank=0,
            ranks=[0, 1],
            name="0",
            timeout=timedelta(seconds=5),
            options=options,
            device=torch.device("cuda", 0),
        )
    except ValueError as error:  # The older backend has taken the arguments, but counts the GPUs.
        assert "no GPUs found" in str(error)
        return
    assert inner.options.is_high_priority_stream and inner.supports_coalescing
    assert not options.lazy_init
    os._exit(0)  # Its destructor needs a driver.
