"""out = all_reduce(x) + residual, three ways, and the sum in place with and without staging."""

import torch
from launch import run_as_ranks

import stretto
from stretto import _timing, _units
from stretto._timing import Contender


def contenders(count: int) -> dict[str, Contender]:
    x, residual, out = torch.zeros(count), torch.ones(count), torch.zeros(count)
    shared = stretto.empty(count)

    # As with a buffer that peers can read, but that the input must first be copied into.
    def copy_first(_: int) -> None:
        stretto.all_reduce(shared.copy_(x), residual=residual, out=out)

    def fused(source: torch.Tensor) -> Contender:
        return Contender(
            lambda _: stretto.all_reduce(source, residual=residual, out=out),
            lambda _: source.fill_(1),
        )

    def in_place(source: torch.Tensor) -> Contender:
        return Contender(
            lambda _: stretto.all_reduce(source, out=source), lambda _: source.fill_(1)
        )

    return {
        "copy first": Contender(copy_first, lambda _: x.fill_(1)),
        "ordinary": fused(x),
        "zero-copy": fused(shared),
        "ordinary in place": in_place(x),
        "zero-copy in place": in_place(shared),
    }


def measure() -> None:
    _timing.join()
    print("\nall-reduce on 2 ranks, microseconds")
    print(f"{'size':>9}", *(f"{name:>19}" for name in contenders(1)))
    for size in (8, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 64 << 20):
        ways = contenders(size // 4)
        seconds = _timing.compare(ways, rounds=15, round_seconds=0.01)
        print(
            f"{_units.size_text(size):>9}", *(f"{time * 1e6:>19.1f}" for time in seconds.values())
        )
        for way in (stretto.empty(size // 4), torch.empty(size // 4)):
            if not stretto.all_reduce(way.fill_(1), residual=way, out=way).eq(3).all():
                raise RuntimeError(f"wrong result at {size} bytes")


if __name__ == "__main__":
    run_as_ranks(measure)
