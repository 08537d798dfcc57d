"""Recording calls, and what the commands make of our record."""

import collections
import contextlib
import io
import json
import resource
import signal
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from chakra.schema.protobuf import et_def_pb2 as chakra
from chakra.src.third_party.utils import protolib
from embedding_model import loss_of, make_batch, make_tables
from perfetto.protos.perfetto.trace import perfetto_trace_pb2
from ranks import all_gather_single, finish, reduce_scatter_single, run, run_ranks, scripts
from torch import nn

from stretto import Stream, _cli, embedding, pipeline

SAMPLE = Path(__file__).parents[1] / "data/record-v1.tar.gz"
HOSTILE = '</script><img src=x onerror="document.title=1">'


def stretto(*words):
    """The status, the output and the errors."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        return _cli.main([str(word) for word in words]), out.getvalue(), err.getvalue()


def json_of(*words):
    return json.loads(stretto(*words, "--json")[1])


def every_call(rank, size):
    x, wide = torch.ones(3, 4), torch.ones(size * 3, 4)
    dist.all_reduce(x, dist.ReduceOp.MAX)
    dist.broadcast(x, 1)
    dist.reduce(x, 1)
    all_gather_single(wide, x)
    reduce_scatter_single(x, wide)
    dist.gather(x, [*wide.chunk(size)] if rank == 0 else None)
    dist.scatter(x, [*wide.chunk(size)] if rank == 0 else None)
    given = [peer + 1 for peer in range(size)]
    with Stream("side"):
        ids = torch.ones(sum(given), dtype=torch.int64)
        work = dist.all_to_all_single(
            ids.new_ones(size * (rank + 1)), ids, [rank + 1] * size, given, async_op=True
        )
    dist.barrier(dist.new_group(group_desc=HOSTILE))
    work.wait()
    if rank < 2:
        dist.send(x, 1, tag=5) if rank == 0 else dist.recv(x, 0, tag=5)


def counts_for(size):
    names = (
        "all_reduce broadcast reduce all_gather reduce_scatter gather scatter all_to_all barrier"
    )
    return dict.fromkeys(names.split(), size) | {"send": 1, "recv": 1}


@pytest.fixture
def record(tmp_path, monkeypatch):
    def run_recorded(size, body, name="trace", **options):
        with monkeypatch.context() as patch:
            patch.setenv("STRETTO_TRACE", str(tmp_path / name))
            patch.setenv("STRETTO_TRACE_MIB", "1")
            run_ranks(size, body, **options)
        return tmp_path / name

    return run_recorded


def timeline_of(path, tmp_path):
    """Each rank's calls, as (text, label)."""
    stretto("trace", "report", path, "-o", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text().split('id="data">')[1].split("</script>")[0]
    timeline = json.loads(text)["timeline"]
    return [
        [tuple(timeline["texts"][i] for i in bar[6:8]) for bar in rank["bars"]]
        for rank in timeline["ranks"]
    ]


def test_version_1_stays_readable(tmp_path):
    assert json_of("trace", "summary", SAMPLE)["calls"] == counts_for(2)
    assert stretto("doctor", SAMPLE)[0] == 0
    assert ('send(float32[12], to rank 1, tag 5) in group "default_pg"', "") in timeline_of(
        SAMPLE, tmp_path
    )[0]


def test_a_hidden_file_is_read_if_it_is_named(tmp_path):
    with tarfile.open(SAMPLE) as archive:
        (tmp_path / ".record").write_bytes(archive.extractfile(archive.next()).read())
    assert json_of("trace", "summary", tmp_path / ".record")["calls"]["all_reduce"] > 0


def test_a_damaged_rank_number_makes_up_no_rank(tmp_path):
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(tmp_path, filter="data")
    with next(tmp_path.glob("*/rank-1.stretto")).open("r+b") as file:
        file.seek(12)
        file.write((-5).to_bytes(4, "little", signed=True))
    found = json.loads(stretto("doctor", tmp_path, "--json")[1])
    assert "There is no file of rank 1." in found["verdict"]
    assert "its header is damaged" in found["notes"][0]


def test_runs_are_kept_apart_and_a_replay_makes_the_same_calls(record, tmp_path):
    record(2, lambda rank, size: dist.barrier())
    path = record(3, every_call)
    summary = json_of("trace", "summary", path)
    assert summary["calls"] == counts_for(3)
    assert "the latest of 2 runs" in summary["notes"][0]
    assert {row["operation"]: row["bytes"] for row in summary["by_operation"]}[
        "all_gather"
    ] == 3 * 144
    again = {"STRETTO_TRACE": str(tmp_path / "again"), "STRETTO_TRACE_MIB": "1"}
    command = ["replay", path, "--backend=stretto,gloo", "--paced", "--json"]
    done = run(sys.executable, "-m", "stretto", *command, env=again)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["calls"] == counts_for(3)
    first, second = (timeline_of(folder, tmp_path) for folder in (path, tmp_path / "again"))
    assert [*map(sorted, first)] == [*map(sorted, second)]


def test_one_ranks_trace_replays_only_where_calls_are_symmetric(record):
    def symmetric(rank, size):
        dist.all_reduce(torch.ones(5, dtype=torch.bfloat16), async_op=True)
        dist.gather(torch.ones(2), [torch.ones(2)] * size if rank == 2 else None, 2)

    done = run(
        sys.executable, "-m", "stretto", "replay", next(record(3, symmetric).glob("*/rank-1*"))
    )
    assert "All results on 3 ranks are right" in done.stdout, done.stderr
    status, _, errors = stretto("replay", next(record(3, every_call, "other").glob("*/rank-1*")))
    assert status == 1
    assert "its splits are uneven, so the trace of ranks 0, 2 is needed too" in errors


def test_a_replay_notices_a_wrong_result(record):
    broken = "import sys, torch.distributed as d, stretto._cli as c\n"
    broken += "d.reduce = lambda *a, **k: None; sys.exit(c.main())"
    done = run(sys.executable, "-c", broken, "replay", record(2, every_call))
    assert done.returncode == 1
    assert "rank 1 failed on stretto: call 3, reduce, gave a wrong result" in done.stderr


@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_a_replay_notices_one_element_from_the_wrong_rank(record, earlier_calls):
    def body(rank, size):
        for _ in range(earlier_calls):
            dist.barrier()
        dist.broadcast(torch.ones(1), 0)

    broken = "import sys, torch.distributed as d, stretto._cli as c; real = d.broadcast\n"
    broken += "d.broadcast = lambda x, group_src, **k: real(x, group_src=1, **k)\n"
    done = run(sys.executable, "-c", broken + "sys.exit(c.main())", "replay", record(2, body))
    assert "broadcast, gave a wrong result" in done.stderr


def test_the_ranks_of_a_replay_end_when_the_command_is_killed(record):
    killing = "import os, torch.distributed as d, stretto._cli as c; command = os.getpid()\n"
    killing += "d.barrier = lambda **k: os.kill(command, 9) if d.get_rank() == 0 else None\n"
    path = record(2, lambda rank, size: dist.barrier())
    # `run` returns only once the ranks have closed their standard error too.
    done = run(sys.executable, "-c", killing + "c.main()", "replay", path)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, "")


def test_pipelines_and_embeddings_label_their_calls_and_replay(record, tmp_path):
    def body(rank, size):
        stages = {s: nn.Linear(4, 4) for s in pipeline.stages("1f1b")}
        pipe = pipeline.Pipeline(stages, schedule="1f1b", microbatches=2, loss_fn=nn.MSELoss())
        pipe.step(torch.ones(4, 4), torch.ones(4, 4))
        tables = make_tables("mixed")
        bags = embedding.ShardedBags(tables)
        for step in range(3):
            loss_of(bags(make_batch(tables, step, rank))).backward()
        bags.flush()

    path = record(2, body)
    labels = {label.split(") ")[-1] for _, label in timeline_of(path, tmp_path)[0]}
    assert {"0F0", "0B1"} <= labels
    assert any(label.endswith("(sum): gradients") for label in labels)
    done = run(sys.executable, "-m", "stretto", "replay", path, "--backend=gloo,stretto", "--json")
    assert (
        json.loads(done.stdout or "{}").get("calls") == json_of("trace", "summary", path)["calls"]
    ), done.stderr


def test_the_doctor_reads_a_live_job_and_a_killed_one(tmp_path):
    code = """
        join()
        dist.all_reduce(torch.ones(3))
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
        time.sleep(100) if rank == 1 else dist.all_reduce(torch.ones(4))
    """

    def findings_once(ready):
        for _ in range(600):
            if ready(
                found := json.loads(stretto("doctor", tmp_path / "t", "--json")[1] or "{}").get(
                    "findings"
                )
            ):
                return found
            time.sleep(0.1)
        raise AssertionError(found)

    with scripts(tmp_path, code, STRETTO_TRACE=str(tmp_path / "t"), STRETTO_TRACE_MIB="1") as ranks:
        (finding,) = findings_once(bool)
        assert finding["ranks"] == [1]
        assert (
            'Rank 0 waited in group "default_pg", call 2: all_reduce(float32[4], sum), for'
            in finding["text"]
        )
        assert "still runs, and last called" in finding["text"]
        assert "time is left out: 1." in stretto("trace", "summary", tmp_path / "t")[1]
        ranks[1].send_signal(signal.SIGKILL)
        death = findings_once(lambda found: found[0]["kind"] == "death")[0]
        assert death["text"].startswith("Rank 1 was killed or crashed")
        assert 'Rank 1 last called group "default_pg", call 1' in death["text"]
        assert stretto("doctor", tmp_path / "t")[0] == 1


def test_the_doctor_finds_a_straggler_and_the_summary_its_exposed_time(record):
    def body(rank, size):
        pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        for _ in range(6):
            time.sleep(0.2 * (rank == 2))
            for pair in pairs[::-1]:
                dist.barrier(pair)

    path = record(3, body)
    (finding,) = json_of("doctor", path)["findings"]
    assert finding["text"].startswith("Rank 2 is a straggler: every other rank waited")
    assert "It came last to 5 of its 5 collectives" in finding["text"]
    waits = [row["exposed_seconds"] for row in json_of("trace", "summary", path)["by_rank"]]
    assert waits[0] > waits[2]


def test_a_call_that_is_waited_for_late_is_hidden(record):
    def body(rank, size):
        work = (
            dist.barrier(async_op=True)
            if rank == 0
            else time.sleep(0.3) or dist.barrier(async_op=True)
        )
        while not work.is_completed():
            time.sleep(0.01)
        work.wait()

    first = json_of("trace", "summary", record(2, body))["by_rank"][0]
    assert first["exposed_seconds"] == 0 < first["hidden_seconds"]


@pytest.mark.parametrize("trouble", ["no room", "not a folder"])
def test_a_record_that_cannot_be_kept_is_one_warning(tmp_path, trouble):
    (tmp_path / "not a folder").touch()
    code = f"""
        import resource
        resource.setrlimit({resource.RLIMIT_FSIZE}, (1 << 30, 1 << 30))
        join()
        dist.barrier(dist.new_group())
    """
    with scripts(
        tmp_path, code, 1, STRETTO_TRACE=str(tmp_path / trouble), STRETTO_TRACE_MIB="2048"
    ) as ranks:
        status, output = finish(ranks[0])
    assert (status, output.count("goes on without STRETTO_TRACE")) == (0, 1)
    assert not [*tmp_path.rglob("*.stretto")]


def test_exports_hold_every_call(tmp_path):
    for name in ("perfetto", "param"):
        assert stretto("trace", "export", SAMPLE, "--format", name, "-o", tmp_path / name)[0] == 0
    packets = perfetto_trace_pb2.Trace.FromString((tmp_path / "perfetto").read_bytes()).packet
    begun = [p.track_event for p in packets if p.track_event.type == p.track_event.TYPE_SLICE_BEGIN]
    assert collections.Counter(event.name for event in begun) == counts_for(2)
    assert {event.track_uuid for event in begun} <= {p.track_descriptor.uuid for p in packets}
    assert {p.track_descriptor.process.process_name for p in packets} == {"", "rank 0", "rank 1"}
    (uneven,) = (
        e
        for e in json.loads((tmp_path / "param/1.json").read_text())
        if e["comms"] == "all_to_allv"
    )
    assert (uneven["in_split"], uneven["out_split"], uneven["dtype"]) == ([1, 2], [2, 2], "long")


def chakra_nodes(path):
    nodes = []
    with path.open("rb") as file:
        assert protolib.decodeMessage(file, head := chakra.GlobalMetadata()) and head.version
        while protolib.decodeMessage(file, node := chakra.Node()):
            assert set(node.data_deps) <= {earlier.id for earlier in nodes}
            nodes.append(node)
    return nodes


def test_chakras_own_reader_loads_the_export(tmp_path):
    status, _, notes = stretto("trace", "export", SAMPLE, "--format", "chakra", "-o", tmp_path)
    assert status == 0
    assert "ASTRA-sim stops at these operations of the export: barrier, gather, reduce" in notes
    nodes = chakra_nodes(tmp_path / "trace.1.et")
    calls = [node for node in nodes if node.type not in (chakra.COMP_NODE, chakra.METADATA_NODE)]
    assert 2 * len(calls) == sum(counts_for(2).values())
    (reduced,) = ({a.name: a for a in node.attr} for node in calls if node.name == "all_reduce")
    assert reduced["comm_type"].int64_val == chakra.ALL_REDUCE
    assert reduced["comm_size"].int64_val > 0


def test_chakras_export_lists_its_groups_as_astra_sim_reads_them(record, tmp_path):
    def body(rank, size):
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(torch.ones(1), group=pair)
        dist.all_reduce(torch.ones(2))

    stretto("trace", "export", record(3, body), "--format", "chakra", "-o", tmp_path / "out")
    first, *nodes = chakra_nodes(tmp_path / "out/trace.2.et")
    assert (first.type, [*nodes[0].data_deps]) == (chakra.METADATA_NODE, [first.id])
    groups = {group["pg_name"]: group["ranks"] for group in json.loads(first.inputs.values[2:-2])}
    used = [a.string_val for node in nodes for a in node.attr if a.name == "pg_name"]
    assert [groups[name] for name in used] == [[0, 2], [0, 1, 2]]
    assert int(used[0]) > 0 == int(used[1])
