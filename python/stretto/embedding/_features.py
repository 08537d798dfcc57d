"""The features that a ShardedBags takes, and the outputs that it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._device import CopiesByDevice
from ._inputs import Input, batch_of, bring_to_host, vector
from ._tables import Table


class Features:
    """A batch's features, converted for the engine.

    A mistake in them is not raised here. It travels with the batch, so that every rank raises
    it.
    """

    def __init__(self, given: Any, tables: Mapping[str, Table], copies: CopiesByDevice) -> None:
        self.device: torch.device | None = None  # The GPU that any of them have come from.
        self._tables = tables
        self._inputs: list[Input] = []
        # Weights that need a gradient are applied by autograd, to unpooled rows.
        self._learned_weights: dict[str, Tensor] = {}
        self._repeats: dict[str, Tensor] = {}
        try:
            self._read(given)
            self.device = bring_to_host(self._inputs, copies)
            self.batch = batch_of(self._inputs)
        except (ValueError, RuntimeError) as error:
            self._inputs = []
            self.batch = _core.Batch([], str(error))

    def _read(self, given: Any) -> None:
        if hasattr(given, "length_per_key"):  # TorchRec's KeyedJaggedTensor.
            if sum(given.length_per_key()) != len(given.values()):
                raise ValueError(
                    f"the lengths of {given.keys()} add up to {sum(given.length_per_key())}, "
                    f"but there are {len(given.values())} ids"
                )
            weights = given.weights_or_none()
            if weights is not None and len(weights) != len(given.values()):
                raise ValueError(
                    f"{given.keys()} have {len(weights)} weights, but {len(given.values())} ids"
                )
            # A deduplicated batch lists, for each sample, the bag that it repeats.
            if inverse := given.inverse_indices_or_none():
                self._repeats = dict(zip(*inverse, strict=True))
            given = given.to_dict()
        if not isinstance(given, Mapping):
            raise ValueError(f"the features are a {type(given).__name__}, not a dict of them")
        for name, table in self._tables.items():
            try:
                self._add(name, table, given.get(name))
            except ValueError as error:
                raise ValueError(f'feature "{name}" {error}') from None

    def _add(self, name: str, table: Table, value: Any) -> None:
        if hasattr(value, "weights_or_none"):  # TorchRec's JaggedTensor.
            value = value.values(), value.lengths(), value.weights_or_none()
        if not isinstance(value, (tuple, list)) or len(value) not in (2, 3):
            raise ValueError("is missing" if value is None else "must be (ids, lengths[, weights])")
        ids, lengths = (
            vector(value[0], "ids", torch.int64),
            vector(value[1], "lengths", torch.int64),
        )
        added = Input(len(self._inputs), table.pooling, ids, lengths)
        if len(value) == 3 and value[2] is not None:
            weights = vector(value[2], "weights", torch.float32)
            if weights.requires_grad and torch.is_grad_enabled() and len(weights) == len(ids):
                self._learned_weights[name], added.pooling = weights, None
            else:
                added.weights = weights
        self._inputs.append(added)

    def shapes_of_outputs(self) -> list[tuple[int, int]]:
        """Of the engine's outputs. There are none for a batch that could not be read."""
        tables = zip(self._tables.values(), self._inputs, strict=False)
        return [(each.output_rows(), table.dim) for table, each in tables]

    def finish(self, outputs: Sequence[Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        results = {}
        for (name, table), each, rows in zip(
            self._tables.items(), self._inputs, outputs, strict=True
        ):
            if name in self._learned_weights:
                rows = rows * self._learned_weights[name][:, None].to(rows.device)
                rows = _pooled(rows, each.bags, table.pooling)
            if table.pooling is not None and name in self._repeats:
                rows = rows.index_select(0, self._repeats[name].to(rows.device))
            results[name] = rows if rows.dtype == dtype else rows.to(dtype)
        return results


def _pooled(rows: Tensor, lengths: Tensor, pooling: str | None) -> Tensor:
    if pooling is None:
        return rows
    bags = torch.repeat_interleave(lengths).to(rows.device)
    sums = rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, bags, rows)
    return sums if pooling == "sum" else sums / lengths.clamp(min=1)[:, None].to(rows.device)


class Pooled(Mapping[str, Tensor]):
    """The outputs by feature. The first access to one waits for them all."""

    def __init__(self, names: Sequence[str], wait: Callable[[], dict[str, Tensor]]) -> None:
        self._names = names
        self._wait: Callable[[], dict[str, Tensor]] | None = wait
        self._outputs: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if self._wait is not None:
            self._outputs = self._wait()
            self._wait = None  # This releases the batch.
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<outputs for {', '.join(self._names)}>"
