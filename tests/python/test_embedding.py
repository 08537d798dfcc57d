import gzip
import json
import sys

import criteo
import pytest
import torch
import torch.distributed as dist
from dlrm import area_under_curve
from embedding_model import (
    RULES,
    SHARDINGS,
    Unsharded,
    all_batches,
    all_weights,
    assert_close,
    loss_of,
    make_batch,
    make_tables,
)
from ranks import LOOPBACK, ROOT, on_ranks, run, run_ranks
from torch import nn

from stretto import embedding


@pytest.mark.parametrize(("size", "backend"), [(1, "stretto"), (2, "gloo"), (3, "stretto")])
def test_every_sharding_trains_like_one_embedding_bag(size, backend):
    def train(sharding, rule):
        torch.manual_seed(0)
        tables = make_tables(sharding)
        bags = embedding.ShardedBags(tables, optimizer=rule)
        first, model = all_weights(bags, tables), Unsharded(bags, tables, rule)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(bags.optimizer, 0.8)
        for step in range(5):
            batches = all_batches(tables, step)
            pooled = bags(batches[dist.get_rank()])
            model.check_outputs(pooled, batches[dist.get_rank()])
            loss_of(pooled).backward()
            scheduler.step()
            model.update(batches)
            model.lr *= 0.8
        model.check_weights(bags)
        return first, all_weights(bags, tables)

    def body(rank, size):
        for rule in RULES:
            runs = [train(sharding, rule) for sharding in [*SHARDINGS, None, "mixed", "mixed"]]
            assert all(torch.equal(first, runs[0][0]) for first, _ in runs)
            assert torch.equal(runs[-1][1], runs[-2][1])

    run_ranks(size, body, backend=backend)


@on_ranks(2)
def test_initial_values_can_be_given_and_do_not_depend_on_the_sharding():
    def weights(init, sharding):
        table = embedding.Table("t", rows=70_000, dim=64, init=init, sharding=sharding)
        return embedding.ShardedBags([table]).full_weight("t")

    torch.manual_seed(0)
    given = torch.randn(70_000, 64)
    drawn = weights(nn.init.normal_, "table")
    assert abs(drawn.std() - 1) < 0.01
    assert abs(weights(None, "row").abs().max() * 70_000**0.5 - 1) < 0.01
    for sharding in SHARDINGS:
        assert torch.equal(weights(given, sharding), given)
        assert torch.equal(weights(nn.init.normal_, sharding), drawn)


@on_ranks(2)
def test_learned_weights_get_their_gradient():
    tables = make_tables("row")
    bags = embedding.ShardedBags(tables, optimizer=RULES[0])
    model = Unsharded(bags, tables, RULES[0])
    batches = all_batches(tables, 1)
    batch = batches[dist.get_rank()]
    weights = batch["weighted"][2].requires_grad_()
    (expected,) = torch.autograd.grad(loss_of(model(batch)), weights)
    loss_of(bags(batch)).backward()
    assert_close(weights.grad, expected)
    model.update(batches)
    model.check_weights(bags)


@on_ranks(3)
def test_modules_may_be_reached_in_any_order_or_left_unused():
    rank, sets = dist.get_rank(), [make_tables("mixed", prefix) for prefix in "ab"]
    modules = [embedding.ShardedBags(tables, optimizer=RULES[2]) for tables in sets]
    models = [Unsharded(*pair, RULES[2]) for pair in zip(modules, sets, strict=True)]
    for step in range(6):
        order = [0, 1] if (rank + step) % 2 else [1, 0]
        pooled = {m: modules[m](make_batch(sets[m], step, rank)) for m in order}
        sum(loss_of(pooled[m]) for m in order if (rank, m) != (step % 3, step % 2)).backward()
        for m, model in enumerate(models):
            batches = enumerate(all_batches(sets[m], step))
            model.update([batch for r, batch in batches if (r, m) != (step % 3, step % 2)])
    for bags in modules:
        bags.flush()
    for bags, model in zip(modules, models, strict=True):
        model.check_weights(bags)


@pytest.mark.parametrize("rule", RULES)
@on_ranks(2)
def test_one_backward_is_one_update_whichever_lookups_it_reaches(rule):
    tables, rank = make_tables("mixed"), dist.get_rank()
    bags = embedding.ShardedBags(tables, optimizer=rule)
    model = Unsharded(bags, tables, rule)
    losses = {step: loss_of(bags(make_batch(tables, step, rank))) for step in (1, 3, 4)}
    used = [(1, 3), (3, 4)]
    sum(losses[step] for step in used[rank]).backward()
    model.update([make_batch(tables, step, r) for r in range(2) for step in used[r]])
    model.check_weights(bags)


@pytest.mark.parametrize(
    ("feature", "words"),
    [
        (([41], [1]), 'feature "again" has the id 41, but table "sum" has rows 0 to 40'),
        (([-1], [1]), "has the id -1"),
        (([1, 2], [1, 2]), "has lengths that add up to 3, but 2 ids"),
        (([1, 2], [0, 1]), "if these are offsets, pass their differences"),
        (([1], [2, -1]), "has the negative length -1"),
        (([1], [1], [1.0, 2.0]), "has 2 weights, but 1 ids"),
        (([1.0], [1]), "needs its ids as a vector of integers"),
        (None, 'feature "again" is missing'),
    ],
)
@on_ranks(2)
def test_a_bad_batch_raises_on_every_rank_and_changes_nothing(feature, words):
    tables = make_tables("mixed")
    bags = embedding.ShardedBags(tables, optimizer=RULES[1])
    model = Unsharded(bags, tables, RULES[1])
    batch = make_batch(tables, 1, dist.get_rank())
    bad = {"again": feature and tuple(map(torch.tensor, feature))} if dist.get_rank() else {}
    with pytest.raises(ValueError, match=f"rank 1's batch.*{words}"):
        loss_of(bags(batch | bad)).backward()
    model.check_weights(bags)
    loss_of(bags(batch)).backward()
    model.update(all_batches(tables, 1))
    model.check_weights(bags)


@on_ranks(2)
def test_a_rank_that_reads_no_output_of_a_bad_batch_raises_at_its_next_call():
    table = embedding.Table("t", rows=2, dim=1, init=torch.zeros(2, 1))
    bags = embedding.ShardedBags([table], optimizer=embedding.SGD(2))
    good, bad = ({"t": (torch.tensor([number]), torch.tensor([1]))} for number in (1, 99))
    pooled = bags(bad)
    with pytest.raises(ValueError, match="has the id 99"):
        pooled["t"] if dist.get_rank() == 0 else bags(good)
    for _ in range(2 - dist.get_rank()):
        bags(good)["t"].sum().backward()
    assert bags.full_weight("t").tolist() == [[0], [-3]]


@on_ranks(2)
def test_mistakes_in_making_or_calling_it_are_named():
    with pytest.raises(ValueError, match=r"rank 1 has .*11.* where the first rank has .*10"):
        embedding.ShardedBags([embedding.Table("t", rows=10 + dist.get_rank(), dim=4)])
    with pytest.raises(ValueError, match='table "t" is listed twice'):
        embedding.ShardedBags([embedding.Table("t", rows=10, dim=4)] * 2)
    with pytest.raises(dist.DistBackendError, match="MiB for this rank's tables"):
        embedding.ShardedBags([embedding.Table("t", rows=4 * 10**9, dim=10**6, sharding="table")])
    tables = make_tables()
    bags = embedding.ShardedBags(tables)
    with (
        pytest.raises(dist.DistBackendError, match="in the same grad mode"),
        torch.set_grad_enabled(dist.get_rank() == 0),
    ):
        for step in range(2):
            bags(make_batch(tables, step, 0))["sum"]


def criteo_lines(count):
    """The label follows from the first categorical cell."""
    return [
        [str(i % 2), str(i % 9), "", "-1", *["3"] * 10, f"0{i % 2}ab", "", *["68fd1e64"] * 24]
        for i in range(count)
    ]


HEADER = ["Label", *(f"I{i + 1}" for i in range(13)), *(f"C{i + 1}" for i in range(26))]


def test_criteo_files_read_alike_however_they_were_saved(tmp_path):
    def read(lines, separator, pack=str.encode):
        (tmp_path / "f").write_bytes(pack("".join(separator.join(x) + "\r\n" for x in lines)))
        return vars(criteo.read(tmp_path / "f", rows=1000, most=10))

    lines = criteo_lines(4)
    clean = read(lines, "\t")
    assert clean["labels"].tolist() == [0, 1, 0, 1]
    assert clean["dense"][3, :4].expm1().round().tolist() == [3, 0, 0, 3]
    assert clean["ids"][0, 0] == clean["ids"][2, 0] != clean["ids"][1, 0]
    assert (clean["ids"][:, 1] == -1).all()
    with_id = [["Id", *HEADER], *([str(i), *line] for i, line in enumerate(lines)), []]
    for saved in (
        read(lines, "\t", lambda text: gzip.compress(text.encode())),
        read(with_id, ",", lambda text: text.encode("utf-8-sig")),
        read(with_id[1:], ";", lambda text: text.encode("utf-16")),
        read([["Clicks"], [], *(line[::-1] for line in [HEADER, *lines])], ","),
    ):
        torch.testing.assert_close(saved, clean)
    with pytest.raises(ValueError, match=r"line 2 has 39 cells"):
        read([lines[0], lines[1][1:]], ",")
    with pytest.raises(ValueError, match=r"has no column Label"):
        read([["Id", *HEADER[1:]], *lines], ",")


def test_auc_counts_ties_as_half():
    scores, labels = torch.tensor([0.1, 0.4, 0.4, 0.8]), torch.tensor([0.0, 0, 1, 1])
    assert area_under_curve(scores, labels) == 3.5 / 4


@pytest.mark.parametrize("with_file", [True, False])
def test_the_dlrm_example_learns(tmp_path, with_file):
    file = tmp_path / "clicks.tsv"
    file.write_text("\n".join(map("\t".join, criteo_lines(3001))))
    launcher = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2"]
    done = run(*launcher, ROOT / "examples/train_dlrm.py", *[file] * with_file, "--samples=20000")
    assert done.returncode == 0, done.stderr
    assert ("generated" in done.stderr) != with_file
    assert json.loads(done.stdout)["auc"] > (0.99 if with_file else 0.6)


@on_ranks(2)
def test_a_batch_that_is_bad_for_two_modules_raises_once_and_frozen_tables_stay():
    first, second = (embedding.ShardedBags([embedding.Table("t", rows=5, dim=2)]) for _ in range(2))
    good, bad = ({"t": (torch.tensor([number]), torch.tensor([1]))} for number in (1, 99))
    with pytest.raises(ValueError, match="has the id 99"):
        [first(bad), second(bad)][0]["t"]
    before = [bags.full_weight("t") for bags in (first, second.requires_grad_(False))]
    (first(good)["t"] + second(good)["t"]).sum().backward()
    assert not torch.equal(first.full_weight("t"), before[0])
    assert torch.equal(second.full_weight("t"), before[1])
