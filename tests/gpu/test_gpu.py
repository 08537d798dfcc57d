"""CUDA tensors through PyTorch and real NCCL, with ranks as processes. `make gpu-check` runs it.

The scenarios are those that tests/python/devices runs on the simulated device.
"""

import functools
import signal
import statistics
import time
from datetime import timedelta
from unittest import mock

import pytest
import scenarios
import torch
import torch.distributed as dist
from device_ranks import KERNELS, check_failed, run_with_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

GPUS = torch.cuda.device_count()
ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


def start_gpu(rank):
    torch.cuda.set_device(rank % GPUS)
    return torch.device("cuda", rank % GPUS)


def run(body, exit_codes, *, settings=None, init=None, **arguments):
    environments = [ON_LOOPBACK | (settings or {}) for _ in exit_codes]
    if len(exit_codes) > GPUS:
        # NCCL refuses two ranks of one host on one GPU, so each claims a host of its own.
        for rank, environment in enumerate(environments):
            environment["NCCL_HOSTID"] = f"rank-{rank}"
    return run_with_device(
        start_gpu,
        body,
        exit_codes,
        environment=environments,
        init={"timeout": timedelta(seconds=30)} | (init or {}),
        arguments={"device": "cuda"} | arguments,
        limit=45,
    )


def sum_ones(device):
    dist.all_reduce(x := torch.ones(1, device=device))
    assert x.item() == dist.get_world_size()
    dist.destroy_process_group()


@functools.cache
def refusal_of_nccl():
    try:
        run(sum_ones, [0, 0], init={"backend": "nccl"})
    except AssertionError as error:
        return str(error).strip().splitlines()[-1]
    return None


def run_with_nccl(body, exit_codes, **options):
    if len(exit_codes) > GPUS and refusal_of_nccl():
        pytest.skip(f"NCCL by itself fails on ranks that share a GPU: {refusal_of_nccl()}")
    return run(body, exit_codes, **options)


def kernel_and_its_graph(device):
    scenarios.kernel_gives_the_bits_of_the_cpu(device, counts=(1, 1001, 300_001))
    x, graph = torch.ones(1000, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    for _ in range(3):
        graph.replay()
    assert x.eq(dist.get_world_size() ** 3).all() and scenarios.forwarder(device).inner is None


@pytest.mark.parametrize("size", [2, 3])
def test_the_kernel_gives_the_cpus_bits_without_nccl(size):
    run(kernel_and_its_graph, [0] * size, settings=KERNELS)


def test_a_mismatch_under_the_kernel_fails_the_job():
    check_failed(run(scenarios.mismatch_before_a_checkpoint, [1, 1], settings=KERNELS))


def test_a_mismatch_under_nccl_fails_the_job():
    check_failed(run_with_nccl(scenarios.mismatch_before_a_checkpoint, [1, 1]))


def test_a_killed_rank_is_named():
    printed = run_with_nccl(scenarios.killed_rank, [1, -signal.SIGKILL])
    check_failed(printed[:1], "rank 1 died")


def calls_and_training(device):
    scenarios.collectives(device)
    # This is more than NCCL buffers, so a send cannot end before its receive has started.
    scenarios.batched_sends(device, count=1 << 22)
    scenarios.ddp(device)
    scenarios.fsdp2(device)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("bound", [False, True])
def test_collectives_batched_sends_ddp_and_fsdp2(bound):
    settings = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if bound else {}
    run_with_nccl(calls_and_training, [0, 0], settings=settings, init={"bound": bound})


def split_and_capture(device):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    for group in (dist.split_group(split_ranks=[[0, 1]]), dist.new_group(pg_options=options)):
        x, graph = torch.ones(4, device=device), torch.cuda.CUDAGraph()
        dist.all_reduce(x, group=group)
        with torch.cuda.graph(graph):
            dist.all_reduce(x, group=group)
        graph.replay()
        assert x.tolist() == [4] * 4
        graph.reset()  # NCCL cannot shut down while a graph holds its communicator.
    assert scenarios.forwarder(device, group).options.is_high_priority_stream
    dist.destroy_process_group()


def test_splitting_options_and_graphs():
    run_with_nccl(split_and_capture, [0, 0], init={"bound": True})


def test_a_pipeline():
    run_with_nccl(scenarios.pipeline_of, [0, 0], schedule="zbv")


def test_a_stage_may_wait_for_the_whole_device():
    # Each microbatch has 16 MiB, so a send cannot end in NCCL's buffers before its receive.
    options = {"schedule": "interleaved", "rows": 3 << 20, "layer": scenarios.Layer}
    run_with_nccl(scenarios.pipeline_of, [0] * 3, **options)


def test_a_pipelines_stages_may_be_wrapped_in_ddp():
    run_with_nccl(scenarios.pipelines_under_ddp, [0] * 4)


@pytest.mark.parametrize("ids_on", ["cpu", "cuda"])
def test_two_embedding_modules_under_ddp(ids_on):
    settings = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    run_with_nccl(
        scenarios.two_embedding_modules_under_ddp, [0, 0], settings=settings, ids_on=ids_on
    )


def peak_memory(device):
    def recording(output, *arguments, **options):
        """As a backend that hands its tensors to the allocator's recordStream."""
        aside.wait_stream(torch.cuda.current_stream())
        for tensor in (output, *(options.get("scatter_list") or ())):
            tensor.record_stream(aside)
        return dist.scatter(output, *arguments, **options)

    mesh, aside, peaks = init_device_mesh(device, (dist.get_world_size(),)), torch.cuda.Stream(), []
    for scatter in (dist.scatter, recording):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with mock.patch("torch.distributed.tensor._collective_utils.scatter", scatter):
            torch.cuda._sleep(10**9)  # The host runs ahead, as it does in a real program.
            for _ in range(32):
                distribute_tensor(torch.ones(1 << 24, device="cuda"), mesh, [Shard(0)])
        torch.cuda.synchronize()
        peaks.append(torch.cuda.max_memory_reserved() >> 20)
    print(f"\ndistribute_tensor: {peaks[0]} MiB reserved, {peaks[1]} with recordStream")
    # One tensor has 64 MiB, and all of them have 2 GiB.
    assert peaks[0] <= 256 and peaks[1] >= 512


def test_distribute_tensor_reuses_its_memory():
    run_with_nccl(peak_memory, [0, 0])


def against_nccl(device):
    def microseconds(x, group):
        graph = torch.cuda.CUDAGraph()
        dist.all_reduce(x, group=group)
        with torch.cuda.graph(graph):
            for _ in range(100):
                dist.all_reduce(x, group=group)
        times = []
        for _ in range(9):
            start = time.perf_counter()
            graph.replay()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e4)
        dist.all_reduce(x.fill_(rank + 1), group=group)
        assert x.eq(size * (size + 1) // 2).all()
        return statistics.median(times)

    rank, size = dist.get_rank(), dist.get_world_size()
    groups = {"Stretto": None, "NCCL": dist.new_group(backend="nccl")}
    for kib in (1, 16, 64, 256, 4096):
        times = {
            n: microseconds(torch.zeros(kib * 256, device=device), g) for n, g in groups.items()
        }
        if rank == 0:
            print(
                f"\n{size} GPUs, {kib} KiB:", *(f"{n} {t:.2f} us" for n, t in times.items()), end=""
            )


@pytest.mark.skipif(GPUS < 2, reason="ranks that share a GPU take turns on it")
def test_the_kernel_beside_nccl():
    run(against_nccl, [0] * min(GPUS, 8), settings=KERNELS)
