"""Weights that several stages hold a copy of."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._dtensor import gathered_whole, local, placed_like
from ._stage import Stage, unwrapped


def find_parameter(stage: Stage, number: int, name: str) -> nn.Parameter:
    for module in (unwrapped(stage.module), stage.module):
        if (found := dict(module.named_parameters(remove_duplicate=False)).get(name)) is not None:
            return found
    raise ValueError(f"tied: stage {number} has no parameter {name!r}")


@dataclass
class TiedWeight:
    """One tied weight. Its ranks and copies are in the order of their stages."""

    ranks: list[int]  # The ranks that hold a copy.
    copies: dict[nn.Parameter, Stage]  # This rank's copies, each with its stage.
    group: dist.ProcessGroup
    # If all copies are placed alike, the ranks exchange their shards, and otherwise whole tensors.
    exchanges_shards: bool

    def _to_exchanged(self, value: Tensor, weight: Tensor) -> Tensor:
        return local(placed_like(value, weight)) if self.exchanges_shards else gathered_whole(value)

    def _fill(self, target: Tensor, exchanged: Tensor) -> None:
        part = exchanged if self.exchanges_shards else local(placed_like(exchanged, target))
        local(target).copy_(part)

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
        own = next(iter(self.copies))
        first = self._exchange(self._to_exchanged(own, own).contiguous())[0]
        for copy in self.copies:
            self._fill(copy, first)

    @torch.no_grad()
    def sum_gradients(self) -> Exception | None:
        """Adds the gradients in the same order on every rank, so that the copies keep equal bits.

        An error is returned and not raised, since the other ranks still need this one's message.
        """
        tensors = [stage.accumulator(copy) for copy, stage in self.copies.items()]
        if not tensors[0].requires_grad:
            return None
        dtype = getattr(tensors[0], "grad_dtype", None) or tensors[0].dtype
        shape = local(tensors[0]).shape if self.exchanges_shards else tensors[0].shape
        # The extra element at the end tells whether any copy has a gradient.
        own = local(tensors[0]).new_zeros(shape.numel() + 1, dtype=dtype)
        failure = None
        try:
            for tensor in tensors:
                if tensor.grad is not None:
                    own[:-1] += self._to_exchanged(tensor.grad, tensor).to_dense().flatten()
                    own[-1] = 1
        except Exception as error:
            failure = error
        total = functools.reduce(torch.add, self._exchange(own))
        if total[-1] != 0:
            for tensor in tensors:
                tensor.grad = torch.empty_like(tensor, dtype=dtype)
                self._fill(tensor.grad, total[:-1].view(shape))
        return failure


def make_ties(
    tied: Sequence[Mapping[int, str]],
    stages: Mapping[int, Stage],
    stage_to_rank: Sequence[int],
    group: dist.ProcessGroup,
    placements: Mapping[tuple[int, str], str],
) -> list[TiedWeight]:
    """The tied weights of which this rank holds a copy. `placements` has those of all ranks."""
    ties = []
    for names in tied:
        copies: dict[nn.Parameter, Stage] = {}
        for number in sorted(names.keys() & stages.keys()):
            copies.setdefault(find_parameter(stages[number], number, names[number]), stages[number])
        if copies:
            ranks = list(dict.fromkeys(stage_to_rank[number] for number in sorted(names)))
            are_alike = len({placements[copy] for copy in names.items()}) == 1
            ties.append(TiedWeight(ranks, copies, group, exchanges_shards=are_alike))
    return ties
