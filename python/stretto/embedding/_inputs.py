"""Converts the ids of lookups into a batch for the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _core
from ._device import CopiesByDevice
from ._tables import POOLINGS

# In the order of the engine's enumeration.
LENGTHS, OFFSETS, OFFSETS_AND_END = range(3)


@dataclass(slots=True)
class Input:
    """One lookup. Its tensors are contiguous vectors."""

    feature: int
    pooling: str | None
    ids: Tensor
    bags: Tensor  # Their lengths or their offsets, as `bag_format` says.
    weights: Tensor | None = None
    bag_format: int = LENGTHS
    padding_row: int | None = None

    def output_rows(self) -> int:
        if self.pooling is None:
            return self.ids.numel()
        return max(self.bags.numel() - (self.bag_format == OFFSETS_AND_END), 0)

    def native(self) -> tuple[object, ...]:
        """The options, and the address and length of each tensor."""
        ids, bags, weights = self.ids, self.bags, self.weights
        return (
            (self.feature, POOLINGS.index(self.pooling), self.bag_format, self.padding_row),
            (ids.data_ptr(), ids.numel()),
            (bags.data_ptr(), bags.numel()),
            None if weights is None else (weights.data_ptr(), weights.numel()),
        )


def vector(value: object, what: str, dtype: torch.dtype) -> Tensor:
    """The error continues a sentence whose subject is the feature."""
    if not isinstance(value, Tensor):
        raise ValueError(f"has a {type(value).__name__} as its {what}, not a tensor")
    if value.dtype == dtype and value.dim() == 1 and value.is_cpu:
        return value.contiguous()
    fits = value.is_floating_point() == dtype.is_floating_point and value.dtype != torch.bool
    if value.dim() != 1 or value.is_meta or not (fits or value.numel() == 0):
        kind = "floats" if dtype.is_floating_point else "integers"
        raise ValueError(
            f"needs its {what} as a vector of {kind}, but has {value.dtype}"
            f"{[*value.shape]} on {value.device}"
        )
    return value.to(dtype).contiguous()


def bring_to_host(inputs: Sequence[Input], copies: CopiesByDevice) -> torch.device | None:
    """Returns the GPU that any of their tensors have come from."""
    places = [
        (each, name, tensor)
        for each in inputs
        for name in ("ids", "bags", "weights")
        if (tensor := getattr(each, name)) is not None and not tensor.is_cpu
    ]
    if not places:
        return None
    tensors: list[Tensor] = [tensor for _, _, tensor in places]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ValueError(f"the features are on several GPUs: {', '.join(sorted(devices))}")
    device = tensors[0].device
    for (each, name, _), copy in zip(places, copies[device].download(tensors), strict=True):
        setattr(each, name, copy)
    return device


def batch_of(inputs: Sequence[Input]) -> _core.Batch:
    """It points into the inputs' tensors, which must be on the host."""
    return _core.Batch([each.native() for each in inputs], "")


def tensor_of(buffer: _core.WordBuffer, *shape: int) -> Tensor:
    """A tensor that shares the buffer's memory."""
    if buffer.words == 0:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.float32).resize_(shape)
