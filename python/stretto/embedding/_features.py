"""Turns a batch's features into the engine's input, and its output into tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._device import DeviceCopies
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
    if value.dim() != 1 or value.is_meta or not (fits or value.numel() == 0):
        kind = "floats" if dtype.is_floating_point else "integers"
        raise ValueError(
            f"needs its {what} as a vector of {kind}, but has {value.dtype}"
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

    def __init__(
        self,
        given: Any,
        tables: Mapping[str, Table],
        copies_for: Callable[[torch.device], DeviceCopies],
    ) -> None:
        self.device: torch.device | None = None  # The GPU that any of them have come from.
        self._tables = tables
        self._features: list[_Feature] = []
        self._repeats: dict[str, Tensor] = {}
        try:
            self._read(given)
            self._bring_to_host(copies_for)
        except (ValueError, RuntimeError) as error:
            self._features = []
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

    def _bring_to_host(self, copies_for: Callable[[torch.device], DeviceCopies]) -> None:
        places = [
            (feature, name, tensor)
            for feature in self._features
            for name in ("ids", "lengths", "weights")
            if (tensor := getattr(feature, name)) is not None and not tensor.is_cpu
        ]
        if not places:
            return
        tensors = [tensor for _, _, tensor in places]
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise ValueError(f"the features are on several GPUs: {', '.join(sorted(devices))}")
        self.device = tensors[0].device
        copies = copies_for(tensors[0].device).download(tensors)
        for (feature, name, _), copy in zip(places, copies, strict=True):
            setattr(feature, name, copy)

    def shapes_of_outputs(self) -> list[tuple[int, int]]:
        """Of the engine's outputs. There are none for a batch that could not be read."""
        return [
            (len(f.ids if table.pooling is None or f.learned is not None else f.lengths), table.dim)
            for table, f in zip(self._tables.values(), self._features, strict=False)
        ]

    def finish(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        results = {}
        for (name, table), f, rows in zip(
            self._tables.items(), self._features, outputs, strict=True
        ):
            if f.learned is not None:
                rows = rows * f.learned[:, None].to(rows.device)
            if f.learned is not None and table.pooling is not None:
                bags = torch.repeat_interleave(f.lengths).to(rows.device)
                rows = rows.new_zeros(len(f.lengths), table.dim).index_add(0, bags, rows)
                if table.pooling == "mean":
                    rows = rows / f.lengths.clamp(min=1)[:, None].to(rows.device)
            repeats = self._repeats.get(name) if table.pooling is not None else None
            results[name] = (
                rows if repeats is None else rows.index_select(0, repeats.to(rows.device))
            )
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
