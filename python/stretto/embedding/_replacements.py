"""The modules that take the place of `nn.Embedding` and `nn.EmbeddingBag`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn import functional

from ._backward import is_in_backward
from ._deferred import without_deferred
from ._device import OutputFormat
from ._inputs import OFFSETS, OFFSETS_AND_END, Input, vector
from ._lookup_queue import LookupQueue
from ._sharded_tables import ShardedTables
from ._table_module import TableModule

_ONE_BAG = torch.zeros(1, dtype=torch.int64, device="cpu")


class Replacement(TableModule):
    """Takes a plain table's place. It shows that module's attributes, and keeps it for unshard."""

    def __init__(
        self,
        original: nn.Embedding | nn.EmbeddingBag,
        path: str,
        feature: int,
        table: str,
        tables: ShardedTables,
        queue: LookupQueue,
    ) -> None:
        super().__init__(tables._weights[table], tables._engine.flush)
        self.training = original.training
        self._path, self._feature, self._queue = path, feature, queue
        self._stand_in = tables._stand_ins[table]
        self._format = OutputFormat.of(original.weight)
        # Assigning modules would make them children.
        vars(self).update(_original=original, _tables=tables)

    _original: nn.Embedding | nn.EmbeddingBag
    _tables: ShardedTables

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name not in vars(self._original):
                raise
            return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" or name in nn.EmbeddingBag.__constants__:
            raise AttributeError(f"a sharded table's {name} cannot be changed; set it before shard")
        super().__setattr__(name, value)

    @property
    def weight(self) -> Tensor:
        return self._stand_in

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._format = self._format.after(fn)
        return self

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """For a loop that freezes this module. Those that walk a model pass `recurse=False`."""
        return iter([self._stand_in] if recurse else [])

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._stand_in.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stand_in.gradients.clear([self._stand_in], set_to_none)

    def __getstate__(self) -> NoReturn:
        self._tables.__getstate__()

    def extra_repr(self) -> str:
        return self._original.extra_repr()

    @_disable_dynamo
    def _run(self, look_up: Callable[..., Tensor], is_compiled: bool, *arguments: Any) -> Tensor:
        """A compiled graph takes only plain tensors. So does the recomputation of an activation
        checkpoint, which ends as soon as it has seen the tensors that it needs."""
        output: Tensor = self._queue.run(look_up, *arguments)
        return without_deferred(output) if is_compiled or is_in_backward() else output

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._queue.raise_on_all_ranks(f'feature "{self._path}" {error}')

    def _start(self, given: Input, *shape: int) -> Tensor:
        given.padding_row = self._original.padding_idx
        shape = (*shape, self._original.embedding_dim)
        return self._queue.add(given, self._stand_in, shape, self._format)


def _copied(value: object, what: str, dtype: torch.dtype) -> Tensor:
    """A copy, since the model may change its tensor before the lookup is sent."""
    return vector(value.flatten() if isinstance(value, Tensor) else value, what, dtype).clone()


class ShardedEmbedding(Replacement):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self._run(self._look_up, torch.compiler.is_compiling(), input)
        return output

    def _look_up(self, ids: Any) -> Tensor:
        if getattr(ids, "layout", None) == torch.jagged:
            rows = without_deferred(self._look_up(ids.values()))
            return torch.nested.nested_tensor_from_jagged(rows, ids.offsets(), ids.lengths())
        with self._checking():
            flat = _copied(ids, "ids", torch.int64)
        return self._start(Input(self._feature, None, flat, _ONE_BAG, None, OFFSETS), *ids.shape)


class ShardedEmbeddingBag(Replacement):
    _original: nn.EmbeddingBag

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        is_compiled = torch.compiler.is_compiling()
        output: Tensor = self._run(self._look_up, is_compiled, input, offsets, per_sample_weights)
        return output

    def _look_up(self, ids: Any, offsets: Any, weights: Any) -> Tensor:
        with self._checking():
            given = self._read(ids, offsets, weights)
        is_learned = given.weights is not None and given.weights.requires_grad
        if given.pooling == "max" or is_learned:
            return self._pool_here(given)
        return self._start(given, given.output_rows())

    def _read(self, ids: Any, offsets: Any, weights: Any) -> Input:
        bag_format = OFFSETS_AND_END if self._original.include_last_offset else OFFSETS
        if getattr(ids, "layout", None) == torch.jagged:
            ids, offsets, bag_format = ids.values(), ids.offsets(), OFFSETS_AND_END
            weights = weights if weights is None else weights.values()
        flat = _copied(ids, "ids", torch.int64)
        if ids.dim() == 2 and offsets is None:
            offsets, bag_format = torch.arange(len(ids), device="cpu") * ids.shape[1], OFFSETS
        elif ids.dim() != 1 or offsets is None:
            raise ValueError(
                "needs a matrix of ids, or a vector of ids with offsets, but has ids of "
                f"{[*ids.shape]} {'without' if offsets is None else 'with'} offsets"
            )
        offsets = vector(offsets, "offsets", torch.int64).clone()
        given = Input(self._feature, self._original.mode, flat, offsets, None, bag_format)
        if weights is not None:
            given.weights = _copied(weights, "weights", torch.float32)
            if weights.shape != ids.shape:
                raise ValueError(f"has weights of {[*weights.shape]}, but ids of {[*ids.shape]}")
            if given.pooling != "sum":
                raise ValueError(f'has weights, which need the mode "sum", not "{given.pooling}"')
        return given

    def _pool_here(self, given: Input) -> Tensor:
        """Shards only add, and give no gradient for weights. So this fetches a row for each id, and
        lets PyTorch pool them. The padding is then one more row, after the last."""
        ids, count = given.ids, len(given.ids)
        unpooled = Input(self._feature, None, ids, given.bags, None, given.bag_format)
        rows = functional.pad(self._start(unpooled, count), (0, 0, 0, 1))
        positions = torch.arange(count, device=rows.device)
        if self._original.padding_idx is not None:
            positions = positions.masked_fill(
                (ids == self._original.padding_idx).to(rows.device), count
            )
        return functional.embedding_bag(
            positions,
            rows,
            given.bags.to(rows.device),
            mode=self._original.mode,
            per_sample_weights=None if given.weights is None else given.weights.to(rows),
            include_last_offset=given.bag_format == OFFSETS_AND_END,
            padding_idx=count,
        )
