"""Small helpers on process groups."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

_CPU = torch.device("cpu")


def unwrapped(backend: Any) -> Any:
    """Under TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch wraps each backend in one that checks calls."""
    return getattr(backend, "wrapped_pg", backend)


def is_strettos(backend: Any) -> bool:
    """Looks at the class's module, which needs neither a backend's name nor a loaded adapter."""
    return type(unwrapped(backend)).__module__ == "_stretto_adapter"


def backend_of(group: dist.ProcessGroup) -> Any | None:
    """The Stretto backend that serves the group's CPU tensors."""
    if _CPU not in group._device_types:
        return None
    backend = group._get_backend(_CPU)
    return unwrapped(backend).host if is_strettos(backend) else None


def serves(group: dist.ProcessGroup | None = None) -> bool:
    """Whether Stretto carries the CPU tensors of the group, or of the world, under any name.

    It is false before `init_process_group`, and for a group that this rank is not in.
    """
    group = dist.group.WORLD if group is None else group
    return isinstance(group, dist.ProcessGroup) and backend_of(group) is not None


def group_or_world(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        return dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"the group must be a ProcessGroup or None, not {group!r}")
        raise ValueError(f"this rank is not in the group that it passed ({group!r})")
    return group


def device_for_numbers(group: dist.ProcessGroup) -> torch.device:
    """The device for small tensors of bookkeeping: the CPU, unless the group cannot take that."""
    types = [device.type for device in group._device_types]
    return torch.device("cpu" if "cpu" in types or not types else types[0])


def gathered(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def gathered_by_rank(value: Any, groups: Iterable[dist.ProcessGroup]) -> dict[int, Any]:
    """The value of each global rank of the mesh whose dimensions are these groups."""
    values = {dist.get_rank(): value}
    for group in groups:
        values = {rank: each for known in gathered(values, group) for rank, each in known.items()}
    return values


def first_report(report: Any, *groups: dist.ProcessGroup) -> Any:
    """The first report that is not empty, or None, in the mesh whose dimensions are the groups."""
    for group in groups:
        report = next(filter(None, gathered(report, group)), None)
    return report
