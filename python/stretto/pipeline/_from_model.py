"""The pipeline that `Pipeline.from_model` makes of a whole model."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from .._groups import device_for_numbers, group_or_world
from . import _cut, _export, _setup, _weights
from ._cache import SplitCache
from ._copies import meta_copy
from ._device import same_random_numbers_after
from ._model_loss import ModelLoss
from ._model_names import named_children, tied_in_stages
from ._pipeline import Pipeline, ScheduleLike, checked_schedule
from ._resharding import Resharding
from ._same_batch import check_same_on_all_ranks
from ._step import Batch

_REFUSED_KEYWORDS = {
    "inputs_embeds": "its first stage takes token ids",
    "shift_labels": "pass the labels unshifted",
    "num_items_in_batch": "it counts the labels of the whole batch itself",
    "ignore_index": "mark a label that does not count with -100",
    "output_hidden_states": "they are spread over the ranks",
    "output_attentions": "they are spread over the ranks",
}


class ModelPipeline(Pipeline):
    """Its children are this rank's modules of the model, under the names that they have there."""

    def __init__(
        self,
        model: nn.Module,
        schedule: ScheduleLike,
        microbatches: int | None,
        loss_fn: Callable[[Any, Any], Any] | None,
        group: dist.ProcessGroup | None,
        replicas: dist.ProcessGroup | None,
    ) -> None:
        group = group_or_world(group)
        replicas = None if replicas is None else group_or_world(replicas)
        with _setup.checked_on_all_ranks(group, replicas) as config:
            schedule = checked_schedule(schedule, group.size(), microbatches, None)
            cut = _cut.cut(model, schedule._native)
            resharding = Resharding(model)
            layout = [(name, p.shape) for name, p in model.named_parameters()], cut.bounds
            config.model = hashlib.sha256(repr(layout).encode()).hexdigest()
            own_loss = _own_loss(cut) if loss_fn is None else None
            numbers = schedule._native.stages_of(group.rank())
            paths = [path for number in numbers for path in cut.paths_of(number)]
            if _weights.is_on_meta(model):
                cut.give_weights(list(dict.fromkeys(paths)), _device_for_weights(group))

        stages = {}
        # This rank's modules, by stage and path. Under FSDP they are copies, so the names and the
        # tied weights are looked up here and not in the model.
        modules: dict[int, dict[str, nn.Module]] = {}
        for number in numbers:
            own = {path: model.get_submodule(path) for path in cut.paths_of(number)}
            if resharding.is_needed:
                copies: dict[nn.Parameter, nn.Parameter] = {}
                own = {path: resharding.unsharded(module, copies) for path, module in own.items()}
            modules[number], stages[number] = own, cut.build(number, own)
            if resharding.is_needed:
                resharding.shard(stages[number])

        ties = cut.ties()
        meta_model = meta_copy(model) if isinstance(cut, _cut.LanguageModelCut) else None
        # The model itself is not kept, so that its other modules can be freed. Pipeline's
        # constructor calls _register, which takes these.
        self._children_to_register = named_children(
            model, modules, [] if resharding.is_needed else ties
        )
        tied = tied_in_stages(cut, ties, modules, stages, group)
        super().__init__(
            stages,
            schedule=schedule,
            loss_fn=loss_fn or own_loss,
            tied=tied,
            group=group,
            replicas=replicas,
        )
        self.training = model.training
        self._own_loss = own_loss
        # For a Transformers model, a copy on the meta device, which gives the configuration and is
        # used for saving. It is None for an nn.Sequential.
        self._meta_model: Any
        vars(self)["_meta_model"] = meta_model  # It must not become a submodule.
        for stage in self._stages.values():
            stage.makes_own_leaves = self._meta_model is not None
        if own_loss is not None:
            own_loss.last_stage = stages.get(schedule._native.stages - 1)  # type: ignore[assignment]

    def _register(self, stages: Mapping[int, nn.Module]) -> None:
        for name, child in vars(self).pop("_children_to_register").items():
            if hasattr(self, name):
                raise ValueError(f"the model's child {name!r} has the name of a part of Pipeline")
            self.add_module(name, child)

    def train(self, mode: bool = True) -> Self:
        for stage in self._stages.values():
            stage.module.train(mode)
        return super().train(mode)

    def _needs(self, keyword: str, can_be_sent: bool) -> bool:
        return self._meta_model is not None

    def _agreed_batch(self, method: str, x: Any, target: Any, keywords: dict[str, Any]) -> Batch:
        if self._meta_model is None:
            batch = super()._agreed_batch(method, x, target, keywords)
            # The ranks' inputs may well differ, since each may augment them at random.
            check_same_on_all_ranks(batch, {"labels": [target]}, self._evaluation_comm)
            return batch
        x = keywords.pop("input_ids", None) if x is None else x
        target = keywords.pop("labels", None) if target is None else target
        batch = super()._agreed_batch(method, x, target, keywords)
        others = [batch.keywords[name] for name in sorted(batch.keywords)]
        arguments = {"input_ids": [x], "labels": [target], "masks or other keywords": others}
        check_same_on_all_ranks(batch, arguments, self._evaluation_comm)
        try:
            _check_tokens(x, target if self._own_loss is not None else None)
            batch.keywords = self._model_keywords(batch, self._meta_model.config)
        except ValueError as error:
            batch.error = batch.error or error
        batch.is_split = not any(isinstance(v, SplitCache) for v in batch.keywords.values())
        return batch

    def _model_keywords(self, batch: Batch, config: Any) -> dict[str, Any]:
        keywords = {name: value for name, value in batch.keywords.items() if value is not None}
        for name, value in keywords.items():
            if name in _REFUSED_KEYWORDS and value is not False:
                raise ValueError(f"a pipeline does not take {name}: {_REFUSED_KEYWORDS[name]}")
            if name == "logits_to_keep" and torch.is_tensor(value):
                raise ValueError("a pipeline takes logits_to_keep only as a number")
            if name in ("input_ids", "labels"):
                raise ValueError(f"{name} is given twice")
        caches = [name for name, value in keywords.items() if hasattr(value, "get_seq_length")]
        if caches and torch.is_grad_enabled():
            raise ValueError("step takes no cache; only evaluate does")
        if keywords.get("use_cache", bool(caches)) != bool(caches):
            raise ValueError("use_cache goes with a DynamicCache, which each rank passes")
        for name in caches:
            keywords[name] = SplitCache(keywords[name], config.get_text_config().num_hidden_layers)
        if self._own_loss is not None and batch.target is not None:
            keywords["labels"] = batch.target
        # These would otherwise be taken from the configuration.
        for name in ("output_hidden_states", "output_attentions"):
            if getattr(config, name, False):
                keywords[name] = False
        if getattr(config, "output_router_logits", False):
            keywords.setdefault("output_router_logits", True)
        return keywords | {"use_cache": bool(caches), "return_dict": True}

    def _run(self, batch: Batch) -> Any:
        if self._own_loss is not None:
            self._own_loss.reset()
            if hasattr(self._meta_model.config, "output_router_logits"):
                batch = self._prepare_auxiliary_loss(batch, self._own_loss)
        result = super()._run(batch)
        for value in batch.keywords.values():
            if isinstance(value, SplitCache):
                value.finish()
        return result

    def _prepare_auxiliary_loss(self, batch: Batch, loss: ModelLoss) -> Batch:
        """Runs the extra forward pass that a mixture of experts needs; see ModelLoss."""
        # All ranks, and all replicas, must make the extra pass or none of them.
        wants = batch.has_target and bool(batch.keywords.get("output_router_logits"))
        counts = self._evaluation_comm.max_over_ranks([wants, not wants])
        some_do, some_do_not = self._any_stage().sum_over_replicas([*counts])
        if not some_do:
            return batch
        if some_do_not:
            mistake = ValueError("the ranks differ in output_router_logits, or in having labels")
            return dataclasses.replace(batch, error=batch.error or mistake)
        if not batch.is_split:
            mistake = ValueError("with a cache, pass no labels")
            batch = dataclasses.replace(batch, error=batch.error or mistake)
        loss.reset(collects=True)
        # The second pass must draw the same dropout, or it would route differently.
        with torch.no_grad(), same_random_numbers_after(self._device):
            super()._run(batch)
        if loss.last_stage is not None:
            try:
                loss.end_collecting(self._all_groups()[1:])
            except Exception as error:
                return dataclasses.replace(batch, error=error)
        return batch

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder for `from_pretrained`, which all ranks must see.

        No rank gathers the model. Of a PEFT model it writes the adapters.
        """
        if self._meta_model is None:
            raise TypeError("save_pretrained is for a Transformers model")
        self._enter("save_pretrained")
        groups = self._all_groups()
        _export.save_pretrained(Path(folder), self._meta_model, self.state_dict(), groups)


def _check_tokens(ids: Any, labels: Any) -> None:
    if isinstance(ids, Mapping):
        raise ValueError("pass a collator's dict as keywords, as in step(**batch)")
    for name, tokens in {"input_ids": ids, "labels": labels}.items():
        if torch.is_tensor(tokens) and tokens.dim() < 2:
            raise ValueError(f"{name} needs a row for each sample, but is {[*tokens.shape]}")
    if torch.is_tensor(ids) and torch.is_tensor(labels) and len(ids) != len(labels):
        raise ValueError(f"there are {len(ids)} rows of input_ids, but {len(labels)} of labels")


def _own_loss(cut: _cut.Cut) -> ModelLoss | None:
    if not isinstance(cut, _cut.LanguageModelCut):
        return None
    if cut.skeleton.structure.label_shift is None:
        raise ValueError(
            "from_model cannot split this model's loss into microbatches, because in a trial it "
            "was not a mean over the labels; pass a loss_fn"
        )
    return ModelLoss(cut.skeleton)


def _device_for_weights(group: dist.ProcessGroup) -> torch.device:
    default = torch.get_default_device()
    return device_for_numbers(group) if default.type in ("cpu", "meta") else default
