"""What a pipeline must either get right or refuse, and the words in which it does."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.testing import assert_close

from stretto.pipeline import Pipeline


@on_ranks(4)
def test_tied_weights_with_any_placements():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pipeline", "tensor"))
    stage, x = mesh.get_local_rank("pipeline"), torch.arange(7)
    torch.manual_seed(0)
    weight = torch.randn(14, 8, requires_grad=True)
    (loss := functional.cross_entropy(weight[x] @ weight.T, x)).backward()
    by_columns = ColwiseParallel(output_layouts=Replicate())
    styles = [None, by_columns, RowwiseParallel(input_layouts=Replicate())]
    for pair in itertools.product(styles, repeat=2):
        module = [nn.Embedding(14, 8), nn.Linear(8, 14, bias=False)][stage]
        if stage == 0:
            module.weight.data.copy_(weight)
        if pair[stage] is not None:
            parallelize_module(module, mesh["tensor"], pair[stage])
        pipe = Pipeline(
            {stage: module},
            microbatches=2,
            loss_fn=functional.cross_entropy,
            tied=[{0: "weight", 1: "weight"}],
            group=mesh.get_group("pipeline"),
        )
        assert_close(pipe.step(x, x), loss.detach())
        gradient = module.weight.grad
        assert_close(gradient if pair[stage] is None else gradient.full_tensor(), weight.grad)
        assert_close(pipe.clip_grad_norm_(1.0), weight.grad.norm())


class Masked(nn.Linear):
    def forward(self, x, mask=None, state=None):
        if isinstance(state, dict):
            state["last"] = x
        elif state is not None and state.counts:
            state.calls += 1
        return super().forward(x) * (1 if mask is None else mask)


def masked_pipeline(microbatches=2, **options):
    torch.manual_seed(0)
    stages = [Masked(3, 3), Masked(3, 3)]
    rank = dist.get_rank(options.get("group"))
    return stages, Pipeline(
        {rank: stages[rank]}, microbatches=microbatches, loss_fn=functional.mse_loss, **options
    )


@on_ranks(2)
def test_a_keyword_of_one_rank_reaches_all_stages_that_take_it():
    (first, second), pipe = masked_pipeline()
    x, mask = torch.ones(4, 3), torch.rand(4, 3)
    expected = functional.mse_loss(second(first(x, mask), mask), x).detach()
    for giver, absent in itertools.product((0, 1), ({}, {"mask": None})):
        keywords = {"mask": mask} if dist.get_rank() == giver else absent
        assert_close(pipe.step(x, x, **keywords), expected)


@on_ranks(2)
def test_state_in_a_keyword_is_kept_with_one_microbatch_and_refused_with_more():
    x, (_, one), (_, two) = torch.ones(4, 3), masked_pipeline(1), masked_pipeline(2)
    one.evaluate(x, state=(state := {}))
    assert len(state["last"]) == 4
    two.step(x, x, state=SimpleNamespace(counts=False))
    for state in ({}, SimpleNamespace(counts=True, calls=0)):
        with pytest.raises((ValueError, dist.DistBackendError), match="changed the keyword state"):
            two.evaluate(x, state=state)


@pytest.mark.parametrize("backend", ["stretto", "gloo"])
@on_ranks(4)
def test_ranks_in_different_methods_are_named_and_can_go_on(backend):
    rank, x = dist.get_rank(), torch.ones(4, 3)
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]], backend=backend)
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], backend=backend)
    _, pipe = masked_pipeline(group=group, replicas=replicas)
    for strays, call, message in [
        ({3}, lambda: pipe.evaluate(x, x), "rank 0 and 2 more are in step, but rank 3 is in eval"),
        ({0}, lambda: pipe.clip_grad_norm_(1), "rank 0 is in clip_grad_norm_, but rank 1 and 2"),
        ({2, 3}, pipe.measured_costs, "in step, but rank 2 and 1 more are in measured_costs"),
    ]:
        with pytest.raises(dist.DistBackendError, match=message):
            call() if rank in strays else pipe.step(x, x)
    assert pipe.step(x, x) > 0


@on_ranks(2)
def test_a_rank_that_has_left_the_loop_is_told_from_the_pipeline():
    _, pipe = masked_pipeline()
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="rank 0 is in step, which not all ranks"):
            pipe.step(torch.ones(4, 3))
    else:
        with pytest.raises(dist.DistBackendError, match="barrier"):
            dist.barrier()
