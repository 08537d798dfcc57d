"""Treats plain tensors and DTensors alike."""

from typing import Any

import torch
from torch import Tensor


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or the plain tensor itself."""
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def gathered_whole(tensor: Any) -> Tensor:
    """The whole tensor. For a DTensor, this is collective over its mesh."""
    whole: Tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return whole


def distributed(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    """Cuts up a tensor that every rank of the mesh has, with no communication."""
    from torch.distributed.tensor import DTensor, Replicate

    replicated = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return replicated.redistribute(mesh, placements)


def placed_like(tensor: Any, other: Any) -> Tensor:
    """The same values with the placements of `other`. A plain `tensor` is the whole tensor."""
    if not is_distributed(other):
        return gathered_whole(tensor)
    if not is_distributed(tensor):
        return distributed(tensor, other.device_mesh, other.placements)
    placed: Tensor = tensor.redistribute(other.device_mesh, other.placements)
    return placed


def placement_of(tensor: Any) -> str:
    """A text that is equal on two ranks only if they hold the same shard of equal shapes."""
    if not is_distributed(tensor):
        return "whole"
    mesh = tensor.device_mesh
    return f"{tensor.placements} on {mesh.shape} at {mesh.get_coordinate()}"


def norms_of(tensors: list[Any], norm_type: float) -> list[Tensor]:
    """The norm of the plain tensors, and that of each mesh's. It is collective over the meshes."""
    by_mesh: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        by_mesh.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return [gathered_whole(torch.nn.utils.get_total_norm(t, norm_type)) for t in by_mesh.values()]
