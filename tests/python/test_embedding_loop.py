"""Prefetching, and training loops with ragged loaders."""

import random
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from embedding_model import (
    RULES,
    Unsharded,
    all_batches,
    all_weights,
    loss_of,
    make_batch,
    make_tables,
)
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from stretto import embedding

TABLES = make_tables("mixed")


def loader_of(count, tables=TABLES):
    return [make_batch(tables, step, dist.get_rank()) for step in range(count)]


def whole(batch):
    return batch


@on_ranks(3)
def test_prefetching_gives_the_plain_loops_bits_also_around_an_evaluation():
    def train(wrap):
        bags, seen = embedding.ShardedBags(TABLES, optimizer=RULES[2]), []
        for step, batch in enumerate(wrap(loader_of(6), bags)):
            loss_of(bags(batch)).backward()
            if step == 2:
                with torch.no_grad():
                    seen += [loss_of(bags(other)) for other in wrap(loader_of(5), bags)]
        return torch.cat([torch.stack(seen), all_weights(bags, TABLES)])

    plain = train(lambda loader, bags: loader)
    assert torch.equal(train(lambda loader, bags: embedding.prefetch(loader, {bags: whole})), plain)


@pytest.mark.parametrize("stop", [3, None])
@on_ranks(3)
def test_stale_lookups_are_exactly_one_update_behind(stop):
    bags = embedding.ShardedBags(TABLES, optimizer=RULES[1])
    model = Unsharded(bags, TABLES, RULES[1])
    history, delays = [model.weights] * 2, random.Random(dist.get_rank())
    for step, batch in enumerate(embedding.prefetch(loader_of(7), {bags: whole}, staleness=1)):
        time.sleep(delays.random() / 100)
        pooled = bags(batch)
        model.check_outputs(pooled, batch, history[-2])
        loss_of(pooled).backward()
        model.update(all_batches(TABLES, step), history[-2])
        history.append(model.weights)
        if step == stop:
            break
    assert len(history) == (9 if stop is None else 6)
    model.check_weights(bags)


@on_ranks(2)
def test_a_loader_that_ends_or_fails_early_is_named_on_every_rank():
    bags = embedding.ShardedBags(TABLES)
    with pytest.raises(dist.DistBackendError, match="rank 1's loader ended after 3 batches"):
        for batch in embedding.prefetch(loader_of(5 - 2 * dist.get_rank()), {bags: whole}):
            loss_of(bags(batch)).backward()

    def failing():
        yield from loader_of(2)
        if dist.get_rank() == 0:
            raise OSError("the disk is gone")
        yield from loader_of(2)

    with pytest.raises((OSError, dist.DistBackendError), match="the disk is gone"):
        for batch in embedding.prefetch(failing(), {bags: whole}, staleness=1):
            loss_of(bags(batch)).backward()


class TwoModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = {prefix: make_tables("mixed", prefix) for prefix in "ab"}
        self.a, self.b = (embedding.ShardedBags(self.tables[p], optimizer=RULES[2]) for p in "ab")
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.scale * (loss_of(self.a(batch)) + loss_of(self.b(batch)))


@on_ranks(2)
def test_five_batches_against_three_with_ddp_a_scheduler_and_a_checkpoint(tmp_path):
    tables = [*make_tables(prefix="a"), *make_tables(prefix="b")]
    empty = make_batch(tables, 0, 0, samples=0)

    def train(seed, resume):
        torch.manual_seed(seed)
        model = TwoModules()
        expected = {p: Unsharded(getattr(model, p), model.tables[p], RULES[2]) for p in "ab"}
        ddp = nn.parallel.DistributedDataParallel(model)
        assert [name for name, _ in ddp.named_parameters()] == ["module.scale"]
        optimizers = {"a": model.a.optimizer, "b": model.b.optimizer}
        optimizers["dense"] = torch.optim.SGD(ddp.parameters(), lr=0.001)
        scheduler = torch.optim.lr_scheduler.StepLR(model.a.optimizer, 1, 0.5)
        parts = optimizers | {"scheduler": scheduler}
        state = parts | {"model": get_model_state_dict(ddp), "yielded": 0}
        if resume:
            dcp.load(state, checkpoint_id=tmp_path)
            set_model_state_dict(ddp, state["model"])
        batches = embedding.prefetch(
            loader_of(5 - 2 * dist.get_rank(), tables),
            {model.a: whole, model.b: whole},
            empty=empty,
            start=state["yielded"],
        )
        for step, batch in enumerate(batches, state["yielded"]):
            scale = model.scale.item()
            optimizers["dense"].zero_grad()
            ddp(batch).backward()
            optimizers["dense"].step()
            scheduler.step()
            for unsharded in expected.values():
                given = all_batches(tables, step)[: 2 if step < 3 else 1]
                unsharded.update(given, loss=lambda pooled, s=scale: s * loss_of(pooled))
            expected["a"].lr *= 0.5
            if step == 3 and not resume:
                saved = {"model": get_model_state_dict(ddp), "yielded": batches.yielded}
                dcp.save(parts | saved, checkpoint_id=tmp_path)
        assert batches.yielded == 5
        for prefix in () if resume else "ab":
            expected[prefix].check_weights(getattr(model, prefix))
        weights = [all_weights(getattr(model, p), model.tables[p]) for p in "ab"]
        return torch.cat([*weights, model.scale.detach()[None]])

    assert torch.equal(train(0, False), train(1, True))
