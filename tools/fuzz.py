"""Runs the fuzzers that are built in a folder, from small valid files: fuzz.py FOLDER SECONDS."""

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


def main(folder: Path, seconds: str) -> int:
    seeds = {
        "record": [small_records()],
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
