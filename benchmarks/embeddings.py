"""Sharded embeddings on 2 ranks: against TorchRec, their memory, and their overlap with waiting."""

import itertools
import logging
import random
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dlrm_steps as dlrm
import torch
import torch.distributed as dist
from launch import run_as_ranks
from memory import MIB, allocated_bytes, status
from torch import Tensor, nn

from stretto import _timing


@dataclass
class Batch:
    clicks: Any
    sparse: Any

    def to(self, *_: object, **__: object) -> "Batch":
        return self


class TorchRecModel(nn.Module):
    def __init__(self, bags: nn.Module, dense: nn.Module | None) -> None:
        super().__init__()
        self.bags, self.dense = bags, dense

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pooled = self.bags(batch.sparse)
        if self.dense is None:
            loss = pooled.values().sum()
        else:
            loss = dlrm.dense_loss(self.dense, batch.clicks, pooled)
        return loss, loss.detach()


def torchrec_step(group: Any, dense: Any) -> dlrm.Step:
    import torchrec
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
    from torchrec import distributed
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    if dense:
        dense.stack = lambda pooled: pooled.values().view(dlrm.BATCH, -1, dlrm.DIM)
    torchrec.streamable.Pipelineable.register(Batch)
    tables = [
        torchrec.EmbeddingBagConfig(dlrm.ROWS, dlrm.DIM, n, feature_names=[n], init_fn=dlrm.fill)
        for n in dlrm.NAMES
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": dlrm.RATE, "eps": 1e-8})
    model = distributed.DistributedModelParallel(
        TorchRecModel(bags, dense), distributed.ShardingEnv.from_process_group(group)
    )
    parameters = dense.parameters() if dense else [torch.zeros(1, requires_grad=True)]
    optimizer = torch.optim.SGD(parameters, lr=dlrm.RATE)
    pipeline = distributed.TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    jagged = torchrec.KeyedJaggedTensor.from_lengths_sync
    ones = torch.ones(len(dlrm.NAMES) * dlrm.BATCH, dtype=torch.int32)
    batches = itertools.cycle(
        [Batch(c, jagged(dlrm.NAMES, c.ids.T.flatten(), ones)) for c, _ in dlrm.make_batches()]
    )
    return lambda _: pipeline.progress(batches)


def show(title: str, steps: dict[str, dlrm.Step], round_seconds: float) -> None:
    contenders = {name: _timing.Contender(step) for name, step in steps.items()}
    times = _timing.compare(contenders, round_seconds=round_seconds)
    print(f"\n{title:<36}{'ms':>8}{'samples/s':>12}")
    for name, seconds in times.items():
        rate, gain = 2 * dlrm.BATCH / seconds, next(iter(times.values())) / seconds
        print(f"{name:<36}{seconds * 1e3:>8.1f}{rate:>12,.0f}{gain:>7.2f}x")


def against_torchrec(part: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    make_dense = dlrm.make_dense if part == "whole step" else lambda: None
    converted, optimizer = dlrm.make_converted()
    steps = {
        "TorchRec on Gloo": torchrec_step(dist.new_group(backend="gloo"), make_dense()),
        "TorchRec on Stretto": torchrec_step(dist.new_group(), make_dense()),
        "ShardedBags": dlrm.stretto_step(dlrm.make_bags(), make_dense(), 0),
        "shard": dlrm.stretto_step(converted, make_dense(), None, table_optimizer=optimizer),
    }
    for turn in range(4):
        first, *others = (step(turn) for step in steps.values())
        torch.testing.assert_close(others, [first] * len(others), rtol=1e-3, atol=0)
    show(part, steps, 0.5)


def memory() -> None:
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of PyTorch.
    dlrm.make_batches()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
    before = status("VmRSS")
    step = dlrm.stretto_step(dlrm.make_bags(), None, 1)
    for turn in range(200):
        step(turn)
    held = len(dlrm.NAMES) * dlrm.ROWS * (dlrm.DIM + 1) * 4 / 2 / MIB
    peak = _timing.slowest(status("VmHWM") - before)
    print(f"\npeak memory, with batches: {peak:.0f} MiB, {peak / held:.3f}x the shards and state")


def pending_gradients() -> None:
    """Each microbatch touches as many new rows, or the same rows again."""
    model, optimizer = dlrm.make_converted()
    ones = torch.ones(dlrm.BATCH, dtype=torch.int64)

    def accumulate(microbatches: int, stride: int) -> float:
        optimizer.zero_grad()
        optimizer.zero_grad()  # The second also frees what the first has kept for the next step.
        model.state_dict()  # Waits for the work in flight.
        before = allocated_bytes()
        for turn in range(microbatches):
            ids = torch.arange(dlrm.BATCH) + turn * stride
            outputs = model(dict.fromkeys(dlrm.NAMES, (ids, ones)))
            torch.stack([rows.sum() for rows in outputs.values()]).sum().backward()
        model.state_dict()
        return _timing.slowest(allocated_bytes() - before) / MIB

    accumulate(2, 0)
    print("\npending gradients: microbatches, MiB of this rank's rows that they touch, MiB taken")
    for microbatches, stride in [(1, 0), (100, 0), (10, dlrm.BATCH), (100, dlrm.BATCH)]:
        rows = (dlrm.BATCH + (microbatches - 1) * stride) * len(dlrm.NAMES) / 2
        taken = accumulate(microbatches, stride)
        print(f"{microbatches:>6}{rows * dlrm.DIM * 4 / MIB:>10.1f}{taken:>10.1f}")


def delayed() -> None:
    def pauses() -> Any:
        delays = random.Random(dist.get_rank())
        return lambda: time.sleep(delays.choice([0, 0.08]))

    bags = dlrm.make_bags()
    steps = {
        name: dlrm.stretto_step(bags, dlrm.make_dense([64]), staleness, pauses())
        for name, staleness in dlrm.LOOPS.items()
    }
    steps["no tables"] = dlrm.stretto_step(None, dlrm.make_dense([64]), None, pauses())
    print("\nranks delayed at random (ms)")
    for name, step in steps.items():
        start = time.perf_counter()
        for turn in range(60):  # Each gets the same delays.
            step(turn)
        print(f"{name:<36}{_timing.slowest(time.perf_counter() - start) / 60 * 1e3:>8.1f}")


def measure() -> None:
    _timing.join()
    parts = {"memory": memory, "pending": pending_gradients, "delayed": delayed}
    parts.get(sys.argv[1], lambda: against_torchrec(sys.argv[1]))()


if __name__ == "__main__":
    for name in sys.argv[1:] or ["sparse part", "whole step", "memory", "pending", "delayed"]:
        run_as_ranks(measure, name)
