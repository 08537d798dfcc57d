"""Shares this machine's cores among ranks.

As a program, it takes a local rank and a command. It binds itself to that rank's NUMA node, and
then becomes the command. It runs before every rank, so it must not import PyTorch.
"""

import os
import sys

from . import _core


def cpus_of_rank(rank: int, ranks: int, nodes: list[set[int]]) -> set[int]:
    """Neighbouring ranks share a node. With fewer ranks than nodes, each gets several."""
    first = rank * len(nodes) // ranks
    end = max(first + 1, (rank + 1) * len(nodes) // ranks)
    return set().union(*nodes[first:end])


def threads_per_rank(ranks: int, cores: int, quota: float) -> int:
    """An equal share of the cores, or of the cgroup's CPU quota if there is a lower one."""
    usable = min(cores, int(quota)) if quota > 0 else cores
    return max(1, usable // ranks)


def main() -> None:
    rank, ranks = int(sys.argv[1]), int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = _core.numa_nodes(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus_of_rank(rank, ranks, nodes))
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
