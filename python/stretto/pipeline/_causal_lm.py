"""A stage of a Transformers causal language model.

Each stage runs the model's own forward, and so makes the model's own masks and positions. It skips
the layers of earlier stages, gives its first layer the hidden state that it has received, and ends
the forward after its last layer. The other stages' modules around the layers run without weights.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._cache import SplitCache
from ._copies import on_meta, weightless_copy
from ._structure import StandIn, Structure


class _EndOfStage(Exception):
    pass


class LanguageModelStage(nn.Module):
    """One stage, which runs the model's forward with only its own layers.

    The last stage returns the model's output. The others return the hidden state, the token ids, an
    empty tensor that carries the embedding's dtype, and the router logits so far.
    """

    def __init__(
        self,
        model: nn.Module,
        structure: Structure,
        own: Mapping[str, nn.Module],
        layers: range,
        *,
        is_first: bool,
        is_last: bool,
    ) -> None:
        """`own` has this stage's modules, by their paths in the model."""
        super().__init__()
        self._layers, self._is_first, self._is_last = layers, is_first, is_last
        self._structure = structure
        self._absent_weights: list[tuple[nn.Module, str]] = []
        self._absent_kind: tuple[torch.dtype, torch.device] | None = None
        self.model: Any = structure.copy_of_containers(model)
        for path, outer in structure.outer_modules_of(model):
            module = own[path] if path in own else weightless_copy(outer, self._note_absent)
            self.model.set_submodule(path, module)
        all_layers: Any = self.model.get_submodule(structure.layers)
        # The layer whose input is replaced by the received hidden state. A stage that has only the
        # head uses the last layer for that, and skips it.
        self._entry = min(layers.start, len(all_layers) - 1)
        for index, layer in enumerate(all_layers):
            path = f"{structure.layers}.{index}"
            module = own[path] if path in own else weightless_copy(layer, on_meta)
            all_layers[index] = StandIn(module, functools.partial(self._run_layer, index, module))
        self.model.get_submodule(structure.containers[-1]).register_forward_hook(self._after_layers)

        # The state of the forward that is running.
        self._received: Tensor | None = None
        self._result: Tensor | None = None
        self._router_logits: list[Tensor] | None = None
        self.attention_mask: Tensor | None = None

    def _note_absent(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        self._absent_weights.append((module, name))
        return on_meta(module, name, tensor)

    def _fill_absent_weights(self, like: Tensor) -> None:
        """Gives the other stages' outer modules zeros for weights, with the dtype of `like`.

        The model derives the dtype of its masks and rotary positions from the embedding's output,
        even in a stage that then discards that output.
        """
        if self._absent_kind == (like.dtype, like.device):
            return
        self._absent_kind = (like.dtype, like.device)
        for module, name in self._absent_weights:
            old = vars(module)[name]
            dtype = like.dtype if old.is_floating_point() else old.dtype
            with torch.inference_mode(False):
                zero = torch.zeros((), dtype=dtype, device=like.device)
                vars(module)[name] = zero.expand(old.shape)

    def _run_layer(self, index: int, layer: nn.Module, hidden: Tensor, others: Any) -> Any:
        if index == self._entry and self._received is not None:
            hidden, self._received = self._received, None
        length = self._structure.result_length
        if index in self._layers:
            arguments, keywords = others
            result = layer(hidden, *arguments, **keywords)
        else:
            result = (hidden, *[None] * (length - 1)) if length > 0 else hidden
        if not self._is_last and index == max(self._layers.stop - 1, 0):
            self._result = result[0] if isinstance(result, tuple | list) else result
            if self._router_logits is None:
                raise _EndOfStage
        return result

    def _after_layers(self, _module: nn.Module, _arguments: Any, output: Any) -> None:
        """Takes the router logits away, since the model would make a loss of only this stage's."""
        if self._router_logits is None:
            return
        self._router_logits += [t for t in output.router_logits or () if t is not None]
        output.router_logits = None
        if not self._is_last:
            raise _EndOfStage

    def forward(self, *inputs: Tensor, **keywords: Any) -> Any:
        if self._is_first:
            (ids,), hidden, router_logits = inputs, None, []
            embedding = self.model.get_submodule(self._structure.before[0])
            like = torch.empty(0, dtype=next(embedding.parameters()).dtype, device=ids.device)
        else:
            hidden, ids, like, *router_logits = inputs
        self._fill_absent_weights(like)
        for name, value in keywords.items():
            if isinstance(value, SplitCache):
                keywords[name] = value.view_for(self._layers, ids)
        self._received = hidden
        self._router_logits = router_logits if keywords.get("output_router_logits") else None
        self.attention_mask = keywords.get("attention_mask")
        if not self._is_last:
            keywords.pop("labels", None)
        try:
            output = self.model(input_ids=ids, **keywords)
        except _EndOfStage:
            output = None
        finally:
            result, self._result, self._router_logits = self._result, None, None
        if self._received is not None or (result is None and not self._is_last):
            raise RuntimeError("the model has skipped a layer, which a pipeline cannot do")
        if not self._is_last:
            return result, ids, like, *router_logits
        if torch.is_tensor(getattr(output, "aux_loss", None)):
            raise RuntimeError(
                "the model has made an auxiliary loss of only the last stage's layers"
            )
        kept = {"loss": output.loss, "logits": output.logits, "router_logits": (*router_logits,)}
        return type(output)(**{k: v for k, v in kept.items() if torch.is_tensor(v) or v})
