"""The dense part of DLRM (Naumov et al., 2019), and its measure of quality."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from criteo import DENSE, SPARSE
from torch import Tensor, nn


def _layers(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))


class Dense(nn.Module):
    def __init__(self, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(SPARSE + 1, SPARSE + 1, 1)
        self.pairs = rows * (SPARSE + 1) + columns
        self.bottom = _layers(DENSE, *hidden, dim)
        self.top = _layers(dim + len(self.pairs), *hidden, 1)[:-1]
        self.stack: Callable[[Any], Tensor] = lambda pooled: torch.stack([*pooled.values()], 1)

    def forward(self, dense: Tensor, pooled: Any) -> Tensor:
        """The first use of `pooled` waits for the lookups, so it comes late."""
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], self.stack(pooled)], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits: Tensor = self.top(torch.cat([bottom, products], 1))
        return logits[:, 0]


def area_under_curve(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click scores above a non-click."""
    others, clicks = scores[labels == 0].sort().values, scores[labels == 1]
    # Searching from the left and from the right counts a tie once and a lower score twice.
    below = sum(int(torch.searchsorted(others, clicks, right=tie).sum()) for tie in (False, True))
    return below / (2 * len(others) * len(clicks)) if len(others) and len(clicks) else math.nan
