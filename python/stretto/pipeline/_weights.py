"""Gives weights to the modules that a rank keeps of a model on the meta device."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._copies import class_of
from ._device import same_random_numbers_after
from ._dtensor import placed_like

# What PEFT, activation checkpointing and torch.compile put into a name.
_WRAPPERS = re.compile(
    r"\.(base_layer|original_module|modules_to_save\.[^.]+"
    r"|_checkpoint_wrapped_module|_orig_mod)(?=\.)"
)


def is_on_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


def _meta_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Yields the full name, the module and the attribute of each tensor on the meta device."""
    for path, owner in module.named_modules(prefix=prefix):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None and tensor.is_meta:
                yield f"{path}.{name}".removeprefix("."), owner, name


@torch.no_grad()
def _give(owner: nn.Module, name: str, values: Tensor, device: torch.device) -> None:
    """Sets the values. A parameter stays the same object, as ties and FSDP refer to it."""
    old = getattr(owner, name)
    new = placed_like(values.to(device, old.dtype, copy=True), old)
    if isinstance(old, nn.Parameter):
        torch.utils.swap_tensors(old, nn.Parameter(new, requires_grad=old.requires_grad))
    else:
        owner._buffers[name] = new


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators for one module, and restores them afterwards.

    Without a seed for each module, ranks that were seeded alike would give their different layers
    the same weights.
    """
    with same_random_numbers_after(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def _draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def initialise_children(model: nn.Module, own: Sequence[str], device: torch.device) -> None:
    """For an `nn.Sequential`: calls `reset_parameters`, as its modules' constructors would have."""
    seed = _draw_seed()
    for index, (path, child) in enumerate(model._modules.items()):
        if path in own and child is not None:
            with _seeded(seed + index, device):
                _reset(child, path, device)


def _reset(module: nn.Module, path: str, device: torch.device) -> None:
    tensors = list(_meta_tensors(module, path))
    for _, owner, name in tensors:
        if (old := getattr(owner, name)).is_meta:
            _give(owner, name, torch.zeros(old.shape, dtype=old.dtype, device="cpu"), device)
    # Children come first, since a parent may initialise their weights in its own way.
    for owner, name in reversed({owner: name for name, owner, _ in tensors}.items()):
        reset = getattr(owner, "reset_parameters", getattr(owner, "_reset_parameters", None))
        if reset is None:
            raise ValueError(
                f"{name} is on the meta device, and its module has no reset_parameters"
            )
        reset()


class PretrainedWeights:
    """Reads a Transformers model's weights, a few modules at a time.

    It uses that library's own loader, which knows how the names and layouts in the files differ
    from the model's.
    """

    def __init__(self, model: nn.Module, prefix: str, config: Any, paths: Sequence[str]) -> None:
        """The Transformers model is at `prefix` in `model`. `paths` has its pieces' modules."""
        self._model, self._prefix, self._paths = model, prefix, paths
        self._pretrained: Any = model.get_submodule(prefix)
        self._config = config
        self._seed = _draw_seed()
        self._source: str | None = self._config.name_or_path or None
        folder = Path(self._source or "")
        if self._source is None or (folder.is_dir() and not any(folder.glob("*model*"))):
            warnings.warn(
                f"config.name_or_path, {config.name_or_path!r}, leads to no weights, so the model "
                "on the meta device gets random ones",
                stacklevel=1,
            )
            self._source = None

    def _inner(self, name: str) -> str:
        return _WRAPPERS.sub("", name.removeprefix(self._prefix).removeprefix("."))

    def load(self, path: str, others: Sequence[str], device: torch.device) -> None:
        """Loads the module at `path`.

        It reads `others` too, since the files may have a tied weight under only one of its names.
        """
        module = self._model.get_submodule(path)
        if not is_on_meta(module):
            return
        with _seeded(self._seed + min(map(self._paths.index, (path, *others))), device):
            read, missing = self._read({path, *others})
            found = dict((*read.named_parameters(remove_duplicate=False), *read.named_buffers()))
            for name, owner, attribute in list(_meta_tensors(module, path)):
                inner = self._inner(name)
                if inner in missing and self._source is not None:
                    raise ValueError(
                        f"{self._source} has no weight {inner} of the model's shape. If it is tied "
                        "to another, call the model's tie_weights() first"
                    )
                if inner in found and getattr(owner, attribute).is_meta:
                    _give(owner, attribute, found[inner], device)
            self._initialise_adapters(module, path, device)

    def _initialise_adapters(self, module: nn.Module, path: str, device: torch.device) -> None:
        for name, layer in module.named_modules(prefix=path):
            if hasattr(layer, "reset_lora_parameters") and is_on_meta(layer):
                for adapter, config in self._model.peft_config.items():  # type: ignore[operator, union-attr]
                    if config.init_lora_weights not in (True, "gaussian") or config.use_dora:
                        raise ValueError(
                            f"{name}: this kind of LoRA needs the whole model's weights"
                        )
                    warnings.warn(
                        "LoRA adapters on the meta device are initialised anew; to go on with "
                        "trained ones, load a checkpoint into the pipeline afterwards",
                        stacklevel=1,
                    )
                    for matrices in (layer.lora_A, layer.lora_B):
                        _reset(matrices, name, device)
                    layer.reset_lora_parameters(adapter, config.init_lora_weights)
        if left := [name for name, _, _ in _meta_tensors(module, path)]:
            raise ValueError(
                f"{left[0]} is on the meta device, and is no part of the pretrained model"
            )

    def _read(self, kept: set[str]) -> tuple[nn.Module, set[str]]:
        """Returns a model that has only the `kept` modules, and the names that the files lack."""
        model_class = class_of(self._pretrained)
        dropped = [self._inner(path) for path in self._paths if path not in kept]

        def construct(model: Any, *arguments: Any, **keywords: Any) -> None:
            model_class.__init__(model, *arguments, **keywords)
            for path in dropped:
                model.set_submodule(path, nn.Identity())
            names = dict(model.named_parameters(remove_duplicate=False))
            ties = model.all_tied_weights_keys.items()
            model.all_tied_weights_keys = {a: b for a, b in ties if a in names and b in names}
            model._keys_to_ignore_on_load_unexpected = {".*"}

        members = {"__module__": model_class.__module__, "__init__": construct}
        partial_class: Any = type(model_class.__name__, (model_class,), members)
        options = {"config": self._config, "dtype": self._pretrained.dtype}
        if self._source is None:
            options["state_dict"] = {}
        with _quiet_transformers(), torch.device("cpu"):
            model, report = partial_class.from_pretrained(
                self._source, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        self._keep_generation_config(model)
        return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}

    def _keep_generation_config(self, loaded: Any) -> None:
        """A model that is made from its configuration lacks the source's generation_config.json."""
        own = getattr(self._pretrained, "generation_config", None)
        if own is not None and own == type(own).from_model_config(self._config):
            self._pretrained.generation_config = loaded.generation_config


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Transformers would print a progress bar, and a table of missing weights, for each layer."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
