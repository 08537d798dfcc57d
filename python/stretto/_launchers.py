"""Lets `init_process_group` find its ranks under mpirun and Slurm, as it does under torchrun."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlparse

# The names of the rank, the world's size, and the rank within its host.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _first_host(given: Mapping[str, str], size: str, is_step: bool) -> str | None:
    if size in (given.get("OMPI_COMM_WORLD_LOCAL_SIZE"), given.get("MPI_LOCALNRANKS")):
        return "127.0.0.1"
    nodes = (given.get("SLURM_STEP_NODELIST") if is_step else "") or given.get("SLURM_JOB_NODELIST")
    # "gpu[07-09,12],login" starts with gpu07.
    return nodes and re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]


def _port(given: Mapping[str, str], is_step: bool) -> int:
    """A port that differs between Slurm's jobs and job steps, since they may share a node."""
    job = int(given.get("SLURM_JOB_ID") or 0)
    step = int(given.get("SLURM_STEP_ID") or 0) if is_step else 0
    return 29500 - (job + 1009 * step) % 5000


def translate(given: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would have set."""
    for rank, size, local_rank in _LAUNCHERS:
        if rank in given and size in given:
            # mpirun starts its daemons in a step of Slurm's that leaves its own node out. So the
            # step's variables count only if srun has started the ranks themselves.
            is_step = rank != "OMPI_COMM_WORLD_RANK" and "MPI_LOCALNRANKS" not in given
            found = {
                "RANK": given[rank],
                "WORLD_SIZE": given[size],
                "LOCAL_RANK": given.get(local_rank) or given.get("SLURM_LOCALID"),
                "MASTER_ADDR": _first_host(given, given[size], is_step),
                "MASTER_PORT": str(_port(given, is_step)),
            }
            return {name: value for name, value in found.items() if value}
    return {}


def additions(url: str, given: Mapping[str, str]) -> dict[str, str]:
    """The variables to set for a rendezvous: none, unless it would fail without them."""
    arguments = {name.upper(): value for name, value in parse_qsl(urlparse(url).query)}
    known = {name: value for name, value in given.items() if value} | arguments
    if all(name in known for name in _NEEDED):
        return {}
    found = translate(given)
    # A program that gives ranks of its own, as to workers that it has spawned, has its own layout.
    is_launchers_rank = "RANK" not in arguments and all(
        known.get(name, found.get(name)) == found.get(name) for name in ("RANK", "WORLD_SIZE")
    )
    wanted = (*_NEEDED, "LOCAL_RANK") if is_launchers_rank else _NEEDED
    return {name: found[name] for name in wanted if name in found and name not in known}


def install() -> None:
    from torch.distributed.rendezvous import _rendezvous_handlers as handlers

    original = handlers["env"]

    def handler(url: str, *arguments: Any, **options: Any) -> Any:
        os.environ.update(additions(url, os.environ))
        return original(url, *arguments, **options)

    handlers["env"] = handler
