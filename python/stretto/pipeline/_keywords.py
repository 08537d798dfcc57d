"""The keywords of a step: those that only some ranks were given, and those that a stage changes."""

from collections import deque
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from .._groups import gathered

_CONSTANTS = (type(None), Number, str, bytes, torch.dtype, torch.device)


def given_names(keywords: Mapping[str, Any]) -> list[str]:
    return sorted(name for name, value in keywords.items() if value is not None)


def with_missing_keywords(
    keywords: Mapping[str, Any],
    needs: Callable[[str, bool], bool],
    group: dist.ProcessGroup,
    device: torch.device,
) -> dict[str, Any]:
    """Adds each keyword that this rank `needs` and lacks, from the first rank that has it.

    `needs` is also told whether the value can be sent. It is collective, and raises a
    ValueError on all ranks for a value that cannot be sent.
    """
    can_send = {name: _is_data(keywords[name]) for name in given_names(keywords)}
    sources: dict[str, tuple[int, bool]] = {}
    for rank, names in enumerate(gathered(can_send, group)):
        for name, is_data in names.items():
            sources.setdefault(name, (rank, is_data))
    lacking = [
        name
        for name, (_, is_data) in sources.items()
        if name not in can_send and needs(name, is_data)
    ]
    wanted = {name: rank for rank, names in enumerate(gathered(lacking, group)) for name in names}
    for name, rank in wanted.items():
        if not sources[name][1]:
            first, other = (dist.get_global_rank(group, r) for r in (sources[name][0], rank))
            raise ValueError(
                f"rank {first} was given the keyword {name}, but rank {other} was not, though its "
                "stage takes it; only tensors, numbers and strings are passed on"
            )
    if not wanted:
        return dict(keywords)
    own = {name: keywords[name] for name in wanted if sources[name][0] == group.rank()}
    values = gathered(_copied_to(torch.device("cpu"), own), group)
    received = {name: values[sources[name][0]][name] for name in lacking}
    return {**keywords, **_copied_to(device, received)}


def _is_data(value: Any) -> bool:
    return all(isinstance(leaf, (Tensor, *_CONSTANTS)) for leaf in pytree.tree_leaves(value))


def _copied_to(device: torch.device, values: dict[str, Any]) -> dict[str, Any]:
    """Copies the tensors even on their own device, as pickling a view sends all its storage."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    copies: dict[str, Any] = pytree.tree_map_only(Tensor, copy, values)
    return copies


def state_of(value: Any, own_rows: set[int]) -> list[Any]:
    """A list that differs from an earlier one if anything inside the value has changed since.

    `own_rows` has the ids of the tensors that belong to one microbatch, and so may be written to.
    """
    state: list[Any] = []
    seen, unvisited = set(), [value]
    while unvisited:
        item = unvisited.pop()
        if isinstance(item, _CONSTANTS):
            state.append(repr(item))
            continue
        state.append(id(item))
        if id(item) in seen or callable(item):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            if id(item) not in own_rows and not item.is_inference():
                state.append((item._version, item.shape))
        elif isinstance(item, Mapping):
            unvisited += item.values()
        elif isinstance(item, list | tuple | set | deque):
            unvisited += item
        else:
            unvisited += getattr(item, "__dict__", {}).values()
    return state
