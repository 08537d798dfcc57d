"""The check that all ranks of a pipeline, and its replicas, have entered the same method."""

from collections.abc import Sequence

import torch.distributed as dist

from .._groups import gathered_by_rank
from ._comm import StageComm
from ._stage import Stage

_METHODS = ("step", "evaluate", "clip_grad_norm_", "measured_costs", "replan", "save_pretrained")


def enter(
    method: str, group: dist.ProcessGroup, comm: StageComm, stage: Stage, numbers: Sequence[int]
) -> list[int]:
    """Raises on all ranks unless they are all in `method`.

    The same all-reduce also carries three `numbers`, and the result is the maximum of each over the
    pipeline's ranks. Every method makes the same collectives here, so the groups stay usable after
    a mismatch.
    """
    index = _METHODS.index(method)
    try:
        highest, negated_lowest, *largest = comm.max_over_ranks([index, -index, *numbers])
        differs = highest != -negated_lowest
        any_differs, total, squares = stage.sum_over_replicas([differs, index, index * index])
    except dist.DistBackendError as error:
        error.args = (
            f"pipeline: rank {dist.get_rank()} is in {method}, which not all ranks have entered. "
            f"{error}",
        )
        raise
    # The replicas have the same index exactly if its variance over them is zero.
    if not any_differs and squares * stage.replica_count == total * total:
        return largest
    methods = gathered_by_rank(method, (group, *stage.groups))
    parts = []
    for name in dict.fromkeys(methods[rank] for rank in sorted(methods)):
        ranks = sorted(rank for rank in methods if methods[rank] == name)
        others = f" and {len(ranks) - 1} more are" if len(ranks) > 1 else " is"
        parts.append(f"rank {ranks[0]}{others} in {name}")
    raise dist.DistBackendError(f"pipeline: {', but '.join(parts)}; all ranks must make each call")
