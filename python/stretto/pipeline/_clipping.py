"""Clips the gradients of a model whose parameters lie on several ranks."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._dtensor import norms_of
from ._tied import TiedWeight


@torch.no_grad()
def clip_by_norm(
    parameters: Sequence[nn.Parameter],
    ties: Sequence[TiedWeight],
    max_norm: float,
    norm_type: float,
    *,
    group: dist.ProcessGroup,
    device: torch.device,
) -> Tensor:
    """Returns the norm before the clipping."""
    # Of a tied weight, only the first copy on the first of its ranks counts towards the norm.
    repeats: set[nn.Parameter] = set()
    for tie in ties:
        copies = list(tie.copies)
        repeats.update(copies[1:] if tie.ranks[0] == group.rank() else copies)
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    counted = [
        g.coalesce().values() if g.is_sparse else g
        for p, g in gradients.items()
        if p not in repeats
    ]
    zero = torch.zeros((), dtype=torch.float64, device=device)
    norms = torch.stack([zero, *(norm.to(zero) for norm in norms_of(counted, norm_type))])
    of_ranks = [norms.new_empty(()) for _ in range(group.size())]
    dist.all_gather(of_ranks, torch.linalg.vector_norm(norms, norm_type), group=group)
    total: Tensor = torch.linalg.vector_norm(torch.stack(of_ranks), norm_type)
    scale = max_norm / (total.item() + 1e-6)
    if scale < 1 or math.isnan(scale):
        for gradient in gradients.values():
            gradient.mul_(scale)
    wide = any(p.dtype == torch.float64 for p in parameters)
    return total if wide else total.float()
