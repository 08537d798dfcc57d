"""A call means its tensors' logical values, however they lie in memory."""

import pytest
import torch
import torch.distributed as dist
from ranks import all_gather_single, is_forwarded, on_ranks, reduce_scatter_single
from tensors import same, values

LAYOUTS = {
    "a column": lambda x: torch.zeros(*x.shape, 3)[..., 1].copy_(x),
    "a transpose": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "a lazy negation": lambda x: torch._neg_view(-x),
    "an odd offset": lambda x: torch.zeros(x.numel() + 1)[1:].view_as(x).copy_(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_tensors_mean_their_logical_values_though_only_one_rank_has_the_layout(layout):
    rank = dist.get_rank()
    lay = LAYOUTS[layout] if rank == 0 else torch.clone
    inputs = [values(peer, 2, 3, 4, 5) for peer in range(2)]
    work = dist.all_reduce(x := lay(inputs[rank].clone()), async_op=True)
    if is_forwarded():  # Gloo runs a group's calls side by side.
        work.wait()
    dist.all_reduce(x)  # It must pack only after the first has unpacked.
    same(x, 2 * sum(inputs), check_stride=False)
    dist.broadcast(x := lay(inputs[rank].clone()), 1)
    same(x, inputs[1])
    all_gather_single(x := lay(torch.zeros(4, 3, 4, 5)), lay(inputs[rank]))
    same(x, torch.cat(inputs))
    dist.all_to_all_single(x := lay(torch.zeros(2, 3, 4, 5)), lay(inputs[rank]))
    same(x, torch.stack(inputs)[:, rank])
    work = dist.isend(lay(inputs[rank]), 1 - rank)
    dist.recv(x := lay(torch.zeros(2, 3, 4, 5)), 1 - rank)
    work.wait()
    same(x, inputs[1 - rank])


@on_ranks(2)
def test_gaps_scalars_expansions_conjugates_and_parameters():
    rank = dist.get_rank()
    matrix = torch.ones(4, 3)
    dist.all_reduce(matrix[:, 1])
    assert matrix.tolist() == [[1, 2, 1]] * 4
    dist.all_reduce(scalar := torch.tensor(rank + 1.0))
    assert scalar.item() == 3
    all_gather_single(x := torch.empty(6), torch.tensor(float(rank)).expand(3))
    assert x.tolist() == [0, 0, 0, 1, 1, 1]
    dist.reduce(z := torch.tensor([1 + 2j]).conj(), 0)
    assert z.item() == (2 - 4j if rank == 0 else 1 - 2j)
    gathered = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(gathered, torch._neg_view(torch.ones(1)), dist.new_group(backend="gloo"))
    assert gathered == [-1, -1]  # Other backends are not handed lazy views.
    dist.all_reduce(weight := torch.nn.Parameter(torch.ones(2, 3).t()))
    assert weight.sum() == 12
    with torch.inference_mode():
        work = dist.all_reduce(frozen := torch.ones(2, 3).t(), async_op=True)
    work.wait()
    assert frozen.sum() == 12


@pytest.mark.not_forwarded("Gloo gives wrong values")
@pytest.mark.parametrize("count", [3, 100_000])
@on_ranks(2)
def test_inputs_may_alias_outputs(count):
    rank = dist.get_rank()
    inputs = [values(peer, 2, count) for peer in range(2)]
    for part in (rank, 1 - rank):
        x = inputs[rank].clone()
        all_gather_single(x.view(-1), x[part])
        same(x, torch.stack([inputs[peer][peer if part == rank else 1 - peer] for peer in (0, 1)]))
        x = inputs[rank].clone()
        reduce_scatter_single(x[part], x.view(-1))
        same(x[part], sum(inputs)[rank])
    dist.all_to_all_single(x := inputs[rank].clone(), x)
    same(x, torch.stack(inputs)[:, rank])
    dist.all_to_all(xs := list(inputs[rank].clone()), xs[::-1])
    same(xs, [tensor[1 - rank] for tensor in inputs])
