"""What a small all-reduce costs from Python, beside a backend that does nothing."""

from typing import Any

import do_nothing
import torch
import torch.distributed as dist
from launch import run_as_ranks

import stretto
from stretto import _timing
from stretto._timing import Contender


def measure() -> None:
    do_nothing.register()
    _timing.join()
    nothing: Any = dist.new_group(backend="null")
    ours: Any = dist.new_group()
    x, out = torch.zeros(256), torch.zeros(256)
    contenders = {
        "dist.all_reduce, doing nothing": Contender(lambda _: dist.all_reduce(x, group=nothing)),
        "dist.all_reduce": Contender(lambda _: dist.all_reduce(x, group=ours)),
        "stretto.all_reduce(x, out=)": Contender(lambda _: stretto.all_reduce(x, out=out)),
    }
    print("\n1 KiB on 2 ranks, microseconds")
    for name, seconds in _timing.compare(contenders, rounds=101, round_seconds=0.01).items():
        print(f"{name:<32}{seconds * 1e6:>8.2f}")


if __name__ == "__main__":
    do_nothing.build()
    run_as_ranks(measure)
