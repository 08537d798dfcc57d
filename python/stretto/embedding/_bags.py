"""The `nn.Module` and the autograd function around the embedding engine."""

import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _backend, _core
from .._groups import first_report, gathered, group_or_world
from ._device import DeviceCopies, Reserved, is_accelerator
from ._features import Features, Pooled, tensor_of
from ._initial import initialise, seed_of
from ._optimizer import FusedOptimizer
from ._sharded import Sharded, TableModule
from ._tables import SGD, Adagrad, RowwiseAdagrad, Rule, Table

_modules_made = itertools.count(1)


@dataclass
class Prefetched:
    handle: _core.BatchHandle
    training: bool


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        bags: "ShardedBags",
        handle: _core.BatchHandle,
        reserved: Reserved | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.bags, ctx.handle = bags, handle
        buffers = zip(bags._engine.outputs(handle), bags._by_feature.values(), strict=True)
        outputs = [tensor_of(buffer, -1, table.dim) for buffer, table in buffers]
        if reserved is not None:
            outputs = bags._copies_for(reserved.tensors[0].device).upload(outputs, reserved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None, None]:
        lr = float(ctx.bags.optimizer.param_groups[0]["lr"])
        if not math.isfinite(lr):
            raise ValueError(f"the tables' learning rate is {lr}")
        given, event = [g for g in gradients if g is not None], None
        if given and not given[0].is_cpu:
            given, event = ctx.bags._copies_for(given[0].device).start_download(given)
        on_host = (g if g.stride(1) == 1 else g.contiguous() for g in given)
        dense = [None if g is None else next(on_host) for g in gradients]
        rows = [(0, 0) if g is None else (g.data_ptr(), g.stride(0)) for g in dense]
        ctx.bags._engine.backward(ctx.handle, rows, lr, event)
        return None, None, None, None


class ShardedBags(nn.Module):
    """Embedding tables on the CPU, spread over a group's ranks and updated by backward.

    Making it, calling it, `state_dict` and `full_weight` are collective. `plan` says what is where.
    The tables stay on the CPU. The outputs go to the GPU that the module has been moved to, or else
    to the one that the ids come from.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        optimizer: SGD | Adagrad | RowwiseAdagrad | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self._group = group = group_or_world(group)
        tables, rule = list(tables), optimizer or SGD()
        number, seed = self._agree_on(tables, rule)
        plan = _core.ShardingPlan([table._native() for table in tables], rule._number, group.size())
        self.plan = plan.describe()
        self._by_feature = {name: table for table in tables for name in table.features or ()}
        # The tables are not tensors to autograd, so this input makes it record the lookup.
        self._anchor = torch.empty(0, requires_grad=True)
        self._prefetched: weakref.WeakValueDictionary[int, Prefetched] = (
            weakref.WeakValueDictionary()
        )

        self._output_device: torch.device | None = None
        self._copies: dict[torch.device, DeviceCopies] = {}
        # The running `prefetch` iterators that have staleness=1.
        self._stale_prefetchers: weakref.WeakSet[object] = weakref.WeakSet()
        name = f"embedding {number} ({tables[0].name[:32]})"
        communicator, failure = _backend.host_backend(group, name).communicator(), None
        try:
            self._engine = _core.Bags(communicator, plan, name, getattr(rule, "eps", 0))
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

    def _agree_on(self, tables: list[Table], rule: Rule) -> tuple[int, int]:
        """Checks that all ranks have the same tables and optimizer.

        Returns a number that makes this module's stream names unique, and the first rank's seed.
        """
        global _modules_made
        valid = isinstance(rule, Rule) and all(isinstance(table, Table) for table in tables)
        described = [*(table._native() for table in tables), repr(rule)] if valid else None
        configs = gathered((described, next(_modules_made), torch.initial_seed()), self._group)
        for rank, (other, *_) in zip(
            dist.get_process_group_ranks(self._group), configs, strict=True
        ):
            if other is None:
                raise TypeError(
                    f"rank {rank}: ShardedBags takes a list of embedding.Table, and as its "
                    "optimizer embedding.SGD(...), Adagrad(...) or RowwiseAdagrad(...)"
                )
            for first, own in itertools.zip_longest(configs[0][0], other):
                if first != own:
                    raise ValueError(f"rank {rank} has {own} where the first rank has {first}")
        number = max(config[1] for config in configs)
        _modules_made = itertools.count(number + 1)
        return number, configs[0][2]

    def _make_tables(
        self, tables: list[Table], rule: Rule, plan: _core.ShardingPlan, seed: int
    ) -> None:
        self._weights: dict[str, Sharded] = {}
        states = {}
        for index, table in enumerate(tables):
            boxes = {
                s.rank: (
                    slice(s.first_row, s.first_row + s.rows),
                    slice(s.first_column, s.first_column + s.columns),
                )
                for s in plan.shards_of(index)
            }

            def sharded(
                buffer: _core.WordBuffer, dims: int, table: Table = table, boxes: Any = boxes
            ) -> Sharded:
                own = boxes.get(self._group.rank(), (slice(0, 0), slice(0, 0)))[:dims]
                local = tensor_of(buffer, *(side.stop - side.start for side in own))
                cut = {rank: box[:dims] for rank, box in boxes.items()}
                return Sharded((table.rows, table.dim)[:dims], cut, local, self._group)

            weights = self._weights[table.name] = sharded(self._engine.weights(index), 2)
            if table.init is None:
                self._engine.randomise(index, seed_of(seed, table.name))
            initialise(weights, table, seed_of(seed, table.name))

            # The keys are those of TorchRec's EmbeddingBagCollection and EmbeddingCollection.
            kind = "embedding_bags" if table.pooling else "embeddings"
            if kind not in self._modules:
                self.add_module(kind, nn.ModuleDict())
            self.get_submodule(kind)._modules[table.name] = TableModule(weights, self._engine.flush)
            if isinstance(rule, Adagrad):
                state = sharded(
                    self._engine.state(index), 1 if isinstance(rule, RowwiseAdagrad) else 2
                )
                states[f"{kind}.{table.name}.weight", f"{table.name}.momentum1"] = state
        self.optimizer = FusedOptimizer(rule.lr, states, self._engine.flush)

    def forward(self, features: Any) -> Mapping[str, Tensor]:
        """Takes `{feature: (ids, lengths)}`, with weights as a third if there are any, or a
        KeyedJaggedTensor. Gives a row for each bag, or for each id where there is no pooling."""
        given, recording = self._read(features), torch.is_grad_enabled()
        training = recording and self._anchor.requires_grad
        if self._stale_prefetchers and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "under staleness=1 a lookup cannot be recomputed in backward, where it would see "
                "newer rows; keep it outside activation checkpointing"
            )
        for key, prefetched in list(self._prefetched.items()):
            if prefetched.training == recording and prefetched.handle.matches(given.batch):
                handle = self._prefetched.pop(key).handle
                break
        else:
            handle = self._engine.send(given.batch, prefetched=False, present=True)
        self._engine.forward(handle, training)
        device, reserved = self._output_device or given.device, None
        if device is not None:
            reserved = self._copies_for(device).reserve(given.shapes_of_outputs())

        def wait() -> dict[str, Tensor]:
            with torch.set_grad_enabled(recording):
                return given.finish(_Lookup.apply(self._anchor, self, handle, reserved))

        return Pooled(list(self._by_feature), wait)

    def _read(self, features: Any) -> Features:
        return Features(features, self._by_feature, self._copies_for)

    def _copies_for(self, device: torch.device) -> DeviceCopies:
        if device not in self._copies:
            self._copies[device] = DeviceCopies(device)
        return self._copies[device]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `cpu` end here, and show only what they do to a tensor."""
        device = fn(torch.empty(0, device=self._output_device or "cpu")).device
        self._output_device = device if is_accelerator(device) else None
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the tables, if all ranks call it."""
        self._anchor.requires_grad_(requires_grad)
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedBags cannot be copied or pickled; save its state_dict")

    def flush(self) -> None:
        """Waits until every update has been applied."""
        self._engine.flush()

    def full_weight(self, table: str) -> Tensor:
        """A copy of the whole table, on every rank."""
        if table not in self._weights:
            raise KeyError(f"there is no table {table!r}, only {', '.join(self._weights)}")
        self.flush()
        return self._weights[table].whole()

    def __repr__(self) -> str:
        return "ShardedBags(\n  " + self.plan.replace("\n", "\n  ") + "\n)"
