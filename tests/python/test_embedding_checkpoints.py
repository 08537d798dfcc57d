"""Saving and loading sharded tables."""

import copy
import itertools
import tarfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from embedding_model import RULES, all_weights, assert_close, loss_of, make_batch, make_tables
from ranks import ROOT, on_ranks, run_ranks
from recommenders import Sequences, assert_same_weights, sharded_and_plain
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from stretto import embedding

TABLES = make_tables("mixed")


def step(bags):
    """The same whatever the size, since every rank has one batch."""
    loss_of(bags(make_batch(TABLES, 1, 0))).backward()
    bags.optimizer.step()
    bags.optimizer.zero_grad()
    return all_weights(bags, TABLES)


def state_of(bags):
    return {"bags": bags, "optimizer": bags.optimizer}


@pytest.mark.parametrize("rule", [*RULES[1:], embedding.Adam(0.3, eps=1e-3)])
def test_a_checkpoint_loads_into_another_world_size_and_plan(tmp_path, rule):
    def save(rank, size):
        for sharding in ("mixed", "column"):
            bags = embedding.ShardedBags(make_tables(sharding), optimizer=rule)
            step(bags)
            assert {*bags.state_dict()} >= {"embedding_bags.sum.weight", "embeddings.none.weight"}
            dcp.save(state_of(bags), checkpoint_id=tmp_path / sharding)
            torch.save(step(bags), tmp_path / f"{sharding}{rank}.pt")

    def load(rank, size):
        for saved, sharding in itertools.product(("mixed", "column"), ("row", "column", None)):
            bags = embedding.ShardedBags(make_tables(sharding), optimizer=type(rule)(9, eps=1e-3))
            dcp.load(state_of(bags), checkpoint_id=tmp_path / saved)
            assert_close(step(bags), torch.load(tmp_path / f"{saved}0.pt"))

    run_ranks(2, save)
    run_ranks(3, load)


@pytest.mark.parametrize("blocking_stager", [False, True])
@on_ranks(3)
def test_an_asynchronous_save_has_the_tables_as_they_were(tmp_path, blocking_stager):
    bags, loaded = (embedding.ShardedBags(TABLES, optimizer=embedding.Adam(0.1)) for _ in range(2))
    saved, group = step(bags), dist.new_group()
    options = {"async_stager": dcp.staging.BlockingAsyncStager()} if blocking_stager else {}
    with warnings.catch_warnings(action="error"):
        done = dcp.async_save(
            state_of(bags), checkpoint_id=tmp_path, process_group=group, **options
        )
        after = step(bags)
        done.result()
        dcp.load(state_of(loaded), checkpoint_id=tmp_path)
    assert torch.equal(all_weights(loaded, TABLES), saved)
    assert torch.equal(step(loaded), after)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        adagrad = embedding.ShardedBags(TABLES, optimizer=RULES[1])
        dcp.load(state_of(adagrad), checkpoint_id=tmp_path)


@on_ranks(2)
def test_saving_one_ranks_part_warns_and_loads_only_on_that_rank(tmp_path):
    bags = embedding.ShardedBags(TABLES)
    kept, first = copy.deepcopy(bags.state_dict()), all_weights(bags, TABLES)
    second = step(bags)
    for name, state in (("first", kept), ("second", bags.state_dict())):
        with pytest.warns(UserWarning, match="only one rank's part"):
            torch.save(state, tmp_path / f"{name}{dist.get_rank()}")
    dist.barrier()
    for name, expected in (("first", first), ("second", second)):
        bags.load_state_dict(torch.load(tmp_path / f"{name}{dist.get_rank()}"))
        assert torch.equal(all_weights(bags, TABLES), expected)
    with pytest.raises(RuntimeError, match="is another rank's part"):
        bags.load_state_dict(torch.load(tmp_path / f"first{1 - dist.get_rank()}"))
    with pytest.raises(RuntimeError, match="one rank's part of a sharded table cannot be used"):
        bags.state_dict()["embedding_bags.mean.weight"].sum()


@pytest.mark.parametrize("sharding", ["table", "row", "column"])
@on_ranks(3)
def test_a_sharded_models_state_is_the_plain_models(tmp_path, sharding):
    model, bags, plain = sharded_and_plain(Sequences, sharding=sharding)
    assert list(bags.state_dict()) == ["items.weight", "positions.weight"]
    whole = state_dicts.StateDictOptions(full_state_dict=True)
    assert_close(state_dicts.get_model_state_dict(model, options=whole), plain.state_dict())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, file := tmp_path / f"{dist.get_rank()}.pt")
    assert_close(torch.load(file), plain.state_dict())
    other = Sequences()
    state_dicts.set_model_state_dict(model, other.state_dict(), options=whole)
    assert_same_weights(model, other)


@pytest.mark.parametrize("backend", ["stretto", "gloo"])
def test_a_subgroups_tables_are_saved_and_gathered_by_its_ranks_alone(tmp_path, backend):
    def body(rank, size):
        group = dist.new_group([1, 2])
        if rank > 0:
            torch.manual_seed(0)
            plain = Sequences()
            model = copy.deepcopy(plain)
            embedding.shard(model, group=group, sharding={"items": "row", "positions": "table"})
            state = model.state_dict()
            assert_close(state["positions.weight"].full_tensor(), plain.positions.weight)
            dcp.save(state, checkpoint_id=tmp_path, process_group=group)
            model.load_state_dict(Sequences().state_dict())
            dcp.load(
                {"items.weight": state["items.weight"]}, checkpoint_id=tmp_path, process_group=group
            )
            assert_close(embedding.unshard(model).items.weight, plain.items.weight)
        dist.barrier()

    run_ranks(3, body, backend=backend)


@pytest.mark.skipif(
    "strides" not in dcp.metadata.TensorProperties.__dataclass_fields__,
    reason="this PyTorch cannot read the metadata of the newer one that wrote the checkpoints",
)
def test_the_checkpoints_of_release_0_1_load(tmp_path):
    """The archive has what `state_of` gave on 3 ranks after a `step` with RULES[2], and the weights
    after one more. "parts" has each rank's own `torch.save`."""
    with tarfile.open(ROOT / "tests/data/embedding-checkpoints-0.1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")

    def load(rank, size):
        for sharding, update in itertools.product(("mixed", "column"), ("backward", "step")):
            folder, tables = tmp_path / sharding, make_tables(sharding)
            rule = embedding.RowwiseAdagrad(9, eps=1e-3)
            bags = embedding.ShardedBags(tables, optimizer=rule, update=update)
            dcp.load(state_of(bags), checkpoint_id=folder / "dcp")
            assert_close(step(bags), torch.load(folder / "next.pt"))
            for name, state in torch.load(folder / f"parts{rank}.pt", weights_only=False).items():
                state_of(bags)[name].load_state_dict(state)
            assert_close(step(bags), torch.load(folder / "next.pt"))

    run_ranks(3, load)
