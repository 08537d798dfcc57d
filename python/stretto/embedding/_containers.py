"""Makes the methods of a module that contains sharded tables reach them."""

import functools
import itertools
from collections import defaultdict
from typing import Any

from torch import nn

from ._lookup_queue import LookupQueue
from ._parameters import TableParameter
from ._replacements import Replacement

_numbers = itertools.count()


def replacements_in(model: nn.Module) -> list[Replacement]:
    return [module for module in model.modules() if isinstance(module, Replacement)]


class Container:
    """Overrides three methods of a module that contains sharded tables, until `restore`.

    They are set on the instance, so that the module keeps its class and its keys.
    """

    def __init__(self, module: nn.Module, queue: LookupQueue) -> None:
        forward = module.forward

        @functools.wraps(forward)
        def run_forward(*arguments: Any, **keywords: Any) -> Any:
            return queue.run(forward, *arguments, **keywords)

        # The last two go through `parameters()`, which does not have the tables.
        methods = {
            "forward": run_forward,
            "zero_grad": self._zero_grad,
            "requires_grad_": self._requires_grad,
        }
        self._module = module
        self.number = next(_numbers)  # Several on one module must be restored in reverse order.
        self._earlier = {name: vars(module).get(name) for name in methods}
        vars(module).update(methods)

    def restore(self) -> None:
        for name, method in self._earlier.items():
            if method is None:
                del vars(self._module)[name]
            else:
                vars(self._module)[name] = method

    def _zero_grad(self, set_to_none: bool = True) -> None:
        type(self._module).zero_grad(self._module, set_to_none)
        by_owner: dict[nn.Module, list[TableParameter]] = defaultdict(list)
        for module in replacements_in(self._module):
            by_owner[module._tables].append(module._stand_in)
        for tables in by_owner.values():
            tables[0].gradients.clear(tables, set_to_none)

    def _requires_grad(self, requires_grad: bool = True) -> nn.Module:
        for module in replacements_in(self._module):
            module.requires_grad_(requires_grad)
        return type(self._module).requires_grad_(self._module, requires_grad)
