"""Writes Kineto traces as GPU jobs leave them. Times are in microseconds."""

import json


def event(category, name, start, duration, **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {"ph": "X", "cat": category, "name": name, "pid": 7, "ts": start, "dur": duration} | {
        "args": args
    }


def call(name, start, runs, sizes, group, splits=((), ()), **args):
    """The operator at `start`, and the kernel that runs in the interval `runs`."""
    parameters = {
        "Collective name": name,
        "dtype": "Float",
        "In msg nelems": sizes[0],
        "Out msg nelems": sizes[1],
        "In split size": str([*splits[0]]),
        "Out split size": str([*splits[1]]),
        "Process Group Name": group[0],
        "Process Group Description": group[0],
        "Process Group Ranks": str([*group[1]]),
        "External id": int(start * 1000),
    }
    return [
        event("cpu_op", "record_param_comms", start, 1, **parameters, **args),
        event("kernel", "ncclDevKernel_Generic", runs[0], runs[1] - runs[0], **parameters),
    ]


def old_call(name, start, correlation, kernel, **shapes):
    """The launch is inside the span, and the kernel runs much later."""
    return [
        event("cpu_op", "record_param_comms", start, 12),
        event("user_annotation", f"nccl:{name}", start + 1, 10, **shapes),
        event("cuda_runtime", "cudaLaunchKernel", start + 5, 2, correlation=correlation),
        event(
            "kernel", "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", *kernel, correlation=correlation
        ),
    ]


def old_events():
    vector = {"Input_Dims": [[10, 100]], "Input_type": ["float"]}
    return [
        event("cpu_op", "c10d::_allgather_base_", 99, 20, Input_Dims=[[20, 100], [10, 100], []]),
        *old_call("_all_gather_base", 100, 1, (5000, 2000), **vector),
        *old_call("all_reduce", 200, 2, (1000, 3000), **vector),
        event("kernel", "gemm", 1000, 1000),
    ]


def write(path, rank, size, events):
    path.parent.mkdir(exist_ok=True)
    info = {"backend": "nccl", "rank": rank, "world_size": size}
    path.write_text(
        json.dumps({"schemaVersion": 1, "distributedInfo": info, "traceEvents": events})
    )


def write_training(folder, size, slow_rank, steps=4, name="tp"):
    """Each step computes for 60 ms, or 100 on the slow rank, and all-reduces for 10 ms in groups of
    8 and then for 20 ms over all ranks. The last 5 ms of that are hidden."""
    for rank in range(size):
        group = range(rank // 8 * 8, min(rank // 8 * 8 + 8, size))
        computed = 100_000 if rank == slow_rank else 60_000
        reduced = 110_000 if slow_rank in group else 70_000
        events = []
        for step in range(steps):
            at = 1000 + step * 130_000
            events += [
                event("user_annotation", f"ProfilerStep#{step}", at, 130_000),
                event("kernel", "gemm", at, computed),
                *call(
                    "allreduce", at + 1, (at + computed, at + reduced), [1 << 20] * 2, (name, group)
                ),
                *call(
                    "_allgather_base",
                    at + 2,
                    (at + reduced, at + 130_000),
                    [1 << 16, size << 16],
                    ("dp", range(size)),
                ),
                event("kernel", "adam", at + 125_000, 5000),
            ]
        write(folder / f"rank{rank}.json", rank, size, events)
    return folder
