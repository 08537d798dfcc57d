"""A table's first values."""

import hashlib

import torch
from torch import Tensor

from ._sharded import Sharded
from ._tables import Table

# An `init` function fills this many numbers at a time, in whole rows.
_BLOCK_ELEMENTS = 1 << 18


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


@torch.no_grad()
def initialise(weights: Sharded, table: Table, seed: int) -> None:
    """Fills this rank's shard from `table.init`.

    An `init` function sees the same blocks of rows and the same random numbers under any
    sharding.
    """
    if (box := weights.boxes.get(weights.group.rank())) is None or table.init is None:
        return
    if isinstance(table.init, Tensor):
        weights.local.copy_(table.init[box])
        return
    rows, step = box[0], max(_BLOCK_ELEMENTS // table.dim, 1)
    buffer = torch.empty(min(step, table.rows), table.dim, dtype=torch.float32, device="cpu")
    for first in range(rows.start // step * step, rows.stop, step):
        block = buffer[: table.rows - first].zero_()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of(seed, first))
            result = table.init(block)
        if isinstance(result, Tensor):
            block.copy_(result)
        weights.write_rows(first, block)
