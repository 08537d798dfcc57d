"""What waiting costs, and how soon a fault is reported."""

import os
import sys
import time

import torch
import torch.distributed as dist
from launch import run_as_ranks

from stretto import _timing


def time_to_error(name: str, peer: int) -> None:
    start = time.monotonic()
    try:
        dist.recv(torch.ones(1), peer)
    except dist.DistBackendError:
        print(f"{name}: reported after {(time.monotonic() - start) * 1e3:.0f} ms")
    else:
        raise RuntimeError(f"{name} was not reported")


def measure() -> None:
    _timing.join()
    rank = dist.get_rank()
    cpu, start = time.process_time(), time.monotonic()
    time.sleep(5 * rank * (sys.argv[1] == "deadlock"))
    dist.barrier()
    if sys.argv[1] == "deadlock":
        share = (time.process_time() - cpu) / (time.monotonic() - start)
        print(f"\na wait of 5 s: {share:.2%} of a core")
        time_to_error("a deadlock", 1 - rank)
    elif rank == 0:
        time_to_error("a rank that vanishes", 1)
    else:
        os._exit(0)


if __name__ == "__main__":
    run_as_ranks(measure, "deadlock")
    run_as_ranks(measure, "death")
