"""The module that gives a table its key in a state dict."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ._sharded import Sharded


class TableModule(nn.Module):
    """Gives a table its key in `state_dict`. Its weight is neither a parameter nor a buffer, so
    that DDP, optimizers and `to` leave it alone."""

    def __init__(self, sharded: Sharded, flush: Callable[[], None]) -> None:
        super().__init__()
        self.sharded = sharded
        self._flush = flush

    @property
    def weight(self) -> Any:
        self._flush()
        return self.sharded.for_checkpoint()

    def named_buffers(self, prefix: str = "", *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """Lists the weight for `set_model_state_dict`, which finds keys by asking each module.

        A parent's `named_buffers` does not call this method, so DDP does not see the weight.
        """
        yield f"{prefix}.weight" if prefix else "weight", self.sharded.local

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *_: Any) -> None:
        self._flush()
        destination[f"{prefix}weight"] = self.sharded.for_checkpoint()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, unexpected, errors = rest
        key = f"{prefix}weight"
        unexpected += [other for other in state if other.startswith(prefix) and other != key]
        if key not in state:
            missing.append(key)
            return
        self._flush()
        try:
            self.sharded.load(self.sharded.source_in(state[key], key))
        except ValueError as error:
            errors.append(str(error))
