"""A table's weights or state, as a tensor that is spread over the ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._table_part import LiveTablePart, TablePart

Box = tuple[slice, ...]
# Whole tables travel in blocks of rows with about this many numbers.
_BLOCK_ELEMENTS = 1 << 22


@dataclass
class Sharded:
    """A tensor of which each rank holds one box, or none. Two boxes are equal or disjoint."""

    shape: tuple[int, ...]
    boxes: dict[int, Box]  # By rank in the group.
    local: Tensor
    group: dist.ProcessGroup
    backend: Any  # Stretto's, for the group's ranks and for tensors on the CPU.

    def _distinct(self) -> dict[int, Box]:
        """Each different box, under the first rank that holds it."""
        firsts: dict[str, int] = {}
        for rank, box in self.boxes.items():
            firsts.setdefault(repr(box), rank)
        return {rank: self.boxes[rank] for rank in firsts.values()}

    def _own_box(self) -> Box | None:
        return self.boxes.get(self.group.rank())

    def for_checkpoint(self) -> Tensor:
        """The value for a state dict. It shares this rank's memory, so loading needs no copy."""
        if len(self._distinct()) == 1 and len(self.boxes) == self.group.size():
            return self.local
        box = self._own_box()
        corner = self.shape if box is None else tuple(side.start for side in box)
        return LiveTablePart(self.local, corner, self.shape).connect(self.group, self.whole)

    def source_in(self, value: Any, key: str) -> Tensor | None:
        """This rank's part of `value`, which is the whole tensor or one that is sharded alike."""
        if tuple(getattr(value, "shape", [None])) != self.shape:
            shape = [*value.shape] if hasattr(value, "shape") else type(value).__name__
            raise ValueError(f"{key} must be a tensor of shape {[*self.shape]}, not {shape}")
        if (box := self._own_box()) is None:
            return None
        if isinstance(value, TablePart):
            parts = [(value.corner, value.to_local())]
        elif hasattr(value, "local_shards"):
            parts = [(tuple(s.metadata.shard_offsets), s.tensor) for s in value.local_shards()]
        else:
            own: Tensor = value[box]
            return own
        for corner, part in parts:
            if corner == tuple(side.start for side in box) and part.shape == self.local.shape:
                return part
        if self._is_partly_replicated() and self.group.rank() not in self._distinct():
            return None
        raise ValueError(
            f"{key} is another rank's part, or is sharded in another way; save and load it through "
            "torch.distributed.checkpoint"
        )

    @torch.no_grad()
    def load(self, source: Tensor | None) -> None:
        if source is not None and source.data_ptr() != self.local.data_ptr():
            self.local.copy_(source)

    def _is_partly_replicated(self) -> bool:
        return len(self._distinct()) < len(self.boxes) < self.group.size()

    def sync_replicas(self) -> None:
        """Completes a load. Where some ranks, but not all, hold the same box, a ShardedTensor has
        only the first one's, so this copies it to the others."""
        if self._is_partly_replicated():
            whole = self.whole()
            if self._own_box() is not None:
                self.local.copy_(whole)

    def whole(self) -> Tensor:
        result = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for rank, box in self._distinct().items():
            part = self.local if rank == self.group.rank() else result[box].contiguous()
            self.backend.broadcast(part, rank).wait()
            result[box] = part
        return result

    def write_rows(self, first: int, rows: Tensor) -> None:
        """Keeps this rank's part of some whole rows, the first of which has the number `first`."""
        if (box := self._own_box()) is None:
            return
        own, columns = box
        start, stop = max(first, own.start), min(first + len(rows), own.stop)
        if start < stop:
            self.local[start - own.start : stop - own.start] = rows[
                start - first : stop - first, columns
            ]

    @torch.no_grad()
    def fill_from_first_rank(self, whole: Tensor) -> None:
        """As DDP does, so the other ranks may have drawn other values, or have none."""
        step = max(_BLOCK_ELEMENTS // self.shape[1], 1)
        for first in range(0, len(whole), step):
            rows = torch.empty(whole[first : first + step].shape, dtype=torch.float32, device="cpu")
            if self.group.rank() == 0:
                rows.copy_(whole[first : first + step])
            self.backend.broadcast(rows, 0).wait()
            self.write_rows(first, rows)
