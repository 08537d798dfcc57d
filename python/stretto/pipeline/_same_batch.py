"""The check that the ranks of a language model's pipeline were given the same batch.

The first stage's rank supplies the ids, the last one's the labels, and each rank its own mask. If
their loaders shuffle differently, the model would otherwise learn the wrong labels in silence.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

from ._comm import StageComm
from ._step import Batch

_ABSENT = -(1 << 40)  # Less than every checksum and its negation.


def _checksum(values: list[Any]) -> int | None:
    """It covers only tensors of integers, as ids, labels, masks and positions are."""
    tensors = [v for v in values if type(v) is Tensor and not v.is_floating_point()]
    if not tensors:
        return None
    sums = [
        (t.flatten() * torch.arange(1, t.numel() + 1, device=t.device)).sum().item()
        for t in tensors
    ]
    return zlib.crc32(repr((sums, [t.shape for t in tensors])).encode())


def difference_in(batch: Batch, comm: StageComm) -> ValueError | None:
    """It is collective, and all ranks get the same answer. A rank may leave an argument out."""
    arguments = {
        "input_ids": [batch.inputs],
        "labels": [batch.target],
        "masks or other keywords": [batch.keywords[name] for name in sorted(batch.keywords)],
    }
    bounds = []
    for checksum in map(_checksum, arguments.values()):
        bounds += [_ABSENT, _ABSENT] if checksum is None else [checksum, -checksum]
    bounds = comm.max_over_ranks(bounds)
    for name, highest, negated_lowest in zip(arguments, bounds[::2], bounds[1::2], strict=True):
        if highest != _ABSENT and highest != -negated_lowest:
            return ValueError(
                f"the ranks of one pipeline were given different {name}. They need the same batch, "
                "so give each rank's loader a generator with the same seed, and let a "
                "DistributedSampler divide the data only between replicas"
            )
    return None
