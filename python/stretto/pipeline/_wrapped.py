"""Stages wrapped in DDP or FSDP2, which then reduce the gradients. This uses their internals."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._copies import is_fully_sharded
from ._stage import Stage, WaitForReduction


class _TriggerGradientHooks(torch.autograd.Function):
    """Its backward runs the parameters' accumulation hooks, and adds nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class DdpStage(Stage):
    is_wrapped = True

    def __init__(self, module: nn.Module, ddp: Any, device: torch.device) -> None:
        super().__init__(module, [ddp.process_group], device)
        if ddp.static_graph:
            raise ValueError(
                "a stage's DDP cannot have static_graph, which needs one backward a step"
            )
        self._ddp = ddp

    @contextmanager
    def running(self) -> Iterator[None]:
        # DDP would broadcast its buffers and rebuild its buckets in the first forward, which a
        # failed replica might never reach.
        if self._ddp._check_sync_bufs_pre_fwd():
            self._ddp._sync_buffers()
        if torch.is_grad_enabled() and self._ddp.reducer._rebuild_buckets():
            self._ddp._has_rebuilt_buckets = True
        if self._ddp.gradient_as_bucket_view:
            for parameter in self._ddp.parameters():
                if parameter.grad is not None:  # The next reduction overwrites the bucket.
                    parameter.grad = parameter.grad.clone()
        self._ddp.require_forward_param_sync = False
        self._ddp.require_backward_grad_sync = False
        try:
            yield
        finally:
            self._ddp.require_backward_grad_sync = True

    def start_averaging(self, accumulators: list[Tensor], worker: Executor) -> WaitForReduction:
        @torch.enable_grad()
        def reduce() -> None:
            self._ddp.require_backward_grad_sync = True
            self._ddp._pre_forward()
            self._ddp._post_forward(_TriggerGradientHooks.apply(*accumulators)).backward()

        for tensor in accumulators:
            if tensor.grad is None and not self._ddp.find_unused_parameters:
                tensor.grad = torch.zeros_like(tensor)
        if self.device.type != "cpu":
            # Every replica must issue the all-reduces at the same point among its transfers.
            reduce()
            return lambda: None
        # On the CPU, DDP's backward returns only when its all-reduces are done.
        return worker.submit(reduce).result


def parameter_groups(fsdp_modules: list[Any]) -> list[Any]:
    """FSDP's groups of parameters in these fully sharded modules."""
    found = []
    for module in fsdp_modules:
        state = module._get_fsdp_state()
        # Older releases of PyTorch have a single parameter group, under another name.
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:
            groups = [state._fsdp_param_group]
        for group in groups:
            if group is not None and group not in found:
                found.append(group)
    return found


class FsdpStage(Stage):
    """A stage under `fully_shard`. Its weights stay gathered for the whole step."""

    is_wrapped = True

    def __init__(self, module: nn.Module, fsdp_modules: list[Any], device: torch.device) -> None:
        self._fsdp_modules = fsdp_modules
        self._param_groups = parameter_groups(fsdp_modules)
        self._params = {p.sharded_param: p for g in self._param_groups for p in g.fsdp_params}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and parameter not in self._params:
                raise ValueError(f"fully_shard covers a part of a stage, but not its {name}")
        mesh = self._param_groups[0].mesh_info.mesh
        super().__init__(module, mesh.get_all_groups(), device)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._fsdp_modules[0]._get_fsdp_state()._lazy_init()
        self._params = {p.sharded_param: p for g in self._param_groups for p in g.fsdp_params}
        settings = [
            (g.post_forward_mesh_info, g.reshard_after_backward) for g in self._param_groups
        ]
        for module in self._fsdp_modules:
            module.unshard()
        for group in self._param_groups:
            group.post_forward_mesh_info = None
            group.reshard_after_backward = group.reduce_grads = False
        try:
            yield
        finally:
            for group, setting in zip(self._param_groups, settings, strict=True):
                group.post_forward_mesh_info, group.reshard_after_backward = setting
                group.reduce_grads = True
                group._training_state = type(group._training_state).IDLE
                group.reshard()

    def accumulator(self, parameter: nn.Parameter) -> Tensor:
        param = self._params[parameter]
        unsharded: Tensor = param._unsharded_param
        # Under mixed precision, older releases keep the sum of earlier backwards in another
        # attribute, and not in `.grad`.
        if (wide := vars(param).get("unsharded_accumulated_grad")) is not None:
            param.unsharded_accumulated_grad = None
            unsharded.grad_dtype = None
            unsharded.grad = wide if unsharded.grad is None else wide.add_(unsharded.grad)
        return unsharded

    def start_averaging(self, accumulators: list[Tensor], worker: Executor) -> WaitForReduction:
        for tensor in accumulators:  # Every replica must reduce the same set of gradients.
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor, dtype=tensor.grad_dtype or tensor.dtype)
        for group in reversed(self._param_groups):
            group.reduce_grads = True
            group.post_backward()
        root = self._fsdp_modules[0]._get_fsdp_state()
        # PyTorch 2.15 and later read this flag, which is False in an ordinary backward.
        root._state_ctx.manual_backward_finalization_active = False
        root._root_post_backward_final_callback()
        return lambda: None


def refuse_shared_parameters(stages: Mapping[int, Stage]) -> None:
    """DDP and FSDP each assume that no other stage uses their parameters."""
    uses = Counter(p for stage in stages.values() for p in stage.module.parameters())
    for number, stage in stages.items():
        if stage.is_wrapped and any(uses[p] > 1 for p in stage.module.parameters()):
            raise ValueError(f"wrapped stage {number} shares a parameter; list it in `tied`")


def make_stage(
    module: nn.Module, replicas: dist.ProcessGroup | None, device: torch.device
) -> Stage:
    outer = getattr(module, "_orig_mod", module)
    if isinstance(outer, DistributedDataParallel):
        return DdpStage(module, outer, device)
    if any(isinstance(inner, DistributedDataParallel) for inner in module.modules()):
        raise ValueError("DDP must wrap a whole stage, not a part of one")
    if fsdp_modules := [inner for inner in module.modules() if is_fully_sharded(inner)]:
        if fsdp_modules[0] is not outer:
            raise ValueError("fully_shard must be applied to a whole stage too, not only its parts")
        return FsdpStage(module, fsdp_modules, device)
    return Stage(module, [replicas] if replicas else [], device)
