"""The check that the ranks of a model's pipeline were given the same batch.

The first stage's rank supplies the ids, the last one's the labels, and each rank its own mask. If
their loaders shuffle differently, the model would otherwise learn the wrong labels in silence.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._comm import StageComm
from ._step import Batch

_ABSENT = -(1 << 40)  # Less than every checksum and its negation.


def _is_dense_integers(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return not value.is_floating_point() and not value.is_complex()


def _checksum(values: list[Any]) -> int | None:
    """It covers only tensors of integers, as ids, labels, masks and positions are."""
    tensors = [value for value in pytree.tree_leaves(values) if _is_dense_integers(value)]
    if not tensors:
        return None
    sums = [(t.flatten().long() * _weights(t.numel(), t.device)).sum().item() for t in tensors]
    return zlib.crc32(repr((sums, [t.shape for t in tensors])).encode())


def _weights(count: int, device: torch.device) -> Tensor:
    """A scattered number for each position, so that the same labels in another order differ."""
    scattered = torch.arange(1, count + 1, device=device) * 2654435761 % (1 << 31)
    return scattered ^ (scattered >> 13)


def check_same_on_all_ranks(batch: Batch, arguments: dict[str, list[Any]], comm: StageComm) -> None:
    """Gives the batch an error on all ranks if any of its `arguments` differs between them.

    It is collective. A rank may leave an argument out.
    """
    bounds = []
    for checksum in map(_checksum, arguments.values()):
        bounds += [_ABSENT, _ABSENT] if checksum is None else [checksum, -checksum]
    bounds = comm.max_over_ranks(bounds)
    for name, highest, negated_lowest in zip(arguments, bounds[::2], bounds[1::2], strict=True):
        if highest != _ABSENT and highest != -negated_lowest:
            batch.error = batch.error or ValueError(
                f"the ranks of one pipeline were given different {name}. They need the same batch, "
                "so give each rank's loader a generator with the same seed, and let a "
                "DistributedSampler divide the data only between replicas"
            )
