"""Lets `init_process_group` find its ranks under mpirun and Slurm, as it does under torchrun."""

import os
import re
from collections.abc import Mapping
from typing import Any

# The names of the rank, the world's size, and the rank within its host.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def _first_host(given: Mapping[str, str], size: str) -> str | None:
    if size in (given.get("OMPI_COMM_WORLD_LOCAL_SIZE"), given.get("MPI_LOCALNRANKS")):
        return "127.0.0.1"
    nodes = given.get("SLURM_STEP_NODELIST") or given.get("SLURM_JOB_NODELIST")
    # "gpu[07-09,12],login" starts with gpu07.
    return nodes and re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]


def translate(given: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would have set."""
    for rank, size, local_rank in _LAUNCHERS:
        if rank in given and size in given:
            found = {
                "RANK": given[rank],
                "WORLD_SIZE": given[size],
                "LOCAL_RANK": given.get(local_rank) or given.get("SLURM_LOCALID"),
                "MASTER_ADDR": _first_host(given, given[size]),
                "MASTER_PORT": str(29500 - int(given.get("SLURM_JOB_ID", 0)) % 5000),
            }
            return {name: value for name, value in found.items() if value}
    return {}


def install() -> None:
    """A program that gives its own ranks, as to workers that it has spawned, keeps them."""
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    original = handlers["env"]

    def handler(url: str, *arguments: Any, **options: Any) -> Any:
        for name, value in translate(os.environ).items():
            if name.startswith("MASTER_") or "rank=" not in url:
                os.environ.setdefault(name, value)
        return original(url, *arguments, **options)

    handlers["env"] = handler
