"""`embedding.shard` and `unshard`, against the same model in one process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from embedding_model import SHARDINGS
from ranks import on_ranks, run_ranks
from recommenders import (
    RULES,
    Sequences,
    TwoTowers,
    assert_same_weights,
    backward_of_all_ranks,
    sharded_and_plain,
    split_parameters,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from stretto import _core, embedding


@pytest.mark.parametrize("make_model", [TwoTowers, Sequences])
@pytest.mark.parametrize(("size", "backend"), [(1, "stretto"), (2, "gloo"), (3, "stretto")])
def test_every_sharding_trains_like_one_process(make_model, size, backend):
    def train(sharding, rule, make_optimizer):
        model, bags, plain = sharded_and_plain(make_model, optimizer=rule, sharding=sharding)
        ddp = nn.parallel.DistributedDataParallel(model)
        tables, others = split_parameters(plain)
        optimizers = [bags.optimizer, torch.optim.SGD(ddp.parameters(), 0.01)]
        optimizers += [make_optimizer(tables), torch.optim.SGD(others, 0.01)]
        for step in range(8):
            batch = plain.batch(step, dist.get_rank())
            loss = ddp(*batch)
            assert_close(loss, plain(*batch), atol=1e-3, rtol=1e-4)
            loss.backward()
            backward_of_all_ranks(plain, step)
            for optimizer in optimizers * (step % 2):
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(model, plain)

    def body(rank, size):
        for sharding in [*SHARDINGS, None]:
            for rule in RULES.values():
                train(sharding, *rule)

    run_ranks(size, body, backend=backend)


class Calls(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def assert_trains_alike(function, modules, *arguments, wrap=lambda model: model, **options):
    """Every rank has the same batch, so the mean gradient is one process's."""
    model, bags, plain = sharded_and_plain(
        lambda: Calls(function, **modules()), optimizer=embedding.SGD(1), sharding="row", **options
    )
    outputs = [each(*copy.deepcopy(arguments)) for each in (wrap(model), plain)]
    assert type(outputs[0]) is torch.Tensor
    assert_close(*outputs)
    for output in outputs:
        output.sin().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in split_parameters(plain)[1]])
    bags.optimizer.step()
    torch.optim.SGD(split_parameters(plain)[0], 1).step()
    assert_same_weights(model, plain)


IDS = torch.tensor([[1, 2, 2], [0, 5, 1]])


def one_table():
    return {"table": nn.Embedding(6, 4), "linear": nn.Linear(4, 4)}


@on_ranks(2)
def test_bags_take_every_form_of_input():
    flat, offsets = IDS.flatten().int(), torch.tensor([0, 1, 1, 4])
    nested = torch.nested.nested_tensor_from_jagged(IDS.flatten(), torch.tensor([0, 1, 6]))

    def learned(model, *inputs):
        return model.table(*inputs, model.linear.weight.flatten()[:6])

    for mode in ("sum", "mean", "max"):
        for padding in (None, 1, -1):

            def bag(mode=mode, padding=padding):
                return {"table": nn.EmbeddingBag(6, 4, mode=mode, padding_idx=padding)}

            for inputs in [(IDS,), (flat, offsets.int()), (nested,)]:
                assert_trains_alike(lambda model, *inputs: model.table(*inputs), bag, *inputs)
            if mode == "sum":
                modules = lambda: bag() | {"linear": nn.Linear(3, 2, bias=False)}  # noqa: E731
                assert_trains_alike(learned, modules, IDS.flatten(), offsets)
    assert_trains_alike(lambda model: model.table(torch.tensor(3)), one_table)
    assert_trains_alike(lambda model: model.table(input=nested).values(), one_table)


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def changed_in_place(model, ids):
    rows = model.table(ids)
    row = rows[1].unsqueeze(0)
    rows.mul_(2)
    row += 1
    return Negated.apply(rows) * row.sum()


def with_ids_overwritten(model, ids):
    with torch.no_grad():
        rows = model.table(ids)
    return rows * model.table(ids.zero_())


@on_ranks(2)
def test_an_output_acts_like_any_tensor_before_it_has_arrived():
    for function in [
        changed_in_place,
        with_ids_overwritten,
        lambda model, ids: model.table(ids).transpose_(0, 1).unsqueeze_(0) * 2,
        lambda model, ids: Negated.apply(model.table(ids)),
        lambda model, ids: model.table(ids).tolist()[0][1][2] * model.table(ids),
        lambda model, ids: model.table(ids).detach().numpy().sum() * model.table(ids),
        lambda model, ids: torch.stack(model.table(ids).permute(2, 0, 1)[1:].unbind(1)),
        lambda model, ids: model.table(ids).reshape(3, 8).double(),
        lambda model, ids: [model.table(ids), model.table(ids + 0)][1],
    ]:
        assert_trains_alike(function, one_table, IDS)


@pytest.mark.parametrize("update", ["step", "backward"])
@on_ranks(2)
def test_activation_checkpointing_reads_the_same_rows_and_makes_one_update(update):
    for reentrant in (True, False):

        def function(model, ids, reentrant=reentrant):
            def segment(x):
                return (model.linear(x) * model.table(ids)).sin()

            x = model.linear.bias
            for _ in range(2):
                x = checkpoint(segment, x, use_reentrant=reentrant)
            return x * model.table(ids)

        assert_trains_alike(function, one_table, IDS, update=update)
    assert_trains_alike(
        lambda model, ids: checkpoint(model.tower, ids, use_reentrant=False),
        lambda: {"tower": nn.Sequential(*one_table().values())},
        IDS,
        update=update,
    )


@on_ranks(1)
def test_a_sharded_model_can_be_compiled():
    def function(model, ids):
        return model.linear(model.table(ids)) + model.table(ids)

    def part_compiled(model):
        model.linear.compile(backend="aot_eager")
        return model

    for wrap in (lambda model: torch.compile(model, backend="aot_eager"), part_compiled):
        assert_trains_alike(function, one_table, IDS, wrap=wrap)


@on_ranks(2)
def test_lookups_travel_together_until_one_is_used():
    def function(model, ids):
        rows = torch.cat([table(ids).unsqueeze(1) for table in model.tables], 1)
        return rows.sum() + model.tables[0](rows.argmax(-1)).sum()

    model = Calls(function, tables=nn.ModuleList(nn.Embedding(6, 4) for _ in range(9)))
    embedding.shard(model)
    with mock.patch.object(_core, "Batch", wraps=_core.Batch) as batches:
        model(IDS)
    assert [len(call.args[0]) for call in batches.call_args_list] == [9, 1, 0]


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@on_ranks(2)
def test_what_cannot_be_sharded_is_left_in_place_and_reported():
    names = "tied", "own", "hooked", "excluded", "first", "second"
    model = nn.ModuleDict({name: nn.Embedding(6, 4) for name in names})
    model.update({"own": Scaled(6, 4), "head": nn.Linear(4, 6), "again": model["first"]})
    model.update({"bounded": nn.Embedding(6, 4, max_norm=1), "wide": nn.Embedding(6, 4).double()})
    model["head"].weight, model["second"].weight = model["tied"].weight, model["first"].weight
    model["hooked"].register_forward_hook(lambda *_: None)
    keys = list(model.state_dict())
    with pytest.warns(
        UserWarning, match="tied is left in place: its weight is tied to head.weight"
    ):
        bags = embedding.shard(model, exclude=["excluded"])
    plain = {name for name, module in model.items() if isinstance(module, nn.Embedding)}
    assert plain == {"tied", "own", "hooked", "excluded", "bounded", "wide"}
    assert all(f"{name} is left in place" in bags.plan for name in plain - {"excluded"})
    assert list(model.state_dict()) == keys
    assert (model["first"].weight.shape, model["second"].num_embeddings) == ((6, 4), 6)
    with pytest.raises(RuntimeError, match=r"'first' is sharded.*exclude=\['first'\]"):
        torch.ones(4) @ model["first"].weight.T
    embedding.unshard(model)
    assert model["again"] is model["first"]
    assert model["second"].weight is model["first"].weight

    only_tied = Calls(lambda model: model.own(IDS), own=Scaled(6, 4))
    with pytest.warns(UserWarning, match="Scaled has a forward of its own"):
        bags = embedding.shard(only_tied)
    only_tied().sum().backward()
    bags.optimizer.step()
    assert only_tied.own.weight.grad is not None


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (([6], [0]), 'has the id 6, but table "0" has rows 0 to 5'),
        (([1.0], [0]), "needs its ids as a vector of integers"),
        (([1, 2],), "needs a matrix of ids, or a vector of ids with offsets"),
        (([1, 2], [1]), "has offsets that start at 1"),
        (([1, 2], [0, 2, 1]), "has the offset 1 after 2"),
        (([1, 2], [0, 3]), "has the last offset 3, but 2 ids"),
        (([1, 2], [0], [1.0, 1.0]), 'has weights, which need the mode "sum"'),
    ],
)
@on_ranks(2)
def test_a_bad_lookup_raises_on_every_rank_and_the_next_works(inputs, words):
    model = Calls(lambda model, *inputs: model.get_submodule("0")(*inputs).sum())
    model.add_module("0", nn.EmbeddingBag(6, 4))
    bags = embedding.shard(model, sharding="row")
    with pytest.raises(ValueError, match=f'rank 1\'s batch, feature "0" {words}'):
        model(*(map(torch.tensor, inputs) if dist.get_rank() else [IDS]))
    assert_close(model(IDS), bags.full_weight("0")[IDS].mean(1).sum())


@on_ranks(2)
def test_mistakes_in_sharding_are_named_and_change_nothing():
    model = Sequences()
    for options, words in [
        ({"lr": {"item": 1}}, "lr names 'item', but it can name only items, positions"),
        ({"sharding": "rows"}, "sharding is one of"),
        ({"update": "never"}, 'update is "backward" or "step"'),
        ({"optimizer": embedding.SGD(dist.get_rank())}, "rank 1 has .*lr=1"),
    ]:
        with pytest.raises(ValueError, match=words):
            embedding.shard(model, **options)
    with pytest.raises(TypeError, match="shard the model first"):
        embedding.shard(nn.parallel.DistributedDataParallel(model))
    bags = embedding.shard(model)
    with pytest.raises(ValueError, match="sharded already"):
        embedding.shard(model)
    with pytest.raises(TypeError, match="unshard the model"):
        copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="its weight cannot be replaced"):
        model.items.weight.data = torch.zeros(19, 5)
    with pytest.raises(AttributeError, match="padding_idx cannot be changed"):
        model.items.padding_idx = 1
    with pytest.raises(ValueError, match="needs the whole model"):
        embedding.unshard(model.items)
    embedding.unshard(model)
    with pytest.raises(RuntimeError, match="have been unsharded"):
        bags.optimizer.step()


@on_ranks(2)
def test_the_models_own_methods_reach_its_tables():
    model, bags, plain = sharded_and_plain(Sequences, optimizer=embedding.SGD(1))
    batch = plain.batch(1, 0)
    model(*batch).backward()
    model.zero_grad()
    for parameter in model.requires_grad_(False).positions.parameters():
        parameter.requires_grad = True
    model(*batch).backward()
    bags.optimizer.step()
    plain(*batch).backward()
    torch.optim.SGD([plain.positions.weight], 1).step()
    for each in (model, plain):
        each.to(torch.bfloat16)
    assert model(*batch).dtype == model.items(IDS).dtype == torch.bfloat16
    assert_close(embedding.unshard(model).state_dict(), plain.state_dict())
    assert [p.requires_grad for p in model.parameters()] == [False, True, False, False]


@on_ranks(2)
def test_a_model_on_the_meta_device_gets_new_tables():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(3000, 8, padding_idx=2000))
    table = embedding.shard(model, sharding="row").full_weight("0")
    assert abs(table.std() - 1) < 0.05
    assert not table[2000].any()
    assert_close(model(IDS), table[IDS])
    model = nn.Sequential(nn.Embedding.from_pretrained(table.to(["cpu", "meta"][dist.get_rank()])))
    assert torch.equal(embedding.shard(model, sharding="row").full_weight("0"), table)


@on_ranks(2)
def test_a_model_works_after_an_interrupt_and_with_two_rules():
    def function(model, interrupts):
        if interrupts:
            raise KeyboardInterrupt
        return model.first(IDS), model.second(IDS)

    model = Calls(function, first=nn.Embedding(6, 4), second=nn.Embedding(6, 4))
    both = [embedding.shard(model, exclude=["second"]), embedding.shard(model)]
    with pytest.raises(KeyboardInterrupt):
        model(True)
    outputs = model(False)
    assert [type(rows) for rows in outputs] == [torch.Tensor] * 2
    assert_close(outputs, (both[0].full_weight("first")[IDS], both[1].full_weight("second")[IDS]))
    assert vars(embedding.unshard(model)).keys() == vars(Calls(function)).keys()


@on_ranks(2)
def test_an_unsharded_model_needs_no_process_group():
    model, _, plain = sharded_and_plain(lambda: nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 2)))
    assert embedding.unshard(model) is model
    dist.destroy_process_group()
    assert b"stretto" not in pickle.dumps(model)
    assert_close(torch.export.export(model, (IDS,)).module()(IDS), plain(IDS))
