"""A Transformers key-value cache, of which each rank fills the layers that it has."""

import copy
from typing import Any

import torch
from torch import Tensor

_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class SplitCache:
    """Stands for the program's cache during one call.

    The model computes positions and mask sizes from the length of one layer of the cache, which may
    belong to another stage. So the layers of other ranks must have the right length too, and they
    hold one dummy number for each token. Each stage gets a view of the cache in which all layers
    but its own are as they were before the call.
    """

    def __init__(self, cache: Any, layer_count: int) -> None:
        if (
            type(cache).__name__ != "DynamicCache"
            or cache.offloading
            or any(type(layer).__name__ not in _GROWING_LAYERS for layer in cache.layers)
        ):
            raise ValueError(
                "a pipeline takes only a DynamicCache of attention layers, with no offloading"
            )
        while cache.layer_class_to_replicate is not None and len(cache.layers) < layer_count:
            cache.layers.append(cache.layer_class_to_replicate())
        self._cache = cache
        # An update gives a layer new tensors, so a shallow copy keeps the old ones.
        self._before = [copy.copy(layer) for layer in cache.layers]
        self._filled: set[int] = set()
        self._ids: Tensor | None = None

    def view_for(self, layers: range, ids: Tensor) -> Any:
        view = copy.copy(self._cache)
        view.layers = [
            self._cache.layers[index] if index in layers else before
            for index, before in enumerate(self._before)
        ]
        self._filled.update(layers)
        self._ids = ids
        return view

    def finish(self) -> None:
        """Makes the other ranks' layers as long as this rank's."""
        if self._ids is None:
            return
        blank = torch.zeros_like(self._ids, dtype=torch.float32)[:, None, :, None]
        for index, layer in enumerate(self._cache.layers):
            if index not in self._filled:
                layer.update(blank, blank)
