"""PyTorch's own parallelisms give the numbers of one process."""

import copy
import os
import time

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import is_forwarded, on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import stretto


def network(width=16):
    torch.manual_seed(0)
    sizes = [(8, width), (width, width), (width, width), (width, 8)]
    return nn.Sequential(*(part for size in sizes for part in (nn.Linear(*size), nn.Tanh())))


def train(model, part=slice(None), steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step in range(steps):
        x = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))[part]
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def own_samples():
    return slice(dist.get_rank(), None, dist.get_world_size())


def is_shared(tensor):
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = [line.split()[0].split("-") for line in maps if "memfd:stretto" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


@on_ranks(3)
def test_ddp():
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001, find_unused_parameters=True)
    assert_close(train(model, own_samples()), train(network()))


@pytest.mark.not_forwarded("Gloo has no shared memory")
@on_ranks(2)
def test_ddp_with_its_buckets_in_shared_memory():
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    model = DistributedDataParallel(network(200), gradient_as_bucket_view=True)
    assert_close(train(model, own_samples()), train(network(200)))
    assert is_shared(next(model.parameters()).grad)


@on_ranks(2)
def test_ddp_with_sparse_gradients():
    torch.manual_seed(0)
    alone = nn.EmbeddingBag(10, 4, mode="sum", sparse=True)
    model = DistributedDataParallel(copy.deepcopy(alone))
    ids = torch.tensor([[1, 2], [2, 7]])
    model(ids[own_samples()]).square().mean().backward()
    alone(ids).square().mean().backward()
    assert_close(model.module.weight.grad.to_dense(), alone.weight.grad.to_dense())


@pytest.mark.not_forwarded("Gloo does not order callbacks")
@on_ranks(2)
def test_powersgd_gives_the_same_bits_whichever_rank_is_late():
    def compressed(late_rank):
        model = DistributedDataParallel(network(64), bucket_cap_mb=0.004)
        state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)
        buckets = set()

        def hook(state, bucket):
            buckets.add(bucket.index())
            time.sleep(0.01 * (dist.get_rank() == (late_rank + bucket.index()) % 2))
            return powerSGD_hook.powerSGD_hook(state, bucket)

        model.register_comm_hook(state, hook)
        parameters = nn.utils.parameters_to_vector(train(model, own_samples(), steps=8)).detach()
        assert len(buckets) > 2
        assert state.compression_stats()[0] > 1
        return parameters

    first = compressed(0)
    assert torch.equal(compressed(1), first)
    dist.broadcast(of_rank_0 := first.clone(), 0)
    assert torch.equal(of_rank_0, first)


@pytest.mark.parametrize("variant", ["plain", "hybrid", "shared memory", "divide factor"])
@on_ranks(4)
def test_fsdp2(variant):
    if variant == "divide factor" and is_forwarded():  # Gloo has no PREMUL_SUM.
        return
    shape, names = ((2, 2), ("replicas", "shards")) if variant == "hybrid" else ((4,), None)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    width = 300 if variant == "shared memory" else 18
    model = network(width)
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
        if variant == "shared memory":
            part.set_allocate_memory_from_process_group_for_comm(True)
        if variant == "divide factor":
            part.set_gradient_divide_factor(8)
    alone = network(width)
    for parameter in alone.parameters() if variant == "divide factor" else ():
        parameter.register_hook(lambda gradient: gradient / 2)
    assert_close(train(model, own_samples()), train(alone))


@on_ranks(2)
def test_tensor_parallelism():
    plan = {
        str(i): (parallel.ColwiseParallel, parallel.RowwiseParallel)[i // 2 % 2]()
        for i in (0, 2, 4, 6)
    }
    model = parallel.parallelize_module(network(), init_device_mesh("cpu", (2,)), plan)
    assert_close(train(model), train(network()))


# With an empty cache, one rank compiles for a long time while the other waits.
@on_ranks(2, timeout=240)
def test_functional_collectives_and_the_fused_operator_under_compile():
    rank, world = dist.get_rank(), dist.group.WORLD

    def fused(x, out):
        stretto.all_reduce(x[:3])  # A result that nobody uses.
        stretto.all_reduce(x * 2, residual=x, out=out)

    @torch.compile(fullgraph=True)
    def mixed(x):
        gathered = functional.all_gather_tensor(x, 0, world)
        scattered = functional.reduce_scatter_tensor(gathered, "sum", 0, world)
        exchanged = functional.all_to_all_single(x, None, None, world)
        return functional.all_reduce(x, "max", world) + 1, scattered * 1, exchanged * 1

    inputs = [torch.arange(4.0) + 10 * peer for peer in range(2)]
    # Only one rank is compiled, so a dropped or reordered call would be a mismatch.
    (fused if rank else torch.compile(fused, fullgraph=True))(inputs[rank], out := torch.empty(4))
    results = mixed(inputs[rank])
    exchanged = torch.cat([x.chunk(2)[rank] for x in inputs])
    assert_close(results, (inputs[1] + 1, 2 * inputs[rank], exchanged))
    assert_close(out, 2 * sum(inputs) + inputs[rank])
    x = inputs[rank].requires_grad_()
    squared = torch.compile(
        lambda x: stretto.all_reduce(x).square(), backend="aot_eager", fullgraph=True
    )
    squared(x).sum().backward()
    assert_close(x.grad, 4 * sum(inputs))


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
@on_ranks(2)
def test_pipelining(schedule):
    rank, alone = dist.get_rank(), network()
    mine = slice(4 * rank, 4 * rank + 4)
    part = network()[mine]
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    x = torch.randn(12, 8)
    steps = schedule(stage, 4, loss_fn=nn.functional.mse_loss)
    steps.step(x) if rank == 0 else steps.step(target=x)
    nn.functional.mse_loss(alone(x), x).backward()
    assert_close([p.grad for p in part.parameters()], [p.grad for p in alone[mine].parameters()])


@on_ranks(3)
def test_a_checkpoint_saved_beside_training_loads_under_another_sharding(tmp_path):
    mesh = init_device_mesh("cpu", (3,))
    whole = torch.arange(70.0).view(10, 7)
    state = {"weight": distribute_tensor(whole, mesh, [Shard(0)])}
    saving = checkpoint.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group())
    assert_close(train(DistributedDataParallel(network()), own_samples()), train(network()))
    saving.result()
    for placement in (Shard(1), Replicate()):
        loaded = {"weight": distribute_tensor(torch.zeros(10, 7), mesh, [placement])}
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        assert_close(loaded["weight"].full_tensor(), whole)


@pytest.mark.parametrize("backend", ["stretto", "cpu:stretto"])
def test_a_group_does_not_pass_for_a_test_double(backend):
    @on_ranks(2, backend=backend)
    def check():
        for group in (dist.group.WORLD, dist.new_group()):
            assert group.name() != "custom"
            assert group._get_backend_name() == "gloo"

    check()
