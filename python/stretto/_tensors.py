"""The fused all-reduce, and tensors that peers read zero-copy."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import _backend
from ._groups import backend_of
from ._stream import Stream

_world = c10d._world


def _decline_call(*arguments: object) -> None:
    return None


# The fast path. It becomes the adapter's function when the first group is registered. It returns
# None if it does not take the call, as for a group that it does not know yet.
_fused: Callable[[object, Tensor, Tensor | None, Tensor | None], Tensor | None] = _decline_call


def all_reduce(
    x: Tensor,
    *,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The sum of ``x`` over the group's ranks, plus this rank's ``residual``, in one pass.

    The bits are those of ``dist.all_reduce`` followed by the addition. ``x`` is unchanged unless
    it is ``out``. ``residual`` and ``out`` have the shape and dtype of ``x``. The call blocks.
    """
    if not is_dynamo_compiling():
        # Keep this path short: each line of Python costs a tenth of a small call.
        result = _fused(_world._default_pg if group is None else group, x, residual, out)
        if result is None:
            known = _register_with_adapter(group)
            result = _fused(known, x, residual, out)
        if result is not None:
            return result
    _check_like_x(x, residual, out)
    name = (c10d._get_default_group() if group is None else group).group_name
    total: Tensor = torch.ops.stretto.all_reduce(x, residual, name)
    return total if out is None else out.copy_(total)


def empty(*shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised tensor that collectives read zero-copy, with no staging."""
    sizes: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    tensor: Tensor = _backend.load_adapter().empty([operator.index(n) for n in sizes], dtype)
    return tensor


def _require_backend(group: object) -> Any:
    if not isinstance(group, ProcessGroup):
        raise ValueError(f"all_reduce: {group!r} is not a process group that this rank is in")
    backend = backend_of(group)
    if backend is None:
        raise ValueError(
            f"all_reduce: the group's backend is {c10d.get_backend(group)}, not stretto"
        )
    return backend


def _register_with_adapter(group: ProcessGroup | None) -> ProcessGroup:
    global _fused
    group = c10d._get_default_group() if group is None else group
    backend = _require_backend(group)
    adapter = _backend.load_adapter()
    if adapter.remember(id(group), backend):
        weakref.finalize(group, adapter.forget, id(group)).atexit = False
    _fused = adapter.fused
    return group


def _check_like_x(x: Tensor, residual: Tensor | None, out: Tensor | None) -> None:
    for name, tensor in (("x", x), ("residual", residual), ("out", out)):
        if tensor is None and name != "x":
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"all_reduce: {name} must be a tensor, not {type(tensor).__name__}")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("all_reduce: forward-mode differentiation is not supported")
        if tensor.dtype != x.dtype or tensor.shape != x.shape:
            raise ValueError(
                f"all_reduce: {name} is {tensor.dtype}{list(tensor.shape)}, "
                f"but x is {x.dtype}{list(x.shape)}"
            )


def _allocate(x: Tensor, residual: Tensor | None, group: str) -> Tensor:
    return x.new_empty(x.shape)


def _compute(x: Tensor, residual: Tensor | None, group: str) -> Tensor:
    out = _allocate(x, residual, group)
    _require_backend(_resolve_process_group(c10d.GroupName(group))).fused(x, residual, out)
    return out


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor | None, str], output: Tensor) -> None:
    ctx.group = inputs[2]
    ctx.stream = Stream.current()


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    for_x, for_residual = (*ctx.needs_input_grad, False)[:2]
    with ctx.stream or contextlib.nullcontext():
        total = torch.ops.stretto.all_reduce(gradient, None, ctx.group) if for_x else None
    return total, gradient if for_residual else None, None


torch.library.define("stretto::all_reduce", "(Tensor x, Tensor? residual, str group) -> Tensor")
torch.library.impl("stretto::all_reduce", "default", _compute)
# Without this, torch.compile could reorder the call, or drop it on a rank that ignores the result.
torch.library._register_effectful_op("stretto::all_reduce", EffectType.ORDERED)
torch.library.register_fake("stretto::all_reduce", _allocate)
torch.library.register_autograd("stretto::all_reduce", _differentiate, setup_context=_remember)
