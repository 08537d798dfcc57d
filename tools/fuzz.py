"""Runs the fuzzers that are built in a folder, from small valid files: fuzz.py FOLDER SECONDS."""

import importlib
import json
import pickle
import struct
import subprocess
import sys
import tarfile
from pathlib import Path


def small_records() -> bytes:
    """Both ranks of the sample, without the unused room, each in half of the result."""
    files = []
    with tarfile.open("tests/data/record-v1.tar.gz") as archive:
        for stream in filter(None, map(archive.extractfile, archive)):
            data = stream.read()
            room, used = struct.unpack_from("<QQ", data, 24)
            (places,) = struct.unpack_from("<Q", data, 64)
            head = data[:24] + struct.pack("<Q", used) + data[32 : 4096 + used]
            files.append(head + data[4096 + room :][: 64 * places])
    return b"".join(file.ljust(max(map(len, files)), b"\0") for file in files)


def pytorch_files() -> list[bytes]:
    """Each holds the files of a few ranks, which the tests' own generators make."""
    sys.path.append("tests/python")
    kineto = importlib.import_module("kineto")
    job = importlib.import_module("hung_job").hung_job(1, (2, 1, 2), ["frozen"])
    ranks = range(job.size)
    dumps = [job.dump(rank, ring=3, only_unfinished=rank > 1) for rank in ranks]
    stack = "[rank0]:[E] Stack trace of the failed collective: \n#0 step from train.py:8"
    log = [line for rank in ranks for line in (*job.log_lines(rank), stack)]
    call = kineto.call("all_to_allv", 1, (2, 5), (3, 4), ("0", [0, 1]), ([1, 2], [2, 2]))
    steps = [kineto.event("user_annotation", name, 0, 9) for name in ("ProfilerStep#1", "PP:0F0")]
    inputs = [[[1, 2, 0, 4, 4, "cpu"]], [1, False], ["0", ""], 0, "allreduce", [], [], 0, 1, 2]
    node = {"id": 1, "name": "record_param_comms", "inputs": {"values": inputs}}
    documents = [
        dumps,
        [{"traceEvents": call + steps}] * 2,
        [{"traceEvents": kineto.old_events()}],
        [{"schema": "1.1.1", "nodes": [node]}],
    ]
    jobs = [[json.dumps(document).encode() for document in files] for files in documents]
    jobs += [[pickle.dumps(dump, protocol) for dump in dumps] for protocol in (2, 5)]
    return [b"\n----\n".join(files) for files in jobs] + ["\n".join(log).encode()]


def main(folder: Path, seconds: str) -> int:
    seeds = {
        "record": [small_records()],
        "pytorch": pytorch_files(),
        "schedule": [
            b"0F0,0F1,0I0,0W0,0B1\n1F0,1B0,1F1,1I1,1W1\n",
            b"0F0;0SEND_F0;0RECV_B0;0B0\r\n1RECV_F0;1F0;1B0;1SEND_B0\r\n",
            b'0F0,"(0F1;0B0)OVERLAP_F_B",0B1,0REDUCE_GRAD\n',
        ],
    }
    for name, files in seeds.items():
        corpus = folder / f"corpus-{name}"
        corpus.mkdir(exist_ok=True)
        for number, content in enumerate(files):
            (corpus / f"seed{number}").write_bytes(content)
        options = [f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={folder}/"]
        done = subprocess.run(
            [folder / f"tests/fuzz_{name}", corpus, *options], capture_output=True, check=False
        )
        lines = done.stderr.decode(errors="replace").splitlines()
        print(f"{name}:", "\n".join(lines[-60 if done.returncode else -1 :]))
        if done.returncode != 0:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
