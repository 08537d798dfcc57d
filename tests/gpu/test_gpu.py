"""CUDA tensors through PyTorch, with ranks as processes. `make gpu-check` runs it."""

import faulthandler
import os
import statistics
import tempfile
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import stretto
from stretto import pipeline

GPUS = torch.cuda.device_count()
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def be_a_rank(rank, size, body, store, kernels):
    os.environ["STRETTO_CUDA_KERNELS"] = str(int(kernels))
    os.environ.update(NCCL_ON_LOOPBACK)
    if size > GPUS:
        # NCCL refuses two ranks of one host on one GPU, so each claims a host of its own.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % GPUS)
    dist.init_process_group("stretto", store, timedelta(seconds=20), size, rank)
    # A host that is blocked inside CUDA raises only later, so this shows where it was.
    faulthandler.dump_traceback_later(19)
    body(rank, size)
    dist.destroy_process_group()


def run_on_gpus(size, body, kernels=True):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            be_a_rank, (size, body, f"file://{folder}/store", kernels), size
        )


def same_bits(rank, size):
    torch.manual_seed(rank)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for count in (1, 1001, 300_001):
            x, residual = torch.randn(2, count + 1, dtype=dtype)[:, 1:]
            fused = stretto.all_reduce(x.cuda(), residual=residual.cuda())
            assert torch.equal(fused.cpu(), stretto.all_reduce(x, residual=residual))
            with stretto.Stream("aside"):
                work = dist.all_reduce(y := x.cuda(), async_op=True)
            work.wait() if count > 1 else work.get_future().wait()
            assert torch.equal(y.cpu(), stretto.all_reduce(x))
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    for _ in range(3):
        graph.replay()
    assert x.eq(size**3).all()


@pytest.mark.parametrize("size", [2, 3])
def test_kernels_over_ipc_give_the_cpus_bits(size):
    run_on_gpus(size, same_bits)


def mismatch(rank, size):
    dist.all_reduce(torch.ones(4, device="cuda"))
    with pytest.raises(
        dist.DistBackendError, match=r"rank 1 called all_reduce\(float32\[5\], sum\)"
    ):
        for _ in range(100):
            dist.all_reduce(torch.ones(4 + rank, device="cuda"))
            torch.cuda.synchronize()
            time.sleep(0.01)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_mismatch_is_named(kernels):
    run_on_gpus(2, mismatch, kernels)


def like_the_cpu(rank, size):
    def results(device):
        x = (torch.arange(size * 6.0).view(size * 2, 3) + rank).to(device)
        calls = [
            lambda y: dist.all_reduce(y.T, dist.ReduceOp.MAX, async_op=True),
            lambda y: dist.broadcast(y, size - 1, async_op=True),
            lambda y: dist.all_gather([*y.chunk(size)], x[:2], async_op=True),
            lambda y: dist.reduce_scatter(
                y[:2], [*x.chunk(size)], dist.ReduceOp.AVG, async_op=True
            ),
            lambda y: dist.all_to_all_single(y, x, async_op=True),
            lambda y: dist.scatter(y[:2], [*x.chunk(size)] if rank == 0 else None, async_op=True),
        ]
        outputs = [x.clone() for _ in calls]
        for call, output in zip(calls, outputs, strict=True):
            call(output).wait()
        torch.manual_seed(0)
        stages = {s: nn.Linear(3, 3).to(device) for s in pipeline.stages("zbv")}
        pipe = pipeline.Pipeline(stages, schedule="zbv", microbatches=2, loss_fn=nn.MSELoss())
        outputs += [pipe.step(x, x), *(p.grad for p in pipe.parameters())]
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(3, 3).to(device))
        ddp(x).sum().backward()
        return [tensor.cpu() for tensor in (*outputs, ddp.module.weight.grad)]

    torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [1, 2])
def test_nccl_serves_collectives_pipelines_and_ddp(size):
    run_on_gpus(size, like_the_cpu, kernels=False)


class WaitsForTheDevice(nn.Linear):
    def forward(self, x):
        torch.cuda.synchronize()
        return super().forward(x)


def ring_of_stages(rank, size):
    def results(device):
        torch.manual_seed(0)
        # Each microbatch has 16 MiB, so a send cannot end in NCCL's buffers before its receive.
        x = torch.randn(size << 16, 64).to(device)
        stages = {s: WaitsForTheDevice(64, 64).to(device) for s in (rank, rank + size)}
        pipe = pipeline.Pipeline(
            stages, schedule="interleaved", microbatches=size, loss_fn=nn.MSELoss()
        )
        losses = [pipe.step(x, x) for _ in range(2)]
        return [tensor.cpu() for tensor in (*losses, *(p.grad for p in pipe.parameters()))]

    torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-3, atol=1e-4)


def test_a_stage_may_wait_for_the_whole_device():
    run_on_gpus(3, ring_of_stages, kernels=False)


def replicas_under_ddp(rank, size):
    chains = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    replicas = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]

    def results(device):
        torch.manual_seed(rank)
        x = torch.randn(4, 3).to(device)
        stages = {
            s: nn.parallel.DistributedDataParallel(
                nn.Linear(3, 3).to(device), process_group=replicas
            )
            for s in pipeline.stages("zbv", group=chains)
        }
        pipe = pipeline.Pipeline(
            stages, schedule="zbv", microbatches=2, loss_fn=nn.MSELoss(), group=chains
        )
        losses = [pipe.step(x, x) for _ in range(2)]
        return [tensor.cpu() for tensor in (*losses, *(p.grad for p in pipe.parameters()))]

    torch.testing.assert_close(results("cuda"), results("cpu"), rtol=1e-4, atol=1e-4)


def test_a_pipelines_stages_may_be_wrapped_in_ddp():
    run_on_gpus(4, replicas_under_ddp, kernels=False)


def default_backend(rank, size):
    for group in (dist.group.WORLD, dist.new_group(backend="cpu:stretto")):
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1), group=group)
        assert group._get_sequence_number_for_group() > before


def test_a_group_finds_its_default_backend():
    run_on_gpus(1, default_backend)


def peak_memory(rank, size):
    def recording(output, *arguments, **options):
        """As a backend that hands its tensors to the allocator's recordStream."""
        aside.wait_stream(torch.cuda.current_stream())
        for tensor in (output, *(options.get("scatter_list") or ())):
            tensor.record_stream(aside)
        return dist.scatter(output, *arguments, **options)

    mesh, aside, peaks = init_device_mesh("cuda", (size,)), torch.cuda.Stream(), []
    for scatter in (dist.scatter, recording):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with mock.patch("torch.distributed.tensor._collective_utils.scatter", scatter):
            torch.cuda._sleep(10**9)  # The host runs ahead, as it does in a real program.
            for _ in range(32):
                distribute_tensor(torch.ones(1 << 24, device="cuda"), mesh, [Shard(0)])
        torch.cuda.synchronize()
        peaks.append(torch.cuda.max_memory_reserved() >> 20)
    print(
        f"\nrank {rank}, distribute_tensor: {peaks[0]} MiB reserved, {peaks[1]} with recordStream"
    )
    assert peaks[0] < peaks[1]


def test_distribute_tensor_reuses_its_memory():
    run_on_gpus(2, peak_memory, kernels=False)


def against_nccl(rank, size):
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

    groups = {"Stretto": None, "NCCL": dist.new_group(backend="nccl")}
    for kib in (1, 16, 64, 256, 4096):
        times = {
            n: microseconds(torch.zeros(kib * 256, device="cuda"), g) for n, g in groups.items()
        }
        if rank == 0:
            print(
                f"\n{size} GPUs, {kib} KiB:", *(f"{n} {t:.2f} us" for n, t in times.items()), end=""
            )


@pytest.mark.skipif(GPUS < 2, reason="ranks that share a GPU take turns on it")
def test_kernels_beside_nccl():
    run_on_gpus(min(GPUS, 8), against_nccl)
