"""Trains the byte model with DDP. Start it with torchrun."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch.distributed as dist
from byte_model import ByteModel
from text_file import read_text
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import torch

CONTEXT = 64
SAMPLES_PER_RANK = 2


def train(data: bytes, steps: int, label: str) -> dict[str, float]:
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    torch.manual_seed(0)
    model = DistributedDataParallel(ByteModel(CONTEXT))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    sampler = torch.Generator().manual_seed(dist.get_rank())
    losses, seconds = [], []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        starts = torch.randint(len(text) - CONTEXT, (SAMPLES_PER_RANK, 1), generator=sampler)
        batch = text[starts + torch.arange(CONTEXT + 1)].long()
        loss = functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
        seconds.append(time.perf_counter() - start)
        on_terminal = sys.stderr.isatty()
        if dist.get_rank() == 0 and (on_terminal or step % 50 == 0):
            end = "\r" if on_terminal and step < steps else "\n"
            print(
                f"{label:<8} step {step}/{steps}  loss {losses[-1]:.3f}", end=end, file=sys.stderr
            )
    return {"loss": statistics.mean(losses[-20:]), "step_seconds": statistics.median(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--backend", default="stretto")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    dist.init_process_group(options.backend)
    result = train(read_text(options.text, CONTEXT + 1), options.steps, options.backend)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
