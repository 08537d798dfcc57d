"""Trains DLRM on a Criteo file, with sharded tables. Start it with torchrun."""

import argparse
import json
import sys
from pathlib import Path

import criteo
import torch
import torch.distributed as dist
from criteo import Clicks
from dlrm import Dense, area_under_curve
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from stretto import embedding

DIM = 16
BATCH = 128


class Dlrm(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        tables = [embedding.Table(n, rows=rows, dim=DIM) for n in criteo.NAMES[-criteo.SPARSE :]]
        self.bags = embedding.ShardedBags(tables, optimizer=embedding.RowwiseAdagrad(lr=0.05))
        self.dense = Dense(DIM, [128, 64])

    def forward(self, batch: Clicks) -> Tensor:
        logits: Tensor = self.dense(batch.dense, self.bags(batch.sparse()))
        return logits


def say(text: str, end: str = "\n") -> None:
    if dist.get_rank() == 0:
        print(text, end=end, file=sys.stderr)


def own_batches(clicks: Clicks) -> list[Clicks]:
    """This rank's batches. Some ranks may get one more than others."""
    starts = range(dist.get_rank() * BATCH, len(clicks), dist.get_world_size() * BATCH)
    return [clicks[start : start + BATCH] for start in starts]


def train(model: Dlrm, clicks: Clicks, staleness: int) -> None:
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(ddp.parameters(), lr=0.005)
    own = own_batches(clicks)
    modules = {model.bags: Clicks.sparse}
    batches = embedding.prefetch(own, modules, staleness=staleness, empty=clicks[:0])
    for batch in batches:
        loss = log_loss(ddp(batch), batch.labels, reduction="sum") / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if sys.stderr.isatty() and dist.get_rank() == 0:
            bar = "#" * (30 * batches.yielded // len(own))
            mean = loss.item() * BATCH / len(batch)
            end = "\n" if batches.yielded == len(own) else "\r"
            say(f"[{bar:<30}] {batches.yielded}/{len(own)}  log loss {mean:.4f}", end)


@torch.no_grad()
def evaluate(model: Dlrm, clicks: Clicks) -> dict[str, float]:
    batches = embedding.prefetch(own_batches(clicks), {model.bags: Clicks.sparse}, empty=clicks[:0])
    own = torch.cat([torch.stack([model(batch), batch.labels], 1) for batch in batches])
    parts = [own] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    logits, labels = torch.cat(parts).T
    return {"log_loss": log_loss(logits, labels).item(), "auc": area_under_curve(logits, labels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--samples", type=int, default=500_000, help="the most to read")
    parser.add_argument("--rows", type=int, default=100_000, help="of each table")
    parser.add_argument("--staleness", type=int, choices=[0, 1], default=0)
    options = parser.parse_args()
    if min(options.samples, options.rows) < 2:
        parser.error("--samples and --rows must be at least 2")
    dist.init_process_group("stretto")
    try:
        if options.file is None:
            say("No file was named, so the data is generated.")
            clicks = criteo.generate(options.samples, rows=options.rows)
        else:
            clicks = criteo.read(options.file, rows=options.rows, most=options.samples)
    except ValueError as error:
        say(str(error))
        dist.barrier()
        sys.exit(1)
    split = len(clicks) * 9 // 10
    say(f"Training on the first {split} samples, and testing on the next {len(clicks) - split}.")
    torch.manual_seed(0)
    model = Dlrm(options.rows)
    train(model, clicks[:split], options.staleness)
    result = evaluate(model, clicks[split:])
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
