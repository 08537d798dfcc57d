"""Trains the byte model with DDP. Start it with torchrun."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from byte_model import ByteModel, loss_of
from text_file import read_text
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 64
SAMPLES_PER_RANK = 2


def train(step: Callable[[Tensor], float], samples: int, seed: int, options: Any) -> None:
    """Gives `step` batches of text, shows its losses, and prints the result as JSON."""
    try:
        if options.steps < 1:
            raise ValueError(f"--steps is {options.steps}, but must be at least 1")
        text = torch.frombuffer(bytearray(read_text(options.text, CONTEXT + 1)), dtype=torch.uint8)
    except ValueError as error:
        sys.exit(str(error))
    sampler = torch.Generator().manual_seed(seed)
    losses, seconds = [], []
    for number in range(1, options.steps + 1):
        start = time.perf_counter()
        starts = torch.randint(len(text) - CONTEXT, (samples, 1), generator=sampler)
        losses.append(step(text[starts + torch.arange(CONTEXT + 1)].long()))
        seconds.append(time.perf_counter() - start)
        on_terminal = sys.stderr.isatty()
        if dist.get_rank() == 0 and (on_terminal or number % 50 == 0):
            end = "\r" if on_terminal and number < options.steps else "\n"
            progress = f"{options.backend:<8} step {number}/{options.steps}  loss {losses[-1]:.3f}"
            print(progress, end=end, file=sys.stderr)
    if dist.get_rank() == 0:
        result = {"loss": statistics.mean(losses[-20:]), "step_seconds": statistics.median(seconds)}
        print(json.dumps(result))


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--backend", default="stretto")
    parser.add_argument("--steps", type=int, default=200)
    return parser


def main() -> None:
    options = make_parser(__doc__).parse_args()
    dist.init_process_group(options.backend)
    torch.manual_seed(0)
    model = DistributedDataParallel(ByteModel(CONTEXT))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def step(batch: Tensor) -> float:
        loss = loss_of(model(batch[:, :-1]), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()

    train(step, SAMPLES_PER_RANK, dist.get_rank(), options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
