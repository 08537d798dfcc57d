"""Writes a pipeline's weights as a folder that Transformers' `from_pretrained` reads."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._groups import first_report, gathered
from ._dtensor import gathered_whole, is_distributed


@contextlib.contextmanager
def _raising_on_all(groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """Waits for all ranks at the end of the block, and raises on all if it failed on any."""
    report = None
    try:
        yield
    except Exception as error:
        report = f"rank {dist.get_rank()} could not save: {type(error).__name__}: {error}"
    report = first_report(report, *groups)
    if report is not None:
        raise OSError(report)


def _to_save(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {
        n.replace("_orig_mod.", ""): t for n, t in state.items() if not n.startswith("loss_fn.")
    }
    if not hasattr(model, "peft_config"):
        tied = model.get_expanded_tied_weights_keys(all_submodels=True)
        return {name: tensor for name, tensor in state.items() if name not in tied}
    # Keep all that PEFT's own save_pretrained may pick from: the adapters, the biases, and the
    # embeddings, which it saves if they were resized.
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    marks = [f"{name}." for name, module in model.named_modules() if module in ends]
    marks += [".bias.", *(f".{adapter}." for adapter in model.peft_config)]
    return {n: t for n, t in state.items() if any(mark in f"{n}." for mark in marks)}


def save_pretrained(
    folder: Path, model: Any, state: dict[str, Tensor], groups: Sequence[dist.ProcessGroup]
) -> None:
    """Has each rank of the first replica write one file, with the weights of its stages.

    `model` gives only the names and the configuration, and may be on the meta device. `groups` has
    the pipeline's group, and then the groups of its replicas.
    """
    group, weights = groups[0], _to_save(model, state)
    meshes = dict.fromkeys(t.device_mesh for t in weights.values() if is_distributed(t))  # type: ignore[attr-defined]
    copies = [*groups[1:], *(each for mesh in meshes for each in mesh.get_all_groups())]
    writes = all(each.rank() == 0 for each in copies)
    owners: dict[str, int] = {}
    for rank, names in enumerate(gathered(list(weights), group)):
        owners = dict.fromkeys(names, rank) | owners
    own = {n: gathered_whole(t).detach() for n, t in weights.items() if owners[n] == group.rank()}
    seen = set()
    for name, tensor in own.items():  # A file cannot hold one tensor under two names.
        own[name] = tensor.to("cpu", copy=tensor.data_ptr() in seen).contiguous()
        seen.add(tensor.data_ptr())
    if hasattr(model, "peft_config"):
        adapters = {n: t for part in gathered(own, group) for n, t in part.items()}
        with _raising_on_all([group, *copies]):
            if writes and group.rank() == 0:
                model.save_pretrained(folder, state_dict=adapters)
        return

    files = [f"model-{n + 1:05}-of-{group.size():05}.safetensors" for n in range(group.size())]
    size = sum(gathered(sum(tensor.nbytes for tensor in own.values()), group))
    _replace_together(folder / files[group.rank()], own if writes else None, [group, *copies])
    with _raising_on_all([group, *copies]):
        if writes and group.rank() == 0:
            places = {name: files[rank] for name, rank in owners.items()}
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
            # An earlier save's files are outdated, and the loader would prefer a single one.
            for old in (folder / "model.safetensors", *folder.glob("model-*-of-*.safetensors")):
                if old.name not in files:
                    old.unlink(missing_ok=True)
            model.config.architectures = [type(model).__name__]
            model.config.dtype = next(t.dtype for t in state.values() if t.is_floating_point())
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)


def _replace_together(
    file: Path, tensors: dict[str, Tensor] | None, groups: Sequence[dist.ProcessGroup]
) -> None:
    """No rank replaces its file until all have written theirs, so a failure loses no old save."""
    from safetensors.torch import save_file

    unfinished = file.with_name(f".{file.name}.{dist.get_rank()}")
    try:
        with _raising_on_all(groups):
            if tensors is not None:
                file.parent.mkdir(parents=True, exist_ok=True)
                save_file(tensors, unfinished, {"format": "pt"})
        with _raising_on_all(groups):
            if tensors is not None:
                unfinished.replace(file)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
