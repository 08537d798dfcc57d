"""One stage's module, and how its gradients are averaged over the replicas."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._groups import device_for_numbers

# Waits until a reduction that has been started is done.
WaitForReduction = Callable[[], object]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP, `torch.compile` and activation checkpointing."""
    while True:
        names = ["_orig_mod", "_checkpoint_wrapped_module"]
        if isinstance(module, DistributedDataParallel):
            names.append("module")
        inner = next((module._modules[n] for n in names if n in module._modules), None)
        if inner is None:
            return module
        module = inner


class Stage:
    """A plain module, whose replicas are those of the pipeline."""

    # True for DDP and FSDP, which can only reduce all of a stage's gradients at once.
    is_wrapped = False
    # True if the forward may call `requires_grad_` on an activation, as Transformers does for
    # checkpointing. Nobody reads that gradient, so it need not be scaled.
    makes_own_leaves = False

    def __init__(
        self, module: nn.Module, groups: Sequence[dist.ProcessGroup], device: torch.device
    ) -> None:
        self.module = module
        self.groups = [group for group in groups if group.size() > 1]
        self.device = device
        parameters = inspect.signature(unwrapped(module).forward).parameters.values()
        self.keywords = {p.name for p in parameters if p.kind != p.VAR_POSITIONAL}
        if any(p.kind == p.VAR_KEYWORD for p in parameters):
            self.keywords.add("**")

    @property
    def replica_count(self) -> int:
        return math.prod(group.size() for group in self.groups)

    def takes(self, keyword: str) -> bool:
        return keyword in self.keywords or "**" in self.keywords

    def sum_over_replicas(self, values: list[float]) -> list[float]:
        if not self.groups:
            return values
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        for group in self.groups:
            if device_for_numbers(group).type != "cpu":
                sums = sums.to(self.device)
            dist.all_reduce(sums, group=group)
        return sums.tolist()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps a step. Inside it, only `start_averaging` may communicate with the replicas."""
        yield

    def accumulator(self, parameter: nn.Parameter) -> Tensor:
        """The tensor whose `.grad` backward adds to. It is valid only inside `running`."""
        return parameter

    def start_averaging(self, accumulators: list[Tensor], worker: Executor) -> WaitForReduction:
        """Starts one flat all-reduce for each dtype. A gradient that no replica has stays None."""
        buckets: dict[tuple[Any, ...], list[Tensor]] = {}
        for tensor in accumulators:
            buckets.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        started = []
        for tensors in buckets.values():
            sizes = [tensor.numel() for tensor in tensors]
            # One flag for each tensor follows the gradients. Its sum counts the replicas that have
            # a gradient for that tensor.
            flat = tensors[0].new_empty(sum(sizes) + len(tensors))
            *parts, present = flat.split([*sizes, len(tensors)])
            present.copy_(torch.tensor([tensor.grad is not None for tensor in tensors]))
            for tensor, part in zip(tensors, parts, strict=True):
                if tensor.grad is None:
                    part.zero_()
                else:
                    torch.div(tensor.grad.to_dense(), self.replica_count, out=part.view_as(tensor))
                    tensor.grad = None
            work = dist.all_reduce(flat, group=self.groups[0], async_op=True)
            started.append((work, tensors, parts, present))

        def finish() -> None:
            for work, tensors, parts, present in started:
                work.wait()
                for tensor, part, count in zip(tensors, parts, present.tolist(), strict=True):
                    gradient = part.view_as(tensor)
                    if count and not tensor.is_contiguous():  # Fused optimizers need equal strides.
                        gradient = torch.empty_like(tensor).copy_(gradient)
                    tensor.grad = gradient if count else None

        return finish
