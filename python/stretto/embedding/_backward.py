"""Records lookups for autograd, and sends all their gradients of one backward together."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._device import CopiesByDevice
from ._optimizer import TableOptimizer
from ._parameters import TableParameter


@dataclass(slots=True)
class Origin:
    """The lookup that an output comes from. Its batch is filled in when that is sent."""

    table: TableParameter
    batch: _core.BatchHandle | None = None
    output: int = 0


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        collector: "GradientCollector",
        origins: Sequence[Origin],
        make_outputs: Callable[[], Sequence[Tensor]],
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.collector, ctx.origins = collector, origins
        return tuple(make_outputs())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None, None]:
        ctx.collector.collect(ctx.origins, gradients)
        return None, None, None, None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class GradientCollector:
    """The tables are not tensors to autograd, so every lookup takes one empty leaf, the anchor, as
    its input. Autograd reaches the anchor right after the last lookup that this backward reaches,
    and then the gradients are sent.

    Reentrant activation checkpointing makes a backward of its own for each segment, and looks up
    again in each. Once a lookup has been checkpointed, the gradients wait for the end of the
    outermost backward, so that it is still one update and every segment reads the same rows.
    """

    def __init__(
        self, engine: _core.Bags, optimizer: TableOptimizer, copies: CopiesByDevice
    ) -> None:
        self._engine, self._optimizer, self._copies = engine, optimizer, copies
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        reached = weakref.WeakMethod(self._on_anchor)
        self._anchor.register_hook(lambda _: (method := reached()) and method())
        self._gradients: list[tuple[Origin, Tensor]] = []
        self._events: list[object] = []
        self._is_checkpointed = False
        self._waits_for_end = False

    def note_forward(self) -> None:
        if is_in_backward():
            self._is_checkpointed = True
            self._send_when_backward_ends()
            return
        # A backward that has raised may have left these behind.
        self._gradients, self._events, self._waits_for_end = [], [], False

    def record(
        self, origins: Sequence[Origin], make_outputs: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        # A reentrant checkpoint runs in the forward of an autograd.Function. Outside inference
        # mode, only that turns off forward-mode gradients.
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            self._is_checkpointed = True
        if not any(origin.table.requires_grad for origin in origins):
            return make_outputs()
        outputs: Sequence[Tensor] = _Lookup.apply(self._anchor, self, origins, make_outputs)
        return outputs

    def collect(self, origins: Sequence[Origin], gradients: Sequence[Tensor | None]) -> None:
        given = [
            (origin, _as_rows(gradient))
            for origin, gradient in zip(origins, gradients, strict=True)
            if gradient is not None and origin.table.requires_grad
        ]
        tensors = [rows for _, rows in given]
        if tensors and not tensors[0].is_cpu:
            tensors, event = self._copies[tensors[0].device].start_download(tensors)
            self._events.append(event)
        for (origin, _), rows in zip(given, tensors, strict=True):
            self._gradients.append((origin, rows if rows.stride(1) == 1 else rows.contiguous()))

    def _on_anchor(self) -> None:
        if self._is_checkpointed:
            self._send_when_backward_ends()
        else:
            self._send()

    def _send_when_backward_ends(self) -> None:
        if not self._waits_for_end:
            self._waits_for_end = True
            torch.autograd.Variable._execution_engine.queue_callback(self._send)

    def _send(self) -> None:
        gradients, events = self._gradients, self._events
        self._gradients, self._events, self._waits_for_end = [], [], False
        if not gradients:
            return
        rows = [
            (origin.batch, origin.output, gradient.data_ptr(), gradient.stride(0))
            for origin, gradient in gradients
            if origin.batch is not None
        ]
        self._engine.backward(rows, self._optimizer._begin_backward(), events)


def _as_rows(gradient: Tensor) -> Tensor:
    if gradient.dim() == 2 and gradient.dtype == torch.float32:
        return gradient
    return gradient.float().reshape(-1, gradient.shape[-1])
