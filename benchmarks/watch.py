"""What STRETTO_WATCH adds to a call of another backend."""

import functools
import os
from typing import Any
from unittest import mock

import do_nothing
import torch
import torch.distributed as dist
from launch import run_as_ranks
from torch.distributed import distributed_c10d as c10d

from stretto import _timing
from stretto._timing import Contender


def make_groups() -> dict[str, Any]:
    alone = [dist.new_group([rank], backend="gloo") for rank in range(dist.get_world_size())]
    return {
        "a backend that does nothing": dist.new_group(backend="null"),
        "Gloo, in a group of one": alone[dist.get_rank()],
    }


def measure() -> None:
    do_nothing.register()
    _timing.join()
    watched = make_groups()
    helper: Any = c10d._new_process_group_helper
    with mock.patch.object(c10d, "_new_process_group_helper", helper.__wrapped__):
        plain = make_groups()
    x = torch.zeros(256)

    def all_reduce(group: Any, _turn: int) -> None:
        dist.all_reduce(x, group=group)

    print(f"\n{'dist.all_reduce of 1 KiB, microseconds':<40}{'plain':>8}{'watched':>9}{'added':>8}")
    for name in plain:
        groups = {"plain": plain[name], "watched": watched[name]}
        contenders = {key: Contender(functools.partial(all_reduce, groups[key])) for key in groups}
        before, after = _timing.compare(contenders, rounds=501, round_seconds=0.005).values()
        print(f"{name:<40}{before * 1e6:>8.1f}{after * 1e6:>9.1f}{(after - before) * 1e6:>8.1f}")


if __name__ == "__main__":
    do_nothing.build()
    os.environ["STRETTO_WATCH"] = "1"
    run_as_ranks(measure)
