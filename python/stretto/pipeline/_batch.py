"""Cuts a step's arguments into microbatches."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def bounds(samples: int, microbatches: int, index: int) -> tuple[int, int]:
    """The range of a microbatch's samples. The first few get one more, as in `tensor_split`."""
    each, extra = divmod(samples, microbatches)
    return index * each + min(index, extra), (index + 1) * each + min(index + 1, extra)


def samples_in(inputs: Any) -> int:
    for leaf in pytree.tree_leaves(inputs):
        if isinstance(leaf, Tensor) and leaf.dim() > 0:
            return len(leaf)
    raise ValueError(
        "the rank with stage 0 needs the input: a tensor, or a tuple of them, with the samples in "
        f"dimension 0; it got {type(inputs).__name__}"
    )


def slice_rows(name: str, value: Any, samples: int, start: int, stop: int, *, shared: bool) -> Any:
    """Takes the rows from `start` up to `stop` of every tensor in `value`.

    With `shared`, a tensor that has one row belongs to all samples, and is left as it is.
    """

    def rows(tensor: Tensor) -> Tensor:
        if tensor.dim() > 0 and len(tensor) == samples:
            return tensor[start:stop]
        if tensor.dim() == 0 or (shared and len(tensor) == 1):
            return tensor
        hint = "; give a tensor that all samples share a first dimension of 1" if shared else ""
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}, but the batch has {samples} samples{hint}"
        )

    return pytree.tree_map_only(Tensor, rows, value)


def joined(outputs: list[Any]) -> Any:
    """Concatenates the microbatches' outputs. Values with no batch dimension become a list."""

    def join(*parts: Any) -> Any:
        if all(isinstance(part, Tensor) and part.dim() > 0 for part in parts):
            return torch.cat(parts)
        return None if all(part is None for part in parts) else list(parts)

    return pytree.tree_map(join, *outputs) if outputs else None
