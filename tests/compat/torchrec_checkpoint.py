"""Loads what TorchRec has saved into a ShardedBags: torchrec_checkpoint.py FOLDER"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from stretto import embedding

NAMES, ROWS, DIM = ["a", "b", "c"], 50, 32


def step(module, seed):
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    ids, lengths = torch.randint(ROWS, (48,), generator=generator), torch.full((24,), 2)
    pooled = module(torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths))
    rows = torch.cat([pooled[name] for name in NAMES])
    rows.sin().sum().backward()
    return rows.detach()


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, features):
        return self.sparse(features)


dist.init_process_group("stretto")
tables = [torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in NAMES]
theirs = Model(torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")))
_apply_optimizer_in_backward(RowWiseAdagrad, theirs.parameters(), {"lr": 0.1, "eps": 1e-3})
whole = dict.fromkeys(NAMES, ParameterConstraints(sharding_types=["table_wise"]))
planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), constraints=whole)
theirs = torchrec.distributed.DistributedModelParallel(theirs, plan=planner.collective_plan(theirs))
step(theirs, 0)
saved = {"model": theirs.state_dict(), "optimizer": theirs.fused_optimizer.state_dict()}
dcp.save(saved, checkpoint_id=sys.argv[1])

tables = [embedding.Table(name, ROWS, DIM, sharding="row") for name in NAMES]
ours = Model(embedding.ShardedBags(tables, optimizer=embedding.RowwiseAdagrad(0.1, eps=1e-3)))
state = ours.sparse.optimizer.state_dict(prefix="sparse.")
del state["param_groups"]
dcp.load({"model": ours, "optimizer": state}, checkpoint_id=sys.argv[1])
for seed in (1, 2):
    torch.testing.assert_close(step(ours, seed), step(theirs, seed), atol=1e-5, rtol=1e-4)
ours.sparse.flush()
dist.destroy_process_group()
