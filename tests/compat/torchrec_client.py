"""Trains with TorchRec, and knows nothing of Stretto: torchrec_client.py FOLDER BACKEND"""

import sys

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

NAMES, ROWS, DIM = ["a", "b", "c"], 50, 32


def fill(weight):
    """Rows differ; columns do not, so a column shard starts like its table."""
    if weight.numel() > 0:  # It is also called for tables on other ranks.
        weight.detach().copy_(torch.arange(ROWS).float().sin()[:, None])


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name], init_fn=fill)
            for name in NAMES
        ]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device(device))
        torch.manual_seed(0)
        self.top = nn.Linear(len(NAMES) * DIM, 1)

    def forward(self, features):
        pooled = self.bags(features)
        return (self.top(torch.cat([pooled[name] for name in NAMES], 1)) - 1).square().mean()


def batch(kind, step, rank):
    generator = torch.Generator().manual_seed(step * 10 + rank)
    size = 8 if kind == "equal" else 3 + (step + 4 * rank) % 7
    sizes = [size - 2, size, 1] if kind == "by feature" else [size] * len(NAMES)
    lengths = torch.randint(4, (sum(sizes),), generator=generator)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    if kind != "by feature":
        return torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths)
    inverse = torch.stack([torch.randint(n, (size,), generator=generator) for n in sizes])
    return torchrec.KeyedJaggedTensor(
        NAMES,
        ids,
        lengths=lengths,
        stride_per_key_per_rank=[[n] for n in sizes],
        inverse_indices=(NAMES, inverse),
    )


def losses(sharding, kind):
    model = Model("meta")
    _apply_optimizer_in_backward(torch.optim.SGD, model.bags.parameters(), {"lr": 0.05})
    wanted = ParameterConstraints(sharding_types=[sharding], min_partition=DIM // 2)
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), "cpu"), constraints=dict.fromkeys(NAMES, wanted)
    )
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    sharded = DistributedModelParallel(model, plan=plan, sharders=sharders)
    optimizer = torch.optim.SGD(model.top.parameters(), lr=0.005)
    values = []
    for step in range(6):
        loss = sharded(batch(kind, step, dist.get_rank()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        values.append(loss.item())
    return values


dist.init_process_group(sys.argv[2])
result = {
    "backend": type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__,
    "losses": {
        (sharding, kind): losses(sharding, kind)
        for sharding in ("table_wise", "column_wise")
        for kind in ("equal", "by rank", "by feature")
    },
    "unsharded": Model("cpu")(batch("equal", 0, dist.get_rank())).item(),
}
torch.save(result, f"{sys.argv[1]}/{dist.get_rank()}.pt")
dist.destroy_process_group()
