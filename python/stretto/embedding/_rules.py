"""How users describe the tables' optimizer."""

import dataclasses
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from torch import Tensor

_LEAST = {"lr": 0, "weight_decay": 0, "eps": 1e-30}


def check_setting(name: str, value: Any, where: str = "") -> None:
    def is_within(number: Any, low: float, high: float) -> bool:
        return hasattr(number, "__float__") and low <= float(number) < high

    if name == "betas":
        is_pair = isinstance(value, tuple | list | Tensor) and len(value) == 2
        if not (is_pair and all(is_within(beta, 0, 1) for beta in value)):
            raise ValueError(f"{where}betas must be two numbers from 0 to below 1, not {value!r}")
    elif not is_within(value, _LEAST[name], math.inf):
        raise ValueError(f"{where}{name} must be a number from {_LEAST[name]}, not {value!r}")


@dataclass(frozen=True)
class Rule:
    """Every rule changes only the rows that have a gradient, and adds `weight_decay * w` to it."""

    lr: float = 0.01
    _: KW_ONLY
    weight_decay: float = 0.0

    _number: ClassVar[int]  # In the engine's enumeration.
    # The parts of a table's state. Adagrad's has TorchRec's name.
    _state_names: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            check_setting(name, value)

    def _settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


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
    _state_names = ("momentum1",)


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """As Adagrad, with one s for each row, which grows by the mean of g * g."""

    _number = 2


@dataclass(frozen=True)
class Adam(Rule):
    """As `torch.optim.SparseAdam`."""

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    _number = 3
    _state_names = ("exp_avg", "exp_avg_sq")
