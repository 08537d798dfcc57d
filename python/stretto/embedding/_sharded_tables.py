"""What ShardedBags and `shard` have in common: the engine, its tables and their optimizer."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _backend, _core
from .._groups import first_report, gathered, group_or_world
from ._backward import GradientCollector
from ._device import CopiesByDevice
from ._initial import initialise, seed_of
from ._inputs import tensor_of
from ._optimizer import TableOptimizer
from ._parameters import Gradients, TableParameter
from ._rules import SGD, Adam, RowwiseAdagrad, Rule
from ._sharded import Box, Sharded
from ._tables import Table

_modules_made = 0


class ShardedTables(nn.Module):
    """Making it and `full_weight` are collective. `plan` says what is where."""

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: Rule | None,
        group: dist.ProcessGroup | None,
        update: str,
    ) -> None:
        super().__init__()
        self._group = group = group_or_world(group)
        rule = optimizer or SGD()
        number, seed = self._agree_on(tables, rule, update)
        self._check(tables)
        plan = _core.ShardingPlan([table._native() for table in tables], rule._number, group.size())
        self.plan = plan.describe()
        self._copies = CopiesByDevice()
        name = f"embedding {number} ({tables[0].name[:32] if tables else ''})"
        self._backend, failure = _backend.host_backend(group, name), None
        try:
            self._engine = _core.Bags(self._backend.communicator(), plan, name, update == "step")
            self._gradients = Gradients(self._engine, are_kept=update == "step")
            self._make_tables(tables, rule, plan, seed)
        except Exception as error:
            failure = error
        report = None
        if failure is not None:
            report = f"rank {dist.get_rank()} could not make its tables: {failure}"
        report = first_report(report, group)
        if failure is not None:
            raise failure
        if report:
            raise dist.DistBackendError(report)
        self._collector = GradientCollector(self._engine, self.optimizer, self._copies)

    def _check(self, tables: Sequence[Table]) -> None:
        """Refuses tables that do not suit the subclass. All ranks have the same ones by now."""

    def _key_of(self, table: Table) -> str:
        """That of the table's weight in a state dict."""
        return f"{table.name}.weight"

    def _agree_on(self, tables: Sequence[Table], rule: Rule, update: str) -> tuple[int, int]:
        """Checks that all ranks have the same tables and optimizer.

        Returns a number that makes this module's stream names unique, and the first rank's seed.
        """
        global _modules_made
        described = None
        if isinstance(rule, Rule) and all(isinstance(table, Table) for table in tables):
            described = [(*table._native(), table.pooling, table.lr) for table in tables]
            described += [(rule,), (f"{update=}",)]
        own_config = described, _modules_made, torch.initial_seed()
        descriptions, counts, seeds = zip(*gathered(own_config, self._group), strict=True)
        ranks = dist.get_process_group_ranks(self._group)
        for rank, other in zip(ranks, descriptions, strict=True):
            if other is None:
                raise TypeError(
                    f"rank {rank}: the optimizer must be embedding.SGD(...), Adagrad(...), "
                    "RowwiseAdagrad(...) or Adam(...), and ShardedBags takes a list of "
                    "embedding.Table"
                )
            for first, own in itertools.zip_longest(descriptions[0], other):
                if first != own:
                    raise ValueError(f"rank {rank} has {own} where the first rank has {first}")
        if update not in ("backward", "step"):
            raise ValueError(f'update is "backward" or "step", not {update!r}')
        _modules_made = max(counts) + 1
        return _modules_made, seeds[0]

    def _make_tables(
        self, tables: Sequence[Table], rule: Rule, plan: _core.ShardingPlan, seed: int
    ) -> None:
        self._weights: dict[str, Sharded] = {}
        self._stand_ins: dict[str, TableParameter] = {}
        shards, states = self._engine.shards, {}
        for number, table in enumerate(tables):
            shape = table.rows, table.dim
            boxes: dict[int, Box] = {
                s.rank: (
                    slice(s.first_row, s.first_row + s.rows),
                    slice(s.first_column, s.first_column + s.columns),
                )
                for s in plan.shards_of(number)
            }
            (self._weights[table.name],) = self._sharded(shards.weights(number), shape, boxes)
            if table.init is None:
                shards.randomise(number, seed_of(seed, table.name))
            initialise(self._weights[table.name], table, seed_of(seed, table.name))
            self._stand_ins[table.name] = TableParameter(table.name, shape, number, self._gradients)

            names = [f"{table.name}.{name}" for name in rule._state_names]
            state_shape = shape[:1] if isinstance(rule, RowwiseAdagrad) else shape
            parts = self._sharded(shards.state(number), state_shape, boxes, len(names))
            if isinstance(rule, Adam):
                names.append(f"{table.name}.step")
                everywhere: dict[int, Box] = dict.fromkeys(range(self._group.size()), ())
                parts += self._sharded(shards.update_count(number), (), everywhere)
            states[self._key_of(table)] = dict(zip(names, parts, strict=True))
        rates = [(self._stand_ins[table.name], table.lr) for table in tables]
        self.optimizer = TableOptimizer(self._gradients, rule, rates, states)

    def _sharded(
        self,
        buffer: _core.WordBuffer,
        shape: tuple[int, ...],
        boxes: dict[int, Box],
        count: int = 1,
    ) -> list[Sharded]:
        """The buffer holds this rank's box of `count` tensors. A vector has only the boxes'
        rows."""
        boxes = {rank: box[: len(shape)] for rank, box in boxes.items()}
        own = boxes.get(self._group.rank(), (slice(0, 0),) * len(shape))
        stacked = tensor_of(buffer, count, *(side.stop - side.start for side in own))
        return [Sharded(shape, boxes, local, self._group, self._backend) for local in stacked]

    def _begin_forward(self) -> None:
        self._engine.set_threads(torch.get_num_threads())
        self._collector.note_forward()
        self._warn_of_skipped_updates()

    def _warn_of_skipped_updates(self) -> None:
        if count := self._engine.take_skipped_updates():
            warnings.warn(
                f"the tables have left out {count} of their updates, because some rank's gradients "
                "were infinite or NaN",
                RuntimeWarning,
                stacklevel=2,
            )

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """With update="step", a stand-in for each table, for gradient clipping.

        A parent's `parameters` does not call this method, so DDP and other optimizers see none.
        """
        return iter(self._stand_ins.values() if self._gradients.are_kept else ())

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the tables, if all ranks call it."""
        for table in self._stand_ins.values():
            table.requires_grad_(requires_grad)
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "sharded tables cannot be copied or pickled; save the state_dict, or unshard the model"
        )

    def flush(self) -> None:
        """Waits until every update has been applied."""
        self._engine.flush()
        self._warn_of_skipped_updates()

    def full_weight(self, table: str) -> Tensor:
        """A copy of the whole table, on every rank."""
        if table not in self._weights:
            raise KeyError(f"there is no table {table!r}, only {', '.join(self._weights)}")
        self.flush()
        return self._weights[table].whole()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n  " + self.plan.replace("\n", "\n  ") + "\n)"
