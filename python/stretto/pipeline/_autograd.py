"""A walk through autograd's graph."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


def graph_of(value: Any) -> set[Any]:
    """The autograd nodes and the leaves that the tensors in `value` depend on."""
    tensors = [t for t in pytree.tree_leaves(value) if isinstance(t, Tensor) and t.requires_grad]
    found: set[Any] = {t for t in tensors if t.grad_fn is None}
    unvisited = [t.grad_fn for t in tensors]
    while unvisited:
        node: Any = unvisited.pop()
        if type(node).__name__ == "AccumulateGrad":
            found.add(node.variable)
        elif node is not None and node not in found:
            found.add(node)
            unvisited += [following for following, _ in node.next_functions]
    return found
