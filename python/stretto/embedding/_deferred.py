"""A tensor whose numbers arrive when an operation first needs them."""

from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ._wrapper import Wrapper

_ANY_SIZE = 1 << 48  # Of a storage on the meta device, which only has to hold every view.


class Source(Protocol):
    result: Tensor | None  # It is contiguous, and starts where its storage does.

    def wait(self) -> Tensor: ...


class Deferred(Wrapper):
    """A view of a source's result. As with PyTorch's AsyncCollectiveTensor, it acts beneath
    autograd, so gradients flow as for any tensor. Its views stay deferred, and every other
    operation waits and returns plain tensors."""

    _source: Source

    def __new__(cls, source: Source, shape: Any, **layout: Any) -> Self:
        self = cls._make(shape, **layout)
        self._source = source
        return self

    def _numbers(self) -> Tensor:
        return self._source.wait().as_strided(self.shape, self.stride(), self.storage_offset())

    def _deferred_view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Finds the view's layout on the meta device."""
        whole = torch.empty(_ANY_SIZE, dtype=self.dtype, device="meta")
        own = whole.as_strided(self.shape, self.stride(), self.storage_offset())

        def deferred(view: Tensor) -> Tensor:
            layout = {"strides": view.stride(), "storage_offset": view.storage_offset()}
            return Deferred(
                self._source, view.shape, dtype=self.dtype, device=self.device, **layout
            )

        return tree_map_only(Tensor, deferred, func(own, *args, **kwargs))

    @classmethod
    def _handle(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _VIEWS and args[0]._source.result is None:
            return args[0]._deferred_view(func, args[1:], kwargs)
        result = func(*map(_unwrapped, args), **{k: _unwrapped(v) for k, v in kwargs.items()})
        if torch.Tag.inplace_view in func.tags:  # Such as squeeze_, which must change the wrapper.
            return return_and_correct_aliasing(func, args, kwargs, result)
        return result

    def plain(self) -> Tensor:
        """The same numbers in an ordinary tensor, through which gradients flow."""
        self._source.wait()
        return self.view(self.shape)

    # These do not go through the dispatcher.
    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain().detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())


_aten = torch.ops.aten
_VIEWS = {
    *(_aten.view.default, _aten.detach.default, _aten.alias.default, _aten.expand.default),
    *(_aten.squeeze.default, _aten.squeeze.dim, _aten.unsqueeze.default, _aten.select.int),
    *(_aten.slice.Tensor, _aten.permute.default, _aten.transpose.int, _aten.unbind.int),
}


def _unwrapped(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_unwrapped(each) for each in argument]
    return argument._numbers() if isinstance(argument, Deferred) else argument


def without_deferred(value: Any) -> Any:
    if not any(isinstance(leaf, Deferred) for leaf in tree_leaves(value)):
        return value
    return tree_map_only(Deferred, Deferred.plain, value)
