"""The doctor's verdict on the timeouts that NCCL's watchdog leaves in a job's log."""

import gzip
import random

import pytest
from hung_job import hung_job
from test_doctor import SHAPES, diagnosis_of
from test_trace import stretto

LAUNCHERS = ["", "{node}: ", "[default{local}]:", "2026-12-25T03:10:07Z node-{node} | \x1b[31m"]


def timeout(rank, call=731, operation="ALLREDUCE", count=8, at="1104 09:15:42", place=None):
    return (
        f"[rank{rank}]:[E{at}.1000 ProcessGroupNCCL.cpp:607] [Rank {place or rank}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum={call}, OpType={operation}, "
        f"NumelIn={count}, NumelOut={count}, Timeout(ms)=600000) ran for 600010 milliseconds "
        "before timing out.\n"
    )


def status(rank, group="PG 0", call=731, at="1104 09:15:42", place=None):
    return (
        f"[rank{rank}]:[E{at}.1000 ProcessGroupNCCL.cpp:1664] [{group} Rank "
        f"{rank if place is None else place}] Exception (either an error or timeout) detected by "
        f"watchdog at work: {call}, last enqueued NCCL work: {call + 2}, last completed NCCL work: "
        f"{call - 1}.\n"
    )


def signal(rank, enqueued):
    return (
        f"[rank{rank}]:[E1104 09:15:43.1 ProcessGroupNCCL.cpp:1753] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from rank 0 and we will "
        f"try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed "
        "NCCL work: 730.This is most likely caused by incorrect usages of collectives\n"
    )


def timeouts(ranks, **options):
    return "".join(timeout(rank, **options) + status(rank, **options) for rank in ranks)


@pytest.fixture
def diagnose(tmp_path):
    def of_text(text, encode=str.encode):
        (tmp_path / "job.out").write_bytes(encode(text))
        return diagnosis_of(tmp_path / "job.out")

    return of_text


def test_the_silent_ranks_of_simulated_jobs_are_the_suspects(diagnose):
    for seed in range(60):
        chance = random.Random(seed)
        job = hung_job(seed, chance.choice(SHAPES), ["frozen"] * chance.randint(1, 2))
        launcher = chance.choice(LAUNCHERS)
        queues = [
            [launcher.format(node=rank // 8, local=rank % 8) + line for line in job.log_lines(rank)]
            for rank in range(job.size)
        ]
        order = [rank for rank, queue in enumerate(queues) for _ in queue]
        chance.shuffle(order)
        # Some lines run into each other, and some follow a progress bar.
        ends = ["\n", "\n", "\r\n", "", "\n 40%|####      | 4/10\r"]
        lines = [queues[rank].pop(0) + chance.choice(ends) for rank in order]
        found = diagnose(
            "".join([f"NCCL INFO comm 0x1 rank 0 nranks {job.size} cudaDev 0\n", *lines])
        )
        # A log has less than dumps, so one of two faults may show only as missing evidence.
        assert set() < set(found["suspects"]) <= set(job.faults), (seed, found["verdict"])
        for rank in set(job.shown()) - set(found["suspects"]):
            assert f"There is no timeout of rank {rank}." in found["verdict"]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
        lambda text: b"caf\xe9 " + b"#" * 300_000 + b"\n" + text.encode(),
        lambda text: "".join(f'{{"log": "{line}\\n"}}\n' for line in text.splitlines()).encode(),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(diagnose, encode):
    found = diagnose("[2026-11-04 09:05:40] step 18\n" + timeouts([0, 1, 3]), encode)
    assert (found["outcome"], found["suspects"], found["waiting"]) == ("fault", [2], [0, 1, 3])
    assert 'waited in group "default_pg", call 731' in found["findings"][0]["text"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_compressed_log_that_ends_early_is_noted(diagnose, encoding):
    found = diagnose(timeouts([0, 1, 3]), lambda text: gzip.compress(text.encode(encoding))[:-4])
    assert found["suspects"] == [2]
    assert any("ends early" in note for note in found["notes"])


def test_the_files_of_several_hosts_make_one_job(tmp_path):
    (tmp_path / "a.log").write_text(timeouts([0, 1, 2]))
    (tmp_path / "b.log").write_text("[rank3]: loading the next shard\n")
    assert diagnosis_of(tmp_path)["suspects"] == [3]


def test_lines_that_were_cut_short_and_other_files_change_nothing(tmp_path):
    cut = timeout(1, count=4096).split("96, Timeout")[0] + status(1)
    noise = status(0).split(" NCCL work: 7")[0] + "[rank12025-01-03 step 7\n"
    whole = "".join(timeout(rank, count=4096) + status(rank) for rank in (0, 3))
    (tmp_path / "job.log").write_text(whole + cut + noise)
    (tmp_path / "config.yaml").write_text("world_size: 8\n")
    assert diagnosis_of(tmp_path)["suspects"] == [2]


def test_a_silent_ranks_exception_is_quoted(diagnose):
    found = diagnose("[rank2]: torch.OutOfMemoryError: 2 GiB\n" + timeouts([0, 1, 3]))
    assert "rank 2 logged torch.OutOfMemoryError: 2 GiB" in found["findings"][0]["text"]


def test_a_log_with_messages_left_out_is_inconclusive(diagnose):
    found = diagnose(
        timeouts([0, 3]).replace("timing out.", "timing out. [repeated 2x across cluster]")
    )
    assert found["outcome"] == "inconclusive" and "RAY_DEDUP_LOGS=0" in found["verdict"]


def test_a_ranks_counters_tell_whether_it_had_arrived(diagnose):
    found = diagnose(timeouts([0, 1]) + signal(2, 731) + signal(3, 730))
    assert (found["suspects"], found["waiting"]) == ([3], [0, 1, 2])


def test_different_calls_are_a_mismatch(diagnose):
    found = diagnose(timeouts([0, 1, 3]) + timeout(2, operation="BROADCAST") + status(2))
    assert (found["findings"][0]["kind"], found["suspects"]) == ("mismatch", [2])


def test_a_rank_is_not_confused_with_its_place_in_a_group(diagnose):
    group = "PG ID 2 PG GUID 17(tp)"
    text = "".join(timeout(r, place=r - 4) + status(r, group, place=r - 4) for r in (4, 5, 7))
    repeated = "  what():  [PG ID 2 PG GUID 17(tp) Rank 1] terminated: " + timeout(1)[50:]
    assert diagnose(text + repeated)["suspects"] == [6]


def test_groups_that_share_a_number_are_not_compared(diagnose):
    lines = [timeout(r, 700 + r) + status(r, "PG 1", 700 + r, place=r % 2) for r in range(4)]
    found = diagnose("".join(lines))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])


def test_a_log_in_which_most_ranks_are_silent_is_inconclusive(diagnose):
    assert diagnose("world_size=64\n" + timeouts([0, 1]))["outcome"] == "inconclusive"


def test_a_log_in_which_all_known_ranks_arrived_is_inconclusive(diagnose):
    found = diagnose(timeouts([0, 1, 2]))
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])
    assert "does not say how many ranks" in found["notes"][0]


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("1104 09:15:42", "1104 11:00:00"),
        ("1231 22:00:00", "0101 01:00:00"),
        ("0229 22:00:00", "0301 01:00:00"),
    ],
)
def test_only_the_last_hang_of_a_restarted_job_counts(diagnose, first, last):
    found = diagnose(timeouts([0, 1, 3], at=first) + timeouts([0, 2, 3], call=12, at=last))
    assert found["suspects"] == [1]
    assert "several hangs" in found["notes"][0]


@pytest.mark.parametrize(
    ("eve", "day"), [("1231", "0101"), ("0228", "0301"), ("0228", "0229"), ("0229", "0301")]
)
def test_a_hang_over_midnight_is_one_hang(diagnose, eve, day):
    before, after = f"{eve} 23:59:58", f"{day} 00:00:03"
    found = diagnose(timeouts([0, 1], at=before) + timeouts([0, 3], call=732, at=after))
    same_day = diagnose(
        timeouts([0, 1], at="0610 11:59:58") + timeouts([0, 3], call=732, at="0610 12:00:03")
    )
    assert (found["verdict"], found["notes"]) == (same_day["verdict"], same_day["notes"])
    assert not any("several hangs" in note for note in found["notes"])


def test_old_releases_and_the_second_backend_are_read(diagnose):
    old = "".join(f"[E ProcessGroupNCCL.cpp:828] {timeout(r).split('] ', 1)[1]}" for r in (0, 2, 3))
    second = "".join(
        f"[rank{r}]:[E1104 09:15:42.1 WorkNCCL.cpp:330] [TC][rank={r}][name=0] Operation timed out "
        "after 600003 ms\n"
        for r in (0, 2, 3)
    )
    assert diagnose(old)["suspects"] == diagnose(second)["suspects"] == [1]


def test_the_stacks_of_two_hosts_give_their_own_lines(diagnose):
    heads = "".join(
        f"{r}: {timeout(r)}{r}: {status(r)}"
        f"{r}: [rank{r}]:[E] Stack trace of the failed collective: \n"
        for r in (0, 2)
    )
    inner = "#0 all_reduce from /env/site-packages/torch/distributed/distributed_c10d.py:2696"
    frames = f"0: {inner}\n2: {inner}\n0: #1 step from a.py:15\n2: #1 save from <b>.py:7\n"
    text = diagnose(heads + frames)["findings"][0]["text"]
    assert "rank 0 called from a.py:15 in step\n  rank 2 called from <b>.py:7 in save" in text


def test_a_log_cannot_be_replayed(tmp_path):
    (tmp_path / "log").write_text(timeouts([0, 2]))
    assert stretto("trace", "report", tmp_path / "log", "-o", tmp_path / "page.html")[0] == 0
    assert "cannot be replayed: a log has only" in stretto("replay", tmp_path / "log")[2]
