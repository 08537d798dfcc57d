"""Relates a model's own names to the stages that it has been cut into."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import nn

from .._groups import gathered
from . import _cut


def _parameter_at(name: str, modules: Mapping[str, nn.Module]) -> nn.Parameter | None:
    for path, module in modules.items():
        if name.startswith(f"{path}."):
            return module.get_parameter(name.removeprefix(f"{path}."))
    return None


def tied_in_stages(
    cut: _cut.Cut,
    ties: list[list[str]],
    modules: Mapping[int, Mapping[str, nn.Module]],
    stages: Mapping[int, nn.Module],
    group: dist.ProcessGroup,
) -> list[dict[int, str]]:
    """Makes Pipeline's argument `tied`: for each weight, its name in each stage that has it.

    It is collective over the group.
    """
    # A module that runs both before and after the layers is in two stages, so its weights are tied
    # although they have only one name.
    in_both_ends = set(cut.pieces[0]) & set(cut.pieces[-1]) if len(cut.pieces) > 1 else set()
    prefixes = tuple(f"{path}." for path in in_both_ends)
    names = [name for name, _ in cut.model.named_parameters() if name.startswith(prefixes)]
    ties = ties + [[name] for name in names if not any(name in tie for tie in ties)]
    own: list[dict[int, str]] = [{} for _ in ties]
    for number, stage in stages.items():
        name_in_stage = {parameter: name for name, parameter in stage.named_parameters()}
        for entry, tie in zip(own, ties, strict=True):
            found = [p for name in tie if (p := _parameter_at(name, modules[number])) is not None]
            if found:
                entry[number] = name_in_stage[found[0]]
    entries = [
        {n: name for of_rank in of_ranks for n, name in of_rank.items()}
        for of_ranks in zip(*gathered(own, group), strict=True)
    ]
    return [dict(sorted(entry.items())) for entry in entries if len(entry) > 1]


def named_children(
    model: nn.Module, modules: Mapping[int, Mapping[str, nn.Module]], ties: list[list[str]]
) -> dict[str, nn.Module]:
    """The pipeline's children: this rank's modules, nested as they are in the model.

    Each weight in `ties` appears under all its names on each rank that has a copy. Its first name,
    under which a checkpoint keeps its optimizer's state, is then the same as in the model, however
    the model is cut.
    """
    own = {path: module for each in reversed([*modules.values()]) for path, module in each.items()}
    aliases: dict[str, nn.Parameter] = {}
    for tie in ties:
        is_one_parameter = len(set(map(model.get_parameter, tie))) == 1
        if is_one_parameter and any(_parameter_at(name, own) is not None for name in tie):
            aliases |= dict.fromkeys(tie, model.get_parameter(tie[0]))

    def holder_of(module: nn.Module, prefix: str) -> nn.Module | None:
        holder = nn.Module()
        for name in module._parameters:
            if prefix + name in aliases:
                holder.register_parameter(name, aliases[prefix + name])
        if any(path.startswith(prefix) for path in own):
            for name, buffer in module._buffers.items():
                persistent = name not in module._non_persistent_buffers_set
                holder.register_buffer(name, buffer, persistent)
        for name, child in module._modules.items():
            path = prefix + name
            if path in own:
                holder._modules[name] = own[path]
            elif child is not None and (inner := holder_of(child, f"{path}.")) is not None:
                holder._modules[name] = inner
        return holder if holder._modules or holder._parameters or holder._buffers else None

    root = holder_of(model, "")
    return {} if root is None else dict(root._modules)  # type: ignore[arg-type]
