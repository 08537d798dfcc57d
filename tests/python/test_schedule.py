"""The schedule commands, and their files in PyTorch's hands."""

import copy
import json
import sys
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from pipeline_model import batch, layers, piped, unsplit
from ranks import LOOPBACK, ROOT, on_ranks, run
from torch.distributed.pipelining import PipelineStage, schedules
from torch.nn import functional

from stretto import _core, pipeline


def schedule(*words, **options):
    return run(sys.executable, "-m", "stretto", "schedule", *words, **options)


def test_build_check_and_show(tmp_path):
    size = ["--ranks", 8, "--microbatches", 24, "--costs", "18.522,18.086,9.337,0.601"]
    figures = json.loads(schedule("build", "zb-h2", *size, "--json").stdout)
    assert (round(figures["bubble_rate"], 4), figures["peak_memory"]) == (0.1083, 15)
    file = tmp_path / "plan.csv"
    file.write_text(schedule("build", "zb-h2", *size).stdout)
    checked = json.loads(schedule("check", file, *size[4:], "--json").stdout)
    assert checked["makespan"] == figures["makespan"]
    assert "rank 7 ." in schedule("show", "-", input=file.read_text()).stdout
    labels = ElementTree.fromstring(schedule("show", file, "--svg").stdout).itertext()
    assert set(file.read_text().replace("\n", ",").split(",")[:-1]) <= set(labels)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_file_reads_the_same_in_any_encoding(tmp_path, encoding):
    file = tmp_path / "plan.csv"
    long = pipeline.Schedule.build("zbv", ranks=4, microbatches=12).csv()
    for text, clean in {
        "0F0,0B0": "0F0,0B0\n",
        "0F0\xa0\t0B0\r\n\x1a": "0F0,0B0\n",
        "Plan für März\r\n0F0;\xa00B0\r\n": "0F0,0B0\n",
        long: long,
    }.items():
        file.write_bytes(text.encode(encoding))
        assert pipeline.Schedule.read(file).csv() == clean, text


def test_invisible_characters_are_ignored_and_workbooks_refused(tmp_path):
    assert pipeline.Schedule("\ufeff0F0\u200b,0B0").csv() == "0F0,0B0\n"
    (file := tmp_path / "plan.xlsx").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="save it as CSV"):
        pipeline.Schedule.read(file)


def test_schedules_need_no_pytorch():
    code = (
        "import sys, stretto; stretto.pipeline.Schedule('0F0,0B0'); print('torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", code).stdout == "False\n"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("check -", 1, "standard input: rank 0, cell 2 (0W0): W before I"),
        ("check /dev/zero", 1, "larger than 128 MiB"),
        ("show missing.csv", 2, "missing.csv: No such file"),
        ("build zb --ranks 2 --microbatches 2", 2, "the kinds are gpipe, 1f1b"),
        ("build auto --ranks 2 --microbatches 99999999999", 2, "1 to 65536 microbatches"),
        ("build auto --ranks 2 --microbatches 2 --memory 0.5", 2, "at least 1"),
        ("build auto --ranks 2 --microbatches 2 --costs 1,nan,1", 2, "not nan"),
        ("build auto --ranks 3 --microbatches 2 --costs 1,1,1/2,2,2", 2, "costs for 2 stages"),
        ("build gpipe --ranks 2 --microbatches 8 --memory 4", 2, "needs a memory of 8"),
    ],
)
def test_a_mistake_gets_one_line(words, status, message):
    done = schedule(*words.split(), input="0F0,0W0,0I0")
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert message in done.stderr


@pytest.mark.parametrize("transfers", [False, True])
@on_ranks(2)
def test_pytorch_runs_what_we_write(tmp_path, transfers):
    x, target = batch(10)
    for kind in _core.SCHEDULE_KINDS:
        ours = pipeline.Schedule.build(kind, ranks=2, microbatches=5)
        file = tmp_path / f"{dist.get_rank()}.csv"
        file.write_text(ours.csv(transfers=transfers))
        reference, mine = layers(ours.simulate()["stages"]), pipeline.stages(file)
        modules, cpu = copy.deepcopy(reference), torch.device("cpu")
        stages = [PipelineStage(modules[s], s, len(modules), cpu) for s in mine]
        theirs = schedules._PipelineScheduleRuntime(stages, 5, loss_fn=functional.mse_loss)
        theirs._load_csv(str(file), "compute_comms" if transfers else "compute_only")
        theirs.step(*[x] * (0 in mine), target=target)
        unsplit(reference, x, target)
        for stage in mine:
            torch.testing.assert_close(
                modules[stage][0].weight.grad, reference[stage][0].weight.grad
            )


@on_ranks(2)
def test_we_run_what_pytorch_writes(tmp_path):
    x, target = batch(8)
    kinds = {"Interleaved1F1B": "interleaved", "InterleavedZeroBubble": "interleaved"}
    for name, placement in (kinds | {"ZBVZeroBubble": "zbv", "DualPipeV": "zbv"}).items():
        reference, cpu = layers(4), torch.device("cpu")
        stages = [PipelineStage(reference[s], s, 4, cpu) for s in pipeline.stages(placement)]
        theirs = schedules.get_schedule_class(name)(stages, 4, loss_fn=functional.mse_loss)
        for form in ("compute_only", "compute_comms"):
            file = tmp_path / f"{dist.get_rank()}.csv"
            theirs._dump_csv(str(file), form)
            loss = piped(layers(4), file).step(x, target)
            torch.testing.assert_close(loss, unsplit(reference, x, target))


def test_the_example_learns():
    command = ["run", "--nproc-per-node", 2, *LOOPBACK, ROOT / "examples/train_pipeline.py"]
    done = run(sys.executable, "-m", "stretto", *command, "--steps", 25)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["loss"] < 4


def test_auto_beats_the_published_search_on_a_deep_pipeline():
    # The search of Qi et al., "Zero Bubble Pipeline Parallelism", gives 0.00376 here.
    model = {"costs": (10.419, 10.207, 7.715, 0.408), "weight_memory": 0.4324}
    schedule = pipeline.Schedule.build("auto", ranks=32, microbatches=96, memory=64, **model)
    figures = schedule.simulate(**model)
    assert figures["bubble_rate"] < 0.00376 and figures["peak_memory"] <= 64
