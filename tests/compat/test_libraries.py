"""Transformers, Accelerate, Lightning, DeepSpeed, TorchRec and torchft, unmodified."""

import json
import sys
import tempfile
from pathlib import Path

import namespaces
import pytest
import torch
from ranks import LOOPBACK, ROOT, run

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK]
STRETTO_RUN = [sys.executable, "-m", "stretto", "run", *LOOPBACK]
pytestmark = pytest.mark.timeout(900)


def output_of(*command, **options):
    done = run(*command, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("model", "ranks"),
    [("openai-community/gpt2", 2), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)],
)
def test_transformers_gives_the_tokens_of_one_process(model, ranks):
    def generate(*launcher):
        example = [ROOT / "examples/generate.py", f"--model={model}", "--backend=gloo", "--json"]
        return json.loads(output_of(*launcher, *example).splitlines()[-1])

    alone = generate(sys.executable)
    ours = generate(*STRETTO_RUN, f"--nproc-per-node={ranks}")
    assert len(set(alone["tokens"])) > 10
    assert ours["tokens"] == alone["tokens"]


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning", "deepspeed"])
def test_each_way_to_select_stretto_trains_as_on_gloo(tmp_path, framework):
    """The ways are those of the table in docs/pytorch.md."""

    def train(launcher, backend):
        folder = tempfile.mkdtemp(dir=tmp_path)
        client = HERE / f"{framework}_client.py"
        output_of(*launcher, "--nproc-per-node=2", client, folder, backend)
        return torch.load(f"{folder}/result.pt")

    gloo = train(TORCHRUN, "default")
    assert gloo.pop("backend") == "ProcessGroupGloo"
    assert gloo["losses"][-1] < gloo["losses"][0] / 2
    assert len(gloo["outputs"]) == 203
    for ours in (train(STRETTO_RUN, "default"), train(TORCHRUN, "stretto")):
        assert ours.pop("backend") == "Backend"
        torch.testing.assert_close(ours, gloo, rtol=0, atol=0)


def test_torchrec_gives_the_losses_of_gloo(tmp_path):
    def train(launcher, backend):
        output_of(*launcher, "--nproc-per-node=2", HERE / "torchrec_client.py", tmp_path, backend)
        return [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    on_gloo = train(TORCHRUN, "gloo")
    for launcher, backend in [(TORCHRUN, "stretto"), (STRETTO_RUN, "gloo")]:
        for gloo, ours in zip(on_gloo, train(launcher, backend), strict=True):
            assert (gloo["backend"], ours["backend"]) == ("ProcessGroupGloo", "Backend")
            assert ours["losses"] == gloo["losses"]
            for sharding in ("table_wise", "column_wise"):
                assert ours["losses"][sharding, "equal"][0] == pytest.approx(ours["unsharded"])


def test_sharded_bags_go_on_from_a_checkpoint_of_torchrecs(tmp_path):
    output_of(*TORCHRUN, "--nproc-per-node=2", HERE / "torchrec_checkpoint.py", tmp_path)


def test_torchft_goes_on_without_a_replica_and_takes_it_back(tmp_path):
    try:
        with namespaces.hosts(1) as (host,):
            client = [sys.executable, HERE / "torchft_client.py", tmp_path]
            output_of(*host.enter, *client, env={"PYTHONPATH": str(ROOT / "tools")})
    except namespaces.NotAllowedError as error:
        pytest.skip(str(error))

    def steps_of(replica, life):
        lines = (tmp_path / f"replica {replica}, life {life}").read_text().split("\n")[:-1]
        return {step: rest for step, *rest in map(json.loads, lines)}

    steady, first_life, second_life = steps_of(1, 0), steps_of(0, 0), steps_of(0, 1)
    assert steady[max(first_life) + 2][0] == 2 and steady[sorted(second_life)[-2]][0] == 3
    assert len({str(weights) for _, weights in steady.values()}) > 10
    for other in (steps_of(2, 0), first_life, second_life):
        common = other.keys() & steady.keys()
        assert common and all(other[step] == steady[step] for step in common)
