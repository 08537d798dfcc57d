"""DLRM with 26 tables of width 64, 2 GiB in all, and 2,048 samples a rank, on sharded tables."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from stretto import embedding

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import criteo
from dlrm import Dense

DIM, BATCH, RATE = 64, 2048, 0.01
NAMES = criteo.NAMES[-criteo.SPARSE :]
ROWS = (2 << 30) // (len(NAMES) * DIM * 4)
LOOPS = {"plain loop": None, "staleness=0": 0, "staleness=1": 1}
Step = Callable[[int], Tensor]


@functools.cache
def make_batches() -> list[tuple[criteo.Clicks, Any]]:
    clicks = criteo.generate(64 * BATCH, rows=ROWS, seed=dist.get_rank())
    parts = [clicks[start : start + BATCH] for start in range(0, len(clicks), BATCH)]
    return [(part, part.sparse()) for part in parts]


def fill(rows: Tensor) -> Tensor:
    """The same in every library, whatever its sharding."""
    return nn.init.constant_(rows, 0.01)


def make_dense(hidden: Sequence[int] = (512, 256)) -> Dense:
    torch.manual_seed(0)
    return Dense(DIM, hidden)


def dense_loss(dense: nn.Module, clicks: criteo.Clicks, pooled: Any) -> Tensor:
    return binary_cross_entropy_with_logits(dense(clicks.dense, pooled), clicks.labels)


def make_bags(sharding: str | None = None) -> embedding.ShardedBags:
    tables = [embedding.Table(n, rows=ROWS, dim=DIM, init=fill, sharding=sharding) for n in NAMES]
    return embedding.ShardedBags(tables, optimizer=embedding.RowwiseAdagrad(RATE))


class PlainBags(nn.ModuleDict):
    """The tables as a model has them that knows nothing of Stretto."""

    def __init__(self) -> None:
        super().__init__({n: nn.EmbeddingBag(ROWS, DIM, mode="sum", device="meta") for n in NAMES})

    def forward(self, features: Any) -> dict[str, Tensor]:
        return {
            n: self[n](ids, lengths.cumsum(0) - lengths) for n, (ids, lengths) in features.items()
        }


def make_converted() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = PlainBags()
    bags = embedding.shard(model, optimizer=embedding.RowwiseAdagrad(RATE))
    start = fill(torch.empty(())).expand(ROWS, DIM)
    model.load_state_dict({f"{n}.weight": start for n in NAMES})
    return model, bags.optimizer


def stretto_step(
    bags: Any,
    dense: Dense | None,
    staleness: int | None,
    pause: Callable[[], object] = lambda: None,
    table_optimizer: torch.optim.Optimizer | None = None,
) -> Step:
    """No `dense` leaves only the sparse part, no `bags` only the dense, and no `staleness` means
    the plain loop. `pause` is called before the lookup and after it."""
    batches: Any = itertools.cycle(make_batches())
    if bags is not None and staleness is not None:
        batches = embedding.prefetch(batches, {bags: lambda pair: pair[1]}, staleness=staleness)
    if dense is not None:
        stack = dense.stack
        dense.stack = lambda pooled: (stack(pooled), pause())[0]
        ddp = nn.parallel.DistributedDataParallel(dense)
        optimizer = torch.optim.SGD(dense.parameters(), lr=RATE)
    stand_in = {n: torch.zeros(BATCH, DIM, requires_grad=True) for n in NAMES * (bags is None)}

    def step(_: int) -> Tensor:
        clicks, sparse = next(batches)
        pause()
        pooled = stand_in if bags is None else bags(sparse)

        if dense is None:
            loss = torch.stack([rows.sum() for rows in pooled.values()]).sum()
            loss.backward()
        else:
            loss = dense_loss(ddp, clicks, pooled)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if table_optimizer is not None:
            table_optimizer.step()
            table_optimizer.zero_grad()
        return loss.detach()

    return step
