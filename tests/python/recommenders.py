"""Plain PyTorch models with embedding tables, and one process's training of them."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from stretto import embedding

RULES = {
    "sgd": (embedding.SGD(0.1), lambda tables: torch.optim.SGD(tables, 0.1)),
    "adagrad": (
        embedding.Adagrad(0.1, eps=1e-3),
        lambda tables: torch.optim.Adagrad(tables, 0.1, eps=1e-3),
    ),
    "adam": (
        embedding.Adam(0.1, eps=1e-3),
        lambda tables: torch.optim.SparseAdam(tables, 0.1, eps=1e-3),
    ),
}


def random_for(step, rank):
    """The generator, and a batch size that differs by rank and step, and is sometimes zero."""
    return torch.Generator().manual_seed(100 * step + rank), (3 * step + 2 * rank + 1) % 5


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(11, 6, sparse=True)
        self.history = nn.EmbeddingBag(17, 6, mode="mean", padding_idx=2, sparse=True)
        tags = nn.EmbeddingBag(9, 6, mode="sum", include_last_offset=True, sparse=True)
        self.item = nn.ModuleDict({"id": nn.Embedding(13, 6, sparse=True), "tags": tags})
        self.top = nn.Linear(6, 6)

    def forward(self, user, history, offsets, item, tags, weights, with_tags):
        users = self.top(self.user(user) + self.history(history, offsets))
        items = self.item["id"](item)
        if with_tags:
            ends = torch.cat([offsets, torch.tensor([len(tags)])])
            items += self.item["tags"](tags, ends, weights)
        return (users * items).sin().sum()

    @staticmethod
    def batch(step, rank):
        random, size = random_for(step, rank)
        lengths = torch.randint(4, (size,), generator=random)
        count = int(lengths.sum())

        def ids(rows, size):
            return torch.randint(rows, (size,), generator=random)

        offsets, weights = lengths.cumsum(0) - lengths, torch.rand(count, generator=random)
        user, history, item, tags = ids(11, size), ids(5, count), ids(13, size), ids(9, count)
        return user, history, offsets, item, tags, weights, step // 2 != 1 and (step + rank) % 3


class Sequences(nn.Module):
    """It calls one table several times, and more often on some ranks."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(19, 5, padding_idx=0, sparse=True)
        self.positions = nn.Embedding(4, 5, sparse=True)
        self.mix = nn.Linear(5, 5)
        self.items.weight.data[0] = 0.5

    def forward(self, seen, candidates):
        states = self.mix(self.items(seen) + self.positions(torch.arange(seen.shape[1])))
        loss = states.sum()
        for ids in candidates:
            loss = loss + (states.tanh() * self.items(ids)).cos().sum()
        return loss

    @staticmethod
    def batch(step, rank):
        random, size = random_for(step, rank)
        ids = torch.randint(7, (1 + (step + rank) % 3, size, 1 + step % 4), generator=random) * 3
        return ids[0], list(ids[1:])


def split_parameters(model):
    """The tables' weights, and the other parameters."""
    kinds = nn.Embedding | nn.EmbeddingBag
    tables = {module.weight: None for module in model.modules() if isinstance(module, kinds)}
    return list(tables), [p for p in model.parameters() if p not in tables]


def sharded_and_plain(make_model, **options):
    """The ranks draw different weights, and the plain model has the first rank's."""
    torch.manual_seed(0)
    plain = make_model()
    model = copy.deepcopy(plain)
    for table in split_parameters(model)[0]:
        table.data += dist.get_rank()
    return model, embedding.shard(model, **options), plain


def backward_of_all_ranks(plain, step, ranks=None):
    size = dist.get_world_size()
    for rank in range(size) if ranks is None else ranks:
        (plain(*plain.batch(step, rank)) / size).backward()


def assert_same_weights(model, plain):
    embedding.unshard(model)
    assert list(model.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
