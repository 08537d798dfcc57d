"""What a rank does in the tests that run on the simulated device, and in tests/gpu on a real one.

Each takes the device's type, and compares with a result that is computed on the CPU.
"""

import copy
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import stretto
from stretto import embedding, pipeline


def values(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def late(tensor, device):
    """A copy that a kernel produces, so that it is not there yet when this returns."""
    return tensor.to(device).clone()


def forwarder(device, group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device(device))


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False, check_stride=False)


def collectives(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = [values(peer, size * 2, 3) for peer in range(size)]
    total, root = sum(inputs), size - 1
    calls = [
        (lambda x, **o: dist.all_reduce(x, **o), total),
        (lambda x, **o: dist.all_reduce(x.T, dist.ReduceOp.MAX, **o), torch.stack(inputs).amax(0)),
        (lambda x, **o: dist.broadcast(x, root, **o), inputs[root]),
        (
            lambda x, **o: dist.all_gather([*x.chunk(size)], x[:2].clone(), **o),
            torch.cat([each[:2] for each in inputs]),
        ),
        (
            lambda x, **o: dist.all_to_all_single(x, x.clone(), **o),
            torch.cat([each.chunk(size)[rank] for each in inputs]),
        ),
    ]
    for call, expected in calls:
        call(x := late(inputs[rank], device))
        close(x, expected)
        call(x := late(inputs[rank], device), async_op=True).wait()
        close(x, expected)
        call(x := late(inputs[rank], device), async_op=True).get_future().wait()
        close(x, expected)


def batched_sends(device, count=5):
    """Each rank receives before it sends, which works only in a batch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(torch.zeros(1, device=device))  # NCCL's first call must be on all ranks.
    after, before = (rank + 1) % size, (rank - 1) % size
    column = torch.zeros(count, 2, device=device)[:, 1]
    batch = [
        dist.P2POp(dist.irecv, column, before),
        dist.P2POp(dist.isend, late(values(rank, count), device), after),
    ]
    (work,) = dist.batch_isend_irecv(batch)
    work.wait()
    close(column, values(before, count))


def _model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def _train(model, batches, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(device)).square().mean().backward()
        optimizer.step()


def _train_beside_one_process(model, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = [values(step, size, 3, 4) for step in range(3)]
    _train(model, [batch[rank] for batch in batches], device)
    _train(expected := _model(), batches, "cpu")
    return list(expected.parameters())


def ddp(device):
    model = DistributedDataParallel(_model(dist.get_rank()).to(device), bucket_cap_mb=1e-5)
    close(list(model.parameters()), _train_beside_one_process(model, device))


def fsdp2(device):
    model, mesh = _model().to(device), init_device_mesh(device, (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    expected = _train_beside_one_process(model, device)
    close([parameter.full_tensor() for parameter in model.parameters()], expected)


def kernel_gives_the_bits_of_the_cpu(device, counts):
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for count in counts:
            x, residual = values(rank, 2, count, dtype=dtype)
            fused = stretto.all_reduce(late(x, device), residual=late(residual, device))
            assert torch.equal(fused.cpu(), stretto.all_reduce(x, residual=residual))
            work = dist.all_reduce(y := late(x, device), async_op=True)
            if dtype == torch.float16:
                work.get_future().wait()
            else:
                work.wait()
            assert torch.equal(y.cpu(), stretto.all_reduce(x))
    # NCCL gives the same bits on two ranks, so it must be seen to have had no part in this.
    assert forwarder(device).inner is None


class Layer(nn.Linear):
    """It waits for the whole device, as the first launch of any kernel may."""

    def forward(self, x):
        if not x.is_cpu:
            torch.accelerator.synchronize()
        return super().forward(x).tanh()


def pipeline_of(device, schedule, *, rows=8, layer=nn.Linear, group=None, wrap=lambda stage: stage):
    size = dist.get_world_size(group)
    torch.manual_seed(0)
    layers = [layer(4, 4) for _ in range(size if schedule == "1f1b" else 2 * size)]
    own = {"interleaved": [dist.get_rank(group), dist.get_rank(group) + size]}.get(schedule)
    numbers = own or pipeline.stages(schedule, group=group)
    stages = {n: wrap(copy.deepcopy(layers[n]).to(device)) for n in numbers}
    pipe = pipeline.Pipeline(
        stages, schedule=schedule, microbatches=size, loss_fn=nn.MSELoss(), group=group
    )
    for step in range(2):  # The second step has other shapes.
        x, target = values(step, 2, rows + step, 4)
        (expected := nn.functional.mse_loss(nn.Sequential(*layers)(x), target)).backward()
        close(pipe.step(late(x, device), late(target, device)), expected)
    gradients = [p.grad for n in sorted(numbers) for p in layers[n].parameters()]
    close([p.grad for p in pipe.parameters()], gradients)
    return pipe


def pipelines_under_ddp(device):
    chains = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    replicas = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]

    def wrap(stage):
        return DistributedDataParallel(stage, process_group=replicas)

    pipeline_of(device, "zbv", group=chains, wrap=wrap)


def _initial_rows(name):
    return values(ord(name), 12, 4)


def _features(name, step, rank):
    generator = torch.Generator().manual_seed(ord(name) + 10 * step + 100 * rank)
    return torch.randint(12, (5,), generator=generator), torch.tensor([2, 0, 3])


class TwoBags(nn.Module):
    """Odd ranks read the modules in the other order, so their backward reaches them so too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense = nn.ModuleDict({name: nn.Linear(4, 1) for name in "ab"})
        self.bags = nn.ModuleDict()

    def forward(self, features, order="ab"):
        pooled = {name: self.bags[name]({name: features[name]}) for name in "ab"}
        return sum(self.dense[name](pooled[name][name]).square().mean() for name in order)


class PlainBag(nn.EmbeddingBag):
    def forward(self, features):
        ((name, (ids, lengths)),) = features.items()
        return {name: super().forward(ids, lengths.cumsum(0) - lengths)}


def two_embedding_modules_under_ddp(device, ids_on):
    rank, size = dist.get_rank(), dist.get_world_size()
    model, expected = TwoBags(), TwoBags()
    for name in "ab":
        table = embedding.Table(name, 12, 4, sharding="row", init=_initial_rows(name))
        model.bags[name] = embedding.ShardedBags([table], optimizer=embedding.SGD(lr=0.1))
        expected.bags[name] = PlainBag.from_pretrained(_initial_rows(name), False, mode="sum")
    if ids_on == "cpu":
        model.to(device)
    else:
        model.dense.to(device)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-5)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, expected)]
    for step in range(3):
        own = {n: [late(t, ids_on) for t in _features(n, step, rank)] for n in "ab"}
        wrapped(own, "ba" if rank % 2 else "ab").backward()
        for peer in range(size):
            (expected({n: _features(n, step, peer) for n in "ab"}) / size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close(list(model.dense.parameters()), list(expected.dense.parameters()))
    for name in "ab":
        close(model.bags[name].full_weight(name), expected.bags[name].weight.data)


def mismatch_before_a_checkpoint(device):
    """The process must then exit with the status 1."""
    dist.all_reduce(torch.ones(4, device=device))
    pattern = r"call 2: .*rank 1 called all_reduce\(float32\[5\], sum\)"
    with pytest.raises(dist.DistBackendError, match=pattern):
        dist.all_reduce(torch.ones(4 + dist.get_rank(), device=device))
        dist.barrier()
    with pytest.raises(dist.DistBackendError, match=pattern):
        dist.all_reduce(torch.ones(1))
    torch.accelerator.synchronize()
    dist.destroy_process_group()


def killed_rank(device):
    """Rank 1 is killed, and the others must then exit with the status 1."""
    dist.all_reduce(x := torch.ones(4, device=device))
    x.cpu()
    dist.monitored_barrier()
    if dist.get_rank() == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 died \(killed or crashed\)"):
        while True:
            dist.all_reduce(x)
            x.cpu()
