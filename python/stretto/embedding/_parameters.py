"""Tensors that stand for a table and for its gradient, where PyTorch expects a parameter.

They hold no numbers. They pass on to the engine what GradScaler and gradient clipping do with a
gradient, and refuse every other operation, so none can give a wrong result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from .. import _core
from ._wrapper import Wrapper

aten = torch.ops.aten


@dataclass
class Gradients:
    """What the engine has accumulated for one set of tables."""

    engine: _core.Bags
    are_kept: bool  # It is false for tables that are updated in backward.
    # They have been unscaled or applied, so another backward should not add to them.
    are_used: bool = False

    def clear(self, tables: Sequence["TableParameter"], set_to_none: bool) -> None:
        if self.are_kept:
            self.engine.clear_gradients([table.number for table in tables], set_to_none)
        self.are_used = False


class TableParameter(Wrapper):
    """Stands for a table in an optimizer's groups, and as a converted module's `weight`."""

    table_name: str
    number: int
    gradients: Gradients

    def __new__(cls, name: str, shape: Sequence[int], number: int, gradients: Gradients) -> Self:
        self = cls._make(shape)
        self.table_name, self.number, self.gradients = name, number, gradients
        self.requires_grad = True
        return self

    @property
    def grad(self) -> Tensor | None:
        """Any rank may have sent a gradient, so an unused table has one too, which is zero."""
        return TableGradient(self) if self.gradients.are_kept and self.requires_grad else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.gradients.clear([self], True)
        elif getattr(value, "parameter", None) is not self:
            raise RuntimeError(
                f"the gradient of the table {self.table_name!r} can be set only to None"
            )

    def register_hook(self, hook: object) -> NoReturn:
        raise RuntimeError(f"the table {self.table_name!r} is sharded, so it takes no hooks")

    register_post_accumulate_grad_hook = register_hook

    @classmethod
    def _handle(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> NoReturn:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        table = next(leaf for leaf in leaves if isinstance(leaf, cls))
        raise table._refusal(f"used in {func}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise self._refusal("replaced")
        super().__setattr__(name, value)

    def _refusal(self, action: str) -> RuntimeError:
        name = self.table_name
        return RuntimeError(
            f"the table {name!r} is sharded, so its weight cannot be {action}. Read it with "
            f"full_weight({name!r}), write it with load_state_dict, and train it with the tables' "
            "own optimizer. If the model computes with the weight, leave the table in place: "
            f"shard(model, exclude=[{name!r}])"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the sharded table {self.table_name!r} of {[*self.shape]}>"


class TableGradient(Wrapper):
    """The sum over all ranks, so each operation on it is collective."""

    parameter: TableParameter

    def __new__(cls, parameter: TableParameter) -> Self:
        self = cls._make(parameter.shape)
        self.parameter = parameter
        return self

    @property
    def engine(self) -> _core.Bags:
        return self.parameter.gradients.engine

    @classmethod
    def _handle(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operation = _OPERATIONS.get(func.overloadpacket)
        if operation is None:
            raise RuntimeError(
                f"the gradient of a sharded table cannot be used in {func}. It can be multiplied "
                "or divided by a number, clamped and zeroed in place, and its norm can be taken, "
                "but not with foreach=True"
            )
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of the sharded table {self.parameter.table_name!r}>"


def _norm(
    gradient: TableGradient,
    order: float = 2,
    dim: object = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim is not None or keepdim:
        raise RuntimeError("the gradient of a sharded table has a norm only as a whole")
    (norm,) = gradient.engine.gradient_norms([gradient.parameter.number], order)
    return torch.tensor(norm, dtype=dtype or torch.float32, device="cpu")


def _scale(gradient: TableGradient, factor: Any) -> Tensor:
    if hasattr(factor, "full_tensor"):  # Beside FSDP2's parameters, clipping gives a DTensor.
        factor = factor.full_tensor()
    gradient.engine.scale_gradients([gradient.parameter.number], float(factor))
    return gradient


def _clamp(gradient: TableGradient, low: float | None = None, high: float | None = None) -> Tensor:
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    gradient.engine.clamp_gradients([gradient.parameter.number], *bounds)
    return gradient


def _zero(gradient: TableGradient) -> Tensor:
    gradient.parameter.gradients.clear([gradient.parameter], False)
    return gradient


def _unscale(gradients: list[TableGradient], found_infinite: Tensor, factor: Tensor) -> None:
    """GradScaler calls it with the gradients of one optimizer."""
    engine, tables = gradients[0].engine, [gradient.parameter.number for gradient in gradients]
    if not all(map(math.isfinite, engine.gradient_norms(tables, math.inf))):
        found_infinite.fill_(1)
    engine.scale_gradients(tables, float(factor))
    gradients[0].parameter.gradients.are_used = True


_OPERATIONS: dict[Any, Any] = {
    aten.detach: lambda gradient: TableGradient(gradient.parameter),
    aten.linalg_vector_norm: _norm,
    aten.mul_: _scale,
    aten.div_: lambda gradient, divisor: _scale(gradient, 1 / float(divisor)),
    aten.clamp_: _clamp,
    aten.zero_: _zero,
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
}
