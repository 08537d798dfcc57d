"""How users describe tables and their optimizer."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from torch import Tensor

# In the order of the engine's enumerations.
_POOLINGS = ("sum", "mean", None)
_SHARDINGS = ("table", "row", "column", "replicated")


@dataclass(frozen=True, eq=False)
class Table:
    """A table of float32.

    `features` are the inputs that use it; by default there is one, with the table's name. `init` is
    the whole table, or a function that fills a block of rows in place. `ids_per_bag` is an estimate
    for the planner, which chooses the sharding if there is none.
    """

    name: str
    rows: int
    dim: int
    _: KW_ONLY
    pooling: str | None = "sum"
    features: Sequence[str] | None = None
    init: Tensor | Callable[[Tensor], object] | None = None
    sharding: str | None = None
    ids_per_bag: float = 1.0

    def __post_init__(self) -> None:
        if self.pooling == "none":
            object.__setattr__(self, "pooling", None)
        for what, known in {"pooling": _POOLINGS, "sharding": (*_SHARDINGS, None)}.items():
            if getattr(self, what) not in known:
                raise ValueError(
                    f"table {self.name!r}: {what} is one of {known}, not {getattr(self, what)!r}"
                )
        features = [self.name] if self.features is None else self.features
        if isinstance(features, str) or not all(isinstance(n, str) for n in (self.name, *features)):
            raise TypeError(
                f"table {self.name!r}: it needs a string, and a list of them as features"
            )
        object.__setattr__(self, "features", tuple(features))
        for what in ("rows", "dim"):
            size = getattr(self, what)
            if not hasattr(size, "__index__") or abs(size) >= 1 << 63:
                raise TypeError(
                    f"table {self.name!r}: {what} must be a 64-bit integer, not {size!r}"
                )
            object.__setattr__(self, what, operator.index(size))
        if isinstance(self.init, Tensor) and self.init.shape != (self.rows, self.dim):
            raise ValueError(
                f"table {self.name!r} is {[self.rows, self.dim]}, but its init {[*self.init.shape]}"
            )
        if not (self.init is None or isinstance(self.init, Tensor) or callable(self.init)):
            raise TypeError(
                f"table {self.name!r}: init is a tensor or a function, not {self.init!r}"
            )

    def _native(self) -> tuple[Any, ...]:
        sharding = None if self.sharding is None else _SHARDINGS.index(self.sharding)
        pooling = _POOLINGS.index(self.pooling)
        return self.name, self.rows, self.dim, pooling, self.features, sharding, self.ids_per_bag


@dataclass(frozen=True)
class Rule:
    lr: float = 0.01

    _number: ClassVar[int]

    def __post_init__(self) -> None:
        if not 0 <= self.lr < math.inf:
            raise ValueError(f"lr must be a number from 0, not {self.lr!r}")


@dataclass(frozen=True)
class SGD(Rule):
    """w -= lr * g, where g is a row's gradient, summed over the whole batch."""

    _number = 0


@dataclass(frozen=True)
class Adagrad(Rule):
    """s += g * g, and then w -= lr * g / (sqrt(s) + eps)."""

    _: KW_ONLY
    eps: float = 1e-8

    _number = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1e-30 <= self.eps < math.inf:
            raise ValueError(f"eps must be at least 1e-30, not {self.eps!r}")


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """As Adagrad, with one s for each row, which grows by the mean of g * g."""

    _number = 2
