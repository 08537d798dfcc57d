"""Accumulation, clipping, loss scaling and the optimizer's settings."""

import math

import pytest
import torch
import torch.distributed as dist
from embedding_model import (
    RULES,
    SHARDINGS,
    Unsharded,
    all_batches,
    all_weights,
    loss_of,
    make_batch,
    make_tables,
)
from ranks import on_ranks
from recommenders import (
    Sequences,
    assert_same_weights,
    backward_of_all_ranks,
    sharded_and_plain,
    split_parameters,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from stretto import embedding

TABLES = make_tables("mixed")


def dense_sequences():
    """PyTorch clips only dense gradients."""
    model = Sequences()
    model.items.sparse = model.positions.sparse = False
    return model


@on_ranks(3)
def test_clipping_takes_the_gradient_of_all_ranks():
    clips = [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5, math.inf),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5, 1),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.3),
        lambda parameters: [p.grad.data.div_(4).norm() for p in parameters],
    ]
    for sharding in SHARDINGS:
        rule = embedding.SGD(1)
        model, bags, plain = sharded_and_plain(dense_sequences, optimizer=rule, sharding=sharding)
        ddp = nn.parallel.DistributedDataParallel(model)
        dense = torch.optim.SGD([*model.parameters(), *plain.parameters()], 1)
        for step, clip in enumerate(clips):
            loss = ddp(*plain.batch(step, dist.get_rank()))
            for optimizer in (dense, bags.optimizer):
                optimizer.zero_grad()
            loss.backward()
            backward_of_all_ranks(plain, step)
            norm = clip([*bags.parameters(), *model.parameters()])
            assert_close(norm, clip(list(plain.parameters())), atol=1e-4, rtol=1e-4)
            for optimizer in (dense, bags.optimizer):
                optimizer.step()
        with pytest.raises(RuntimeError, match=r"gradient of a sharded table cannot be used in"):
            model.items.weight.grad + 1
        assert_same_weights(model, plain)


@on_ranks(2)
def test_clipping_beside_fsdp2():
    model, bags, plain = sharded_and_plain(dense_sequences, optimizer=embedding.SGD(1))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    model(*plain.batch(1, dist.get_rank())).backward()
    backward_of_all_ranks(plain, 1)
    norm = nn.utils.clip_grad_norm_([*model.parameters(), *bags.parameters()], 0.5)
    assert_close(norm.full_tensor(), nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
    bags.optimizer.step()
    assert_close(bags.full_weight("items"), plain.items.weight - plain.items.weight.grad)


@on_ranks(1)
def test_a_forgotten_step_and_a_step_past_the_scaler_are_warned_of():
    model, bags, plain = sharded_and_plain(Sequences)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.warns(UserWarning, match="100 backward passes but no update"):
        for _ in range(100):
            scaler.scale(model(*plain.batch(0, 0))).backward()
    with pytest.warns(RuntimeWarning, match="65,536 times too large"):
        bags.optimizer.step()


@on_ranks(2)
def test_a_scaler_unscales_and_skips_a_step_with_a_nan_on_one_rank():
    rule = embedding.Adam(0.1, eps=1e-3)
    model, bags, plain = sharded_and_plain(Sequences, optimizer=rule, sharding="table")
    scaler = torch.amp.GradScaler("cpu")
    expected = torch.optim.SparseAdam(split_parameters(plain)[0], 0.1, eps=1e-3)
    for step in range(5):
        loss = model(*plain.batch(step, dist.get_rank()))
        scaler.scale(loss * (math.nan if (step, dist.get_rank()) == (2, 1) else 1)).backward()
        scaler.step(bags.optimizer)
        scaler.update()
        bags.optimizer.zero_grad()
        if step != 2:
            backward_of_all_ranks(plain, step)
            expected.step()
            expected.zero_grad()
    assert scaler.get_scale() == 2**15
    assert_same_weights(model, plain)


@on_ranks(2)
def test_updates_in_backward_leave_out_a_nan_and_warn_of_a_scaler():
    bags = embedding.ShardedBags(TABLES, optimizer=RULES[2])
    model, batches = Unsharded(bags, TABLES, RULES[2]), all_batches(TABLES, 1)
    pooled = bags(batches[dist.get_rank()])
    (loss_of(pooled) + pooled["sum"][0, 0] * [1, math.inf][dist.get_rank()]).backward()
    with pytest.warns(RuntimeWarning, match="left out 1 of their updates"):
        bags.flush()
    loss_of(bags(batches[dist.get_rank()])).backward()
    model.update(batches)
    model.check_weights(bags)

    scaler = torch.amp.GradScaler("cpu")
    with pytest.warns(RuntimeWarning, match="65,536 times too large"):
        scaler.scale(loss_of(embedding.ShardedBags(TABLES)(batches[0]))).backward()


@on_ranks(2)
def test_a_nan_that_reaches_no_row_does_not_stop_the_update():
    tables = [
        embedding.Table(kind, 2, 2, init=torch.ones(2, 2), sharding=kind) for kind in SHARDINGS
    ]
    bags, lengths = embedding.ShardedBags(tables, optimizer=embedding.SGD(1)), torch.tensor([0, 1])
    pooled = bags(dict.fromkeys(SHARDINGS, (torch.tensor([1]), lengths)))
    (sum(pooled.values()) / lengths[:, None]).nan_to_num().sum().backward()
    assert all_weights(bags, tables).tolist() == [1, 1, 0, 0] * 4

    model = nn.Sequential(nn.Embedding.from_pretrained(torch.ones(2, 1), False, padding_idx=1))
    bags = embedding.shard(model, optimizer=embedding.SGD(1), update="backward", sharding="row")
    model(torch.tensor([1, 0])).backward(torch.tensor([[math.nan], [1]]))
    assert bags.full_weight("0").tolist() == [[0], [1]]


@pytest.mark.parametrize("clears_before_backward", [False, True])
@on_ranks(2)
def test_a_rank_whose_loss_leaves_out_the_tables_keeps_in_step(clears_before_backward):
    bags = embedding.ShardedBags(TABLES, optimizer=RULES[2], update="step")
    model = Unsharded(bags, TABLES, RULES[2])
    for step in range(6):
        batches = all_batches(TABLES, step)
        loss = loss_of(bags(batches[dist.get_rank()]))
        if clears_before_backward:
            bags.optimizer.zero_grad()
        if dist.get_rank() == step % 2:
            loss.backward()
        if step % 3:
            bags.optimizer.step()
            model.update([batches[step % 2]])
        if not clears_before_backward:
            bags.optimizer.zero_grad()
    model.check_weights(bags)


@on_ranks(2)
def test_a_gradient_stays_until_it_is_cleared_and_ranks_must_step_together():
    bags = embedding.ShardedBags(TABLES, optimizer=RULES[0], update="step")
    model, batch = Unsharded(bags, TABLES, RULES[0]), make_batch(TABLES, 1, 0)
    first = model.weights
    loss_of(bags(batch)).backward()
    for _ in range(2):
        bags.optimizer.step()
        model.update([batch] * 2, first)
    model.check_weights(bags)
    with pytest.warns(UserWarning, match="step has already applied"):
        loss_of(bags(batch)).backward()
    with pytest.raises(dist.DistBackendError, match="rank 0 is in the optimizer's step"):
        if dist.get_rank() == 0:
            bags.optimizer.step()
        loss_of(bags(batch))


@pytest.mark.parametrize("update", ["backward", "step"])
@on_ranks(2)
def test_weight_decay_and_each_tables_rate_apply_to_the_rows_that_are_touched(update):
    start, ids = torch.arange(24.0).view(6, 4) / 10, torch.tensor([1, 4, 4])
    decayed = torch.tensor([0, 1, 0, 0, 2, 0.0])[:, None] + 0.5 * start
    steps = {
        embedding.SGD: decayed,
        embedding.Adagrad: decayed.sign(),
        embedding.RowwiseAdagrad: decayed / decayed.square().mean(1, True).sqrt(),
        embedding.Adam: decayed.sign(),
    }
    for rule, step in steps.items():
        tables = [
            embedding.Table(kind, 6, 4, init=start, sharding=kind, lr=lr)
            for kind, lr in zip(SHARDINGS, [None, 0.4, 0.2, None], strict=True)
        ]
        bags = embedding.ShardedBags(tables, optimizer=rule(0.1, weight_decay=0.5), update=update)
        torch.optim.lr_scheduler.ConstantLR(bags.optimizer, 0.5)
        sum(bags(dict.fromkeys(SHARDINGS, (ids, torch.tensor([3])))).values()).sum().backward()
        bags.optimizer.step()
        for table in tables:
            expected = start.index_add(0, ids[:2], step[ids[:2]], alpha=-(table.lr or 0.1) / 2)
            assert_close(bags.full_weight(table.name), expected)


@on_ranks(1)
def test_a_setting_is_obeyed_or_refused():
    bags = embedding.ShardedBags([embedding.Table("t", 2, 1, init=torch.ones(2, 1))])
    batch, group = {"t": (torch.tensor([0]), torch.tensor([1]))}, bags.optimizer.param_groups[0]
    group.update(lr=1, weight_decay=0.5, name="tables")
    rows = bags.to(torch.bfloat16)(batch)["t"]
    assert rows.dtype == torch.bfloat16
    rows.sum().backward()
    assert bags.full_weight("t").tolist() == [[-0.5], [1]]
    group.update(lr=-1, weight_decay=0)
    bags(batch)["t"].sum().backward()
    assert bags.full_weight("t").tolist() == [[0.5], [1]]
    for name, value, words in [("lr", math.nan, "lr must be a number"), ("momentum", 0.9, "only")]:
        group.update({"lr": 1, name: value})
        with pytest.raises(ValueError, match=words):
            bags(batch)["t"].sum().backward()
    with pytest.raises(TypeError, match="takes no other parameters"):
        bags.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    with pytest.raises(ValueError, match="betas must be two numbers"):
        embedding.Adam(betas=(0.9, 1))


@pytest.mark.parametrize("update", ["backward", "step"])
@on_ranks(2)
def test_any_number_of_threads_gives_the_same_bits(update):
    tables = [
        embedding.Table(kind, 50_000, 64, pooling="mean", sharding=kind) for kind in SHARDINGS
    ]
    random = torch.Generator().manual_seed(dist.get_rank())
    lengths = torch.randint(8, (6000,), generator=random)
    ids = torch.randint(50_000, (int(lengths.sum()),), generator=random)
    gradient = torch.randn(6000, 64, generator=random)

    def train(threads):
        torch.set_num_threads(threads)
        bags = embedding.ShardedBags(tables, optimizer=RULES[2], update=update)
        outputs = list(bags(dict.fromkeys(SHARDINGS, (ids, lengths))).values())
        torch.autograd.backward(outputs, [gradient] * len(outputs))
        bags.optimizer.step()
        torch.set_num_threads(1)
        return [*outputs, all_weights(bags, tables)]

    assert_close(train(5), train(1), atol=0, rtol=0)
