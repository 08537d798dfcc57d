"""A language model's own loss for a whole batch, from what its microbatches give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._groups import gathered_by_rank
from ._causal_lm import LanguageModelStage
from ._structure import IGNORED_LABEL, Skeleton


@dataclass
class _Routing:
    """What one microbatch adds to the auxiliary loss of a mixture of experts."""

    logits: list[Tensor]  # Each layer's, with a row for each token.
    mask: Tensor
    labels: int


class ModelLoss:
    """The `loss_fn` of a model that computes its own loss.

    The auxiliary loss of a mixture of experts is a product of means over all layers and over the
    whole batch, so no microbatch can compute its gradient alone. A first pass with no backward
    therefore collects the router logits. The model's skeleton computes the auxiliary loss of all of
    them, and its gradient, which the second pass adds to each microbatch's backward.
    """

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self.last_stage: LanguageModelStage | None = None
        self.reset()

    def reset(self, *, collects: bool = False) -> None:
        self._collected: list[_Routing] | None = [] if collects else None
        self._auxiliary = 0.0
        # For each microbatch in turn: the gradients of its router logits, times the batch's labels.
        self._gradients: list[list[Tensor]] = []

    def __call__(self, output: Any, labels: Tensor | None) -> tuple[Tensor, int]:
        if labels is None:
            raise ValueError("the model's own loss needs labels on the last stage's rank")
        shift = self._skeleton.structure.label_shift
        count = int((labels[..., shift:] != IGNORED_LABEL).sum())
        # With no labels the model's mean is NaN, so an empty sum gives a zero that has a graph.
        total = output.loss * count if count > 0 else output.logits[..., :0].sum().float()
        if self._collected is not None:
            self._collected.append(self._routing_of(output, count))
        elif self._gradients:
            for logits, gradient in zip(output.router_logits, self._gradients.pop(0), strict=True):
                term = (logits.float() * gradient.to(logits.device).view_as(logits)).sum()
                # This adds nothing to the value, and `gradient` to the gradient of the logits.
                total = total + (term - term.detach())
        return total + self._auxiliary * count, count

    def _routing_of(self, output: Any, count: int) -> _Routing:
        if not output.router_logits or self.last_stage is None:
            return _Routing([], torch.empty(0), count)
        logits = [t.flatten(end_dim=-2).to("cpu", copy=True) for t in output.router_logits]
        mask = self.last_stage.attention_mask
        if mask is None:
            return _Routing(logits, torch.ones(len(logits[0]), device="cpu"), count)
        if mask.numel() != len(logits[0]):
            raise ValueError("the auxiliary loss needs an attention_mask of the shape of the ids")
        return _Routing(logits, mask.flatten().to("cpu", torch.float32), count)

    def end_collecting(self, replicas: Sequence[dist.ProcessGroup]) -> None:
        """Computes the auxiliary loss and its gradients from the collected router logits.

        It is collective over the replicas of the last stage.
        """
        own, self._collected = self._collected or [], None
        by_rank = gathered_by_rank(own, replicas) | {dist.get_rank(): own}
        batch = [routing for rank in sorted(by_rank) for routing in by_rank[rank]]
        if not own or not own[0].logits:
            return
        with torch.inference_mode(False), torch.enable_grad():
            for routing in batch:
                routing.logits = [t.clone().requires_grad_() for t in routing.logits]
            layers = [torch.cat(parts) for parts in zip(*(r.logits for r in batch), strict=True)]
            loss = self._auxiliary_loss(layers, torch.cat([routing.mask for routing in batch]))
            wanted = [logits for routing in own for logits in routing.logits]
            labels = sum(routing.labels for routing in batch)
            # Some models report their router logits, but make no loss of them.
            gradients = iter(torch.autograd.grad(loss * labels, wanted, materialize_grads=True))
        self._auxiliary = loss.item()
        self._gradients = [[next(gradients) for _ in routing.logits] for routing in own]

    def _auxiliary_loss(self, router_logits: list[Tensor], mask: Tensor) -> Tensor:
        """What the model adds to a dummy input's loss, when its layers report these logits."""

        def without_mask(_module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            return arguments, keywords | {"attention_mask": None}

        def report(_module: Any, _arguments: Any, output: Any) -> None:
            output.router_logits = tuple(router_logits)

        skeleton, ids = self._skeleton, torch.tensor([[1, 2]], device="cpu")
        plain = skeleton.run(ids, labels=ids).loss.detach()
        base = skeleton.model.get_submodule(skeleton.structure.containers[-1])
        with (
            base.register_forward_pre_hook(without_mask, with_kwargs=True),
            base.register_forward_hook(report),
        ):
            keywords = {"attention_mask": mask[None], "output_router_logits": True}
            added: Tensor = skeleton.run(ids, labels=ids, **keywords).loss - plain
        return added
