"""Two stages times two replicas, against the unsplit model on both replicas' samples."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pipeline_model import (
    assert_same_gradients,
    batch,
    layers,
    piped,
    random_schedule,
    two_by_two,
    unsplit,
)
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from stretto import pipeline

WRAPPERS = ["plain", "ddp", "ddp with views", "fsdp"]


def padded_loss(output, target):
    counted = target > 0.5
    return ((output - target).square() * counted).sum(), counted.sum()


def own_part(tensors, cut):
    return [t[:cut] if dist.get_rank() < 2 else t[cut:] for t in tensors]


@contextlib.contextmanager
def wrapped_pipeline(wrapper, reference, schedule, groups, **options):
    """Also yields a list that grows with each reduction of gradients."""
    reductions, replicas = [], groups["replicas"]
    modules = copy.deepcopy(reference)
    mine = schedule._native.stages_of(groups["group"].rank())

    def counted(call):
        def counting(*arguments, **keywords):
            reductions.append(call)
            return call(*arguments, **keywords)

        return counting

    for stage in mine:
        if wrapper == "fsdp":
            mesh = DeviceMesh.from_group(replicas, "cpu")
            fully_shard(modules[stage][0], mesh=mesh)
            fully_shard(modules[stage], mesh=mesh).set_all_reduce_hook(counted(lambda _: None))
            continue
        with torch.no_grad():  # Replicas start from the first one's weights.
            modules[stage][0].weight += replicas.rank()
        if wrapper != "plain":
            views = wrapper.endswith("views")
            modules[stage] = DistributedDataParallel(
                modules[stage],
                process_group=replicas,
                gradient_as_bucket_view=views,
                find_unused_parameters=views,
            )
            count = counted(allreduce_hook)
            modules[stage].register_comm_hook(replicas, lambda state, bucket: count(state, bucket))  # noqa: B023
    given = groups if wrapper == "plain" else {"group": groups["group"]}
    pipe = piped(modules, schedule, None, **given, **options)
    real = dist.all_reduce

    def all_reduce(tensor, *arguments, **keywords):
        is_gradient = wrapper == "plain" and tensor.numel() > 10
        return (counted(real) if is_gradient else real)(tensor, *arguments, **keywords)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        yield pipe, reductions


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(4)
def test_random_schedules_reduce_exactly_once(wrapper):
    groups = two_by_two()
    for seed in range(8):
        homes = [0, 1] if seed < 6 else [0, 1, 1, 0]
        reference = layers(len(homes))
        loss_fn = padded_loss if seed % 2 else nn.MSELoss()
        schedule = random_schedule(seed, homes, 3)
        with wrapped_pipeline(wrapper, reference, schedule, groups, loss_fn=loss_fn) as (
            pipe,
            seen,
        ):
            # The replicas have different numbers of samples, down to none.
            for step, cut in enumerate([7, 2, 0], 1):
                x, target = batch(12, seed=step)
                loss = pipe.step(*own_part([x, target], cut))
                torch.testing.assert_close(loss, unsplit(reference, x, target, loss_fn))
                assert len(seen) == step * len(homes) // 2
                assert_same_gradients(pipe, reference)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(4)
def test_accumulation_with_tied_weights_clipping_and_a_failure(wrapper):
    groups, reference = two_by_two(), layers(2)
    schedule = random_schedule(1, [0, 1], 4)
    broken = []

    def loss_fn(output, target):
        assert not broken, "broken loss"
        return padded_loss(output, target)

    options = {"loss_fn": loss_fn, "tied": [{0: "3.weight", 1: "3.weight"}]}
    with wrapped_pipeline(wrapper, reference, schedule, groups, **options) as (pipe, seen):
        reference[1][3].weight = reference[0][3].weight
        whole = nn.ModuleList(reference)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (pipe, whole)]
        for turn in range(2):
            for step, syncs in enumerate([True, False, False, True]):
                data = batch(11, seed=4 * turn + step)
                if step == 2:
                    broken += [1] * (dist.get_rank() == 3)
                    with pytest.raises(Exception, match="broken loss"):
                        pipe.step(*own_part(data, 5))
                    broken.clear()
                before = len(seen)
                with contextlib.nullcontext() if syncs else pipe.no_sync():
                    loss = pipe.step(*own_part(data, 5))
                assert (len(seen) > before) == syncs
                torch.testing.assert_close(pipe.evaluate(*own_part(data, 4)), loss)
                torch.testing.assert_close(loss, unsplit(reference, *data, padded_loss))
            expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.2)
            torch.testing.assert_close(pipe.clip_grad_norm_(0.2), expected)
            assert_same_gradients(pipe, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@on_ranks(2)
def test_what_would_be_silently_wrong_is_refused():
    alone = dist.new_subgroups(1)[0]
    options = {"schedule": "zbv", "microbatches": 2, "group": alone}
    mixed = {0: nn.Linear(2, 2), 1: nn.parallel.DistributedDataParallel(nn.Linear(2, 2))}
    with pytest.raises(ValueError, match="DDP must wrap all of a rank's stages, or none"):
        pipeline.Pipeline(mixed, replicas=dist.group.WORLD, **options)
    temperature = torch.ones((), requires_grad=True)
    stages = {0: nn.Linear(2, 2), 1: nn.Linear(2, 2)}
    pipe = pipeline.Pipeline(stages, loss_fn=lambda y, _: ((y * temperature).sum(), 3), **options)
    with pytest.raises(ValueError, match="stage 1 gives a gradient to a tensor that is neither"):
        pipe.step(torch.ones(4, 2), torch.ones(4))
