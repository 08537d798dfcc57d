"""Sharded embedding tables whose communication overlaps the forward and the backward pass."""

from ._bags import ShardedBags
from ._prefetch import prefetch
from ._rules import SGD, Adagrad, Adam, RowwiseAdagrad
from ._shard import shard, unshard
from ._tables import Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "RowwiseAdagrad",
    "ShardedBags",
    "Table",
    "prefetch",
    "shard",
    "unshard",
]
