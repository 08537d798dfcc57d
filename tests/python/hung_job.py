"""Simulates a job on NCCL that hangs, and writes what such a job leaves behind.

Each rank's program issues calls until the end of a step, where it waits for its GPU. The GPU runs
them in order, and a call finishes when it is the next on all of its ranks.
"""

import json
import pickle
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

TORCH = "/opt/env/lib/python3.12/site-packages/torch"
INNER_FRAMES = [
    {"name": "all_reduce", "filename": f"{TORCH}/distributed/distributed_c10d.py", "line": 2810},
    {"name": "wrapper", "filename": f"{TORCH}/distributed/c10d_logger.py", "line": 81},
]
OUTER_FRAME = {"name": "<module>", "filename": "train.py", "line": 200}
KINDS = ("frozen", "dead", "gpu", "mismatch")


@dataclass(slots=True)
class Call:
    group: str
    operation: str
    line: int
    count: int = 4096
    peer: int | None = None
    ends_step: bool = False
    number: int = 0
    collectives: int = 0  # Those of its group up to this call.
    key: tuple = ()  # It is the same for the calls that belong together.


class Job:
    """Ranks are numbered with the tensor-parallel index first and the pipeline's stage last."""

    def __init__(self, tp, dp, pp, steps=3):
        self.size = tp * dp * pp
        self.groups = {"0": ("default_pg", range(self.size))}
        self.own = [{"world": "0"} for _ in range(self.size)]
        for kind, size, stride in (("tp", tp, 1), ("dp", dp, tp), ("pp", pp, tp * dp)):
            for first in range(self.size if size > 1 else 0):
                if first // stride % size == 0:
                    name, ranks = str(len(self.groups)), range(first, first + size * stride, stride)
                    self.groups[name] = (kind, ranks)
                    for rank in ranks:
                        self.own[rank][kind] = name
        self.programs = [self._program(rank, tp * dp, steps) for rank in range(self.size)]
        self.faults = {}
        self.limits = [len(program) for program in self.programs]
        self.finished = [0] * self.size
        self._ranks_as_text = {name: str([*ranks]) for name, (_, ranks) in self.groups.items()}

    def _program(self, rank, stage_stride, steps):
        own, calls = self.own[rank], []
        for _ in range(steps):
            for direction in (stage_stride, stage_stride, -stage_stride, -stage_stride):
                if 0 <= rank - direction < self.size:
                    calls.append(Call(own["pp"], "recv", 40, peer=rank - direction))
                if "tp" in own:
                    calls.append(Call(own["tp"], "all_reduce", 50))
                    calls.append(Call(own["tp"], "all_reduce", 60, count=1024))
                if 0 <= rank + direction < self.size:
                    calls.append(Call(own["pp"], "send", 70, peer=rank + direction))
            if "dp" in own:
                calls.append(Call(own["dp"], "all_reduce", 80, count=1 << 20))
            calls.append(Call("0", "all_reduce", 90, count=1, ends_step=True))
        counts = Counter()
        for call in calls:
            ends = (rank, call.peer) if call.operation == "send" else (call.peer, rank)
            queue = (call.group,) if call.peer is None else (call.group, *ends)
            counts.update([queue, (call.group, call.peer is None)])
            call.key = (*queue, counts[queue])
            call.number = counts[call.group, call.peer is None]
            call.collectives = counts[call.group, True]
        return calls

    def members(self, rank, call):
        return self.groups[call.group][1] if call.peer is None else (rank, call.peer)

    def inject(self, kind, rank, chance):
        """Somewhere in the last step but one."""
        program = self.programs[rank]
        ends = [i for i, call in enumerate(program) if call.ends_step]
        places = range(ends[-3] + 1, ends[-2] + 1)
        if kind in ("gpu", "mismatch"):
            places = [i for i in places if program[i].peer is None]
        at = ends[-2] - 1 if kind == "order" else chance.choice(places)
        self.faults[rank] = (kind, at)
        if kind in ("frozen", "dead"):
            self.limits[rank] = at
        if kind == "gpu":
            self.limits[rank] = at + chance.randint(1, 8)
        if kind == "mismatch":
            program[at].count += 1
        if kind == "order":
            program[at : at + 2] = program[at + 1], program[at]
            program[at].ends_step, program[at + 1].ends_step = False, True

    def run(self):
        ready, arrived = [*range(self.size)], defaultdict(list)
        while ready:
            rank = ready.pop()
            if self.finished[rank] >= min(self.limits[rank], len(self.programs[rank])):
                continue
            call = self.programs[rank][self.finished[rank]]
            arrived[call.key].append((rank, call.count))
            is_complete = len(arrived[call.key]) == len(self.members(rank, call))
            if is_complete and len({count for _, count in arrived[call.key]}) == 1:
                for member, _ in arrived.pop(call.key):
                    if self.faults.get(member) != ("gpu", self.finished[member]):
                        self.finished[member] += 1
                        ready.append(member)
        return self

    def issued(self, rank):
        program, end = self.programs[rank], self.finished[rank]
        while end < len(program) and not program[end].ends_step:
            end += 1
        return program[: min(end + 1, self.limits[rank])]

    def leaves_dump(self, rank):
        return self.faults.get(rank, ("",))[0] != "dead"

    def shown(self):
        """The faulty ranks that the dumps can show. One fault may keep another from happening."""
        dumped = [*filter(self.leaves_dump, range(self.size))]
        issuers, finishers = defaultdict(set), defaultdict(set)
        for rank in dumped:
            for i, call in enumerate(self.issued(rank)):
                issuers[call.key].add(rank)
                if i < self.finished[rank]:
                    finishers[call.key].add(rank)
        shown = set()
        for rank, (kind, at) in self.faults.items():
            call = self.programs[rank][at]
            is_idle = self.finished[rank] == at
            is_awaited = any(issuers[later.key] for later in self.programs[rank][at:])
            if kind in ("dead", "order") or (kind == "frozen" and is_idle and is_awaited):
                shown.add(rank)
            if kind == "gpu" and finishers[call.key]:
                shown.add(rank)
            if kind == "mismatch" and rank in issuers[call.key] and len(issuers[call.key]) > 1:
                # Of two ranks that disagree, either may be wrong.
                shown |= issuers[call.key] if len(issuers[call.key]) == 2 else {rank}
        return sorted(shown)

    def dump(self, rank, *, only_unfinished=False, ring=2000):
        # A process counts its own groups, including some that the dump does not list.
        ids = {name: 2 * i + rank % 2 * (i > 0) for i, name in enumerate(self.own[rank].values())}
        entries, status = [], {}
        for i, call in enumerate(self.issued(rank)):
            row = status.setdefault(str(ids[call.group]), {"last_completed_collective": -1})
            row["last_enqueued_collective"] = call.number
            is_done = i < self.finished[rank]
            if is_done:
                row["last_completed_collective"] = call.number
            if not (is_done and only_unfinished):
                entries.append(self._entry(rank, i, call, ids[call.group], is_done))
        config = {
            name: {"name": name, "desc": self.groups[name][0], "ranks": self._ranks_as_text[name]}
            for name in sorted(ids)
        }
        dump = {"version": "2.10", "pg_config": config, "pg_status": status}
        return dump | {"entries": entries[-ring:]}

    def _entry(self, rank, index, call, group_id, is_done):
        description, ranks = self.groups[call.group]
        name = f"nccl:{call.operation}"
        if call.peer is not None:
            arrow = "->" if call.operation == "send" else "<-"
            name += f" {ranks.index(rank)}{arrow}{ranks.index(call.peer)}"
        own_frame = {"name": "step", "filename": "train.py", "line": call.line}
        return {
            "frames": [*INNER_FRAMES, own_frame, OUTER_FRAME],
            "record_id": index,
            "pg_id": group_id,
            "process_group": (call.group, description),
            "thread_name": "python",
            "thread_id": "139872",
            "collective_seq_id": call.collectives,
            "p2p_seq_id": 0 if call.peer is None else call.number,
            "op_id": index,
            "profiling_name": name,
            "time_created_ns": 1_766_000_000 * 10**9 + index * 3_000_000 + rank % 7 * 100_000,
            "input_sizes": [[call.count]],
            "input_dtypes": ["Float"],
            "output_sizes": [[call.count]],
            "output_dtypes": ["Float"],
            "state": "completed" if is_done else "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "retired": is_done,
            "timeout_ms": 600_000,
            "is_p2p": call.peer is not None,
        }

    def write_dumps(self, folder, *, as_json=False, **options):
        folder.mkdir(exist_ok=True)
        for rank in filter(self.leaves_dump, range(self.size)):
            dump = self.dump(rank, **options)
            data = json.dumps(dump).encode() if as_json else pickle.dumps(dump, 2 + rank % 4)
            (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
        return folder

    def log_lines(self, rank):
        """What the watchdog says of the rank's oldest unfinished call."""
        unfinished = self.issued(rank)[self.finished[rank] :]
        if not unfinished or not self.leaves_dump(rank):
            return []
        call = unfinished[0]
        description, ranks = self.groups[call.group]
        last = max(each.number for each in unfinished if each.group == call.group)
        start = f"[rank{rank}]:[E1225 03:10:07.123456789 ProcessGroupNCCL.cpp:632]"
        operation = call.operation.replace("_", "").upper()
        return [
            f"{start} [Rank {ranks.index(rank)}] Watchdog caught collective operation timeout: "
            f"WorkNCCL(SeqNum={call.number}, OpType={operation}, NumelIn={call.count}, "
            f"NumelOut={call.count}, Timeout(ms)=600000) ran for 600021 milliseconds before timing "
            "out.",
            f"{start} [PG ID 3 PG GUID {call.group}({description}) Rank {ranks.index(rank)}]  "
            f"failure detected by watchdog at work sequence id: {call.number} PG status: last "
            f"enqueued work: {last}, last completed work: {call.number - 1}",
        ]


def hung_job(seed, shape, kinds, steps=3):
    chance = random.Random(seed)
    job = Job(*shape, steps)
    for kind, rank in zip(kinds, chance.sample(range(job.size), len(kinds)), strict=True):
        job.inject(kind, rank, chance)
    return job.run()
