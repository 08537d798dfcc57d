"""Finds where a Transformers model can be cut, by running a copy of it that has no weights.

Such a model is a list of layers, with some modules before it and some after. A cut is right only if
nothing but the hidden state passes from each of these to the next. The copy's autograd graph shows
what does pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._autograd import graph_of
from ._copies import make_weightless, shallow_copy, weightless_copy

IGNORED_LABEL = -100


class UncuttableError(ValueError):
    pass


@dataclass
class Structure:
    """Where a model's layers are, and what runs around them. Modules are given by their paths.

    The *containers* are the ancestors of the list of layers, from the model itself downwards. The
    *outer modules* are the containers' other children, such as the embedding, the final norm and
    the head.
    """

    layers: str
    # The outer modules with weights that run before the layers, and those that run after them.
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    # The outer modules without weights, such as a rotary embedding. Every stage gets them.
    shared: list[str] = field(default_factory=list)
    result_length: int = 0  # The length of the tuple that a layer returns, or 0 for a tensor.
    # How many labels at the start of a row the loss leaves out. It is None if the loss is not a
    # mean over the other labels.
    label_shift: int | None = None

    @property
    def containers(self) -> list[str]:
        words = self.layers.split(".")
        return [".".join(words[:count]) for count in range(len(words))]

    def outer_modules_of(self, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for container in self.containers:
            for name, child in model.get_submodule(container)._modules.items():
                path = f"{container}.{name}".removeprefix(".")
                if child is not None and path not in (*self.containers, self.layers):
                    yield path, child

    def copy_of_containers(self, model: nn.Module) -> nn.Module:
        """A copy of the model in which any outer module or layer can be replaced."""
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


class Skeleton:
    """A copy of the model that runs on the CPU and needs almost no memory.

    Each weight is a single number, expanded to the weight's shape. Each layer is replaced by a
    probe, which records its arguments and returns a new leaf tensor.
    """

    def __init__(self, model: nn.Module, structure: Structure) -> None:
        self.structure = structure
        self.model: Any = structure.copy_of_containers(model)
        self.weights: dict[str, set[Tensor]] = {}  # By the path of their module.
        self.weight_graph: set[Any] = set()  # The weights, and the nodes that expand them.
        self.inputs: list[tuple[int, Any, Any]] = []  # Each probe's index and arguments.
        self.outputs: list[list[Tensor]] = []
        self._ids = torch.empty(0)
        for path in structure.containers:
            make_weightless(self.model.get_submodule(path), self._maker(path))
        for path, module in structure.outer_modules_of(model):
            self.model.set_submodule(path, weightless_copy(module, self._maker(path)))
        layers: Any = self.model.get_submodule(structure.layers)
        for index, layer in enumerate(layers):
            layers[index] = StandIn(weightless_copy(layer, self._maker("")), self._probe(index))
        self.model.eval()

    def _maker(self, path: str) -> Any:
        def make(_module: nn.Module, _name: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
                return tensor.cpu()
            if not tensor.is_floating_point():
                return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            weight = torch.ones((), requires_grad=isinstance(tensor, nn.Parameter))
            self.weights.setdefault(path, set()).add(weight)
            expanded = weight.expand(tensor.shape)
            self.weight_graph |= graph_of(expanded)
            return expanded

        return make

    def _probe(self, index: int) -> Any:
        def run(hidden: Tensor, others: Any) -> Any:
            self.inputs.append((index, hidden, others))
            count = self.structure.result_length
            results = [self.varied(hidden).requires_grad_() for _ in range(max(count, 1))]
            self.outputs.append(results)
            return tuple(self.outputs[-1]) if count > 0 else self.outputs[-1][0]

        return run

    def varied(self, like: Tensor) -> Tensor:
        """Values of that shape which differ by column and by token."""
        values = torch.arange(1.0, 1 + like.size(-1)).expand(like.shape)
        if like.shape[:-1] == self._ids.shape:
            values = values * self._ids[..., None]
        return values.sin()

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
    """Runs the skeleton, and finds out what the model expects a layer to return.

    It tries a tensor and then tuples of up to three, until each layer gets the previous layer's
    output and the model gives logits.
    """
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
        if graph_of(others):
            raise UncuttableError(f"{layer} takes a learned value besides the hidden state")
        # Layers could pass anything to each other through an object or an empty container.
        for leaf in pytree.tree_leaves(others, is_leaf=lambda x: type(x) in (dict, list) and not x):
            is_constant = isinstance(leaf, Tensor | Number | str | None)
            if not is_constant and leaf is not others[1] and type(leaf).__name__ != "BlockMask":
                raise UncuttableError(f"{layer} takes a {type(leaf).__name__} that it may change")


def _find_label_shift(skeleton: Skeleton) -> int | None:
    """Finds Structure.label_shift by experiment.

    It is the shift for which a batch's loss is the mean of its rows' losses, weighted by their
    numbers of labels.
    """
    ids = torch.tensor(_IDS)
    labels = ids.clone()
    labels[0, :3] = IGNORED_LABEL
    try:
        # The skeleton's own head may give every token the same loss.
        head = skeleton.model.get_output_embeddings() or nn.Identity()
        with head.register_forward_hook(lambda _, __, logits: skeleton.varied(logits)):
            whole, *of_rows = (
                skeleton.run(ids[rows], labels=labels[rows]).loss.item()
                for rows in (slice(2), slice(1), slice(1, 2))
            )
    except Exception:
        return None
    if abs(of_rows[0] - of_rows[1]) < 1e-4 * abs(whole):
        return None  # The rows' losses are too alike to tell how they are weighted.
    for shift in (1, 0):
        first, second = (labels[:, shift:] != IGNORED_LABEL).sum(1).tolist()
        expected = (first * of_rows[0] + second * of_rows[1]) / (first + second)
        if abs(expected - whole) <= 2e-6 * abs(whole):
            return shift
    return None


@torch.enable_grad()
def analyse(model: nn.Module) -> Skeleton:
    """Finds the model's Structure, or raises UncuttableError with the reason."""
    structure = Structure(_find_layers(model))
    for path in structure.containers:
        container = model.get_submodule(path)
        if "forward" in vars(container) or container._compiled_call_impl is not None:
            raise UncuttableError(f"the forward of {path or 'the model'} has been replaced")
        if names := list(dict(container.named_parameters(path, recurse=False))):
            raise UncuttableError(f"its parameter {names[0]} is in no module of its own")
    skeleton = Skeleton(model, structure)
    output = _trace(skeleton)
    _check_other_arguments(skeleton)
    before, after = graph_of(skeleton.inputs[0][1]), graph_of(output.logits)
    last = skeleton.outputs[-1][0]
    earlier = {tensor for results in skeleton.outputs for tensor in results if tensor is not last}
    earlier |= before - skeleton.weight_graph
    if after & earlier:
        raise UncuttableError("its logits depend on more than the last layer's output")
    for path, module in structure.outer_modules_of(model):
        weights = skeleton.weights.get(path, set())
        if weights & before:
            structure.before.append(path)
        if weights & after:
            structure.after.append(path)
        if next(module.parameters(), None) is None:
            structure.shared.append(path)
        elif not weights & (before | after):
            raise UncuttableError(
                f"it does not use {path} for text, so no stage is known to need it"
            )
    structure.label_shift = _find_label_shift(skeleton)
    return skeleton
