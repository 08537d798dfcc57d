"""How users describe a table."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ._rules import check_setting

# In the order of the engine's enumerations.
POOLINGS = ("sum", "mean", None)
_SHARDINGS = ("table", "row", "column", "replicated")


@dataclass(frozen=True, eq=False)
class Table:
    """A table of float32.

    `features` are the inputs that use it; by default there is one, with the table's name. `init` is
    the whole table, or a function that fills a block of rows in place. `ids_per_bag` is an estimate
    for the planner, which chooses the sharding if there is none. `lr` replaces the optimizer's.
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
    lr: float | None = None

    def __post_init__(self) -> None:
        if self.pooling == "none":
            object.__setattr__(self, "pooling", None)
        for what, known in {"pooling": POOLINGS, "sharding": (*_SHARDINGS, None)}.items():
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
                    f"table {self.name!r}: {what} must be a 64-bit integer, not {size!r}; a table "
                    "has at most 2**32 - 1 rows and 2**20 columns"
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
        if self.lr is not None:
            check_setting("lr", self.lr, f"table {self.name!r}: ")

    def _native(self) -> tuple[Any, ...]:
        sharding = None if self.sharding is None else _SHARDINGS.index(self.sharding)
        return self.name, self.rows, self.dim, self.features, sharding, self.ids_per_bag
