"""Small helpers on process groups."""

from typing import Any

import torch.distributed as dist


def group_or_world(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        return dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"this rank is not in the group that it passed ({group!r})")
    return group


def gathered(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def first_report(report: Any, group: dist.ProcessGroup) -> Any:
    """That of the first rank that has one, or None."""
    return next(filter(None, gathered(report, group)), None)
