"""How the ranks agree on the engine between hosts."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from world import LAST, SIZE, fails, join, on_world, rank

pytestmark = [pytest.mark.layouts("2+2"), pytest.mark.engines("")]


def engines_in_use():
    names = set()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.add((thread / "comm").read_text().strip())
    return {engine for engine in ("ucx", "gloo") if f"stretto-{engine}" in names}


@pytest.mark.parametrize(
    ("last_ranks_settings", "engine"),
    [
        ({}, "ucx"),
        ({"STRETTO_NETWORK": "ucx"}, "ucx"),
        ({"STRETTO_NETWORK": "gloo"}, "gloo"),
        ({"UCX_NET_DEVICES": "missing0"}, "gloo"),
    ],
)
@on_world(joined=False)
def test_all_ranks_choose_one_engine(last_ranks_settings, engine):
    if rank() == LAST:
        os.environ.update(last_ranks_settings)
    join()
    dist.all_reduce(x := torch.ones(100_000))
    assert x.eq(SIZE).all()
    assert engines_in_use() == {engine}


@pytest.mark.parametrize(
    ("last_ranks_settings", "pattern"),
    [
        ({"STRETTO_NETWORK": "gloo"}, "STRETTO_NETWORK is gloo on rank 3, but ucx on rank 0"),
        ({"UCX_TLS": "missing"}, "rank 3 could not connect through UCX.*STRETTO_NETWORK=ucx"),
    ],
)
@on_world(joined=False)
def test_an_engine_that_is_asked_for_and_cannot_be_had_is_an_error_on_all(
    last_ranks_settings, pattern
):
    os.environ["STRETTO_NETWORK"] = "ucx"
    if rank() == LAST:
        os.environ.update(last_ranks_settings)
    with fails(pattern):
        join()


@on_world(joined=False)
def test_an_unknown_engine_is_refused():
    os.environ["STRETTO_NETWORK"] = "mpi"
    with pytest.raises(ValueError, match='STRETTO_NETWORK is "mpi", but must be ucx or gloo'):
        join()
