"""Each operation of `stretto bench`: how to call it, and what it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._timing import Contender

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class Case:
    contender: Contender
    verify: Callable[[], bool]
    size: int  # Bytes in the larger buffer, as nccl-tests counts them.
    bus_factor: float
    legs: int  # A ping-pong is two sends.


def make_case(operation: str, size: int, dtype: torch.dtype, group: Any) -> Case:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    divided = operation in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
    parts = ranks if divided else 1
    part = max(1, size // dtype.itemsize // parts)
    x = torch.zeros(part if operation in ("all_gather", "gather") else part * parts, dtype=dtype)
    y = x
    if divided:
        y = torch.zeros(part * (1 if "scatter" in operation else parts), dtype=dtype)
    xs, ys = list(x.split(part)), list(y.split(part))
    partner = rank ^ 1 if rank ^ 1 < ranks else None

    def ping_pong(_turn: int) -> None:
        if partner is None:
            return
        if rank % 2 == 0:
            dist.send(x, partner, group)
            dist.recv(x, partner, group)
        else:
            dist.recv(x, partner, group)
            dist.send(x, partner, group)

    def pattern(of_rank: int) -> Tensor:
        """Zeros and ones, whose sums are exact in every dtype."""
        generator = torch.Generator().manual_seed(of_rank)
        return torch.randint(2, x.shape, generator=generator, dtype=torch.int8).to(dtype)

    def own(tensor: Tensor) -> Tensor:
        return tensor[rank * part : (rank + 1) * part]

    def total() -> Tensor:
        return sum(map(pattern, range(1, ranks)), pattern(0))

    def joined(pick: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Tensor:
        return torch.cat([pick(pattern(peer)) for peer in range(ranks)])

    # Each operation's call, and its expected output, which is None on a rank that gets none. The
    # root rotates with the turn, and the check uses turn 0.
    table: dict[str, tuple[Callable[[int], object], Callable[[], Tensor | None]]] = {
        "all_reduce": (lambda turn: dist.all_reduce(x, group=group), total),
        "all_gather": (lambda turn: _all_gather(y, x, group=group), joined),
        "reduce_scatter": (lambda turn: _reduce_scatter(y, x, group=group), lambda: own(total())),
        "all_to_all": (lambda turn: dist.all_to_all_single(y, x, group=group), lambda: joined(own)),
        "broadcast": (lambda turn: dist.broadcast(x, turn % ranks, group), lambda: pattern(0)),
        "reduce": (
            lambda turn: dist.reduce(x, turn % ranks, group=group),
            lambda: total() if rank == 0 else None,
        ),
        "gather": (
            lambda turn: dist.gather(x, ys if turn % ranks == rank else None, turn % ranks, group),
            lambda: joined() if rank == 0 else None,
        ),
        "scatter": (
            lambda turn: dist.scatter(y, xs if turn % ranks == rank else None, turn % ranks, group),
            lambda: own(pattern(0)),
        ),
        "send_recv": (ping_pong, lambda: pattern(rank & ~1)),
    }
    call, expect = table[operation]

    def verify() -> bool:
        x.copy_(pattern(rank))
        call(0)
        expected = expect()
        return expected is None or torch.equal(y, expected)

    share = (ranks - 1) / ranks
    bus_factor = share if divided else 1
    if operation == "all_reduce":
        bus_factor = 2 * share
    return Case(
        Contender(call, lambda turn: x.zero_()),
        verify,
        size=part * parts * dtype.itemsize,
        bus_factor=bus_factor,
        legs=2 if operation == "send_recv" else 1,
    )
