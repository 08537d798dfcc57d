"""The checks of a new pipeline. A mistake on one rank is raised on all."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from .._groups import first_report, gathered
from ._dtensor import is_distributed, local, placement_of
from ._schedule import Schedule
from ._stage import Stage
from ._tied import find_parameter
from ._wrapped import DdpStage


@dataclass
class RankConfig:
    """A summary of one rank's arguments, which the ranks compare."""

    rank: int = field(default_factory=dist.get_rank)
    error: str | None = None
    schedule: str = ""
    tied: list[dict[int, str]] = field(default_factory=list)
    # The layouts of the tied weights, by stage and name.
    weights: dict[tuple[int, str], str] = field(default_factory=dict)
    placements: dict[tuple[int, str], str] = field(default_factory=dict)
    model: str = ""  # For from_model, a hash of the unsplit model's names and shapes.
    keywords: set[str] = field(default_factory=set)
    replicas: int = 1
    shapes: str = ""
    device_type: str = ""

    def describe(
        self, schedule: Schedule, stages: Mapping[int, Stage], tied: Sequence[Mapping[int, str]]
    ) -> None:
        self.schedule = hashlib.sha256(schedule.csv().encode()).hexdigest()
        self.tied = [dict(names) for names in tied]
        for number, name in (item for names in tied for item in names.items()):
            if number not in range(schedule._native.stages):
                raise ValueError(f"tied: there is no stage {number!r}")
            if sum(names.get(number) == name for names in tied) > 1:
                raise ValueError(f"tied: {name!r} of stage {number} is in two entries; join them")
            if number in stages:
                weight = find_parameter(stages[number], number, name)
                self.weights[number, name] = _layout(weight)
                self.placements[number, name] = placement_of(weight)
        self.keywords = set().union(*(stage.keywords for stage in stages.values()))
        self.device_type = next(iter(stages.values())).device.type
        self.replicas = max(stage.replica_count for stage in stages.values())
        if any(stage.replica_count != self.replicas for stage in stages.values()):
            raise ValueError("all stages need the same replicas, wrapped or not")
        # DDP reduces on another thread, where its calls would race with those of the others.
        if self.replicas > 1 and len({isinstance(s, DdpStage) for s in stages.values()}) > 1:
            raise ValueError("DDP must wrap all of a rank's stages, or none")
        layouts = [
            (number, _layout(weight), is_distributed(weight))
            for number, stage in stages.items()
            for weight in stage.module.parameters()
        ]
        self.shapes = hashlib.sha256(repr(layouts).encode()).hexdigest()


def _layout(weight: nn.Parameter) -> str:
    frozen = "" if weight.requires_grad else "frozen "
    return f"{frozen}{str(weight.dtype).removeprefix('torch.')}{list(weight.shape)}"


def _error_among(configs: list[RankConfig], are_replicas: bool) -> str | None:
    first = configs[0]
    alike = {
        "schedule": "schedules",
        "tied": "tied weights",
        "replicas": "numbers of replicas",
        "model": "models",
    }
    if are_replicas:
        alike["shapes"] = "stages, but are replicas"
    for config in configs:
        if config.error:
            return config.error
    for config in configs:
        for field_name, words in alike.items():
            if getattr(config, field_name) != getattr(first, field_name):
                return f"ranks {first.rank} and {config.rank} have different {words}"
        if config.device_type != first.device_type:
            return (
                f"the stages of rank {first.rank} are on {first.device_type}, but those of rank "
                f"{config.rank} are on {config.device_type}; a stage without parameters takes its "
                "device from a buffer"
            )
    if first.device_type == "meta":
        return "the stages are on the meta device; give them their weights first"
    if are_replicas:
        return None
    weights = {key: layout for config in configs for key, layout in config.weights.items()}
    for names in first.tied:
        if len({weights[item] for item in names.items()}) > 1:
            parts = (f"{name} of stage {n} is {weights[n, name]}" for n, name in names.items())
            return f"tied: {', but '.join(parts)}"
    return None


@contextlib.contextmanager
def checked_on_all_ranks(
    group: dist.ProcessGroup, replicas: dist.ProcessGroup | None
) -> Iterator[RankConfig]:
    """Compares the ranks' configurations on exit, and raises any rank's error on all ranks.

    Afterwards the configuration's `keywords` and `placements` are those of all ranks' stages.
    """
    config, own = RankConfig(), None
    try:
        yield config
    except Exception as error:
        config.error, own = f"rank {config.rank}: {error}", error
    if replicas is not None:
        config.error = _error_among(gathered(config, replicas), are_replicas=True)
    configs = gathered(config, group)
    problem = _error_among(configs, are_replicas=False)
    if replicas is not None:
        problem = first_report(problem, replicas)
    if own is not None:
        raise own
    if problem:
        raise ValueError(problem)
    config.keywords = set().union(*(other.keywords for other in configs))
    config.placements = {key: text for other in configs for key, text in other.placements.items()}


@torch.no_grad()
def copy_first_replica(modules: Sequence[nn.Module], replicas: dist.ProcessGroup) -> None:
    for module in modules:
        for tensor in (*module.parameters(), *module.buffers()):
            packed = local(tensor).contiguous()
            dist.broadcast(packed, group=replicas, group_src=0)
            local(tensor).copy_(packed)
