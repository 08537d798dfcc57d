"""A table's weights or state as a checkpoint sees them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard import sharded_tensor as shards

Box = tuple[slice, ...]


@dataclass
class Sharded:
    """A tensor of which each rank holds one box, or none. Two boxes are equal or disjoint."""

    shape: tuple[int, ...]
    boxes: dict[int, Box]  # By rank in the group.
    local: Tensor
    group: dist.ProcessGroup

    def _distinct(self) -> dict[int, Box]:
        """Each different box, under the first rank that holds it."""
        firsts: dict[str, int] = {}
        for rank, box in self.boxes.items():
            firsts.setdefault(repr(box), rank)
        return {rank: self.boxes[rank] for rank in firsts.values()}

    def for_checkpoint(self) -> Any:
        """The value for a state dict. It shares this rank's memory, so loading needs no copy."""
        if len(self._distinct()) == 1 and len(self.boxes) == self.group.size():
            return self.local
        # torch.distributed.checkpoint mistakes its own format on a rank that has no shard, so such
        # ranks get an empty shard.
        nothing = (slice(self.shape[0], self.shape[0]), *(slice(0, n) for n in self.shape[1:]))
        boxes = dict.fromkeys(range(self.group.size()), nothing) | self._distinct()
        holds = self.group.rank() in self._distinct()
        local = self.local if holds else self.local.new_empty(0, *self.shape[1:])
        metadata = {
            rank: shards.ShardMetadata(  # type: ignore[attr-defined]
                [side.start for side in box],
                [side.stop - side.start for side in box],
                f"rank:{dist.get_global_rank(self.group, rank)}/cpu",
            )
            for rank, box in boxes.items()
        }
        own = [shards.Shard(local, metadata[self.group.rank()])]  # type: ignore[attr-defined]
        properties = shards.TensorProperties(dtype=torch.float32)  # type: ignore[attr-defined]
        whole = shards.ShardedTensorMetadata(  # type: ignore[attr-defined]
            [*metadata.values()], torch.Size(self.shape), properties
        )
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return shards.ShardedTensor._init_from_local_shards_and_global_metadata(  # type: ignore[attr-defined]
                own, whole, process_group=self.group
            )

    def source_in(self, value: Any, key: str) -> Tensor | None:
        """This rank's part of `value`, which is the whole tensor or one that is sharded alike."""
        if tuple(getattr(value, "shape", ())) != self.shape:
            shape = [*value.shape] if hasattr(value, "shape") else type(value).__name__
            raise ValueError(f"{key} must be a tensor of shape {[*self.shape]}, not {shape}")
        sharded = hasattr(value, "local_shards")
        everywhere = len(self.boxes) == self.group.size()
        boxes = self._distinct() if sharded and not everywhere else self.boxes
        box = boxes.get(self.group.rank())
        if box is None:
            return None
        if not sharded:
            own: Tensor = value[box]
            return own
        for shard in value.local_shards():
            corner = [side.start for side in box]
            if shard.metadata.shard_offsets == corner and shard.tensor.shape == self.local.shape:
                part: Tensor = shard.tensor
                return part
        raise ValueError(
            f"{key} is sharded in another way; load it through torch.distributed.checkpoint"
        )

    def sync_replicas(self) -> None:
        """Completes a load. Where some ranks, but not all, hold the same box, a checkpoint fills
        only the first one's, so this copies it to the others."""
        if len(self._distinct()) < len(self.boxes) < self.group.size():
            whole = self.whole()
            if self.group.rank() in self.boxes:
                self.local.copy_(whole)

    def whole(self) -> Tensor:
        result = torch.empty(self.shape, dtype=torch.float32)
        for rank, box in self._distinct().items():
            part = self.local if rank == self.group.rank() else result[box].contiguous()
            dist.broadcast(part, group=self.group, group_src=rank)
            result[box] = part
        return result


class TableModule(nn.Module):
    """Gives a table its key in `state_dict`. Its weight is neither a parameter nor a buffer, so
    that DDP, optimizers and `to` leave it alone."""

    def __init__(self, sharded: Sharded, flush: Callable[[], None]) -> None:
        super().__init__()
        self.sharded = sharded
        self._flush = flush

    @property
    def weight(self) -> Any:
        self._flush()
        return self.sharded.for_checkpoint()

    def named_buffers(self, prefix: str = "", *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """Lists the weight for `set_model_state_dict`, which finds keys by asking each module.

        A parent's `named_buffers` does not call this method, so DDP does not see the weight.
        """
        yield f"{prefix}.weight" if prefix else "weight", self.sharded.local

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *_: Any) -> None:
        destination[f"{prefix}weight"] = self.weight

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, unexpected, errors = rest
        key = f"{prefix}weight"
        unexpected += [other for other in state if other.startswith(prefix) and other != key]
        if key not in state:
            missing.append(key)
            return
        self._flush()
        try:
            load(self.sharded, self.sharded.source_in(state[key], key))
        except ValueError as error:
            errors.append(str(error))


@torch.no_grad()
def load(into: Sharded, source: Tensor | None) -> None:
    if source is not None and source.data_ptr() != into.local.data_ptr():
        into.local.copy_(source)
