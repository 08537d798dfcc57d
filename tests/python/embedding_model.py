"""Batches for the embedding tests, and what one process computes from them with nn.EmbeddingBag."""

import torch
import torch.distributed as dist
from torch.nn import functional

from stretto import embedding

SHARDINGS = ["table", "row", "column", "replicated"]
RULES = [
    embedding.SGD(0.5),
    embedding.Adagrad(0.3, eps=1e-3),
    embedding.RowwiseAdagrad(0.3, eps=1e-3),
]


def make_tables(sharding=None, prefix=""):
    """With "mixed", each table has another sharding."""
    shapes = [
        ("sum", 41, 16, "sum", ["sum", "again"]),
        ("mean", 23, 7, "mean", None),
        ("none", 9, 2, None, None),
        ("weighted", 2, 33, "sum", None),
    ]
    return [
        embedding.Table(
            prefix + name,
            rows=rows,
            dim=dim,
            pooling=pooling,
            features=features and [prefix + feature for feature in features],
            sharding=SHARDINGS[number] if sharding == "mixed" else sharding,
        )
        for number, (name, rows, dim, pooling, features) in enumerate(shapes)
    ]


def make_batch(tables, step, rank, samples=None):
    """Its size differs by rank and step, and is sometimes zero."""
    random = torch.Generator().manual_seed(100 * step + rank)
    samples = (3 * step + 2 * rank + 1) % 7 if samples is None else samples
    batch = {}
    for table in tables:
        for feature in table.features:
            lengths = torch.randint(4, (samples,), generator=random)
            ids = torch.randint(table.rows, (int(lengths.sum()),), generator=random)
            weights = [torch.rand(len(ids), generator=random)] * ("weighted" in feature)
            batch[feature] = (ids, lengths, *weights)
    return batch


def loss_of(pooled):
    return sum((rows + torch.arange(rows.shape[1])).sin().sum() for rows in pooled.values())


class Unsharded:
    def __init__(self, bags, tables, rule):
        self.tables, self.rule, self.lr = tables, rule, rule.lr
        self.weights = {t.name: bags.full_weight(t.name).double() for t in tables}
        self.squares = dict.fromkeys(self.weights, 0)

    def __call__(self, batch, weights=None):
        pooled = {}
        for table in self.tables:
            weight = (weights or self.weights)[table.name]
            for feature in table.features:
                ids, lengths, *scales = batch[feature]
                if table.pooling is None or len(lengths) == 0:
                    pooled[feature] = weight[ids]
                    continue
                pooled[feature] = functional.embedding_bag(
                    ids,
                    weight,
                    lengths.cumsum(0) - lengths,
                    mode=table.pooling,
                    per_sample_weights=scales[0].double() if scales else None,
                )
        return pooled

    def update(self, batches, read=None, loss=loss_of):
        """`batches` are those of the ranks that have a gradient; `read` the weights they saw."""
        leaves = {name: w.clone().requires_grad_() for name, w in (read or self.weights).items()}
        (sum(loss(self(batch, leaves)) for batch in batches) / dist.get_world_size()).backward()
        self.weights = dict(self.weights)
        for name, leaf in leaves.items():
            step = leaf.grad
            if isinstance(self.rule, embedding.Adagrad):
                by_row = isinstance(self.rule, embedding.RowwiseAdagrad)
                self.squares[name] += step.square().mean(1, True) if by_row else step.square()
                step = step / (self.squares[name].sqrt() + self.rule.eps)
            self.weights[name] = self.weights[name] - self.lr * step

    def check_outputs(self, pooled, batch, read=None):
        assert_close(dict(pooled), self(batch, read))

    def check_weights(self, bags):
        assert_close({name: bags.full_weight(name) for name in self.weights}, self.weights)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4, check_dtype=False)


def all_batches(tables, step):
    return [make_batch(tables, step, rank) for rank in range(dist.get_world_size())]


def all_weights(bags, tables):
    return torch.cat([bags.full_weight(table.name).flatten() for table in tables])
