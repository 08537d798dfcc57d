"""Decides which stage gets which of a model's modules, and builds the stages.

A *path* is a module's name in the model, such as "model.layers.3". A *piece* is one or more modules
that must stay in the same stage. A model is a sequence of pieces, and each stage gets a run of
consecutive ones.
"""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .. import _core
from . import _weights
from ._causal_lm import LanguageModelStage
from ._copies import class_of, has_own_hooks
from ._resharding import Resharding
from ._structure import UncuttableError, analyse

# The costs of a weight, relative to a trainable weight in a matrix product. An embedding's lookup
# computes nothing, but each backward writes a gradient of the whole table.
_LOOKUP_COST = 0.1
_FROZEN_COST = 2 / 3  # A frozen weight needs no gradient, which is one of three products.


def _cost(modules: Iterable[nn.Module], active_experts: float = 1) -> float:
    """Estimates the modules' work for each token, which for a matrix product is its size.

    `active_experts` is the share of a mixture's experts that a token goes through.
    """
    total = 0.0
    for module in (inner for outer in modules for inner in outer.modules()):
        for weight in module.parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                share = _LOOKUP_COST if weight.requires_grad else 0
            else:
                share = 1 if weight.requires_grad else _FROZEN_COST
            is_stack_of_experts = weight.dim() == 3 and "Experts" in type(module).__name__
            total += weight.numel() * share * (active_experts if is_stack_of_experts else 1)
    return total


class Cut(ABC):
    """A model's pieces, and their division into stages."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.pieces: list[list[str]] = []  # The paths of each piece's modules.
        self.shared: list[str] = []  # The modules without weights that all stages have.
        self.bounds: list[int] = []  # Stage s has the pieces from bounds[s] up to bounds[s + 1].

    def balance(self, schedule: _core.Schedule) -> None:
        if len(self.pieces) < schedule.stages:
            raise UncuttableError(
                f"it has only {len(self.pieces)} pieces for the schedule's {schedule.stages} stages"
            )
        costs = [self.cost_of(map(self.model.get_submodule, piece)) for piece in self.pieces]
        self.bounds = _core.balance_stages(costs, schedule)

    def cost_of(self, modules: Iterable[nn.Module]) -> float:
        return _cost(modules)

    def paths_of(self, stage: int) -> list[str]:
        pieces = self.pieces[self.bounds[stage] : self.bounds[stage + 1]]
        return list(dict.fromkeys(itertools.chain(*pieces, self.shared)))

    def ties(self) -> list[list[str]]:
        """For each tied weight, all the names that it has, in the order of the model."""
        names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        return [each for each in names.values() if len(each) > 1]

    @abstractmethod
    def give_weights(self, paths: list[str], device: torch.device) -> None:
        """Loads or initialises those of these modules that are on the meta device."""

    @abstractmethod
    def build(self, stage: int, own: Mapping[str, nn.Module]) -> nn.Module:
        """Makes the stage's module. `own` has the module for each of the stage's paths."""


class _SequentialStage(nn.Module):
    """Some children of an `nn.Sequential`.

    A pipeline unpacks a tuple into several arguments, but the next child expects the tuple itself,
    so this packs it again.
    """

    def __init__(self, children: Iterable[nn.Module], is_last: bool) -> None:
        super().__init__()
        self.children_in_order = nn.Sequential(*children)
        self._is_last = is_last

    def forward(self, *inputs: Any) -> Any:
        output = self.children_in_order(inputs[0] if len(inputs) == 1 else inputs)
        if not self._is_last and isinstance(output, tuple | list) and len(output) == 1:
            raise TypeError("a tuple of one tensor cannot pass between stages; return the tensor")
        return output


class SequentialCut(Cut):
    def __init__(self, model: nn.Module, stages: int) -> None:
        super().__init__(model)
        if class_of(model).forward is not nn.Sequential.forward or has_own_hooks(model):
            raise UncuttableError("it does more than call its children in turn")
        if names := list(dict(model.named_parameters(recurse=False))):
            raise UncuttableError(f"its parameter {names[0]} is in none of its children")
        # A child without weights stays with its neighbour, unless the stages would then be too few.
        any_has_weights = False
        for name, child in model._modules.items():
            child_has_weights = child is not None and next(child.parameters(), None) is not None
            if not self.pieces or (child_has_weights and any_has_weights):
                self.pieces.append([])
            self.pieces[-1].append(name)
            any_has_weights |= child_has_weights
        if len(self.pieces) < stages:
            self.pieces = [[name] for name in model._modules]

    def give_weights(self, paths: list[str], device: torch.device) -> None:
        _weights.initialise_children(self.model, paths, device)

    def build(self, stage: int, own: Mapping[str, nn.Module]) -> nn.Module:
        return _SequentialStage(own.values(), is_last=stage == len(self.bounds) - 2)


def _install_output_hooks(base: Any) -> None:
    """Transformers would otherwise hook the shared layers once for each copy of their container."""
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    maybe_install_capturing_hooks(base)


class LanguageModelCut(Cut):
    """A Transformers model, whose pieces are the embedding, each layer, and the head.

    The first piece has all modules with weights that run before the layers, and the last all that
    run after them.
    """

    def __init__(self, model: nn.Module, prefix: str) -> None:
        super().__init__(model)
        self._prefix = prefix
        self.pretrained: Any = model.get_submodule(prefix)
        self.config: Any = vars(self.pretrained)["config"]
        if self.config.is_encoder_decoder:
            raise UncuttableError("it has an encoder and a decoder")
        self.skeleton = analyse(model)
        if hasattr(self.config, "output_router_logits"):
            _install_output_hooks(model.get_submodule(self.skeleton.structure.containers[-1]))
        structure = self.skeleton.structure
        self.layer_count = len(model.get_submodule(structure.layers))  # type: ignore[arg-type]
        layers = [[f"{structure.layers}.{index}"] for index in range(self.layer_count)]
        self.pieces = [structure.before, *layers, structure.after]
        self.shared = structure.shared

    def cost_of(self, modules: Iterable[nn.Module]) -> float:
        modules = list(modules)
        chosen = getattr(self.config, "num_experts_per_tok", None)
        stacks = [p for module in modules for p in module.parameters() if p.dim() == 3]
        return _cost(modules, min(chosen / len(stacks[0]), 1) if chosen and stacks else 1)

    def ties(self) -> list[list[str]]:
        """Also finds the ties that only the model's configuration still knows.

        Tensor parallelism gives each module that uses a tied weight a parameter of its own.
        """
        ties = super().ties()
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        resharding = Resharding(self.model)
        for pair in self.pretrained.get_expanded_tied_weights_keys(all_submodels=True).items():
            names = [f"{self._prefix}.{name}".removeprefix(".") for name in reversed(pair)]
            names = [n if n in weights else ".base_layer.".join(n.rsplit(".", 1)) for n in names]
            if any(resharding.is_tensor_parallel(weights[n]) for n in names if n in weights):
                names += [name for tie in ties if set(tie) & set(names) for name in tie]
                ties = [tie for tie in ties if not set(tie) & set(names)]
                ties.append([name for name in weights if name in names])
        return ties

    def give_weights(self, paths: list[str], device: torch.device) -> None:
        everything = list(dict.fromkeys(itertools.chain(*self.pieces, self.shared)))
        weights = _weights.PretrainedWeights(self.model, self._prefix, self.config, everything)
        tied_paths = [
            {path for path in everything for name in tie if name.startswith(f"{path}.")}
            for tie in self.ties()
        ]

        # A module takes twice its size while it is read, so the largest go first.
        def size_of(path: str) -> int:
            return sum(p.numel() for p in self.model.get_submodule(path).parameters())

        # A shared module has no weights. Transformers cannot load a model that has no weight at
        # all, so the first layer is read with it.
        for path in self.shared:
            weights.load(path, self.pieces[1], device)
        for path in sorted(paths, key=size_of, reverse=True):
            tied_to = [other for tie in tied_paths if path in tie for other in tie]
            weights.load(path, tied_to, device)
        for container in self.skeleton.structure.containers:
            for name, buffer in self.model.get_submodule(container).named_buffers(container, False):
                if buffer.is_meta:
                    raise ValueError(f"{name} is on the meta device, and in no module of its own")

    def build(self, stage: int, own: Mapping[str, nn.Module]) -> nn.Module:
        start, stop = self.bounds[stage : stage + 2]
        return LanguageModelStage(
            self.model,
            self.skeleton.structure,
            own,
            range(max(start - 1, 0), min(stop - 1, self.layer_count)),
            is_first=start == 0,
            is_last=stop == len(self.pieces),
        )


def cut(model: nn.Module, schedule: _core.Schedule) -> Cut:
    if not isinstance(model, nn.Module):
        raise TypeError(f"from_model takes a module, not a {type(model).__name__}")
    try:
        with torch.device("cpu"):
            result = _kind_of_cut(model, schedule.stages)
        result.balance(schedule)
    except UncuttableError as error:
        raise ValueError(
            f"from_model cannot cut this {class_of(model).__name__}: {error}"
        ) from None
    return result


def _kind_of_cut(model: nn.Module, stages: int) -> Cut:
    if isinstance(model, nn.Sequential):
        return SequentialCut(model, stages)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UncuttableError("pass the model inside it, and its group as `replicas`")
    if hasattr(model, "_orig_mod"):
        raise UncuttableError("compile its layers, and not the whole model")
    transformers = sys.modules.get("transformers")
    for prefix, module in model.named_modules():
        if transformers is not None and isinstance(module, transformers.PreTrainedModel):
            return LanguageModelCut(model, prefix)
    raise UncuttableError("it is neither a Transformers model nor an nn.Sequential")
