"""The base of the tensors that have a shape and a dtype, but no storage of their own."""

from typing import Any, Self

import torch
from torch import Tensor


class Wrapper(Tensor):
    """PyTorch passes each operation on one to `_handle`, after autograd has recorded it.

    A subclass refuses an operation with RuntimeError. Python would take a TypeError from an
    operator to mean that the operand's type has no such operator, and lose the message.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def _make(cls, shape: Any, **layout: Any) -> Self:
        layout.setdefault("dtype", torch.float32)
        layout.setdefault("device", "cpu")
        return Tensor._make_wrapper_subclass(cls, shape, **layout)

    def __init__(self, *_: object, **__: object) -> None:
        """The arguments are for the subclass's `__new__`."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._handle(func, args, kwargs or {})

    @classmethod
    def _handle(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
