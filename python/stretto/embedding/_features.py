"""Turns a batch's features into the engine's input, and its output into tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._tables import Table


def tensor_of(buffer: _core.WordBuffer, *shape: int) -> Tensor:
    """A tensor that shares the buffer's memory. A size of -1 is inferred."""
    if buffer.words == 0:
        return torch.empty([max(size, 0) for size in shape], dtype=torch.float32)
    tensor = torch.frombuffer(buffer, dtype=torch.float32)
    return tensor.resize_([buffer.words // shape[-1] if size < 0 else size for size in shape])


@dataclass
class _Feature:
    ids: Tensor
    lengths: Tensor
    weights: Tensor | None
    # Weights that need a gradient are applied by autograd, to unpooled rows.
    learned: Tensor | None


def _vector(value: object, what: str, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"has a {type(value).__name__} as its {what}, not a tensor")
    fits = value.is_floating_point() == dtype.is_floating_point and value.dtype != torch.bool
    if value.dim() != 1 or not value.is_cpu or not (fits or value.numel() == 0):
        kind = "floats" if dtype.is_floating_point else "integers"
        raise ValueError(
            f"needs its {what} as a vector of {kind} on the CPU, but has {value.dtype}"
            f"{[*value.shape]} on {value.device}"
        )
    return value.to(dtype).contiguous()


def _feature(value: Any) -> _Feature:
    if hasattr(value, "weights_or_none"):  # TorchRec's JaggedTensor.
        value = value.values(), value.lengths(), value.weights_or_none()
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise ValueError("is missing" if value is None else "must be (ids, lengths[, weights])")
    ids, lengths = _vector(value[0], "ids", torch.int64), _vector(value[1], "lengths", torch.int64)
    if len(value) == 2 or value[2] is None:
        return _Feature(ids, lengths, None, None)
    weights = _vector(value[2], "weights", torch.float32)
    if weights.requires_grad and torch.is_grad_enabled() and len(weights) == len(ids):
        return _Feature(ids, lengths, None, weights)
    return _Feature(ids, lengths, weights, None)


class Features:
    """A batch's features, converted for the engine.

    A mistake in them is not raised here. It travels with the batch, so that every rank raises
    it.
    """

    def __init__(self, given: Any, tables: Mapping[str, Table]) -> None:
        self._tables = tables
        self._features: list[_Feature] = []
        self._repeats: dict[str, Tensor] = {}
        try:
            self._read(given)
        except (ValueError, RuntimeError) as error:
            self.batch = _core.Batch([], str(error))
            return

        def memory(tensor: Tensor | None) -> tuple[int, int] | None:
            return None if tensor is None else (tensor.data_ptr(), tensor.numel())

        inputs = [
            (memory(f.ids), memory(f.lengths), memory(f.weights), f.learned is not None)
            for f in self._features
        ]
        self.batch = _core.Batch(inputs, "")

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
        for name in self._tables:
            try:
                self._features.append(_feature(given.get(name)))
            except ValueError as error:
                raise ValueError(f'feature "{name}" {error}') from None

    def finish(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        results = {}
        for (name, table), f, rows in zip(
            self._tables.items(), self._features, outputs, strict=True
        ):
            if f.learned is not None:
                rows = rows * f.learned[:, None]
            if f.learned is not None and table.pooling is not None:
                bags = torch.repeat_interleave(f.lengths)
                rows = rows.new_zeros(len(f.lengths), table.dim).index_add(0, bags, rows)
                if table.pooling == "mean":
                    rows = rows / f.lengths.clamp(min=1)[:, None]
            repeats = self._repeats.get(name) if table.pooling is not None else None
            results[name] = rows if repeats is None else rows.index_select(0, repeats)
        return results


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
