"""A rank's part of a table, or of its optimizer's state, as a value in a state dict."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils._pytree import tree_map_only

from ._wrapper import Wrapper

aten = torch.ops.aten


class TablePart(Wrapper):
    """A tensor of the whole table's shape that holds only this rank's block, which may be empty.
    `corner` is the index of the block's first element.

    It answers torch.distributed.checkpoint's questions, and can be copied, as `async_save` does.
    Files that `torch.save` has written name this class and its arguments.
    """

    _local_tensor: Tensor
    corner: tuple[int, ...]
    # `async_save` may pickle its copy for another process, which is not the user's mistake.
    _is_staged = False

    def __new__(cls, local: Tensor, corner: tuple[int, ...], shape: tuple[int, ...]) -> Self:
        self = cls._make(shape)
        self._local_tensor, self.corner = local, corner
        return self

    def to_local(self, **_: object) -> Tensor:
        return self._local_tensor

    def local_shards(self) -> list[Any]:
        """As PyTorch's ShardedTensor and TorchRec give it."""
        from torch.distributed._shard import sharded_tensor

        shard = sharded_tensor.Shard.from_tensor_and_offsets  # type: ignore[attr-defined]
        return [shard(self._local_tensor, [*self.corner], dist.get_rank())]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        if self._local_tensor.numel() == 0:
            return []
        return [ChunkStorageMetadata(torch.Size(self.corner), self._local_tensor.shape)]

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: MetadataIndex) -> Tensor:
        return self._local_tensor

    def _with_local(self, local: Tensor) -> "TablePart":
        return TablePart(local, self.corner, tuple(self.shape))

    def _is_like(self, other: Tensor) -> bool:
        return (
            isinstance(other, TablePart)
            and other.corner == self.corner
            and other._local_tensor.shape == self._local_tensor.shape
        )

    def __deepcopy__(self, _: object) -> "TablePart":
        return self._with_local(self._local_tensor.clone())

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        if not self._is_staged:
            warnings.warn(
                "this saves only one rank's part of a sharded table. To save all of it, use "
                "torch.distributed.checkpoint, or embedding.unshard(model) first",
                stacklevel=2,
            )
        return TablePart, (self._local_tensor, self.corner, tuple(self.shape))

    @classmethod
    def _handle(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self = args[0]
        if func in (aten.detach.default, aten.clone.default):
            return self._with_local(func(self._local_tensor))
        if func in (aten.new_empty.default, aten.zeros_like.default):
            # A stager starts its copy with one of these, and then sets or fills the local tensor.
            staged = self._with_local(torch.empty_like(self._local_tensor))
            staged._is_staged = True
            return staged
        if func is aten.copy_.default and isinstance(self, TablePart) and self._is_like(args[1]):
            self._local_tensor.copy_(args[1]._local_tensor)
            self._is_staged = True
            return self
        raise RuntimeError(
            f"one rank's part of a sharded table cannot be used in {func}. Take this rank's "
            "numbers with to_local(), or on all ranks the whole table with full_tensor()"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        held = [*self._local_tensor.shape]
        return f"<{held} from {[*self.corner]} of a sharded table of {[*self.shape]}>"


class LiveTablePart(TablePart, DTensor):
    """A part that shares the table's memory, and can gather the rest.

    No placement of a DTensor describes a table that lies on one rank. But PyTorch gathers only
    DTensors for `full_state_dict=True`, so this is one, with its own `redistribute`.
    """

    _whole: Callable[[], Tensor]

    def connect(self, group: dist.ProcessGroup, whole: Callable[[], Tensor]) -> Self:
        self._spec = DTensorSpec(DeviceMesh.from_group(group, "cpu"), (Shard(0),))
        # A stager copies attributes deeply, except for functions.
        self._whole = lambda: whole()
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch 2.11 would hand each operation to DTensor's own dispatcher."""
        with torch._C.DisableTorchFunctionSubclass():
            plain_args = tree_map_only(cls, lambda part: part._with_local(part.to_local()), args)
            result = func(*plain_args, **(kwargs or {}))
        return args[0] if args and result is plain_args[0] else result

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        whole = DTensor.from_local(self._whole(), self.device_mesh, [Replicate()])
        return whole.redistribute(device_mesh, placements, **options)

    def full_tensor(self, **_: object) -> Tensor:
        return self._whole()


torch.serialization.add_safe_globals([TablePart])
