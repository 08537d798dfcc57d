"""The `torch.optim.Optimizer` of the tables."""

import gc
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from ._parameters import Gradients, TableParameter
from ._rules import Adam, Rule, check_setting
from ._sharded import Sharded

# Keys of a parameter group that change no update: labels, and what schedulers note for themselves.
_NOTES = {"params", "name", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_NOTES |= {"max_momentum", "base_momentum"}
# So many backward passes without any step are more likely a mistake than accumulation.
_BACKWARDS_BEFORE_WARNING = 100


class TableOptimizer(torch.optim.Optimizer):
    """The first group has the tables without a learning rate of their own. Each other table has a
    group to itself."""

    def __init__(
        self,
        gradients: Gradients,
        rule: Rule,
        tables: Sequence[tuple[TableParameter, float | None]],
        states: Mapping[str, Mapping[str, Sharded]],
    ) -> None:
        """Each table comes with its learning rate. `states` is by weight's key and by name."""
        self._gradients, self._engine = gradients, gradients.engine
        self._rule, self._states = rule, states
        self._backwards = 0
        self._has_stepped = False
        self._is_closed = False
        # Without this, schedulers warn that an optimizer which needs no step has made none.
        self._opt_called = not gradients.are_kept
        groups: list[dict[str, Any]] = [{"params": [table for table, lr in tables if lr is None]}]
        groups += [{"params": [table], "lr": lr} for table, lr in tables if lr is not None]
        # A checkpoint loads only if it has every key of the groups. Those of release 0.1 have
        # only "lr", so the rules of that release get no other key.
        defaults = rule._settings()
        if not isinstance(rule, Adam):
            defaults = {"lr": rule.lr}
        self._takes_groups = True  # The base class adds them with add_param_group.
        super().__init__(groups, defaults)
        self._takes_groups = False
        self._tables = [table for table, _ in tables]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._takes_groups:
            raise TypeError("the tables' optimizer takes no other parameters")
        super().add_param_group(param_group)

    def _settings(self) -> list[_core.UpdateSettings]:
        """Those in force now, for each table."""
        defaults = self._rule._settings()
        by_table: dict[int, _core.UpdateSettings] = {}
        for group in self.param_groups:
            given = {name: value for name, value in group.items() if name not in _NOTES}
            for name, value in given.items():
                if name not in defaults:
                    raise ValueError(
                        f"the tables' param_groups have {name!r}, but {type(self._rule).__name__} "
                        f"has only {', '.join(defaults)}"
                    )
                # As in PyTorch's groups, a rate may be negative: a scheduler's rounding can take it
                # just below zero.
                check_setting(name, abs(value) if name == "lr" else value, "the tables' ")
            known: dict[str, Any] = {"eps": 0, "betas": (0, 0)} | defaults | given
            numbers = known["lr"], known["weight_decay"], known["eps"], *known["betas"]
            settings = _core.UpdateSettings(*map(float, numbers))
            by_table |= {table.number: settings for table in group["params"]}
        if len(by_table) != len(self._tables):
            raise ValueError("the tables' param_groups must have every table")
        return [by_table[table.number] for table in self._tables]

    def _begin_backward(self) -> list[_core.UpdateSettings]:
        """Returns the settings for that backward's update, if it makes one."""
        self._backwards += 1
        if not self._gradients.are_kept:
            if self._backwards == 1:
                _warn_of_scaler('Make them with update="step", and step them with the scaler')
            return self._settings()
        if self._gradients.are_used:
            warnings.warn(
                "this backward adds to gradients of sharded tables that a step has already applied "
                "or unscaled; call zero_grad() of the tables' optimizer in between",
                stacklevel=2,
            )
        if self._backwards == _BACKWARDS_BEFORE_WARNING and not self._has_stepped:
            warnings.warn(
                f"sharded tables have had {self._backwards} backward passes but no update; they "
                "change only in step() of their own optimizer",
                stacklevel=2,
            )
        return []

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queues the update, which the next lookup sees. With update="backward" there is none."""
        if self._is_closed:
            raise RuntimeError(
                "these tables have been unsharded, so this step would not reach them"
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._gradients.are_kept:
            if not self._has_stepped and not self._gradients.are_used:
                _warn_of_scaler("Step them with scaler.step(bags.optimizer)")
            self._has_stepped = True
            self._engine.step(self._settings())
            self._gradients.are_used = True
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.clear(self._tables, set_to_none)

    def state_dict(self, *, prefix: str = "") -> dict[str, Any]:
        """`prefix` is the module's path in the model, such as "sparse.", as in TorchRec's keys."""
        self._engine.flush()
        state = {
            prefix + weight: {name: sharded.for_checkpoint() for name, sharded in parts.items()}
            for weight, parts in self._states.items()
            if parts
        }
        groups = [_without_parameters(group) for group in self.param_groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._engine.flush()
        state, groups = state_dict.get("state", {}), state_dict.get("param_groups") or []
        if groups and len(groups) != len(self.param_groups):
            raise ValueError(
                f"the saved state has {len(groups)} param_groups, not {len(self.param_groups)}"
            )
        sources = []
        for weight, parts in self._states.items():
            for name, sharded in parts.items():
                keys = [k for k in state if f".{k}".endswith(f".{weight}") and name in state[k]]
                if len(keys) != 1:
                    raise ValueError(
                        f"the optimizer's state has {len(keys)} entries {weight}.{name}"
                    )
                sources.append(
                    (sharded, sharded.source_in(state[keys[0]][name], f"{keys[0]}.{name}"))
                )
        for sharded, source in sources:
            sharded.load(source)
            sharded.sync_replicas()
        for group, saved in zip(self.param_groups, groups, strict=False):
            group.update(_without_parameters(saved))


def _without_parameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _warn_of_scaler(advice: str) -> None:
    """A scaled loss leaves no mark on its gradients, so this looks for a scaler that is in use."""
    scalers = (each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler))
    if scale := next((s.get_scale() for s in scalers if getattr(s, "_scale", None) is not None), 0):
        warnings.warn(
            "a GradScaler is in use, but it has not unscaled the gradients of these sharded "
            f"tables. If it scales their loss, those are {scale:,.0f} times too large. {advice}",
            RuntimeWarning,
            stacklevel=3,
        )
