"""Carries a model's `fully_shard` over to its stages.

A layer on which `fully_shard` was called stays as it is. But FSDP's parameter group for the whole
model holds the embedding and the head, which go to different stages. So each stage takes unsharded
copies of those that it needs, and is then sharded as FSDP's root in the model's place.
"""

from typing import Any

from torch import nn

from ._copies import is_fully_sharded, shallow_copy
from ._dtensor import distributed, gathered_whole, is_distributed
from ._wrapped import parameter_groups


class Resharding:
    def __init__(self, model: nn.Module) -> None:
        fsdp_modules = [module for module in model.modules() if is_fully_sharded(module)]
        self._groups = parameter_groups(fsdp_modules)
        if any(module._get_fsdp_state()._is_root is not None for module in fsdp_modules):  # type: ignore[operator]
            raise ValueError("from_model must come before the first forward of a sharded model")
        self._sharded = {p.sharded_param: g for g in self._groups for p in g.fsdp_params}

    @property
    def is_needed(self) -> bool:
        return bool(self._groups)

    def is_tensor_parallel(self, parameter: Any) -> bool:
        if parameter not in self._sharded:
            return is_distributed(parameter)
        return bool(parameter.device_mesh.ndim > self._sharded[parameter].mesh_info.mesh.ndim)

    def unsharded(self, module: nn.Module, copies: dict[nn.Parameter, nn.Parameter]) -> nn.Module:
        """A copy with gathered parameters, which shares any `fully_shard` submodules as they are.

        It is collective. `copies` maps the parameters to their copies, so that a weight that the
        stage uses twice is copied once.
        """
        if is_fully_sharded(module) or next(module.parameters(), None) is None:
            return module
        result = shallow_copy(module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                if parameter not in copies:
                    values = self._gathered(parameter)
                    copies[parameter] = nn.Parameter(values, parameter.requires_grad)
                result._parameters[name] = copies[parameter]
        for name, child in module._modules.items():
            result._modules[name] = None if child is None else self.unsharded(child, copies)
        return result

    def _gathered(self, parameter: Any) -> Any:
        """Undoes FSDP's sharding, on the mesh's first dimensions, and keeps tensor parallelism."""
        if parameter not in self._sharded:
            return parameter.detach().clone()
        whole = gathered_whole(parameter.detach())
        mesh, count = parameter.device_mesh, self._sharded[parameter].mesh_info.mesh.ndim
        if not self.is_tensor_parallel(parameter):
            return whole
        return distributed(whole, mesh[mesh.mesh_dim_names[count:]], parameter.placements[count:])

    def shard(self, stage: nn.Module) -> None:
        from torch.distributed.fsdp import fully_shard

        outermost = self._groups[0]
        fully_shard(
            stage,
            mesh=outermost.mesh_info.mesh,
            mp_policy=outermost.fsdp_params[0].mp_policy,
            offload_policy=outermost.offload_policy,
        )
