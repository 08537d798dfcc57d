"""Pipelines against the unsplit model, on one replica."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pipeline_model import (
    WIDTH,
    assert_same_gradients,
    batch,
    layers,
    piped,
    random_schedule,
    unsplit,
)
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stretto import _adapter, pipeline

KINDS = {"gpipe": 1, "1f1b": 1, "zb-h1": 1, "zb-h2": 1, "auto": 1}
KINDS |= {"interleaved": 2, "zbv": 2, "dualpipev": 2}


@pytest.mark.parametrize(("backend", "size"), [("stretto", 1), ("stretto", 3), ("gloo", 2)])
def test_every_schedule_equals_the_unsplit_model(backend, size):
    def body(rank, size):
        for kind, each in KINDS.items():
            reference = layers(each * size)
            pipe = piped(copy.deepcopy(reference), kind)
            # Unequal microbatches, shapes that grow and shrink, fewer samples than microbatches.
            for shape in [(10,), (10, 700), (7, 3), (2,), (1, 2)]:
                x, target = batch(*shape)
                torch.testing.assert_close(pipe.step(x, target), unsplit(reference, x, target))
                assert_same_gradients(pipe, reference)

    run_ranks(size, body, backend=backend)


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        x = self.table(ids)
        y = self.linear(x)
        # Its last output's shape depends on the microbatch.
        return y, ids, x.transpose(1, 2), None, y * 2, ids.flatten()[ids.flatten() > 4]


class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.unused = nn.Linear(1, 1)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, y, ids, transposed, nothing, ignored, ragged):
        assert nothing is None and ragged.tolist() == [i for i in ids.flatten().tolist() if i > 4]
        y = self.twice(self.frozen(self.twice(y.relu_())).tanh())
        y.register_hook(lambda gradient: gradient * 3)
        return y + self.conv(transposed).transpose(1, 2), ids > 2


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.old, self.new = layers(2)

    def forward(self, y, mask):
        y = checkpoint(self.old, y, use_reentrant=True)
        return checkpoint(self.new, y, use_reentrant=False) * mask[..., None]


@on_ranks(2)
def test_awkward_stages_under_random_schedules():
    for seed, homes in enumerate([[0, 1, 0, 1], [0, 1, 1, 0], [1, 0, 0, 0], [1, 1, 0, 1]] * 2):
        torch.manual_seed(seed)
        reference = [m.double() for m in (First(), Middle(), Checkpointed(), nn.Tanh())]
        ids, target = torch.randint(11, (10, 5)), batch(10, 5)[0]
        pipe = piped(copy.deepcopy(reference), random_schedule(seed, homes, 4))
        loss = pipe.step(ids if 0 in map(int, pipe._modules) else None, target)
        torch.testing.assert_close(loss, unsplit(reference, ids, target))
        assert_same_gradients(pipe, reference)


@on_ranks(2)
def test_a_frozen_first_stage_and_an_input_that_needs_a_gradient():
    reference = layers(2)
    reference[0].requires_grad_(False)
    pipe = piped(copy.deepcopy(reference), "zb-h1")
    x, target = batch(7)
    torch.testing.assert_close(pipe.step(x, target), unsplit(reference, x, target))
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    pipe.step(ours.exp(), target)
    unsplit(reference, theirs.exp(), target)
    assert_same_gradients(pipe, reference)
    if dist.get_rank() == 0:
        torch.testing.assert_close(ours.grad, theirs.grad)


@on_ranks(1)
def test_i_leaves_the_products_to_w_and_frees_the_rest():
    reference = layers(1)[0]
    module = copy.deepcopy(reference)
    x, gradient = batch(5)
    theirs = x.clone().requires_grad_()
    reference(theirs).backward(gradient)

    storages, recomputed = [], []
    for layer in module:
        layer.register_forward_hook(
            lambda _, __, y: storages.append(weakref.ref(y.untyped_storage()))
        )
    y = module(x.requires_grad_().clone())
    half = _adapter.load().SplitBackward([y], [gradient])
    torch.testing.assert_close(x.grad, theirs.grad)
    assert [layer.weight.grad is None for layer in (module[0], module[3])] == [True, True]
    assert [alive() is not None for alive in storages[:3]] == [False, False, True]
    half.finish()
    assert storages[2]() is None
    for ours, expected in zip(module.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.grad, expected.grad)

    module[0].register_forward_hook(lambda *_: recomputed.append(1))
    y = checkpoint(module, x, use_reentrant=False)
    _adapter.load().SplitBackward([y], [gradient]).finish()
    assert len(recomputed) == 2


class Masked(nn.Linear):
    def forward(self, x, mask, scale=1, shift=0):
        return super().forward(x) * mask * scale + shift


@on_ranks(2)
def test_keywords_are_split_and_given_to_the_stages_that_take_them():
    torch.manual_seed(0)
    reference = [Masked(WIDTH, WIDTH).double(), *layers(2), Masked(WIDTH, WIDTH).double()]
    pipe = piped(copy.deepcopy(reference), "interleaved")
    x, target = batch(10)
    keywords = {"mask": torch.rand(10, 1) > 0.3, "scale": 2, "shift": torch.rand(1, WIDTH)}
    first, second, third, last = reference
    expected = unsplit([lambda x: last(third(second(first(x, **keywords))), **keywords)], x, target)
    torch.testing.assert_close(pipe.step(x, target, **keywords), expected)
    assert_same_gradients(pipe, reference)
    with pytest.raises(TypeError, match="takes the keyword 'maks'"):
        pipe.step(x, target, maks=1)
    with pytest.raises(Exception, match=r"mask has the shape \[3, 1\], but the batch has 10"):
        pipe.step(x, target, mask=torch.ones(3, 1))


@pytest.mark.parametrize("kind", ["zbv", "interleaved"])
@on_ranks(2)
def test_tied_weights_and_clipping(kind):
    reference = layers(4)
    modules = copy.deepcopy(reference)
    reference[1][0].weight = reference[3][0].weight = reference[0][0].weight
    pipe = piped(modules, kind, tied=[{0: "0.weight", 3: "0.weight", 1: "0.weight"}])
    whole = nn.ModuleList(reference)
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.1) for model in (pipe, whole)]
    for step, norm_type in enumerate([2, float("inf"), 1]):
        for part in range(2):
            x, target = batch(6, seed=2 * step + part)
            torch.testing.assert_close(pipe.step(x, target), unsplit(reference, x, target))
        expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.1, norm_type)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.1, norm_type), expected)
        assert_same_gradients(pipe, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    copies = [None, None]
    dist.all_gather_object(copies, modules[dist.get_rank()][0].weight)
    assert torch.equal(*copies)


@on_ranks(2)
def test_evaluate_gives_the_loss_or_the_outputs():
    reference = layers(4)
    pipe = piped(copy.deepcopy(reference), "dualpipev")
    x, target = batch(7)
    expected = nn.Sequential(*reference)(x).detach()
    holds_ends = dist.get_rank() == 0
    loss = pipe.evaluate(x, target) if holds_ends else pipe.evaluate()
    torch.testing.assert_close(loss, functional.mse_loss(expected, target))
    torch.testing.assert_close(pipe.evaluate(x), expected if holds_ends else None)
    assert all(parameter.grad is None for parameter in pipe.parameters())


class Faulty(nn.Linear):
    fails_in = None

    def fail(self, phase):
        if self.fails_in == phase:
            raise ArithmeticError(f"broken {phase}")

    def forward(self, x):
        self.fail("F")
        y = super().forward(x)
        y.register_hook(lambda _: self.fail("I"))
        return y


@pytest.mark.parametrize("backend", ["stretto", "gloo"])
def test_an_exception_reaches_all_ranks_and_changes_nothing(backend):
    def body(rank, size):
        torch.manual_seed(0)
        reference = [Faulty(WIDTH, WIDTH).double() for _ in range(3)]
        modules = copy.deepcopy(reference)
        modules[rank].weight.register_hook(lambda _: modules[rank].fail("W"))
        pipe = piped(modules, "zb-h1")
        x, target = batch(8)
        for guilty, phase in [(1, "F"), (2, "I"), (0, "W"), (2, "W")]:
            pipe.step(x, target)
            unsplit(reference, x, target)
            modules[guilty].fails_in = phase
            with pytest.raises(
                ArithmeticError if rank == guilty else dist.DistBackendError
            ) as info:
                pipe.step(x, target)
            where = f"rank {guilty} failed in stage {guilty}, microbatch 0 ({phase})"
            assert where in "".join([str(info.value), *getattr(info.value, "__notes__", ())])
            assert f"broken {phase}" in str(info.value)
            modules[guilty].fails_in = None
            assert_same_gradients(pipe, reference)
        with pytest.raises(Exception, match="stage 0 needs the input"):
            pipe.step(None, target)

    run_ranks(3, body, backend=backend)


@on_ranks(2)
def test_a_mistake_in_one_ranks_set_up_is_raised_on_all():
    rank, modules = dist.get_rank(), layers(2)
    mistakes = {
        r"gives this rank the stages \[0\], not \[1\]": {"stages": {1: modules[1]}},
        "different schedules": {"microbatches": 2 + rank},
        "stage 1 has no parameter 'nope'": {"tied": [{0: "0.weight", 1: "nope"}]},
        r"0.weight of stage 0 is float64\[9, 6\], but": {"tied": [{0: "0.weight", 1: "3.weight"}]},
        "rank 0 are on cpu, but those of rank 1 are on meta": {
            "stages": {rank: nn.Linear(1, 1, device=("cpu", "meta")[rank])}
        },
        "not a kind of schedule": {"schedule": "zb"},
        "pass a file as a pathlib.Path": {"schedule": "plan.csv", "microbatches": None},
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            pipeline.Pipeline(**{"stages": {rank: modules[rank]}, "microbatches": 2} | mistake)


@on_ranks(1)
def test_a_forgotten_target_is_named():
    with pytest.raises(ValueError, match="given no target"):
        piped(layers(1), "gpipe").step(batch(8)[0])


@on_ranks(2)
def test_replanning_uses_the_measured_costs():
    reference = layers(2)
    pipe = piped(copy.deepcopy(reference), "auto", microbatches=6)
    with pytest.raises(RuntimeError, match="there has been none"):
        pipe.replan()
    x, target = batch(12)
    for _ in range(2):
        torch.testing.assert_close(pipe.step(x, target), unsplit(reference, x, target))
        costs = pipe.measured_costs()
        assert min(*costs[0], *costs[1][:3]) > 0
        assert pipe.replan(memory=1).simulate()["peak_memory"] == 1
    assert_same_gradients(pipe, reference)


def test_a_checkpoint_resumes_to_the_same_bits_under_another_placement(tmp_path):
    flat = {"options": StateDictOptions(flatten_optimizer_state_dict=True)}

    def train(schedule, steps, load=False):
        tied = [{0: "0.weight", 3: "0.weight"}]
        pipe = piped(layers(4), schedule, tied=tied)
        optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.1)
        if load:
            model, state = get_state_dict(pipe, optimizer, **flat)
            dcp.load({"model": model, "optimizer": state}, checkpoint_id=tmp_path)
            set_state_dict(pipe, optimizer, model_state_dict=model, optim_state_dict=state, **flat)
        for step in steps:
            optimizer.zero_grad()
            pipe.step(*batch(8, seed=step))
            optimizer.step()
        return dict(
            zip(("model", "optimizer"), get_state_dict(pipe, optimizer, **flat), strict=True)
        )

    def resume(rank, size):
        schedule = pipeline.Schedule.build(
            "interleaved", ranks=size, microbatches=4, stages_per_rank=4 // size
        )
        resumed, whole = train(schedule, [2, 3], load=True), train(schedule, range(4))
        torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)

    run_ranks(2, lambda *_: dcp.save(train("zbv", [0, 1]), checkpoint_id=tmp_path))
    for size in (2, 4):
        run_ranks(size, resume)
