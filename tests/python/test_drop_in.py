"""What a program may ask of Gloo, it may ask of Stretto."""

import json
import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run, run_forked, run_ranks
from torch._C import _distributed_c10d as bindings
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

import stretto
from stretto import _register, _releases, _replace_gloo

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def count_ranks(group=None):
    dist.all_reduce(x := torch.ones(1), group=group)
    return x.item()


def join(backend, folder, rank, size):
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def test_serves_tells_which_groups_are_strettos(tmp_path):
    def body(rank):
        assert not stretto.serves()
        join("gloo", tmp_path, rank, 2)
        ours = dist.new_group([0], backend="stretto")
        assert (stretto.serves(), stretto.serves(ours)) == (False, rank == 0)
        _replace_gloo.install()
        assert stretto.serves(dist.new_group(backend="gloo"))

    run_forked(body, [0, 0])


@on_ranks(2)
def test_a_blocking_call_may_be_registered_as_in_flight():
    with functional.allow_inflight_collective_as_graph_input_ctx():
        for x in (torch.ones(4), torch.ones(2, 3).t()):
            dist.all_reduce(x)
            assert torch.ops._c10d_functional.wait_tensor(x).eq(2).all()


@pytest.mark.parametrize("default", ["gloo", "stretto"])
def test_a_second_world_captures_no_later_group(tmp_path, default):
    """Ranks 0 and 1 are one job, and a group without global ranks joins rank 0 to another."""

    def body(rank):
        if rank < 2:
            join(default, tmp_path, rank, 2)
        if rank != 1:
            store = dist.FileStore(str(tmp_path / "bridge"), -1)
            bridge, _ = c10d._new_process_group_helper(
                2, rank // 2, [], "stretto", store, "bridge", timeout=timedelta(seconds=60)
            )
            c10d._world.pg_group_ranks[bridge] = {0: 0, 1: 1}
            assert count_ranks(bridge) == 2
        if rank < 2:
            time.sleep(0.5)  # The other job ends.
            assert count_ranks(dist.new_group(backend="stretto")) == 2

    run_forked(body, [0, 0, 0], 60)


@pytest.mark.parametrize("hosts", ["", "a,b"])
def test_a_store_needs_no_method_that_gloo_does_without(tmp_path, monkeypatch, hosts):
    monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)

    def body(rank):
        files = dist.FileStore(str(tmp_path / "store"), -1)

        class Minimal(dist.Store):
            def set(self, key, value):
                files.set(key, value)

            def get(self, key):
                return files.get(key)

            def add(self, key, value):
                return files.add(key, value)

            def wait(self, keys, *timeout):
                files.wait(keys, *timeout)

            def clone(self):
                return self

        store = Minimal()
        time.sleep(0.2 * rank)
        dist.init_process_group("stretto", store=store, rank=rank, world_size=2)
        assert count_ranks() == 2

    run_forked(body, [0, 0], 60)


@pytest.mark.parametrize("name", ["gloo", "stretto", "cpu:stretto", "cpu:gloo,cuda:stretto"])
@on_ranks(2)
def test_a_group_may_inherit_a_gpu_from_its_world(name):
    _replace_gloo.install()
    group = dist.new_group(backend=name, device_id=GPU)
    assert stretto.serves(group) and count_ranks(group) == 2


@pytest.mark.parametrize("hosts", ["", "a,b,a"])
def test_ranks_need_not_all_see_a_gpu(tmp_path, monkeypatch, hosts):
    monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)

    def body(rank):
        _register.accelerator = lambda: ("cuda", "nccl") if rank != 1 else None
        _register.register()
        join("stretto", tmp_path, rank, 3)
        assert count_ranks() == count_ranks(dist.new_group()) == 3
        with_gpus = dist.new_group([0, 2])
        assert rank == 1 or count_ranks(with_gpus) == 2

    run_forked(body, [0, 0, 0], 60)


@pytest.mark.parametrize("level", [dist.DebugLevel.OFF, dist.DebugLevel.DETAIL])
def test_sharded_tensors_are_told_that_the_group_is_on_the_cpu(tmp_path, level):
    def body(rank):
        dist.set_debug_level(level)
        join("stretto", tmp_path, rank, 1)
        assert dist.group.WORLD._get_backend_name() == "gloo"
        assert dist.new_group(backend="cuda:stretto")._get_backend_name() == "ucc"

    run_forked(body, [0])


@pytest.mark.parametrize("name", ["gloo", "stretto", "cpu:stretto"])
def test_a_sharded_tensor_is_gathered_on_the_cpu(tmp_path, name):
    def body(rank):
        _replace_gloo.install()
        join(name, tmp_path, rank, 2)
        assert dist.get_backend() == name
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        sharded, whole = sharded_tensor.ones(spec, 4, 3), torch.zeros(4, 3)
        sharded.gather(0, whole if rank == 0 else None)
        assert rank == 1 or whole.eq(1).all()

    run_forked(body, [0, 0], 60)


@on_ranks(2)
def test_real_gloo_trains_beside_stretto():
    group = dist.new_group(backend="cpu:gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.full((1,), 2.0 * dist.get_rank())).backward()
    assert (group.name(), model.module.weight.grad.item()) == ("gloo", 1)
    dist.monitored_barrier(dist.new_group(backend="gloo"))


@pytest.mark.parametrize("backends", ["cpu:gloo,cuda:stretto", "cuda:stretto,cpu:gloo"])
@on_ranks(2)
def test_each_device_keeps_the_backend_that_it_was_given(backends):
    _replace_gloo.install()
    group = dist.new_group(backend=backends)
    assert group._get_backend(CPU) is not group._get_backend(GPU)
    assert count_ranks(group) == 2


@on_ranks(1)
def test_memory_is_offered_only_where_it_can_be_allocated():
    backend = dist.group.WORLD._get_backend(CPU)
    assert backend.supports_tensor_alloc(CPU) and not backend.supports_tensor_alloc(GPU)


@on_ranks(1)
def test_the_backend_makes_gloos_devices():
    device = dist.group.WORLD._get_backend(CPU).create_device(hostname="127.0.0.1")
    assert type(device) is type(dist.ProcessGroupGloo.create_device(hostname="127.0.0.1"))


@pytest.mark.skipif(not hasattr(dist.Work, "timeout"), reason="this PyTorch has no Work.timeout")
@on_ranks(2, timeout=77)
def test_a_work_knows_its_timeout():
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=33)
    works = [dist.barrier(async_op=True), dist.group.WORLD.allreduce([torch.ones(1)], options)]
    assert [work.timeout.total_seconds() for work in works if work.wait()] == [77, 33]


@on_ranks(2)
def test_a_future_result_tells_how_the_call_ended():
    def result(work):
        return bindings.WorkResult(work.get_future_result().wait()).name

    rank = dist.get_rank()
    mismatched, deserted = dist.new_group(), dist.new_group()
    assert result(dist.all_reduce(torch.ones(1), async_op=True)) == "SUCCESS"
    assert result((dist.isend, dist.irecv)[rank](torch.ones(1), 1 - rank)) == "SUCCESS"
    work = dist.all_reduce(torch.ones(1 + rank), group=mismatched, async_op=True)
    assert result(work) == "COMM_ERROR"
    if rank == 0:
        c10d._set_pg_timeout(timedelta(seconds=0.2), deserted)
        assert result(dist.irecv(torch.ones(1), 1, deserted)) == "TIMEOUT"
    dist.barrier()


@on_ranks(2)
def test_collectives_are_timed_on_request():
    with pytest.raises(RuntimeError, match="_enable_collectives_timing"):
        dist.barrier(async_op=True)._get_duration()
    other = dist.new_group()
    dist.group.WORLD._enable_collectives_timing()
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0, group=other)
        time.sleep(0.2)
        return dist.barrier()
    start = time.monotonic()
    work = dist.barrier(async_op=True)
    dist.send(torch.ones(1), 1, group=other)
    work.wait()
    assert 200 <= work._get_duration() <= 1000 * (time.monotonic() - start)


@pytest.mark.parametrize("hosts", ["", "a,b,a,b"])
def test_two_worlds_can_be_merged(tmp_path, monkeypatch, hosts):
    monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)

    def body(rank):
        (folder := tmp_path / str(rank // 2)).mkdir(exist_ok=True)
        join("stretto", folder, rank % 2, 2)
        store = dist.FileStore(str(tmp_path / "merge"), -1)
        merged = dist.group.WORLD.merge_remote_group(store, 4, timedelta(seconds=60), "merged")
        merged.allreduce([x := torch.tensor([2.0 ** merged.rank(), 10.0**rank])]).wait()
        assert x.tolist() == [15, 1111]

    run_forked(body, [0] * 4, 60)


@pytest.mark.parametrize(("wait_all_ranks", "on_rank_0"), [(False, "Rank 2"), (True, "Ranks 2, 3")])
@on_ranks(4)
def test_a_failed_monitored_barrier_has_gloos_phrases_too(wait_all_ranks, on_rank_0):
    group, rank = dist.new_group(), dist.get_rank()
    phrases = [
        f"{on_rank_0} failed to pass monitoredBarrier in 2000 ms",
        "Rank 1 successfully reached monitoredBarrier, but received errors while waiting for "
        "send/recv from rank 0",
    ]
    dist.barrier()
    if rank < 2:
        with pytest.raises(RuntimeError, match=f"(?s)waiting for ranks 2-3.*{phrases[rank]}"):
            dist.monitored_barrier(group, timedelta(seconds=2), wait_all_ranks)
    dist.barrier()


def wait_for_states(dump, expected):
    """A thread of the runtime's may still be telling the recorder that a call has finished."""
    deadline = time.monotonic() + 20
    while True:
        entries = json.loads(dump())["entries"]
        states = [entry["state"] if entry["retired"] else "pending" for entry in entries]
        if states == expected or time.monotonic() > deadline:
            return states
        time.sleep(0.01)


@pytest.mark.skipif(_releases.SELF_RECORDING_BACKENDS is None, reason="PyTorch has no such hook")
@pytest.mark.parametrize("name", ["stretto", "gloo"])
def test_the_flight_recorder_tells_finished_calls_from_unfinished_ones(tmp_path, name):
    def dump():
        return bindings._dump_fr_trace_json(**({} if name == "gloo" else {"backend": name}))

    def body(rank):
        if name == "gloo":
            _replace_gloo.install()
        os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
        join(name, tmp_path, rank, 2)
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), async_op=True)
        (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank)
        if rank == 1:
            while not (tmp_path / "dumped").exists():
                time.sleep(0.01)
            return dist.barrier()
        work = dist.barrier(async_op=True)
        expected = ["completed"] * 3 + ["pending"]
        assert wait_for_states(dump, expected) == expected
        (tmp_path / "dumped").touch()
        work.wait()
        assert wait_for_states(dump, ["completed"] * 4) == ["completed"] * 4

    run_forked(body, [0, 0], 60)


@pytest.mark.skipif(_releases.SELF_RECORDING_BACKENDS is None, reason="PyTorch has no such hook")
@on_ranks(1)
def test_the_flight_recorder_of_a_mixed_group_sees_a_blocking_call_finish():
    def make_other(store, rank, size, timeout):
        return bindings.FakeProcessGroup._create_internal(rank, size)

    dist.Backend.register_backend("other", make_other, devices=["cuda"])
    assert count_ranks(dist.new_group(backend="cpu:stretto,cuda:other")) == 1
    (entry,) = json.loads(bindings._dump_fr_trace_json(backend="stretto"))["entries"]
    assert entry["retired"]


def test_the_flight_recorder_gives_an_idle_receive_no_timeout(monkeypatch):
    def body(rank, size):
        group = dist.new_group()
        c10d._set_pg_timeout(timedelta(seconds=0.3), group)
        work = dist.irecv(torch.ones(1), 1, group) if rank == 0 else None
        time.sleep(1)
        if rank == 1:
            dist.send(torch.ones(1), 0, group)
        dist.barrier()
        assert rank == 1 or work.wait()

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")
    run_ranks(2, body)


def test_a_group_of_gloos_keeps_its_type_while_stretto_is_installed():
    code = (
        "import torch.distributed as dist\n"
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "print(dist.group.WORLD.name())"
    )
    assert run(sys.executable, "-c", code).stdout.splitlines()[-1] == "gloo"


def test_stretto_is_available_before_it_is_used():
    code = "import torch.distributed as dist; print(dist.is_backend_available('stretto'))"
    assert run(sys.executable, "-c", code).stdout == "True\n"


@pytest.mark.parametrize("backend", [None, "cpu:gloo", "cpu:stretto"])
def test_every_way_of_naming_the_backend_gives_a_usable_default(backend):
    code = (
        "import torch, torch.distributed as dist\n"
        f"dist.init_process_group({backend!r}, store=dist.HashStore(), rank=0, world_size=1)\n"
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
        "print(__import__('stretto').serves(), dist.group.WORLD._get_backend_name())"
    )
    done = run(sys.executable, "-c", code, env={"STRETTO_REPLACE_GLOO": "1"})
    assert done.stdout == "True gloo\n", done.stderr


def test_real_gloo_does_not_run_in_silence():
    code = (
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "for _ in range(2): dist.ProcessGroupGloo(dist.HashStore(), 0, 1).barrier().wait()"
    )
    done = run(sys.executable, "-c", code, env={"STRETTO_REPLACE_GLOO": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("real Gloo runs") == 1 and "the module __main__" in done.stderr


@pytest.mark.parametrize("replace", ["0", "1"])
def test_a_pytorch_that_has_changed_can_still_be_imported(replace):
    code = (
        "import sys\n"
        "sys.modules['stretto._launchers'] = sys.modules['stretto._replace_gloo'] = None\n"
        "import torch"
    )
    settings = {"STRETTO_REPLACE_GLOO": replace, "SLURM_PROCID": "0", "RANK": None}
    done = run(sys.executable, "-c", code, env=settings)
    assert done.returncode == 0, done.stderr
    assert ("cannot replace Gloo" in done.stderr) == (replace == "1")
