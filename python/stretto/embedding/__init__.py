"""Sharded embedding tables whose communication overlaps the forward and the backward pass."""

from ._bags import ShardedBags
from ._prefetch import prefetch
from ._tables import SGD, Adagrad, RowwiseAdagrad, Table

__all__ = ["SGD", "Adagrad", "RowwiseAdagrad", "ShardedBags", "Table", "prefetch"]
