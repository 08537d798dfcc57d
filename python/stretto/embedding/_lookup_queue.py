"""Gathers the lookups of a model's forward into as few batches as their uses allow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .. import _core
from ._backward import Origin
from ._deferred import Deferred, without_deferred
from ._device import OutputFormat
from ._inputs import Input, batch_of, bring_to_host, tensor_of
from ._parameters import TableParameter
from ._sharded_tables import ShardedTables


@dataclass
class _QueuedLookup:
    queue: "LookupQueue"
    input: Input
    origin: Origin
    device: torch.device
    dtype: torch.dtype
    result: Tensor | None = None

    def shape(self) -> tuple[int, int]:
        return self.input.output_rows(), self.origin.table.shape[1]

    def wait(self) -> Tensor:
        if self.result is None and any(each is self for each in self.queue.waiting):
            self.queue.send(has_more=True)
        if self.result is None:
            raise RuntimeError("this lookup was never made, because its forward raised an error")
        return self.result


class LookupQueue:
    """A lookup returns a Deferred, and the first use of one sends all that are waiting.

    A forward here is the outermost call of a module that contains tables. Ranks may need different
    numbers of batches in it. So at its end a rank goes on serving the others, with empty batches,
    until all have said that they have no more.
    """

    def __init__(self, tables: ShardedTables) -> None:
        self._tables = tables
        self._is_in_forward = False
        self.waiting: list[_QueuedLookup] = []

    def add(
        self, given: Input, table: TableParameter, shape: tuple[int, ...], output: OutputFormat
    ) -> Tensor:
        device = output.device or given.ids.device
        lookup = _QueuedLookup(self, given, Origin(table), device, output.dtype)
        self.waiting.append(lookup)

        def deferred() -> list[Tensor]:
            return [Deferred(lookup, shape, dtype=output.dtype, device=device)]

        return self._tables._collector.record([lookup.origin], deferred)[0]

    def send(self, has_more: bool) -> bool:
        """Waits for the results, and returns whether any rank has more batches."""
        engine, copies = self._tables._engine, self._tables._copies
        lookups, self.waiting = self.waiting, []
        inputs = [lookup.input for lookup in lookups]
        try:
            bring_to_host(inputs, copies)
        except ValueError as error:
            self.raise_on_all_ranks(str(error))
        handle = engine.send(batch_of(inputs), prefetched=False, present=has_more)
        engine.forward(handle)
        for output, (lookup, buffer) in enumerate(
            zip(lookups, engine.outputs(handle), strict=True)
        ):
            rows = tensor_of(buffer, *lookup.shape())
            if lookup.device.type != "cpu":
                stream = copies[lookup.device]
                (rows,) = stream.upload([rows], stream.reserve([lookup.shape()]))
            lookup.result = rows.to(lookup.dtype)
            lookup.origin.batch, lookup.origin.output = handle, output
        return len(engine.ranks_without_batch(handle)) < self._tables._group.size()

    def raise_on_all_ranks(self, mistake: str) -> NoReturn:
        engine = self._tables._engine
        handle = engine.send(_core.Batch([], mistake), prefetched=False, present=True)
        engine.forward(handle)
        engine.outputs(handle)
        raise AssertionError("the engine has accepted a batch with a mistake")

    def run(self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the `forward` of a table, or of a module that contains one."""
        if self._is_in_forward:
            return forward(*arguments, **keywords)
        try:
            self._begin()
            return self._finish(forward(*arguments, **keywords))
        finally:
            self._is_in_forward, self.waiting = False, []

    @_disable_dynamo
    def _begin(self) -> None:
        self._is_in_forward = True
        self._tables._begin_forward()

    @_disable_dynamo
    def _finish(self, output: Any) -> Any:
        while self.send(has_more=False):
            pass
        if torch.is_grad_enabled():
            self._tables._engine.expect_gradient()
        return without_deferred(output)
