import os
import signal
import sys
from pathlib import Path

import pytest

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
for name in (
    "REPLACE_GLOO",
    "TIMEOUT",
    "CMA",
    "LOOSE_DTYPES",
    "TRACE",
    "PRETEND_HOSTS",
    "NETWORK",
    "WATCH",
    "CUDA_KERNELS",
):
    os.environ.pop(f"STRETTO_{name}", None)
sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("examples", "tools")]


def pytest_sessionstart():
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Ranks are forked from this process, and inherit these imports.
    import torch._dynamo  # noqa: F401

    from stretto import _adapter, _backend, all_reduce  # noqa: F401

    _adapter.load()


ENGINES = ("ucx", "gloo")
CALLS = ("calls", "calls_layouts", "calls_coalescing", "calls_futures")
# Their tests run on one host and across hosts, unless they are marked `one_host`.
ALSO_ACROSS_HOSTS = (*CALLS, "clients", "streams", "pipeline_replicas", "embedding_loop")
# Their tests also run with every call forwarded, as on a GPU, unless they are marked otherwise.
ALSO_FORWARDED = (*CALLS, "clients")
FORWARDED = "forwarded to gloo"
# The tests in the folder `failures` run on each of these, or on those that their mark names.
LAYOUTS = {"one host": "", "2+2": "a,a,b,b", "3+1": "a,a,a,b", "a rank a host": "a,b,c,d"}


def on_each_engine(layouts, test):
    """Each layout of several hosts is run on both engines, or on those that the mark names."""
    mark = test.get_closest_marker("engines")
    return [
        pytest.param((hosts, engine), id=f"{name} on {engine}" if engine else name)
        for name, hosts in layouts.items()
        for engine in ((mark.args if mark else ENGINES) if hosts else [""])
    ]


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    name = metafunc.module.__name__.removeprefix("test_")
    if test.path.parent.name == "failures":
        mark = test.get_closest_marker("layouts")
        layouts = {name: LAYOUTS[name] for name in (mark.args if mark else LAYOUTS)}
    elif name in ALSO_ACROSS_HOSTS and not test.get_closest_marker("one_host"):
        layouts = {"one host": "", "hosts": "a,b,a,b"}
    else:
        return
    cases = on_each_engine(layouts, test)
    if name in ALSO_FORWARDED and not test.get_closest_marker("not_forwarded"):
        cases.append(pytest.param(("", FORWARDED), id=FORWARDED))
    metafunc.parametrize("_hosts", cases, indirect=True)


@pytest.fixture(autouse=True)
def _hosts(request, monkeypatch):
    hosts, engine = getattr(request, "param", ("", ""))
    if engine == FORWARDED:
        monkeypatch.setenv("TEST_FORWARD_TO_GLOO", "1")
    if hosts:
        monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)
        monkeypatch.setenv("STRETTO_NETWORK", engine)
