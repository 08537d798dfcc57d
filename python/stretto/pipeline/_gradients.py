"""Takes a step's gradients from the stages' backwards to `.grad`.

What `.grad` holds is put aside for the step, so that only the step's own gradients are scaled and
summed over tied copies, and so that a failed step changes nothing.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from ._autograd import graph_of
from ._stage import Stage, WaitForReduction
from ._tied import TiedWeight


class Gradients:
    def __init__(
        self,
        stages: Mapping[int, Stage],
        ties: Sequence[TiedWeight],
        loss_parameters: Sequence[nn.Parameter],
    ) -> None:
        """`loss_parameters` belong to the loss function, and are handled with the last stage's."""
        self.syncing = True
        self._stages = stages
        self._ties = ties
        held = {number: list(stage.module.parameters()) for number, stage in stages.items()}
        last = held[max(stages)]
        last += [parameter for parameter in loss_parameters if parameter not in set(last)]
        uses = Counter(parameter for parameters in held.values() for parameter in parameters)
        late = {p for p, count in uses.items() if count > 1} | {p for t in ties for p in t.copies}

        # A parameter is reduced early, after its own stage's last backward, unless several stages
        # give it a gradient; then it is reduced late, at the end of the step. A wrapped stage
        # reduces all of its parameters at once, so one late parameter makes all of them late.
        self._early: dict[int, list[nn.Parameter]] = {}
        self._late: dict[int, list[nn.Parameter]] = {}
        seen: set[nn.Parameter] = set()
        for number, parameters in held.items():
            all_late = stages[number].is_wrapped and not late.isdisjoint(parameters)
            own = [p for p in parameters if p not in seen]
            self._early[number] = [p for p in own if not all_late and p not in late]
            self._late[number] = [p for p in own if all_late or p in late]
            seen.update(own)

        self._has_untracked_leaves: dict[int, bool] = {}
        self._unreduced = False  # True while gradients from a step under no_sync await reduction.
        # Holds the gradients of FSDP's unsharded parameters between steps.
        self._unsharded: dict[Tensor, Tensor | None] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Wraps a step's work. If an exception leaves it, `.grad` is as before the step."""
        self._scales: dict[int, float] = {}
        self._started: list[WaitForReduction] = []
        self._worker = ThreadPoolExecutor(1)
        # Maps each trainable parameter to the tensor that accumulates its gradient.
        self._accumulator_of = {
            parameter: stage.accumulator(parameter)
            for number, stage in self._stages.items()
            for parameter in (*self._early[number], *self._late[number])
            if parameter.requires_grad
        }
        self._saved_gradients: dict[Tensor, Tensor | None] = {
            p: p.grad for p in self._accumulator_of
        }
        self._saved_gradients |= {
            t: self._unsharded.get(t) for p, t in self._accumulator_of.items() if t is not p
        }
        # These tensors' saved gradients went into the reduction, and must not be added again.
        self._merged: set[Tensor] = set()
        for tensor in self._saved_gradients:
            tensor.grad = None
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            self._worker.shutdown()
            self._restore(succeeded)

    @torch.no_grad()
    def _restore(self, succeeded: bool) -> None:
        for tensor, old in self._saved_gradients.items():
            new = tensor.grad if succeeded else None
            if succeeded and tensor in self._merged:
                old = None
            if old is not None and new is not None:
                old = old + new if old.is_sparse and not new.is_sparse else old.add_(new)
            tensor.grad = new if old is None else old
        for parameter, tensor in self._accumulator_of.items():
            if tensor is not parameter:
                self._unsharded[tensor], tensor.grad = tensor.grad, None
        if succeeded:
            self._unreduced = not self.syncing
        self._saved_gradients = {}

    def find_untracked_leaves(self, number: int, outputs: list[Any], anchor: Tensor) -> None:
        """Notes whether the stage's graph has leaves other than its parameters and inputs.

        This class cannot scale their gradients. Only the stage's first forward is examined.
        """
        if number in self._has_untracked_leaves:
            return
        computed = [output for output in outputs if getattr(output, "grad_fn", None) is not None]
        leaves = {item for item in graph_of(computed) if isinstance(item, Tensor)}
        if self._stages[number].makes_own_leaves:
            leaves = {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
        self._has_untracked_leaves[number] = bool(leaves - {anchor, *self._saved_gradients})

    def has_unscaled_leaves(self, number: int) -> bool:
        return self._has_untracked_leaves.get(number, False) and not math.isclose(
            self._scales[number], 1
        )

    def _accumulators(self, number: int, parameters: list[nn.Parameter]) -> list[Tensor]:
        return [
            self._stages[number].accumulator(p) for p in parameters if p in self._accumulator_of
        ]

    @torch.no_grad()
    def _scale(self, number: int, parameters: list[nn.Parameter]) -> None:
        for tensor in self._accumulators(number, parameters):
            if tensor.grad is not None and self._scales[number] != 1:
                tensor.grad.mul_(self._scales[number])

    @torch.no_grad()
    def _average(self, number: int, parameters: list[nn.Parameter]) -> None:
        stage, tensors = self._stages[number], self._accumulators(number, parameters)
        if not self.syncing or not tensors or not (stage.groups or stage.is_wrapped):
            return
        if self._unreduced:
            # The gradients that steps under no_sync have left join this reduction.
            for tensor in tensors:
                self._merged.add(tensor)
                old = self._saved_gradients[tensor]
                if old is None:
                    continue
                tensor.grad = old.clone() if tensor.grad is None else tensor.grad.to_dense() + old
        self._started.append(stage.start_averaging(tensors, self._worker))

    def reduce_stage(self, number: int, factor: float | None) -> None:
        """Scales the early gradients and starts their reduction, after the stage's last backward.

        A `factor` of None means that the step has failed.
        """
        self._scales[number] = 1 if factor is None else factor * self._stages[number].replica_count
        self._scale(number, self._early[number])
        self._average(number, self._early[number])

    def reduce_rest(self) -> Exception | None:
        """Runs the late reductions, after the last backward of all stages, and waits for all.

        It returns the error of a tied weight whose gradient could not be summed.
        """
        for number, parameters in self._late.items():
            self._scale(number, parameters)
        errors = [tie.sum_gradients() for tie in self._ties]
        for number, parameters in self._late.items():
            self._average(number, parameters)
        for finish in self._started:
            finish()
        return next(filter(None, errors), None)
