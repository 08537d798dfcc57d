"""What PyTorch's own tools record, and the commands' reading of it."""

import gzip
import json
import os
import pickle
import sys
import tarfile
import time
import zipfile

import pytest
import torch
import torch.distributed as dist
from ranks import run, run_ranks
from test_trace import counts_for, every_call, json_of, stretto
from torch import profiler


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    def body(rank, size):
        observer = profiler.ExecutionTraceObserver().register_callback(
            f"{folder}/nodes/{rank}.json"
        )
        with profiler.profile(execution_trace_observer=observer) as profile:
            every_call(rank, size)
        observer.unregister_callback()
        profile.export_chrome_trace(f"{folder}/kineto/{rank}.json")

    folder = tmp_path_factory.mktemp("profiled")
    for name in ("nodes", "kineto"):
        (folder / name).mkdir()
    run_ranks(2, body)
    return folder


def test_the_profiler_gets_nccls_fields(profiled):
    events = json.loads((profiled / "kineto/1.json").read_text())["traceEvents"]
    calls = [event["args"] for event in events if "Collective name" in event.get("args", {})]
    (uneven,) = (call for call in calls if call["Collective name"] == "all_to_allv")
    expected = {"dtype": "Long", "In msg nelems": 3, "Out msg nelems": 4, "Group size": 2}
    expected |= {
        "In split size": "[1, 2]",
        "Out split size": "[2, 2]",
        "Process Group Ranks": "[0, 1]",
    }
    assert uneven.items() >= (expected | {"Process Group Description": "default_pg"}).items()
    waits = [call for call in calls if call["Collective name"] == "wait"]
    assert len(waits) == len(calls) - len(waits) == 10
    assert uneven.get("Seq", 8) == 8
    nodes = json.loads((profiled / "nodes/1.json").read_text())["nodes"]
    (node,) = (n for n in nodes if "_allgather_base" in n["inputs"]["values"])
    assert (node["inputs"]["shapes"][0], node["outputs"]["shapes"][0]) == ([[3, 4]], [[6, 4]])


@pytest.mark.parametrize("kind", ["kineto", "nodes"])
def test_profiles_are_summarised_and_replayed(profiled, kind):
    assert json_of("trace", "summary", profiled / kind)["calls"] == counts_for(2)
    assert [
        f for f in json_of("doctor", profiled / kind)["findings"] if f["kind"] != "straggler"
    ] == []
    done = run(sys.executable, "-m", "stretto", "replay", profiled / kind, "--json")
    assert json.loads(done.stdout or "{}").get("calls") == counts_for(2), done.stderr


def test_packing_and_encoding_do_not_matter(profiled, tmp_path):
    expected = json_of("trace", "summary", profiled / "kineto")
    for rank, encoding in enumerate(["utf-16", "utf-8-sig"]):
        text = (profiled / f"kineto/{rank}.json").read_text().replace("\n", "\r\n")
        (tmp_path / "plain").mkdir(exist_ok=True)
        (tmp_path / f"plain/{rank}").write_bytes(gzip.compress(text.encode(encoding)))
    with (
        tarfile.open(tmp_path / "tar", "w:xz") as tar,
        zipfile.ZipFile(tmp_path / "zip", "w") as packed,
    ):
        for file in (tmp_path / "plain").iterdir():
            tar.add(file, f"../{file.name}")
            packed.write(file, f"deep/{file.name}")
    for name in ("plain", "tar", "zip"):
        assert json_of("trace", "summary", tmp_path / name) == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_what_precedes_a_torn_tail_is_used(profiled, tmp_path, pack):
    whole = pack((profiled / "nodes/0.json").read_bytes())
    (tmp_path / "torn").write_bytes(whole[: len(whole) * 3 // 4])
    summary = json_of("trace", "summary", tmp_path / "torn")
    assert 0 < sum(summary["calls"].values()) < 10
    assert "torn: it ends early" in summary["notes"][0]


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


def laughs():
    value = ["ha"]
    for _ in range(40):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"a,b\n1,2\n", "it is not a Stretto record"),
        (lambda: b'{"name": "package"}', "it is not a Stretto record"),
        (lambda: b"STRETTO\n", "it ends within its header"),
        (lambda: b'{"schema": "9.0", "nodes": []}', 'the unknown schema "9.0"'),
        (
            lambda: b'{"traceEvents": [{"ph": "X", "name": "gloo:all_reduce"}]}',
            "this trace in Chrome's format has no collective parameters",
        ),
        (lambda: b"[2026-11-04 09:05:40] step 18, loss 2.41\n", "it is not a Stretto record"),
        (lambda: b'[{"comms": "init", "pg_id": 0}]', "it is not a Stretto record"),
        (lambda: b'{"nodes": [{"name": "a"}], "links": []}', "it is not a Stretto record"),
        (lambda: pickle.dumps({"entries": [{"loss": 2.4}]}), "it is not a Stretto record"),
        (lambda: b"\x80\x02}r\xff\xff\xff\x7f.", "this pickle is damaged"),
        (lambda: b"\x80\x02]q\x00h\x00a.", "nested more than 64 deep"),
        (lambda: pickle.dumps(Exploit(), 2), "it refers to posix.mkdir"),
        (lambda: b'{"traceEvents": [{"ph": "X", "na', "it ends early, at byte 32"),
        (lambda: b'{"nodes": [' + b"[" * 10**6, "nested more than 64 deep"),
        (lambda: gzip.compress(b'{"nodes": [' + b" " * (40 << 20)), "an item of more than 32 MiB"),
        (
            lambda: gzip.compress(b'{"nodes": [') + 3 * gzip.compress((b" " * 2**20 + b"0,") * 64),
            "unpacks to more than 128 MiB",
        ),
        (lambda: pickle.dumps({"entries": [Exploit()]}), "it refers to posix.mkdir"),
        (lambda: pickle.dumps({"entries": laughs()}), "more than 64 times its size"),
    ],
)
def test_unusable_files_are_named_with_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "given").write_bytes(content())
    status, output, errors = stretto("doctor", "given")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith("stretto: given: ") and cause in errors
    assert not (tmp_path / "exploited").exists()


def dumps_of(tmp_path, body):
    """Of a Gloo job on 3 ranks, in which `body` leaves calls hanging."""

    def hang(rank, size):
        groups = [dist.new_group(group_desc=name) for name in ("dp", "tp")]
        dist.all_reduce(torch.ones(2))
        body(rank, *groups)
        c10d = torch._C._distributed_c10d
        for kind, dump in {"json": c10d._dump_fr_trace_json, "pickle": c10d._dump_fr_trace}.items():
            (tmp_path / kind).mkdir(exist_ok=True)
            (tmp_path / f"{kind}/trace_{rank}").write_bytes(dump())
        while len([*tmp_path.glob("pickle/*")]) < size:
            time.sleep(0.01)
        time.sleep(0.2)
        os._exit(0)

    run_ranks(3, hang, backend="gloo")
    (plain,), (with_stacks,) = (
        json_of("doctor", tmp_path / kind)["findings"] for kind in ("json", "pickle")
    )
    first_line, sites = with_stacks["text"].split("\n", 1)
    assert plain == with_stacks | {"text": first_line}
    assert "test_trace_formats.py:" in sites
    return plain


def test_a_hung_gloo_jobs_dumps_name_the_absent_rank(tmp_path):
    finding = dumps_of(
        tmp_path, lambda rank, *_: rank == 1 or dist.all_reduce(torch.ones(4), async_op=True)
    )
    assert finding["ranks"] == [1]
    assert finding["text"].startswith(
        'Ranks 0, 2 waited in group "default_pg", call 2: all_reduce(float32[4]), '
        "but rank 1 never arrived."
    )
    torn = tmp_path / "pickle/trace_0"
    torn.write_bytes(torn.read_bytes()[:-60])
    assert json_of("trace", "summary", torn)["calls"]["all_reduce"] >= 1
    (tmp_path / "json/trace_1").unlink()
    assert "the suspect is rank 1" in json_of("doctor", tmp_path / "json")["findings"][0]["text"]


def test_a_hung_gloo_jobs_dumps_show_a_mismatch(tmp_path):
    def body(rank, *_):
        (dist.all_reduce if rank else lambda x, **k: dist.broadcast(x, 1, **k))(
            torch.ones(4), async_op=True
        )

    assert (
        "rank 0 called broadcast(float32[4]), but ranks 1-2 called all_reduce"
        in dumps_of(tmp_path, body)["text"]
    )


def test_a_hung_gloo_jobs_dumps_show_a_cycle(tmp_path):
    def body(rank, *groups):
        for group in groups:
            dist.barrier(group)
        dist.all_reduce(torch.ones(4), group=groups[rank == 2], async_op=True)

    finding = dumps_of(tmp_path, body)
    assert (finding["kind"], finding["ranks"]) == ("cycle", [0, 2])


def test_a_healthy_gloo_job_with_a_subgroup_has_no_finding(tmp_path):
    def body(rank, size):
        group = dist.new_group([1, 2])
        if rank > 0:
            dist.barrier(group)
        dist.barrier()
        time.sleep(0.1)
        (tmp_path / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())

    run_ranks(3, body, backend="gloo")
    assert json_of("doctor", tmp_path)["findings"] == []
