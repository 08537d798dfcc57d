"""What the calls that frameworks make cost from Python, beside a backend that does nothing."""

from collections.abc import Callable
from typing import Any

import do_nothing
import torch
import torch.distributed as dist
from everyday import everyday_calls
from launch import run_as_ranks

import stretto
from stretto import _timing
from stretto._timing import Contender

EVERYDAY = [
    *("async, 1 KiB", "future, 1 KiB", "functional, 1 KiB", "64 async", "64 coalesced"),
    *("blocking, 4 MiB", "async, 4 MiB", "future, 4 MiB"),
]


def calls_in(group: Any) -> dict[str, Callable[[], object]]:
    small, peer = torch.zeros(256), 1 - dist.get_rank()

    def ping_pong() -> None:
        transfers: Any = (dist.send, dist.recv) if peer else (dist.recv, dist.send)
        for transfer in transfers:
            transfer(small, peer, group)

    everyday = everyday_calls(group)
    return {
        "blocking, 1 KiB": lambda: dist.all_reduce(small, group=group),
        "ping-pong, 1 KiB": ping_pong,
        **{name: everyday[name] for name in EVERYDAY},
    }


def contender(call: Callable[[], object]) -> Contender:
    return Contender(lambda _: call())


def measure() -> None:
    do_nothing.register()
    _timing.join()
    calls = {backend: calls_in(dist.new_group(backend=backend)) for backend in ("null", "stretto")}
    x, out = torch.zeros(256), torch.zeros(256)
    contenders = {}
    for name in calls["null"]:
        for backend in calls:
            contenders[f"{backend} {name}"] = contender(calls[backend][name])
    contenders["fused"] = Contender(lambda _: stretto.all_reduce(x, out=out))
    seconds = _timing.compare(contenders, rounds=61, round_seconds=0.01)
    print(f"\n{'2 ranks, microseconds':<32}{'nothing':>10}{'Stretto':>10}")
    for name in calls["null"]:
        print(f"{name:<32}" + "".join(f"{seconds[f'{b} {name}'] * 1e6:>10.1f}" for b in calls))
    print(f"{'stretto.all_reduce(x, out=)':<42}{seconds['fused'] * 1e6:>10.1f}")


if __name__ == "__main__":
    do_nothing.build()
    run_as_ranks(measure)
