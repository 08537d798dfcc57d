"""Whole steps on 2 ranks: on Gloo, on Stretto, and with the communication left out."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from launch import run_as_ranks
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from stretto import _timing

Step = Callable[[int], Tensor]


def decoding(group: Any, communicates: bool) -> Step:
    """One token through this rank's half of 12 layers of GPT-2's widths, after 128 others."""
    torch.manual_seed(dist.get_rank())
    shapes = [(1152, 768), (768, 384), (1536, 768), (768, 1536)]
    layers = [[0.02 * torch.randn(shape) for shape in shapes] for _ in range(12)]
    caches = torch.randn(12, 2, 6, 129, 64)

    def summed(part: Tensor) -> Tensor:
        if communicates:
            dist.all_reduce(part, group=group)
        return part

    @torch.no_grad()
    def step(_: int) -> Tensor:
        x = torch.linspace(-1, 1, 768)[None]
        for (qkv, out, up, down), cache in zip(layers, caches, strict=True):
            new = functional.linear(functional.layer_norm(x, (768,)), qkv).view(3, 6, 1, 64)
            cache[:, :, -1:] = new[1:]
            attended = functional.scaled_dot_product_attention(new[0], cache[0], cache[1])
            x = x + summed(functional.linear(attended.reshape(1, 384), out))
            hidden = functional.gelu(functional.linear(functional.layer_norm(x, (768,)), up))
            x = x + summed(functional.linear(hidden, down))
        return x

    return step


def transformer() -> nn.Sequential:
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(384, 6, 1536, 0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


def training(model: nn.Module) -> Step:
    torch.manual_seed(dist.get_rank())
    x, target = torch.randn(2, 1, 128, 384)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(_: int) -> Tensor:
        loss = functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def ddp(group: Any, communicates: bool) -> Step:
    model = nn.parallel.DistributedDataParallel(transformer(), process_group=group)
    if not communicates:
        model.register_comm_hook(None, noop_hook)
    return training(model)


def fsdp2(group: Any, communicates: bool, zero_copy: bool = False) -> Step:
    if not communicates:
        group = dist.new_group(backend="fake")
    mesh = DeviceMesh.from_group(group, "cpu")
    model = transformer()
    for part in (*model, model):
        fully_shard(part, mesh=mesh).set_allocate_memory_from_process_group_for_comm(zero_copy)
    return training(model)


def zero_copy_ddp(group: Any) -> Step:
    with mock.patch.dict(os.environ, DDP_DISABLE_COMM_MEM="0"):
        step = ddp(group, True)
        for turn in range(2):  # DDP allocates its buckets again in the second step.
            step(turn)
    return step


def measure() -> None:
    _timing.join()
    groups = {"Gloo": dist.new_group(backend="gloo"), "Stretto": dist.new_group()}
    zero_copy = {
        "DDP": lambda: zero_copy_ddp(groups["Stretto"]),
        "FSDP2": lambda: fsdp2(groups["Stretto"], True, zero_copy=True),
    }
    print("\nmilliseconds for a step, and in brackets over the step with no communication")
    for name, make in {"tensor-parallel decoding": decoding, "DDP": ddp, "FSDP2": fsdp2}.items():
        steps = {backend: make(group, True) for backend, group in groups.items()}
        for turn in range(2):
            torch.testing.assert_close(steps["Stretto"](turn), steps["Gloo"](turn))
        steps["none"] = make(groups["Stretto"], False)
        if name in zero_copy:
            steps["zero-copy"] = zero_copy[name]()
        contenders = {backend: _timing.Contender(step) for backend, step in steps.items()}
        seconds = _timing.compare(contenders, rounds=41, round_seconds=0.15)
        cells = [
            f"{way} {time * 1e3:.1f} ({time / seconds['none']:.2f})"
            for way, time in seconds.items()
        ]
        print(f"{name:<26}" + ", ".join(cells))


if __name__ == "__main__":
    run_as_ranks(measure)
