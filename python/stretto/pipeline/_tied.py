"""Weights that several stages hold a copy of."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._stage import Stage, unwrapped


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def find_parameter(stage: Stage, number: int, name: str) -> nn.Parameter:
    for module in (unwrapped(stage.module), stage.module):
        if (found := dict(module.named_parameters(remove_duplicate=False)).get(name)) is not None:
            return found
    raise ValueError(f"tied: stage {number} has no parameter {name!r}")


@dataclass
class TiedWeight:
    """One weight. Its copies are in the order of their stages."""

    ranks: list[int]  # The ranks that hold a copy.
    copies: dict[nn.Parameter, Stage]  # This rank's copies, each with its stage.
    group: dist.ProcessGroup

    def _exchange(self, own: Tensor) -> list[Tensor]:
        me = self.group.rank()
        parts = [own if rank == me else torch.empty_like(own) for rank in self.ranks]
        transfers = [
            dist.P2POp(call, tensor, group=self.group, group_peer=rank)
            for rank, part in zip(self.ranks, parts, strict=True)
            if rank != me
            for call, tensor in ((dist.isend, own), (dist.irecv, part))
        ]
        if transfers:
            for work in dist.batch_isend_irecv(transfers):
                work.wait()
        return parts

    @torch.no_grad()
    def copy_first(self) -> None:
        first = self._exchange(local(next(iter(self.copies))).contiguous())[0]
        for copy in self.copies:
            local(copy).copy_(first)

    @torch.no_grad()
    def sum_gradients(self) -> None:
        """Adds the gradients in the same order on every rank, so that the copies keep equal
        bits."""
        tensors = [stage.accumulator(copy) for copy, stage in self.copies.items()]
        if not tensors[0].requires_grad:
            return
        dtype = getattr(tensors[0], "grad_dtype", None) or tensors[0].dtype
        # The extra element at the end tells whether any copy has a gradient.
        own = local(tensors[0]).new_zeros(local(tensors[0]).numel() + 1, dtype=dtype)
        for tensor in tensors:
            if tensor.grad is not None:
                own[:-1] += local(tensor.grad).to_dense().flatten()
                own[-1] = 1
        total = functools.reduce(torch.add, self._exchange(own))
        if total[-1] == 0:
            return
        for tensor in tensors:
            tensor.grad = torch.empty_like(tensor, dtype=dtype)
            local(tensor.grad).copy_(total[:-1].view_as(local(tensor)))


def make_ties(
    tied: Sequence[Mapping[int, str]],
    stages: Mapping[int, Stage],
    stage_to_rank: Sequence[int],
    group: dist.ProcessGroup,
) -> list[TiedWeight]:
    """The tied weights of which this rank holds a copy."""
    ties = []
    for names in tied:
        copies: dict[nn.Parameter, Stage] = {}
        for number in sorted(names.keys() & stages.keys()):
            copies.setdefault(find_parameter(stages[number], number, names[number]), stages[number])
        if copies:
            ranks = list(dict.fromkeys(stage_to_rank[number] for number in sorted(names)))
            ties.append(TiedWeight(ranks, copies, group))
    return ties
