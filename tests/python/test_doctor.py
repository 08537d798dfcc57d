"""The doctor's verdict on flight-recorder dumps and on Stretto's record."""

import json
import os
import pickle
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from hung_job import KINDS, Job, hung_job
from ranks import ROOT, finish, run_ranks, scripts
from test_trace import stretto

SHAPES = [(4, 1, 1), (1, 1, 4), (2, 2, 2), (4, 3, 2), (1, 6, 3), (2, 4, 4), (8, 2, 3)]
FORMS = [{}, {"only_unfinished": True}, {"ring": 23}, {"only_unfinished": True, "as_json": True}]


def diagnosis_of(path):
    """Also checks that the verdict, the findings and the status agree."""
    status, output, _ = stretto("doctor", path, "--json")
    found = json.loads(output)
    named = {rank for finding in found["findings"] for rank in finding["ranks"]}
    assert sorted(named) == found["suspects"]
    assert named.isdisjoint(found["waiting"])
    assert status == (found["outcome"] != "healthy")
    assert stretto("doctor", path)[1].startswith(found["verdict"])
    return found


def write(folder, dumps, name="trace_{}"):
    for rank, dump in dumps.items() if isinstance(dumps, dict) else enumerate(dumps):
        (folder / name.format(rank)).write_bytes(pickle.dumps(dump))
    return folder


def entry(number, state="scheduled", name="all_reduce", group="0", **fields):
    sizes = {"input_sizes": [[4]], "output_sizes": [[4]], "input_dtypes": ["Float"]}
    return {
        "record_id": number - 1,
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else f"group {group}"),
        "collective_seq_id": number,
        "profiling_name": name if ":" in name else f"nccl:{name}",
        "time_created_ns": 10**18 + number,
        "state": state,
        "retired": state == "completed",
        **sizes,
        **fields,
    }


def dump(size, entries, status=None, **groups):
    ranks = {"0": range(size)} | {name[1:]: members for name, members in groups.items()}
    config = {
        name: {"desc": "default_pg" if name == "0" else f"group {name}", "ranks": str([*members])}
        for name, members in ranks.items()
    }
    keys = ("last_enqueued_collective", "last_completed_collective")
    rows = {name: dict(zip(keys, row, strict=True)) for name, row in (status or {}).items()}
    return {"version": "2.10", "pg_config": config, "pg_status": rows, "entries": entries}


@pytest.mark.parametrize("seeds", [range(first, first + 70) for first in (0, 70, 140)], ids=str)
def test_the_suspects_are_the_faulty_ranks_that_the_dumps_show(tmp_path, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        kinds = chance.sample([*KINDS, "frozen", "dead"], chance.randint(1, 2))
        job = hung_job(seed, chance.choice(SHAPES), kinds)
        found = diagnosis_of(job.write_dumps(tmp_path / str(seed), **chance.choice(FORMS)))
        assert found["suspects"] == job.shown() != [], (seed, job.faults, found["verdict"])


@pytest.mark.parametrize(
    ("kinds", "form"),
    [(["frozen", "gpu"], FORMS[1]), (["mismatch", "dead"], FORMS[2]), (["order"], FORMS[3])],
)
def test_a_thousand_ranks(tmp_path, kinds, form):
    job = hung_job(1, (8, 16, 8), kinds)
    found = diagnosis_of(job.write_dumps(tmp_path, **form))
    assert found["suspects"] == job.shown() == sorted(job.faults)
    assert len(found["waiting"]) == 1024 - len(kinds)
    assert len(stretto("doctor", tmp_path)[1]) < 2500


@pytest.mark.parametrize("form", FORMS[::2])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_healthy_job_has_no_finding(tmp_path, shape, form):
    assert diagnosis_of(Job(*shape).run().write_dumps(tmp_path, **form))["outcome"] == "healthy"


def test_many_causes_are_all_suspects_and_the_text_counts_what_it_leaves_out(tmp_path):
    pairs = {rank: {f"g{rank // 2 + 1}": [rank // 2 * 2, rank // 2 * 2 + 1]} for rank in range(40)}
    calls = [[entry(1, group=str(rank // 2 + 1))] * (rank % 2) for rank in range(40)]
    found = diagnosis_of(write(tmp_path, [dump(40, calls[r], **pairs[r]) for r in range(40)]))
    assert found["suspects"] == [*range(0, 40, 2)]
    assert found["findings"][0]["text"].endswith("which are not shown: 12.")


def test_a_rank_that_is_past_a_call_is_not_absent_from_it(tmp_path):
    dumps = [dump(2, [entry(5)], {"0": (5, 4)}), dump(2, [], {"0": (5, 5)})]
    found = diagnosis_of(write(tmp_path, dumps))
    assert found["suspects"] == [0]
    assert "call 5: all_reduce(float32[4]), which rank 1 finished" in found["findings"][0]["text"]


def test_a_minority_that_is_past_a_call_makes_no_suspects_of_the_majority(tmp_path):
    dumps = [dump(4, [entry(5)], {"0": (5, 4)})] * 3 + [dump(4, [entry(6)], {"0": (6, 5)})]
    found = diagnosis_of(write(tmp_path, dumps))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])


def test_the_counters_alone_name_the_absent_rank(tmp_path):
    dumps = [dump(3, [], {"0": (700 + 3 * (rank != 1), 700)}) for rank in range(3)]
    found = diagnosis_of(write(tmp_path, dumps))
    assert found["suspects"] == [1]
    assert "Rank 1 has no unfinished call." in found["findings"][0]["text"]


def test_counters_of_transfers_are_not_taken_for_those_of_collectives(tmp_path):
    dumps = [dump(2, [entry(9)], {"0": (9, 5000)}), dump(2, [], {"0": (5000, 5000)})]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [1]


def test_a_rank_that_never_started_what_the_others_have_is_the_suspect(tmp_path):
    dumps = [dump(3, [entry(1, "scheduled" if r == 2 else "started"), entry(2)]) for r in range(3)]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [2]


def test_a_call_that_an_abort_has_ended_still_counts_as_stuck(tmp_path):
    aborted = {"timeout_ms": 1000, "time_discovered_completed_ns": 10**18 + 2 * 10**9}
    dumps = [dump(2, [entry(1, "completed", **aborted)]), dump(2, [])]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [1]


def test_the_parts_of_finished_batches_in_a_dump_of_unfinished_calls_are_not_stuck(tmp_path):
    def dump_of(rank):
        name = "recv 1<-0" if rank else "send 0->1"
        batches = [
            entry(0, name=name, group="1", is_p2p=True, p2p_seq_id=n, record_id=2 * n)
            for n in (7, 8)
        ]
        stuck = [entry(30, record_id=20)] * (rank == 0)
        return dump(2, batches + stuck, {"0": (30 - rank, 29), "1": (8, 8)}, g1=[0, 1])

    assert diagnosis_of(write(tmp_path, [dump_of(0), dump_of(1)]))["suspects"] == [1]


def transfer(name, number, state="scheduled", collectives=0):
    return entry(collectives, state, name, is_p2p=True, p2p_seq_id=number, record_id=0)


def test_a_transfer_is_not_finished_by_a_collective_of_the_same_number(tmp_path):
    stuck = transfer("recv 0<-1", 5, collectives=5) | {"record_id": 9}
    dumps = [dump(2, [stuck], {"0": (5, 5)}), dump(2, [], {"0": (5, 5)})]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [1]


def test_a_batch_that_waits_for_one_transfer_is_not_stalled_in_its_other(tmp_path):
    batch = [transfer(name, 1) for name in ("send 0->1", "recv 0<-1", "coalesced")]
    batch = [each | {"record_id": i} for i, each in enumerate(batch)]
    dumps = [dump(2, batch), dump(2, [transfer("recv 1<-0", 1, "completed")])]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [1]


def test_a_root_that_waits_for_a_rank_without_a_dump_is_no_suspect(tmp_path):
    dumps = [
        dump(4, [entry(1, "completed" if rank else "scheduled", "gather")]) for rank in range(3)
    ]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [3]


def test_without_counters_a_majority_that_lists_nothing_proves_nothing(tmp_path):
    dumps = [dump(4, [entry(5)] * (rank == 2)) for rank in range(4)]
    assert diagnosis_of(write(tmp_path, dumps))["outcome"] == "inconclusive"


def test_a_rank_that_came_after_the_timeout_is_the_suspect(tmp_path):
    calls = [entry(1, timeout_ms=1000, time_created_ns=10**18 + late * 10**9) for late in (0, 3, 0)]
    assert diagnosis_of(write(tmp_path, [dump(3, [call]) for call in calls]))["suspects"] == [1]


def test_a_call_that_a_full_ring_has_overwritten_is_not_taken_for_finished(tmp_path):
    # Ranks 0 and 1 wait for rank 2 in the world's call 2, and have run ahead in their own group.
    ahead = [entry(number, group="1") | {"record_id": 1 + number} for number in (1, 2)]
    calls = [ahead[1:], [entry(1, "completed"), entry(2), *ahead], [entry(1, "completed")]]
    dumps = [dump(3, calls[rank], **({"g1": [0, 1]} if rank < 2 else {})) for rank in range(3)]
    assert diagnosis_of(write(tmp_path, dumps))["suspects"] == [2]


def test_a_stray_file_makes_no_suspects(tmp_path):
    healthy = dump(2, [entry(1, "completed")])
    found = diagnosis_of(write(tmp_path, dict.fromkeys([0, 1, 500], healthy)))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])
    assert "its name says rank 500, which is in none of its groups" in found["notes"][0]


def test_a_call_that_all_have_reached_is_inconclusive_and_blames_nobody(tmp_path):
    found = diagnosis_of(write(tmp_path, [dump(3, [entry(1), entry(2)])] * 3))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])
    assert found["findings"][0]["text"].count("All its ranks arrived") == 1


def test_dumps_of_different_moments_blame_nobody(tmp_path):
    later = [entry(1, "completed"), entry(2, "completed"), entry(3)]
    found = diagnosis_of(write(tmp_path, [dump(2, later), dump(2, [entry(1)])]))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])
    assert "rank 1 went on after dumping" in found["verdict"]


def test_a_rank_without_a_dump_is_a_suspect_even_if_nothing_is_stuck(tmp_path):
    found = diagnosis_of(write(tmp_path, dict.fromkeys([1, 2], dump(4, [entry(1, "completed")]))))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [0, 3])
    assert "inconclusive" in found["verdict"] and "left no dump" in found["verdict"]


def test_a_torn_dump_is_missing_evidence(tmp_path):
    write(tmp_path, [dump(2, [entry(number, "completed") for number in range(1, 9)])] * 2)
    whole = (tmp_path / "trace_1").read_bytes()
    for size in range(len(whole) // 2, len(whole), 7):
        (tmp_path / "trace_1").write_bytes(whole[:size])
        found = diagnosis_of(tmp_path)
        assert (found["outcome"], found["suspects"]) == ("inconclusive", []), size
        assert "The end of the file is missing for rank 1." in found["verdict"]


@pytest.mark.parametrize(
    "name",
    [
        "rank{}_1766689200.pkl",
        "rank{}_pid4710.pkl",
        "job77_Rank-{}_of_3",
        "node1_rank_{}_local_rank_5",
        "trace_{}_1766689200",
        "rank_{}/dump.pkl",
    ],
)
def test_the_rank_is_found_in_a_files_name(tmp_path, name):
    for rank in range(3):
        (tmp_path / name.format(rank)).parent.mkdir(exist_ok=True)
    dumps = [dump(3, [entry(1)] * (rank != 1)) for rank in range(3)]
    found = diagnosis_of(write(tmp_path, dumps, name))
    assert (found["outcome"], found["suspects"]) == ("fault", [1])


def test_without_a_rank_in_its_name_a_dumps_groups_may_tell(tmp_path):
    job = hung_job(0, (2, 2, 1), ["frozen"])
    write(tmp_path, {"dcba"[rank]: job.dump(rank) for rank in range(4)})
    assert diagnosis_of(tmp_path)["suspects"] == job.shown()


@pytest.mark.parametrize("backend", ["nccl", "nccl2", "gloo"])
def test_uneven_calls_are_compared_piece_by_piece(tmp_path, backend):
    def dump_of(rank, own):
        pieces, state = [[1], [2], [3]], "completed"
        calls = [
            entry(1, state, f"{backend}:all_gather", input_sizes=[[own]], output_sizes=pieces),
            entry(2, state, f"{backend}:reduce_scatter", input_sizes=pieces, output_sizes=[[own]]),
            entry(3, state, f"{backend}:all_to_all_single", input_sizes=[[rank]]),
            entry(4, state, f"{backend}:all_gather", input_sizes=[[rank + 1]], output_sizes=[[6]]),
        ]
        return dump(3, calls)

    healthy = [dump_of(rank, rank + 1) for rank in range(3)]
    assert diagnosis_of(write(tmp_path, healthy))["outcome"] == "healthy"
    found = diagnosis_of(write(tmp_path, [*healthy[:2], dump_of(2, 7)]))
    assert "rank 2 sends 7 elements to rank 0, which expects 3" in found["findings"][0]["text"]
    assert found["suspects"] == [2]


def skip_a_look_alike_call(rank):
    for step in range(4):
        if (rank, step) != (1, 2):
            dist.all_reduce(torch.ones(4))
        work = dist.all_reduce(torch.ones(4), async_op=True)
    return work


def expect_the_parting(found):
    first = skip_a_look_alike_call.__code__.co_firstlineno + 3
    text = found["findings"][0]["text"]
    parting = text.split("The ranks first parted in ")[1].split("\n")[0]
    assert found["suspects"] == [1]
    assert parting.startswith('group "default_pg", call 5: rank 1 called from ')
    assert parting.index(f"test_doctor.py:{first + 1} in") < parting.index(f".py:{first} in")
    assert f"test_doctor.py:{first + 1} in skip_a_look_alike_call" in text.split("Earlier")[0]


def test_real_dumps_give_the_lines_and_where_the_ranks_parted(tmp_path):
    def body(rank, size):
        work = skip_a_look_alike_call(rank)
        if rank == 1:
            work.wait()
        (tmp_path / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
        while len([*tmp_path.glob("trace_*")]) < size:
            time.sleep(0.01)
        time.sleep(0.2)
        os._exit(0)

    run_ranks(3, body, backend="gloo")
    expect_the_parting(diagnosis_of(tmp_path))


def test_our_record_gives_the_lines_and_where_the_ranks_parted(tmp_path, monkeypatch):
    def body(rank, size):
        work = skip_a_look_alike_call(rank)
        # Rank 1 exits only after the others have issued the call that it leaves out.
        store = dist.distributed_c10d._get_default_store()
        store.set(f"issued {rank}", "")
        store.wait([f"issued {peer}" for peer in range(size)])
        if rank == 1:
            work.wait()
        else:
            with pytest.raises(RuntimeError, match="rank 1"):
                work.wait()

    monkeypatch.setenv("STRETTO_TRACE", str(tmp_path))
    monkeypatch.setenv("STRETTO_TRACE_MIB", "1")
    run_ranks(3, body)
    expect_the_parting(diagnosis_of(tmp_path))


def test_an_error_does_not_repeat_the_lines_of_its_finding(tmp_path, monkeypatch):
    def body(rank, size):
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(1 + rank))

    monkeypatch.setenv("STRETTO_TRACE", str(tmp_path))
    monkeypatch.setenv("STRETTO_TRACE_MIB", "1")
    run_ranks(2, body)
    mismatch, error = (finding["text"] for finding in diagnosis_of(tmp_path)["findings"])
    assert "called from" in mismatch
    assert error.endswith("but rank 1 called all_reduce(float32[2], sum)")


def test_a_rank_that_is_merely_late_when_another_dies_is_no_suspect(tmp_path):
    code = """
        join()
        dist.barrier()
        time.sleep([0, 0.5, 2][rank])
        if rank == 1:
            raise KeyError("label")
        dist.all_reduce(torch.ones(3))
    """
    settings = {"STRETTO_TRACE": str(tmp_path / "t"), "STRETTO_TRACE_MIB": "1"}
    with scripts(tmp_path, code, 3, **settings) as ranks:
        assert [finish(rank)[0] for rank in ranks] == [1, 1, 1]
    found = diagnosis_of(tmp_path / "t")
    assert found["verdict"].startswith("The suspect is rank 1. It exited with an error.")
    assert diagnosis_of(next(tmp_path.glob("t/*/rank-0*")))["outcome"] == "inconclusive"


def test_the_manuals_hang_has_one_suspect_while_it_runs_and_after_it_is_killed(tmp_path):
    hang = ROOT / "examples/hang.py"
    code = f"""
        join()
        dist.init_process_group = lambda backend: None
        import runpy
        runpy.run_path({str(hang)!r})
    """
    settings = {"STRETTO_TRACE": str(tmp_path / "t"), "STRETTO_TRACE_MIB": "1"}
    shown = (
        (ROOT / "docs/doctor.md").read_text().split("$ stretto doctor traces\n")[1].split("```")[0]
    )
    verdict, evidence = shown.split("\n\n")
    with scripts(tmp_path, code, 4, **settings) as ranks:
        while not (output := stretto("doctor", tmp_path / "t")[1]).startswith(verdict):
            time.sleep(0.2)
        for line in evidence.splitlines()[1:]:
            assert line.split(" from ")[1] in output
        # A scheduler ends all ranks at once, so none sees another's death.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in ranks:
                rank.send_signal(number)
        for rank in ranks:
            rank.wait()
    assert diagnosis_of(tmp_path / "t")["verdict"] == verdict
