"""The `torch.optim.Optimizer` through which schedulers and checkpoints reach the tables."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._sharded import Sharded, load


class FusedOptimizer(torch.optim.Optimizer):
    """Holds the learning rate. The tables are updated by backward, so `step` has nothing to do."""

    _opt_called = True  # Without this, schedulers warn that the optimizer has not stepped.

    def __init__(
        self, lr: float, states: Mapping[tuple[str, str], Sharded], flush: Callable[[], None]
    ) -> None:
        """The keys of `states` are pairs of the weight's key and the state's name."""
        super().__init__([torch.empty(0, requires_grad=True)], {"lr": lr})
        self._states = states
        self._flush = flush

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return None if closure is None else closure()

    def state_dict(self, *, prefix: str = "") -> dict[str, Any]:
        """`prefix` is the module's path in the model, such as "sparse.", as in TorchRec's keys."""
        self._flush()
        state = {
            prefix + weight: {name: sharded.for_checkpoint()}
            for (weight, name), sharded in self._states.items()
        }
        settings = {key: value for key, value in self.param_groups[0].items() if key != "params"}
        return {"state": state, "param_groups": [settings]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._flush()
        sources = []
        for (weight, name), sharded in self._states.items():
            state = state_dict.get("state", {})
            keys = [key for key in state if f".{key}".endswith(f".{weight}") and name in state[key]]
            if len(keys) != 1:
                raise ValueError(f"the optimizer's state has {len(keys)} entries {weight}.{name}")
            sources.append(sharded.source_in(state[keys[0]][name], f"{keys[0]}.{name}"))
        for sharded, source in zip(self._states.values(), sources, strict=True):
            load(sharded, source)
            sharded.sync_replicas()
        if groups := state_dict.get("param_groups"):
            self.param_groups[0].update({k: v for k, v in groups[0].items() if k != "params"})
