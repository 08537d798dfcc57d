"""Copies of modules that share the original's weights, or that have none."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

# The dictionaries in which a module keeps its children, tensors and hooks.
_REGISTRIES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]
_HOOKS = [name for name in _REGISTRIES if "hooks" in name]


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def class_of(module: nn.Module) -> Any:
    """The module's own class, and not the subclass that `fully_shard` replaces it with."""
    return type(module).__bases__[-1] if is_fully_sharded(module) else type(module)


def _is_from_fsdp(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # PyTorch wraps the hooks of load_state_dict.
    return "distributed.fsdp" in (getattr(function, "__module__", None) or "")


def has_own_hooks(module: nn.Module) -> bool:
    """Whether the program has hooked into, or replaced, its forward or backward."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooks = [hook for kind in kinds for hook in vars(module)[kind].values()]
    return "forward" in vars(module) or not all(map(_is_from_fsdp, hooks))


def shallow_copy(module: Module) -> Module:
    """A module with the same children, tensors and hooks, which is not under `fully_shard`."""
    result: Module = object.__new__(class_of(module))
    for name, value in vars(module).items():
        if not name.startswith("__composable_api"):
            vars(result)[name] = copy.copy(value) if name in _REGISTRIES else value
    for name in _HOOKS:
        hooks = vars(result)[name]
        for key in [key for key, hook in hooks.items() if _is_from_fsdp(hook)]:
            del hooks[key]
    return result


def _cheap_linear(module: nn.Linear, x: Tensor) -> Tensor:
    """A stand-in for `nn.Linear.forward` whose output has the right shape.

    The weight of a weightless copy is one number that has been expanded to a matrix, and a real
    matrix product would allocate it at its full size.
    """
    pattern = torch.arange(module.weight.size(0), device=x.device).sin().to(x.dtype)
    out = x[..., :1] * module.weight[:, 0] * pattern
    return out if module.bias is None else out + module.bias


def on_meta(_module: nn.Module, _name: str, tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def weightless_copy(module: nn.Module, make: Callable[[nn.Module, str, Tensor], Tensor]) -> Any:
    """A deep copy with no hooks, whose results have the right shapes and mean nothing.

    `make(copy, name, parameter)` gives a plain attribute to take each parameter's place.
    """
    result = shallow_copy(module)
    for name in _HOOKS:
        vars(result)[name].clear()
    for name in ("forward", "_compiled_call_impl"):  # These would be bound to the original.
        vars(result).pop(name, None)
    if type(result).forward is nn.Linear.forward:
        vars(result)["forward"] = functools.partial(_cheap_linear, result)  # type: ignore[arg-type]
    make_weightless(result, make)
    for name, child in module._modules.items():
        result._modules[name] = None if child is None else weightless_copy(child, make)
    return result


def meta_copy(module: nn.Module) -> Any:
    """A deep copy whose parameters are on the meta device."""
    result = shallow_copy(module)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        result._parameters[name] = nn.Parameter(on_meta(result, name, parameter), False)
    for name, child in module._modules.items():
        result._modules[name] = None if child is None else meta_copy(child)
    return result


def make_weightless(module: nn.Module, make: Callable[[nn.Module, str, Tensor], Tensor]) -> None:
    """Replaces a module's own parameters and buffers with plain attributes that `make` gives.

    The forward still finds them, but `parameters()` and `state_dict()` do not.
    """
    for name in list(module._parameters):
        parameter = module._parameters.pop(name)
        vars(module)[name] = None if parameter is None else make(module, name, parameter)
    for name in list(module._buffers):
        buffer = module._buffers.pop(name)
        vars(module)[name] = None if buffer is None else make(module, name, buffer)
