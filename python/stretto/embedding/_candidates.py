"""Finds the tables of a model, and tells those that can be sharded from those that cannot."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

PlainTable = nn.Embedding | nn.EmbeddingBag


@dataclass
class Candidate:
    """One weight, and the modules that look it up, by their first path in the model."""

    weight: Tensor
    modules: dict[str, PlainTable] = field(default_factory=dict)
    obstacle: str | None = None  # Why it must stay in place.

    @property
    def name(self) -> str:
        return next(iter(self.modules))


def candidates_in(model: nn.Module) -> list[Candidate]:
    found: dict[int, Candidate] = {}
    other_users = defaultdict(list)
    for path, module in model.named_modules():
        if isinstance(module, PlainTable):
            weight = module.weight
            candidate = found.setdefault(id(weight), Candidate(weight))
            candidate.modules[path] = module
            candidate.obstacle = candidate.obstacle or _obstacle_in(module)
        else:
            for key, parameter in module.named_parameters(path, recurse=False):
                other_users[id(parameter)].append(key)
    for identity, candidate in found.items():
        if identity in other_users:
            candidate.obstacle = f"its weight is tied to {', '.join(other_users[identity])}"
    return list(found.values())


def _obstacle_in(module: PlainTable) -> str | None:
    base = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    weight = module.weight
    methods = {
        name
        for kind in type(module).__mro__[: type(module).__mro__.index(base)]
        for name, member in vars(kind).items()
        if callable(member) and name not in ("__init__", "reset_parameters", "extra_repr")
    }
    if "forward" in methods or "forward" in vars(module):
        return f"{type(module).__name__} has a forward of its own"
    if list(module.state_dict()) != ["weight"] or type(weight) is not nn.Parameter:
        return "it holds something other than one plain weight"
    if methods:
        return f"{type(module).__name__} has methods of its own: {', '.join(sorted(methods))}"
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    if any(hooks) or module._backward_pre_hooks or weight._backward_hooks:
        return "it has hooks"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "it has max_norm or scale_grad_by_freq"
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {weight.dtype}, and sharded tables are float32"
    return "it is empty" if weight.numel() == 0 else None
