"""Finds where a Transformers model can be cut, by running a copy of it that has no weights.

Such a model is a list of layers, with some modules before it and some after. A cut is right only if
nothing but the hidden state passes from each of these to the next. Autograd shows what does.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._copies import make_weightless, shallow_copy, weightless_copy

IGNORED_LABEL = -100


class UncuttableError(ValueError):
    pass


@dataclass
class Structure:
    """Modules are given by their names in the model. A *part* is a child of one of the containers
    that lead from the model to its list of layers."""

    layers: str
    before: list[str] = field(default_factory=list)  # The parts with weights that precede the list.
    after: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)  # Those without weights, which any stage needs.
    result_length: int = 0  # Of the tuple that a layer returns, or 0 for a tensor.
    # How many labels at the start of a row the loss leaves out. It is None if the loss is not a
    # mean over the other labels.
    label_shift: int | None = None

    @property
    def containers(self) -> list[str]:
        words = self.layers.split(".")
        return [".".join(words[:count]) for count in range(len(words))]

    def parts_of(self, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for container in self.containers:
            for name, child in model.get_submodule(container)._modules.items():
                path = f"{container}.{name}".removeprefix(".")
                if child is not None and path not in (*self.containers, self.layers):
                    yield path, child

    def copy_of_containers(self, model: nn.Module) -> nn.Module:
        """A copy of the model in which any part or layer can be replaced."""
        root = shallow_copy(model)
        for path in (*self.containers[1:], self.layers):
            root.set_submodule(path, shallow_copy(model.get_submodule(path)))
        return root


class StandIn(nn.Module):
    """Takes a layer's place, and calls `run(hidden, (arguments, keywords))` instead of it.

    The model may still read the layer's attributes.
    """

    def __init__(self, layer: nn.Module, run: Callable[[Tensor, Any], Any]) -> None:
        super().__init__()
        self._modules["layer"] = layer
        self._run = run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        layer = self._modules["layer"]
        return layer if name == "layer" else getattr(layer, name)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not arguments:
            arguments = (keywords.pop("hidden_states", None),)
        return self._run(arguments[0], (arguments[1:], keywords))


def _graph_of(value: Any) -> set[Any]:
    """The autograd nodes and the leaves that the tensors in `value` depend on."""
    tensors = [t for t in pytree.tree_leaves(value) if isinstance(t, Tensor) and t.requires_grad]
    found: set[Any] = {t for t in tensors if t.grad_fn is None}
    unvisited = [t.grad_fn for t in tensors]
    while unvisited:
        node: Any = unvisited.pop()
        if hasattr(node, "variable"):
            found.add(node.variable)
        elif node is not None and node not in found:
            found.add(node)
            unvisited += [following for following, _ in node.next_functions]
    return found


class Skeleton:
    """The model on the CPU, with one number for each weight and with probes for its layers."""

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        self.structure = structure
        self.model: Any = structure.copy_of_containers(model)
        self.weights: dict[str, set[Tensor]] = {}  # By part.
        self.weight_graph: set[Any] = set()  # The weights, and the nodes that expand them.
        self.inputs: list[tuple[int, Any, Any]] = []  # Of each call of a layer.
        self.outputs: list[list[Tensor]] = []
        self._ids = torch.empty(0)
        for path in structure.containers:
            make_weightless(self.model.get_submodule(path), self._maker(path))
        for path, part in structure.parts_of(model):
            self.model.set_submodule(path, weightless_copy(part, self._maker(path)))
        layers: Any = self.model.get_submodule(structure.layers)
        for index, layer in enumerate(layers):
            layers[index] = StandIn(weightless_copy(layer, self._maker("")), self._probe(index))
        self.model.eval()

    def _maker(self, part: str) -> Any:
        def make(_module: nn.Module, _name: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
                return tensor.cpu()
            if not tensor.is_floating_point():
                return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            weight = torch.ones((), requires_grad=isinstance(tensor, nn.Parameter))
            self.weights.setdefault(part, set()).add(weight)
            expanded = weight.expand(tensor.shape)
            self.weight_graph |= _graph_of(expanded)
            return expanded

        return make

    def _probe(self, index: int) -> Any:
        def run(hidden: Tensor, others: Any) -> Any:
            self.inputs.append((index, hidden, others))
            values = torch.arange(1.0, 1 + hidden.size(-1)).expand(hidden.shape)
            if hidden.shape[:-1] == self._ids.shape:
                values = values * self._ids[..., None]
            count = self.structure.result_length
            self.outputs.append([values.sin().requires_grad_() for _ in range(max(count, 1))])
            return tuple(self.outputs[-1]) if count > 0 else self.outputs[-1][0]

        return run

    def run(self, ids: Tensor, **keywords: Any) -> Any:
        self.inputs, self.outputs, self._ids = [], [], ids
        if getattr(self.model.config, "output_router_logits", False):
            keywords.setdefault("output_router_logits", False)  # The probes have no routers.
        with torch.enable_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            return self.model(input_ids=ids, use_cache=False, return_dict=True, **keywords)


def _find_layers(model: nn.Module) -> str:
    lists: dict[str, nn.Module] = {
        name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and m
    }
    if not lists:
        raise UncuttableError("it has no nn.ModuleList of layers")
    return max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))


_IDS = [[1, 2, 3, 4, 5], [5, 3, 1, 4, 2]]


def _trace(skeleton: Skeleton) -> Any:
    """Runs it with the first form of a layer's result that makes its layers a chain."""
    count = len(skeleton.model.get_submodule(skeleton.structure.layers))
    reasons = []
    for length in range(4):
        skeleton.structure.result_length = length
        try:
            output = skeleton.run(torch.tensor(_IDS))
        except Exception as error:
            reasons.append(f"it does not run on token ids alone ({type(error).__name__}: {error})")
            continue
        if [index for index, _, _ in skeleton.inputs] != list(range(count)):
            raise UncuttableError(f"it does not run each of {skeleton.structure.layers} once")
        pairs = zip(skeleton.inputs[1:], skeleton.outputs, strict=False)
        is_chain = all(hidden is results[0] for (_, hidden, _), results in pairs)
        logits = getattr(output, "logits", None)
        if is_chain and isinstance(logits, Tensor) and logits.shape[:-1] == (2, 5):
            return output
        chain = "a layer's input is not just the output of the layer before"
        reasons.insert(0, "it gives no logits for each token" if is_chain else chain)
    raise UncuttableError(reasons[0])


def _check_other_arguments(skeleton: Skeleton) -> None:
    for index, _, others in skeleton.inputs:
        layer = f"{skeleton.structure.layers}.{index}"
        if _graph_of(others):
            raise UncuttableError(f"{layer} takes a learned value besides the hidden state")
        # Layers could pass anything to each other through an object or an empty container.
        for leaf in pytree.tree_leaves(others, is_leaf=lambda x: type(x) in (dict, list) and not x):
            is_constant = isinstance(leaf, Tensor | Number | str | None)
            if not is_constant and leaf is not others[1] and type(leaf).__name__ != "BlockMask":
                raise UncuttableError(f"{layer} takes a {type(leaf).__name__} that it may change")


def _find_label_shift(skeleton: Skeleton) -> int | None:
    """Tries whether a batch's loss follows from those of its rows, and their numbers of labels."""
    ids = torch.tensor(_IDS)
    labels = ids.clone()
    labels[0, :3] = IGNORED_LABEL
    try:
        whole, *of_rows = (
            skeleton.run(ids[rows], labels=labels[rows]).loss.item()
            for rows in (slice(2), slice(1), slice(1, 2))
        )
    except Exception:
        return None
    if abs(of_rows[0] - of_rows[1]) < 1e-4 * abs(whole):
        return None  # Any weights would give their mean.
    for shift in (1, 0):
        first, second = (labels[:, shift:] != IGNORED_LABEL).sum(1).tolist()
        expected = (first * of_rows[0] + second * of_rows[1]) / (first + second)
        if abs(expected - whole) <= 2e-6 * abs(whole):
            return shift
    return None


@torch.enable_grad()
def analyse(model: nn.Module) -> Skeleton:
    """Raises UncuttableError with the reason."""
    structure = Structure(_find_layers(model))
    for path in structure.containers:
        container = model.get_submodule(path)
        if "forward" in vars(container) or container._compiled_call_impl is not None:
            raise UncuttableError(f"the forward of {path or 'the model'} has been replaced")
        for name, _ in container.named_parameters(path, recurse=False):
            raise UncuttableError(f"its parameter {name} is in no module of its own")
    skeleton = Skeleton(model, structure)
    output = _trace(skeleton)
    _check_other_arguments(skeleton)
    before, after = _graph_of(skeleton.inputs[0][1]), _graph_of(output.logits)
    last = skeleton.outputs[-1][0]
    earlier = {tensor for results in skeleton.outputs for tensor in results if tensor is not last}
    earlier |= before - skeleton.weight_graph
    if after & earlier:
        raise UncuttableError("its logits depend on more than the last layer's output")
    for path, part in structure.parts_of(model):
        weights = skeleton.weights.get(path, set())
        if weights & before:
            structure.before.append(path)
        if weights & after:
            structure.after.append(path)
        if next(part.parameters(), None) is None:
            structure.shared.append(path)
        elif not weights & (before | after):
            raise UncuttableError(
                f"it does not use {path} for text, so no stage is known to need it"
            )
    structure.label_shift = _find_label_shift(skeleton)
    return skeleton
