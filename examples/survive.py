"""Trains the byte model with DDP, loses a rank, and goes on.

stretto run --survive --nproc-per-node 3 examples/survive.py --kill 1 --at-step 20
"""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from byte_model import ByteModel, loss_of
from text_file import read_text
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import stretto

CONTEXT = 64
SAMPLES_PER_STEP = 6  # For all ranks together, however many they are.


class Replica:
    """The state that every rank has in full, and that can therefore outlive any of them."""

    def __init__(self, text: bytes) -> None:
        torch.manual_seed(0)
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.model = ByteModel(CONTEXT)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)
        self.steps_done = 0
        self.loss = 0.0  # On this rank's share of the last batch.

    def share_of_batch(self, rank: int, size: int) -> Tensor:
        """A step's batch depends only on its number, so any group can deal it out again."""
        sampler = torch.Generator().manual_seed(self.steps_done)
        starts = torch.randint(len(self.text) - CONTEXT, (SAMPLES_PER_STEP, 1), generator=sampler)
        return self.text[starts[rank::size] + torch.arange(CONTEXT + 1)].long()

    def step(self, ddp: DistributedDataParallel) -> None:
        """Only backward communicates, so a step that fails has changed nothing but gradients."""
        rank, size = ddp.process_group.rank(), ddp.process_group.size()
        batch = self.share_of_batch(rank, size)
        loss = loss_of(ddp(batch[:, :-1]), batch[:, 1:])
        self.optimizer.zero_grad()
        # DDP averages over the ranks, whose shares may differ in size.
        (loss * (len(batch) * size / SAMPLES_PER_STEP)).backward()
        self.optimizer.step()
        self.steps_done += 1
        self.loss = loss.item()

    def catch_up(self, group: dist.ProcessGroup) -> None:
        """A death can let the last all-reduce of a step finish on some ranks and fail on others.

        Then all take the state of one that is ahead. They load it only once it has arrived whole,
        since another rank may die meanwhile.
        """
        steps = [0] * group.size()
        dist.all_gather_object(steps, self.steps_done, group=group)
        if min(steps) == max(steps):
            return
        state: list[Any] = [self.model.state_dict(), self.optimizer.state_dict()]
        dist.broadcast_object_list(state, group=group, group_src=steps.index(max(steps)))
        self.model.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])
        self.steps_done = max(steps)


def train_in(
    group: dist.ProcessGroup, replica: Replica, steps: int, before_step: Callable[[], None]
) -> None:
    replica.catch_up(group)
    if group.rank() == 0:
        ranks = dist.get_process_group_ranks(group)
        print(json.dumps({"ranks": ranks, "from_step": replica.steps_done}), flush=True)
    # DDP's hooks on the model are removed when this wrapper is dropped.
    ddp = DistributedDataParallel(replica.model, process_group=group)
    while replica.steps_done < steps:
        before_step()
        replica.step(ddp)
    dist.barrier(group)  # No rank leaves while another may still need its state.


def train(replica: Replica, steps: int, before_step: Callable[[], None]) -> dist.ProcessGroup:
    """Returns the group that has finished."""
    group: Any = dist.group.WORLD
    while True:
        try:
            train_in(group, replica, steps, before_step)
            return group  # type: ignore[no-any-return]
        except RuntimeError:  # DDP wraps the DistBackendError in one.
            if stretto.failure(group) is None:
                raise
        old, group = group, stretto.shrink(group)
        if old is not dist.group.WORLD:
            dist.destroy_process_group(old)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's own help texts")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--kill", type=int, metavar="RANK", help="this rank kills itself")
    parser.add_argument("--at-step", type=int, default=20)
    options = parser.parse_args()
    try:
        replica = Replica(read_text(options.text, CONTEXT + 1))
    except ValueError as error:
        sys.exit(str(error))
    dist.init_process_group("stretto")
    if dist.get_world_size() > SAMPLES_PER_STEP:
        sys.exit(f"a batch has {SAMPLES_PER_STEP} samples, so there can be no more ranks than that")

    def die_if_asked() -> None:
        if (dist.get_rank(), replica.steps_done) == (options.kill, options.at_step):
            os.kill(os.getpid(), signal.SIGKILL)

    group = train(replica, options.steps, die_if_asked)
    if group.rank() == 0:
        total = sum(weight.double().sum().item() for weight in replica.model.parameters())
        print(json.dumps({"loss": replica.loss, "sum_of_weights": total}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
