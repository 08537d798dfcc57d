"""The executor's callbacks for one step of `nn.Module` stages."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .. import _adapter
from . import _batch, _keywords
from ._comm import Payload
from ._device import DeviceTimer
from ._dtensor import is_distributed
from ._gradients import Gradients
from ._stage import Stage

LOSS_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


class _CaptureInputGradients(torch.autograd.Function):
    """Captures the gradients of a stage's inputs.

    Leaf tensors could collect them too, but a stage may not change a leaf in place.
    """

    @staticmethod
    def forward(
        ctx: Any, _: Tensor, tensors: list[Tensor], input_gradients: list[Any]
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.input_gradients = input_gradients
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        ctx.input_gradients[:] = gradients
        return None, None, None


@dataclass
class _SavedForward:
    """What one microbatch's forward through one stage leaves for its backward."""

    needs_gradient: list[bool]
    input_gradients: list[Tensor | None]
    outputs: list[Any]
    sources: list[Any]  # In stage 0, these are the slices of the batch's input.


@dataclass
class Batch:
    """The arguments of one call of `step` or `evaluate`."""

    inputs: Any
    target: Any
    keywords: Mapping[str, Any]
    has_target: bool = False  # Whether the last stage's rank has one.
    is_split: bool = True  # If not, the first microbatch has all samples.
    error: Exception | None = None  # A mistake in the arguments, which fails the step on all ranks.


class Step:
    """It has the methods of StageRunner in src/pipeline/executor.h, which calls them."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        last_stage: int,
        microbatches: int,
        loss_fn: Callable[[Any, Any], Any] | None,
        batch: Batch,
        gradients: Gradients,
        timer: DeviceTimer | None,
    ) -> None:
        self._stages = stages
        self._last_stage = last_stage
        self._microbatches = microbatches
        self._loss_fn = loss_fn
        self._batch = batch
        self._gradients = gradients
        self._timer = timer
        self._training = torch.is_grad_enabled()
        # This input makes autograd record _CaptureInputGradients, whose tensors need no gradient.
        self._anchor = torch.empty((), requires_grad=True)
        self._saved_forwards: dict[tuple[int, int], _SavedForward] = {}
        # The split backwards that have run their I and await their W, by stage and microbatch.
        self._pending_weight_passes: dict[tuple[int, int], Any] = {}
        self._input_gradients: list[tuple[Tensor, Tensor]] = []

        # The loss is a mean over the count of samples or labels in the whole batch, but backward
        # starts before that count is known. So each microbatch's loss is divided by an estimate of
        # it, and at the end the gradients are multiplied by `_factor`, which is estimate / count.
        self._estimate: float | None = None
        self._factor: float | None = None
        self._sums: list[Tensor] = []
        self._weights: list[float] = []
        self._outputs: dict[int, Any] = {}

        # After the last forward, these two are those of the whole batch, over all replicas.
        self.count = 0.0
        self.loss_dtype: torch.dtype | None = None
        self.error = batch.error
        self.where = ""

    def compute(self, stage: int, kind: str, microbatch: int, received: Payload | None) -> Any:
        if self.error is not None:
            return None
        try:
            with self._timer.timing(stage, kind) if self._timer else contextlib.nullcontext():
                return self._compute(stage, kind, microbatch, received)
        except Exception as error:
            self.error = error
            self.where = f" in stage {stage}, microbatch {microbatch} ({kind})"
            self._saved_forwards.clear()
            self._pending_weight_passes.clear()
            return None

    def _compute(self, stage: int, kind: str, microbatch: int, received: Payload | None) -> Any:
        if kind == "F":
            return self._forward(stage, microbatch, received)
        with torch.autocast(self._stages[stage].device.type, enabled=False):
            if kind != "W":
                return self._backward(stage, microbatch, received, whole=kind == "B")
            if weight_pass := self._pending_weight_passes.pop((stage, microbatch), None):
                weight_pass.finish()
            return True

    def _bounds(self, samples: int, microbatch: int) -> tuple[int, int]:
        if self._batch.is_split:
            return _batch.bounds(samples, self._microbatches, microbatch)
        return (0, samples) if microbatch == 0 else (0, 0)

    def _first_payload(self, microbatch: int) -> Payload:
        inputs = self._batch.inputs
        samples = _batch.samples_in(inputs)
        start, stop = self._bounds(samples, microbatch)
        part = _batch.slice_rows("the input", inputs, samples, start, stop, shared=True)
        arguments = list(part) if type(part) in (tuple, list) else [part]
        needs = [isinstance(a, Tensor) and a.requires_grad and self._training for a in arguments]
        return Payload(arguments if stop > start else None, needs, samples)

    def _forward(self, number: int, microbatch: int, received: Payload | None) -> Payload:
        received = received or self._first_payload(microbatch)
        if received.tensors is None:
            return Payload(samples=received.samples)
        stage = self._stages[number]
        rows = (received.samples, *self._bounds(received.samples, microbatch))
        sources: list[Any] = []
        arguments: list[Any] = list(received.tensors)
        if number == 0:
            sources = received.tensors
            # The slices of one input share a version counter, so a stage that changed one in place
            # would make autograd refuse the backwards of the others.
            arguments = pytree.tree_map_only(Tensor, torch.clone, sources)
        wanted = [i for i, needs in enumerate(received.needs_gradient) if needs]
        input_gradients: list[Any] = []
        if wanted:
            tensors = [arguments[i] for i in wanted]
            captured = _CaptureInputGradients.apply(self._anchor, tensors, input_gradients)
            for i, tensor in zip(wanted, captured, strict=True):
                arguments[i] = tensor
        output = self._call(stage, arguments, rows)

        if number == self._last_stage:
            outputs, payload = self._finish(microbatch, output, rows), Payload()
        else:
            outputs = _tensors_of(output, number)
            needs = [tensor is not None and tensor.requires_grad for tensor in outputs]
            detached = [None if tensor is None else tensor.detach() for tensor in outputs]
            payload = Payload(detached, needs, received.samples)
        if self._training:
            self._gradients.find_untracked_leaves(number, outputs, self._anchor)
            self._saved_forwards[number, microbatch] = _SavedForward(
                received.needs_gradient, input_gradients, outputs, sources
            )
        return payload

    def _call(self, stage: Stage, arguments: list[Any], rows: tuple[int, int, int]) -> Any:
        """Runs the stage's module, with this microbatch's part of the keywords."""
        samples, start, stop = rows
        given = {name: value for name, value in self._batch.keywords.items() if stage.takes(name)}
        parts = {name: _batch.slice_rows(name, v, *rows, shared=True) for name, v in given.items()}
        for name, value in given.items():
            leaves = pytree.tree_leaves(value)
            if self._training and any(getattr(leaf, "requires_grad", False) for leaf in leaves):
                raise ValueError(f"the keyword {name} requires a gradient; make it an input")
        if stop - start == samples:
            return stage.module(*arguments, **given)

        own_rows = set(map(id, pytree.tree_leaves(parts))) - set(map(id, pytree.tree_leaves(given)))
        before = {name: _keywords.state_of(value, own_rows) for name, value in parts.items()}
        output = stage.module(*arguments, **parts)
        for name, value in parts.items():
            if _keywords.state_of(value, own_rows) != before[name]:
                raise ValueError(
                    f"the stage has changed the keyword {name}, which all microbatches share; a "
                    "cache or other state needs a pipeline with microbatches=1"
                )
        return output

    def _finish(self, microbatch: int, output: Any, rows: tuple[int, int, int]) -> list[Any]:
        """Handles the last stage's output. Returns the scaled loss, from which backward starts."""
        if self._batch.target is None and not self._training:
            self._outputs[microbatch] = output
            return []
        if self._loss_fn is None:
            raise ValueError("the rank with the last stage needs a loss_fn")
        samples, start, stop = rows
        target = _batch.slice_rows("the target", self._batch.target, *rows, shared=False)
        try:
            result = self._loss_fn(output, target)
        except (AttributeError, TypeError) as error:
            if target is not None:
                raise
            raise ValueError(f"step was given no target, and loss_fn failed: {error}") from error
        counted = isinstance(result, tuple | list) and len(result) == 2
        loss = result[0] if counted else result
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss_fn must return one number, or (sum, count), but gave {got}")
        count = float(result[1]) if counted else stop - start
        if not 0 <= count < math.inf:
            raise ValueError(f"loss_fn gave the count {count}")
        if self._estimate is None:  # Scaling by a power of two adds no rounding error.
            guess = 2.0 ** math.ceil(math.log2(max(count, 1) * self._microbatches))
            self._estimate = guess if counted else samples
        weight = 1 if counted else count
        self._sums.append(loss.detach().reshape(()))
        self._weights.append(weight)
        self.count += count
        return [loss.reshape(()) * (weight / self._estimate)]

    def after_forwards(self, failed: bool) -> None:
        stage = self._stages[self._last_stage]
        # A replica without samples learns the loss's dtype from the others.
        seen = [float(any(loss.dtype == dtype for loss in self._sums)) for dtype in LOSS_DTYPES]
        self.count, *seen = stage.sum_over_replicas([self.count, *seen])
        self._factor = (self._estimate or 0) / self.count if self.count > 0 else 0.0
        if not failed and (self._training or self._batch.target is not None):
            self.loss_dtype = LOSS_DTYPES[seen.index(max(seen))]

    def total_loss(self) -> float:
        """The sum over this replica's samples. It waits for the device."""
        pairs = zip(self._sums, self._weights, strict=True)
        return sum(loss.item() * weight for loss, weight in pairs)

    def _backward(
        self, number: int, microbatch: int, received: Payload | None, whole: bool
    ) -> Payload:
        if received is not None and received.factor is not None:
            self._factor = received.factor
        saved = self._saved_forwards.pop((number, microbatch), None)
        if saved is None:
            return Payload(factor=self._factor)
        output_gradients: Any = (
            [torch.ones_like(saved.outputs[0])] if received is None else received.tensors
        )
        pairs = [
            (output, gradient)
            for output, gradient in zip(saved.outputs, output_gradients, strict=True)
            if output is not None and gradient is not None and output.requires_grad
        ]
        outputs, gradients = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if pairs and whole:
            torch.autograd.backward(outputs, gradients)
        elif pairs:
            self._pending_weight_passes[number, microbatch] = _adapter.load().SplitBackward(
                outputs, gradients
            )
        input_gradients = iter(saved.input_gradients)
        results = [next(input_gradients, None) if needs else None for needs in saved.needs_gradient]
        if number == 0:
            for source, gradient in zip(saved.sources, results, strict=True):
                if gradient is not None:
                    self._input_gradients.append((source, gradient))
        return Payload(results, factor=self._factor)

    def after_backwards(self, number: int, failed: bool) -> None:
        self._gradients.reduce_stage(number, None if failed else self._factor)
        if self._gradients.has_unscaled_leaves(number):
            self.error = self.error or ValueError(
                f"stage {number} gives a gradient to a tensor that is neither a parameter of the "
                "stage or of loss_fn nor a top-level input, so it cannot be weighted by the count"
            )

    def pass_on_input_gradients(self) -> None:
        """Backpropagates into the graph that made the input. As under DDP, the gradients are
        those of this replica's own batch."""
        if self._input_gradients:
            scale = (self._factor or 0) * self._stages[0].replica_count
            sources, gradients = zip(*self._input_gradients, strict=True)
            torch.autograd.backward(sources, [gradient * scale for gradient in gradients])

    def outputs(self) -> Any:
        return _batch.joined([output for _, output in sorted(self._outputs.items())])


def _tensors_of(output: Any, number: int) -> list[Tensor | None]:
    tensors = list(output) if isinstance(output, tuple | list) else [output]
    for tensor in tensors:
        dense = (
            isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
        )
        if tensor is not None and (not dense or is_distributed(tensor)):
            raise TypeError(
                f"stage {number} must return a dense local tensor, or a tuple of them, but gave "
                f"{type(tensor).__name__} {str(tensor)[:60]}"
            )
    return tensors
