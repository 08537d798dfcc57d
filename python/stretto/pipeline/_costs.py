"""The measured costs of all stages of a pipeline."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from .. import _core
from ._comm import StageComm


def gather_costs(
    executor: _core.Executor,
    stage_to_rank: Sequence[int],
    comm: StageComm,
    groups: Sequence[dist.ProcessGroup],
    device: torch.device,
) -> list[tuple[float, float, float, float]]:
    """Each stage's F, I, W and C in seconds, as the mean over the replicas.

    `groups` has the pipeline's group, and then those of the replicas. The executor has timed F, I
    and W during the steps. C is timed here, with a transfer between each pair of neighbours.
    """
    pipeline, *replicas = groups
    costs = torch.zeros(len(stage_to_rank), 4, dtype=torch.float64)
    for number, seconds in executor.measured().items():
        costs[number, :3] = torch.tensor(seconds)
    for number, pair in enumerate(itertools.pairwise(stage_to_rank)):
        if pipeline.rank() in pair and pair[0] != pair[1]:
            # Both ranks add their half in the all-reduce below.
            costs[number, 3] = comm.time_transfer(*pair) / 2
    costs = costs.to(device)
    for group in groups:
        dist.all_reduce(costs, group=group)
    if not costs[:, 0].all():
        raise RuntimeError("costs are measured during steps, and there has been none")
    costs /= math.prod(group.size() for group in replicas)
    return [tuple(row) for row in costs.tolist()]
