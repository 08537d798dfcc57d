"""Replaces a model's embedding modules with sharded ones, and back."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._groups import gathered, group_or_world
from ._bags import ShardedBags
from ._candidates import Candidate, PlainTable, candidates_in
from ._containers import Container, replacements_in
from ._lookup_queue import LookupQueue
from ._parameters import TableParameter
from ._replacements import Replacement, ShardedEmbedding, ShardedEmbeddingBag
from ._rules import Rule
from ._sharded import Sharded
from ._sharded_tables import ShardedTables
from ._table_module import TableModule
from ._tables import Table

Model = TypeVar("Model", bound=nn.Module)
Setting = TypeVar("Setting")
# The attribute in which the model that was given to `shard` keeps its containers.
_CONTAINERS = "_containers_of_sharded_tables"


def shard(
    model: nn.Module,
    *,
    optimizer: Rule | None = None,
    group: dist.ProcessGroup | None = None,
    update: str = "step",
    sharding: str | Mapping[str, str] | None = None,
    lr: Mapping[str, float] | None = None,
    exclude: Collection[str] = (),
) -> ShardedTables:
    """Spreads the model's `nn.Embedding` and `nn.EmbeddingBag` tables over the group's ranks.

    It is collective, and changes the model in place. The tables start as the first rank's, and the
    result's `optimizer` trains them. `sharding`, `lr` and `exclude` name a table by its module's
    path. A table that cannot be sharded stays a parameter, and a warning and `plan` say why.
    """
    candidates = _candidates_of(model)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    excluded = _by_table(dict.fromkeys(exclude), candidates, "exclude")
    left = [each for each in candidates if each.obstacle and each.name not in excluded]
    chosen = [each for each in candidates if not each.obstacle and each.name not in excluded]
    if sharding is None or isinstance(sharding, str):
        shardings = {each.name: sharding for each in chosen}
    else:
        shardings = dict(_by_table(sharding, chosen, "sharding"))
    rates = _by_table(lr or {}, chosen, "lr")
    # Only the first rank's weights count.
    own_on_meta = {each.name for each in chosen if each.weight.is_meta}
    on_meta = gathered(own_on_meta, group_or_world(group))[0]
    described = [
        _table_for(each, each.name in on_meta, shardings.get(each.name), rates.get(each.name))
        for each in chosen
    ]

    tables = ShardedTables(described, optimizer, group, update)
    for each in chosen:
        tables._stand_ins[each.name].requires_grad_(each.weight.requires_grad)
        # So the result's own state dict has the tables too, under the model's keys.
        tables._modules[each.name] = TableModule(tables._weights[each.name], tables._engine.flush)
        if each.name in on_meta:
            _zero_padding(each, tables._weights[each.name])
        else:
            tables._weights[each.name].fill_from_first_rank(each.weight)
    if left:
        report = "\n".join(f"{each.name} is left in place: {each.obstacle}" for each in left)
        tables.plan += f"\n{report}"
        warnings.warn(report, stacklevel=2)
    _replace_modules(model, chosen, tables)
    return tables


@torch.inference_mode(False)
def unshard(model: Model) -> Model:
    """Puts the plain modules back, with the whole trained tables. All ranks must call it."""
    if any(isinstance(module, ShardedBags) for module in model.modules()):
        raise TypeError("a ShardedBags has no plain module to go back to; use its full_weight")
    replacements = replacements_in(model)
    weights: dict[TableParameter, nn.Parameter] = {}
    roots = [module for module in model.modules() if _CONTAINERS in vars(module)]
    if {module for root in roots for module in replacements_in(root)} != set(replacements):
        raise ValueError("unshard needs the whole model that was given to shard")
    for module in replacements:
        if (table := module._stand_in) not in weights:
            whole = module._tables.full_weight(table.table_name)
            whole = whole.to(module._format.device, module._format.dtype)
            weights[table] = nn.Parameter(whole, table.requires_grad)

    for module in replacements:
        module._original.train(module.training).weight = weights[module._stand_in]
        module._tables.optimizer._is_closed = True
    _swap_modules(model, {module: module._original for module in replacements})
    containers = [each for root in roots for each in vars(root).pop(_CONTAINERS)]
    for container in sorted(containers, key=lambda each: -each.number):
        container.restore()
    return model


def _candidates_of(model: nn.Module) -> list[Candidate]:
    if not isinstance(model, nn.Module) or isinstance(model, PlainTable):
        raise TypeError(
            f"shard takes a module that contains tables, not a {type(model).__name__}; a table "
            "alone can go into an nn.Sequential"
        )
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise TypeError("shard the model first, and wrap it in DistributedDataParallel afterwards")
    if candidates := candidates_in(model):
        return candidates
    if replacements_in(model):
        raise ValueError("the model's tables are sharded already")
    raise ValueError("the model has no nn.Embedding and no nn.EmbeddingBag")


def _by_table(
    given: Mapping[str, Setting], candidates: Sequence[Candidate], what: str
) -> dict[str, Setting]:
    """The user may name a table by any module that has it."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by the tables' names, not {given!r}")
    names = {path: each.name for each in candidates for path in each.modules}
    for path in given:
        if path not in names:
            raise ValueError(f"{what} names {path!r}, but it can name only {', '.join(names)}")
    return {names[path]: setting for path, setting in given.items()}


def _table_for(candidate: Candidate, is_new: bool, sharding: str | None, lr: float | None) -> Table:
    rows, dim = candidate.weight.shape
    init = nn.init.normal_ if is_new else None
    paths = list(candidate.modules)
    return Table(candidate.name, rows, dim, features=paths, init=init, sharding=sharding, lr=lr)


def _zero_padding(candidate: Candidate, weights: Sharded) -> None:
    for module in candidate.modules.values():
        if module.padding_idx is not None:
            weights.write_rows(module.padding_idx, torch.zeros(1, weights.shape[1], device="cpu"))


def _replace_modules(model: nn.Module, chosen: Sequence[Candidate], tables: ShardedTables) -> None:
    queue = LookupQueue(tables)
    replacements: dict[nn.Module, nn.Module] = {}
    for each in chosen:
        for path, module in each.modules.items():
            kind = ShardedEmbedding if isinstance(module, nn.Embedding) else ShardedEmbeddingBag
            replacements[module] = kind(module, path, len(replacements), each.name, tables, queue)
            # This frees the weight, and makes any remaining use of the module raise.
            module._parameters["weight"] = tables._stand_ins[each.name]  # type: ignore[assignment]
    _swap_modules(model, replacements)

    for container in model.modules():
        has_own_tables = any(module._tables is tables for module in replacements_in(container))
        if has_own_tables and not isinstance(container, Replacement):
            vars(model).setdefault(_CONTAINERS, []).append(Container(container, queue))


def _swap_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    for container in list(model.modules()):
        for name, child in container._modules.items():
            if child is not None and child in replacements:
                container._modules[name] = replacements[child]
