"""A small model to cut into stages, and the unsplit run that pipelines are compared with."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from stretto import pipeline

WIDTH = 6


def layers(count):
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.Linear(WIDTH, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, WIDTH)).double()
        for _ in range(count)
    ]


def batch(samples, *middle, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, samples, *middle, WIDTH, generator=generator, dtype=torch.float64)


def unsplit(modules, x, target, loss_fn=functional.mse_loss):
    for module in modules:
        x = module(*x) if isinstance(x, tuple) else module(x)
    loss = loss_fn(x, target)
    loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
    loss.backward()
    return loss.detach()


def piped(modules, schedule, microbatches=4, loss_fn=functional.mse_loss, **options):
    mine = pipeline.stages(schedule, group=options.get("group"))
    return pipeline.Pipeline(
        {stage: modules[stage] for stage in mine},
        schedule=schedule,
        microbatches=microbatches,
        loss_fn=loss_fn,
        **options,
    )


def assert_same_gradients(pipe, reference):
    for number, stage in pipe.named_children():
        for ours, theirs in zip(
            stage.parameters(), reference[int(number)].parameters(), strict=True
        ):
            gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            torch.testing.assert_close(gradient, theirs.grad)


def random_schedule(seed, homes, microbatches):
    """Any order that the dependencies allow, with whole and split backwards mixed."""
    chance = random.Random(seed)
    rows = [[] for _ in set(homes)]
    ready = [(0, "F", m) for m in range(microbatches)]
    while ready:
        stage, kind, m = ready.pop(chance.randrange(len(ready)))
        kind = chance.choice("IB") if kind == "I" else kind
        rows[homes[stage]].append(f"{stage}{kind}{m}")
        if kind == "F":
            ready.append((stage + 1, "F", m) if stage + 1 < len(homes) else (stage, "I", m))
        if kind == "I":
            ready.append((stage, "W", m))
        if kind in "IB" and stage > 0:
            ready.append((stage - 1, "I", m))
    return pipeline.Schedule("\n".join(",".join(row) for row in rows))


def two_by_two():
    """This rank's pipeline group and its replicas, in a world of four."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    return {"group": groups[dist.get_rank() // 2], "replicas": groups[2 + dist.get_rank() % 2]}
