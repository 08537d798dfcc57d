"""The module that looks up all features of a batch in sharded tables."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core
from ._backward import Origin, is_in_backward
from ._device import OutputFormat
from ._features import Features, Pooled
from ._inputs import tensor_of
from ._rules import Rule
from ._sharded_tables import ShardedTables
from ._table_module import TableModule
from ._tables import Table


@dataclass
class Prefetched:
    handle: _core.BatchHandle
    training: bool


def _collection_of(table: Table) -> str:
    """The keys are those of TorchRec's EmbeddingBagCollection and EmbeddingCollection."""
    return "embedding_bags" if table.pooling else "embeddings"


class ShardedBags(ShardedTables):
    """Embedding tables on the CPU, spread over a group's ranks. They change in backward, or with
    `update="step"` in `optimizer.step()`.

    Making it, calling it, `state_dict` and `full_weight` are collective. `plan` says what is where.
    The outputs go to the GPU that the module has been moved to, or else to the one that the ids
    come from.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        optimizer: Rule | None = None,
        group: dist.ProcessGroup | None = None,
        update: str = "backward",
    ) -> None:
        tables = list(tables)
        super().__init__(tables, optimizer, group, update)
        for table in tables:
            if _collection_of(table) not in self._modules:
                self.add_module(_collection_of(table), nn.ModuleDict())
            module = TableModule(self._weights[table.name], self._engine.flush)
            self.get_submodule(_collection_of(table))._modules[table.name] = module
        self._by_feature = {name: table for table in tables for name in table.features or ()}
        self._format = OutputFormat()
        self._prefetched: weakref.WeakValueDictionary[int, Prefetched] = (
            weakref.WeakValueDictionary()
        )
        # The running `prefetch` iterators that have staleness=1.
        self._stale_prefetchers: weakref.WeakSet[object] = weakref.WeakSet()

    def _check(self, tables: Sequence[Table]) -> None:
        if not tables:
            raise ValueError("there must be at least one table")
        for table in tables:
            if not table.name or "." in table.name:
                raise ValueError(
                    f'table "{table.name}": a name must be neither empty nor have a dot, to fit a '
                    "checkpoint's keys"
                )

    def _key_of(self, table: Table) -> str:
        return f"{_collection_of(table)}.{table.name}.weight"

    def forward(self, features: Any) -> Mapping[str, Tensor]:
        """Takes `{feature: (ids, lengths)}`, with weights as a third if there are any, or a
        KeyedJaggedTensor. Gives a row for each bag, or for each id where there is no pooling."""
        given, recording = self._read(features), torch.is_grad_enabled()
        trains = any(table.requires_grad for table in self._stand_ins.values())
        if self._stale_prefetchers and is_in_backward():
            raise RuntimeError(
                "under staleness=1 a lookup cannot be recomputed in backward, where it would see "
                "newer rows; keep it outside activation checkpointing"
            )
        self._begin_forward()
        for key, prefetched in list(self._prefetched.items()):
            if prefetched.training == recording and prefetched.handle.matches(given.batch):
                handle = self._prefetched.pop(key).handle
                break
        else:
            handle = self._engine.send(given.batch, prefetched=False, present=True)
        try:
            self._engine.forward(handle)
        finally:  # It may raise the last batch's error on this rank alone.
            if recording and trains:
                self._engine.expect_gradient()
        device, shapes = self._format.device or given.device, given.shapes_of_outputs()
        reserved = None if device is None else self._copies[device].reserve(shapes)

        def receive() -> list[Tensor]:
            buffers = zip(self._engine.outputs(handle), shapes, strict=True)
            outputs = [tensor_of(buffer, *shape) for buffer, shape in buffers]
            if device is None or reserved is None:
                return outputs
            return self._copies[device].upload(outputs, reserved)

        def wait() -> dict[str, Tensor]:
            tables = enumerate(self._by_feature.values())
            origins = [Origin(self._stand_ins[t.name], handle, output) for output, t in tables]
            with torch.set_grad_enabled(recording):
                return given.finish(self._collector.record(origins, receive), self._format.dtype)

        return Pooled(list(self._by_feature), wait)

    def _read(self, features: Any) -> Features:
        return Features(features, self._by_feature, self._copies)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._format = self._format.after(fn)
        return self
