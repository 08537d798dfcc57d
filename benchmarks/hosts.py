"""A death, and the overlap of embeddings, on hosts that are network namespaces, at 1 Gbit/s."""

import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import dlrm_steps as dlrm
import torch
import torch.distributed as dist
from torch import Tensor

from stretto import _timing

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import namespaces


def death() -> None:
    """The last rank ends without a word in the middle of a call. All hosts here have one clock."""
    x, moment = torch.ones(1 << 22), torch.tensor(time.time() + 1, dtype=torch.float64)
    dist.broadcast(moment, 0)
    if dist.get_rank() == dist.get_world_size() - 1:
        threading.Timer(moment.item() - time.time(), os._exit, [0]).start()
    try:
        while True:
            dist.all_reduce(x, dist.ReduceOp.MAX)
    except dist.DistBackendError as error:
        print(f"after {(time.time() - moment.item()) * 1e3:.0f} ms: {error}")


def clocks() -> Tensor:
    """The time, and that for which this thread has neither run nor been ready to."""
    ready = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    now = time.perf_counter()
    return torch.tensor([now, now - time.thread_time() - ready], dtype=torch.float64)


def embeddings() -> None:
    """On a link that is too fast to wait for, the same step has the same work to do."""
    bags = dlrm.make_bags()
    steps = {n: dlrm.stretto_step(bags, dlrm.make_dense(), lag) for n, lag in dlrm.LOOPS.items()}
    steps["no tables"] = dlrm.stretto_step(None, dlrm.make_dense(), None)
    samples: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    for _, (name, step), rate in itertools.product(range(10), steps.items(), ("1gbit", "100gbit")):
        namespaces.limit_own_link(rate)
        for turn in range(6):
            start = clocks()
            step(turn)
            samples[name, rate] += [clocks() - start] * (turn > 1)  # Now it is steady.
    ms = {key: torch.stack(some).median(0).values * 1e3 for key, some in samples.items()}
    for medians in ms.values():
        dist.all_reduce(medians, dist.ReduceOp.MAX)

    def hidden(costs: dict[str, Tensor], name: str) -> float:
        """DDP's share is what the step without tables has."""
        return float(
            (costs["plain loop"] - costs[name]) / (costs["plain loop"] - costs["no tables"])
        )

    lost = {name: ms[name, "1gbit"][0] - ms[name, "100gbit"][0] for name in steps}
    asleep = {name: ms[name, "1gbit"][1] for name in steps}
    for name in steps:
        times = f"{ms[name, '1gbit'][0]:>10.1f}{lost[name]:>14.1f}{hidden(lost, name):>8.0%}"
        print(f"{name:<24}{times}{asleep[name]:>8.1f}{hidden(asleep, name):>8.0%}")


def launch(part: str, count: int, each: int, rate: str | None = "1gbit") -> list[str]:
    with namespaces.hosts(count, rate) as hosts:
        prefixes = [
            [*host.enter, "env", "GLOO_SOCKET_IFNAME=eth0"] for host in hosts for _ in range(each)
        ]
        lines = _timing.lines_of_ranks(count * each, [__file__, part], prefixes)
        return [line.rstrip() for line in lines if not line.startswith("[Gloo]")]


def main() -> None:
    parts = sys.argv[1:] or ["death", "dlrm"]
    if "death" in parts:
        print("\nA rank dies on another host; on rank 0,", *launch("death", 2, 2))
    if "dlrm" in parts:
        print("\nDLRM, 2 hosts x 1 (ms)        step  lost to link  hidden  asleep  hidden")
        print(*launch("embeddings", 2, 1, None), sep="\n")


if __name__ == "__main__" and "BENCHMARK_STORE" in os.environ:
    _timing.join()
    {"death": death, "embeddings": embeddings}[sys.argv[1]]()
elif __name__ == "__main__":
    try:
        main()
    except namespaces.NotAllowedError as error:
        print(f"NOT MEASURED: hosts: {error}")
